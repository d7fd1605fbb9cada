"""Comparing a query with every vector of an index. This is exact, and needs no database."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import simsimd


def products_with(vectors: np.ndarray, shards: Sequence[np.ndarray]) -> np.ndarray:
    """Return the product of each row of each shard with each vector, as (rows, vectors)."""
    half_vectors = vectors.astype(np.float16)

    # NumPy has no fast product for float16, and torch's takes nearly twice as long as this.
    def scan(shard: np.ndarray) -> np.ndarray:
        return np.asarray(simsimd.cdist(shard, half_vectors, "dot", out_dtype="float32"))

    with ThreadPoolExecutor(thread_name_prefix="scan") as pool:
        return np.concatenate(list(pool.map(scan, shards)))
