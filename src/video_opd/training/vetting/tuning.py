"""A short course of supervised training on the labels, for a teacher and for the student that it has to beat."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path

import torch

from video_opd.backends.local import LocalBackend
from video_opd.config.training import OptimizerOptions
from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample, group_by_video
from video_opd.distributed.tensors import load_tensors, save_tensors
from video_opd.distributed.videos import shard_batches, sync_bad_videos, token_costs
from video_opd.inference.model_set import ModelSet
from video_opd.models.model import Model
from video_opd.models.tuning import make_trainable
from video_opd.objectives.imitation import sft
from video_opd.objectives.method import Method
from video_opd.training.augmentation import SeededSamples, load_for_step
from video_opd.training.batches import Round, split_by_video
from video_opd.training.completion import complete_labels, with_completion
from video_opd.training.config import RunConfig
from video_opd.training.optimizer import Optimizer, default_learning_rate, learning_rate_at
from video_opd.training.step import train_step
from video_opd.utils.progress import progress

TEACHER_LORA_RANK = 16
_MAX_EPOCHS = 24
_MAX_VIDEO_PASSES = 1000
_SUPERVISED = Method(sft(), rollouts=1, temperature=1.0)


@dataclass(frozen=True)
class Course:
    """The labels that a model is fine-tuned on, and the run whose batches, windows and seed the course takes."""

    samples: list[Sample]
    config: RunConfig
    run_steps: int

    @property
    def steps(self) -> int:
        """Return enough steps to learn the labels' conventions, and no more than a quarter of the run's."""
        video_count = len(group_by_video(sample for sample in self.samples if sample.labelled))
        video_passes = min(_MAX_EPOCHS * video_count, _MAX_VIDEO_PASSES)
        return math.ceil(min(video_passes / self.config.batches.batch_size, self.run_steps / 4))

    def signature(self, learning_rate: float) -> str:
        """Return a hash of all that a model's weights after the course depend on."""
        config = self.config
        samples = [(sample.key, sample.fingerprint, sample.partial) for sample in self.samples]
        schedule = (
            self.steps,
            learning_rate,
            config.batches.batch_size,
            config.batches.queries_per_video,
        )
        return sha256(
            ascii((samples, schedule, config.batches.random_windows, config.sampling.seed)).encode()
        ).hexdigest()[:16]


def fine_tune(
    models: ModelSet,
    optimizer: Optimizer,
    learning_rate: float,
    course: Course,
    failures: FailureTracker,
) -> None:
    """Train the student of `models` on the course's labels."""
    options = course.config.batches
    seed = course.config.sampling.seed
    samples = _supervised_samples(models, course.samples, failures)
    videos = split_by_video(samples, options.queries_per_video)
    if not videos:
        return

    batches = []
    for step, batch in enumerate(Round(videos, course.steps, options.batch_size).batches(seed), 1):
        batches.append([SeededSamples(video, f"{seed} {step} tuning") for video in batch])

    cost = token_costs(videos, models.student.prompt_builder.video_tokens)
    load = partial(load_for_step, models, _SUPERVISED, options)
    loaded_batches = shard_batches(batches, cost, load, models.workers, failures)

    schedule = OptimizerOptions(learning_rate=learning_rate)
    title = f"Fine-tuning {models.student.files.short_name}"
    with closing(loaded_batches), progress(title, course.steps) as advance:
        for step, loaded_batch in enumerate(loaded_batches, 1):
            lr = learning_rate_at(step, course.steps, schedule)
            train_step(loaded_batch, optimizer, _SUPERVISED, seed, step, lr)
            sync_bad_videos(failures)
            advance("")


def tune_teacher(
    teacher: Model, models: ModelSet, course: Course, failures: FailureTracker
) -> None:
    """Train the LoRA that `add_lora` gave the teacher."""
    learning_rate = _teacher_learning_rate(teacher, models.trainable_student, course.config)
    optimizer = Optimizer(teacher, OptimizerOptions(learning_rate=learning_rate))
    teacher_as_student = ModelSet(
        LocalBackend(teacher), workers=models.workers, videos_at_once=models.videos_at_once
    )
    fine_tune(teacher_as_student, optimizer, learning_rate, course, failures)

    optimizer.close()
    teacher.tuned_on = course.signature(learning_rate)


def add_lora(teacher: Model, config: RunConfig) -> None:
    """Give the teacher a LoRA, which changes nothing until it is trained."""
    if (
        teacher.prompt_builder.spec.thinking
    ):  # a label holds no reasoning, so it would teach the teacher not to think
        return
    torch.manual_seed(config.sampling.seed)
    checkpointing = config.memory.checkpoints_activations(teacher.device.type)
    make_trainable(teacher, TEACHER_LORA_RANK, 2.0 * TEACHER_LORA_RANK, checkpointing=checkpointing)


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
    models: ModelSet, samples: Sequence[Sample], failures: FailureTracker
) -> list[Sample]:
    if not models.sets:
        return [sample for sample in samples if sample.spans]

    # Trained only on windows that hold an event, a model would forget how to say none.
    if any(sample.partial for sample in samples):
        completion = complete_labels(models, samples, failures)
        samples = [with_completion(sample, completion.spans) for sample in samples]
    return [sample for sample in samples if sample.labelled]


def _teacher_learning_rate(teacher: Model, student: Model, config: RunConfig) -> float:
    """Return the teacher's default rate, scaled as the student's rate is to its own default."""
    assert config.optimizer.learning_rate
    student_default = default_learning_rate(student.files.width, lora=bool(config.memory.lora_rank))
    teacher_default = default_learning_rate(teacher.files.width, lora=True)
    return teacher_default * config.optimizer.learning_rate / student_default
