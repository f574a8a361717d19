"""The manifolds of `Stereographic` and `Poincare`."""

import inspect
from collections.abc import Callable
from functools import reduce, wraps
from types import SimpleNamespace
from typing import Any

import geoopt
import torch
from torch import Tensor

from manifoldnn.geometry.manifolds.adapter import ManifoldAdapter, along_dim, reduce_dim
from manifoldnn.geometry.math import stereographic
from manifoldnn.geometry.math.common import compute_dots


def _in_float64(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Run a method of `geoopt.Stereographic` in float64, and project its result with `projx`.

    geoopt's own projection would move every float32 point to within radius 6.2.
    """
    returns_points = "project" in inspect.signature(method).parameters

    @wraps(method)
    def call_method(self: StereographicManifold, *args: Any, **kwargs: Any) -> Tensor:
        dtypes = [value.dtype for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        args = tuple(map(_to_float64, args))
        kwargs = {name: _to_float64(value) for name, value in kwargs.items()}
        kwargs |= {"project": False} if returns_points else {}
        result = method(SimpleNamespace(k=self._get_curvature()), *args, **kwargs)
        result = result.to(reduce(torch.promote_types, dtypes))
        return self.projx(result, dim=kwargs.get("dim", -1)) if returns_points else result

    return call_method


def _to_float64(value: object) -> object:
    return value.double() if isinstance(value, Tensor) else value


class StereographicManifold(ManifoldAdapter, geoopt.Stereographic):
    """geoopt's `Stereographic`, evaluated in float64."""

    @property
    def k(self) -> Tensor:
        return self.geometry.curvature.get_rounded()

    def _get_curvature(self) -> Tensor:
        """Return `k` in float64."""
        return self.geometry.c

    def _compute_inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        factor = stereographic.compute_conformal_factor(x, self._get_curvature())
        return factor.square() * compute_dots(u.double(), v.double())

    @along_dim
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return stereographic.expmap(x, u, self._get_curvature())

    @along_dim
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return stereographic.logmap(x, y, self._get_curvature())

    @along_dim
    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return stereographic.transp(x, y, v, self._get_curvature())

    @along_dim
    def projx(self, x: Tensor) -> Tensor:
        return stereographic.projx(x, self._get_curvature())

    @along_dim
    def mobius_add(self, x: Tensor, y: Tensor) -> Tensor:
        return stereographic.add_points(x, y, self._get_curvature())

    @along_dim
    def mobius_sub(self, x: Tensor, y: Tensor) -> Tensor:
        return self.mobius_add(x, -y)

    @along_dim
    def geodesic(self, t: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return self.expmap(x, t * self.logmap(x, y))

    @along_dim
    def expmap0(self, u: Tensor) -> Tensor:
        return self.geometry.exp0(u)

    @along_dim
    def logmap0(self, x: Tensor) -> Tensor:
        return self.geometry.log0(x)

    @reduce_dim
    def dist0(self, x: Tensor) -> Tensor:
        return self.dist(torch.zeros_like(x), x)

    def mobius_fn_apply(
        self, fn: Any, x: Tensor, *args: Any, dim: int = -1, project: bool = True, **kwargs: Any
    ) -> Tensor:
        return self.expmap0(fn(self.logmap0(x, dim=dim), *args, **kwargs), dim=dim)

    def mobius_fn_apply_chain(
        self, x: Tensor, *fns: Any, project: bool = True, dim: int = -1
    ) -> Tensor:
        return self.mobius_fn_apply(lambda v: reduce(lambda v, fn: fn(v), fns, v), x, dim=dim)

    egrad2rgrad = _in_float64(geoopt.Stereographic.egrad2rgrad)
    lambda_x = _in_float64(geoopt.Stereographic.lambda_x)
    transp0 = _in_float64(geoopt.Stereographic.transp0)
    transp0back = _in_float64(geoopt.Stereographic.transp0back)
    gyration = _in_float64(geoopt.Stereographic.gyration)
    geodesic_unit = _in_float64(geoopt.Stereographic.geodesic_unit)
    dist2plane = _in_float64(geoopt.Stereographic.dist2plane)
    weighted_midpoint = _in_float64(geoopt.Stereographic.weighted_midpoint)
    mobius_coadd = _in_float64(geoopt.Stereographic.mobius_coadd)
    mobius_cosub = _in_float64(geoopt.Stereographic.mobius_cosub)
    mobius_scalar_mul = _in_float64(geoopt.Stereographic.mobius_scalar_mul)
    mobius_pointwise_mul = _in_float64(geoopt.Stereographic.mobius_pointwise_mul)
    mobius_matvec = _in_float64(geoopt.Stereographic.mobius_matvec)
    sproj = _in_float64(geoopt.Stereographic.sproj)
    inv_sproj = _in_float64(geoopt.Stereographic.inv_sproj)


class BallManifold(StereographicManifold, geoopt.PoincareBall):
    """geoopt's `PoincareBall`, evaluated in float64."""

    @property
    def c(self) -> Tensor:
        return self.geometry.curvature.get_rounded()

    @property
    def k(self) -> Tensor:
        return -self.c

    def _get_curvature(self) -> Tensor:
        return -self.geometry.c
