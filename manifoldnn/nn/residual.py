"""Residual connections."""

import math
from typing import Any

import torch
from torch import Tensor

from manifoldnn.geometry import Geometry
from manifoldnn.geometry.module import GeometryModule
from manifoldnn.nn.conv import Nodes
from manifoldnn.nn.introspection import get_geometries
from manifoldnn.nn.map import convert_points
from manifoldnn.nn.wrapper import LayerWrapper


class Skip(GeometryModule):
    """`geometry.add(x, y)` with weights 1 and w, after converting x from `in_geometry`."""

    def __init__(
        self,
        geometry: Geometry,
        in_geometry: Geometry,
        weight: float = 1.0,
        learnable: bool = False,
    ) -> None:
        super().__init__()
        if not (0 < weight < math.inf or (weight == 0 and not learnable)):
            raise ValueError(f"weight must be positive, or zero if it is fixed, but is {weight}.")
        self.set_geometries(geometry, in_geometry)
        self._converts = not in_geometry.matches(geometry)
        self.initial = weight
        self.log_gain = torch.nn.Parameter(torch.zeros(())) if learnable else None

    def reset_parameters(self) -> None:
        if self.log_gain is not None:
            torch.nn.init.zeros_(self.log_gain)

    def forward(self, x: Nodes, y: Tensor) -> Tensor:
        """Join a layer's input `x`, or the target of a pair, with its output `y`."""
        identity = x[1] if isinstance(x, (tuple, list)) else x
        if identity is None:
            raise ValueError("A residual connection requires the target's features in x[1].")
        if self._converts:
            identity = convert_points(identity, self.in_geometry, self.geometry)
        if identity.shape != y.shape:
            raise ValueError(
                f"A residual connection requires equal shapes, but the layer maps "
                f"{list(identity.shape)} to {list(y.shape)}."
            )
        if self.log_gain is not None:
            return self.geometry.add(identity, y, weights=(1, self.initial * self.log_gain.exp()))
        weights = None if self.initial == 1 else (1, self.initial)
        return self.geometry.add(identity, y, weights=weights)


class Residual(LayerWrapper):
    r"""A residual connection around a layer: on the hyperboloid, that of LResNet.

    $$y = \mathrm{project}(\mathrm{embed}(x) + w\,\mathrm{embed}(\mathrm{layer}(x)))$$

    Where sums are centroids, x keeps the fraction 1 / (1 + w) of the weight. So in a stack of n
    blocks, use a `weight` near 1 / n.

    Args:
        layer: A layer that keeps the dimension. Its geometries become those of the block.
        weight: The weight w of the layer's output.
        learnable: Whether to learn w, which stays positive.
    """

    def __init__(
        self, layer: torch.nn.Module, weight: float = 1.0, learnable: bool = False
    ) -> None:
        in_geometry, geometry = get_geometries(layer)
        super().__init__(layer, geometry, in_geometry)
        self.skip = Skip(geometry, in_geometry, weight, learnable)

    def forward(self, x: Nodes, *args: Any, **kwargs: Any) -> Tensor:
        """Return the `[N, out columns]` points. All arguments go to the layer."""
        return self.skip(x, self.layer(x, *args, **kwargs))
