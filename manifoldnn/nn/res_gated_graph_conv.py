from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch_geometric.typing import OptTensor

from manifoldnn.geometry import Euclidean, Geometry
from manifoldnn.geometry.ending import Ending
from manifoldnn.geometry.fusion.fast_path import has_hooks
from manifoldnn.geometry.fusion.sums import Summation, sum_gated
from manifoldnn.geometry.linear import defer_linears, split_linear
from manifoldnn.geometry.replay.decorator import enable_replay
from manifoldnn.nn.conv import Channels, Conv, Nodes
from manifoldnn.sparse import Adjacency, GraphLike, dense


class ResGatedGraphConv(Conv):
    r"""The residual gated convolution of Bresson and Laurent.

    With the gate $\eta_{ji} = \sigma(\mathrm{key}(x_i) + \mathrm{query}(x_j))$, PyG's form is

    $$x'_i = \mathrm{project}\left(\mathrm{skip}(x_i)
    + \sum_j \eta_{ji} \odot \mathrm{value}(x_j)\right)$$

    and that of Cui and Sonthalia, whose gate is as wide as the input, is

    $$x'_i = \mathrm{add}\left(\mathrm{skip}(x_i),
    \mathrm{value}\left(\mathrm{project} \sum_j \eta_{ji} \odot x_j\right)\right).$$

    Args:
        in_channels: The input's dimension, a (source, target) pair, or -1 to infer it.
        out_channels: The output's dimension.
        act: The gate's function. Where sums are centroids, it must be non-negative and increasing.
        edge_dim: The number of edge features. They are concatenated to the inputs of key and
            query, and in PyG's form to that of value.
        root_weight: Whether to add the skip term.
        bias: Whether to learn a bias on the output's coordinates.
        gate: "output" for PyG's form, "input" for that of Cui and Sonthalia.
        geometry: The output's geometry. Default: Euclidean.
        in_geometry: The input's geometry. Default: `geometry`.
        **kwargs: For PyG's `MessagePassing`, such as `aggr` and `flow`.
    """

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        act: Callable[[Tensor], Tensor] = torch.nn.Sigmoid(),  # noqa: B008
        edge_dim: int | None = None,
        root_weight: bool = True,
        bias: bool = True,
        *,
        gate: Literal["output", "input"] = "output",
        geometry: Geometry | None = None,
        in_geometry: Geometry | None = None,
        **kwargs: Any,
    ) -> None:
        if gate not in ("output", "input"):
            raise ValueError(f"gate must be 'output' or 'input', but is {gate!r}.")
        self.aggregates_input = gate == "input"
        super().__init__(
            in_channels, out_channels, geometry=geometry, in_geometry=in_geometry, **kwargs
        )
        self.act, self.edge_dim, self.root_weight, self.gate = act, edge_dim, root_weight, gate
        if gate == "input" and self.source_channels <= 0:
            raise ValueError("gate='input' is as wide as x, so it requires in_channels.")
        self.lin_key = self._create_gate_linear(self.target_channels)
        self.lin_query = self._create_gate_linear(self.source_channels)
        if gate == "input":
            self.lin_value = self.linear(self.source_channels, out_channels)
        else:
            self.lin_value = self._create_gate_linear(self.source_channels)
        self.lin_skip = None
        if root_weight:
            self.lin_skip = self.linear(self.target_channels, out_channels, False)
        self.make_bias(bias, out_channels)
        self.reset_parameters()

    def _create_gate_linear(self, in_channels: int) -> torch.nn.Module:
        geometry = self.aggregation_geometry
        width = self.source_channels if self.gate == "input" else self.out_channels
        if self.edge_dim is None:
            return self.linear(in_channels, width, geometry=geometry)
        is_lazy = min(in_channels, self.edge_dim) <= 0
        columns = -1 if is_lazy else self.in_geometry.embedded_columns(in_channels) + self.edge_dim
        return self.linear(columns, width, geometry=geometry, in_geometry=Euclidean())

    def forward(
        self,
        x: Nodes,
        edge_index: GraphLike,
        edge_attr: Tensor | None = None,
        *,
        relu: bool = False,
    ) -> Tensor:
        """Return the `[targets, out columns]` points.

        Args:
            x: `[N, in columns]` points, or a (source, target) pair.
            edge_index: The graph.
            edge_attr: `[E, edge_dim]` edge features, for a layer that has `edge_dim`.
            relu: Whether to apply a ReLU to the output's coordinates, in the same pass.
        """
        source, target = self.ends(x)
        if target is None:
            raise ValueError("ResGatedGraphConv requires the target's features, but x[1] is None.")
        graph = self.graph(edge_index, source, target, edge_attr=edge_attr)
        if (graph.edge_attr is None) != (self.edge_dim is None):
            raise ValueError("Pass edge_attr if, and only if, the layer was built with edge_dim.")
        return self._update_nodes(source, target, graph, relu)

    @enable_replay
    def _update_nodes(self, source: Tensor, target: Tensor, graph: Adjacency, relu: bool) -> Tensor:
        apply_gate = self._gate_input if self.gate == "input" else self._gate_output
        return apply_gate(self.output(relu), graph, source, target)

    def _gate_output(
        self, output: Ending, graph: Adjacency, source: Tensor, target: Tensor
    ) -> Tensor:
        if self.edge_dim is not None:
            skip_terms = [] if self.lin_skip is None else [self.lin_skip(target)]
            return self._gate_with_edge_attr(output, graph, source, target, skip_terms)
        x_j, x_i = self.share_ends(source, target)
        source_linears = [self.lin_query, self.lin_value]
        target_linears = [self.lin_key] if self.lin_skip is None else [self.lin_key, self.lin_skip]
        if x_i is x_j:
            points = defer_linears(source_linears + target_linears, x_j)
        else:
            points = defer_linears(source_linears, source) + defer_linears(target_linears, target)
        query, value, key, *skip = points
        summation = self._select_summation(graph)
        return output.aggregate_with(summation, graph, (query, value), (key, *skip))

    def _gate_input(
        self, output: Ending, graph: Adjacency, source: Tensor, target: Tensor
    ) -> Tensor:
        if self.edge_dim is not None:
            gated = self._gate_with_edge_attr(self.in_geometry.ending(), graph, source, target, [])
        else:
            query, key = self.lin_query(source), self.lin_key(target)
            gated = self.in_geometry.aggregate_with(
                self._select_summation(graph), graph, (query, dense(source)), (key,)
            )
        if self.lin_skip is None:
            return output.finish(self.lin_value(gated))
        skip = self.defer_linear(self.lin_skip, target)
        return output.add(skip, self.defer_linear(self.lin_value, gated))

    def _select_summation(self, graph: Adjacency) -> Summation:
        """Return `sum_gated` where it applies, since a geometry can fuse it with its projection."""
        return sum_gated if graph.fused and self._has_sigmoid_gate() else self._sum_gated

    def _sum_gated(
        self, graph: Adjacency, query: Tensor, value: Tensor, key: Tensor, skip: OptTensor = None
    ) -> Tensor:
        if not graph.fused:
            total = self.propagate_graph(graph, k=(None, key), q=(query, None), v=(value, None))
        else:
            total = graph.sum_messages(self._apply_gate, (query, value), (key,))
        return total if skip is None else total + skip

    def _has_sigmoid_gate(self) -> bool:
        if isinstance(self.act, torch.nn.Module):
            return type(self.act).forward is torch.nn.Sigmoid.forward and not has_hooks(self.act)
        return self.act is torch.sigmoid

    def _apply_gate(self, query: Tensor, value: Tensor, key: Tensor) -> Tensor:
        return self.act(key + query) * value

    def _gate_with_edge_attr(
        self,
        output: Ending,
        graph: Adjacency,
        source: Tensor,
        target: Tensor,
        skip_terms: list[Tensor],
    ) -> Tensor:
        """Aggregate where each edge has its own key, query and value."""
        source, target, embed = dense(source), dense(target), self.in_geometry.embed
        if not graph.fused:
            sources = embed(source), None
            total = self.propagate_graph(graph, k=(None, embed(target)), q=sources, v=sources)
            geometry = self.aggregation_geometry
            return output.finish(geometry.project(sum(map(geometry.embed, skip_terms), total)))

        def sum_edges(
            edges: Adjacency, query: Tensor, value: Tensor, key: Tensor, *skips: Tensor
        ) -> Tensor:
            return sum(skips, edges.sum(self._apply_gate(query, value, key)))

        assert graph.edge_attr is not None
        x_j, x_i = embed(source), embed(target)
        queries, finish_query = split_linear(self.lin_query, x_j, graph.edge_attr)
        keys, finish_key = split_linear(self.lin_key, x_i, graph.edge_attr)
        values, finish_value = source, None
        if self.gate == "output":
            values, finish_value = split_linear(self.lin_value, x_j, graph.edge_attr)

        def aggregate_block(block: Adjacency, skips: Sequence[Tensor], *rows: Tensor) -> Tensor:
            query, value, key, edge_attr = rows
            points = (
                finish_query(query, edge_attr),
                value if finish_value is None else finish_value(value, edge_attr),
                finish_key(key, edge_attr),
            )
            return output.aggregate_with(sum_edges, block, points, skips)

        inputs = (queries, values), (keys,), self.out_channels, skip_terms
        return graph.map_edge_blocks(aggregate_block, *inputs)

    def message(  # type: ignore[override]
        self,
        k_i: Tensor,
        q_j: Tensor,
        v_j: Tensor,
        edge_attr: OptTensor = None,
        edge_weight: OptTensor = None,
    ) -> Tensor:
        if edge_attr is not None:
            x_j, x_i = torch.cat([q_j, edge_attr], -1), torch.cat([k_i, edge_attr], -1)
            embed = self.aggregation_geometry.embed
            k_i, q_j = embed(self.lin_key(x_i)), embed(self.lin_query(x_j))
            v_j = embed(self.lin_value(x_j)) if self.gate == "output" else v_j
        return super().message(self._apply_gate(q_j, v_j, k_i), edge_weight)
