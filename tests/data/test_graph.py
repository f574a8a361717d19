import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData

from manifoldnn.data import DataError, Graph, inspect

PATH = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])


def test_from_pyg_shares_features_and_does_not_modify_its_source():
    y = torch.tensor([[2.0], [float("nan")], [0.0]])
    data = Data(x=torch.randn(3, 2), edge_index=PATH, y=y)
    graph = Graph.from_pyg(data, target_type="class")
    assert graph.data.x is data.x
    assert data.y is y
    assert set(data.keys()) == {"x", "edge_index", "y"}
    assert (graph.data.y.tolist(), graph.classes) == ([2, -1, 0], ["0", "1", "2"])
    assert (list(graph.ids), graph.num_edges, graph.directed) == (["0", "1", "2"], 2, False)


def test_direction_is_inferred_from_edges_and_their_values():
    assert Graph.from_pyg(Data(edge_index=PATH[:, :3])).directed
    assert Graph.from_pyg(Data(edge_index=PATH, edge_y=torch.tensor([0, 1, 1, 1]))).directed
    assert not Graph.from_pyg(Data(edge_index=PATH, edge_y=torch.tensor([0, 0, 1, 1]))).directed


def test_added_reverses_carry_their_weights(get_edges):
    data = Data(edge_index=PATH[:, :3], edge_weight=torch.tensor([2.0, 2.0, 5.0]))
    weights = get_edges(Graph.from_pyg(data, directed=False), "edge_weight")
    assert weights == {("0", "1"): 2, ("1", "0"): 2, ("1", "2"): 5, ("2", "1"): 5}


def test_edge_index_object_is_accepted():
    graph = Graph.from_pyg(Data(edge_index=EdgeIndex(PATH.int(), sparse_size=(3, 3))))
    assert inspect(graph)["degree"]["max"] == 2


@pytest.mark.parametrize("wrap", [list, Batch.from_data_list])
def test_many_graphs_become_one_batch(wrap):
    graphs = [Data(x=torch.ones(3, 1), edge_index=PATH, y=torch.tensor([y])) for y in (1, 0)]
    graph = Graph.from_pyg(wrap(graphs))
    assert (graph.num_graphs, graph.num_nodes, graph.num_edges) == (2, 6, 4)
    assert [item.y.item() for item in graph.data.to_data_list()] == [1, 0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no graphs"),
        ("cora", "got a str"),
        (HeteroData(), "to_homogeneous"),
        (Data(x=torch.ones(3, 1)), "needs an edge_index"),
        (Data(edge_index=PATH[:, :0]), "no nodes"),
        (Data(edge_index=PATH.float()), r"\.long\(\)"),
        (Data(x=torch.ones(2, 1), edge_index=PATH), "contains node 2"),
        (Data(edge_index=PATH, y=torch.tensor([0, -100, 1])), "class indices.*--target-type"),
        (Data(x=torch.ones(3, 1), edge_index=PATH, y=torch.ones(2, 2)), "needs 3 rows"),
        (Data(edge_index=PATH, edge_attr=torch.ones(3, 2)), "needs 4 rows"),
        (Data(edge_index=torch.tensor([[0, 1], [1, 200_000_000]])), "isolated nodes"),
        (Data(edge_index=PATH, edge_weight=torch.ones(2)), "2 values for 4 edges"),
        ([Data(x=torch.ones(3, width), edge_index=PATH) for width in (1, 2)], "same widths"),
    ],
)
def test_invalid_pyg_data_is_rejected(source, message):
    with pytest.raises(DataError, match=message):
        Graph.from_pyg(source)
