"""What a run does with its teacher before the first step: vet it, and check each of its answers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from torch import Tensor

from video_opd.curriculum.check_report import CheckReport, describe_check, probe_label_count
from video_opd.curriculum.score_cache import scores_folder
from video_opd.curriculum.served_teachers import (
    ServedLabels,
    choose_served_labels,
    is_served,
    prepare_servers,
)
from video_opd.curriculum.teacher_check import check_teacher
from video_opd.curriculum.verdicts import Overruling
from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample, TeacherVerdict
from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.grounding.spans import spans_from_json
from video_opd.inference.checks import CHECKS
from video_opd.inference.model_set import ModelSet
from video_opd.training.optimizer import Optimizer
from video_opd.training.preparation import PreparedRun
from video_opd.training.records import CheckCost
from video_opd.training.run_folder import RunFolder
from video_opd.training.vetting.tuning import load_lora, save_lora
from video_opd.training.vetting.vet import (
    LabelSplit,
    split_labels,
    tunable_teachers,
    vet_teachers,
    warm_up_student,
)
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedRun:
    """What a run goes into its first step with."""

    samples: list[Sample]  # with the teacher's verdicts
    report: CheckReport | None = None
    warm_weights: list[Tensor] | None = None  # the student's, if vetting trained it on the labels

    @property
    def rules_out_every_teacher(self) -> bool:
        """Whether vetting found no teacher that helps."""
        if not self.report or "vetting" not in self.report:
            return False

        teachers = self.report["vetting"]["teachers"]
        for teacher in teachers:
            if teacher["helps"]:
                return False
        return bool(teachers)

    @property
    def cost(self) -> CheckCost | None:
        """What the check and the vetting cost together."""
        if not self.report:
            return None
        seconds = self.report["seconds"]
        if "vetting" in self.report:
            seconds += self.report["vetting"]["seconds"]
        return CheckCost(seconds=seconds, teacher_passes=self.report["teacher_passes"])


def check_run(
    run: PreparedRun, models: ModelSet, optimizer: Optimizer, step: int, failures: FailureTracker
) -> CheckedRun:
    """Vet and check the teacher. A run that resumes after `step` steps keeps its first verdicts."""
    config = run.config
    if not config.checks_teacher:
        _prepare_servers(run, models, run.samples)
        return CheckedRun(run.samples)

    folder = RunFolder(config.job.out)
    labels = split_labels(run.samples, run.held_out, config)

    # The steps so far followed the stored verdicts, and a GPU might not repeat them exactly.
    stored = folder.read_check()
    if stored:
        checked = _restore(stored, run.samples, models, folder)
        if labels and "vetting" in stored and not step:  # it stopped before its first checkpoint
            student = warm_up_student(models, optimizer, labels, failures)
            return replace(checked, warm_weights=student.weights)
        return checked

    served = _clear_for_servers(run, models, labels)
    if not labels:
        # With no labels to vet by, nothing overrules the teacher.
        checked = _check(run, models, failures, Overruling(), served)
    else:
        # A served teacher is measured only on the few labels that were chosen for it.
        local_audit = [sample for sample in labels.audit if not is_served(models, sample)]
        labels = replace(labels, audit=local_audit + served.vetting)

        student = warm_up_student(models, optimizer, labels, failures)
        vetting = vet_teachers(models, run.samples, labels, student, failures)
        probed = vetting.probe_labels.labelled_windows(run.samples)
        checked = _check(run, models, failures, vetting, served, probed)
        # A student that has taken steps must not be set back to the end of its warm-up.
        checked = replace(checked, warm_weights=None if step else student.weights)

        assert checked.report
        checked.report["vetting"] = vetting.to_json()
        # Only a teacher that is asked again is saved. Any other is done once its spans are stored.
        if config.resolved_method.needs_teacher_scores or config.curriculum.select:
            checked.report["loras"] = _save_teachers(models, folder)

    _store(checked, folder)
    return checked


def _clear_for_servers(
    run: PreparedRun, models: ModelSet, labels: LabelSplit | None
) -> ServedLabels:
    """Log what each served teacher will be sent, and return the labels that it is measured on."""
    config = run.config
    if config.resolved_method.teacher_supervises_labelled:
        _prepare_servers(run, models, run.samples)
        return ServedLabels()

    served = choose_served_labels(models, run.samples, labels.audit if labels else [])
    # Only a consistency check has a use for the audit.
    if not CHECKS[config.check_kind]:
        served.audit = []

    asked = [sample for sample in run.samples if not sample.labelled]
    # With no unlabelled sample, selection has the teacher answer the labelled ones.
    if config.curriculum.select and not asked:
        asked = run.samples
    _prepare_servers(run, models, asked + served.vetting + served.audit)
    return served


def _prepare_servers(run: PreparedRun, models: ModelSet, asked: list[Sample]) -> None:
    # The KL needs the teacher's scores on the held-out samples too.
    if run.validation and run.validation.measures_kl:
        asked = asked + run.held_out
    prepare_servers(models, asked)


def _check(
    run: PreparedRun,
    models: ModelSet,
    failures: FailureTracker,
    overruling: Overruling,
    served: ServedLabels,
    probed: Sequence[Sample] = (),
) -> CheckedRun:
    """Return the samples with their verdicts, and raise if none can be trained on.

    The teacher is not asked about those that are `probed`, which have their verdicts already.
    """
    config = run.config
    method = config.resolved_method
    probed_keys = {sample.key for sample in probed}
    asked = [sample for sample in run.samples if sample.key not in probed_keys]
    # If probes have left the teacher nothing to teach, its check needs no audit either.
    if probed and all(sample.labelled for sample in asked):
        asked = []

    checked = check_teacher(
        models,
        asked,
        config.check_config,
        scores_folder(config.selection.score_cache, config.job.out),
        failures,
        supervises_labelled=method.teacher_supervises_labelled,
        overruling=overruling,
        served_audit=served.audit,
    )

    judged = {sample.key: sample for sample in (*probed, *checked.samples)}
    samples = [judged.get(sample.key, sample) for sample in run.samples]

    found_samples = [sample for sample in samples if sample.path]
    if not method.supervises_any(found_samples):
        raise UserError(
            f"{describe_check(checked.report)} Nothing is left to learn from. "
            "Try the teacher and its prompt with ground."
        )
    return CheckedRun(samples, checked.report)


def _store(checked: CheckedRun, folder: RunFolder) -> None:
    """Log the report, and store it with every sample's verdict."""
    assert checked.report
    has_answers = checked.report["passed"] or probe_label_count(checked.report)
    level = logging.INFO if has_answers else logging.WARNING
    log.log(level, "%s", describe_check(checked.report))

    verdicts = {}
    for sample in checked.samples:
        verdict = sample.verdict
        verdicts[sample.key] = [verdict.passed, verdict.score, verdict.spans]
    folder.write_check({**checked.report, "verdicts": verdicts})


