"""Comparing a query with every vector of an index. This is exact, and needs no database."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import simsimd


def similarities_with(query_vector: np.ndarray, shards: Sequence[np.ndarray]) -> np.ndarray:
    """Return the cosine of the query with each row of each shard, as float32."""

    # NumPy has no fast product for float16, and torch's takes nearly twice as long as this.
    def scan(vectors: np.ndarray) -> np.ndarray:
        products = simsimd.cdist(vectors, query_vector[None], "dot", out_dtype="float32")
        return np.asarray(products).ravel()

    with ThreadPoolExecutor(thread_name_prefix="scan") as pool:
        return np.concatenate(list(pool.map(scan, shards)))
