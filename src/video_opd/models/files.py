"""A model on disk or on the hub: its small files first, its weights only when they are needed."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    BitsAndBytesConfig,
    GenerationConfig,
)
from transformers.utils import cached_file

from video_opd.config.inputs import InputSpec
from video_opd.config.model import ModelOptions
from video_opd.data.plan import ModelLimits
from video_opd.models.families import family_of
from video_opd.models.repairs import lacks_interleaving, repair_4_bits, repair_chat, repair_time
from video_opd.models.stock import as_trained
from video_opd.processing.prompt_builder import ModelInfo, PromptBuilder
from video_opd.processing.vocabulary import Vocabulary
from video_opd.storage.model_folder import locate_model, short_name, weights_hash
from video_opd.storage.schemas import INPUT_SPEC
from video_opd.utils.errors import UserError, first_line

SPEC_FILE = "video_opd.json"
_TIMELENS, _TIMELENS_FLOOR = re.compile(r"timelens-\d+b", re.IGNORECASE), 64


class ModelFiles:
    """Everything about a model but its weights, so that mistakes show before the slow loading."""

    def __init__(self, name: str, options: ModelOptions, fallback: InputSpec | None = None) -> None:
        """The spec is the model's own, else `fallback`, with the user's changes on top."""
        self.name = self.location = locate_model(name)
        self._given = options.inputs
        self._trust = {"trust_remote_code": options.runtime.trust_remote_code}
        with self._loading():
            self.config = AutoConfig.from_pretrained(self.name, **self._trust)
            self.processor = AutoProcessor.from_pretrained(self.name, **self._trust)
            stored, generation = self._read(SPEC_FILE), self._read("generation_config.json")
        stored = INPUT_SPEC.upgrade(stored, name)
        try:
            own = InputSpec(**stored) if stored else fallback or InputSpec()
        except UserError as error:
            raise UserError(f"In {SPEC_FILE} of {name}: {error}") from None
        self.spec, self.own_window = own.overridden_by(options.inputs), own.window
        self._is_trained = bool(stored)
        self._floor = max(
            own.min_frame_tokens if stored else 0, _TIMELENS_FLOOR * bool(_TIMELENS.search(name))
        )
        self.longest_video = 0.0  # the seconds of those that it has been trained on since
        if getattr(self.processor, "video_processor", None) is None:
            raise UserError(
                f"{name} takes no video. Give a video language model, such as Qwen3-VL."
            )
        self.family = family_of(self.config)
        if self.family and self.spec.frame_size:
            self.family.set_frame_size(self.processor, self.config, self.spec.frame_size)
        if self.spec.subsecond_times and not self.rounds_times:
            self.spec = self.spec.model_copy(update={"subsecond_times": False})
        self.tokenizer = self.processor.tokenizer
        if len(self.tokenizer) < 100:  # what transformers makes when the files are absent
            raise UserError(
                f"{name} has no tokenizer. Copy tokenizer.json and tokenizer_config.json into it."
            )
        stops = (generation or self.config.get_text_config().to_dict()).get("eos_token_id")
        stops = [*(stops if isinstance(stops, list) else [stops]), self.tokenizer.eos_token_id]
        self.end_tokens: list[int] = [token for token in dict.fromkeys(stops) if token is not None]
        if not self.end_tokens:
            raise UserError(
                f"{name} has no end token. Set eos_token_id in its generation_config.json."
            )

    @property
    def hash(self) -> str:
        return weights_hash(self.name)

    @property
    def short_name(self) -> str:
        return short_name(self.name)

    @property
    def width(self) -> int:
        """Return the language model's hidden size."""
        return self.config.get_text_config().hidden_size

    @property
    def rounds_times(self) -> bool:
        """Whether the model's own processor tells it each frame's time in whole seconds."""
        return bool(self.family and self.family.timed_images)

    @cached_property
    def prompt_builder(self) -> PromptBuilder:
        family = self.family
        traits = ModelInfo(
            self.name,
            context=getattr(self.config.get_text_config(), "max_position_embeddings", 1 << 30),
            visual_tokens=self.token_ids("video", "image"),
            frame_size=family.frame_size(self.processor.video_processor) if family else None,
            repair_chat=partial(repair_chat, self.processor),
            frame_tokens=self._floor,
            timed_images=family.timed_images if family and self.spec.subsecond_times else None,
        )
        return PromptBuilder(self.processor, self.spec, traits)

    @property
    def limits(self) -> ModelLimits:
        """Return what a plan for training this model depends on."""
        max_frames = self.prompt_builder.geometry.max_frames(self.spec)
        return ModelLimits(self.spec, max_frames, self._is_trained, self.rounds_times)

    @property
    def training_window(self) -> float:
        """The seconds that training cuts longer videos to, or 0. Unless told to, only for a model that can say none."""
        return self._given.window or (self.spec.sets and self.spec.window) or 0.0

    @property
    def saved_spec(self) -> InputSpec:
        """Unless a window was chosen, it is the longest video that the model has learnt from."""
        if self.training_window or self.spec.window == 0 or not self.longest_video:
            return self.spec
        return self.spec.model_copy(
            update={"window": max(self.own_window or 1.0, round(self.longest_video, 3))}
        )

    @property
    def unused_settings(self) -> list[str]:
        """The settings for frames that were given, and that this model has no use for."""
        names = []
        if not self.prompt_builder.geometry.pixels_per_token_side:
            names += ["max_frame_tokens", "min_frame_tokens"]
        if not (
            self.prompt_builder.geometry.pixels_per_token_side or self.family
        ):  # its tower knows one size
            names.append("frame_size")
        if not self.rounds_times:
            names.append("subsecond_times")
        return self._given.non_default(*names)

    def token_ids(self, *kinds: str) -> set[int]:
        """The ids that the configuration gives to special tokens of these kinds, such as "video"."""
        found = (getattr(self.config, f"{kind}_token_id", None) for kind in kinds)
        return {token for token in found if token is not None}

    def load_weights(
        self, device: torch.device, dtype: torch.dtype | str, bits: int | None = None
    ) -> Any:
        """On the CPU and in the stored dtype ("auto"), the weights are a map of the files, and take no memory."""
        quantised = {"quantization_config": self._quantisation(bits, dtype)} if bits else {}
        with self._loading():
            network, report = AutoModelForImageTextToText.from_pretrained(
                self.name,
                dtype=dtype,
                device_map=device,
                use_safetensors=True,  # never a pickle
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # to be named below
                **quantised,
                **self._trust,
            )
        if missing := sorted(report["missing_keys"]):
            raise UserError(
                f"{self.name} lacks {len(missing)} weights, such as {missing[0]}. Save it again."
            )
        if wrong := sorted(name for name, *_ in report["mismatched_keys"]):
            raise UserError(
                f"The weights of {self.name} do not fit its config.json, such as {wrong[0]}."
            )
        if lacks_interleaving(network.config):  # so that what is saved can be served
            network.config.get_text_config().rope_parameters["mrope_interleaved"] = True
        repair_time(network)
        repair_4_bits(network)
        return network.eval().requires_grad_(False)

    def save(
        self, folder: Path, network: Any, weights: dict[str, torch.Tensor], ends: list[int]
    ) -> None:
        """Writes a folder that stock transformers loads. It stops at `ends`, as it did in training."""
        generation: GenerationConfig = deepcopy(network.generation_config)
        generation.eos_token_id = ends
        # Published models often carry sampling settings with sampling off, which transformers won't save.
        network.generation_config = GenerationConfig(eos_token_id=ends)
        try:
            network.save_pretrained(folder, state_dict=weights)
        finally:
            network.generation_config = generation
        generation.to_json_file(folder / "generation_config.json")
        as_trained(self.processor, self.spec, self.prompt_builder.geometry).save_pretrained(folder)
        INPUT_SPEC.write(folder / SPEC_FILE, self.saved_spec.to_json())

    def blank(self) -> Any:
        """The network with shapes and no weights."""
        with self._loading(), torch.device("meta"):
            return AutoModelForImageTextToText.from_config(self.config, **self._trust)

    def _quantisation(self, bits: int, dtype: torch.dtype | str) -> Any:
        """Of the language model's layers alone. They are nearly all the weights, and suffer least."""
        if not find_spec("bitsandbytes"):
            raise UserError("--teacher-bits needs its package: pip install bitsandbytes")
        network = self.blank()
        inside = set(network.get_decoder().modules())
        spared = [
            name
            for name, m in network.named_modules()
            if isinstance(m, torch.nn.Linear) and m not in inside
        ]
        kind = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        logging.getLogger("bitsandbytes").setLevel(
            logging.ERROR
        )  # it notes every cast, in every layer
        return BitsAndBytesConfig(
            **(kind if bits == 4 else {"load_in_8bit": True}), llm_int8_skip_modules=spared
        )

    def _read(self, file: str) -> dict[str, Any]:
        found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False)
        return json.loads(Path(found).read_text(encoding="utf-8")) if found else {}

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            remedy = (
                "Give a hub name or a folder in transformers' format, with safetensors weights."
            )
            if (path := Path(self.name)).parent.name and not path.exists():
                remedy = f"There is no folder {path} either. {remedy}"
            if path.parent.name and path.parent.is_dir() and not path.exists():
                remedy = f"{path.parent} has no folder {path.name} either. Check the name."
            if "trust_remote_code" in str(error):
                remedy = "If you trust that code, add --trust-remote-code."
            raise UserError(
                f"Cannot load the model {self.name}: {first_line(error)} {remedy}"
            ) from error


