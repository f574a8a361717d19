"""The initial layout of a hierarchy: each subtree lies in a cone inside its parent's cone."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from manifoldnn.tasks.embedding.hierarchy import Hierarchy

# The radial distance at which a child's cone is about 0.7 times as wide as its parent's.
_LEVEL_SPACING = 0.7


def compute_preorder_ranges(hierarchy: Hierarchy) -> tuple[Tensor, Tensor]:
    """Return the start and the stop of each node's subtree in a preorder of the spanning forest."""
    parents, node_count = hierarchy.primary_parents, hierarchy.node_count
    sizes = torch.ones(node_count + 1, dtype=torch.long)
    for level in reversed(hierarchy.levels):
        sizes.index_add_(0, parents[level], sizes[level])
    starts = torch.full_like(sizes, -1)
    for level in hierarchy.levels:
        sorted_parents, order = parents[level].sort(stable=True)
        nodes = level[order]
        offsets = sizes[nodes].cumsum(0) - sizes[nodes]
        first_siblings = torch.searchsorted(sorted_parents, sorted_parents)
        starts[nodes] = starts[sorted_parents] + 1 + offsets - offsets[first_siblings]
    return starts[:-1], (starts + sizes)[:-1]


def compute_initial_radii(hierarchy: Hierarchy, dim: int, max_radius: float) -> Tensor:
    """Return radii that grow with the depth, and at which each cone can contain its subtree."""
    parents, node_count = hierarchy.primary_parents, hierarchy.node_count
    sizes = hierarchy.ancestors.values.bincount(minlength=node_count).double() + 1
    radii = max(1.25, 2 / (dim - 1)) * (node_count / sizes).log() + 0.05
    radii = torch.cat([radii * min(1, 0.9 * max_radius / float(radii.max())), radii.new_zeros(1)])
    heights = torch.zeros(node_count + 1, dtype=torch.long)
    for level in reversed(hierarchy.levels):
        heights.scatter_reduce_(0, parents[level], heights[level] + 1, "amax")
    for level in hierarchy.levels[1:]:
        parent_radii = radii[parents[level]]
        spacings = ((max_radius - parent_radii) / (heights[level] + 1)).clamp(max=_LEVEL_SPACING)
        radii[level] = radii[level].maximum(parent_radii + spacings)
    return radii[:-1]


def compute_initial_offsets(
    hierarchy: Hierarchy, dim: int, cone_angles: Tensor, preorder_sums: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each node's direction minus its primary parent's, and the scale of its steps.

    Args:
        hierarchy: The hierarchy.
        dim: The dimension.
        cone_angles: `[N]` cone angles at the initial radii.
        preorder_sums: `[N]` sums of the start and the stop of each subtree in the preorder.

    Returns:
        `[N, dim]` offsets and `[N, 1]` scales.
    """
    node_count, primary_parents = hierarchy.node_count, hierarchy.primary_parents
    parent_angles = pad(cone_angles, (0, 1), value=math.pi / 3)[primary_parents, None]
    if dim == 2:
        # Random directions would overlap on a circle, so each subtree gets its own sector.
        angles = preorder_sums.double() * (math.pi / node_count)
        directions = torch.stack([angles.cos(), angles.sin()], 1)
    else:
        directions = normalize(torch.randn(node_count, dim, dtype=torch.float64))
        for level in hierarchy.levels[1:]:
            rows, parents = hierarchy.parents.gather_entries(level)
            sums = directions.new_zeros(len(level), dim).index_add_(0, rows, directions[parents])
            perturbations = directions[level] * parent_angles[level] / 2
            directions[level] = normalize(normalize(sums) + perturbations)
    offsets = directions - pad(directions, (0, 0, 0, 1))[primary_parents]
    # In few dimensions, siblings fill the parent's cone, so each can move only within its own.
    scales = parent_angles * (cone_angles[:, None] / parent_angles) ** (1 / (dim - 1))
    # A node with several parents must be able to move the whole distance between them.
    lengths = offsets.norm(dim=1, keepdim=True) * (hierarchy.parents.counts[:, None] > 1)
    return offsets, scales.maximum(lengths)
