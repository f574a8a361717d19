"""Recall@k, NDCG@k and the reciprocal rank of held-out links, among all candidates."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from manifoldnn.tasks.links.link_graph import LinkGraph
from manifoldnn.tasks.links.pair_sets import PairGrid
from manifoldnn.tasks.top_k import split_range

CUTOFFS = (10, 20)
RANKING_METRICS = (*(f"{name}@{k}" for name in ("recall", "ndcg") for k in CUTOFFS), "mrr")
_BLOCK_ELEMENT_COUNT = 2**23
MIN_QUERY_COUNT = 1000
_MIN_BLOCK_ROW_COUNT = 16


@dataclass(frozen=True, eq=False)
class RankingEvaluator:
    """Ranks held-out links among all the candidates of their query nodes.

    Attributes:
        queries: The nodes that are evaluated, in ascending order.
        candidates: The nodes that are ranked, in random order. Ties go to the lower index.
        relevant_pairs: The held-out links as indices `(2, P)` in those two, sorted by query.
        known_graph: The links that are removed from each query's ranking.
    """

    queries: Tensor
    candidates: Tensor
    relevant_pairs: Tensor
    known_graph: LinkGraph

    @classmethod
    def from_links(
        cls, links: Tensor, known_graph: LinkGraph, max_pair_count: int, seed: int
    ) -> RankingEvaluator:
        """Prepares the ranking of the distinct `links` `(2, P)`.

        If that would score more than `max_pair_count` pairs, it uses a random sample of the
        queries, but at least `MIN_QUERY_COUNT`. Candidates are never sampled.
        """
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(known_graph.candidate_count, generator=generator)
        candidates = known_graph.candidates[order]
        links = known_graph.orient_links(links)
        queries = links[0].unique()
        query_count = max(MIN_QUERY_COUNT, max_pair_count // len(candidates))
        sample = torch.randperm(len(queries), generator=generator)[:query_count]
        queries = queries[sample.sort().values]
        links = links[:, torch.isin(links[0], queries)]
        columns = torch.from_numpy(known_graph.find_indices(candidates, links[1].numpy()))
        pairs = torch.stack([torch.searchsorted(queries, links[0].contiguous()), columns])
        return cls(queries, candidates, pairs[:, pairs[0].argsort(stable=True)], known_graph)

    @torch.no_grad()
    def compute_ranks(self, score: Callable[[PairGrid], Tensor]) -> np.ndarray:
        """Returns the rank of each held-out link under `score`, counted from 1."""
        rows, columns = self.relevant_pairs.numpy()
        ranks = np.empty(len(rows), np.int64)
        row_count = max(_MIN_BLOCK_ROW_COUNT, _BLOCK_ELEMENT_COUNT // len(self.candidates))
        for block in split_range(len(self.queries), row_count):
            grid = PairGrid(self.queries[block], self.candidates)
            scores = score(grid).cpu()
            if scores.max().isnan():
                raise FloatingPointError("The link scores contain NaN.")
            matrix = grid.mask_known_pairs(scores, self.known_graph).numpy()
            for index in range(*rows.searchsorted([block.start, block.stop])):
                row, column = matrix[rows[index] - block.start], columns[index]
                earlier_count = np.count_nonzero(row[:column] >= row[column])
                ranks[index] = 1 + earlier_count + np.count_nonzero(row[column:] > row[column])
        return ranks

    def compute_query_scores(self, score: Callable[[PairGrid], Tensor]) -> dict[str, np.ndarray]:
        """Returns each of `RANKING_METRICS` per query, and the mean log rank as `"loss"`."""
        rows, ranks = self.relevant_pairs[0].numpy(), self.compute_ranks(score)
        counts = np.bincount(rows)
        scores = {}
        for k in CUTOFFS:
            ideal_gains = (1 / np.log2(np.arange(2, k + 2))).cumsum()[counts.clip(max=k) - 1]
            scores[f"recall@{k}"] = np.bincount(rows, ranks <= k) / counts
            scores[f"ndcg@{k}"] = np.bincount(rows, (ranks <= k) / np.log2(ranks + 1)) / ideal_gains
        scores["mrr"] = 1 / np.minimum.reduceat(ranks, counts.cumsum() - counts)
        scores["loss"] = np.bincount(rows, np.log(ranks)) / counts
        return scores
