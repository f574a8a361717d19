"""The base class of the attention templates."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import Linear as EuclideanLinear

from manifoldnn.geometry.fusion.fast_path import is_user_defined
from manifoldnn.geometry.fusion.points import Points, get_rows
from manifoldnn.geometry.fusion.sums import HeadMean
from manifoldnn.nn.conv import Channels, Conv, Size
from manifoldnn.nn.message_passing import call_with_flow
from manifoldnn.sparse import Adjacency, GraphLike

AttentionOutput = Tensor | tuple[Tensor, tuple[Tensor, Tensor]]


class AttentionConv(Conv):
    """A multi-head attention layer but for its score. `GATConv` documents the arguments."""

    weight_parameter = "alpha"
    res: torch.nn.Module | None

    _overrides_edge_update = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._overrides_edge_update = any(map(is_user_defined, (cls.edge_update, cls.edge_updater)))

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int,
        concat: bool,
        negative_slope: float,
        dropout: float,
        add_self_loops: bool,
        edge_dim: int | None,
        fill_value: float | Tensor | str,
        residual: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, **{"node_dim": 0, **kwargs})
        self.heads, self.concat, self.negative_slope = heads, concat, negative_slope
        self.dropout, self.add_self_loops, self.edge_dim = dropout, add_self_loops, edge_dim
        self.fill_value, self.residual = fill_value, residual

    def _create_head_linear(self, in_channels: int, bias: bool = False) -> torch.nn.Module:
        width = self.heads * self.out_channels
        return self.linear(in_channels, width, bias, weight_initializer="glorot")

    def _create_attention_vector(self) -> torch.nn.Parameter:
        return torch.nn.Parameter(torch.empty(1, self.heads, self.out_channels))

    def _register_shared_parameters(self, bias: bool) -> None:
        """Register `lin_edge`, `res` and `bias`, which follow the other parameters in PyG."""
        width = self.heads * self.out_channels
        self.lin_edge = None
        if self.edge_dim is not None:
            self.lin_edge = EuclideanLinear(self.edge_dim, width, False, "glorot")
        width = width if self.concat else self.out_channels
        self.res = None
        if self.residual:
            self.res = self.linear(self.target_channels, width, False, weight_initializer="glorot")
        self.make_bias(bias, width)

    def _build_graph(
        self,
        edge_index: GraphLike,
        source: Tensor,
        target: Tensor | None,
        edge_attr: Tensor | None,
        size: Size,
        returns_attention: bool | None,
    ) -> Adjacency:
        if source.dim() != 2:
            raise ValueError(f"x must have shape [nodes, columns], but has {list(source.shape)}.")
        # As in PyG, a layer without edge_dim ignores edge_attr.
        edge_attr = None if self.edge_dim is None else edge_attr
        graph = self.edges(edge_index, source, target, size=size, edge_attr=edge_attr)
        if not self.add_self_loops:
            return graph
        exposes_edges = returns_attention or self._intercepts_scores()
        keep_shape = self.ignores_zero_weights() and not exposes_edges
        return graph.add_self_loops(edge_attr_fill_value=self.fill_value, keep_shape=keep_shape)

    def _compute_attention(
        self, graph: Adjacency, compute_scores: Callable[[], Tensor], **inputs: Any
    ) -> Tensor:
        """Return the `[E, heads]` weights. `edge_update` gets `inputs` if it must be called."""
        if not self._intercepts_scores():
            return self._normalize_scores(graph, compute_scores())
        inputs |= {"edge_attr": graph.edge_attr, "edge_weight": graph.weight}
        return call_with_flow(self.edge_updater, graph, self.flow, inputs)

    def _intercepts_scores(self) -> bool:
        has_hooks = self._edge_update_forward_pre_hooks or self._edge_update_forward_hooks
        return bool(self._overrides_edge_update or has_hooks)

    def _normalize_scores(self, graph: Adjacency, scores: Tensor) -> Tensor:
        return self._drop_attention(graph.softmax(scores))

    def _drop_attention(self, alpha: Tensor) -> Tensor:
        return F.dropout(alpha, self.dropout) if self.training and self.dropout > 0 else alpha

    def _normalize_indexed_scores(
        self, scores: Tensor, index: Tensor, dim_size: int | None, edge_weight: Tensor | None
    ) -> Tensor:
        """Normalize scores in `edge_update`, which gets the edges' targets but no graph."""
        return self._normalize_scores(Adjacency(index.expand(2, -1), edge_weight, dim_size), scores)

    def _compute_output(
        self,
        graph: Adjacency,
        alpha: Tensor,
        heads: tuple[Points, Points | None],
        target: Tensor | None,
        relu: bool,
    ) -> Tensor:
        """Aggregate the `[N, heads, columns]` (source, target) points, and join the heads."""
        nonnegative, geometry = not self._intercepts_scores(), self.geometry
        dtype = get_rows(heads[0]).dtype
        graph = self.route(graph.with_weights(alpha, nonnegative), dtype, heads[1])
        residual = None if self.res is None or target is None else self.res(target)
        if self.heads == 1 and residual is None:
            return geometry.concat_heads(self.output(relu).aggregate(heads[0], graph))
        out = geometry.ending().aggregate(heads[0], graph)
        if self.concat or self.heads == 1:
            if residual is None:
                return geometry._finish_heads(out, self.bias, relu)
            return self.add_terms(geometry.concat_heads(out), residual, relu=relu)
        ending = self.output(relu) if residual is None else geometry.ending()
        mean = ending.project_sum(HeadMean((out,), None))
        return mean if residual is None else self.add_terms(mean, residual, relu=relu)

    def _format_attention(self, graph: Adjacency, alpha: Tensor) -> tuple[Tensor, Tensor]:
        is_reversed = self.flow == "target_to_source"
        return graph.edge_index.flip(0) if is_reversed else graph.edge_index.clone(), alpha

    def message(self, x_j: Tensor, alpha: Tensor) -> Tensor:  # type: ignore[override]
        return super().message(x_j, alpha)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, heads={self.heads}"
