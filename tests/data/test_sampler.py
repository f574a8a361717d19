import copy
import multiprocessing
import pickle
from collections import Counter
from itertools import combinations

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader
from torch_geometric.sampler import NegativeSampling
from torch_geometric.utils import k_hop_subgraph

from manifoldnn import Adjacency, Lorentz, nn
from manifoldnn.data import NeighborSampler
from manifoldnn.models import GNN
from tests.parameters import (
    every_geometry,
    every_template,
    make_edge_case_graph,
    perturb_parameters,
    to_dense_matrix,
)

NODE_COUNT = 40


@pytest.fixture
def data():
    edges = make_edge_case_graph(NODE_COUNT, 110)
    return Data(
        x=torch.randn(NODE_COUNT, 4), edge_index=edges, edge_weight=torch.rand(edges.size(1))
    )


def sample_batch(data, seeds, fanouts):
    return NodeLoader(data, NeighborSampler(data, fanouts))(seeds)


def make_star(leaf_count):
    """Node 0 has an edge from each leaf, and a self-loop."""
    sources = torch.arange(leaf_count + 1).flip(0)
    return Data(x=torch.eye(leaf_count + 1), edge_index=torch.stack([sources, 0 * sources]))


@every_template
@every_geometry
def test_with_all_neighbors_seeds_get_their_full_batch_outputs(template, make_geometry, data):
    model = perturb_parameters(GNN(4, 4, 2, conv=template, geometry=make_geometry()), 0.1).double()
    data.x, data.edge_weight = data.x.double(), data.edge_weight.double()
    seeds = [2, 39, 7, 2, 11]
    batch = sample_batch(data, seeds, [-1, -1])
    assert batch.num_nodes < NODE_COUNT
    for full_weight, batch_weight in (None, None), (data.edge_weight, batch.edge_weight):
        expected = model(data.x, data.edge_index, full_weight)[seeds]
        torch.testing.assert_close(model(batch.x, batch.edge_index, batch_weight)[:5], expected)


def test_all_neighbors_match_pyg_k_hop_subgraph(data):
    batch = sample_batch(data, [3, 5], [-1, -1])
    nodes, _, _, edges = k_hop_subgraph(
        [3, 5], 2, data.edge_index, num_nodes=NODE_COUNT, directed=True
    )
    assert sorted(batch.n_id.tolist()) == nodes.tolist()
    assert sorted(batch.e_id.tolist()) == edges.nonzero()[:, 0].tolist()


def test_batch_contains_existing_edges_within_the_fanout(data):
    batch = sample_batch(data, list(range(10)), [2, 1])
    assert batch.n_id[:10].tolist() == list(range(10))
    assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
    assert len(batch.e_id.unique()) == len(batch.e_id)
    full, sampled = (e[1, e[0] != e[1]] for e in (data.edge_index, batch.edge_index))
    seeds, second, third = batch.num_sampled_nodes
    fanout = torch.tensor([2] * seeds + [1] * second + [0] * third)
    expected = full.bincount(minlength=NODE_COUNT)[batch.n_id].minimum(fanout)
    assert torch.equal(sampled.bincount(minlength=batch.num_nodes), expected)


def test_every_subset_of_neighbors_is_equally_likely():
    batch = sample_batch(make_star(5), [0] * 5000, [2])
    sampled = batch.n_id[batch.edge_index[0]].view(5000, 3).sort().values
    counts = Counter(map(tuple, sampled.tolist()))
    assert set(counts) == {(0, *pair) for pair in combinations(range(1, 6), 2)}
    assert all(420 < count < 580 for count in counts.values())


@pytest.mark.parametrize("name", ["GCNConv", "GraphConv", "SAGEConv", "ResGatedGraphConv"])
def test_sampled_layers_estimate_pyg_layers_on_the_full_graph(name):
    data, layer, reference = make_star(12), getattr(nn, name)(13, 3), getattr(pyg, name)(13, 3)
    reference.load_state_dict(layer.state_dict())
    batch = sample_batch(data, [0] * 4000, [3])
    estimates, expected = (
        layer(batch.x, batch.edge_index)[:4000],
        reference(data.x, data.edge_index)[0],
    )
    assert ((estimates.mean(0) - expected).abs() < 4 * estimates.std(0) / 4000**0.5).all()


def test_maximum_is_not_rescaled():
    batch = sample_batch(make_star(12), [0], [3])
    layer, reference = nn.SAGEConv(13, 3, "max"), pyg.SAGEConv(13, 3, "max")
    reference.load_state_dict(layer.state_dict())
    torch.testing.assert_close(
        layer(batch.x, batch.edge_index), reference(batch.x, batch.edge_index)
    )


def test_copies_keep_the_sampling_metadata_and_edits_do_not():
    edges = sample_batch(make_star(12), [0], [3]).to("cpu").edge_index
    copies = edges.clone(), edges.int(), copy.deepcopy(edges), pickle.loads(pickle.dumps(edges))
    for copied in copies:
        assert Adjacency(copied).weight.tolist() == [1, 4, 4, 4]
    for edited in edges.flip(0), edges[:, 1:], edges + 0, torch.stack([edges[1], edges[0]]):
        assert type(edited) is torch.Tensor


