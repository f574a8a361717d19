"""Atomic file writes that replace an existing file only on request."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

type PathLike = str | os.PathLike[str]


def check_destination(path: PathLike, overwrite: bool = False) -> None:
    """Raises `OSError` if `path` is not writable, or exists and `overwrite` is false."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Specify a file name.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no directory {path.parent}.")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(
            f"{path} already exists. Choose another name, or replace it with --force "
            "(overwrite=True in Python)."
        )
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is not a regular file, so it cannot be replaced.")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: the directory {path.parent} is read-only.")


@contextmanager
def atomic_write(path: PathLike, overwrite: bool = False) -> Iterator[Path]:
    """Yields a temporary path with the same suffix, and moves it to `path` on success."""
    path = Path(path)
    check_destination(path, overwrite)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        if path.exists():
            # The replacement of a private file must be private too.
            temporary_path.touch(path.stat().st_mode & 0o777 | 0o600)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if overwrite:
            temporary_path.replace(path)
            return
        try:
            # Unlike a rename, a hard link fails if another process has created `path` since.
            os.link(temporary_path, path)
        except OSError:
            # Either `path` now exists, or the file system does not support hard links.
            check_destination(path)
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_output_is_not_input(output: PathLike, inputs: Iterable[PathLike]) -> None:
    """Raises `ValueError` if `output` is one of `inputs`, also through a link."""
    if Path(output).exists() and any(
        path.exists() and path.samefile(output) for path in (Path(i).expanduser() for i in inputs)
    ):
        raise ValueError(f"{output} is an input of this run. Write to another file.")
