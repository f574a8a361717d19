"""A sampled subgraph, and the `edge_index` subclass that carries its metadata to the layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import SupportsIndex

import torch
from torch import Tensor

from manifoldnn.sparse import Adjacency
from manifoldnn.sparse.topology import Topology
from manifoldnn.sparse.weighted_graph import FullGraphDegrees


@dataclass(frozen=True, eq=False)
class Sample:
    """Nodes and edges in the order of the hops that found them, on the CPU.

    Attributes:
        nodes: Each node's index in the full graph, `(N,)`.
        edge_index: The edges, as indices into `nodes`, `(2, E)`.
        edges: Each edge's column in the full graph, `(E,)`, if those were kept.
        scale: The inverse of each edge's sampling probability, `(E,)`; `None` if all are 1.
        in_degrees: Each node's in-degree in the full graph, `(N,)`.
        weighted_degrees: Its weighted in-degree `(N,)`, if the graph has weights.
        has_self_loop: Whether it has a self-loop, `(N,)`.
        node_counts: The number of seeds, and then of the new nodes of each hop.
        edge_counts: The number of edges of each hop.
    """

    nodes: Tensor
    edge_index: Tensor
    edges: Tensor | None
    scale: Tensor | None
    in_degrees: Tensor
    weighted_degrees: Tensor | None
    has_self_loop: Tensor
    node_counts: list[int]
    edge_counts: list[int]

    def build_layer_adjacencies(
        self, edge_weight: Tensor | None, device: torch.device
    ) -> list[Adjacency]:
        """Returns one graph per hop, outermost first, each into only the nodes still needed.

        The targets of each are the first of its sources, and are the sources of the next.

        Args:
            edge_weight: The weights of the full graph, if it has any.
            device: The device of the result.
        """
        weight = None if edge_weight is None else edge_weight[self.edges].to(device)
        graphs = []
        for hops in range(len(self.edge_counts), 0, -1):
            size = sum(self.node_counts[: hops + 1]), sum(self.node_counts[:hops])
            index = self.edge_index[:, : sum(self.edge_counts[:hops])].to(device).contiguous()
            graphs.append(self.build_adjacency(Topology(index, size), weight))
        return graphs

    def build_adjacency(self, topology: Topology, weight: Tensor | None) -> Adjacency:
        """Returns the first nodes and edges as a graph whose sums estimate the full graph's."""
        device, nodes, edges = topology.index.device, topology.size[0], topology.index.size(1)
        scaled = weight = None if weight is None else weight[:edges].clone()
        if self.scale is not None:
            scale = self.scale[:edges].to(device)
            scaled = scale if weight is None else weight * scale
        degrees = self.in_degrees if weight is None else self.weighted_degrees
        graph = Adjacency.from_topology(topology, scaled)
        graph.full_graph = FullGraphDegrees(
            self.in_degrees[:nodes].to(device),
            None if degrees is None else degrees[:nodes].to(device),
            self.has_self_loop[:nodes].to(device),
            weight,
        )
        return graph


class SampledEdges(Tensor):
    """An `edge_index` that carries its `Sample`. To other libraries it is an ordinary tensor.

    Copies and moves between devices carry it too. Any other operation gives a plain tensor,
    since its result is another graph.
    """

    sample: Sample

    def as_adjacency(self, edge_weight: Tensor | None = None) -> Adjacency:
        """Returns the graph that layers use: rescaled, and with the full graph's degrees."""
        plain = Adjacency(self.as_subclass(Tensor), edge_weight, len(self.sample.nodes))
        return self.sample.build_adjacency(plain.topology, plain.weight)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Tensor],
        types: object,
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            out = func(*args, **(kwargs or {}))
            # PyG's loaders make a batch's edge_index by stacking the sampler's two rows.
            first = args[0][0] if func is torch.stack and args else args[0] if args else None
            if not isinstance(first, cls) or out is first:
                return out
            is_same_graph = first.dim() == 1 if func is torch.stack else func in _COPIES
            return attach_sample(out, first.sample) if is_same_graph else out

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return attach_sample, (self.as_subclass(Tensor), self.sample)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()


_COPIES = {
    getattr(Tensor, name)
    for name in ("to", "cpu", "cuda", "clone", "contiguous", "detach", "pin_memory", "long", "int")
}


def attach_sample(edges: Tensor, sample: Sample) -> SampledEdges:
    """Tags a tensor as the edges of `sample`."""
    tagged = edges.as_subclass(SampledEdges)
    tagged.sample = sample
    return tagged
