import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from manifoldnn.data import Graph


def sample_edges(probabilities, seed=0):
    generator = torch.Generator().manual_seed(seed)
    is_edge = torch.rand(probabilities.shape, generator=generator) < probabilities
    return to_undirected(is_edge.triu(1).nonzero().T, num_nodes=len(probabilities))


@pytest.fixture
def data():
    """Ten communities of twelve nodes, with noisy community indicators as features."""
    community = torch.arange(120) % 10
    edge_index = sample_edges(torch.where(community[:, None] == community, 0.5, 0.005))
    noise = torch.randn(120, 10, generator=torch.Generator().manual_seed(0))
    return Data(x=3 * torch.eye(10)[community] + noise, edge_index=edge_index)


@pytest.fixture
def bipartite_graph():
    """70 sources and 50 targets in five communities, without features."""
    community, is_source = torch.arange(120) % 5, torch.arange(120) < 70
    probabilities = torch.where(community[:, None] == community, 0.6, 0.01)
    edge_index = sample_edges(probabilities * (is_source[:, None] != is_source))
    graph = Graph.from_pyg(Data(edge_index=edge_index, num_nodes=120))
    graph.num_sources = 70
    return graph


@pytest.fixture(params=["unipartite", "bipartite"])
def graph(request, data, bipartite_graph):
    return bipartite_graph if request.param == "bipartite" else Graph.from_pyg(data)
