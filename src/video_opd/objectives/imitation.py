"""The methods that imitate a teacher's scores, a teacher's spans, or the labels.

A method's docstring is the sentence that the report shows under its loss curve.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from video_opd.config.plugins import Function, is_plugin
from video_opd.grounding.rewards import SOLVED_IOU
from video_opd.objectives import losses
from video_opd.objectives.custom import custom_loss
from video_opd.objectives.method import Answer, LossInputs, Objective

if TYPE_CHECKING:
    from torch import Tensor

# The value of --teacher-loss: a built-in name, a plug-in, or None for the method's default.
TeacherLoss = str | Function | None


def _reverse_kl(inputs: LossInputs) -> Tensor:
    return losses.reverse_kl(inputs.student_log_probs, inputs.teacher_log_probs)


def _sampled_reverse_kl(inputs: LossInputs) -> Tensor:
    return losses.sampled_reverse_kl(
        inputs.student_log_probs, inputs.teacher_log_probs, inputs.token_ids
    )


def _forward_kl(inputs: LossInputs) -> Tensor:
    return losses.forward_kl(inputs.student_log_probs, inputs.teacher_log_probs)


def _jensen_shannon(inputs: LossInputs) -> Tensor:
    return losses.jensen_shannon(inputs.student_log_probs, inputs.teacher_log_probs)


def _cross_entropy(inputs: LossInputs) -> Tensor:
    if inputs.smoothed_targets is not None:
        return losses.soft_cross_entropy(inputs.student_log_probs, inputs.smoothed_targets)
    return losses.cross_entropy(inputs.student_log_probs, inputs.token_ids)


EXACT_REVERSE_KL = Objective(_reverse_kl, scored_by="teacher")
_SAMPLED_REVERSE_KL = Objective(_sampled_reverse_kl, scored_by="teacher", whole_vocabulary=False)
_FORWARD_KL = Objective(_forward_kl, scored_by="teacher")

# The reverse KL is not among these, since --estimator chooses between its two forms.
_OTHER_TEACHER_TERMS = {
    "forward-kl": _FORWARD_KL,
    "jensen-shannon": Objective(_jensen_shannon, scored_by="teacher"),
    "spans": Objective(_cross_entropy, answers="teacher"),
}


def teacher_term(teacher_loss: TeacherLoss, estimator: str) -> Objective:
    """Return the objective that --teacher-loss names, which is by default the reverse KL."""
    if teacher_loss and is_plugin(teacher_loss):
        # A plug-in gets both models' whole distributions, on the student's sampled answers.
        return Objective(custom_loss(teacher_loss), scored_by="teacher")
    if isinstance(teacher_loss, str) and teacher_loss in _OTHER_TEACHER_TERMS:
        return _OTHER_TEACHER_TERMS[teacher_loss]
    return EXACT_REVERSE_KL if estimator == "exact" else _SAMPLED_REVERSE_KL


def mixed(
    *,
    has_teacher: bool,
    teacher_loss: TeacherLoss,
    estimator: str,
    teacher_weight: float | None,
    self_teaching: bool,
    time_smoothing: float,
) -> list[Objective]:
    """The loss is the cross-entropy of the label, or by default of the teacher's checked span."""
    weight = 1.0 if teacher_weight is None else teacher_weight
    (labels,) = sft(time_smoothing=time_smoothing)

    # With no teacher, or a weight of 0, this is plain fine-tuning on the labels.
    if not (has_teacher and weight):
        return [labels]

    distillation = teacher_term(teacher_loss or "spans", estimator)
    if distillation.answers == "teacher":
        distillation = replace(distillation, time_smoothing=time_smoothing)

    # A label outranks the teacher, which so supervises only the samples that have none.
    objectives = [labels, replace(distillation, samples="unlabelled", weight=weight, checked=True)]

    # A query that nothing supervises would drift while the others are learned.
    if self_teaching:
        objectives.append(replace(labels, answers="pseudo_label", weight=weight))
    return objectives


def sft(*, time_smoothing: float) -> list[Objective]:
    """The loss is the cross-entropy, summed over the label's tokens."""
    return [Objective(_cross_entropy, answers="label", time_smoothing=time_smoothing)]


def opd(*, teacher_loss: TeacherLoss, estimator: str, coupling: bool) -> list[Objective]:
    """The loss is the distance to the teacher, by default the reverse KL, summed over an answer."""
    objective = teacher_term(teacher_loss, estimator)
    if coupling:
        # Only a label can show that an answer is good already.
        objective = replace(objective, samples="labelled", skips=_is_solved)
    return [objective]


def op_rkd() -> list[Objective]:
    """The loss is the student's log-probability of the label, less the teacher's."""
    return [replace(_SAMPLED_REVERSE_KL, answers="label")]


def op_fkd() -> list[Objective]:
    """The loss is the forward KL from the teacher, summed over the label's tokens."""
    return [replace(_FORWARD_KL, answers="label")]


def _is_solved(answer: Answer) -> bool:
    """Return whether an answer is good enough for coupling to spend nothing on it."""
    return (answer.iou or 0.0) >= SOLVED_IOU
