"""The hierarchy objective: each node is nearer to its ancestors than to any other node."""

import copy
import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from manifoldnn.geometry import Geometry
from manifoldnn.tasks.embedding.hierarchy import Hierarchy, NodeLists
from manifoldnn.tasks.embedding.initial_layout import (
    compute_initial_offsets,
    compute_initial_radii,
    compute_preorder_ranges,
)
from manifoldnn.tasks.embedding.objective import STEPS_PER_EPOCH, Objective
from manifoldnn.tasks.embedding.polar import PolarChart
from manifoldnn.tasks.embedding.ranking import score_ranking

MAX_FULLY_SCORED_NODE_COUNT = 100_000
SCORED_SAMPLE_SIZE = 5000

_MIN_BATCH_SIZE = 1000
# At radius 0 two points would coincide, where `dist` has no gradient.
_MIN_RADIUS = 1e-3
_MAX_POSITIVE_COUNT = 32
_HARD_NEGATIVE_COUNT = 6
_RANDOM_NEGATIVE_COUNT = 4
# In the estimate of a rank, one random negative represents this many nodes.
_RANDOM_NEGATIVE_WEIGHT = 50.0
_TEMPERATURE = 0.2
_MARGIN_WEIGHT = 0.12
_DIRECTION_LEARNING_RATE = 0.35
_RADIUS_LEARNING_RATE = 0.15
# Each walk from a node ends at a likely negative. Training steps alternate between halves.
_WALKS = (
    "child",
    "ancestor child",
    "parent child",
    "parent child negative",
    "parent negative",
    "negative child",
    "negative negative",
    "child negative",
    "negative parent",
    "negative parent child",
    "ancestor child negative",
    "random ancestor",
)


