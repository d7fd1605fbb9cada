"""Which weights train. The vision tower and its merger always stay frozen."""

import logging

from torch import nn

from video_opd.distributed.sharding import Shards, layers_of
from video_opd.models.model import Model

log = logging.getLogger(__name__)


def make_trainable(
    model: Model, lora_rank: int, lora_alpha: float, checkpointing: bool
) -> list[nn.Parameter]:
    """The whole language model, or with a rank above 0 a LoRA on each of its linear layers."""
    decoder = model.network.get_decoder()
    if lora_rank:
        from peft import LoraConfig, inject_adapter_in_model  # slow to import

        inside = set(decoder.modules())
        linear = [
            name
            for name, m in model.network.named_modules()
            if m in inside and isinstance(m, nn.Linear)
        ]
        inject_adapter_in_model(
            LoraConfig(r=lora_rank, lora_alpha=lora_alpha, target_modules=linear), model.network
        )
        if model.has_experts:
            log.warning(
                "LoRA trains this model's attention, and leaves its experts as they are. Without it, all train."
            )
    else:
        decoder.requires_grad_(True)
        model.network.get_output_embeddings().requires_grad_(True)
        # A pass reads a few rows, and would otherwise make a gradient as large as the whole table.
        model.network.get_input_embeddings().sparse = (
            bool(model.family) and not model.placement.sharded
        )
    model.network.eval()  # no dropout: the model that is scored must be the one that sampled
    if checkpointing:
        # The reentrant kind would silently lose the gradient that reaches the prefix's keys and values.
        enable = getattr(
            decoder, "activation_checkpointing_enable", decoder.gradient_checkpointing_enable
        )
        enable({"use_reentrant": False, "preserve_rng_state": False})
        for layer in layers_of(model.network):
            layer.training = True  # the layer alone, not its dropout
    model.weights_changed()
    if model.placement.sharded:
        model.shards = Shards(model.network, model.device, model.dtype)
        model.trainable = model.shards.trainable
    else:
        model.trainable = [
            parameter for parameter in model.network.parameters() if parameter.requires_grad
        ]
    return model.trainable
