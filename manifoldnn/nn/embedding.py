import torch
import torch.nn.functional as F
from torch import Tensor

from manifoldnn.geometry import Euclidean, Geometry
from manifoldnn.geometry.module import GeometryModule


class Embedding(GeometryModule):
    """A learned point for each node of a graph with no features.

    The table holds tangent vectors at the origin, so any optimizer keeps the points valid, also
    while the curvature is learned.

    Args:
        num_nodes: The number of points.
        channels: Their dimension.
        geometry: Their geometry. Default: Euclidean.
    """

    def __init__(self, num_nodes: int, channels: int, geometry: Geometry | None = None) -> None:
        super().__init__()
        self.set_geometries(geometry, Euclidean())
        self.weight = torch.nn.Parameter(torch.empty(num_nodes, channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Rows have about unit norm. Standard normal rows would start at the ball's boundary.
        torch.nn.init.normal_(self.weight, std=self.weight.size(1) ** -0.5)

    def forward(self, nodes: Tensor | None = None) -> Tensor:
        """Map node indices `[...]` (default: all nodes) to points `[..., columns]`."""
        return self.geometry.exp0(self.weight if nodes is None else F.embedding(nodes, self.weight))

    def __repr__(self) -> str:
        return f"Embedding({self.weight.size(0)}, {self.weight.size(1)}, geometry={self.geometry})"
