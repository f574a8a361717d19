"""Converts the ids in the endpoint columns to node indices, in one id space or in two."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from manifoldnn.data.columns.names import find_parent_endpoint, have_separate_ids
from manifoldnn.data.columns.node_ids import IdColumns, find_id_warnings, is_total_label, sort_ids
from manifoldnn.data.columns.node_table import NodeColumns
from manifoldnn.data.columns.parsing import is_number, strip_non_alphanumeric
from manifoldnn.data.errors import DataError, format_list, format_option, format_value
from manifoldnn.data.options import ReadOptions
from manifoldnn.data.readers.csv_dialect import make_comment_error
from manifoldnn.data.readers.table import Table


@dataclass
class NodeIndices:
    """The nodes of a graph, and the endpoints of each row of its edge table.

    Attributes:
        endpoints: Node indices `(2, rows)`, with -1 for the absent parent of a root.
        ids: The id of each node.
        num_sources: The number of nodes on the source side, if the graph is bipartite.
        table_rows: Each node's row in the node table, or -1; `None` if they have the same order.
    """

    endpoints: np.ndarray
    ids: pd.Index
    num_sources: int | None = None
    table_rows: np.ndarray | None = None


def assign_node_indices(
    table: Table,
    source: pd.Series,
    target: pd.Series,
    nodes: NodeColumns | None,
    options: ReadOptions,
) -> NodeIndices:
    """Numbers the nodes in the order of the node table, or else in sorted order."""
    columns = IdColumns.factorize(table, source, target)
    # An id that the node table lists is a node, even if it is spelled `NULL`.
    missing = columns.find_missing(among_text=True)
    missing = [code for code in missing if nodes is None or columns.ids[code] not in nodes.ids]
    is_absent = _find_absent_parents(columns, missing)
    names = np.array(columns.get_canonical_ids(missing), object)
    if _is_bipartite(columns, nodes, options):
        indices = _index_two_sides(columns, names, is_absent, nodes)
    elif nodes is None:
        ids = pd.Index(sort_ids(list(set(np.delete(names, missing)))), dtype=object)
        indices = NodeIndices(ids.get_indexer(pd.Index(names, dtype=object))[columns.codes], ids)
        for warning in find_id_warnings(ids.tolist()):
            table.add_note(warning)
    else:
        indices = NodeIndices(_look_up_rows(columns, names, ~is_absent, nodes), nodes.ids)
    if nodes is None and not table.is_graph_format:
        _check_non_edge_rows(columns, indices, options)
    elif nodes is not None and indices.table_rows is None:
        _check_isolated_rows(nodes, indices.endpoints, options)
    return indices


def _find_absent_parents(columns: IdColumns, missing: list[int]) -> np.ndarray:
    """Returns a mask `(2, rows)` of the missing ids that mark a root. Any other is an error."""
    is_missing = np.isin(columns.codes, missing)
    if not missing:
        return is_missing
    parent = find_parent_endpoint(*(str(column.name) for column in columns.columns))
    is_root = np.zeros_like(is_missing)
    if parent is not None:
        is_root[parent] = is_missing[parent] & ~is_missing[1 - parent]
    elif "" in columns.ids:
        # Regardless of the column names, a root has no target and is the target of other rows.
        is_empty = np.array([not name for name in columns.ids])[columns.codes[1]]
        is_root[1] = is_empty & ~is_missing[0] & np.isin(columns.codes[0], columns.codes[1])
    advice = f" If it is an id, list it in a node table with {format_option('nodes')}."
    columns.reject_missing(is_missing & ~is_root, advice)
    columns.table.add_note(f"{is_root.sum():,} row(s) without a parent give a node but no edge.")
    return is_root


def _is_bipartite(columns: IdColumns, nodes: NodeColumns | None, options: ReadOptions) -> bool:
    table = columns.table
    for is_bipartite in (options.bipartite, table.declared.bipartite):
        if is_bipartite is not None:
            return is_bipartite
    if nodes is not None and nodes.is_target_side is not None:
        return True
    source, target = (str(column.name) for column in columns.columns)
    is_separate = table.has_names and have_separate_ids(source, target)
    if is_separate is None:
        shared = [columns.ids[code] for code in np.intersect1d(*columns.codes)]
        if shared and all(map(str.isdecimal, shared)):
            raise DataError(
                f"{table.file}: the id {format_value(shared[0])} is in both {format_value(source)} "
                f"and {format_value(target)}. Pass {format_option('bipartite')} if those are "
                "different nodes, or --no-bipartite if they are one node."
            )
    elif is_separate:
        table.add_note(
            f"{format_value(source)} and {format_value(target)} have separate ids. If they do not, "
            "pass --no-bipartite (bipartite=False in Python)."
        )
    return bool(is_separate)


def _look_up_rows(
    columns: IdColumns, names: np.ndarray, is_required: np.ndarray, nodes: NodeColumns
) -> np.ndarray:
    """Returns the node table's row for each cell. The cells in `is_required` must have one."""
    exact, canonical = (
        nodes.ids.get_indexer(pd.Index(ids, dtype=object)) for ids in (columns.ids, names)
    )
    rows = np.where(exact >= 0, exact, canonical)[columns.codes]
    if (is_unknown := (rows < 0) & is_required).any():
        name = names[columns.codes.T[is_unknown.T][0]]
        raise columns.make_error(
            is_unknown,
            f"node {format_value(name)} is not in column {format_value(nodes.id_column.name)} of "
            f"{nodes.table.file}. {nodes.suggest_fix(name)}",
        )
    return rows


