"""Writing a trained model as a folder that stock transformers loads."""

import shutil
from copy import copy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.distributed.tensors import whole_weights
from video_opd.models.feature_adapter import RANK
from video_opd.models.files import ModelFiles
from video_opd.models.model import Model
from video_opd.utils.errors import first_line
from video_opd.utils.files import atomic, write_text

# peft turns "q_proj.weight" into "q_proj.base_layer.weight", and adds
# "q_proj.lora_A.default.weight" and "q_proj.lora_B.default.weight".
_LORA_MARK = ".lora_"


def save_model(model: Model, folder: Path, card: str) -> None:
    """Write the model with any LoRA merged in, and with its card. Every rank must call this."""
    weights = whole_weights(model.network, model.dtype)
    _write_folder(model, weights, folder, card)

    # Listing the weights has made FSDP2 drop the gathered embedding and head.
    if model.shards:
        model.shards.gather_ends()


@on_rank0_and_broadcast
def save_untrained(model: Model, start: ModelFiles, folder: Path, card: str) -> None:
    """Write the model as it began, from the files of `start`."""
    untrained = copy(model)
    untrained.files = start
    untrained.feature_adapter = None
    untrained.network = start.load_weights(torch.device("cpu"), "auto")
    _write_folder(untrained, untrained.network.state_dict(), folder, card)


@on_rank0_and_broadcast
def _write_folder(model: Model, weights: dict[str, Tensor], folder: Path, card: str) -> None:
    try:
        with atomic(folder) as scratch:
            weights = weights | _feature_adapter_as_lora(model, weights)
            merged_weights = _merge_lora(model.network, weights)
            model.files.save(scratch, model.network, merged_weights, model.vocabulary.ends)
            # Beside the merged weights, transformers would add the adapter to them again.
            _save_adapter(model, weights, scratch / "adapter")

            # A file name in the card may hold bytes that are not UTF-8.
            card_file = scratch / "README.md"
            valid_card = card.encode(errors="replace").decode()
            write_text(card_file, [valid_card])

            # safetensors makes files that only their owner can read.
            for weights_file in scratch.rglob("*.safetensors"):
                shutil.copymode(card_file, weights_file)
    except SafetensorError as error:  # which is how it reports a full disk
        raise OSError(f"Cannot write {folder}: {first_line(error)}") from error


def _feature_adapter_as_lora(model: Model, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the model's feature adapter, if it has one, as a LoRA on the projector."""
    if not model.feature_adapter:
        return {}
    name = _projector_name(model)
    lora_a, lora_b = model.feature_adapter.as_lora(weights[f"{name}.weight"])
    return {f"{name}.lora_A.default.weight": lora_a, f"{name}.lora_B.default.weight": lora_b}


def _projector_name(model: Model) -> str:
    assert model.family
    names = {module: name for name, module in model.network.named_modules()}
    return names[model.family.projector(model.network)]


def _save_adapter(model: Model, weights: dict[str, Tensor], folder: Path) -> None:
    """Write the LoRA alone in peft's format, if the model has one."""
    # A LoRA cannot give its base the pooling that it was trained with.
    if not hasattr(model.network, "peft_config") or model.files.pooling > 1:
        return

    lora_weights = {}
    for name, weight in weights.items():
        if _LORA_MARK in name:
            stored_name = "base_model.model." + name.replace(".default.", ".")
            lora_weights[stored_name] = weight

    config = copy(model.network.peft_config["default"])
    if model.feature_adapter:
        # An alpha that equals the rank gives the projector's LoRA a scale of 1.
        projector = _projector_name(model)
        config.target_modules = {*config.target_modules, projector}
        config.rank_pattern = {projector: RANK}
        config.alpha_pattern = {projector: RANK}
    config.inference_mode = True
    # A local path would mean nothing to those that the adapter is shared with.
    is_local = Path(model.name).exists()
    config.base_model_name_or_path = None if is_local else model.name

    config.save_pretrained(folder)
    save_file(lora_weights, folder / "adapter_model.safetensors", {"format": "pt"})


def _merge_lora(network: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights under their stock names, with any LoRA added to them."""
    merged = {}
    for name, weight in weights.items():
        if _LORA_MARK not in name:
            merged[name.replace(".base_layer.", ".")] = weight

    # The sums are copies, since merging and unmerging in place would round the network's weights.
    for name, module in network.named_modules():
        if f"{name}.lora_A.default.weight" not in weights:
            continue
        down = weights[f"{name}.lora_A.default.weight"].float()  # rank × inputs
        up = weights[f"{name}.lora_B.default.weight"].float()  # outputs × rank
        base = merged[f"{name}.weight"]

        # base + scaling × up @ down. The projector's LoRA is not peft's, and has no scale.
        scaling = module.scaling["default"] if hasattr(module, "scaling") else 1.0
        summed = base.float().addmm(up, down, alpha=scaling)
        merged[f"{name}.weight"] = summed.to(base.dtype)
    return merged
