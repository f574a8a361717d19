"""Converts raw node or edge features to a float32 matrix, with parameters fitted on some rows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_numeric_dtype
from pydantic import BaseModel, Field, FiniteFloat, JsonValue
from torch import Tensor

from manifoldnn.data.columns.parsing import (
    BOOLEANS,
    casefold_name,
    get_category_key,
    get_value_key,
)
from manifoldnn.data.errors import DataError, format_list, format_value
from manifoldnn.data.graph import Graph
from manifoldnn.data.scaling import fit_scaling, scale_rows

Rows = Tensor | np.ndarray | Sequence[int] | None

MAX_CATEGORIES = 256


class _RawFeatures:
    """The features of a graph's nodes or edges, as a tensor or as a table."""

    def __init__(self, graph: Graph, item: Literal["node", "edge"]) -> None:
        self.graph, self.item, is_node = graph, item, item == "node"
        self.row_count = graph.num_nodes if is_node else graph.data.edge_index.size(1)
        self.tensor: Tensor | None = graph.data.x if is_node else graph.data.edge_attr
        self.table = graph.table if is_node else graph.edge_table
        self.unused = graph.unused if is_node else None

    def get_indices(self, rows: Rows) -> np.ndarray:
        if rows is None:
            return np.arange(self.row_count)
        indices = np.asarray(rows.cpu() if isinstance(rows, Tensor) else rows)
        if indices.dtype == bool:
            if indices.shape != (self.row_count,):
                raise DataError(
                    f"The mask has shape {indices.shape}, for {self.row_count} {self.item}s."
                )
            return np.flatnonzero(indices)
        is_integer = indices.dtype.kind in "iu" or indices.size == 0
        if (
            not is_integer
            or indices.ndim != 1
            or ((indices < 0) | (indices >= self.row_count)).any()
        ):
            raise DataError(
                f"rows must be a mask, or a 1-D sequence of {self.item} indices from 0 to "
                f"{self.row_count - 1}."
            )
        return indices.astype(np.int64)

    def get_tensor(self, width: int) -> Tensor:
        name = "data.x" if self.item == "node" else "data.edge_attr"
        if self.table is None and self.tensor is not None and self.tensor.size(1) == width:
            if len(self.tensor) != self.row_count:
                raise DataError(
                    f"{name} has {len(self.tensor)} rows, for {self.row_count} {self.item}s."
                )
            return self.tensor
        actual = "a table" if self.table is not None else 0
        raise DataError(
            f"The model expects {name} with {width} columns, but {self.graph.name} has "
            f"{actual if self.tensor is None else self.tensor.size(1)}. Provide the features of "
            "training."
        )

    def get_columns(self, names: list[str]) -> pd.DataFrame:
        tables = [table for table in (self.table, self.unused) if table is not None]
        table = pd.concat(tables, axis=1) if tables else pd.DataFrame()
        present = table.columns.tolist()
        names_by_key = {casefold_name(name): name for name in present} | {n: n for n in present}
        matches = [
            names_by_key.get(name) or names_by_key.get(casefold_name(name)) for name in names
        ]
        if missing := [name for name, match in zip(names, matches, strict=True) if match is None]:
            raise DataError(
                f"{self.graph.name} lacks the feature column{'s' * (len(missing) > 1)} "
                f"{format_list(missing)}, which the model was trained on. Provide the "
                f"{self.item} columns of training."
            )
        return table[matches].set_axis(names, axis=1)

    def parse_numbers(self, table: pd.DataFrame, indices: np.ndarray) -> pd.DataFrame:
        """Converts the columns that were numeric in training, and rejects an empty one."""
        for name in [name for name, dtype in table.dtypes.items() if not is_numeric_dtype(dtype)]:
            cells = table[name].astype(object)
            booleans = cells.map(lambda cell: BOOLEANS.get(casefold_name(str(cell))))
            numbers = pd.to_numeric(cells, errors="coerce").fillna(booleans.astype(float))
            if len(invalid := np.flatnonzero(numbers.isna() & cells.notna())):
                row = int(invalid[0])
                item = format_value(self.graph.ids[row]) if self.item == "node" else row
                raise DataError(
                    f"{self.graph.name}: column {format_value(name)} held numbers in training, but "
                    f"{self.item} {item} has {format_value(cells.iloc[row])}. Enter a number, or "
                    "clear the cell."
                )
            table = table.assign(**{name: numbers})
        # Only a column that is empty in the first requested row is scanned in full.
        for name in table.columns[table.iloc[indices[:1]].isna().all().to_numpy()]:
            if table[name].isna().all():
                raise self.make_mismatch_error(name, "is empty")
        return table

    def make_mismatch_error(self, name: object, problem: str) -> DataError:
        return DataError(
            f"{self.graph.name}: the feature column {format_value(name)} {problem}, so the model "
            "cannot use it. Provide values as in training, or train without the column."
        )


