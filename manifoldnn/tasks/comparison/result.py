"""The result of `compare`: scores, paired differences and the verdict."""

from dataclasses import asdict, dataclass, replace
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from manifoldnn.tasks.intervals import CONFIDENCE
from manifoldnn.tasks.metrics import METRICS
from manifoldnn.tasks.settings import Settings

_METRIC_COLUMN_COUNT = 3


@dataclass(frozen=True)
class Candidate:
    """One model or heuristic, over all seeds.

    Attributes:
        family: A geometry, or the name of a baseline.
        name: Its name within the family.
        settings: Its settings for the first seed; `None` for a heuristic.
        val: The validation score per seed; empty without validation.
        test: For each metric, the test score per seed.
        seconds: The training time per seed.
    """

    family: str
    name: str
    settings: Settings | None
    val: list[float]
    test: dict[str, list[float]]
    seconds: list[float]


@dataclass(frozen=True)
class Difference:
    """A geometry's gain in the test score over a reference, paired by seed.

    Attributes:
        family: The geometry.
        reference: The Euclidean family, or a baseline.
        mean: The mean gain. It is positive if `family` is better, also for an error metric.
        interval: Bounds that hold jointly with all others of the comparison, or `None` if the
            results have no variance.
    """

    family: str
    reference: str
    mean: float
    interval: tuple[float, float] | None

    @property
    def sign(self) -> int:
        """1 if `family` is significantly better, -1 if significantly worse, and otherwise 0."""
        if self.interval is None:
            return 0
        return (self.interval[0] > 0) - (self.interval[1] < 0)


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. It prints, and displays in a notebook, as tables and a verdict.

    Attributes:
        data: The graph's name.
        task: The task's name.
        metric: The score by which candidates are selected and compared.
        seeds: The seeds, each of which determines a split and the initial weights.
        protocol: A description of the splits and of the selection.
        candidates: Every model and heuristic.
        chosen: For each family, its selected candidate per seed; empty lists without validation.
        differences: Each curved geometry against each reference.
    """

    data: str
    task: str
    metric: str
    seeds: list[int]
    protocol: str
    candidates: list[Candidate]
    chosen: dict[str, list[str]]
    differences: list[Difference]

    @property
    def winners(self) -> list[str]:
        """The geometries that significantly beat the Euclidean models and every baseline."""
        signs = self._get_signs()
        return [family for family in signs if all(sign > 0 for sign in signs[family].values())]

    @property
    def verdict(self) -> str:
        """The conclusion, as a sentence."""
        if self.winners:
            return (
                f"Curvature helps here: {' and '.join(self.winners)} clearly beat the Euclidean "
                "models and every baseline."
            )
        signs = list(self._get_signs().values())
        better = [name for name in signs[0] if all(family[name] < 0 for family in signs)]
        if better:
            return (
                f"Curvature does not help here: {' and '.join(map(repr, better))} clearly beat "
                "every curved geometry."
            )
        return (
            "No clear winner: no curved geometry clearly beats both the Euclidean models and "
            "every baseline. That is not proof of a tie; the intervals show what remains possible."
        )

    def to_frame(self) -> pd.DataFrame:
        """Return one row per candidate and seed: `family`, `model`, `seed` and the test scores."""
        return pd.DataFrame(
            {"family": candidate.family, "model": candidate.name, "seed": seed}
            | {metric: scores[index] for metric, scores in candidate.test.items()}
            for candidate in self.candidates
            for index, seed in enumerate(self.seeds)
        )

    def to_json(self) -> dict[str, Any]:
        """Return the result as plain values for `json.dumps`. Scores are not percentages."""
        candidates = [
            vars(candidate)
            | {"settings": candidate.settings and _serialize_settings(candidate.settings)}
            for candidate in self.candidates
        ]
        summary = {"confidence": CONFIDENCE, "winners": self.winners, "verdict": self.verdict}
        return asdict(replace(self, candidates=[])) | {"candidates": candidates} | summary

    def __str__(self) -> str:
        heading, *tables = self._get_sections()
        texts = [f"{caption}\n{_format_table(rows)}" for caption, rows in tables]
        return "\n\n".join([heading[0], *texts, self.verdict])

    def _repr_html_(self) -> str:
        parts = []
        for caption, rows in [*self._get_sections(), (self.verdict, [])]:
            parts.append(f"<p>{escape(caption).replace('\n', '<br>')}</p>")
            if rows:
                parts.append(pd.DataFrame(rows[1:], columns=rows[0]).to_html(index=False))
        return "\n".join(parts)

    def _get_signs(self) -> dict[str, dict[str, int]]:
        signs: dict[str, dict[str, int]] = {}
        for difference in self.differences:
            signs.setdefault(difference.family, {})[difference.reference] = difference.sign
        return signs

    def _get_sections(self) -> list[tuple[str, list[list[str]]]]:
        """Return each caption with its table, whose first row is the header."""
        metric = METRICS[self.metric]
        score_unit, gain_unit = (" in %", ", in points") if metric.is_fraction else ("", "")
        return [
            (f"{self.data}: {self.task} task, {len(self.seeds)} seeds\n{self.protocol}", []),
            (f"Test scores{score_unit}, mean ± standard deviation:", self._tabulate_scores()),
            (
                f"Paired gains in {metric.title}{gain_unit}; the {CONFIDENCE:.0%} intervals hold "
                "jointly:",
                self._tabulate_differences(),
            ),
        ]

    def _tabulate_scores(self) -> list[list[str]]:
        shared_metrics = [m for m in METRICS if all(m in item.test for item in self.candidates)]
        metrics = list(dict.fromkeys([self.metric, *shared_metrics]))[:_METRIC_COLUMN_COUNT]
        rows = [["family", "model", *(METRICS[metric].title for metric in metrics), "chosen"]]
        for candidate in self.candidates:
            chosen = self.chosen[candidate.family]
            has_alternatives = (
                sum(other.family == candidate.family for other in self.candidates) > 1
            )
            count = f"{chosen.count(candidate.name)}/{len(chosen)}"
            scores = [_format_mean(metric, candidate.test[metric]) for metric in metrics]
            selection = count if chosen and has_alternatives else ""
            rows.append([candidate.family, candidate.name, *scores, selection])
        return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]

    def _tabulate_differences(self) -> list[list[str]]:
        rows = [["family", "against", "gain", "interval", ""]]
        for item in self.differences:
            bounds = [_format_number(self.metric, bound, "+") for bound in item.interval or ()]
            interval = " to ".join(bounds) or "too few distinct results"
            outcome = {1: "better", 0: "unclear", -1: "worse"}[item.sign]
            gain = _format_number(self.metric, item.mean, "+")
            rows.append([item.family, item.reference, gain, interval, outcome])
        return rows


def get_label(value: object) -> str:
    """Return a one-line name for a geometry, a list of them, or a layer."""
    if isinstance(value, list | tuple):
        return "/".join(map(get_label, value))
    return " ".join(str(getattr(value, "__name__", value)).split())


def _serialize_settings(settings: Settings) -> dict[str, Any]:
    """Return `settings.to_json()`, with labels for objects whose classes are not registered."""
    try:
        return settings.to_json()
    except ValueError:
        labels = {name: get_label(getattr(settings, name)) for name in ("geometry", "conv")}
        return settings.replace(geometry="auto", conv="auto").to_json() | labels


def _format_number(metric: str, value: float, sign: str = "") -> str:
    return f"{100 * value:{sign}5.1f}" if METRICS[metric].is_fraction else f"{value:{sign}.3g}"


def _format_mean(metric: str, scores: list[float]) -> str:
    mean = _format_number(metric, float(np.mean(scores)))
    if len(scores) == 1:
        return mean
    return f"{mean} ± {_format_number(metric, float(np.std(scores, ddof=1))).strip()}"


def _format_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)) for row in rows)
    return "\n".join("  " + line.rstrip() for line in lines)
