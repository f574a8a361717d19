"""The launches of each operation on the edges of a graph, or on the nonzeros of the features."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from manifoldnn.kernels.numba_backend import softmax, spmm
from manifoldnn.kernels.numba_backend.replay.launches import Argument, Buffer, Pointer, Word
from manifoldnn.kernels.numba_backend.replay.operations import OperationList, count_rows
from manifoldnn.kernels.tape.steps import Run

# From this many edges, a graph's cached order of its weights is faster than sorting them again.
_MIN_CACHED_EDGES = 1 << 15
# From this mean degree, one exponential per node is faster than one per edge.
_MIN_FACTORED_DEGREE = 4
_MAX_NARROW_WIDTH = 32


class Index(NamedTuple):
    """A `CsrIndex`. Each of its `INDEX_ARRAYS` is at the variable `(index, array)`."""

    is_features: bool
    is_transposed: bool

    def get_array(self, name: str) -> Word:
        return {(self, name): 1}

    def get_chunk(self) -> tuple[Word, Word]:
        """Return the row pointers of a chunk's nodes, and the column indices."""
        return {(self, "row_pointers"): 1, "first_node": 8}, self.get_array("columns")


INDEX_ARRAYS = "row_pointers", "columns", "permutation", "sorted_weights"
_EDGES = Index(False, False)
_CHUNK_NODES: Word = {"chunk_nodes": 1}


def _gather_rows(x: Buffer) -> Pointer:
    return Pointer(x, is_gathered=True)


