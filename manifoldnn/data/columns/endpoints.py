"""Selects the source and target columns, and rejects tables that are not edge lists."""

import numpy as np

from manifoldnn.data.columns.names import (
    find_named_endpoints,
    find_paired_endpoints,
    find_remaining_endpoints,
)
from manifoldnn.data.columns.parsing import is_number, parse_number
from manifoldnn.data.errors import DataError, format_option, format_value
from manifoldnn.data.options import ReadOptions
from manifoldnn.data.readers.table import Table


def select_endpoint_columns(table: Table, options: ReadOptions) -> tuple[str, str]:
    """Returns the names of the source and target columns."""
    names = table.names
    advice = f"Name them with {format_option('source_column')} and --target-column"
    if len(names) < 2:
        raise DataError(
            f"{table.file} has one column, but an edge needs a source and a target. "
            f"If the cells have an unusual separator, set {format_option('separator')}."
        )
    source, target = (
        None if column is None else table.require_column(column, option)
        for option, column in [
            ("source_column", options.source_column),
            ("target_column", options.target_column),
        ]
    )
    if source is None or target is None:
        indices = find_named_endpoints(names)
        if indices is None and (layout := _detect_other_layout(table)):
            raise DataError(
                f"{table.file} looks like {layout}, not a list with one edge per row. Save it as "
                f"such a list. If two columns do hold the endpoints: {advice}."
            )
        if len(names) == 2 or not table.has_names:
            indices = indices or (0, 1)
        indices = indices or find_paired_endpoints(names) or find_remaining_endpoints(names)
        if indices is None:
            raise DataError(
                f"Cannot infer which columns hold the endpoints: {table.describe_columns()} "
                f"{advice}. If this is a node table, pass it with {format_option('nodes')}."
            )
        first, second = names[indices[0]], names[indices[1]]
        source = source or (second if target == first else first)
        target = target or (first if source == second else second)
    if source == target:
        raise DataError(f"{table.file}: {format_value(source)} cannot be both endpoints. {advice}.")
    return source, target


def _detect_other_layout(table: Table) -> str | None:
    """Recognizes the other tabular forms of a graph, which would be misread as an edge list."""
    rows, width = table.sample, len(table.names)
    if not rows or width < 3:
        return None
    if len(rows) == 2 and width > 4 and not table.has_names:
        return "an edge_index with one edge per column"
    if _is_matrix(table):
        return "an adjacency matrix"
    if not table.has_names and _has_relation_in_second_column(rows):
        return "triples with the relation in the middle"
    return None


def _is_matrix(table: Table) -> bool:
    names, rows, width = table.names, table.sample, len(table.names)
    if width > 20 and not table.has_names:
        return True
    header, body = (names, rows) if table.has_names else (rows[0], rows[1:])
    row_labels = [row[0] for row in body]
    if len(body) >= 3 and row_labels == header[1 : len(body) + 1]:
        return True
    if not all(is_number(cell) or not cell for row in rows[:20] for cell in row[1:50]):
        return False
    has_row_labels = not any(map(is_number, row_labels)) and len(set(row_labels)) == len(body)
    if table.has_names and has_row_labels and (width > 3 or row_labels == names[1:]):
        return names[0] == "unnamed 1" or width > 6 or row_labels == names[1:]
    is_binary = all(cell in ("0", "1", "0.0", "1.0") for row in rows for cell in row[1:50])
    if is_binary and width > 6:
        return True
    if width - len(rows) not in (0, 1) or len(rows) < 2:
        return False
    square = np.array([[parse_number(c, ".") for c in row[-len(rows) :]] for row in rows], float)
    has_zero_diagonal = len(rows) == width and not square.diagonal().any()
    is_symmetric = len(rows) > 2 and bool((square == square.T).all())
    return is_binary or width > 6 or has_zero_diagonal or is_symmetric


def _has_relation_in_second_column(rows: list[list[str]]) -> bool:
    first, second, third = ({row[index] for row in rows} for index in range(3))
    if not second.isdisjoint(first | third):
        return False
    if any(map(is_number, second)):
        return bool(first & third) and not all(map(is_number, third))
    if all(map(str.isdecimal, first | third)):
        return len(second) < len(third) or len(second) == len(third) == len(rows)
    return bool(first & third) or (len(second) < len(third) and not any(map(is_number, third)))