def _index_two_sides(
    columns: IdColumns, names: np.ndarray, is_absent: np.ndarray, nodes: NodeColumns | None
) -> NodeIndices:
    columns.reject_missing(is_absent)
    side_names = [strip_non_alphanumeric(str(column.name)) for column in columns.columns]
    id_name = strip_non_alphanumeric(str(nodes.id_column.name)) if nodes else None
    if nodes is not None and (id_name not in side_names or not nodes.table.has_names):
        rows = _look_up_rows(columns, names, ~is_absent, nodes)
        return _partition_node_table(columns, rows, nodes)
    side_ids: list[pd.Index] = []
    endpoints, table_rows = [], []
    for side, codes in enumerate(columns.codes):
        if nodes is not None and id_name == side_names[side]:
            # The node table describes this side only.
            is_required = np.arange(2)[:, None] == side
            ids, indices = nodes.ids, _look_up_rows(columns, names, is_required, nodes)[side]
            table_rows.append(np.arange(len(ids)))
        else:
            declared = columns.table.declared.side_ids
            listed = declared[side] if declared else sort_ids(list(set(names[pd.unique(codes)])))
            ids = pd.Index(listed, dtype=object)
            indices = ids.get_indexer(pd.Index(names, dtype=object))[codes]
            table_rows.append(np.full(len(ids), -1))
        endpoints.append(indices + (len(side_ids[0]) if side else 0))
        side_ids.append(ids)
    ids = side_ids[0].append(side_ids[1])
    return NodeIndices(np.stack(endpoints), ids, len(side_ids[0]), np.concatenate(table_rows))


def _partition_node_table(columns: IdColumns, rows: np.ndarray, nodes: NodeColumns) -> NodeIndices:
    """Assigns each row of a node table that describes both sides to one of them."""
    is_target = nodes.is_target_side
    if is_target is None:
        is_target = np.isin(np.arange(len(nodes.ids)), rows[1])
    if (is_within_side := is_target[rows[0]] == is_target[rows[1]]).any():
        source, target = (format_value(column.name) for column in columns.columns)
        raise columns.table.make_error(
            columns.columns[0],
            is_within_side,
            f"in a bipartite graph an edge joins two sides, but {nodes.table.file} does not "
            f"separate {format_list(nodes.ids[rows[:, is_within_side.argmax()]])}. If the table "
            f"describes one side, name its id column {source} or {target}. If the ids are shared, "
            "pass --no-bipartite (bipartite=False in Python).",
        )
    order = np.argsort(is_target, kind="stable")
    endpoints = np.argsort(order)[rows]
    return NodeIndices(endpoints, nodes.ids[order], int((~is_target).sum()), order)


