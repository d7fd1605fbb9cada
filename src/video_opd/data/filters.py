"""These functions turn the rows of an annotation file into the samples that a job works on.

They join the rows of one query, drop invalid and unsure labels, cut long videos into windows, and
add queries that are probably absent.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from random import Random

from video_opd.config.data import LabelOptions, RowOptions
from video_opd.data.readers import DataSource, describe_data
from video_opd.data.samples import BY_GUESS, Sample, VideoSamples, group_by_video
from video_opd.grounding.sets import merge_spans
from video_opd.grounding.spans import Span, intersection

log = logging.getLogger(__name__)

# A video of up to this many windows' length still takes a single pass.
WINDOW_SLACK = 1.1

# If a window's edge leaves less than this of an event, the event is neither there nor absent.
_MIN_PIECE_SECONDS = 0.5


def normalize_query(query: str) -> str:
    """Return the query without what differs between two ways of typing it."""
    return query.casefold().rstrip(".")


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
        rows_by_question[video, sample.clip, normalize_query(sample.query)].append(sample)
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
    spans: list[Span] = []
    says_none = False
    for row in rows:
        spans += row.spans
        says_none = says_none or row.absent

    # A person's label has no confidence, and ranks above any model's.
    least_sure = min(rows, key=lambda row: math.inf if row.confidence is None else row.confidence)
    return replace(
        rows[0],
        spans=tuple(dict.fromkeys(spans)),  # each once, in order
        absent=says_none and not spans,
        labelled_by=least_sure.labelled_by,
        confidence=least_sure.confidence,
    )


def mark_partial(samples: Sequence[Sample], *, exhaustive: bool) -> list[Sample]:
    """Mark the labels that may leave occurrences out, unless all are known to be `exhaustive`."""
    if exhaustive:
        return list(samples)

    marked = []
    for sample in samples:
        # A model that labelled a video has searched all of it.
        is_partial = bool(sample.spans) and not sample.by_model
        marked.append(replace(sample, partial=is_partial))
    return marked


def drop_invalid(samples: Sequence[Sample], files: DataSource) -> list[Sample]:
    """Return the samples that have no problem, and warn of the others."""
    valid, invalid = _valid_and_invalid(samples)
    if invalid:
        log.warning(
            "Leaving out %d samples of %s (`video-opd check` lists them); %s: %s.",
            len(invalid),
            describe_data(files),
            invalid[0].location,
            invalid[0].problem,
        )
    return valid


def _valid_and_invalid(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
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
        confidence = 1.0
    else:
        confidence = sample.confidence
    return confidence < min_confidence


def filter_by_confidence(samples: Sequence[Sample], options: LabelOptions) -> list[Sample]:
    """Return the samples without those whose label is below the confidence threshold."""
    kept = [sample for sample in samples if not is_unsure(sample, options.min_confidence)]
    if len(kept) < len(samples):
        log.warning(
            "Leaving out %d model-labelled samples under a confidence of %g. "
            "Lower --min-confidence, or correct them and mark them as yours; "
            "in a table, empty their labelled_by.",
            len(samples) - len(kept),
            options.min_confidence,
        )
    return kept


def with_negatives(samples: Sequence[Sample], share: float) -> list[Sample]:
    """Give each video other videos' queries as absent, `share` times as many as it has itself."""
    groups = group_by_video(valid_queries(samples))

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
    drawn = rng.sample(all_queries, min(len(all_queries), count + len(own_queries)))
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
    )


def tile_windows(duration: float, window: float) -> list[Span]:
    """Return windows that lie side by side and cover a video."""
    if not window or duration <= WINDOW_SLACK * window:
        return [Span(0.0, duration)]

    # The tolerance keeps a rounding error from adding a window.
    window_count = math.ceil(duration / window - 1e-6)

    windows = []
    for index in range(window_count):
        # The last one is moved back and not cut short, since a model may know only one length.
        start = min(index * window, duration - window)
        windows.append(Span(round(start, 6), round(start + window, 6)))
    return windows


