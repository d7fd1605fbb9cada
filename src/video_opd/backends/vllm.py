"""A model that vLLM serves, as a teacher or in a local model's place, and the probes that come before any work."""

import hashlib
import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from video_opd.backends.protocols import KnownFeatures, SharedInputs
from video_opd.backends.server import Refusal, Server
from video_opd.backends.vllm_session import Endpoint, VllmSession
from video_opd.config.model import ModelOptions, ServedOptions
from video_opd.config.settings import warn_of_unused
from video_opd.config.values import check_url, is_url
from video_opd.data.samples import Sample, group_by_video
from video_opd.engine.session import Completion
from video_opd.models.files import SPEC_FILE, ModelFiles
from video_opd.models.repairs import lacks_interleaving, normalises_images_otherwise
from video_opd.processing.vocabulary import Vocabulary
from video_opd.storage.cache import CacheSettings
from video_opd.storage.model_folder import short_name, weights_hash
from video_opd.utils.errors import UserError
from video_opd.video.decoding import FramePlan, Video

log = logging.getLogger(__name__)


_REQUESTS_AT_ONCE = 64
_TIMEOUT, _RETRIES = 600.0, 8  # a teacher's are settings


class ServedFiles(ModelFiles):
    """The small files of a served model, read from where the server says that it has them."""

    def __init__(self, url: str, options: ModelOptions, files: str | None) -> None:
        check_url(url)
        self.server = Server(url, _TIMEOUT, _RETRIES)
        card = self.server.card
        beside = Path(str(card.get("root"))).parent  # of our own adapter, the model that holds it
        own = str(
            beside
            if card.get("parent") and (beside / SPEC_FILE).is_file()
            else card["base"].get("root")
        )
        try:
            super().__init__(files or own, options)
        except UserError as error:
            if files:
                raise
            remedy = "Give its hub name, or a folder with all its files but the weights, with --model-files."
            raise self.server.error(
                f"has its model from {own}, which cannot be read here. {remedy}"
            ) from error
        self.name = url
        if lacks_interleaving(self.config):
            remedy = 'Add "mrope_interleaved": true to its rope_parameters.'
            log.warning(
                "vLLM takes other positions than transformers from the config.json of %s. %s",
                own,
                remedy,
            )
        if normalises_images_otherwise(self.processor):
            remedy = "Unless it was started with --no-mm-device-do-normalize, it sees other colours than transformers."
            log.warning(
                "vLLM normalises frames as images, and %s has other settings for those. %s",
                own,
                remedy,
            )

    @property
    def hash(self) -> str:
        card = self.server.card
        return hashlib.sha256(
            f"{card['id']} {card.get('root')} {weights_hash(self.location)}".encode()
        ).hexdigest()[:16]

    @property
    def short_name(self) -> str:
        name = self.server.card["id"]
        return (
            short_name(name) if Path(name).exists() or not name.startswith("/") else Path(name).name
        )


def open_model_files(name: str, options: ModelOptions, served: ServedOptions) -> ModelFiles:
    if is_url(name):
        return ServedFiles(name, options, served.model_files)
    warn_of_unused(served.non_default("model_files"), "for a model that is not served")
    return ModelFiles(name, options)


