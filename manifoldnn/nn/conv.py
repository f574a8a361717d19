"""The base class of the templates: input handling, and the choice of aggregation route."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import Aggregation, MeanAggregation, MessagePassing, SumAggregation
from torch_geometric.typing import OptTensor

from manifoldnn.geometry import Geometry
from manifoldnn.geometry.ending import Ending
from manifoldnn.geometry.fusion.fast_path import is_user_defined
from manifoldnn.geometry.fusion.points import Points, evaluate_points
from manifoldnn.geometry.linear import defer_linear, share_embedding
from manifoldnn.geometry.module import GeometryModule
from manifoldnn.nn.message_passing import MessagePassingAdjacency
from manifoldnn.sparse import Adjacency, GraphLike, cache_nonzeros, dense

Channels = int | tuple[int, int]
Nodes = Tensor | tuple[Tensor, Tensor | None]
Size = tuple[int | None, int | None] | None
Aggr = str | list[str] | Aggregation


class Conv(GeometryModule, MessagePassing):
    """A graph convolution in any geometry. Subclass it to write a template.

    Args:
        in_channels: The input's dimension, a (source, target) pair, or -1 to infer it.
        out_channels: The output's dimension.
        geometry: The output's geometry. Default: Euclidean.
        in_geometry: The input's geometry. Default: `geometry`.
        **kwargs: For PyG's `MessagePassing`, such as `aggr` and `flow`.
    """

    bias: Tensor | None
    flow: str
    propagate: Callable[..., Tensor]
    edge_updater: Callable[..., Tensor]

    aggregates_input = False
    """Whether neighbors are aggregated in `in_geometry`, before the linear map."""

    takes_relu = False
    """Whether `forward` has a parameter `relu`, through which `GNN` fuses its activation."""

    weight_parameter = "edge_weight"
    """The name under which `message` receives the graph's weights."""

    _overrides_messages = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.takes_relu = "relu" in inspect.signature(cls.forward).parameters
        methods = cls.propagate, cls.message, cls.aggregate, cls.update
        cls._overrides_messages = any(map(is_user_defined, methods))

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        *,
        geometry: Geometry | None = None,
        in_geometry: Geometry | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"aggr": "add", **kwargs})
        self.set_geometries(geometry, in_geometry)
        self.in_channels, self.out_channels = in_channels, out_channels
        pair = (in_channels, in_channels) if isinstance(in_channels, int) else in_channels
        self.source_channels, self.target_channels = pair
        if self.node_dim not in (-2, 0):
            raise ValueError(f"node_dim must be -2 or 0, but is {self.node_dim}.")
        is_sum = self._aggregates_like(SumAggregation) or self._aggregates_like(MeanAggregation)
        validate_aggregation(self.aggr, is_sum, self.aggregation_geometry)

    @property
    def aggregation_geometry(self) -> Geometry:
        """The geometry in which the neighbors are aggregated."""
        return self.in_geometry if self.aggregates_input else self.geometry

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Keep PyG's generic `propagate`: the one that it generates for TorchScript has a fixed
        signature, which rejects a subclass whose `message` takes other arguments."""

    def _check_input(self, edge_index: Any, size: Size) -> list[int | None]:
        if isinstance(edge_index, Adjacency):
            raise TypeError(
                f"{type(self).__name__} passed an Adjacency to `propagate`, which takes a tensor. "
                "Call `self.graph(edge_index, source, target).sum(x)`, which runs `message`."
            )
        return super()._check_input(edge_index, size)

    def linear(
        self,
        in_channels: int,
        out_channels: int,
        bias: bool = True,
        *,
        geometry: Geometry | None = None,
        in_geometry: Geometry | None = None,
        **options: Any,
    ) -> torch.nn.Module:
        """Create a linear map, by default from the layer's `in_geometry` to its `geometry`."""
        geometry = self.geometry if geometry is None else geometry
        options["in_geometry"] = self.in_geometry if in_geometry is None else in_geometry
        linear = geometry.linear(in_channels, out_channels, bias=bias, **options)
        for module in linear.modules():
            if isinstance(module, GeometryModule):
                module.checks_points = False  # `ends` validates them once for all linear maps.
        return linear

    def make_bias(self, wanted: bool, channels: int) -> None:
        """Register `self.bias`: `channels` zeros if `wanted` is true, else None."""
        bias = torch.nn.Parameter(torch.zeros(channels)) if wanted else None
        self.register_parameter("bias", bias)

    def reset_parameters(self) -> None:
        """Reset the submodules and `self.bias`. The geometries may be shared, and are kept."""
        super().reset_parameters()
        if (bias := self._parameters.get("bias")) is not None:
            torch.nn.init.zeros_(bias)

    def ends(self, x: Nodes) -> tuple[Tensor, Any]:
        """Validate the input, and return its (source, target) points.

        For a single tensor both are the same object. The target is None if `x` is `(source,
        None)`. Sparse features stay sparse where linear maps accept them; `manifoldnn.sparse.dense`
        converts them.
        """
        source, target = x if isinstance(x, (tuple, list)) else (x, x)
        prepared = self._prepare_points(source, self.source_channels)
        if target is source and self.target_channels == self.source_channels:
            return prepared, prepared
        if target is None:
            return prepared, None
        return prepared, self._prepare_points(target, self.target_channels)

    def _prepare_points(self, x: Tensor, channels: int) -> Tensor:
        if x.dim() < 2:
            raise ValueError(f"x must have shape [nodes, columns], but has {list(x.shape)}.")
        # A geometry's own linear module may not support sparse tensors.
        reads_nonzeros = self.in_geometry.plain and not self.geometry.has_own_linear
        x = cache_nonzeros(x) if reads_nonzeros else dense(x)
        self.validate_input(x, channels)
        return x

    def edges(
        self,
        edge_index: GraphLike,
        source: Tensor,
        target: Tensor | None,
        edge_weight: Tensor | None = None,
        size: Size = None,
        edge_attr: Tensor | None = None,
    ) -> Adjacency:
        """Validate the graph, and direct it from sources to targets for either `flow`."""
        graph = edge_index
        if edge_weight is not None or not (isinstance(graph, Adjacency) and graph.fused):
            graph = Adjacency(edge_index, edge_weight)
        if size is None and target is None and isinstance(edge_index, EdgeIndex):
            size = edge_index.sparse_size()
        source_count, target_count = size or (None, None)
        if self.flow == "target_to_source":
            graph, source_count, target_count = graph.reversed(), target_count, source_count
        for count, points in (source_count, source), (target_count, target):
            if count is not None and points is not None and count != points.size(-2):
                raise ValueError(f"size is {size}, but x has {points.size(-2)} rows.")
        if target is not None:
            target_count = target.size(-2)
        graph = graph.with_size(source.size(-2), target_count)
        return graph if edge_attr is None else graph.with_edge_attr(edge_attr.to(source.dtype))

    def route(
        self, graph: Adjacency, dtype: torch.dtype, target: Points | None = None
    ) -> Adjacency:
        """Return the graph whose `sum` is this layer's aggregation.

        Its `fused` is true, unless an explainer, a hook, an overridden `message` or an aggregation
        other than a sum or a mean requires PyG's `propagate`, with one message per edge.

        Args:
            graph: The result of `edges`, or a graph derived from it.
            dtype: The dtype of the layer's input.
            target: The points that an overridden `message` receives, embedded, as `x_i`. Default:
                the summed points themselves, unless the graph is bipartite.
        """
        if not self._intercepts_messages():
            if self._aggregates_like(SumAggregation):
                return graph
            if self._aggregates_like(MeanAggregation):
                return graph.normalize_mean(dtype)
        x_target = None if target is None else self.aggregation_geometry._embed_points(target)
        return MessagePassingAdjacency(graph, self, dtype, x_target)

    def graph(
        self,
        edge_index: GraphLike,
        source: Tensor,
        target: Tensor | None,
        edge_weight: Tensor | None = None,
        size: Size = None,
        edge_attr: Tensor | None = None,
    ) -> Adjacency:
        """Return `route(edges(...))`: all that a template needs unless it changes the edges."""
        graph = self.edges(edge_index, source, target, edge_weight, size, edge_attr)
        return self.route(graph, source.dtype, target if self.aggregates_input else None)

    def ignores_zero_weights(self) -> bool:
        """Whether an edge of weight zero is equivalent to no edge, so that it can be masked."""
        return not self._intercepts_messages() and self._aggregates_like(SumAggregation)

    def _aggregates_like(self, aggregation: type[Aggregation]) -> bool:
        # Compare the method, not the type: torch.export replaces each submodule by a subclass.
        return getattr(type(self.aggr_module), "forward", None) is aggregation.forward

    def _intercepts_messages(self) -> bool:
        return bool(
            self._overrides_messages
            or self._explain
            or self._propagate_forward_pre_hooks
            or self._propagate_forward_hooks
            or self._message_forward_pre_hooks
            or self._message_forward_hooks
            or self._aggregate_forward_pre_hooks
            or self._aggregate_forward_hooks
        )

    def linear_of_aggregate(self, linear: torch.nn.Module, x: Tensor, graph: Adjacency) -> Tensor:
        """Return `linear(in_geometry.aggregate(x, graph))`, in the cheaper equivalent order."""
        return evaluate_points(self.defer_linear(linear, x, graph))

    def defer_linear(
        self, linear: torch.nn.Module, x: Points, graph: Adjacency | None = None
    ) -> Points:
        """Return `linear(x)`, or with a `graph` `linear_of_aggregate`, as an operand of a sum.

        The result may not be a tensor. Pass it only to `defer_linear`, `add_terms` or a method of
        `output`, which then lifts and sums in one pass.
        """
        return defer_linear(linear, x, None if graph is None else (self.in_geometry, graph))

    def share_ends(self, source: Tensor, target: Tensor | None) -> tuple[Points, Points | None]:
        """Return the results of `ends` for several calls of `defer_linear`, embedded only once."""
        if source is not target:
            return source, target
        shared = share_embedding(self.in_geometry, source)
        return shared, shared

    def output(self, relu: bool = False) -> Ending:
        """Return the geometry's sums, each followed by the layer's `bias` and an optional ReLU."""
        return self.geometry.ending(getattr(self, "bias", None), relu)

    def add_terms(self, *terms: Points | None, relu: bool = False) -> Tensor:
        """Return `output(relu).add(...)` of the terms that are not None."""
        points = [term for term in terms if term is not None]
        output = self.output(relu)
        return output.finish(points[0]) if len(points) == 1 else output.add(*points)

    def propagate_graph(self, graph: Adjacency, **inputs: Any) -> Tensor:
        """Call `propagate` with custom `inputs`, on a result of `route` that is not `fused`.

        A pair among `inputs` is (sources, targets). `message` also receives the graph's weights
        and its `edge_attr`.
        """
        if not isinstance(graph, MessagePassingAdjacency):
            raise TypeError("propagate_graph requires a result of route whose `fused` is False.")
        return graph.propagate(**inputs)

    def message(self, x_j: Tensor, edge_weight: OptTensor = None) -> Tensor:
        """Return the weighted messages. Only `propagate` calls this; a fused sum does not."""
        return x_j if edge_weight is None else edge_weight.unsqueeze(-1) * x_j

    def extra_repr(self) -> str:
        """Return the arguments that `repr` shows before the geometries."""
        return f"{self.in_channels}, {self.out_channels}"

    def __repr__(self) -> str:
        arguments = filter(None, [self.extra_repr(), self.format_geometries()])
        return f"{type(self).__name__}({', '.join(arguments)})"


def validate_aggregation(aggr: object, is_sum: bool, geometry: Geometry) -> None:
    """Raise a ValueError for an aggregation whose result the geometry cannot project."""
    if geometry.takes_centroids and not is_sum:
        raise ValueError(
            f"aggr={aggr!r} has no meaning in {geometry}: it reduces each column separately, and "
            "only a sum or a mean of points has a centroid. Use one of those, or wrap a Euclidean "
            "layer in Tangent."
        )
