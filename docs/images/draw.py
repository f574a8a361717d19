"""Draws the diagrams of docs/geometries.md. From the repository root: python -m docs.images.draw"""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from manifoldnn import Lorentz, Mixed
from manifoldnn.geometry.conversions import hyperboloid_to_ball

BLUE, ORANGE, GREEN, GRAY = "#1f77b4", "#e6710d", "#2a9d58", "#777777"
LORENTZ = Lorentz()


def save_figure(figure, file_name):
    figure.savefig(Path(__file__).with_name(file_name), dpi=110, bbox_inches="tight")


def sample_geodesics(starts, ends):
    """Returns points along each geodesic, with the shape [geodesics, steps, columns]."""
    fractions = torch.linspace(0, 1, 24)[:, None, None]
    return LORENTZ.expmap(starts, fractions * LORENTZ.logmap(starts, ends)).movedim(0, 1)


def draw_triangle():
    figure = Figure(figsize=(8, 3.8))
    hyperboloid_axes = figure.add_subplot(121, projection="3d", title="Hyperboloid")
    disk_axes = figure.add_subplot(122, aspect=1, title="Poincaré disk")
    radii, angles = torch.linspace(0, 2, 9), torch.linspace(0, 2 * torch.pi, 49)
    grid = LORENTZ.exp0(torch.view_as_real(torch.polar(radii[:, None], angles)))
    vertices = LORENTZ.exp0(1.9 * torch.tensor([[1.0, 0], [-0.5, 0.866], [-0.5, -0.866]]))
    for lines, style in (
        ([*grid[::2], *grid.movedim(1, 0)[::4]], {"color": GRAY, "linewidth": 0.4}),
        (sample_geodesics(vertices, vertices.roll(1, 0)), {"color": ORANGE, "linewidth": 2}),
    ):
        for line in lines:
            hyperboloid_axes.plot(line[:, 1], line[:, 2], line[:, 0], **style)
            disk_axes.plot(*hyperboloid_to_ball(line).T, **style)
    disk_axes.add_patch(Circle((0, 0), 1, fill=False, color=GRAY))
    disk_axes.set(xlim=(-1.03, 1.03), ylim=(-1.03, 1.03))
    hyperboloid_axes.view_init(24, -70)
    hyperboloid_axes.set_box_aspect((1, 1, 0.8), zoom=1.35)
    for axes in figure.axes:
        axes.set_axis_off()
    return figure


def draw_sums():
    figure = Figure(figsize=(6.5, 3.6))
    axes = figure.subplots()
    hyperbola = LORENTZ.lift(torch.linspace(-3, 4, 99)[:, None])
    x, y = LORENTZ.lift(torch.tensor([[-0.9], [2.2]]))
    vector_sum, centroid = Mixed().add(x, y), LORENTZ.add(x, y)
    axes.plot(hyperbola[:, 1], hyperbola[:, 0], color=GRAY)
    axes.plot([0, vector_sum[1]], [0, vector_sum[0]], "--", color=GRAY, linewidth=0.8)
    for (time, space), label, color, offset in (
        (x, "x", BLUE, (-14, -10)),
        (y, "y", BLUE, (8, -10)),
        (vector_sum, "Mixed: x + y", ORANGE, (8, -3)),
        (centroid, "Lorentz: the centroid", GREEN, (8, -14)),
    ):
        axes.scatter(space, time, color=color, zorder=3)
        axes.annotate(
            label, (space, time), offset, textcoords="offset points", color=color, size=12
        )
    axes.set(xlabel="space", ylabel="time", ylim=(0, 4.3), aspect=1)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    save_figure(draw_triangle(), "hyperboloid.png")
    save_figure(draw_sums(), "sums.png")
