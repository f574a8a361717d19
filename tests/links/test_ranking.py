"""Ranking metrics and baselines, against brute force, networkx and scikit-learn."""

import networkx as nx
import numpy as np
import pytest
import torch
from sklearn.metrics import ndcg_score
from sklearn.metrics.pairwise import cosine_similarity
from torch import nn

from manifoldnn.data import Graph
from manifoldnn.tasks import TASKS, Settings, evaluate, train
from manifoldnn.tasks.links import ranking
from manifoldnn.tasks.links.link_graph import LinkGraph
from manifoldnn.tasks.links.pair_sets import PairGrid
from manifoldnn.tasks.links.ranking import RANKING_METRICS, RankingEvaluator
from manifoldnn.tasks.links.similarity import FeatureSimilarity


def build_networkx_graphs(graph, split):
    """Return the training, validation and test links, each as a graph on all nodes."""
    graphs = [nx.empty_graph(graph.num_nodes) for _ in range(3)]
    for part_graph, columns in zip(graphs, (split.train, split.val, split.test), strict=True):
        part_graph.add_edges_from(graph.data.edge_index[:, columns].T.tolist())
    return graphs


def compute_expected_metrics(score, relevant, known, source_count=None):
    """Sort all candidates of each query by `score(query, candidate)`, and average the metrics."""
    rows = []
    for query in range(source_count or len(relevant)):
        if not relevant[query]:
            continue
        candidates = set(range(source_count or 0, len(relevant))) - {query, *known[query]}
        order = sorted(candidates, key=lambda candidate: score(query, candidate), reverse=True)
        hits = [candidate in relevant[query] for candidate in order]
        row = {"mrr": 1 / (hits.index(True) + 1)}
        for k in (10, 20):
            row[f"recall@{k}"] = sum(hits[:k]) / sum(hits)
            row[f"ndcg@{k}"] = ndcg_score([hits], [-np.arange(len(hits))], k=k)
        rows.append(row)
    return {name: np.mean([row[name] for row in rows]) for name in RANKING_METRICS}


@pytest.mark.parametrize("batch_size", [None, 256])
def test_model_scores_match_brute_force(batch_size, graph, monkeypatch):
    monkeypatch.setattr(ranking, "_BLOCK_ELEMENT_COUNT", 1)
    model = train(graph, "link", epochs=3, test=0.3, batch_size=batch_size, progress=False)
    training, val, test = build_networkx_graphs(graph, model.split)
    pairs = torch.tensor(list(training.edges)).T
    graph.data.edge_index = torch.cat([pairs, pairs.flip(0)], dim=1)
    all_pairs = torch.cartesian_prod(torch.arange(120), torch.arange(120)).T
    matrix = model.predict(graph, all_pairs)["probability"].to_numpy().reshape(120, 120)
    for part, relevant, known in ("val", val, training), ("test", test, nx.compose(training, val)):
        expected = compute_expected_metrics(matrix.item, relevant, known, graph.num_sources)
        actual = {name: model.scores[part][name] for name in RANKING_METRICS}
        assert actual == pytest.approx(expected, abs=1e-4)


def test_baselines_match_networkx_on_the_training_links(data):
    graph = Graph.from_pyg(data)
    task = TASKS["link"](graph, Settings(test=0.3))
    training, val, test = build_networkx_graphs(graph, task.split)
    batch, baselines = next(task.batches("test")), task.heuristics()
    cosines = cosine_similarity(batch.x.numpy())

    def compute_adamic_adar(u, v):
        return round(next(nx.adamic_adar_index(training, [(u, v)]))[2], 5)

    references = {
        "degree": lambda u, v: (training.degree[u] + 1) * (training.degree[v] + 1),
        "common neighbours": lambda u, v: len(nx.common_neighbors(training, u, v)),
        "Adamic-Adar": compute_adamic_adar,
        "feature similarity": cosines.item,
    }
    for name, score in references.items():
        expected = [score(u, v) for u, v in batch.items.T.tolist()]
        np.testing.assert_allclose(baselines[name].logits[:, 1], expected, atol=1e-4)
    expected = compute_expected_metrics(
        lambda u, v: (compute_adamic_adar(u, v), cosines[u, v]), test, nx.compose(training, val)
    )
    actual = baselines["Adamic-Adar, then feature similarity"].scores(RANKING_METRICS)
    assert actual == pytest.approx(expected)


def test_a_query_with_more_links_than_k_can_reach_ndcg_one():
    known = LinkGraph.from_edges(torch.tensor([[0], [99]]), 100, source_count=1)
    links = torch.stack([torch.zeros(25, dtype=torch.long), torch.arange(1, 26)])
    evaluator = RankingEvaluator.from_links(links, known, 10**6, seed=0)
    scores = evaluator.compute_query_scores(lambda grid: -grid.targets[None].float())
    actual = [scores[name].item() for name in ("ndcg@20", "recall@20", "recall@10", "mrr")]
    assert actual == pytest.approx([1, 20 / 25, 10 / 25, 1])


def test_constant_scores_rank_at_chance_regardless_of_node_order():
    known = LinkGraph.from_edges(torch.tensor([[0], [999]]), 1000, source_count=500)
    links = torch.stack([torch.arange(100), torch.arange(500, 600)])
    evaluator = RankingEvaluator.from_links(links, known, 10**6, seed=0)
    ranks = evaluator.compute_ranks(lambda grid: torch.zeros(grid.shape))
    assert ranks.mean() == pytest.approx(250, abs=45)


def test_a_large_graph_samples_queries_but_ranks_all_candidates(monkeypatch):
    monkeypatch.setattr(ranking, "MIN_QUERY_COUNT", 5)
    known = LinkGraph.from_edges(torch.tensor([[99], [100]]), 200, source_count=100)
    links = torch.stack([torch.arange(50).repeat(2), torch.arange(100, 200)])
    evaluator = RankingEvaluator.from_links(links, known, max_pair_count=800, seed=0)
    ranks = evaluator.compute_ranks(lambda grid: -grid.targets.expand(grid.shape).float())
    assert len(evaluator.queries) == 8
    assert ranks.tolist() == [q + offset for q in evaluator.queries.tolist() for offset in (1, 51)]


def test_evaluate_ranks_with_any_module_that_maps_a_batch_to_logits(data):
    class CosineModule(nn.Module):
        def forward(self, batch):
            cosines = torch.cosine_similarity(*batch.x[batch.items])
            return torch.stack([-cosines, cosines], dim=1)

    task = TASKS["link"](Graph.from_pyg(data), Settings())
    expected = task.heuristics()["feature similarity"].scores(task.metrics)
    actual = evaluate(CosineModule(), task.batches("test")).scores(task.metrics)
    assert actual == pytest.approx(expected) and actual.keys() == set(task.metrics)


@pytest.mark.parametrize("density", [0.05, 1.0])
def test_cosines_of_sparse_and_dense_features_match_scikit_learn(density):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(40, 101, generator=generator)
    x = x * (torch.rand(x.shape, generator=generator) < density)
    x[3] = 0
    grid, actual = PairGrid(torch.arange(0, 40, 3), torch.arange(40).flip(0)), torch.ones(14, 40)
    FeatureSimilarity(x.__getitem__, width=100, node_count=40).add_cosines(actual, grid, 2.0)
    expected = 1 + 2 * cosine_similarity(x[grid.sources, :100], x[grid.targets, :100])
    np.testing.assert_allclose(actual, expected, atol=1e-5)
