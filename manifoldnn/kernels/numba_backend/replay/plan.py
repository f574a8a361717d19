"""The numba backend's `TapePlan`: the two passes of a tape, and their inputs and results."""

from collections.abc import Hashable, Sequence
from itertools import compress

from torch import Tensor

from manifoldnn.kernels.memory import allocate_like, move_to_huge_pages
from manifoldnn.kernels.numba_backend.launch import TEMPLATES
from manifoldnn.kernels.numba_backend.replay.coalescing import coalesce_copies
from manifoldnn.kernels.numba_backend.replay.differentiator import Differentiator
from manifoldnn.kernels.numba_backend.replay.launches import Buffer, Pointer
from manifoldnn.kernels.numba_backend.replay.operations import OperationList
from manifoldnn.kernels.numba_backend.replay.runner import (
    Runner,
    allocate_buffers,
    separate_large_buffers,
    view_intermediate,
)
from manifoldnn.kernels.numba_backend.replay.sparse_operations import SparseOperationList
from manifoldnn.kernels.numba_backend.spmm import MIN_HUGE_PAGE_DEGREE
from manifoldnn.kernels.tape.steps import ForwardResults, PlanOptions, ReplayGraph, Run, Tape, Value

_ENTRIES_PER_PART = 1 << 12


class ReplayPlan:
    """`Backend.plan_tape`. The variables i and ("grad", i) locate input i and its gradient."""

    def __init__(self, tape: Tape, options: PlanOptions) -> None:
        forward, backward = (_create_operations(tape, options) for _ in range(2))
        inputs = {value: _create_buffer(value, index) for index, value in enumerate(tape.inputs)}
        differentiated = set(compress(inputs, options.needs_grad))
        if tape.weight not in differentiated:
            forward.graph_weight = backward.graph_weight = inputs.get(tape.weight)
        sparse_input = inputs[tape.x] if options.max_nonzeros else None
        passes = Differentiator(forward, backward, inputs, differentiated, sparse_input)
        output = passes.differentiate_tape(tape, _create_buffer(tape.output, "grad_output"))
        self._output, self._grades = tape.output, forward.grades
        gradients = [passes.sum_gradient(value) for value in tape.inputs]
        self._gradients = [
            value if gradient else None
            for value, gradient in zip(tape.inputs, gradients, strict=True)
        ]
        coalesce_copies([forward, backward], [output, *filter(None, gradients)])
        for index, gradient in enumerate(gradients):
            if gradient:
                _store_result(backward, gradient, ("grad", index))

        saved = {pointer.buffer for pointer in _get_pointers(backward)}
        _store_result(forward, output, "output", output in saved)
        intermediates = (x.buffer for x in _get_pointers(forward) if x.buffer in saved)
        self._large = separate_large_buffers(intermediates, options.max_nodes)
        indices = range(len(inputs))
        self._forward = Runner(
            forward, ["output", *indices, *self._large], {*saved, forward.grades}
        )
        self._backward = Runner(
            backward, ["grad_output", *indices, *self._large, *(("grad", i) for i in indices)]
        )
        self.is_input_saved: Sequence[bool] = [
            x in saved or x is backward.graph_weight for x in inputs.values()
        ]
        gathered = {pointer.buffer for pointer in _get_pointers(forward) if pointer.is_gathered}
        is_dense = options.max_edges > MIN_HUGE_PAGE_DEGREE * options.max_nodes
        self._needs_huge_pages = [is_dense and x in gathered for x in inputs.values()]

    def run_forward(self, graph: ReplayGraph, inputs: Sequence[Tensor | None]) -> ForwardResults:
        if any(self._needs_huge_pages):
            pairs = zip(inputs, self._needs_huge_pages, strict=True)
            inputs = [move_to_huge_pages(x) if needs and x is not None else x for x, needs in pairs]
        out = _allocate_value(self._output, graph)
        arena = self._forward.allocate_intermediates(graph.node_count)
        large = allocate_buffers(self._large, graph.node_count)
        if not self._forward.run_pass(graph, arena, [out, *inputs, *large]):
            return out, [arena, *large], None
        return out, [arena, *large], view_intermediate(arena, self._grades, graph.node_count)

    def run_backward(
        self,
        graph: ReplayGraph,
        inputs: Sequence[Tensor | None],
        intermediates: Sequence[Tensor],
        grad_output: Tensor,
    ) -> list[Tensor | None]:
        gradients = [_allocate_value(value, graph) if value else None for value in self._gradients]
        arena, *large = intermediates
        self._backward.run_pass(graph, arena, [grad_output, *inputs, *large, *gradients])
        return gradients


def _create_operations(tape: Tape, options: PlanOptions) -> SparseOperationList:
    _, nodes, edges, nonzeros, thread_count = options
    entry_count = (nodes + edges // 8) * tape.get_max_width()
    part_count = max(min(entry_count // _ENTRIES_PER_PART, thread_count), 1)
    return SparseOperationList({"nodes": nodes, "edges": edges, "nonzeros": nonzeros}, part_count)


def _create_buffer(value: Value, variable: Hashable) -> Buffer:
    return Buffer(value.axis, value.width, value.dtype, {variable: 1})


def _get_pointers(operations: OperationList) -> list[Pointer]:
    return [pointer for launch in operations.launches for pointer in launch.get_pointers()]


def _store_result(
    operations: OperationList, buffer: Buffer, variable: Hashable, is_saved: bool = False
) -> None:
    """Make `operations` leave the content of `buffer` at the address `variable`."""
    if buffer.address is None and not is_saved:
        buffer.address = {variable: 1}
    else:
        out = Buffer(buffer.axis, buffer.width, buffer.dtype, {variable: 1})
        operations.copy_run(buffer, out, Run(0, 0, 0, buffer.width))


def _allocate_value(value: Value, graph: ReplayGraph) -> Tensor:
    if value.axis is None:
        return TEMPLATES[value.dtype].new_empty(value.shape)
    row_count = graph.node_count if value.axis == "nodes" else graph.edge_count
    return allocate_like(TEMPLATES[value.dtype], row_count, *value.shape)
