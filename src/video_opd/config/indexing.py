"""The settings of `index`."""

from pydantic import Field

from video_opd.config.model import RuntimeOptions
from video_opd.config.settings import CommandConfig, Settings
from video_opd.config.values import ModelName

DEFAULT_ENCODER = "google/siglip2-base-patch16-224"
DEFAULT_FPS = 1.0

# An encoder has no use for the other settings of `RuntimeOptions`.
ENCODER_RUNTIME_SETTINGS = ("device", "dtype", "workers", "trust_remote_code")


class EmbeddingOptions(Settings, title="The index"):
    """How frames become vectors. An index keeps the choices that it was first built with."""

    encoder: ModelName | None = Field(
        default=None,
        description="The image-text encoder, as a hub name or a folder. "
        f"Default: the index's own, or for a new one {DEFAULT_ENCODER}.",
    )
    fps: float | None = Field(
        default=None,
        ge=0.01,
        le=30,
        description="The frames that are looked at in a second. "
        f"Default: the index's own, or for a new one {DEFAULT_FPS:g}.",
    )
    skip_unchanged: bool | None = Field(
        default=None,
        description="Embed a frame only if it differs from the last one that was embedded. "
        "Default: the index's own, or for a new one on.",
    )


class IndexOptions(CommandConfig):
    """The settings of `index`."""

    embedding: EmbeddingOptions
    runtime: RuntimeOptions

    @classmethod
    def settings_without_use(cls) -> list[str]:
        """Return the names of the settings that only a language model has a use for."""
        names = RuntimeOptions.flat_fields()
        return [name for name in names if name not in ENCODER_RUNTIME_SETTINGS]
