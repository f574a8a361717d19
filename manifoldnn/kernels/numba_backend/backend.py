"""The numba implementation of the `Backend` protocol: it allocates, and launches the loops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from manifoldnn.kernels.csr import CsrIndex
from manifoldnn.kernels.kernel_backend import KernelBackend
from manifoldnn.kernels.memory import MIN_POOLED_ENTRIES, allocate_like, move_to_huge_pages
from manifoldnn.kernels.numba_backend import (
    copying,
    dense,
    edge_lists,
    leaky_dots,
    maximum,
    nonzero,
    relu_sum,
    softmax,
    spmm,
)
from manifoldnn.kernels.numba_backend.dropout import Dropout
from manifoldnn.kernels.numba_backend.launch import WORKING_DTYPES
from manifoldnn.kernels.numba_backend.pair_map import PairMap
from manifoldnn.kernels.numba_backend.replay.plan import ReplayPlan
from manifoldnn.kernels.numba_backend.rows import launcher
from manifoldnn.kernels.numba_backend.sorting import sort_csr
from manifoldnn.kernels.numba_backend.threads import get_part_count
from manifoldnn.kernels.pair_formula import PairFormula
from manifoldnn.kernels.reference import Nonzeros, get_working_dtype
from manifoldnn.kernels.row_program import RowCall, RowInputs, RowProgram, Stage

_CLIP = RowProgram(
    [Stage(lambda row: (row.head, row.c * row.squared_norm.clamp_min(row.c * row.c).rsqrt(), 0))],
    reads_head=False,
    writes_head=False,
)


def _to_rows(x: Tensor) -> tuple[Tensor, int]:
    """Return `[nodes, C]` or `[nodes, H, C]` with each node contiguous, and the nodes' stride."""
    strides = x.stride()
    if strides[-1] == 1 and (len(strides) == 2 or x.size(1) == 1 or strides[1] == x.size(2)):
        return x, strides[0]
    return x.contiguous(), x.shape[1:].numel()


def _is_large(x: Tensor) -> bool:
    """Return whether a dense kernel can take `x`, and would be faster than torch's."""
    return x.numel() >= MIN_POOLED_ENTRIES and x.dtype in WORKING_DTYPES and x.is_cpu


def _prepare_gather(csr: CsrIndex, x: Tensor) -> Tensor:
    return move_to_huge_pages(x) if csr.edge_count > spmm.MIN_HUGE_PAGE_DEGREE * x.size(0) else x


