"""Dealing out videos, each to one rank, by what they cost."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice, tee
from typing import TypeVar

from video_opd.data.failures import FailureTracker
from video_opd.data.loading import fingerprints, load_ahead, measure_durations
from video_opd.data.samples import Sample, VideoSamples, samples_digest
from video_opd.distributed import world
from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.utils.errors import UserError, VideoError

Loaded = TypeVar("Loaded")
Cost = Callable[[VideoSamples], int]

_COMPLETION_TOKENS = 60


def attach_fingerprints(samples: Sequence[Sample]) -> dict[str, str]:
    """Give each sample its video's fingerprint, and return the fingerprints by video name."""
    fingerprint_of = on_rank0_and_broadcast(fingerprints)(samples)
    for sample in samples:
        sample.fingerprint = fingerprint_of.get(sample.video_name, "")
    return fingerprint_of


def shared_durations(samples: Sequence[Sample]) -> dict[str, float]:
    """Return the seconds of each readable clip by its `clip_id`, measured once for all ranks."""
    return on_rank0_and_broadcast(measure_durations)(samples)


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


def sync_bad_videos(bad: FailureTracker) -> None:
    """A rank's own videos are no fair sample: bad ones cost nothing, so the idlest gets them all."""
    news = [item for theirs in world.gather(bad.unshared) for item in theirs]
    for sample, error in news:
        bad.record(sample, error)
    bad.unshared.clear()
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
    return lambda group: tokens[group[0].key] + _COMPLETION_TOKENS * len(group)
