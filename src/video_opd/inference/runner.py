"""The one driver that puts samples to models, video by video.

It skips what a cache holds, shares the rest among the ranks, decodes ahead, batches videos, records
the bad ones and stores each result. A command supplies only the work for one video.
"""

import logging
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample, VideoSamples, group_by_video
from video_opd.distributed import world
from video_opd.distributed.devices import explain_out_of_memory
from video_opd.distributed.rank0 import on_rank0, on_rank0_and_broadcast
from video_opd.distributed.videos import shard_batches, sync_bad_videos, token_costs
from video_opd.inference.caching import SampleCache
from video_opd.inference.loaded_video import PassCounts
from video_opd.inference.model_set import ModelSet
from video_opd.utils.batching import run_batched
from video_opd.utils.errors import VideoError
from video_opd.utils.progress import progress

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)

# For each rank, between two exchanges of results. More would idle less, and lose more in a kill.
_VIDEOS_PER_EXCHANGE = 4


class VideoWork(Protocol[Result_co]):
    """What a command does with one video."""

    @property
    def models(self) -> ModelSet:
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
    stored = _load_stored(cache, groups) if cache else [{} for _ in groups]
    _note_stored(groups, stored, failures)

    pending_groups = []
    for group, known in zip(groups, stored, strict=True):
        pending_groups.append([sample for index, sample in enumerate(group) if index not in known])
    runnable = [pending for pending in pending_groups if pending and pending[0].path]

    with closing(_compute(title, runnable, work, failures, cache)) as computed:
        for group, known, pending in zip(groups, stored, pending_groups, strict=True):
            if not pending:
                new: VideoResult[Result] = VideoResult(pending)
            elif pending[0].path:
                new = next(computed)
            else:
                new = VideoResult(pending, error=VideoError(failures.reasons[pending[0].video]))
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
            result = cache.load(sample) if sample.path else None
            if result is not None:
                known[index] = result
        stored.append(known)
    return stored


def _note_stored(
    groups: Sequence[VideoSamples], stored: Sequence[dict[int, Result]], failures: FailureTracker
) -> None:
    # Stored videos count as readable. Or a second call would try only the bad ones, and stop.
    for group, known in zip(groups, stored, strict=True):
        if known:
            failures.record(group[0], None)

    stored_count = sum(len(known) for known in stored)
    if stored_count:
        sample_count = sum(len(group) for group in groups)
        log.info("%d of %d answers are stored already.", stored_count, sample_count)


def _merged(
    group: VideoSamples, known: dict[int, Result], new: VideoResult[Result]
) -> VideoResult[Result]:
    """Return a video's stored and new results together, in the order of its samples."""
    if new.error:
        return VideoResult(group, error=new.error)

    new_results = iter(new.results)
    results = [known[index] if index in known else next(new_results) for index in range(len(group))]
    return VideoResult(group, results, passes=new.passes)


def _compute(
    title: str,
    groups: Sequence[VideoSamples],
    work: VideoWork[Result] | Callable[[], VideoWork[Result]],
    failures: FailureTracker,
    cache: SampleCache[Result] | None,
) -> Generator[VideoResult[Result]]:
    """Do the work on each video, and yield the results in order. Nothing runs before the first."""
    if callable(work):
        work = work()
    models = work.models
    cost = token_costs(groups, models.student.prompt_builder.video_tokens)

    batch_size = min(world.gather(models.batch_size()))
    chunks = _chunks(groups, batch_size)
    shares = shard_batches(chunks, cost, work.load, models.workers, failures)

    try:
        with closing(shares), progress(title, len(groups)) as advance:
            for chunk, own_videos in zip(chunks, shares, strict=True):
                tasks = (partial(_attempt, work, failures, *loaded) for loaded in own_videos)
                results = _exchange(list(run_batched(tasks, batch_size)), chunk)
                if cache:
                    _store(cache, results)
                sync_bad_videos(failures)

                for result in results:
                    advance("")
                    yield result
    finally:
        models.release_decoders()


def _chunks(groups: Sequence[VideoSamples], batch_size: int) -> list[Sequence[VideoSamples]]:
    """Divide the videos into the chunks after each of which the ranks exchange their results."""
    size = batch_size
    if world.size() > 1:
        size = max(_VIDEOS_PER_EXCHANGE, batch_size) * world.size()
    return [groups[start : start + size] for start in range(0, len(groups), size)]


def _attempt(
    work: VideoWork[Result], failures: FailureTracker, samples: VideoSamples, video: Any
) -> VideoResult[Result]:
    """Do the work on one video. A video that turns out to be bad gives an error, and raises none."""
    if isinstance(video, VideoError):
        return VideoResult(samples, error=video)

    try:
        with explain_out_of_memory(samples[0].video):
            results = work.run(samples, video)
    except VideoError as error:  # a long video is still being read while it is searched
        failures.record(samples[0], error)
        return VideoResult(samples, error=error)
    return VideoResult(samples, results, passes=video.close())


def _exchange(
    own_results: list[VideoResult[Result]], chunk: Sequence[VideoSamples]
) -> list[VideoResult[Result]]:
    """Return all ranks' results, in the chunk's order."""
    by_key = {}
    for rank_results in world.gather(own_results):
        for result in rank_results:
            by_key[result.samples[0].key] = result
    return [by_key[group[0].key] for group in chunk]


@on_rank0
def _store(cache: SampleCache[Result], results: Sequence[VideoResult[Result]]) -> None:
    for result in results:
        if not result.error:
            cache.save(result.samples, result.results)
