import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected


def create_community_graph(node_count=120, seed=0):
    """Three communities with noisy features; an edge is of class 1 if it touches community 0."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(node_count) % 3
    probabilities = torch.where(y[:, None] == y, 0.2, 0.005)
    is_edge = torch.rand(probabilities.shape, generator=generator) < probabilities
    edges = is_edge.triu(1).nonzero().T
    edges = to_undirected(edges, num_nodes=node_count)
    x = 2 * torch.eye(3, 5)[y] + torch.randn(node_count, 5, generator=generator)
    return Data(x=x, edge_index=edges, y=y, edge_y=(y[edges] == 0).any(0).long())


def create_stars_and_paths(count=40):
    """Stars (class 0) and paths (class 1) of various sizes, with degrees as a feature."""
    graphs = []
    for index in range(count):
        node_count, label = 5 + index % 7, index % 2
        children = torch.arange(1, node_count)
        edges = to_undirected(torch.stack([(children - 1) * label, children]))
        x = torch.stack([edges[0].bincount().float(), torch.arange(node_count) + index / 10], dim=1)
        graphs.append(Data(x=x, edge_index=edges, y=torch.tensor([label])))
    return graphs


@pytest.fixture
def data():
    return create_community_graph()


@pytest.fixture
def graphs():
    return create_stars_and_paths()


@pytest.fixture
def source(task, data, graphs):
    """The data for a test that is parametrized by `task`."""
    return graphs if task == "graph" else data


@pytest.fixture
def have_equal_weights():
    def compare_weights(first, second):
        a, b = first.network.state_dict(), second.network.state_dict()
        return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)

    return compare_weights
