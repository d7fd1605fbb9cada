"""A short course of supervised training on the labels, for a teacher and for the student that it has to beat."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path

import torch

from video_opd.config.groups import OptimizerOptions
from video_opd.data.loading import FailureTracker
from video_opd.data.samples import Sample, group_by_video
from video_opd.distributed.tensors import load_tensors, save_tensors
from video_opd.distributed.videos import shard_batches, sync_bad_videos, token_costs
from video_opd.inference.model_set import ModelSet
from video_opd.models.model import Model
from video_opd.models.tuning import make_trainable
from video_opd.objectives.imitation import sft
from video_opd.objectives.method import Method
from video_opd.training.augmentation import Draw, load_for_step
from video_opd.training.completion import complete_labels, with_completion
from video_opd.training.config import TrainConfig
from video_opd.training.optimizer import Optimizer, default_learning_rate, rate_at
from video_opd.training.rounds import Round
from video_opd.training.trainer import train_step
from video_opd.utils.progress import progress

TEACHER_LORA_RANK = 16
_MAX_EPOCHS = 24
_MAX_VIDEO_PASSES = 1000
_SUPERVISED = Method(sft(), rollouts=1, temperature=1.0)


@dataclass(frozen=True)
class Course:
    """The labels that a model is fine-tuned on, and the run whose batches, windows and seed the course takes."""

    samples: list[Sample]
    config: TrainConfig
    run_steps: int

    @property
    def steps(self) -> int:
        """Return enough steps to learn the labels' conventions, and no more than a quarter of the run's."""
        video_count = len(group_by_video(sample for sample in self.samples if sample.labelled))
        video_passes = min(_MAX_EPOCHS * video_count, _MAX_VIDEO_PASSES)
        return math.ceil(min(video_passes / self.config.batch_size, self.run_steps / 4))

    def signature(self, learning_rate: float) -> str:
        """Return a hash of all that a model's weights after the course depend on."""
        config = self.config
        samples = [(sample.key, sample.fingerprint, sample.partial) for sample in self.samples]
        schedule = (self.steps, learning_rate, config.batch_size, config.queries_per_video)
        return sha256(
            ascii((samples, schedule, config.random_windows, config.seed)).encode()
        ).hexdigest()[:16]


def fine_tune(
    models: ModelSet,
    optimizer: Optimizer,
    learning_rate: float,
    course: Course,
    bad: FailureTracker,
) -> None:
    """Train the student of `models` on the course's labels."""
    config = course.config
    groups = Round.over(_supervised_samples(models, course.samples, bad), 1, config).groups
    if not groups:
        return

    schedule = OptimizerOptions.model_validate({"learning_rate": learning_rate})
    draws = []
    for step, batch in enumerate(Round(groups, course.steps).batches(config), 1):
        draws.append([Draw(group, f"{config.seed} {step} tuning") for group in batch])

    cost = token_costs(groups, models.trainable_student.prompt_builder.video_tokens)
    load = partial(load_for_step, models, _SUPERVISED, config.random_windows)
    title = f"Fine-tuning {models.trainable_student.files.short_name}"
    with (
        closing(shard_batches(draws, cost, load, models.workers, bad)) as batches,
        progress(title, course.steps) as advance,
    ):
        for step, videos in enumerate(batches, 1):
            train_step(
                videos,
                optimizer,
                _SUPERVISED,
                config.seed,
                step,
                rate_at(step, course.steps, schedule),
            )
            sync_bad_videos(bad)
            advance("")


def tune_teacher(teacher: Model, models: ModelSet, course: Course, bad: FailureTracker) -> None:
    """Train the LoRA that `add_lora` gave the teacher."""
    learning_rate = _teacher_learning_rate(teacher, models.trainable_student, course.config)
    optimizer = Optimizer(
        teacher, OptimizerOptions.model_validate({"learning_rate": learning_rate})
    )
    alone = ModelSet(teacher, workers=models.workers, chosen_at_once=models.chosen_at_once)
    fine_tune(alone, optimizer, learning_rate, course, bad)

    optimizer.close()
    teacher.tuned_on = course.signature(learning_rate)


def add_lora(teacher: Model, config: TrainConfig) -> None:
    """Give the teacher a LoRA, which changes nothing until it is trained."""
    if (
        teacher.prompt_builder.spec.thinking
    ):  # a label holds no reasoning, so it would teach the teacher not to think
        return
    torch.manual_seed(config.seed)
    checkpointing = config.checkpoints_activations(teacher.device.type)
    make_trainable(teacher, TEACHER_LORA_RANK, 2.0 * TEACHER_LORA_RANK, checkpointing)


@torch.no_grad()
def undo_tuning(teacher: Model) -> None:
    """Make the teacher answer as it did before it was fine-tuned."""
    for weight in teacher.trainable:
        weight.zero_()
    teacher.weights_changed()
    teacher.tuned_on = None


def save_lora(teacher: Model, folder: Path) -> None:
    """Store the teacher's LoRA, for a run that needs the teacher after it is resumed."""
    save_tensors(_lora_weights(teacher), folder)


def load_lora(teacher: Model, folder: Path) -> None:
    """Fill the teacher's LoRA with what `save_lora` stored."""
    load_tensors(_lora_weights(teacher), folder)
    teacher.weights_changed()


def _lora_weights(teacher: Model) -> dict[str, torch.Tensor]:
    return {str(index): weight.detach() for index, weight in enumerate(teacher.trainable)}


def _supervised_samples(
    models: ModelSet, samples: Sequence[Sample], bad: FailureTracker
) -> list[Sample]:
    if not models.sets:
        return [sample for sample in samples if sample.spans]

    # Trained only on windows that hold an event, a model would forget how to say none.
    if any(sample.partial for sample in samples):
        completion = complete_labels(models, samples, bad)
        samples = [with_completion(sample, completion.spans) for sample in samples]
    return [sample for sample in samples if sample.labelled]


def _teacher_learning_rate(teacher: Model, student: Model, config: TrainConfig) -> float:
    """Return the teacher's default rate, scaled as the student's rate is to its own default."""
    assert config.learning_rate
    student_default = default_learning_rate(student.files.width, lora=bool(config.lora_rank))
    teacher_default = default_learning_rate(teacher.files.width, lora=True)
    return teacher_default * config.learning_rate / student_default
