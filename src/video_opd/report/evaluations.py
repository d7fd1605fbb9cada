"""What the report says about one test: some models' evaluations on the same samples."""

from collections.abc import Sequence
from dataclasses import dataclass

from video_opd.config.inputs import OMITTED_AT_DEFAULT, SEARCH_SETTINGS, InputSpec
from video_opd.grounding.metrics import FEW_VIDEOS
from video_opd.report.changes import (
    BreakdownRow,
    ChangeCounts,
    break_down,
    count_changes,
    score_samples,
)
from video_opd.report.charts import confidence_curves
from video_opd.report.scores import (
    ScoreChange,
    ScoreRow,
    baseline_rows,
    is_progress,
    is_scored_as_sets,
    metric_titles,
    model_row,
    score_change,
)
from video_opd.report.sources import Evaluation, latest_student

# These move the scores too, so two students compare fairly only if they agree in all of them.
_SETTINGS_THAT_MOVE_SCORES = (
    *InputSpec().cache_settings(),
    *OMITTED_AT_DEFAULT,
    *SEARCH_SETTINGS,
    "dtype",
    "window",
    "min_confidence",
)


@dataclass(frozen=True)
class EvaluationSection:
    """What the sections on scores, on weak spots and on confidence show of one test."""

    # The samples.
    data: str
    samples: int
    has_few_videos: bool  # too few for the intervals to be trusted
    is_validation: bool
    kept_start: bool

    # "Did it get better?"
    metrics: dict[str, str]  # the titles by the metrics' names, with the headline first
    models: list[ScoreRow]
    baselines: list[ScoreRow]
    changes: list[ScoreChange]  # of each later student from the first
    differing_settings: list[str]

    # "What got worse?", or with one student, "Where is it weak?"
    student_name: str
    change_counts: ChangeCounts | None  # only for a student before and after training
    breakdown: dict[str, list[BreakdownRow]]

    # "Can its confidence be trusted?"
    confidence_chart: str | None

    @property
    def has_regressions(self) -> bool:
        """Whether training made some samples worse."""
        return self.change_counts is not None and self.change_counts.worse > 0

    @property
    def has_details(self) -> bool:
        """Whether there is anything to show beyond the overall scores."""
        return bool(self.breakdown) or self.has_regressions


def evaluation_section(test: Sequence[Evaluation]) -> EvaluationSection:
    """Return the scores of a test's models, and how the students among them differ."""
    sets = is_scored_as_sets(test)
    models = []
    ranked_models = []
    students = []
    for evaluation in test:
        row = model_row(evaluation, sets=sets)
        models.append(row)
        # Only predictions that come with confidences are ranked by them.
        if "confidence" in row.scores:
            ranked_models.append(row)
        if evaluation.role != "teacher":
            students.append(evaluation)

    # A test is sorted by role, so a student before training is its first evaluation.
    first = test[0]
    latest = latest_student(test)
    change_counts = None
    if is_progress(first, latest):
        sample_scores = score_samples(first.predictions, latest.predictions, sets=sets)
        change_counts = count_changes(sample_scores)
    else:
        # There is no change to show, so the breakdown is of the latest model's scores alone.
        sample_scores = score_samples(latest.predictions, latest.predictions, sets=sets)

    changes = []
    for student in students[1:]:
        changes.append(score_change(first, student, sets=sets))

    videos = {prediction.sample.video for prediction in first.predictions}

    return EvaluationSection(
        data=first.protocol.get("data", ""),
        samples=len(first.predictions),
        has_few_videos=len(videos) < FEW_VIDEOS,
        is_validation=first.is_validation,
        kept_start=first.kept_start,
        metrics=metric_titles(models[0].scores),
        models=models,
        baselines=baseline_rows(latest.predictions, sets=sets),
        changes=changes,
        differing_settings=_differing_settings(students),
        student_name=latest.name,
        change_counts=change_counts,
        breakdown=break_down(sample_scores),
        confidence_chart=confidence_curves(ranked_models) if ranked_models else None,
    )


def _differing_settings(students: Sequence[Evaluation]) -> list[str]:
    differing = []
    for name in _SETTINGS_THAT_MOVE_SCORES:
        # The values are compared as text, since a list could not be in a set.
        values = set()
        for student in students:
            value = student.protocol.get(name)
            values.add(str(value))
        if len(values) > 1:
            differing.append(name)
    return differing
