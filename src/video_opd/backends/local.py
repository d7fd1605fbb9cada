"""The backend for a model whose weights are in this process."""

from dataclasses import dataclass

from video_opd.backends.protocols import KnownFeatures, SharedInputs
from video_opd.engine.prefill import prefill
from video_opd.engine.session import Completion, LocalSession
from video_opd.models.files import ModelFiles
from video_opd.models.model import Model
from video_opd.processing.prompt_builder import Prefix, PromptBuilder
from video_opd.processing.vocabulary import Vocabulary
from video_opd.storage.cache import CacheSettings
from video_opd.video.decoding import Video


@dataclass(frozen=True)
class LocalBackend:
    """Runs a loaded model through the engine. Two backends of one model are equal."""

    local_model: Model
    api_url = None

    @property
    def name(self) -> str:
        """The model's folder or hub name."""
        return self.local_model.name

    @property
    def prompt_builder(self) -> PromptBuilder:
        """How the model's prompts are made."""
        return self.local_model.prompt_builder

    @property
    def files(self) -> ModelFiles:
        """The model's configuration and other small files."""
        return self.local_model.files

    @property
    def vocabulary(self) -> Vocabulary:
        """The tokens that the model may write."""
        return self.local_model.vocabulary

    def cache_settings(self) -> CacheSettings:
        """Return all that the model's answers depend on, as long as it has not been trained."""
        return self.local_model.cache_settings()

    def is_cut_short(self, completion: Completion) -> bool:
        """Return whether an answer lacks its end token."""
        return completion.answer[-1] not in self.vocabulary.ends

    def prepare(self, video: Video, *, for_scoring: bool, shared: SharedInputs) -> Prefix:
        """Return the video as the model's tensors."""
        # A student and a teacher of one family usually take exactly the same pixels.
        inputs_key = (self.prompt_builder.signature, video.frames.shape, *video.times)
        prefix = self.local_model.prepare(video, shared.get(inputs_key))
        shared[inputs_key] = prefix
        return prefix

    def open_session(
        self, prepared: Prefix, *, train: bool, known_features: KnownFeatures | None
    ) -> LocalSession:
        """Run the model over the video's tokens."""
        return prefill(self.local_model, prepared, train=train, known=known_features)
