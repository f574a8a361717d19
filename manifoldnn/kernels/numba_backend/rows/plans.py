"""The plans of a `RowCall`: its forward pass, and its backward pass, which repeats the former."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from manifoldnn.kernels.numba_backend.block_values import BLOCK_ROWS
from manifoldnn.kernels.numba_backend.launch import WORKING_DTYPES
from manifoldnn.kernels.numba_backend.rows import interpreter as vm
from manifoldnn.kernels.numba_backend.rows.planner import Operand, Planner, Step, Term
from manifoldnn.kernels.reference import get_working_dtype
from manifoldnn.kernels.row_program import RowCall

type Layout = tuple[torch.dtype, tuple[int, ...]] | None
"""A tensor's dtype and strides, or None if it is absent."""


class Output(NamedTuple):
    """A result with one row per input row, or one per part, which the caller then sums."""

    dtype: torch.dtype
    width: int
    is_per_part: bool = False


class Plan(NamedTuple):
    """A launch of `run_instructions`: its first arguments, and the arrays that they point to."""

    dtype: torch.dtype
    words: tuple[int, ...]
    workspace_bytes: int
    is_input_used: list[bool]
    outputs: list[Output | None]
    constants: Sequence[object]


class _Branch(NamedTuple):
    """One term of the sum: the steps of its prologue, and the columns before its body."""

    steps: list[Step]
    head_count: int


def is_supported(dtype: torch.dtype, strides: tuple[int, ...]) -> bool:
    """Return whether a tensor is a scalar, a contiguous vector or a matrix of contiguous rows."""
    is_rows = len(strides) <= 2 and strides[-1:] in ((), (1,)) and 0 not in strides
    return is_rows and dtype in WORKING_DTYPES


@lru_cache(maxsize=4096)
def plan_call(
    call: RowCall,
    column_count: int,
    needs_grad: Sequence[bool] | None,
    *layouts: Layout,
    output_strides: tuple[int, ...] = (),
) -> Plan | None:
    """Return the plan for an `x` of `column_count` columns, or None for an unsupported layout.

    The forward pass maps the `RowInputs` to the result and the first heads. With `needs_grad`, the
    backward pass maps them and the result's gradient to their gradients. An eighth layout is that
    of `call.count_norms()` float64 columns, which the first pass writes and the second one reads.
    An output is contiguous unless it has a positive entry in `output_strides`.
    """
    if not all(is_supported(*layout) for layout in layouts if layout):
        return None
    # The biases and c are the same for each row.
    inputs: list[Any] = [
        layout and Operand(vm.FIRST_TENSOR + i, 0, 0 if 2 <= i < 6 else layout[1][0], layout[0])
        for i, layout in enumerate(layouts)
    ]
    x, addend, bias, c, *term_biases = inputs[:6]
    program, dtypes = call.program, (call.dtype, call.term_dtype, x.dtype, addend and addend.dtype)
    width = call.get_width(column_count)
    planner = Planner(width, torch.float64 if torch.float64 in dtypes else torch.float32, c)
    planner.norms, planner.reads_norms = (inputs[7:] or [None])[0], needs_grad is not None
    head, bodies, branches = None, [], []
    for rows, prologue, term_bias in zip((x, addend), call.prologues, term_biases, strict=True):
        if rows is not None:
            head_count = (prologue or program).input_head_count
            term_head, body = _split_head(rows, head_count)
            body, stages = planner.load_rows(body), prologue.stages if prologue else ()
            heads, steps = planner.run_stages(stages, term_head, body, term_bias)
            head = planner.add_scalars(head, [term_head, *heads][-1])
            bodies.append(planner.describe_result(steps[-1]) if steps else (body, planner.ones))
            branches.append(_Branch(steps, head_count))
    head, total = head if program.input_head_count else None, planner.combine_rows(bodies)

    outputs = _describe_outputs(call, width, inputs, branches, needs_grad)
    results: list[Any] = [
        out and Operand(vm.FIRST_TENSOR + i, 0, stride or out.width, out.dtype)
        for i, (out, stride) in enumerate(zip_longest(outputs, output_strides), len(inputs))
    ]
    if needs_grad is None:
        out_head, out_body = _split_head(results[0], program.output_head_count)
        heads, _ = planner.run_stages(program.stages, head, total, bias, out_body)
        planner.store_scalars(out_head, heads[-1])
        planner.store_scalars(results[1], heads[0])
        streams = [x, addend, results[0]]
    else:
        _, steps = planner.run_stages(program.stages, head, total, bias)
        _plan_gradients(planner, call, steps, branches, inputs[6], results)
        streams = [x, addend, inputs[6], *results[:2]]
    words, workspace_bytes = planner.assemble_code([rows for rows in streams if rows])
    is_used = [vm.FIRST_TENSOR + index in planner.used_slots for index in range(len(inputs))]
    return Plan(planner.dtype, words, workspace_bytes, is_used, outputs, planner.constants)


def _describe_outputs(
    call: RowCall,
    width: int,
    inputs: list[Any],
    branches: list[_Branch],
    needs_grad: Sequence[bool] | None,
) -> list[Output | None]:
    if needs_grad is None:
        out = Output(get_working_dtype(call.dtype), width + call.program.output_head_count)
        return [out, Output(torch.float64, 1) if call.needs_heads else None]
    if not any(call.prologues):
        needs_grad = needs_grad[0] or needs_grad[1], False, *needs_grad[2:]
    x, addend, bias, _, x_bias, addend_bias = (rows or inputs[0] for rows in inputs[:6])
    outputs = [
        Output(x.dtype, width + branches[0].head_count),
        Output(addend.dtype, width + branches[-1].head_count),
        Output(bias.dtype, width, True),
        Output(torch.float64, BLOCK_ROWS, True),
        Output(x_bias.dtype, width, True),
        Output(addend_bias.dtype, width, True),
    ]
    return [out if is_needed else None for out, is_needed in zip(outputs, needs_grad, strict=True)]


def _plan_gradients(
    planner: Planner,
    call: RowCall,
    steps: list[Step],
    branches: list[_Branch],
    grad_output: Operand,
    results: list[Operand | None],
) -> None:
    grad_x, grad_addend, grad_bias, grad_c, *grad_term_biases = results
    c_total = grad_c and planner.allocate_zeros(BLOCK_ROWS, 1)
    grad_head, grad_body = _split_head(grad_output, call.program.output_head_count)
    terms: Sequence[Term] = [(planner.load_rows(grad_body), planner.ones)]
    targets = [
        _split_head(rows, branch.head_count) if rows else (None, None)
        for rows, branch in zip((grad_x, grad_addend), branches, strict=False)
    ]
    has_prologues = any(call.prologues)
    grad_head, terms = planner.backpropagate_steps(
        steps, grad_head, terms, grad_bias, c_total, None if has_prologues else targets[0][1]
    )
    grad_head = grad_head if call.program.input_head_count else None
    if has_prologues:
        terms = [(planner.combine_rows(terms), planner.ones)]
        for branch, target, grad_term_bias in zip(
            branches, targets, grad_term_biases, strict=False
        ):
            head, _ = planner.backpropagate_steps(
                branch.steps, grad_head, terms, grad_term_bias, c_total, target[1]
            )
            planner.store_scalars(target[0], head)
    else:
        planner.store_scalars(targets[0][0], grad_head)
    if grad_c is not None and c_total is not None:
        planner.finish.append((vm.ADD, 0, (grad_c, c_total, planner.zeros)))


def _split_head(rows: Operand, head_count: int) -> tuple[Operand | None, Operand]:
    return rows if head_count else None, rows.skip_entries(head_count)
