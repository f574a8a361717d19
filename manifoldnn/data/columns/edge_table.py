"""Reads an edge table: endpoints, weights, targets, features, the split and timestamps."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from manifoldnn.data.columns.edge_merger import EdgeMerger
from manifoldnn.data.columns.endpoints import select_endpoint_columns
from manifoldnn.data.columns.features import parse_feature
from manifoldnn.data.columns.labels import read_signs, read_targets, split_label_option
from manifoldnn.data.columns.names import GRAPH_ID_NAMES
from manifoldnn.data.columns.node_indices import NodeIndices, assign_node_indices
from manifoldnn.data.columns.node_table import NodeColumns
from manifoldnn.data.columns.parsing import casefold_name
from manifoldnn.data.columns.splits import (
    find_possible_split_columns,
    find_split_columns,
    find_time_columns,
    read_split,
    read_times,
)
from manifoldnn.data.errors import DataError, format_list, format_option, format_value
from manifoldnn.data.options import ReadOptions
from manifoldnn.data.readers.table import Table, factorize_columns
from manifoldnn.data.targets import Targets

_UNWEIGHTED_ADVICE = f" To ignore the weights, set {format_option('weight')} to none (False)."


@dataclass
class EdgeRoles:
    """The names of the edge columns that have each role."""

    source: str
    target: str
    weight: str | None
    labels: list[str]
    features: list[str]
    times: list[str]
    splits: list[str] = field(default_factory=list)


@dataclass
class EdgeColumns:
    """The content of an edge table. Each array has one entry per column of `edge_index`."""

    roles: EdgeRoles
    row_count: int
    nodes: NodeIndices
    directed: bool
    edge_index: np.ndarray
    weights: np.ndarray | None = None
    targets: Targets | None = None
    features: pd.DataFrame | None = None
    split: np.ndarray | None = None
    times: np.ndarray | None = None


def read_edge_table(table: Table, nodes: NodeColumns | None, options: ReadOptions) -> EdgeColumns:
    """Assigns each column its role, and merges the rows that join the same nodes."""
    roles = _assign_roles(table, options)
    assigned = {roles.source, roles.target, roles.weight, *roles.labels, *roles.features}
    assigned |= {*roles.times, *table.require_columns(options.ignore, "ignore")}
    categorical = table.require_columns(options.categorical, "categorical")
    direction_column = None if table.is_graph_format else table.find_conventional_column(["type"])
    graph_column = table.find_conventional_column(GRAPH_ID_NAMES)
    splits = [*find_split_columns(table, options), *find_possible_split_columns(table, options)]
    inferred = [n for n in (direction_column, graph_column, *splits) if n and n not in assigned]
    labels = [] if options.signed else roles.labels
    text = list(dict.fromkeys([roles.source, roles.target, *labels, *categorical, *inferred]))
    numeric = dict.fromkeys([roles.weight, *roles.labels, *roles.features, *roles.times])
    frame = table.fetch_columns(text, [name for name in numeric if name and name not in text])
    row_count = len(frame)
    if row_count == 0 and nodes is None and table.declared.side_ids is None:
        raise DataError(f"{table.file} has no edges. Check that it was saved completely.")
    if graph_column in inferred and len(frame[graph_column].cat.categories) > 1:
        raise DataError(
            f"{table.file}: column {format_value(graph_column)} assigns the edges to several "
            "graphs, but a file holds one graph. Pass a list of Data to Graph.from_pyg, or merge "
            f"the graphs by naming the column in {format_option('ignore')}."
        )

    indices = assign_node_indices(table, frame[roles.source], frame[roles.target], nodes, options)
    direction = table.declared.directed
    if direction_column in inferred:
        row_direction = _read_direction_column(frame[direction_column])
        assigned.add(None if row_direction is None else direction_column)
        direction = direction if row_direction is None else row_direction
    if options.directed is None and isinstance(direction, np.ndarray):
        raise table.make_error(
            frame[roles.source],
            direction != direction[0],
            f"some edges are directed and some are not. Pass {format_option('directed')} to read "
            "the undirected ones in both directions, or --no-directed.",
        )
    directed = bool(direction) if options.directed is None else options.directed
    # An undirected edge of a graph format keeps both directions, even in a directed graph.
    is_ordered = directed and not (table.is_graph_format and direction is False)
    rows, endpoints = _select_rows(indices.endpoints, direction if is_ordered else None)
    frame = frame if rows is None else frame.iloc[rows]
    merger = EdgeMerger(table, endpoints, len(indices.ids), is_ordered)
    if repeat_count := len(frame) - merger.edge_count:
        qualifier = "" if is_ordered else " (in either direction)"
        action = "ignored the later times of" if roles.times else "merged"
        table.add_note(
            f"{action} {repeat_count:,} {table.row_noun}(s) that repeat an edge{qualifier}."
        )
    edges = EdgeColumns(roles, row_count, indices, directed, merger.build_edge_index())
    if roles.times:
        # Merging a later row into an edge would leak it into the edge's earlier time.
        times = read_times(table, frame[roles.times[0]], True)
        rows = merger.find_earliest_rows(times)
        frame = frame.iloc[rows]
        merger = EdgeMerger(table, endpoints[:, rows], len(indices.ids), is_ordered)
        edges.times = merger.reduce_values(times[rows], "min")

    split, roles.splits = read_split(table, frame[list(dict.fromkeys(inferred))], options)
    if split is not None:
        edges.split = merger.merge_equal_values(frame[roles.splits[0]], split, "splits")
    if roles.weight:
        edges.weights = _read_weights(table, frame, roles.weight, merger, options)
    if roles.labels:
        edges.targets = _read_edge_targets(table, frame[roles.labels], merger, options)
    if roles.features:
        edges.features = _read_edge_features(table, frame, roles.features, categorical, merger)
    _report_unused_content(table, edges, assigned)
    return edges


def _assign_roles(table: Table, options: ReadOptions) -> EdgeRoles:
    source, target = select_endpoint_columns(table, options)
    labels = []
    if options.edge_label is not None:
        labels = table.require_columns(split_label_option(options.edge_label, table), "edge_label")
    if options.signed and len(labels) != 1:
        raise DataError(f"--signed needs one column: name it with {format_option('edge_label')}.")
    features = table.require_columns(options.edge_features, "edge_features")
    times = find_time_columns(table, options)
    if isinstance(options.weight, bool | None):
        weight = table.find_conventional_column(["weight", "weights"])
        weight = weight or table.find_column(table.declared.weight_column or "")
        ignored = table.require_columns(options.ignore, "ignore")
        if options.weight is False or weight in (source, target, *labels, *times, *ignored):
            weight = None
    else:
        weight = table.require_column(options.weight, "weight")
    inputs = {weight, *features}
    if {*inputs, *labels} & {source, target} or inputs.intersection(labels):
        raise DataError(
            f"{table.file}: the endpoints, the label, and the weight or features of an edge must "
            "be different columns. Positions count from 1."
        )
    return EdgeRoles(source, target, weight, labels, features, times)


def _read_direction_column(column: pd.Series) -> bool | np.ndarray | None:
    """Reads Gephi's `Type` column, which holds Directed or Undirected."""
    codes, cells = factorize_columns(column)
    directions = [casefold_name(cell) for cell in cells]
    if not set(directions) <= {"directed", "undirected", ""} or not any(directions):
        return None
    if {"directed", "undirected"} <= set(directions):
        return np.array([value != "undirected" for value in directions])[codes]
    return "directed" in directions


