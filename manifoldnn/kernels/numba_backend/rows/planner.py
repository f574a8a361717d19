"""Translates a row program, or its backward pass, into instructions for `interpreter`."""

from array import array
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import torch

from manifoldnn.kernels.expression import differentiate_outputs, get_inputs
from manifoldnn.kernels.numba_backend.block_values import BLOCK_ROWS
from manifoldnn.kernels.numba_backend.formula import CACHED_FIELD_COUNT, compile_formula
from manifoldnn.kernels.numba_backend.rows import interpreter as vm
from manifoldnn.kernels.row_program import STAGE_OUTPUTS, Row, Stage

_VALUES = (*Row._fields, *STAGE_OUTPUTS)
_FIELDS = (*_VALUES, *(f"grad_{name}" for name in _VALUES))
_SHARED = frozenset({"bias_squared_norm", "c", "eps"})


class Operand(NamedTuple):
    """Rows at a byte `offset` from the address in `slot`. A `stride` of 0 repeats one row."""

    slot: int
    offset: int
    stride: int
    dtype: torch.dtype

    def skip_entries(self, count: int) -> Operand:
        return self._replace(offset=self.offset + count * self.dtype.itemsize)

    def get_advance(self) -> int:
        """Return the bytes per row of a tensor. The workspace is the same for every block."""
        return self.stride * self.dtype.itemsize * (self.slot >= vm.FIRST_TENSOR)


type Instruction = tuple[int, int, Sequence[Operand]]
type Term = tuple[Operand, Operand]
"""Rows, and the scalars by which they are multiplied."""


class Step(NamedTuple):
    """A stage with its operands: the bias, the formula's block, and the bodies before and after."""

    stage: Stage
    bias: Operand | None
    block: Operand
    body: Operand
    result: Operand

    def get_field(self, name: str) -> Operand:
        return self.block.skip_entries(_FIELDS.index(name) * BLOCK_ROWS)


@cache
def _compile_stage(stage: Stage, differentiated: tuple[str, ...] | None) -> int:
    """Return the address of a stage's formula, or of its gradients for the given inputs."""
    outputs = stage.outputs
    if differentiated is not None:
        outputs = differentiate_outputs(outputs, differentiated)
        # The gradient of a squared norm |x|² enters that of x as 2x.
        outputs = {k: 2 * v if k.endswith("squared_norm") else v for k, v in outputs.items()}
    return compile_formula(outputs, _FIELDS, _SHARED, stage.outputs)


