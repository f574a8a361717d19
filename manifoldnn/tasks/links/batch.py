"""The batches of the link task, for full-batch and for sampled training."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from manifoldnn.tasks.definitions.batch import Batch
from manifoldnn.tasks.links.link_graph import LinkGraph
from manifoldnn.tasks.links.network import DecoderInputs, LinkNetwork
from manifoldnn.tasks.links.pair_sets import PairGrid, select_rows
from manifoldnn.tasks.links.ranking import RankingEvaluator
from manifoldnn.tasks.links.similarity import FeatureSimilarity, create_similarity
from manifoldnn.tasks.minibatch.batch import SampledBatch

# Each step of a full batch encodes the whole graph, so the number of steps is bounded.
_LINKS_PER_STEP = 2048
_MAX_STEP_COUNT = 8
_MODULE_CHUNK_SIZE = 2**20


@dataclass(frozen=True, eq=False, kw_only=True)
class LinkBatch(Batch):
    """Pairs of nodes, of which links have target 1 and non-edges have target 0.

    Attributes:
        link_graph: The training links, in which those that carry no message are masked.
        similarity: The cosines of the node features, if there are any.
        evaluator: In a validation or test batch, the ranking of its links.
    """

    link_graph: LinkGraph
    similarity: FeatureSimilarity | None
    evaluator: RankingEvaluator | None = None

    def select_pairs(self, target: int) -> Tensor:
        """Returns the items `(2, P)` with the given target, on the CPU."""
        return self.items[:, self.target == target].cpu()

    def steps(self, batch_size: int | None, fanout: int) -> Iterator[Batch]:
        assert self.target is not None
        step_count = count_steps(len(self.target) // 2)
        if step_count == 1:
            yield self
            return
        # The links of a query stay in one step, where they share the scores of its negatives.
        step_of_node = torch.randperm(self.link_graph.node_count) % step_count
        step_of_item = step_of_node.to(self.items.device)[self.items[0]]
        for step in step_of_item[self.target == 1].unique():
            is_selected = step_of_item == step
            yield self.asking(self.items[:, is_selected], self.target[is_selected])

    def encode_nodes(self, network: LinkNetwork) -> DecoderInputs:
        """Returns the decoder's inputs for all nodes."""
        read_points = partial(select_rows, self.points(network))
        return DecoderInputs(self.link_graph, read_points, self.similarity)

    def encode_step(
        self, network: LinkNetwork, negative_count: int
    ) -> tuple[DecoderInputs, Tensor]:
        """Returns the decoder's inputs for a training step, and its negatives in random order.

        There are at least `negative_count` negatives if the graph has that many candidates.
        """
        graph = self.link_graph
        return self.encode_nodes(network), graph.sample_candidates(graph.candidate_count)

    @torch.no_grad()
    def compute_query_scores(self, network: nn.Module) -> dict[str, np.ndarray] | None:
        """Returns the ranking metrics per query node, or `None` without an `evaluator`."""
        if self.evaluator is None:
            return None
        if isinstance(network, LinkNetwork):
            score = partial(network.score_pairs, self.encode_nodes(network))
        else:
            score = partial(self._score_with_module, network)
        return self.evaluator.compute_query_scores(score)

    def _score_with_module(self, module: nn.Module, grid: PairGrid) -> Tensor:
        """Scores a grid with a user's module, which maps a `Batch` of pairs to logits."""
        chunks = torch.cartesian_prod(grid.sources, grid.targets).split(_MODULE_CHUNK_SIZE)
        scores = [self.asking(chunk.T.contiguous()).logits(module).diff() for chunk in chunks]
        return torch.cat(scores).view(grid.shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledLinkBatch(LinkBatch, SampledBatch):
    """A `LinkBatch` whose steps encode a sampled subgraph, without the step's own links."""

    def steps(self, batch_size: int | None, fanout: int) -> Iterator[Batch]:
        return SampledBatch.steps(self, batch_size, fanout)

    def logits(self, network: nn.Module) -> Tensor:
        if not isinstance(network, LinkNetwork):
            return super().logits(network)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.fanout is not None):
            inputs = self._encode_subset(network, self.items.unique())
            return network.compute_logits(inputs, self.items)

    def encode_nodes(self, network: LinkNetwork) -> DecoderInputs:
        points = self.points(network)
        return DecoderInputs(
            self.link_graph, lambda nodes: points[nodes].to(self.device), self.similarity
        )

    def encode_step(
        self, network: LinkNetwork, negative_count: int
    ) -> tuple[DecoderInputs, Tensor]:
        negatives = self.link_graph.sample_candidates(negative_count)
        inputs = self._encode_subset(network, torch.cat([self.items.flatten(), negatives]).unique())
        return inputs, negatives

    def _encode_subset(self, network: LinkNetwork, sorted_nodes: Tensor) -> DecoderInputs:
        if self.fanout is None:
            graph, points = self.link_graph, self.graph.embed(network, sorted_nodes)
        else:
            graph = self.link_graph.mask_links(self.select_pairs(1))
            sample = self.graph.sample_subgraph(network, sorted_nodes, self.fanout, self.items)
            points = self.graph.forward_sampled(network, sample)

        def read_points(nodes: Tensor) -> Tensor:
            rows = torch.searchsorted(sorted_nodes, nodes.contiguous())
            return select_rows(points, rows).to(self.device)

        return DecoderInputs(graph, read_points, self.similarity)


def count_steps(link_count: int) -> int:
    """Returns the number of steps into which a full batch of `link_count` links is divided."""
    return min(math.ceil(link_count / _LINKS_PER_STEP), _MAX_STEP_COUNT)


def create_link_batch(batch: Batch, link_graph: LinkGraph, feature_count: int) -> LinkBatch:
    """Returns `batch` with the links that its edges form, and with its features' similarity."""
    values = {field.name: getattr(batch, field.name) for field in fields(batch)}
    is_sampled = isinstance(batch, SampledBatch)
    read_rows = values["graph"].read_rows if is_sampled else partial(select_rows, batch.x)
    similarity = create_similarity(read_rows, feature_count, link_graph.node_count)
    batch_class = SampledLinkBatch if is_sampled else LinkBatch
    return batch_class(**values, link_graph=link_graph, similarity=similarity)
