"""Builds a `Graph` from a source's edge table and node table, without importing torch."""

from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd
from pydantic import JsonValue

from manifoldnn.data.columns.edge_table import EdgeColumns, read_edge_table
from manifoldnn.data.columns.labels import split_label_option
from manifoldnn.data.columns.names import find_parent_endpoint
from manifoldnn.data.columns.node_table import NodeColumns, read_node_table
from manifoldnn.data.errors import DataError, format_option, format_value
from manifoldnn.data.graph import SPLIT_NAMES, Graph, Reading
from manifoldnn.data.options import Column, ReadOptions
from manifoldnn.data.readers.dispatch import TableSource
from manifoldnn.data.readers.table import Table
from manifoldnn.data.targets import Targets

if TYPE_CHECKING:
    from torch_geometric.data import Data

_NODE_OPTIONS = ("label", "id_column", "features")
_EDGE_OPTIONS = ("edge_label", "weight", "edge_features")
_SHARED_OPTIONS = ("categorical", "ignore", "split_column", "time_column")
_LIST_OPTIONS = ("features", "edge_features", "categorical", "ignore")


def build_graph(source: object, name: str, options: ReadOptions, defaults: ReadOptions) -> Graph:
    """Reads a path or a tabular object. `data` is a namespace of NumPy arrays, not yet a `Data`.

    Args:
        source: What `TableSource` accepts.
        name: The name of the graph.
        options: The explicit options. Every column that they name must exist.
        defaults: Options that apply only if the source has the columns that they name.
    """
    merged = options.with_defaults(defaults)
    tables = TableSource(source, options, defaults)
    node_table = tables.open_nodes()
    explicit, defaults = options, tables.defaults
    if options.label is not None and not _has_columns(node_table, options.label):
        options = replace(options, label=None, edge_label=options.edge_label or options.label)
    # The node ids are evidence for the edge table's header, so the nodes are read first.
    options = options.with_defaults(
        defaults.unset_options(*_EDGE_OPTIONS, *_NODE_OPTIONS, "signed")
    )
    node_options = _select_columns(options, node_table, _SHARED_OPTIONS)
    node_options = node_options.with_defaults(_select_columns(defaults, node_table, _NODE_OPTIONS))
    if options.edge_label is not None or (defaults.edge_label and explicit.label is None):
        node_options = node_options.unset_options("target_type")
    nodes = read_node_table(node_table, node_options) if node_table else None

    edge_table = tables.open_edges(nodes.ids if nodes else ())
    _check_columns_exist(explicit, node_table, edge_table)
    edge_defaults = _select_columns(defaults, edge_table, _EDGE_OPTIONS)
    options = options.with_defaults(edge_defaults)
    if explicit.signed is None and options.edge_label is None:
        options = options.unset_options("signed")
    edge_options = _exclude_node_columns(options, node_table)
    edge_options = _select_columns(edge_options, edge_table, _SHARED_OPTIONS)
    if edge_table.is_graph_format:
        endpoint_options = _select_columns(defaults, edge_table, ("source_column", "target_column"))
        edge_options = replace(
            edge_options,
            source_column=explicit.source_column or endpoint_options.source_column,
            target_column=explicit.target_column or endpoint_options.target_column,
        )
    edges = read_edge_table(edge_table, nodes, edge_options)
    if explicit.target_type and not edges.targets and not (nodes and nodes.targets):
        raise DataError(
            f"{format_option('target_type')} is set, but {name} has no labels. Name their column "
            f"with {format_option('label')}."
        )

    graph = _assemble_graph(nodes, edges, name)
    graph.files = tables.files
    graph.reading = _describe_reading(nodes, edge_table, edges, edge_options)
    graph.options = _resolve_options(merged, graph, nodes, edges, edge_options)
    return graph


def _has_columns(table: Table | None, label: Column | tuple[Column, ...]) -> bool:
    return table is not None and all(map(table.find_column, split_label_option(label, table)))


def _select_columns(
    options: ReadOptions, table: Table | None, names: tuple[str, ...]
) -> ReadOptions:
    """Removes the columns that `table` lacks from the options in `names`."""
    changes: dict = {}
    for name in names:
        value = getattr(options, name)
        if isinstance(value, bool | None):
            continue
        if name in _LIST_OPTIONS and table is not None:
            changes[name] = tuple(filter(table.find_column, value))
        elif not _has_columns(table, value):
            # A split column of the other table must not turn detection on in this one.
            changes[name] = False if name == "split_column" else None
    return replace(options, **changes)


def _exclude_node_columns(options: ReadOptions, node_table: Table | None) -> ReadOptions:
    """Gives the node table priority. Only a named split or time column applies to both tables."""
    if node_table is None:
        return options
    changes: dict = {}
    for name in _SHARED_OPTIONS:
        value = getattr(options, name)
        if name in _LIST_OPTIONS:
            changes[name] = tuple(c for c in value or () if not node_table.find_column(c))
        elif str(value).isdecimal() and node_table.find_column(value):
            changes[name] = None
    return replace(options, **changes)


