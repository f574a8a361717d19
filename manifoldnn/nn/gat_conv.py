from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.inits import glorot
from torch_geometric.typing import OptTensor

from manifoldnn.geometry import Geometry
from manifoldnn.geometry.fusion.points import Points, evaluate_points, get_rows
from manifoldnn.geometry.replay.decorator import enable_replay
from manifoldnn.nn.attention import AttentionConv, AttentionOutput
from manifoldnn.nn.conv import Channels, Nodes, Size
from manifoldnn.sparse import Adjacency, GraphLike


class GATConv(AttentionConv):
    r"""The graph attention convolution of Veličković et al.

    $$x'_i = \mathrm{aggregate}_j(\alpha_{ji},\ h_j), \qquad h = \mathrm{linear}(x)$$

    where $\alpha$ is the softmax of a score: PyG's
    $\mathrm{LeakyReLU}(a_s \cdot h_j + a_t \cdot h_i)$ on the coordinates, or $-d(h_j, h_i)$.
    Each head is a separate point. A graph's weights multiply the exponentiated scores.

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
        bias: Whether to learn a bias on the output's coordinates.
        residual: Whether to add a linear map of the target node.
        score: "additive" or "distance".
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
        residual: bool = False,
        *,
        score: Literal["additive", "distance"] = "additive",
        geometry: Geometry | None = None,
        in_geometry: Geometry | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            in_channels, out_channels, heads, concat, negative_slope, dropout, add_self_loops,
            edge_dim, fill_value, residual, geometry=geometry, in_geometry=in_geometry, **kwargs,
        )  # fmt: skip
        if score not in ("additive", "distance"):
            raise ValueError(f"score must be 'additive' or 'distance', but is {score!r}.")
        self.score = score
        is_shared = isinstance(in_channels, int)
        self.lin = self._create_head_linear(self.source_channels) if is_shared else None
        self.lin_src = None if is_shared else self._create_head_linear(self.source_channels)
        self.lin_dst = None if is_shared else self._create_head_linear(self.target_channels)
        self.att_src = self._create_attention_vector() if score == "additive" else None
        self.att_dst = self._create_attention_vector() if score == "additive" else None
        self.att_edge = None if edge_dim is None else self._create_attention_vector()
        self._register_shared_parameters(bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for vector in self.att_src, self.att_dst, self.att_edge:
            glorot(vector)

    def forward(
        self,
        x: Nodes,
        edge_index: GraphLike,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
        *,
        relu: bool = False,
    ) -> AttentionOutput:
        """Return the `[targets, out columns]` points.

        Args:
            x: `[N, in columns]` points, or a (source, target) pair.
            edge_index: The graph.
            edge_attr: `[E, edge_dim]` edge features.
            size: The numbers of source and target nodes, if `x` does not give both.
            return_attention_weights: Whether to return `(points, (edge_index, alpha))`, with the
                `[2, E']` edges including self-loops, and their `[E', heads]` weights.
            relu: Whether to apply a ReLU to the output's coordinates, in the same pass.
        """
        source, target = self.ends(x)
        graph = self._build_graph(
            edge_index, source, target, edge_attr, size, return_attention_weights
        )
        return self._update_nodes(source, target, graph, relu, bool(return_attention_weights))

    @enable_replay
    def _update_nodes(
        self,
        source: Tensor,
        target: Tensor | None,
        graph: Adjacency,
        relu: bool,
        returns_attention: bool,
    ) -> AttentionOutput:
        h_source, h_target = self._compute_heads(source, target)
        if self.score == "additive":
            alpha = self._attend_additively(graph, h_source, h_target)
        else:
            alpha = self._attend_by_distance(graph, h_source, h_target)
        out = self._compute_output(graph, alpha, (h_source, h_target), target, relu)
        return (out, self._format_attention(graph, alpha)) if returns_attention else out

    def _compute_heads(self, source: Tensor, target: Tensor | None) -> tuple[Points, Points | None]:
        lin_source, lin_target = self.lin or self.lin_src, self.lin or self.lin_dst
        assert lin_source is not None and lin_target is not None

        def map_points(linear: torch.nn.Module, x: Tensor) -> Points:
            h = self.geometry._defer_heads(self.defer_linear(linear, x), self.heads)
            return h if self.score == "additive" else evaluate_points(h)

        h_source = map_points(lin_source, source)
        if target is None:
            return h_source, None
        if target is source and lin_target is lin_source:
            return h_source, h_source
        return h_source, map_points(lin_target, target)

    def _attend_additively(
        self, graph: Adjacency, h_source: Points, h_target: Points | None
    ) -> Tensor:
        target_terms: Tensor | None
        source_terms, target_terms = self._compute_node_terms(h_source)
        if h_target is not h_source:
            target_terms = None if h_target is None else self._compute_node_terms(h_target)[1]
        if target_terms is not None and graph.edge_attr is None and not self._intercepts_scores():
            alpha = graph.additive_softmax(source_terms, target_terms, self.negative_slope)
            return self._drop_attention(alpha)

        def compute_scores() -> Tensor:
            alpha_i = None if target_terms is None else graph.gather_targets(target_terms)
            return self._score_edges(graph.gather_sources(source_terms), alpha_i, graph.edge_attr)

        return self._compute_attention(graph, compute_scores, alpha=(source_terms, target_terms))

    def _compute_node_terms(self, h: Points) -> tuple[Tensor, ...]:
        """Return a_s . h and a_t . h, each `[N, heads]`."""
        assert self.att_src is not None and self.att_dst is not None
        # One matrix product of all heads with all vectors is faster than a batched one.
        vectors = torch.cat([self.att_src, self.att_dst]).flatten(0, 1)
        products = self.geometry._dot_points(h, vectors)
        if self.heads == 1:
            return products.unbind(2)
        return products.unflatten(2, (2, self.heads)).diagonal(dim1=1, dim2=3).unbind(1)

    def _attend_by_distance(
        self, graph: Adjacency, h_source: Points, h_target: Points | None
    ) -> Tensor:
        if h_target is None:
            raise ValueError("score='distance' requires the target's features.")
        if self._intercepts_scores():
            raise ValueError("edge_update and its hooks require score='additive'.")
        scores = -self.geometry.pair_dist(get_rows(h_source), get_rows(h_target), graph)
        return self._normalize_scores(graph, self._add_edge_terms(scores, graph.edge_attr))

    def _score_edges(self, alpha_j: Tensor, alpha_i: OptTensor, edge_attr: OptTensor) -> Tensor:
        scores = alpha_j if alpha_i is None else alpha_j + alpha_i
        return F.leaky_relu(self._add_edge_terms(scores, edge_attr), self.negative_slope)

    def _add_edge_terms(self, scores: Tensor, edge_attr: OptTensor) -> Tensor:
        if edge_attr is None or self.lin_edge is None:
            return scores
        # The term is linear in edge_attr, so composing the two maps avoids [E, channels] memory.
        identity = torch.eye(edge_attr.size(1), dtype=edge_attr.dtype, device=edge_attr.device)
        basis = self.lin_edge(identity).unflatten(1, (self.heads, -1))
        return scores + edge_attr @ (basis * self.att_edge).sum(-1)

    def edge_update(
        self,
        alpha_j: Tensor,
        alpha_i: OptTensor,
        edge_attr: OptTensor,
        index: Tensor,
        ptr: OptTensor,
        dim_size: int | None,
        edge_weight: OptTensor = None,
    ) -> Tensor:
        """Return the `[E, heads]` attention weights. Only a subclass or a hook makes this run."""
        scores = self._score_edges(alpha_j, alpha_i, edge_attr)
        return self._normalize_indexed_scores(scores, index, dim_size, edge_weight)