class NumbaBackend(KernelBackend):
    """The CPU backend."""

    can_read_values = can_index_pairs = has_rectified_kernels = replays_tapes = True
    plan_tape = staticmethod(ReplayPlan)
    find_node_bounds = staticmethod(edge_lists.find_node_bounds)
    sort_csr = staticmethod(sort_csr)
    compute_mean_weights = staticmethod(edge_lists.compute_mean_weights)
    row_map_forward = staticmethod(launcher.run_forward)
    row_map_backward = staticmethod(launcher.run_backward)
    relu_spmm = staticmethod(relu_sum.compute_relu_sums)
    leaky_sddmm = staticmethod(leaky_dots.compute_scores)
    sum_leaky_slopes = staticmethod(leaky_dots.compute_slope_sums)
    max_spmm = staticmethod(maximum.compute_maxima)
    sum_matches = staticmethod(maximum.compute_matching_sums)
    softmax_forward = softmax_backward = staticmethod(softmax.run_softmax)

    def supports_device(self, x: Tensor) -> bool:
        return x.is_cpu

    def sort_weights(self, csr: CsrIndex, weight: Tensor) -> Tensor:
        if not _is_large(weight):
            return super().sort_weights(csr, weight)
        out, is_float64 = allocate_like(weight, *weight.shape), weight.dtype is torch.float64
        rows = csr.permutation, csr.edge_count, weight.shape[1:].numel()
        operands = weight.contiguous(), is_float64, out, is_float64
        copying.select_rows(torch.float32, get_part_count(out.numel()), *rows, *operands)
        return out

    def spmm(self, csr: CsrIndex, weight: Tensor | None, x: Tensor) -> Tensor:
        shape, dtype, x = x.shape, x.dtype, _prepare_gather(csr, x)
        head_count, width, entry_count = shape[1] if len(shape) == 3 else 1, shape[-1], x.numel()
        x, stride = _to_rows(x)
        band_count = spmm.count_bands(csr.row_count, csr.edge_count, entry_count)
        out = allocate_like(x, csr.row_count, *shape[1:])
        tile_count, vector_sizes = spmm.plan_tiles(width, dtype.itemsize)
        spmm.sum_weighted(
            dtype,
            get_part_count((csr.edge_count + csr.row_count) * (head_count * width + 16)),
            csr.row_pointers,
            csr.column_indices,
            csr.row_count,
            spmm.UNIT_WEIGHTS[dtype] if weight is None else weight.contiguous(),
            0 if weight is None else head_count,
            x,
            stride,
            head_count,
            width,
            tile_count,
            band_count,
            # Prefetching only delays reads from a table, or a band, that is in the cache.
            band_count == 1 and entry_count > spmm.CACHED_ENTRIES,
            None,
            out,
            vector_sizes=vector_sizes,
        )
        return out

    def gated_spmm(
        self, csr: CsrIndex, weight: Tensor | None, key: Tensor, query: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        dtype, width, query = key.dtype, key.size(1), query.contiguous()
        factors, overflows = (
            allocate_like(query, *query.shape),
            query.new_zeros(1, dtype=torch.int64),
        )
        spmm.factor_queries(
            dtype, get_part_count(4 * query.numel()), query, query.numel(), factors, overflows
        )
        results = allocate_like(key, *key.shape), allocate_like(key, *key.shape)
        spmm.sum_gated(
            dtype,
            get_part_count(2 * (csr.edge_count + csr.row_count) * (width + 16)),
            csr.row_pointers,
            csr.column_indices,
            csr.row_count,
            spmm.UNIT_WEIGHTS[dtype] if weight is None else weight.contiguous(),
            weight is not None,
            width,
            factors,
            overflows,
            key.contiguous(),
            query,
            _prepare_gather(csr, value).contiguous(),
            *results,
        )
        return results

    def sddmm(self, csr: CsrIndex, row_features: Tensor, column_features: Tensor) -> Tensor:
        shape = row_features.shape
        out = row_features.new_empty(csr.edge_count, *shape[1:-1])
        if shape[-1] == 0:
            return out.zero_()
        tile_count, vector_sizes = spmm.plan_tiles(shape[-1], out.element_size())
        spmm.compute_edge_dots(
            out.dtype,
            get_part_count(out.numel() * (shape[-1] + 16)),
            csr.row_pointers,
            csr.column_indices,
            csr.row_count,
            csr.permutation,
            shape[1:-1].numel(),
            shape[-1],
            tile_count,
            *_to_rows(row_features),
            *_to_rows(column_features),
            out,
            vector_sizes=vector_sizes,
        )
        return out

    def map_pairs(
        self, formula: PairFormula, x: Tensor, y: Tensor, c: Tensor, index: Tensor | None = None
    ) -> Tensor:
        dtype = torch.result_type(x, y)
        if not (x.numel() and y.numel() and y.is_cpu and x.size(-1) == y.size(-1) and c.dim() == 0):
            return super().map_pairs(formula, x, y, c, index)
        x, y = x.to(get_working_dtype(dtype)), y.to(get_working_dtype(dtype))
        if index is None and x.shape != y.shape:
            x, y = torch.broadcast_tensors(x, y)
        return PairMap.apply(formula, x, y, c, index).to(dtype)

    is_tall = staticmethod(_is_large)
    multiply_matrix = staticmethod(dense.multiply_matrix)
    multiply_transposed = staticmethod(dense.multiply_transposed)

    def concatenate_columns(self, parts: Sequence[Tensor]) -> Tensor:
        kinds = {(x.dtype, x.device, x.shape[:-1]) for x in parts}
        if not _is_large(parts[0]) or len(kinds) > 1:
            return super().concatenate_columns(parts)
        return dense.Concatenate.apply(*parts)

    def split_columns(self, x: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
        if not _is_large(x):
            return super().split_columns(x, widths)
        return dense.Split.apply(x, widths)

    def transpose_matrix(self, x: Tensor) -> Tensor:
        is_large = x.numel() >= MIN_POOLED_ENTRIES // 2 and min(x.shape) >= 8
        return (
            dense.Transpose.apply(x)
            if is_large and x.dtype in WORKING_DTYPES
            else super().transpose_matrix(x)
        )

    def apply_dropout(self, x: Tensor, probability: float) -> Tensor:
        if _is_large(x) and 0 < probability < 1:
            seed = int(x.new_empty((), dtype=torch.int64).random_())
            return Dropout.apply(x, probability, seed)
        # torch's CPU sampler draws 64 bits per entry. This draws 16, which rounds the probability.
        threshold = round(probability * 2**16)
        if not 0 < threshold < 2**16:
            return super().apply_dropout(x, probability)
        words = x.new_empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        is_kept = words.view(torch.int16)[: x.numel()].view(x.shape) >= threshold - 2**15
        return x * is_kept.to(x.dtype).mul_(2**16 / (2**16 - threshold))

    def clip_row_norms(self, x: Tensor, max_norm: Tensor) -> Tensor:
        if not _is_large(x):
            return super().clip_row_norms(x, max_norm)
        return self.map_rows(RowCall(_CLIP, x.dtype), RowInputs(x, None, None, max_norm))[0]

    def multiply_entries(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.mul(x, y, out=allocate_like(x, *x.shape))

    def find_nonzeros(self, x: Tensor, previous: Nonzeros | None) -> Nonzeros | None:
        return nonzero.find_nonzeros(x, previous) if x.dtype in WORKING_DTYPES else None
