"""Measuring the student on held-out videos while it trains."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch

from video_opd import ranks
from video_opd.data.loading import BadVideos
from video_opd.data.samples import Sample, by_video
from video_opd.errors import UserError, VideoError
from video_opd.evaluation.predictions import Prediction
from video_opd.evaluation.summary import collapse
from video_opd.files import write_jsonl
from video_opd.models.cast import Cast, Scene
from video_opd.models.served import ServedViewing
from video_opd.models.spread import each_video
from video_opd.models.viewing import Viewing
from video_opd.training.config import TrainConfig
from video_opd.training.folder import RunFolder
from video_opd.training.step import learn

log = logging.getLogger(__name__)


class Validation:
    def __init__(self, samples: Sequence[Sample], config: TrainConfig) -> None:
        estimator = "sampled" if config.served else "exact"
        self._config = config.model_copy(update={"method": "opd", "estimator": estimator, "coupling": False})
        self.measures_kl = config.distils and config.val_metric != "miou"
        self.samples = [sample for sample in samples if sample.video and sample.query]
        self._groups = by_video(self.samples)
        self._bad = BadVideos(self._groups)
        self._scorable = [sample for sample in samples if sample.scorable] if any(s.spans for s in samples) else []
        self._answers: dict[str, dict[int, Prediction]] = {}
        if not self._scorable and not self.measures_kl:
            raise UserError(f"{config.val_data} has no labels, so it gives no mIoU. Add start and end.")

    def merit(self, scores: dict[str, float]) -> tuple[float, ...]:
        """Higher is better. KL settles a tie in mIoU."""
        closeness = -scores.get("kl", 0.0)
        return (closeness,) if self._config.val_metric == "kl" else (scores.get("miou", 0.0), closeness)

    @torch.no_grad()
    def measure(self, cast: Cast, first: bool = False) -> dict[str, float]:
        """`miou` of greedy answers, in percent; `kl`, the reverse KL summed over a sampled answer. The `first`
        time, a teacher that has to watch anyway answers too."""
        sums: Counter[Any] = Counter()
        self._answers = {"student": {}, "teacher": {}}
        load = partial(cast.load, teachers=self.measures_kl)
        work = partial(self._sums, ask_teacher=first and self.measures_kl)
        workers, prompter = self._config.workers, cast.student.prompter
        for group, result in each_video("Validating", self._groups, load, work, prompter, workers, self._bad):
            if not isinstance(result, VideoError):
                sums.update(result[0])
                for role, predictions in result[1].items():
                    self._answers[role].update(zip((id(s) for s in group if s.spans), predictions, strict=True))
        if remark := collapse(list(self._answers["student"].values())):
            log.warning("%s", remark)
        overlap = sum(prediction.score for prediction in self._answers["student"].values())
        scores = {"miou": 100 * overlap / len(self._scorable)} if self._scorable else {}
        return scores | ({"kl": sums["loss"] / sums["answers"]} if sums["answers"] else {})

    def write(self, folder: RunFolder, student_as: str) -> None:
        """The last measure's predictions, for the report."""
        for role, answers in self._answers.items():
            if answers and ranks.leads():
                predictions = (answers.get(id(sample)) or Prediction(sample, "failed") for sample in self._scorable)
                path = folder.validation(student_as if role == "student" else role)
                write_jsonl(path, (prediction.row() for prediction in predictions))

    def _sums(
        self, samples: list[Sample], scene: Scene, ask_teacher: bool
    ) -> tuple[Counter[Any], dict[str, list[Prediction]]]:
        labelled = [replace(sample, duration=scene.duration) for sample in samples if sample.spans]
        answers = {"student": _greedy(scene.student, labelled)}
        if ask_teacher:
            answers["teacher"] = [
                p for viewing, its in groupby(labelled, scene.teacher) for p in _greedy(viewing, list(its))
            ]
        # Always step 0's draws, so that only the model differs between two measures.
        sums = learn(scene, samples, self._config, step=0) if self.measures_kl else Counter()
        scene.close()
        return sums, answers


def _greedy(viewing: Viewing | ServedViewing, samples: list[Sample]) -> list[Prediction]:
    texts = map(viewing.text, viewing.answer([sample.query for sample in samples]))
    return [Prediction.from_answer(sample, text) for sample, text in zip(samples, texts, strict=True)]
