"""Selects the feature columns of a table, and parses them."""

import re
from collections import defaultdict
from collections.abc import Collection

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from manifoldnn.data.columns.labels import is_mostly_distinct
from manifoldnn.data.columns.names import ID_LIKE, LABEL_NAMES
from manifoldnn.data.columns.parsing import (
    MISSING,
    casefold_name,
    get_category_key,
    is_missing_number,
    is_number,
    strip_non_alphanumeric,
)
from manifoldnn.data.errors import format_list, format_option
from manifoldnn.data.readers.table import Table, factorize_columns
from manifoldnn.data.targets import Targets

_EXCLUDED_NAMES = {
    "ids": re.compile(r"nodeid|userid|node|index|idx|row|key|unnamed\d+|indexlevel\d+"),
    "titles": re.compile(r"name|title|url"),
    "labels or titles": re.compile("|".join(LABEL_NAMES)),
    "splits": re.compile(r"split|(?:train|val|valid|test)mask"),
}
_DRAWING_NAMES = {"x", "y", "z", "r", "g", "b", "size", "color", "shape", "shapetype"}
_DATE = re.compile(
    r"(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{2,4}|\d\d?[ -][^\W\d]{3,9}[ -]\d{2,4})"
    r"(?:[T ].*)?"
)
_NUMBER_SYMBOLS = "$€£¥%()-+~<> "
_MIN_ROWS_FOR_COPY = 20  # With fewer labeled rows, a column can match the label by chance.


def parse_feature(table: Table, column: pd.Series, is_categorical: bool) -> pd.Series:
    """Returns a column as float64, or as categories if requested or if it is mostly text."""
    if is_categorical or not _is_mostly_numeric(column):
        codes, cells = factorize_columns(column)
        merged, names = pd.factorize(np.array([cell or None for cell in cells], object), sort=True)
        return pd.Series(pd.Categorical.from_codes(merged[codes], names))
    advice = (
        f"Correct it or clear the cell; or name the column in {format_option('categorical')} "
        f"or {format_option('ignore')}."
    )
    return pd.Series(table.parse_numbers(column, advice), copy=False)


