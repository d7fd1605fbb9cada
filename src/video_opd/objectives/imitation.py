"""Imitating: a teacher's scores of the student's answers or of the labels, or the labels themselves."""

from dataclasses import replace

from video_opd.grounding.answers import parse_spans
from video_opd.grounding.rewards import SOLVED
from video_opd.objectives.losses import cross_entropy, forward_kl, reverse_kl, sampled_reverse_kl
from video_opd.objectives.method import Answer, Objective

EXACT = Objective(lambda s: reverse_kl(s.student, s.target), scored_by="teacher")
SAMPLED = replace(EXACT, loss=lambda s: sampled_reverse_kl(s.student, s.target, s.tokens), whole_vocabulary=False)


def opd(estimator: str, coupling: bool) -> list[Objective]:
    """The loss is the reverse KL to the teacher, summed over an answer."""
    objective = EXACT if estimator == "exact" else SAMPLED
    return [replace(objective, samples="labelled", skips=_is_solved) if coupling else objective]


def op_rkd() -> list[Objective]:
    """The loss is the student's log-probability of the label, less the teacher's."""
    return [replace(SAMPLED, answers="label")]


def op_fkd() -> list[Objective]:
    """The loss is the forward KL from the teacher, summed over the label's tokens."""
    return [Objective(lambda s: forward_kl(s.student, s.target), answers="label", scored_by="teacher")]


def _is_solved(answer: Answer) -> bool:
    """Coupling spends nothing on an answer that is good already."""
    return answer.sample.iou(parse_spans(answer.text)) >= SOLVED


def sft() -> list[Objective]:
    """The loss is the cross-entropy, summed over the label's tokens."""
    return [Objective(lambda s: cross_entropy(s.student, s.tokens), answers="label")]
