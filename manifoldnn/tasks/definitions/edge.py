"""The edge task, and splits of edges that keep each pair of nodes in one part."""

from collections.abc import Iterator

import torch
from torch import Tensor

from manifoldnn.data import Graph
from manifoldnn.tasks.definitions.base import Task
from manifoldnn.tasks.definitions.batch import Batch
from manifoldnn.tasks.definitions.candidates import Candidates, get_data_candidates
from manifoldnn.tasks.definitions.cost import ACTIVATION_COST
from manifoldnn.tasks.definitions.label_inputs import MAX_OUTPUTS, count_edge_labels
from manifoldnn.tasks.definitions.network import EdgeNetwork
from manifoldnn.tasks.definitions.splits import (
    GIVEN,
    PARTS,
    TEMPORAL,
    Split,
    create_split,
    encode_pairs,
    get_masks,
    get_times,
    group_by_key,
)
from manifoldnn.tasks.settings import Settings

_COUNTS: dict[str, object] = {
    "label_inputs": True,
    "featureless": "degree",
    "lr": 0.02,
    "patience": 50,
}
_CANDIDATES: Candidates = {
    "default": {},
    "regularized": {"dropout": 0.5, "input_dropout": 0.2, "weight_decay": 5e-3},
    "label counts": _COUNTS | {"conv": None, "hidden": 16},
    "label counts, sage": _COUNTS | {"direction": "both"},
    "label counts, node vectors": _COUNTS | {"featureless": "embedding", "dropout": 0.5},
    "gcn": {"conv": "gcn", "direction": "both"},
    "mlp": {"conv": None, "hidden": 64},
    "degrees": {"degree_features": True, "featureless": "degree"},
    "deep residual": {"layers": 6, "weight_decay": 0.0},
}


class EdgeTask(Task):
    """Predicts `data.edge_y`. A split indexes columns of `edge_index`.

    All edges between two nodes are in the same part, because their labels are correlated.
    """

    name = "edge"
    network = EdgeNetwork

    def batches(self, part: str) -> Iterator[Batch]:
        yield self._batches[part]

    def get_candidates(self) -> Candidates:
        candidates = _CANDIDATES | get_data_candidates(self.graph)
        has_few_outputs = len(self.target.names) <= MAX_OUTPUTS
        return {n: v for n, v in candidates.items() if has_few_outputs or "label_inputs" not in v}

    def estimate_epoch_cost(self, settings: Settings) -> float:
        decoder_cost = 5 * ACTIVATION_COST * len(self.split.train) * (settings.hidden or 0)
        return super().estimate_epoch_cost(settings) + decoder_cost

    @property
    def _edges(self) -> Tensor:
        return self.graph.data.edge_index.cpu()

    def _load_labels(self) -> tuple[Tensor, list[str]]:
        return self._require_labels("edge_y", self.graph.edge_classes)

    def _get_target_type(self) -> str:
        return self.graph.edge_target_type or "class"

    def _check_options(self, settings: Settings) -> None:
        super()._check_options(settings)
        if settings.label_inputs == "masked":
            raise ValueError("label_inputs='masked' needs the node task. Set label_inputs=True.")

    def _create_split(self) -> Split:
        return split_edges(self.graph, self.strata, self.settings, self.default_fractions)

    def _get_training_nodes(self) -> Tensor:
        return self._get_label_items().unique()

    def _get_message_mask(self) -> Tensor:
        return find_visible_edges(self.graph, self.split)

    def _get_item_groups(self) -> Tensor:
        return encode_pairs(self._edges, self.graph.num_nodes)

    def _get_label_items(self) -> Tensor:
        return self._edges[:, self.split.train]

    def _get_linear_features(self, items: Tensor) -> Tensor | None:
        if len(self.target.names) > MAX_OUTPUTS:
            return None
        vectors = self.target.to_vectors(self.labels[self.split.train])
        edges, size, directed = self._get_label_items(), self.graph.num_nodes, self.graph.directed
        return count_edge_labels(self._edges[:, items], size, edges, vectors, directed=directed)

    def _prepare_batches(self) -> None:
        full_batch, encoding = self.full_batch.to(self.device), self.schema.edge_encoding
        self._batches: dict[str, Batch] = {}
        for part in PARTS:
            columns = self.split[part]
            pairs = self._edges[:, columns]
            edge_attr = encoding.encode_edges(self.graph, columns) if encoding else None
            features = self.schema.encode_items(self.graph, pairs, edge_attr)
            self._batches[part] = full_batch.asking(pairs, self.labels[columns], features)


def split_edges(
    graph: Graph, strata: Tensor, settings: Settings, fractions: tuple[float, float]
) -> Split:
    """Return `create_split` for the columns of `edge_index`, with each pair of nodes in one part.

    An undirected edge is listed once. If masks assign a pair to several parts, the last of them
    gets the pair. If times do, the first gets it, without the edges of later periods.
    """
    edges = graph.data.edge_index.cpu()
    keys, is_item = encode_pairs(edges, graph.num_nodes), strata >= 0
    if not graph.directed:
        is_forward = is_item & (edges[0] <= edges[1])
        is_item = is_forward | (is_item & ~torch.isin(keys, keys[is_forward]))
    columns = is_item.nonzero()[:, 0]
    first, pair = group_by_key(keys[columns])
    masks, times = get_masks(graph, "edge_"), get_times(graph, "edge_time")

    def reduce_by_pair(values: Tensor, reduction: str) -> Tensor:
        return values[first].scatter_reduce(0, pair, values, reduction)

    pair_masks, part_of_column = None, torch.full_like(columns, -1)
    if masks is not None:
        for index, mask in enumerate(masks):
            if mask is not None:
                part_of_column[mask.cpu().bool()[columns]] = index
        pair_masks = [reduce_by_pair(part_of_column, "amax") == index for index in range(3)]
    pair_times = None if times is None else reduce_by_pair(times[columns], "amin")
    pairs = create_split(
        strata[columns[first]], settings, fractions, pair_masks, pair_times, is_column=True
    )
    train, val, test = (torch.isin(pair, pairs[part]) for part in PARTS)
    if pairs.origin == TEMPORAL and times is not None:
        for earlier, later in ((train, val | test), (val, test)):
            if later.any():
                earlier &= times[columns] < times[columns[later]].min()
    elif pairs.origin == GIVEN:
        train, val = (
            part & torch.isin(part_of_column, torch.tensor([0, 1])) for part in (train, val)
        )
        test &= part_of_column == 2
    return Split(columns[train], columns[val], columns[test], pairs.origin)


def find_visible_edges(graph: Graph, split: Split) -> Tensor:
    """Return a mask `(E,)` of the edges that may carry messages under a split of edges.

    It excludes the held-out pairs, and under a temporal split all edges after the training period.

    Raises:
        ValueError: If two parts of the split contain the same pair.
    """
    keys = encode_pairs(graph.data.edge_index.cpu(), graph.num_nodes)
    pairs = torch.cat([keys[split[part]].unique() for part in PARTS])
    if len(pairs.unique()) < len(pairs):
        raise ValueError(
            "The split assigns edges between the same two nodes to different parts. "
            "Assign both directions of an edge, and its parallel edges, to one part."
        )
    times, held_out = get_times(graph, "edge_time"), torch.cat([split.val, split.test])
    is_visible = ~torch.isin(keys, keys[held_out])
    if split.origin == TEMPORAL and times is not None and len(held_out):
        is_visible &= times < times[held_out].min()
    return is_visible
