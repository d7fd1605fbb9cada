"""A model's size and a step's memory, from its configuration alone."""

from dataclasses import dataclass
from functools import lru_cache

from torch import nn

from video_opd.distributed.sharding import layers_of
from video_opd.models.files import ModelFiles


@dataclass(frozen=True)
class Footprint:
    """Counts of numbers, where not said otherwise."""

    weights: int
    in_layers: int  # of those, in the language model's layers
    experts: int  # of those, in a mixture's experts
    active: int  # of those, the ones that a token passes through: not every expert's
    tower: int  # the vision tower's, once for each patch of a token
    language: int  # in the language model with its head: what trains without LoRA
    lora: int  # for each unit of rank
    layers: int
    width: int
    inner: int
    queries: int  # a token's, in all heads
    keys: int
    vocabulary: int

    @classmethod
    @lru_cache(8)
    def of(cls, source: ModelFiles) -> "Footprint":
        network, text = source.blank(), source.config.get_text_config()
        decoder, layers = network.get_decoder(), nn.ModuleList(layers_of(network))
        head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        experts = sum(_count(m) for name, m in layers.named_modules() if name.endswith(".experts"))
        unused = experts and experts - experts * text.num_experts_per_tok // text.num_experts
        language = _count(nn.ModuleList([decoder, network.get_output_embeddings()]))
        side = getattr(source.config, "scale_factor", None) or getattr(
            source.processor.video_processor, "merge_size", 1
        )
        return cls(
            weights=_count(network),
            in_layers=_count(layers),
            experts=experts,
            active=_count(layers) - unused,
            tower=(_count(network) - language) * side**2,
            language=language,
            lora=sum(
                m.in_features + m.out_features
                for m in decoder.modules()
                if isinstance(m, nn.Linear)
            ),
            layers=len(layers),
            width=text.hidden_size,
            inner=getattr(text, "intermediate_size", 4 * text.hidden_size),
            queries=head * text.num_attention_heads,
            keys=head * getattr(text, "num_key_value_heads", text.num_attention_heads),
            vocabulary=text.vocab_size,
        )

    def keys_and_values(self, size: int) -> int:
        """Bytes a token, at `size` bytes a number."""
        return 2 * self.keys * self.layers * size

    def layer_activations(self, size: int) -> int:
        """Bytes a token that one layer keeps for its backward pass. Norms work in fp32."""
        norms = 2 * (4 + 2 * size) * self.width + (4 + size) * (self.queries + self.keys)
        return norms + size * (2 * self.queries + 2 * self.keys + 4 * self.inner)

    def activations(self, size: int, checkpointing: bool) -> int:
        """Bytes a token that the whole pass keeps."""
        if checkpointing:
            return self.layers * self.width * size + self.keys_and_values(size)
        return self.layers * self.layer_activations(size)


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
