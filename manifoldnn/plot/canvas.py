"""The axes, colors, edges and caption that the plots of embeddings share."""

import textwrap

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from torch import Tensor

from manifoldnn.plot.text import disable_markup, truncate_text

GRAY = (0.7, 0.7, 0.7, 1.0)
# tab10 without its gray, which is reserved for nodes that are in no colored group.
COLORS = [colormaps["tab10"](index) for index in (0, 1, 2, 3, 4, 5, 6, 8, 9)]


def create_axes(ax: Axes | None, width: float) -> tuple[Figure, Axes]:
    """Returns `ax` and its figure, or by default a new figure that is `width` inches wide."""
    if ax is None:
        ax = Figure(figsize=(width, 7.5), dpi=150, layout="compressed").subplots()
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure, ax


def draw_disk(axes: Axes, limit: float = 1.02) -> None:
    """Draws the unit circle, and shows the coordinates up to `limit`."""
    axes.add_patch(Circle((0, 0), 1, fill=False, edgecolor="0.2", linewidth=1))
    axes.set(xlim=(-limit, limit), ylim=(-limit, limit), aspect="equal")


def draw_edges(axes: Axes, lines: Tensor, emphasis: np.ndarray | float = 0.0) -> None:
    """Draws `[E, vertices, 2]` polylines: fainter if there are many, and bolder by `emphasis`."""
    alpha = np.clip(12 / np.sqrt(len(lines) + 1), 0.08, 0.6) + np.full(len(lines), emphasis)
    colors = np.column_stack([np.full((len(lines), 3), 0.35), alpha.clip(max=1)])
    axes.add_collection(
        LineCollection(list(lines.numpy()), colors=colors, linewidths=0.4 + emphasis, zorder=1)
    )


def draw_captions(axes: Axes, title: str, notes: list[str]) -> None:
    """Hides the axis lines and ticks, and draws the title above the axes and the notes below."""
    axes.set(xticks=[], yticks=[], frame_on=False)
    disable_markup(axes.set_title(truncate_text(title, 80)))
    line_length = max(40, int(15 * axes.bbox.width / axes.figure.dpi))
    caption = textwrap.fill("; ".join(notes), line_length)
    disable_markup(axes.set_xlabel(caption, fontsize="small", color="0.3"))