def _select_rows(
    endpoints: np.ndarray, is_directed: bool | np.ndarray | None
) -> tuple[np.ndarray | None, np.ndarray]:
    """Drops the rows of roots, and appends the reverse of each undirected row among directed ones.

    Returns:
        The index of each resulting row, or `None` if nothing changes, and its endpoints.
    """
    if not isinstance(is_directed, np.ndarray) and endpoints.min(initial=0) >= 0:
        return None, endpoints
    rows = np.flatnonzero(endpoints.min(0) >= 0)
    undirected = rows[~is_directed[rows]] if isinstance(is_directed, np.ndarray) else rows[:0]
    (source, target), size = endpoints[:, undirected], endpoints.max() + 1
    unpaired = undirected[~np.isin(target * size + source, source * size + target)]
    return np.append(rows, unpaired), np.hstack([endpoints[:, rows], endpoints[::-1, unpaired]])


def _read_weights(
    table: Table, frame: pd.DataFrame, name: str, merger: EdgeMerger, options: ReadOptions
) -> np.ndarray | None:
    is_inferred = isinstance(options.weight, bool | None)
    advice = _UNWEIGHTED_ADVICE if is_inferred else ""
    column = frame.get(name)
    # In a graph format, `value` may have another meaning, such as a signed matrix entry.
    is_optional = is_inferred and table.is_graph_format and name == "value"
    if is_optional and (column is None or not is_numeric_dtype(column) or (column < 0).any()):
        return None
    if column is None:
        raise DataError(f"{table.file}: column {format_value(name)} holds nested values.{advice}")
    weights = table.parse_numbers(column, f"Correct it.{advice}")
    if is_inferred and np.isnan(weights).all():
        return None
    if table.is_graph_format:
        weights = np.nan_to_num(weights, nan=1)  # Gephi and NetworkX omit the default weight.
    table.reject_cells(column, np.isnan(weights), f"the weight is missing. Enter it.{advice}")
    advice_for_signs = f"To predict signs, use {format_option('edge_label')} with --signed.{advice}"
    table.reject_cells(column, weights < 0, f"a weight cannot be negative. {advice_for_signs}")
    if options.merge_weights == "min":
        weights = merger.reduce_values(weights, "min")
    else:
        weights = merger.sum_weights(column, weights, advice)
    if weights.max(initial=0) > np.finfo(np.float32).max:
        raise DataError(f"{table.file}: an edge's total weight exceeds float32. Rescale it.")
    return None if is_inferred and (weights == 1).all() else weights.astype(np.float32)


