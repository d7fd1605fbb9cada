"""These functions turn the rows of an annotation file into the samples that a job works on.

They join the rows of one query, drop invalid and unsure labels, and add queries that are
probably absent.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from random import Random

from video_opd.config.data import LabelOptions, RowOptions
from video_opd.data.decisions import apply_decisions
from video_opd.data.readers import DataSource, describe_data
from video_opd.data.samples import BY_GUESS, Sample, VideoSamples, group_by_video, normalize_query
from video_opd.grounding.sets import merge_spans
from video_opd.grounding.spans import Span

log = logging.getLogger(__name__)


def valid_queries(samples: Iterable[Sample]) -> list[Sample]:
    """Return the samples that have no problem, and are no multiple-choice question."""
    return [sample for sample in samples if not (sample.problem or sample.choice)]


def apply_row_options(samples: Sequence[Sample], options: RowOptions) -> list[Sample]:
    """Return the samples as --join-rows and --negatives ask for them."""
    occurrences = as_occurrences(samples, join_rows=options.join_rows)
    if options.negatives:
        return with_negatives(occurrences, options.negatives)
    return occurrences


def as_occurrences(samples: Sequence[Sample], *, join_rows: bool | None) -> list[Sample]:
    """Join the rows of one video and query. By default, a published set's rows stay apart."""
    samples = apply_decisions(samples)
    if join_rows is None:
        # A published set's official scores count each row by itself.
        own_rows = [sample for sample in samples if not sample.published]
        return merge_rows(samples, among=own_rows)
    if join_rows:
        return merge_rows(samples)
    return list(samples)


def duplicate_rows(samples: Iterable[Sample]) -> list[list[Sample]]:
    """Return each group of two or more valid rows that share their video and their query."""
    rows_by_question: dict[object, list[Sample]] = defaultdict(list)
    for sample in valid_queries(samples):
        # The path comes first, since two names can mean one file.
        video = sample.path or sample.video_name
        query = normalize_query(sample.query)
        rows_by_question[video, sample.clip, query].append(sample)
    return [rows for rows in rows_by_question.values() if len(rows) > 1]


def merge_rows(samples: Sequence[Sample], among: Sequence[Sample] | None = None) -> list[Sample]:
    """Replace each group of duplicate rows with one sample, in the place of its first row.

    With `among`, only those rows are joined.
    """
    if among is None:
        among = samples

    # Samples cannot be hashed, and two rows can be equal, so they are told apart by identity.
    replacements: dict[int, Sample | None] = {}
    for rows in duplicate_rows(among):
        for row in rows:
            replacements[id(row)] = None
        replacements[id(rows[0])] = _merged(rows)

    merged = []
    for sample in samples:
        replacement = replacements.get(id(sample), sample)
        if replacement is not None:
            merged.append(replacement)
    return merged


def _merged(rows: Sequence[Sample]) -> Sample:
    """Return one sample with the spans of all the rows, and the lowest of their confidences."""
    # A person's "none" overrules what a model found.
    persons_rows = [row for row in rows if row.labelled and not row.by_model]
    if persons_rows and _all_say_none(persons_rows):
        rows = persons_rows

    spans: list[Span] = []
    says_none = False
    for row in rows:
        spans += row.spans
        says_none = says_none or row.absent

    # In a review, two accepted hits may show one event, and any row may have lost a span.
    is_partial = rows[0].partial
    if any(row.decision or row.ruled_out for row in rows):
        spans = merge_spans(spans)
        is_partial = any(row.partial for row in rows)

    least_sure = min(rows, key=_confidence_rank)
    return replace(
        rows[0],
        spans=tuple(dict.fromkeys(spans)),  # each once, in order
        absent=says_none and not spans,
        partial=is_partial,
        labelled_by=least_sure.labelled_by,
        confidence=least_sure.confidence,
    )


def _all_say_none(rows: Sequence[Sample]) -> bool:
    """Return whether every row is labelled as absent, and none by a mere guess."""
    return all(row.absent and row.labelled_by != BY_GUESS for row in rows)


def _confidence_rank(row: Sample) -> float:
    # A person's label has no confidence, and ranks above any model's.
    if row.confidence is None:
        return math.inf
    return row.confidence


