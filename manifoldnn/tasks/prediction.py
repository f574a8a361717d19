"""The columns of prediction tables: ids, predictions, true labels and split."""

from collections.abc import Iterable, Sized
from contextlib import suppress

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from manifoldnn.data import DataError, Graph
from manifoldnn.tasks.definitions.splits import PARTS

type Pairs = Graph | Tensor | Iterable[tuple[object, object]]
type Columns = dict[str, np.ndarray]

_LABEL_SEPARATOR = "|"


def check_finite(outputs: Tensor) -> Tensor:
    """Returns `outputs`, or raises `FloatingPointError` if it contains NaN or infinity."""
    if not outputs.sum().isfinite() and (count := int((~outputs.isfinite()).any(-1).sum())):
        raise FloatingPointError(
            f"The network overflowed: {count:,} of {len(outputs):,} output rows contain NaN or "
            "infinity. Check the features and edge weights for extreme values."
        )
    return outputs


def resolve_pairs(graph: Graph, pairs: Pairs) -> Tensor:
    """Converts pairs of ids, or another graph's edges, to node indices `(2, P)` of `graph`."""
    if isinstance(pairs, Tensor):
        is_integer = not pairs.is_floating_point() and pairs.dtype != torch.bool
        is_index = is_integer and pairs.dim() == 2 and len(pairs) == 2
        if not is_index or ((pairs < 0) | (pairs >= graph.num_nodes)).any():
            raise ValueError(
                f"A tensor of pairs must have shape (2, P) and contain node indices below "
                f"{graph.num_nodes}."
            )
        return pairs.long().cpu()
    if isinstance(pairs, Graph):
        pairs = pairs.ids[pairs.data.edge_index.numpy(force=True)[:, select_edges(pairs)].T]
    pairs = list(pairs)
    for pair in pairs:
        # An id of two characters would otherwise be unpacked as a pair.
        if isinstance(pair, str) or not isinstance(pair, Sized) or len(pair) != 2:
            raise ValueError(
                f"pairs must be a list of (source, target) ids, but contains {repr(pair)[:80]}."
            )
    sources = graph.find_nodes([source for source, _ in pairs], "source")
    targets = graph.find_nodes([target for _, target in pairs], "target")
    return torch.from_numpy(np.stack([sources, targets]))


def select_edges(graph: Graph) -> np.ndarray:
    """Returns the `edge_index` columns of all edges, with one per undirected edge."""
    source, target = graph.data.edge_index.numpy(force=True)
    return np.flatnonzero((source <= target) | graph.directed)


def find_edges(
    graph: Graph, pairs: Tensor, *, symmetric: bool, mask: np.ndarray | None = None
) -> np.ndarray:
    """Returns for each pair `(2, P)` the first `edge_index` column in `mask` that joins it, or -1.

    If `symmetric`, an edge in either direction matches.
    """

    def encode_pairs(endpoints: np.ndarray) -> np.ndarray:
        source, target = np.sort(endpoints, axis=0) if symmetric else endpoints
        return source * graph.num_nodes + target

    columns = np.arange(graph.data.edge_index.size(1)) if mask is None else np.flatnonzero(mask)
    edge_keys = encode_pairs(graph.data.edge_index.numpy(force=True)[:, columns])
    edge_keys, first_indices = np.unique(edge_keys, return_index=True)
    return np.append(columns[first_indices], -1)[
        pd.Index(edge_keys).get_indexer(encode_pairs(pairs.numpy()))
    ]


def get_pair_columns(graph: Graph, pairs: Tensor) -> Columns:
    """Returns the ids of pairs `(2, P)`."""
    source, target = pairs.numpy(force=True)
    return {"source": graph.ids[source], "target": graph.ids[target]}


def get_prediction_columns(values: np.ndarray, names: list[str], target_type: str) -> Columns:
    """Returns `predicted` and each `p_<name>`, from probabilities or regression values `(B, C)`."""
    if target_type == "regression":
        return _get_regression_columns("predicted", values, names)
    if target_type == "multilabel":
        predicted = _join_labels(values > 0.5, names)
    else:
        predicted = np.array(names, dtype=object)[values.argmax(1)]
    probabilities = {f"p_{name}": column for name, column in zip(names, values.T, strict=True)}
    return {"predicted": predicted} | probabilities


def get_label_columns(graph: Graph, rows: np.ndarray, target_type: str, *, edges: bool) -> Columns:
    """Returns `label` for rows of `y` or `edge_y`, if `graph` has labels of `target_type`.

    The row -1 has a missing label.
    """
    if (graph.edge_target_type if edges else graph.target_type) != target_type:
        with suppress(DataError):
            graph = graph.with_target_type(target_type, edges=edges)  # type: ignore[arg-type]
            return get_label_columns(graph, rows, target_type, edges=edges)
        return {}
    names = graph.edge_classes if edges else graph.classes
    labels = graph.data["edge_y" if edges else "y"].numpy(force=True)[rows]
    labels[rows < 0] = -1 if target_type == "class" else np.nan
    if target_type == "class":
        return {"label": np.array([*names, None], dtype=object)[labels]}
    if target_type == "regression":
        return _get_regression_columns("label", labels, names)
    joined = _join_labels(labels == 1, names)
    joined[np.isnan(labels).all(1)] = None
    return {"label": joined}


def get_split_column(part_codes: np.ndarray | None, rows: np.ndarray) -> Columns:
    """Returns `split` for rows of `part_codes`, if those are known. The row -1 is in no part."""
    if part_codes is None:
        return {}
    return {"split": np.array([*PARTS, None], dtype=object)[np.append(part_codes, -1)[rows]]}


def _get_regression_columns(prefix: str, values: np.ndarray, names: list[str]) -> Columns:
    if len(names) == 1:
        return {prefix: values[:, 0]}
    return {f"{prefix}_{name}": column for name, column in zip(names, values.T, strict=True)}


def _join_labels(is_present: np.ndarray, names: list[str]) -> np.ndarray:
    all_names = np.array(names, dtype=object)
    return np.array([_LABEL_SEPARATOR.join(all_names[row]) for row in is_present], dtype=object)
