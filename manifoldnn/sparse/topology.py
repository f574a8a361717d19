"""The edges of a graph, validated once and sorted on demand."""

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from manifoldnn.kernels.backend import get_backend, is_tracing, needs_static_shapes
from manifoldnn.kernels.csr import Cache, CsrIndex
from manifoldnn.sparse.cache import get_cached, get_content_cache, get_tensor_cache

Size = tuple[int, int]

LIMIT = 2**31 - 1
"""The maximum number of nodes, and of edges, in one graph: sorted indices are 32 bits wide."""


class Topology:
    """An immutable `[2, E]` int64 edge list, with `size` = (source count, target count)."""

    def __init__(self, index: Tensor, size: Size) -> None:
        self.index, self.size, self.device = index, size, index.device
        self.edge_count = index.size(1)
        self.cache: Cache = {}

    def __reduce__(self) -> tuple[type[Topology], tuple[Tensor, Size]]:
        return Topology, (self.index, self.size)

    def get_endpoints(self) -> tuple[Tensor, ...]:
        """Return the edges' sources and targets."""
        return get_cached(self.cache, "endpoints", self.index.unbind)

    def get_csr(self, is_transposed: bool = False) -> CsrIndex:
        """Return the edges grouped by target, or by source if `is_transposed`."""
        return get_cached(
            self.cache, ("csr", is_transposed), lambda: self._sort_edges(is_transposed)
        )

    def _sort_edges(self, is_transposed: bool) -> CsrIndex:
        if not needs_static_shapes() and max(*self.size, self.edge_count) > LIMIT:
            raise ValueError(f"A graph may have {LIMIT:,} nodes and as many edges; sample it.")
        (sources, targets), backend = self.get_endpoints(), get_backend(self.index)
        if is_transposed:
            return backend.sort_csr(sources, targets, self.size)
        return backend.sort_csr(targets, sources, (self.size[1], self.size[0]))

    def with_size(self, size: Size) -> Topology:
        """Return the same edges among at least as many nodes."""
        if needs_static_shapes() and self.size == (0, 0):
            return Topology(self.index, size)
        if size == self.size:
            return self
        for role, required, actual in zip(("source", "target"), self.size, size, strict=True):
            if required > actual:
                raise IndexError(
                    f"edge_index refers to {role} node {required - 1}, but there are only {actual} "
                    f"{role} nodes. Nodes are numbered from 0, by their rows in x."
                )
        return get_cached(self.cache, ("size", size), lambda: Topology(self.index, size))

    def get_reversed(self) -> Topology:
        """Return the topology with every edge reversed."""
        return get_cached(
            self.cache, "reversed", lambda: Topology(self.index.flip(0), self.size[::-1])
        )

    def get_incidence(self) -> Topology:
        """Return the topology whose sources are these edges, each joined to its target."""
        return get_cached(
            self.cache, "incidence", lambda: build_incidence(self.index[1], self.size[1])
        )

    def extract_in_edges(self, targets: Tensor) -> tuple[Topology, Tensor, Tensor]:
        """Return the edges into `targets`, renumbered, and the old indices of sources and edges."""
        csr = self.get_csr()
        starts = csr.row_pointers.index_select(0, targets)
        counts = csr.row_pointers[1:].index_select(0, targets) - starts
        rows = torch.repeat_interleave(counts)
        shifts = starts - (counts.cumsum(0) - counts)
        entries = torch.arange(len(rows), device=rows.device) + shifts.index_select(0, rows)
        columns = csr.column_indices.index_select(0, entries).long()
        is_used = columns.new_zeros(self.size[0]).index_fill_(0, columns, 1)
        sources, renumbered = (
            is_used.nonzero()[:, 0],
            is_used.cumsum(0).index_select(0, columns) - 1,
        )
        topology = Topology(torch.stack([renumbered, rows]), (len(sources), len(targets)))
        return topology, sources, csr.permutation.index_select(0, entries)


def build_incidence(targets: Tensor, target_count: int) -> Topology:
    """Return the topology that joins source e to `targets[e]`."""
    edges = torch.arange(targets.size(0), device=targets.device)
    return Topology(torch.stack([edges, targets]), (targets.size(0), target_count))


def from_edge_index(edge_index: Tensor) -> Topology:
    """Return the topology of a `[2, E]` tensor, among as many nodes as it mentions."""
    index = edge_index.as_tensor() if isinstance(edge_index, EdgeIndex) else edge_index
    if index.dim() != 2 or index.size(0) != 2:
        raise ValueError(f"edge_index must have shape [2, edges], but has {list(index.shape)}.")
    if index.is_floating_point() or index.dtype == torch.bool:
        raise ValueError(f"edge_index must hold integers, but holds {index.dtype}.")
    if needs_static_shapes():
        # The indices are validated when the traced program runs.
        return Topology(index.long(), (0, 0))
    if is_tracing():
        return _validate_index(index)
    (copy,), cache = get_content_cache(get_tensor_cache(edge_index), "index", (index,))
    return get_cached(cache, "topology", lambda: _validate_index(copy))


def _validate_index(index: Tensor) -> Topology:
    index = index.long()
    if index.numel() == 0:
        return Topology(index, (0, 0))
    minima, maxima = get_backend(index).find_node_bounds(index)
    if min(minima) < 0:
        raise IndexError(f"edge_index refers to node {min(minima)}, but nodes are numbered from 0.")
    return Topology(index, (maxima[0] + 1, maxima[1] + 1))


def from_matrix(matrix: Tensor) -> tuple[Topology, Tensor]:
    """Return the topology and the values of a sparse `[targets, sources]` matrix."""
    if matrix.dim() != 2 or matrix.dense_dim() != 0:
        raise ValueError(
            f"A sparse tensor must be a matrix of numbers, but has shape {list(matrix.shape)}. "
            "Pass edge features as edge_attr, beside an edge_index."
        )
    tensor_cache, layout = get_tensor_cache(matrix), matrix.layout
    if layout == torch.sparse_csr:
        content: tuple[Tensor, ...] = (matrix.crow_indices(), matrix.col_indices())
    elif layout == torch.sparse_csc:
        content = (matrix.ccol_indices(), matrix.row_indices())
    else:
        matrix = matrix.to_sparse_coo().coalesce()
        content = (matrix.indices(),)
    copies, cache = get_content_cache(tensor_cache, "index", content)

    def build_topology() -> Topology:
        if len(copies) == 1:
            index = copies[0].flip(0)
        else:
            expanded = torch.repeat_interleave(copies[0].diff())
            index = torch.stack([copies[1], expanded][:: 1 if layout == torch.sparse_csr else -1])
        return _validate_index(index).with_size((matrix.size(1), matrix.size(0)))

    return get_cached(cache, tuple(matrix.shape), build_topology), matrix.values()
