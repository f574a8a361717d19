from typing import Any

from torch import Tensor

from manifoldnn.geometry import Geometry
from manifoldnn.geometry.replay.decorator import enable_replay
from manifoldnn.nn.conv import Aggr, Channels, Conv, Nodes, Size
from manifoldnn.sparse import Adjacency, GraphLike


class GraphConv(Conv):
    r"""The graph convolution of Morris et al.

    $$x'_i = \mathrm{add}\left(\mathrm{linear}_1(x_i),
    \mathrm{linear}_2(\mathrm{aggregate}_j(e_{ji}, x_j))\right)$$

    Args:
        in_channels: The input's dimension, a (source, target) pair, or -1 to infer it.
        out_channels: The output's dimension.
        aggr: The aggregation of the neighbors, as in PyG.
        bias: Whether to learn a bias.
        geometry: The output's geometry. Default: Euclidean.
        in_geometry: The input's geometry. Default: `geometry`.
        **kwargs: For PyG's `MessagePassing`, such as `aggr` and `flow`.
    """

    aggregates_input = True

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        aggr: Aggr = "add",
        bias: bool = True,
        *,
        geometry: Geometry | None = None,
        in_geometry: Geometry | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs["aggr"] = aggr
        super().__init__(
            in_channels, out_channels, geometry=geometry, in_geometry=in_geometry, **kwargs
        )
        self.lin_rel = self.linear(self.source_channels, out_channels, bias)
        self.lin_root = self.linear(self.target_channels, out_channels, False)
        self.make_bias(False, out_channels)  # The bias is in lin_rel.
        self.reset_parameters()

    def forward(
        self,
        x: Nodes,
        edge_index: GraphLike,
        edge_weight: Tensor | None = None,
        size: Size = None,
        *,
        relu: bool = False,
    ) -> Tensor:
        """Return the `[targets, out columns]` points.

        Args:
            x: `[N, in columns]` points, or a (source, target) pair.
            edge_index: The graph.
            edge_weight: `[E]` weights.
            size: The numbers of source and target nodes, if `x` does not give both.
            relu: Whether to apply a ReLU to the output's coordinates, in the same pass.
        """
        source, target = self.ends(x)
        graph = self.graph(edge_index, source, target, edge_weight, size)
        return self._update_nodes(source, target, graph, relu)

    @enable_replay
    def _update_nodes(
        self, source: Tensor, target: Tensor | None, graph: Adjacency, relu: bool
    ) -> Tensor:
        x_j, x_i = self.share_ends(source, target)
        neighbors = self.defer_linear(self.lin_rel, x_j, graph)
        root = None if x_i is None else self.defer_linear(self.lin_root, x_i)
        return self.add_terms(root, neighbors, relu=relu)
