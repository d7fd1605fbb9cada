"""Measuring the student on held-out videos while it trains."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from video_opd.data.loading import FailureTracker
from video_opd.data.readers import describe_data
from video_opd.data.samples import Sample, group_by_video
from video_opd.distributed import world
from video_opd.evaluation.predictions import Prediction
from video_opd.evaluation.summary import remarks
from video_opd.evaluation.verdict import (
    balanced_iou,
    baselines,
    has_both_kinds,
    without_unlabelled_detections,
)
from video_opd.inference.generation import Reply, Role, answer
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.inference.model_set import ModelSet
from video_opd.objectives.presets import divergence
from video_opd.training.config import TrainConfig
from video_opd.training.run_folder import RunFolder
from video_opd.training.step import learn
from video_opd.utils.errors import Stopped, UserError, VideoError, quote_names
from video_opd.utils.files import read_log, write_jsonl

log = logging.getLogger(__name__)

Answers = dict[Role, dict[str, Prediction]]  # by the sample's key
# By the video's name: over its samples, the `iou`, the right `nones`, and the `kl` with the `answers` that it is of.
Sums = dict[str, Any]

_ROUNDING = 1e-6


class Validation:
    def __init__(self, samples: Sequence[Sample], config: TrainConfig, sets: bool) -> None:
        """Only a student that answers with `sets` is held to all of a label's spans, and to queries that are absent."""
        self.rows, self._sets = samples, sets
        sampling, self._metric = config.sampling, config.validation.val_metric
        self._divergence = divergence(
            config.objective.rollouts, sampling.temperature, config.teachers.served
        )
        self._seed = f"{sampling.seed} 0"  # always the same draws, so that only the model differs between measures
        is_fixed = not (
            config.teacher_hint or config.teacher_average
        )  # else the start may be the nearest to it
        self.measures_kl = (
            is_fixed and config.learning.needs("teacher's scores") and self._metric != "miou"
        )
        self.samples = [sample for sample in samples if sample.video and sample.query]
        self._groups = group_by_video(self.samples)
        self._bad = FailureTracker(self._groups)
        self._scorable = (
            [s for s in samples if self._counts(s) or s.problem]
            if any(map(self._counts, samples))
            else []
        )
        self._answers: Answers = {}
        self._is_balanced = has_both_kinds(self._scorable)
        self.baselines = self._baseline_scores()
        if not self._scorable and not self.measures_kl:
            raise UserError(
                f"{describe_data(config.val_data or config.data)} has no labels, so it gives no mIoU. Add start and end."
            )

    def beats(self, scores: dict[str, float], rival: dict[str, float]) -> bool:
        """Return whether the first scores are better than the second, and than a model's that never looks."""
        metric = self._deciding_metric(scores, rival)
        if metric != "kl":
            blind_score = max(baseline.get(metric, 0.0) for baseline in self.baselines.values())
            if scores[metric] <= blind_score + _ROUNDING:
                return False
        return self.is_better(scores, rival)

    def is_better(self, scores: dict[str, float], rival: dict[str, float]) -> bool:
        """Return whether the first scores are better than the second. KL settles a tie."""
        metric = self._deciding_metric(scores, rival)
        if metric == "kl" or scores[metric] == rival[metric]:
            return scores.get("kl", 0.0) < rival.get("kl", 0.0)
        return scores[metric] > rival[metric]

    @property
    def bad_videos(self) -> dict[str, str]:
        return self._bad.reasons

    def measure(self, models: ModelSet, first: bool = False) -> Sums:
        """The `first` time, a teacher that has to read the video anyway answers too."""
        sums: Sums = defaultdict(Counter)
        self._answers = (
            {"student": {}, "teacher": {}} if first and self.measures_kl else {"student": {}}
        )
        work = partial(self._sums, list(self._answers))
        for group, result in models.map_videos(
            "Validating", self._groups, work, self._bad, teachers=self.measures_kl
        ):
            if not isinstance(result, VideoError):
                sums[group[0].video_name].update(self._label_sums(result[1]["student"].values()))
                sums[group[0].video_name].update(
                    {"kl": result[0]["loss"], "answers": result[0]["answers"]}
                )
                for role, predictions in result[1].items():
                    self._answers[role] |= predictions
        for remark in remarks(list(self._answers["student"].values())):
            log.warning("%s", remark)
        return {name: dict(its) for name, its in sums.items()}

    def scores(self, sums: Sums, lost: Collection[str] = ()) -> dict[str, float]:
        """Return `miou` and `balanced_iou` of greedy answers, and `kl`, the reverse KL over a sampled answer."""
        kept = [video_sums for name, video_sums in sums.items() if name not in lost]
        totals: Counter[Any] = Counter()
        for video_sums in kept:
            totals.update(video_sums)
        samples = [sample for sample in self._scorable if sample.video_name not in lost]

        scores = {}
        if self._scorable:
            scores["miou"] = 100 * totals["iou"] / max(len(samples), 1)
        if self._is_balanced and all("nones" in video_sums for video_sums in kept):
            absent_count = sum(sample.absent for sample in samples)
            present_iou = totals["iou"] - totals["nones"]
            scores["event_miou"] = 100 * present_iou / max(len(samples) - absent_count, 1)
            scores["balanced_iou"] = balanced_iou(
                present_iou, len(samples) - absent_count, totals["nones"], absent_count
            )
        if totals["answers"]:
            scores["kl"] = totals["kl"] / totals["answers"]
        return scores

    def refuse_losses(self, folder: RunFolder) -> None:
        """For a run of an earlier release, which kept no sums to score its earlier validations anew."""
        answered = {
            row["video"]
            for row in read_log(folder.validation("before"))
            if row["status"] != "failed"
        }
        if lost := answered & self._bad.reasons.keys():
            raise Stopped(
                f"Validation has lost {quote_names(lost)}, and cannot be compared with the earlier. Put it back."
            )

    def write(self, folder: RunFolder, student_as: str) -> None:
        """The last measure's predictions, for the report."""
        for role, answers in self._answers.items():
            if answers:
                predictions = (
                    answers.get(sample.key) or Prediction(sample, "failed")
                    for sample in self._scorable
                )
                path = folder.validation(student_as if role == "student" else role)
                world.run_on_rank0(
                    write_jsonl, path, (prediction.row() for prediction in predictions)
                )

    def _counts(self, sample: Sample) -> bool:
        return sample.labelled if self._sets else bool(sample.spans)

    def _deciding_metric(self, scores: dict[str, float], rival: dict[str, float]) -> str:
        if self._metric == "kl" or "miou" not in scores:
            return "kl"
        if "balanced_iou" not in scores or "balanced_iou" not in rival:
            return "miou"
        # Of two models that never say none, the better is the one that places events better.
        return "balanced_iou" if scores["balanced_iou"] or rival["balanced_iou"] else "event_miou"

    def _baseline_scores(self) -> dict[str, dict[str, float]]:
        if not self._scorable:
            return {}
        blind = baselines(self._scorable)
        answers = {"always_none": blind.always_none, "same_span": blind.same_span}

        scores = {}
        for name, predictions in answers.items():
            if predictions:
                scores[name] = self.scores({name: self._label_sums(predictions)})
        return scores

    def _label_sums(self, predictions: Collection[Prediction]) -> dict[str, float]:
        nones = [prediction for prediction in predictions if prediction.sample.absent]
        return {
            "iou": sum(map(self._overlap, predictions)),
            "nones": sum(map(self._overlap, nones)),
        }

    def _prediction(self, reply: Reply) -> Prediction:
        prediction = Prediction.from_answer(reply.sample, reply.text)
        return without_unlabelled_detections(prediction) if self._sets else prediction

    def _overlap(self, prediction: Prediction) -> float:
        return (
            prediction.sample.score(prediction.pair[0], sets=True)
            if self._sets
            else prediction.score
        )

    def _sums(
        self, roles: list[Role], samples: list[Sample], video: LoadedVideo
    ) -> tuple[Counter[Any], Answers]:
        labelled = [
            replace(sample, duration=video.duration) for sample in samples if self._counts(sample)
        ]
        answers = {
            role: {r.sample.key: self._prediction(r) for r in answer(video, labelled, role)}
            for role in roles
        }
        return learn(
            video, samples, self._divergence, self._seed
        ) if self.measures_kl else Counter(), answers
