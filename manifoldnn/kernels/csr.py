"""The compressed sparse row index on which every backend works."""

from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# The entries of an edges x channels tensor that exist at once: what a CPU's cache holds, and
# what keeps a GPU busy.
CPU_BLOCK_ENTRIES = 1 << 19
DEVICE_BLOCK_ENTRIES = 1 << 25

type Cache = dict[Hashable, Any]


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured. New tensors have no values until a replay."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def get_or_compute[T](cache: Cache, key: Hashable, compute: Callable[[], T]) -> T:
    """Return `cache[key]`, computed on first use. Nothing is stored during a capture."""
    if key not in cache:
        if is_capturing():
            return compute()
        if torch.is_inference_mode_enabled():
            # Tensors from inference mode could not take part in later training.
            with torch.inference_mode(False), torch.no_grad():
                cache[key] = compute()
        else:
            cache[key] = compute()
    return cache[key]


def get_block_edge_count(like: Tensor, width: int) -> int:
    """Return how many edges of `width` entries to process at once on the device of `like`."""
    return max((CPU_BLOCK_ENTRIES if like.is_cpu else DEVICE_BLOCK_ENTRIES) // max(width, 1), 1)


class RowBlock(NamedTuple):
    """Consecutive rows of a `CsrIndex`, and the range of their edges in CSR order."""

    rows: slice
    edges: slice


class CsrIndex:
    """Edges grouped by row: row i owns the edges `row_pointers[i]:row_pointers[i + 1]`.

    Attributes:
        row_pointers: `[rows + 1]` int64.
        column_indices: `[E]` int32, each within the rows of the features that it indexes.
        permutation: `[E]` int32, each edge's index in the unsorted edge list.
        is_presorted: Whether `permutation` is known to be the identity.
        cache: What a backend derives from the index.
    """

    def __init__(
        self,
        row_pointers: Tensor,
        column_indices: Tensor,
        permutation: Tensor,
        *,
        is_presorted: bool = False,
    ) -> None:
        self.row_pointers, self.column_indices = row_pointers, column_indices
        self.permutation, self.is_presorted = permutation, is_presorted
        self.row_count, self.edge_count = row_pointers.size(0) - 1, column_indices.size(0)
        self.cache: Cache = {}

    def split_rows(self, width: int) -> list[RowBlock]:
        """Return blocks of rows whose edges, at `width` entries each, fit in bounded memory."""
        step = get_block_edge_count(self.row_pointers, width)
        if self.edge_count <= step or (("blocks", step) not in self.cache and is_capturing()):
            return [RowBlock(slice(0, self.row_count), slice(0, self.edge_count))]

        def find_blocks() -> list[RowBlock]:
            limits = torch.arange(step, self.edge_count, step, device=self.row_pointers.device)
            cuts = torch.searchsorted(self.row_pointers, limits).tolist()
            rows = sorted({0, *cuts, self.row_count})
            edges = self.row_pointers[rows].tolist()
            bounds = zip(pairwise(rows), pairwise(edges), strict=True)
            return [
                RowBlock(slice(*row_range), slice(*edge_range)) for row_range, edge_range in bounds
            ]

        return get_or_compute(self.cache, ("blocks", step), find_blocks)

    def get_block_incidence(self, block: RowBlock) -> CsrIndex:
        """Return the index that sums one value per edge of `block`, in CSR order, into its rows."""

        def build_index() -> CsrIndex:
            pointers = self.row_pointers[block.rows.start : block.rows.stop + 1] - block.edges.start
            edge_count = block.edges.stop - block.edges.start
            edges = torch.arange(edge_count, dtype=torch.int32, device=pointers.device)
            return CsrIndex(pointers, edges, edges)

        return get_or_compute(
            self.cache, ("incidence", block.rows.start, block.rows.stop), build_index
        )


class SparseMatrix(Protocol):
    """What a backend uses of `sparse.operators.CsrView`."""

    weight_cache: Cache | None

    def transpose(self) -> SparseMatrix: ...
    def get_row_indices(self) -> Tensor: ...
    def get_csr(self) -> CsrIndex: ...
    def get_incidence(self) -> CsrIndex: ...
    def get_weighted_csr(self, weight: Tensor | None) -> tuple[CsrIndex, Tensor | None]: ...
