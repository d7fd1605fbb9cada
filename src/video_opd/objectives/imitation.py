"""Imitating: a teacher's scores of the student's answers or of the labels, or the labels themselves."""

from dataclasses import replace

from video_opd.grounding.answers import parse_answer
from video_opd.grounding.rewards import SOLVED
from video_opd.objectives.losses import (
    cross_entropy,
    forward_kl,
    jensen_shannon,
    reverse_kl,
    sampled_reverse_kl,
)
from video_opd.objectives.method import Answer, Objective

EXACT = Objective(lambda s: reverse_kl(s.student, s.target), scored_by="teacher")
SAMPLED = replace(
    EXACT, loss=lambda s: sampled_reverse_kl(s.student, s.target, s.tokens), whole_vocabulary=False
)
LABELS = Objective(lambda s: cross_entropy(s.student, s.tokens), answers="label")
_TEACHER_LOSSES = {
    "forward-kl": replace(EXACT, loss=lambda s: forward_kl(s.student, s.target)),
    "jensen-shannon": replace(EXACT, loss=lambda s: jensen_shannon(s.student, s.target)),
    "spans": replace(LABELS, answers="teacher"),
}


def teacher_term(teacher_loss: str | None, estimator: str) -> Objective:
    return _TEACHER_LOSSES.get(teacher_loss or "") or (EXACT if estimator == "exact" else SAMPLED)


def mixed(
    has_teacher: bool,
    teacher_loss: str | None,
    estimator: str,
    teacher_weight: float | None,
    self_teaching: bool,
) -> list[Objective]:
    """The loss is the cross-entropy of the label, or by default of the teacher's span where that passed the check."""
    weight = 1.0 if teacher_weight is None else teacher_weight
    taught = replace(
        teacher_term(teacher_loss or "spans", estimator),
        samples="unlabelled",
        weight=weight,
        checked=True,
    )
    # A query that nobody teaches would drift as the others are learned.
    own = [replace(LABELS, answers="own", weight=weight)] if self_teaching else []
    return [LABELS, taught, *own] if has_teacher and weight else [LABELS]


def sft() -> list[Objective]:
    """The loss is the cross-entropy, summed over the label's tokens."""
    return [LABELS]


def opd(teacher_loss: str | None, estimator: str, coupling: bool) -> list[Objective]:
    """The loss is the distance to the teacher, by default the reverse KL, summed over an answer."""
    objective = teacher_term(teacher_loss, estimator)
    return [replace(objective, samples="labelled", skips=_is_solved) if coupling else objective]


def op_rkd() -> list[Objective]:
    """The loss is the student's log-probability of the label, less the teacher's."""
    return [replace(SAMPLED, answers="label")]


def op_fkd() -> list[Objective]:
    """The loss is the forward KL from the teacher, summed over the label's tokens."""
    return [replace(_TEACHER_LOSSES["forward-kl"], answers="label")]


def _is_solved(answer: Answer) -> bool:
    """Coupling spends nothing on an answer that is good already."""
    return (
        answer.sample.score(parse_answer(answer.text, answer.spec.sets), answer.spec.sets) >= SOLVED
    )
