"""What a tape holds: the steps of a layer, on a graph of any size."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from manifoldnn.kernels.csr import CsrIndex

type Axis = Literal["nodes", "edges"] | None


@dataclass(eq=False, frozen=True)
class Value:
    """A tensor with one row of `shape` for each node or edge. Without an `axis`, it is one row."""

    axis: Axis
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def width(self) -> int:
        """The number of entries in a row."""
        return math.prod(self.shape)


GRAPH = Value(None, (), torch.int64)
"""Stands for the graph among the arguments of a `Call`."""


class Run(NamedTuple):
    """`width` consecutive entries, copied from each row of an input to the same row of a result."""

    input_index: int
    input_offset: int
    output_offset: int
    width: int


class Step(NamedTuple):
    """One operation of a backend.

    | `operation` | `inputs` | `outputs` | `option` |
    |---|---|---|---|
    | "linear" | x, weight | the product | |
    | "map_rows" | `RowInputs`; c only if it is read | the rows, and any heads | the `RowCall` |
    | "copy" | any | one, zero outside the runs | its `Run`s |
    | "sum" | x, the edges' weights | the sum | |
    | "gated_sum" | key, query, value, the edges' weights | the sum | |
    | "softmax" | the sources' and the targets' terms | the edges' weights | the negative slope |
    | "assume_bounds" | heads, c | | two limits of `head * sqrt(c)` |
    """

    operation: str
    inputs: tuple[Any, ...]
    outputs: tuple[Value, ...]
    option: Any = None


class Call(NamedTuple):
    """A call of a Python function, whose tensors are `Value`s."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    outputs: Sequence[Value]


@dataclass
class Tape:
    """A recorded layer.

    Attributes:
        x: The layer's input.
        weight: The graph's weights.
        weight_messages: The arguments of the layer's calls of `require_nonnegative`.
        prologue: The calls that precede the steps: arithmetic on parameters.
        inputs: What the steps read of the layer's tensors and of the prologue's results.
        steps: The operations from `inputs` to `output`.
        definition: The calls that `steps` replace, which torch can differentiate repeatedly.
        output: The layer's result.
    """

    x: Value = GRAPH
    weight: Value = GRAPH
    weight_messages: list[str] = field(default_factory=list)
    prologue: list[Call] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    definition: list[Call] = field(default_factory=list)
    output: Value = GRAPH

    def get_max_width(self) -> int:
        """Return the most entries that a step writes for one node or edge."""
        return max(value.width for step in self.steps for value in step.outputs if value.axis)


def map_nested(function: Callable[[Any], Any], kind: type, argument: Any) -> Any:
    """Apply `function` to each instance of `kind` in nested lists, tuples and dictionaries."""
    if isinstance(argument, kind):
        return function(argument)
    if isinstance(argument, (list, tuple)):
        items = [map_nested(function, kind, item) for item in argument]
        return items if isinstance(argument, list) else tuple(items)
    if isinstance(argument, dict):
        return {key: map_nested(function, kind, item) for key, item in argument.items()}
    return argument


def get_results(result: Tensor | Sequence[Tensor] | None) -> Sequence[Tensor]:
    """Return the tensors that a function returned."""
    return (result,) if isinstance(result, Tensor) else result or ()


def run_calls(calls: Sequence[Call], values: dict[Value, Any]) -> None:
    """Run `calls` with autograd, and add their results to `values`."""
    for function, args, kwargs, outputs in calls:
        args, kwargs = map_nested(values.__getitem__, Value, (args, kwargs))
        values.update(zip(outputs, get_results(function(*args, **kwargs)), strict=True))


class PlanOptions(NamedTuple):
    """What a plan is specialized for. `max_nonzeros` is 0 unless the layer's input is sparse."""

    needs_grad: tuple[bool, ...]
    max_nodes: int
    max_edges: int
    max_nonzeros: int
    thread_count: int


class ReplayGraph(Protocol):
    """The graph of one replay, and the nonzeros of a sparse input."""

    node_count: int
    edge_count: int

    def get_index(
        self, is_features: bool, is_transposed: bool, needs_weights: bool
    ) -> tuple[CsrIndex, Tensor | None]:
        """Return the edges or the nonzeros by node, and their contiguous weights in that order."""


type ForwardResults = tuple[Tensor, Sequence[Tensor], Tensor | None]
"""The layer's output; the intermediates, which the backward pass reads; and the grades: how many
limits of an assumed bound each node exceeds, or None if all are 0."""


class TapePlan(Protocol):
    """A backend's translation of a tape. Inputs are contiguous, and None for sparse features."""

    is_input_saved: Sequence[bool]
    """Whether the backward pass reads each of `Tape.inputs`. It takes None for the others."""

    def run_forward(self, graph: ReplayGraph, inputs: Sequence[Tensor | None]) -> ForwardResults:
        """Run the tape's steps."""

    def run_backward(
        self,
        graph: ReplayGraph,
        inputs: Sequence[Tensor | None],
        intermediates: Sequence[Tensor],
        grad_output: Tensor,
    ) -> list[Tensor | None]:
        """Return the gradient of each input that requires one."""
