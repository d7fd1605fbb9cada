"""The methods that `--method` names.

A preset is a function that returns objectives. Its parameters are the settings that it is given, so a setting that
it does not name draws a warning. Its docstring tells the report's reader what the loss is.
"""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from video_opd.objectives.method import Method, Objective

PRESETS = {  # as module:function, in this package
    "mixed": "imitation:mixed",
    "opd": "imitation:opd",
    "grpo": "grpo:grpo",
    "sft": "imitation:sft",
    "op-rkd": "imitation:op_rkd",
    "op-fkd": "imitation:op_fkd",
}
COMPARED = ("opd", "grpo", "sft", "op-rkd", "op-fkd")  # unless compare is told otherwise


def preset(name: str, settings: Mapping[str, Any], served: bool = False) -> Method:
    """A `served` teacher scores only the tokens that were written, which leaves the sampled estimator."""
    settings = {**settings, "has_teacher": bool(settings.get("teacher") or settings.get("experts"))}
    settings |= {"estimator": "sampled"} if served else {}
    settings |= (
        {"teacher_loss": settings["teacher_loss"] or "spans"}
        if settings.get("teacher_model")
        else {}
    )
    settings["self_teaching"] = settings.get("self_teaching") and settings["teacher_check"] not in (
        "none",
        "label",
    )
    objectives = _function(name)(**{setting: settings[setting] for setting in settings_of(name)})
    return Method(
        objectives,
        settings["rollouts"] or max(each.rollouts for each in objectives),
        settings["temperature"],
    )


def divergence(rollouts: int | None, temperature: float, served: bool) -> Method:
    """How validation measures the distance to the teacher, whatever the run trains on."""
    settings = {
        "teacher_loss": None,
        "estimator": "exact",
        "coupling": False,
        "rollouts": rollouts,
        "temperature": temperature,
    }
    return preset("opd", settings, served)


def settings_of(name: str) -> list[str]:
    return list(inspect.signature(_function(name)).parameters)


def describe_loss(name: str) -> str:
    return (inspect.getdoc(_function(name)) or "").partition("\n\n")[0] if name in PRESETS else ""


def _function(name: str) -> Callable[..., list[Objective]]:
    return pkgutil.resolve_name(f"{__package__}.{PRESETS[name]}")
