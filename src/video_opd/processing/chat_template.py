"""The text that a model's chat template puts around our prompt."""

from dataclasses import dataclass
from typing import Any

from video_opd.grounding.prompts import QUERY
from video_opd.processing.model_info import ModelInfo
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

OPEN_REASONING = "<think>"
_CLOSE_REASONING = "\n</think>\n\n"


@dataclass(frozen=True)
class ChatTurn:
    """A user's turn of one video and a prompt, with a gap where the prompt goes."""

    head: str  # as in "<|im_start|>user\n<|video_pad|>"
    tail: str  # as in "<|im_end|>\n<|im_start|>assistant\n"
    answer_start: str  # what the tail has already written of the answer: "<think>", or nothing
    switches: dict[str, bool]  # the template's own arguments


def system_messages(system_prompt: str) -> list[JsonObject]:
    """Return the messages before the user's turn, of which an empty system prompt has none."""
    if not system_prompt:
        return []
    return [{"role": "system", "content": [{"type": "text", "text": system_prompt}]}]


def render_chat_turn(
    processor: Any, model: ModelInfo, system_prompt: str, *, thinking: bool
) -> ChatTurn:
    """Return the turn as the model's own chat template writes it."""
    switches = {}
    if "enable_thinking" in str(processor.chat_template):
        switches["enable_thinking"] = thinking

    # A placeholder stands in for the prompt, so that the text can be cut there.
    message = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUERY}]}
    messages = [*system_messages(system_prompt), message]
    try:
        chat = processor.apply_chat_template(messages, add_generation_prompt=True, **switches)
    except ValueError as error:
        raise UserError(
            f"{model.name} has no usable chat template. Give its instruction-tuned model."
        ) from error
    head, _, tail = model.repair_chat(chat).partition(QUERY)
    if system_prompt.strip() not in head:
        raise UserError(
            f"The chat template of {model.name} drops a system prompt. Put that text in the prompt."
        )

    # Some templates open the reasoning for the model. Unless it is wanted, it is closed at once.
    answer_start = ""
    if tail.rstrip().endswith(OPEN_REASONING):
        if thinking:
            answer_start = OPEN_REASONING
        else:
            tail += _CLOSE_REASONING
    return ChatTurn(head, tail, answer_start, switches)
