"""Compiles a traced formula to run on a block of rows.

A block is a float64 table with `BLOCK_ROWS` entries per field. Loops call a formula by its address,
so that one compiled loop serves every formula.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from manifoldnn.kernels.expression import (
    FUNCTIONS,
    Assignment,
    Scalar,
    generate_assignments,
    get_inputs,
)
from manifoldnn.kernels.numba_backend.elementary import REPLACED_FUNCTIONS
from manifoldnn.kernels.numba_backend.launch import compile_entry_point

CACHED_FIELD_COUNT = 16
"""How many costly values a formula keeps for its gradient, which recomputes any others."""

_TEMPLATES = {name: f"call_intrinsic({name!r}, {{}})" for name in FUNCTIONS} | {
    **{name: f"elementary.{name}({{}})" for name in REPLACED_FUNCTIONS},
    "abs": "abs({})",
    "atan2": "call_intrinsic('atan2', {}, {})",
    "where": "select_values({}, {}, {})",
    "not": "~{}",
}
_COSTLY_PATTERNS = " / ", "call_intrinsic", "elementary"
_SOURCE = """\
import math
from numba.types import CPointer, float64
from manifoldnn.kernels.numba_backend import elementary
from manifoldnn.kernels.numba_backend.block_values import call_intrinsic, create_intrinsic
from manifoldnn.kernels.numba_backend.block_values import select_values

FRAME_TYPE = CPointer(float64)

@create_intrinsic
def evaluate_formula(block):
    {}

def run(block):
    evaluate_formula(block)
"""

# The C functions must outlive every table of their addresses.
_compiled: dict[str, Any] = {}


def _format_number(value: float) -> str:
    return (
        repr(value)
        if math.isfinite(value)
        else repr(value).replace("inf", "math.inf").replace("nan", "math.nan")
    )


def _generate_statements(outputs: Mapping[str, Scalar]) -> list[Assignment]:
    return generate_assignments(outputs, _TEMPLATES, _format_number)


def compile_formula(
    outputs: Mapping[str, Scalar],
    fields: Sequence[str],
    shared: frozenset[str],
    forward: Mapping[str, Scalar] | None = None,
) -> int:
    """Return the address of a function that computes the `outputs` fields of a block.

    Args:
        outputs: The traced value of each field to write.
        fields: The block's fields, in order.
        shared: The input fields whose first entry holds for all rows.
        forward: If given, the block has `CACHED_FIELD_COUNT` more fields, for the quotients and
            function values in this formula. If it is `outputs`, the function writes them. If not,
            it reads them, so that of `forward` must have run on the block.
    """
    values = {**(forward or {}), **outputs}
    lines = [
        f"{name} = block.load_field({fields.index(name)}, {name in shared})"
        for name in sorted(get_inputs(values.values()))
    ]
    # The statements of `forward` come first in `values`, so its variables have the same names.
    costly = [
        target
        for target, code, inputs in _generate_statements(forward or {})
        if not inputs <= shared and any(pattern in code for pattern in _COSTLY_PATTERNS)
    ]
    cached = dict(zip(costly[:CACHED_FIELD_COUNT], count(len(fields)), strict=False))
    for target, code, _ in _generate_statements(values):
        if target in outputs:
            lines.append(f"block.store_field({fields.index(target)}, {code})")
        elif target in cached and forward is outputs:
            lines.append(f"block.store_field({cached[target]}, {target} := {code})")
        elif target in cached:
            lines.append(f"{target} = block.load_field({cached[target]}, False)")
        elif target not in values:
            lines.append(f"{target} = {code}")
    source = _SOURCE.format("\n    ".join(lines or ["pass"]))
    if source not in _compiled:
        _compiled.setdefault(source, compile_entry_point(source))
    return _compiled[source].address
