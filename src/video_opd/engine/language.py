"""One pass through the language model, with an attention of the caller's choosing.

The weights and the matrix products are transformers' own modules. Between them run our attention
and the kernels of models/kernels.py. Every family with a fast path has Llama's layer, though
in Qwen3.5 most of the attention is linear:

    hidden = hidden + attention(norm(hidden))
    hidden = hidden + mlp(norm(hidden))
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from video_opd.engine.attention import Attention
from video_opd.engine.linear_attention import DeltaRule
from video_opd.models.kernels import rms_norm
from video_opd.models.model import Model


class _Rotation(NamedTuple):
    """The rotary position embedding of a pass. Both are (rows · tokens) × 1 × head width."""

    cos: Tensor
    sin: Tensor


class LanguageModel:
    """A model's text decoder, without its vision tower."""

    def __init__(self, model: Model) -> None:
        assert model.family
        self._position_axes = model.family.AXES
        self._kernels = model.kernels
        self._shards = model.shards
        self._decoder = model.network.get_decoder()

        self.embed = self._decoder.embed_tokens
        self.layers = self._decoder.layers

    def run(
        self,
        hidden: Tensor,
        positions: Tensor,
        attention: Attention,
        visual_indices: Tensor | None = None,
        deep_features: Sequence[Tensor] = (),
    ) -> Tensor:
        """Return the final hidden states for embeddings of rows × tokens × hidden size.

        `deep_features[n]` is added to the tokens at `visual_indices` after layer n, as Qwen3-VL's
        DeepStack does.
        """
        if self._shards:
            self._shards.begin_forward()
        rotation = self._rotation(hidden, positions)
        run_layer = partial(self._run_layer, rotation, attention)

        for index, layer in enumerate(self.layers):
            follows_deep_layer = 0 < index <= len(deep_features)
            if visual_indices is not None and follows_deep_layer:
                hidden = hidden.index_add(1, visual_indices, deep_features[index - 1][None])

            # Calling the module runs its hooks, which checkpoint activations and gather shards.
            hidden = layer(hidden, instead=run_layer)
        return rms_norm(self._decoder.norm, hidden)

    def run_few_tokens(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Return the final hidden states for a few token ids (rows × tokens), with no gradient.

        This bypasses the layers' hooks. A sharded model sends the tokens to the ranks that hold
        its weights, which costs far less than gathering the weights.
        """
        hidden = self.embed(tokens)
        if self._shards and not self._shards.takes_tokens:
            return self.run(hidden, positions, attention)

        rotation = self._rotation(hidden, positions)
        with self._shards.taking(tokens.numel()) if self._shards else nullcontext():
            for layer in self.layers:
                hidden = self._run_layer(rotation, attention, layer, hidden)
        return rms_norm(self._decoder.norm, hidden)

    def _rotation(self, hidden: Tensor, positions: Tensor) -> _Rotation:
        # Qwen's positions have three axes: time, height and width. For text all three are equal.
        positions = positions.expand(*self._position_axes, -1, -1)
        cos, sin = self._decoder.rotary_emb(hidden, positions)
        cos = cos.flatten(0, 1)[:, None]
        sin = sin.flatten(0, 1)[:, None]
        return _Rotation(cos, sin)

    def _run_layer(
        self, rotation: _Rotation, attention: Attention, layer: Any, hidden: Tensor
    ) -> Tensor:
        """Do the work of a layer's own `forward`, on rows × tokens × hidden size."""
        normed = rms_norm(layer.input_layernorm, hidden)
        if hasattr(layer, "linear_attn"):
            attended = self._recur(attention, layer.linear_attn, normed)
        else:
            attended = self._attend(rotation, attention, layer.self_attn, normed)

        # The prefill's last layer attends for its last token only, and nothing reads the result.
        token_count = attended.shape[1]
        hidden = hidden[:, -token_count:] + attended

        return hidden + self._feed_forward(layer, hidden)

    def _recur(self, attention: Attention, module: Any, normed: Tensor) -> Tensor:
        """Return the output of a layer's linear attention."""
        rule = DeltaRule(module, uses_fla=self._kernels.uses_fla)
        inputs, gate = rule.project(normed)
        recalled = attention.recur(module.layer_idx, rule, inputs)
        return rule.output(recalled, gate)

    def _attend(
        self, rotation: _Rotation, attention: Attention, module: Any, normed: Tensor
    ) -> Tensor:
        """Return the output of a layer's full attention."""
        rows = len(normed)
        normed = normed.flatten(0, 1)  # (rows · tokens) × hidden size

        # (rows · tokens) × heads × width
        head_shape = (-1, module.head_dim)
        query = module.q_proj(normed).unflatten(1, head_shape)
        key = module.k_proj(normed).unflatten(1, head_shape)
        value = module.v_proj(normed).unflatten(1, head_shape)

        # In Qwen3.5, each query head is followed by a gate for that head's output.
        gate = None
        if query.shape[1] == 2 * module.config.num_attention_heads:
            query, gate = query.unflatten(1, (-1, 2)).unbind(2)

        # Qwen3 normalises each head.
        if hasattr(module, "q_norm"):
            query = rms_norm(module.q_norm, query)
            key = rms_norm(module.k_norm, key)
        query = self._rotate(query, rotation)
        key = self._rotate(key, rotation)

        # rows × heads × tokens × width
        query = query.unflatten(0, (rows, -1)).transpose(1, 2)
        key = key.unflatten(0, (rows, -1)).transpose(1, 2)
        value = value.unflatten(0, (rows, -1)).transpose(1, 2)

        # rows × tokens × (heads · width)
        kernel = partial(self._kernels.attention, scale=module.scaling)
        attended = attention.attend(module.layer_idx, query, key, value, kernel).flatten(2)

        if gate is not None:
            # The prefill's last layer has an output for its last token only.
            _, token_count, output_width = attended.shape
            gate = gate.reshape(rows, -1, output_width)
            gate = gate[:, -token_count:]
            attended = attended * gate.sigmoid()
        return module.o_proj(attended)

    def _rotate(self, heads: Tensor, rotation: _Rotation) -> Tensor:
        """Apply the rotary position embedding, which in Qwen3.5 turns only a part of each head."""
        cos, sin = rotation
        turned_width = cos.shape[-1]
        if turned_width == heads.shape[-1]:
            return self._kernels.rotate(heads, cos, sin)

        turned = self._kernels.rotate(heads[..., :turned_width], cos, sin)
        unturned = heads[..., turned_width:]
        return torch.cat([turned, unturned], dim=-1)

    def _feed_forward(self, layer: Any, hidden: Tensor) -> Tensor:
        """Return the output of a layer's MLP, in the shape of `hidden`."""
        mlp = layer.mlp
        normed = rms_norm(layer.post_attention_layernorm, hidden)

        # A mixture of experts runs as transformers wrote it.
        if hasattr(mlp, "experts"):
            return mlp(normed)

        normed = normed.flatten(0, 1)
        # (rows · tokens) × inner size. The two projections are freed as soon as this is done.
        activated = self._kernels.swiglu(mlp.gate_proj(normed), mlp.up_proj(normed))
        return mlp.down_proj(activated).view_as(hidden)
