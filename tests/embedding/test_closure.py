import networkx as nx
import pytest
import torch

from manifoldnn.data import DataError
from manifoldnn.tasks.embedding import hierarchy as hierarchy_module
from manifoldnn.tasks.embedding.hierarchy import Hierarchy, NodeLists
from tests.embedding.graphs import generate_dag, get_edge_index


def create_hierarchy(dag):
    return Hierarchy(get_edge_index(dag), [str(node) for node in dag])


def get_closure_pairs(hierarchy):
    pairs = torch.stack(hierarchy.ancestors.gather_entries(torch.arange(hierarchy.node_count)))
    return [tuple(pair) for pair in pairs.T.tolist()]


@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_closure_and_reduction_match_networkx(seed, is_closed, monkeypatch):
    monkeypatch.setattr(hierarchy_module, "_MAX_CHUNK_COST", 10)
    dag = nx.disjoint_union_all([generate_dag(40, 0.7, seed), generate_dag(5), generate_dag(1)])
    closure = nx.transitive_closure_dag(dag)
    hierarchy = create_hierarchy(closure if is_closed else dag)
    assert get_closure_pairs(hierarchy) == sorted(closure.edges)
    reduction = sorted(map(tuple, hierarchy.edge_index.T.tolist()))
    assert reduction == sorted(nx.transitive_reduction(dag).edges)


def test_self_loops_and_duplicate_edges_are_ignored():
    hierarchy = Hierarchy(torch.tensor([[0, 1, 1, 2], [0, 0, 0, 1]]), "abc")
    assert get_closure_pairs(hierarchy) == [(1, 0), (2, 0), (2, 1)]


def test_cycle_error_shows_only_the_cycle():
    dag = nx.DiGraph([("leaf", "a"), ("a", "b"), ("b", "c"), ("c", "a"), ("c", "root")])
    with pytest.raises(DataError, match="cycle of 3 edges.*'a' -> 'b' -> 'c' -> 'a'") as error:
        create_hierarchy(dag)
    assert "leaf" not in str(error.value) and "root" not in str(error.value)


def test_closure_above_the_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(hierarchy_module, "MAX_CLOSURE_SIZE", 45)
    assert len(get_closure_pairs(create_hierarchy(nx.path_graph(10, nx.DiGraph)))) == 45
    with pytest.raises(DataError, match="more than 45 pairs"):
        create_hierarchy(nx.path_graph(11, nx.DiGraph))


def test_training_hierarchy_implies_no_held_out_pair_and_keeps_all_others():
    dag = generate_dag(80, 0.3)
    training, held_out = create_hierarchy(dag).split_edges(0.2)
    held_out_pairs = set(map(tuple, held_out.T.tolist()))
    assert len(held_out_pairs) == round(0.2 * len(nx.transitive_reduction(dag).edges))
    expected = set(nx.transitive_closure_dag(dag).edges) - held_out_pairs
    assert set(get_closure_pairs(training)) == expected


def test_sampled_lists_are_distinct_and_reach_every_entry():
    lists = NodeLists.from_pairs(torch.tensor([[0] * 10 + [1] * 2, range(12)]), 2)
    sampled_values = set()
    for _ in range(40):
        rows, values = lists.gather_entries(torch.tensor([1, 0]), max_count=4)
        assert rows.tolist() == [0, 0, 1, 1, 1, 1] and len(values.unique()) == 6
        sampled_values |= set(values[rows == 1].tolist())
    assert sampled_values == set(range(10))
