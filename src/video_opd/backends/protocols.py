"""What the rest of the code may assume of a model, whether it is local, served or a chat API."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from video_opd.config.inputs import InputSpec
from video_opd.engine.session import Completion, Seeds
from video_opd.models.files import ModelFiles
from video_opd.models.model import Model
from video_opd.processing.geometry import Geometry
from video_opd.processing.prompt_builder import PromptBuilder
from video_opd.processing.vocabulary import Vocabulary
from video_opd.storage.cache import CacheSettings
from video_opd.video.decoding import FramePlan, Video

# Vision features by a hash of their frames, so that overlapping windows encode a frame once.
KnownFeatures = dict[int, Tensor]
# What backends have prepared of one video, so that two with the same inputs can share tensors.
SharedInputs = dict[object, Any]


class Inputs(Protocol):
    """How a model is shown videos, and how its answers become text."""

    @property
    def spec(self) -> InputSpec:
        """What the model is shown and asked."""

    @property
    def geometry(self) -> Geometry:
        """What the model pays for frames."""

    def plan(self, duration: float, size: tuple[int, int]) -> FramePlan:
        """Return the frames to take of a video with this duration, width and height."""

    def text(self, tokens: list[int]) -> str:
        """Return an answer's tokens as text."""


class Session(Protocol):
    """A model that has read one video, and now answers and scores queries about it.

    The settings' validation makes sure that a backend is asked only for the scores that it has.
    """

    passes: int  # over the video's tokens

    def answer(
        self, queries: Sequence[str], temperature: float = 0, seeds: Seeds = ()
    ) -> list[Completion]:
        """Return one answer for each query. Sampling takes a seed for each, and None is greedy."""

    def expect(self, completions: Sequence[Completion]) -> None:
        """Start on completions that are about to be scored, if that saves this session time."""

    def log_probs(self, completions: Sequence[Completion], temperature: float = 1, /) -> Tensor:
        """Return the distribution at every answer token: tokens × vocabulary."""

    def token_log_probs(
        self, completions: Sequence[Completion], temperature: float = 1, /
    ) -> Tensor:
        """Return the log-probability of each answer token itself."""


class Backend(Protocol):
    """A model that can be asked about videos."""

    @property
    def name(self) -> str:
        """Its folder, hub name or URL. A URL's token is hidden."""

    @property
    def prompt_builder(self) -> Inputs:
        """How it is shown videos."""

    @property
    def local_model(self) -> Model | None:
        """Its weights, if they are in this process."""

    @property
    def api_url(self) -> str | None:
        """Its address, if its cache settings alone do not tell it from another model.

        It may hold a token, so it is only ever hashed.
        """

    def cache_settings(self) -> CacheSettings:
        """Return all that its answers depend on."""

    def is_cut_short(self, completion: Completion) -> bool:
        """Return whether one of its answers reached the length limit before its end."""

    def prepare(self, video: Video, *, for_scoring: bool, shared: SharedInputs) -> Any:
        """Do the work on a video that needs no GPU. This is safe in a loading thread."""

    def open_session(
        self, prepared: Any, *, train: bool, known_features: KnownFeatures | None
    ) -> Session:
        """Read a video that `prepare` returned. Only a session that is to `train` has gradients."""


class StudentBackend(Backend, Protocol):
    """A backend whose tokenizer and processor we have. A chat API is none."""

    @property
    def prompt_builder(self) -> PromptBuilder:
        """How its prompts are made."""

    @property
    def files(self) -> ModelFiles:
        """Its configuration and other small files."""

    @property
    def vocabulary(self) -> Vocabulary:
        """The tokens that it may write."""
