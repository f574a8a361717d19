import math
import random
from functools import partial

import geoopt
import networkx as nx
import pytest
import torch

from manifoldnn import GeooptGeometry, Lorentz, Product, Sphere
from manifoldnn.data import DataError
from manifoldnn.tasks import embed_graph
from manifoldnn.tasks.embedding import distance_objective
from tests.embedding.graphs import (
    Doubled,
    Sinh,
    compute_distortion_by_brute_force,
    create_graph,
    generate_dag,
)

embed_distances = partial(embed_graph, objective="distance", epochs=10, progress=False)


def add_weights(nx_graph, scale=1.0):
    generator = random.Random(0)
    for *_, attributes in nx_graph.edges(data=True):
        attributes["weight"] = scale * generator.uniform(0.5, 3)
    return nx_graph


NX_GRAPHS = {
    "one edge": nx.path_graph(2),
    "tree": nx.balanced_tree(3, 2),
    "weighted": add_weights(nx.grid_2d_graph(5, 5)),
    "disconnected": nx.disjoint_union_all(
        [nx.balanced_tree(2, 3), nx.cycle_graph(7), nx.path_graph(2), nx.empty_graph(2)]
    ),
}


@pytest.mark.parametrize(
    ("name", "geometry"),
    [
        *((name, "lorentz") for name in NX_GRAPHS),
        *(("weighted", g) for g in ("poincare", ["lorentz", "sphere"], Doubled())),
        ("tree", Sinh()),
    ],
    ids=repr,
)
def test_distortion_is_low_and_matches_brute_force(name, geometry):
    embeddings = embed_distances(create_graph(NX_GRAPHS[name]), geometry=geometry, dim=6, epochs=20)
    expected = compute_distortion_by_brute_force(NX_GRAPHS[name], embeddings)
    assert embeddings.scores["distortion"] == pytest.approx(expected)
    assert expected < 0.12


def test_ball_with_a_fixed_curvature_does_not_start_at_its_boundary():
    graph = create_graph(generate_dag(100))
    embeddings = embed_distances(graph, geometry=GeooptGeometry(geoopt.PoincareBall()), dim=6)
    assert embeddings.scores["distortion"] < 0.1


def test_nearest_neighbor_is_in_the_same_component():
    nx_graph = nx.disjoint_union_all([nx.path_graph(5)] * 8)
    embeddings = embed_distances(create_graph(nx_graph), dim=4)
    table = embeddings.find_nearest(embeddings.ids, top=1)
    assert (table["id"].astype(int) // 5 == table["neighbor"].astype(int) // 5).all()


def test_sphere_learns_the_circumference_of_a_cycle():
    embeddings = embed_distances(
        create_graph(nx.cycle_graph(24)), geometry="sphere", dim=2, epochs=25
    )
    assert 2 * math.pi / embeddings.geometry.c.sqrt() == pytest.approx(24, rel=0.05)


def test_signed_curvature_becomes_positive_for_a_cycle():
    graph = create_graph(nx.cycle_graph(24))
    embeddings = embed_distances(graph, geometry="stereographic", dim=2, epochs=40)
    assert embeddings.geometry.c > 0 and embeddings.scores["distortion"] < 0.05


def test_result_is_independent_of_the_unit_of_the_weights():
    small, large = (
        embed_distances(create_graph(add_weights(nx.balanced_tree(2, 3), scale)), epochs=5)
        for scale in (2.0**-20, 2.0**20)
    )
    assert small.scores == pytest.approx(large.scores)
    assert small.geometry.c / large.geometry.c == pytest.approx(2.0**80)


def test_explicit_curvature_is_kept_and_the_argument_is_not_modified():
    geometry = Product(Lorentz(c=0.5), Sphere(c=0.1, learnable=True))
    nx_graph = nx.balanced_tree(2, 3)
    embeddings = embed_distances(create_graph(nx_graph), geometry=geometry, dim=4)
    fixed, learned = embeddings.geometry.factors
    assert fixed.c == 0.5 and learned.c != pytest.approx(0.1)
    assert geometry.factors[1].c.item() == pytest.approx(0.1)
    assert compute_distortion_by_brute_force(nx_graph, embeddings) < 0.12


def test_sampled_sources_estimate_the_distortion_of_all_pairs(monkeypatch):
    monkeypatch.setattr(distance_objective, "MAX_TABLE_SIZE", 1)
    monkeypatch.setattr(distance_objective, "MIN_SOURCE_COUNT", 24)
    monkeypatch.setattr(distance_objective, "MAX_FULLY_SCORED_NODE_COUNT", 10)
    monkeypatch.setattr(distance_objective, "SCORED_SOURCE_COUNT", 40)
    nx_graph = nx.disjoint_union(nx.grid_2d_graph(10, 10), nx.balanced_tree(2, 3))
    embeddings = embed_distances(create_graph(nx_graph), geometry="euclidean", dim=3)
    expected = compute_distortion_by_brute_force(nx_graph, embeddings)
    assert embeddings.scores["scored_pairs"] == 40 * 99 + 15 * 14
    assert embeddings.scores["distortion"] == pytest.approx(expected, rel=0.1)
    assert expected < 0.12


def test_directions_are_ignored_and_the_shortest_parallel_edge_counts():
    nx_graph = nx.DiGraph()
    nx_graph.add_weighted_edges_from([(0, 1, 2.0), (1, 0, 5.0), (2, 1, 3.0), (2, 2, 1.0)])
    points = embed_distances(create_graph(nx_graph), geometry="euclidean", dim=1).points
    assert torch.pdist(points).tolist() == pytest.approx([2, 5, 3], rel=0.02)


def test_shortest_of_repeated_rows_in_a_file_counts(tmp_path):
    (path := tmp_path / "roads.csv").write_text("source,target,weight\na,b,5\na,b,2\nb,a,3\n")
    distances = embed_distances(path, geometry="euclidean").find_nearest("a")["distance"]
    assert distances.tolist() == pytest.approx([2], rel=0.02)


@pytest.mark.parametrize("weight", [0.0, -1.0, math.inf, math.nan])
def test_weight_that_is_not_a_length_is_rejected(weight):
    nx_graph = nx.Graph()
    nx_graph.add_weighted_edges_from([("a", "b", 1.0), ("b", "c", weight)])
    with pytest.raises(DataError, match="from 'b' to 'c'"):
        embed_distances(create_graph(nx_graph))
