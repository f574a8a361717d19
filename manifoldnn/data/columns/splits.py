"""Reads the columns that define a split: its names, its masks, or timestamps."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from pandas.tseries.api import guess_datetime_format

from manifoldnn.data.columns.parsing import (
    BOOLEANS,
    MISSING,
    get_category_key,
    is_missing_number,
    is_number,
    strip_non_alphanumeric,
)
from manifoldnn.data.errors import format_list, format_option
from manifoldnn.data.options import ReadOptions
from manifoldnn.data.readers.table import Table, factorize_columns

_PART_BY_NAME = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1}
_PART_BY_NAME |= {"test": 2, "testing": 2, "holdout": 2}
_NO_PART = (*MISSING, "none", "unused", "unlabeled", "unlabelled", "-")
_PART_BY_VALUE = _PART_BY_NAME | dict.fromkeys(_NO_PART, -1)
_PART_PATTERN = "|".join(_PART_BY_NAME)
_MASK_NAME = re.compile(rf"(?:is|mask)({_PART_PATTERN})|({_PART_PATTERN})(?:mask|set)")
_SPLIT_NAME = re.compile(r".*split|set|subset|partition|dataset|phase|stage|mode|fold|usage")
_INVALID = -2
_DISABLE_ADVICE = f"To ignore it, set {format_option('split_column')} to none (False)."
_MAX_NARROW_COLUMNS = 100  # In a wider table, such as a bag of words, "split" is only a word.


def find_split_columns(table: Table, options: ReadOptions) -> list[str]:
    """Returns the columns that must be fetched as text for `read_split`."""
    if options.split_column is False:
        return []
    if not _is_split_inferred(options):
        return [name] if (name := table.find_column(options.split_column or "")) else []
    return [*_find_mask_columns(table), *_find_named_columns(table, "split")]


def find_possible_split_columns(table: Table, options: ReadOptions) -> list[str]:
    """Returns the columns whose names suggest a split, if their values confirm it."""
    return _find_named_columns(table, _SPLIT_NAME.pattern) if _is_split_inferred(options) else []


def find_time_columns(table: Table, options: ReadOptions) -> list[str]:
    """Returns the time column in a list, which is empty if this table does not have it."""
    name = None if options.time_column is None else table.find_column(options.time_column)
    return [name] if name else []


def read_split(
    table: Table, frame: pd.DataFrame, options: ReadOptions
) -> tuple[np.ndarray | None, list[str]]:
    """Returns each row's index in `SPLIT_NAMES` or -1, and the columns that define it.

    Without an option or a conventional name, any text column of train, val and test is the split.
    """
    names = [name for name in find_split_columns(table, options) if name in frame]
    masks = {name: part for name, part in _find_mask_columns(table).items() if name in names}
    if not names and _is_split_inferred(options):
        names = [name for name, column in frame.items() if _is_split_column(column)][:1]
    if not names:
        return None, []
    if len(masks) == len(names):
        parts = _read_masks(table, frame, masks)
    else:
        names = [name for name in names if name not in masks][:1]
        parts = _look_up_cells(frame[names[0]], _PART_BY_VALUE)
        problem = f"a split column holds train, val or test, not {{cell}}. {_DISABLE_ADVICE}"
        table.reject_cells(frame[names[0]], parts == _INVALID, problem)
    table.add_note(f"the split is read from {format_list(names)}.")
    return parts, names


def read_times(table: Table, column: pd.Series, is_required: np.ndarray | bool) -> np.ndarray:
    """Returns float64 timestamps: numbers as written, and dates as seconds since 1970 in UTC."""
    cells = [] if is_numeric_dtype(column) else column.cat.categories[:1000]
    if all(is_number(cell) or is_missing_number(cell) for cell in cells):
        times = table.parse_numbers(column, "Correct it.")
    else:
        times = _parse_dates(table, column)
    table.reject_cells(column, np.isnan(times) & is_required, "the time is missing. Enter it.")
    return times


def _is_split_inferred(options: ReadOptions) -> bool:
    return options.split_column is None or options.split_column is True


def _find_named_columns(table: Table, pattern: str) -> list[str]:
    if len(table.names) > _MAX_NARROW_COLUMNS:
        return []
    return [name for name in table.names if re.fullmatch(pattern, strip_non_alphanumeric(name))]


def _find_mask_columns(table: Table) -> dict[str, int]:
    matches = {name: _MASK_NAME.fullmatch(strip_non_alphanumeric(name)) for name in table.names}
    masks = {name: _PART_BY_NAME[match[1] or match[2]] for name, match in matches.items() if match}
    # `is_valid` alone is an ordinary feature.
    if set(masks.values()) <= {1}:
        part_columns = _find_named_columns(table, _PART_PATTERN)
        masks = {name: _PART_BY_NAME[strip_non_alphanumeric(name)] for name in part_columns}
        return masks if {0, 2} <= set(masks.values()) else {}
    return masks


def _is_split_column(column: pd.Series) -> bool:
    if is_numeric_dtype(column) or len(column.cat.categories) > 10:
        return False
    parts = {_PART_BY_VALUE.get(get_category_key(cell)) for cell in column.cat.categories}
    return None not in parts and 0 in parts and not parts.isdisjoint({1, 2})


def _look_up_cells(column: pd.Series, values: dict[str, int]) -> np.ndarray:
    codes, cells = factorize_columns(column)
    return np.array([values.get(get_category_key(cell), _INVALID) for cell in cells], int)[codes]


def _read_masks(table: Table, frame: pd.DataFrame, masks: dict[str, int]) -> np.ndarray:
    parts = np.full(len(frame), -1)
    values = BOOLEANS | dict.fromkeys(MISSING, 0) | {"0": 0, "1": 1}
    for name, part in masks.items():
        mask = _look_up_cells(frame[name], values)
        problem = f"a mask holds true and false, or 1 and 0. {_DISABLE_ADVICE}"
        table.reject_cells(frame[name], mask == _INVALID, problem)
        problem = "this row is also in another mask. Assign it to one."
        table.reject_cells(frame[name], (mask == 1) & (parts >= 0), problem)
        parts[mask == 1] = part
    if set(masks.values()) == {0}:
        return np.where(parts < 0, 2, parts)
    return parts if 0 in masks.values() else parts.clip(0)


def _parse_dates(table: Table, column: pd.Series) -> np.ndarray:
    codes, cells = factorize_columns(column)
    dates = pd.Series([None if cell.lower() in MISSING else cell for cell in cells], dtype=object)
    first = dates.dropna().iloc[0]
    formats: set[str | None] = {"ISO8601"}
    if not re.match(r"\d{4}-", first):
        with warnings.catch_warnings(action="ignore"):
            orders = (False,) if re.match(r"\d{4}", first) else (False, True)
            formats = {guess_datetime_format(first, dayfirst=order) for order in orders}
    # "May" fits both the full and the abbreviated month name.
    formats |= {date_format.replace("%B", "%b") for date_format in formats if date_format}
    timestamps, is_invalid = [], dates.notna().to_numpy()
    for date_format in sorted(filter(None, formats)):
        with suppress(ValueError, re.PatternError):
            parsed = pd.to_datetime(dates, format=date_format, utc=True, errors="coerce")
            is_invalid = (parsed.isna() & dates.notna()).to_numpy()
            if not is_invalid.any():
                epoch = pd.Timestamp("1970-01-01", tz="UTC")
                timestamps.append((parsed - epoch).dt.total_seconds().to_numpy())
    problem = "is not a number, or a date in the format of the other rows"
    if timestamps:
        is_invalid = np.nan_to_num(timestamps[0] - timestamps[-1]) != 0
        problem = "could have the day or the month first"
    table.reject_cells(column, is_invalid[codes], f"{{cell}} {problem}. Write dates as YYYY-MM-DD.")
    return timestamps[0][codes]
