"""A linear layer whose rows are divided among the ranks, applied without gathering its weight.

For a few tokens it is much cheaper to send those to the rows than to fetch the rows.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear, pad

from video_opd.distributed import world


def sharded_linear(module: Any, inputs: Tensor, max_tokens: int, dtype: torch.dtype) -> Tensor:
    """Return `module(inputs)`. Every rank must call this, with up to `max_tokens` of its own.

    Each rank multiplies the tokens of all ranks by its own rows, and sends the results back.
    """
    ranks = world.size()
    local_tokens = inputs.flatten(0, -2)  # tokens × in_features
    token_count = len(local_tokens)

    # A collective takes equal parts, so each rank's tokens are padded to `max_tokens`.
    padded_tokens = pad(local_tokens, (0, 0, 0, max_tokens - token_count)).contiguous()
    all_tokens = local_tokens.new_empty(ranks * max_tokens, module.in_features)
    dist.all_gather(list(all_tokens.chunk(ranks)), padded_tokens)

    # all tokens × rows of one rank. The last ranks may have fewer rows, and so pad their results.
    products = linear(all_tokens, module.weight.to_local().to(dtype))
    rows_per_rank = math.ceil(module.out_features / ranks)
    products = pad(products, (0, rows_per_rank - products.shape[1]))

    # This rank gets what every rank's rows have made of its own tokens.
    received = torch.empty_like(products)
    dist.all_to_all_single(received, products)
    by_rank = received.unflatten(0, (ranks, max_tokens))[:, :token_count]  # ranks × tokens × rows

    outputs = by_rank.transpose(0, 1).flatten(1)[:, : module.out_features]  # tokens × out_features
    outputs = outputs.unflatten(0, inputs.shape[:-1])
    if module.bias is None:
        return outputs
    return outputs + module.bias
