"""Geometries that are given by scalar formulas, and get the fused kernels of every backend."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from manifoldnn.geometry.curvature import Curved
from manifoldnn.geometry.fusion.fast_path import fast_path, is_relu
from manifoldnn.geometry.fusion.points import (
    EmbeddedPoints,
    PlacedPoints,
    Points,
    evaluate_dense,
    get_rows,
)
from manifoldnn.geometry.fusion.programs import build_programs
from manifoldnn.geometry.fusion.sums import DeferredSum
from manifoldnn.geometry.math.common import Metric
from manifoldnn.geometry.math.pairwise import compute_metric_distances
from manifoldnn.geometry.math.rows import Formula, RowMap, RowTerm
from manifoldnn.kernels.backend import get_backend
from manifoldnn.sparse import GraphLike

FINISH_DEPENDENCIES = ("lift", "lower", "place", "shift", "map")
SUM_DEPENDENCIES = ("embed", "project", *FINISH_DEPENDENCIES)


class _FormulaGeometry(Curved):
    """The definitions of `RadialGeometry`: each formula as the method of its name."""

    lift_formula: Formula
    lower_formula: Formula
    embed_formula: Formula | None = None
    project_formula: Formula | None = None
    exp0_formula: Formula | None = None
    log0_formula: Formula | None = None
    bias_formula: Formula | None = None
    clip_formula: Formula | None = None
    supports_half_precision: ClassVar[bool] = True

    _metric: ClassVar[Metric | None] = None
    _programs: ClassVar[dict[Hashable, RowMap]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if hasattr(cls, "lift_formula") and hasattr(cls, "lower_formula"):
            cls._programs = build_programs(cls)

    def __init__(self, c: float = 1.0, learnable: bool = False) -> None:
        super().__init__(c, learnable)
        if not self._programs:
            raise TypeError(f"{type(self).__name__} must define lift_formula and lower_formula.")

    def _run_program(self, key: Hashable, x: Tensor, bias: Tensor | None = None) -> Tensor:
        self._validate_dtype(x.dtype)
        return self._programs[key](x, self.c, bias)

    def _validate_dtype(self, dtype: torch.dtype) -> None:
        if not self.supports_half_precision and dtype in (torch.float16, torch.bfloat16):
            raise TypeError(
                f"{type(self).__name__} cannot store points in {dtype}, which rounds them onto "
                "the boundary. Use float32, optionally with torch.autocast, or Lorentz."
            )

    def _apply_formula(self, name: str, x: Tensor) -> Tensor:
        program = self._programs[name]
        if not program.is_identity or program.output_head_count > program.input_head_count:
            return self._run_program(name, x)
        return x[..., 1:] if program.input_head_count > program.output_head_count else x

    def lift(self, v: Tensor) -> Tensor:
        return self._apply_formula("lift", v)

    def lower(self, x: Tensor) -> Tensor:
        return self._apply_formula("lower", x)

    def embed(self, x: Tensor) -> Tensor:
        return self.lower(x) if self.embed_formula is None else self._apply_formula("embed", x)

    def project(self, s: Tensor) -> Tensor:
        return self.lift(s) if self.project_formula is None else self._apply_formula("project", s)

    def exp0(self, v: Tensor) -> Tensor:
        return self.lift(v) if self.exp0_formula is None else self._apply_formula("exp0", v)

    def log0(self, x: Tensor) -> Tensor:
        return self.lower(x) if self.log0_formula is None else self._apply_formula("log0", x)

    @property
    def takes_centroids(self) -> bool:
        has_formula = self.project_formula is not None and not self._programs["project"].is_identity
        return has_formula or type(self).project is not _FormulaGeometry.project

    def place(self, v: Tensor, bias: Tensor | None) -> Tensor:
        return (
            super().place(v, bias) if self.bias_formula is None else self.shift(self.lift(v), bias)
        )

    def shift(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.bias_formula is None or bias is None:
            return super().shift(x, bias)
        return self._run_program("translate", x, self.lift(bias)[..., -bias.size(-1) :])

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        if self._metric is None:
            return super().dist(x, y)
        return get_backend(x).map_pairs(self._metric.pair_formula, x, y, self.c)


class RadialGeometry(_FormulaGeometry):
    """A geometry whose maps rescale each row by a formula of its norm. It gets the fused kernels.

    A subclass defines formulas as static methods of a `row`. That has the float64 scalars `head`
    (the leading column, if there is one), `squared_norm` (of the other columns), `c` and `eps`.
    A formula returns the scale of the other columns, or `(head, scale)` if its result has a leading
    column. It may use arithmetic, comparisons, `torch.where`, `torch.clamp` and torch's elementary
    functions. Both branches of a `where` are evaluated, so both must be finite.

    Attributes:
        lift_formula: The formula of `lift`. Required.
        lower_formula: The formula of `lower`. Required.
        embed_formula: The formula of `embed`. Default: `lower`.
        project_formula: The formula of `project`. Default: `lift`.
        exp0_formula: The formula of `exp0`. Default: `lift`.
        log0_formula: The formula of `log0`. Default: `lower`.
        bias_formula: For a bias that acts as the point y = `lift(bias)`: the coefficients of the
            row and of y in their sum. It may also read `row.bias_dot` and `row.bias_squared_norm`.
        clip_formula: A scale that follows `bias_formula`, to keep its result a valid point.
        supports_half_precision: Whether points may be float16 or bfloat16.

    Args:
        c: The positive constant that formulas read as `row.c`.
        learnable: Whether to learn it. It then stays within a factor of 1000 of its start.
    """

    @fast_path("lift", "shift")
    def place(self, v: Tensor, bias: Tensor | None) -> Tensor:
        return self.lift(v) if bias is None else self._run_program("place", v, bias)

    @fast_path("lift", "lower", "place")
    def shift(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return x if bias is None else self._run_program(("finish", True, False), x, bias)

    @fast_path("lift", "lower")
    def map(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if is_relu(function):
            return self._run_program(("finish", False, True), x)
        # Unlike a slice, a copy is cheap in the backward pass, and safe from in-place functions.
        return self.lift(function(self._run_program("lower", x)))

    @fast_path(*FINISH_DEPENDENCIES)
    def _map_in_sequence(
        self, functions: Sequence[Callable[[Tensor], Tensor]], x: Tensor
    ) -> Tensor:
        relu = is_relu(functions[-1])
        v = functions[0](self._run_program("lower", x))
        for function in functions[1 : len(functions) - relu]:
            is_exact = self._programs["lower lifted"].is_noop
            v = function(v if is_exact else self._run_program("lower lifted", v))
        return self._finish_coordinates(v, None, relu)

    @fast_path(*FINISH_DEPENDENCIES)
    def _finish_points(self, x: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        if bias is None and not relu:
            return x
        return self._run_program(("finish", bias is not None, relu), x, bias)

    @fast_path("_finish_points", *FINISH_DEPENDENCIES)
    def _finish_coordinates(self, v: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        return self._run_program(("lift", bias is not None, relu), v, bias)

    @fast_path("concat_heads", "lower")
    def _finish_heads(self, x: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        return self._finish_coordinates(self._run_program("lower", x).flatten(-2), bias, relu)

    @fast_path(*SUM_DEPENDENCIES)
    def _project_sum(self, total: DeferredSum, bias: Tensor | None, relu: bool) -> Tensor:
        return self._map_sum(("sum", bias is not None, relu), total, bias)

    @fast_path("_project_sum", *SUM_DEPENDENCIES)
    def _embed_sum(self, total: DeferredSum) -> Tensor:
        return self._map_sum("embed sum", total)

    def _describe_embedding(self, x: Points, dtype: torch.dtype | None) -> RowTerm:
        """Return `embed(x)` as a term, whose program will be evaluated in `dtype`."""
        if isinstance(x, PlacedPoints) and x.geometry is self:
            return RowTerm(x.rows, self._programs["embed placed", x.bias is not None], x.bias)
        if isinstance(x, EmbeddedPoints) and x.geometry is self:
            return RowTerm(x.vectors)
        program = self._programs["embed"]
        return RowTerm(evaluate_dense(x), None if program.is_noop else program)

    def _collect_terms(self, total: DeferredSum, dtype: torch.dtype | None = None) -> list[RowTerm]:
        """Evaluate the sum as far as one or two terms, which a row program can add."""

        def embed_points(points: Points) -> Tensor:
            x, program, bias = self._describe_embedding(points, dtype)
            return x if program is None else program(x, self.c, bias, dtype)

        self._validate_dtype(get_rows(total.points[0]).dtype)
        rest, points = total.separate_points()
        terms = [] if rest is None else [RowTerm(s) for s in rest.evaluate_terms(embed_points)]
        return terms + [self._describe_embedding(x, dtype) for x in points]

    def _map_sum(self, key: Hashable, total: DeferredSum, bias: Tensor | None = None) -> Tensor:
        self._validate_weights(total)
        return self._programs[key].map_sum(self._collect_terms(total), self.c, bias)[0]

    @fast_path("dist")
    def pair_dist(self, x: Tensor, y: Tensor, pairs: GraphLike | None = None) -> Tensor:
        if self._metric is None:
            return super().pair_dist(x, y, pairs)
        return compute_metric_distances(self._metric, self.c, self.dist, x, y, pairs)

    @fast_path("lift")
    def columns(self, channels: int) -> int:
        return channels + self._programs["lift"].output_head_count

    @fast_path("lift", "lower", "embed")
    def embedded_columns(self, channels: int) -> int:
        return channels + self._programs["embed"].output_head_count
