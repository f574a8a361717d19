"""Row programs: maps that rescale each row by scalar formulas of its norm.

A row is a body, optionally after one leading column, the head. Lifts, projections, biases, and exp
and log at the origin all have this form, so a sequence of them is one pass over memory.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from manifoldnn.kernels.expression import (
    Expression,
    Scalar,
    get_inputs,
    is_constant,
    multiply_scalars,
)


class Row(NamedTuple):
    """What a formula reads of one row. All values are float64.

    Attributes:
        head: The leading column, such as the time coordinate, if the row has one.
        squared_norm: The squared norm of the body: the other columns.
        bias_dot: The inner product of the body and the bias.
        bias_squared_norm: The squared norm of the bias.
        c: The geometry's `c`.
        eps: The machine epsilon of the row's dtype, at most that of float32.
    """

    head: Scalar
    squared_norm: Scalar
    bias_dot: Scalar
    bias_squared_norm: Scalar
    c: Scalar
    eps: Scalar


SYMBOLIC_ROW = Row(*map(Expression.create_input, Row._fields))
STAGE_OUTPUTS = ("new_head", "scale", "bias_scale")


class Stage:
    """The update `body = scale * body + bias_scale * bias`, optionally followed by a ReLU.

    Attributes:
        formula: From a `Row` to `(new_head, scale, bias_scale)`.
        relu: Whether a ReLU follows.
        outputs: The traced results of `formula`, by name.
        reads_head: Whether `formula` reads `head`.
        reads_norm: Whether `formula` reads `squared_norm`.
        reads_bias: Whether it reads `bias_dot` or `bias_squared_norm`.
        is_elementwise: Whether the stage does no more than add the bias and apply the ReLU.
        scales: Whether `scale` is anything but the constant 1.
        adds_bias: Whether `bias_scale` is anything but the constant 0.
    """

    def __init__(
        self, formula: Callable[[Row], tuple[Scalar, Scalar, Scalar]], relu: bool = False
    ) -> None:
        self.formula, self.relu = formula, relu
        self.outputs = dict(zip(STAGE_OUTPUTS, formula(SYMBOLIC_ROW), strict=True))
        inputs = get_inputs(self.outputs.values())
        self.reads_head, self.reads_norm = "head" in inputs, "squared_norm" in inputs
        self.reads_bias = not inputs.isdisjoint({"bias_dot", "bias_squared_norm"})
        self.scales = not is_constant(self.outputs["scale"], 1)
        self.adds_bias = not is_constant(self.outputs["bias_scale"], 0)
        self.keeps_body = not (self.scales or self.adds_bias or relu)
        self.keeps_head = self.outputs["new_head"] is SYMBOLIC_ROW.head
        has_plain_bias = not self.adds_bias or is_constant(self.outputs["bias_scale"], 1)
        self.is_elementwise = self.keeps_head and not self.scales and has_plain_bias


ADD_BIAS = Stage(lambda row: (row.head, 1, 1))
_IDENTITY = Stage(lambda row: (row.head, 1, 0))
RELU = Stage(lambda row: (row.head, 1, 0), relu=True)


def _drop_dead_stages(stages: Sequence[Stage], is_head_used: bool) -> list[Stage]:
    """Return `stages` without those that only set a head which nothing reads."""
    live_stages: list[Stage] = []
    for stage in reversed(stages):
        if is_head_used or not stage.keeps_body:
            live_stages.insert(0, stage)
            used_outputs = [v for k, v in stage.outputs.items() if is_head_used or k != "new_head"]
            is_head_used = "head" in get_inputs(used_outputs)
    return live_stages


@cache
def _merge_stages(first: Stage, second: Stage) -> Stage | None:
    """Return one stage that does the work of both, or None if the body must be measured between."""
    if first.keeps_body and first.keeps_head:
        return second
    if second.keeps_body and second.keeps_head:
        return first
    if second is RELU:
        return Stage(first.formula, relu=True)
    if first.adds_bias or first.relu:
        return None

    def compose_formulas(row: Row) -> tuple[Scalar, Scalar, Scalar]:
        head, scale, _ = first.formula(row)
        squared_norm, bias_dot = row.squared_norm, row.bias_dot
        if second.reads_norm:
            squared_norm = multiply_scalars(multiply_scalars(scale, scale), squared_norm)
        if second.reads_bias:
            bias_dot = multiply_scalars(scale, bias_dot)
        scaled = Row(head, squared_norm, bias_dot, row.bias_squared_norm, row.c, row.eps)
        head, second_scale, bias_scale = second.formula(scaled)
        return head, multiply_scalars(scale, second_scale), bias_scale

    return Stage(compose_formulas, second.relu)


PROGRAMS: WeakValueDictionary[int, RowProgram] = WeakValueDictionary()
_HANDLES = count(1)


class RowProgram:
    """A sequence of stages, merged into as few as possible.

    Attributes:
        stages: The merged stages.
        handle: The program's key in `PROGRAMS`, since a custom operator takes no objects.
        input_head_count: 1 if the input has a head, else 0.
        output_head_count: The same for the output.
        is_identity: Whether the body is unchanged, and any head that is kept.
        is_noop: Whether the output is the input.
        output_replaces_input: Whether the program gives the same gradients when it is run on its
            own output, with a zero bias. The input then need not be saved.
    """

    def __init__(self, stages: Sequence[Stage], reads_head: bool, writes_head: bool) -> None:
        stages = _drop_dead_stages(stages, writes_head) or [_IDENTITY]
        merged = [stages[0]]
        for stage in stages[1:]:
            combined = _merge_stages(merged[-1], stage)
            merged[-1:] = [merged[-1], stage] if combined is None else [combined]
        self.stages, self.handle = tuple(merged), next(_HANDLES)
        PROGRAMS[self.handle] = self
        self.input_head_count, self.output_head_count = int(reads_head), int(writes_head)
        *earlier, last = merged
        self.is_identity = not earlier and last.keeps_body and last.keeps_head
        self.is_noop = self.is_identity and reads_head == writes_head
        self.output_replaces_input = (
            writes_head
            and last.keeps_body
            and not (last.reads_bias or last.reads_head)
            and not any(stage.scales or stage.reads_norm or stage.reads_bias for stage in earlier)
        )


class RowInputs(NamedTuple):
    """The tensors of a `RowCall`: two terms with equally many rows, and biases of one body each."""

    x: Tensor
    addend: Tensor | None
    bias: Tensor | None
    c: Tensor
    x_bias: Tensor | None = None
    addend_bias: Tensor | None = None


class RowCall(NamedTuple):
    """`program(prologues[0](x) + prologues[1](addend))`, where a missing prologue is the identity.

    Attributes:
        program: The program of the sum, which reads `bias`.
        dtype: The dtype of the result.
        prologues: The programs of the terms, which read `x_bias` and `addend_bias`.
        term_dtype: The dtype of the prologues' results. Default: `dtype`.
        needs_heads: Whether the caller reads the head after the first stage of `program`.
    """

    program: RowProgram
    dtype: torch.dtype
    prologues: tuple[RowProgram | None, RowProgram | None] = None, None
    term_dtype: torch.dtype | None = None
    needs_heads: bool = False

    def is_translation(self) -> bool:
        """Return whether the result is the sum of the terms and the bias."""
        program = self.program
        is_plain = all(stage.is_elementwise and not stage.relu for stage in program.stages)
        has_same_columns = program.input_head_count == program.output_head_count
        return is_plain and has_same_columns and not any(self.prologues)

    def can_replace_inputs(self, input_dtype: torch.dtype) -> bool:
        """Return whether the backward pass may run on the output, with no addend and no bias."""
        is_plain = self.dtype is input_dtype and self.prologues == (None, None)
        return is_plain and self.program.output_replaces_input

    def count_norms(self) -> int:
        """Return the number of stages that measure a row."""
        programs = filter(None, (*self.prologues, self.program))
        return sum(stage.reads_norm for program in programs for stage in program.stages)

    def get_width(self, column_count: int) -> int:
        """Return the width of every body, for an `x` of `column_count` columns."""
        return column_count - (self.prologues[0] or self.program).input_head_count


type RowResults = tuple[Tensor, Tensor | None]
"""The mapped rows; and if `needs_heads`, the first heads: one float64 per row, with no gradient."""


def has_row_shapes(call: RowCall, inputs: RowInputs) -> bool:
    """Return whether the inputs are nonempty, on one device, and need no broadcasting."""
    x, addend, bias, c, x_bias, addend_bias = inputs
    shape, device = x.shape, x.device
    width = call.get_width(shape[-1])
    if addend is not None:
        columns = width + (call.prologues[1] or call.program).input_head_count
        if addend.shape != (*shape[:-1], columns) or addend.device != device:
            return False
    for vector in bias, x_bias, addend_bias:
        if vector is not None and (vector.shape != (width,) or vector.device != device):
            return False
    return width > 0 and 0 not in shape and c.numel() == 1 and (c.is_cpu or c.device == device)
