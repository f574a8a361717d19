"""The interface through which every layer reaches its geometry."""

from __future__ import annotations  # `inspect.signature` would miss the TYPE_CHECKING names.

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor

from manifoldnn.geometry.ending import Ending
from manifoldnn.geometry.fusion.fast_path import find_fallbacks, is_overridden
from manifoldnn.geometry.fusion.points import (
    EmbeddedPoints,
    Points,
    evaluate_dense,
    evaluate_points,
)
from manifoldnn.geometry.fusion.sums import (
    DeferredSum,
    NeighborSum,
    PointSum,
    Summation,
    Weights,
    describe_aggregation,
    evaluate_sum,
)
from manifoldnn.geometry.math.common import get_tolerance
from manifoldnn.geometry.math.pairwise import compute_distances
from manifoldnn.sparse import Adjacency, GraphLike
from manifoldnn.sparse.features import apply_linear

if TYPE_CHECKING:
    import geoopt

_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))


class Geometry(torch.nn.Module, ABC):
    """A space for node embeddings. A subclass needs only `lift` and `lower`.

    Points are plain tensors, whose last axis may have more columns than the dimension k. Layers
    that are given the same object share its parameters.
    """

    plain: bool = False
    """Whether points are plain features, so that a sparse matrix of them can stay sparse."""

    unconstrained: bool = False
    """Whether every vector of the right width is a point, so that layers need not test values."""

    requirement: str = "equal lift(lower(x))"
    """What `contains` tests, to complete the sentence "A point must ..."."""

    hyperbolic: bool = False
    """Whether `to_hyperboloid` applies."""

    has_own_sums: bool = False
    """Whether `aggregate`, `aggregate_with` or `add` is overridden. It is set automatically."""

    _fallbacks: ClassVar[dict[str, Callable[..., Any]]] = {}
    # The attributes that do not affect which vectors are points.
    _ignored_attributes: ClassVar[frozenset[str]] = frozenset({"_constructor_call", "manifold"})

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._fallbacks = find_fallbacks(cls)
        cls.has_own_sums = is_overridden(cls, Geometry, "aggregate", "aggregate_with", "add")

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        geometry = super().__new__(cls)
        geometry.__dict__["_constructor_call"] = args, kwargs
        return geometry

    def get_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and keyword arguments that this geometry was constructed with."""
        return self.__dict__["_constructor_call"]

    @abstractmethod
    def lift(self, v: Tensor) -> Tensor:
        """Coordinates `[..., k]` to points `[..., columns]`."""

    @abstractmethod
    def lower(self, x: Tensor) -> Tensor:
        """Points `[..., columns]` to coordinates `[..., k]`: the inverse of `lift`."""

    def embed(self, x: Tensor) -> Tensor:
        """Points to vectors that may be summed, and that linear maps read. Default: `lower`."""
        return self.lower(x)

    def project(self, s: Tensor) -> Tensor:
        """Sums of embedded points to points. Default: `lift`."""
        return self.lift(s)

    @property
    def takes_centroids(self) -> bool:
        """Whether `project` is not invertible, as in a centroid. Default: if it is overridden.

        If so, weights must not be negative, and only sums and means aggregate. If not, `embed`
        must undo `project`, and layers skip that round trip.
        """
        return type(self).project is not Geometry.project

    def place(self, v: Tensor, bias: Tensor | None) -> Tensor:
        """The points for coordinates `[..., k]` under a bias `[k]`. Default: `lift(v + bias)`."""
        return self.lift(v if bias is None else v + bias)

    def shift(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Points `[..., columns]` moved by a bias `[k]`. Default: `place(lower(x), bias)`."""
        return x if bias is None else self.place(self.lower(x), bias)

    def map(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply a function, such as an activation, to the coordinates of `[..., columns]`."""
        return self.lift(function(self.lower(x)))

    def _map_in_sequence(
        self, functions: Sequence[Callable[[Tensor], Tensor]], x: Tensor
    ) -> Tensor:
        """Return the result of one `map` after another, for at least two `functions`."""
        for function in functions:
            x = self.map(function, x)
        return x

    def readout(self, x: Tensor) -> Tensor:
        """A continuous map from points to `[..., k]` features or logits. Default: `lower`."""
        return self.lower(x)

    def dots(self, x: Tensor, vectors: Tensor) -> Tensor:
        """Inner products `[..., m]` of the points' `readout` with `[m, k]` vectors."""
        return apply_linear(self.readout(x), vectors).to(x.dtype)

    def linear(
        self,
        in_channels: int,
        out_channels: int,
        bias: bool = True,
        *,
        in_geometry: Geometry | None = None,
        **options: Any,
    ) -> torch.nn.Module:
        """The module that maps points of `in_geometry` (default: this one) into this geometry.

        By default it is `manifoldnn.nn.Linear`, which takes the `options`.
        """
        from manifoldnn.geometry.linear import Linear  # Linear itself refers to geometries.

        options.update(geometry=self, in_geometry=in_geometry)
        return Linear(in_channels, out_channels, bias, **options)

    @property
    def has_own_linear(self) -> bool:
        """Whether `linear` is anything but one matrix followed by `place`."""
        return type(self).linear is not Geometry.linear

    def aggregate(
        self, x: Tensor, edge_index: GraphLike, edge_weight: Tensor | None = None
    ) -> Tensor:
        """The weighted sum of each node's in-neighbors, projected back into the geometry.

        Args:
            x: `[sources, columns]` points.
            edge_index: The graph, in any form.
            edge_weight: `[E]` weights.

        Returns:
            `[targets, columns]` points. A node with no neighbors gets the projection of zero.
        """
        if edge_weight is not None or not isinstance(edge_index, Adjacency):
            edge_index = Adjacency(edge_index, edge_weight)
        total = describe_aggregation(x, edge_index)
        if type(self).aggregate_with is Geometry.aggregate_with:
            return self._project_sum(total, None, False)
        return self.aggregate_with(lambda graph, x: graph.sum(x), total.graph, (x,))

    def aggregate_with(
        self,
        summation: Summation,
        graph: Adjacency,
        sources: Sequence[Tensor],
        targets: Sequence[Tensor] = (),
    ) -> Tensor:
        """Project `summation(graph, *sources, *targets)`, whose points arrive embedded.

        The summation must treat all columns alike and each target by itself: a geometry may call
        it again on some of the columns, or on some of the targets in higher precision.

        Args:
            summation: Returns one sum per target, from the fused sums of `graph`.
            graph: The graph, which knows its numbers of nodes.
            sources: Points with one row per source node.
            targets: Points with one row per target node.
        """
        return self._project_sum(
            NeighborSum(summation, graph, (*sources, *targets), len(sources)), None, False
        )

    def add(self, *points: Tensor, weights: Weights = None) -> Tensor:
        """The projected sum of equally shaped points; on the hyperboloid, their centroid."""
        return self._project_sum(PointSum(points, weights), None, False)

    def ending(self, bias: Tensor | None = None, relu: bool = False) -> Ending:
        """This geometry's sums, each followed by `shift` and optionally by a ReLU."""
        return Ending(self, bias, relu)

    def _project_sum(self, total: DeferredSum, bias: Tensor | None, relu: bool) -> Tensor:
        """The definition of every sum and of its epilogue, which a fast path may replace."""
        self._validate_weights(total)
        return self._finish_points(
            self.project(evaluate_sum(total, self._embed_points)), bias, relu
        )

    def _embed_sum(self, total: DeferredSum) -> Tensor:
        return self.embed(self._project_sum(total, None, False))

    def _embed_points(self, x: Points) -> Tensor:
        if isinstance(x, EmbeddedPoints) and x.geometry is self:
            return x.vectors
        return self.embed(evaluate_dense(x))

    def _finish_coordinates(self, v: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        return self._finish_points(self.lift(v), bias, relu)

    def _finish_points(self, x: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        x = self.shift(x, bias)
        return self.map(torch.relu, x) if relu else x

    def _validate_weights(self, total: DeferredSum) -> None:
        if self.takes_centroids:
            total.validate_weights(type(self).__name__)

    def concat(self, *points: Tensor) -> Tensor:
        """The point whose coordinates are the concatenation of those of `points`."""
        return self.lift(torch.cat([self.lower(x) for x in points], -1))

    def split_heads(self, x: Tensor, heads: int) -> Tensor:
        """Points `[..., columns]` to one point per head, `[..., heads, head columns]`."""
        if heads == 1:
            return x.unsqueeze(-2)
        return self.lift(self.lower(x).unflatten(-1, (heads, -1)))

    def concat_heads(self, x: Tensor) -> Tensor:
        """The inverse of `split_heads`."""
        return x.squeeze(-2) if x.size(-2) == 1 else self.lift(self.lower(x).flatten(-2))

    def _defer_heads(self, x: Points, heads: int) -> Points:
        return self.split_heads(evaluate_points(x), heads)

    def _dot_points(self, x: Points, vectors: Tensor) -> Tensor:
        return self.dots(evaluate_points(x), vectors)

    def _finish_heads(self, x: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        return self._finish_points(self.concat_heads(x), bias, relu)

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        """Distances `[...]` between broadcastable points. Default: between their coordinates."""
        return torch.linalg.vector_norm(self.lower(x) - self.lower(y), dim=-1)

    def pair_dist(self, x: Tensor, y: Tensor, pairs: GraphLike | None = None) -> Tensor:
        """Distances from rows of `x` to rows of `y`, with no pairs x columns tensor.

        Returns `[P]` for `pairs` of shape `[2, P]`, and `[len(x), len(y)]` with no `pairs`.
        Points `[nodes, heads, columns]` give `[P, heads]`.
        """
        return compute_distances(self.dist, x, y, pairs)

    def exp0(self, v: Tensor) -> Tensor:
        """The exponential map at the origin, `[..., k]` to points. Default: `lift`."""
        return self.lift(v)

    def log0(self, x: Tensor) -> Tensor:
        """The logarithmic map at the origin, points to `[..., k]`. Default: `lower`."""
        return self.lower(x)

    @property
    def manifold(self) -> geoopt.Manifold:
        """The geoopt manifold, for `ManifoldParameter` and the Riemannian optimizers."""
        raise NotImplementedError(
            f"{type(self).__name__} has no geoopt manifold. Layers need none; define the property "
            "`manifold` to use expmap, logmap, transp or a Riemannian optimizer."
        )

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """The endpoint of the geodesic from `x` with velocity `u`. All are `[..., columns]`."""
        return self.manifold.expmap(x, u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """The velocity at `x` of the geodesic to `y`. All are `[..., columns]`."""
        return self.manifold.logmap(x, y)

    def transp(self, x: Tensor, y: Tensor, u: Tensor) -> Tensor:
        """The parallel transport of `u` from `x` to `y`. All are `[..., columns]`."""
        return self.manifold.transp(x, y, u)

    def to_hyperboloid(self, x: Tensor) -> Tensor | None:
        """Float64 points `[..., k + 1]` of the hyperboloid with c = 1; None unless `hyperbolic`."""
        return None

    def contains(self, x: Tensor) -> Tensor:
        """Whether each row of `[..., columns]` is a point, up to rounding. Returns `[...]`."""
        error = (self.lift(self.lower(x)) - x).norm(dim=-1)
        return error <= get_tolerance(x) * (1 + x.norm(dim=-1))

    def check(self, x: Tensor) -> bool:
        """Return True if all rows of `x` are points, or raise a ValueError with the cause."""
        with torch.no_grad():
            is_point = self.contains(x).reshape(-1)
            if not is_point.all():
                invalid_rows = (~is_point).nonzero()[:, 0]
                is_finite = x.reshape(len(is_point), -1)[invalid_rows[0]].isfinite().all()
                raise ValueError(
                    f"{len(invalid_rows)} of {len(is_point)} rows are not points of {self}: row "
                    f"{int(invalid_rows[0])} must {self.requirement if is_finite else 'be finite'}."
                )
        return True

    def columns(self, channels: int) -> int:
        """The number of columns of a point of dimension `channels`."""
        return self._create_origin(channels).size(-1)

    def embedded_columns(self, channels: int) -> int:
        """The number of columns of such a point once it is embedded."""
        return self.embed(self._create_origin(channels)).size(-1)

    def _create_origin(self, channels: int) -> Tensor:
        like = next(chain(self.parameters(), self.buffers()), torch.empty(0))
        return self.lift(like.new_zeros(1, channels))

    def matches(self, other: Geometry) -> bool:
        """Whether the two have the same points, now and after any training."""
        if self is other:
            return True
        is_fixed = next(chain(self.parameters(), other.parameters()), None) is None
        return is_fixed and _has_equal_state(self, other)

    def reset_geometry(self) -> None:
        """Reset the learned parameters, by `reset_parameters` if it exists, else as constructed."""
        if hasattr(self, "reset_parameters"):
            self.reset_parameters()  # type: ignore[operator]
        elif next(self.parameters(), None) is not None:
            for module in self.modules():
                if module is not self and isinstance(module, Geometry):
                    module.reset_geometry()
            args, kwargs = copy.deepcopy(self.get_arguments())
            initial = dict(type(self)(*args, **kwargs).named_parameters())
            with torch.no_grad():
                for name, parameter in self.named_parameters():
                    parameter.copy_(initial[name])

    def extra_repr(self) -> str:
        args, kwargs = self.get_arguments()
        return ", ".join(
            [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"


def _has_equal_state(first: object, second: object) -> bool:
    """Compare two values, and for modules their attributes, buffers and submodules."""
    if isinstance(first, torch.nn.Module) and type(first) is type(second):
        ignored = _MODULE_ATTRIBUTES.union(getattr(first, "_ignored_attributes", ())) - {
            "_buffers",
            "_modules",
        }
        first, second = (
            {k: v for k, v in vars(module).items() if k not in ignored}
            for module in (first, second)
        )
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(
            _has_equal_state(first[k], second[k]) for k in first
        )
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(_has_equal_state, first, second, strict=True))
    if hasattr(first, "tolist") and hasattr(second, "tolist"):
        return first.tolist() == second.tolist()
    return first is second or bool(first == second)


def infer_channels(columns: Callable[[int], int], width: int) -> int:
    """The dimension at which `columns`, a geometry's method, gives `width`."""
    channels = width
    while channels > 0 and columns(channels) > width:
        channels -= 1
    return channels
