"""The order structure of a hierarchy: its levels, transitive closure and spanning forest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from manifoldnn.data import DataError

MAX_CLOSURE_SIZE = 100_000_000
_MAX_CHUNK_COST = 2**22
_MAX_REPORTED_CYCLE_LENGTH = 12


@dataclass
class NodeLists:
    """A list of nodes for each node: that of `i` is `values[starts[i] : starts[i] + counts[i]]`."""

    starts: Tensor
    counts: Tensor
    values: Tensor

    @classmethod
    def from_pairs(cls, pairs: Tensor, node_count: int) -> NodeLists:
        """Group the second row of `[2, P]` pairs by the first."""
        counts = pairs[0].bincount(minlength=node_count)
        return cls(counts.cumsum(0) - counts, counts, pairs[1, pairs[0].argsort(stable=True)])

    def gather_entries(self, nodes: Tensor, max_count: int | None = None) -> tuple[Tensor, Tensor]:
        """Concatenate the lists of `nodes`, each sampled down to `max_count` entries if given.

        Returns:
            For each entry, the index into `nodes` of its list, and its value.
        """
        counts = self.counts[nodes]
        kept_counts = counts if max_count is None else counts.clamp(max=max_count)
        rows = torch.repeat_interleave(kept_counts)
        offsets = torch.arange(len(rows)) - (kept_counts.cumsum(0) - kept_counts)[rows]
        if not kept_counts.equal(counts):
            # Systematic sampling: equally spaced entries from a random phase.
            phases = torch.rand(len(nodes), dtype=torch.float64)
            offsets = (offsets * counts[rows] + (phases * counts).long()[rows]) // kept_counts[rows]
        return rows, self.values[self.starts[nodes][rows] + offsets]

    def sample_entries(self, nodes: Tensor) -> Tensor:
        """Return a random entry of each node's list, or the node itself if its list is empty."""
        counts = self.counts[nodes]
        indices = self.starts[nodes] + (torch.rand(len(nodes), dtype=torch.float64) * counts).long()
        return self.values[indices.clamp(max=len(self.values) - 1)].where(counts > 0, nodes)


