"""Choosing the weights that train. No gradient reaches the vision tower or its merger."""

import logging
from typing import Any

from torch import nn

from video_opd.distributed.sharding import Shards, layers_of
from video_opd.models.feature_adapter import FeatureAdapter
from video_opd.models.model import Model
from video_opd.utils.logs import logging_only

log = logging.getLogger(__name__)


def make_trainable(
    model: Model, lora_rank: int, lora_alpha: float, *, checkpointing: bool
) -> list[nn.Parameter]:
    """Make the language model trainable, or with a rank above 0 a LoRA on it. Return its weights.

    A model that waits to be sharded is sharded here, since shards depend on what trains.
    """
    if lora_rank:
        _add_lora(model, lora_rank, lora_alpha)
    else:
        _unfreeze_language_model(model)

    # There is no dropout, because the model that is scored must be the one that sampled.
    model.network.eval()
    if checkpointing:
        _enable_activation_checkpointing(model.network)
    model.weights_changed()

    if model.placement.sharded:
        model.shards = Shards(model.network, model.device, model.dtype)
        model.trainable = model.shards.trainable
    else:
        weights = model.network.parameters()
        model.trainable = [weight for weight in weights if weight.requires_grad]
    return model.trainable


def add_feature_adapter(model: Model) -> None:
    """Give a trainable model on the fast path a feature adapter, which as yet changes nothing."""
    assert model.family
    projector = model.family.projector(model.network)
    model.feature_adapter = FeatureAdapter(projector, model.device)
    # As one of these, it is in every checkpoint, and is undone whenever the training is.
    model.trainable += model.feature_adapter.parameters()


def _add_lora(model: Model, rank: int, alpha: float) -> None:
    """Add a LoRA to each linear layer of the language model."""
    # peft is slow to import.
    from peft import LoraConfig, inject_adapter_in_model

    decoder_modules = set(model.network.get_decoder().modules())
    linear_names = []
    for name, module in model.network.named_modules():
        if module in decoder_modules and isinstance(module, nn.Linear):
            linear_names.append(name)

    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=linear_names)
    # This imports bitsandbytes, which warns that it lacks a kernel that a LoRA has no use for.
    with logging_only(logging.ERROR, "bitsandbytes"):
        inject_adapter_in_model(config, model.network)

    if model.has_experts:
        log.warning(
            "LoRA trains this model's attention, and leaves its experts as they are. "
            "Without it, all train."
        )


def _unfreeze_language_model(model: Model) -> None:
    network = model.network
    network.get_decoder().requires_grad_()
    network.get_output_embeddings().requires_grad_()

    # A pass reads a few rows, and would otherwise make a gradient as large as the whole table.
    embedding = network.get_input_embeddings()
    embedding.sparse = bool(model.family) and not model.placement.sharded


def _enable_activation_checkpointing(network: Any) -> None:
    # The method's name depends on the release of transformers.
    decoder = network.get_decoder()
    enable = getattr(
        decoder, "activation_checkpointing_enable", decoder.gradient_checkpointing_enable
    )
    # The reentrant kind would silently lose the gradient that reaches the prefix's keys and values.
    enable({"use_reentrant": False, "preserve_rng_state": False})

    # A layer checkpoints only in training mode. Unlike `train()`, this leaves its dropout off.
    for layer in layers_of(network):
        layer.training = True
