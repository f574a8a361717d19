"""Distances of many pairs of rows, with no pairs x columns tensor."""

from collections.abc import Callable

import torch
from torch import Tensor

from manifoldnn.geometry.math.common import Factors, Metric
from manifoldnn.kernels.backend import can_read_values, can_synchronize, get_backend
from manifoldnn.kernels.reference import supports_float64
from manifoldnn.sparse import Adjacency, GraphLike
from manifoldnn.sparse.topology import Topology

type Distance = Callable[[Tensor, Tensor], Tensor]

# From this many pairs on, a matrix product is worth a device synchronization.
_MIN_SYNCHRONIZED_PAIRS = 1 << 22


def compute_distances(dist: Distance, x: Tensor, y: Tensor, pairs: GraphLike | None) -> Tensor:
    """The definition of `Geometry.pair_dist`: `dist` on one block of pairs at a time."""
    if pairs is not None:
        return Adjacency(pairs).with_edge_attr(None).map_edges(dist, x, y)
    rows, columns = (torch.arange(points.size(0), device=points.device) for points in (x, y))
    index = torch.stack(torch.meshgrid(rows, columns, indexing="ij")).flatten(1)
    return compute_distances(dist, x, y, _build_pairs(index, x, y)).view(x.size(0), y.size(0))


def compute_metric_distances(
    metric: Metric, c: Tensor, dist: Distance, x: Tensor, y: Tensor, pairs: GraphLike | None
) -> Tensor:
    """Return `compute_distances(dist, x, y, pairs)`, where `dist` evaluates `metric`."""
    if x.shape[1:] != y.shape[1:] or x.device != y.device or 0 in x.shape or 0 in y.shape:
        return compute_distances(dist, x, y, pairs)
    if pairs is None:
        is_large = can_synchronize(x) and x.size(0) * y.size(0) >= _MIN_SYNCHRONIZED_PAIRS
        if x.dim() == 2 and (can_read_values(x) or (is_large and supports_float64(x))):
            return _compute_all_distances(metric, c, dist, x, y)
    elif (backend := get_backend(x)).can_index_pairs and x.dim() in (2, 3):
        index = Adjacency(pairs).with_size(x.size(0), y.size(0)).edge_index.to(x.device)
        if x.dim() == 2:
            return backend.map_pairs(metric.pair_formula, x, y, c, index)
        heads = torch.arange(x.size(1), device=x.device)
        index = (index[..., None] * len(heads) + heads).flatten(1)
        distances = backend.map_pairs(
            metric.pair_formula, x.flatten(0, 1), y.flatten(0, 1), c, index
        )
        return distances.view(-1, len(heads))
    return compute_distances(dist, x, y, pairs)


def _build_pairs(index: Tensor, x: Tensor, y: Tensor) -> Adjacency:
    return Adjacency.from_topology(Topology(index, (x.size(0), y.size(0))))


def _multiply_factors(x: Factors, y: Factors) -> Tensor:
    """Return the excess of all pairs. The scalars of `x` go into the smaller of two matrices."""
    right = torch.cat([y.right[:, :2], y.vectors * y.right[:, 2:]], 1).T
    if right.size(1) > right.size(0):
        return torch.cat([x.left[:, :2], x.vectors * x.left[:, 2:]], 1) @ right
    return torch.addmm(x.vectors @ right[2:] * x.left[:, 2:], x.left[:, :2], right[:2])


def _compute_all_distances(
    metric: Metric, c: Tensor, dist: Distance, x: Tensor, y: Tensor
) -> Tensor:
    """Return all distances from one float64 product, and recompute those in which it cancels."""
    dtype = torch.result_type(x, y)
    x_factors, y_factors = metric.factorize(x, c), metric.factorize(y, c)
    left, right, excess = x_factors.left, y_factors.right, _multiply_factors(x_factors, y_factors)
    distances = metric.convert_excess(excess, c, dtype).to(dtype)
    with torch.no_grad():
        # The excess errs by the float64 epsilon times the terms that cancel.
        left = left[:, :2].abs() * (1e-3 if dtype == torch.float64 else 1e-8)
        right, margin = right[:, :2].abs(), excess
        if metric.max_excess != torch.inf:
            margin = torch.minimum(excess, metric.max_excess - excess)
        # The second test is for an excess whose square root would overflow in `dtype`.
        limit = torch.finfo(torch.promote_types(dtype, torch.float32)).max / 4
        rows = ((margin.amin(1) <= left @ right.amax(0)) | (margin.amax(1) > limit)).nonzero()[:, 0]
        if len(rows) == 0:
            return distances
        margin = margin[rows]
        row_indices, columns = (
            ((margin <= left[rows] @ right.T) | (margin > limit)).nonzero().unbind(1)
        )
        index = torch.stack([rows[row_indices], columns])
    exact = compute_metric_distances(metric, c, dist, x, y, _build_pairs(index, x, y))
    return distances.index_put(tuple(index), exact)
