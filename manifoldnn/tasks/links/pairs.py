"""Unordered pairs of nodes as integer keys: held-out edges and sampled non-edges."""

import torch
from torch import Tensor

from manifoldnn.tasks.definitions.splits import encode_pairs


def decode_pairs(keys: Tensor, node_count: int) -> Tensor:
    """Inverts `encode_pairs`, with the lower node index first."""
    return torch.stack([keys // node_count, keys % node_count])


def find_keys(sorted_keys: Tensor, keys: Tensor) -> Tensor:
    """Returns the index of each key in `sorted_keys`, or `len(sorted_keys)` if it is absent."""
    indices = torch.searchsorted(sorted_keys, keys).clamp_(max=len(sorted_keys) - 1)
    return indices.masked_fill_(sorted_keys[indices] != keys, len(sorted_keys))


def sample_non_edges(
    edge_keys: Tensor,
    node_count: int,
    count: int,
    *,
    source_count: int | None = None,
    distinct: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Samples pairs of different nodes uniformly from those that are not edges.

    Args:
        edge_keys: The sorted, distinct keys of the edges, without self-loops; at least one.
        node_count: The number of nodes.
        count: The number of pairs to sample.
        source_count: In a bipartite graph, the size of the source side. Pairs then cross sides.
        distinct: Whether to sample without replacement.
        generator: The random number generator; by default torch's global one.

    Returns:
        Keys, `(count,)`.
    """
    if source_count is None:
        pair_count = node_count * (node_count - 1) // 2
    else:
        pair_count = source_count * (node_count - source_count)
    if pair_count - len(edge_keys) < (count if distinct else 1):
        raise ValueError(
            f"Link prediction needs {count} pairs of nodes that are not linked, but this graph "
            f"has only {pair_count - len(edge_keys)}."
        )

    def list_pairs() -> Tensor:
        if source_count is None:
            return torch.triu_indices(node_count, node_count, 1)
        return torch.cartesian_prod(*torch.arange(node_count).tensor_split([source_count])).T

    def sample_pairs(size: int) -> Tensor:
        if source_count is None:
            return torch.randint(node_count, (2, size), generator=generator)
        sides = (0, source_count), (source_count, node_count)
        return torch.stack([torch.randint(*side, (size,), generator=generator) for side in sides])

    def select_non_edges(pairs: Tensor) -> Tensor:
        keys = encode_pairs(pairs, node_count)
        return keys[(find_keys(edge_keys, keys) == len(edge_keys)) & (pairs[0] != pairs[1])]

    if pair_count <= 2 * (len(edge_keys) + count):
        # Rejection sampling would be too slow at this density, and listing all pairs costs no more.
        keys = select_non_edges(list_pairs())
        if not distinct:
            return keys[torch.randint(len(keys), (count,), generator=generator)]
    else:
        keys = edge_keys.new_empty(0)
        while len(keys) < count:
            pairs = sample_pairs((count - len(keys)) * 9 // 8 + 8)
            keys = torch.cat([keys, select_non_edges(pairs)])
            keys = keys.unique() if distinct else keys
    if distinct:
        keys = keys[torch.randperm(len(keys), generator=generator)]
    return keys[:count]
