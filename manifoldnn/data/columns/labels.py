"""Converts label columns to targets, and infers whether they are classes, numbers or sets."""

import re
from collections import Counter, defaultdict

import numpy as np
import pandas as pd

from manifoldnn.data.columns.parsing import (
    BOOLEANS,
    casefold_name,
    find_missing_markers,
    get_category_key,
    is_missing_number,
    is_number,
    parse_number,
    strip_non_alphanumeric,
)
from manifoldnn.data.errors import DataError, format_list, format_option, format_value
from manifoldnn.data.options import Column, TargetType
from manifoldnn.data.readers.table import Table, factorize_columns
from manifoldnn.data.targets import MAX_CLASSES, MAX_INFERRED_CLASSES, Targets, convert_targets

MAX_MULTILABEL_CELLS = 500_000_000

_CLASS_NAME = re.compile(r".*(?:class|category|community|cluster|group|type|code|id)")
_MEASUREMENT_NAME = re.compile(
    r"(?:.*[\W_])?(?:age|price|cost|count|amount|income|salary|revenue|sales|quantity|duration"
    r"|height|length|distance|temperature|population)s?|(?:num|n)_.*"
)
_LABEL_SEPARATOR = re.compile(r"[|;,]")


def split_label_option(label: Column | tuple[Column, ...], table: Table | None) -> list[Column]:
    """Returns the columns in a label option. `"a,b"` is two, unless a column has that name."""
    if isinstance(label, tuple):
        return list(label)
    if isinstance(label, int) or (table is not None and table.find_column(label)):
        return [label]
    return [name.strip() for name in label.split(",")]


def is_mostly_distinct(distinct_count: int, row_count: int) -> bool:
    """Returns whether a column has too many values to hold classes or categories."""
    return distinct_count == row_count > 2 or distinct_count > max(20, row_count / 2)


def is_title_column(column: pd.Series, target_type: TargetType | None) -> bool:
    """Returns whether a column named `label` holds the titles of nodes, as Gephi's does."""
    cells = column.cat.categories
    count = len(cells) if len(cells) > 20 else len(set(map(get_category_key, cells)))
    # One labeled node per class, among many nodes, is a seed set for semi-supervised learning.
    is_seed_set = count <= 20 and 2 * count <= len(column)
    if count <= MAX_CLASSES and (is_seed_set or not is_mostly_distinct(count, column.count())):
        return False
    sample = [cell for cell in cells[:1000] if not is_missing_number(cell)]
    if all(map(is_number, sample)):
        is_integer = all(get_category_key(cell).lstrip("-").isdecimal() for cell in sample)
        return is_integer and target_type != "regression"
    return target_type != "multilabel" and not ("|" in "".join(sample) and _are_label_sets(sample))


def read_targets(table: Table, frame: pd.DataFrame, target_type: TargetType | None) -> Targets:
    """Reads the text columns of `frame` as the targets of each row."""
    if frame.shape[1] > 1:
        values = np.column_stack([_read_numbers(table, column) for _, column in frame.items()])
        is_binary = np.isin(values[~np.isnan(values)], (0, 1)).all()
        inferred: TargetType = "multilabel" if is_binary else "regression"
        return convert_targets(Targets("regression", values, list(frame)), target_type or inferred)
    column = frame.iloc[:, 0]
    if target_type is None:
        target_type = _infer_target_type(table, column)
        if target_type != "class":
            table.add_note(
                f"column {format_value(column.name)} is read as {target_type} targets. "
                f"{format_option('target_type')} overrides that."
            )
    if target_type == "regression":
        return Targets(target_type, _read_numbers(table, column)[:, None], [str(column.name)])
    return (_read_classes if target_type == "class" else _read_label_sets)(table, column)


def read_signs(table: Table, column: pd.Series) -> Targets:
    """Reads the sign of each number as its class. A missing value is unlabeled."""
    signs = np.sign(table.parse_numbers(column, "Correct it, or clear the cell."))
    names = ["negative", "zero", "positive"] if (signs == 0).any() else ["negative", "positive"]
    labels = np.select([signs < 0, signs == 0, signs > 0], [0, 1, len(names) - 1], -1)
    return Targets("class", labels.astype(np.int64), names)


