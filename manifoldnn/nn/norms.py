"""PyG's normalization layers, on the coordinates of points."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from manifoldnn.geometry import Geometry
from manifoldnn.geometry.module import GeometryModule
from manifoldnn.nn.chart import measure_chart
from manifoldnn.nn.introspection import get_forward_parameters
from manifoldnn.nn.map import Map
from manifoldnn.sparse import clip_row_norms


def _fit_gain_to_chart(norm: torch.nn.Module, channels: int, geometry: Geometry) -> None:
    """Lower a norm's initial gain if its output, of norm sqrt(channels), would wrap or saturate."""
    radius = measure_chart(geometry, channels).radius
    if radius < math.sqrt(channels):
        for name, parameter in norm.named_parameters():
            if name in ("weight", "module.weight"):
                torch.nn.init.constant_(parameter, radius / 2 / math.sqrt(channels))


class _CoordinateNorm(GeometryModule):
    in_channels: int
    takes_graph = False

    def __init__(
        self, in_channels: int, *args: Any, geometry: Geometry | None = None, **kwargs: Any
    ) -> None:
        super().__init__(in_channels, *args, **kwargs)
        self.set_geometries(geometry)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super(GeometryModule, self).reset_parameters()  # type: ignore[misc]
        if "geometry" in self._modules:  # PyG's constructor calls this before the geometry is set.
            _fit_gain_to_chart(self, self.in_channels, self.geometry)

    def _apply_norm(self, x: Tensor, *arguments: Tensor | int | None) -> Tensor:
        self.validate_input(x, self.in_channels)
        return self.geometry.map(self._bind_function(*arguments), x)

    def _bind_function(self, *arguments: Tensor | int | None) -> Callable[[Tensor], Tensor]:
        norm = super().forward
        return lambda v: norm(v, *arguments)

    def __repr__(self) -> str:
        return f"{super(GeometryModule, self).__repr__()[:-1]}, {self.format_geometries()})"


class LayerNorm(_CoordinateNorm, pyg.LayerNorm):
    """PyG's `LayerNorm` with its arguments, plus `geometry`. `mode="node"` is torch's layer norm.

    Where normalized coordinates would wrap around or saturate, the gain starts below 1.
    """

    def forward(
        self, x: Tensor, batch: Tensor | None = None, batch_size: int | None = None
    ) -> Tensor:
        """Normalize `[N, columns]` points. `batch` `[N]` gives each node's graph."""
        return self._apply_norm(x, batch, batch_size)


class BatchNorm(_CoordinateNorm, pyg.BatchNorm):
    """PyG's `BatchNorm` with its arguments, plus `geometry`.

    Where normalized coordinates would wrap around or saturate, the gain starts below 1.
    """

    def forward(self, x: Tensor) -> Tensor:
        """Normalize `[N, columns]` points."""
        return self._apply_norm(x)


class NormMap(Map):
    """A `Map` of any Euclidean normalization layer, for `GNN`."""

    def __init__(self, norm: torch.nn.Module, channels: int, geometry: Geometry) -> None:
        super().__init__(norm, geometry)
        self.channels, self.forward_parameters = channels, get_forward_parameters(norm)
        _fit_gain_to_chart(norm, channels, geometry)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        _fit_gain_to_chart(self.function, self.channels, self.geometry)  # type: ignore[arg-type]


class RowNormClip(torch.nn.Module):
    """Scales each row of dense or sparse features down to a norm of at most `max_norm`."""

    max_norm: Tensor

    def __init__(self, max_norm: float) -> None:
        super().__init__()
        self.register_buffer("max_norm", torch.tensor(max_norm))

    def forward(self, x: Tensor) -> Tensor:
        return clip_row_norms(x, self.max_norm)
