"""The scores in the report's first table, and how they differ between models."""

from collections.abc import Sequence
from dataclasses import dataclass

from video_opd.data.samples import Sample
from video_opd.evaluation.baselines import (
    balanced_interval,
    balanced_score,
    baselines,
    has_both_kinds,
)
from video_opd.evaluation.remarks import remarks
from video_opd.evaluation.summary import are_sets, difference, overall
from video_opd.grounding.metrics import METRICS
from video_opd.grounding.sets import set_iou
from video_opd.inference.prediction import Prediction
from video_opd.report.sources import Evaluation
from video_opd.utils.files import JsonObject

# The last of these that a table has is its headline. So that is the balanced IoU where there is
# one, which a model cannot win by ignoring the video.
_METRIC_TITLES = METRICS | {"balanced_iou": "balanced IoU"}
_ROUNDING_ERROR = 1e-6


@dataclass(frozen=True)
class ScoreRow:
    """The scores of one model, or of one baseline."""

    name: str
    role: str  # an evaluation's role, or "baseline"
    scores: JsonObject  # as in scores.json: each metric in percent, and their `intervals`
    remarks: Sequence[str] = ()  # signs that the scores do not mean what they seem to


@dataclass(frozen=True)
class ScoreChange:
    """How far one student's headline score is above another's."""

    first: str
    second: str
    points: float
    interval: Sequence[float] | None  # the 95% interval, which one video does not give
    is_progress: bool  # whether the second is known to come after the first
    beats_baselines: bool  # whether the second does


def is_scored_as_sets(test: Sequence[Evaluation]) -> bool:
    """Return whether the labels, or any model's answers, are sets of spans."""
    predictions_by_model = [evaluation.predictions for evaluation in test]
    return are_sets(*predictions_by_model)


def sample_score(prediction: Prediction, *, sets: bool) -> float:
    """Return one prediction's score, from 0 to 1."""
    if sets:
        return set_iou(*prediction.set_pair)
    return prediction.score


def metric_titles(scores: JsonObject) -> dict[str, str]:
    """Return the title of each metric that these scores have, with the headline first."""
    titles = {}
    for name, title in reversed(_METRIC_TITLES.items()):
        if name in scores:
            titles[name] = title
    return titles


def model_row(evaluation: Evaluation, *, sets: bool) -> ScoreRow:
    """Return an evaluated model's row of the table."""
    scores = _scores(evaluation.predictions, sets=sets)
    return ScoreRow(evaluation.name, evaluation.role, scores, remarks(evaluation.predictions))


def baseline_rows(predictions: Sequence[Prediction], *, sets: bool) -> list[ScoreRow]:
    """Return the rows for always answering none, and always the same span, on the same samples."""
    samples = _samples_of(predictions)

    # Neither is an answer to a multiple-choice question.
    if any(sample.choice for sample in samples):
        return []

    blind = baselines(samples)
    none_scores = _scores(blind.always_none, sets=sets)
    rows = [ScoreRow("always “none”", "baseline", none_scores)]

    # There is no such span where every query is absent.
    if blind.span:
        start, end = blind.span
        name = f"always {start:g} - {end:g} s"
        span_scores = _scores(blind.same_span, sets=sets)
        rows.append(ScoreRow(name, "baseline", span_scores))
    return rows


def score_change(first: Evaluation, second: Evaluation, *, sets: bool) -> ScoreChange:
    """Return the second model's headline score minus the first's."""
    before = first.predictions
    after = second.predictions

    # Either way, the interval comes from resampling the same videos for both models.
    if _is_balanced(before):
        points = balanced_score(after) - balanced_score(before)
        interval = balanced_interval(after, minus=before)
    else:
        differences: JsonObject = dict(difference(before, after, sets=sets))
        headline = _headline(differences)
        points = differences[headline]
        interval = differences["intervals"][headline]

    return ScoreChange(
        first=first.name,
        second=second.name,
        points=points,
        interval=interval,
        is_progress=is_progress(first, second),
        beats_baselines=_beats_baselines(after, sets=sets),
    )


def is_progress(first: Evaluation, second: Evaluation) -> bool:
    """Return whether the two are a student before and after training."""
    # Of two evaluations with the same role, nothing tells which model came first.
    return first.role == "before" and second.role == "after"


def _scores(predictions: Sequence[Prediction], *, sets: bool) -> JsonObject:
    scores: JsonObject = dict(overall(predictions, sets=sets))
    if _is_balanced(predictions):
        scores["balanced_iou"] = balanced_score(predictions)
        scores["intervals"]["balanced_iou"] = balanced_interval(predictions)
    return scores


def _beats_baselines(predictions: Sequence[Prediction], *, sets: bool) -> bool:
    """Return whether a model's headline score is above every baseline's."""
    scores = _scores(predictions, sets=sets)
    headline = _headline(scores)

    # A model that gives a baseline's own answers must not beat it by a rounding error.
    for baseline in baseline_rows(predictions, sets=sets):
        if scores[headline] <= baseline.scores[headline] + _ROUNDING_ERROR:
            return False
    return True


def _headline(scores: JsonObject) -> str:
    return next(iter(metric_titles(scores)))


def _is_balanced(predictions: Sequence[Prediction]) -> bool:
    """Return whether the balanced IoU applies: some of the queries occur, and some are absent."""
    return has_both_kinds(_samples_of(predictions))


def _samples_of(predictions: Sequence[Prediction]) -> list[Sample]:
    return [prediction.sample for prediction in predictions]
