"""Hyperbolic space in the Lorentz model, where sums are centroids."""

import math
from functools import partial

import torch
from torch import Tensor

from manifoldnn.geometry.fusion.fast_path import fast_path
from manifoldnn.geometry.fusion.fused_sums import project_fused_sum
from manifoldnn.geometry.fusion.points import PlacedPoints, Points, get_rows
from manifoldnn.geometry.fusion.sums import DeferredSum, NeighborSum, PointSum
from manifoldnn.geometry.hyperboloid import Hyperboloid
from manifoldnn.geometry.math import lorentz
from manifoldnn.geometry.math.rows import RowMap, RowTerm
from manifoldnn.geometry.radial import SUM_DEPENDENCIES
from manifoldnn.kernels.backend import can_read_values, get_backend
from manifoldnn.kernels.tape.recorder import get_recorder

# A centroid and its gradient err by about eps * cosh²(radius). Past the first value of cosh, the
# value needs the float64 sum; past the second, the gradient does too.
_RECOMPUTE_THRESHOLDS = {torch.float32: (12.0, 64.0), torch.float64: (1e5, 1e5)}
# Below this many entries, selecting rows costs more than recomputing all of them.
_MIN_SELECTED_ENTRIES = 1 << 16
# Below this many, testing the float32 sum costs more than summing in float64.
_MIN_TESTED_ENTRIES = 1 << 14


class Lorentz(Hyperboloid):
    """The hyperboloid, which points never leave: a sum s becomes s / sqrt(-c<s,s>).

    A point of dimension k has k + 1 columns: time, then space.

    Args:
        c: The curvature is -c.
        learnable: Whether to learn c. It then stays within a factor of 1000 of its start.
        bounded: Whether `linear` is HyboNet's bounded map.
    """

    requirement = lorentz.REQUIREMENT
    project_formula = staticmethod(lorentz.normalize_sum)

    def to_float64(self, x: Tensor) -> Tensor:
        # Time is recomputed, not cast: its float32 rounding alone exceeds the norm from radius 9.
        return lorentz.recompute_time(x, self.c, dtype=torch.float64)

    def project(self, s: Tensor) -> Tensor:
        return self._project_checked(self._programs["project"], [RowTerm(s)])

    def contains(self, x: Tensor) -> Tensor:
        return lorentz.contains(x, self.c)

    def _describe_embedding(self, x: Points, dtype: torch.dtype | None) -> RowTerm:
        term = super()._describe_embedding(x, dtype)
        recomputes_time = term.program is None and dtype is torch.float64
        return RowTerm(term.x, lorentz.recompute_time) if recomputes_time else term

    @fast_path(*SUM_DEPENDENCIES, "lift_formula", "embed_formula", "project_formula")
    def _project_sum(self, total: DeferredSum, bias: Tensor | None, relu: bool) -> Tensor:
        """Sum in float64, unless the dtype of the points is seen to be accurate enough."""
        self._validate_weights(total)
        like, program = get_rows(total.points[0]), self._programs["sum", bias is not None, relu]

        def sum_in_float64(total: DeferredSum) -> Tensor:
            terms, dtypes = self._collect_terms(total, torch.float64), (torch.float64, like.dtype)
            if total.is_linear():
                return program.map_sum(terms, self.c, bias, dtypes)[0]
            return self._project_checked(program, terms, bias, dtypes)

        if not can_read_values(like):
            fused = None
            if get_backend(like).fuses_projected_sums and isinstance(total, NeighborSum):
                describe = partial(self._describe_embedding, dtype=torch.float64)
                limit = _RECOMPUTE_THRESHOLDS[torch.float32][0]
                fused = project_fused_sum(total, describe, program, bias, self.c, limit)
            return sum_in_float64(total) if fused is None else fused
        # A pending `place`, or a sum of points, converts to float64 without a pass of its own.
        is_free = isinstance(total, PointSum) or isinstance(total.points[0], PlacedPoints)
        is_small = is_free and like.numel() < _MIN_TESTED_ENTRIES
        if recorder := get_recorder():
            min_width = recorder.min_assumed_width
            is_small = min_width == math.inf or (is_free and like.shape[1:].numel() < min_width)
        if is_small or like.dtype not in _RECOMPUTE_THRESHOLDS or not total.is_row_separable():
            return sum_in_float64(total)
        x, time = program.map_sum(self._collect_terms(total), self.c, bias, needs_heads=True)
        assert time is not None
        value_limit, gradient_limit = _RECOMPUTE_THRESHOLDS[like.dtype]
        if recorder:
            recorder.assume_bounds(time, self.c, (value_limit, gradient_limit))
            return x
        max_time = time.max().item() if time.numel() else 0
        unit = self.c.item() ** -0.5
        if max_time <= value_limit * unit:
            return x
        needs_gradient = torch.is_grad_enabled() and not max_time <= gradient_limit * unit
        with torch.set_grad_enabled(needs_gradient):
            if x.numel() >= _MIN_SELECTED_ENTRIES:
                far_rows = (~(time.view(len(x), -1).amax(1) <= value_limit * unit)).nonzero()[:, 0]
                if 4 * len(far_rows) < len(x):
                    return x.index_copy_(0, far_rows, sum_in_float64(total.select_rows(far_rows)))
            return sum_in_float64(total) if needs_gradient else x.copy_(sum_in_float64(total))

    def _project_checked(
        self,
        program: RowMap,
        terms: list[RowTerm],
        bias: Tensor | None = None,
        dtypes: tuple[torch.dtype, torch.dtype] | None = None,
    ) -> Tensor:
        """Project a sum that may have left the future cone."""
        # Check on the CPU only: elsewhere, `.item()` forces a device synchronization.
        is_checked = can_read_values(terms[0].x)
        x, time = program.map_sum(terms, self.c, bias, dtypes, is_checked)
        if not is_checked or time is None:
            return x
        if recorder := get_recorder():
            recorder.assume_bounds(time, self.c, (math.inf, math.inf))
        if recorder or not math.isnan(time.sum().item()):
            return x
        inputs = [v for term in terms for v in (term.x, term.bias) if v is not None]
        if time.isnan().any() and all(v.isfinite().all() for v in inputs):
            row = int(time.isnan().flatten().nonzero()[0])
            raise ValueError(
                f"The sum in row {row} has left the future cone, so it "
                "has no centroid. Sum only Lorentz points, with non-negative weights or with gates "
                "that are non-negative and increasing."
            )
        return x
