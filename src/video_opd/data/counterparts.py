"""Each rejected stretch gets a counterpart: a clip of the same length that holds an event.

A stretch is much shorter than the other samples, and cannot be widened, since nobody has looked at
the footage around it. Alone, the stretches would teach a model to say none of any short clip.
"""

import logging
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from random import Random

from video_opd.data.samples import Sample, normalize_query, number_repeats
from video_opd.data.windows import events_of, seen_through
from video_opd.grounding.spans import Span

log = logging.getLogger(__name__)

_MAX_DRAWS = 8  # a draw fails if the clip's edge leaves only a sliver of an event


def with_counterparts(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples with a counterpart for each rejected stretch.

    If no sample has an event to cut one from, the stretches are left out.
    """
    stretches = [sample for sample in samples if sample.is_rejected_stretch]
    if not stretches:
        return list(samples)

    sources = [sample for sample in samples if sample.spans]
    if not sources:
        log.warning(
            "Leaving out %d rejected stretches, which alone would teach only the answer none. "
            "Accept or add some spans too.",
            len(stretches),
        )
        return [sample for sample in samples if not sample.is_rejected_stretch]

    sources_by_likeness = defaultdict(list)
    for source in sorted(sources, key=_known_length):
        for likeness in _likenesses(source):
            sources_by_likeness[likeness].append(source)

    counterparts = []
    for stretch in stretches:
        pools = [sources_by_likeness[likeness] for likeness in _likenesses(stretch)]
        counterparts += _counterpart(stretch, pools)
    number_repeats(counterparts)

    log.info(
        "Each rejected stretch gets an equally long clip that holds an event: %d of %d have one.",
        len(counterparts),
        len(stretches),
    )
    return [*samples, *counterparts]


def _likenesses(sample: Sample) -> list[tuple[object, ...]]:
    """Return what a counterpart may share with a stretch, the best first.

    The more they share, the less a model can tell them apart by anything but the event.
    """
    query = normalize_query(sample.query)
    return [(query, sample.path or sample.video_name), (query,), ()]


def _known_length(sample: Sample) -> float:
    """Return how long the footage is at least. No video is opened, so a resumed run agrees."""
    return sample.duration or max(span.end for span in sample.spans)


def _counterpart(stretch: Sample, pools: Sequence[Sequence[Sample]]) -> list[Sample]:
    """Return one counterpart, from the first pool that has one. Each is sorted by length.

    A stretch that is longer than all footage with an event is no short clip, and gets none.
    """
    assert stretch.clip is not None
    length = stretch.clip.length

    # With the stretch as the seed, the clip is the same on every rank and in every run.
    rng = Random(stretch.key)
    for pool in pools:
        first_longer = bisect_right(pool, length, key=_known_length)
        if first_longer == len(pool):
            continue
        for _ in range(_MAX_DRAWS):
            source = pool[rng.randrange(first_longer, len(pool))]
            clips = seen_through(_clip_at_an_event(source, length, rng), [source])
            if clips and clips[0].spans:
                return clips
    return []


def _clip_at_an_event(source: Sample, length: float, rng: Random) -> Span:
    """Return a clip of this length that holds as much as it can of one of the source's events."""
    event = rng.choice(events_of(source))

    # Between these two starts, the shorter of the clip and the event lies within the other.
    start = rng.uniform(event.start, event.end - length)
    latest_start = _known_length(source) - length
    start = min(max(round(start, 3), 0.0), latest_start)
    return Span(0.0, length).shifted(start)
