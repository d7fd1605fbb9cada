"""What each layer keeps of the tokens that it has read, which is all that later tokens need."""

from typing import NamedTuple

from torch import Tensor


class KeysAndValues(NamedTuple):
    """The state of a layer with full attention. Both are 1 × key heads × tokens × width."""

    keys: Tensor
    values: Tensor


class RecurrentState(NamedTuple):
    """The state of a layer with linear attention, whose size does not grow with the tokens."""

    recent_inputs: Tensor  # rows × the convolution's reach × channels
    memory: Tensor  # rows × heads × key width × value width, in fp32


LayerState = KeysAndValues | RecurrentState
# The states after a video's prefix, with one for each layer.
PrefixState = list[LayerState]


def attention_layers(prefix: PrefixState) -> dict[int, KeysAndValues]:
    """Return the states of the layers with full attention, by the layers' indices."""
    layers = {}
    for index, state in enumerate(prefix):
        if isinstance(state, KeysAndValues):
            layers[index] = state
    return layers


def prefix_length(prefix: PrefixState) -> int:
    """Return the number of tokens that these states stand for."""
    first_layer, *_ = attention_layers(prefix).values()
    return first_layer.keys.shape[2]
