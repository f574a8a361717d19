"""The state of an `Adjacency`: a topology in any input form, its weights and their caches."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from manifoldnn.kernels.backend import (
    assert_all,
    can_read_values,
    can_synchronize,
    is_tracing,
    needs_static_shapes,
)
from manifoldnn.kernels.csr import Cache
from manifoldnn.sparse.cache import get_content_cache, get_tensor_cache, get_version
from manifoldnn.sparse.topology import Topology, from_edge_index, from_matrix


class FullGraphDegrees(NamedTuple):
    """The degrees, in the full graph, of a sample's nodes. Its targets are its first sources.

    Attributes:
        edge_counts: Each source's number of incoming edges in the full graph.
        degrees: Their total weight, if it is known.
        has_self_loop: Whether one of them is a loop.
        weight: The sample's weights before they were rescaled.
    """

    edge_counts: Tensor
    degrees: Tensor | None
    has_self_loop: Tensor
    weight: Tensor | None


class _Size(tuple[int, int]):
    """A pair that can be called like `Tensor.size`, as PyG's `summary` does on a layer's inputs."""

    def __call__(self) -> tuple[int, int]:
        return self


class WeightedGraph:
    """The constructor and the copies of `Adjacency`, which documents the arguments."""

    fused = True
    """Whether `sum` is the plain weighted sum, which commutes with matrices."""

    is_row_separable = True
    """Whether a geometry may evaluate a summation again on only some of the targets."""

    full_graph: FullGraphDegrees | None = None
    """Set if this graph is a sample, whose weights are rescaled to estimate the full sums."""

    edge_attr: Tensor | None = None
    """The `[E, F]` edge features that `with_edge_attr` attached."""

    topology: Topology
    weight: Tensor | None = None
    has_size = True
    # The cache of weights that this library computed, which callers cannot modify.
    _weight_cache: Cache | None = None
    # The user's tensor from which the weights get their sign. None if they are non-negative.
    _signed_weight: Tensor | None = None

    def __init__(
        self,
        edge_index: Tensor | WeightedGraph,
        edge_weight: Tensor | None = None,
        num_nodes: int | tuple[int, int] | None = None,
    ) -> None:
        if type(edge_index) is not Tensor and hasattr(edge_index, "as_adjacency"):
            edge_index, edge_weight = edge_index.as_adjacency(edge_weight), None
        if isinstance(edge_index, WeightedGraph):
            self._copy_graph(edge_index)
        elif not isinstance(edge_index, Tensor):
            raise TypeError(
                "A graph must be an edge_index tensor, an EdgeIndex, a torch sparse matrix or an "
                f"Adjacency, but is a {type(edge_index).__name__}."
            )
        elif edge_index.layout == torch.strided:
            self.topology, self.has_size = from_edge_index(edge_index), False
        else:
            self.topology, self.weight = from_matrix(edge_index)
            self._signed_weight = self.weight
        if edge_weight is not None:
            if self.weight is not None or self.full_graph is not None:
                raise ValueError(
                    "The graph has weights of its own, and edge_weight was given too. "
                    "Pass only one of them."
                )
            self.weight = self._signed_weight = self._validate_weight_shape(edge_weight, False)
            self._weight_cache = None
        if num_nodes is not None:
            size = num_nodes if isinstance(num_nodes, tuple) else (num_nodes, num_nodes)
            self.topology, self.has_size = self._resize_topology(size), True

    def _copy_graph(self, other: WeightedGraph) -> None:
        self.topology, self.has_size, self.edge_attr = (
            other.topology,
            other.has_size,
            other.edge_attr,
        )
        self.weight, self._signed_weight = other.weight, other._signed_weight
        self.is_row_separable = other.is_row_separable
        if self.fused or other.full_graph is None:
            self.full_graph, self._weight_cache = other.full_graph, other._weight_cache
        else:
            # Rescaled weights are right for sums, but PyG's own mean or maximum needs plain edges.
            self.weight = self._signed_weight = other.full_graph.weight

    @classmethod
    def from_topology(cls, topology: Topology, weight: Tensor | None = None) -> Self:
        """Return a graph on validated edges, with weights that callers cannot modify."""
        graph = object.__new__(cls)
        graph.topology, graph.weight, graph._signed_weight = topology, weight, weight
        graph._weight_cache = {}
        return graph

    @property
    def edge_index(self) -> Tensor:
        """The `[2, E]` sources and targets. Do not modify them."""
        return self.topology.index

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of source and of target nodes."""
        return self.topology.size if needs_static_shapes() else _Size(self.topology.size)

    @property
    def node_dim(self) -> int:
        """The axis of the nodes in summed features: 0 if the weights have heads, else -2."""
        return 0 if self.weight is not None and self.weight.dim() == 2 else -2

    def __repr__(self) -> str:
        weighted = self.weight is not None
        return f"Adjacency(edges={self.edge_index.size(1)}, size={self.size}, {weighted=})"

    def __getstate__(self) -> dict[str, object]:
        # Cached weights are in the order of an index that a copy of the topology does not carry.
        return self.__dict__ | {"_weight_cache": None if self._weight_cache is None else {}}

    def _replace(self, **changes: object) -> Self:
        """Return a copy of the same class with other attributes. Every derived graph is one."""
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        other.__dict__.update(changes)
        return other

    def _replace_edges(self, topology: Topology, weight: Tensor | None, **changes: object) -> Self:
        """Return a copy with other edges, whose weights have the sign of these."""
        changes = {"full_graph": None, "_weight_cache": None, **changes}
        return self._replace(topology=topology, weight=weight, **changes)

    def _resize_topology(self, size: tuple[int, int]) -> Topology:
        if self.has_size and size != self.size:
            raise ValueError(
                f"The graph has {self.size[0]} source and {self.size[1]} target nodes, "
                f"but the features have {size[0]} and {size[1]} rows. To support bipartite and "
                "sampled graphs, a template must use both the source and the target from `ends`."
            )
        return self.topology.with_size(size)

    def with_size(self, source_count: int, target_count: int | None = None) -> Self:
        """Return the graph on features with these rows. Default targets: its own, else sources."""
        if target_count is None:
            target_count = self.topology.size[1] if self.has_size else source_count
        if self.has_size and (source_count, target_count) == self.topology.size:
            return self
        return self._replace(
            topology=self._resize_topology((source_count, target_count)), has_size=True
        )

    def with_weights(self, weight: Tensor | None, nonnegative: bool = False) -> Self:
        """Return the same edges with other `[E]` weights, or `[E, heads]` for one graph per head.

        With heads, `sum` and a geometry's `aggregate` take `[nodes, heads, columns]`.
        `nonnegative` promises that no weight is negative, which saves a geometry its test.
        """
        weight = None if weight is None else self._validate_weight_shape(weight, True)
        return self._replace_edges(
            self.topology, weight, _signed_weight=None if nonnegative else weight
        )

    def with_edge_attr(self, edge_attr: Tensor | None) -> Self:
        """Return the same graph with `[E, F]` or `[E]` edge features, which follow its edges."""
        if edge_attr is not None:
            if edge_attr.size(0) != self.edge_index.size(1):
                raise ValueError(
                    f"edge_attr has {edge_attr.size(0)} rows for {self.edge_index.size(1)} edges."
                )
            edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
        return self._replace(edge_attr=edge_attr)

    def without_row_splitting(self) -> Self:
        """Return the same graph for a summation over several hops, which needs all targets."""
        return self._replace(is_row_separable=False)

    def reversed(self) -> Self:
        """Return the graph with every edge reversed."""
        if self.full_graph is not None:
            raise ValueError(
                "A sample holds only the edges that lead to its seeds, so it cannot be reversed. "
                "Flip edge_index before sampling, and use flow='source_to_target'."
            )
        return self._replace_edges(self.topology.get_reversed(), self.weight)

    def _validate_weight_shape(self, weight: Tensor, allows_heads: bool) -> Tensor:
        count = self.edge_index.size(1)
        if weight.dim() == 2 and weight.size(1) == 1 and not allows_heads:
            weight = weight[:, 0]
        if not 1 <= weight.dim() <= 1 + allows_heads or weight.size(0) != count:
            raise ValueError(
                f"edge_weight must have one entry for each of the {count} edges, "
                f"but has shape {list(weight.shape)}."
            )
        return weight

    def _get_weight_cache(self) -> Cache | None:
        """Return the cache of what depends on the weights, or None if it cannot be invalidated."""
        if (weight := self.weight) is not None and weight.requires_grad:
            return None
        if self._weight_cache is not None:
            return self._weight_cache
        if weight is None:
            return self.topology.cache
        if weight is not self._signed_weight or not can_read_values(weight):
            return None
        return get_content_cache(self.topology.cache, "weight", (weight,))[1]

    def validate_weights(self, key: Hashable, check: Callable[[], None]) -> None:
        """Run `check`, which raises if the weights are invalid, unless they have passed it.

        On a device where the check would synchronize, it is repeated only after an in-place edit.
        """
        if (weight := self._signed_weight) is None:
            return
        if is_tracing() or can_read_values(weight):
            check()
        elif can_synchronize(weight):
            cache, version = get_tensor_cache(weight), get_version(weight)
            if version is None or cache.get(key) != version:
                check()
                cache[key] = version

    def require_nonnegative(self, message: str) -> None:
        """Raise a ValueError with `message` if a weight is negative or NaN."""
        if (weight := self._signed_weight) is not None and weight.numel() > 0:
            self.validate_weights("nonnegative", lambda: assert_all(weight.min() >= 0, message))