class Planner:
    """Collects the instructions that run before, on and after the blocks of rows.

    Attributes:
        norms: Columns in which the squared norms are stored, or if `reads_norms` already are.
        used_slots: The slots that the code uses before its finish, once it is assembled.
    """

    norms: Operand | None = None
    reads_norms = False

    def __init__(self, width: int, dtype: torch.dtype, c: Operand | None) -> None:
        self.width, self.dtype = width, dtype
        self.padded_width = -(-width // vm.VECTOR_SIZE) * vm.VECTOR_SIZE
        self.setup: list[Instruction] = []
        self.body: list[Instruction] = []
        self.finish: list[Instruction] = []
        self.sizes = {vm.ZEROED: 0, vm.BUFFERS: 0}
        self.constants: list[array[Any]] = []
        self.zero_row = self._add_constant(0, width, dtype)._replace(stride=0)
        self.zeros, self.ones, self.eps = (
            self._add_constant(value, BLOCK_ROWS, torch.float64)
            for value in (0, 1, torch.finfo(dtype).eps)
        )
        self.c = c or self.ones

    def _add_constant(self, value: float, count: int, dtype: torch.dtype) -> Operand:
        self.constants.append(array("d" if dtype is torch.float64 else "f", [value]) * count)
        return Operand(vm.ABSOLUTE, self.constants[-1].buffer_info()[0], 1, dtype)

    def allocate_zeros(self, count: int, stride: int) -> Operand:
        """Return `count` float64 entries that are zero before the setup."""
        self.sizes[vm.ZEROED] += 8 * count
        return Operand(vm.ZEROED, self.sizes[vm.ZEROED] - 8 * count, stride, torch.float64)

    def allocate_rows(self) -> Operand:
        offset = self.sizes[vm.BUFFERS]
        self.sizes[vm.BUFFERS] += BLOCK_ROWS * self.padded_width * self.dtype.itemsize
        return Operand(vm.BUFFERS, offset, self.padded_width, self.dtype)

    def load_rows(self, rows: Operand) -> Operand:
        """Return `rows` in the working dtype."""
        if rows.dtype is self.dtype:
            return rows
        out = self.allocate_rows()
        (self.body if rows.stride else self.setup).append((vm.CONVERT, 0, (out, rows)))
        return out if rows.stride else out._replace(stride=0)

    def combine_rows(
        self,
        terms: Sequence[Term],
        out: Operand | None = None,
        mask: Operand | None = None,
        relu: bool = False,
    ) -> Operand:
        """Return the sum of `terms` in the working dtype, and write it to `out`.

        The terms are one or two sets of rows and at most one bias. A `mask` must be the second.
        """
        rows = terms[0][0]
        is_copy = len(terms) == 1 and terms[0][1] is self.ones and mask is None and not relu
        writes_out = out is not None and out.dtype is self.dtype
        if writes_out or not is_copy:
            rows = out if out is not None and writes_out else self.allocate_rows()
            first, *others = sorted(terms, key=lambda term: not term[0].stride)
            others = (
                [(mask, self.zeros), *others]
                if mask and not (others and others[0][0].stride)
                else others
            )
            flags = (
                relu * vm.RELU + bool(mask) * vm.MASK + sum((vm.HAS_Y, vm.HAS_BIAS)[: len(others)])
            )
            others += [(self.zero_row, self.zeros)] * (2 - len(others))
            self.body.append((vm.COMBINE, flags, (rows, *chain(*zip(first, *others, strict=True)))))
        if out is not None and not writes_out:
            self.body.append((vm.CONVERT, 0, (out, rows)))
        return rows

    def add_scalars(self, first: Operand | None, second: Operand | None) -> Operand | None:
        if first is None or second is None:
            return first or second
        total = self.allocate_zeros(BLOCK_ROWS, 1)
        self.body.append((vm.ADD, 0, (total, *map(self._load_scalars, (first, second)))))
        return total

    def _load_scalars(self, scalars: Operand) -> Operand:
        """Return `scalars`, copied to the workspace if they are a column of a tensor."""
        if scalars.slot < vm.FIRST_TENSOR:
            return scalars
        self.store_scalars(out := self.allocate_zeros(BLOCK_ROWS, 1), scalars)
        return out

    def store_scalars(self, out: Operand | None, scalars: Operand | None) -> None:
        """Copy `scalars`, by default zeros, to `out`. Either may be a column of a tensor."""
        scalars = scalars or self.zeros
        if out is not None and max(out.slot, scalars.slot) >= vm.FIRST_TENSOR:
            self.body.append((vm.MOVE, 0, (out, scalars)))
        elif out is not None:
            self.body.append((vm.ADD, 0, (out, self.zeros, scalars)))

    def run_stages(
        self,
        stages: Sequence[Stage],
        head: Operand | None,
        body: Operand,
        bias: Operand | None,
        out: Operand | None = None,
    ) -> tuple[list[Operand | None], list[Step]]:
        """Return the head after each stage, and the steps. The last body is written to `out`."""
        heads, steps, bias = [], [], bias and self.load_rows(bias)
        last_update = max((i for i, s in enumerate(stages) if not s.keeps_body), default=-1)
        for index, stage in enumerate(stages):
            size = 0 if stage.is_elementwise else (len(_FIELDS) + CACHED_FIELD_COUNT) * BLOCK_ROWS
            step = Step(stage, bias, self.allocate_zeros(size, 1), body, body)
            if not stage.is_elementwise:
                self._evaluate_formula(step, head)
                head = head if stage.keeps_head else step.get_field("new_head")
            if not stage.keeps_body:
                terms = [(body, self._get_coefficient(step, "scale"))]
                if stage.adds_bias and bias is not None:
                    terms.append((bias, self._get_coefficient(step, "bias_scale")))
                target = out if index == last_update else None
                body = self.combine_rows(terms, target, relu=stage.relu)
            heads.append(head)
            steps.append(step._replace(result=body))
        if out is not None and last_update < 0:
            self.combine_rows([(body, self.ones)], out)
        return heads, steps

    def describe_result(self, step: Step) -> Term:
        """Return the result of `step` as a term, so that a sum can apply its scale instead."""
        if step.stage.adds_bias or step.stage.relu:
            return step.result, self.ones
        return step.body, self._get_coefficient(step, "scale")

    def _get_coefficient(self, step: Step, name: str) -> Operand:
        is_one = step.stage.is_elementwise or (name == "scale" and not step.stage.scales)
        return self.ones if is_one else step.get_field(name)

    def _evaluate_formula(self, step: Step, head: Operand | None) -> None:
        stage, bias, field = step.stage, step.bias, step.get_field
        self.setup += [(vm.MOVE, 0, (field("c"), self.c)), (vm.MOVE, 0, (field("eps"), self.eps))]
        if head is not None and stage.reads_head:
            self.store_scalars(field("head"), head)
        if stage.reads_norm:
            self._measure_rows(field("squared_norm"), step.body)
        if stage.reads_bias and bias is not None:
            self.setup.append((vm.DOT, vm.HAS_Y, (field("bias_squared_norm"), bias, bias)))
            self.body.append((vm.DOT, vm.HAS_Y, (field("bias_dot"), step.body, bias)))
        self.body.append((vm.FORMULA, _compile_stage(stage, None), (step.block,)))

    def _measure_rows(self, out: Operand, rows: Operand) -> None:
        """Write the squared norms to `out`, and use the next column of any `norms`."""
        if self.norms is None or not self.reads_norms:
            self.body.append((vm.DOT, 0, (out, rows, rows)))
        if self.norms is not None:
            self.store_scalars(*((out, self.norms) if self.reads_norms else (self.norms, out)))
            self.norms = self.norms.skip_entries(1)

    def backpropagate_steps(
        self,
        steps: Sequence[Step],
        grad_head: Operand | None,
        terms: Sequence[Term],
        grad_bias: Operand | None,
        c_total: Operand | None,
        out: Operand | None = None,
    ) -> tuple[Operand | None, Sequence[Term]]:
        """From the gradients of the last head and body, return those of the first.

        The latter is also written to `out`.
        """
        bias_total = grad_bias and self.allocate_zeros(self.padded_width, 0)
        for step in reversed(steps):
            stage, bias, field = step.stage, step.bias, step.get_field
            # If the first stage only adds a bias, its output's gradient is that of the input.
            target = out if step is steps[0] and stage.is_elementwise else None
            gradient = self.combine_rows(terms, target, step.result if stage.relu else None)
            terms, bias_terms = [(gradient, self._get_coefficient(step, "scale"))], []
            if stage.adds_bias:
                bias_terms.append((gradient, self._get_coefficient(step, "bias_scale")))
            if not stage.is_elementwise:
                grad_head = self._differentiate_formula(step, grad_head, gradient, c_total)
            if stage.reads_norm:
                terms.append((step.body, field("grad_squared_norm")))
            if stage.reads_bias and bias is not None:
                terms.append((bias, field("grad_bias_dot")))
                bias_terms.append((step.body, field("grad_bias_dot")))
                bias_terms.append((bias, field("grad_bias_squared_norm")))
            if bias_total is not None:
                self.body += [(vm.SUM_COLUMNS, 0, (bias_total, *term)) for term in bias_terms]
        if out is not None and not (steps and steps[0].stage.is_elementwise):
            self.combine_rows(terms, out)
        if grad_bias is not None and bias_total is not None:
            self.finish.append((vm.CONVERT, 0, (grad_bias, bias_total)))
        return grad_head, terms

    def _differentiate_formula(
        self, step: Step, grad_head: Operand | None, gradient: Operand, c_total: Operand | None
    ) -> Operand | None:
        """Compute the gradients of a formula's inputs, and return that of its head."""
        stage, field = step.stage, step.get_field
        names = get_inputs(stage.outputs.values()) - {"eps", *["c"] * (c_total is None)}
        if grad_head is not None:
            self.store_scalars(field("grad_new_head"), grad_head)
        for name, rows in ("scale", step.body), ("bias_scale", step.bias):
            if rows is not None and get_inputs([stage.outputs[name]]) & names:
                self.body.append((vm.DOT, vm.HAS_Y, (field(f"grad_{name}"), gradient, rows)))
        self.body.append((vm.FORMULA, _compile_stage(stage, tuple(sorted(names))), (step.block,)))
        if c_total is not None:
            self.body.append((vm.ADD, 0, (c_total, c_total, field("grad_c"))))
        return field("grad_head") if "head" in names else None

    def assemble_code(self, streams: Sequence[Operand]) -> tuple[tuple[int, ...], int]:
        """Return the first arguments of `run_instructions`, and one part's workspace in bytes.

        The instructions on whole rows prefetch the next block of `streams`.
        """
        body = _drop_dead_instructions(self.body)
        self.used_slots = {x.slot for *_, operands in self.setup + body for x in operands}
        streams = [x for x in streams if x.dtype is self.dtype and x.slot in self.used_slots]
        body = _add_prefetches(body, [x.skip_entries(BLOCK_ROWS * x.stride) for x in streams])
        code, ends = array("q"), []
        table: list[tuple[int, ...]] = []
        for section in _add_prefetches(self.setup, []), body, self.finish:
            for opcode, flag, operands in section:
                code.extend((opcode, flag, len(table)))
                table += [
                    (x.slot, x.offset, x.get_advance(), x.stride, x.dtype is torch.float64)
                    for x in operands
                ]
            ends.append(len(code))
        code.extend(chain(*zip(*table, strict=True)))
        self.constants.append(code)
        address_count = -(-len(table) // BLOCK_ROWS) * BLOCK_ROWS
        size = 8 * (vm.WORKSPACE_HEADER + address_count) + sum(self.sizes.values())
        words = code.buffer_info()[0], *ends, len(table), self.sizes[vm.ZEROED], size, self.width
        return words, size


def _add_prefetches(instructions: list[Instruction], streams: list[Operand]) -> list[Instruction]:
    """Append the operands to prefetch, with the `streams` spread over as many as possible."""
    counts = [{vm.COMBINE: 2, vm.DOT: 1}.get(opcode, 0) for opcode, *_ in instructions]
    slots = [(i, rank) for rank in range(2) for i, count in enumerate(counts) if rank < count]
    assigned = dict(zip(slots, streams, strict=False))
    cached = Operand(vm.BUFFERS, 0, 0, torch.float64)
    result: list[Instruction] = []
    for i, (opcode, flag, operands) in enumerate(instructions):
        prefetched = [assigned.get((i, rank), cached) for rank in range(counts[i])]
        flags = flag | vm.PREFETCHES * ((i, 0) in assigned)
        result.append((opcode, flags, [*operands, *prefetched]))
    return result


def _drop_dead_instructions(instructions: list[Instruction]) -> list[Instruction]:
    """Omit the rows that nothing reads, such as the forward result in a backward pass."""
    live: list[Instruction] = []
    used: set[Operand] = set()
    for opcode, flag, operands in reversed(instructions):
        if opcode != vm.COMBINE or operands[0] in used or operands[0].slot >= vm.FIRST_TENSOR:
            live.insert(0, (opcode, flag, operands))
            used.update(operands)
    return live