def shared_vocabulary(student: ModelFiles, *teachers: ModelFiles) -> Vocabulary:
    """Refuses a teacher to which the student's token ids would mean something else."""
    models = [student, *teachers]
    ours: dict[str, int] = student.tokenizer.get_vocab()
    size = min(
        min(len(model.tokenizer), model.config.get_text_config().vocab_size) for model in models
    )
    for teacher in teachers:
        theirs = teacher.tokenizer.get_vocab()
        # One of the two may have more control tokens at the end, as Qwen3 has over Qwen2.5.
        extra = student.tokenizer.get_added_vocab() | teacher.tokenizer.get_added_vocab()
        for token, index in sorted(ours.items() ^ theirs.items(), key=lambda item: item[1]):
            if index < size or token not in extra:
                raise UserError(
                    f"The student and the teacher have different tokenizers: {token!r} is id "
                    f"{ours.get(token)} in {student.name} and {theirs.get(token)} in {teacher.name}. "
                    "Choose a teacher from the student's family, or give --teacher-loss spans."
                )
    ends = list(dict.fromkeys(token for model in models for token in model.end_tokens))
    if max(ends) >= size:
        raise UserError(
            f"The end token {max(ends)} is not among the {size} tokens that every model can write. "
            "Correct eos_token_id in generation_config.json."
        )
    banned = set().union(
        *(model.token_ids("video", "image", "vision_start", "vision_end") for model in models)
    )
    return Vocabulary(size, ends, sorted(token for token in banned - set(ends) if token < size))
