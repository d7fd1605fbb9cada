"""Measuring the student on held-out videos while it trains."""

from collections.abc import Sequence
from functools import partial

import torch

from video_opd.data.loading import BadVideos, load_ahead
from video_opd.data.samples import Sample, by_video
from video_opd.errors import UserError, VideoError
from video_opd.grounding.answers import parse_spans
from video_opd.models.engine import Model, load_video
from video_opd.training.config import TrainConfig
from video_opd.training.step import distil, watch


class Validation:
    def __init__(self, samples: Sequence[Sample], config: TrainConfig) -> None:
        self._config = config.model_copy(update={"estimator": "exact"})
        self._groups = by_video(sample for sample in samples if sample.video and sample.query)
        self._bad = BadVideos(self._groups)
        self._labelled = sum(sample.scorable for sample in samples)
        if not self._labelled and (config.val_metric == "miou" or config.teacher is None):
            raise UserError(f"{config.val_data} has no labels, so it gives no mIoU. Add start and end.")

    def merit(self, scores: dict[str, float]) -> tuple[float, ...]:
        """Higher is better. KL settles a tie in mIoU."""
        closeness = -scores.get("kl", 0.0)
        return (closeness,) if self._config.val_metric == "kl" else (scores.get("miou", 0.0), closeness)

    @torch.no_grad()
    def measure(self, models: Sequence[Model]) -> dict[str, float]:
        """`miou` of greedy answers, in percent; `kl`, the exact reverse KL summed over a sampled answer."""
        overlap = divergence = 0.0
        answers = 0
        videos = load_ahead(self._groups, partial(load_video, models), self._config.workers, self._bad)
        for samples, prefixes in videos:
            if isinstance(prefixes, VideoError):
                continue
            viewings = watch(models, prefixes)
            labelled = [sample for sample in samples if sample.spans]
            for sample, branch in zip(labelled, viewings[0].answer([s.query for s in labelled]), strict=True):
                overlap += sample.iou(parse_spans(models[0].prompter.text(list(branch.answer))))
            if len(viewings) > 1:  # always step 0's seeds, so that only the model differs between two measures
                loss, branches = distil(viewings, samples, self._config, step=0)
                divergence, answers = divergence + loss, answers + len(branches)
            del viewings
        scores = {"miou": 100 * overlap / self._labelled} if self._labelled else {}
        return scores | ({"kl": divergence / answers} if answers else {})
