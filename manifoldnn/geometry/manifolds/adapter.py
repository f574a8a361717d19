"""The base of the manifolds that are bound to a geometry, and geoopt's keywords."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import geoopt
import torch
from geoopt.utils import size2shape
from torch import Tensor

from manifoldnn.geometry.base import Geometry, infer_channels
from manifoldnn.geometry.math.common import compute_dots, safe_sqrt

type CheckResult = tuple[bool, str | None]

_OPTIONS = {"dim": -1, "keepdim": False, "project": True, "norm_tan": True}


def along_dim(method: Callable[..., Tensor], reduces: bool = False) -> Callable[..., Tensor]:
    """Add geoopt's keywords to a method whose tensors have their columns on the last axis."""

    @wraps(method)
    def call_method(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        dim, keepdim, *_ = (kwargs.pop(name, default) for name, default in _OPTIONS.items())
        if dim != -1:
            args = tuple(_move_columns(value, dim) for value in args)
            kwargs = {name: _move_columns(value, dim) for name, value in kwargs.items()}
        result = method(self, *args, **kwargs)
        if reduces and not keepdim:
            return result
        return (result.unsqueeze(-1) if reduces else result).movedim(-1, dim)

    # `geoopt.Scaled` binds arguments to this signature.
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in _OPTIONS.items()
    ]
    parameters = [*inspect.signature(method).parameters.values(), *keywords]
    call_method.__dict__["__signature__"] = inspect.Signature(parameters)
    return call_method


def reduce_dim(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`along_dim` for a method that returns one number per row."""
    return along_dim(method, reduces=True)


def _move_columns(value: object, dim: int) -> object:
    return value.movedim(dim, -1) if isinstance(value, Tensor) and value.dim() else value


def check_all(condition: Tensor, reason: str) -> CheckResult:
    return (True, None) if condition.all() else (False, reason)


class ManifoldAdapter(geoopt.Manifold):
    """A manifold that reads its curvature, dtype and device from a geometry at each use."""

    ndim = 1
    geometry: Any

    def __init__(self, geometry: Geometry) -> None:
        geoopt.Manifold.__init__(self)  # geoopt's subclasses would create a second curvature.
        self.geometry = geometry

    def _compute_inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """Return the metric, `[..., 1]`."""
        return compute_dots(u, v)

    @reduce_dim
    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        inner = self._compute_inner(x, u, u if v is None else v)[..., 0].to(u.dtype)
        return inner.expand(torch.broadcast_shapes(inner.shape, x.shape[:-1]))

    @reduce_dim
    def norm(self, x: Tensor, u: Tensor) -> Tensor:
        return safe_sqrt(self.inner(x, u))

    @reduce_dim
    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        return self.geometry.dist(x, y)

    @reduce_dim
    def dist2(self, x: Tensor, y: Tensor) -> Tensor:
        return self.geometry.dist(x, y).square()

    @along_dim
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u)

    def origin(self, *size: Any, dtype: Any = None, device: Any = None, seed: Any = 42) -> Tensor:
        *batch, columns = size2shape(*size)
        shape = (*batch, infer_channels(self.geometry.columns, columns))
        zeros = torch.zeros(shape, dtype=dtype or self.dtype, device=device or self.device)
        return geoopt.ManifoldTensor(self.geometry.lift(zeros), manifold=self)

    def _check_point_on_manifold(
        self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5, dim: int = -1
    ) -> CheckResult:
        is_close = x.isclose(self.projx(x, dim=dim), rtol, atol) & x.isfinite()
        return check_all(is_close, f"x must equal projx(x) within atol={atol} and rtol={rtol}")

    def extra_repr(self) -> str:
        return self.geometry.extra_repr()
