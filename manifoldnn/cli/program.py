"""Runs one command, and converts its result or exception to output and an exit code."""

import json
import os
import pkgutil
import signal
import sys
import threading
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from manifoldnn.cli.parser import build_parser
from manifoldnn.cli.reports import escape_control_characters, print_message
from manifoldnn.registry import load_plugin


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line.

    Returns:
        0 on success, 1 for invalid input, and 130 if interrupted. A usage error exits with 2.
    """
    args = build_parser().parse_args(argv)
    try:
        # Output of libraries goes to stderr, so that stdout contains only the result.
        with _treat_sigterm_as_interrupt(), warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.showwarning = _show_warning
            # PyG triggers this deprecation warning on import, and users cannot act on it.
            warnings.filterwarnings("ignore", ".*torch.jit.script")
            result = _run_command(args)
        if result is not None:
            _print_result(*result, as_json=args.json)
    except KeyboardInterrupt as interruption:
        print_message(f"interrupted. {interruption}")
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has exited. Python would fail again when it flushes stdout.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, FloatingPointError, MemoryError, RuntimeError) as error:
        if args.debug:
            raise
        print_message(f"error: {str(error) or type(error).__name__}")
        return 1
    return 0


def _run_command(args: Namespace) -> tuple[object, str] | None:
    is_distributed = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if is_distributed and args.command != "train":
        raise ValueError(f"Only train runs in several processes. Run {args.command} by itself.")
    # As under `python -m manifoldnn`, a plug-in module may be in the working directory.
    if args.plugin and "" not in sys.path:
        sys.path.append("")
    for plugin in args.plugin:
        load_plugin(plugin)
    return pkgutil.resolve_name(args.handler)(args)


def _print_result(values: object, text: str, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(values, indent=2, allow_nan=False), flush=True)
        return
    encoding = sys.stdout.encoding or "utf-8"
    text = "\n".join(map(escape_control_characters, text.split("\n")))
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextmanager
def _treat_sigterm_as_interrupt() -> Iterator[None]:
    """Makes SIGTERM, which schedulers send, save the best model as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _show_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    print_message(f"warning: {message}")
