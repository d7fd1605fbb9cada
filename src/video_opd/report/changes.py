"""Before beside after: which samples got better and which worse, and in what parts of the data."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from video_opd.data.samples import Sample, normalize_query
from video_opd.inference.prediction import Prediction
from video_opd.report.scores import sample_score

MAX_LISTED = 20  # of the samples that got worse, and of a breakdown's rows
_HIT_IOU = 0.5
_MIN_IOU_CHANGE = 0.01  # a smaller one counts as none; page.js has the same number
_BUCKET_COUNT = 4


@dataclass(frozen=True, slots=True)
class SampleScores:
    """One sample's scores before and after. With only one model, both are that model's."""

    sample: Sample
    before: float
    after: float

    @property
    def gain(self) -> float:
        """The change of the score, which is negative for a loss."""
        return self.after - self.before

    @property
    def is_better(self) -> bool:
        """Whether the score rose by enough to count."""
        return self.after > self.before + _MIN_IOU_CHANGE

    @property
    def is_worse(self) -> bool:
        """Whether the score fell by enough to count."""
        return self.after < self.before - _MIN_IOU_CHANGE


@dataclass
class ChangeCounts:
    """How many samples changed in each way."""

    samples: int
    better: int = 0
    worse: int = 0
    new_hits: int = 0
    new_misses: int = 0
    zeros_before: int = 0
    zeros_after: int = 0
    regressions: list[SampleScores] = field(default_factory=list)  # the greatest losses


@dataclass(frozen=True)
class BreakdownRow:
    """The mean scores of one part of the samples, in percent."""

    label: str
    samples: int
    worse: int
    before: float
    after: float


def score_samples(
    before: Sequence[Prediction], after: Sequence[Prediction], *, sets: bool
) -> list[SampleScores]:
    """Return each sample's two scores, from two models' predictions for the same samples."""
    scores = []
    for earlier, later in zip(before, after, strict=True):
        # A prediction that failed does not know its video's duration, and the other may.
        sample = later.sample if later.sample.duration else earlier.sample
        score_before = sample_score(earlier, sets=sets)
        score_after = sample_score(later, sets=sets)
        scores.append(SampleScores(sample, score_before, score_after))
    return scores


def count_changes(all_scores: Sequence[SampleScores]) -> ChangeCounts:
    """Return how many samples got better and worse, with those that lost most."""
    counts = ChangeCounts(samples=len(all_scores))
    for scores in all_scores:
        was_hit = scores.before >= _HIT_IOU
        is_hit = scores.after >= _HIT_IOU

        # Each of these adds 1 if it is true.
        counts.better += scores.is_better
        counts.worse += scores.is_worse
        counts.new_hits += is_hit and not was_hit
        counts.new_misses += was_hit and not is_hit
        counts.zeros_before += scores.before == 0
        counts.zeros_after += scores.after == 0

    regressions = [scores for scores in all_scores if scores.is_worse]
    regressions.sort(key=lambda scores: scores.gain)
    counts.regressions = regressions[:MAX_LISTED]
    return counts


def break_down(all_scores: Sequence[SampleScores]) -> dict[str, list[BreakdownRow]]:
    """Return a table for each aspect that tells the samples apart, such as their source."""
    # An absent query has no length and no position, and a position needs the video's duration.
    with_spans = []
    with_duration = []
    for scores in all_scores:
        if scores.sample.spans:
            with_spans.append(scores)
        if scores.sample.spans and scores.sample.duration:
            with_duration.append(scores)

    tables = {
        # Where every query is worded differently, rows of one sample each would say nothing.
        "query": _by_name(all_scores, lambda sample: normalize_query(sample.query), min_samples=2),
        "source": _by_name(all_scores, lambda sample: sample.source),
        "the event's length": _by_quantile(with_spans, _event_seconds, "s"),
        "where its middle is in the video": _by_quantile(with_duration, _event_position, "%"),
    }

    # A table of one row would only repeat the overall score.
    informative = {}
    for aspect, rows in tables.items():
        if len(rows) > 1:
            informative[aspect] = rows
    return informative


def _event_seconds(sample: Sample) -> float:
    return fmean(span.length for span in sample.spans)


def _event_position(sample: Sample) -> float:
    """Return where the middle of the first span is, in percent of the video."""
    middle = fmean(sample.spans[0])
    return 100 * middle / (sample.duration or 1)


def _by_name(
    all_scores: Sequence[SampleScores], name_of: Callable[[Sample], str], min_samples: int = 1
) -> list[BreakdownRow]:
    """Return a row for each name. The names that are too rare or too many share a last row."""
    scores_by_name = defaultdict(list)
    for scores in all_scores:
        scores_by_name[name_of(scores.sample) or "(none)"].append(scores)

    rows = []
    for name, group in scores_by_name.items():
        if len(group) >= min_samples:
            rows.append(_row(name, group))

    # The greatest loss comes first. With only one model there is none, so the lowest score does.
    rows.sort(key=lambda row: (row.after - row.before, row.after))
    rows = rows[:MAX_LISTED]

    for row in rows:
        del scores_by_name[row.label]
    others = []
    for group in scores_by_name.values():
        others += group
    if others:
        rows.append(_row("(all others)", others))
    return rows


def _by_quantile(
    all_scores: Sequence[SampleScores], measure: Callable[[Sample], float], unit: str
) -> list[BreakdownRow]:
    """Return a row for each range of a measure, with about as many samples in each."""
    if not all_scores:
        return []

    # The values are rounded as the labels show them, so that no two ranges seem to overlap.
    values = []
    for scores in all_scores:
        value = measure(scores.sample)
        values.append(round(value, 1))

    # A bucket follows from the value alone, so equal values stay together.
    quantiles = np.arange(1, _BUCKET_COUNT) / _BUCKET_COUNT
    upper_edges = np.quantile(values, quantiles, method="lower")
    buckets = np.searchsorted(upper_edges, values)

    values_by_bucket = defaultdict(list)
    scores_by_bucket = defaultdict(list)
    for bucket, value, scores in zip(buckets.tolist(), values, all_scores, strict=True):
        values_by_bucket[bucket].append(value)
        scores_by_bucket[bucket].append(scores)

    rows = []
    for bucket in sorted(scores_by_bucket):
        label = _range_label(values_by_bucket[bucket], unit)
        rows.append(_row(label, scores_by_bucket[bucket]))
    return rows


def _range_label(values: Sequence[float], unit: str) -> str:
    """Return the range of the values, such as "2 to 4.5 s"."""
    lowest = min(values)
    highest = max(values)
    if highest > lowest:
        return f"{lowest:g} to {highest:g} {unit}"
    return f"{lowest:g} {unit}"


def _row(label: str, group: Sequence[SampleScores]) -> BreakdownRow:
    before = []
    after = []
    worse_count = 0
    for scores in group:
        before.append(scores.before)
        after.append(scores.after)
        worse_count += scores.is_worse

    return BreakdownRow(
        label=label,
        samples=len(group),
        worse=worse_count,
        before=100 * fmean(before),
        after=100 * fmean(after),
    )
