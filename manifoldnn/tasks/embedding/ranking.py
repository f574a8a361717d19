"""Exact mean average precision and mean rank of ancestors among all non-ancestors."""

from collections.abc import Iterator

import torch
from torch import Tensor

from manifoldnn.geometry import Geometry
from manifoldnn.tasks.embedding.hierarchy import Hierarchy, NodeLists
from manifoldnn.tasks.top_k import find_true_entries, split_range

_QUERY_BLOCK_SIZE = 128
_CANDIDATE_BLOCK_SIZE = 2048
# A bound on the relative rounding error of a float64 Minkowski product.
_PRODUCT_TOLERANCE = 1e-14


@torch.no_grad()
def score_ranking(
    geometry: Geometry, points: Tensor, hierarchy: Hierarchy, positives: NodeLists, queries: Tensor
) -> dict[str, float]:
    """Rank the positives of each query by distance, against all of its non-ancestors.

    The rank of a positive is one plus the number of non-ancestors that are at least as near, so
    ties count against it.

    Args:
        geometry: The geometry of `points`.
        points: `[N, columns]` points on the CPU.
        hierarchy: Defines the non-ancestors.
        positives: The ancestors to rank.
        queries: The nodes to score. Each has at least one positive.

    Returns:
        `map`, the mean over queries of the average precision, and `mean_rank`, the mean over pairs.
    """
    hyperboloid = geometry.to_hyperboloid(points)
    precision_sum = rank_sum = 0.0
    for nodes in queries.split(_QUERY_BLOCK_SIZE):
        rows, ancestors = positives.gather_entries(nodes)
        counts = positives.counts[nodes]
        stops = counts.cumsum(0)
        distances = geometry.dist(points[nodes[rows]], points[ancestors])
        # One sorted key for all rows: twice the row, plus the distance scaled to at most 1.
        scale = distances.max().clamp(min=1e-300)
        keys, order = (2 * rows + distances / scale).sort()
        farthest = order[stops - 1]
        if hyperboloid is None:
            blocks = _scan_distances(geometry, points, nodes, distances[farthest])
        else:
            blocks = _scan_products(geometry, points, hyperboloid, nodes, ancestors[farthest])

        histogram = torch.zeros(len(keys), dtype=torch.long)
        for near_rows, candidates, near_distances in blocks:
            indices = torch.searchsorted(keys, 2 * near_rows + near_distances / scale)
            is_counted = indices < stops[near_rows]
            is_counted &= hierarchy.is_negative(nodes[near_rows], candidates)
            histogram += indices[is_counted].bincount(minlength=len(keys))
        cumulative = histogram.cumsum(0)
        starts = (stops - counts)[rows]
        negative_counts = cumulative - (cumulative - histogram)[starts]
        positive_counts = (torch.arange(len(keys)) - starts + 1).double()
        precisions = positive_counts / (positive_counts + negative_counts)
        precision_sum += float((precisions / counts[rows]).sum())
        rank_sum += float((negative_counts + 1).sum())
    pair_count = int(positives.counts[queries].sum())
    return {"map": precision_sum / len(queries), "mean_rank": rank_sum / pair_count}


def _find_entries_below(block: Tensor, limits: Tensor, column_start: int) -> Tensor:
    """Return the `[2, P]` rows and columns of the entries that are at most their row's limit."""
    entries = find_true_entries(block.numpy() <= limits.numpy()[:, None])
    entries[1] += column_start
    return entries


def _scan_distances(
    geometry: Geometry, points: Tensor, nodes: Tensor, radii: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the row, the candidate and the distance of each point within a node's radius."""
    for block in split_range(len(points), _CANDIDATE_BLOCK_SIZE):
        distances = geometry.pair_dist(points[nodes], points[block])
        rows, candidates = _find_entries_below(distances, radii * (1 + 1e-9), block.start)
        yield rows, candidates, distances[rows, candidates - block.start]


def _scan_products(
    geometry: Geometry, points: Tensor, hyperboloid: Tensor, nodes: Tensor, farthest: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield a superset of the result of `_scan_distances`, at the cost of a matrix product.

    The Minkowski product increases with the distance. It cancels far from the origin, so it only
    selects candidates, with a margin for its rounding error, and `dist` measures them.
    """
    time, space = hyperboloid[nodes, :1], hyperboloid[nodes, 1:]
    upper_bound = torch.cat([time * (1 + _PRODUCT_TOLERANCE), -space], 1)
    lower_bound = torch.cat([time * (1 - _PRODUCT_TOLERANCE), -space], 1)
    limits = (upper_bound * hyperboloid[farthest]).sum(1)
    pending: list[Tensor] = []
    for block in split_range(len(points), _CANDIDATE_BLOCK_SIZE):
        pending.append(_find_entries_below(lower_bound @ hyperboloid[block].T, limits, block.start))
        if block.stop == len(points) or sum(pairs.size(1) for pairs in pending) > 2**16:
            rows, candidates = torch.cat(pending, 1)
            pending.clear()
            yield rows, candidates, geometry.dist(points[nodes[rows]], points[candidates])
