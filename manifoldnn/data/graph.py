"""The `Graph` that every source is read into. Importing this module does not import torch."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict

import numpy as np
import pandas as pd
from pydantic import JsonValue

from manifoldnn.data.errors import DataError, format_option, format_value
from manifoldnn.data.options import ReadOptions, TargetType
from manifoldnn.data.targets import Targets, convert_targets

if TYPE_CHECKING:
    from torch_geometric.data import Data

Side = Literal["source", "target"]

SPLIT_NAMES = ("train", "val", "test")
MAX_IMPLIED_NODES = 1_000_000
"""The most nodes that a size or an index may imply, beyond two per edge, with no data for them."""


class Reading(TypedDict, total=False):
    """How a source was read. `edges` and `nodes` give the role of each column of a table."""

    format: str
    edges: dict[str, JsonValue]
    nodes: dict[str, JsonValue] | None
    notes: list[str]


@dataclass(eq=False, repr=False)
class Graph:
    """A graph, or a set of graphs, with its original ids and names.

    Attributes:
        data: A PyG `Data` with `edge_index` (both directions when undirected) and `num_nodes`.
            If the source has them, it also holds the targets `y` and `edge_y`, `edge_weight`,
            the split (`train_mask`, `val_mask`, `test_mask`; `edge_train_mask` and so on),
            `time` or `edge_time`, and `x` and `edge_attr` if the features were tensors.
            For a set of graphs it is a `Batch`, and `y` has one row per graph.
        ids: The original node ids, as a NumPy array of `str`. In a bipartite graph, a source and
            a target may have the same id.
        table: The raw node features, one row per node, if they came from a table.
        classes: The name of each class, regression output or label in `y`.
        edge_classes: The same for `edge_y`.
        directed: Whether edges are directed.
        name: The name of the data set or file.
        reading: How the source was read, as JSON values. `reading["notes"]` lists the decisions
            that a user should check.
        unused: The node columns that are not features. An `Encoding` that was fitted on another
            graph also finds its columns here.
        target_type: The type of `y`. For `"class"`, `y` is int64 `(n,)` with -1 for unlabeled.
            For `"regression"` and `"multilabel"`, it is float32 `(n, len(classes))` with NaN for
            missing. `None` if there are no targets.
        edge_target_type: The same for `edge_y`.
        edge_table: The raw edge features, one row per column of `edge_index`, if they came from
            a table.
        num_sources: In a bipartite graph, the number of nodes on the source side. They precede
            the nodes of the target side. Otherwise `None`.
        options: The options, explicit or inferred, with which `load(path, defaults=options)`
            reads another file the same way.
        files: Every file that was read.
    """

    data: Data
    ids: np.ndarray
    table: pd.DataFrame | None = None
    classes: list[str] = field(default_factory=list)
    edge_classes: list[str] = field(default_factory=list)
    directed: bool = False
    name: str = "graph"
    reading: Reading = field(default_factory=lambda: Reading(notes=[]))
    unused: pd.DataFrame | None = None
    target_type: TargetType | None = None
    edge_target_type: TargetType | None = None
    edge_table: pd.DataFrame | None = None
    num_sources: int | None = None
    options: ReadOptions = field(default_factory=ReadOptions)
    files: list[Path] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.classes and self.target_type is None:
            self.target_type = "class"
        if self.edge_classes and self.edge_target_type is None:
            self.edge_target_type = "class"

    @property
    def num_nodes(self) -> int:
        """The number of nodes, over all graphs."""
        return len(self.ids)

    @property
    def num_edges(self) -> int:
        """The number of edges. An undirected edge counts once."""
        source, target = self.data.edge_index
        return len(source) if self.directed else int((source <= target).sum())

    @property
    def num_graphs(self) -> int:
        """The number of graphs: 1, unless `data` is a `Batch`."""
        return getattr(self.data, "num_graphs", 1)

    @property
    def num_features(self) -> int:
        """The number of raw node feature columns, before categories are one-hot encoded."""
        features = getattr(self.data, "x", None) if self.table is None else self.table
        return 0 if features is None else features.shape[1]

    @property
    def num_edge_features(self) -> int:
        """The number of raw edge feature columns, before categories are one-hot encoded."""
        table = self.edge_table
        features = getattr(self.data, "edge_attr", None) if table is None else table
        return 0 if features is None else features.shape[1]

    @property
    def bipartite(self) -> bool:
        """Whether sources and targets have separate ids."""
        return self.num_sources is not None

    @property
    def unique_ids(self) -> np.ndarray:
        """`ids`, prefixed with `source:` or `target:` in a bipartite graph, so none repeats."""
        if self.num_sources is None:
            return self.ids
        sources, targets = np.split(self.ids.astype(object), [self.num_sources])
        return np.concatenate(["source:" + sources, "target:" + targets])

    def __repr__(self) -> str:
        return (
            f"Graph({self.name!r}, nodes={self.num_nodes}, edges={self.num_edges}, "
            f"directed={self.directed}, features={self.num_features}, classes={len(self.classes)})"
        )

    def find_nodes(self, ids: Iterable[object], side: Side | None = None) -> np.ndarray:
        """Returns the node index of each id, as int64.

        Args:
            ids: Node ids, compared as text. A `str` is one id.
            side: In a bipartite graph, the side to search. By default, both.

        Raises:
            DataError: If an id is unknown, or is on both sides and `side` is `None`.
        """
        names = [ids] if isinstance(ids, str) else [str(node_id) for node_id in ids]
        indices = self.get_node_indices(names, side or "source")
        if self.bipartite and side is None:
            targets = self.get_node_indices(names, "target")
            if (is_ambiguous := (indices >= 0) & (targets >= 0)).any():
                raise DataError(
                    f"{format_value(names[is_ambiguous.argmax()])} is both a source and a target "
                    f"of the bipartite graph {self.name}. Specify its side."
                )
            indices = np.maximum(indices, targets)
        if (indices < 0).any():
            kind = f"{side} node" if side and self.bipartite else "node"
            unknown = format_value(names[indices.argmin()])
            raise DataError(f"{unknown} is not a {kind} of {self.name}.")
        return indices

    def get_node_indices(self, ids: list[str], side: Side) -> np.ndarray:
        """Like `find_nodes`, but returns -1 for an unknown id."""
        start, stop = 0, self.num_nodes
        if self.num_sources is not None:
            start, stop = (0, self.num_sources) if side == "source" else (self.num_sources, stop)
        index = pd.Index(self.ids[start:stop], dtype=object)
        indices = index.get_indexer(pd.Index(ids, dtype=object)).astype(np.int64)
        return np.where(indices < 0, -1, indices + start)

    def with_target_type(self, target_type: TargetType, *, edges: bool | None = None) -> Graph:
        """Returns a shallow copy whose targets are interpreted as `target_type`.

        Args:
            target_type: `"class"`, `"regression"` or `"multilabel"`.
            edges: Whether to convert `edge_y` instead of `y`. By default, true if the graph was
                read with `edge_label` or has no `y`.

        Raises:
            DataError: If there are no targets, or their values do not fit the type.
        """
        options = ReadOptions.from_json(self.options.to_json() | {"target_type": target_type})
        if edges is None:
            edges = self.options.edge_label is not None or self.target_type is None
        key = "edge_y" if edges else "y"
        current_type = self.edge_target_type if edges else self.target_type
        if current_type is None:
            raise DataError(
                f"{format_option('target_type')} is set, but {self.name} has no labels."
            )
        import torch

        names = self.edge_classes if edges else self.classes
        current = Targets(current_type, self.data[key].numpy(force=True), names)
        targets = convert_targets(current, target_type)
        graph = replace(self, data=copy.copy(self.data), options=options)
        graph.data[key] = torch.tensor(targets.values, device=self.data[key].device)
        graph.set_target_names(targets, edges=edges)
        return graph

    def set_target_names(self, targets: Targets, *, edges: bool) -> None:
        """Records the type and the names of `edge_y` or `y`."""
        target_type = targets.type if targets.names else None
        if edges:
            self.edge_target_type, self.edge_classes = target_type, targets.names
        else:
            self.target_type, self.classes = target_type, targets.names

    @classmethod
    def from_pyg(
        cls,
        source: Data | Iterable[Data],
        *,
        name: str | None = None,
        directed: bool | None = None,
        target_type: TargetType | None = None,
    ) -> Graph:
        """Wraps PyG data. The features are shared, not copied, and the source is not modified.

        Args:
            source: A `Data`, a `Batch`, a data set or a list of `Data`.
            name: The graph's name in reports. By default, the data set's name.
            directed: By default, true if some edge has no reverse with the same weight and
                target. `False` adds the missing reverses.
            target_type: The type of `y`, or of `edge_y` if there is no `y`. By default, integers
                are classes, floats are regression targets, and columns of 0 and 1 are labels.

        Raises:
            DataError: If the source is not a homogeneous graph with consistent shapes.
        """
        from manifoldnn.data.pyg import convert_pyg

        return convert_pyg(source, name, directed, target_type)
