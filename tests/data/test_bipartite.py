"""Graphs whose sources and targets have separate ids."""

import networkx as nx
import numpy as np
import pytest
import scipy.sparse
import torch
from torch_geometric.data import Data

from manifoldnn.data import DataError, inspect, load

RATINGS = "user_id,item_id\n1,2\n1,3\n2,3\n"


def get_sides(graph):
    return list(graph.ids[: graph.num_sources]), list(graph.ids[graph.num_sources :])


@pytest.mark.parametrize(
    ("content", "options", "sides", "edge_count"),
    [
        (RATINGS, {}, (["1", "2"], ["2", "3"]), 3),
        ("userId,movieId,stars,timestamp\n1,1,5,99\n", {}, (["1"], ["1"]), 1),
        ("% bip unweighted\n1 1\n1 2\n2 1\n2 3\n", {}, (["1", "2"], ["1", "2", "3"]), 4),
        ("1,2\n2,1\n", {"bipartite": True}, (["1", "2"], ["1", "2"]), 2),
    ],
)
def test_sides_have_separate_ids(write_file, content, options, sides, edge_count):
    graph = load(write_file(content), **options)
    assert (get_sides(graph), graph.num_edges) == (sides, edge_count)
    assert (inspect(graph)["sources"], inspect(graph)["targets"]) == tuple(map(len, sides))


@pytest.mark.parametrize(
    "header", ["user_id,friend_id", "follower_id,followee_id", "employee_id,manager_id", "a,b"]
)
def test_roles_of_one_entity_type_share_their_ids(write_file, header):
    graph = load(write_file(RATINGS.replace("user_id,item_id", header)))
    assert (graph.bipartite, graph.num_nodes) == (False, 3)


def test_option_overrides_the_column_names(write_file):
    assert load(write_file(RATINGS), bipartite=False).num_nodes == 3


def test_ids_are_looked_up_by_side(write_file):
    graph = load(write_file(RATINGS))
    assert list(graph.unique_ids) == ["source:1", "source:2", "target:2", "target:3"]
    assert graph.find_nodes([2, 3], "target").tolist() == [2, 3]
    assert graph.find_nodes([3, 1]).tolist() == [3, 0]
    with pytest.raises(DataError, match="'2' is both"):
        graph.find_nodes([2])
    with pytest.raises(DataError, match="'3' is not a source node"):
        graph.find_nodes([3], "source")


def test_string_is_looked_up_as_one_id(write_file):
    assert load(write_file("1,2\n2,12\n")).find_nodes("12").tolist() == [2]


def test_node_table_describes_the_side_with_its_column_name(write_file):
    items = write_file("item_id,price,label\n3,9.5,x\n2,4,y\n7,1,x\n", "nodes.csv")
    graph = load(write_file(RATINGS), nodes=items, directed=True)
    assert get_sides(graph) == (["1", "2"], ["3", "2", "7"])
    assert graph.data.edge_index.tolist() == [[0, 0, 1], [2, 3, 2]]
    assert graph.data.y.tolist() == [-1, -1, 0, 1, 0]
    np.testing.assert_array_equal(graph.table["price"], [np.nan, np.nan, 9.5, 4, 1])


def test_node_table_of_both_sides_needs_disjoint_ids(write_file):
    nodes = write_file("id,size\npen,5\nann,6\nink,7\n", "nodes.csv")
    graph = load(write_file("user,item\nann,pen\nann,ink\n"), nodes=nodes)
    assert (get_sides(graph), graph.table["size"].tolist()) == (
        (["ann"], ["pen", "ink"]),
        [6, 5, 7],
    )
    with pytest.raises(DataError, match="name its id column 'user_id'.*--no-bipartite"):
        load(write_file(RATINGS), nodes=write_file("id\n1\n2\n3\n", "nodes.csv"))


def test_rectangular_matrix_keeps_its_empty_rows():
    graph = load(scipy.sparse.csr_array([[0, 2, 0], [0, 0, 0]]), directed=True)
    assert get_sides(graph) == (["0", "1"], ["0", "1", "2"])
    assert (graph.data.edge_index.tolist(), graph.data.edge_weight.tolist()) == ([[0], [3]], [2])


def test_networkx_bipartite_attribute_gives_the_sides():
    oracle = nx.davis_southern_women_graph()
    graph = load(oracle)
    assert get_sides(graph) == (oracle.graph["top"], oracle.graph["bottom"])
    assert (graph.num_features, graph.num_edges) == (0, oracle.number_of_edges())


def test_pyg_sources_are_the_low_indices():
    assert load(Data(edge_index=torch.tensor([[0, 1], [3, 2]])), bipartite=True).num_sources == 2
    with pytest.raises(DataError, match="low node index"):
        load(Data(edge_index=torch.tensor([[0, 1], [1, 2]])), bipartite=True)
