"""The distance objective: distances between points match shortest-path distances."""

import copy
import math

import torch
from torch import Tensor
from torch.nn.functional import relu, smooth_l1_loss

from manifoldnn.geometry import Geometry
from manifoldnn.tasks.embedding.geometries import is_scalable, scale_geometry
from manifoldnn.tasks.embedding.objective import STEPS_PER_EPOCH, Objective
from manifoldnn.tasks.embedding.shortest_paths import GraphMetric

MAX_TABLE_SIZE = 2**25
MIN_SOURCE_COUNT = 128
MAX_FULLY_SCORED_NODE_COUNT = 12_000
SCORED_SOURCE_COUNT = 128

_PAIRS_PER_STEP = 2**16
_MIN_PAIRS_PER_NODE, _MAX_PAIRS_PER_NODE = 2, 32
# The mean graph distance during training, in the unit in which the initial curvature is given.
_MEAN_DISTANCE = 3.0
_COORDINATE_LEARNING_RATE = 0.06
_CURVATURE_LEARNING_RATE = 0.03
_EDGE_LOSS_WEIGHT = 0.02
_MAX_HALVING_COUNT = 8
# Below this relative error, the loss is quadratic.
_SMOOTHING_ERROR = 0.005


class DistanceObjective(Objective):
    """Minimizes the mean of |d_space / d_graph - 1| over tangent vectors at the origin.

    A table holds the distances from each node to some sources in its own component. It covers all
    pairs while they fit in `MAX_TABLE_SIZE` entries, and grows linearly with the nodes beyond that.

    Args:
        metric: The distances to match.
        geometry: A float64 geometry on the CPU. Its parameters are learned.
        dim: The dimension.
        device: The device of the parameters.
    """

    def __init__(
        self, metric: GraphMetric, geometry: Geometry, dim: int, device: torch.device
    ) -> None:
        self.metric, node_count = metric, metric.node_count
        self.edge_index = metric.edge_index[:, metric.edge_index[0] < metric.edge_index[1]]
        self.max_component_size = int(metric.component_sizes.max())
        source_count = min(
            self.max_component_size, max(MIN_SOURCE_COUNT, MAX_TABLE_SIZE // node_count)
        )
        self.sources = metric.sample_sources(source_count)
        self.table = torch.empty(node_count, source_count, dtype=torch.float32)
        max_length = float(metric.lengths.max())
        for column, distances in enumerate(metric.compute_distances(self.sources)):
            self.table[:, column] = distances / max_length
        mean_distance = float(self.table.sum() / self.table.count_nonzero()) * max_length

        # Normalizing by the mean distance makes training independent of the unit of the weights.
        can_rescale = is_scalable(geometry, dim)
        self.unit = mean_distance / _MEAN_DISTANCE if can_rescale else 1.0
        self.table *= max_length / self.unit
        self.mean_distance = mean_distance / self.unit
        self.cumulative_weights = self.table.reciprocal().nan_to_num_(posinf=0).cumsum_(1)
        self.edges = (
            metric.find_shortest_edges() if source_count < self.max_component_size else None
        )
        self.pairs_per_node = min(
            max(_PAIRS_PER_STEP // node_count, _MIN_PAIRS_PER_NODE), _MAX_PAIRS_PER_NODE
        )
        step_count = 2**27 // (node_count * self.pairs_per_node)
        self.default_epoch_count = min(max(step_count // STEPS_PER_EPOCH, 40), 200)

        self.geometry = geometry.to(device)
        self.coordinates = self._initialize_coordinates(dim).to(device).requires_grad_()
        step_size = self.mean_distance * (1 if can_rescale else self._shrink_coordinates())
        self.optimizer = torch.optim.Adam(
            [
                {
                    "params": [self.coordinates],
                    "lr": _COORDINATE_LEARNING_RATE * step_size / math.sqrt(dim),
                },
                {"params": list(geometry.parameters()), "lr": _CURVATURE_LEARNING_RATE},
            ],
            betas=(0.6, 0.9),
            eps=1e-8 / (node_count * self.mean_distance),
            fused=True,
        )

    def compute_loss(self) -> Tensor:
        metric, points = self.metric, self.geometry.exp0(self.coordinates)
        # The gradient of a relative error is proportional to 1 / d_graph. Sampling pairs in that
        # proportion keeps the rare near pairs from dominating the variance.
        totals = self.cumulative_weights[:, -1:]
        quantiles = totals * torch.rand(metric.node_count, self.pairs_per_node, dtype=totals.dtype)
        columns = torch.searchsorted(self.cumulative_weights, quantiles)
        expected = self.table.gather(1, columns)
        nodes = torch.arange(metric.node_count)
        sources = self.sources[columns, metric.components[:, None]]
        pairs = torch.stack([nodes.repeat_interleave(self.pairs_per_node), sources.flatten()])
        weights = expected * totals / len(self.sources)
        loss = self._compute_pair_loss(points, pairs, expected.flatten(), weights.flatten())
        if self.edges is not None:
            # Distances to the sampled sources barely constrain a node's neighborhood.
            edge_index, lengths = self.edges
            sample = torch.randint(len(lengths), (metric.node_count,))
            weights = torch.full((len(sample),), _EDGE_LOSS_WEIGHT)
            expected = lengths[sample] / self.unit
            loss = loss + self._compute_pair_loss(points, edge_index[:, sample], expected, weights)
        if len(metric.component_sizes) > 1:
            # Nodes of different components have no distance, so a margin loss separates them.
            pairs = torch.stack([nodes, torch.randperm(metric.node_count)])
            pairs = pairs[:, metric.components != metric.components[pairs[1]]]
            distances = self.geometry.pair_dist(points, points, pairs.to(points.device))
            overlap = relu(1 - distances / (2 * self.mean_distance)).square().sum()
            loss = loss + overlap / metric.node_count
        return loss

    @torch.no_grad()
    def compute_embedding(self) -> tuple[Geometry, Tensor]:
        geometry = copy.deepcopy(self.geometry).cpu()
        if self.unit != 1:
            geometry = scale_geometry(geometry, self.unit).double()
        return geometry, geometry.exp0(self.coordinates.cpu() * self.unit)

    @torch.no_grad()
    def compute_scores(self, geometry: Geometry, points: Tensor) -> dict[str, float]:
        metric = self.metric
        is_exact = self.max_component_size * metric.node_count <= MAX_FULLY_SCORED_NODE_COUNT**2
        source_count = self.max_component_size if is_exact else SCORED_SOURCE_COUNT
        # A new sample, since the score of the training sources would be biased.
        sources = metric.sample_sources(min(source_count, self.max_component_size))
        sizes = metric.component_sizes[metric.components]
        # Each source represents an equal fraction of the nodes of its component.
        weights = sizes.double() / sizes.clamp(max=len(sources))
        error_sum, pair_count = 0.0, 0
        for index, expected in enumerate(metric.compute_distances(sources)):
            nodes = ((expected > 0) & (index < sizes)).nonzero()[:, 0]
            pairs = torch.stack([sources[index, metric.components[nodes]], nodes])
            errors = (geometry.pair_dist(points, points, pairs) / expected[nodes] - 1).abs()
            error_sum += float(errors @ weights[nodes])
            pair_count += len(nodes)
        return {"distortion": error_sum / int((sizes - 1).sum()), "scored_pairs": pair_count}

    def _compute_pair_loss(
        self, points: Tensor, pairs: Tensor, expected: Tensor, weights: Tensor
    ) -> Tensor:
        is_distinct = expected > 0
        distances = self.geometry.pair_dist(points, points, pairs[:, is_distinct].to(points.device))
        ratios = distances / expected[is_distinct].to(distances)
        errors = smooth_l1_loss(
            ratios, torch.ones_like(ratios), beta=_SMOOTHING_ERROR, reduction="none"
        )
        return errors @ weights[is_distinct].to(errors) / len(expected)

    @torch.no_grad()
    def _shrink_coordinates(self) -> float:
        """Halve the coordinates while that lowers the loss, and return the total factor.

        A fixed curvature can map the Euclidean layout outside the boundary of a ball, where points
        are clipped and get no gradient.
        """
        factor, loss = 1.0, self.compute_loss()
        for _ in range(_MAX_HALVING_COUNT):
            self.coordinates /= 2
            previous_loss, loss = loss, self.compute_loss()
            if loss >= previous_loss:
                self.coordinates *= 2
                break
            factor /= 2
        return factor

    def _initialize_coordinates(self, dim: int) -> Tensor:
        """Return a pivot MDS layout, with components at random centers."""
        components, sizes = self.metric.components, self.metric.component_sizes
        distances = self.table[:, :64]
        products = distances.square()
        products -= products.mean(1, keepdim=True)
        sums = products.new_zeros(len(sizes), products.size(1)).index_add_(0, components, products)
        products -= (sums / sizes[:, None])[components]
        values, vectors = torch.linalg.eigh((products.T @ products).double())
        values, vectors = values[-dim:].clamp(min=1e-6 * float(values[-1])), vectors[:, -dim:]
        layout = (products @ (vectors * values**-0.25).to(products)).double()
        # A random rotation gives each factor of a product a part of every principal direction.
        rotation = torch.linalg.qr(torch.randn(dim, dim, dtype=torch.float64)).Q
        layout = layout @ rotation[: layout.size(1)]

        # Each component gets the mean squared distance that it has in the graph.
        expected = components.bincount(distances.square().mean(1).double())
        actual = 2 * components.bincount(layout.square().sum(1))
        layout *= (expected / actual.clamp(min=1e-30)).sqrt()[components, None]
        centers = torch.randn(len(sizes), dim, dtype=torch.float64) * (1 + math.log(len(sizes)) / 2)
        centers[sizes.argmax()] = 0
        noise = 0.02 * torch.randn_like(layout)
        return layout + (centers[components] + noise) * (self.mean_distance / math.sqrt(dim))
