from itertools import combinations

import networkx as nx
import numpy as np
import pytest
import torch
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.figure import Figure

from manifoldnn import Lorentz, plot
from manifoldnn.plot import tree
from manifoldnn.tasks import NodeEmbeddings
from tests.embedding.graphs import generate_dag, get_edge_index


def make_embeddings(dag):
    points = Lorentz().exp0(3 * torch.randn(len(dag), 4, dtype=torch.float64))
    ids = [f"${node}$" for node in dag]
    return NodeEmbeddings(ids, points, Lorentz(), edge_index=get_edge_index(dag))


def get_collection(axes, collection_class):
    return next(item for item in axes.collections if isinstance(item, collection_class))


@pytest.mark.parametrize("center", [None, 17])
@pytest.mark.parametrize("is_forest", [False, True])
def test_all_nodes_are_drawn_at_their_relative_distance_from_the_center(center, is_forest):
    dags = [generate_dag(40, 0.3), generate_dag(6), generate_dag(1)]
    dag = nx.disjoint_union_all(dags if is_forest else dags[:1])
    embeddings = make_embeddings(dag)
    axes = plot.hierarchy(embeddings, center=center and f"${center}$").axes[0]
    base = embeddings.points[center or 0]
    if is_forest and center is None:
        base = Lorentz().exp0(torch.zeros(4, dtype=torch.float64))
    expected = np.sort(Lorentz().dist(base[None], embeddings.points))
    radii = np.sort(np.hypot(*get_collection(axes, PathCollection).get_offsets().T))
    np.testing.assert_allclose(radii / radii.max(), expected / expected.max(), atol=1e-9)
    assert radii.max() < 1
    assert len(get_collection(axes, LineCollection).get_segments()) == len(dag.edges)


def test_names_start_with_the_largest_subtrees_stay_text_and_do_not_overlap():
    dag, axes = generate_dag(200), Figure().subplots()
    assert plot.hierarchy(make_embeddings(dag), max_names=15, ax=axes) is axes.figure
    largest = max(dag.predecessors(0), key=lambda node: len(nx.ancestors(dag, node)))
    assert [text.get_text() for text in axes.texts[:2]] == ["$0$", f"${largest}$"]
    assert len(axes.texts) == 15 and not any(text.get_parse_math() for text in axes.texts)
    extents = [text.get_window_extent() for text in axes.texts]
    assert not any(first.overlaps(second) for first, second in combinations(extents, 2))


def test_large_hierarchy_is_pruned_to_a_connected_part(monkeypatch):
    monkeypatch.setattr(tree, "MAX_NODES", 20)
    axes = plot.hierarchy(make_embeddings(generate_dag(100)), max_names=0).axes[0]
    assert len(get_collection(axes, LineCollection).get_segments()) == 19
    assert "20 of 100 nodes" in axes.get_xlabel().replace("\n", " ")


def test_unknown_center_is_named():
    with pytest.raises(ValueError, match="'absent'"):
        plot.hierarchy(make_embeddings(generate_dag(3)), center="absent")
