"""Dealing out videos, each to one rank, by what they cost."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice, tee
from typing import TypeVar

from video_opd.data.loading import FailureTracker, fingerprints, load_ahead
from video_opd.data.samples import Sample, VideoSamples, samples_digest
from video_opd.distributed import world
from video_opd.utils.batching import run_batched
from video_opd.utils.errors import UserError, VideoError
from video_opd.utils.progress import progress

Loaded = TypeVar("Loaded")
Result = TypeVar("Result")
Cost = Callable[[VideoSamples], int]

_BRANCH_TOKENS = 60
_VIDEOS_A_TURN = (
    4  # for each rank, between two exchanges of results; more would lose more in a kill
)


def attach_fingerprints(samples: Sequence[Sample]) -> dict[str, str]:
    """Gives each sample its video's fingerprint, and returns them by the videos' names."""
    found = world.run_on_rank0_and_broadcast(fingerprints, samples)
    for sample in samples:
        sample.fingerprint = found.get(sample.video_name, "")
    return found


def shard_batches(
    batches: Iterable[Sequence[VideoSamples]],
    cost: Cost,
    load: Callable[[VideoSamples], Loaded],
    workers: int,
    bad: FailureTracker,
) -> Generator[Iterator[tuple[VideoSamples, Loaded | VideoError]]]:
    """This rank's videos of each batch, loaded ahead. Use up one batch before asking for the next."""
    ahead, shares = tee(world.share(batch, cost) for batch in batches)
    with closing(load_ahead(chain.from_iterable(ahead), load, workers, bad)) as videos:
        for share in shares:
            yield islice(videos, len(share))


def map_videos(
    title: str,
    groups: Sequence[VideoSamples],
    cost: Cost,
    load: Callable[[VideoSamples], Loaded],
    work: Callable[[VideoSamples, Loaded], Result],
    workers: int,
    bad: FailureTracker,
    at_once: int,
) -> Generator[tuple[VideoSamples, Result | VideoError]]:
    """Every video's result, in order, on every rank. A rank's videos share their passes, `at_once` at a time."""

    def attempt(group: VideoSamples, video: Loaded | VideoError) -> tuple[str, Result | VideoError]:
        try:
            return group[0].key, video if isinstance(video, VideoError) else work(group, video)
        except VideoError as error:  # a long video is still being read
            bad.record(group[0], error)
            return group[0].key, error

    at_once = min(world.gather(at_once))
    width = max(_VIDEOS_A_TURN, at_once) * world.size() if world.size() > 1 else at_once
    turns = [list(groups[at : at + width]) for at in range(0, len(groups), width)]
    with (
        closing(shard_batches(turns, cost, load, workers, bad)) as shares,
        progress(title, len(groups)) as advance,
    ):
        for turn, share in zip(turns, shares, strict=True):
            mine = dict(run_batched((partial(attempt, *each) for each in share), at_once))
            results = {
                key: result for theirs in world.gather(mine) for key, result in theirs.items()
            }
            sync_bad_videos(bad)
            for group in turn:
                advance("")
                yield group, results[group[0].key]


def sync_bad_videos(bad: FailureTracker) -> None:
    """A rank's own videos are no fair sample: bad ones cost nothing, so the idlest gets them all."""
    news = [item for theirs in world.gather(bad.news) for item in theirs]
    for sample, error in news:
        bad.record(sample, error)
    bad.news.clear()
    if any(error for _, error in news):
        bad.stop_if_most_are_bad()


def token_costs(groups: Sequence[VideoSamples], video_tokens: Cost) -> Cost:
    """The tokens of each of these groups, the same on all ranks. One rank alone has no need to look."""
    if world.size() == 1:
        return len
    found = [group[0] for group in groups if group[0].path]
    if len(set(world.gather(samples_digest(found)))) > 1:
        raise UserError(
            "The ranks find different videos or samples. Every node needs the same files."
        )
    mine = {group[0].key: video_tokens(group) for group in groups[world.rank() :: world.size()]}
    tokens = {key: count for theirs in world.gather(mine) for key, count in theirs.items()}
    return lambda group: tokens[group[0].key] + _BRANCH_TOKENS * len(group)
