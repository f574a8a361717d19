from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from manifoldnn.geometry import Geometry
from manifoldnn.nn.conv import Conv
from manifoldnn.nn.map import convert_points
from manifoldnn.sparse import Adjacency, GraphLike


class APPNP(Conv):
    r"""The personalized PageRank propagation of Gasteiger et al., which has no parameters.

    $$s^{(0)} = \mathrm{embed}(x), \qquad s^{(k)} = (1 - \alpha) \hat A s^{(k-1)} + \alpha s^{(0)},
    \qquad x' = \mathrm{project}\left(s^{(K)}\right)$$

    with GCN's normalized adjacency matrix $\hat A$. There is one projection, after the last step.

    Args:
        K: The number of steps.
        alpha: The teleport probability, between 0 and 1.
        dropout: The probability of dropping an edge weight. As in PyG, it compounds over the steps.
        cached: Has no effect: the weights are reused whenever the graph is the same.
        add_self_loops: Whether normalization adds a self-loop to each node without one.
        normalize: Whether to divide the weights by the square roots of the degrees.
        geometry: The output's geometry. Default: Euclidean.
        in_geometry: The input's geometry. Default: `geometry`.
        **kwargs: For PyG's `MessagePassing`, such as `aggr` and `flow`.
    """

    def __init__(
        self,
        K: int,
        alpha: float,
        dropout: float = 0.0,
        cached: bool = False,
        add_self_loops: bool = True,
        normalize: bool = True,
        *,
        geometry: Geometry | None = None,
        in_geometry: Geometry | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(-1, -1, geometry=geometry, in_geometry=in_geometry, **kwargs)
        if K < 0 or not 0 <= alpha <= 1:
            raise ValueError(f"APPNP requires K >= 0 and 0 <= alpha <= 1, but got {K=}, {alpha=}.")
        self.K, self.alpha, self.dropout, self.cached = K, alpha, dropout, cached
        self.add_self_loops, self.normalize = add_self_loops, normalize
        self._converts = not self.in_geometry.matches(self.geometry)

    def forward(
        self,
        x: Tensor,
        edge_index: GraphLike,
        edge_weight: Tensor | None = None,
        *,
        relu: bool = False,
    ) -> Tensor:
        """Return the `[N, out columns]` points, which have the input's dimension.

        Args:
            x: `[N, in columns]` points.
            edge_index: The graph.
            edge_weight: `[E]` weights.
            relu: Whether to apply a ReLU to the output's coordinates, in the same pass.
        """
        if isinstance(x, (tuple, list)):
            raise ValueError("APPNP takes K hops, so it takes no bipartite or sampled input.")
        x, _ = self.ends(x)
        graph = self.edges(edge_index, x, x, edge_weight)
        if self.normalize:
            self_loop_weight = 1.0 if self.add_self_loops else None
            graph = graph.normalize_gcn(self_loop_weight, x.dtype, self.ignores_zero_weights())
        x = convert_points(x, self.in_geometry, self.geometry) if self._converts else x
        return self.propagate_steps(x, self.route(graph, x.dtype), relu=relu)

    def propagate_steps(self, x: Tensor, graph: Adjacency, *, relu: bool = False) -> Tensor:
        """Run the `K` steps from points of `geometry`, on a graph that is already normalized."""
        # A geometry may repeat the summation, so the dropout masks are drawn outside it.
        summation = partial(self._sum_walks, step_weights=self._draw_step_weights(graph, x))
        return self.output(relu).aggregate_with(summation, graph.without_row_splitting(), (x,))

    def _draw_step_weights(self, graph: Adjacency, x: Tensor) -> list[Tensor | None]:
        if not self.training or self.dropout == 0:
            return [None] * self.K
        weight = x.new_ones(graph.edge_index.size(1)) if graph.weight is None else graph.weight
        weights: list[Tensor | None] = []
        for _ in range(self.K):
            weight = F.dropout(weight.to(x.dtype), self.dropout)
            weights.append(weight)
        return weights

    def _sum_walks(
        self, graph: Adjacency, start: Tensor, step_weights: list[Tensor | None]
    ) -> Tensor:
        total = start
        for weight in step_weights:
            step_graph = graph if weight is None else graph.with_weights(weight)
            total = step_graph.sum(total).lerp(start, self.alpha)
        return total

    def extra_repr(self) -> str:
        return f"K={self.K}, alpha={self.alpha}"
