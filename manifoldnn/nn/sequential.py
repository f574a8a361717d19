"""A sequence of layers, whose geometries are checked at construction."""

from collections import OrderedDict
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from manifoldnn.geometry import Geometry
from manifoldnn.geometry.module import reset_modules
from manifoldnn.nn.introspection import get_forward_parameters, get_geometries, takes_graph


class Sequential(torch.nn.Sequential):
    """A sequence of layers, each of which must take the geometry that the previous one returns.

    A module that declares no geometry counts as Euclidean.

    Args:
        *layers: The modules, or one `OrderedDict` of them.
    """

    def __init__(self, *layers: torch.nn.Module | OrderedDict[str, torch.nn.Module]) -> None:
        super().__init__(*layers)  # type: ignore[arg-type]
        for index, (previous, layer) in enumerate(pairwise(self)):
            actual, expected = get_geometries(previous)[1], get_geometries(layer)[0]
            if actual.matches(expected):
                continue
            if not hasattr(layer, "in_geometry"):
                advice = "Wrap it in Map or Tangent with that geometry."
            elif repr(actual) == repr(expected):
                advice = "A learned curvature is shared only if both get the same geometry object."
            else:
                advice = "Pass the former as its in_geometry."
            raise ValueError(
                f"Layer {index} ({type(previous).__name__}) returns points of {actual}, but layer "
                f"{index + 1} ({type(layer).__name__}) takes points of {expected}. {advice}"
            )

    @property
    def in_geometry(self) -> Geometry:
        """The first layer's input geometry."""
        return get_geometries(self[0])[0]

    @property
    def out_geometry(self) -> Geometry:
        """The last layer's output geometry."""
        return get_geometries(self[-1])[1]

    @property
    def takes_graph(self) -> bool:
        """Whether any layer takes a graph."""
        return any(map(takes_graph, self))

    @property
    def forward_parameters(self) -> tuple[str, ...]:
        """The parameter names of the first layer that takes a graph."""
        return next((get_forward_parameters(layer) for layer in self if takes_graph(layer)), ("x",))

    def reset_parameters(self) -> None:
        """Reset every layer."""
        reset_modules(*self)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """Apply the layers to `x`. The other arguments go to each layer that takes a graph."""
        for layer in self:
            x = layer(x, *args, **kwargs) if takes_graph(layer) else layer(x)
        return x
