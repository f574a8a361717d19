"""The commands and their arguments. This module imports neither torch nor NumPy."""

from argparse import SUPPRESS, ArgumentParser, _ActionsContainer
from importlib.metadata import version
from typing import NoReturn

from manifoldnn.cli.options import add_read_options, add_setting_options, split_names
from manifoldnn.cli.reports import print_message

_DATA_HELP = "The name of a data set (karate, cora, pubmed, mutag, ...), or a file or directory."


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_message(f"error: {message}. See `{self.prog} --help`.")
        self.exit(2)


def build_parser() -> ArgumentParser:
    """Returns the parser. Each command sets `handler` to its function, as `module:name`."""
    parser = _Parser(
        prog="manifoldnn",
        description="Graph neural networks in which geometry is a plug-in.",
        epilog="To begin, run `manifoldnn compare`. Each command has its own --help.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("manifoldnn"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {
        "inspect": ("Describe a graph and how it was read.", _add_inspect_arguments),
        "compare": ("Test whether a curved geometry helps on a graph.", _add_compare_arguments),
        "train": ("Search for a model, train it and save it.", _add_train_arguments),
        "predict": ("Write a saved model's predictions.", _add_predict_arguments),
        "plot": ("Plot a saved model's embedding or learning curves.", _add_plot_arguments),
        "embed": ("Learn a point per node of a hierarchy or a graph.", _add_embed_arguments),
        "nearest": ("List the nearest neighbors in saved embeddings.", _add_nearest_arguments),
    }
    for name, (summary, add_arguments) in commands.items():
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module = "embed" if name in ("embed", "nearest") else "commands"
        command.set_defaults(handler=f"manifoldnn.cli.{module}:run_{name}")
        add_arguments(command)
        if name != "nearest":
            add_read_options(command)
        _add_common_options(command)
    return parser


def _add_common_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("common options")
    group.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE.py|MODULE",
        help="Import this first, to register its geometries and templates. May be repeated.",
    )
    group.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    group.add_argument("--quiet", action="store_true", help="Show no progress and no notes.")
    group.add_argument("--debug", action="store_true", help="Show the traceback of an error.")


def _add_inspect_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)


def _add_compare_arguments(parser: ArgumentParser) -> None:
    data_help = f"{_DATA_HELP} Default: karate."
    parser.add_argument("data", metavar="DATA", nargs="?", default="karate", help=data_help)
    parser.add_argument("--plot", metavar="FILE.png", help="Also plot the comparison.")
    parser.add_argument("--force", action="store_true", help="Replace an existing file.")
    for flag, parse, metavar, text in (
        ("--seeds", int, "N", "The number of seeds to run."),
        ("--convs", split_names, "NAME,...", "The templates to try."),
        ("--geometries", split_names, "NAME,...", "The curved geometries to compare."),
    ):
        parser.add_argument(flag, type=parse, metavar=metavar, help=text, default=SUPPRESS)
    _add_training_arguments(parser)
    add_setting_options(parser, excluded=("conv", "geometry", "preset", "time_limit"))


def _add_train_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    _add_output_arguments(parser, "MODEL", "The model file to write.")
    parser.add_argument(
        "--resume", action="store_true", help="Continue from MODEL.checkpoint, if it exists."
    )
    parser.add_argument(
        "--checkpoint-seconds", type=float, metavar="S", help="The interval between checkpoints."
    )
    _add_training_arguments(parser)
    add_setting_options(parser)


def _add_predict_arguments(parser: ArgumentParser) -> None:
    _add_model_arguments(parser)
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    _add_output_arguments(parser, "FILE", "The table to write: Parquet for .parquet, else CSV.")
    parser.add_argument("--pairs", metavar="FILE", help="Link and edge tasks: the pairs to score.")
    parser.add_argument(
        "--top",
        type=int,
        metavar="K",
        default=SUPPRESS,
        help="Link task: the number of suggestions per node. Default: 10.",
    )


def _add_plot_arguments(parser: ArgumentParser) -> None:
    _add_model_arguments(parser)
    data_help = f"{_DATA_HELP} Omit it to plot the learning curves."
    parser.add_argument("data", metavar="DATA", nargs="?", help=data_help)
    _add_output_arguments(parser, "FILE", "The figure to write: .png, .svg or .pdf.")


def _add_embed_arguments(parser: ArgumentParser) -> None:
    data_help = "A data set's name, or a file. Omit it to compare with flat space on a random tree."
    parser.add_argument("data", metavar="DATA", nargs="?", help=data_help)
    out_help = "A table for .csv or .parquet, else a file for `nearest`. Required with DATA."
    _add_output_arguments(parser, "FILE", out_help, required=False)
    parser.add_argument("--plot", metavar="FILE.png", help="Also plot the embedding.")
    parser.add_argument("--center", metavar="ID", help="The node at the center of the plot.")
    _add_device_argument(parser)

    group = parser.add_argument_group("training", argument_default=SUPPRESS)
    group.add_argument(
        "--objective",
        choices=("hierarchy", "distance"),
        help="Rank ancestors first (edges lead from child to parent), or match shortest-path "
        "distances. Default: hierarchy.",
    )
    for flag, parse, metavar, text in (
        ("--geometry", split_names, "NAME,...", "Several names are a product. Default: lorentz."),
        ("--dim", int, "N", "The dimension, over all factors. Default: 10."),
        ("--epochs", int, "N", "The length of training. Default: by objective and node count."),
        ("--holdout", float, "X", "The fraction of a hierarchy's edges to hold out and score."),
        ("--seed", int, "N", "The random seed. Default: 0."),
    ):
        group.add_argument(flag, type=parse, metavar=metavar, help=text)
    group.add_argument(
        "--compare-flat",
        action="store_true",
        help="Also report Euclidean space, with the same dimension and epochs.",
    )
    group = parser.add_argument_group("using a trained network instead")
    group.add_argument("--model", metavar="MODEL", help="A file that train wrote.")
    _add_batch_size_argument(group)


def _add_nearest_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="A file that embed wrote.")
    parser.add_argument("ids", metavar="ID", nargs="+", help="The nodes to query.")
    parser.add_argument(
        "--top", type=int, default=10, metavar="K", help="Neighbors per node. Default: 10."
    )


def _add_output_arguments(
    parser: ArgumentParser, metavar: str, text: str, required: bool = True
) -> None:
    parser.add_argument("--out", metavar=metavar, required=required, help=text)
    parser.add_argument("--force", action="store_true", help="Replace an existing file.")


def _add_device_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="A torch device. Default: cpu.")


def _add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A file that train wrote.")
    _add_device_argument(parser)
    _add_batch_size_argument(parser)


def _add_batch_size_argument(parser: _ActionsContainer) -> None:
    parser.add_argument(
        "--batch-size", type=int, metavar="N", help="Run layer-wise, on blocks of N nodes."
    )


def _add_training_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--task",
        choices=("node", "link", "edge", "graph"),
        help="What to predict. Default: what the data has labels for, else link.",
    )
    _add_device_argument(parser)
    parser.add_argument(
        "--settings", metavar="FILE.json", help="A JSON object of settings. Options override it."
    )