@pytest.mark.parametrize("conv", ["gcn", "sage"])
def test_link_batch_is_the_graph_without_its_targets(conv, data):
    data.edge_index = torch.cat([data.edge_index, data.edge_index[:, :20].flip(0)], 1)
    data.edge_weight = torch.rand(data.edge_index.size(1))
    pairs = torch.cat([data.edge_index[:, :8], torch.tensor([[2], [2]])], 1)
    batch = LinkLoader(data, NeighborSampler(data, [-1, -1]), pairs)(list(range(9)))
    assert torch.equal(batch.n_id[batch.edge_label_index], pairs)
    targets = set(map(frozenset, pairs.T.tolist()))
    is_unmasked = torch.tensor(
        [frozenset(edge) not in targets for edge in data.edge_index.T.tolist()]
    )
    model = GNN(4, 4, 2, conv=conv, geometry=Lorentz())
    for full_weight, batch_weight in (
        (None, None),
        (data.edge_weight[is_unmasked], batch.edge_weight),
    ):
        expected = model(data.x, data.edge_index[:, is_unmasked], full_weight)[pairs]
        actual = model(batch.x, batch.edge_index, batch_weight)[batch.edge_label_index]
        torch.testing.assert_close(actual, expected)


def test_masked_edges_are_never_sampled_and_the_others_are_rescaled():
    data, sampled_nodes = make_star(8), set()
    loader = LinkLoader(data, NeighborSampler(data, [2]), torch.tensor([[0, 0, 5], [1, 8, 0]]))
    for _ in range(50):
        batch = loader([0, 1, 2])
        sampled_nodes |= set(batch.n_id[batch.edge_index[0]].tolist())
        assert to_dense_matrix(
            batch.edge_index, batch.num_nodes, Adjacency(batch.edge_index).weight
        )[0].sum() == pytest.approx(6)
    assert sampled_nodes == {0, 2, 3, 4, 6, 7}


def test_negatives_follow_pyg_conventions(data):
    sampler, pairs = NeighborSampler(data, [2]), data.edge_index[:, :4]
    batch = LinkLoader(data, sampler, pairs, neg_sampling=NegativeSampling("binary", 1.5))([1, 3])
    assert batch.edge_label.tolist() == [1, 1, 0, 0, 0]
    assert torch.equal(batch.n_id[batch.edge_label_index[:, :2]], pairs[:, [1, 3]])
    batch = LinkLoader(data, sampler, pairs, neg_sampling=NegativeSampling("triplet", 3))([1, 3])
    assert batch.n_id[batch.src_index].tolist() == pairs[0, [1, 3]].tolist()
    assert batch.n_id[batch.dst_pos_index].tolist() == pairs[1, [1, 3]].tolist()
    assert batch.dst_neg_index.shape == (2, 3)


def test_torch_seed_determines_the_sample(data):
    def sample_edges(seed):
        torch.manual_seed(seed)
        return sample_batch(data, list(range(20)), [1, 1]).e_id.tolist()

    assert sample_edges(1) == sample_edges(1) != sample_edges(2)


def test_graph_without_edges_gives_its_seeds():
    data = Data(x=torch.eye(3), edge_index=torch.empty(2, 0, dtype=torch.long))
    batch = sample_batch(data, [2], [5, 5])
    assert batch.n_id.tolist() == [2] and batch.edge_index.shape == (2, 0)


def test_invalid_arguments_raise_with_the_cause(data):
    for fanouts in 10, [0], [2.5], [-2]:
        with pytest.raises(ValueError, match="for each layer"):
            NeighborSampler(data, fanouts)
    with pytest.raises(ValueError, match="homogeneous"):
        NeighborSampler(HeteroData(), [2])
    sampler = NeighborSampler(data, [2])
    with pytest.raises(ValueError, match="but 40 does not"):
        NodeLoader(data, sampler, torch.tensor([40]))([0])
    with pytest.raises(ValueError, match="time"):
        NodeLoader(data, sampler, input_time=torch.arange(NODE_COUNT))([0])
    batch = sample_batch(make_star(5), [0], [2])
    with pytest.raises(ValueError, match="saw no weights"):
        nn.GCNConv(6, 2)(batch.x, batch.edge_index, torch.ones(3))
    full = sample_batch(make_star(2), [0], [-1])
    with pytest.raises(ValueError, match="weights of its own"):
        nn.GCNConv(3, 2)(full.x, Adjacency(full.edge_index), torch.ones(3))
    with pytest.raises(ValueError, match="cannot be reversed"):
        nn.GraphConv(6, 2, flow="target_to_source")(batch.x, batch.edge_index)
    data.edge_index[0, 0] = -1
    with pytest.raises(ValueError, match="but -1 does not"):
        NeighborSampler(data, [2])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_weighted_degrees_survive_a_move_to_shared_memory():
    # Large enough that the allocator unmaps the old storage when torch moves it.
    edges = torch.randint(5000, (2, 200_000))
    data = Data(edge_index=edges, edge_weight=torch.rand(200_000), num_nodes=5000)
    sampler, pairs = NeighborSampler(data, [-1]), edges[:, :8].clone()

    def collect_degrees(**options):
        loader = LinkLoader(data, sampler, pairs, batch_size=4, **options)
        return [batch.edge_index.sample.weighted_degrees.tolist() for batch in loader]

    expected = collect_degrees()
    data.share_memory_()
    allocations = [torch.full((200_000,), -1e9) for _ in range(4)]
    assert collect_degrees() == expected
    assert collect_degrees(num_workers=1, multiprocessing_context="fork") == expected
    del allocations
