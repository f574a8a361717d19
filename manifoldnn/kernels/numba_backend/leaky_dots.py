"""GATv2's scores, which have a leaky ReLU on each edge, and their gradient."""

from collections.abc import Sequence

from torch import Tensor

from manifoldnn.kernels.csr import CsrIndex
from manifoldnn.kernels.memory import allocate_like, round_up_to_power_of_two
from manifoldnn.kernels.numba_backend.edge_terms import (
    add_edge_term,
    add_matrix_gradient,
    count_parts,
)
from manifoldnn.kernels.numba_backend.launch import Floats, Int32s, Int64s, Kernel
from manifoldnn.kernels.numba_backend.simd import (
    Vector,
    clamp_max,
    clamp_min,
    compare_unequal,
    get_vector_size,
    load_masked,
    offset_pointer,
    prefetch_range,
    store_vector,
    sum_vector,
    widen_vector,
)
from manifoldnn.kernels.numba_backend.spmm import LOOKAHEAD, partition_rows
from manifoldnn.kernels.numba_backend.threads import get_part_count


@Kernel
def compute_leaky_dots(
    part: int,
    part_count: int,
    row_pointers: Int64s,
    columns: Int32s,
    permutation: Int32s,
    row_count: int,
    head_count: int,
    width: int,
    row_features: Floats,
    column_features: Floats,
    edge_attr: Floats,
    attr_width: int,
    matrix: Floats,
    vectors: Floats,
    negative_slope: float,
    out: Floats,
    zero: Vector,
) -> None:
    """`RectifiedKernels.leaky_sddmm`."""
    size, stride, last_edge = get_vector_size(zero), head_count * width, row_pointers[row_count] - 1
    edge_term = edge_attr, attr_width, matrix, matrix, stride
    for row in range(*partition_rows(row_pointers, row_count, part, part_count)):
        for edge in range(row_pointers[row], row_pointers[row + 1]):
            prefetch_index = min(edge + LOOKAHEAD, last_edge)
            prefetch_range(column_features, columns[prefetch_index] * stride, stride)
            prefetch_range(edge_attr, permutation[prefetch_index] * attr_width, attr_width)
            prefetch_range(out, permutation[prefetch_index] * head_count, 1)
            index, neighbor_start = permutation[edge], columns[edge] * stride
            for head in range(head_count):
                products, end = zero, (head + 1) * width
                for column in range(head * width, end, size):
                    count, neighbor = end - column, neighbor_start + column
                    hidden = load_masked(row_features, row * stride + column, count, zero)
                    hidden = hidden + load_masked(column_features, neighbor, count, zero)
                    hidden = add_edge_term(hidden, edge_term, index, column, count)
                    hidden = clamp_min(hidden, 0.0) + clamp_max(hidden, 0.0) * negative_slope
                    products = products + hidden * load_masked(vectors, column, count, zero)
                out[index * head_count + head] = sum_vector(products)


@Kernel
def sum_leaky_slopes(
    part: int,
    part_count: int,
    row_pointers: Int64s,
    columns: Int32s,
    permutation: Int32s,
    row_count: int,
    head_count: int,
    width: int,
    row_features: Floats,
    column_features: Floats,
    edge_attr: Floats,
    attr_width: int,
    matrix: Floats,
    weights: Floats,
    negative_slope: float,
    needs_grad_matrix: int,
    grad_matrices: Floats,
    out: Floats,
    zero: Vector,
) -> None:
    """`RectifiedKernels.sum_leaky_slopes`, with one gradient of `matrix` per part."""
    size, stride, last_edge = get_vector_size(zero), head_count * width, row_pointers[row_count] - 1
    grad_matrix = offset_pointer(grad_matrices, part * attr_width * stride)
    edge_term = edge_attr, attr_width, matrix, grad_matrix, stride
    for row in range(*partition_rows(row_pointers, row_count, part, part_count)):
        for head in range(head_count):
            end = (head + 1) * width
            for column in range(head * width, end, size):
                count, total = min(end - column, size), widen_vector(zero)
                row_vector = load_masked(row_features, row * stride + column, count, zero)
                for edge in range(row_pointers[row], row_pointers[row + 1]):
                    prefetch_index, index = min(edge + LOOKAHEAD, last_edge), permutation[edge]
                    prefetch_range(
                        column_features, columns[prefetch_index] * stride + column, count
                    )
                    prefetch_range(weights, permutation[prefetch_index] * head_count, 1)
                    prefetch_range(edge_attr, permutation[prefetch_index] * attr_width, attr_width)
                    neighbor = columns[edge] * stride + column
                    hidden = row_vector + load_masked(column_features, neighbor, count, zero)
                    hidden = add_edge_term(hidden, edge_term, index, column, count)
                    is_positive = compare_unequal(clamp_min(hidden, 0.0), zero)
                    slopes = is_positive * (1 - negative_slope) + negative_slope
                    term = slopes * weights[index * head_count + head]
                    total = total + widen_vector(term)
                    if needs_grad_matrix:
                        add_matrix_gradient(term, edge_term, index, column, count)
                store_vector(out, row * stride + column, count, total)


def _get_vector_sizes(x: Tensor) -> tuple[int]:
    return (min(round_up_to_power_of_two(x.size(-1)), 64),)


def _get_leaky_arguments(csr: CsrIndex, terms: Sequence[Tensor]) -> tuple[Tensor | int, ...]:
    rows, columns, edge_attr, matrix = (x.contiguous() for x in terms)
    index = csr.row_pointers, csr.column_indices, csr.permutation, csr.row_count
    return *index, *rows.shape[1:], rows, columns, edge_attr, len(matrix), matrix


def compute_scores(
    csr: CsrIndex, terms: Sequence[Tensor], vectors: Tensor, negative_slope: float
) -> Tensor:
    """Launch `compute_leaky_dots`."""
    out = allocate_like(vectors, csr.edge_count, len(vectors))
    part_count = get_part_count(csr.edge_count * vectors.numel())
    inputs = *_get_leaky_arguments(csr, terms), vectors.contiguous(), negative_slope
    compute_leaky_dots(out.dtype, part_count, *inputs, out, vector_sizes=_get_vector_sizes(vectors))
    return out


def compute_slope_sums(
    csr: CsrIndex,
    terms: Sequence[Tensor],
    weight: Tensor,
    negative_slope: float,
    needs_grad_matrix: bool,
) -> tuple[Tensor, Tensor]:
    """Launch `sum_leaky_slopes`."""
    out, part_count = allocate_like(weight, *terms[0].shape), count_parts(csr)
    grad_matrices = out.new_zeros(part_count * needs_grad_matrix, *terms[3].shape)
    inputs = *_get_leaky_arguments(csr, terms), weight.contiguous(), negative_slope
    sum_leaky_slopes(
        out.dtype,
        part_count,
        *inputs,
        needs_grad_matrix,
        grad_matrices,
        out,
        vector_sizes=_get_vector_sizes(out),
    )
    return out, grad_matrices.sum(0)
