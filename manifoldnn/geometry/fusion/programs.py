"""The row programs of a radial geometry: each of its maps, and each sequence that layers fuse."""

from collections.abc import Hashable
from functools import cache
from itertools import product
from typing import Any

from manifoldnn.geometry.math.rows import Formula, RowMap, create_row, create_stage
from manifoldnn.kernels.expression import Scalar
from manifoldnn.kernels.row_program import ADD_BIAS, RELU, Row, Stage


@cache
def _create_bias_stage(formula: Formula, lift: Stage | None) -> Stage:
    """Return the stage that adds the bias as a point, after `lift` if it holds coordinates."""

    def add_bias_point(row: Row) -> tuple[Scalar, Scalar, Scalar]:
        bias = create_row(row.bias_squared_norm, row.c, eps=row.eps)
        factor = 1 if lift is None else lift.formula(bias)[1]
        bias_dot, bias_squared_norm = factor * row.bias_dot, factor * factor * row.bias_squared_norm
        scale, bias_scale = formula(
            Row(row.head, row.squared_norm, bias_dot, bias_squared_norm, row.c, row.eps)
        )
        return row.head, scale, bias_scale * factor

    return Stage(add_bias_point)


def build_programs(cls: Any) -> dict[Hashable, RowMap]:
    """Compose the formulas of a `RadialGeometry` class as `Geometry` composes the methods."""
    (lift, has_head), (lower, _) = create_stage(cls.lift_formula), create_stage(cls.lower_formula)
    embed, sum_has_head = create_stage(cls.embed_formula or cls.lower_formula)
    project, _ = create_stage(cls.project_formula or cls.lift_formula)
    programs: dict[Hashable, RowMap] = {
        "lift": RowMap([lift], False, has_head),
        "lower": RowMap([lower], has_head, False),
        "lower lifted": RowMap([lift, lower], False, False),
        "embed": RowMap([embed], has_head, sum_has_head),
        "project": RowMap([project], sum_has_head, has_head),
        "exp0": RowMap.from_formula(cls.exp0_formula or cls.lift_formula, False),
        "log0": RowMap.from_formula(cls.log0_formula or cls.lower_formula, has_head),
    }
    place, shift = [ADD_BIAS, lift], [lower, ADD_BIAS, lift]
    if cls.bias_formula is not None:
        clip = [] if cls.clip_formula is None else [create_stage(cls.clip_formula)[0]]
        programs["translate"] = RowMap(
            [_create_bias_stage(cls.bias_formula, None), *clip], has_head, has_head
        )
        shift = [_create_bias_stage(cls.bias_formula, lift), *clip]
        place = [lift, *shift]
    programs["place"] = RowMap(place, False, has_head)
    programs["embed placed", True] = RowMap([*place, embed], False, sum_has_head)
    programs["embed placed", False] = RowMap([lift, embed], False, sum_has_head)
    programs["embed sum"] = RowMap([project, embed], sum_has_head, sum_has_head)
    for has_bias, relu in product((False, True), repeat=2):
        finish = (shift if has_bias else []) + ([lower, RELU, lift] if relu else [])
        programs["finish", has_bias, relu] = RowMap(finish, has_head, has_head)
        programs["lift", has_bias, relu] = RowMap([lift, *finish], False, has_head)
        programs["sum", has_bias, relu] = RowMap([project, *finish], sum_has_head, has_head)
    return programs
