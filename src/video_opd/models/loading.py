"""Reading a model's files through transformers, with its failures put in the user's terms."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    BitsAndBytesConfig,
)
from transformers.utils import cached_file

from video_opd.utils.errors import UserError, first_line
from video_opd.utils.files import JsonObject


class ModelLoader:
    """Reads the parts of one model, from a folder or from the hub."""

    def __init__(
        self,
        location: str,
        *,
        trust_remote_code: bool,
        revision: str | None = None,
        network_class: Any = None,
    ) -> None:
        """By default it reads a video language model, and on the hub its latest commit."""
        self._location = location
        self._trust_remote_code = trust_remote_code
        self._revision = revision
        self._network_class = network_class or AutoModelForImageTextToText

    def config(self) -> Any:
        """Return the model's configuration."""
        with self._explain_failure():
            return AutoConfig.from_pretrained(
                self._location, revision=self._revision, trust_remote_code=self._trust_remote_code
            )

    def processor(self) -> Any:
        """Return the model's processor, with its tokenizer and chat template."""
        with self._explain_failure():
            return AutoProcessor.from_pretrained(
                self._location, revision=self._revision, trust_remote_code=self._trust_remote_code
            )

    def optional_json(self, file_name: str) -> JsonObject:
        """Return the content of one of the model's JSON files, or {} if it has no such file."""
        with self._explain_failure():
            path = cached_file(
                self._location,
                file_name,
                revision=self._revision,
                _raise_exceptions_for_missing_entries=False,
            )
            if not path:
                return {}
            return json.loads(Path(path).read_text(encoding="utf-8"))

    def blank_network(self, config: Any) -> Any:
        """Return the network with its shapes and no weights."""
        with self._explain_failure(), torch.device("meta"):
            return self._network_class.from_config(
                config, trust_remote_code=self._trust_remote_code
            )

    def network(
        self, config: Any, device: torch.device, dtype: torch.dtype | str, bits: int | None
    ) -> Any:
        """Return the network with all its weights, in 4 or 8 `bits` if those are given."""
        quantisation = {}
        if bits:
            quantisation["quantization_config"] = self._quantisation(config, bits, dtype)

        with self._explain_failure():
            network, report = self._network_class.from_pretrained(
                self._location,
                revision=self._revision,
                dtype=dtype,
                device_map=device,
                use_safetensors=True,  # never a pickle, which can run code
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that one can be named below
                trust_remote_code=self._trust_remote_code,
                **quantisation,
            )

        # transformers has filled such weights with random numbers.
        missing = report["missing_keys"]
        if missing:
            raise UserError(
                f"{self._location} lacks {len(missing)} weights, such as {min(missing)}. "
                "Save it again."
            )
        mismatched = [name for name, *_shapes in report["mismatched_keys"]]
        if mismatched:
            raise UserError(
                f"The weights of {self._location} do not fit its config.json, "
                f"such as {min(mismatched)}."
            )
        return network

    def _quantisation(self, config: Any, bits: int, dtype: torch.dtype | str) -> Any:
        """Return the settings that quantise the language model's layers, and nothing else."""
        if not find_spec("bitsandbytes"):
            raise UserError("--teacher-bits needs its package: pip install bitsandbytes")

        # Those layers are nearly all the weights, and suffer least.
        network = self.blank_network(config)
        decoder_modules = set(network.get_decoder().modules())
        skipped = []
        for name, module in network.named_modules():
            if isinstance(module, nn.Linear) and module not in decoder_modules:
                skipped.append(name)

        # The library would log every cast, in every layer.
        library_log = logging.getLogger("bitsandbytes")
        if library_log.level == logging.NOTSET:  # any other level is the calling program's choice
            library_log.setLevel(logging.ERROR)

        if bits == 4:
            return BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=dtype,
                llm_int8_skip_modules=skipped,  # which, despite its name, holds for 4 bits too
            )

        # Searching for outliers would make the GPU wait for the host in every layer, and make an
        # answer depend on the others in its batch.
        return BitsAndBytesConfig(
            load_in_8bit=True, llm_int8_threshold=0.0, llm_int8_skip_modules=skipped
        )

    @contextmanager
    def _explain_failure(self) -> Iterator[None]:
        """Turn a library's failure to read the model into an error that names a remedy."""
        try:
            yield
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            problem = f"Cannot load the model {self._location}: {first_line(error)}"
            raise UserError(f"{problem} {self._remedy(error)}") from error

    def _remedy(self, error: Exception) -> str:
        if "trust_remote_code" in str(error):
            return "If you trust that code, add --trust-remote-code."

        remedy = "Give a hub name or a folder in transformers' format, with safetensors weights."
        path = Path(self._location)
        if not path.parent.name or path.exists():
            return remedy

        # A name such as "runs/modle" has been taken for a hub name, but may be a mistyped folder.
        if path.parent.is_dir():
            return f"{path.parent} has no folder {path.name} either. Check the name."
        return f"There is no folder {path} either. {remedy}"
