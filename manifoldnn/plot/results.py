"""Learning curves, and the comparison with its intervals."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from manifoldnn.plot.text import disable_markup, truncate_text


def curves(history: Mapping[str, Any], *, title: str = "") -> Figure:
    """Draws the losses and the validation score by epoch, and marks the best epoch.

    Args:
        history: A model's `history.to_json()`.
        title: The figure's title.
    """
    has_validation = bool(history["val_score"])
    figure = Figure(figsize=(10 if has_validation else 6, 4), dpi=150, layout="constrained")
    panels = figure.subplots(1, 1 + has_validation, squeeze=False)[0]
    epochs = np.arange(1, len(history["train_loss"]) + 1)
    marker = "." if len(epochs) < 30 else None
    panels[0].plot(epochs, history["train_loss"], marker=marker, label="training")
    panels[0].set_ylabel("loss")
    if has_validation:
        panels[0].plot(epochs, history["val_loss"], "C1", marker=marker, label="validation")
        panels[1].plot(epochs, history["val_score"], "C1", marker=marker)
        disable_markup(panels[1].set_ylabel(f"validation {history['metric']}"))
    for axes in panels:
        axes.axvline(history["best_epoch"], color="0.4", linestyle=":", label="best epoch")
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False)
    disable_markup(figure.suptitle(truncate_text(title, 80)))
    return figure


def comparison(result: Mapping[str, Any]) -> Figure:
    """Draws each candidate's test scores, the paired differences, and the verdict.

    Args:
        result: A comparison's `to_json()`, which is also what `compare --json` prints.
    """
    row_count = max(len(result["candidates"]), len(result["differences"]))
    figure = Figure(figsize=(12, 2 + 0.3 * row_count), dpi=150, layout="constrained")
    left, right = figure.subplots(1, 2)
    colors = {family: f"C{index}" for index, family in enumerate(result["chosen"])}

    for row, candidate in enumerate(result["candidates"]):
        scores = np.array(candidate["test"][result["metric"]])
        color = colors[candidate["family"]]
        left.plot(scores, np.full(len(scores), row), ".", color=color, alpha=0.5)
        left.plot(scores.mean(), row, "|", color=color, markersize=14, markeredgewidth=2)
    names = [": ".join(filter(None, (c["family"], c["name"]))) for c in result["candidates"]]
    _label_rows(left, names, f"test {result['metric']}: each seed, and the mean")

    right.axvline(0, color="0.4", linewidth=1)
    for row, difference in enumerate(result["differences"]):
        color = colors[difference["family"]]
        right.plot(difference["mean"], row, "o", color=color)
        if difference["interval"]:
            right.plot(difference["interval"], [row, row], "|-", color=color)
    names = [f"{item['family']} − {item['reference']}" for item in result["differences"]]
    _label_rows(right, names, f"difference, with joint {result['confidence']:.0%} intervals")

    disable_markup(figure.suptitle(f"{truncate_text(result['data'], 60)}: {result['task']} task"))
    disable_markup(figure.supxlabel(textwrap.fill(result["verdict"], 130), fontsize="medium"))
    return figure


def _label_rows(axes: Axes, row_names: list[str], axis_label: str) -> None:
    axes.set_yticks(range(len(row_names)), [truncate_text(row, 50) for row in row_names])
    for text in [*axes.get_yticklabels(), axes.set_xlabel(axis_label)]:
        disable_markup(text)
    axes.set_ylim(len(row_names) - 0.5, -0.5)
    axes.grid(axis="x", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
