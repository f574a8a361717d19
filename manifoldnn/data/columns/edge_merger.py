"""Merges the rows of an edge table that join the same nodes into one edge."""

from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from manifoldnn.data.errors import DataError, format_option
from manifoldnn.data.readers.table import Table


class EdgeMerger:
    """The distinct edges among the rows of a table, sorted by their endpoints.

    Args:
        table: The edge table, for messages and notes.
        endpoints: The node indices of each row, `(2, rows)`.
        node_count: The number of nodes.
        directed: Whether a row and its reverse are different edges.
    """

    def __init__(
        self, table: Table, endpoints: np.ndarray, node_count: int, directed: bool
    ) -> None:
        self._table = table
        source, target = endpoints
        self._is_reversed = np.zeros(len(source), bool) if directed else source > target
        self._row_keys = np.where(
            self._is_reversed, target * node_count + source, source * node_count + target
        )
        keys = np.sort(self._row_keys)
        self._edges = np.stack(np.divmod(keys[np.diff(keys, prepend=-1) > 0], node_count))
        self.edge_count: int = self._edges.shape[1]
        self._has_reverse = (self._edges[0] != self._edges[1]) & (not directed)

    @cached_property
    def _row_edges(self) -> np.ndarray:
        """The index of each row's edge."""
        return np.unique(self._row_keys, return_inverse=True)[1]

    def build_edge_index(self) -> np.ndarray:
        """Returns the edges `(2, E)`, followed by the reverses of the undirected ones."""
        return np.hstack([self._edges, self._edges[::-1].compress(self._has_reverse, 1)])

    def find_earliest_rows(self, times: np.ndarray) -> np.ndarray:
        """Returns the sorted indices of the rows in which each edge first occurs in time."""
        order = np.argsort(times, kind="stable")
        return np.sort(order[np.unique(self._row_keys[order], return_index=True)[1]])

    def sum_weights(self, column: pd.Series, weights: np.ndarray, advice: str) -> np.ndarray:
        """Adds the repeats in each direction. If both directions are listed, they must agree."""
        bins, shape = 2 * self._row_edges + self._is_reversed, (self.edge_count, 2)
        sums = np.bincount(bins, weights, 2 * self.edge_count).reshape(shape)
        counts = np.bincount(bins, minlength=2 * self.edge_count).reshape(shape)
        conflicts = counts.all(1) & ~np.isclose(sums[:, 0], sums[:, 1], rtol=1e-6, atol=0)
        if conflicts.any():
            raise self._make_conflict_error(column, int(conflicts.argmax()), "weights", advice)
        if (counts > 1).any():
            self._table.add_note("the weights of repeated edges are added.")
        return self._append_reverses(sums.max(1))

    def reduce_values(self, values: np.ndarray, reduction: Literal["min", "mean"]) -> np.ndarray:
        """Reduces each edge's values that are not NaN."""
        edges = pd.Categorical.from_codes(self._row_edges, pd.RangeIndex(self.edge_count))
        groups = pd.Series(values).groupby(edges, observed=False)
        return self._append_reverses(groups.agg(reduction).to_numpy())

    def merge_equal_values(self, column: pd.Series, values: np.ndarray, noun: str) -> np.ndarray:
        """Returns each edge's one value. Integers are missing as -1, and float rows as NaN."""
        is_integer = values.dtype.kind == "i"
        is_present = values >= 0 if is_integer else ~np.isnan(values).all(1)
        edges, values = self._row_edges[is_present], values[is_present]
        shape = (self.edge_count, *values.shape[1:])
        merged = np.full(shape, -1 if is_integer else np.nan, values.dtype)
        merged[edges] = values
        differs = ~np.isclose(merged[edges], values, rtol=0, atol=0, equal_nan=True)
        if differs.any():
            raise self._make_conflict_error(column, int(edges[np.argwhere(differs)[0, 0]]), noun)
        return self._append_reverses(merged)

    def _append_reverses(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate([values, values[self._has_reverse]])

    def _make_conflict_error(
        self, column: pd.Series, edge: int, noun: str, advice: str = ""
    ) -> DataError:
        rows = np.flatnonzero(self._row_edges == edge)
        resolution = "Keep one of them."
        if len(set(self._is_reversed[rows])) > 1:
            resolution = (
                f"If direction matters, pass {format_option('directed')}; otherwise keep one."
            )
        row_numbers = ", ".join(map(str, column.index[rows[:5]]))
        problem = f"{self._table.row_noun}s {row_numbers} give one edge different {noun}."
        return self._table.make_error(column, int(rows[-1]), f"{problem} {resolution}{advice}")
