"""The loops of a `PairFormula`, with their autograd."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from manifoldnn.kernels.expression import differentiate_outputs
from manifoldnn.kernels.kernel_backend import (
    compute_differentiable_gradients,
    needs_differentiable_backward,
)
from manifoldnn.kernels.memory import allocate_like
from manifoldnn.kernels.numba_backend.block_values import BLOCK_ROWS
from manifoldnn.kernels.numba_backend.formula import compile_formula
from manifoldnn.kernels.numba_backend.launch import (
    Float64s,
    Floats,
    Int64s,
    Kernel,
    call_address,
    jit_inline,
    partition_range,
)
from manifoldnn.kernels.numba_backend.simd import (
    Vector,
    create_zeros,
    load_masked,
    offset_pointer,
    prefetch_range,
    select_value,
    store_vector,
    sum_vector,
    widen_vector,
)
from manifoldnn.kernels.numba_backend.threads import get_part_count
from manifoldnn.kernels.pair_formula import Pair, PairFormula
from manifoldnn.kernels.reference import Backend

_VECTOR_SIZE = 16
_LOOKAHEAD = 4
_VALUES = (*Pair._fields, "value")
_FIELDS = (*_VALUES, *(f"grad_{name}" for name in _VALUES), "coefficient", "is_swapped")
# The offset of each field in a block. Its gradient is `_GRAD` further on.
_NORM, _STEP_DOT, _RESIDUAL, _C, _VALUE, _GRAD = range(0, 6 * BLOCK_ROWS, BLOCK_ROWS)
_COEFFICIENT, _IS_SWAPPED, _BLOCK_SIZE = range(2 * _GRAD, 2 * _GRAD + 3 * BLOCK_ROWS, BLOCK_ROWS)


@cache
def _get_address(formula: PairFormula, is_backward: bool) -> int:
    outputs = (
        differentiate_outputs(formula.outputs, Pair._fields) if is_backward else formula.outputs
    )
    return compile_formula(outputs, _FIELDS, frozenset({"c"}))


@jit_inline
def _load_wide(x: Floats, index: int, end: int) -> Vector:
    return widen_vector(load_masked(x, index, end - index, create_zeros(x, _VECTOR_SIZE)))


type Operand = tuple[Floats, Int64s, int]
"""A matrix, the index of its row in each pair, and whether that index exists."""


@jit_inline
def _get_row(operand: Operand, pair: int) -> int:
    return operand[1][pair] if operand[2] else pair


@jit_inline
def _decompose_pair(
    x: Floats, y: Floats, stride: int, head_count: int, min_norm: float, fields: Float64s
) -> None:
    """Write the `Pair` of two rows to `fields`, which points to its entry in a block."""
    x_squares = y_squares = x_dots = y_dots = squares = widen_vector(create_zeros(x, _VECTOR_SIZE))
    for column in range(head_count, stride, _VECTOR_SIZE):
        a, b = _load_wide(x, column, stride), _load_wide(y, column, stride)
        x_squares, y_squares = x_squares + a * a, y_squares + b * b
        x_dots, y_dots = x_dots + a * (b - a), y_dots - b * (b - a)
    x_norm, y_norm = sum_vector(x_squares), sum_vector(y_squares)
    is_swapped = x_norm > y_norm
    norm = min(x_norm, y_norm)
    step_dot = select_value(is_swapped, sum_vector(y_dots), sum_vector(x_dots))
    coefficient = select_value(norm < min_norm, 0.0, step_dot / norm)
    base, other = (y, x) if is_swapped else (x, y)
    for column in range(head_count, stride, _VECTOR_SIZE):
        a = _load_wide(base, column, stride)
        residual = _load_wide(other, column, stride) - a - a * coefficient
        squares = squares + residual * residual
    fields[_NORM], fields[_STEP_DOT], fields[_RESIDUAL] = norm, step_dot, sum_vector(squares)
    fields[_COEFFICIENT], fields[_IS_SWAPPED] = coefficient, is_swapped


@jit_inline
def _add_gradients(
    base: Floats,
    other: Floats,
    grad_base: Floats,
    grad_other: Floats,
    stride: int,
    head_count: int,
    fields: Float64s,
) -> None:
    """Add one pair's gradients to its two rows. `fields` points to the pair's entry in a block."""
    coefficient, grad_dot = fields[_COEFFICIENT], fields[_GRAD + _STEP_DOT]
    grad_norm, grad_residual = 2 * fields[_GRAD + _NORM], 2 * fields[_GRAD + _RESIDUAL]
    for column in range(head_count, stride, _VECTOR_SIZE):
        a, count = _load_wide(base, column, stride), stride - column
        step = _load_wide(other, column, stride) - a
        grad_step = (step - a * coefficient) * grad_residual
        vector = a * grad_norm + (step - a) * grad_dot - grad_step * (1 + coefficient)
        store_vector(grad_base, column, count, vector + _load_wide(grad_base, column, stride))
        vector = a * grad_dot + grad_step
        store_vector(grad_other, column, count, vector + _load_wide(grad_other, column, stride))


@Kernel
def map_pairs(
    part: int,
    part_count: int,
    x: Floats,
    y: Floats,
    index: Int64s,
    has_index: int,
    pair_count: int,
    stride: int,
    head_count: int,
    threshold: float,
    c: float,
    address: int,
    blocks: Float64s,
    values: Floats,
    is_backward: int,
    grad_x: Floats,
    grad_x_stride: int,
    grad_y: Floats,
    grad_y_stride: int,
    grad_c: Float64s,
) -> None:
    """Write `values`, or if `is_backward` read their gradient there and add to the other three."""
    left, right = (x, index, has_index), (y, offset_pointer(index, pair_count), has_index)
    block, c_total = offset_pointer(blocks, part * _BLOCK_SIZE), 0.0
    block[_C] = c
    first_pair, end_pair = partition_range(pair_count, part, part_count)
    for low in range(first_pair, end_pair, BLOCK_ROWS):
        count = min(BLOCK_ROWS, end_pair - low)
        for pair in range(low, low + count):
            i, j = _get_row(left, pair) * stride, _get_row(right, pair) * stride
            prefetched = min(pair + _LOOKAHEAD, end_pair - 1)
            prefetch_range(x, _get_row(left, prefetched) * stride, stride + 15)
            prefetch_range(y, _get_row(right, prefetched) * stride, stride + 15)
            prefetch_range(grad_x, part * grad_x_stride + i, (stride + 15) * is_backward)
            prefetch_range(grad_y, part * grad_y_stride + j, (stride + 15) * is_backward)
            rows = offset_pointer(x, i), offset_pointer(y, j)
            _decompose_pair(
                *rows, stride, head_count, threshold / abs(c), offset_pointer(block, pair - low)
            )
        for row in range(count * is_backward):
            block[_GRAD + _VALUE + row] = values[low + row]
        call_address(address, (block,))
        for row in range(count):
            if not is_backward:
                values[low + row] = block[_VALUE + row]
                continue
            c_total += block[_GRAD + _C + row]
            i, j = _get_row(left, low + row) * stride, _get_row(right, low + row) * stride
            a, grad_a = offset_pointer(x, i), offset_pointer(grad_x, part * grad_x_stride + i)
            b, grad_b = offset_pointer(y, j), offset_pointer(grad_y, part * grad_y_stride + j)
            ordered = (b, a, grad_b, grad_a) if block[_IS_SWAPPED + row] else (a, b, grad_a, grad_b)
            _add_gradients(*ordered, stride, head_count, offset_pointer(block, row))
    if is_backward:
        grad_c[part] = c_total


def _launch_kernel(
    formula: PairFormula,
    inputs: tuple[Any, ...],
    values: Tensor,
    part_count: int,
    gradients: tuple[Any, ...] | None,
) -> None:
    x, y, c, index = inputs
    map_pairs(
        x.dtype,
        part_count,
        x.contiguous(),
        y.contiguous(),
        None if index is None else index.contiguous(),
        index is not None,
        values.numel(),
        x.size(-1),
        formula.head_count,
        formula.threshold,
        c.item(),
        _get_address(formula, gradients is not None),
        x.new_zeros(part_count * _BLOCK_SIZE, dtype=torch.float64),
        values,
        gradients is not None,
        *(gradients or (None, 0, None, 0, None)),
    )


class PairMap(torch.autograd.Function):
    """`Backend.map_pairs` for nonempty rows of one working dtype: indexed, or of one shape."""

    @staticmethod
    def forward(ctx: Any, formula: PairFormula, *inputs: Any) -> Tensor:
        x, _, _, index = inputs
        ctx.formula, values = formula, x.new_empty(x.shape[:-1] if index is None else index.size(1))
        ctx.save_for_backward(*inputs)
        _launch_kernel(
            formula, inputs, values, get_part_count(values.numel() * (x.size(-1) + 64)), None
        )
        return values

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        formula, (x, y, c, index) = ctx.formula, ctx.saved_tensors
        if needs_differentiable_backward(grad_output):
            gradients = compute_differentiable_gradients(
                lambda x, y, c: Backend().map_pairs(formula, x, y, c, index), (x, y, c), grad_output
            )
            return None, *gradients, None
        part_count, copy_count = get_part_count(grad_output.numel() * (x.size(-1) + 64)), 1
        if index is not None:
            # Any part may add to any row, so each has its own copy, if there are enough pairs.
            part_count = copy_count = max(
                1, min(part_count, 2 * index.size(1) // (len(x) + len(y)))
            )
        grad_x, grad_y = (allocate_like(rows, copy_count, *rows.shape).zero_() for rows in (x, y))
        strides = [rows.numel() if copy_count > 1 else 0 for rows in (x, y)]
        grad_c = x.new_empty(part_count, dtype=torch.float64)
        outputs = grad_x, strides[0], grad_y, strides[1], grad_c
        _launch_kernel(formula, (x, y, c, index), grad_output.contiguous(), part_count, outputs)
        grad_x, grad_y = (
            copies[0] if copy_count == 1 else copies.sum(0) for copies in (grad_x, grad_y)
        )
        return None, grad_x, grad_y, grad_c.sum() if ctx.needs_input_grad[3] else None, None
