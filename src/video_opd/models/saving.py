"""Writing a trained model as a folder that stock transformers loads."""

import shutil
from copy import copy
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.distributed.tensors import whole_weights
from video_opd.models.files import ModelFiles
from video_opd.models.model import Model
from video_opd.utils.errors import first_line
from video_opd.utils.files import atomic, write_text


def save_model(model: Model, folder: Path, card: str) -> None:
    _write(model, whole_weights(model.network, model.dtype), folder, card)
    if model.shards:
        model.shards.gather_ends()  # listing its weights made FSDP2 drop them


def save_untrained(model: Model, start: ModelFiles, folder: Path, card: str) -> None:
    """Write the model as it began, from the files of `start`."""
    _write_untrained(model, start, folder, card)


@on_rank0_and_broadcast
def _write_untrained(model: Model, start: ModelFiles, folder: Path, card: str) -> None:
    untrained = copy(model)
    untrained.files = start
    untrained.network = start.load_weights(torch.device("cpu"), "auto")
    _write(untrained, untrained.network.state_dict(), folder, card)


@on_rank0_and_broadcast
def _write(model: Model, weights: dict[str, Tensor], folder: Path, card: str) -> None:
    try:
        with atomic(folder) as scratch:
            model.files.save(
                scratch, model.network, _merged(model.network, weights), model.vocabulary.ends
            )
            _save_adapter(model, weights, scratch / "adapter")
            write_text(scratch / "README.md", [card.encode(errors="replace").decode()])
            for file in scratch.rglob(
                "*.safetensors"
            ):  # safetensors writes for the owner's eyes only
                shutil.copymode(scratch / "README.md", file)
    except SafetensorError as error:  # its word for a full disk
        raise OSError(f"Cannot write {folder}: {first_line(error)}") from error


def _save_adapter(model: Model, weights: dict[str, Tensor], folder: Path) -> None:
    """In peft's format, and in a folder of its own, or transformers would add it to the merged weights again."""
    if lora := {
        f"base_model.model.{n.replace('.default.', '.')}": w
        for n, w in weights.items()
        if ".lora_" in n
    }:
        config = copy(model.network.peft_config["default"])
        config.base_model_name_or_path, config.inference_mode = (
            None if Path(model.name).exists() else model.name,
            True,
        )
        config.save_pretrained(folder)
        save_file(lora, folder / "adapter_model.safetensors", {"format": "pt"})


def _merged(network: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """LoRA is added to a copy, since merging and unmerging would round the weights that still train."""
    merged = {
        name.replace(".base_layer.", "."): tensor
        for name, tensor in weights.items()
        if ".lora_" not in name
    }
    for name, module in network.named_modules():
        if f"{name}.lora_A.default.weight" in weights:
            down, up = (weights[f"{name}.lora_{half}.default.weight"].float() for half in "AB")
            base = merged[f"{name}.weight"]
            merged[f"{name}.weight"] = (
                base.float()
                .addmm(up, down, alpha=vars(module)["scaling"]["default"])
                .to(base.dtype)
            )
    return merged
