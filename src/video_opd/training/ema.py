"""A teacher that is a moving average of the student's weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from video_opd.models.model import Model


class EmaTeacher:
    def __init__(self, teacher: Model, student: Model, rate: float) -> None:
        """Both have been made trainable in the same way, so their weights pair up."""
        self._teacher, self._rate = teacher, rate
        self.weights = [
            weight.detach().float().clone() for weight in student.trainable
        ]  # bf16 would lose small moves
        for weight in teacher.trainable:
            weight.requires_grad_(False)
        self.update_model()

    @torch.no_grad()
    def follow(self, student: Sequence[Tensor]) -> None:
        for average, weight in zip(self.weights, student, strict=True):
            average.lerp_(weight, self._rate)

    @torch.no_grad()
    def update_model(self) -> None:
        for weight, average in zip(self._teacher.trainable, self.weights, strict=True):
            weight.copy_(average)
        self._teacher.weights_changed()
