"""The plot of an embedded hierarchy."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order
from torch import Tensor
from torch_geometric.utils import subgraph

from manifoldnn.geometry import Geometry
from manifoldnn.plot.canvas import COLORS, GRAY, create_axes, draw_captions, draw_disk, draw_edges
from manifoldnn.plot.disk import project_on_principal_plane, sample_geodesics
from manifoldnn.plot.text import draw_names

MAX_NODES = 5000
_MAX_DRAWN_RADIUS = 0.97
# A subtree with a larger fraction of the circle is split into several colors.
_MAX_COLORED_FRACTION = 0.25


class EmbeddedHierarchy(Protocol):
    """The attributes of `manifoldnn.tasks.NodeEmbeddings` that `hierarchy` reads."""

    ids: np.ndarray
    points: Tensor
    geometry: Geometry
    edge_index: Tensor | None


@dataclass
class _Sectors:
    """A radial tree layout. Angles are fractions of the circle.

    Attributes:
        order: The nodes in breadth-first order from the center.
        predecessors: Each node's neighbor on its path to the center.
        starts: The angle at which each node's sector starts.
        widths: The angular width of each node's sector.
    """

    order: np.ndarray
    predecessors: np.ndarray
    starts: np.ndarray
    widths: np.ndarray


@torch.no_grad()
def hierarchy(
    embeddings: EmbeddedHierarchy,
    *,
    center: str | None = None,
    max_names: int = 30,
    title: str = "",
    ax: Axes | None = None,
) -> Figure:
    """Draws an embedded hierarchy on a disk, with the names of the largest subtrees.

    A node's radius is proportional to its embedded distance from the center: at their true
    Poincaré radius, nearly all nodes would be on the boundary. Each subtree gets its own sector,
    since no projection to two dimensions keeps subtrees apart. Above 5,000 nodes, those with the
    widest sectors are drawn.

    Args:
        embeddings: The result of `embed_graph`, in any geometry.
        center: The id of the node at the center. By default the root, or the origin in a forest.
        max_names: The maximum number of names. A name that would overlap another is skipped.
        title: The title.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The figure that contains the axes.
    """
    ids, geometry, node_count = embeddings.ids, embeddings.geometry, len(embeddings.ids)
    if embeddings.edge_index is None:
        raise ValueError("embeddings.edge_index is None, so there is no hierarchy to draw.")
    edge_index, tangents = embeddings.edge_index.cpu(), geometry.log0(embeddings.points)
    roots = (edge_index[0].bincount(minlength=node_count) == 0).nonzero()[:, 0]
    # One more node, at the origin, is the parent of all roots.
    points = torch.cat([embeddings.points, geometry.exp0(torch.zeros_like(tangents[:1]))])
    root_edges = torch.stack([roots, torch.full_like(roots, node_count)])
    if center is None:
        center_index = int(roots[0]) if len(roots) == 1 else node_count
    elif len(matches := np.flatnonzero(ids == str(center))):
        center_index = int(matches[0])
    else:
        raise ValueError(f"center must be the id of an embedded node, but is {center!r}.")

    x, y = project_on_principal_plane(tangents.cpu().double()).T
    tree_edges = edge_index if len(roots) == 1 else torch.cat([edge_index, root_edges], 1)
    sectors = _assign_sectors(tree_edges.numpy(), center_index, np.append(y.atan2(x).numpy(), 0))
    nodes = sectors.order[sectors.order < node_count]
    nodes = nodes[np.argsort(-sectors.widths[nodes], kind="stable")[:MAX_NODES]]
    distances = geometry.dist(points[center_index][None], points[nodes]).cpu().double()
    radii = distances * (_MAX_DRAWN_RADIUS / distances.max().clamp(min=1e-12))
    widths = sectors.widths[nodes]
    angles = torch.from_numpy(2 * np.pi * (sectors.starts[nodes] + widths / 2))
    xy = torch.view_as_real(torch.polar(radii, angles))

    figure, axes = create_axes(ax, width=7.5)
    draw_disk(axes, 1.06)
    drawn_edges, _ = subgraph(
        torch.from_numpy(nodes), edge_index, relabel_nodes=True, num_nodes=node_count
    )
    drawn_edges = drawn_edges[:, drawn_edges.amax(0).argsort(stable=True)[: 2 * MAX_NODES]]
    emphasis = np.sqrt(widths[drawn_edges.numpy()].min(0))
    draw_edges(axes, sample_geodesics(*xy[drawn_edges]), emphasis)
    sizes, colors = 2 + 90 * np.sqrt(widths), _assign_colors(sectors, nodes)
    axes.scatter(xy[:, 0], xy[:, 1], sizes, colors, linewidths=0, zorder=3)
    origin_name = "the origin" if center_index == node_count else "the center"
    notes = [
        f"Radius: distance from {origin_name} in {tangents.size(1)} dimensions",
        "angle: one sector per subtree",
    ]
    if len(nodes) < node_count:
        notes.append(f"{len(nodes):,} of {node_count:,} nodes")
    draw_captions(axes, title, notes)
    draw_names(axes, zip(map(str, ids[nodes]), xy.tolist(), strict=True), max_names)
    return figure


def _assign_sectors(edge_index: np.ndarray, center: int, sort_keys: np.ndarray) -> _Sectors:
    """Divides each node's sector among its successors in a breadth-first tree, by subtree size."""
    node_count = len(sort_keys)
    children, parents = edge_index
    matrix = coo_array((np.ones(len(children)), (children, parents)), (node_count, node_count))
    # Only ancestors of the center are reached upward. Other nodes are reached from a parent.
    ancestors = breadth_first_order(matrix, center, return_predecessors=False)
    is_ancestor = np.isin(np.arange(node_count), ancestors)
    upward = matrix.multiply(is_ancestor[:, None]).tocsr()
    downward = matrix.multiply(~is_ancestor[:, None]).T.tocsr()
    traversable = upward + downward
    traversable.eliminate_zeros()
    order, predecessors = breadth_first_order(traversable, center)

    sizes = np.ones(node_count)
    for node in order[:0:-1].tolist():
        sizes[predecessors[node]] += sizes[node]
    nodes = order[1:]
    # An ancestor's subtree is most of the hierarchy, so its weight is capped by its siblings'.
    non_ancestor_sizes = np.bincount(predecessors[nodes], (sizes * ~is_ancestor)[nodes], node_count)
    weights = np.where(
        is_ancestor, np.minimum(sizes, non_ancestor_sizes[predecessors.clip(0)] + 1), sizes
    )
    totals = np.bincount(predecessors[nodes], weights[nodes], node_count)
    siblings = nodes[np.lexsort((sort_keys[nodes], predecessors[nodes]))]
    offsets = np.zeros(node_count)
    preceding_totals = (totals.cumsum() - totals)[predecessors[siblings]]
    offsets[siblings] = weights[siblings].cumsum() - weights[siblings] - preceding_totals

    starts, widths = np.zeros(node_count), np.ones(node_count)
    for node, predecessor in zip(nodes.tolist(), predecessors[nodes].tolist(), strict=True):
        unit_width = widths[predecessor] / totals[predecessor]
        starts[node] = starts[predecessor] + offsets[node] * unit_width
        widths[node] = min(weights[node] * unit_width, widths[predecessor])
    return _Sectors(order, predecessors, starts, widths)


def _assign_colors(sectors: _Sectors, nodes: np.ndarray) -> np.ndarray:
    """Returns an RGBA row for each of `nodes`, which are sorted by decreasing sector width."""
    colors = np.tile(GRAY, (len(sectors.widths), 1))
    is_wide = sectors.widths > _MAX_COLORED_FRACTION
    colors[is_wide] = (0.2, 0.2, 0.2, 1.0)
    unused_colors = iter(COLORS)
    for node in nodes[~is_wide[nodes]]:
        predecessor = sectors.predecessors[node]
        colors[node] = next(unused_colors, GRAY) if is_wide[predecessor] else colors[predecessor]
    return colors[nodes]
