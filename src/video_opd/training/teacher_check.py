"""What a run does with its teacher before the first step: vet it against the labels, and check each of its answers."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from video_opd.curriculum.store import scores_folder
from video_opd.curriculum.teacher_check import check_teacher
from video_opd.curriculum.verdicts import Overruling, describe, verdicts_of, with_verdicts
from video_opd.data.loading import FailureTracker
from video_opd.data.samples import Sample
from video_opd.distributed import world
from video_opd.inference.model_set import ModelSet
from video_opd.storage.schemas import TEACHER_CHECK
from video_opd.training.config import TrainConfig
from video_opd.training.optimizer import Optimizer
from video_opd.training.preparation import Prepared
from video_opd.training.run_folder import RunFolder
from video_opd.training.vetting.tuning import load_lora, save_lora
from video_opd.training.vetting.vet import (
    split_labels,
    tunable_teachers,
    vet_teachers,
    warm_up_student,
)
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedRun:
    """What a run goes into its first step with."""

    samples: list[Sample]  # with the teacher's verdicts
    report: dict[str, Any] | None = None
    warm_weights: list[Tensor] | None = (
        None  # the student's, if it was trained on the labels to vet the teacher
    )

    @property
    def rules_out_every_teacher(self) -> bool:
        """Return whether vetting found no teacher that helps."""
        verdicts = (self.report or {}).get("vetting", {}).get("teachers", [])
        return bool(verdicts) and not any(verdict["helps"] for verdict in verdicts)


def check_run(
    models: ModelSet, optimizer: Optimizer, job: Prepared, step: int, bad: FailureTracker
) -> CheckedRun:
    """Vet and check the teacher. A run that is resumed, after `step` steps, keeps the verdicts that it began with."""
    config, samples, folder = job.config, job.samples, RunFolder(job.config.out)
    if not config.checks_teacher:
        return CheckedRun(samples)

    labels = split_labels(samples, job.held_out, config)
    stored = world.run_on_rank0_and_broadcast(folder.stored_check)
    if stored:
        _restore_teachers(models, folder, stored.get("loras", {}))
        samples = with_verdicts(samples, stored.pop("verdicts"))
        if labels and "vetting" in stored and not step:  # it stopped before its first checkpoint
            return CheckedRun(
                samples, stored, warm_up_student(models, optimizer, labels, bad).weights
            )
        return CheckedRun(samples, stored)

    vetting, warm_weights = None, None
    if labels:
        student = warm_up_student(models, optimizer, labels, bad)
        vetting = vet_teachers(models, samples, labels, student, bad)
        warm_weights = None if step else student.weights

    scores = scores_folder(config.score_cache, config.out)
    overruling = vetting or Overruling()
    samples, report = check_teacher(
        models, samples, config.rule, scores, bad, teaches_labelled(config), overruling
    )
    if not any(sample.path and config.learning.teaches(sample) for sample in samples):
        remedy = "Try the teacher and its prompt with ground."
        raise UserError(f"{describe(report)} Nothing is left to learn from. {remedy}")

    if vetting:
        report["vetting"] = vetting.to_json()
        # Otherwise the teacher's work is done once its spans are stored.
        if config.learning.needs("teacher's scores") or config.select:
            report["loras"] = _save_teachers(models, folder)

    log.log(logging.INFO if report["passed"] else logging.WARNING, "%s", describe(report))
    world.run_on_rank0(
        TEACHER_CHECK.write, folder.check, report | {"verdicts": verdicts_of(samples)}
    )
    return CheckedRun(samples, report, warm_weights)


def teaches_labelled(config: TrainConfig) -> bool:
    """Return whether the teacher supervises the samples that have a label, too."""
    if not config.learning.mixes:
        return True
    teacher_terms = [
        objective for objective in config.learning.objectives if "teacher" in objective.needs
    ]
    return any(objective.samples != "unlabelled" for objective in teacher_terms)


def _save_teachers(models: ModelSet, folder: RunFolder) -> dict[str, str]:
    """Store each fine-tuned teacher's LoRA, and return their signatures by the teachers' numbers."""
    world.run_on_rank0_and_broadcast(_remove, folder.teacher_loras)

    signatures = {}
    for number, teacher in enumerate(tunable_teachers(models)):
        if teacher.tuned_on:
            save_lora(teacher, folder.teacher_loras / str(number))
            signatures[str(number)] = teacher.tuned_on
    return signatures


def _restore_teachers(models: ModelSet, folder: RunFolder, signatures: dict[str, str]) -> None:
    for number, signature in signatures.items():
        path = folder.teacher_loras / number
        if not world.run_on_rank0_and_broadcast(path.is_dir):
            raise UserError(
                f"The fine-tuned teacher in {path} is gone. Put it back, or give another --out."
            )

        teacher = tunable_teachers(models)[int(number)]
        load_lora(teacher, path)
        teacher.tuned_on = signature


def _remove(folder: Path) -> None:
    """Remove what a run that finished no step left there."""
    if folder.exists():
        shutil.rmtree(folder)
