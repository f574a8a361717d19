"""Reads a node table: ids, targets, features, the split and timestamps."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from manifoldnn.data.columns.features import select_node_features
from manifoldnn.data.columns.labels import is_title_column, read_targets, split_label_option
from manifoldnn.data.columns.names import ID_LIKE, ID_NAMES, LABEL_NAMES
from manifoldnn.data.columns.node_ids import IdColumns, get_similarity_key
from manifoldnn.data.columns.splits import (
    find_possible_split_columns,
    find_split_columns,
    find_time_columns,
    read_split,
    read_times,
)
from manifoldnn.data.errors import DataError, format_list, format_option, format_value
from manifoldnn.data.options import ReadOptions
from manifoldnn.data.readers.table import Table
from manifoldnn.data.targets import Targets


@dataclass
class NodeColumns:
    """The content of a node table, with one entry per row.

    Attributes:
        table: The table that was read.
        ids: The node ids.
        id_column: The id column as it was fetched, indexed by row number.
        features: The feature columns.
        unused: The columns that were excluded from the features automatically.
        label_columns: The names of the columns of `targets`.
        targets: The targets, if there is a label column.
        split: Each row's index in `SPLIT_NAMES` or -1, if the table defines a split.
        times: The timestamps, if the table has the time column.
        is_target_side: The values of NetworkX's `bipartite` attribute, if the table has it.
    """

    table: Table
    ids: pd.Index
    id_column: pd.Series
    features: pd.DataFrame
    unused: pd.DataFrame
    label_columns: list[str]
    targets: Targets | None
    split: np.ndarray | None
    times: np.ndarray | None
    is_target_side: np.ndarray | None

    def suggest_fix(self, unknown_id: str) -> str:
        """Returns advice for an id that is not in the table, based on the probable cause."""
        key, option = get_similarity_key(unknown_id), format_option("id_column")
        if similar := next((name for name in self.ids if get_similarity_key(name) == key), None):
            return f"It has {format_value(similar)}; spell the id identically in both files."
        for name, column in [*self.unused.items(), *self.features.items()]:
            if not is_numeric_dtype(column) and unknown_id in column.cat.categories:
                return f"Column {format_value(name)} has it; select that with {option}."
        return f"Add the node, delete the edge, or select the ids with {option}."


def read_node_table(table: Table, options: ReadOptions) -> NodeColumns:
    """Assigns each column its role, and reads it."""
    id_name = _select_id_column(table, options)
    required = table.require_columns(options.features, "features")
    categorical = table.require_columns(options.categorical, "categorical")
    ignored = set(table.require_columns(options.ignore, "ignore"))
    labels = []
    if options.label is not None:
        labels = table.require_columns(split_label_option(options.label, table), "label")
    if id_name in labels or not {id_name, *labels}.isdisjoint(required + categorical):
        raise DataError(
            f"{table.file}: the ids ({format_value(id_name)}), the label and the features must be "
            f"different columns. Change {format_option('label')}, --id-column or --features."
        )
    assigned = {id_name, *labels, *required, *categorical, *ignored}
    conventional = [table.find_conventional_column([name]) for name in LABEL_NAMES]
    candidates = labels or [name for name in conventional if name and name not in assigned]
    split_columns = [name for name in find_split_columns(table, options) if name not in assigned]
    time_columns = find_time_columns(table, options)

    text = [id_name, *candidates, *split_columns, *(c for c in categorical if c not in ignored)]
    optional = table.names
    if options.features is not None:
        optional = [*required, *find_possible_split_columns(table, options)]
    skipped = {*text, *ignored.difference(time_columns)}
    numeric = [name for name in dict.fromkeys([*optional, *time_columns]) if name not in skipped]
    frame = table.fetch_columns(list(dict.fromkeys(text)), numeric)
    if frame.empty:
        raise DataError(f"{table.file} has no nodes. Check that it was saved completely.")
    id_column = frame[id_name]
    ids = _parse_unique_ids(table, id_column)

    if not labels:
        labels = [n for n in candidates if not is_title_column(frame[n], options.target_type)][:1]
    targets = read_targets(table, frame[labels], options.target_type) if labels else None
    unassigned = frame.drop(columns=[name for name in {*assigned, *labels} if name in frame])
    split, split_columns = read_split(table, unassigned, options)
    is_labeled = targets.is_labeled if targets else False
    times = read_times(table, frame[time_columns[0]], is_labeled) if time_columns else None
    is_target_side = _read_sides(unassigned) if options.bipartite is not False else None

    roles = {id_name, *labels, *split_columns, *time_columns}
    roles |= set() if is_target_side is None else {"bipartite"}
    if options.features is not None:
        roles |= {*numeric, *candidates}
    frame = frame.drop(columns=[name for name in roles.difference(required) if name in frame])
    features, unused = select_node_features(
        table, frame, ids.to_numpy(), targets, set(required), set(categorical)
    )
    unused = pd.concat([unused, unassigned[split_columns].reset_index(drop=True)], axis=1)
    text_features = [name for name, column in features.items() if not is_numeric_dtype(column)]
    if not labels and text_features:
        option = format_option("label")
        table.add_note(f"no column is the label. {option} could name {format_list(text_features)}.")
    return NodeColumns(
        table, ids, id_column, features, unused, labels, targets, split, times, is_target_side
    )


def _select_id_column(table: Table, options: ReadOptions) -> str:
    if options.id_column is not None:
        return table.require_column(options.id_column, "id_column")
    first = table.names[0]
    if ID_LIKE.fullmatch(first) and not table.find_conventional_column(ID_NAMES[:2]):
        return first
    return table.find_conventional_column(ID_NAMES) or first


def _parse_unique_ids(table: Table, column: pd.Series) -> pd.Index:
    columns = IdColumns.factorize(table, column)
    columns.reject_missing(np.isin(columns.codes, columns.find_missing(among_text=False)))
    ids = pd.Index(np.array(columns.get_canonical_ids([]), object)[columns.codes[0]], dtype=object)
    if (is_repeat := ids.duplicated()).any():
        name = ids[is_repeat.argmax()]
        first_row = column.index[(ids == name).argmax()]
        raise table.make_error(
            column,
            is_repeat,
            f"the id {format_value(name)} repeats {table.row_noun} {first_row}. Give each node one "
            f"row, or select the ids with {format_option('id_column')}.",
        )
    return ids


def _read_sides(frame: pd.DataFrame) -> np.ndarray | None:
    column = frame.get("bipartite")
    if column is None or not is_numeric_dtype(column) or set(column.unique()) != {0, 1}:
        return None
    return column.to_numpy() == 1
