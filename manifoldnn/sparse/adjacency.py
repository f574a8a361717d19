"""A graph in any of its forms, behind one set of fused sums."""

from collections.abc import Callable, Hashable, Sequence
from typing import Self, cast

import torch
from torch import Tensor

from manifoldnn.kernels.backend import assert_all, needs_static_shapes
from manifoldnn.kernels.csr import Cache, get_block_edge_count
from manifoldnn.kernels.reference import get_working_dtype
from manifoldnn.sparse import normalization, operators
from manifoldnn.sparse.blocks import (
    BlockReader,
    TargetBlock,
    needs_blocks,
    run_blocks,
    split_by_target,
)
from manifoldnn.sparse.cache import get_cached
from manifoldnn.sparse.operators import CsrView
from manifoldnn.sparse.rectified import (
    LeakySddmm,
    ReluSpmm,
    evaluate_leaky_dots,
    get_rectified_kernels,
)
from manifoldnn.sparse.topology import Topology
from manifoldnn.sparse.weighted_graph import WeightedGraph


class Adjacency(WeightedGraph):
    """A graph that is validated and sorted once. An edge j -> i carries a message from j to i.

    Layers build one from whatever they are given. Preparing it saves them a comparison with the
    last input, and on a GPU a synchronization. It keeps its own copy of the indices, and reads the
    weights at each use, so they can be learned.

    Args:
        edge_index: A `[2, E]` integer tensor, PyG's `EdgeIndex`, a torch sparse
            `[targets, sources]` matrix, or another `Adjacency`.
        edge_weight: `[E]` weights, for a graph that has none of its own.
        num_nodes: The number of nodes, or `(sources, targets)`. By default, the rows of the
            features that the graph is used with.
    """

    def sum(self, x: Tensor) -> Tensor:
        """Sum weight * x[j] into each target: `[..., sources, C]` to `[..., targets, C]`.

        With `[E, heads]` weights, `[sources, heads, C]` gives `[targets, heads, C]`.
        """
        if self.node_dim == 0:
            assert self.weight is not None
            if x.dim() != 3 or x.size(1) != self.weight.size(1):
                raise ValueError(
                    f"The weights have {self.weight.size(1)} heads, so x must have shape "
                    f"[nodes, {self.weight.size(1)}, channels], but has {list(x.shape)}."
                )
        elif x.dim() < 2:
            raise ValueError(f"x must have shape [nodes, channels], but has {list(x.shape)}.")
        elif x.dim() > 2:
            rows = x.movedim(-2, 0)
            return self.sum(rows.flatten(1)).unflatten(1, rows.shape[1:]).movedim(0, -2)
        graph, rows = self.with_size(x.size(0)), self._convert_features(x)
        out = operators.spmm(graph._get_view(), rows, graph._convert_weight(rows))
        return out.to(x.dtype) if rows is not x and x.is_floating_point() else out

    def gated_sum(self, key: Tensor, query: Tensor, value: Tensor) -> Tensor:
        """Sum weight * sigmoid(key[i] + query[j]) * value[j] into each target.

        `key` is `[targets, C]` like the result; `query` and `value` are `[sources, C]`.
        """
        if query.shape != value.shape or key.size(-1) != value.size(-1):
            shapes = [list(x.shape) for x in (key, query, value)]
            raise ValueError(f"key, query and value must be equally wide, but are {shapes}.")
        graph, dtype = self.with_size(value.size(-2), key.size(-2)), value.dtype
        value = self._convert_features(value)
        key, query = (self._convert_features(x, value.dtype) for x in (key, query))
        weight = graph._convert_weight(value)
        has_fixed_weights = weight is None or (weight.dim() == 1 and not weight.requires_grad)
        if self.fused and has_fixed_weights and key.dim() == value.dim() == 2:
            out = operators.gated_spmm(graph._get_view(), weight, key, query, value)
        else:
            graph = graph.with_edge_attr(None)
            out = graph.sum_messages(operators.compute_gated_message, (query, value), (key,))
        return out.to(dtype)

    def relu_sum(self, x: Tensor, matrix: Tensor) -> Tensor:
        """Sum weight * relu(x[j] + edge_attr @ matrix) into each target.

        `x` is `[sources, C]`, the graph's `edge_attr` is `[E, F]`, and `matrix` is `[F, C]`.
        """
        edge_attr, weight = self.edge_attr, self.weight
        if edge_attr is None or (*edge_attr.shape[1:], x.size(-1)) != matrix.shape:
            shapes = [None if t is None else list(t.shape) for t in (x, edge_attr, matrix)]
            raise ValueError(
                f"x, edge_attr and matrix must be [N, C], [E, F] and [F, C], but are {shapes}."
            )
        has_fixed_edges = not edge_attr.requires_grad and (
            weight is None or (weight.dim() == 1 and not weight.requires_grad)
        )
        backend = get_rectified_kernels(x)
        if backend is None or not (self.fused and has_fixed_edges and x.dim() == 2):
            return self.sum_messages(lambda x_j, attr: (x_j + attr @ matrix).relu_(), (x,))
        graph, rows = self.with_size(x.size(0)), self._convert_features(x)
        edge_attr, matrix = (self._convert_features(t, rows.dtype) for t in (edge_attr, matrix))
        view, weight = graph._get_view(), graph._convert_weight(rows)
        return ReluSpmm.apply(backend, view, weight, edge_attr, rows, matrix).to(x.dtype)

    def dots(self, source: Tensor, target: Tensor) -> Tensor:
        """Return source[j] . target[i] for each edge: `[nodes, C]` to `[E]`.

        `[nodes, heads, C]` gives `[E, heads]`.
        """
        if source.dim() not in (2, 3) or source.shape[1:] != target.shape[1:]:
            shapes = list(source.shape), list(target.shape)
            raise ValueError(f"source and target must be equally wide matrices, but are {shapes}.")
        view = CsrView(self.with_size(source.size(0), target.size(0)).topology)
        columns = self._convert_features(source)
        rows = self._convert_features(target, columns.dtype)
        return operators.sddmm(view, rows, columns).to(source.dtype)

    def leaky_dots(
        self,
        source: Tensor,
        target: Tensor,
        vectors: Tensor,
        negative_slope: float = 0.2,
        matrix: Tensor | None = None,
    ) -> Tensor:
        """Return vectors . leaky_relu(source[j] + target[i]) for each edge, `[E, heads]`.

        `source` and `target` are `[nodes, heads, C]`, and `vectors` is `[heads, C]`. With an
        `[F, heads, C]` `matrix`, the sum includes its product with the graph's `edge_attr`.
        """
        edge_attr = self.edge_attr
        if matrix is None:
            edge_attr = source.new_empty(self.topology.edge_count, 0)
            matrix = vectors.new_empty(0, *vectors.shape)
        if source.dim() != 3 or not source.shape[1:] == target.shape[1:] == vectors.shape:
            shapes = [list(x.shape) for x in (source, target, vectors)]
            raise ValueError(
                f"source, target and vectors must all end in [heads, C], but are {shapes}."
            )
        if edge_attr is None or (*edge_attr.shape[1:], *vectors.shape) != matrix.shape:
            raise ValueError(
                f"matrix has shape {list(matrix.shape)}, but must be [F, heads, C] for a graph "
                "whose edge_attr is [E, F]."
            )
        if (backend := get_rectified_kernels(source)) is None or edge_attr.requires_grad:
            return self.with_edge_attr(edge_attr).map_edges(
                lambda x, y, attr: evaluate_leaky_dots(x, y, attr, matrix, vectors, negative_slope),
                source,
                target,
            )
        view = CsrView(self.with_size(source.size(0), target.size(0)).topology)
        dtype = get_working_dtype(source.dtype)
        inputs = [
            self._convert_features(x, dtype) for x in (target, source, edge_attr, matrix, vectors)
        ]
        return LeakySddmm.apply(backend, view, negative_slope, *inputs).to(source.dtype)

    def gather_sources(self, x: Tensor) -> Tensor:
        """Return x[j] for each edge: `[sources, ...]` to `[E, ...]`. Use it for a few columns."""
        view = CsrView(self.with_size(x.size(0)).topology, is_transposed=True)
        return operators.gather_rows(view, self._convert_features(x)).to(x.dtype)

    def gather_targets(self, x: Tensor) -> Tensor:
        """Return x[i] for each edge: `[targets, ...]` to `[E, ...]`. Use it for a few columns."""
        graph = self.with_size(self.size[0] if self.has_size else x.size(0), x.size(0))
        return operators.gather_rows(CsrView(graph.topology), self._convert_features(x)).to(x.dtype)

    def sum_messages(
        self,
        message: Callable[..., Tensor],
        sources: Sequence[Tensor],
        targets: Sequence[Tensor] = (),
    ) -> Tensor:
        """Sum weight * `message(*sources[j], *targets[i])` into each target, `[targets, C]`.

        `message` is any row-wise function. If the graph has `edge_attr`, that is its last argument.
        It runs on blocks of edges, and again in the backward pass, to bound the memory.
        """
        return self.map_edge_blocks(
            lambda block, _, *rows: block.sum(message(*rows)), sources, targets
        )

    def map_edge_blocks(
        self,
        function: Callable[..., Tensor],
        sources: Sequence[Tensor],
        targets: Sequence[Tensor] = (),
        width: int = 0,
        roots: Sequence[Tensor] = (),
    ) -> Tensor:
        """Return one row per target, from a function that makes edges x channels tensors.

        Args:
            function: Called as `function(block, roots, *sources[j], *targets[i])`, and with
                `edge_attr` last if the graph has it, on all edges into a range of the targets.
                `block` is the `get_incidence()` of those edges.
            sources: Tensors with one row per source.
            targets: Tensors with one row per target.
            width: The function's entries per edge, if it has more than `sources[0]` has per node.
            roots: Tensors with one row per target. `function` gets the rows of its range.
        """
        dim = self.node_dim
        graph = self.with_size(sources[0].size(dim), targets[0].size(dim) if targets else None)
        width = max(width, sources[0].numel() // max(graph.size[0], 1))
        inputs = [(x, 0) for x in sources] + [(x, 1) for x in targets]
        edge_attr = [] if self.edge_attr is None else [self.edge_attr]
        if not self.fused or not needs_blocks(graph.topology, width):
            rows = [x.index_select(dim, graph.edge_index[side]) for x, side in inputs]
            return function(graph.get_incidence(), roots, *rows, *edge_attr)
        readers = [(BlockReader(x, dim), side) for x, side in inputs]
        attr_readers = [BlockReader(x, 0) for x in edge_attr]
        root_readers = [BlockReader(x, dim) for x in roots]
        weight_reader = None if self.weight is None else BlockReader(self.weight, 0)

        def map_block(block: TargetBlock) -> Tensor:
            weight = None if weight_reader is None else weight_reader.read_rows(block.edges)
            rows = [reader.read_rows(block.edge_index[side]) for reader, side in readers]
            rows += [reader.read_rows(block.edges) for reader in attr_readers]
            root_rows = [reader.read_rows(block.targets) for reader in root_readers]
            return function(
                graph._replace_edges(block.incidence, weight, edge_attr=None), root_rows, *rows
            )

        return run_blocks(map_block, split_by_target(graph.topology, width), sources[0], dim)

    def map_edges(self, function: Callable[..., Tensor], source: Tensor, target: Tensor) -> Tensor:
        """Return `function(source[j], target[i])` for each edge, `[E]` or `[E, heads]`.

        If the graph has `edge_attr`, that is a third argument. Memory is bounded as in
        `sum_messages`.
        """
        topology = self.with_size(source.size(0), target.size(0)).topology
        width, (j, i) = source.shape[1:].numel(), topology.index.unbind()
        edge_attr = [] if self.edge_attr is None else [self.edge_attr]
        if not needs_blocks(topology, width):
            return function(source.index_select(0, j), target.index_select(0, i), *edge_attr)
        source_reader, target_reader = BlockReader(source, 0), BlockReader(target, 0)
        step = get_block_edge_count(j, width)

        def map_block(block: tuple[Tensor, ...]) -> Tensor:
            return function(
                source_reader.read_rows(block[0]), target_reader.read_rows(block[1]), *block[2:]
            )

        blocks = list(zip(*(x.split(step) for x in (j, i, *edge_attr)), strict=True))
        return run_blocks(map_block, blocks, source, 0)

    def add_self_loops(
        self,
        fill_value: float | None = None,
        edge_attr_fill_value: float | Tensor | str = "mean",
        keep_shape: bool = False,
    ) -> Self:
        """Return the edges that are not loops, and then one loop per node, as in PyG.

        Args:
            fill_value: The weight of the loop of a node that had none; a node's old loops add up.
                With None, every loop weighs 1.
            edge_attr_fill_value: The loops' features: a value, or a reduction over a node's edges.
            keep_shape: Whether a zero weight is equivalent to no edge. Compiled code then
                keeps old loops with that weight, so that no shape depends on the data.
        """
        keep_shape = keep_shape and needs_static_shapes()
        loops = normalization.replace_self_loops(self.topology, keep_shape)
        weight, edge_attr = self.weight, self.edge_attr
        if weight is not None or keep_shape or fill_value not in (None, 1):
            dtype = torch.float32 if weight is None else weight.dtype
            weight = normalization.get_weights(self.topology, weight, dtype)
            # As in PyG, repeated loops without weights count once.
            is_unit = self.weight is None and fill_value == 1
            weight = normalization.add_loop_weights(loops, weight, None if is_unit else fill_value)
        if edge_attr is not None:
            edge_attr = normalization.add_loop_features(
                loops, self.edge_index[1], edge_attr, edge_attr_fill_value
            )
        return self._replace_edges(loops.topology, weight, edge_attr=edge_attr)

    def normalize_gcn(
        self,
        self_loop_weight: float | None = 1.0,
        dtype: torch.dtype = torch.float32,
        keep_shape: bool = False,
    ) -> Self:
        """Return GCN's weights D^-1/2 A D^-1/2, with self-loops unless their weight is None."""

        def build_graph() -> Adjacency:
            graph, full_graph = self, self.full_graph
            if self.weight is not None:
                graph = self._replace(weight=self.weight.to(get_working_dtype(dtype)))
            if self_loop_weight is not None:
                graph = graph.add_self_loops(self_loop_weight, keep_shape=keep_shape)
            if full_graph is None:
                degree = normalization.compute_degrees(graph.topology, graph.weight, dtype)
            elif full_graph.degrees is None:
                raise ValueError(
                    "GCNConv needs the full graph's weighted degrees, but the sampler saw no "
                    "weights. Set data.edge_weight before making the sampler."
                )
            else:
                degree = full_graph.degrees + (self_loop_weight or 0) * ~full_graph.has_self_loop
            message = (
                "edge_weight gives a node a negative or non-finite degree, which has no square "
                "root. Use non-negative weights, or normalize=False."
            )
            self.validate_weights(
                ("degree", self_loop_weight),
                lambda: assert_all((degree >= 0) & degree.isfinite(), message),
            )
            degree = degree.to(get_working_dtype(dtype))
            weight = normalization.scale_symmetrically(graph.topology, graph.weight, degree)
            return graph._replace_edges(graph.topology, weight)

        return self._derive_graph(("gcn", self_loop_weight, dtype), build_graph)

    def normalize_mean(self, dtype: torch.dtype = torch.float32) -> Self:
        """Return the weights divided by each target's number of edges."""

        def build_graph() -> Adjacency:
            counts = None if self.full_graph is None else self.full_graph.edge_counts
            scale = normalization.compute_mean_weights(self.topology, counts, dtype)
            if self.weight is not None:
                scale = self.weight * (scale if self.weight.dim() == 1 else scale[:, None])
            return self._replace_edges(self.topology, scale)

        return self._derive_graph(("mean", dtype), build_graph)

    def softmax(self, scores: Tensor) -> Tensor:
        """Return weight * exp(score), normalized to sum 1 per target: `[E]` or `[E, heads]`."""
        return self._compute_softmax((self._validate_weight_shape(scores, True),), 1)

    def additive_softmax(self, source: Tensor, target: Tensor, negative_slope: float) -> Tensor:
        """Return the `softmax` of leaky_relu(source[j] + target[i]), of `[nodes, heads]` terms."""
        if source.dim() not in (1, 2) or source.shape[1:] != target.shape[1:]:
            shapes = list(source.shape), list(target.shape)
            raise ValueError(f"source and target must be [nodes, heads], but are {shapes}.")
        graph = self.with_size(source.size(0), target.size(0))
        return graph._compute_softmax((source, target), negative_slope)

    def _compute_softmax(self, terms: tuple[Tensor, ...], negative_slope: float) -> Tensor:
        self.require_nonnegative("Attention needs a non-negative edge_weight.")
        dtype = terms[0].dtype
        terms = tuple(self._convert_features(x, get_working_dtype(dtype)) for x in terms)
        weight = self._convert_weight(terms[0])
        return normalization.compute_softmax(self.topology, weight, terms, negative_slope).to(dtype)

    def get_incidence(self) -> Self:
        """Return the weighted graph whose sources are these edges, each joined to its target."""
        return self._replace_edges(self.topology.get_incidence(), self.weight, edge_attr=None)

    def extract_in_subgraph(self, targets: Tensor) -> tuple[Self, Tensor]:
        """Return the edges into `targets`, renumbered, and the old indices of their sources."""
        topology, sources, edges = self.topology.extract_in_edges(targets)
        weight, edge_attr = (
            x if x is None else x.index_select(0, edges) for x in (self.weight, self.edge_attr)
        )
        return self._replace_edges(topology, weight, edge_attr=edge_attr), sources

    def _derive_graph(self, key: Hashable, build_graph: Callable[[], Adjacency]) -> Self:
        """Return `build_graph()`, reused for as long as this graph's weights are unchanged."""
        cache = self._get_weight_cache()
        if cache is None or self.edge_attr is not None:
            return cast(Self, build_graph())

        def build_entry() -> tuple[Topology | None, Tensor | None, Cache]:
            graph = build_graph()
            # A topology that referred to itself would be freed only by the garbage collector.
            return None if graph.topology is self.topology else graph.topology, graph.weight, {}

        topology, weight, weight_cache = get_cached(cache, key, build_entry)
        return self._replace_edges(
            self.topology if topology is None else topology, weight, _weight_cache=weight_cache
        )

    def _get_view(self) -> CsrView:
        return CsrView(self.topology, False, self._get_weight_cache())

    def _convert_features(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return `x` in `dtype`, by default its working dtype, if it is on the graph's device."""
        if x.device != self.topology.device:
            raise ValueError(
                f"The graph is on {self.edge_index.device}, but a tensor is on {x.device}."
            )
        dtype = get_working_dtype(x.dtype) if dtype is None else dtype
        return x if x.dtype is dtype else x.to(dtype)

    def _convert_weight(self, like: Tensor) -> Tensor | None:
        if (weight := self.weight) is None:
            return None
        if self._weight_cache is None or weight.requires_grad:
            return self._convert_features(weight, like.dtype)
        key = "converted", like.dtype
        return get_cached(
            self._weight_cache, key, lambda: self._convert_features(weight, like.dtype)
        )


GraphLike = Tensor | Adjacency
"""An `edge_index`, PyG's `EdgeIndex`, a torch sparse `adj_t` or an `Adjacency`."""
