"""Euclidean functions, applied to the coordinates of points."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from manifoldnn.geometry import Geometry
from manifoldnn.geometry.module import GeometryModule
from manifoldnn.sparse import apply_dropout, dense


def convert_points(x: Tensor, in_geometry: Geometry, geometry: Geometry) -> Tensor:
    """Return the points of `geometry` that have the coordinates of the points `x`."""
    return geometry.lift(in_geometry.lower(dense(x)))


class Map(GeometryModule):
    r"""An activation, a dropout, a norm or any other function, applied to the coordinates.

    $$y = \mathrm{lift}_g(h(\mathrm{lower}_f(x)))$$

    Args:
        function: The function or module h. Default: the identity, to change only the geometry.
        geometry: The output's geometry g. Default: Euclidean.
        in_geometry: The input's geometry f. Default: `geometry`.
    """

    takes_graph = False

    def __init__(
        self,
        function: Callable[..., Tensor] | None = None,
        geometry: Geometry | None = None,
        in_geometry: Geometry | None = None,
    ) -> None:
        super().__init__()
        self.set_geometries(geometry, in_geometry)
        self.function: Callable[..., Tensor] = torch.nn.Identity() if function is None else function

    def forward(self, x: Tensor, *arguments: Any) -> Tensor:
        """Map `[..., in columns]` to `[..., out columns]`. The function also gets `arguments`."""
        x = dense(x)
        self.validate_input(x)
        function, geometry = self._bind_function(*arguments), self.geometry
        if self.in_geometry is not geometry:
            return geometry.lift(function(self.in_geometry.lower(x))).contiguous()
        return geometry.map(function, x)

    def _bind_function(self, *arguments: Any) -> Callable[[Tensor], Tensor]:
        return (lambda v: self.function(v, *arguments)) if arguments else self.function

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", self.function)
        return f"Map({name}, {self.format_geometries()})"


class Dropout(GeometryModule):
    """Dropout on the coordinates. On mostly zero features, it samples only for the nonzeros.

    Args:
        p: The probability of dropping a coordinate.
        geometry: The points' geometry. Default: Euclidean.
    """

    takes_graph = False

    def __init__(self, p: float = 0.5, geometry: Geometry | None = None) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"The dropout probability p must lie between 0 and 1, but is {p}.")
        self.set_geometries(geometry)
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        """Map `[..., columns]` to the same shape. The output is sparse only if the input is."""
        self.validate_input(x)
        if not self.training or self.p == 0:
            return x
        if self.geometry.plain and x.layout != torch.strided:
            return apply_dropout(x, self.p)
        return self.geometry.map(self._bind_function(), dense(x))

    def _bind_function(self) -> Callable[[Tensor], Tensor]:
        return lambda v: apply_dropout(v, self.p)

    def __repr__(self) -> str:
        return f"Dropout(p={self.p}, {self.format_geometries()})"
