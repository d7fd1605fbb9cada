"""Sharing videos among the ranks by what they cost, and sharing what each rank learns of them."""

import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from io import BytesIO
from itertools import chain, islice, tee
from pathlib import Path
from typing import TypeVar

from video_opd.data.failures import FailureTracker
from video_opd.data.loading import fingerprint_videos, load_ahead, measure_durations
from video_opd.data.samples import Sample, VideoSamples
from video_opd.distributed import world
from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.utils import signals
from video_opd.utils.errors import VideoError

Loaded = TypeVar("Loaded")
Results = TypeVar("Results")
Cost = Callable[[VideoSamples], int]

_COMPLETION_TOKENS = 60  # of a usual query with its answer


def attach_fingerprints(samples: Sequence[Sample]) -> dict[str, str]:
    """Give each sample its video's fingerprint, and return the fingerprints by video name."""
    fingerprint_of = on_rank0_and_broadcast(fingerprint_videos)(samples)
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
    failures: FailureTracker,
) -> Generator[Iterator[tuple[VideoSamples, Loaded | VideoError]]]:
    """Yield this rank's videos of each batch, loaded ahead.

    The caller must use up one batch before it asks for the next.
    """
    # Loading runs ahead across the ends of batches, so it reads its own copy of the shares.
    shares_to_load, shares = tee(world.share(batch, cost) for batch in batches)
    groups = chain.from_iterable(shares_to_load)

    with closing(load_ahead(groups, load, workers, failures)) as loaded_videos:
        for share in shares:
            # Loading a video is the usual place to stop, but this rank may be given none.
            signals.raise_if_interrupted()
            yield islice(loaded_videos, len(share))


def sync_bad_videos(failures: FailureTracker) -> None:
    """Tell every rank which videos the others could read, and stop if most are failures.

    A rank's own videos are no fair sample. Bad ones cost nothing, so the idlest rank gets them all.
    """
    outcomes = []
    for rank_outcomes in world.gather(failures.unshared):
        outcomes += rank_outcomes

    for sample, error in outcomes:
        failures.record(sample, error)
    # Recording has listed the other ranks' outcomes too, but every rank knows those by now.
    failures.unshared.clear()

    if any(error for _, error in outcomes):
        failures.stop_if_most_are_bad()


def token_costs(groups: Sequence[VideoSamples], video_tokens: Cost) -> Cost:
    """Return a function that gives the tokens of each of these groups, the same on all ranks."""
    # A single rank takes every video whatever it costs, and so need not open any.
    if world.size() == 1:
        return len

    # Each rank opens a part of the videos.
    own_groups = groups[world.rank() :: world.size()]
    own_tokens = {group[0].key: video_tokens(group) for group in own_groups}
    tokens_by_key = {}
    for rank_tokens in world.gather(own_tokens):
        tokens_by_key.update(rank_tokens)

    def cost(group: VideoSamples) -> int:
        return tokens_by_key[group[0].key] + _COMPLETION_TOKENS * len(group)

    return cost


def gather_results(results: Results, groups: Sequence[VideoSamples]) -> list[Results]:
    """Return every rank's results about these groups, with the videos' paths as they are here.

    Another node may keep its copies of the videos elsewhere, and a result can hold its sample at
    any depth. So each path travels as its group's index.
    """
    if world.size() == 1:
        return [results]
    paths = [group[0].path for group in groups]

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            if isinstance(value, Path) and value in paths:
                return paths.index(value)
            return None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Path | None:
            return paths[index]

    own_message = BytesIO()
    Pickler(own_message).dump(results)
    messages = world.gather(own_message.getvalue())
    return [Unpickler(BytesIO(message)).load() for message in messages]
