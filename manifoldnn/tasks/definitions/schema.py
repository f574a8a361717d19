"""The inputs and outputs of a model, with the state to encode another graph identically."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch_geometric.utils import scatter

from manifoldnn.data import DataError, Encoding, Graph
from manifoldnn.tasks.definitions.batch import Batch
from manifoldnn.tasks.definitions.label_inputs import (
    count_edge_labels,
    propagate_labels,
    scatter_labels,
)
from manifoldnn.tasks.definitions.targets import TARGETS, Target

_DEGREE_COLUMN_COUNT = 3
_MAX_FLOAT32_INDEX = 2**24
_INPUT_OPTIONS = ("direction", "node_vectors", "degree_features", "masked_labels")


@dataclass(frozen=True, eq=False)
class Schema:
    """The inputs and outputs of a model.

    Attributes:
        task: The task's name.
        target: The outputs.
        encoding: The encoding of the node features. Its width is 0 if there are none.
        ids: The nodes of the training graph, if the model stores a vector or a label per node.
        directed: Whether the training graph was directed.
        weighted: Whether it had edge weights.
        edge_encoding: The encoding of the edge features, if the model uses any.
        direction: The direction in which edges carry messages, as in `Settings`.
        node_vectors: Whether the input includes a learned vector for each of `ids`.
        degree_features: Whether the input includes the degrees.
        masked_labels: Whether the input begins with the training labels.
        tensors: For label inputs, `label_items` (training nodes `(T,)` or edges `(2, T)`, as
            indices of `ids`) and `label_vectors`. If `ids` are only row numbers, `checksums` of
            the nodes' features, to distinguish the training graph from another.
        bipartite: Whether the training graph was bipartite.
    """

    task: str
    target: Target
    encoding: Encoding
    ids: list[str] | None
    directed: bool
    weighted: bool
    edge_encoding: Encoding | None = None
    direction: str = "forward"
    node_vectors: bool = False
    degree_features: bool = False
    masked_labels: bool = False
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    bipartite: bool = False

    @property
    def classes(self) -> list[str]:
        """The name of each output: a class, a label or a regression target."""
        return self.target.names

    @property
    def target_type(self) -> str:
        """`"class"`, `"regression"` or `"multilabel"`."""
        return self.target.type_name

    @property
    def edge_width(self) -> int:
        """The number of encoded edge features."""
        return self.edge_encoding.width if self.edge_encoding else 0

    @property
    def width(self) -> int:
        """The number of input columns, without the learned vectors."""
        edge_means = self.edge_width * (2 if self.directed else 1)
        degree_width = _DEGREE_COLUMN_COUNT * self.degree_features
        return self.label_width + self.encoding.width + degree_width + edge_means

    @property
    def label_width(self) -> int:
        """The number of input columns that contain training labels."""
        return (len(self.classes) + 1) * self.masked_labels

    @property
    def has_label_summaries(self) -> bool:
        """Whether `encode_items` includes propagated or counted training labels."""
        return "label_items" in self.tensors and not self.masked_labels

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        """Map a network's outputs to probabilities, or to values in the labels' units."""
        return self.target.decode(outputs)

    def encode_inputs(self, graph: Graph, edge_mask: Tensor | None = None) -> Batch:
        """Encode a whole graph, on the CPU.

        Args:
            graph: The training graph, or another with the same features.
            edge_mask: A mask `(E,)` of the edges that may carry messages; all by default.
        """
        edge_attr = None
        if self.edge_encoding:
            edge_attr = self._orient_values(self.edge_encoding.encode_edges(graph, edge_mask))
        x = self._encode_nodes(graph, edge_mask)
        return Batch(x, *self.encode_edges(graph, edge_mask), edge_attr=edge_attr)

    def encode_edges(
        self, graph: Graph, edge_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the `edge_index` and the `edge_weight` of `encode_inputs`."""
        edge_index, weight = _select_edges(graph, edge_mask), None
        if self.weighted:
            weight = graph.data.edge_weight.detach().cpu().float().flatten()
            weight = self._orient_values(weight if edge_mask is None else weight[edge_mask])
        if self.direction == "both":
            return torch.cat([edge_index, edge_index.flip(0)], dim=1), weight
        return edge_index.flip(0) if self.direction == "reverse" else edge_index, weight

    def get_row_reader(
        self, graph: Graph, edge_mask: Tensor | None = None
    ) -> Callable[[Tensor], Tensor]:
        """Return a function from nodes to their rows of `encode_inputs(graph, edge_mask).x`.

        If a tensor of features is the only input, the function reads only the requested rows.
        """
        is_only_input = 0 < self.encoding.width == self.width and not self.node_vectors
        if is_only_input and self.encoding.columns is None:
            return partial(self.encoding, graph)
        return partial(torch.index_select, self._encode_nodes(graph, edge_mask), 0)

    def encode_items(
        self, graph: Graph, items: Tensor | None, edge_attr: Tensor | None = None
    ) -> Tensor | None:
        """Return `Batch.item_features` for nodes `(B,)` or pairs `(2, B)`, if the model has any.

        These are the label summaries, and for a pair the features of its edge, which are looked up
        in `graph` unless `edge_attr` gives them.
        """
        if items is None:
            return None
        items, blocks = items.cpu(), []
        if self.has_label_summaries:
            blocks.append(self._encode_labels(graph, items))
        if items.dim() == 2 and self.edge_encoding and self.task == "edge":
            if edge_attr is None:
                edge_attr = self.edge_encoding.encode_edges(graph, _find_edges(graph, items))
            blocks.append(edge_attr)
        return torch.cat(blocks, dim=1) if blocks else None

    def to_json(self) -> dict[str, Any]:
        """Return all but `ids` and `tensors` as plain values for `json.dumps`."""
        target = self.target
        return {
            "task": self.task,
            "classes": self.classes,
            "target_type": self.target_type,
            "target": {name: value for name, value in vars(target).items() if name != "names"},
            "encoding": self.encoding.to_json(),
            "edge_encoding": self.edge_encoding and self.edge_encoding.to_json(),
            "directed": self.directed,
            "weighted": self.weighted,
            "bipartite": self.bipartite,
            "inputs": {name: getattr(self, name) for name in _INPUT_OPTIONS},
        }

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors to save beside `to_json`."""
        return dict(self.tensors)

    @classmethod
    def from_json(
        cls,
        values: Mapping[str, Any],
        ids: list[str] | None,
        tensors: Mapping[str, Tensor] | None = None,
    ) -> Schema:
        """Invert `to_json`. The keys that format 1 lacks take the values that it implies."""
        target_class = TARGETS[values.get("target_type", "class")]
        encoding, edges = Encoding.from_json(values["encoding"]), values.get("edge_encoding")
        implied = {"node_vectors": bool(ids), "degree_features": not (ids or encoding.width)}
        return cls(
            values["task"],
            target_class(values["classes"], **values.get("target", {})),
            encoding,
            ids,
            values["directed"],
            values["weighted"],
            Encoding.from_json(edges) if edges else None,
            **values.get("inputs", implied),
            tensors=tensors or {},
            bipartite=values.get("bipartite", False),
        )

    def _orient_values(self, values: Tensor) -> Tensor:
        return torch.cat([values, values]) if self.direction == "both" else values

    def _encode_nodes(self, graph: Graph, edge_mask: Tensor | None) -> Tensor:
        if not self.width:
            return self._find_rows(graph)
        size, blocks = graph.num_nodes, [self.encoding(graph)]
        if self.masked_labels:
            blocks.insert(0, scatter_labels(size, *self._find_labeled_nodes(graph)))
        if self.degree_features:
            degrees = [i.bincount(minlength=size).log1p() for i in _select_edges(graph, edge_mask)]
            blocks.append(torch.stack([torch.ones(size), *degrees], dim=1))
        if self.edge_encoding:
            # Per-node means let layers without an edge_dim use the edge features too.
            edge_attr = self.edge_encoding.encode_edges(graph, edge_mask)
            endpoints = _select_edges(graph, edge_mask)[: 2 if self.directed else 1]
            blocks += [scatter(edge_attr, nodes, 0, size, "mean") for nodes in endpoints]
        if self.node_vectors:
            if size > _MAX_FLOAT32_INDEX:
                raise ValueError(f"node_vectors supports {_MAX_FLOAT32_INDEX} nodes, not {size}.")
            blocks.append(self._find_rows(graph)[:, None].float())
        return torch.cat(blocks, dim=1) if len(blocks) > 1 else blocks[0]

    def _encode_labels(self, graph: Graph, items: Tensor) -> Tensor:
        if items.dim() == 1:
            size, labels = graph.num_nodes, self._find_labeled_nodes(graph)
            return propagate_labels(*self.encode_edges(graph), size, *labels, self.target)[items]
        # The row -1 of a new node becomes an index without training edges.
        row_count = len(self.ids or ()) + 1
        pairs = self._find_rows(graph)[items] % row_count
        edges, vectors = self.tensors["label_items"], self.tensors["label_vectors"]
        return count_edge_labels(pairs, row_count, edges, vectors, directed=self.directed)

    def _find_labeled_nodes(self, graph: Graph) -> tuple[Tensor, Tensor]:
        """Return the training nodes that `graph` contains, and their label vectors."""
        rows, node_of_row = self._find_rows(graph), torch.full((len(self.ids or ()),), -1)
        node_of_row[rows[rows >= 0]] = torch.arange(graph.num_nodes)[rows >= 0]
        nodes = node_of_row[self.tensors["label_items"]]
        if (nodes < 0).all():
            raise DataError(f"The model has label_inputs, but {graph.name} has no training node.")
        return nodes[nodes >= 0], self.tensors["label_vectors"][nodes >= 0]

    def _find_rows(self, graph: Graph) -> Tensor:
        """Return each node's index in `ids`, or -1 for a new node."""
        rows = torch.tensor(pd.Index(self.ids).get_indexer(graph.unique_ids), dtype=torch.long)
        if (checksums := self.tensors.get("checksums")) is not None:
            actual = compute_checksums(self.encoding, graph)
            rows[~torch.isclose(actual, checksums[rows], atol=1e-4)] = -1
        new_ids = graph.ids[(rows < 0).numpy()]
        if (new_count := len(new_ids)) and self.node_vectors and not self.encoding.width:
            raise DataError(
                f"The model was trained with featureless='embedding' and has no vector for "
                f"{new_count:,} new node(s) of {graph.name} (first: {new_ids[0]!r}). Train again "
                "on this graph, with features, or with featureless='degree'."
            )
        if 2 * new_count > len(rows):
            raise DataError(
                f"The model stores a vector or a label per training node, but {new_count:,} of the "
                f"{len(rows):,} nodes of {graph.name} are new or have other features. To predict "
                "on other graphs, train with node_vectors=False and label_inputs=False."
            )
        return rows


