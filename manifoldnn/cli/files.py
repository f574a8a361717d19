"""Reads the graph of a command, and checks that its outputs replace none of its inputs."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from manifoldnn import data
from manifoldnn.cli.options import READ_FIELDS, get_explicit_options
from manifoldnn.cli.reports import print_message
from manifoldnn.tasks.storage.atomic_write import (
    PathLike,
    atomic_write,
    check_destination,
    check_output_is_not_input,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from manifoldnn.tasks import Model

_FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
_INPUT_ARGUMENTS = ("data", "nodes", "model", "pairs", "settings")
_OUTPUT_ARGUMENTS = ("out", "plot")


def load_graph(
    args: Namespace, model: Model | None = None, defaults: data.ReadOptions | None = None
) -> data.Graph:
    """Reads `args.data`, and prints the reader's notes.

    Options that the command line leaves unset are those of `model`, or else of `defaults`.

    Raises:
        ValueError: If `--out` or `--plot` is one of the files that were read.
    """
    options = get_explicit_options(args, READ_FIELDS)
    if model:
        graph = model.read_graph(args.data, **options)
    else:
        graph = data.load(args.data, defaults=defaults, **options)
    for path in _get_paths(args, _OUTPUT_ARGUMENTS):
        check_output_is_not_input(path, graph.files)
    if not args.quiet:
        for note in graph.reading["notes"]:
            print_message(f"note: {note}")
    return graph


def get_input_paths(args: Namespace) -> list[str]:
    """Returns the files that the command line names as inputs."""
    return [*_get_paths(args, _INPUT_ARGUMENTS), *args.plugin]


def check_output(args: Namespace, path: PathLike) -> None:
    """Raises if `path` is an input, is not writable, or exists without `--force`."""
    check_output_is_not_input(path, get_input_paths(args))
    check_destination(path, args.force)


def check_figure_output(args: Namespace, path: PathLike) -> None:
    """Like `check_output`, and also requires the suffix of a figure format."""
    if Path(path).suffix.lower() not in _FIGURE_SUFFIXES:
        raise ValueError(f"A figure must end in {' or '.join(_FIGURE_SUFFIXES)}, but is {path}.")
    check_output(args, path)


def save_figure(figure: Figure, path: PathLike, overwrite: bool) -> None:
    """Writes a figure atomically, in the format of its suffix."""
    with atomic_write(path, overwrite) as temporary_path:
        figure.savefig(temporary_path)


def _get_paths(args: Namespace, names: tuple[str, ...]) -> list[str]:
    return [path for path in get_explicit_options(args, names).values() if path]
