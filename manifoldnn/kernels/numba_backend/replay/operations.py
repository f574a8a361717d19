"""The launches of each dense operation on buffers. They allocate its results."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from manifoldnn.kernels.numba_backend import copying, matmul
from manifoldnn.kernels.numba_backend.launch import Kernel
from manifoldnn.kernels.numba_backend.replay.launches import Argument, Buffer, Launch, Pointer, Word
from manifoldnn.kernels.numba_backend.rows.interpreter import run_instructions
from manifoldnn.kernels.numba_backend.rows.plans import Layout, Plan, plan_call
from manifoldnn.kernels.row_program import RowCall
from manifoldnn.kernels.tape.steps import Run

# Below this many entries, an operation outside the chunks does not repay a barrier.
_MIN_PARALLEL_ENTRIES = 1 << 15

type Rows = tuple[Pointer, int]
"""The first row of an operand, and the stride."""


def count_rows(x: Buffer, head_count: int = 1) -> Word:
    """Return how many rows of `x` a launch processes, if each holds `head_count` of them."""
    return {"chunk_nodes" if x.axis == "nodes" else x.axis: head_count}


def _resolve_rows(pointer: Pointer, stride: int) -> Rows:
    resolved = pointer.resolve_view()
    return resolved, resolved.buffer.width if pointer.buffer.base else stride


def _plan_rows(
    call: RowCall,
    shape: tuple[int, ...],
    operands: Sequence[Rows | None],
    needs_grad: tuple[bool, ...] | None,
    output_strides: tuple[int, ...] = (),
) -> Plan:
    layouts: list[Layout] = [x and (x[0].buffer.dtype, (x[1], 1)) for x in operands]
    plan = plan_call(
        call,
        shape[-1],
        needs_grad,
        *layouts,
        output_strides=output_strides if any(output_strides) else (),
    )
    assert plan is not None
    return plan


class OperationList:
    """Collects the launches of one pass.

    Args:
        capacities: The most "nodes", "edges" and "nonzeros" of sparse features.
        part_count: The number of parts that share the chunks.

    Attributes:
        constants: What the launches point to besides buffers, which must outlive them.
        grades: The buffer that `grade_heads` writes.
        scratch_bytes: The size of each part's memory at the variable "scratch".
    """

    def __init__(self, capacities: Mapping[str, int], part_count: int) -> None:
        self.capacities: dict[object, int] = {None: 1, "parts": part_count}
        self.capacities.update(capacities.items())
        self.part_count, self.scratch_bytes = part_count, 0
        self.launches: list[Launch] = []
        self.constants: list[object] = []
        self.grades = Buffer("nodes", 1, torch.int32)

    def add_launch(
        self,
        kernel: Kernel,
        out: Buffer,
        *arguments: Argument,
        vector_sizes: tuple[int, ...] = (),
        **options: Any,
    ) -> Buffer:
        """Add a launch that writes `out`, and return `out`. `options` are fields of `Launch`."""
        launch = self._create_launch(kernel, out, arguments, vector_sizes)
        self.launches.append(launch._replace(**options))
        return out

    def _create_launch(
        self,
        kernel: Kernel,
        out: Buffer,
        arguments: Sequence[Argument],
        vector_sizes: tuple[int, ...] = (),
    ) -> Launch:
        is_chunked = out.axis in ("nodes", "parts")
        part_count = (
            None if is_chunked else self._count_parts(self.capacities[out.axis] * out.width)
        )
        return Launch(kernel, (out.dtype, vector_sizes), part_count, arguments, [out])

    def _count_parts(self, entry_count: int) -> int:
        return self.part_count if entry_count >= _MIN_PARALLEL_ENTRIES else 1

    def copy_run(
        self,
        x: Buffer | None,
        out: Buffer,
        run: Run,
        addend: Buffer | None = None,
        is_final: bool = False,
    ) -> Buffer:
        """Write one run of `out`: that of `x` plus the same run of `addend`. None is zero.

        If the copy `is_final`, it has no `addend`, and no other launch writes that run.
        """
        # Prefetching from a null source would walk the page table for each row.
        ends = Pointer(x or out, run.input_offset), Pointer(out, run.output_offset)

        def create_launch() -> Launch:
            source, target = (pointer.resolve_view() for pointer in ends)
            arguments: tuple[Argument, ...] = (
                count_rows(out),
                run.width,
                target,
                target.buffer.width,
            )
            arguments += source, source.buffer.width, x is not None, 0
            arguments += (
                addend and Pointer(addend, run.output_offset).resolve_view(),
                addend is not None,
                None,
            )
            return self._create_launch(copying.add_rows, target.buffer, arguments)

        # The kernel has one stride for `out` and `addend`.
        recreate = create_launch if addend in (None, out) else None
        final_copy = (*ends, run.width) if is_final else None
        self.launches.append(create_launch()._replace(recreate=recreate, final_copy=final_copy))
        return out

    def multiply_entries(self, x: Buffer, factor: Buffer) -> Buffer:
        out = Buffer(x.axis, x.width, x.dtype)
        target, source = (count_rows(x), x.width, out, x.width), (x, x.width, 1, 0)
        return self.add_launch(copying.add_rows, out, *target, *source, None, False, factor)

    def sum_parts(self, x: Buffer, width: int) -> Buffer:
        """Return the sum of all rows of `width` entries that a launch has written for any chunk."""
        if x.axis == "parts":
            total = Buffer("parts", x.width, x.dtype)
            x = self.add_launch(
                copying.add_rows, total, 1, x.width, total, 0, x, 0, 1, 0, total, {"round": 1}, None
            )
        return self._sum_matrices(x, 1, width)

    def _sum_matrices(self, x: Buffer, row_count: int, width: int) -> Buffer:
        out = Buffer(None, row_count * width, x.dtype)
        source = x, width, self.capacities[x.axis] * x.width // out.width, out.width
        arguments = row_count, width, out, width, *source, None, False, None
        part_count = self._count_parts(self.capacities[x.axis] * x.width // 2)
        return self.add_launch(copying.add_rows, out, *arguments, part_count=part_count)

    def select_rows(self, x: Buffer, dtype: torch.dtype, indices: Word | None = None) -> Buffer:
        """Return `x[indices]`, or `x`, in `dtype`."""
        if indices is None and x.dtype is dtype:
            return x
        return self._launch_selection(
            indices, count_rows(x), x.width, x, Buffer(x.axis, x.width, dtype)
        )

    def _launch_selection(
        self, indices: Argument, rows: Argument, width: int, x: Buffer, out: Buffer
    ) -> Buffer:
        arguments = indices, rows, width, x, x.dtype.itemsize == 8, out, out.dtype.itemsize == 8
        return self.add_launch(copying.select_rows, out, *arguments, variant=(torch.float32, ()))

    def transpose_matrix(self, x: Buffer, row_count: int) -> Buffer:
        """Return the transpose of a matrix without an axis."""
        out, shape = Buffer(None, x.width, x.dtype), (row_count, x.width // row_count)
        if min(shape) >= 8:
            return self.add_launch(matmul.transpose_matrix, out, x, *shape, out)
        order = torch.arange(x.width, dtype=torch.int32, device="cpu").view(shape).T.contiguous()
        self.constants.append(order)
        return self._launch_selection(order.data_ptr(), x.width, 1, x, out)

    def multiply_matrix(self, x: Buffer, matrix: Buffer, transposed: Buffer, width: int) -> Buffer:
        """Return `x @ matrix`, for a `matrix` of `width` columns and its `transposed` copy."""
        term_count = matrix.width // width
        rows = count_rows(x, x.width // term_count)
        out = Buffer("nodes", x.width // term_count * width, x.dtype)
        size, panels = matmul.plan_panels(width, x.dtype.itemsize)
        for first, end in panels:
            if matmul.prefers_dots(end - first, term_count):
                operands = x, Pointer(transposed, first * term_count), rows, term_count, end - first
                self.add_launch(matmul.compute_row_dots, out, *operands, Pointer(out, first), width)
            else:
                arguments = x, matrix, rows, term_count, width, first, end, False, False, out
                self.add_launch(matmul.multiply_matrices, out, *arguments, vector_sizes=(size,))
        return out

    def multiply_transposed(self, left: Buffer, right: Buffer, shape: tuple[int, ...]) -> Buffer:
        """Return `left.T @ right`, of `shape`."""
        itemsize, (row_count, width) = left.dtype.itemsize, shape
        tile_count = matmul.count_tiles(row_count, width, itemsize)
        if matmul.count_tiles(width, row_count, itemsize) < tile_count:
            return self.transpose_matrix(self.multiply_transposed(right, left, shape[::-1]), width)
        out = Buffer("parts", row_count * width, left.dtype)
        rows = count_rows(left, left.width // row_count)
        size, panels = matmul.plan_panels(width, itemsize)
        for first, end in panels:
            arguments = left, right, row_count, rows, width, first, end, True, {"round": 1}, out
            self.add_launch(matmul.multiply_matrices, out, *arguments, vector_sizes=(size,))
        return self._sum_matrices(out, row_count, width)

    def map_rows(
        self,
        call: RowCall,
        shape: tuple[int, ...],
        operands: Sequence[Rows | None],
        needs_grad: tuple[bool, ...] | None,
    ) -> list[Buffer | None]:
        """Return the outputs of `plan_call`, for an x of `shape`."""
        assert operands[0] is not None
        x, head_count = operands[0][0].buffer, math.prod(shape[:-1])
        outputs = [
            out
            and (
                Buffer(x.axis and "parts", out.width, out.dtype)
                if out.is_per_part
                else Buffer(x.axis, head_count * out.width, out.dtype)
            )
            for out in _plan_rows(call, shape, operands, needs_grad).outputs
        ]

        def create_launch() -> Launch:
            inputs = [operand and _resolve_rows(*operand) for operand in operands]
            results = [out and _resolve_rows(Pointer(out), 0) for out in outputs]
            strides = tuple(result[1] if result else 0 for result in results)
            plan = _plan_rows(call, shape, inputs, needs_grad, strides)
            self.constants.append(plan)
            self.scratch_bytes = max(self.scratch_bytes, plan.workspace_bytes)
            pairs = zip(inputs, plan.is_input_used, strict=True)
            tensors: list[Argument] = [
                rows[0] if rows and is_used else None for rows, is_used in pairs
            ]
            tensors += [rows and rows[0] for rows in results]
            arguments = (
                *plan.words,
                count_rows(x, head_count),
                {"scratch": 1},
                len(tensors),
                *tensors,
            )
            written = [
                rows and rows[0].buffer for rows in (*results, needs_grad is None and inputs[7])
            ]
            variant, part_count = (plan.dtype, ()), None if x.axis else 1
            return Launch(run_instructions, variant, part_count, arguments, written)

        # In a view, the heads of all nodes would not be equally spaced.
        recreate = create_launch if head_count == 1 else None
        self.launches.append(create_launch()._replace(recreate=recreate))
        return outputs

    def grade_heads(self, heads: Buffer, c: Buffer, limits: tuple[float, float]) -> None:
        """Raise `grades` as in `ForwardResults`, and set the variable "flag" if one rises."""
        is_first = not any(launch.kernel is copying.grade_heads for launch in self.launches)
        source = heads, count_rows(heads), heads.width, self.select_rows(c, torch.float64)
        arguments: tuple[Any, ...] = (
            *source,
            *map(float, limits),
            is_first,
            self.grades,
            {"flag": 1},
        )
        self.add_launch(copying.grade_heads, self.grades, *arguments, variant=(torch.float64, ()))