def compute_checksums(encoding: Encoding, graph: Graph) -> Tensor:
    """Return a fixed linear combination of each node's encoded features, `(N,)`."""
    weights = torch.arange(1, encoding.width + 1, dtype=torch.float64).sin()
    return torch.cat([rows.double() @ weights for rows in encoding(graph).split(4096)])


def _select_edges(graph: Graph, edge_mask: Tensor | None) -> Tensor:
    edge_index = graph.data.edge_index.cpu()
    return edge_index if edge_mask is None else edge_index[:, edge_mask]


def _find_edges(graph: Graph, pairs: Tensor) -> Tensor:
    """Return the column of `edge_index` of each pair. Repeats match parallel edges in order."""
    edges, size = graph.data.edge_index.cpu(), graph.num_nodes
    keys, order = (edges[0] * size + edges[1]).sort(stable=True)
    queries = pairs[0] * size + pairs[1]
    first = torch.searchsorted(keys, queries)
    counts = torch.searchsorted(keys, queries, right=True) - first
    if not counts.all():
        source, target = graph.ids[pairs[:, counts.argmin()].numpy()]
        raise DataError(
            f"The model uses edge features, but {graph.name} has no edge from {source!r} to "
            f"{target!r}. Add the edge with its features, or train with use_edge_features=False."
        )
    repeats = pd.Series(queries.numpy()).groupby(queries.numpy()).cumcount()
    return order[first + torch.tensor(repeats.to_numpy()) % counts]