@dataclass(frozen=True)
class Encoding:
    """The parameters that convert raw features to a float32 matrix.

    Numeric columns come first. They are standardized, except for sparse non-negative ones such
    as bags of words, whose zeros stay zero. A missing number becomes 0 after scaling. The
    categorical columns follow, one-hot encoded; a missing or unseen category is all zeros.

    Attributes:
        columns: The names of the numeric columns, or `None` if the features are a tensor.
        shift: The value that is subtracted from each numeric column.
        scale: The value by which each numeric column is then divided.
        categories: The categories of each categorical column.
    """

    columns: list[str] | None
    shift: list[float]
    scale: list[float]
    categories: dict[str, list[str]]

    @property
    def width(self) -> int:
        """The number of encoded columns: 0 if there are no features."""
        return len(self.shift) + sum(map(len, self.categories.values()))

    @classmethod
    def fit(cls, graph: Graph, rows: Rows = None) -> Encoding:
        """Fits scaling and categories on some nodes, and reads no other node's features.

        Args:
            graph: The training graph.
            rows: The training nodes, as indices or as a mask. By default, all nodes.
        """
        return cls._fit(_RawFeatures(graph, "node"), rows)

    @classmethod
    def fit_edges(cls, graph: Graph, rows: Rows = None) -> Encoding:
        """Like `fit`, for edge features. `rows` selects columns of `edge_index`."""
        return cls._fit(_RawFeatures(graph, "edge"), rows)

    def __call__(self, graph: Graph, rows: Rows = None) -> Tensor:
        """Encodes the node features of a graph, which need not be the one that was fitted.

        Args:
            graph: A graph with the fitted columns, in any order and letter case.
            rows: The nodes to encode, as indices or as a mask. No other row of a memory-mapped
                `data.x` is read. By default, all nodes.

        Returns:
            A float32 tensor of shape (rows, `width`), on the CPU.

        Raises:
            DataError: If a column is missing or empty, holds text where numbers were fitted, or
                holds none of the fitted categories.
        """
        return self._encode_features(_RawFeatures(graph, "node"), rows)

    def encode_edges(self, graph: Graph, rows: Rows = None) -> Tensor:
        """Like a call, for the edge features. `rows` selects columns of `edge_index`."""
        return self._encode_features(_RawFeatures(graph, "edge"), rows)

    def to_json(self) -> dict[str, JsonValue]:
        """Returns the parameters as JSON values."""
        # Pairs, because their order is the column order and a JSON writer may sort keys.
        pairs: JsonValue = [[name, [*values]] for name, values in self.categories.items()]
        return asdict(self) | {"categories": pairs}

    @classmethod
    def from_json(cls, values: Mapping[str, object]) -> Encoding:
        """Rebuilds an encoding from the result of `to_json`.

        Raises:
            DataError: If the values do not describe an encoding.
        """
        message = "The saved feature encoding is damaged. Restore the file, or train again."
        try:
            saved = _SavedEncoding.model_validate(values)
        except ValueError as error:
            raise DataError(message) from error
        width = len(saved.shift if saved.columns is None else saved.columns)
        if not len(saved.shift) == len(saved.scale) == width:
            raise DataError(message)
        return cls(saved.columns, saved.shift, saved.scale, dict(saved.categories))

    @classmethod
    def _fit(cls, features: _RawFeatures, rows: Rows) -> Encoding:
        indices, table = features.get_indices(rows), features.table
        if table is None and (features.tensor is None or features.tensor.size(1) == 0):
            return cls([], [], [], {})
        if len(indices) == 0:
            raise DataError(f"An encoding needs a training {features.item}, but rows is empty.")
        if table is None:
            return cls(None, *fit_scaling(features.tensor, indices, features.item), {})
        table = table.loc[:, table.notna().to_numpy()[indices].any(0)]
        columns = [name for name, dtype in table.dtypes.items() if is_numeric_dtype(dtype)]
        categories = {
            name: _select_categories(table[name].iloc[indices])
            for name in table.columns.drop(columns)
        }
        return cls(columns, *fit_scaling(table[columns], indices, features.item), categories)

    def _encode_features(self, features: _RawFeatures, rows: Rows) -> Tensor:
        indices, offset = features.get_indices(rows), len(self.shift)
        # NumPy requests huge pages for a large array, which avoids most page faults.
        encoded = np.empty((len(indices), self.width), np.float32)
        if encoded.size == 0:
            return torch.from_numpy(encoded)
        if self.columns is None:
            numbers = features.get_tensor(self.width)
        else:
            table = features.get_columns([*self.columns, *self.categories])
            numbers = features.parse_numbers(table[self.columns], indices)
        shift, scale = np.array([self.shift, self.scale], np.float64)
        scale_rows(numbers, indices, features.item, shift, scale, encoded)
        encoded[:, offset:] = 0
        for name, categories in self.categories.items():
            column = table[name].astype("category")
            category_indices = _match_categories(column.cat.categories, categories)
            if categories and (category_indices < 0).all():
                problem = f"has none of the values of training ({format_list(categories, 4)})"
                raise features.make_mismatch_error(name, problem)
            codes = np.append(category_indices, -1)[column.array.codes[indices]]
            matched = np.flatnonzero(codes >= 0)
            encoded[matched, offset + codes[matched]] = 1
            offset += len(categories)
        return torch.from_numpy(encoded)


class _SavedEncoding(BaseModel):
    columns: list[str] | None
    shift: list[FiniteFloat]
    scale: list[Annotated[FiniteFloat, Field(gt=0)]]
    categories: list[tuple[str, list[str]]]


def _select_categories(column: pd.Series) -> list[str]:
    """Returns the keys of the `MAX_CATEGORIES` most frequent categories, sorted."""
    counts = column.value_counts().loc[lambda counts: counts > 0]
    counts = counts.groupby([get_category_key(str(value)) for value in counts.index]).sum()
    return sorted(counts.sort_values(ascending=False, kind="stable").index[:MAX_CATEGORIES])


def _match_categories(values: pd.Index, categories: list[str]) -> np.ndarray:
    """Returns the index of each value in `categories`, or -1.

    A value with no exact match matches an equal number or boolean: `1` matches `01` or `true`.
    """
    exact = {category: index for index, category in enumerate(categories)}
    equivalent = {get_value_key(category): index for category, index in reversed(exact.items())}
    keys = (get_category_key(str(value)) for value in values)
    return np.array(
        [exact[key] if key in exact else equivalent.get(get_value_key(key), -1) for key in keys],
        np.int64,
    )