def split_into_windows(
    window: float, samples: Sequence[Sample], durations: Mapping[str, float], *, sets: bool
) -> list[Sample]:
    """Cut long videos into windows for training, and log what that gives."""
    long_count = sum(len(tile_windows(seconds, window)) > 1 for seconds in durations.values())
    if not long_count:
        return list(samples)

    windowed = window_samples(samples, window, durations)

    # Only a model that answers with sets can say that a window holds nothing.
    if not sets:
        with_events = [sample for sample in windowed if not _has_no_event(sample)]
        if len(with_events) < len(windowed):
            log.warning(
                "Leaving out %d samples whose window holds no label. Give --sets to learn them.",
                len(windowed) - len(with_events),
            )
        windowed = with_events

    log.info(
        "Cut %d videos into windows of %g s, which gives %d samples in all.",
        long_count,
        window,
        len(windowed),
    )
    return windowed


def window_samples(
    samples: Sequence[Sample], window: float, durations: Mapping[str, float]
) -> list[Sample]:
    """Return a long video's samples once for each window. `durations` is keyed by `clip_id`.

    In a window that holds none of its spans, a partial label becomes unlabelled, and any other
    becomes absent.
    """
    windowed: list[Sample] = []
    for group in group_by_video(samples):
        tiles = tile_windows(durations.get(group[0].clip_id, 0), window)
        if len(tiles) == 1:
            windowed += group
            continue

        # Unjoined, one row of a query would call a window empty that holds another row's span.
        valid, invalid = _valid_and_invalid(group)
        rows = merge_rows(valid)
        samples_by_window = [_seen_through(tile, rows) for tile in tiles]
        for window_group in _subsample_empty_windows(samples_by_window):
            windowed += window_group
        windowed += invalid
    return windowed


def _subsample_empty_windows(windows: list[VideoSamples]) -> list[VideoSamples]:
    """Keep at most one empty window for each that has an event, since footage is mostly empty."""
    empty_indices = []
    for index, samples in enumerate(windows):
        if all(_has_no_event(sample) for sample in samples):
            empty_indices.append(index)

    # Those that stay are spread evenly. A video with no event at all still keeps one.
    max_empty = max(1, len(windows) - len(empty_indices))
    stride = max(1, math.ceil(len(empty_indices) / max_empty))
    dropped = set(empty_indices) - set(empty_indices[::stride])
    return [samples for index, samples in enumerate(windows) if index not in dropped]


def _seen_through(window: Span, samples: Sequence[Sample]) -> VideoSamples:
    """Return the samples as queries about one window, with their labels in the window's time."""
    windowed = []
    for sample in samples:
        spans = _label_inside(window, sample)
        if spans is None:
            continue

        # The window is counted from the sample's clip, and a clip from the video's start.
        clip_start = sample.clip.start if sample.clip else 0.0
        windowed_sample = replace(
            sample,
            clip=window.shifted(clip_start),
            duration=round(window.length, 6),
            spans=tuple(spans),
            absent=sample.labelled and not (spans or sample.partial),
            best_of=1,
        )
        windowed.append(windowed_sample)
    return windowed


def _label_inside(window: Span, sample: Sample) -> list[Span] | None:
    """Return the label's pieces in the window's time, or None if an edge leaves only a sliver."""
    # With best_of, the spans are several opinions of one event, so the first stands for them.
    events = sample.spans[:1] if sample.best_of > 1 else sample.spans

    pieces = []
    for event in merge_spans(events):
        piece = intersection(event, window)
        if piece is None:
            continue
        if piece != event and piece.length < _MIN_PIECE_SECONDS:
            return None
        pieces.append(piece.shifted(-window.start))
    return pieces


def _has_no_event(sample: Sample) -> bool:
    """Return whether the query is labelled in the video, but not in this window."""
    return sample.absent or (sample.partial and not sample.spans)
