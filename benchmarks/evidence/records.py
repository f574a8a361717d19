"""The JSON files that store the scores of a study, and their tables."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from manifoldnn.tasks.metrics import METRICS

type Record = dict[str, Any]


class Records(dict[str, Record]):
    """Records by name, in a JSON file with one per line."""

    def __init__(self, path: Path) -> None:
        super().__init__(json.loads(path.read_text(encoding="utf-8")) if path.exists() else {})
        self.path = path

    def save_record(self, name: str, record: Record) -> None:
        """Add or replace a record and write the file, so that a study can be interrupted."""
        self[name] = json.loads(json.dumps(record), parse_float=lambda text: round(float(text), 4))
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(self.items())]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def format_mean(scores: Sequence[float], metric: str = "accuracy") -> str:
    """Format scores as their mean and standard deviation; fractions as percentages."""
    factor, digits = (100, 1) if METRICS[metric].is_fraction else (1, 3)
    mean = f"{factor * np.mean(scores):.{digits}f}"
    return f"{mean} ± {factor * np.std(scores, ddof=1):.{digits}f}" if len(scores) > 1 else mean


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format a header and its rows as a Markdown table."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])
