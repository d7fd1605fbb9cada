"""Calling a user's own reward or teacher loss, with a clear message when it misbehaves."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING

from video_opd.config.plugins import Function, load_plugin, plugin_name
from video_opd.grounding.answers import parse_spans
from video_opd.objectives.method import Answer, LossInputs
from video_opd.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

# What a reward can ask for, by the name of its parameter.
_REWARD_ARGUMENTS: dict[str, Callable[[Answer], object]] = {
    "answer": lambda answer: answer.text,
    "spans": lambda answer: parse_spans(answer.text),
    "labels": lambda answer: list(answer.sample.spans),
    "absent": lambda answer: answer.sample.absent,
    "query": lambda answer: answer.sample.query,
    "video": lambda answer: answer.sample.video,
    "duration": lambda answer: answer.duration,
}


def reward_arguments(plugin: str | Function) -> list[str]:
    """Return the names of the arguments that a custom reward asks for."""
    function = load_plugin(plugin, "--reward")
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError as error:  # as for some of Python's built-in functions
        raise UserError(
            f"--reward {plugin_name(plugin)} does not name its parameters. "
            f"Give a function of any of {', '.join(_REWARD_ARGUMENTS)}."
        ) from error

    # **keywords gets everything, and a parameter with a default may be the function's own.
    names = []
    for parameter in parameters:
        if parameter.kind == parameter.VAR_KEYWORD:
            return list(_REWARD_ARGUMENTS)
        if parameter.name in _REWARD_ARGUMENTS:
            names.append(parameter.name)
        elif parameter.default is parameter.empty:
            raise UserError(
                f"--reward {plugin_name(plugin)} asks for {parameter.name!r}. "
                f"Its parameters may be {', '.join(_REWARD_ARGUMENTS)}."
            )
    return names


def custom_reward(plugin: str | Function, answer: Answer) -> float:
    """Return what a user's reward gives for an answer."""
    function = load_plugin(plugin, "--reward")
    arguments = {}
    for name in reward_arguments(plugin):
        arguments[name] = _REWARD_ARGUMENTS[name](answer)

    setting = f"--reward {plugin_name(plugin)}"
    # Answers and queries can be very long, so a message quotes only their beginnings.
    text = answer.text[:80]
    query = answer.sample.query[:80]
    subject = f"the answer {text!r} to {query!r}"

    try:
        reward = function(**arguments)
    except Exception as error:
        raise UserError(f"{setting} raised {error!r:.200} on {subject}.") from error

    # One NaN would spoil the advantages of the query's whole group, and then the weights.
    if not (isinstance(reward, numbers.Real) and math.isfinite(reward)):
        raise UserError(
            f"{setting} gave {reward!r:.80} for {subject}. It must give a finite number."
        )
    return float(reward)


def custom_loss(plugin: str | Function) -> Callable[[LossInputs], Tensor]:
    """Return a user's teacher loss as an objective's loss. It is imported on its first use."""
    setting = f"--teacher-loss {plugin_name(plugin)}"

    def loss(inputs: LossInputs) -> Tensor:
        import torch  # checking the settings must not load it

        function = load_plugin(plugin, "--teacher-loss")

        # Torch counts a tensor's changes in place, and would complain only in the backward pass.
        version_before = inputs.student_log_probs._version
        try:
            token_losses = function(inputs)
        except torch.OutOfMemoryError:
            raise  # for which the step has better advice
        except Exception as error:
            raise UserError(f"{setting} raised {error!r:.200}.") from error

        if inputs.student_log_probs._version != version_before:
            raise UserError(f"{setting} changed student_log_probs in place. Work on a clone.")
        if not isinstance(token_losses, torch.Tensor):
            raise UserError(
                f"{setting} returned a {type(token_losses).__name__}. "
                "It must return a tensor with one loss for each token."
            )
        _check_token_losses(token_losses, inputs, setting)
        return token_losses

    return loss


def _check_token_losses(token_losses: Tensor, inputs: LossInputs, setting: str) -> None:
    """Raise unless there is a finite loss for each token, and the student can learn from it."""
    # A scalar or a column would broadcast against the tokens' weights, and silently scale the loss.
    if token_losses.shape != inputs.token_ids.shape:
        raise UserError(
            f"{setting} returned the shape {tuple(token_losses.shape)} for "
            f"{len(inputs.token_ids)} tokens. It must return one loss for each token."
        )
    if inputs.student_log_probs.requires_grad and not token_losses.requires_grad:
        raise UserError(
            f"{setting} returned a loss with no gradient. Compute it from student_log_probs."
        )

    # If the student itself has diverged, the plug-in is not to blame, and the step says so.
    if not token_losses.isfinite().all() and inputs.student_log_probs.isfinite().all():
        raise UserError(
            f"{setting} returned a loss that is not finite. "
            "Look for a logarithm of 0 or a division by 0."
        )
