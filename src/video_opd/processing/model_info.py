"""The facts about a model that its processor does not hold, and that its prompts depend on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

# From the frames' times and their rate, to a text that shows each frame as an image after its time.
TimedImages = Callable[[Sequence[float], float], str]


@dataclass(frozen=True)
class ModelInfo:
    """What a `PromptBuilder` must know of a model, beyond its processor."""

    name: str
    context: int  # the most tokens that its language model takes
    visual_tokens: set[int]  # the ids that stand in for pixels
    frame_size: tuple[int, int] | None  # (width, height), if it takes only one
    repair_chat: Callable[[str], str]  # corrects the text that its chat template gives
    min_frame_tokens: int = 0  # the fewest that it is known to have been trained on
    timed_images: TimedImages | None = None  # replaces the processor's own text for a video
