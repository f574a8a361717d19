"""GINE's sum, which has a ReLU on each edge, and its gradient."""

from torch import Tensor

from manifoldnn.kernels.csr import CsrIndex
from manifoldnn.kernels.memory import allocate_like
from manifoldnn.kernels.numba_backend.edge_terms import (
    EdgeTerm,
    add_edge_term,
    add_matrix_gradient,
    count_parts,
)
from manifoldnn.kernels.numba_backend.launch import Floats, Int32s, Int64s, Kernel, jit_inline
from manifoldnn.kernels.numba_backend.simd import (
    Vector,
    clamp_min,
    compare_unequal,
    create_zeros,
    load_masked,
    offset_pointer,
    prefetch_range,
    store_vector,
    widen_vector,
)
from manifoldnn.kernels.numba_backend.spmm import (
    LOOKAHEAD,
    RUN_LENGTH,
    UNIT_WEIGHTS,
    partition_rows,
)

type EdgeArrays = tuple[Int32s, Int32s, int, Floats, int]
"""Columns, permutation, the last edge's index, weights and their stride."""


@jit_inline
def _sum_tile(
    edges: EdgeArrays,
    bounds: tuple[int, int, int, int],
    arrays: tuple[Floats, EdgeTerm, Floats, Floats, bool],
    column: int,
    count: int,
    zero: Vector,
) -> int:
    """Compute `count` columns of one row of the sum, or of its gradient, and return `count`."""
    columns, permutation, last_edge, weights, weight_stride = edges
    begin, end, row, width = bounds
    x, edge_term, grad_output, out, is_backward = arrays
    edge_attr, attr_width, _, _, _ = edge_term
    gathered, total = grad_output if is_backward else x, widen_vector(zero)
    for first in range(begin, end, RUN_LENGTH):
        run = zero
        for edge in range(first, min(first + RUN_LENGTH, end)):
            prefetch_index = min(edge + LOOKAHEAD, last_edge)
            prefetch_range(gathered, columns[prefetch_index] * width + column, count)
            prefetch_range(edge_attr, permutation[prefetch_index] * attr_width, attr_width)
            neighbor = columns[edge] * width + column
            hidden = load_masked(x, row * width + column if is_backward else neighbor, count, zero)
            term = clamp_min(
                add_edge_term(hidden, edge_term, permutation[edge], column, count), 0.0
            )
            if is_backward:
                term = compare_unequal(term, zero) * load_masked(grad_output, neighbor, count, zero)
            term = term * weights[edge * weight_stride]
            run = run + term
            if is_backward:
                add_matrix_gradient(term, edge_term, permutation[edge], column, count)
        total = total + widen_vector(run)
    store_vector(out, row * width + column, count, total)
    return count


@Kernel
def sum_rectified(
    part: int,
    part_count: int,
    row_pointers: Int64s,
    columns: Int32s,
    permutation: Int32s,
    row_count: int,
    weights: Floats,
    weight_stride: int,
    edge_attr: Floats,
    attr_width: int,
    width: int,
    x: Floats,
    matrix: Floats,
    is_backward: int,
    grad_output: Floats,
    grad_matrices: Floats,
    out: Floats,
) -> None:
    """The sum; or over the reversed edges, the gradient of x and one of `matrix` per part."""
    last_edge = row_pointers[row_count] - 1
    edges = columns, permutation, last_edge, weights, weight_stride
    grad_matrix = offset_pointer(grad_matrices, part * attr_width * width)
    edge_term = edge_attr, attr_width, matrix, grad_matrix, width
    arrays = x, edge_term, grad_output, out, is_backward > 0
    for row in range(*partition_rows(row_pointers, row_count, part, part_count)):
        bounds, column = (row_pointers[row], row_pointers[row + 1], row, width), 0
        while column + 64 <= width:
            column += _sum_tile(edges, bounds, arrays, column, 64, create_zeros(out, 64))
        while column < width:
            count = min(width - column, 16)
            column += _sum_tile(edges, bounds, arrays, column, count, create_zeros(out, 16))


def compute_relu_sums(
    csr: CsrIndex,
    weight: Tensor | None,
    edge_attr: Tensor,
    x: Tensor,
    matrix: Tensor,
    grad_output: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`RectifiedKernels.relu_spmm`."""
    part_count, is_backward = count_parts(csr), grad_output is not None
    out = allocate_like(x, csr.row_count, x.size(1))
    grad_matrices = x.new_zeros(part_count if is_backward else 0, *matrix.shape)
    sum_rectified(
        x.dtype,
        part_count,
        csr.row_pointers,
        csr.column_indices,
        csr.permutation,
        csr.row_count,
        UNIT_WEIGHTS[x.dtype] if weight is None else weight.contiguous(),
        weight is not None,
        edge_attr.contiguous(),
        *matrix.shape,
        x.contiguous(),
        matrix.contiguous(),
        is_backward,
        None if grad_output is None else grad_output.contiguous(),
        grad_matrices,
        out,
    )
    return out, grad_matrices.sum(0)
