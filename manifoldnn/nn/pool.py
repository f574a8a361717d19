import math
from typing import cast

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from manifoldnn.geometry import Geometry
from manifoldnn.geometry.module import GeometryModule
from manifoldnn.nn.chart import measure_chart
from manifoldnn.nn.conv import validate_aggregation
from manifoldnn.sparse import Adjacency, dense
from manifoldnn.sparse.topology import build_incidence

_PROBED_CHANNELS = 16


class Pool(GeometryModule):
    """One point for each graph of a batch.

    Where sums are centroids, "sum" equals "mean", so it cannot count nodes. "count" can: it lifts
    the sum of the points' coordinates. Where coordinates are bounded, as in `Poincare` and
    `Sphere`, it first shrinks that sum s to s / (1 + |s| / r), with r half the bound.

    Args:
        aggr: "mean", "sum", "count", or in geometries without centroids "max" or "min".
        geometry: The points' geometry. Default: Euclidean.
    """

    takes_graph = False

    def __init__(self, aggr: str = "mean", geometry: Geometry | None = None) -> None:
        super().__init__()
        self.set_geometries(geometry)
        if aggr not in ("mean", "sum", "add", "count", "max", "min"):
            raise ValueError(
                f"aggr must be 'mean', 'sum', 'count', 'max' or 'min', but is {aggr!r}."
            )
        validate_aggregation(aggr, aggr not in ("max", "min"), self.geometry)
        self.aggr = aggr
        if aggr == "count":
            self.max_norm = measure_chart(self.geometry, _PROBED_CHANNELS).radius / 2

    def forward(self, x: Tensor, batch: Tensor | None = None, size: int | None = None) -> Tensor:
        """Return the `[graphs, columns]` points.

        Args:
            x: `[N, columns]` points.
            batch: `[N]`, each node's graph. Default: one graph.
            size: The number of graphs. Default: from `batch`, which synchronizes a GPU.
        """
        x, geometry = dense(x), self.geometry
        self.validate_input(x)
        if batch is None:
            batch, size = torch.zeros(x.size(-2), dtype=torch.long, device=x.device), 1
        if batch.shape != (x.size(-2),):
            raise ValueError(f"batch must have shape [{x.size(-2)}], but has {list(batch.shape)}.")
        if size is None:
            size = cast(int, batch.max().item()) + 1 if batch.numel() else 0
        batch = batch.long()
        if self.aggr in ("max", "min"):
            return geometry.project(scatter(geometry.embed(x), batch, -2, size, self.aggr))
        if self.aggr == "count":
            return geometry.lift(self._shrink_sum(scatter(geometry.lower(x), batch, -2, size)))
        # Counting also validates `batch`, without the synchronization of Adjacency's constructor.
        node_counts = batch.new_zeros(size).index_add(0, batch, torch.ones_like(batch))
        membership = Adjacency.from_topology(build_incidence(batch, size))
        if self.aggr == "mean":
            weights = node_counts[batch].to(torch.promote_types(x.dtype, torch.float32))
            membership = membership.with_weights(weights.reciprocal(), nonnegative=True)
        return geometry.aggregate(x, membership)

    def _shrink_sum(self, total: Tensor) -> Tensor:
        if self.max_norm == math.inf:
            return total
        return total / (1 + torch.linalg.vector_norm(total, dim=-1, keepdim=True) / self.max_norm)

    def __repr__(self) -> str:
        return f"Pool({self.aggr!r}, {self.format_geometries()})"
