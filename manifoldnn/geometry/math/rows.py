"""Row formulas as functions of tensors."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from manifoldnn.kernels.backend import get_backend
from manifoldnn.kernels.expression import Scalar
from manifoldnn.kernels.row_program import (
    SYMBOLIC_ROW,
    Row,
    RowCall,
    RowInputs,
    RowProgram,
    RowResults,
    Stage,
)

type Formula = Callable[[Row], Scalar | tuple[Scalar, Scalar]]
"""From a row to the scale of its body, or to its new head and that scale."""


def create_row(squared_norm: Scalar, c: Scalar, head: Scalar = None, eps: float = 0.0) -> Row:
    """Return a `Row` without a bias, to call a formula directly."""
    return Row(head, squared_norm, None, None, c, eps)


@cache
def create_stage(formula: Formula) -> tuple[Stage, bool]:
    """Return the stage of a formula, and whether its result has a head."""
    has_head = isinstance(formula(SYMBOLIC_ROW), tuple)

    def compute_outputs(row: Row) -> tuple[Scalar, Scalar, Scalar]:
        head, scale = formula(row) if has_head else (row.head, formula(row))
        return head, scale, 0

    return Stage(compute_outputs), has_head


class RowTerm(NamedTuple):
    """A term of a sum: `program(x, bias)`, or `x` if there is no program."""

    x: Tensor
    program: RowMap | None = None
    bias: Tensor | None = None


class RowMap(RowProgram):
    """A row program that can be called on `[..., columns]` tensors."""

    @classmethod
    def from_formula(cls, formula: Formula, reads_head: bool) -> RowMap:
        stage, writes_head = create_stage(formula)
        return cls([stage], reads_head, writes_head)

    def __call__(
        self, x: Tensor, c: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Return the mapped rows, by default in the dtype of `x`."""
        call = RowCall(self, dtype or _get_float_dtype(x))
        return get_backend(x).map_rows(call, RowInputs(x, None, bias, c))[0]

    def map_sum(
        self,
        terms: Sequence[RowTerm],
        c: Tensor,
        bias: Tensor | None,
        dtypes: tuple[torch.dtype, torch.dtype] | None = None,
        needs_heads: bool = False,
    ) -> RowResults:
        """Map the sum of one or two terms. `dtypes` are those of the terms and of the result."""
        x, first, x_bias = terms[0]
        addend, second, addend_bias = terms[1] if len(terms) > 1 else (None, None, None)
        term_dtype, dtype = dtypes or (_get_float_dtype(x),) * 2
        call = RowCall(self, dtype, (first, second), term_dtype, needs_heads)
        return get_backend(x).map_rows(call, RowInputs(x, addend, bias, c, x_bias, addend_bias))


def _get_float_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.float32
