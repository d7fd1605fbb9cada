"""Measuring the student on held-out videos while it trains."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from video_opd.config.training import ObjectiveOptions
from video_opd.data.failures import FailureTracker
from video_opd.data.readers import describe_data
from video_opd.data.samples import Sample, group_by_video
from video_opd.distributed.rank0 import on_rank0
from video_opd.evaluation.baselines import (
    balanced_iou,
    baselines,
    has_both_kinds,
    without_unlabelled_detections,
)
from video_opd.evaluation.prediction_rows import prediction_row
from video_opd.evaluation.remarks import remarks
from video_opd.inference.generation import generate
from video_opd.inference.loaded_video import LoadedVideo, load_video
from video_opd.inference.model_set import ModelSet, Role
from video_opd.inference.prediction import Prediction, Status
from video_opd.inference.runner import run_over_videos
from video_opd.objectives.method import Method
from video_opd.objectives.presets import MethodContext, build_method
from video_opd.training.config import RunConfig
from video_opd.training.records import ValidationScores, VideoSums
from video_opd.training.run_folder import RunFolder
from video_opd.training.step import Totals, forward_backward
from video_opd.utils.errors import UserError
from video_opd.utils.files import write_jsonl

log = logging.getLogger(__name__)

# A model that gives the blind guess itself must not beat it by the noise of float sums.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class ValidatedSample:
    """What validation found for one sample."""

    predictions: dict[Role, Prediction]  # empty if it has no label to score by
    divergence: Totals  # the reverse KL of its whole video, on the video's first sample only
    unread_none: str | None = None  # its key, if it says none of footage that could not all be read


@dataclass(frozen=True)
class ValidationWork:
    """The `VideoWork` of validation: greedy answers, and the KL to the teacher on the same read."""

    models: ModelSet
    roles: Sequence[Role]
    sets: bool
    divergence: Method | None
    seed: str

    def load(self, samples: Sequence[Sample]) -> LoadedVideo:
        """Decode the samples' video."""
        return load_video(self.models, samples, for_teachers=self.divergence is not None)

    def run(self, samples: Sequence[Sample], video: LoadedVideo) -> list[ValidatedSample]:
        """Return each sample's predictions."""
        footage = video.videos[self.models.student]

        # The event may be in the part that could not be read, so the label none cannot be scored.
        unread_nones = set()
        scorable = []
        for sample in samples:
            if footage.unread and sample.absent:
                unread_nones.add(sample.key)
            elif _has_scorable_label(sample, sets=self.sets):
                scorable.append(replace(sample, duration=video.duration))

        predictions: dict[str, dict[Role, Prediction]] = defaultdict(dict)
        for role in self.roles:
            for generation in generate(video, scorable, role):
                prediction = Prediction.from_text(generation.sample, generation.finished_text)
                prediction = prediction.on_footage(footage.unread, footage.remarks)

                # A partial label may lack occurrences, so finding one of those is no mistake.
                if self.sets:
                    prediction = without_unlabelled_detections(prediction)
                predictions[generation.sample.key][role] = prediction

        results = []
        for sample in samples:
            unread_none = sample.key if sample.key in unread_nones else None
            results.append(ValidatedSample(predictions[sample.key], Totals(), unread_none))

        # The video was not loaded to train on, so this only adds up the loss.
        if self.divergence:
            (totals,) = forward_backward([video], self.divergence, self.seed)
            results[0].divergence.add(totals)
        return results


