"""Graphs, and the sums over their edges, with gradients."""

from manifoldnn.sparse.adjacency import Adjacency, GraphLike
from manifoldnn.sparse.features import (
    apply_dropout,
    cache_nonzeros,
    clip_row_norms,
    dense,
    skip_zeros,
)

__all__ = [
    "Adjacency",
    "GraphLike",
    "apply_dropout",
    "cache_nonzeros",
    "clip_row_norms",
    "dense",
    "skip_zeros",
]
