"""The softmax over each row's edges, and its gradient."""

import math

from torch import Tensor

from manifoldnn.kernels.memory import allocate_like, round_up_to_power_of_two
from manifoldnn.kernels.numba_backend.launch import Floats, Int32s, Int64s, Kernel
from manifoldnn.kernels.numba_backend.simd import (
    Vector,
    clamp_min,
    exp_negative,
    get_exponent_limit,
    get_vector_size,
    load_masked,
    mask_nonpositive,
    narrow_vector,
    prefetch_range,
    store_vector,
    widen_vector,
)
from manifoldnn.kernels.numba_backend.spmm import LOOKAHEAD, UNIT_WEIGHTS, partition_rows
from manifoldnn.kernels.numba_backend.threads import get_part_count
from manifoldnn.kernels.reference import EdgeSoftmax

_MAX_VECTOR_SIZE = 8


def get_vector_sizes(head_count: int) -> tuple[int]:
    """Return the `vector_sizes` of `normalize_rows`, whose vectors have one lane per head."""
    return (min(round_up_to_power_of_two(head_count), _MAX_VECTOR_SIZE),)


@Kernel
def normalize_rows(
    part: int,
    part_count: int,
    row_pointers: Int64s,
    columns: Int32s,
    permutation: Int32s,
    row_count: int,
    weights: Floats,
    weight_stride: int,
    head_count: int,
    terms: Floats,
    row_terms: Floats,
    is_additive: int,
    negative_slope: float,
    result: Floats,
    grad_output: Floats,
    is_backward: int,
    out: Floats,
    zero: Vector,
) -> None:
    """Write the softmax, or if `is_backward` the gradient of each edge's sum of terms."""
    last_edge, size, one = row_pointers[row_count] - 1, get_vector_size(zero), zero + 1.0
    for row in range(*partition_rows(row_pointers, row_count, part, part_count)):
        begin, end = row_pointers[row], row_pointers[row + 1]
        for head in range(0, head_count, size):
            count = min(head_count - head, size)
            row_term = load_masked(row_terms, row * head_count + head, count * is_additive, zero)
            maximum, total = zero - math.inf, widen_vector(zero)
            for edge in range(begin, end):
                index = permutation[edge] * head_count + head
                prefetch_edge = permutation[min(edge + 2 * LOOKAHEAD, last_edge)]
                prefetch_index = prefetch_edge * head_count
                prefetch_range(out, prefetch_index, 1)
                term_index = columns[edge] * head_count + head if is_additive else index
                score = load_masked(terms, term_index, count, zero) + row_term
                is_positive = mask_nonpositive(one, score)
                slope = is_positive + (one - is_positive) * negative_slope
                if is_backward:
                    prefetch_range(result, prefetch_index, 1)
                    prefetch_range(grad_output, prefetch_index, 1)
                    probability = load_masked(result, index, count, zero)
                    store_vector(out, index, count, probability * slope)
                    gradient = load_masked(grad_output, index, count, zero)
                    total = total + widen_vector(probability * gradient)
                else:
                    store_vector(out, index, count, score * slope)
                    prefetch_range(weights, prefetch_edge * weight_stride, 1)
                    if weights[permutation[edge] * weight_stride] > 0:
                        maximum = clamp_min(maximum, score * slope)
            for edge in range(begin, end):
                index = permutation[edge] * head_count + head
                value = load_masked(out, index, count, zero)
                if is_backward:
                    gradient = load_masked(grad_output, index, count, zero)
                    value = value * narrow_vector(widen_vector(gradient) - total, zero)
                else:
                    # `exp_negative` clamps its argument, but a score of -inf must weigh zero.
                    margin = value - maximum + get_exponent_limit(zero)
                    value = mask_nonpositive(exp_negative(maximum - value), margin)
                    weight = weights[permutation[edge] * weight_stride]
                    value = value * weight if weight > 0 else zero
                    total = total + widen_vector(value)
                store_vector(out, index, count, value)
            scale = mask_nonpositive(widen_vector(one) / total, total)
            for edge in range(begin, begin if is_backward else end):
                index = permutation[edge] * head_count + head
                value = load_masked(out, index, count, zero)
                store_vector(out, index, count, widen_vector(value) * scale)


def run_softmax(
    softmax: EdgeSoftmax,
    terms: tuple[Tensor, ...],
    result: Tensor | None = None,
    grad_output: Tensor | None = None,
) -> Tensor:
    """`KernelBackend.softmax_forward`, or with the last two arguments `softmax_backward`."""
    matrix, weight, negative_slope, _ = softmax
    csr, shape = matrix.get_csr(), terms[0].shape[1:]
    out = allocate_like(terms[0], csr.edge_count, *shape)
    normalize_rows(
        out.dtype,
        get_part_count(16 * out.numel()),
        csr.row_pointers,
        csr.column_indices,
        csr.permutation,
        csr.row_count,
        UNIT_WEIGHTS[out.dtype] if weight is None else weight.contiguous(),
        weight is not None,
        shape.numel(),
        terms[0].contiguous(),
        terms[-1].contiguous(),
        len(terms) == 2,
        negative_slope,
        None if result is None else result.contiguous(),
        grad_output,
        grad_output is not None,
        out,
        vector_sizes=get_vector_sizes(shape.numel()),
    )
    return out
