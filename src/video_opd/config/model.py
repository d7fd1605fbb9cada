"""The settings of every command that loads a model, and of those that predict with one."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field

from video_opd.config.data import RowOptions
from video_opd.config.inputs import InputOptions
from video_opd.config.settings import CommandConfig, Settings
from video_opd.config.values import UserPath

_MIN_CONFIDENCE_OF_A_HIT = 0.5


def _check_device(name: str) -> str:
    # A GPU may come with its index, as in cuda:1.
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError("Give --device cpu, cuda or cuda:N")
    return name


class RuntimeOptions(Settings, title="Device and caches"):
    """Where and how a model runs."""

    device: Annotated[str, AfterValidator(_check_device)] = Field(
        default="auto",
        description="cpu, cuda or cuda:N. "
        "auto takes a GPU if there is one, and under torchrun one for each rank.",
    )
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        default="auto", description="auto is bfloat16 on a GPU that has it, else float32."
    )
    engine: Literal["auto", "plain"] = Field(
        default="auto",
        description="auto shares a video's prefix among its queries where the model allows. "
        "plain never does.",
    )
    compile: bool | None = Field(
        default=None,
        description="Fuse kernels with torch.compile. Default: on for a GPU.",
    )
    videos_at_once: int | None = Field(
        default=None,
        ge=1,
        le=64,
        description="The most videos that share a pass. Default: in training, as many short ones "
        "as fit 4,096 tokens; in prediction, up to 8 on a GPU or a server, else 1.",
    )
    workers: int = Field(
        default=2, ge=0, le=1000, description="Threads that decode videos ahead of the model."
    )
    feature_cache: UserPath | None = Field(
        default=None, description="A folder that keeps vision features for reuse."
    )
    feature_cache_gb: float = Field(
        default=20.0, gt=0, description="The size at which that cache drops its oldest features."
    )
    trust_remote_code: bool = Field(
        default=False, description="Run Python code that comes with a model."
    )


class ModelOptions(CommandConfig):
    """What a model is shown, and how it runs."""

    inputs: InputOptions
    runtime: RuntimeOptions

    def unused_settings(self) -> list[str]:
        """Return the settings that were given and do nothing."""
        if self.runtime.feature_cache:
            return []
        return self.runtime.non_default("feature_cache_gb")


class ServedOptions(Settings, title="A served model"):
    """The settings for a model that is a vLLM server's URL."""

    model_files: str | None = Field(
        default=None,
        description="For a model that is a vLLM server's URL, its hub name or folder. "
        "Default: the server's.",
    )


class ConfidenceOptions(Settings, title="Confidence"):
    """How a span gets its confidence, and how much it needs."""

    confidence: Literal["auto", "agreement", "shift", "both", "none"] = Field(
        default="auto",
        description="The consistency check that gives a span its confidence. "
        "auto takes those that suit the model.",
    )
    min_confidence: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="Drop spans under this confidence. "
        "Default: 0.5, but eval drops none from a video that it reads in a single pass.",
    )

    @property
    def threshold(self) -> float | None:
        """The confidence that a span needs, or None for the default."""
        # With no check, spans have no confidence, so any threshold would drop them all.
        return 0.0 if self.confidence == "none" else self.min_confidence

    def _validate(self) -> None:
        if self.confidence == "none":
            self.refuse_non_default("min_confidence", when="with --confidence none")


class InferenceOptions(CommandConfig):
    """The settings of `ground` and `label`."""

    model: ModelOptions
    confidence_options: ConfidenceOptions
    served: ServedOptions

    def for_showing_hits(self) -> Self:
        """Return the options with one threshold for short and long videos alike.

        Scores and labels do without it: a benchmark counts every guess, and a label keeps its
        confidence for whoever reviews it.
        """
        if self.confidence_options.threshold is not None:
            return self
        return self.with_changes(min_confidence=_MIN_CONFIDENCE_OF_A_HIT)

    def unused_settings(self, *, describes: bool = False) -> list[str]:
        """Return the settings that do nothing. `describes` says that the model writes queries."""
        # The answer format is how labels are written for training. Answers are parsed in any
        # format.
        names = ["answer_format"] if describes else ["answer_format", "describe_prompt"]
        return self.model.unused_settings() + self.non_default(*names)


class EvalOptions(InferenceOptions):
    """The settings of `eval`."""

    rows: RowOptions
