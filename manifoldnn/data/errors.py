"""The exception for invalid input, and formatting helpers for its messages."""

from collections.abc import Collection
from itertools import islice


class DataError(ValueError):
    """Invalid or ambiguous input. The message names the location, the cause and the fix."""


def make_format_error(file: object, format: str, problem: str) -> DataError:
    """Returns the error for a file that violates its format."""
    return DataError(f"Cannot read {file} as {format}: {problem}. Correct it, or export it again.")


def format_list(values: Collection[object], limit: int = 8) -> str:
    """Quotes the first `limit` values, so that a message stays short for a wide table."""
    shown = ", ".join(format_value(value) for value in islice(values, limit))
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit:,} more"


def format_value(value: object) -> str:
    """Quotes a cell or a name, truncated to 80 characters."""
    text = str(value)
    return repr(text if len(text) <= 80 else f"{text[:77]}...")


def format_option(name: str) -> str:
    """Formats the name of a read option for both the command line and Python."""
    return f"--{name.replace('_', '-')} ({name}= in Python)"


def format_cause(error: BaseException) -> str:
    """Returns the first line of another library's exception, truncated to 200 characters."""
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
