"""The kernels of a row program: one pass over memory forward, and one backward."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from manifoldnn.kernels.kernel_backend import RowGradients
from manifoldnn.kernels.reference import get_working_dtype
from manifoldnn.kernels.row_program import RowCall, RowInputs, RowProgram, RowResults
from manifoldnn.kernels.triton_backend.formula import get_tile_functions
from manifoldnn.kernels.triton_backend.launch import (
    Kernel,
    Tile,
    create_tile,
    get_columns,
    get_rows,
    get_triton_dtype,
    load_tile,
    make_contiguous,
    store_tile,
)
from manifoldnn.kernels.triton_backend.spmm import SplitRows, get_parts

# Each program of a backward pass writes one partial gradient of each bias and of c.
_MAX_PARTIAL_SUMS = 2048


@triton.jit
def load_rows(
    x, rows, columns, is_row,
    WIDTH: tl.constexpr, HEAD: tl.constexpr, STRIDE: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """Return the heads and the bodies of rows that start `STRIDE` entries apart."""
    head = load_tile(x if HEAD else None, rows * STRIDE, is_row)
    body = load_tile(x, rows * STRIDE + HEAD + columns, is_row & (columns < WIDTH))
    return head.to(tl.float64), body.to(DTYPE)


@triton.jit
def store_rows(x, head, body, rows, columns, is_row, WIDTH: tl.constexpr, HEAD: tl.constexpr):
    starts = rows * (WIDTH + HEAD)
    if x.dtype.element_ty != tl.float64:
        head, body = head.to(tl.float32), body.to(tl.float32)
    if HEAD:
        tl.store(x + starts, head, is_row)
    store_tile(x, starts + HEAD + columns, body, is_row & (columns < WIDTH))


def bind_constant(c: Tensor, x: Tensor) -> tuple[Tensor | None, float]:
    """Return the arguments of `load_constant`. A fixed c is on the host, and is passed by value."""
    if c.is_cuda or (x.is_cpu and c.requires_grad):
        return c.to(x.device), 0.0
    return None, c.item()


@triton.jit
def load_constant(pointer, value, rows):
    if pointer is None:
        c = tl.full(rows.shape, value, tl.float64)
    else:
        c = tl.zeros(rows.shape, tl.float64) + tl.load(pointer).to(tl.float64)
    return c


@triton.jit
def _load_constants(c_pointer, c_value, rows, DTYPE: tl.constexpr):
    """Return c and the machine epsilon."""
    eps = tl.full(rows.shape, 2.0**-52 if tl.float64 == DTYPE else 2.0**-23, tl.float64)
    return load_constant(c_pointer, c_value, rows), eps


@triton.jit
def _load_bias(bias, rows, columns, WIDTH: tl.constexpr, DTYPE: tl.constexpr):
    return load_tile(bias, columns + 0 * rows, columns < WIDTH).to(DTYPE)


@triton.jit
def _evaluate_term(head, body, bias, c, eps, PROLOGUE: tl.constexpr):
    if PROLOGUE is not None:
        head, body, _ = PROLOGUE(head, body, bias, c, eps)
        head = head.to(body.dtype).to(tl.float64)
    return head, body


@triton.jit
def _add_rows(head, body, other_head, other_body):
    return (head + other_head).to(body.dtype).to(tl.float64), body + other_body


def _map_forward(
    x, addend, bias_pointer, c_pointer, x_bias, addend_bias, out, first_heads, last_heads,
    c_value: tl.float64, row_count: tl.int64,
    WIDTH: tl.constexpr, DTYPE: tl.constexpr, FORWARD: tl.constexpr,
    X_FORWARD: tl.constexpr, X_HEAD: tl.constexpr, X_STRIDE: tl.constexpr,
    ADDEND_FORWARD: tl.constexpr, ADDEND_HEAD: tl.constexpr, ADDEND_STRIDE: tl.constexpr,
    OUTPUT_HEAD: tl.constexpr,
    VECTOR_COUNT: tl.constexpr, TILE_ROWS: tl.constexpr, VECTOR_SIZE: tl.constexpr,
):  # fmt: skip
    rows, columns = get_rows(tl.program_id(0), TILE_ROWS), get_columns(VECTOR_COUNT, VECTOR_SIZE)
    is_row = rows < row_count
    c, eps = _load_constants(c_pointer, c_value, rows, DTYPE)
    head, body = load_rows(x, rows, columns, is_row, WIDTH, X_HEAD, X_STRIDE, DTYPE)
    other = load_rows(addend, rows, columns, is_row, WIDTH, ADDEND_HEAD, ADDEND_STRIDE, DTYPE)
    bias = _load_bias(x_bias, rows, columns, WIDTH, DTYPE)
    head, body = _evaluate_term(head, body, bias, c, eps, X_FORWARD)
    if addend is not None:
        bias = _load_bias(addend_bias, rows, columns, WIDTH, DTYPE)
        head, body = _add_rows(head, body, *_evaluate_term(*other, bias, c, eps, ADDEND_FORWARD))
    bias = _load_bias(bias_pointer, rows, columns, WIDTH, DTYPE)
    head, body, first_head = FORWARD(head, body, bias, c, eps)
    if first_heads is not None:
        tl.store(first_heads + rows, first_head, is_row)
    if last_heads is not None:
        tl.store(last_heads + rows, head, is_row)
    if out is not None:
        store_rows(out, head, body, rows, columns, is_row, WIDTH, OUTPUT_HEAD)


@triton.jit
def _differentiate_map(
    head, body, bias, c, eps, grad_head, grad_body, bias_total, c_total, is_row,
    BACKWARD: tl.constexpr,
):  # fmt: skip
    """Return the gradient of a program's input, and add to those of its bias and of c."""
    if BACKWARD is not None:
        grad_head, grad_body, grad_bias, grad_c = BACKWARD(
            head, body, bias, c, eps, grad_head, grad_body
        )
        bias_total += tl.where(is_row, grad_bias.to(bias_total.dtype), 0)
        c_total += tl.where(is_row, grad_c, 0)
    return grad_head, grad_body, bias_total, c_total