def _check_columns_exist(options: ReadOptions, node_table: Table | None, edge_table: Table) -> None:
    """Checks the explicit options that may name a column of either table."""
    nodes_advice = f"Node columns come from a node table: pass it with {format_option('nodes')}."
    for name in ("id_column", "features"):
        if node_table is None and getattr(options, name):
            raise DataError(f"{format_option(name)} needs a node table. {nodes_advice}")
    tables = [table for table in (node_table, edge_table) if table]
    for name in ("label", *_SHARED_OPTIONS):
        value = getattr(options, name)
        for column in (value or ()) if name in _LIST_OPTIONS else [value]:
            if isinstance(column, bool | None) or any(_has_columns(t, column) for t in tables):
                continue
            columns = " Also, ".join(table.describe_columns() for table in tables)
            advice = "" if node_table else f" {nodes_advice}"
            raise DataError(
                f"{format_option(name)} names {format_value(column)}, but {columns}{advice}"
            )


def _assemble_graph(nodes: NodeColumns | None, edges: EdgeColumns, name: str) -> Graph:
    ids, table_rows = edges.nodes.ids.to_numpy(object), edges.nodes.table_rows
    arrays = {"edge_index": edges.edge_index, "edge_weight": edges.weights}
    graph = Graph(
        cast("Data", None),
        ids,
        directed=edges.directed,
        name=name,
        edge_table=edges.features,
        num_sources=edges.nodes.num_sources,
    )
    arrays |= _collect_arrays("edge_", edges.targets, edges.split, edges.times)
    if edges.targets:
        graph.set_target_names(edges.targets, edges=True)
    if nodes:
        for key, values in _collect_arrays("", nodes.targets, nodes.split, nodes.times).items():
            arrays[key] = values if table_rows is None else _take_rows(values, table_rows)
        if nodes.targets:
            graph.set_target_names(nodes.targets, edges=False)
        graph.table = _take_frame(nodes.features, table_rows)
        graph.unused = _take_frame(nodes.unused, table_rows)
    present = {key: values for key, values in arrays.items() if values is not None}
    graph.data = cast("Data", SimpleNamespace(**present, num_nodes=len(ids)))
    return graph


def _collect_arrays(
    prefix: str, targets: Targets | None, split: np.ndarray | None, times: np.ndarray | None
) -> dict[str, np.ndarray]:
    arrays = {} if times is None else {f"{prefix}time": times}
    if targets and (targets.names or targets.type == "class"):
        dtype = np.int64 if targets.type == "class" else np.float32
        arrays[f"{prefix}y"] = targets.values.astype(dtype)
    if split is not None:
        arrays |= {f"{prefix}{name}_mask": split == part for part, name in enumerate(SPLIT_NAMES)}
    return arrays


def _take_rows(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns `values[rows]`, with a missing value where `rows` is -1."""
    selected = values[rows]
    selected[rows < 0] = {"b": False, "i": -1, "f": np.nan}[values.dtype.kind]
    return selected


def _take_frame(frame: pd.DataFrame, rows: np.ndarray | None) -> pd.DataFrame | None:
    if frame.shape[1] == 0:
        return None
    return frame if rows is None else frame.reindex(rows).reset_index(drop=True)


def _describe_table(table: Table, **roles: JsonValue) -> dict[str, JsonValue]:
    dialect: dict[str, JsonValue] = {"separator": table.separator, "header": table.has_header}
    return {"file": table.file, **(dialect if table.separator else {}), **roles}


def _describe_reading(
    nodes: NodeColumns | None, edge_table: Table, edges: EdgeColumns, options: ReadOptions
) -> Reading:
    roles = edges.roles
    parent = None
    if options.source_column is None and options.target_column is None:
        parent = find_parent_endpoint(roles.source, roles.target)
    reading: Reading = {
        "format": edge_table.format,
        "edges": _describe_table(
            edge_table,
            source=roles.source,
            target=roles.target,
            parent=None if parent is None else ("source", "target")[parent],
            weight=roles.weight,
            edge_label=",".join(roles.labels) or None,
            rows=edges.row_count,
        ),
        "nodes": None,
        "notes": (nodes.table.notes if nodes else []) + edge_table.notes,
    }
    if nodes:
        categorical_count = nodes.features.select_dtypes("category").shape[1]
        reading["nodes"] = _describe_table(
            nodes.table,
            id=nodes.id_column.name,
            label=",".join(nodes.label_columns) or None,
            numeric=nodes.features.shape[1] - categorical_count,
            categorical=categorical_count,
            features=list(nodes.features)[:20],
            unused=list(nodes.unused)[:20],
        )
    return reading


def _resolve_options(
    merged: ReadOptions,
    graph: Graph,
    nodes: NodeColumns | None,
    edges: EdgeColumns,
    applied: ReadOptions,
) -> ReadOptions:
    """Adds the inferred decisions that another file must share to the stated options."""
    roles = edges.roles
    resolved = replace(
        merged.unset_options("root", "nodes"),
        directed=graph.directed,
        bipartite=graph.bipartite,
        weight=roles.weight or False,
        label=_make_label_option(nodes.label_columns if nodes else []),
        edge_label=_make_label_option(roles.labels),
        signed=applied.signed,
        target_type=graph.edge_target_type if roles.labels else graph.target_type,
    )
    if applied.source_column is not None or applied.target_column is not None:
        # Names remain valid if another file orders its columns differently.
        resolved = replace(resolved, source_column=roles.source, target_column=roles.target)
    return resolved


def _make_label_option(names: list[str]) -> str | tuple[str, ...] | None:
    return names[0] if len(names) == 1 else tuple(names) or None
