"""The graph task."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from manifoldnn.data import DataError, Graph
from manifoldnn.tasks.definitions.batch import Batch
from manifoldnn.tasks.definitions.candidates import Candidates, get_data_candidates
from manifoldnn.tasks.definitions.cost import estimate_pass_cost
from manifoldnn.tasks.definitions.network import GraphNetwork
from manifoldnn.tasks.definitions.node_or_graph import NodeOrGraphTask
from manifoldnn.tasks.settings import Settings

DEFAULT_BATCH_SIZE = 128

# A linear head on a sum is additive over nodes, so pool="count" needs an MLP head.
_COUNTING: dict[str, object] = {
    "pool": "count", "head": "mlp", "hidden": 64, "norm": "batch", "dropout": 0.0,
    "lr": 0.005, "lr_decay": 0.99, "weight_decay": 0.0, "patience": 50,
}  # fmt: skip
_RESIDUAL = _COUNTING | {"layers": 3, "residual": True, "degree_features": True}
_CANDIDATES: Candidates = {
    "gin": {"conv": "gin"},
    "default": {},
    "counting": _COUNTING,
    "counting mlp": _COUNTING | {"conv": None, "degree_features": True},
    "residual sage": _RESIDUAL,
    "residual graph conv": _RESIDUAL | {"conv": "graph"},
    "residual gine": _RESIDUAL | {"conv": "gine"},
}


class GraphTask(NodeOrGraphTask):
    """Predicts one `y` per graph of a set. A split indexes graphs."""

    name = "graph"
    network = GraphNetwork
    takes_graph_set = True

    @classmethod
    def check_kind(cls, graph: Graph) -> None:
        super().check_kind(graph)
        is_empty = graph.data.ptr.diff() == 0
        if is_empty.any():
            raise DataError(f"Graph {int(is_empty.nonzero()[0])} of {graph.name} has no nodes.")

    def batches(self, part: str) -> Iterator[Batch]:
        if part == "train":
            yield from self._collate_graphs(self.split.train[torch.randperm(len(self.split.train))])
        else:
            yield from self._batches[part]

    def get_candidates(self) -> Candidates:
        candidates = _CANDIDATES | get_data_candidates(self.graph)
        # GIN and GINE take no edge weights, and GINE requires edge features.
        excluded = ["gin", "gine"] if self.graph.data.get("edge_weight") is not None else []
        if not (self.graph.num_edge_features and self.settings.use_edge_features):
            excluded.append("gine")
        return {name: v for name, v in candidates.items() if v.get("conv") not in excluded}

    def estimate_epoch_cost(self, settings: Settings) -> float:
        steps, outputs = self._count_batches(self.split.train) + 1, len(self.target.names)
        return estimate_pass_cost(self.graph, settings, self._input_size, outputs, steps)

    def _uses_sampling(self, settings: Settings) -> bool:
        return False

    def _learns_vectors(self, settings: Settings) -> bool:
        return False

    def _check_options(self, settings: Settings) -> None:
        super()._check_options(settings)
        if settings.node_vectors:
            raise ValueError("node_vectors needs one graph: the graphs of a set share no nodes.")

    def _count_outputs_per_step(self, settings: Settings) -> int:
        return (settings.batch_size or DEFAULT_BATCH_SIZE) * len(self.target.names)

    def _get_training_nodes(self) -> Tensor:
        return torch.isin(self.graph.data.batch.cpu(), self.split.train)

    def _get_training_edges(self, edge_mask: Tensor | None) -> Tensor:
        return self._get_training_nodes()[self.graph.data.edge_index[0].cpu()]

    def _get_linear_features(self, items: Tensor) -> Tensor:
        """Return the size of each graph and the sum of its nodes' inputs."""
        nodes, graph_of_node, _ = _concatenate_ranges(self._node_pointers, items)
        inputs = torch.nn.functional.pad(self.full_batch.x[nodes], (0, 1), value=1.0)
        return scatter(inputs, graph_of_node, dim_size=len(items))

    def _prepare_batches(self) -> None:
        self._node_pointers = self.graph.data.ptr.cpu()
        graph_of_edge = self.graph.data.batch.cpu()[self.full_batch.edge_index[0]]
        graph_of_edge, self._edge_order = graph_of_edge.sort(stable=True)
        boundaries = torch.arange(len(self._node_pointers))
        self._edge_pointers = torch.searchsorted(graph_of_edge, boundaries)
        self._batches = {
            part: list(self._collate_graphs(self.split[part])) for part in ("val", "test")
        }

    def _count_batches(self, graphs: Tensor) -> int:
        return math.ceil(len(graphs) / (self.settings.batch_size or DEFAULT_BATCH_SIZE))

    def _collate_graphs(self, graphs: Tensor) -> Iterator[Batch]:
        """Slice batches from the whole set. PyG's collation would cost more than a step."""
        full_batch = self.full_batch
        # Equal sizes, because a last batch of one or two graphs would give a noisy gradient.
        for members in graphs.tensor_split(self._count_batches(graphs)) if len(graphs) else ():
            nodes, graph_of_node, offsets = _concatenate_ranges(self._node_pointers, members)
            edges, graph_of_edge, _ = _concatenate_ranges(self._edge_pointers, members)
            edges = self._edge_order[edges]
            yield Batch(
                full_batch.x[nodes],
                full_batch.edge_index[:, edges] - offsets[graph_of_edge],
                None if full_batch.edge_weight is None else full_batch.edge_weight[edges],
                items=graph_of_node,
                target=self.labels[members],
                edge_attr=None if full_batch.edge_attr is None else full_batch.edge_attr[edges],
            ).to(self.device)


def _concatenate_ranges(pointers: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Concatenate the ranges `pointers[r]:pointers[r + 1]` for each `r` of `ranges`.

    Returns:
        Their elements, each element's index in `ranges`, and each range's old minus new start.
    """
    sizes = pointers[ranges + 1] - pointers[ranges]
    range_of_element = torch.repeat_interleave(sizes)
    offsets = pointers[ranges] - (sizes.cumsum(0) - sizes)
    elements = torch.arange(len(range_of_element)) + offsets[range_of_element]
    return elements, range_of_element, offsets
