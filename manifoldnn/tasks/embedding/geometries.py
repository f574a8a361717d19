"""Builds the geometry of an embedding, and converts its curvatures to another unit of length."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import cast

import torch

from manifoldnn.geometry import Geometry, Product
from manifoldnn.registry import GEOMETRIES

type GeometrySpec = str | Geometry | Sequence[str | Geometry]

_CURVATURE_PARAMETERS = ("c", "curvature")


def build_geometry(spec: GeometrySpec) -> Geometry:
    """Return a new geometry from a name or an object, or the product of a sequence of them."""
    if isinstance(spec, Geometry):
        return copy.deepcopy(spec).cpu()
    if isinstance(spec, str):
        return build_geometry(spec.split("+")) if "+" in spec else GEOMETRIES[spec]()
    if not isinstance(spec, Sequence) or len(spec) == 0:
        raise ValueError(
            "geometry must be a name, an object such as Lorentz(), or a list of these for their "
            f"product, but is {spec!r}."
        )
    factors = [build_geometry(factor) for factor in spec]
    return factors[0] if len(factors) == 1 else Product(*factors)


def make_curvatures_learnable(geometry: Geometry) -> Geometry:
    """Pass `learnable=True` to each constructor that was given neither it nor a curvature."""

    def rebuild_factor(factor: Geometry, call: inspect.BoundArguments) -> Geometry:
        is_specified = call.arguments.keys() & {"learnable", *_CURVATURE_PARAMETERS}
        if is_specified or "learnable" not in call.signature.parameters:
            return factor
        return _construct_geometry(factor, call, {"learnable": True})

    return _map_factors(geometry, rebuild_factor)


def scale_geometry(geometry: Geometry, scale: float) -> Geometry:
    """Divide each learned curvature by `scale` squared, which multiplies lengths by `scale`."""

    def rebuild_factor(factor: Geometry, call: inspect.BoundArguments) -> Geometry:
        name = _get_learned_curvature_name(factor, call)
        if name is None:
            return factor
        curvature = cast(torch.Tensor, factor.c).item()
        return _construct_geometry(factor, call, {name: curvature / scale**2})

    return _map_factors(geometry, rebuild_factor)


@torch.no_grad()
def is_scalable(geometry: Geometry, dim: int) -> bool:
    """Whether `scale_geometry` scales all distances. A fixed curvature prevents that."""
    scaled = scale_geometry(geometry, 2).double()
    # A parameter that is still shared was not converted, and training may make it a curvature.
    if set(geometry.parameters()) & set(scaled.parameters()):
        return False
    start, end = torch.randn(2, 16, dim, dtype=torch.float64) / dim**0.5
    distances = geometry.dist(geometry.exp0(start), geometry.exp0(end))
    return scaled.dist(scaled.exp0(2 * start), scaled.exp0(2 * end)).allclose(2 * distances)


def _get_learned_curvature_name(geometry: Geometry, call: inspect.BoundArguments) -> str | None:
    """Return the constructor parameter that sets `geometry.c`, if only that value is learned."""
    parameter_count = sum(parameter.numel() for parameter in geometry.parameters())
    if parameter_count != 1 or not torch.is_tensor(getattr(geometry, "c", None)):
        return None
    return next((name for name in _CURVATURE_PARAMETERS if name in call.signature.parameters), None)


def _construct_geometry(
    geometry: Geometry, call: inspect.BoundArguments, changes: dict[str, object]
) -> Geometry:
    call.arguments.update(changes)
    return type(geometry)(*call.args, **call.kwargs)


def _map_factors(
    geometry: Geometry, rebuild_factor: Callable[[Geometry, inspect.BoundArguments], Geometry]
) -> Geometry:
    """Apply `rebuild_factor` once to each distinct innermost geometry and its constructor call."""
    results: dict[Geometry, Geometry] = {}

    def map_argument(value: object) -> object:
        if isinstance(value, list | tuple):
            return type(value)(map(map_argument, value))
        if not isinstance(value, Geometry):
            return value
        if value not in results:
            args, kwargs = value.get_arguments()
            # With the object bound to `self`, this is the signature of `__init__`, not `__new__`.
            call = inspect.signature(value.__init__).bind(*args, **kwargs)  # type: ignore[misc]
            if any(isinstance(m, Geometry) and m is not value for m in value.modules()):
                arguments = {name: map_argument(item) for name, item in call.arguments.items()}
                is_changed = arguments != call.arguments
                results[value] = (
                    _construct_geometry(value, call, arguments) if is_changed else value
                )
            else:
                results[value] = rebuild_factor(value, call)
        return results[value]

    map_argument(geometry)
    return results[geometry]