class SparseOperationList(OperationList):
    """An `OperationList` with the sums over edges.

    Attributes:
        graph_weight: The buffer of the graph's own weights, if the graph caches their order.
    """

    graph_weight: Buffer | None = None

    def _sort_weights(
        self, weight: Buffer | None, dtype: torch.dtype, index: Index
    ) -> tuple[Argument, int]:
        """Return the weights in CSR order, and their stride."""
        if weight is None:
            return spmm.UNIT_WEIGHTS[dtype].data_ptr(), 0
        if weight is self.graph_weight and self.capacities["edges"] >= _MIN_CACHED_EDGES:
            cached = Buffer("edges", weight.width, weight.dtype, index.get_array("sorted_weights"))
            return self.select_rows(cached, dtype), weight.width
        return self.select_rows(weight, dtype, index.get_array("permutation")), weight.width

    def _launch_sum(
        self,
        rows: Sequence[Argument],
        x: Buffer,
        shape: tuple[int, int],
        band_count: int,
        out: Buffer,
        addend: Buffer | None = None,
        **options: Any,
    ) -> Buffer:
        """`rows` are the arguments of `sum_weighted` before x, and `shape` that of a row of x."""
        tile_count, vector_sizes = spmm.plan_tiles(shape[1], x.dtype.itemsize)
        prefetches = band_count == 1 and self.capacities[x.axis] * x.width > spmm.CACHED_ENTRIES
        arguments = _gather_rows(x), shape[0] * shape[1], *shape, tile_count, band_count, prefetches
        return self.add_launch(
            spmm.sum_weighted,
            out,
            *rows,
            *arguments,
            addend,
            out,
            vector_sizes=vector_sizes,
            **options,
        )

    def sum_neighbors(
        self, x: Buffer, weight: Buffer | None, is_transposed: bool, addend: Buffer | None = None
    ) -> Buffer:
        """`Backend.spmm`, plus any `addend`. A row of `x` per edge is summed into its node."""
        index, head_count = Index(False, is_transposed), weight.width if weight else 1
        row_pointers, columns = index.get_chunk()
        columns = index.get_array("permutation") if x.axis == "edges" else columns
        rows = row_pointers, columns, _CHUNK_NODES, *self._sort_weights(weight, x.dtype, index)
        shape, out = (head_count, x.width // head_count), Buffer("nodes", x.width, x.dtype)
        # The wide rows of other launches would evict a narrow table from the cache.
        is_narrow = (
            x.width <= _MAX_NARROW_WIDTH and self.capacities[x.axis] * x.width > spmm.CACHED_ENTRIES
        )
        return self._launch_sum(rows, x, shape, 1, out, addend, ends_stage=is_narrow)

    def multiply_features(self, matrix: Buffer, width: int) -> Buffer:
        """Return the product of the sparse features and a `matrix` of `width` columns."""
        index = Index(True, False)
        rows = *index.get_chunk(), _CHUNK_NODES, index.get_array("sorted_weights"), 1
        return self._launch_sum(rows, matrix, (1, width), 1, Buffer("nodes", width, matrix.dtype))

    def multiply_transposed_features(self, x: Buffer, feature_count: int) -> Buffer:
        """Return the product of the transposed sparse features and `x`."""
        row_pointers, columns, _, weights = map(Index(True, True).get_array, INDEX_ARRAYS)
        entry_count = self.capacities["nodes"] * x.width
        band_count = spmm.count_bands(feature_count, self.capacities["nonzeros"], entry_count)
        rows = row_pointers, columns, feature_count, weights, 1
        out = Buffer(None, feature_count * x.width, x.dtype)
        return self._launch_sum(rows, x, (1, x.width), band_count, out, part_count=self.part_count)

    def compute_edge_dots(self, targets: Buffer, sources: Buffer, head_count: int) -> Buffer:
        """`Backend.sddmm`."""
        out, width = Buffer("edges", head_count, sources.dtype), sources.width // head_count
        tile_count, vector_sizes = spmm.plan_tiles(width, sources.dtype.itemsize)
        rows = *_EDGES.get_chunk(), _CHUNK_NODES, _EDGES.get_array("permutation")
        features = targets, targets.width, _gather_rows(sources), sources.width
        arguments = *rows, head_count, width, tile_count, *features, out
        return self.add_launch(
            spmm.compute_edge_dots, out, *arguments, vector_sizes=vector_sizes, part_count=None
        )

    def sum_gated(
        self, key: Buffer, query: Buffer, value: Buffer, weight: Buffer | None, is_transposed: bool
    ) -> list[Buffer]:
        """`Backend.gated_spmm`."""
        index = Index(False, is_transposed)
        factors, *outputs = (Buffer("nodes", key.width, key.dtype) for _ in range(3))
        factoring: tuple[Argument, ...] = None, None
        if self.capacities["edges"] >= _MIN_FACTORED_DEGREE * self.capacities["nodes"]:
            # Two float32 zeros are the one int64 flag.
            overflows = self.copy_run(None, Buffer(None, 2, torch.float32), Run(0, 0, 0, 2))
            entry_count = count_rows(query, query.width)
            self.add_launch(spmm.factor_queries, factors, query, entry_count, factors, overflows)
            factoring = _gather_rows(factors), overflows
        rows = *index.get_chunk(), _CHUNK_NODES, *self._sort_weights(weight, key.dtype, index)
        arguments = key.width, *factoring, key, _gather_rows(query), _gather_rows(value), *outputs
        self.add_launch(spmm.sum_gated, outputs[0], *rows, *arguments, outputs=outputs)
        return outputs

    def normalize_scores(
        self,
        terms: Sequence[Buffer],
        negative_slope: float,
        result: Buffer | None = None,
        grad_output: Buffer | None = None,
    ) -> Buffer:
        """`run_softmax`."""
        out = Buffer("edges", terms[0].width, terms[0].dtype)
        rows = *_EDGES.get_chunk(), _EDGES.get_array("permutation"), _CHUNK_NODES
        scores = out.width, _gather_rows(terms[0]), terms[1], True, float(negative_slope)
        weights = self._sort_weights(None, out.dtype, _EDGES)
        arguments = *rows, *weights, *scores, result, grad_output, result is not None, out
        sizes = softmax.get_vector_sizes(out.width)
        return self.add_launch(
            softmax.normalize_rows, out, *arguments, vector_sizes=sizes, part_count=None
        )
