"""The plot of points, with their edges and classes."""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.typing import ColorType
from torch import Tensor
from torch_geometric.utils import coalesce, subgraph

from manifoldnn.geometry import Euclidean, Geometry, Lorentz, Poincare
from manifoldnn.plot.canvas import COLORS, GRAY, create_axes, draw_captions, draw_disk, draw_edges
from manifoldnn.plot.disk import (
    compute_distance_error,
    project_on_principal_plane,
    sample_geodesics,
    to_disk,
)
from manifoldnn.plot.text import disable_markup, draw_names, truncate_text

MAX_NODES = 20_000
MAX_EDGES = 20_000
MAX_NAMES = 30


def embedding(
    points: Tensor,
    geometry: Geometry,
    edge_index: Tensor | None = None,
    *,
    labels: Tensor | None = None,
    classes: Sequence[str] | None = None,
    title: str = "",
    train_mask: Tensor | None = None,
    names: Sequence[str] | None = None,
    center: int | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draws points, their edges and their classes.

    If the geometry has `to_hyperboloid`, `to_disk` projects the points on the Poincaré disk, with
    geodesic edges. Otherwise they are projected on the principal plane of `log0`. The caption gives
    the error of the drawn distances. Above 20,000 nodes or edges, a sample is drawn.

    Args:
        points: `[N, columns]` points of `geometry`.
        geometry: Any geometry, a custom one or a `Product` included.
        edge_index: The `[2, E]` edges to draw.
        labels: `[N]` class indices, with -1 for none. The nine largest classes get a color.
            Floating-point values are drawn on a color scale, with NaN for none.
        classes: The names of the classes.
        title: The title.
        train_mask: `[N]` booleans. The training nodes get a black outline.
        names: The name of each node. Those of the nodes with the highest degree are drawn.
        center: The index of the node to draw at the center.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The figure that contains the axes.
    """
    points = points.detach()
    if not len(points) or not points.isfinite().all():
        raise ValueError("points must have at least one row, and finite coordinates.")
    for name, values in {"labels": labels, "train_mask": train_mask, "names": names}.items():
        if values is not None and (shape := tuple(np.shape(values))) != (len(points),):
            raise ValueError(f"{name} must have shape ({len(points)},), but has {shape}.")
    if center is not None and not 0 <= center < len(points):
        raise ValueError(f"center must be a node index below {len(points)}, but is {center}.")
    edge_index = torch.empty(2, 0, dtype=torch.long) if edge_index is None else edge_index.cpu()
    nodes, edge_index, notes = _sample_subgraph(len(points), edge_index, center)
    center = None if center is None else int((nodes == center).nonzero())

    figure, axes = create_axes(ax, width=8.5)
    xy, projection_notes = _draw_projection(axes, geometry, points[nodes], edge_index, center)
    marker_size = float(np.clip(20_000 / len(xy), 3, 60))
    legend = _draw_nodes(
        axes, xy, marker_size, None if labels is None else labels.cpu()[nodes], classes
    )
    if train_mask is not None:
        x, y = xy[train_mask.cpu().bool()[nodes].numpy()].T
        outlines = axes.scatter(
            x, y, marker_size, facecolors="none", edgecolors="black", linewidths=0.7, zorder=4
        )
        legend.append((outlines, "training nodes"))
    if legend:
        _draw_legend(axes, legend, marker_size)
    draw_captions(axes, title, projection_notes + notes)
    if names is not None:
        degrees = edge_index.flatten().bincount(minlength=len(nodes))
        if center is not None:
            degrees[center] = degrees.max() + 1
        order = degrees.argsort(descending=True, stable=True).tolist()
        draw_names(axes, ((str(names[int(nodes[i])]), xy[i]) for i in order), MAX_NAMES)
    return figure


def _sample_subgraph(
    node_count: int, edge_index: Tensor, center: int | None
) -> tuple[Tensor, Tensor, list[str]]:
    """Returns the nodes to draw, the renumbered undirected edges among them, and caption notes."""
    generator, notes = torch.Generator().manual_seed(0), []
    nodes = torch.arange(node_count)
    if node_count > MAX_NODES:
        nodes = torch.randperm(node_count, generator=generator)[:MAX_NODES]
        if center is not None and center not in nodes:
            nodes[0] = center
        edge_index, _ = subgraph(nodes, edge_index, relabel_nodes=True, num_nodes=node_count)
        notes.append(f"{MAX_NODES:,} of {node_count:,} nodes")
    edge_index = edge_index[:, edge_index[0] != edge_index[1]].sort(0).values
    edge_index = coalesce(edge_index, num_nodes=len(nodes))
    if (edge_count := edge_index.size(1)) > MAX_EDGES:
        notes.append(f"{MAX_EDGES:,} of {edge_count:,} edges")
        edge_index = edge_index[:, torch.randperm(edge_count, generator=generator)[:MAX_EDGES]]
    return nodes, edge_index, notes


@torch.no_grad()
def _draw_projection(
    axes: Axes, geometry: Geometry, points: Tensor, edge_index: Tensor, center: int | None
) -> tuple[np.ndarray, list[str]]:
    """Draws the edges in two dimensions, and returns the nodes' coordinates and caption notes."""
    tangents, hyperboloid = geometry.log0(points).cpu().double(), geometry.to_hyperboloid(points)
    dim = tangents.size(1)
    if hyperboloid is None:
        xy = project_on_principal_plane(tangents - tangents.mean(0))
        error = compute_distance_error(geometry, points, Euclidean(), xy)
        notes = [f"Principal plane of {dim} dimensions"]
        if center is not None:
            xy = xy - xy[center]
            axes.update_datalim(-xy.numpy())
        draw_edges(axes, xy[edge_index.T])
        axes.set_aspect("equal", adjustable="datalim")
    else:
        xy = to_disk(hyperboloid, center)
        error = compute_distance_error(Lorentz(), hyperboloid.cpu(), Poincare(), xy)
        notes = [f"Poincaré disk, from {dim} dimensions"]
        draw_edges(axes, sample_geodesics(*xy[edge_index]))
        if 0 < (radius := float(xy.norm(dim=1).max())) < 0.5:
            notes.append(f"zoomed in to radius {radius:.2g}")
            draw_disk(axes, 1.1 * radius)
        else:
            draw_disk(axes)
    return xy.numpy(), [*notes, f"RMS distance error {error:.0%}"]


def _draw_nodes(
    axes: Axes,
    xy: np.ndarray,
    marker_size: float,
    labels: Tensor | None,
    classes: Sequence[str] | None,
) -> list[tuple[PathCollection, str]]:
    """Draws the nodes, and returns the legend entries."""

    def draw_group(mask: np.ndarray | slice, color: ColorType, zorder: int) -> PathCollection:
        x, y = xy[mask].T
        return axes.scatter(x, y, marker_size, color=color, linewidths=0, zorder=zorder)

    if labels is not None and labels.is_floating_point() and classes is None:
        values = labels.detach().double().numpy()
        draw_group(np.isnan(values), GRAY, 2)
        markers = axes.scatter(xy[:, 0], xy[:, 1], marker_size, values, linewidths=0, zorder=3)
        axes.figure.colorbar(markers, ax=axes, shrink=0.5)
        return []
    if labels is None or not (labels >= 0).any():
        draw_group(slice(None), COLORS[0], 2)
        return []
    values = labels.nan_to_num(-1).long().numpy()
    present, counts = np.unique(values[values >= 0], return_counts=True)
    colored = np.sort(present[np.argsort(-counts, kind="stable")[: len(COLORS)]])
    legend = [
        (draw_group(values == label, color, 3), str(label if classes is None else classes[label]))
        for label, color in zip(colored, COLORS, strict=False)
    ]
    if (is_gray := ~np.isin(values, colored)).any():
        name = "unlabeled" if len(present) == len(colored) else "other"
        legend.append((draw_group(is_gray, GRAY, 2), name))
    return legend


def _draw_legend(axes: Axes, entries: list[tuple[PathCollection, str]], marker_size: float) -> None:
    legend = axes.legend(
        [handle for handle, _ in entries],
        [truncate_text(name, 30) for _, name in entries],
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        markerscale=(50 / marker_size) ** 0.5,
    )
    for text in legend.get_texts():
        disable_markup(text)
