"""Measuring the student on held-out videos while it trains."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from video_opd.data.loading import BadVideos
from video_opd.data.samples import Sample, by_video
from video_opd.errors import UserError, VideoError
from video_opd.grounding.answers import parse_spans
from video_opd.models.cast import Cast, Scene
from video_opd.models.spread import each_video
from video_opd.training.config import TrainConfig
from video_opd.training.step import learn


class Validation:
    def __init__(self, samples: Sequence[Sample], config: TrainConfig) -> None:
        estimator = "sampled" if config.served else "exact"
        self._config = config.model_copy(update={"method": "opd", "estimator": estimator, "coupling": False})
        self.measures_kl = config.distils and config.val_metric != "miou"
        self.samples = [sample for sample in samples if sample.video and sample.query]
        self._groups = by_video(self.samples)
        self._bad = BadVideos(self._groups)
        self._labelled = sum(sample.scorable for sample in samples) if any(s.spans for s in samples) else 0
        if not self._labelled and not self.measures_kl:
            raise UserError(f"{config.val_data} has no labels, so it gives no mIoU. Add start and end.")

    def merit(self, scores: dict[str, float]) -> tuple[float, ...]:
        """Higher is better. KL settles a tie in mIoU."""
        closeness = -scores.get("kl", 0.0)
        return (closeness,) if self._config.val_metric == "kl" else (scores.get("miou", 0.0), closeness)

    @torch.no_grad()
    def measure(self, cast: Cast) -> dict[str, float]:
        """`miou` of greedy answers, in percent; `kl`, the exact reverse KL summed over a sampled answer."""
        sums: Counter[Any] = Counter()
        load = partial(cast.load, teachers=self.measures_kl)
        workers, prompter = self._config.workers, cast.student.prompter
        for _, result in each_video("Validating", self._groups, load, self._sums, prompter, workers, self._bad):
            if not isinstance(result, VideoError):
                sums.update(result)
        scores = {"miou": 100 * sums["iou"] / self._labelled} if self._labelled else {}
        return scores | ({"kl": sums["loss"] / sums["answers"]} if sums["answers"] else {})

    def _sums(self, samples: list[Sample], scene: Scene) -> dict[str, float]:
        labelled = [sample for sample in samples if sample.spans]
        answers = map(scene.student.text, scene.student.answer([sample.query for sample in labelled]))
        overlap = sum(sample.iou(parse_spans(answer)) for sample, answer in zip(labelled, answers, strict=True))
        # Always step 0's draws, so that only the model differs between two measures.
        sums = {"iou": overlap, **(learn(scene, samples, self._config, step=0) if self.measures_kl else {})}
        scene.close()
        return sums