@triton.jit
def _store_partial_sum(partials, total, columns, WIDTH: tl.constexpr):
    if partials is not None:
        offsets = tl.program_id(0) * WIDTH + columns
        tl.store(partials + offsets, tl.sum(total, 1, keep_dims=True), columns < WIDTH)


def _map_backward(
    x, addend, bias_pointer, c_pointer, x_bias_pointer, addend_bias_pointer,
    grad_output, factors, first_factors, grad_x, grad_first_columns, grad_residuals, grad_addend,
    bias_partials, c_partials, x_bias_partials, addend_bias_partials,
    c_value: tl.float64, row_count: tl.int64, max_rounded_head: tl.float32,
    WIDTH: tl.constexpr, DTYPE: tl.constexpr, FORWARD: tl.constexpr,
    X_FORWARD: tl.constexpr, X_HEAD: tl.constexpr, X_STRIDE: tl.constexpr,
    ADDEND_FORWARD: tl.constexpr, ADDEND_HEAD: tl.constexpr, ADDEND_STRIDE: tl.constexpr,
    OUTPUT_HEAD: tl.constexpr, GRAD_X_HEAD: tl.constexpr, BIAS_DTYPE: tl.constexpr,
    BACKWARD: tl.constexpr, X_BACKWARD: tl.constexpr, ADDEND_BACKWARD: tl.constexpr,
    VECTOR_COUNT: tl.constexpr, TILE_ROWS: tl.constexpr, VECTOR_SIZE: tl.constexpr,
):  # fmt: skip
    program, columns = tl.program_id(0), get_columns(VECTOR_COUNT, VECTOR_SIZE)
    rows = get_rows(program, TILE_ROWS)
    c, eps = _load_constants(c_pointer, c_value, rows, DTYPE)
    bias = _load_bias(bias_pointer, rows, columns, WIDTH, DTYPE)
    x_bias = _load_bias(x_bias_pointer, rows, columns, WIDTH, DTYPE)
    addend_bias = _load_bias(addend_bias_pointer, rows, columns, WIDTH, DTYPE)
    bias_total, c_total = tl.zeros(bias.shape, BIAS_DTYPE), tl.zeros_like(c)
    x_bias_total, addend_bias_total = tl.zeros_like(bias_total), tl.zeros_like(bias_total)
    for tile_index in range(program, tl.cdiv(row_count, TILE_ROWS), tl.num_programs(0)):
        rows = get_rows(tl.cast(tile_index, tl.int64), TILE_ROWS)
        is_row = rows < row_count
        term = load_rows(x, rows, columns, is_row, WIDTH, X_HEAD, X_STRIDE, DTYPE)
        other = load_rows(addend, rows, columns, is_row, WIDTH, ADDEND_HEAD, ADDEND_STRIDE, DTYPE)
        grad_head, grad_body = load_rows(
            grad_output, rows, columns, is_row, WIDTH, OUTPUT_HEAD, WIDTH + OUTPUT_HEAD, DTYPE
        )
        if factors is not None:
            grad_head *= load_tile(first_factors, rows, is_row)
            grad_body *= load_rows(factors, rows, columns, is_row, WIDTH, 0, WIDTH, DTYPE)[1]
        head, body = _evaluate_term(*term, x_bias, c, eps, X_FORWARD)
        if addend is not None:
            other_term = _evaluate_term(*other, addend_bias, c, eps, ADDEND_FORWARD)
            head, body = _add_rows(head, body, *other_term)
        grad_head, grad_body, bias_total, c_total = _differentiate_map(
            head, body, bias, c, eps, grad_head, grad_body, bias_total, c_total, is_row, BACKWARD
        )
        if grad_addend is not None:
            other_head, other_body, addend_bias_total, c_total = _differentiate_map(
                *other, addend_bias, c, eps, grad_head, grad_body, addend_bias_total, c_total,
                is_row, ADDEND_BACKWARD,
            )  # fmt: skip
            store_rows(
                grad_addend, other_head, other_body, rows, columns, is_row, WIDTH, ADDEND_HEAD
            )
        grad_head, grad_body, x_bias_total, c_total = _differentiate_map(
            *term, x_bias, c, eps, grad_head, grad_body, x_bias_total, c_total, is_row, X_BACKWARD
        )
        store_rows(grad_x, grad_head, grad_body, rows, columns, is_row, WIDTH, GRAD_X_HEAD)
        if grad_residuals is not None:
            _, _, first_head = FORWARD(head, body, bias, c, eps)
            is_far = c * first_head * first_head > max_rounded_head * max_rounded_head
            bits = (grad_head.to(tl.int64, bitcast=True) & -2) | is_far.to(tl.int64)
            tl.store(grad_first_columns + rows, bits.to(tl.float64, bitcast=True), is_row)
            residual = grad_body - grad_body.to(tl.float32).to(DTYPE)
            store_rows(grad_residuals, c, residual, rows, columns, is_row & is_far, WIDTH, 0)
    _store_partial_sum(bias_partials, bias_total, columns, WIDTH)
    _store_partial_sum(x_bias_partials, x_bias_total, columns, WIDTH)
    _store_partial_sum(addend_bias_partials, addend_bias_total, columns, WIDTH)
    if c_partials is not None:
        tl.store(c_partials + program, tl.sum(c_total))


