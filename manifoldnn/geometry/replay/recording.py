"""A layer's tape: how it is recorded, and how it is replayed under autograd."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manifoldnn.kernels.backend import get_backend, is_plain_tensor
from manifoldnn.kernels.kernel_backend import (
    compute_differentiable_gradients,
    needs_differentiable_backward,
)
from manifoldnn.kernels.memory import round_up_to_power_of_two
from manifoldnn.kernels.tape.recorder import (
    ROW_COUNTS,
    Recorder,
    UnsupportedOperationError,
    require_support,
)
from manifoldnn.kernels.tape.simplify import simplify_tape
from manifoldnn.kernels.tape.steps import GRAPH, PlanOptions, Tape, TapePlan, Value, run_calls
from manifoldnn.sparse.cache import get_version
from manifoldnn.sparse.recording import RecordedGraph, ReplayedGraph, create_placeholder_graph

# With a larger matrix, BLAS gains more than a replay does.
_MAX_MATRIX_ENTRIES = 1 << 17


class Recording:
    """A tape with its plans. `sources` are the values of x, the weights and the layer's tensors."""

    def __init__(self, tape: Tape, sources: list[Value]) -> None:
        self.tape, self._sources = tape, sources
        values = sources + [value for call in tape.prologue for value in call.outputs]
        self._indices = list(map(values.index, tape.inputs))
        self._plans: dict[Hashable, TapePlan] = {}

    def run_forward(self, graph: ReplayedGraph, tensors: Sequence[Tensor | None]) -> Replay:
        """Replay the tape on the tensors of its `sources`. Sparse features are None."""
        tape, nonzeros, is_enabled = self.tape, graph.nonzeros, torch.is_grad_enabled()
        for message in tape.weight_messages:
            graph.graph.require_nonnegative(message)
        if tape.prologue:
            values = dict(zip(self._sources, tensors, strict=True))
            run_calls(tape.prologue, values)
            tensors = list(values.values())
        inputs = [None if (x := tensors[i]) is None else x.contiguous() for i in self._indices]
        key = (
            tuple([is_enabled and x is not None and x.requires_grad for x in inputs]),
            round_up_to_power_of_two(graph.node_count),
            round_up_to_power_of_two(graph.edge_count),
            round_up_to_power_of_two(nonzeros.topology.edge_count) if nonzeros else 0,
            torch.get_num_threads(),
        )
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = get_backend(graph.graph.edge_index).plan_tape(
                tape, PlanOptions(*key)
            )
        return Replay(tape, plan, graph, inputs, *plan.run_forward(graph, inputs))


class Replay(NamedTuple):
    """A finished forward pass. The last three fields are its `ForwardResults`."""

    tape: Tape
    plan: TapePlan
    graph: ReplayedGraph
    inputs: list[Tensor | None]
    output: Tensor
    intermediates: Sequence[Tensor]
    grades: Tensor | None

    def attach_backward(self, output: Tensor, x: Tensor) -> Tensor:
        """Return `output` with this pass's gradient. `x` is the layer's input."""
        if not torch.is_grad_enabled():
            return output
        return _AttachBackward.apply((self, output, x), *self.inputs)


class _AttachBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, arguments: tuple[Replay, Tensor, Tensor], *inputs: Tensor | None
    ) -> Tensor:
        (tape, plan, graph, _, _, intermediates, _), out, x = arguments
        pairs = list(zip(inputs, plan.is_input_saved, strict=True))
        # Sparse features are no input, but autograd must notice if their values are edited.
        values = None if graph.nonzeros is None else graph.nonzeros.weight
        ctx.save_for_backward(
            values, *[t if is_saved else None for t, is_saved in pairs], *intermediates
        )
        # Only a differentiable backward pass reads the others, so a caller may edit them in place.
        others = [None if is_saved else x if t is None else t for t, is_saved in pairs]
        ctx.state = tape, plan, graph, [t if t is None else (t, get_version(t)) for t in others]
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (_, *tensors), (tape, plan, graph, others) = ctx.saved_tensors, ctx.state
        saved, intermediates = tensors[: len(others)], tensors[len(others) :]
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del (
                ctx.state
            )  # As with the saved tensors, a loss that is kept must not keep the inputs.
        if not needs_differentiable_backward(grad_output):
            saved = [None if x is None else x.contiguous() for x in saved]
            return None, *plan.run_backward(graph, saved, intermediates, grad_output.contiguous())
        if any(get_version(x) != version for x, version in filter(None, others)):
            raise RuntimeError(
                "An input of a layer was modified by an inplace operation, but create_graph=True "
                "and batched gradients need its old value."
            )
        inputs = [other[0] if other else x for x, other in zip(saved, others, strict=True)]
        constants = dict(zip(tape.inputs, inputs, strict=True)) | {GRAPH: graph.graph}

        def evaluate_definition(*tensors: Tensor | None) -> Tensor:
            pairs = zip(tape.inputs, tensors, strict=True)
            values = constants | {value: x for value, x in pairs if x is not None}
            run_calls(tape.definition, values)
            return values[tape.output]

        variables = [
            x if needs else None for x, needs in zip(inputs, ctx.needs_input_grad[1:], strict=True)
        ]
        return None, *compute_differentiable_gradients(evaluate_definition, variables, grad_output)


def record_layer(
    update: Callable[..., Any],
    x: Tensor,
    tensors: Sequence[Tensor | None],
    min_assumed_width: float,
) -> Recording | None:
    """Record `update(x, graph)`, or return None if it does anything that a tape cannot hold.

    Args:
        update: The layer's computation.
        x: An example of its input.
        tensors: Examples of the arguments of `Recording.run_forward`.
        min_assumed_width: See `Recorder`.
    """
    is_sparse, weight, tensors = tensors[0] is None, tensors[1], tensors[2:]
    recorder = Recorder(create_placeholder_graph(), min_assumed_width)
    tape = recorder.tape
    x = torch.zeros(ROW_COUNTS["nodes"], x.size(1), dtype=x.dtype, device="cpu")
    try:
        tape.x = recorder.declare_input(x, "nodes")
        if weight is not None:
            placeholder = weight.new_zeros(ROW_COUNTS["edges"], *weight.shape[1:])
            weight = placeholder.requires_grad_(weight.requires_grad)
            tape.weight = recorder.declare_input(weight, "edges")
        sources = [
            recorder.declare_input(t, None) if is_plain_tensor(t) else Value(None, (), x.dtype)
            for t in tensors
        ]
        graph = RecordedGraph(recorder, weight)
        with torch.no_grad(), recorder:
            out = update(x, graph)
        require_support(isinstance(out, Tensor), "several results")
        tape.output = recorder.get_value(out)
        simplify_tape(tape)
        for step in tape.steps:
            if is_sparse and tape.x in step.inputs:
                require_support(step.operation == "linear", "another use of sparse features")
            elif step.operation == "linear":
                require_support(step.inputs[1].width <= _MAX_MATRIX_ENTRIES, "a large matrix")
    except UnsupportedOperationError, IndexError, RuntimeError, TypeError, ValueError:
        # If the cause is bad input, the layer raises the error again, with the real sizes.
        return None
    return Recording(tape, [tape.x, tape.weight, *sources])
