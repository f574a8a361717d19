from typing import Any

from torch import Tensor

from manifoldnn.geometry import Geometry
from manifoldnn.geometry.replay.decorator import enable_replay
from manifoldnn.nn.conv import Conv, Nodes
from manifoldnn.sparse import Adjacency, GraphLike


def validate_not_bipartite(layer: Conv, x: Nodes, edge_index: GraphLike) -> None:
    """Raise a ValueError for a pair `x`, unless the graph is a sample that has all degrees."""
    if isinstance(x, (tuple, list)) and getattr(edge_index, "full_graph", None) is None:
        raise ValueError(
            f"{type(layer).__name__} takes no bipartite (source, target) input. Use GraphConv."
        )


class GCNConv(Conv):
    r"""The graph convolution of Kipf and Welling.

    $$x'_i = \mathrm{aggregate}_j\left(\frac{e_{ji}}{\sqrt{d_j d_i}},\ \mathrm{linear}(x_j)\right)$$

    over the neighbors and the node itself, followed by the bias.

    Args:
        in_channels: The input's dimension, or -1 to infer it.
        out_channels: The output's dimension.
        improved: Whether added self-loops have weight 2 instead of 1.
        cached: Has no effect: the weights are reused whenever the graph is the same.
        add_self_loops: Whether to add a self-loop to each node without one. Default: `normalize`.
        normalize: Whether to divide the weights by the square roots of the degrees.
        bias: Whether to learn a bias.
        geometry: The output's geometry. Default: Euclidean.
        in_geometry: The input's geometry. Default: `geometry`.
        **kwargs: For PyG's `MessagePassing`, such as `aggr` and `flow`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
        *,
        geometry: Geometry | None = None,
        in_geometry: Geometry | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            in_channels, out_channels, geometry=geometry, in_geometry=in_geometry, **kwargs
        )
        if add_self_loops and not normalize:
            raise ValueError("add_self_loops=True requires normalize=True.")
        self.improved, self.cached, self.normalize = improved, cached, normalize
        self.add_self_loops = normalize if add_self_loops is None else add_self_loops
        self.lin = self.linear(in_channels, out_channels, False, weight_initializer="glorot")
        self.make_bias(bias, out_channels)
        self.reset_parameters()

    def forward(
        self,
        x: Tensor,
        edge_index: GraphLike,
        edge_weight: Tensor | None = None,
        *,
        relu: bool = False,
    ) -> Tensor:
        """Return the `[N, out columns]` points.

        Args:
            x: `[N, in columns]` points.
            edge_index: The graph.
            edge_weight: `[E]` weights.
            relu: Whether to apply a ReLU to the output's coordinates, in the same pass.
        """
        validate_not_bipartite(self, x, edge_index)
        x, target = self.ends(x)
        graph = self.edges(edge_index, x, target, edge_weight)
        if self.normalize:
            self_loop_weight = (2.0 if self.improved else 1.0) if self.add_self_loops else None
            graph = graph.normalize_gcn(self_loop_weight, x.dtype, self.ignores_zero_weights())
        return self._update_nodes(x, target, self.route(graph, x.dtype), relu)

    @enable_replay
    def _update_nodes(
        self, x: Tensor, target: Tensor | None, graph: Adjacency, relu: bool
    ) -> Tensor:
        return self.output(relu).aggregate(self.defer_linear(self.lin, x), graph)