def mark_partial(samples: Sequence[Sample], *, exhaustive: bool) -> list[Sample]:
    """Mark the labels that may leave occurrences out, unless all are known to be `exhaustive`."""
    if exhaustive:
        return list(samples)

    marked = []
    for sample in samples:
        # A model that labelled a video has searched all of it, with these exceptions.
        has_gaps = sample.unread or sample.partial or sample.is_search_hit
        was_searched_fully = sample.by_model and not has_gaps
        is_partial = bool(sample.spans) and not was_searched_fully
        marked.append(replace(sample, partial=is_partial))
    return marked


def drop_invalid(samples: Sequence[Sample], files: DataSource) -> list[Sample]:
    """Return the samples that have no problem, and warn of the others."""
    valid, invalid = valid_and_invalid(samples)
    if invalid:
        log.warning(
            "Leaving out %d samples of %s (`video-opd check` lists them); %s: %s.",
            len(invalid),
            describe_data(files),
            invalid[0].location,
            invalid[0].problem,
        )
    return valid


def valid_and_invalid(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return the samples that have no problem, and those that have one."""
    valid = []
    invalid = []
    for sample in samples:
        if sample.problem:
            invalid.append(sample)
        else:
            valid.append(sample)
    return valid, invalid


def is_unsure(sample: Sample, min_confidence: float) -> bool:
    """Return whether a model labelled the sample with too little confidence, or failed to."""
    if not sample.by_model:
        return False

    if not sample.labelled:
        confidence = 0.0
    elif sample.confidence is None:
        # An index gives its nearest moments even for a query that never occurs.
        confidence = 0.0 if sample.is_search_hit else 1.0
    else:
        confidence = sample.confidence
    return confidence < min_confidence


def filter_by_confidence(samples: Sequence[Sample], options: LabelOptions) -> list[Sample]:
    """Return the samples without those whose label is below the confidence threshold."""
    kept = [sample for sample in samples if not is_unsure(sample, options.min_confidence)]
    if len(kept) < len(samples):
        log.warning(
            "Leaving out %d model-labelled samples under a confidence of %g. "
            "Lower --min-confidence, or correct them. "
            "To accept one as it is, empty its labelled_by.",
            len(samples) - len(kept),
            options.min_confidence,
        )
    return kept


def with_negatives(samples: Sequence[Sample], share: float) -> list[Sample]:
    """Give each video other videos' queries as absent, `share` times as many as it has itself."""
    # Further queries that are absent from a rejected stretch would make short clips mean none.
    asked = [sample for sample in valid_queries(samples) if not sample.is_rejected_stretch]
    groups = group_by_video(asked)

    wording_of = {}  # one way of writing each normalized query
    for group in groups:
        for sample in group:
            wording_of[normalize_query(sample.query)] = sample.query

    # Sorted, so that a draw does not depend on the order of the rows.
    all_queries = sorted(wording_of)

    negatives = []
    for group in groups:
        for query in _draw_other_queries(group, all_queries, share):
            negatives.append(_guessed_absent(group[0], wording_of[query]))

    log.warning(
        "Adding %d absent queries, taken from other videos. "
        "They are guesses, and wrong wherever such a query occurs with no row of its own.",
        len(negatives),
    )
    return [*samples, *negatives]


def _draw_other_queries(group: VideoSamples, all_queries: list[str], share: float) -> list[str]:
    # With its name as the seed, a video gets the same queries on every rank and in every run.
    rng = Random(group[0].clip_id)
    own_queries = {normalize_query(sample.query) for sample in group}

    # Rounding at random meets the share on average, even with one query to a video.
    count = math.floor(share * len(own_queries) + rng.random())

    # Enough are drawn to leave `count` once the video's own are taken out.
    draw_count = min(len(all_queries), count + len(own_queries))
    drawn = rng.sample(all_queries, draw_count)
    other_queries = [query for query in drawn if query not in own_queries]
    return other_queries[:count]


def _guessed_absent(neighbour: Sample, query: str) -> Sample:
    """Return a sample which says that the query does not occur in `neighbour`'s video."""
    return replace(
        neighbour,
        query=query,
        spans=(),
        absent=True,
        id=None,
        repeat=0,
        labelled_by=BY_GUESS,
        confidence=None,
        partial=False,
        decision=None,
        ruled_out=(),
    )
