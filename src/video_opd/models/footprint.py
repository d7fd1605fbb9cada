"""A model's size and a step's memory, from its configuration alone."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch import nn

from video_opd.distributed.sharding import layers_of
from video_opd.models.files import ModelFiles

_FP32_BYTES = 4
# Linear attention in plain torch keeps as much as so many fp32 copies of a token's values. This was
# counted at Qwen3.5's head width. The kernels of flash-linear-attention keep less.
_LINEAR_ATTENTION_COPIES = 23


@dataclass(frozen=True)
class Footprint:
    """How large a model is. In the methods, `size` is the bytes of one number."""

    # Counts of weights
    weights: int
    in_layers: int  # of all the weights, those in the language model's layers
    experts: int  # of those in the layers, the ones in a mixture's experts
    active: int  # of those in the layers, the ones that a token passes through
    tower: int  # the vision tower's, counted once for each patch of a token
    language: int  # the language model's with its head, which are what trains without a LoRA
    lora: int  # a LoRA's, for each unit of its rank

    # Dimensions of the language model
    layers: int
    attention_layers: int  # of those, the ones that keep keys and values
    recurrent_state: int  # the bytes that the others keep for one answer
    linear_values: int  # a token's in one of those others, over all heads
    width: int
    inner: int  # of the MLP
    queries: int  # a token's, over all heads
    keys: int  # a token's, over all heads; it has as many values
    vocabulary: int

    @classmethod
    @lru_cache(8)
    def of(cls, source: ModelFiles) -> "Footprint":
        """Return a model's footprint, without reading its weights."""
        network = source.blank()
        config = source.config.get_text_config()
        decoder = network.get_decoder()
        layers = nn.ModuleList(layers_of(network))

        # In one list, a head that is tied to the embedding counts once.
        language_model = nn.ModuleList([decoder, network.get_output_embeddings()])
        language_weights = _weight_count(language_model)
        tower_weights = _weight_count(network) - language_weights

        # A token passes through only a few of a layer's experts.
        expert_weights = _expert_weight_count(layers)
        active_weights = _weight_count(layers) - expert_weights
        if expert_weights:
            active_weights += expert_weights * config.num_experts_per_tok // config.num_experts

        query_heads = config.num_attention_heads
        key_heads = getattr(config, "num_key_value_heads", query_heads)
        head_width = getattr(config, "head_dim", None) or config.hidden_size // query_heads

        recurrent_layers = 0
        recurrent_bytes = 0
        linear_values = 0
        for layer in layers_of(network):
            if hasattr(layer, "linear_attn"):
                recurrent_layers += 1
                recurrent_bytes += _state_bytes(layer.linear_attn)
                linear_values = layer.linear_attn.value_dim

        return cls(
            weights=_weight_count(network),
            in_layers=_weight_count(layers),
            experts=expert_weights,
            active=active_weights,
            tower=tower_weights * _patches_per_token(source),
            language=language_weights,
            lora=_lora_weights_per_rank(decoder),
            layers=len(layers),
            attention_layers=len(layers) - recurrent_layers,
            recurrent_state=recurrent_bytes,
            linear_values=linear_values,
            width=config.hidden_size,
            inner=getattr(config, "intermediate_size", 4 * config.hidden_size),
            queries=head_width * query_heads,
            keys=head_width * key_heads,
            vocabulary=config.vocab_size,
        )

    def keys_and_values(self, size: int) -> int:
        """Return the bytes of one token's keys and values, in all layers."""
        return 2 * self.keys * self.attention_layers * size

    def layer_activations(self, size: int) -> int:
        """Return the most bytes that one layer keeps of each token for its backward pass."""
        return self._outside_attention(size) + max(self._in_attention(size), self._in_linear)

    def activations(self, size: int, *, checkpointing: bool) -> int:
        """Return the bytes that the whole forward pass keeps of each token."""
        if checkpointing:
            layer_inputs = self.layers * self.width * size
            return layer_inputs + self.keys_and_values(size)

        in_attention = self.attention_layers * self._in_attention(size)
        in_linear = (self.layers - self.attention_layers) * self._in_linear
        return self.layers * self._outside_attention(size) + in_attention + in_linear

    def _outside_attention(self, size: int) -> int:
        """Return the bytes that a layer's norms and MLP keep of each token."""
        # A norm works in fp32, so it keeps such a copy beside those in the model's dtype.
        layer_norms = 2 * (_FP32_BYTES + 2 * size) * self.width
        # The MLP keeps its gate, that gate's activation, its other projection, and their product.
        mlp = size * 4 * self.inner
        return layer_norms + mlp

    def _in_attention(self, size: int) -> int:
        """Return the bytes that a layer's full attention keeps of each token."""
        head_norms = (_FP32_BYTES + size) * (self.queries + self.keys)
        # Attention keeps its queries and its output, and its keys and values.
        attention = size * (2 * self.queries + 2 * self.keys)
        return head_norms + attention

    @property
    def _in_linear(self) -> int:
        """The bytes that a layer's linear attention keeps of each token."""
        return _LINEAR_ATTENTION_COPIES * _FP32_BYTES * self.linear_values


def _state_bytes(linear_attention: Any) -> int:
    """Return the size of the memory of one layer with linear attention."""
    return _FP32_BYTES * linear_attention.value_dim * linear_attention.head_k_dim


def _weight_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _expert_weight_count(layers: nn.Module) -> int:
    count = 0
    for name, module in layers.named_modules():
        if name.endswith(".experts"):
            count += _weight_count(module)
    return count


def _lora_weights_per_rank(decoder: nn.Module) -> int:
    count = 0
    for module in decoder.modules():
        if isinstance(module, nn.Linear):
            count += module.in_features + module.out_features
    return count


def _patches_per_token(files: ModelFiles) -> int:
    # A square of patches is merged into a token. SmolVLM and Qwen have other names for its side.
    side = getattr(files.config, "scale_factor", None)
    if not side:
        side = getattr(files.processor.video_processor, "merge_size", 1)
    return (side * files.pooling) ** 2
