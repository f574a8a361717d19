"""The learned terms of the hybrid decoder that need no embedding: features, degrees and paths."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from manifoldnn.tasks.links.link_graph import LinkGraph
from manifoldnn.tasks.links.pair_sets import PairSet, select_rows
from manifoldnn.tasks.links.similarity import FeatureSimilarity

# An interior node of a path has the weight degree ** -exponent. For paths of two edges these give
# the common neighbors and the resource allocation index.
_PATH_EXPONENTS = (0.0, 1.0)
_BIPARTITE_PATH_EXPONENTS = (0.5,)
_DEGREE_FACTOR_SIGNS = (1.0, 1.0, -1.0, -1.0)
_HIDDEN_CHANNELS = 16
# Adam moves a parameter by about `lr` per step, and these terms must converge before the encoder
# overfits. Scaling the parameters raises their effective learning rate.
PARAMETER_GAIN = 3.0

type Term = Callable[[Tensor, Tensor | float], None]
"""Adds a term's scores, times the weight in its second argument, to its first argument."""


class HeuristicScorer(nn.Module):
    """Scores a pair (u, v) as the sum of three terms that are symmetric in u and v.

    - Features: `w * cos(x_u, x_v)`.
    - Degrees: `b(u) + b(v) + f(u) . S f(v)`, where the diagonal matrix `S` holds signs.
    - Paths: `w_k * log(1 + count_k(u, v) * s_k(u) * s_k(v))`, summed over the path weightings k.

    `b`, `f` and `s` are outputs of an MLP on a node's degree and side. No parameter belongs to
    one node or one feature, so this module cannot memorize the training links.
    """

    term_count = 3

    def __init__(self) -> None:
        super().__init__()
        self.feature_weight = nn.Parameter(torch.zeros(()))
        self.path_weights = nn.Parameter(torch.zeros(len(_PATH_EXPONENTS)))
        output_count = 1 + len(_DEGREE_FACTOR_SIGNS) + len(_PATH_EXPONENTS)
        output = nn.Linear(_HIDDEN_CHANNELS, output_count, bias=False)
        nn.init.normal_(output.weight, std=0.02)
        self.node_mlp = nn.Sequential(nn.Linear(3, _HIDDEN_CHANNELS), nn.ReLU(), output)

    def build_terms(
        self, pairs: PairSet, graph: LinkGraph, similarity: FeatureSimilarity | None
    ) -> list[Term]:
        """Returns the three terms. They accumulate in place, because a grid can be large."""
        table, table_rows = self._encode_degrees(graph)
        bias, factors, log_scales = table.split(
            [1, len(_DEGREE_FACTOR_SIGNS), len(_PATH_EXPONENTS)], 1
        )

        def read_rows(matrix: Tensor, nodes: Tensor) -> Tensor:
            return select_rows(matrix, table_rows[nodes])

        def add_features(out: Tensor, weight: Tensor | float) -> None:
            if similarity is not None:
                scale = 5 * (1 + PARAMETER_GAIN * self.feature_weight)
                similarity.add_cosines(out, pairs, weight * scale)

        def add_degrees(out: Tensor, weight: Tensor | float) -> None:
            ones, signs = torch.ones_like(bias), bias.new_tensor(_DEGREE_FACTOR_SIGNS)
            left = weight * torch.cat([bias, ones, factors * signs], dim=1)
            right = torch.cat([ones, bias, factors], dim=1)
            pairs.add_products(out, partial(read_rows, left), partial(read_rows, right))

        def add_paths(out: Tensor, weight: Tensor | float) -> None:
            exponents = _BIPARTITE_PATH_EXPONENTS if graph.is_bipartite else _PATH_EXPONENTS
            for index, exponent in enumerate(exponents):
                counts = pairs.count_paths(graph, graph.degrees.clamp(min=1) ** -exponent)
                scales = (1 + log_scales[:, index]).clamp(max=20).exp()
                source_scales = _gather_elements(read_rows(scales, pairs.sources), counts.rows)
                target_scales = _gather_elements(read_rows(scales, pairs.targets), counts.columns)
                values = counts.values.to(out) * source_scales * target_scales
                scale = (1.5 + PARAMETER_GAIN * self.path_weights[index]) / len(exponents)
                counts.add_scores(out, weight * scale * values.log1p())

        return [add_features, add_degrees, add_paths]

    def _encode_degrees(self, graph: LinkGraph) -> tuple[Tensor, Tensor]:
        """Returns the MLP's output for each distinct (degree, side), and each node's row in it."""
        keys, table_rows = graph.degree_groups
        degrees, is_source = (keys // 2).float(), keys % 2
        inputs = torch.stack([degrees.log1p() - 1.5, degrees == 0, is_source], dim=1)
        return PARAMETER_GAIN * self.node_mlp(inputs.to(self.path_weights)), table_rows


def _gather_elements(vector: Tensor, indices: Tensor) -> Tensor:
    # Unlike advanced indexing, index_select has a deterministic backward pass on the CPU.
    return select_rows(vector, indices.flatten()).view(indices.shape)
