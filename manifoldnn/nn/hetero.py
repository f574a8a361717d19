"""PyG's tools for heterogeneous graphs, with relations joined in the geometry."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.fx import GraphModule, Node
from torch_geometric.nn.conv.hetero_conv import group
from torch_geometric.nn.fx import get_submodule
from torch_geometric.nn.to_hetero_transformer import ToHeteroTransformer, key2str
from torch_geometric.typing import EdgeType, Metadata, NodeType
from torch_geometric.utils.hetero import check_add_self_loops

from manifoldnn.geometry import Geometry
from manifoldnn.nn.conv import validate_aggregation
from manifoldnn.nn.introspection import get_forward_parameters, get_geometries, takes_graph
from manifoldnn.sparse import Adjacency, GraphLike

RelationEdges = tuple[GraphLike, Tensor | None, int]
"""A relation's graph, its `edge_weight`, and the row of its `edge_index` that holds the targets."""

# The attributes through which our layers and PyG's show that they use the target's own features.
_ROOT_TERM_ATTRIBUTES = (
    "root_weight", "lin_root", "residual", "skip", "add_self_loops", "initial_eps"
)  # fmt: skip


def _has_root_term(conv: torch.nn.Module) -> bool:
    modules = conv.modules()
    values = (getattr(module, name, None) for module in modules for name in _ROOT_TERM_ATTRIBUTES)
    return any(value is not None and value is not False for value in values)


class _EdgeSelector:
    """Selects a relation's edges from its layer's arguments, if they decide where it counts."""

    def __init__(self, conv: torch.nn.Module) -> None:
        self.parameters, self.has_root_term = get_forward_parameters(conv), _has_root_term(conv)
        flows = (getattr(module, "flow", None) for module in conv.modules())
        self.target_row = 0 if "target_to_source" in flows else 1

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> RelationEdges | None:
        has_target = not (args and isinstance(args[0], tuple) and args[0][1] is None)
        if self.has_root_term and has_target:
            return None
        arguments = dict(zip(self.parameters, args, strict=False)) | dict(kwargs)
        graph = args[1] if len(args) > 1 else arguments.get("edge_index")
        return None if graph is None else (graph, arguments.get("edge_weight"), self.target_row)


def _find_connected_targets(edges: RelationEdges | None, points: Tensor) -> Tensor:
    """Return whether each row of `points` has an incoming edge of nonzero weight."""
    if edges is None:
        return points.new_ones(points.size(-2), dtype=torch.bool)
    graph, edge_weight, target_row = edges
    graph = Adjacency(graph, edge_weight)
    targets = graph.edge_index[target_row]
    counts = torch.ones_like(targets) if graph.weight is None else (graph.weight != 0).long()
    return targets.new_zeros(points.size(-2)).index_add(0, targets, counts) > 0


class _Join(torch.nn.Module):
    """Joins the points that several relations compute for one node type."""

    def __init__(self, geometry: Geometry, aggr: str) -> None:
        super().__init__()
        validate_aggregation(aggr, aggr in ("sum", "mean", "cat"), geometry)
        self.geometry, self.aggr = geometry, "prod" if aggr == "mul" else aggr

    def forward(self, *points: Tensor, edges: Sequence[RelationEdges | None] = ()) -> Tensor:
        geometry, count = self.geometry, len(points)
        if count == 1:
            return points[0]
        if self.aggr == "cat":
            return geometry.concat(*points)
        if self.aggr not in ("sum", "mean"):
            return geometry.project(group([geometry.embed(x) for x in points], self.aggr))
        weight = 1 if self.aggr == "sum" else 1 / count
        if not geometry.takes_centroids or all(relation is None for relation in edges):
            return geometry.add(*points, weights=None if weight == 1 else [weight] * count)
        # An empty sum is projected to the origin, which would count in a centroid. So a relation
        # is left out where it has no edge, unless no relation has one.
        is_connected = torch.stack(
            [_find_connected_targets(relation, points[0]) for relation in edges]
        )
        weights = (is_connected | ~is_connected.any(0)).to(points[0].dtype) * weight
        return geometry.add(*points, weights=weights.unsqueeze(-1).unbind())


def _validate_self_loops(conv: torch.nn.Module, edge_types: list[EdgeType]) -> None:
    for module in conv.modules():
        check_add_self_loops(module, edge_types)


def _select_inputs[K](
    inputs: Iterable[tuple[K, Mapping[Any, Any]]], edge_type: EdgeType
) -> dict[K, Any]:
    """Return each input's value for an edge type, or else for its source and target node types."""
    source, _, target = edge_type
    selected = {}
    for key, values in inputs:
        if edge_type in values:
            selected[key] = values[edge_type]
        elif source in values or target in values:
            pair = values.get(source), values.get(target)
            selected[key] = pair[0] if source == target else pair
    return selected


