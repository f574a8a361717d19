from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import Linear as EuclideanLinear
from torch_geometric.typing import OptTensor

from manifoldnn.geometry import Geometry
from manifoldnn.geometry.fusion.fast_path import has_hooks
from manifoldnn.geometry.replay.decorator import enable_replay
from manifoldnn.nn.conv import Conv, Nodes, Size
from manifoldnn.nn.introspection import get_affine_parameters, is_plain_linear
from manifoldnn.sparse import Adjacency, GraphLike, dense
from manifoldnn.sparse.features import apply_linear, get_nonzeros, is_product_cheaper_first

Network = Callable[[Tensor], Tensor]


class _IsomorphismConv(Conv):
    """What `GINConv` and `GINEConv` share: the network, epsilon and the update."""

    aggregates_input = True

    def __init__(self, nn: Network, eps: float, train_eps: bool, **kwargs: Any) -> None:
        super().__init__(-1, -1, **kwargs)
        self.nn, self.initial_eps = nn, eps
        if train_eps:
            self.eps = torch.nn.Parameter(torch.empty(1))
        else:
            self.register_buffer("eps", torch.empty(1))
        self.make_bias(False, 0)  # Any bias is in nn.

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.constant_(self.eps, self.initial_eps)

    def _embed_points(self, x: Tensor) -> Tensor:
        return self.in_geometry.embed(dense(x))

    def _add_root(self, root: Tensor | None, neighbors: Tensor) -> Tensor:
        return neighbors if root is None else torch.addcmul(neighbors, 1 + self.eps, root)

    def _apply_network(self, layers: Sequence[Network], total: Tensor, relu: bool) -> Tensor:
        coordinates = total
        for layer in layers:
            coordinates = layer(coordinates)
        # Under autocast, a layer returns a lower precision than the geometry needs.
        dtype = torch.promote_types(coordinates.dtype, total.dtype)
        return self.output(relu).lift(coordinates.to(dtype))

    def extra_repr(self) -> str:
        return f"nn={self.nn}"


