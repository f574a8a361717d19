"""The graphs of a tape: the placeholder on which it is recorded, and that of a replay."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from manifoldnn.kernels.csr import CsrIndex
from manifoldnn.kernels.tape.recorder import ROW_COUNTS, Recorder, require_support
from manifoldnn.kernels.tape.steps import Axis
from manifoldnn.sparse.adjacency import Adjacency
from manifoldnn.sparse.operators import CsrView
from manifoldnn.sparse.topology import Topology


def create_placeholder_graph() -> Adjacency:
    """Return a graph of the recorder's sizes."""
    node_count = ROW_COUNTS["nodes"]
    index = torch.arange(ROW_COUNTS["edges"], device="cpu").expand(2, -1) % node_count
    return Adjacency.from_topology(Topology(index, (node_count, node_count)))


class RecordedGraph(Adjacency):
    """The graph of `recorder`. Any method that is not overridden here stops the recording."""

    def __init__(self, recorder: Recorder, weight: Tensor | None) -> None:
        assert isinstance(recorder.graph, Adjacency)
        super().__init__(recorder.graph)
        self.recorder, self.weight, self._signed_weight = recorder, weight, weight

    def sum(self, x: Tensor) -> Tensor:
        require_support(x.dim() == 2 + (self.node_dim == 0), "a batch of features")
        return self._record_step("sum", _sum_neighbors, "nodes", (x,), self.weight)

    def gated_sum(self, key: Tensor, query: Tensor, value: Tensor) -> Tensor:
        weight = self.weight
        has_fixed_weights = weight is None or (weight.dim() == 1 and not weight.requires_grad)
        require_support(has_fixed_weights and key.dim() == 2, "learned weights of a gate")
        return self._record_step("gated_sum", _sum_gated, "nodes", (key, query, value), weight)

    def additive_softmax(self, source: Tensor, target: Tensor, negative_slope: float) -> Tensor:
        require_support(self.weight is None, "weights in a softmax")
        definition = partial(Adjacency.additive_softmax, negative_slope=negative_slope)
        return self._record_step(
            "softmax", definition, "edges", (source, target), option=negative_slope
        )

    def require_nonnegative(self, message: str) -> None:
        if self._signed_weight is not None:
            require_support(self._signed_weight is self.weight, "derived weights")
            self.recorder.tape.weight_messages.append(message)

    def _record_step(
        self,
        operation: str,
        definition: Callable[..., Tensor],
        axis: Axis,
        features: tuple[Tensor, ...],
        *weight: Tensor | None,
        option: Any = None,
    ) -> Tensor:
        recorder = self.recorder
        assert isinstance(recorder.graph, Adjacency)
        with torch._C.DisableTorchFunction():
            kinds = {(recorder.get_value(x).axis, x.shape, x.dtype) for x in features}
            require_support(kinds == {("nodes", features[0].shape, features[0].dtype)}, operation)
            require_support(self.topology is recorder.graph.topology, "derived edges")
            require_support(self.weight is None or recorder.get_value(self.weight).axis, operation)
            out, outputs = recorder.record_call(
                definition, axis, recorder.graph, *features, *weight
            )
            recorder.add_step(operation, (*features, *weight), outputs, option)
        return out


class ReplayedGraph:
    """The `ReplayGraph` of a square `graph`, and of the `nonzeros` of a sparse input."""

    def __init__(self, graph: Adjacency, nonzeros: Adjacency | None) -> None:
        self.graph, self.nonzeros = graph, nonzeros
        self.node_count, self.edge_count = graph.topology.size[0], graph.topology.edge_count

    def get_index(
        self, is_features: bool, is_transposed: bool, needs_weights: bool
    ) -> tuple[CsrIndex, Tensor | None]:
        graph = self.nonzeros if is_features else self.graph
        assert graph is not None
        if not needs_weights:
            return graph.topology.get_csr(is_transposed), None
        view = CsrView(graph.topology, is_transposed, graph._get_weight_cache())
        csr, weight = view.get_weighted_csr(graph.weight)
        return csr, None if weight is None else weight.contiguous()


def _sum_neighbors(graph: Adjacency, x: Tensor, weight: Tensor | None) -> Tensor:
    return graph.with_weights(weight).sum(x)


def _sum_gated(
    graph: Adjacency, key: Tensor, query: Tensor, value: Tensor, weight: Tensor | None
) -> Tensor:
    return graph.with_weights(weight).gated_sum(key, query, value)
