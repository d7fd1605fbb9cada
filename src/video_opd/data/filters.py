"""Making samples of samples: joining rows, cutting long videos into windows, and guessing negatives."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random

from video_opd.config.data import LabelOptions, RowOptions
from video_opd.data.readers import DataSource, describe_data
from video_opd.data.samples import BY_GUESS, Sample, group_by_video
from video_opd.grounding.sets import merge_spans
from video_opd.grounding.spans import Span, intersection

log = logging.getLogger(__name__)

WINDOW_SLACK = 1.1  # a video that is this much longer than a window still takes one look
_SLIVER = (
    0.5  # seconds; less of a moment than this, at a window's edge, is neither there nor absent
)


def duplicate_rows(samples: Iterable[Sample]) -> list[list[Sample]]:
    """The sound rows that have their video and their query in common with another."""
    alike: dict[object, list[Sample]] = defaultdict(list)
    for s in (s for s in samples if not (s.problem or s.choice)):
        alike[s.path or s.video_name, s.clip, normalize_query(s.query)].append(s)
    return [rows for rows in alike.values() if len(rows) > 1]


def merge_rows(samples: Sequence[Sample], among: Sequence[Sample] | None = None) -> list[Sample]:
    """Such rows as one, in the first one's place, with all of their spans. It is as sure as the least sure."""
    instead: dict[int, Sample | None] = {}
    for rows in duplicate_rows(samples if among is None else among):
        spans = tuple(dict.fromkeys(span for row in rows for span in row.spans))
        least = min(rows, key=lambda row: math.inf if row.confidence is None else row.confidence)
        whole = replace(rows[0], spans=spans, absent=not spans and any(row.absent for row in rows))
        whole.labelled_by, whole.confidence = least.labelled_by, least.confidence
        instead |= dict.fromkeys(map(id, rows)) | {id(rows[0]): whole}
    return [kept for sample in samples if (kept := instead.get(id(sample), sample))]


def as_occurrences(samples: Sequence[Sample], join_rows: bool | None) -> list[Sample]:
    """Join the rows of one video and query: all of them, none, or by default those of no published set."""
    if join_rows is None:
        return merge_rows(samples, among=[sample for sample in samples if not sample.published])
    return merge_rows(samples) if join_rows else list(samples)


def mark_partial(samples: Sequence[Sample], exhaustive: bool) -> list[Sample]:
    """Mark the labels that may leave occurrences out. A model that labelled a video has searched all of it."""
    if exhaustive:
        return list(samples)
    return [
        replace(sample, partial=bool(sample.spans) and not sample.by_model) for sample in samples
    ]


def drop_invalid(samples: Sequence[Sample], files: DataSource) -> list[Sample]:
    if flawed := [sample for sample in samples if sample.problem]:
        told = (len(flawed), describe_data(files), flawed[0].location, flawed[0].problem)
        log.warning("Leaving out %d samples of %s (`video-opd check` lists them); %s: %s.", *told)
    return [sample for sample in samples if not sample.problem]


def is_unsure(sample: Sample, least: float) -> bool:
    """Whether a model labelled it with too little confidence, or failed to label it."""
    confidence = 0 if not sample.labelled else 1 if sample.confidence is None else sample.confidence
    return sample.by_model and confidence < least


def filter_by_confidence(samples: Sequence[Sample], options: LabelOptions) -> list[Sample]:
    kept = [sample for sample in samples if not is_unsure(sample, options.min_confidence)]
    if unsure := len(samples) - len(kept):
        remedy = "Lower --min-confidence, or correct them and mark them as yours; in a table, empty their labelled_by."
        log.warning(
            "Leaving out %d model-labelled samples under a confidence of %g. %s",
            unsure,
            options.min_confidence,
            remedy,
        )
    return kept


def apply_row_options(samples: Sequence[Sample], options: RowOptions) -> list[Sample]:
    samples = as_occurrences(samples, join_rows=options.join_rows)
    return with_negatives(samples, options.negatives) if options.negatives else list(samples)


