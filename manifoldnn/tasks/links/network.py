"""The network of the link task. Its attribute names are part of the file format."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from manifoldnn.nn import FermiDirac, InnerProduct
from manifoldnn.tasks.definitions.batch import Batch
from manifoldnn.tasks.definitions.network import Network
from manifoldnn.tasks.definitions.schema import Schema
from manifoldnn.tasks.links.heuristics import PARAMETER_GAIN, HeuristicScorer, Term
from manifoldnn.tasks.links.link_graph import LinkGraph
from manifoldnn.tasks.links.pair_sets import PairList, PairSet, RowReader, select_rows
from manifoldnn.tasks.links.similarity import FeatureSimilarity, create_similarity
from manifoldnn.tasks.settings import Settings

_CORRECTION_CHUNK_SIZE = 2**16
_SOFTMAX_TEMPERATURE = 0.3
# Learned node vectors need a higher learning rate than the weights that all nodes share.
_TABLE_GAIN = 5.0
# About a quarter of a great circle, so that the initial points cover a sphere.
_INITIAL_VECTOR_NORM = 1.5


@dataclass(frozen=True, eq=False)
class DecoderInputs:
    """The inputs of a link decoder.

    Attributes:
        graph: The links between all nodes.
        read_points: Returns the network's points of the given nodes.
        similarity: The cosines of their features. `None` if the graph has no features.
    """

    graph: LinkGraph
    read_points: RowReader
    similarity: FeatureSimilarity | None


class LinkNetwork(Network):
    """Computes the log-odds that two nodes are linked.

    Attributes:
        decoder: Scores two points.
        correction: With `decoder="neighbours"`, an MLP on that score and on neighbor counts.
        heuristics: With `decoder="hybrid"`, the terms for features, degrees and paths.
        mixture: With `decoder="hybrid"`, the parameters of the terms' weights and of the offset.
    """

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__(settings, schema, classify=False)
        self.feature_count, self.is_bipartite = schema.encoding.width, schema.bipartite
        has_softmax_loss = settings.loss == "softmax"
        self.decoder: FermiDirac | InnerProduct
        if settings.decoder == "inner-product":
            self.decoder = InnerProduct(geometry=self.geometry)
        else:
            temperature = _SOFTMAX_TEMPERATURE if has_softmax_loss else 1.0
            self.decoder = FermiDirac(t=temperature, geometry=self.geometry)
        self.correction: nn.Module | None = None
        self.heuristics: HeuristicScorer | None = None
        if settings.decoder == "neighbours":
            self.correction = nn.Sequential(nn.Linear(5, 32), nn.ReLU(), nn.Linear(32, 1))
        elif settings.decoder == "hybrid":
            self.heuristics = HeuristicScorer()
            self.mixture = nn.Parameter(torch.zeros(1 + HeuristicScorer.term_count + 1))
        self.input_gain = 1.0
        if has_softmax_loss and not schema.width:
            self._initialize_for_node_vectors()

    def encode_features(self, x: Tensor) -> Tensor:
        features = super().encode_features(x)
        return features if self.input_gain == 1 else self.input_gain * features

    def forward(self, batch: Batch) -> Tensor:
        """Returns the logits `(B, 2)` of no link and of a link for the pairs `batch.items`."""
        node_count, read_rows = len(batch.x), partial(select_rows, batch.x)
        graph = getattr(batch, "link_graph", None)
        if graph is None:
            if self.is_bipartite:
                raise TypeError("A bipartite link model needs a LinkBatch, not a plain Batch.")
            graph = LinkGraph.from_edges(batch.edge_index, node_count)
        similarity = create_similarity(read_rows, self.feature_count, node_count)
        inputs = DecoderInputs(graph, partial(select_rows, self.embed(batch)), similarity)
        return self.compute_logits(inputs, batch.items)

    def compute_logits(self, inputs: DecoderInputs, pairs: Tensor) -> Tensor:
        """Returns the logits `(B, 2)` of `pairs` `(2, B)`."""
        return convert_to_logits(self.score_pairs(inputs, PairList(*pairs.cpu())))

    def score_pairs(self, inputs: DecoderInputs, pairs: PairSet) -> Tensor:
        """Returns the log-odds of `pairs`, of shape `pairs.shape`."""
        if self.correction is not None:
            return self._add_correction(self.score_points(inputs, pairs), inputs.graph, pairs)
        if self.heuristics is None:
            return self.score_points(inputs, pairs)
        weights, offset = self.get_mixture_weights()

        def decode_weighted(x: Tensor, y: Tensor, indices: Tensor | None) -> Tensor:
            return torch.addcmul(offset, self._decode_points(x, y, indices), weights[0])

        scores = pairs.score_points(decode_weighted, inputs.read_points)
        for add_term, weight in zip(self.build_terms(inputs, pairs), weights[1:], strict=True):
            add_term(scores, weight)
        return scores

    def score_points(self, inputs: DecoderInputs, pairs: PairSet) -> Tensor:
        """Returns the scores of `decoder`, which depend on the points alone."""
        return pairs.score_points(self._decode_points, inputs.read_points)

    def build_terms(self, inputs: DecoderInputs, pairs: PairSet) -> list[Term]:
        """Returns the hybrid decoder's heuristic terms for `pairs`."""
        assert self.heuristics is not None
        return self.heuristics.build_terms(pairs, inputs.graph, inputs.similarity)

    def get_mixture_weights(self) -> tuple[Tensor, Tensor]:
        """Returns the weights of the points' score and of each heuristic, and the offset."""
        values = PARAMETER_GAIN * self.mixture
        return 0.5 * values[:-1].exp(), values[-1]

    def _initialize_for_node_vectors(self) -> None:
        assert self.table is not None
        self.input_gain = _TABLE_GAIN
        self.table.weight.data *= _INITIAL_VECTOR_NORM / _TABLE_GAIN
        # A random square matrix is nearly singular, which would reduce the effective dimension.
        for weight in self.gnn.parameters():
            if weight.dim() == 2 and weight.size(0) == weight.size(1):
                nn.init.orthogonal_(weight)

    def _decode_points(self, x: Tensor, y: Tensor, pairs: Tensor | None) -> Tensor:
        return self.decoder.score_all_pairs(x, y) if pairs is None else self.decoder(x, pairs)

    def _add_correction(self, scores: Tensor, graph: LinkGraph, pairs: PairSet) -> Tensor:
        """Adds an MLP of the score, both degrees, common neighbors and resource allocation."""
        assert self.correction is not None
        degrees = pairs.gather_values(graph.degrees)
        counts = [
            torch.minimum(*degrees),
            torch.maximum(*degrees),
            pairs.count_paths_dense(graph, torch.ones_like(graph.degrees)),
            pairs.count_paths_dense(graph, 1 / graph.degrees.clamp(min=1)),
        ]
        features = torch.stack([scores, *(count.to(scores) for count in counts)], dim=-1)
        chunks = features.flatten(0, -2).split(_CORRECTION_CHUNK_SIZE)
        corrections = torch.cat([self.correction(chunk.asinh()) for chunk in chunks])
        return scores + corrections.view(pairs.shape)


def convert_to_logits(log_odds: Tensor) -> Tensor:
    """Returns logits `(B, 2)`, so that links share the other tasks' binary loss and metrics."""
    return pad(log_odds[:, None], (1, 0))
