"""The tracer's values and derivatives, once compiled, against torch's autograd."""

import mpmath
import pytest
import torch
from torch.testing import assert_close

from manifoldnn import RadialGeometry
from manifoldnn.geometry.math.rows import RowMap, create_row
from manifoldnn.kernels.expression import FUNCTIONS
from manifoldnn.kernels.numba_backend.elementary import REPLACED_FUNCTIONS


def use_every_function(row):
    z = row.squared_norm / (2 + row.squared_norm) * row.c
    total = sum(k * getattr(torch, name)(z) for k, name in enumerate(FUNCTIONS) if name != "atan2")
    total = total + torch.atan2(z, 1 - z) + z**3 + z**-0.5 + (z + 1) ** 0.3 - z.square() + abs(-z)
    is_selected = ((z > 0.3) & ~(z >= 0.6)) | (z == 5) | ((z <= 0.1) & (z != 7))
    return total * torch.where(is_selected, z.clamp(0.4, 0.5), z.rsqrt())


def use_comparisons_as_values(row):
    is_long = row.squared_norm > 2
    is_selected = torch.where(row.c < 1, is_long, ~is_long)
    return torch.where(is_selected, torch.tanh(row.c), row.squared_norm) * (row.squared_norm < 5)


@pytest.mark.parametrize("formula", [use_every_function, use_comparisons_as_values])
def test_a_compiled_formula_matches_torch(formula):
    x = (torch.randn(60, 2, dtype=torch.float64) * 1.3).requires_grad_()
    c = torch.tensor(0.9, dtype=torch.float64, requires_grad=True)
    actual = RowMap.from_formula(formula, reads_head=False)(x, c)
    expected = x * formula(create_row(x.square().sum(1, keepdim=True), c))
    assert_close(
        *((out, torch.autograd.grad(out.sin().sum(), (x, c))) for out in (actual, expected))
    )


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda row: 1 if row.squared_norm > 1 else 2, "Use torch.where"),
        (lambda row: torch.erf(row.squared_norm), "cannot use torch.erf"),
    ],
)
def test_an_unsupported_formula_is_rejected_when_its_class_is_defined(formula, message):
    with pytest.raises(TypeError, match=message):
        type(
            "Invalid", (RadialGeometry,), dict.fromkeys(["lift_formula", "lower_formula"], formula)
        )


@pytest.mark.parametrize("name", REPLACED_FUNCTIONS)
def test_vectorized_functions_match_mpmath(name):
    sizes = torch.cat([torch.logspace(-150, 150, 120, dtype=torch.float64), 40 * torch.rand(300)])
    if name in ("sin", "cos", "tan"):
        sizes = sizes[sizes < 1e5]
    arguments = torch.cat([sizes, -sizes, sizes / (1 + sizes), -sizes / (1 + sizes)])
    if name in ("atanh", "log1p"):
        arguments = arguments[(arguments > -1) & ((arguments < 1) | (name == "log1p"))]
    program = RowMap.from_formula(lambda row: (getattr(torch, name)(row.head), 1), reads_head=True)
    rows = torch.cat([arguments, torch.tensor([torch.nan])])[:, None].expand(-1, 2)
    actual = program(rows, torch.ones(()))[:, 0].tolist()
    expected = [float(getattr(mpmath, name)(mpmath.mpf(x))) for x in arguments.tolist()]
    assert actual == pytest.approx([*expected, torch.nan], rel=1e-15, abs=0, nan_ok=True)
