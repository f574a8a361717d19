"""Reads a file as bytes or text, within the size limits."""

import gzip
import zlib
from pathlib import Path

from manifoldnn.data.errors import DataError, format_option

MAX_BYTES = 4 << 30
MAX_MARKUP_BYTES = 1 << 30  # A parsed document takes over ten times its size in memory.
MAX_COMPRESSION_RATIO = 300
_UNCHECKED_BYTES = 128 << 20  # Up to this size, any compression ratio is accepted.


def get_format_suffix(path: Path) -> str:
    """Returns the extension that identifies the format: `.csv` for `Edges.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_bytes(path: Path, *, is_markup: bool = False) -> bytes:
    """Reads a file, and decompresses it if its name ends in `.gz`."""
    limit = MAX_MARKUP_BYTES if is_markup else MAX_BYTES
    try:
        size = path.stat().st_size
        if path.suffix.lower() != ".gz":
            _check_size(path, size, limit)
            return path.read_bytes()
        ratio_limit = max(_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * size)
        with gzip.open(path) as file:
            # Seeking measures the decompressed size without holding the content in memory.
            size = file.seek(min(limit, ratio_limit) + 1)
            _check_size(path, size, limit)
            if size > ratio_limit:
                raise DataError(
                    f"{path} decompresses to more than the limit of {MAX_COMPRESSION_RATIO} times "
                    "its size. If that is expected, decompress it first."
                )
            file.seek(0)
            return file.read()
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"Cannot read {path}: {reason}. Check the path and the file.") from error


def read_text(path: Path, encoding: str | None, *, is_markup: bool = False) -> str:
    """Reads a text file. Every line, including the last, ends in a line feed."""
    content = read_bytes(path, is_markup=is_markup)
    advice = f"Save it as UTF-8, or name its encoding with {format_option('encoding')}, such as"
    try:
        text = content.decode(encoding or "utf-8-sig")
    except LookupError as error:
        raise DataError(f"There is no encoding called {encoding!r}. Try cp1252.") from error
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}, row {row}: this is not {encoding or 'UTF-8'} text. {advice} cp1252 or utf-16."
        ) from error
    del content
    if (position := text.find("\0")) >= 0:
        row = text.count("\n", 0, position) + 1
        raise DataError(f"{path}, row {row}: there is a NUL character. {advice} utf-16-le.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if text.endswith("\n") else text + "\n"


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise DataError(
            f"{path} holds more than the limit of {limit / 2**30:g} GiB. "
            "Save it as Parquet, or build tensors and pass them to Graph.from_pyg."
        )