def select_node_features(
    table: Table,
    frame: pd.DataFrame,
    ids: np.ndarray,
    targets: Targets | None,
    required: Collection[str],
    categorical: Collection[str],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the feature columns and the excluded ones. Those in `required` are features."""
    keys = {name: strip_non_alphanumeric(name) for name in frame}
    has_drawing = any({"x", "y", *style} <= set(keys.values()) for style in ("rgb", ["shapetype"]))
    # In a bag of words, "name" and "title" are only words.
    is_wide = len(keys) > 100
    labeled_rows = np.flatnonzero(targets.is_labeled) if targets else np.empty(0, np.int64)
    features: dict[str, pd.Series] = {}
    excluded: dict[str, list[str]] = defaultdict(list)
    for name, column in frame.items():
        reason = None
        if name not in required and name not in categorical:
            is_numeric = _is_mostly_numeric(column)
            if not (is_wide and is_numeric and np.count_nonzero(column.to_numpy() == 0) > 1):
                is_drawing = has_drawing and keys[name] in _DRAWING_NAMES
                reason = "drawing positions and colors" if is_drawing else _classify_name(name)
            reason = reason or (
                _classify_numbers(column, ids) if is_numeric else _classify_text(column)
            )
        if reason is None:
            features[name] = parse_feature(table, column, name in categorical)
            if (
                name not in required
                and targets
                and _is_target_copy(features[name], targets, labeled_rows)
            ):
                reason = "copies of the label, unless --features names them"
                del features[name]
        if reason:
            excluded[reason].append(name)
    for reason, names in excluded.items():
        table.add_note(f"excluded from the features as {reason}: {format_list(names)}.")
    unused = frame[[name for names in excluded.values() for name in names]].reset_index(drop=True)
    arrays = {name: column.values for name, column in features.items()}
    return pd.DataFrame(arrays, pd.RangeIndex(len(frame))), unused


def _is_target_copy(column: pd.Series, targets: Targets, labeled_rows: np.ndarray) -> bool:
    """Whether a feature is the target in another form: renamed, one-hot encoded or rescaled."""
    is_numeric = is_numeric_dtype(column)
    values = column.to_numpy() if is_numeric else column.array.codes
    values = values[labeled_rows]
    is_present = ~np.isnan(values) if is_numeric else values >= 0
    values, y = values[is_present], targets.values[labeled_rows[is_present]]
    if len(values) < 2 or values.min() == values.max():
        return False
    if targets.type != "class":
        if not is_numeric and len(column.cat.categories) > 2:
            return False
        return any(_is_affine_copy(values, output) for output in y.T)
    if len(values) < _MIN_ROWS_FOR_COPY:
        cells = [str(v) for v in (values if is_numeric else column.cat.categories[values])]
        names = [targets.names[index] for index in y]
        return [*map(get_category_key, cells)] == [*map(get_category_key, names)]
    # Numbering by first occurrence makes two equal partitions equal arrays.
    codes, distinct = pd.factorize(values)
    if len(distinct) != 2:
        return len(distinct) <= len(targets.names) and np.array_equal(codes, pd.factorize(y)[0])
    for is_member in (codes == 0, codes == 1):
        if np.array_equal(is_member, y == y[is_member.argmax()]):
            return (
                int(np.bincount(codes).min()) >= _MIN_ROWS_FOR_COPY / 4 or len(targets.names) == 2
            )
    return False


def _is_affine_copy(values: np.ndarray, output: np.ndarray) -> bool:
    values, output = values[~np.isnan(output)], output[~np.isnan(output)]
    if len(values) < _MIN_ROWS_FOR_COPY:
        return len(values) > 3 and np.array_equal(values, output)
    values, output = values - values.mean(), output - output.mean(dtype=np.float64)
    return bool((values @ output) ** 2 > (1 - 1e-9) * (values @ values) * (output @ output))


def _is_mostly_numeric(column: pd.Series) -> bool:
    """Whether most cells are numbers, in which case the others are errors, not categories."""
    if is_numeric_dtype(column):
        return True
    codes, cells = factorize_columns(column.dropna().iloc[:10_000].cat.remove_unused_categories())
    is_present = np.array([not is_missing_number(cell) for cell in cells], bool)[codes]
    is_numeric = np.array([is_number(cell.strip(_NUMBER_SYMBOLS)) for cell in cells], bool)[codes]
    return not is_present.any() or 2 * is_numeric.sum() > is_present.sum()


def _classify_name(name: str) -> str | None:
    """Returns the reason to exclude a column, if any, as the other `_classify` functions do."""
    if ID_LIKE.fullmatch(name):
        return "ids"
    key = strip_non_alphanumeric(name)
    reasons = (reason for reason, names in _EXCLUDED_NAMES.items() if names.fullmatch(key))
    return next(reasons, None)


def _classify_numbers(column: pd.Series, ids: np.ndarray) -> str | None:
    if not is_numeric_dtype(column):
        return "empty" if all(map(is_missing_number, factorize_columns(column)[1])) else None
    values = column.to_numpy(np.float64)
    if np.isnan(values).all():
        return "empty"
    if len(values) < 10:
        return None
    is_row_counter = values[0] in (0, 1) and (np.diff(values) == 1).all()
    equals_ids = all(f"{value:.17g}" == name for value, name in zip(values, ids, strict=True))
    return "ids" if is_row_counter or equals_ids else None


def _classify_text(column: pd.Series) -> str | None:
    frequent = column.value_counts(sort=False).nlargest(10)
    markers = frequent[[casefold_name(cell) in MISSING for cell in frequent.index]]
    cells = column.cat.categories.drop(markers.index)
    if all(_DATE.fullmatch(cell.strip()) for cell in cells):
        return "dates"
    if is_mostly_distinct(len(cells), column.count() - markers.sum()):
        return "titles"
    return "constant" if len(cells) == 1 and markers.empty and not column.hasnans else None
