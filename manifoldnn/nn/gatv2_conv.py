from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.inits import glorot
from torch_geometric.typing import OptTensor

from manifoldnn.geometry import Geometry
from manifoldnn.nn.attention import AttentionConv, AttentionOutput
from manifoldnn.nn.conv import Channels, Nodes
from manifoldnn.nn.introspection import is_plain_linear
from manifoldnn.sparse import Adjacency, GraphLike


class GATv2Conv(AttentionConv):
    r"""The dynamic graph attention of Brody et al.

    $$x'_i = \mathrm{aggregate}_j(\alpha_{ji},\ l_j), \qquad
    l = \mathrm{linear}_l(x), \quad r = \mathrm{linear}_r(x)$$

    where $\alpha$ is the softmax of $a \cdot \mathrm{LeakyReLU}(l_j + r_i + W e_{ji})$ on the
    coordinates. Each head is a separate point. A graph's weights multiply the exponentiated scores.

    Args:
        in_channels: The input's dimension, a (source, target) pair, or -1 to infer it.
        out_channels: Each head's dimension.
        heads: The number of heads.
        concat: Whether to concatenate the heads' coordinates, or else to average the heads.
        negative_slope: The slope of the LeakyReLU.
        dropout: The probability of dropping an attention weight.
        add_self_loops: Whether to replace the graph's self-loops by one for each node.
        edge_dim: The number of edge features, which enter the score.
        fill_value: The added self-loops' features: a value, or a reduction over incoming edges.
        bias: Whether to learn biases, in both linear maps and on the output's coordinates.
        share_weights: Whether the two linear maps are the same.
        residual: Whether to add a linear map of the target node.
        geometry: The output's geometry. Default: Euclidean.
        in_geometry: The input's geometry. Default: `geometry`.
        **kwargs: For PyG's `MessagePassing`, such as `aggr` and `flow`.
    """

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        share_weights: bool = False,
        residual: bool = False,
        *,
        geometry: Geometry | None = None,
        in_geometry: Geometry | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            in_channels, out_channels, heads, concat, negative_slope, dropout, add_self_loops,
            edge_dim, fill_value, residual, geometry=geometry, in_geometry=in_geometry, **kwargs,
        )  # fmt: skip
        self.share_weights = share_weights
        self.lin_l = self._create_head_linear(self.source_channels, bias)
        self.lin_r = (
            self.lin_l if share_weights else self._create_head_linear(self.target_channels, bias)
        )
        self.att = self._create_attention_vector()
        self._register_shared_parameters(bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        glorot(self.att)

    def forward(
        self,
        x: Nodes,
        edge_index: GraphLike,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
        *,
        relu: bool = False,
    ) -> AttentionOutput:
        """Return the `[targets, out columns]` points.

        Args:
            x: `[N, in columns]` points, or a (source, target) pair.
            edge_index: The graph.
            edge_attr: `[E, edge_dim]` edge features.
            return_attention_weights: Whether to return `(points, (edge_index, alpha))`, with the
                `[2, E']` edges including self-loops, and their `[E', heads]` weights.
            relu: Whether to apply a ReLU to the output's coordinates, in the same pass.
        """
        source, target = self.ends(x)
        if target is None:
            raise ValueError("GATv2Conv requires the target's features, but x[1] is None.")
        if edge_attr is not None and self.edge_dim is None:
            raise ValueError("edge_attr requires a layer that was built with edge_dim.")
        graph = self._build_graph(
            edge_index, source, target, edge_attr, None, return_attention_weights
        )
        left = right = self.geometry.split_heads(self.lin_l(source), self.heads)
        if not (self.share_weights and target is source):
            right = self.geometry.split_heads(self.lin_r(target), self.heads)
        # Rows are slow to gather from a strided view, which a readout may be.
        coordinates = tuple(self.geometry.readout(h).contiguous() for h in (left, right))
        alpha = self._compute_attention(
            graph,
            lambda: self._compute_scores(graph, *coordinates),
            x=coordinates,
        )
        out = self._compute_output(graph, alpha, (left, right), target, relu)
        return (out, self._format_attention(graph, alpha)) if return_attention_weights else out

    def _compute_scores(self, graph: Adjacency, left: Tensor, right: Tensor) -> Tensor:
        lin, matrix = self.lin_edge, None
        if graph.edge_attr is not None and lin is not None:
            if not is_plain_linear(lin) or lin.bias is not None:
                return graph.map_edges(self._score_edges, left, right)
            matrix = lin.weight.T.unflatten(1, (self.heads, -1))
        return graph.leaky_dots(left, right, self.att[0], self.negative_slope, matrix)

    def _score_edges(self, x_j: Tensor, x_i: Tensor, edge_attr: OptTensor) -> Tensor:
        hidden = x_j + x_i
        if edge_attr is not None and self.lin_edge is not None:
            hidden += self.lin_edge(edge_attr).view_as(hidden)
        return (F.leaky_relu(hidden, self.negative_slope) * self.att).sum(-1)

    def edge_update(
        self,
        x_j: Tensor,
        x_i: Tensor,
        edge_attr: OptTensor,
        index: Tensor,
        ptr: OptTensor,
        dim_size: int | None,
        edge_weight: OptTensor = None,
    ) -> Tensor:
        """Return the `[E, heads]` attention weights. Only a subclass or a hook makes this run."""
        scores = self._score_edges(x_j, x_i, edge_attr)
        return self._normalize_indexed_scores(scores, index, dim_size, edge_weight)