def _find_unlabeled_markers(cells: list[str]) -> set[str]:
    markers = {cell for cell in cells if cell.lower() in ("unlabeled", "unlabelled")}
    return markers | find_missing_markers(set(cells) - markers)


def _infer_target_type(table: Table, column: pd.Series) -> TargetType:
    codes, cells = factorize_columns(column)
    markers = _find_unlabeled_markers(cells)
    row_count = int(np.array([cell not in markers for cell in cells])[codes].sum())
    cells = list(dict.fromkeys(cell for cell in cells if cell not in markers))
    sample = cells[:: 1 + len(cells) // 1000]
    text = [cell for cell in sample if not is_number(cell) and not is_missing_number(cell)]
    is_numeric = not text and any(map(is_number, sample))
    if not is_numeric and _are_label_sets(sample):
        return "multilabel"
    # Among mostly numbers, `_infer_numeric_type` reports the row of the first that is not one.
    if is_numeric or (len(cells) > MAX_INFERRED_CLASSES and 4 * len(text) < len(sample)):
        return _infer_numeric_type(table, column, cells, row_count)
    if len(cells) > MAX_INFERRED_CLASSES and is_mostly_distinct(len(cells), row_count):
        raise DataError(
            f"{table.file}, column {format_value(column.name)}: {len(cells):,} distinct values in "
            f"{row_count:,} {table.row_noun}s are titles, not classes. Choose another column, or "
            f"set {format_option('target_type')}."
        )
    return "class"


def _infer_numeric_type(
    table: Table, column: pd.Series, cells: list[str], row_count: int
) -> TargetType:
    name = str(column.name)
    column_key = strip_non_alphanumeric(name)
    has_few_values = len(cells) <= MAX_INFERRED_CLASSES
    if has_few_values and not all(map(is_number, cells)):
        return "class"
    if any(re.fullmatch(r"0\d+", cell) for cell in cells[:1000]):
        return "class"
    numbers = _read_numbers(table, column)
    values = np.unique(numbers[~np.isnan(numbers)])
    # `1.1` beside `1.10` shows that the spelling matters.
    if has_few_values and len(values) < len(set(map(get_category_key, cells))):
        return "class"
    is_class_name = _CLASS_NAME.fullmatch(column_key) is not None
    if _MEASUREMENT_NAME.fullmatch(casefold_name(name)) and len(values) > 2:
        return "regression"
    if (values % 1).any():
        is_repeated_label = column_key.startswith("label") and 2 * len(values) <= row_count
        return "class" if has_few_values and (is_class_name or is_repeated_label) else "regression"
    if len(values) > 10 and 2 * len(values) > row_count and not is_class_name:
        return "regression"
    if len(values) <= MAX_INFERRED_CLASSES or is_class_name:
        return "class"
    is_index_range = -1 <= values[0] <= 1 and 2 * len(values) > values[-1]
    if is_index_range == column_key.startswith("label"):
        return "class" if is_index_range else "regression"
    raise DataError(
        f"{table.file}, column {format_value(name)}: {len(values):,} integers from "
        f"{values[0]:g} to {values[-1]:g} could be classes or measurements. Set "
        f"{format_option('target_type')} to class or regression."
    )


def _read_numbers(table: Table, column: pd.Series) -> np.ndarray:
    if len(column.cat.categories) <= 10:
        codes, names = factorize_columns(column)
        if all(name.lower() in BOOLEANS or is_missing_number(name) for name in names):
            return np.array([BOOLEANS.get(name.lower()) for name in names], np.float64)[codes]
    advice = f"Correct it, clear the cell, or change {format_option('target_type')}."
    return table.parse_numbers(column, advice)


def _read_classes(table: Table, column: pd.Series) -> Targets:
    if (count := len(column.cat.categories)) > MAX_CLASSES:
        raise DataError(
            f"{table.file}, column {format_value(column.name)}: {count:,} distinct values exceed "
            f"the limit of {MAX_CLASSES:,} classes. Choose another column, or group the values."
        )
    codes, cells = factorize_columns(column)
    markers = _find_unlabeled_markers(cells)
    keys = [None if cell in markers else get_category_key(cell) for cell in cells]
    counts = np.bincount(codes, minlength=len(cells)).tolist()
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for key, cell, count in zip(keys, cells, counts, strict=True):
        if key is not None:
            spellings[key][cell] += count
    values = {key: parse_number(key, table.decimal or ".") for key in spellings}
    is_numeric = None not in values.values()
    order = sorted(spellings, key=lambda key: (values[key] if is_numeric else 0, key))
    prefix = f"in column {format_value(column.name)},"
    if order[:4] == ["-1", "0", "1", "2"]:
        markers.add(order.pop(0))
    elif order == ["-1", "0", "1"]:
        table.add_note(f"{prefix} -1 is a class. If it means unlabeled, clear those cells.")
    if markers - {""}:
        table.add_note(f"{prefix} {format_list(sorted(markers - {''}))} means unlabeled.")
    if merged := [variants for variants in spellings.values() if len(variants) > 1]:
        table.add_note(f"{prefix} {format_list(merged[0])} are one class.")
    indices: dict[str | None, int] = {key: index for index, key in enumerate(order)}
    labels = np.array([indices.get(key, -1) for key in keys], np.int64)
    names = [spellings[key].most_common(1)[0][0] for key in order]
    return Targets(
        "class", labels[codes], [n.removesuffix(".0") if is_numeric else n for n in names]
    )


def _split_label_set(cell: str) -> list[str]:
    """Splits `a|b`, `a; b` or `['a', 'b']`. The first separator of `|`, `;` and `,` applies."""
    cell = cell[1:-1] if cell[:1] + cell[-1:] in ("[]", "{}") else cell
    # The comma in `1,000-2,000` separates thousands, not labels.
    parts = next((cell.split(separator) for separator in "|;" if separator in cell), None)
    parts = parts or re.split(r"(?<!\d),|,(?!000)", cell)
    return [label for part in parts if (label := part.strip(" '\""))]


def _are_label_sets(cells: list[str]) -> bool:
    """Whether some label occurs at two positions, or alone and in a list, unlike `Lyon, France`."""
    if cells and all(cell[:1] + cell[-1:] == "[]" for cell in cells):
        return any("," in cell for cell in cells)
    if not any(map(_LABEL_SEPARATOR.search, cells)):
        return False
    positions = defaultdict(set)
    for labels in map(_split_label_set, cells):
        for index, label in enumerate(labels):
            positions[label].add(index if len(labels) > 1 else -1)
    return any(len(indices) > 1 for indices in positions.values())


def _read_label_sets(table: Table, column: pd.Series) -> Targets:
    codes, cells = factorize_columns(column)
    markers = _find_unlabeled_markers(cells)
    sets = [[] if cell in markers else _split_label_set(cell) for cell in cells]
    spellings = Counter(label for labels in sets for label in labels)
    names = {get_category_key(label): label for label, _ in reversed(spellings.most_common())}
    if len(names) * len(codes) > MAX_MULTILABEL_CELLS:
        raise DataError(
            f"{table.file}, column {format_value(column.name)}: {len(names):,} labels in "
            f"{len(codes):,} {table.row_noun}s exceed the limit of {MAX_MULTILABEL_CELLS:,} cells. "
            "Remove the rare labels."
        )
    indices = {key: index for index, key in enumerate(sorted(names))}
    values = np.zeros((len(cells), len(names)), np.float32)
    for row, (cell, labels) in enumerate(zip(cells, sets, strict=True)):
        values[row, [indices[get_category_key(label)] for label in labels]] = 1
        if cell in markers:
            values[row] = np.nan
    return Targets("multilabel", values[codes], [names[key] for key in indices])
