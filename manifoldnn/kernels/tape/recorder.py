"""Records a tape, by running a layer on a few placeholder rows.

The recorder sees each call of torch before it runs, and stops at the first one that has no step.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from itertools import accumulate, pairwise
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from manifoldnn.kernels.reference import Backend
from manifoldnn.kernels.row_program import (
    ADD_BIAS,
    RELU,
    RowCall,
    RowInputs,
    RowProgram,
    RowResults,
    Stage,
    has_row_shapes,
)
from manifoldnn.kernels.tape.steps import (
    GRAPH,
    Axis,
    Call,
    Run,
    Step,
    Tape,
    Value,
    get_results,
    map_nested,
)

ROW_COUNTS: dict[Axis, int] = {"nodes": 5, "edges": 7}
"""The sizes of the placeholders. No step depends on them."""

_METADATA = {"dim", "size", "numel", "shape", "ndim", "dtype", "device", "layout", "requires_grad"}
_METADATA |= {"is_cpu", "is_cuda", "is_meta", "is_floating_point", "is_contiguous", "promote_types"}
_COPIES = {"__getitem__", "unsqueeze", "squeeze", "flatten", "unflatten", "diagonal", "contiguous"}
_COPIES |= {"split", "unbind", "cat", "pad"}
_SCALAR_FUNCTIONS = {"add", "mul", "div", "exp", "tanh", "double"}

_IDENTITY, _ADD_BIAS, _RELU, _SCALE = (
    RowProgram(stages, reads_head=False, writes_head=False)
    for stages in ([], [ADD_BIAS], [RELU], [Stage(lambda row: (row.head, row.c, 0))])
)


@lru_cache
def _get_division(divisor: int) -> RowProgram:
    return RowProgram([Stage(lambda row: (row.head, 1 / divisor, 0))], False, False)


class UnsupportedOperationError(Exception):
    """The layer does something that a tape cannot hold."""


def require_support(is_supported: object, operation: str) -> None:
    """Raise an `UnsupportedOperationError` unless `is_supported`."""
    if not is_supported:
        raise UnsupportedOperationError(operation)


def get_recorder() -> Recorder | None:
    """Return this thread's active recorder."""
    if not torch._C._is_torch_function_mode_enabled():
        return None
    mode = torch.overrides._get_current_function_mode()
    return mode if isinstance(mode, Recorder) else None


