"""The link task."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from manifoldnn.data import DataError
from manifoldnn.tasks.definitions.base import Task
from manifoldnn.tasks.definitions.batch import Batch
from manifoldnn.tasks.definitions.candidates import Candidates
from manifoldnn.tasks.definitions.edge import find_visible_edges, split_edges
from manifoldnn.tasks.definitions.splits import PARTS, TEMPORAL, Split, encode_pairs, group_by_key
from manifoldnn.tasks.links.baselines import create_baselines
from manifoldnn.tasks.links.batch import LinkBatch, count_steps, create_link_batch
from manifoldnn.tasks.links.candidates import create_candidates
from manifoldnn.tasks.links.link_graph import LinkGraph
from manifoldnn.tasks.links.loss import MAX_GRID_SIZE, compute_ranking_loss, is_reserved_for_mixture
from manifoldnn.tasks.links.network import LinkNetwork, convert_to_logits
from manifoldnn.tasks.links.pair_sets import PairList
from manifoldnn.tasks.links.pairs import decode_pairs, find_keys, sample_non_edges
from manifoldnn.tasks.links.ranking import MIN_QUERY_COUNT, RANKING_METRICS, RankingEvaluator
from manifoldnn.tasks.metrics import Predictions
from manifoldnn.tasks.settings import Settings
from manifoldnn.tasks.training.distributed import SINGLE_PROCESS, ProcessGroup
from manifoldnn.tasks.training.evaluation import evaluate

# Above these numbers of (query, candidate) pairs, a sample of the queries is ranked.
_MAX_RANKED_PAIR_COUNTS = {"val": 2**23, "test": 2**29}
_MAX_INITIAL_LR, _WARMUP_INCREMENT = 0.01, 0.005
# Approximate CPU seconds for the heuristics of one step, and for one scored pair.
_STEP_COST = 0.04
_PAIR_COST = 4e-8


class LinkTask(Task):
    """Ranks the nodes that a node may be linked to, in either direction.

    A split indexes columns of `edge_index`, other than self-loops. For ROC AUC, validation and
    test each get as many true non-edges as links. Training samples its negatives from all pairs
    that are not training links: excluding the held-out links would leak them to the model.
    """

    name = "link"
    network = LinkNetwork
    default_fractions = (0.05, 0.10)
    geometries = ("euclidean", "lorentz", "sphere")

    @property
    def metrics(self) -> tuple[str, ...]:
        return (*RANKING_METRICS, "roc_auc", "average_precision")

    @property
    def metric(self) -> str:
        return self.settings.metric or "ndcg@20"

    def batches(self, part: str) -> Iterator[Batch]:
        yield self._sample_training_batch() if part == "train" else self._batches[part]

    def get_learning_rate(self, settings: Settings, epoch: int) -> float:
        # Adam's first steps move every weight by the full rate. At a high rate that inflates all
        # distances, and the correction that follows collapses the points onto one.
        warmup_limit = _MAX_INITIAL_LR + _WARMUP_INCREMENT * epoch
        return min(super().get_learning_rate(settings, epoch), warmup_limit)

    def compute_loss(self, network: nn.Module, batch: Batch, settings: Settings) -> Tensor:
        assert isinstance(batch, LinkBatch)
        links, non_edges = batch.select_pairs(1), batch.select_pairs(0)
        # A small sampled step may consist of non-edges only, and then has nothing to rank.
        if settings.loss == "binary" or not links.numel() or not isinstance(network, LinkNetwork):
            return super().compute_loss(network, batch, settings)
        inputs, negatives = batch.encode_step(network, settings.negatives)
        return compute_ranking_loss(
            network, inputs, links, non_edges, negatives, settings.negatives
        )

    def score_validation(
        self, network: nn.Module, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> tuple[float, float]:
        batch = self._batches["val"]
        if self.metric not in RANKING_METRICS:
            predictions = evaluate(network, [replace(batch, evaluator=None)], process_group)
            logits, target = map(torch.from_numpy, (predictions.logits, predictions.target))
            return predictions.score(self.metric), self.target.compute_loss(logits, target).item()
        # The non-edges are not scored: they depend on the test links, which they must avoid.
        scores = batch.compute_query_scores(network.eval())
        assert scores is not None
        values = torch.tensor([scores[self.metric].mean(), scores["loss"].mean()])
        score, loss = process_group.all_reduce_sum(values * process_group.is_rank_zero).tolist()
        return score, loss

    def heuristics(self) -> dict[str, Predictions]:
        """Returns the test predictions of degrees, path counts and feature similarity."""
        batch = self._batches["test"]
        assert batch.target is not None and batch.evaluator is not None
        return {
            name: Predictions(
                batch.target.cpu().numpy(),
                convert_to_logits(score(PairList(*batch.items.cpu()))).numpy(),
                batch.evaluator.compute_query_scores(score),
            )
            for name, score in create_baselines(batch.link_graph, batch.similarity).items()
        }

    def get_candidates(self) -> Candidates:
        step_count = count_steps(self._count_links_per_epoch())
        return create_candidates(has_features=self.encoding.width > 0, steps_per_epoch=step_count)

    def estimate_epoch_cost(self, settings: Settings) -> float:
        link_count, node_count = self._count_links_per_epoch(), self.graph.num_nodes
        step_count, negative_count = count_steps(link_count), min(settings.negatives, node_count)
        training_pairs = min(2 * link_count * negative_count, step_count * MAX_GRID_SIZE)
        ranked_pairs = min(2 * len(self.split.val), node_count, MIN_QUERY_COUNT) * node_count
        encoder_cost = super().estimate_epoch_cost(settings)
        pair_cost = _PAIR_COST * (training_pairs + ranked_pairs)
        return step_count * (encoder_cost + _STEP_COST) + pair_cost

    def _count_links_per_epoch(self) -> int:
        fraction = 1 if self.is_sampled else self.settings.held_back or 1
        return max(1, round(fraction * len(self.split.train)))

    @cached_property
    def _edge_keys(self) -> Tensor:
        return encode_pairs(self.graph.data.edge_index.cpu(), self.graph.num_nodes)

    def _load_labels(self) -> tuple[Tensor, list[str]]:
        sources, targets = self.graph.data.edge_index.cpu()
        if (is_loop := sources == targets).all():
            raise DataError(f"{self.graph.name} has no edges between different nodes to predict.")
        return torch.where(is_loop, -1, 1), ["no link", "link"]

    def _create_split(self) -> Split:
        split = split_edges(self.graph, self.strata, self.settings, self.default_fractions)
        if split.origin == TEMPORAL:
            return split
        # Each pair of nodes counts once, as the first of its parallel and reverse edges.
        first_columns, pair_of_column = group_by_key(self._edge_keys)
        train, val, test = (first_columns[pair_of_column[split[part]].unique()] for part in PARTS)
        return Split(train, val, test, split.origin)

    def _get_item_groups(self) -> Tensor:
        return self._edge_keys

    def _get_training_nodes(self) -> Tensor:
        return self.graph.data.edge_index.cpu()[:, self.split.train].unique()

    def _get_message_mask(self) -> Tensor:
        return find_visible_edges(self.graph, self.split)

    def _prepare_batches(self) -> None:
        node_count, source_count = self.graph.num_nodes, self.graph.num_sources
        keys = {part: self._edge_keys[self.split[part]].unique() for part in PARTS}
        edge_index = self.full_batch.edge_index
        link_graph = LinkGraph.from_edges(edge_index, node_count, source_count)
        self._full_batch = create_link_batch(
            self.full_batch.to(self.device), link_graph, self.encoding.width
        )
        self._training_keys = keys["train"]
        self._link_of_edge = find_keys(keys["train"], encode_pairs(edge_index, node_count))

        non_edge_keys = sample_non_edges(
            self._edge_keys[self.labels >= 0].unique(),
            node_count,
            len(keys["val"]) + len(keys["test"]),
            source_count=source_count,
            distinct=True,
            generator=torch.Generator().manual_seed(self.settings.seed),
        ).split([len(keys["val"]), len(keys["test"])])
        # The test ranking omits the validation links. The reverse would leak the test links.
        known_edges = torch.cat([edge_index, decode_pairs(keys["val"], node_count)], dim=1)
        known_graphs = {
            "val": link_graph,
            "test": LinkGraph.from_edges(known_edges, node_count, source_count),
        }
        self._batches: dict[str, LinkBatch] = {}
        for part, part_non_edges in zip(known_graphs, non_edge_keys, strict=True):
            evaluator = RankingEvaluator.from_links(
                decode_pairs(keys[part], node_count),
                known_graphs[part],
                _MAX_RANKED_PAIR_COUNTS[part],
                self.settings.seed,
            )
            batch = self._create_batch(keys[part], part_non_edges)
            self._batches[part] = replace(batch, evaluator=evaluator)

    def _sample_training_batch(self) -> LinkBatch:
        keys, node_count = self._training_keys, self.graph.num_nodes
        sample_non_edge_keys = partial(
            sample_non_edges, keys, node_count, source_count=self.graph.num_sources
        )
        if self.is_sampled or not self.settings.held_back:
            return self._create_batch(keys, sample_non_edge_keys(len(keys)))
        count = max(1, round(self.settings.held_back * len(keys)))
        supervised = torch.randperm(len(keys))[:count]
        if self.settings.decoder == "hybrid" and self.settings.loss == "softmax":
            # Even as a message, a link would leak into the encoder's weights.
            links = decode_pairs(keys, node_count)
            reserved = is_reserved_for_mixture(links, self._full_batch.link_graph).nonzero()[:, 0]
            supervised = torch.cat([supervised, reserved]).unique()
        batch = self._create_batch(keys[supervised], sample_non_edge_keys(len(supervised)))
        is_visible = torch.ones(len(keys) + 1, dtype=torch.bool).index_fill_(0, supervised, False)
        is_visible, weight = is_visible[self._link_of_edge], batch.edge_weight
        return replace(
            batch,
            edge_index=batch.edge_index[:, is_visible],
            edge_weight=None if weight is None else weight[is_visible],
            edge_attr=None,
            link_graph=batch.link_graph.mask_links(batch.select_pairs(1)),
        )

    def _create_batch(self, link_keys: Tensor, non_edge_keys: Tensor) -> LinkBatch:
        pairs = decode_pairs(torch.cat([link_keys, non_edge_keys]), self.graph.num_nodes)
        return self._full_batch.asking(pairs, (torch.arange(pairs.size(1)) < len(link_keys)).long())
