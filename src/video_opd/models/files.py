"""A model on disk or on the hub: its small files first, its weights only when they are needed."""

from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from video_opd.config.inputs import InputSpec
from video_opd.config.model import ModelOptions
from video_opd.config.profiles import NO_PROFILE, RESTRICTIONS_KEY, Profile, find_profile
from video_opd.data.plan import ModelLimits
from video_opd.models.families import family_of, smolvlm
from video_opd.models.loading import ModelLoader
from video_opd.models.pooling import as_stock_model, pooling_factor
from video_opd.models.repairs import repair_chat, repair_network
from video_opd.models.saved_processor import processor_as_trained
from video_opd.processing.model_info import ModelInfo
from video_opd.processing.prompt_builder import PromptBuilder
from video_opd.processing.vocabulary import Vocabulary
from video_opd.storage.model_folder import SPEC_FILE, locate_model, short_name, weights_hash
from video_opd.storage.schemas import INPUT_SPEC
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

_GENERATION_FILE = "generation_config.json"

# Where the tokenizer's files are absent, transformers makes one with fewer tokens than this.
_MIN_TOKENIZER_SIZE = 100
_UNLIMITED_CONTEXT = 1 << 30
_MIN_WINDOW_SECONDS = 1.0


class ModelFiles:
    """Everything about a model but its weights, so that mistakes show before the slow loading."""

    def __init__(
        self,
        name: str,
        options: ModelOptions,
        fallback: InputSpec | None = None,
        profile: Profile | None = None,
    ) -> None:
        """The spec is the stored one, else the profile's, else `fallback`, with the user's changes.

        A job that resumes gives the `profile` that it began with. By default the name selects one.
        """
        self.location = locate_model(name)
        self.name = self.location
        self.longest_video = 0.0  # in seconds, of those that it has trained on since it was opened
        self._overrides = options.inputs

        self._loader = ModelLoader(
            self.location, trust_remote_code=options.runtime.trust_remote_code
        )
        self.config = self._loader.config()
        self.processor = self._loader.processor()
        generation_config = self._loader.optional_json(_GENERATION_FILE)

        stored_spec = self._stored_spec()
        stored_restrictions = stored_spec.pop(RESTRICTIONS_KEY, [])
        trained_spec = _parse_spec(stored_spec, name)

        if trained_spec:
            profile = NO_PROFILE
        elif profile is None:
            profile = self._profile_of_name()
        self.profile = profile
        # The restrictive licences of the model, and of those that it is trained from.
        self.restrictions: list[str] = stored_restrictions
        if not trained_spec:
            # A job that began with no profile keeps its inputs, but is under the licence too.
            licensed_profile = profile or self._profile_of_name()
            self.restrictions = licensed_profile.restrictions

        if self.profile:
            base_spec = self.profile.own_spec(sets=options.inputs.sets)
            self.spec = self.profile.spec(options.inputs)
        else:
            base_spec = trained_spec or _unpooled(fallback or InputSpec())
            self.spec = base_spec.overridden_by(options.inputs)

        # A profile's window only says what fits the budget, so it does not count as its own.
        self.own_window = base_spec.window
        self.has_own_inputs = bool(trained_spec or self.profile)
        self._min_frame_tokens = base_spec.min_frame_tokens if self.has_own_inputs else 0

        if getattr(self.processor, "video_processor", None) is None:
            raise UserError(
                f"{name} takes no video. Give a video language model, such as Qwen3-VL."
            )
        self.family = family_of(self.config)
        if self.family and self.spec.frame_size:
            self.family.set_frame_size(self.processor, self.config, self.spec.frame_size)
        self.pooling = self._set_pooling()  # the side of a square of tokens that become one
        # Any other model ignores the setting, so it must not reach cache keys or a saved spec.
        if self.spec.subsecond_times and not self.rounds_times:
            self.spec = self.spec.model_copy(update={"subsecond_times": False})

        self.tokenizer = self.processor.tokenizer
        if len(self.tokenizer) < _MIN_TOKENIZER_SIZE:
            raise UserError(
                f"{name} has no tokenizer. Copy tokenizer.json and tokenizer_config.json into it."
            )
        self.end_tokens = self._find_end_tokens(generation_config)
        if not self.end_tokens:
            raise UserError(
                f"{name} has no end token. Set eos_token_id in its generation_config.json."
            )

    @property
    def hash(self) -> str:
        """A hash that changes when the model's weights do."""
        return weights_hash(self.name)

    @property
    def short_name(self) -> str:
        """The model's name without its whole path."""
        return short_name(self.name)

    @property
    def width(self) -> int:
        """The language model's hidden size."""
        return self.config.get_text_config().hidden_size

    @property
    def rounds_times(self) -> bool:
        """Whether the model's own processor tells it each frame's time in whole seconds."""
        return bool(self.family and self.family.timed_images)

    @cached_property
    def prompt_builder(self) -> PromptBuilder:
        """The maker of its prompts. The first use checks the chat template and the budget."""
        frame_size = None
        timed_images = None
        if self.family:
            frame_size = self.family.frame_size(self.processor.video_processor)
            if self.spec.subsecond_times:
                timed_images = self.family.timed_images

        text_config = self.config.get_text_config()
        model_info = ModelInfo(
            name=self.name,
            context=getattr(text_config, "max_position_embeddings", _UNLIMITED_CONTEXT),
            visual_tokens=self.token_ids("video", "image"),
            frame_size=frame_size,
            repair_chat=partial(repair_chat, self.processor),
            min_frame_tokens=self._min_frame_tokens,
            timed_images=timed_images,
        )
        return PromptBuilder(self.processor, self.spec, model_info)

    @property
    def limits(self) -> ModelLimits:
        """What a plan for training this model depends on."""
        max_frames = self.prompt_builder.geometry.max_frames(self.spec)
        if not self.profile:
            return ModelLimits(self.spec, max_frames, self.has_own_inputs, self.rounds_times)

        # The plan works out the window for itself, since it may change the frame rate.
        spec = self.spec.with_changes(window=self._overrides.window)
        return ModelLimits(spec, max_frames, is_trained=True, has_profile=True)

    @property
    def training_window(self) -> float:
        """The seconds that training cuts longer videos to, or 0 if it leaves them whole."""
        if self._overrides.window:
            return self._overrides.window
        # A window may hold no event, so a stored one serves only a model that can answer none.
        if self.spec.sets and self.spec.window and self.own_window:
            return self.spec.window
        return 0.0

    @property
    def saved_spec(self) -> InputSpec:
        """The spec to store with the trained model."""
        spec = _unpooled(self.spec)  # since the saved weights pool by themselves
        is_window_chosen = bool(self.training_window) or spec.window == 0
        if is_window_chosen or not self.longest_video:
            return spec

        # The window is then the longest video that the model has ever been trained on.
        earlier_window = spec.window or _MIN_WINDOW_SECONDS
        window = max(earlier_window, round(self.longest_video, 3))
        return spec.model_copy(update={"window": window})

    @property
    def unused_settings(self) -> list[str]:
        """The settings for frames that were given, and that this model has no use for."""
        names = []
        takes_any_size = bool(self.prompt_builder.geometry.pixels_per_token_side)
        if not takes_any_size:
            names += ["max_frame_tokens", "min_frame_tokens"]
        # Only a known family's processor can be set to another fixed size.
        if not takes_any_size and not self.family:
            names.append("frame_size")
        if self.family is not smolvlm:
            names.append("pooled_tokens")
        if not self.rounds_times:
            names.append("subsecond_times")
        return self._overrides.non_default(*names)

    def token_ids(self, *kinds: str) -> set[int]:
        """Return the ids that the configuration gives to these kinds of token, such as "video"."""
        token_ids = set()
        for kind in kinds:
            token_id = getattr(self.config, f"{kind}_token_id", None)
            if token_id is not None:
                token_ids.add(token_id)
        return token_ids

    def load_weights(
        self, device: torch.device, dtype: torch.dtype | str, bits: int | None = None
    ) -> Any:
        """Return the network, frozen and in evaluation mode.

        On the CPU and in the stored dtype ("auto"), its weights are a memory map of the files, and
        take no memory.
        """
        network = self._loader.network(self.config, device, dtype, bits)
        repair_network(network)
        return network.eval().requires_grad_(requires_grad=False)

    def blank(self) -> Any:
        """Return the network with its shapes and no weights."""
        return self._loader.blank_network(self.config)

    def save(self, folder: Path, network: Any, weights: dict[str, Tensor], ends: list[int]) -> None:
        """Write a folder that stock transformers loads. It stops at `ends`, as in training."""
        generation_config = deepcopy(network.generation_config)
        generation_config.eos_token_id = ends

        # Published models often carry sampling settings with sampling off, which transformers
        # refuses to save. So it saves a bare configuration, and the real one is written over that.
        network.generation_config = GenerationConfig(eos_token_id=ends)
        try:
            with as_stock_model(network.config, weights, self.pooling) as stock_weights:
                network.save_pretrained(folder, state_dict=stock_weights)
        finally:
            network.generation_config = generation_config
        generation_config.to_json_file(folder / _GENERATION_FILE)

        processor = processor_as_trained(self.processor, self.spec, self.prompt_builder.geometry)
        processor.save_pretrained(folder)

        stored_spec = self.saved_spec.to_json()
        if self.restrictions:
            stored_spec[RESTRICTIONS_KEY] = self.restrictions
        INPUT_SPEC.write(folder / SPEC_FILE, stored_spec)

    def _set_pooling(self) -> int:
        """Make the processor leave room for the pooled tokens only, and return the factor."""
        factor = 1
        if self.family is smolvlm and self.spec.pooled_tokens:
            factor = pooling_factor(self.processor.image_seq_len, self.spec.pooled_tokens)
            self.processor.image_seq_len //= factor**2
        # A setting that changes nothing must not reach cache keys.
        if factor == 1:
            self.spec = _unpooled(self.spec)
        return factor

    def _stored_spec(self) -> JsonObject:
        """Return the content of the file that a model that we trained has, or else {}."""
        return self._loader.optional_json(SPEC_FILE)

    @property
    def has_linear_attention(self) -> bool:
        """Whether some of the language model's layers keep a recurrent state in place of keys."""
        text_config = self.config.get_text_config()
        layer_types = getattr(text_config, "layer_types", None) or ()
        return "linear_attention" in layer_types

    def _profile_of_name(self) -> Profile:
        return find_profile(self.location)

    def _find_end_tokens(self, generation_config: JsonObject) -> list[int]:
        """Return each token that ends an answer: the configured ones, and then the tokenizer's."""
        settings = generation_config or self.config.get_text_config().to_dict()
        configured = settings.get("eos_token_id")
        if not isinstance(configured, list):
            configured = [configured]

        end_tokens = []
        for token in [*configured, self.tokenizer.eos_token_id]:
            if token is not None and token not in end_tokens:
                end_tokens.append(token)
        return end_tokens


