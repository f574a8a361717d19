"""A CSR index of a graph's incoming edges, from which subgraphs are sampled."""

from collections.abc import Iterator, Sequence
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from manifoldnn.data.sampling import kernels
from manifoldnn.data.sampling.subgraph import Sample
from manifoldnn.sparse.topology import LIMIT

ALL = -1
"""The fan-out that takes every neighbor."""


class NeighborIndex:
    """The edges into each node, on the CPU, in 4 bytes per edge (8 with edge indices).

    It owns all its NumPy arrays. A NumPy view of a caller's tensor would dangle once torch moves
    that tensor to shared memory, as a `DataLoader` with workers does.

    Args:
        edge_index: Sources and targets, `(2, E)`.
        num_nodes: The number of nodes.
        edge_weight: Weights `(E,)`, if any.
        with_edge_indices: Whether samples list their columns of `edge_index`. Weights imply it.
    """

    def __init__(
        self,
        edge_index: Tensor,
        num_nodes: int,
        edge_weight: Tensor | None = None,
        *,
        with_edge_indices: bool = False,
    ) -> None:
        if edge_index.dim() != 2 or len(edge_index) != 2:
            raise ValueError(f"edge_index must have shape (2, E), not {tuple(edge_index.shape)}.")
        if num_nodes > LIMIT:
            raise ValueError(f"The sampler takes up to {LIMIT:,} nodes, not {num_nodes:,}.")
        self.num_nodes, edge_count = num_nodes, edge_index.size(1)
        source, target = (self._validate_nodes(row, "edge_index") for row in edge_index)
        self._row_pointers = np.zeros(num_nodes + 1, np.int64)
        self._loop_counts = np.zeros(num_nodes, np.int32)
        self._sources = np.empty(edge_count, np.int32)
        self._has_edge_indices = with_edge_indices or edge_weight is not None
        self._permutation = np.empty(
            edge_count * self._has_edge_indices, np.int32 if edge_count <= LIMIT else np.int64
        )
        kernels.sort_by_target(
            source, target, self._row_pointers, self._loop_counts, self._sources, self._permutation
        )
        self._weights = self._weighted_degrees = None
        if edge_weight is not None:
            self._weights = edge_weight.detach().cpu().flatten()
            if len(self._weights) != edge_count:
                raise ValueError(
                    f"edge_weight has {len(self._weights)} values for {edge_count} edges."
                )
            self._weighted_degrees = np.bincount(target, self._weights.double().numpy(), num_nodes)

    def sample(
        self, seeds: Tensor, fanouts: Sequence[int], masked_pairs: Tensor | None = None
    ) -> Sample:
        """Samples neighbors hop by hop, without replacement, with torch's random generator.

        A node is expanded once, in the hop after the one that found it. It keeps its self-loops.

        Args:
            seeds: The initial nodes, `(B,)`. They come first in the sample, in this order.
            fanouts: The maximum number of neighbors per node, for each hop; -1 for all.
            masked_pairs: Pairs of nodes `(2, P)`. The edges between them, in either direction,
                are treated as absent.
        """
        check_fanouts(fanouts)
        nodes = self._validate_nodes(seeds, "seeds").copy()
        masked = np.empty(0, np.int64) if masked_pairs is None else self._find_edges(masked_pairs)
        positions, hop_edges, scales = [masked[:0]], [np.empty((2, 0), np.int64)], [np.empty(0)]
        node_counts, expanded = [len(nodes)], 0
        for fanout in fanouts:
            starts, degrees, loop_counts = self._count_unmasked_edges(nodes[expanded:], masked)
            sizes = degrees if fanout == ALL else np.minimum(degrees, loop_counts + fanout)
            sampled = np.empty(sizes.sum(), np.int64)
            # `fanout == ALL` is deterministic, so it does not advance the global generator.
            seed = 0 if fanout == ALL else int(torch.randint(2**62, (), device="cpu"))
            kernels.sample_edges(starts, degrees, loop_counts, sizes, masked, seed, sampled)

            index = np.empty((2, len(sampled)), np.int64)
            index[1] = np.arange(expanded, len(nodes)).repeat(sizes)
            expanded = len(nodes)
            buffer = np.concatenate([nodes, np.empty(min(len(sampled), self.num_nodes), np.int64)])
            sources = self._sources[sampled]
            nodes = buffer[: kernels.relabel_sources(buffer, expanded, sources, index[1], index[0])]
            index[0] = _sort_new_nodes(nodes, expanded)[index[0]]
            scale = ((degrees - loop_counts) / (sizes - loop_counts).clip(1)).repeat(sizes)
            scale[index[0] == index[1]] = 1
            positions.append(sampled)
            hop_edges.append(index)
            scales.append(scale)
            node_counts.append(len(nodes) - expanded)

        _, degrees, loop_counts = self._count_unmasked_edges(nodes, masked)
        is_exact = all(fanout == ALL for fanout in fanouts)
        edges = None
        if self._has_edge_indices:
            edges = torch.from_numpy(self._permutation[np.concatenate(positions)].astype(np.int64))
        return Sample(
            nodes=torch.from_numpy(nodes),
            edge_index=torch.from_numpy(np.concatenate(hop_edges, axis=1)),
            edges=edges,
            scale=None if is_exact else torch.from_numpy(np.concatenate(scales, dtype=np.float32)),
            in_degrees=torch.from_numpy(degrees),
            weighted_degrees=self._sum_unmasked_weights(nodes, degrees, masked),
            has_self_loop=torch.from_numpy(loop_counts > 0),
            node_counts=node_counts,
            edge_counts=[len(sampled) for sampled in positions[1:]],
        )

    def split_by_edge_count(self, nodes: Tensor, edge_count: int) -> Iterator[Tensor]:
        """Splits `nodes` `(B,)` into blocks with about `edge_count` incoming edges, or one hub."""
        indices = self._validate_nodes(nodes, "nodes")
        totals = (self._row_pointers[indices + 1] - self._row_pointers[indices] + 1).cumsum()
        yield from nodes.tensor_split((np.flatnonzero(np.diff(totals // edge_count)) + 1).tolist())

    def get_one_hop_nodes(self, nodes: Tensor) -> Tensor:
        """Returns `nodes` `(B,)` and the sources of their incoming edges, sorted."""
        mask, indices = np.zeros(self.num_nodes, bool), self._validate_nodes(nodes, "nodes")
        kernels.mark_sources(self._row_pointers, self._sources, indices, mask)
        return torch.from_numpy(np.flatnonzero(mask))

    def _validate_nodes(self, nodes: Tensor, name: str) -> np.ndarray:
        """Returns node indices as an array, which may be a view and must not be stored."""
        if nodes.dim() != 1 or nodes.is_floating_point() or nodes.dtype == torch.bool:
            raise ValueError(
                f"{name} must hold node indices, but holds {nodes.dtype} in {tuple(nodes.shape)}."
            )
        indices = np.ascontiguousarray(nodes.numpy(force=True), np.int64)
        low, high = indices.min(initial=0), indices.max(initial=-1)
        if low < 0 or high >= self.num_nodes:
            raise ValueError(
                f"{name} must lie between 0 and {self.num_nodes - 1}, the last node index, "
                f"but {low if low < 0 else high} does not."
            )
        return indices

    def _find_edges(self, pairs: Tensor) -> np.ndarray:
        """Returns the sorted CSR positions of all edges between the pairs."""
        first, second = (self._validate_nodes(row, "masked_pairs") for row in pairs)
        keys = np.concatenate([first * self.num_nodes + second, second * self.num_nodes + first])
        targets, sources = np.divmod(np.sort(keys), self.num_nodes)
        nodes, starts = np.unique(targets, return_index=True)
        out = np.empty((self._row_pointers[nodes + 1] - self._row_pointers[nodes]).sum(), np.int64)
        pointers = np.append(starts, len(targets))
        count = kernels.find_edges(self._row_pointers, self._sources, nodes, pointers, sources, out)
        return out[:count]

    def _count_unmasked_edges(
        self, nodes: np.ndarray, masked: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each node's first CSR position, and its unmasked edge and self-loop counts."""
        starts, stops = self._row_pointers[nodes], self._row_pointers[nodes + 1]
        loop_counts = self._loop_counts[nodes]
        if not len(masked):
            return starts, stops - starts, loop_counts.astype(np.int64)
        before, after_loops, after = masked.searchsorted([starts, starts + loop_counts, stops])
        return starts, stops - starts - (after - before), loop_counts - (after_loops - before)

    def _sum_unmasked_weights(
        self, nodes: np.ndarray, degrees: np.ndarray, masked: np.ndarray
    ) -> Tensor | None:
        if self._weights is None or self._weighted_degrees is None:
            return None
        totals = self._weighted_degrees[nodes]
        if len(masked):
            weights = self._weights[torch.from_numpy(self._permutation[masked])]
            cumulative = np.append(0, weights.double().numpy().cumsum())
            before, after = masked.searchsorted(self._row_pointers[[nodes, nodes + 1]])
            remainder = totals - (cumulative[after] - cumulative[before])
            # If all the weight is masked, the rounding error must not count as a degree.
            totals = np.where((degrees > 0) & (abs(remainder) > 1e-9 * abs(totals)), remainder, 0)
        return torch.from_numpy(totals)


def _sort_new_nodes(nodes: np.ndarray, start: int) -> np.ndarray:
    """Sorts `nodes[start:]` in place, and returns the new index of each old index.

    Rows of a large feature matrix are read almost three times as fast in ascending order.
    """
    new_indices = np.arange(len(nodes))
    keys = np.sort(nodes[start:] << 32 | new_indices[start:])
    nodes[start:] = keys >> 32
    new_indices[keys & 0xFFFFFFFF] = np.arange(start, len(nodes))
    return new_indices


def check_fanouts(fanouts: Sequence[int]) -> None:
    """Raises `ValueError` unless each hop has a positive integer, or -1."""
    if not isinstance(fanouts, Sequence) or not all(
        isinstance(fanout, Integral) and (fanout > 0 or fanout == ALL) for fanout in fanouts
    ):
        raise ValueError(
            "Expected a list with one number of neighbors for each layer, such as [10, 10], with "
            f"-1 for all, but got {fanouts!r}."
        )
