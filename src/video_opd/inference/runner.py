"""The one driver that puts samples to models, video by video.

It skips what a cache holds, shares the rest among the ranks, decodes ahead, batches videos, records
the bad ones and stores each result. A command supplies only the work for one video.
"""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any, Generic, Protocol, TypeVar

from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample, VideoSamples, group_by_video
from video_opd.distributed import world
from video_opd.distributed.devices import explain_out_of_memory
from video_opd.distributed.rank0 import on_rank0, on_rank0_and_broadcast
from video_opd.distributed.videos import gather_results, shard_batches, sync_bad_videos, token_costs
from video_opd.inference.caching import SampleCache
from video_opd.inference.loaded_video import PassCounts
from video_opd.utils.batching import run_batched
from video_opd.utils.errors import OutOfMemory, VideoError
from video_opd.utils.progress import progress

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)

# How many videos each rank works on between two exchanges of results. With more, ranks would wait
# less for each other, and a kill would lose more work.
_VIDEOS_PER_EXCHANGE = 4


class RunnerModels(Protocol):
    """What the runner must know of a job's models in order to feed them, as a `ModelSet` has it."""

    @property
    def workers(self) -> int:
        """The number of threads that load videos ahead."""

    @property
    def lock(self) -> AbstractContextManager[bool]:
        """What a thread holds while it uses the models."""

    @property
    def max_videos(self) -> int | None:
        """The most videos in a pass, if there is a limit."""

    @property
    def memory_remedy(self) -> str:
        """What the user can do if memory runs out."""

    def batch_size(self) -> int:
        """Return how many videos are worked on together."""

    def halve_batches(self, failed_size: int) -> bool:
        """Note that so many videos did not fit in memory. Return whether to try with fewer."""

    def video_cost(self, samples: VideoSamples) -> int:
        """Return about how many tokens the samples' video gives."""


class VideoWork(Protocol[Result_co]):
    """What a command does with one video."""

    @property
    def models(self) -> RunnerModels:
        """The models that it asks."""

    def load(self, samples: Sequence[Sample]) -> Any:
        """Return the samples' video, which has a `close` method. This runs in a loading thread."""

    def run(self, samples: Sequence[Sample], video: Any) -> Sequence[Result_co]:
        """Return a result for each sample."""


@dataclass(frozen=True)
class VideoResult(Generic[Result]):
    """The results of one video's samples, or the reason why it has none."""

    samples: VideoSamples
    results: Sequence[Result] = ()
    error: VideoError | None = None
    passes: PassCounts = field(default_factory=PassCounts)


def run_over_videos(
    title: str,
    samples: Iterable[Sample],
    work: VideoWork[Result] | Callable[[], VideoWork[Result]],
    failures: FailureTracker,
    cache: SampleCache[Result] | None = None,
) -> Generator[VideoResult[Result]]:
    """Yield every video's result, in order and on every rank.

    `work` may be a function that makes it, so that no model is loaded if the cache has everything.
    """
    groups = group_by_video(samples)
    stored: list[dict[int, Result]] = [{} for _ in groups]
    if cache:
        # One rank reads the cache for all, so that they agree on the work that is left.
        stored = _load_stored(cache, groups)
        _note_stored(groups, stored, failures)

    # A partly stored video is read for its other samples alone. A missing one is not read at all.
    pending_groups = []
    runnable_groups = []
    for group, known in zip(groups, stored, strict=True):
        pending = []
        for index, sample in enumerate(group):
            if index not in known:
                pending.append(sample)

        pending_groups.append(pending)
        if pending and pending[0].path:
            runnable_groups.append(pending)

    # The new results come in the videos' order, so each is merged in when its turn comes.
    with closing(_compute(title, runnable_groups, work, failures, cache)) as computed:
        for group, known, pending in zip(groups, stored, pending_groups, strict=True):
            if not pending:
                new: VideoResult[Result] = VideoResult(pending)
            elif pending[0].path:
                new = next(computed)
            else:
                reason = failures.reasons[pending[0].video]
                new = VideoResult(pending, error=VideoError(reason))
            yield _merged(group, known, new)


@on_rank0_and_broadcast
def _load_stored(
    cache: SampleCache[Result], groups: Sequence[VideoSamples]
) -> list[dict[int, Result]]:
    """Return each video's stored results, by their samples' indices."""
    stored = []
    for group in groups:
        known = {}
        for index, sample in enumerate(group):
            if not sample.path:
                continue
            result = cache.load(sample)
            if result is not None:
                known[index] = result
        stored.append(known)
    return stored


def _note_stored(
    groups: Sequence[VideoSamples], stored: Sequence[dict[int, Result]], failures: FailureTracker
) -> None:
    """Count the videos with stored results as readable, and log how much work they save."""
    stored_count = 0
    sample_count = 0
    for group, known in zip(groups, stored, strict=True):
        stored_count += len(known)
        sample_count += len(group)

        # Otherwise a second call would try only the bad videos, and stop because most are bad.
        if known:
            failures.record(group[0], None)

    if stored_count:
        log.info("%d of %d answers are stored already.", stored_count, sample_count)