def _check_isolated_rows(nodes: NodeColumns, endpoints: np.ndarray, options: ReadOptions) -> None:
    """Rejects a first or last row of the node table that has no edge and is probably no node."""
    table, ids = nodes.table, nodes.ids
    if table.is_graph_format:
        return
    if is_total_label(ids[-1]) and not (endpoints == len(ids) - 1).any():
        raise table.make_error(nodes.id_column, -1, "this is a row of totals. Delete it.")
    may_be_header = table.sample and not table.has_names and options.node_header is None
    if may_be_header and not is_number(ids[0]) and not (endpoints == 0).any():
        raise table.make_error(
            nodes.id_column,
            0,
            f"{format_value(ids[0])} has no edge, so this row could be a header or a node. Set "
            f"{format_option('node_header')} to yes or no (True or False).",
        )


def _check_non_edge_rows(columns: IdColumns, indices: NodeIndices, options: ReadOptions) -> None:
    """Without a node table any text is an id, so this rejects rows of metadata."""
    table, source = columns.table, columns.columns[0]
    endpoints, ids = indices.endpoints, indices.ids
    if table.separator and options.comments is None:
        _check_commented_edges(columns)
    if endpoints.shape[1] < 3:
        return
    if table.has_names:
        is_header = [
            np.array([name == column.name for name in columns.ids])[codes]
            for column, codes in zip(columns.columns, columns.codes, strict=True)
            if column.name in columns.ids
        ]
        if len(is_header) == 2:
            table.reject_cells(
                source, np.all(is_header, 0), "this row repeats the header. Delete it."
            )
    elif table.separator and options.header is None and _is_size_line(table, indices):
        raise table.make_error(
            source,
            0,
            "this row could be an edge, or the numbers of nodes and edges. Set "
            f"{format_option('header')} to yes to skip it, or to no (True or False).",
        )
    counts = np.bincount(endpoints.ravel() + 1, minlength=len(ids) + 1)[1:]
    if any(is_total_label(ids[n]) and counts[n] == 1 for n in endpoints[:, -1] if n >= 0):
        raise table.make_error(source, -1, "this is a row of totals. Delete it.")
    for row in (0, -1):
        pair = set(endpoints[:, row].tolist()) - {-1}
        names = [ids[node] for node in pair]
        if sum(counts[node] for node in pair) > 2 or any(map(is_number, names)):
            continue
        is_bracketed = all(name[0] + name[-1] in ("()", "[]") for name in names)
        other_ids = (name for node, name in enumerate(ids) if node not in pair)
        if all(name[0] not in "([" if is_bracketed else name.isdecimal() for name in other_ids):
            raise table.make_error(
                source,
                row,
                f"{format_list(names)} looks like units or a comment, unlike every other id. "
                f"Delete the row, or list the nodes with {format_option('nodes')}.",
            )


def _check_commented_edges(columns: IdColumns) -> None:
    """Rejects a source such as `#7` that is probably node 7 on a line that was commented out."""
    prefixed = [code for code, name in enumerate(columns.ids) if name[:1] in ("#", "%")]
    if not prefixed or np.isin(columns.codes[1], prefixed).any():
        return
    unprefixed = {name for name in columns.ids if name[:1] not in ("#", "%")}
    is_numeric = all(map(str.isdecimal, unprefixed))
    for code in prefixed:
        name = columns.ids[code]
        if name[1:] in unprefixed or (is_numeric and name[1:].isdecimal()):
            row = columns.columns[0].index[(columns.codes[0] == code).argmax()]
            raise make_comment_error(columns.table.file, row, name)


def _is_size_line(table: Table, indices: NodeIndices) -> bool:
    """Whether the first row is `nodes edges` or `rows columns entries` for the other rows."""
    cells, edge_count = table.sample[0], indices.endpoints.shape[1] - 1
    if len(cells) > 3 or cells[-1] != str(edge_count):
        return False
    if table.declared.has_size_line or edge_count < 3:
        return table.declared.has_size_line
    names = [*cells, *indices.ids[np.unique(indices.endpoints[:, 1:])]]
    if not all(name.isdecimal() and len(name) < 19 for name in names):
        return False
    sizes, numbers = np.split(np.array([*map(int, names)]), [len(cells)])
    return sizes[:-1].max() - numbers.max() in (0, 1)
