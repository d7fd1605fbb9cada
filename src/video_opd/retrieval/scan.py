"""Comparing a query with every vector of an index. This is exact, and needs no database."""

from collections.abc import Sequence

import numpy as np
import torch


def similarities_with(query_vector: np.ndarray, shards: Sequence[np.ndarray]) -> np.ndarray:
    """Return the cosine of the query with each row of each shard, as float32."""
    query = torch.from_numpy(query_vector)

    # NumPy has no fast product for float16, and converting the shards would take twice their size.
    products = []
    for vectors in shards:
        products.append(torch.mv(torch.from_numpy(vectors), query))
    return torch.cat(products).float().numpy()
