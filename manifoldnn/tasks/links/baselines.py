"""Link scores that need no training."""

import torch
from torch import Tensor

from manifoldnn.tasks.links.link_graph import LinkGraph
from manifoldnn.tasks.links.pair_sets import PairSet, Scorer
from manifoldnn.tasks.links.similarity import FeatureSimilarity

# Added to a float32 Adamic-Adar index in float64, a cosine of this weight only breaks ties.
_TIE_BREAK_WEIGHT = 1e-6


def create_baselines(graph: LinkGraph, similarity: FeatureSimilarity | None) -> dict[str, Scorer]:
    """Returns the scoring function of each baseline that applies to `graph`, by name."""

    def score_degrees(pairs: PairSet) -> Tensor:
        # The increments matter on trees, where a held-out leaf has no training link.
        source_degrees, target_degrees = pairs.gather_values(graph.degrees + 1)
        return source_degrees * target_degrees

    def score_common_neighbors(pairs: PairSet) -> Tensor:
        return pairs.count_paths_dense(graph, torch.ones(graph.node_count))

    def score_adamic_adar(pairs: PairSet) -> Tensor:
        return pairs.count_paths_dense(graph, 1 / graph.degrees.clamp(min=2).log())

    baselines: dict[str, Scorer] = {"degree": score_degrees, "Adamic-Adar": score_adamic_adar}
    if not graph.is_bipartite:
        baselines["common neighbours"] = score_common_neighbors
    if similarity is None:
        return baselines

    def score_similarity(pairs: PairSet) -> Tensor:
        scores = torch.zeros(pairs.shape)
        similarity.add_cosines(scores, pairs)
        return scores

    def score_with_tie_break(pairs: PairSet) -> Tensor:
        return (
            score_adamic_adar(pairs).double().add_(score_similarity(pairs), alpha=_TIE_BREAK_WEIGHT)
        )

    return baselines | {
        "feature similarity": score_similarity,
        "Adamic-Adar, then feature similarity": score_with_tie_break,
    }
