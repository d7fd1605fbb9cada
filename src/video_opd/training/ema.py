"""A teacher that is a moving average of the student's weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from video_opd.models.model import Model


class EmaTeacher:
    """Keeps an exponential moving average of the student's weights, and copies it to a teacher."""

    def __init__(self, teacher: Model, student: Model, rate: float) -> None:
        """Start at the student. Both were made trainable in one way, so their weights pair up."""
        self._teacher = teacher
        self._rate = rate

        # The average is in fp32, since bf16 would lose its small moves.
        self.weights = [weight.detach().float().clone() for weight in student.trainable]

        # The teacher was made trainable only to get the student's layout, such as its LoRA.
        for weight in teacher.trainable:
            weight.requires_grad = False
        self.update_model()

    @torch.no_grad()
    def follow(self, student: Sequence[Tensor], rate: float | None = None) -> None:
        """Move the average towards the student's weights, by default at its own rate."""
        for average, weight in zip(self.weights, student, strict=True):
            # average ← average + rate · (weight − average)
            average.lerp_(weight, rate or self._rate)

    @torch.no_grad()
    def update_model(self) -> None:
        """Copy the average into the teacher."""
        for weight, average in zip(self._teacher.trainable, self.weights, strict=True):
            weight.copy_(average)
        self._teacher.weights_changed()