def tile_windows(duration: float, window: float) -> list[Span]:
    """Windows side by side. The last ends with the video, since a model may know only one length."""
    if not window or duration <= WINDOW_SLACK * window:
        return [Span(0.0, duration)]
    starts = (
        min(index * window, duration - window)
        for index in range(math.ceil(duration / window - 1e-6))
    )
    return [Span(round(start, 6), round(start + window, 6)) for start in starts]


def window_samples(
    samples: Sequence[Sample], window: float, durations: Mapping[str, float]
) -> list[Sample]:
    """Return a long video's samples once for each window.

    In a window that holds none of its spans, a partial label becomes unlabelled, and any other becomes absent.
    Footage is mostly empty, so a labelled video keeps only as many such windows as it has others.
    """
    cut: list[Sample] = []
    for group in group_by_video(samples):
        spans = tile_windows(durations.get(group[0].clip_id, 0), window)
        if len(spans) == 1:
            cut += group
            continue
        rows = merge_rows([sample for sample in group if not sample.problem])
        windows = [list(_seen_through(span, rows)) for span in spans]
        empty = [at for at, its in enumerate(windows) if all(map(_has_no_event, its))]
        spare = set(empty) - set(
            empty[:: max(1, math.ceil(len(empty) / max(1, len(windows) - len(empty))))]
        )
        cut += [sample for at, its in enumerate(windows) if at not in spare for sample in its]
        cut += [sample for sample in group if sample.problem]
    return cut


def split_into_windows(
    window: float, samples: Sequence[Sample], durations: Mapping[str, float], sets: bool
) -> list[Sample]:
    """For training. Only a model that answers with sets has a use for the windows in which a query is absent."""
    if not (long := sum(len(tile_windows(seconds, window)) > 1 for seconds in durations.values())):
        return list(samples)
    cut = window_samples(samples, window, durations)
    if not sets and (empty := sum(map(_has_no_event, cut))):
        log.warning(
            "Leaving out %d samples whose window holds no label. Give --sets to learn them.", empty
        )
        cut = [sample for sample in cut if not _has_no_event(sample)]
    log.info(
        "Cut %d videos into windows of %g s, which gives %d samples in all.", long, window, len(cut)
    )
    return cut


def with_negatives(samples: Sequence[Sample], share: float) -> list[Sample]:
    """Each video also gets queries of the others as absent, `share` as many as it has of its own."""
    groups = group_by_video(sample for sample in samples if not (sample.problem or sample.choice))
    wordings = {normalize_query(sample.query): sample.query for group in groups for sample in group}
    pool, guessed = sorted(wordings), []
    for group in groups:
        rng, own = Random(group[0].clip_id), {normalize_query(sample.query) for sample in group}
        count = math.floor(share * len(own) + rng.random())
        others = [
            each for each in rng.sample(pool, min(len(pool), count + len(own))) if each not in own
        ][:count]
        blank = replace(
            group[0],
            spans=(),
            absent=True,
            id=None,
            repeat=0,
            labelled_by=BY_GUESS,
            confidence=None,
        )
        guessed += [replace(blank, query=wordings[each]) for each in others]
    doubt = "They are guesses, and wrong wherever such a query occurs with no row of its own."
    log.warning("Adding %d absent queries, taken from other videos. %s", len(guessed), doubt)
    return [*samples, *guessed]


def _seen_through(window: Span, samples: Sequence[Sample]) -> Iterator[Sample]:
    for sample in samples:
        moments = merge_spans(sample.spans[:1] if sample.best_of > 1 else sample.spans)
        pieces = [(piece, span) for span in moments if (piece := intersection(span, window))]
        if all(piece == span or piece.end - piece.start >= _SLIVER for piece, span in pieces):
            offset = sample.clip.start if sample.clip else 0.0
            yield replace(
                sample,
                clip=window.shifted(offset),
                duration=round(window.end - window.start, 6),
                spans=tuple(piece.shifted(-window.start) for piece, _ in pieces),
                absent=sample.labelled and not (pieces or sample.partial),
                best_of=1,
            )


def _has_no_event(sample: Sample) -> bool:
    """Return whether the query is labelled in the video, but not in this window."""
    return sample.absent or (sample.partial and not sample.spans)


def normalize_query(query: str) -> str:
    """Return the query without what differs between two ways of typing it."""
    return query.casefold().rstrip(".")
