"""Which weights train, and how they are saved. The vision tower and its merger always stay frozen."""

from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from video_opd.models.engine import Model


def make_trainable(model: Model, lora_rank: int, lora_alpha: float, checkpointing: bool) -> list[nn.Parameter]:
    """The whole language model, or with a rank above 0 a LoRA on each of its linear layers."""
    decoder = model.network.get_decoder()
    if lora_rank:
        from peft import LoraConfig, inject_adapter_in_model  # slow to import

        inside = set(decoder.modules())
        linear = [name for name, m in model.network.named_modules() if m in inside and isinstance(m, nn.Linear)]
        inject_adapter_in_model(LoraConfig(r=lora_rank, lora_alpha=lora_alpha, target_modules=linear), model.network)
    else:
        decoder.requires_grad_(True)
        model.network.get_output_embeddings().requires_grad_(True)
    model.network.eval()  # no dropout: the model that is scored must be the one that sampled
    if checkpointing:
        # The reentrant kind would silently lose the gradient that reaches the prefix's keys and values.
        enable = getattr(decoder, "activation_checkpointing_enable", decoder.gradient_checkpointing_enable)
        enable({"use_reentrant": False})
        for layer in decoder.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.training = True  # the layer alone, not its dropout
    return [parameter for parameter in model.network.parameters() if parameter.requires_grad]


def save_model(model: Model, folder: Path) -> None:
    model.checkpoint.save(folder, model.network, _merged_weights(model.network), model.vocabulary.ends)


@torch.no_grad()
def _merged_weights(network: nn.Module) -> dict[str, Tensor]:
    """LoRA is added to a copy, since merging and unmerging would round the weights that still train."""
    weights = {
        name.replace(".base_layer.", "."): tensor
        for name, tensor in network.state_dict().items()
        if ".lora_" not in name
    }
    for name, module in network.named_modules():
        if callable(delta := getattr(module, "get_delta_weight", None)):
            weights[f"{name}.weight"] = (weights[f"{name}.weight"] + delta("default")).cpu()
    return weights
