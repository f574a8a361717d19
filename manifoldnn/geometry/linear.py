"""The linear map from one geometry into another."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import Parameter, UninitializedParameter
from torch_geometric.nn.dense.linear import reset_bias_, reset_weight_

from manifoldnn.geometry.base import Geometry, infer_channels
from manifoldnn.geometry.fusion.fast_path import has_hooks
from manifoldnn.geometry.fusion.points import (
    EmbeddedPoints,
    PlacedPoints,
    Points,
    evaluate_dense,
    evaluate_points,
    get_rows,
)
from manifoldnn.geometry.fusion.sums import describe_aggregation
from manifoldnn.geometry.module import GeometryModule
from manifoldnn.sparse import Adjacency
from manifoldnn.sparse.features import apply_linear

# Up to this total width, several maps of one input are faster as one product.
_MAX_JOINT_WIDTH = 64


class Linear(GeometryModule):
    r"""The paper's HL, and the way in which a network changes geometry or curvature.

    $$y = \mathrm{lift}_g(W\,\mathrm{embed}_f(x) + b)$$

    `W` reads every embedded column, time included, so it can express boosts.

    Args:
        in_channels: The dimension of the input, or -1 to take it from the first call.
        out_channels: The dimension of the output.
        bias: Whether to learn a bias.
        weight_initializer: As in PyG's `Linear`.
        bias_initializer: As in PyG's `Linear`.
        geometry: The output's geometry g. Default: Euclidean.
        in_geometry: The input's geometry f. Default: `geometry`.

    Shapes:
        `[..., in columns]`, dense or sparse, to `[..., out columns]`.
    """

    weight: Parameter

    extra_row_count = 0
    """How many more rows the matrix has than the output has dimensions."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        bias: bool = True,
        weight_initializer: str | None = None,
        bias_initializer: str | None = None,
        *,
        geometry: Geometry | None = None,
        in_geometry: Geometry | None = None,
    ) -> None:
        super().__init__()
        self.set_geometries(geometry, in_geometry)
        self.out_channels = out_channels
        self.weight_initializer, self.bias_initializer = weight_initializer, bias_initializer
        rows = out_channels + self.extra_row_count
        if in_channels > 0:
            columns = self.in_geometry.embedded_columns(in_channels)
            self.in_channels, self.weight = in_channels, Parameter(torch.empty(rows, columns))
        else:
            self.in_channels, self.weight = -1, UninitializedParameter()  # type: ignore[assignment]
        self.bias = Parameter(torch.empty(rows)) if bias else None
        Linear.reset_parameters(self)

    def reset_parameters(self) -> None:
        if self.in_channels > 0:
            reset_weight_(self.weight, self.weight.size(1), self.weight_initializer)
            reset_bias_(self.bias, self.weight.size(1), self.bias_initializer)

    def forward(self, x: Tensor, graph: Adjacency | None = None) -> Tensor:
        """Map `x`, or with a `graph` its aggregate in `in_geometry`."""
        return self._place_product(self._compute_product(x, graph))

    def _compute_product(self, x: Points, graph: Adjacency | None) -> Tensor:
        geometry = self.in_geometry
        if graph is not None and not graph.fused:
            # An aggregation of PyG's may change the width, so only its result can be checked.
            if geometry.takes_centroids or geometry.has_own_sums:
                return self._compute_product(geometry.aggregate(evaluate_dense(x), graph), None)
            return self._multiply_weight(graph.sum(geometry._embed_points(x)))
        if graph is not None and geometry.has_own_sums:
            x, graph = geometry.aggregate(evaluate_dense(x), graph), None
        self.validate_input(get_rows(x), self.in_channels)
        if graph is not None and geometry.takes_centroids:
            return self._multiply_weight(geometry._embed_sum(describe_aggregation(x, graph)))
        return self._multiply_weight(self._embed_input(x), graph=graph)

    def _embed_input(self, x: Points) -> Tensor:
        geometry = self.in_geometry
        return get_rows(x) if geometry.plain else geometry._embed_points(x)

    def _multiply_weight(
        self, vectors: Tensor, weight: Tensor | None = None, graph: Adjacency | None = None
    ) -> Tensor:
        if self.in_channels < 0:
            self._materialize_weight(vectors.size(-1))
        weight = self.weight if weight is None else weight
        if torch.is_autocast_enabled(weight.device.type):
            # Autocast may round the product, but the geometry that follows gets full precision.
            return apply_linear(vectors, weight, graph).to(
                torch.promote_types(weight.dtype, torch.float32)
            )
        if vectors.dtype != weight.dtype:
            raise TypeError(
                f"x is {vectors.dtype}, but the layer is {weight.dtype}. "
                "Convert one of them, as with x.float() or model.double()."
            )
        return apply_linear(vectors, weight, graph)

    def _place_product(self, u: Tensor) -> Tensor:
        return self.geometry.place(u, self.bias)

    def _materialize_weight(self, columns: int) -> None:
        if isinstance(self.weight, UninitializedParameter):
            with torch.inference_mode(False):
                self.weight.materialize((self.out_channels + self.extra_row_count, columns))
            self.in_channels = infer_channels(self.in_geometry.embedded_columns, columns)
            Linear.reset_parameters(self)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # An uninitialized weight cannot be detached.
        super()._save_to_state_dict(destination, prefix, keep_vars or self.in_channels < 0)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        weight = state.get(prefix + "weight")
        if isinstance(weight, UninitializedParameter):
            self.in_channels, self.weight = -1, UninitializedParameter()  # type: ignore[assignment]
            return
        if weight is not None:
            self._materialize_weight(weight.size(-1))
        super()._load_from_state_dict(state, prefix, *args)

    def __repr__(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, bias={self.bias is not None}"
        return f"{type(self).__name__}({sizes}, {self.format_geometries()})"


def _is_plain_linear(module: torch.nn.Module) -> TypeGuard[Linear]:
    """Return whether the module's work may be done without calling it."""
    return type(module).forward is Linear.forward and not has_hooks(module)


def _defer_placement(linear: Linear, u: Tensor) -> Points:
    if type(linear)._place_product is Linear._place_product:
        return PlacedPoints(linear.geometry, u, linear.bias)
    return linear._place_product(u)


def share_embedding(geometry: Geometry, x: Tensor) -> Points:
    """Return `x` for several calls of `defer_linear`, which then embed it only once."""
    return x if geometry.plain else EmbeddedPoints(geometry, x, geometry.embed(x))


def defer_linear(
    linear: torch.nn.Module, x: Points, neighbors: tuple[Geometry, Adjacency] | None = None
) -> Points:
    """Return `linear(x)`, or that of the aggregate of `neighbors`, with its `place` pending."""
    x = evaluate_points(x) if isinstance(x, PlacedPoints) else x
    if _is_plain_linear(linear):
        return _defer_placement(linear, linear._compute_product(x, neighbors and neighbors[1]))
    if neighbors is None:
        return linear(evaluate_points(x))
    return linear(neighbors[0].aggregate(evaluate_dense(x), neighbors[1]))


def defer_linears(linears: Sequence[torch.nn.Module], x: Points) -> list[Points]:
    """Return `defer_linear` of each module. Narrow ones share one pass over the input."""
    plain = [linear for linear in linears if _is_plain_linear(linear) and linear.in_channels > 0]
    width = sum(linear.out_channels for linear in plain)
    if len(plain) < len(linears) or width > min(get_rows(x).size(-1), _MAX_JOINT_WIDTH):
        return [defer_linear(linear, x) for linear in linears]
    first, weights = plain[0], tuple(linear.weight for linear in plain)
    products = first._multiply_weight(first._embed_input(x), torch.cat(weights))
    return list(
        map(_defer_placement, plain, products.split([w.size(0) for w in weights], -1), strict=True)
    )


def split_linear(
    linear: torch.nn.Module, x: Tensor, edge_attr: Tensor
) -> tuple[Tensor, Callable[[Tensor, Tensor], Points]]:
    """Split `linear(cat([x[index], edge_attr], -1))` into a map of nodes and one of edges.

    Returns `rows` and the function of `rows[index]` and `edge_attr` that completes the result.
    """
    widths = [x.size(-1), edge_attr.size(-1)]
    if not (_is_plain_linear(linear) and linear.in_channels == sum(widths)):
        return x, lambda *parts: linear(torch.cat(parts, -1))
    node_weight, edge_weight = linear.weight.split(widths, 1)

    def add_edge_term(rows: Tensor, edge_attr: Tensor) -> Points:
        return _defer_placement(linear, rows + linear._multiply_weight(edge_attr, edge_weight))

    return linear._multiply_weight(x, node_weight), add_edge_term
