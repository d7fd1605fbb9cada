"""These functions read many videos in threads: their frames, durations or fingerprints."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample, VideoSamples, group_by_video
from video_opd.utils import signals
from video_opd.utils.errors import Stopped, VideoError
from video_opd.utils.progress import progress
from video_opd.video.decoding import duration_of
from video_opd.video.fingerprints import UNREADABLE, fingerprint, fingerprint_all

Result = TypeVar("Result")

_OPENING_THREADS = 4


def load_ahead(
    groups: Iterable[VideoSamples],
    load: Callable[[VideoSamples], Result],
    workers: int,
    failures: FailureTracker,
) -> Generator[tuple[VideoSamples, Result | VideoError]]:
    """Yield each group, in order, with its loaded video or with the reason why it has none."""

    def try_to_load(group: VideoSamples) -> Result | VideoError:
        first = group[0]
        if first.path is None:
            return VideoError(failures.reasons[first.video])
        try:
            return load(group)
        except VideoError as error:
            return error
        finally:
            # This comes afterwards, since a file that is removed during the read looks cut off.
            _stop_if_changed(first)

    for group, loaded in _map_ahead(try_to_load, groups, workers):
        # Every long job passes here between two videos, which makes it the place to stop.
        signals.raise_if_interrupted()

        error = loaded if isinstance(loaded, VideoError) else None
        failures.record(group[0], error)
        yield group, loaded


def measure_durations(samples: Iterable[Sample]) -> dict[str, float]:
    """Return the seconds of each clip that can be read, by its `clip_id`."""
    found_samples = [sample for sample in samples if sample.path]
    groups = group_by_video(found_samples)

    durations = {}
    with progress("Opening videos", len(groups)) as advance:
        for group, duration in _map_ahead(_duration_if_readable, groups, _OPENING_THREADS):
            if duration is not None:
                # The rows of a group may call its file by several names.
                for sample in group:
                    durations[sample.clip_id] = duration
            advance("")
    return durations


def fingerprint_videos(samples: Iterable[Sample]) -> dict[str, str]:
    """Return the fingerprint of each video that was found, by its name, in the names' order."""
    path_of_video = {}
    for sample in samples:
        if sample.path:
            path_of_video[sample.video_name] = sample.path

    # Several names can mean one file, which is read once.
    paths = list(dict.fromkeys(path_of_video.values()))
    fingerprint_of_path = dict(zip(paths, fingerprint_all(paths), strict=True))

    fingerprints = {}
    for name in sorted(path_of_video):
        path = path_of_video[name]
        fingerprints[name] = fingerprint_of_path[path]
    return fingerprints


def _duration_if_readable(group: VideoSamples) -> float | None:
    try:
        return duration_of(group[0].clip_ref)
    except VideoError:
        return None


def _stop_if_changed(sample: Sample) -> None:
    """Raise `Stopped` if the sample's video is not what it was when the job began."""
    if not (sample.path and sample.fingerprint):
        return

    current_fingerprint = fingerprint(sample.path)
    if current_fingerprint == sample.fingerprint:
        return
    if current_fingerprint == UNREADABLE:
        raise Stopped(
            f"{sample.path} can no longer be read. The same command resumes, with or without it."
        )
    raise Stopped(
        f"{sample.path} has changed since this job began. "
        "A run resumes once it is put back or removed."
    )


def _map_ahead(
    work: Callable[[VideoSamples], Result], groups: Iterable[VideoSamples], workers: int
) -> Generator[tuple[VideoSamples, Result]]:
    """Yield each group with its result, in order, while `workers` threads work on the next ones."""
    if not workers:
        for group in groups:
            yield group, work(group)
        return

    # Threads are enough, because FFmpeg and torch release the interpreter's lock.
    pool = ThreadPoolExecutor(workers, thread_name_prefix="decode")
    pending: deque[tuple[VideoSamples, Future[Result]]] = deque()

    # As a function, this leaves no variable that would keep a yielded video in memory.
    def pop_oldest() -> tuple[VideoSamples, Result]:
        group, future = pending.popleft()
        return group, future.result()

    try:
        for group in groups:
            pending.append((group, pool.submit(work, group)))
            # A decoded video is large, so only so many may wait.
            if len(pending) > workers:
                yield pop_oldest()
        while pending:
            yield pop_oldest()
    finally:
        # A caller that stops early waits only for the videos that are being read already.
        pool.shutdown(cancel_futures=True)
