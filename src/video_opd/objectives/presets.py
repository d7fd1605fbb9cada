"""The methods that --method names.

A preset is a function that returns objectives. It is given the settings that its parameters name,
so giving any other objective setting logs a warning. The report shows its docstring's first
paragraph under the loss curve.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from video_opd.config.training import ObjectiveOptions
from video_opd.objectives import imitation
from video_opd.objectives.grpo import grpo
from video_opd.objectives.method import Method, Objective

PRESETS: dict[str, Callable[..., list[Objective]]] = {
    "mixed": imitation.mixed,
    "opd": imitation.opd,
    "grpo": grpo,
    "sft": imitation.sft,
    "op-rkd": imitation.op_rkd,
    "op-fkd": imitation.op_fkd,
}
PAPER_METHODS = ("opd", "grpo", "sft", "op-rkd", "op-fkd")  # what `compare` runs by default
DISTILLATION_METHODS = ("opd", "mixed")  # the others are baselines, to which TVDF does not belong


@dataclass(frozen=True)
class MethodContext:
    """What shapes a method, other than the objective settings."""

    temperature: float
    has_teacher: bool = True
    teacher_is_served: bool = False
    teacher_is_chat: bool = False
    checks_consistency: bool = True
    coupling: bool = False


def build_method(name: str, options: ObjectiveOptions, context: MethodContext) -> Method:
    """Return the named method, as these settings shape it."""
    # These are all the values that a preset can ask for, by naming a parameter after one.
    available = options.to_flat()
    available["has_teacher"] = context.has_teacher
    available["coupling"] = context.coupling

    # A server scores only the tokens that were written, and a chat API scores none at all.
    if context.teacher_is_served:
        available["estimator"] = "sampled"
    if context.teacher_is_chat and not options.teacher_loss:
        available["teacher_loss"] = "spans"

    # Without a consistency check, nothing could vouch for the student's own answers.
    if not context.checks_consistency:
        available["self_teaching"] = False

    arguments = {setting: available[setting] for setting in settings_of(name)}
    objectives = PRESETS[name](**arguments)

    # The objectives share their rollouts, so the one that wants the most sets the default.
    default_rollouts = max(objective.rollouts for objective in objectives)
    return Method(objectives, options.rollouts or default_rollouts, context.temperature)


def settings_of(name: str) -> list[str]:
    """Return the names of the settings that a preset takes."""
    return list(inspect.signature(PRESETS[name]).parameters)


def describe_loss(name: str) -> str:
    """Return a sentence that says what a method's loss is, or nothing for an unknown method."""
    if name not in PRESETS:
        return ""
    docstring = inspect.getdoc(PRESETS[name]) or ""
    return docstring.partition("\n\n")[0]