class HierarchyObjective(Objective):
    """Ranks ancestors against hard negatives, from a layout of the hierarchy as nested cones.

    A point is a radius and a direction. The direction is the sum of the offsets along the node's
    path in the spanning forest, so one offset moves a whole subtree, and it is learned in units
    of the parent's cone angle. A Riemannian step would instead turn a point at radius r by about
    exp(-r), where the ranking depends on angles of exp(-r/2).

    Args:
        full_hierarchy: The hierarchy with all edges. Only scoring reads it.
        hierarchy: The hierarchy to train on.
        held_out_edges: The `[2, H]` edges by which the two differ, if any.
        geometry: A float64 geometry. Its parameters stay fixed, since a ranking does
            not depend on the unit of length.
        dim: The dimension.
        device: The device of the parameters.
    """

    def __init__(
        self,
        full_hierarchy: Hierarchy,
        hierarchy: Hierarchy,
        held_out_edges: Tensor | None,
        geometry: Geometry,
        dim: int,
        device: torch.device,
    ) -> None:
        self.full_hierarchy, self.hierarchy = full_hierarchy, hierarchy
        self.held_out_edges, self.edge_index = held_out_edges, full_hierarchy.edge_index
        self.geometry = geometry.to(device).requires_grad_(False)
        node_count = hierarchy.node_count
        self.default_epoch_count = min(30, max(10, 1_250_000 // node_count))
        self.chart = PolarChart(geometry, dim, device)

        starts, stops = compute_preorder_ranges(hierarchy)
        self.preorder_ranges = starts.to(device), stops.to(device)
        radii = compute_initial_radii(hierarchy, dim, self.chart.max_radius)
        offsets, scales = compute_initial_offsets(
            hierarchy, dim, self.chart.compute_cone_angles(radii.to(device)).cpu(), starts + stops
        )
        self.offset_scales = scales.to(device)
        # In two dimensions a node cannot approach a distant parent without passing other subtrees.
        self.margin_weight = _MARGIN_WEIGHT * (dim - 2) / (dim - 1)
        self.offsets = (offsets.to(device) / self.offset_scales).requires_grad_()
        self.radii = radii.to(device).requires_grad_()
        self.optimizer = torch.optim.Adam(
            [
                {"params": [self.offsets], "lr": _DIRECTION_LEARNING_RATE / math.sqrt(dim)},
                {"params": [self.radii], "lr": _RADIUS_LEARNING_RATE},
            ],
            betas=(0.8, 0.95),
            eps=1e-8 / node_count,
            fused=True,
        )

        # In preorder, consecutive nodes read the same ancestors from the cache.
        preorder = starts.argsort()
        self.nodes = preorder[hierarchy.ancestors.counts[preorder] > 0]
        self.node_losses = torch.ones(len(self.nodes), dtype=torch.float64)
        self.hard_negatives = torch.randint(node_count, (node_count, _HARD_NEGATIVE_COUNT))
        self.step_count = 0

    def compute_loss(self) -> Tensor:
        with torch.no_grad():
            self.radii.clamp_(_MIN_RADIUS, self.chart.max_radius)
        batch = self._sample_batch()
        nodes = self.nodes[batch]
        positive_rows, positives = self.hierarchy.ancestors.gather_entries(
            nodes, _MAX_POSITIVE_COUNT
        )
        random_nodes = torch.randint(len(self.radii), (len(nodes), _RANDOM_NEGATIVE_COUNT))
        groups = [self.hard_negatives[nodes], self._propose_negatives(nodes), random_nodes]
        candidates, columns = torch.cat(groups, 1).sort(dim=1, stable=True)
        is_random = columns >= columns.size(1) - _RANDOM_NEGATIVE_COUNT
        weights = torch.where(is_random, _RANDOM_NEGATIVE_WEIGHT, 1.0)
        is_valid = self.hierarchy.is_negative(nodes[:, None], candidates)
        is_valid[:, 1:] &= candidates[:, 1:] != candidates[:, :-1]
        negative_rows, negative_columns = is_valid.nonzero().T

        points = self._compute_points()
        rows = torch.cat([positive_rows, negative_rows])
        pairs = torch.stack([nodes[rows], torch.cat([positives, candidates[is_valid]])])
        distances = self.geometry.pair_dist(points, points, pairs.to(points.device))
        logits = distances.cpu() / (-_TEMPERATURE * self.chart.unit)
        # The fill value is finite so that a row without negatives has finite gradients.
        negative_logits = logits.new_full(candidates.shape, -1e9)
        negative_logits[negative_rows, negative_columns] = logits[len(positives) :]
        hardest = negative_logits.detach().topk(_HARD_NEGATIVE_COUNT).indices
        self.hard_negatives[nodes] = candidates.gather(1, hardest)

        # The first term is a smooth log rank. Its gradient vanishes for an ancestor that is farther
        # than all sampled negatives. Such pairs dominate the mean rank, hence the second term.
        positive_logits = logits[: len(positives)]
        is_nearer = (negative_logits[positive_rows] - positive_logits[:, None]).sigmoid()
        log_ranks = (is_nearer * weights[positive_rows]).sum(1).log1p()
        margins = softplus(negative_logits.logsumexp(1)[positive_rows] - positive_logits)
        losses = log_ranks + self.margin_weight * margins
        self.node_losses[batch] = positive_rows.bincount(losses.detach(), len(nodes))
        self.step_count += 1
        return losses.sum() / len(nodes)

    @torch.no_grad()
    def compute_embedding(self) -> tuple[Geometry, Tensor]:
        self.radii.clamp_(_MIN_RADIUS, self.chart.max_radius)
        return copy.deepcopy(self.geometry).cpu(), self._compute_points().cpu()

    def compute_scores(self, geometry: Geometry, points: Tensor) -> dict[str, float]:
        hierarchy = self.hierarchy
        queries = _sample_queries(hierarchy.ancestors)
        scores = score_ranking(geometry, points, hierarchy, hierarchy.ancestors, queries)
        scores["scored_nodes"] = len(queries)
        if self.held_out_edges is not None:
            parents = NodeLists.from_pairs(self.held_out_edges, hierarchy.node_count)
            queries = _sample_queries(parents)
            held_out = score_ranking(geometry, points, self.full_hierarchy, parents, queries)
            scores |= {f"holdout_{name}": value for name, value in held_out.items()}
            scores["holdout_pairs"] = int(parents.counts[queries].sum())
        return scores

    def _compute_points(self) -> Tensor:
        # A subtree is a range of the preorder, so one prefix sum adds up every root path.
        starts, stops = self.preorder_ranges
        offsets = self.offsets * self.offset_scales
        changes = offsets.new_zeros(len(offsets) + 1, offsets.size(1)).index_add_(
            0, starts, offsets
        )
        directions = changes.index_add_(0, stops, offsets, alpha=-1).cumsum(0)
        return self.chart.compute_points(self.radii, directions.index_select(0, starts))

    def _sample_batch(self) -> Tensor:
        """Return indices into `nodes`, favoring those with a high loss at their last visit."""
        priorities = self.node_losses.sqrt() + 1e-12
        fraction = max(1 / STEPS_PER_EPOCH, _MIN_BATCH_SIZE / len(self.nodes))
        if fraction >= 1:
            return torch.arange(len(self.nodes))
        probabilities = fraction * (0.3 + 0.7 * priorities / priorities.mean())
        return (torch.rand(len(self.nodes)) < probabilities).nonzero()[:, 0]

    def _propose_negatives(self, nodes: Tensor) -> Tensor:
        """Return `[len(nodes), walks]` nodes that are likely to be near, as in NN-descent."""
        hierarchy = self.hierarchy
        samplers = {
            "parent": hierarchy.parents.sample_entries,
            "child": hierarchy.children.sample_entries,
            "ancestor": hierarchy.ancestors.sample_entries,
            "negative": self._sample_hard_negatives,
            "random": lambda nodes: torch.randint_like(nodes, hierarchy.node_count),
        }
        endpoints = []
        for walk in _WALKS[self.step_count % 2 :: 2]:
            endpoints.append(nodes)
            for relation in walk.split():
                endpoints[-1] = samplers[relation](endpoints[-1])
        return torch.stack(endpoints, 1)

    def _sample_hard_negatives(self, nodes: Tensor) -> Tensor:
        ranks = (torch.rand(len(nodes)).square() * _HARD_NEGATIVE_COUNT).long()
        return self.hard_negatives[nodes, ranks]


def _sample_queries(positives: NodeLists) -> Tensor:
    """Return the nodes that have positives, or a sample where scoring all would take too long."""
    queries = positives.counts.nonzero()[:, 0]
    if len(positives.counts) <= MAX_FULLY_SCORED_NODE_COUNT:
        return queries
    return queries[torch.randperm(len(queries))[:SCORED_SAMPLE_SIZE]]