class HeteroConv(pyg.HeteroConv):
    """PyG's `HeteroConv`, which joins each node type's relations with the geometry's `add`.

    Where sums are centroids, a relation is left out for the nodes into which it has no edge,
    unless its layer has a root term, as `SAGEConv` has by default.

    Args:
        convs: A convolution per edge type. Those with the same target must share a geometry.
        aggr: "sum", "mean", "cat", in geometries without centroids "min" or "max", or None to
            stack the relations' points.
    """

    def __init__(self, convs: dict[EdgeType, torch.nn.Module], aggr: str | None = "sum") -> None:
        super().__init__(convs, aggr)
        geometries: dict[NodeType, Geometry] = {}
        for edge_type, conv in convs.items():
            _validate_self_loops(conv, [edge_type])
            target, geometry = edge_type[-1], get_geometries(conv)[1]
            if not geometries.setdefault(target, geometry).matches(geometry):
                raise ValueError(
                    f"The relations into {target!r} return points of {geometries[target]} and of "
                    f"{geometry}, which cannot be joined. Give them one geometry object."
                )
        self._targets = list(geometries) if aggr is not None else []
        self.joins = torch.nn.ModuleList(_Join(geometries[t], str(aggr)) for t in self._targets)
        self._build_edge_selectors()

    def _build_edge_selectors(self) -> None:
        self._edge_selectors = {key: _EdgeSelector(conv) for key, conv in self.convs.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_edge_selectors" not in state:  # Pickled by version 0.1.
            self._build_edge_selectors()

    def forward(
        self, *args_dict: Mapping[Any, Any], **kwargs_dict: Mapping[Any, Any]
    ) -> dict[NodeType, Tensor]:
        """Return the `[N, columns]` points of each node type.

        Args:
            *args_dict: The convolutions' positional arguments, each by node type or edge type.
            **kwargs_dict: Their keyword arguments, with `_dict` appended to each name.
        """
        for name in kwargs_dict:
            if not name.endswith("_dict"):
                raise ValueError(f"HeteroConv's keywords must end with '_dict', but got {name!r}.")
        named_inputs = [(name.removesuffix("_dict"), value) for name, value in kwargs_dict.items()]
        points: dict[NodeType, list[Tensor]] = {}
        edges: dict[NodeType, list[RelationEdges | None]] = {}
        for edge_type, conv in self.convs.items():
            if any(edge_type in values for values in (*args_dict, *kwargs_dict.values())):
                args = list(_select_inputs(enumerate(args_dict), edge_type).values())
                kwargs = _select_inputs(named_inputs, edge_type)
                target, select_edges = edge_type[-1], self._edge_selectors[edge_type]
                points.setdefault(target, []).append(conv(*args, **kwargs))
                edges.setdefault(target, []).append(select_edges(args, kwargs))
        if not self._targets:
            return {target: torch.stack(points[target], 1) for target in points}
        joins = dict(zip(self._targets, self.joins, strict=True))
        return {target: joins[target](*points[target], edges=edges[target]) for target in points}


class _Transformer(ToHeteroTransformer):
    def _wraps_conv(self, node: Node) -> bool:
        if node.op != "call_module":
            return False
        module = get_submodule(self.module, node.target)
        return takes_graph(module) and any(
            isinstance(submodule, pyg.MessagePassing) for submodule in module.modules()
        )

    def has_edge_level_arg(self, node: Node) -> bool:
        # Tangent and Residual take edges and return nodes, like the convolution inside them.
        return not self._wraps_conv(node) and super().has_edge_level_arg(node)

    def call_module(self, node: Node, target: str, name: str) -> None:
        if self._wraps_conv(node):
            return self.call_message_passing_module(node, target, name)
        return super().call_module(node, target, name)

    def call_message_passing_module(self, node: Node, target: str, name: str) -> None:
        conv = get_submodule(self.module, target)
        _validate_self_loops(conv, self.metadata[1])
        super().call_message_passing_module(node, target, name)
        self.gm.add_submodule(f"{name}_join", _Join(get_geometries(conv)[1], self.aggr))
        select_edges = _EdgeSelector(conv)
        for node_type in self.metadata[0]:
            count = sum(edge_type[-1] == node_type for edge_type in self.metadata[1])
            if count > 1:
                # Replace the last of PyG's pairwise additions. The others become dead code.
                result_name = f"{name}__{key2str(node_type)}"
                calls = [self.find_by_name(f"{result_name}{index + 1}") for index in range(count)]
                result = self.find_by_name(result_name)
                result.op, result.target, result.args = "call_module", f"{name}_join", tuple(calls)
                result.kwargs = {"edges": [select_edges(call.args, call.kwargs) for call in calls]}

    def init_submodule(self, module: torch.nn.Module, target: str) -> torch.nn.Module:
        copies = super().init_submodule(module, target)
        if copies is not module:
            for path, submodule in module.named_modules(remove_duplicate=False):
                if path and isinstance(submodule, Geometry):
                    for copy in copies.values():
                        copy.set_submodule(path, submodule)
        return copies


def to_hetero(
    module: torch.nn.Module,
    metadata: Metadata,
    aggr: str = "sum",
    input_map: dict[str, str] | None = None,
    debug: bool = False,
) -> GraphModule:
    """Convert a model like PyG's `to_hetero`, whose arguments this takes.

    Relations are joined as in `HeteroConv`. All copies of a layer share its geometry object, so
    that a learned curvature, or any other parameter of a geometry, stays one parameter.

    Returns:
        A module that takes and returns dictionaries by node type and edge type.
    """
    return _Transformer(module, metadata, aggr, input_map, debug).transform()