def _merged(
    group: VideoSamples, known: dict[int, Result], new: VideoResult[Result]
) -> VideoResult[Result]:
    """Return a video's stored and new results together, in the order of its samples."""
    if new.error:
        return VideoResult(group, error=new.error)

    new_results = iter(new.results)
    results = []
    for index in range(len(group)):
        if index in known:
            results.append(known[index])
        else:
            results.append(next(new_results))
    return VideoResult(group, results, passes=new.passes)


def _compute(
    title: str,
    groups: Sequence[VideoSamples],
    work: VideoWork[Result] | Callable[[], VideoWork[Result]],
    failures: FailureTracker,
    cache: SampleCache[Result] | None,
) -> Generator[VideoResult[Result]]:
    """Do the work on each video, and yield the results in order.

    As this is a generator, no model is loaded until the first result is asked for.
    """
    if callable(work):
        work = work()
    models = work.models
    cost = token_costs(groups, models.video_cost)

    # The ranks' free memory differs, and they must all cut the videos into the same chunks.
    batch_size = min(world.gather(models.batch_size()))
    chunks = _chunks(groups, batch_size)
    shares = shard_batches(chunks, cost, work.load, models.workers, failures)

    with closing(shares), progress(title, len(groups)) as advance:
        for chunk, own_videos in zip(chunks, shares, strict=True):
            with models.lock:
                own_results = _run_in_batches(work, failures, own_videos, batch_size)
            results = _exchange(own_results, chunk)

            # The results are stored first, since too many bad videos end the job.
            if cache:
                _store(cache, results)
            sync_bad_videos(failures)

            for result in results:
                advance("")
                yield result


def _chunks(groups: Sequence[VideoSamples], batch_size: int) -> list[Sequence[VideoSamples]]:
    """Divide the videos into the chunks after each of which the ranks exchange their results."""
    # A single process has nobody to wait for, and stores its results after every batch.
    size = batch_size
    if world.size() > 1:
        size = max(_VIDEOS_PER_EXCHANGE, batch_size) * world.size()

    chunks = []
    for start in range(0, len(groups), size):
        chunks.append(groups[start : start + size])
    return chunks


def _run_in_batches(
    work: VideoWork[Result],
    failures: FailureTracker,
    videos: Iterable[tuple[VideoSamples, Any]],
    batch_size: int,
) -> list[VideoResult[Result]]:
    """Do the work on loaded videos, of which only one batch is held at a time."""
    remaining = iter(videos)
    results: list[VideoResult[Result]] = []
    while True:
        size = min(batch_size, work.models.max_videos or batch_size)
        batch = list(islice(remaining, size))
        if not batch:
            return results

        tasks = [partial(_attempt, work, failures, *loaded) for loaded in batch]
        try:
            results += run_batched(tasks, size)
            continue
        except OutOfMemory:
            # Even for one video it is the whole size that counts, since a search batches windows.
            if not work.models.halve_batches(size):
                raise

        # This stands outside the handler, whose traceback holds the failed pass's tensors.
        remaining = chain(_reloaded(work, batch), remaining)


def _reloaded(
    work: VideoWork[Result], batch: Sequence[tuple[VideoSamples, Any]]
) -> Iterator[tuple[VideoSamples, Any]]:
    """Free all the videos of a batch that failed, and then yield each, loaded anew."""
    for _, video in batch:
        if not isinstance(video, VideoError):
            video.close()

    for samples, video in batch:
        if isinstance(video, VideoError):
            yield samples, video
        else:
            yield samples, work.load(samples)


def _attempt(
    work: VideoWork[Result], failures: FailureTracker, samples: VideoSamples, video: Any
) -> VideoResult[Result]:
    """Do the work on one video. If the video is bad, return its error instead of raising it."""
    if isinstance(video, VideoError):
        return VideoResult(samples, error=video)

    try:
        with explain_out_of_memory(samples[0].video, work.models.memory_remedy):
            results = work.run(samples, video)
    except VideoError as error:  # a long video is still being read while it is searched
        failures.record(samples[0], error)
        return VideoResult(samples, error=error)
    return VideoResult(samples, results, passes=video.close())


def _exchange(
    own_results: list[VideoResult[Result]], chunk: Sequence[VideoSamples]
) -> list[VideoResult[Result]]:
    """Return all ranks' results, in the chunk's order."""
    # Samples come back from other ranks as copies, so a video is known by its first sample's key.
    by_key = {}
    for rank_results in gather_results(own_results, chunk):
        for result in rank_results:
            by_key[result.samples[0].key] = result

    ordered = []
    for first_sample, *_ in chunk:
        ordered.append(by_key[first_sample.key])
    return ordered


@on_rank0
def _store(cache: SampleCache[Result], results: Sequence[VideoResult[Result]]) -> None:
    """Store the results. A bad video leaves nothing, so that the next call tries it again."""
    for result in results:
        if not result.error:
            cache.save(result.samples, result.results)
