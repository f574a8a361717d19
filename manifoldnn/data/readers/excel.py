"""Reads the worksheets of a workbook as CSV text, to share its title and header inference."""

import io
import re
from pathlib import Path

import pandas as pd
from python_calamine import CalamineError

from manifoldnn.data.columns.parsing import casefold_name
from manifoldnn.data.errors import DataError, format_cause, format_list, format_option, format_value
from manifoldnn.data.readers.text import read_bytes

_SHEET_NAMES = {"edges": re.compile("edge|link"), "nodes": re.compile("node|vert")}
_MAX_EXACT_INTEGER = 10**15  # A spreadsheet keeps 15 digits of a number.


def read_workbook(path: Path) -> dict[str, str]:
    """Returns each worksheet that holds a table as comma-separated text, by its name."""
    content = io.BytesIO(read_bytes(path, is_markup=True))
    try:
        sheets = pd.read_excel(
            content, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine"
        )
    except (CalamineError, ValueError, OverflowError) as error:
        raise DataError(
            f"Cannot read {path} as a workbook: {format_cause(error)}. Save it again."
        ) from error
    # Beside a table, a worksheet with one column is documentation, unless it lists the nodes.
    min_width = 2 if any(frame.shape[1] > 1 for frame in sheets.values()) else 1
    return {
        name: frame.map(_format_cell).to_csv(header=False, index=False, lineterminator="\n")
        for name, frame in sheets.items()
        if frame.shape[1] >= (1 if _SHEET_NAMES["nodes"].search(name.lower()) else min_width)
    }


def find_named_sheet(sheets: dict[str, str], role: str) -> str | None:
    """Returns the only worksheet whose name denotes the role, `edges` or `nodes`."""
    matches = [name for name in sheets if _SHEET_NAMES[role].search(casefold_name(name))]
    return matches[0] if len(matches) == 1 else None


def select_sheet(path: Path, sheets: dict[str, str], role: str, name: str | None = None) -> str:
    """Returns the worksheet called `name`, else the only one, else the one named for `role`."""
    if name is not None:
        selected = next((s for s in sheets if casefold_name(s) == casefold_name(name)), None)
    else:
        selected = next(iter(sheets)) if len(sheets) == 1 else find_named_sheet(sheets, role)
    if selected is None:
        problem = f"the {role}" if name is None else format_value(name)
        advice = f"Name it with {format_option('sheet')}" if role == "edges" else "Name it nodes"
        raise DataError(
            f"Cannot find the worksheet of {problem} in {path}, which has "
            f"{format_list(sheets) or 'no cells'}. {advice}."
        )
    return selected


def _format_cell(value: object) -> str:
    # Scientific notation lets the id reader detect that digits were lost.
    if isinstance(value, int) and abs(value) >= _MAX_EXACT_INTEGER:
        return f"{value:.14e}"
    return str(value).replace("\r", "").replace("\0", "")
