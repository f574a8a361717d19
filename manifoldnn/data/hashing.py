"""An order-independent hash of edges, which compares graphs without sorting them."""

import numpy as np
from pandas.util import hash_array
from torch import Tensor

_CHUNK_SIZE = 1 << 15


def hash_edges(*columns: Tensor) -> int:
    """Hashes edges, given as columns `(E,)` of endpoints and attributes, to 64 bits."""
    total = 0
    for chunks in zip(*(column.detach().split(_CHUNK_SIZE) for column in columns), strict=True):
        state = np.full(len(chunks[0]), 0x9E3779B97F4A7C15, np.uint64)
        for chunk in chunks:
            chunk = chunk.cpu()
            # Adding zero turns -0.0 into 0.0.
            widened = chunk.double() + 0.0 if chunk.is_floating_point() else chunk.long()
            state = hash_array(state + widened.numpy().view(np.uint64))
        total += int(state.sum())
    return total % 2**64
