"""The unfused aggregation route, on which PyG's hooks, explainers and overrides take effect."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch_geometric.nn import MaxAggregation, MinAggregation

from manifoldnn.geometry.fusion.fast_path import has_hooks
from manifoldnn.sparse import Adjacency
from manifoldnn.sparse.rectified import MaxSpmm, get_rectified_kernels

if TYPE_CHECKING:
    from manifoldnn.nn.conv import Conv


class MessagePassingAdjacency(Adjacency):
    """A graph whose sums call a layer's `propagate`, or a kernel for a plain maximum or minimum.

    Args:
        graph: The edges, directed from sources to targets.
        layer: The layer that computes and aggregates the messages.
        dtype: The dtype of the layer's input.
        x_target: The vectors from which `message` gets `x_i`.
    """

    fused = False

    def __init__(
        self, graph: Adjacency, layer: Conv, dtype: torch.dtype, x_target: Tensor | None
    ) -> None:
        super().__init__(graph)
        self.layer, self.dtype, self.x_target = layer, dtype, x_target

    def sum(self, x: Tensor) -> Tensor:
        graph = self.with_size(x.size(self.node_dim))
        if (out := graph._reduce_extremes(x)) is not None:
            return out
        if self.x_target is not None or self.layer.aggregates_input:
            return graph.propagate(x=(x, self.x_target))
        return graph.propagate(x=x if graph.size[0] == graph.size[1] else (x, None))

    def _reduce_extremes(self, x: Tensor) -> Tensor | None:
        """Return the layer's maximum or minimum from a kernel, or None if none applies."""
        layer, backend = self.layer, get_rectified_kernels(x)
        is_plain = self.weight is None and x.dim() == 2 and not layer._intercepts_messages()
        if backend is None or not is_plain or has_hooks(cast(torch.nn.Module, layer.aggr_module)):
            return None
        rows, view = self._convert_features(x), self._get_view()
        if layer._aggregates_like(MaxAggregation):
            return MaxSpmm.apply(backend, view, rows).to(x.dtype)
        if layer._aggregates_like(MinAggregation):
            return -MaxSpmm.apply(backend, view, -rows).to(x.dtype)
        return None

    def propagate(self, **inputs: Any) -> Tensor:
        """Call the layer's `propagate`. A pair among `inputs` is (sources, targets)."""
        first = next(iter(inputs.values()))
        ends = first if isinstance(first, tuple) else (first,)
        sum_dtype = next(x.dtype for x in ends if x is not None)
        # A geometry may sum in float64, but a subclass's parameters have the layer's dtype.
        dtype = self.dtype if self.layer._overrides_messages else sum_dtype
        # With node_dim=-2, the heads become a leading batch axis.
        moves_heads = self.node_dim == 0 and self.layer.node_dim != 0

        def convert_input(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return tuple(map(convert_input, x)) if isinstance(x, tuple) else x
            x = x.to(dtype) if x.is_floating_point() else x
            return x.transpose(0, 1) if moves_heads else x

        inputs[self.layer.weight_parameter] = None if self.weight is None else self.weight.to(dtype)
        inputs = {"edge_attr": self.edge_attr} | {
            name: convert_input(x) for name, x in inputs.items()
        }
        out = call_with_flow(self.layer.propagate, self, self.layer.flow, inputs).to(sum_dtype)
        return out.transpose(0, 1) if moves_heads else out


def call_with_flow(
    method: Callable[..., Tensor], graph: Adjacency, flow: str, inputs: dict[str, Any]
) -> Tensor:
    """Call `propagate` or `edge_updater` with the edges and pairs in PyG's order for `flow`."""
    if flow == "source_to_target":
        return method(graph.edge_index, size=graph.size, **inputs)
    swapped = {name: pair[::-1] for name, pair in inputs.items() if isinstance(pair, tuple)}
    return method(graph.edge_index.flip(0), size=graph.size[::-1], **inputs | swapped)