# A fused multiply-add would break the formulas' exact cancellations.
FORWARD_KERNEL = Kernel(_map_forward, enable_fp_fusion=False)
BACKWARD_KERNEL = Kernel(_map_backward, enable_fp_fusion=False)


@cache
def get_row_tile(width: int) -> Tile:
    return create_tile(width, columns_per_thread=8, min_row_threads=4, min_threads=128)


def _get_strided_rows(x: Tensor) -> tuple[Tensor, int]:
    """Return `x`, or a copy unless its rows are contiguous and equally spaced; and that spacing."""
    if x.dim() == 2 and x.stride(1) == 1:
        return x, x.stride(0)
    return x.contiguous(), x.size(-1)


def _get_function(program: RowProgram | None, is_backward: bool) -> Any:
    return program and get_tile_functions(program)[is_backward]


class RowMapLauncher:
    """Launches the kernels of a `RowCall` on its inputs.

    Args:
        call: The programs.
        inputs: Their inputs.
        omits_head: Whether `inputs.x` is a body alone, since the program does not read its head.
    """

    def __init__(self, call: RowCall, inputs: RowInputs, omits_head: bool = False) -> None:
        x, addend, bias, c, x_bias, addend_bias = inputs
        self.call, (x_program, addend_program) = call, call.prologues
        self.width = width = x.size(-1) if omits_head else call.get_width(x.size(-1))
        is_float64 = torch.float64 in (x.dtype, call.dtype, call.term_dtype)
        self.working_dtype = torch.float64 if is_float64 else torch.float32
        self.x, x_stride = _get_strided_rows(x)
        addend, addend_stride = (None, 0) if addend is None else _get_strided_rows(addend)
        self.addend = addend
        self.row_count, self.tile = x.numel() // x.size(-1), get_row_tile(width)
        self.tile_count = -(-self.row_count // self.tile.row_count)
        c_pointer, c_value = bind_constant(c, x)
        bias, x_bias, addend_bias = map(make_contiguous, (bias, x_bias, addend_bias))
        self.pointers = self.x, self.addend, bias, c_pointer, x_bias, addend_bias
        self.scalars = c_value, self.row_count
        self.constants = (
            width,
            get_triton_dtype(self.working_dtype),
            _get_function(call.program, False),
            _get_function(x_program, False),
            x.size(-1) - width,
            x_stride,
            _get_function(addend_program, False),
            0 if addend is None else addend.size(-1) - width,
            addend_stride,
        )

    def _allocate_rows(self, head_count: int, dtype: torch.dtype) -> Tensor:
        return self.x.new_empty((*self.x.shape[:-1], self.width + head_count), dtype=dtype)

    def _allocate_column(self) -> Tensor:
        return self.x.new_empty(self.row_count, dtype=torch.float64)

    def _launch_forward(self, outputs: tuple[Tensor | None, ...], head_count: int) -> None:
        pointers, constants = (*self.pointers, *outputs), (*self.constants, head_count)
        FORWARD_KERNEL.launch(self.tile_count, self.tile, pointers, self.scalars, constants)

    def run_forward(self) -> RowResults:
        """`KernelBackend.row_map_forward`."""
        head_count = self.call.program.output_head_count
        out = self._allocate_rows(head_count, self.call.dtype)
        first_heads = self._allocate_column() if self.call.needs_heads else None
        self._launch_forward((out, first_heads, None), head_count)
        return out, first_heads

    def compute_split_output(self) -> SplitRows:
        """Return the result of a call with one term and no prologue, with its head in float64."""
        x, heads = self.x, self._allocate_column()
        keeps_body = all(stage.keeps_body for stage in self.call.program.stages)
        is_reused = keeps_body and x.size(-1) == self.width and x.is_contiguous()
        bodies = None if is_reused else self._allocate_rows(0, self.call.dtype)
        self._launch_forward((bodies, None, heads), 0)
        return SplitRows(x if bodies is None else bodies, heads)

    def run_backward(
        self,
        grad_output: Tensor,
        needs_grad: Sequence[bool],
        factors: SplitRows | None = None,
        max_rounded_head: float | None = None,
    ) -> tuple[SplitRows, RowGradients]:
        """Return the gradient of `x`, and those of the other `RowInputs`.

        Args:
            grad_output: The gradient of the result.
            needs_grad: Which of the `RowInputs` need a gradient.
            factors: Rows by which to multiply `grad_output`.
            max_rounded_head: If given, the gradient of a float64 `x` is split into float32 parts.
                A row keeps its residual if its first head exceeds `max_rounded_head / sqrt(c)`.
        """
        x, addend, call, width = self.x, self.addend, self.call, self.width
        is_shared = addend is not None and call.prologues == (None, None)
        if max_rounded_head is None:
            head_count = (call.prologues[0] or call.program).input_head_count
            dtype = self.working_dtype if is_shared else get_working_dtype(x.dtype)
            grad_x = SplitRows(self._allocate_rows(head_count, dtype))
        else:
            head_count = 0
            values, residuals = (self._allocate_rows(0, torch.float32) for _ in range(2))
            grad_x = SplitRows(values, self._allocate_column(), residuals)
        grad_addend = None
        if addend is not None and not is_shared:
            grad_addend = addend.new_empty(addend.shape, dtype=get_working_dtype(addend.dtype))
        count = min(self.tile_count, _MAX_PARTIAL_SUMS) if any(needs_grad[2:]) else self.tile_count
        bias_dtype = get_working_dtype(call.dtype)
        vector, scalar = ((count, width), bias_dtype), ((count,), torch.float64)
        partials = [
            x.new_empty(shape, dtype=dtype) if needs else None
            for needs, (shape, dtype) in zip(
                needs_grad[2:], (vector, scalar, vector, vector), strict=True
            )
        ]
        inputs = *self.pointers, grad_output.contiguous(), *get_parts(factors)
        BACKWARD_KERNEL.launch(
            count,
            self.tile,
            (*inputs, *grad_x, grad_addend, *partials),
            (*self.scalars, max_rounded_head or 0.0),
            (
                *self.constants,
                call.program.output_head_count,
                head_count,
                get_triton_dtype(bias_dtype),
                *[_get_function(program, True) for program in (call.program, *call.prologues)],
            ),
        )
        return grad_x, (grad_addend, *[None if p is None else p.sum(0) for p in partials])