def _unpooled(spec: InputSpec) -> InputSpec:
    return spec.model_copy(update={"pooled_tokens": None})


def _parse_spec(stored_spec: JsonObject, name: str) -> InputSpec | None:
    """Return the spec that a model was saved with, or None for one that we have not trained."""
    settings = INPUT_SPEC.upgrade(stored_spec, name)
    if not settings:
        return None
    try:
        return InputSpec(**settings)
    except UserError as error:
        raise UserError(f"In {SPEC_FILE} of {name}: {error}") from None


def shared_vocabulary(student: ModelFiles, *teachers: ModelFiles) -> Vocabulary:
    """Return the tokens that all these models can write. Raise if an id's meaning differs."""
    models = [student, *teachers]
    size = min(_writable_token_count(model) for model in models)
    for teacher in teachers:
        _check_same_tokens(student, teacher, size)

    ends = []
    visual_tokens = set()
    for model in models:
        for token in model.end_tokens:
            if token not in ends:
                ends.append(token)
        visual_tokens |= model.token_ids("video", "image", "vision_start", "vision_end")
    if max(ends) >= size:
        raise UserError(
            f"The end token {max(ends)} is not among the {size} tokens that every model can write. "
            "Correct eos_token_id in generation_config.json."
        )

    banned = []
    for token in sorted(visual_tokens):
        if token < size and token not in ends:
            banned.append(token)
    return Vocabulary(size, ends, banned)


def _writable_token_count(model: ModelFiles) -> int:
    """Return how many tokens have both a text in the tokenizer and a row in the output head."""
    head_rows = model.config.get_text_config().vocab_size
    return min(len(model.tokenizer), head_rows)


def _check_same_tokens(student: ModelFiles, teacher: ModelFiles, shared_size: int) -> None:
    """Raise if the student's token ids would mean something else to the teacher."""
    student_ids: dict[str, int] = student.tokenizer.get_vocab()
    teacher_ids: dict[str, int] = teacher.tokenizer.get_vocab()
    control_tokens = student.tokenizer.get_added_vocab() | teacher.tokenizer.get_added_vocab()

    differences = student_ids.items() ^ teacher_ids.items()
    for token, token_id in sorted(differences, key=lambda difference: difference[1]):
        # One of the two may have more control tokens at the end, as Qwen3 has over Qwen2.5.
        if token_id >= shared_size and token in control_tokens:
            continue
        raise UserError(
            f"The student and the teacher have different tokenizers: {token!r} is id "
            f"{student_ids.get(token)} in {student.name} and "
            f"{teacher_ids.get(token)} in {teacher.name}. "
            "Choose a teacher from the student's family, or give --teacher-loss spans."
        )
