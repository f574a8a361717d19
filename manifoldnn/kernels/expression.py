"""Traces a scalar formula, differentiates it, and prints it as source code for a backend.

A formula is ordinary arithmetic with torch's elementwise functions, so it also runs on tensors.
Terms are never reordered, because formulas arrange them to avoid cancellation.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, partialmethod
from typing import Any, NamedTuple

import torch

type Scalar = Any
"""A float64 tensor, an `Expression` or a Python number."""

# The partial derivatives of each operation, given its result `y` and its operands.
_DERIVATIVES: dict[str, Callable[..., tuple[Scalar, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y * (1 / b)),
    "abs": lambda y, a: (torch.where(a > 0, 1.0, torch.where(a < 0, -1.0, 0.0)),),
    "sqrt": lambda y, a: (0.5 / y,),
    "exp": lambda y, a: (y,),
    "log": lambda y, a: (1 / a,),
    "log1p": lambda y, a: (1 / (1 + a),),
    "sin": lambda y, a: (torch.cos(a),),
    "cos": lambda y, a: (-torch.sin(a),),
    "tan": lambda y, a: (1 + y * y,),
    "sinh": lambda y, a: (torch.cosh(a),),
    "cosh": lambda y, a: (torch.sinh(a),),
    "tanh": lambda y, a: (1 - y * y,),
    "atan": lambda y, a: (1 / (1 + a * a),),
    "atan2": lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "asinh": lambda y, a: (torch.rsqrt(1 + a * a),),
    "atanh": lambda y, a: (1 / (1 - a * a),),
}

INFIX_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
FUNCTIONS = tuple(name for name in _DERIVATIVES if name not in INFIX_OPERATORS)
"""The functions that a backend must be able to print, besides "where" and "not"."""


def is_constant(value: Scalar, constant: float) -> bool:
    """Return whether `value` is the Python number `constant`."""
    return isinstance(value, (int, float)) and value == constant


def multiply_scalars(left: Scalar, right: Scalar) -> Scalar:
    """Return `left * right`, without an operation where a factor is the constant 0 or 1."""
    if is_constant(left, 0) or is_constant(right, 0):
        return 0
    return right if is_constant(left, 1) else left if is_constant(right, 1) else left * right


def _apply_operation(operation: str, *operands: Scalar) -> Expression:
    return Expression(operation, operands, get_inputs(operands))


def _clamp_value(value: Scalar, min: Scalar = None, max: Scalar = None) -> Scalar:  # noqa: A002
    value = value if min is None else torch.where(value < min, min, value)
    return value if max is None else torch.where(value > max, max, value)


def _raise_to_power(base: Scalar, exponent: Scalar) -> Scalar:
    if isinstance(exponent, (int, float)) and exponent < 0:
        return 1 / _raise_to_power(base, -exponent)
    if isinstance(exponent, (int, float)) and exponent <= 16 and (2 * exponent) % 1 == 0:
        if exponent < 1:
            return torch.sqrt(base) if exponent else 1
        return multiply_scalars(base, _raise_to_power(base, exponent - 1))
    return torch.exp(exponent * torch.log(base))


_TORCH_FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    **{name: partial(_apply_operation, name) for name in (*FUNCTIONS, "where")},
    "rsqrt": lambda a: 1 / torch.sqrt(a),
    "square": lambda a: a * a,
    "pow": _raise_to_power,
    "clamp": _clamp_value,
    "clamp_min": _clamp_value,
    "clamp_max": lambda a, limit: _clamp_value(a, max=limit),
}


class Expression:
    """A node in the graph of a traced formula.

    Attributes:
        operation: The operation's name, or for an input the input's name.
        operands: Expressions and numbers; empty for an input.
        inputs: The names of the inputs that the value depends on.
    """

    __slots__ = ("inputs", "operands", "operation")

    def __init__(self, operation: str, operands: Sequence[Scalar], inputs: frozenset[str]) -> None:
        self.operation, self.operands, self.inputs = operation, operands, inputs

    @classmethod
    def create_input(cls, name: str) -> Expression:
        """Return the expression for the input `name`."""
        return cls(name, (), frozenset([name]))

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Scalar], types: object, args: Any = (), kwargs: Any = None
    ) -> Scalar:
        if function.__name__ not in _TORCH_FUNCTIONS:
            raise TypeError(
                f"A formula cannot use torch.{function.__name__}. It may use Python numbers, "
                f"arithmetic, comparisons and {', '.join(_TORCH_FUNCTIONS)}."
            )
        return _TORCH_FUNCTIONS[function.__name__](*args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., Scalar]:
        if name not in _TORCH_FUNCTIONS or name == "where":
            raise AttributeError(f"A value in a formula has no method {name!r}.")
        return partial(_TORCH_FUNCTIONS[name], self)

    def __bool__(self) -> bool:
        raise TypeError("A formula cannot branch on a row's values with `if`. Use torch.where.")

    def _apply_method(self, operation: str, *others: Scalar) -> Expression:
        return _apply_operation(operation, self, *others)

    def _apply_reflected(self, operation: str, other: Scalar) -> Expression:
        return _apply_operation(operation, other, self)

    __add__, __radd__ = partialmethod(_apply_method, "add"), partialmethod(_apply_reflected, "add")
    __sub__, __rsub__ = partialmethod(_apply_method, "sub"), partialmethod(_apply_reflected, "sub")
    __mul__, __rmul__ = partialmethod(_apply_method, "mul"), partialmethod(_apply_reflected, "mul")
    __truediv__, __rtruediv__ = (
        partialmethod(_apply_method, "div"),
        partialmethod(_apply_reflected, "div"),
    )
    __lt__, __le__ = partialmethod(_apply_method, "lt"), partialmethod(_apply_method, "le")
    __gt__, __ge__ = partialmethod(_apply_method, "gt"), partialmethod(_apply_method, "ge")
    __and__, __or__ = partialmethod(_apply_method, "and"), partialmethod(_apply_method, "or")
    __invert__, __abs__ = partialmethod(_apply_method, "not"), partialmethod(_apply_method, "abs")
    __neg__, __pow__ = partialmethod(_apply_method, "mul", -1.0), _raise_to_power

    # Identity, the default, would silently select one branch of a `where` for every row.
    def __eq__(self, other: Scalar) -> Scalar:
        return self._apply_method("le", other) & self._apply_method("ge", other)

    def __ne__(self, other: Scalar) -> Scalar:
        return ~(self == other)


def get_inputs(values: Iterable[Scalar]) -> frozenset[str]:
    """Return the names of the inputs that any of `values` depends on."""
    return frozenset().union(*(v.inputs for v in values if isinstance(v, Expression)))


def _sort_topologically(outputs: Iterable[Scalar]) -> list[Expression]:
    nodes: dict[int, Expression] = {}

    def visit_node(node: Scalar) -> None:
        if isinstance(node, Expression) and id(node) not in nodes:
            for operand in node.operands:
                visit_node(operand)
            nodes[id(node)] = node

    for output in outputs:
        visit_node(output)
    return list(nodes.values())


def differentiate_outputs(
    outputs: Mapping[str, Scalar], inputs: Iterable[str]
) -> dict[str, Scalar]:
    """Return "grad_<input>" for each input, by reverse mode.

    The results read the gradient of each output from a new input, "grad_<output>".
    """
    gradients: dict[int | str, Scalar] = {}

    def accumulate_gradient(node: Scalar, gradient: Scalar) -> None:
        if isinstance(node, Expression):
            key = id(node) if node.operands else node.operation
            gradients[key] = gradients[key] + gradient if key in gradients else gradient

    for name, output in outputs.items():
        accumulate_gradient(output, Expression.create_input(f"grad_{name}"))
    for node in reversed(_sort_topologically(outputs.values())):
        if (gradient := gradients.get(id(node))) is None:
            continue
        if node.operation == "where":
            condition, if_true, if_false = node.operands
            accumulate_gradient(if_true, torch.where(condition, gradient, 0.0))
            accumulate_gradient(if_false, torch.where(condition, 0.0, gradient))
        elif node.operation in _DERIVATIVES:
            derivatives = _DERIVATIVES[node.operation](node, *node.operands)
            for operand, derivative in zip(node.operands, derivatives, strict=True):
                accumulate_gradient(operand, multiply_scalars(gradient, derivative))
    return {f"grad_{name}": gradients.get(name, 0.0) for name in inputs}


class Assignment(NamedTuple):
    """The statement `target = code`, whose value depends on `inputs`."""

    target: str
    code: str
    inputs: frozenset[str]


def generate_assignments(
    outputs: Mapping[str, Scalar],
    templates: Mapping[str, str],
    format_number: Callable[[float], str],
) -> list[Assignment]:
    """Return statements that compute each output from variables named after the inputs.

    Args:
        outputs: The value of each output variable.
        templates: The format string of "where", "not" and each of `FUNCTIONS`.
        format_number: Prints a float64 constant.
    """
    variables: dict[int, str] = {}
    assignments: dict[str, Assignment] = {}

    def format_operand(value: Scalar) -> str:
        return variables[id(value)] if isinstance(value, Expression) else format_number(value + 0.0)

    for node in _sort_topologically(outputs.values()):
        if not node.operands:
            variables[id(node)] = node.operation
            continue
        operator = INFIX_OPERATORS.get(node.operation)
        template = f"{{}} {operator} {{}}" if operator else templates[node.operation]
        code = template.format(*map(format_operand, node.operands))
        assignment = Assignment(f"v{len(assignments)}", code, node.inputs)
        variables[id(node)] = assignments.setdefault(code, assignment).target
    results = [Assignment(k, format_operand(v), get_inputs([v])) for k, v in outputs.items()]
    return [*assignments.values(), *results]
