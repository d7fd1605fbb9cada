"""A pass through the language model: transformers' own modules, with our attention and kernels between them."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from video_opd.engine.attention import Attention
from video_opd.models.kernels import rms_norm
from video_opd.models.model import Model


class LanguageModel:
    def __init__(self, model: Model) -> None:
        assert model.family
        self._axes, self._pointwise, self._shards = model.family.AXES, model.pointwise, model.shards
        self._decoder, self.head = (
            model.network.get_decoder(),
            model.network.get_output_embeddings(),
        )
        self.embed, self.layers = self._decoder.embed_tokens, self._decoder.layers

    def run(
        self,
        hidden: Tensor,
        positions: Tensor,
        attention: Attention,
        visual: Tensor | None = None,
        deeper: Sequence[Tensor] = (),
    ) -> Tensor:
        """Under the layers' hooks, which checkpoint activations and gather shards. After the first layers, `deeper` is
        added at the `visual` places."""
        if self._shards:
            self._shards.begin_forward()
        work = partial(self._layer, self._rotation(hidden, positions), attention)
        for index, layer in enumerate(self.layers):
            if visual is not None and 0 < index <= len(deeper):
                hidden = hidden.index_add(1, visual, deeper[index - 1][None])
            hidden = layer(hidden, instead=work)
        return rms_norm(self._decoder.norm, hidden)

    def run_few(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """For few tokens and no gradient. It needs no hooks, since the tokens go to the shards."""
        hidden = self.embed(tokens)
        if self._shards and not self._shards.takes_tokens:
            return self.run(hidden, positions, attention)
        rotation = self._rotation(hidden, positions)
        with self._shards.taking(tokens.numel()) if self._shards else nullcontext():
            for layer in self.layers:
                hidden = self._layer(rotation, attention, layer, hidden)
        return rms_norm(self._decoder.norm, hidden)

    def _rotation(self, hidden: Tensor, positions: Tensor) -> list[Tensor]:
        cos_and_sin = self._decoder.rotary_emb(hidden, positions.expand(*self._axes, -1, -1))
        return [each.flatten(0, 1)[:, None] for each in cos_and_sin]

    def _layer(
        self, rotation: list[Tensor], attention: Attention, layer: Any, hidden: Tensor
    ) -> Tensor:
        """Llama's layer, as all fast families have it. Qwen3 also norms its heads, and may have experts."""
        own, mlp, rows = layer.self_attn, layer.mlp, len(hidden)
        normed = rms_norm(layer.input_layernorm, hidden).flatten(0, 1)
        query, key, value = (
            w(normed).unflatten(1, (-1, own.head_dim)) for w in (own.q_proj, own.k_proj, own.v_proj)
        )
        if hasattr(own, "q_norm"):
            query, key = rms_norm(own.q_norm, query), rms_norm(own.k_norm, key)
        query, key = (
            self._pointwise.rotate(query, *rotation),
            self._pointwise.rotate(key, *rotation),
        )
        query, key, value = (
            x.unflatten(0, (rows, -1)).transpose(1, 2) for x in (query, key, value)
        )
        attended = attention.attend(own.layer_idx, query, key, value, own.scaling).flatten(2)
        hidden = hidden[:, -attended.shape[1] :] + own.o_proj(attended)
        normed = rms_norm(layer.post_attention_layernorm, hidden)
        if hasattr(mlp, "experts"):
            return hidden + mlp(normed)
        normed = normed.flatten(0, 1)
        return hidden + mlp.down_proj(
            self._pointwise.swiglu(mlp.gate_proj(normed), mlp.up_proj(normed))
        ).view_as(hidden)
