"""The mixed geometry of Cui and Sonthalia."""

from typing import Any

from torch import Tensor

from manifoldnn.geometry.fusion.fast_path import fast_path, is_overridden
from manifoldnn.geometry.fusion.sums import DeferredSum, PointSum
from manifoldnn.geometry.hyperboloid import Hyperboloid
from manifoldnn.geometry.math.lorentz import pad_time
from manifoldnn.geometry.radial import SUM_DEPENDENCIES


class Mixed(Hyperboloid):
    """Linear maps land on the hyperboloid, and sums are Euclidean, so they leave it.

    Any `[..., k + 1]` vector is therefore a point. Distances and `Map` read the space part alone.

    Args:
        c: The curvature is -c.
        learnable: Whether to learn c. It then stays within a factor of 1000 of its start.
        bounded: Whether `linear` is HyboNet's bounded map.
    """

    unconstrained = True
    requirement = "be finite"
    project_formula = staticmethod(lambda row: (row.head, 1))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "unconstrained" not in vars(cls) and is_overridden(cls, Mixed, "contains"):
            cls.unconstrained = False

    def shift(self, x: Tensor, bias: Tensor | None) -> Tensor:
        # Time is kept, so that a zero bias leaves the paper's sum as it is.
        return x if bias is None else x + pad_time(bias)

    @fast_path("lift")
    def place(self, v: Tensor, bias: Tensor | None) -> Tensor:
        return self.lift(v) if bias is None else self._run_program("place", v, bias)

    @fast_path(*SUM_DEPENDENCIES)
    def _project_sum(self, total: DeferredSum, bias: Tensor | None, relu: bool) -> Tensor:
        # A ReLU recomputes time, so `shift` then equals the default one that the kernel applies.
        if relu or (bias is None and isinstance(total, PointSum)):
            return self._map_sum(("sum", bias is not None, relu), total, bias)
        return super()._project_sum(total, bias, relu)

    def contains(self, x: Tensor) -> Tensor:
        return x.isfinite().all(-1)
