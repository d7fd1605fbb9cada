"""A short course of supervised training, for a teacher and for the student that it must beat."""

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
from video_opd.models.tuning import add_feature_adapter, make_trainable
from video_opd.objectives.imitation import sft
from video_opd.objectives.method import Method
from video_opd.training.alignment import align_features, awaits_alignment
from video_opd.training.augmentation import load_for_step, with_seed
from video_opd.training.batches import Round, split_by_video
from video_opd.training.completion import complete_labels, has_partial_labels, with_completion
from video_opd.training.config import RunConfig
from video_opd.training.optimizer import Optimizer, default_learning_rate, learning_rate_at
from video_opd.training.step import train_step
from video_opd.utils.progress import progress

TEACHER_LORA_RANK = 16
# A course ends at the first of these limits: one for a few labels, and one for many.
_MAX_EPOCHS = 24
_MAX_VIDEO_PASSES = 1000


@dataclass(frozen=True)
class Course:
    """The labels that a model is fine-tuned on, and the run whose batches and seed they take."""

    samples: list[Sample]
    config: RunConfig
    run_steps: int

    @property
    def steps(self) -> int:
        """Enough steps to learn the labels' conventions, and at most a quarter of the run's."""
        labelled = [sample for sample in self.samples if sample.labelled]
        video_count = len(group_by_video(labelled))
        video_passes = min(_MAX_EPOCHS * video_count, _MAX_VIDEO_PASSES)
        full_course_steps = video_passes / self.config.batches.batch_size
        return math.ceil(min(full_course_steps, self.run_steps / 4))

    def signature(self, learning_rate: float) -> str:
        """Return a hash of all that a model's weights after the course depend on."""
        config = self.config
        samples = []
        for sample in self.samples:
            samples.append((sample.key, sample.fingerprint, sample.partial))
        schedule = (
            self.steps,
            learning_rate,
            config.batches.batch_size,
            config.batches.queries_per_video,
        )

        # It names the fine-tuned teacher in cache keys, so its parts and their order are fixed.
        parts = (samples, schedule, config.batches.random_windows, config.sampling.seed)
        description = ascii(parts)
        if config.optimizer.align_features:
            description += " aligned"
        if config.objective.time_smoothing:
            description += f" smoothed by {config.objective.time_smoothing}"
        return sha256(description.encode()).hexdigest()[:16]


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
    if awaits_alignment(models.trainable_student):
        align_features(models, samples, failures, seed)

    # The word in the seed gives the course other random windows than the run's own steps get.
    round_ = Round(videos, course.steps, options.batch_size)
    batches = []
    for step, batch in enumerate(round_.batches(seed), 1):
        step_seed = f"{seed} {step} tuning"
        batches.append(with_seed(batch, step_seed))

    objectives = sft(time_smoothing=course.config.objective.time_smoothing)
    method = Method(objectives, rollouts=1, temperature=1.0)
    cost = token_costs(videos, models.student.prompt_builder.video_tokens)
    load = partial(load_for_step, models, method, options)
    loaded_batches = shard_batches(batches, cost, load, models.workers, failures)

    # The course has the default warm-up and cosine decay, whatever the run's schedule is.
    schedule = OptimizerOptions(learning_rate=learning_rate)
    title = f"Fine-tuning {models.student.files.short_name}"
    with closing(loaded_batches), progress(title, course.steps) as advance:
        for step, loaded_batch in enumerate(loaded_batches, 1):
            lr = learning_rate_at(step, course.steps, schedule)
            train_step(loaded_batch, optimizer, method, seed, step, lr)
            sync_bad_videos(failures)
            advance("")


def tune_teacher(
    teacher: Model, models: ModelSet, course: Course, failures: FailureTracker
) -> None:
    """Train the LoRA that `add_lora` gave the teacher."""
    learning_rate = _teacher_learning_rate(teacher, models.trainable_student, course.config)
    optimizer = Optimizer(teacher, OptimizerOptions(learning_rate=learning_rate))

    # Training works on a set's student, so the teacher takes that place in a set of its own.
    teacher_as_student = ModelSet(
        LocalBackend(teacher), workers=models.workers, videos_at_once=models.videos_at_once
    )
    fine_tune(teacher_as_student, optimizer, learning_rate, course, failures)

    optimizer.close()
    # This keeps its answers apart from the original teacher's in the caches.
    teacher.tuned_on = course.signature(learning_rate)


def add_lora(teacher: Model, config: RunConfig) -> None:
    """Give the teacher a LoRA, which changes nothing until it is trained."""
    # A label holds no reasoning, so it would teach a reasoning model not to think.
    if teacher.prompt_builder.spec.thinking:
        return

    # Every rank must draw the same initial weights.
    torch.manual_seed(config.sampling.seed)
    checkpointing = config.memory.checkpoints_activations(teacher.device.type)
    # Alpha is twice the rank, as the student's is by default.
    make_trainable(teacher, TEACHER_LORA_RANK, 2.0 * TEACHER_LORA_RANK, checkpointing=checkpointing)
    if config.optimizer.align_features and teacher.family and not teacher.shards:
        add_feature_adapter(teacher)


@torch.no_grad()
def undo_tuning(teacher: Model) -> None:
    """Make the teacher answer as it did before it was fine-tuned."""
    # Only its LoRA and its feature adapter are trainable, and as zeros they add nothing.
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
    weights = {}
    for index, weight in enumerate(teacher.trainable):
        weights[str(index)] = weight.detach()
    return weights


def _supervised_samples(
    models: ModelSet, samples: Sequence[Sample], failures: FailureTracker
) -> list[Sample]:
    """Return the samples that have a label which the student of `models` can write."""
    if not models.sets:
        return [sample for sample in samples if sample.spans]

    # Trained only on windows that hold an event, a model would forget how to say none.
    completed = {}
    if has_partial_labels(samples):
        completed = complete_labels(models, samples, failures).spans

    supervised = []
    for sample in samples:
        completed_sample = with_completion(sample, completed)
        if completed_sample.labelled:
            supervised.append(completed_sample)
    return supervised


def _teacher_learning_rate(teacher: Model, student: Model, config: RunConfig) -> float:
    """Return the teacher's default rate, scaled as the student's rate is to its own default."""
    assert config.optimizer.learning_rate
    student_default = default_learning_rate(student.files.width, lora=bool(config.memory.lora_rank))
    teacher_default = default_learning_rate(teacher.files.width, lora=True)
    return teacher_default * config.optimizer.learning_rate / student_default