class GINConv(_IsomorphismConv):
    r"""The graph isomorphism convolution of Xu et al.

    $$x'_i = \mathrm{lift}\left(h\left((1 + \epsilon)\,\mathrm{embed}(x_i)
    + \sum_j \mathrm{embed}(x_j)\right)\right)$$

    The sum is not projected, since a centroid cannot count neighbors.

    Args:
        nn: A Euclidean network h, from `in_geometry.embedded_columns(k)` inputs (k + 1 on the
            hyperboloid and the sphere) to the output's coordinates.
        eps: The initial epsilon.
        train_eps: Whether to learn epsilon.
        geometry: The output's geometry. Default: Euclidean.
        in_geometry: The input's geometry. Default: `geometry`.
        **kwargs: For PyG's `MessagePassing`, such as `aggr` and `flow`.
    """

    def __init__(
        self,
        nn: Network,
        eps: float = 0.0,
        train_eps: bool = False,
        *,
        geometry: Geometry | None = None,
        in_geometry: Geometry | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(nn, eps, train_eps, geometry=geometry, in_geometry=in_geometry, **kwargs)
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
        if not self.in_geometry.plain:
            source, target = _map_ends(self._embed_points, source, target)
        layers = _split_network(self.nn)
        weight, bias = get_affine_parameters(layers[0]) or (None, None)
        if weight is None or not _should_multiply_first(source, weight, graph):
            source, target = _map_ends(dense, source, target)
            return self._apply_network([self.nn], self._add_root(target, graph.sum(source)), relu)
        source, target = _map_ends(lambda x: apply_linear(x, weight).to(x.dtype), source, target)
        total = self._add_root(target, graph.sum(source))
        return self._apply_network(layers[1:], total if bias is None else total + bias, relu)


class GINEConv(_IsomorphismConv):
    r"""The graph isomorphism convolution with edge features, of Hu et al.

    $$x'_i = \mathrm{lift}\left(h\left((1 + \epsilon)\,\mathrm{embed}(x_i)
    + \sum_j \mathrm{ReLU}(\mathrm{embed}(x_j) + W e_{ji})\right)\right)$$

    Args:
        nn: A Euclidean network h, from `in_geometry.embedded_columns(k)` inputs (k + 1 on the
            hyperboloid and the sphere) to the output's coordinates.
        eps: The initial epsilon.
        train_eps: Whether to learn epsilon.
        edge_dim: The number of edge features. Without it there is no matrix W, and edge features
            must have as many columns as the input of h.
        geometry: The output's geometry. Default: Euclidean.
        in_geometry: The input's geometry. Default: `geometry`.
        **kwargs: For PyG's `MessagePassing`, such as `aggr` and `flow`.
    """

    def __init__(
        self,
        nn: Network,
        eps: float = 0.0,
        train_eps: bool = False,
        edge_dim: int | None = None,
        *,
        geometry: Geometry | None = None,
        in_geometry: Geometry | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(nn, eps, train_eps, geometry=geometry, in_geometry=in_geometry, **kwargs)
        self.edge_dim = edge_dim
        self.lin = None if edge_dim is None else EuclideanLinear(edge_dim, _get_input_width(nn))
        self.reset_parameters()

    def forward(
        self,
        x: Nodes,
        edge_index: GraphLike,
        edge_attr: Tensor | None = None,
        size: Size = None,
        *,
        relu: bool = False,
    ) -> Tensor:
        """Return the `[targets, out columns]` points.

        Args:
            x: `[N, in columns]` points, or a (source, target) pair.
            edge_index: The graph.
            edge_attr: `[E, edge_dim]` edge features. Optional for a layer without `edge_dim`.
            size: The numbers of source and target nodes, if `x` does not give both.
            relu: Whether to apply a ReLU to the output's coordinates, in the same pass.
        """
        source, target = self.ends(x)
        graph = self.graph(edge_index, source, target, size=size, edge_attr=edge_attr)
        source, target = _map_ends(self._embed_points, source, target)
        total = self._add_root(target, self._sum_neighbors(graph, source, target))
        return self._apply_network([self.nn], total, relu)

    def _sum_neighbors(self, graph: Adjacency, source: Tensor, target: Tensor | None) -> Tensor:
        if not graph.fused:
            return self.propagate_graph(graph, x=(source, target))
        lin = self.lin
        if lin is None or graph.edge_attr is None or not is_plain_linear(lin):
            return graph.sum_messages(self.message, (source,))
        _validate_edge_term(lin.out_channels, source.size(-1))
        return graph.relu_sum(source if lin.bias is None else source + lin.bias, lin.weight.T)

    def message(  # type: ignore[override]
        self, x_j: Tensor, edge_attr: OptTensor = None, edge_weight: OptTensor = None
    ) -> Tensor:
        if edge_attr is None:
            if self.lin is not None:
                raise ValueError(f"The layer has edge_dim={self.edge_dim}, so pass edge_attr.")
            return super().message(x_j.relu(), edge_weight)
        if self.lin is not None:
            edge_attr = self.lin(edge_attr)
        _validate_edge_term(edge_attr.size(-1), x_j.size(-1))
        return super().message((x_j + edge_attr).relu_(), edge_weight)


def _map_ends(
    function: Callable[[Tensor], Tensor], source: Tensor, target: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Apply `function` to both ends, and only once if they are the same tensor."""
    rows = function(source)
    return rows, rows if target is source else None if target is None else function(target)


def _split_network(network: Network) -> list[Network]:
    """Return layers whose composition is `network`."""
    if type(network) is torch.nn.Sequential and len(network) and not has_hooks(network):
        return list(network)
    return [network]


def _should_multiply_first(x: Tensor, weight: Tensor, graph: Adjacency) -> bool:
    """Return whether the network's first matrix commutes with the sum, and costs less before it."""
    return (
        graph.fused
        and (weight.dtype, weight.size(1)) == (x.dtype, x.size(-1))
        and (get_nonzeros(x) is not None or is_product_cheaper_first(x, weight, graph))
    )


def _validate_edge_term(column_count: int, expected: int) -> None:
    if column_count != expected:
        raise ValueError(
            f"The edge term has {column_count} columns, but an embedded point has {expected}. "
            f"Set edge_dim, and give nn {expected} inputs."
        )


def _get_input_width(network: Network) -> int:
    first = network[0] if isinstance(network, torch.nn.Sequential) else network
    width = getattr(first, "in_features", None) or getattr(first, "in_channels", -1)
    if width <= 0:
        raise ValueError(
            "With edge_dim, nn or its first layer must have a positive in_features or in_channels, "
            f"but nn is {network}."
        )
    return width
