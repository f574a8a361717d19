"""Prediction targets as arrays: classes, real values, or sets of labels."""

from dataclasses import dataclass

import numpy as np

from manifoldnn.data.errors import DataError, format_list, format_option
from manifoldnn.data.options import TargetType

MAX_CLASSES = 100_000
MAX_INFERRED_CLASSES = 20
"""Above this many distinct values, integers need more evidence to be read as classes."""


@dataclass(frozen=True)
class Targets:
    """The targets of `n` nodes, edges or graphs.

    Attributes:
        type: How `values` is interpreted.
        values: For classes, int64 `(n,)` with -1 for unlabeled. Otherwise floats
            `(n, len(names))` with NaN for missing.
        names: The name of each class, regression output or label.
    """

    type: TargetType
    values: np.ndarray
    names: list[str]

    @property
    def is_labeled(self) -> np.ndarray:
        """A mask `(n,)` of the items that have a target."""
        return self.values >= 0 if self.type == "class" else ~np.isnan(self.values).all(1)


def infer_targets(values: np.ndarray, name: str, target_type: TargetType | None) -> Targets:
    """Interprets an array `(n,)` or `(n, T)` by its dtype and shape, as PyG's conventions do.

    Args:
        values: The targets.
        name: The attribute's name, for messages and for regression outputs.
        target_type: The type to use instead of the inferred one.
    """
    if values.ndim == 2 and values.shape[1] > 1:
        values = values.astype(np.float32)
        targets = Targets("regression", values, [str(i) for i in range(values.shape[1])])
        if target_type is None and _is_binary(values):
            target_type = "class" if _is_one_hot(values) else "multilabel"
        return convert_targets(targets, target_type or "regression")
    values = values.reshape(-1)
    if (target_type or _infer_vector_type(values)) != "class":
        targets = Targets("regression", values.astype(np.float32)[:, None], [name])
        return convert_targets(targets, target_type or "regression")
    indices = np.nan_to_num(values, nan=-1) if values.dtype.kind == "f" else values
    low, high = (float(indices.min()), float(indices.max())) if len(indices) else (-1, -1)
    if low < -1 or high >= MAX_CLASSES or (indices.dtype.kind == "f" and (indices % 1).any()):
        raise DataError(
            f"{name} must hold class indices from 0 to {MAX_CLASSES - 1:,}, or -1 for unlabeled, "
            f"but ranges from {low:g} to {high:g}. If these are measurements, set "
            f"{format_option('target_type')} to regression."
        )
    names = [str(index) for index in range(int(high) + 1)]
    return Targets("class", indices.astype(np.int64, copy=False), names)


def convert_targets(targets: Targets, target_type: TargetType) -> Targets:
    """Reinterprets targets as another type, or raises `DataError` if their values do not fit."""
    values, names = targets.values, targets.names
    if targets.type != "class" and np.isinf(values).any():
        raise DataError("A target is infinite as float32. Use NaN for a missing value.")
    if target_type == targets.type:
        return targets
    problem = f"{format_option('target_type')} is {target_type}, but"
    if targets.type == "class" and target_type == "multilabel":
        one_hot = (values[:, None] == np.arange(len(names))).astype(np.float32)
        one_hot[values < 0] = np.nan
        return Targets(target_type, one_hot, names)
    if targets.type == "class":
        try:
            numbers = np.array([*map(float, names), np.nan], np.float32)
        except ValueError:
            raise DataError(f"{problem} the labels {format_list(names)} are not numbers.") from None
        return Targets(target_type, numbers[values][:, None], ["y"])
    if target_type == "class":
        if len(names) > 1 and not _is_one_hot(values):
            raise DataError(f"{problem} the targets have {len(names)} columns and are not one-hot.")
        if len(names) > 1:
            return Targets("class", np.where(targets.is_labeled, values.argmax(1), -1), names)
        return _enumerate_values(values[:, 0], problem)
    if target_type == "multilabel" and not _is_binary(values):
        raise DataError(f"{problem} the targets hold values other than 0, 1 and NaN.")
    return Targets(target_type, values, names)


def _infer_vector_type(values: np.ndarray) -> TargetType:
    if values.dtype.kind == "f":
        # Binary labels are stored as floats for `binary_cross_entropy`.
        return "class" if _is_binary(values) else "regression"
    distinct = np.unique(values[values >= 0])
    if len(distinct) <= MAX_INFERRED_CLASSES:
        return "class"
    is_index_range = distinct[0] <= 1 and 2 * len(distinct) > int(distinct[-1])
    return "class" if is_index_range else "regression"


def _is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1) | np.isnan(values)).all())


def _is_one_hot(values: np.ndarray) -> bool:
    return _is_binary(values) and bool(((values.sum(1) == 1) | np.isnan(values).all(1)).all())


def _enumerate_values(values: np.ndarray, problem: str) -> Targets:
    distinct = np.unique(values[~np.isnan(values)])
    if distinct[:4].tolist() == [-1, 0, 1, 2]:
        distinct = distinct[1:]
    if len(distinct) > MAX_CLASSES:
        raise DataError(f"{problem} there are {len(distinct):,} distinct values.")
    indices = np.where(np.isin(values, distinct), distinct.searchsorted(values), -1)
    return Targets("class", indices, [np.format_float_positional(v, trim="-") for v in distinct])
