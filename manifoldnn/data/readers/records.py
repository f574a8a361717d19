"""Builds tables from node and edge records: for graph formats, node-link JSON and NetworkX."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeIs

import numpy as np
import pandas as pd

from manifoldnn.data.errors import DataError, format_cause, format_value, make_format_error
from manifoldnn.data.options import ReadOptions
from manifoldnn.data.readers.table import Declarations, Table
from manifoldnn.data.readers.text import read_text

if TYPE_CHECKING:
    import networkx as nx


@dataclass
class GraphTables:
    """A complete graph as tables. The edges' `source` and `target` refer to `id_column`."""

    edges: Table
    nodes: Table | None
    id_column: str = "id"


@dataclass
class GraphRecords:
    """Collects the nodes and edges of one graph, in file order and with their orientation.

    Attributes:
        file: The name of the source in messages.
        format: The name of the format.
        directed: Whether an edge is directed, unless it states otherwise.
    """

    file: str
    format: str
    directed: bool = False
    nodes: dict[str, dict[str, object]] = field(default_factory=dict)
    edges: list[dict[str, object]] = field(default_factory=list)
    edge_directions: list[bool] = field(default_factory=list)

    def make_error(self, problem: str) -> DataError:
        """Returns the error for a file that violates its format."""
        return make_format_error(self.file, self.format, problem)

    def add_node(self, node_id: object, attributes: Mapping) -> None:
        """Adds a node, whose id must be new."""
        if node_id is None:
            raise self.make_error(f"node {len(self.nodes) + 1} has no id")
        if str(node_id) in self.nodes:
            raise self.make_error(f"the node id {format_value(node_id)} is repeated")
        self.nodes[str(node_id)] = _merge_keys({"id": str(node_id)}, attributes)

    def add_edge(
        self, source: object, target: object, attributes: Mapping, directed: bool | None = None
    ) -> None:
        """Adds an edge. Its nodes may be added later."""
        if source is None or target is None:
            raise self.make_error(f"edge {len(self.edges) + 1} lacks its source or its target")
        self.edges.append(_merge_keys({"source": str(source), "target": str(target)}, attributes))
        self.edge_directions.append(self.directed if directed is None else directed)

    def build_tables(self, options: ReadOptions, id_column: str = "id") -> GraphTables:
        """Returns the tables, with the endpoints expressed in the selected id column."""
        if not self.nodes:
            raise DataError(f"{self.file} has no nodes. Check that it was saved completely.")
        node_frame = pd.DataFrame(list(self.nodes.values()), dtype=object)
        nodes = Table.from_frame(self.file, self.format, node_frame, "node")
        if options.nodes is None and options.id_column is not None:
            id_column = nodes.find_column(options.id_column) or id_column
        ids = dict(zip(self.nodes, node_frame.iloc[:, nodes.names.index(id_column)], strict=True))
        frame = pd.DataFrame(self.edges or {"source": [], "target": []}, dtype=object)
        for endpoint in ("source", "target"):
            if undeclared := [node for node in frame[endpoint] if node not in ids]:
                name = format_value(undeclared[0])
                raise self.make_error(f"an edge refers to the undeclared node {name}")
            frame[endpoint] = pd.Series([ids[node] for node in frame[endpoint]], dtype=object)
        edges = Table.from_frame(self.file, self.format, frame, "edge")
        directions = set(self.edge_directions) or {self.directed}
        edges.declared = Declarations(
            directed=directions.pop() if len(directions) == 1 else np.array(self.edge_directions),
            weight_column="value" if self.format in ("GML", "node-link JSON") else None,
        )
        return GraphTables(edges, nodes, id_column)


def convert_networkx(graph: nx.Graph, options: ReadOptions) -> GraphTables:
    """Reads a NetworkX graph. Its nodes become ids through `str`."""
    records = GraphRecords(str(graph.name or "the graph"), "NetworkX", graph.is_directed())
    node_defaults, edge_defaults = (graph.graph.get(f"{k}_default", {}) for k in ("node", "edge"))
    for node, attributes in graph.nodes(data=True):
        records.add_node(node, node_defaults | attributes)
    for source, target, attributes in graph.edges(data=True):
        records.add_edge(source, target, edge_defaults | attributes)
    return records.build_tables(options)


def read_node_link(path: Path, options: ReadOptions) -> GraphTables:
    """Reads node-link JSON, as NetworkX and D3 write it."""
    records = GraphRecords(str(path), "node-link JSON")
    text = read_text(path, options.encoding, is_markup=True)
    try:
        document = json.loads(text)
        if "\\ud" in text.lower():
            json.dumps(document, ensure_ascii=False).encode()  # Rejects an unpaired surrogate.
    except (ValueError, RecursionError) as error:
        raise records.make_error(format_cause(error)) from error
    document = document if isinstance(document, dict) else {}
    nodes, edges = document.get("nodes"), document.get("edges", document.get("links"))
    if not (_is_record_list(nodes) and _is_record_list(edges)):
        raise records.make_error('it needs the lists of objects "nodes" and "edges" (or "links")')
    records.directed = document.get("directed", False)
    if not isinstance(records.directed, bool):
        raise records.make_error('"directed" must be true or false')
    # D3 refers to nodes that have no id by their index.
    has_ids = any("id" in node for node in nodes)
    for index, node in enumerate(nodes):
        records.add_node(node.pop("id", None) if has_ids else index, node)
    for edge in edges:
        if document.get("multigraph"):
            edge.pop("key", None)
        records.add_edge(edge.pop("source", None), edge.pop("target", None), edge)
    return records.build_tables(options)


def _is_record_list(value: object) -> TypeIs[list[dict]]:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _merge_keys(keys: dict[str, object], attributes: Mapping) -> dict[str, object]:
    """Prepends the structural keys, and renames an attribute that has the name of one."""
    record = dict(keys)
    for name, value in attributes.items():
        is_tensor = hasattr(value, "tolist") and not isinstance(value, np.ndarray)
        record[f"{name} attribute" if name in keys else str(name)] = (
            value.tolist() if is_tensor else value
        )
    return record