def _restore(
    stored: JsonObject, samples: Sequence[Sample], models: ModelSet, folder: RunFolder
) -> CheckedRun:
    """Return the check that `_store` stored, and give the teachers their fine-tuning back."""
    # A teacher's number is its place among those that have a LoRA.
    for number, signature in stored.get("loras", {}).items():
        path = folder.teacher_loras / number
        is_stored = on_rank0_and_broadcast(path.is_dir)()
        if not is_stored:
            raise UserError(
                f"The fine-tuned teacher in {path} is gone. Put it back, or give another --out."
            )
        teacher = tunable_teachers(models)[int(number)]
        load_lora(teacher, path)
        teacher.tuned_on = signature

    verdicts = stored.pop("verdicts")
    checked_samples = []
    for sample in samples:
        # A sample with no stored verdict counts as failed.
        passed, score, spans = verdicts.get(sample.key, (False, None, None))
        verdict = TeacherVerdict(passed, spans_from_json(spans), score)
        checked_samples.append(replace(sample, verdict=verdict))
    return CheckedRun(checked_samples, cast(CheckReport, stored))


def _save_teachers(models: ModelSet, folder: RunFolder) -> dict[str, str]:
    """Store each fine-tuned teacher's LoRA, and return the signatures by teacher's number."""
    folder.remove_teacher_loras()

    signatures = {}
    for number, teacher in enumerate(tunable_teachers(models)):
        if teacher.tuned_on:
            save_lora(teacher, folder.teacher_loras / str(number))
            signatures[str(number)] = teacher.tuned_on
    return signatures
