"""Getting videos to the model: checked early, decoded ahead, and the bad ones counted."""

import logging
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
from video_opd.video.fingerprints import UNREADABLE, fingerprint

log = logging.getLogger(__name__)

T = TypeVar("T")

_THREADS = 16  # a network's file system answers many requests as quickly as one


def measure_durations(samples: Iterable[Sample]) -> dict[str, float]:
    """Of the footage that can be read, by its name."""

    def measure(group: VideoSamples) -> dict[str, float]:
        try:
            return dict.fromkeys(
                (sample.clip_id for sample in group), duration_of(group[0].clip_ref)
            )
        except VideoError:
            return {}

    groups, found = group_by_video(sample for sample in samples if sample.path), dict[str, float]()
    with progress("Opening videos", len(groups)) as advance:
        for _, its in _map_ahead(measure, groups, 4):
            found |= its
            advance("")
    return found


def load_ahead(
    groups: Iterable[VideoSamples],
    load: Callable[[VideoSamples], T],
    workers: int,
    bad: FailureTracker,
) -> Generator[tuple[VideoSamples, T | VideoError]]:
    """Each group with its loaded video, or with the reason why there is none, in order."""

    def attempt(group: VideoSamples) -> T | VideoError:
        if group[0].path is None:
            return VideoError(bad.reasons[group[0].video])
        try:
            return load(group)
        except VideoError as error:
            return error
        finally:  # afterwards, since a file that goes in mid read looks like one that is cut off
            _stop_if_changed(group[0])

    for group, loaded in _map_ahead(attempt, groups, workers):
        signals.raise_if_interrupted()  # every long job comes by here, between two videos
        bad.record(group[0], loaded if isinstance(loaded, VideoError) else None)
        yield group, loaded


def _stop_if_changed(sample: Sample) -> None:
    if (
        sample.path
        and sample.fingerprint
        and (now := fingerprint(sample.path)) != sample.fingerprint
    ):
        if now == UNREADABLE:
            raise Stopped(
                f"{sample.path} can no longer be read. The same command goes on, with or without it."
            )
        raise Stopped(
            f"{sample.path} has changed since this job began. A run goes on once it is put back or removed."
        )


def _map_ahead(
    work: Callable[[VideoSamples], T], groups: Iterable[VideoSamples], workers: int
) -> Generator[tuple[VideoSamples, T]]:
    """Threads are enough, because FFmpeg and torch release the interpreter's lock."""
    if not workers:
        yield from ((group, work(group)) for group in groups)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="decode")
    queue: deque[tuple[VideoSamples, Future[T]]] = deque()
    try:
        for group in groups:
            queue.append((group, pool.submit(work, group)))
            if len(queue) > workers:  # a decoded video is large, so only so many may wait
                yield queue[0][0], queue.popleft()[1].result()
        while queue:
            yield queue[0][0], queue.popleft()[1].result()
    finally:
        pool.shutdown(cancel_futures=True)


def fingerprints(samples: Iterable[Sample]) -> dict[str, str]:
    """Of each video that was found, by its name."""
    paths = {sample.video_name: sample.path for sample in samples if sample.path}
    each = list(paths.items())

    def share(first: int) -> dict[str, str]:
        return {name: fingerprint(path) for name, path in each[first::_THREADS]}

    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(
            sorted(item for found in pool.map(share, range(_THREADS)) for item in found.items())
        )
