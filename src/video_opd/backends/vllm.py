"""A model that vLLM serves, as a teacher or in a local model's place."""

import hashlib
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from video_opd.backends.protocols import KnownFeatures, SharedInputs
from video_opd.backends.server import ModelCard, Server
from video_opd.backends.vllm_probes import probe_server
from video_opd.backends.vllm_session import VllmSession
from video_opd.backends.vllm_video import Endpoint
from video_opd.config.model import ModelOptions, ServedOptions
from video_opd.config.profiles import Profile, find_profile, restrictions_of
from video_opd.config.settings import warn_of_unused
from video_opd.config.urls import public_url
from video_opd.config.values import is_url
from video_opd.data.samples import Sample
from video_opd.engine.session import Completion
from video_opd.models.files import ModelFiles
from video_opd.models.repairs import lacks_interleaving, normalises_images_otherwise
from video_opd.processing.vocabulary import Vocabulary
from video_opd.storage.cache import CacheSettings
from video_opd.storage.model_folder import SPEC_FILE, short_name, weights_hash
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject
from video_opd.video.decoding import Video

log = logging.getLogger(__name__)

_MAX_PARALLEL_REQUESTS = 64

# For a served --model or --student. A teacher's time-out and retries are settings.
_TIMEOUT_SECONDS = 600.0
_RETRIES = 8


class ServedFiles(ModelFiles):
    """The small files of a served model: its configuration, tokenizer and processor.

    They are read from the folder or hub name `files`, or else from where the server has them.
    """

    def __init__(
        self, url: str, options: ModelOptions, files: str | None, profile: Profile | None = None
    ) -> None:
        self.server = Server(url, _TIMEOUT_SECONDS, _RETRIES)
        served_location = _served_location(self.server.card)

        try:
            super().__init__(files or served_location, options, profile=profile)
        except UserError as error:
            if files:
                raise
            raise self.server.error(
                f"has its model from {served_location}, which cannot be read here. Give its hub "
                "name, or a folder with all its files but the weights, with --model-files."
            ) from error

        if self.pooling > 1:
            raise UserError(
                "--pooled-tokens cannot change a served model. Serve one that was trained with it."
            )

        self.name = public_url(url)
        self._warn_of_differences(served_location)

    @property
    def hash(self) -> str:
        """A hash of what the server says that it serves, and of the files that were read here."""
        card = self.server.card
        files_hash = weights_hash(self.location)
        description = f"{card.id} {card.root} {files_hash}"
        return hashlib.sha256(description.encode()).hexdigest()[:16]

    @property
    def short_name(self) -> str:
        """The model's name on the server, without the folders that lead to it."""
        name = self.server.card.id
        is_path_on_other_machine = name.startswith("/") and not Path(name).exists()
        if is_path_on_other_machine:
            return Path(name).name
        return short_name(name)

    def _profile_of_name(self) -> Profile:
        return find_profile(self.location, *served_names(self.server.card))

    def _warn_of_differences(self, served_location: str) -> None:
        """Warn of the settings in the model's files that vLLM reads otherwise than transformers."""
        if lacks_interleaving(self.config):
            log.warning(
                "vLLM takes other positions than transformers from the config.json of %s. "
                'Add "mrope_interleaved": true to its rope_parameters.',
                served_location,
            )
        if normalises_images_otherwise(self.processor):
            log.warning(
                "vLLM normalises frames as images, and %s has other settings for those. "
                "Unless it was started with --no-mm-device-do-normalize, "
                "it sees other colours than transformers.",
                served_location,
            )


class BorrowedFiles(ModelFiles):
    """The student's small files, standing in for those of a teacher behind a URL."""

    def __init__(
        self,
        student: ModelFiles,
        options: ModelOptions,
        names: Sequence[str],
        profile: Profile | None = None,
    ) -> None:
        """`names` are those by which the server knows the teacher, the surest first."""
        self._served_names = names
        super().__init__(student.location, options, student.spec, profile)
        self.restrictions = self.restrictions or restrictions_of(names[0])

    def _stored_spec(self) -> JsonObject:
        return {}  # the student's would hide the teacher's profile

    def _profile_of_name(self) -> Profile:
        return find_profile(*self._served_names)


def served_names(card: ModelCard) -> list[str]:
    """Return the folder or hub name that a server has loaded, and its own name for that model."""
    return [_served_location(card), card.id]


def _served_location(card: ModelCard) -> str:
    """Return the folder or hub name that has a served model's small files, by its card."""
    # An adapter that we trained lies inside a model folder, which has its prompt and frame rate.
    enclosing_folder = Path(str(card.root)).parent
    if card.is_adapter and (enclosing_folder / SPEC_FILE).is_file():
        return str(enclosing_folder)
    return str(card.base_root)


def open_model_files(
    name: str, options: ModelOptions, served: ServedOptions, profile: Profile | None = None
) -> ModelFiles:
    """Return the small files of the model that a folder, a hub name or a server's URL names."""
    if is_url(name):
        return ServedFiles(name, options, served.model_files, profile)

    warn_of_unused(served.non_default("model_files"), "for a model that is not served")
    return ModelFiles(name, options, profile=profile)


class VllmBackend:
    """A model on a vLLM server, which is probed as soon as the backend is made.

    `files` are the model's own, or those of a student that lends its processor. The probes check
    that they fit, that the `samples`' videos fit, and with `scores` that the server scores tokens.
    """

    local_model = None
    api_url = None  # a run can resume with the same model at another address

    def __init__(
        self,
        server: Server,
        files: ModelFiles,
        vocabulary: Vocabulary,
        samples: Sequence[Sample] = (),
        *,
        scores: bool = False,
    ) -> None:
        self.files = files
        self.vocabulary = vocabulary
        self.prompt_builder = files.prompt_builder
        self._card = server.card

        self.name = server.url
        if server.requested_model:
            self.name += f"#{server.requested_model}"

        request_pool = ThreadPoolExecutor(_MAX_PARALLEL_REQUESTS, thread_name_prefix="server")
        # Only a teacher borrows its files. Any other served model must answer as a local one does.
        is_teacher = not isinstance(files, ServedFiles)
        self._endpoint = Endpoint(server, files, vocabulary, request_pool, is_teacher)
        probe_server(self._endpoint, samples, for_scoring=scores)

    def cache_settings(self) -> CacheSettings:
        """Return all that its answers depend on."""
        if isinstance(self.files, ServedFiles):
            weights = self.files.hash
        else:
            # Borrowed files say nothing of the server's weights.
            weights = f"{self._card.id} from {self._card.root}"
        return {"weights": weights, "dtype": "served", **self.files.spec.cache_settings()}

    def is_cut_short(self, completion: Completion) -> bool:
        """Return whether an answer lacks its end token."""
        return not completion.answer or completion.answer[-1] not in self.vocabulary.ends

    def prepare(self, video: Video, *, for_scoring: bool, shared: SharedInputs) -> VllmSession:
        """Send the video to the server, and return when it has been read."""
        return VllmSession(self._endpoint, video, for_scoring=for_scoring)

    def open_session(
        self, prepared: VllmSession, *, train: bool, known_features: KnownFeatures | None
    ) -> VllmSession:
        """Return the session that `prepare` opened."""
        return prepared
