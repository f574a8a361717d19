"""The `manifoldnn` command: a thin layer on `manifoldnn.data`, `.tasks` and `.plot`."""

from manifoldnn.cli.program import main

__all__ = ["main"]