class VllmBackend:
    local_model = None
    api_url = None

    def __init__(
        self,
        server: Server,
        like: ModelFiles,
        vocabulary: Vocabulary,
        samples: Sequence[Sample] = (),
        scores: bool = False,
    ) -> None:
        """`like` lends its processor, and the probe checks that it fits. `scores` has those routes tried too."""
        self.server, self.vocabulary, self.prompt_builder, self.files = (
            server,
            vocabulary,
            like.prompt_builder,
            like,
        )
        self.name, self.id = (
            server.url + f"#{server.wanted}" * bool(server.wanted),
            server.card["id"],
        )
        self.requests = ThreadPoolExecutor(_REQUESTS_AT_ONCE, thread_name_prefix="server")
        with server.reading():
            self._probe(scores)
            self._probe_room(samples)

    def cache_settings(self) -> CacheSettings:
        own = isinstance(self.files, ServedFiles)
        weights = self.files.hash if own else f"{self.id} from {self.server.card.get('root')}"
        return {"weights": weights, "dtype": "served", **self.files.spec.cache_settings()}

    def prepare(self, video: Video, *, for_scoring: bool, shared: SharedInputs) -> VllmSession:
        """Send the video to the server, and return when it has been read."""
        return self._send(video, for_scoring)

    def open_session(
        self, prepared: VllmSession, *, train: bool, known_features: KnownFeatures | None
    ) -> VllmSession:
        """Return the session that `prepare` opened."""
        return prepared

    def _send(self, video: Video, scores: bool = False) -> VllmSession:
        endpoint = Endpoint(self.server, self.id, self.files, self.vocabulary, self.requests)
        return VllmSession(endpoint, video, scores)

    def _probe(self, scores: bool) -> None:
        """Uneven times show whether the server keeps ours."""
        video = _blank(
            FramePlan((0.0, 1.0, 8.0, 9.0), self.prompt_builder.plan(10.0, (64, 64)).size)
        )
        session, markers = (
            self._send(video, scores),
            self.files.token_ids("vision_start", "vision_end"),
        )
        prompts = session.prefix, self.prompt_builder.prefix(video).inputs["input_ids"][0].tolist()
        theirs, ours = ([token for token in prompt if token not in markers] for prompt in prompts)
        if theirs != ours:
            raise self.server.error(
                "writes a video's prompt in other tokens. Serve a model of the student's family."
            )
        if prompts[0] != prompts[1]:
            harm = "puts other markers around a video than we do, so its answers differ a little from a local model's"
            log.warning("%s", self.server.error(f"{harm}. Give it transformers 5.25 or later."))
        if scores:
            rows = session.generate(
                self.prompt_builder.question("x"), max_tokens=1, prompt_logprobs=5
            )["prompt_logprobs"]
            if any(
                np.logaddexp.reduce([entry["logprob"] for entry in row.values()]) > 0.01
                for row in rows
                if row
            ):
                raise self.server.error("sends logits. Start it with --logprobs-mode raw_logprobs.")
            session.token_log_probs(
                [Completion("x", (*self.prompt_builder.answer("1 - 2"), self.vocabulary.ends[0]))]
            )

    def _probe_room(self, samples: Sequence[Sample]) -> None:
        """For the most that the settings allow. Only if that is too much are the samples' videos opened."""
        prompt_builder = self.prompt_builder
        plans = [
            prompt_builder.plan(2.0**power, size)
            for power in range(13)
            for size in ((4096, 4096), (3840, 2160))
        ]
        if not (lack := self._lack(prompt_builder.longest, plans)):
            return
        if not samples:
            log.warning("%s", self.server.error(lack))
        plans = [
            plan for group in group_by_video(samples) if (plan := prompt_builder.plan_for(group))
        ]
        if plans and (
            lack := self._lack(
                max(map(prompt_builder.geometry.tokens, plans)) + prompt_builder.text_tokens, plans
            )
        ):
            raise self.server.error(lack)

    def _lack(self, tokens: int, plans: Sequence[FramePlan]) -> str | None:
        """The size of its encoder's cache shows only when it is sent a video."""
        if tokens > (context := self.server.card["base"].get("max_model_len") or math.inf):
            remedy = "Raise its --max-model-len, or lower --video-tokens."
            return f"takes {context} tokens, and a long video needs {tokens}. {remedy}"
        try:
            self._send(_blank(max(plans, key=lambda plan: len(plan.times) * math.prod(plan.size))))
        except Refusal as refusal:
            reason = str(refusal).partition("answered 400 ")[2]
            return f"refuses a long video {reason} Raise its --max-num-batched-tokens, or lower --video-tokens."
        return None


def _blank(plan: FramePlan) -> Video:
    frames = np.zeros((len(plan.times), *plan.size[::-1], 3), np.uint8)
    return Video(frames, list(plan.times), plan.times[-1] + 1)
