"""A geoopt manifold as a geometry."""

from __future__ import annotations  # `inspect.signature` cannot resolve TYPE_CHECKING imports.

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manifoldnn.geometry.base import Geometry
from manifoldnn.geometry.conversions import ball_to_hyperboloid
from manifoldnn.geometry.math.common import get_tolerance, safe_sqrt

if TYPE_CHECKING:
    from geoopt import Manifold

# Below this distance geoopt clamps or divides 0 by 0, and first-order formulas are exact to 1e-9.
_LINEAR_RADIUS = 1e-3
# The longest tangent vector, in units of the origin's norm. It keeps cosh finite in float32.
_MAX_RADIUS = 15.0

# The classes that a saved file may name, each with the attribute that its constructor takes.
_SAVABLE_CLASSES = {
    "Euclidean": "ndim",
    "Lorentz": "k",
    "PoincareBall": "c",
    "PoincareBallExact": "c",
    "Scaled": "scale",
    "Sphere": None,
    "SphereExact": None,
    "SphereProjection": "k",
    "SphereProjectionExact": "k",
    "Stereographic": "k",
    "StereographicExact": "k",
}


class GeooptGeometry(Geometry):
    """A geoopt manifold of vectors. Coordinates are tangent vectors at the origin, as are sums.

    The origin is the zero vector if that is a point, and otherwise lies on the first axis. The
    manifold is evaluated in float64, with first-order formulas at distances below 0.001, so
    results and gradients are finite at the origin.

    Args:
        manifold: A manifold with `ndim == 1` that accepts any dimension, such as
            `geoopt.PoincareBall()`. Saved files pass a description of it instead.
    """

    requirement = "equal manifold.projx(x)"

    def __init__(self, manifold: Manifold | Mapping[str, Any]) -> None:
        import geoopt

        super().__init__()
        if isinstance(manifold, Mapping):
            manifold = _build_manifold(manifold)
        if not isinstance(manifold, geoopt.Manifold):
            raise TypeError(f"manifold must be a geoopt manifold object, but is {manifold!r}.")
        if type(manifold) is geoopt.Euclidean and manifold.ndim == 0:
            manifold = geoopt.Euclidean(ndim=1)
        self.wrapped = _Float64Manifold(manifold)
        self._description = _describe_manifold(manifold)
        self._initial_values = [p.detach().clone() for p in self.parameters()]
        self._head_count = self.wrapped.evaluate(_count_head_columns)
        self.hyperbolic = isinstance(manifold, geoopt.Lorentz | geoopt.PoincareBall)

    @property
    def manifold(self) -> Manifold:
        return self.wrapped.manifold

    def get_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def describe_argument(value: object) -> object:
            is_manifold = type(value) is type(self.manifold)
            return self._description if is_manifold and self._description else value

        args, kwargs = super().get_arguments()
        return tuple(map(describe_argument, args)), {
            key: describe_argument(value) for key, value in kwargs.items()
        }

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for parameter, value in zip(self.wrapped.parameters(), self._initial_values, strict=True):
            if parameter.requires_grad:
                parameter.copy_(value)

    def lift(self, v: Tensor) -> Tensor:
        return self._map_rows(self._compute_exp0, v, 0)

    def lower(self, x: Tensor) -> Tensor:
        return self._map_rows(self._compute_log0, x, self._head_count)

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        return self.wrapped.evaluate(_compute_dist, x, y).to(torch.result_type(x, y))

    def contains(self, x: Tensor) -> Tensor:
        projected = self.wrapped.evaluate(lambda manifold, _, x: manifold.projx(x), x)
        return (projected - x).norm(dim=-1) <= get_tolerance(x) * projected.norm(dim=-1)

    def to_hyperboloid(self, x: Tensor) -> Tensor | None:
        def convert_points(manifold: Manifold, _: Tensor | float, x: Tensor) -> Tensor:
            if self._head_count:
                return manifold.projx(x) / manifold.k.sqrt()
            return ball_to_hyperboloid(x * manifold.c.sqrt())

        return self.wrapped.evaluate(convert_points, x) if self.hyperbolic else None

    def columns(self, channels: int) -> int:
        return channels + self._head_count

    def embedded_columns(self, channels: int) -> int:
        return channels

    def matches(self, other: Geometry) -> bool:
        if not isinstance(other, GeooptGeometry) or type(self) is not type(other):
            return False
        is_fixed = not any(p.requires_grad for g in (self, other) for p in g.parameters())
        description = _describe_manifold(self.manifold)
        is_equal = description is not None and description == _describe_manifold(other.manifold)
        return self.manifold is other.manifold or (is_fixed and is_equal)

    def extra_repr(self) -> str:
        description = _describe_manifold(self.manifold)
        return _format_description(description) if description else repr(self.manifold)

    def _map_rows(self, function: Callable[..., Tensor], rows: Tensor, head_count: int) -> Tensor:
        if self._description is None:
            return self.wrapped.evaluate(function, rows).to(rows.dtype)
        # geoopt's own manifolds are isotropic, so one coordinate per row, its norm, is enough.
        head, body = rows[..., :head_count], rows[..., head_count:]
        norm = torch.linalg.vector_norm(body, dim=-1, keepdim=True, dtype=torch.float64)
        norm = norm.clamp_min(1e-30)
        image = self.wrapped.evaluate(function, torch.cat([head, norm], -1))
        body = body * (image[..., -1:] / norm).to(rows.dtype)
        return torch.cat([image[..., :-1].to(rows.dtype), body], -1) if image.size(-1) > 1 else body

    def _compute_exp0(self, manifold: Manifold, scale: Tensor | float, v: Tensor) -> Tensor:
        u = F.pad(v / scale, (self._head_count, 0))
        if u.numel() == 0:  # geoopt broadcasts an axis of size 0 to size 1.
            return u
        origin = _create_origin_like(manifold, u, self._head_count)
        is_near = u.norm(dim=-1, keepdim=True) < _LINEAR_RADIUS
        far = u + is_near * _create_offset(u)
        if self._head_count:
            far = far * (_MAX_RADIUS * origin[0] / far.norm(dim=-1, keepdim=True)).clamp_max(1)
        linear = manifold.projx(origin + u * is_near)
        return torch.where(is_near, linear, manifold.expmap(origin.expand_as(u), far))

    def _compute_log0(self, manifold: Manifold, scale: Tensor | float, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x[..., self._head_count :]
        origin = _create_origin_like(manifold, x, self._head_count)
        is_near = (x - origin).norm(dim=-1, keepdim=True) < _LINEAR_RADIUS
        far = manifold.projx(x + is_near * _create_offset(x))
        u = torch.where(is_near, x, manifold.logmap(origin.expand_as(x), far))
        return scale * u[..., self._head_count :]


class _Float64Manifold(torch.nn.Module):
    """Evaluates functions of a manifold with its parameters in float64, without changing it."""

    def __init__(self, manifold: Manifold) -> None:
        super().__init__()
        self.manifold = manifold

    def evaluate[T](self, function: Callable[..., T], *tensors: Tensor) -> T:
        """Return `function(manifold, scale, *tensors)`, for the manifold inside any `Scaled`."""
        state = {name: t.double() for name, t in (*self.named_parameters(), *self.named_buffers())}
        return torch.func.functional_call(self, state, (function, *(t.double() for t in tensors)))

    def forward[T](self, function: Callable[..., T], *tensors: Tensor) -> T:
        manifold, scale = self.manifold, 1.0
        while manifold.name == "Scaled":
            manifold, scale = manifold.base, scale * manifold.scale
        return function(manifold, scale, *tensors)


def _create_origin_like(manifold: Manifold, like: Tensor, head_count: int) -> Tensor:
    return manifold.projx(F.pad(like.new_ones(head_count), (0, like.size(-1) - head_count)))


def _create_offset(like: Tensor) -> Tensor:
    """Return a step that moves a row out of the linear region, where geoopt could return NaN."""
    return F.pad(like.new_full((1,), 4 * _LINEAR_RADIUS), (like.size(-1) - 1, 0))


def _compute_dist(manifold: Manifold, scale: Tensor | float, x: Tensor, y: Tensor) -> Tensor:
    x, y = manifold.projx(x), manifold.projx(y)
    if (step := y - x).numel() == 0:
        return step.sum(-1)
    squared_chord = manifold.inner(x, step, keepdim=True) + manifold.inner(y, step, keepdim=True)
    chord = safe_sqrt(squared_chord[..., 0] / 2)
    return scale * torch.where(chord < _LINEAR_RADIUS, chord, manifold.dist(x, y))


def _count_head_columns(manifold: Manifold, _: Tensor | float) -> int:
    """Return 0 if the origin is zero and 1 if it is on the first axis, or raise a ValueError."""
    error = ValueError(
        f"GeooptGeometry cannot adapt {manifold!r}: it requires vectors of any dimension, and an "
        "origin at zero or on the first axis. Build a product with manifoldnn.Product, and any "
        "other space as a subclass of Geometry."
    )
    if manifold.ndim != 1 or not all(manifold.check_point(torch.empty(k)) for k in (3, 4)):
        raise error
    identity = torch.eye(3, dtype=torch.float64, device=manifold.device)
    head_count = 0 if (manifold.projx(0 * identity[0]) == 0).all() else 1
    origin, basis = _create_origin_like(manifold, identity, head_count), identity[head_count:]
    if not torch.allclose(manifold.proju(origin, basis), basis):
        raise error
    return head_count


def _describe_manifold(manifold: Manifold) -> dict[str, Any] | None:
    """Return the constructor call of one of geoopt's own manifolds as plain data, else None."""
    import geoopt

    name = type(manifold).__name__
    if name not in _SAVABLE_CLASSES or type(manifold) is not getattr(geoopt, name):
        return None
    description: dict[str, Any] = {"class": name}
    if name == "Scaled":
        if (base := _describe_manifold(manifold.base)) is None:
            return None
        description["manifold"] = base
    if attribute := _SAVABLE_CLASSES[name]:
        description[attribute] = torch.as_tensor(getattr(manifold, attribute)).tolist()
    if any(p.requires_grad for p in manifold.parameters(recurse=False)):
        description["learnable"] = True
    return description


def _build_manifold(description: Mapping[str, Any]) -> Manifold:
    import geoopt

    options = dict(description)
    if (name := options.pop("class", None)) not in _SAVABLE_CLASSES:
        raise ValueError(f"The manifold's class must be in {list(_SAVABLE_CLASSES)}, not {name!r}.")
    if name == "Scaled":
        options["manifold"] = _build_manifold(options.get("manifold", {}))
    return getattr(geoopt, name)(**options)


def _format_description(description: Mapping[str, Any]) -> str:
    def format_value(value: object) -> str:
        if isinstance(value, Mapping):
            return _format_description(value)
        return f"{value:.6g}" if isinstance(value, float) else repr(value)

    arguments = (f"{k}={format_value(v)}" for k, v in description.items() if k != "class")
    return f"{description['class']}({', '.join(arguments)})"
