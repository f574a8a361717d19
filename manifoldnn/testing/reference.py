"""The unfused definition of a geometry, against which fast paths are compared."""

import copy
from typing import Any

import torch
from torch import Tensor

from manifoldnn.geometry import Geometry
from manifoldnn.geometry.fusion.fast_path import is_overridden

# With `lift` and `lower`, these methods define a geometry. All others compose them.
_DEFINING_METHODS = (
    *("embed", "project", "place", "shift", "readout"),
    *("dist", "exp0", "log0", "contains", "to_hyperboloid"),
)
_FLAGS = ("plain", "unconstrained", "requirement", "hyperbolic")
FUSED_METHODS = "ending", "add", "aggregate", "aggregate_with", "map", "dots"


class ReferenceGeometry(Geometry):
    """Calls the defining methods of `original` separately, and uses none of its fused methods."""

    def __init__(self, original: Geometry) -> None:
        super().__init__()
        self.original = original
        for name in (*_DEFINING_METHODS, *_FLAGS):
            setattr(self, name, getattr(original, name))

    def lift(self, v: Tensor) -> Tensor:
        return self.original.lift(v)

    def lower(self, x: Tensor) -> Tensor:
        return self.original.lower(x)

    @property
    def takes_centroids(self) -> bool:
        return self.original.takes_centroids

    @property
    def has_own_linear(self) -> bool:
        return self.original.has_own_linear

    def matches(self, other: Geometry) -> bool:
        return isinstance(other, ReferenceGeometry) and self.original.matches(other.original)

    def __getattr__(self, name: str) -> Any:
        # Layers for one geometry read attributes outside the interface, such as `c`.
        original = super().__getattr__("original")
        return original if name == "original" else getattr(original, name)


def make_reference_layer(layer: torch.nn.Module) -> torch.nn.Module:
    """Return a copy of `layer` that shares its parameters, with a reference for each geometry."""
    replacements: dict[int, object] = {id(p): p for p in layer.parameters()}
    for module in layer.modules():
        if isinstance(module, Geometry):
            replacements[id(module)] = ReferenceGeometry(module)
    return copy.deepcopy(layer, replacements)


def overrides_any(geometry: Geometry, *methods: str) -> bool:
    """Whether the geometry's class overrides one of `methods`, or any private method."""
    private_methods = [
        name
        for name, value in vars(Geometry).items()
        if name.startswith("_") and not name.endswith("__") and callable(value)
    ]
    return is_overridden(type(geometry), Geometry, *methods, *private_methods)
