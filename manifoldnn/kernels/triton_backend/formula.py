"""Prints traced formulas and their derivatives as Triton functions of one tile."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from manifoldnn.kernels.expression import (
    FUNCTIONS,
    Scalar,
    differentiate_outputs,
    generate_assignments,
)
from manifoldnn.kernels.generated import import_source
from manifoldnn.kernels.pair_formula import Pair, PairFormula
from manifoldnn.kernels.row_program import STAGE_OUTPUTS, Row, RowProgram, Stage

_TEMPLATES = {name: f"elementary.{name}({{}})" for name in FUNCTIONS} | {
    "abs": "tl.abs({})",
    "atan2": "elementary.atan2({}, {})",
    "where": "tl.where({}, {}, {})",
    "not": "~{}",
}
_HEADER = """\
import triton
import triton.language as tl
from manifoldnn.kernels.triton_backend.formula import compute_dots
from manifoldnn.kernels.triton_backend.launch import elementary
"""
_INPUTS = ", ".join(Row._fields)
_DIFFERENTIATED = Row._fields[:-1]


@triton.jit
def compute_dots(x, y):
    """Return the float64 inner products of the rows of two tiles, `[1, rows, 1]`."""
    return tl.sum(tl.sum(x.to(tl.float64) * y.to(tl.float64), 0, keep_dims=True), 2, keep_dims=True)


class TileFunctions(NamedTuple):
    """A function of one tile and its derivative. Scalars are `[1, rows, 1]` float64."""

    forward: triton.JITFunction
    backward: triton.JITFunction


def _format_number(value: float) -> str:
    # Triton would round a bare literal to float32.
    literal = repr(value) if math.isfinite(value) else f'float("{value}")'
    return f"tl.full(c.shape, {literal}, tl.float64)"


def _format_function(name: str, parameters: str, lines: list[str]) -> str:
    return f"\n@triton.jit\ndef {name}({parameters}):\n" + "".join(f"    {x}\n" for x in lines)


def _format_formula(name: str, parameters: str, outputs: Mapping[str, Scalar]) -> str:
    assignments = generate_assignments(outputs, _TEMPLATES, _format_number)
    lines = [f"{target} = {code}" for target, code, _ in assignments]
    return _format_function(name, parameters, [*lines, f"return {', '.join(outputs)}"])


def _format_inputs(index: int) -> str:
    return f"head{index}, squared_norm{index}, bias_dot{index}, bias_squared_norm, c, eps"


def _generate_forward(index: int, stage: Stage) -> Iterator[str]:
    body, result = f"body{index}", f"body{index + 1}"
    yield f"squared_norm{index} = " + (f"compute_dots({body}, {body})" if stage.reads_norm else "c")
    yield f"bias_dot{index} = " + (f"compute_dots({body}, bias)" if stage.reads_bias else "c")
    outputs = f"head{index + 1}, scale{index}, bias_scale{index}"
    yield f"{outputs} = stage{index}({_format_inputs(index)})"
    yield f"{result} = {body}" + f" * scale{index}.to(body0.dtype)" * stage.scales
    if stage.adds_bias:
        yield f"{result} += bias * bias_scale{index}.to(body0.dtype)"
    if stage.relu:
        yield f"{result} = tl.where({result} < 0, 0, {result})"


def _generate_backward(index: int, stage: Stage) -> Iterator[str]:
    body = f"body{index}"
    if stage.relu:
        yield f"grad_body = tl.where(body{index + 1} <= 0, 0, grad_body)"
    yield "grad_scale = " + (f"compute_dots(grad_body, {body})" if stage.scales else "c")
    yield "grad_bias_scale = " + ("compute_dots(grad_body, bias)" if stage.adds_bias else "c")
    yield (
        "grad_head, grad_norm, grad_dot, grad_bias_norm, grad_stage_c = "
        f"stage{index}_backward({_format_inputs(index)}, grad_head, grad_scale, grad_bias_scale)"
    )
    yield "grad_c += grad_stage_c"
    if stage.adds_bias:
        yield f"grad_bias += grad_body * bias_scale{index}.to(body0.dtype)"
    if stage.scales:
        yield f"grad_body *= scale{index}.to(body0.dtype)"
    if stage.reads_norm:
        yield f"grad_body += {body} * (2 * grad_norm).to(body0.dtype)"
    if stage.reads_bias:
        yield "grad_body += bias * grad_dot.to(body0.dtype)"
        yield f"grad_bias += {body} * grad_dot.to(body0.dtype)"
        yield "grad_bias += bias * (2 * grad_bias_norm).to(body0.dtype)"


def _generate_source(program: RowProgram) -> str:
    """Return the module that defines the `TileFunctions`. `c` replaces any unused value."""
    source, stages = "", list(enumerate(program.stages))
    gradients = ", ".join(f"grad_{name}" for name in STAGE_OUTPUTS)
    for index, stage in stages:
        derivatives = differentiate_outputs(stage.outputs, _DIFFERENTIATED)
        source += _format_formula(f"stage{index}", _INPUTS, stage.outputs)
        source += _format_formula(f"stage{index}_backward", f"{_INPUTS}, {gradients}", derivatives)

    def join_stages(generate: Callable[[int, Stage], Iterator[str]], step: int) -> list[str]:
        return [line for index, stage in stages[::step] for line in generate(index, stage)]

    forward = ["bias_squared_norm = compute_dots(bias, bias)", *join_stages(_generate_forward, 1)]
    parameters, count = "head0, body0, bias, c, eps", len(stages)
    backward = [
        *forward,
        "grad_bias, grad_c = tl.zeros_like(body0), tl.zeros_like(c)",
        *join_stages(_generate_backward, -1),
        "return grad_head, grad_body, grad_bias, grad_c",
    ]
    forward.append(f"return head{count}, body{count}, head1")
    source += _format_function("forward", parameters, forward)
    return source + _format_function("backward", f"{parameters}, grad_head, grad_body", backward)


def _import_functions(source: str) -> TileFunctions:
    module = import_source(_HEADER + source)
    return TileFunctions(module.forward, module.backward)


@cache
def get_tile_functions(program: RowProgram) -> TileFunctions:
    """Return the functions of a row program.

    `forward` maps `(head, body, bias, c, eps)` to `(head, body, first_head)`. `backward` maps the
    same and `(grad_head, grad_body)` to each row's `(grad_head, grad_body, grad_bias, grad_c)`.
    """
    return _import_functions(_generate_source(program))


@cache
def get_pair_functions(formula: PairFormula) -> TileFunctions:
    """Return the functions of the fields of a `Pair`. `backward` also takes `grad_value`."""
    inputs = ", ".join(Pair._fields)
    derivatives = differentiate_outputs(formula.outputs, Pair._fields)
    return _import_functions(
        _format_formula("forward", inputs, formula.outputs)
        + _format_formula("backward", f"{inputs}, grad_value", derivatives)
    )