class Validation:
    """A run's held-out samples, and the rule by which one step's scores beat another's."""

    def __init__(self, rows: Sequence[Sample], config: RunConfig, *, sets: bool) -> None:
        """Take the held-out rows. Only a student with `sets` is scored on all spans and on none."""
        self.rows = rows
        self.samples = [row for row in rows if row.video and row.query]
        self._sets = sets
        self._metric = config.validation.val_metric
        self._failures = FailureTracker(group_by_video(self.samples))
        self._predictions: dict[Role, dict[str, Prediction]] = {}  # the latest, by sample's key

        # The draws are always the same, so that only the model differs between validations.
        self._seed = f"{config.sampling.seed} 0"
        self._divergence = _divergence_method(config)

        # A row with a broken label counts as a miss, but cannot make up a validation by itself.
        scorable = []
        has_labels = False
        for row in rows:
            if _has_scorable_label(row, sets=sets):
                scorable.append(row)
                has_labels = True
            elif row.problem:
                scorable.append(row)
        if not has_labels:
            scorable = []

        if not (scorable or self._divergence):
            data = describe_data(config.validation.val_data or config.job.data)
            raise UserError(f"{data} has no labels, so it gives no mIoU. Add start and end.")
        self._score_by(scorable)

    @property
    def measures_kl(self) -> bool:
        """Whether the teacher reads the held-out videos too."""
        return self._divergence is not None

    @property
    def bad_videos(self) -> dict[str, str]:
        """Why each held-out video that could not be read failed."""
        return self._failures.reasons

    def measure(self, models: ModelSet, *, is_first: bool = False) -> VideoSums:
        """Return each video's sums. The first time, a teacher that reads it anyway answers too."""
        roles: list[Role] = ["student"]
        if is_first and self.measures_kl:
            roles.append("teacher")
        work = ValidationWork(models, roles, self._sets, self._divergence, self._seed)
        self._predictions = {role: {} for role in roles}

        results_by_video = defaultdict(list)
        unread_nones = set()
        for video in run_over_videos("Validating", self.samples, work, self._failures):
            for result in video.results:
                results_by_video[video.samples[0].video_name].append(result)
                if result.unread_none:
                    unread_nones.add(result.unread_none)
                for role, prediction in result.predictions.items():
                    self._predictions[role][prediction.sample.key] = prediction

        self._leave_out(unread_nones)
        student_predictions = list(self._predictions["student"].values())
        for remark in remarks(student_predictions):
            log.warning("%s", remark)

        # Sums are kept by video, so that validations can still be compared if one video is lost.
        sums = {}
        for name, results in results_by_video.items():
            sums[name] = self._video_sums(results)
        return sums

    def scores(self, sums: VideoSums, lost_videos: Collection[str] = ()) -> ValidationScores:
        """Return the IoU scores of the greedy answers, and the reverse KL over a sampled answer."""
        totals: dict[str, float] = defaultdict(float)
        all_count_nones = True  # sums that a checkpoint stored may lack them
        for video_name, video_sums in sums.items():
            if video_name in lost_videos:
                continue
            all_count_nones &= "nones" in video_sums
            for name, value in video_sums.items():
                totals[name] += value

        # A sample whose video failed has no sums, and so counts as a miss.
        present_count = 0
        absent_count = 0
        for sample in self._scorable:
            if sample.video_name in lost_videos:
                continue
            if sample.absent:
                absent_count += 1
            else:
                present_count += 1

        scores = {}
        if self._scorable:
            sample_count = present_count + absent_count
            scores["miou"] = 100 * totals["iou"] / max(sample_count, 1)

        if self._is_balanced and all_count_nones:
            # A right none has an IoU of 1, so what is left comes from the queries that occur.
            present_iou = totals["iou"] - totals["nones"]
            scores["event_miou"] = 100 * present_iou / max(present_count, 1)
            scores["balanced_iou"] = balanced_iou(
                present_iou, present_count, totals["nones"], absent_count
            )

        if totals["answers"]:
            scores["kl"] = totals["kl"] / totals["answers"]
        return scores

    def beats(self, scores: ValidationScores, rival: ValidationScores) -> bool:
        """Return whether the first scores are better than the second, and than a blind guess's."""
        metric = self._deciding_metric(scores, rival)
        if metric != "kl":
            # A blind guess never looks at the video: it always says none, or always the same span.
            for baseline in self.baselines.values():
                if scores[metric] <= baseline.get(metric, 0.0) + _ROUNDING:
                    return False
        return self.is_better(scores, rival)

    def is_better(self, scores: ValidationScores, rival: ValidationScores) -> bool:
        """Return whether the first scores are better than the second. The KL settles a tie."""
        metric = self._deciding_metric(scores, rival)
        if metric == "kl" or scores[metric] == rival[metric]:
            return scores.get("kl", 0.0) < rival.get("kl", 0.0)
        return scores[metric] > rival[metric]

    @on_rank0
    def write_predictions(self, folder: RunFolder, student_role: str) -> None:
        """Write the latest predictions for the report, the student's as `before` or `after`."""
        for role, predictions in self._predictions.items():
            # Without labels, a validation has only its KL.
            if not predictions:
                continue

            rows = []
            for sample in self._scorable:
                prediction = predictions.get(sample.key) or Prediction(sample, Status.FAILED)
                rows.append(prediction_row(prediction))

            file_role = student_role if role == "student" else role
            write_jsonl(folder.validation(file_role), rows)

    def _score_by(self, scorable: list[Sample]) -> None:
        """Take these as the samples that the scores and the baselines are measured on."""
        self._scorable = scorable
        # Where some queries are absent, the mIoU alone would reward always saying none.
        self._is_balanced = has_both_kinds(scorable)
        self.baselines = self._baseline_scores()

    def _leave_out(self, unread_nones: Collection[str]) -> None:
        """Stop scoring the samples with these keys. Only decoding shows which those are."""
        scorable = [sample for sample in self._scorable if sample.key not in unread_nones]
        if len(scorable) == len(self._scorable):
            return
        if not scorable:
            raise UserError(
                "Every validation label says none of a video that can only partly be read. "
                "Repair those videos, or give other --val-data."
            )

        log.warning(
            "Validation leaves out %d samples that say none of footage that cannot all be read.",
            len(self._scorable) - len(scorable),
        )
        self._score_by(scorable)

    def _deciding_metric(self, scores: ValidationScores, rival: ValidationScores) -> str:
        """Return the name of the score by which these two validations are compared."""
        if self._metric == "kl" or "miou" not in scores:
            return "kl"
        if "balanced_iou" not in scores or "balanced_iou" not in rival:
            return "miou"
        # Of two models that never say none, the better is the one that places events better.
        if not (scores["balanced_iou"] or rival["balanced_iou"]):
            return "event_miou"
        return "balanced_iou"

    def _baseline_scores(self) -> dict[str, ValidationScores]:
        """Return the scores of the blind guesses, by their names."""
        if not self._scorable:
            return {}
        blind = baselines(self._scorable)
        predictions_by_name = {"always_none": blind.always_none, "same_span": blind.same_span}

        scores = {}
        for name, predictions in predictions_by_name.items():
            if predictions:
                # All its predictions are summed as if they were one video's.
                sums = self._iou_sums(predictions)
                scores[name] = self.scores({name: sums})
        return scores

    def _video_sums(self, results: Sequence[ValidatedSample]) -> dict[str, float]:
        predictions = []
        divergence = Totals()
        for result in results:
            divergence.add(result.divergence)
            if result.predictions:
                predictions.append(result.predictions["student"])

        sums = self._iou_sums(predictions)
        sums["kl"] = divergence.loss
        sums["answers"] = divergence.answers
        return sums

    def _iou_sums(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        """Return the sum of all IoUs, and the part of it that comes from right answers of none."""
        sums = {"iou": 0.0, "nones": 0.0}
        for prediction in predictions:
            sample = prediction.sample
            if self._sets:
                iou = sample.score(prediction.answer_spans, sets=True)
            else:
                iou = prediction.score
            sums["iou"] += iou
            if sample.absent:
                sums["nones"] += iou
        return sums


def _has_scorable_label(sample: Sample, *, sets: bool) -> bool:
    # A student that answers with one span cannot be scored on a query that is absent.
    return sample.labelled if sets else bool(sample.spans)


def _divergence_method(config: RunConfig) -> Method | None:
    """Return the method whose loss is the reverse KL to the teacher, if the run measures that."""
    if not config.resolved_method.needs_teacher_scores or config.validation.val_metric == "miou":
        return None
    if not config.teachers.is_fixed:  # the start may then be the nearest to the teacher
        return None

    # The plain reverse KL is measured whatever the run's own loss is, so that runs can be compared.
    options = ObjectiveOptions(rollouts=config.objective.rollouts)
    context = MethodContext(config.sampling.temperature, teacher_is_served=config.teachers.served)
    return build_method("opd", options, context)
