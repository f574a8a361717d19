from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import MultiAggregation

from manifoldnn.geometry import Geometry
from manifoldnn.geometry.replay.decorator import enable_replay
from manifoldnn.nn.conv import Aggr, Channels, Conv, Nodes, Size
from manifoldnn.sparse import Adjacency, GraphLike


class SAGEConv(Conv):
    r"""The GraphSAGE convolution of Hamilton et al.: `GraphConv` with a mean.

    $$x'_i = \mathrm{add}\left(\mathrm{linear}_1(x_i),
    \mathrm{linear}_2(\mathrm{mean}_j\, x_j)\right)$$

    Args:
        in_channels: The input's dimension, a (source, target) pair, or -1 to infer it.
        out_channels: The output's dimension.
        aggr: The aggregation of the neighbors, as in PyG.
        normalize: Whether to scale the output's coordinates to unit norm.
        root_weight: Whether to add the root term, $\mathrm{linear}_1(x_i)$.
        project: Whether to apply a linear map and a ReLU to the neighbors first.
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
        aggr: Aggr = "mean",
        normalize: bool = False,
        root_weight: bool = True,
        project: bool = False,
        bias: bool = True,
        *,
        geometry: Geometry | None = None,
        in_geometry: Geometry | None = None,
        **kwargs: Any,
    ) -> None:
        channels = in_channels if isinstance(in_channels, int) else in_channels[0]
        input_geometry = in_geometry or geometry
        columns = channels
        if isinstance(input_geometry, Geometry) and channels > 0:
            columns = input_geometry.embedded_columns(channels)
        if aggr == "lstm":
            lstm_sizes = {"in_channels": columns, "out_channels": columns}
            kwargs["aggr_kwargs"] = lstm_sizes | kwargs.get("aggr_kwargs", {})
        kwargs["aggr"] = aggr
        super().__init__(
            in_channels, out_channels, geometry=geometry, in_geometry=in_geometry, **kwargs
        )
        self.normalize, self.root_weight, self.project = normalize, root_weight, project
        if project:
            if channels <= 0:
                raise ValueError("SAGEConv cannot infer in_channels when project=True.")
            self.lin = self.linear(channels, channels, geometry=self.in_geometry)
        if isinstance(self.aggr_module, MultiAggregation) and channels > 0:
            channels += self.aggr_module.get_out_channels(columns) - columns
        self.lin_l = self.linear(channels, out_channels, bias)
        if root_weight:
            self.lin_r = self.linear(self.target_channels, out_channels, False)
        self.make_bias(False, out_channels)  # The bias is in lin_l.
        self.reset_parameters()

    def forward(
        self, x: Nodes, edge_index: GraphLike, size: Size = None, *, relu: bool = False
    ) -> Tensor:
        """Return the `[targets, out columns]` points.

        Args:
            x: `[N, in columns]` points, or a (source, target) pair.
            edge_index: The graph.
            size: The numbers of source and target nodes, if `x` does not give both.
            relu: Whether to apply a ReLU to the output's coordinates, in the same pass.
        """
        source, target = self.ends(x)
        graph = self.graph(edge_index, source, target, size=size)
        return self._update_nodes(source, target, graph, relu)

    @enable_replay
    def _update_nodes(
        self, source: Tensor, target: Tensor | None, graph: Adjacency, relu: bool
    ) -> Tensor:
        if self.project:
            source = self.in_geometry.map(torch.relu, self.lin(source))
        x_j, x_i = self.share_ends(source, target if self.root_weight else None)
        neighbors = self.defer_linear(self.lin_l, x_j, graph)
        root = None if x_i is None else self.defer_linear(self.lin_r, x_i)
        terms = [root, neighbors]
        if self.normalize:
            terms = [self.geometry.map(partial(F.normalize, dim=-1), self.add_terms(*terms))]
        return self.add_terms(*terms, relu=relu)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, aggr={self.aggr}"
