import networkx as nx
import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from manifoldnn import Euclidean, Lorentz, Poincare, Product, Sphere
from manifoldnn.tasks.embedding import ranking
from manifoldnn.tasks.embedding.hierarchy import Hierarchy, NodeLists
from tests.embedding.graphs import (
    Doubled,
    compute_all_distances,
    compute_ranking_by_brute_force,
    generate_dag,
    get_edge_index,
)

DAG = generate_dag(70, 0.4)


@pytest.fixture(autouse=True)
def _use_small_blocks(monkeypatch):
    monkeypatch.setattr(ranking, "_QUERY_BLOCK_SIZE", 16)
    monkeypatch.setattr(ranking, "_CANDIDATE_BLOCK_SIZE", 25)


def score_points(geometry, points, positives=None):
    hierarchy = Hierarchy(get_edge_index(DAG), list(map(str, DAG)))
    positives = positives or hierarchy.ancestors
    queries = positives.counts.nonzero()[:, 0]
    return ranking.score_ranking(geometry, points, hierarchy, positives, queries)


@pytest.mark.parametrize(
    "geometry",
    [Euclidean(), Lorentz(c=3), Poincare(), Sphere(), Product(Lorentz(), Sphere()), Doubled()],
    ids=repr,
)
def test_scores_match_brute_force(geometry):
    points = geometry.double().exp0(torch.randn(70, 4, dtype=torch.float64))
    expected = compute_ranking_by_brute_force(DAG, compute_all_distances(geometry, points))
    assert score_points(geometry, points) == pytest.approx(expected)


def test_map_matches_scikit_learn():
    points = torch.randn(70, 3, dtype=torch.float64)
    distances, precisions = torch.cdist(points, points).numpy(), []
    for node in range(1, 70):
        others = np.delete(np.arange(70), node)
        is_ancestor = np.isin(others, list(nx.descendants(DAG, node)))
        precisions.append(average_precision_score(is_ancestor, -distances[node, others]))
    assert score_points(Euclidean(), points)["map"] == pytest.approx(np.mean(precisions))


def test_scores_are_exact_where_minkowski_products_cancel():
    tangents = torch.tensor([24.0, 0, 0]) + 1e-9 * torch.randn(70, 3, dtype=torch.float64)
    points = Lorentz().exp0(tangents)
    expected = compute_ranking_by_brute_force(DAG, compute_all_distances(Lorentz(), points))
    assert score_points(Lorentz(), points) == pytest.approx(expected)


@pytest.mark.parametrize("geometry", [Euclidean(), Lorentz()], ids=repr)
def test_ties_count_against_a_collapsed_embedding(geometry):
    points = geometry.exp0(torch.ones(70, 3, dtype=torch.float64))
    expected = compute_ranking_by_brute_force(DAG, np.zeros((70, 70)).tolist())
    assert score_points(geometry, points) == pytest.approx(expected)


def test_held_out_parents_are_ranked_against_non_ancestors_only():
    edge_index = get_edge_index(DAG)[:, ::3]
    points = Lorentz().exp0(torch.randn(70, 3, dtype=torch.float64))
    positives = nx.to_dict_of_lists(nx.DiGraph(edge_index.T.tolist()))
    distances = compute_all_distances(Lorentz(), points)
    actual = score_points(Lorentz(), points, NodeLists.from_pairs(edge_index, 70))
    assert actual == pytest.approx(compute_ranking_by_brute_force(DAG, distances, positives))
