"""The kernel of a `PairFormula`, with its autograd."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from manifoldnn.kernels.kernel_backend import (
    compute_differentiable_gradients,
    needs_differentiable_backward,
)
from manifoldnn.kernels.pair_formula import PairFormula
from manifoldnn.kernels.reference import Backend
from manifoldnn.kernels.triton_backend.formula import compute_dots, get_pair_functions
from manifoldnn.kernels.triton_backend.launch import Kernel, get_columns, get_rows
from manifoldnn.kernels.triton_backend.row_map import (
    bind_constant,
    get_row_tile,
    load_constant,
    load_rows,
    store_rows,
)


def _map_pairs(
    x, y, c_pointer, values, grad_x, grad_y, grad_c,
    c_value: tl.float64, threshold: tl.float64, row_count: tl.int64,
    WIDTH: tl.constexpr, FORMULA: tl.constexpr, HEAD: tl.constexpr,
    VECTOR_COUNT: tl.constexpr, TILE_ROWS: tl.constexpr, VECTOR_SIZE: tl.constexpr,
):  # fmt: skip
    """Write `values`, or if `grad_x` is given, read their gradient there and write the others."""
    rows, columns = get_rows(tl.program_id(0), TILE_ROWS), get_columns(VECTOR_COUNT, VECTOR_SIZE)
    is_row, c = rows < row_count, load_constant(c_pointer, c_value, rows)
    _, left = load_rows(x, rows, columns, is_row, WIDTH, HEAD, WIDTH + HEAD, tl.float64)
    _, right = load_rows(y, rows, columns, is_row, WIDTH, HEAD, WIDTH + HEAD, tl.float64)
    left_norm, right_norm = compute_dots(left, left), compute_dots(right, right)
    is_swapped = left_norm > right_norm
    base, norm = tl.where(is_swapped, right, left), tl.where(is_swapped, right_norm, left_norm)
    step = tl.where(is_swapped, left, right) - base
    step_dot = compute_dots(base, step)
    is_near_origin = tl.abs(c) * norm < tl.full(c.shape, threshold, tl.float64)
    coefficient = tl.where(is_near_origin, 0, step_dot / norm)
    residual = step - base * coefficient
    residual_norm = compute_dots(residual, residual)
    if grad_x is None:
        tl.store(values + rows, FORMULA(norm, step_dot, residual_norm, c), is_row)
    else:
        grad_value = tl.load(values + rows, is_row, 0).to(tl.float64)
        grad_norm, grad_dot, grad_residual_norm, grad_row_c = FORMULA(
            norm, step_dot, residual_norm, c, grad_value
        )
        grad_residual = residual * (2 * grad_residual_norm)
        grad_other = base * grad_dot + grad_residual
        grad_base = base * (2 * grad_norm) + (step - base) * grad_dot
        grad_base -= grad_residual * (1 + coefficient)
        grad_left = tl.where(is_swapped, grad_other, grad_base)
        grad_right = tl.where(is_swapped, grad_base, grad_other)
        store_rows(grad_x, tl.zeros_like(c), grad_left, rows, columns, is_row, WIDTH, HEAD)
        store_rows(grad_y, tl.zeros_like(c), grad_right, rows, columns, is_row, WIDTH, HEAD)
        if grad_c is not None:
            tl.store(grad_c + rows, grad_row_c, is_row)


KERNEL = Kernel(_map_pairs, enable_fp_fusion=False)


def _launch_kernel(
    formula: PairFormula,
    inputs: tuple[Tensor, ...],
    values: Tensor,
    gradients: tuple[Tensor | None, ...] = (None, None, None),
) -> None:
    x, y, c = inputs
    width, (c_pointer, c_value) = x.size(-1) - formula.head_count, bind_constant(c, x)
    tile, functions = get_row_tile(width), get_pair_functions(formula)
    KERNEL.launch(
        -(-values.numel() // tile.row_count),
        tile,
        (x.contiguous(), y.contiguous(), c_pointer, values, *gradients),
        (c_value, float(formula.threshold), values.numel()),
        (
            width,
            functions.forward if gradients[0] is None else functions.backward,
            formula.head_count,
        ),
    )


class PairMap(torch.autograd.Function):
    """`Backend.map_pairs` for nonempty rows of one shape and one working dtype."""

    @staticmethod
    def forward(ctx: Any, formula: PairFormula, *inputs: Tensor) -> Tensor:
        ctx.formula, values = formula, inputs[0].new_empty(inputs[0].shape[:-1])
        ctx.save_for_backward(*inputs)
        _launch_kernel(formula, inputs, values)
        return values

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        formula, inputs = ctx.formula, ctx.saved_tensors
        if needs_differentiable_backward(grad_output):
            return None, *compute_differentiable_gradients(
                lambda *inputs: Backend().map_pairs(formula, *inputs), inputs, grad_output
            )
        x, _, c = inputs
        grad_x, grad_y, grad_c = x.new_empty(x.shape), x.new_empty(x.shape), None
        if ctx.needs_input_grad[3]:
            grad_c = x.new_empty(grad_output.shape, dtype=torch.float64)
        _launch_kernel(formula, inputs, grad_output.contiguous(), (grad_x, grad_y, grad_c))
        return None, grad_x, grad_y, None if grad_c is None else grad_c.sum().to(c.device)