class Hierarchy:
    """A directed acyclic graph whose edges lead from children to parents.

    Args:
        edge_index: `[2, E]` children and parents. Self-loops and duplicates are ignored.
        ids: The node ids, for error messages.

    Attributes:
        edge_index: The transitive reduction: the edges that are not implied by a longer path.
        levels: The nodes, grouped by the length of their longest path to a root.
        ancestors: The transitive closure.
        primary_parents: Each node's parent on its longest path to a root; `node_count` for a root.

    Raises:
        DataError: If there is no edge, a cycle, or a closure above `MAX_CLOSURE_SIZE` pairs.
    """

    def __init__(self, edge_index: Tensor, ids: Sequence[str] | np.ndarray) -> None:
        self.ids, self.node_count = ids, len(ids)
        edge_keys = self._encode_pairs(*edge_index[:, edge_index[0] != edge_index[1]]).unique()
        if len(edge_keys) == 0:
            raise DataError("A hierarchy needs at least one edge between two different nodes.")
        edge_index = self._decode_pairs(edge_keys)
        self.levels = _sort_topologically(edge_index, ids)
        self._compute_closure(NodeLists.from_pairs(edge_index, self.node_count))
        self.parents = NodeLists.from_pairs(self.edge_index, self.node_count)
        self.children = NodeLists.from_pairs(self.edge_index.flip(0), self.node_count)
        # Lists are sorted, so these keys are too. The sentinel keeps each search in bounds.
        keys = self._encode_pairs(*self.ancestors.gather_entries(torch.arange(self.node_count)))
        self._closure_keys = torch.cat([keys, torch.tensor([self.node_count**2])])

    def is_negative(self, nodes: Tensor, candidates: Tensor) -> Tensor:
        """Return whether each candidate is neither its node nor one of the node's ancestors."""
        keys = self._encode_pairs(nodes, candidates)
        found_keys = self._closure_keys[torch.searchsorted(self._closure_keys, keys)]
        return (found_keys != keys) & (nodes != candidates)

    def split_edges(self, fraction: float) -> tuple[Hierarchy, Tensor]:
        """Hold out a random `fraction` of the edges, and keep every other pair of the closure.

        No path implies an edge of the transitive reduction, so the closure of the remaining
        hierarchy contains no held-out pair. A child's only ancestor is never held out.

        Returns:
            The remaining hierarchy, and the `[2, H]` held-out edges.
        """
        eligible = self.edge_index[:, self.ancestors.counts[self.edge_index[0]] > 1]
        if eligible.size(1) == 0:
            raise DataError(
                f"holdout={fraction} needs a node with at least two ancestors, but there is none."
            )
        count = max(1, round(fraction * self.edge_index.size(1)))
        held_out = eligible[:, torch.randperm(eligible.size(1))[:count]]
        keys = self._closure_keys[:-1]
        remaining = self._decode_pairs(keys[~torch.isin(keys, self._encode_pairs(*held_out))])
        return Hierarchy(remaining, self.ids), held_out

    def _encode_pairs(self, nodes: Tensor, others: Tensor) -> Tensor:
        return nodes * self.node_count + others

    def _decode_pairs(self, keys: Tensor) -> Tensor:
        return torch.stack([keys // self.node_count, keys % self.node_count])

    def _split_levels(self, parents: NodeLists) -> Iterator[Tensor]:
        """Yield the levels below the roots, in chunks with a bounded number of ancestors."""
        for level in self.levels[1:]:
            rows, nodes = parents.gather_entries(level)
            costs = torch.zeros_like(level).index_add_(0, rows, self.ancestors.counts[nodes])
            chunk_indices = costs.cumsum(0) // _MAX_CHUNK_COST
            yield from level.split(chunk_indices.unique_consecutive(return_counts=True)[1].tolist())

    def _compute_closure(self, parents: NodeLists) -> None:
        """Set `ancestors`, `primary_parents` and `edge_index`, one level at a time."""
        node_count = self.node_count
        starts, counts = torch.zeros(2, node_count, dtype=torch.long)
        self.ancestors = ancestors = NodeLists(starts, counts, torch.empty(0, dtype=torch.long))
        self.primary_parents = torch.full((node_count,), node_count)
        size, reduction = 0, []
        for level in self._split_levels(parents):
            rows, candidates = parents.gather_entries(level)
            keys = counts[candidates] * node_count + candidates
            primary = torch.zeros_like(level).scatter_reduce(0, rows, keys, "amax") % node_count
            self.primary_parents[level] = primary
            # Start with the primary parent: in a transitively closed input, it implies most edges.
            inherited = self._encode_pairs(*ancestors.gather_entries(primary))
            edges = self._encode_pairs(rows, candidates)
            edges = edges[~torch.isin(edges, inherited)]
            rows, candidates = self._decode_pairs(edges)
            is_secondary = candidates != primary[rows]
            indices, values = ancestors.gather_entries(candidates[is_secondary])
            secondary = self._encode_pairs(rows[is_secondary][indices], values)
            rows, candidates = self._decode_pairs(edges[~torch.isin(edges, secondary)])
            reduction.append(torch.stack([level[rows], candidates]))

            rows, values = self._decode_pairs(torch.cat([inherited, secondary, edges]).unique())
            _check_closure_size(size + len(values))
            counts[level] = rows.bincount(minlength=len(level))
            starts[level] = size + counts[level].cumsum(0) - counts[level]
            if size + len(values) > len(ancestors.values):
                ancestors.values = torch.cat(
                    [ancestors.values, values.new_empty(size + len(values))]
                )
            ancestors.values[size : size + len(values)] = values
            size += len(values)
        ancestors.values = ancestors.values[:size].clone()
        self.edge_index = torch.cat(reduction, 1)


def _check_closure_size(size: int) -> None:
    if size > MAX_CLOSURE_SIZE:
        raise DataError(
            f"The hierarchy has more than {MAX_CLOSURE_SIZE:,} pairs of a node and an ancestor. "
            "Check that each edge leads from a child to a parent, or use objective='distance'."
        )


def _sort_topologically(edge_index: Tensor, ids: Sequence[str] | np.ndarray) -> list[Tensor]:
    """Return the levels, roots first, by Kahn's algorithm."""
    children = NodeLists.from_pairs(edge_index.flip(0), len(ids))
    pending_counts = edge_index[0].bincount(minlength=len(ids))
    levels: list[Tensor] = []
    level, min_closure_size = (pending_counts == 0).nonzero()[:, 0], 0
    while len(level):
        min_closure_size += len(levels) * len(level)
        _check_closure_size(min_closure_size)
        levels.append(level)
        nodes, counts = children.gather_entries(level)[1].unique(return_counts=True)
        pending_counts[nodes] -= counts
        level = nodes[pending_counts[nodes] == 0]
    if pending_counts.any():
        raise DataError(
            _describe_cycle(edge_index[:, (pending_counts[edge_index] > 0).all(0)], ids)
        )
    return levels


def _describe_cycle(edge_index: Tensor, ids: Sequence[str] | np.ndarray) -> str:
    """Return an error message that shows a cycle, given edges whose nodes all have a parent."""
    parents = dict(edge_index.T.tolist())
    node, visit_indices = next(iter(parents)), dict[int, int]()
    while node not in visit_indices:
        visit_indices[node] = len(visit_indices)
        node = parents[node]
    cycle = [repr(ids[index]) for index in list(visit_indices)[visit_indices[node] :]]
    shown = cycle[:_MAX_REPORTED_CYCLE_LENGTH] + ["..."] * (len(cycle) > _MAX_REPORTED_CYCLE_LENGTH)
    return (
        f"The hierarchy has a cycle of {len(cycle)} edges, from child to parent: "
        f"{' -> '.join([*shown, cycle[0]])}. Remove one of them, or use objective='distance'."
    )
