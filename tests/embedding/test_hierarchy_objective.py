from functools import partial

import networkx as nx
import numpy as np
import pytest
import torch

from manifoldnn import Lorentz, Poincare, Product, Sphere
from manifoldnn.data import DataError
from manifoldnn.tasks import Interrupted, embed_graph
from manifoldnn.tasks.embedding import hierarchy_objective
from tests.embedding.graphs import (
    Doubled,
    Sinh,
    compute_all_distances,
    compute_ranking_by_brute_force,
    create_graph,
    generate_dag,
)

embed_hierarchy = partial(embed_graph, progress=False)
TREE = create_graph(generate_dag(80))
HIERARCHIES = {
    "one edge": nx.DiGraph([(0, 1)]),
    "chain": nx.path_graph(40, nx.DiGraph),
    "star": nx.star_graph(150, nx.DiGraph).reverse(),
    "forest with isolated nodes": nx.disjoint_union_all(
        generate_dag(size, seed=size) for size in range(1, 15)
    ),
    "several parents": generate_dag(100, 0.5),
}


@pytest.mark.parametrize("name", HIERARCHIES)
def test_hierarchy_is_reconstructed_and_its_scores_match_brute_force(name):
    dag = HIERARCHIES[name]
    embeddings = embed_hierarchy(create_graph(dag), epochs=10)
    distances = compute_all_distances(embeddings.geometry, embeddings.points)
    expected = compute_ranking_by_brute_force(dag, distances)
    assert expected["map"] > 0.97
    scored_node_count = sum(degree > 0 for _, degree in dag.out_degree)
    assert embeddings.scores == pytest.approx(expected | {"scored_nodes": scored_node_count})


@pytest.mark.parametrize(
    ("geometry", "dim", "min_map"),
    [
        ("lorentz", 2, 0.9),
        (Lorentz(c=1e-4), 4, 0.97),
        (Lorentz(c=100), 4, 0.97),
        (Poincare(), 4, 0.97),
        ("stereographic", 4, 0.97),
        (Sinh(), 4, 0.97),
        (["lorentz", "lorentz"], 6, 0.95),
        ("lorentz+lorentz", 6, 0.95),
        (Product(Lorentz(), Sphere()), 6, 0.8),
        (Doubled(), 10, 0.6),
        ("sphere", 10, 0.6),
    ],
    ids=repr,
)
def test_every_geometry_trains(geometry, dim, min_map):
    embeddings = embed_hierarchy(TREE, "hierarchy", geometry, dim, epochs=8)
    assert embeddings.geometry.check(embeddings.points)
    assert embeddings.geometry.lower(embeddings.points).shape == (80, dim)
    assert embeddings.scores["map"] > min_map


def test_large_hierarchy_trains_in_batches_and_scores_a_sample(monkeypatch):
    monkeypatch.setattr(hierarchy_objective, "_MIN_BATCH_SIZE", 10)
    monkeypatch.setattr(hierarchy_objective, "MAX_FULLY_SCORED_NODE_COUNT", 50)
    monkeypatch.setattr(hierarchy_objective, "SCORED_SAMPLE_SIZE", 30)
    scores = embed_hierarchy(TREE, epochs=10).scores
    assert scores["scored_nodes"] == 30 and scores["map"] > 0.97


def test_flat_scores_are_those_of_a_euclidean_run():
    scores = embed_hierarchy(TREE, dim=3, epochs=4, compare_flat=True).scores
    flat_scores = embed_hierarchy(TREE, geometry="euclidean", dim=3, epochs=4).scores
    assert {name: scores[f"flat_{name}"] for name in flat_scores} == flat_scores
    assert scores["map"] > scores["flat_map"] + 0.2


def test_held_out_edges_rank_below_training_edges_and_above_chance():
    scores = embed_hierarchy(TREE, epochs=8, holdout=0.2).scores
    assert scores["holdout_pairs"] == 16
    assert scores["mean_rank"] < scores["holdout_mean_rank"] < 20


def test_seed_fixes_the_result_and_the_global_generator_is_unchanged():
    state = torch.get_rng_state()
    with torch.no_grad():
        seeds = 1, np.int64(1), 2
        first, second, other = (embed_hierarchy(TREE, epochs=1, seed=seed).points for seed in seeds)
    assert first.equal(second) and not first.equal(other)
    assert torch.get_rng_state().equal(state)


def test_interrupt_keeps_the_partial_embedding():
    class InterruptingLorentz(Lorentz):
        def pair_dist(self, *args):
            raise KeyboardInterrupt

    with pytest.raises(Interrupted) as interruption:
        embed_hierarchy(TREE, geometry=InterruptingLorentz())
    assert interruption.value.model.points.shape == (80, 11)


def test_reversed_hierarchy_warns():
    with pytest.warns(UserWarning, match="20 roots and 1 leaves"):
        embed_hierarchy(create_graph(nx.star_graph(20, nx.DiGraph)), epochs=1)


@pytest.mark.parametrize(
    ("nx_graph", "message"),
    [(nx.path_graph(3), "directed=True"), (nx.empty_graph(3, nx.DiGraph), "at least one edge")],
)
def test_graph_without_directed_edges_is_rejected(nx_graph, message):
    with pytest.raises(DataError, match=message):
        embed_hierarchy(create_graph(nx_graph))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objective": "tree"}, "objective must be"),
        ({"geometry": "klein bottle"}, "Unknown geometry"),
        ({"geometry": Lorentz}, "geometry must be"),
        ({"dim": 1}, "dim must be"),
        ({"dim": 10**7}, "dim must be"),
        ({"epochs": 0}, "epochs must be"),
        ({"seed": -1}, "seed must be"),
        ({"holdout": 1.0}, "holdout must be"),
        ({"holdout": 0.1, "objective": "distance"}, "requires objective='hierarchy'"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        embed_hierarchy(TREE, **arguments)