def _read_edge_targets(
    table: Table, frame: pd.DataFrame, merger: EdgeMerger, options: ReadOptions
) -> Targets:
    if options.signed and options.target_type not in (None, "class"):
        raise DataError(f"{format_option('signed')} gives classes, not {options.target_type}.")
    column = frame.iloc[:, 0]
    if options.signed:
        targets = read_signs(table, column)
    else:
        targets = read_targets(table, frame, options.target_type)
    return replace(targets, values=merger.merge_equal_values(column, targets.values, "labels"))


def _read_edge_features(
    table: Table, frame: pd.DataFrame, names: list[str], categorical: list[str], merger: EdgeMerger
) -> pd.DataFrame:
    """Averages the numbers of an edge's rows, and requires their categories to be equal."""
    features: dict[str, np.ndarray | pd.Categorical] = {}
    for name, column in frame.items():
        # A column of vectors has been expanded to `name[0]`, `name[1]` and so on.
        if name not in names and name.rpartition("[")[0] not in names:
            continue
        values = parse_feature(table, column, name in categorical)
        if is_numeric_dtype(values):
            features[name] = merger.reduce_values(values.to_numpy(), "mean")
        else:
            codes = merger.merge_equal_values(column, values.array.codes, "categories")
            features[name] = pd.Categorical.from_codes(codes, dtype=values.dtype)
    return pd.DataFrame(features)


def _report_unused_content(table: Table, edges: EdgeColumns, assigned: set[str | None]) -> None:
    used = {*assigned, *edges.roles.splits}
    if edges.weights is None:
        used.discard(edges.roles.weight if edges.roles.weight == "value" else None)
        edges.roles.weight = None
    if unused := [name for name in table.names if name not in used]:
        table.add_note(
            f"unused edge column{'s' * (len(unused) > 1)} {format_list(unused)}. "
            "--weight, --edge-label, --edge-features or --time-column can name one."
        )
    if (declared := table.declared.edge_count) not in (None, edges.row_count):
        table.add_note(
            f"a comment declares {declared:,} edges, but it has {edges.row_count:,} rows."
        )
