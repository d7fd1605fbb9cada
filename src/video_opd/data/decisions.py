"""A person's decisions in a review overrule the other rows of the same video and query.

A rejection is a row that says none of a clip. Rows with different clips are never joined, so
whatever they say against each other is settled here, before that.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from video_opd.data.samples import ReviewDecision, Sample, clashes, normalize_query
from video_opd.grounding.sets import subtract_spans
from video_opd.grounding.spans import Span, overlaps_any

# What a labelled span leaves of a rejected stretch is only its blurred edge if it is this short.
_MIN_PIECE_SECONDS = 0.5


@dataclass
class _Known:
    """What people have said of one query in one video. Times count from the video's start."""

    labelled: list[Span] = field(default_factory=list)  # in a review or not
    accepted: list[Span] = field(default_factory=list)
    rejected: list[Span] = field(default_factory=list)


def apply_decisions(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples without what contradicts a decision, and with what has been ruled out."""
    if not any(sample.decision for sample in samples):
        return list(samples)
    known_by_question = _known_by_question(samples)

    settled = []
    for sample in samples:
        known = known_by_question.get(_question(sample))
        if sample.problem or known is None:
            settled.append(sample)
        elif sample.is_rejected_stretch:
            settled += _outside_labels(sample, known)
        else:
            settled += _overruled(sample, known)
    return settled


def _question(sample: Sample) -> tuple[object, str]:
    # The path comes first, since two names can mean one file.
    return sample.path or sample.video_name, normalize_query(sample.query)


def _known_by_question(samples: Sequence[Sample]) -> dict[object, _Known]:
    known_by_question: dict[object, _Known] = defaultdict(_Known)
    stretches = []
    for sample in samples:
        if sample.problem or sample.by_model:
            continue
        known = known_by_question[_question(sample)]
        spans = sample.label_in_video or ()
        known.labelled += spans
        if sample.decision == ReviewDecision.ACCEPTED:
            known.accepted += spans
        if sample.is_rejected_stretch:
            stretches.append(sample)

    # This needs every label of its question, and so comes second.
    for stretch in stretches:
        known = known_by_question[_question(stretch)]
        known.rejected += _uncontested_pieces(stretch, known)
    return known_by_question


def _uncontested_pieces(stretch: Sample, known: _Known) -> list[Span]:
    """Return the parts of a rejected stretch in which no person has labelled the query."""
    assert stretch.clip is not None
    if not overlaps_any(stretch.clip, known.labelled):
        return [stretch.clip]

    pieces = subtract_spans(stretch.clip, known.labelled)
    return [piece for piece in pieces if piece.length >= _MIN_PIECE_SECONDS]


def _outside_labels(stretch: Sample, known: _Known) -> list[Sample]:
    """Return a rejected stretch as a sample for each piece of it that stands."""
    samples = []
    for piece in _uncontested_pieces(stretch, known):
        samples.append(replace(stretch, clip=piece, duration=round(piece.length, 6)))
    return samples


def _overruled(sample: Sample, known: _Known) -> list[Sample]:
    """Return what the decisions leave of a row that is no rejection: one sample, or none."""
    if not (known.accepted or known.rejected):
        return [sample]

    if sample.absent:
        shows_an_event = bool(known.accepted)
        if sample.clip:
            shows_an_event = overlaps_any(sample.clip, known.accepted)
        return [] if shows_an_event else [sample]

    sample = replace(sample, ruled_out=tuple(known.rejected))
    if not (sample.by_model and sample.spans):
        return [sample]

    # A model's span gives way to a person's edges for the same event, and to a rejection.
    decided = [*known.accepted, *known.rejected]
    kept = []
    for span, span_in_video in zip(sample.spans, sample.label_in_video or (), strict=True):
        if not clashes(span_in_video, decided):
            kept.append(span)
    if not kept:
        return []

    # Some of a dropped span may lie outside what the person looked at, and that is now unknown.
    has_lost_spans = len(kept) < len(sample.spans)
    return [replace(sample, spans=tuple(kept), partial=has_lost_spans)]