class Recorder(TorchFunctionMode):
    """Within a `with` block, appends the operations on declared tensors to `tape`.

    Args:
        graph: The placeholder graph, which is `GRAPH` in the tape.
        min_assumed_width: From this many columns, a route that assumes a bound is worth its risk.
            If this is infinite, no route may assume one.
    """

    def __init__(self, graph: object, min_assumed_width: float) -> None:
        super().__init__()
        self.graph, self.min_assumed_width, self.tape = graph, min_assumed_width, Tape()
        # Each entry keeps its tensor alive, so that no other tensor gets the same id.
        self._values: dict[int, tuple[Tensor, Value]] = {}
        self._externals: set[Value] = set()
        self._aliased: set[Value] = set()

    def declare_input(self, x: Tensor, axis: Axis) -> Value:
        """Return the value of a tensor that each replay will supply."""
        require_support(id(x) not in self._values, "a tensor under two names")
        self._externals.add(value := self._create_value(x, axis))
        return value

    def get_value(self, x: Tensor) -> Value:
        """Return the value of an input or of a recorded result."""
        require_support(id(x) in self._values, "a tensor from outside the layer")
        is_float = x.dtype in (torch.float32, torch.float64)
        require_support(is_float and x.numel(), "an empty tensor, or another dtype")
        return self._values[id(x)][1]

    def _create_value(self, x: Tensor, axis: Axis) -> Value:
        require_support(axis is None or x.shape[:1] == (ROW_COUNTS[axis],), "a change of rows")
        value = Value(axis, tuple(x.shape[axis is not None :]), x.dtype)
        self._values[id(x)] = x, value
        return value

    def record_call(
        self, function: Callable[..., Any], axis: Axis, *args: Any, **kwargs: Any
    ) -> tuple[Any, list[Value]]:
        """Return the result of a call, and its values. Add the call to the tape's definition."""
        symbolic_args, symbolic_kwargs = map_nested(self.get_value, Tensor, (args, kwargs))
        symbolic_args = [GRAPH if x is self.graph else x for x in symbolic_args]
        result = function(*args, **kwargs)
        outputs = [self._create_value(x, axis) for x in get_results(result)]
        self.tape.definition.append(Call(function, symbolic_args, symbolic_kwargs, outputs))
        return result, outputs

    def add_step(
        self, operation: str, inputs: Sequence[Any], outputs: Sequence[Value], option: Any = None
    ) -> None:
        """Add a step, whose `inputs` are values, tensors or None."""
        values = map_nested(self.get_value, Tensor, inputs)
        for value in values:
            if value in self._externals and value not in self.tape.inputs:
                self.tape.inputs.append(value)
        self.tape.steps.append(Step(operation, values, tuple(outputs), option))

    def map_rows(self, call: RowCall, inputs: RowInputs) -> RowResults:
        """`Backend.map_rows`, as a step."""
        with torch._C.DisableTorchFunction():
            axis = self._validate_rows(call, inputs)
            results, outputs = self.record_call(partial(_map_rows, call), axis, *inputs)
            self.add_step("map_rows", inputs, outputs[: 1 + call.needs_heads], call)
        return results

    def assume_bounds(self, heads: Tensor, c: Tensor, limits: tuple[float, float]) -> None:
        """Assume that each `head * sqrt(c)` is at most `limits[0]`, which a replay then tests.

        It replaces the output of a node that exceeds the limit; past `limits[1]`, the gradient too.
        """
        self.add_step("assume_bounds", (heads, c), (), limits)

    def _validate_rows(self, call: RowCall, inputs: RowInputs) -> Axis:
        x, addend, *others = map_nested(self.get_value, Tensor, inputs)
        has_fixed_others = not any(value and value.axis for value in others)
        is_supported = (addend or x).axis == x.axis != "edges" and has_fixed_others
        inputs = inputs._replace(c=torch.ones(())) if inputs.c is None else inputs
        require_support(is_supported and x.shape and has_row_shapes(call, inputs), "broadcasting")
        return x.axis

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        name = function.__self__.__name__ if name == "__get__" else name
        if name in _METADATA:
            return function(*args, **kwargs)
        operands: list[Tensor] = []
        map_nested(operands.append, Tensor, (args, kwargs))
        values = [self.get_value(x) for x in operands]
        if name == "to" and function(*args, **kwargs) is args[0]:
            return args[0]
        if name in _COPIES:
            return self._record_copy(values, function, *args, **kwargs)
        if name in _SCALAR_FUNCTIONS and all(v in self._externals and not v.axis for v in values):
            result, outputs = self.record_call(function, None, *args, **kwargs)
            self.tape.prologue.append(self.tape.definition.pop())
            self._externals.update(outputs)
            return result
        if name == "dropout" and 0 in (kwargs.get("training"), kwargs.get("p")):
            return args[0]
        if name == "mean" and args[1:] == (-2,) and not kwargs:
            return self._record_mean(args[0])
        is_in_place = kwargs.pop("inplace", False) or name.endswith("_")
        is_plain = not kwargs and all(x is None or isinstance(x, Tensor) for x in args)
        require_support(is_plain and values and values[0].axis, name)
        if is_in_place:
            require_support(values[0] not in self._aliased | self._externals, name)
        result = self._record_arithmetic(name.removesuffix("_"), *args)
        if is_in_place:
            require_support(result.dtype is args[0].dtype, name)
            self._values[id(args[0])] = args[0], self.get_value(result)
        return args[0] if is_in_place else result

    def _record_arithmetic(self, name: str, x: Tensor, *others: Any) -> Tensor:
        """Record a function of torch as a product or as a row program."""
        require_support(all(t is None or t.dtype is x.dtype for t in others), "type promotion")
        if name == "linear":
            return self._record_linear(x, *others)
        addend = bias = scale = None
        match name, others:
            case "add", [bias] if not self.get_value(bias).axis:
                call = RowCall(_ADD_BIAS, x.dtype)
            case "add", [addend]:
                call, bias = RowCall(_IDENTITY, x.dtype), None
            case "addcmul", [scale, addend]:
                call = RowCall(_IDENTITY, x.dtype, (None, _SCALE))
            case "relu", []:
                call = RowCall(_RELU, x.dtype)
            case _:
                raise UnsupportedOperationError(name)
        inputs = RowInputs(x, addend, bias, cast(Tensor, scale))
        return self._record_rows(call, inputs, getattr(torch, name), x, *others)

    def _record_mean(self, x: Tensor) -> Tensor:
        """Record `x.mean(-2)` as additions of its slices, and a division."""
        terms = self._record_copy([self.get_value(x)], torch.unbind, x, -2)
        total = reduce(partial(self._record_arithmetic, "add"), terms)
        call = RowCall(_get_division(len(terms)), x.dtype)
        inputs = RowInputs(total, None, None, cast(Tensor, None))
        return self._record_rows(call, inputs, torch.div, total, len(terms))

    def _record_rows(
        self, call: RowCall, inputs: RowInputs, function: Callable[..., Tensor], *args: Any
    ) -> Tensor:
        """Record `function(*args)`, which `call` evaluates."""
        out, outputs = self.record_call(function, self._validate_rows(call, inputs), *args)
        self.add_step("map_rows", inputs, outputs, call)
        return out

    def _record_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        is_matrix = weight.dim() == 2 and not self.get_value(weight).axis
        require_support(is_matrix and x.dim() > 1 and self.get_value(x).axis == "nodes", "linear")
        out, outputs = self.record_call(F.linear, "nodes", x, weight)
        self.add_step("linear", (x, weight), outputs)
        return out if bias is None else self._record_arithmetic("add", out, bias)

    def _record_copy(
        self, values: list[Value], function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Record a function that only moves entries within rows, by applying it to their labels."""
        axis = values[0].axis
        require_support(len({(v.axis, v.dtype) for v in values}) == 1, "mixed operands")
        row_count = ROW_COUNTS.get(axis, 1)
        # An entry's label counts from 1 through the operands' rows, placed side by side.
        offsets = [0, *accumulate(v.width for v in values)]
        labels = torch.arange(1, row_count * offsets[-1] + 1).view(row_count, -1)
        parts = iter(labels.split([v.width for v in values], 1))
        labeled = map_nested(lambda x: next(parts).reshape(x.shape), Tensor, (args, kwargs))
        moved = function(*labeled[0], **labeled[1])
        result, outputs = self.record_call(function, axis, *args, **kwargs)
        for output, rows in zip(outputs, get_results(moved), strict=True):
            rows = rows.reshape(row_count, -1)
            expected = (rows[0] + labels[:, :1] - 1) * (rows[0] > 0)
            require_support(torch.equal(rows, expected), "a copy between rows")
            self.add_step("copy", values, [output], list(_find_runs(rows[0] - 1, offsets)))
        self._aliased.update(values, outputs)
        return result


def _find_runs(columns: Tensor, offsets: list[int]) -> Iterator[Run]:
    """Split `columns` of the concatenated inputs into runs. A column of -1 is in none."""
    indices = torch.searchsorted(torch.tensor(offsets), columns, right=True) - 1
    is_break = (columns.diff() != (indices[1:] >= 0)) | (indices.diff() != 0)
    for start, end in pairwise([0, *(is_break.nonzero()[:, 0] + 1).tolist(), len(columns)]):
        if (index := int(indices[start])) >= 0:
            yield Run(index, int(columns[start]) - offsets[index], start, end - start)


def _map_rows(call: RowCall, *inputs: Any) -> RowResults:
    return Backend().map_rows(call, RowInputs(*inputs))
