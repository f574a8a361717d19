"""A cache is never stale, and does not outlive its tensor."""

import gc
import pickle
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

from manifoldnn import Adjacency, nn
from manifoldnn.sparse import skip_zeros
from tests.parameters import make_edge_case_graph, to_dense_matrix


@pytest.fixture
def convs():
    actual, expected = nn.GCNConv(300, 4), pyg.GCNConv(300, 4)
    actual.load_state_dict(expected.state_dict())
    return actual, expected


def make_sparse_features():
    return torch.randn(500, 300) * (torch.rand(500, 300) < 0.03)


def test_edits_through_numpy_are_detected(convs):
    x, index = make_sparse_features(), make_edge_case_graph(500, 2000)
    weight = torch.rand(index.size(1))
    row, column = x.nonzero()[5]
    edits = [
        (index, (0, 3), 499),
        (weight, 7, 9.0),
        (x, (row, column), 5.0),
        (x, (row, column), 0.0),
        (x, (row, column), 2.0),
    ]
    assert skip_zeros(x).is_sparse
    for tensor, position, value in edits:
        convs[0](x, index, weight)
        tensor.numpy()[position] = value
        assert_close(*(conv(x, index, weight) for conv in convs))


def test_a_feature_that_moves_within_its_row_is_detected(convs):
    x, index = make_sparse_features(), make_edge_case_graph(500, 2000)
    convs[0](x, index)
    x.numpy()[3] = x[3].roll(1)
    assert_close(*(conv(x, index) for conv in convs))


def test_edits_to_a_sparse_matrix_are_detected():
    matrix, x = torch.eye(4).to_sparse_csr(), torch.randn(4, 2)
    Adjacency(matrix).sum(x)
    matrix.col_indices().numpy()[0] = 3
    matrix.values().numpy()[1] = 5
    assert_close(Adjacency(matrix).sum(x), matrix.to_dense() @ x)


def test_a_prepared_graph_keeps_its_edges_and_follows_its_weights():
    index, x = make_edge_case_graph(), torch.randn(9, 2, dtype=torch.float64)
    weight, original = torch.rand(index.size(1)), index.clone()
    graph = Adjacency(index, weight)
    graph.sum(x)
    index.fill_(10**9)
    weight.numpy()[:] = 2
    assert_close(graph.sum(x), 2 * to_dense_matrix(original, 9) @ x)


def test_learned_weights_are_read_again_after_evaluation(convs):
    x, index = torch.randn(9, 300), make_edge_case_graph()
    weight = torch.nn.Parameter(torch.rand(index.size(1)))
    graph = Adjacency(index, weight)
    for _ in range(2):
        with torch.no_grad():
            convs[0](x, graph)
            weight += 1
        outs = convs[0](x, graph), convs[1](x, index, weight)
        assert_close(*(torch.autograd.grad(out.square().sum(), weight) for out in outs))


def test_the_topology_is_reused_while_its_tensor_is_unchanged():
    index = make_edge_case_graph()
    topology = Adjacency(index).topology
    assert Adjacency(index).topology is topology
    index[0, 0] += 1
    assert Adjacency(index).topology is not topology


def test_a_used_graph_is_valid_after_transfer_to_another_process():
    index, x = make_edge_case_graph(500, 2000), torch.randn(500, 4, dtype=torch.float64)
    weight = torch.rand(index.size(1))
    graph, expected = Adjacency(index, weight), to_dense_matrix(index, 500, weight) @ x
    graph.sum(x)
    # Sending moves each storage to shared memory, and frees its old memory for others to overwrite.
    received = pickle.loads(ForkingPickler.dumps(graph))
    for tensor in vars(graph.with_size(500).topology.get_csr()).values():
        if isinstance(tensor, torch.Tensor):
            tensor.share_memory_()
    overwritten = [torch.full((size,), -1) for size in (501, 1000, 2000) * 20]
    assert_close([graph.sum(x), received.sum(x)], [expected] * 2)
    del overwritten


def test_a_prepared_copy_of_features_gives_the_same_product_after_an_edit():
    x, linear = make_sparse_features(), nn.Linear(300, 4, bias=False)
    prepared = skip_zeros(x)
    assert_close(linear(prepared), x @ linear.weight.T)
    prepared.mul_(2)
    assert_close([linear(prepared) / 2, linear(x)], [x @ linear.weight.T] * 2)


@pytest.mark.parametrize("template", [nn.GCNConv, nn.SAGEConv, nn.GATConv])
def test_training_works_after_inference_mode(template):
    conv, x, index = template(300, 4), make_sparse_features(), make_edge_case_graph(500, 2000)
    with torch.inference_mode():
        expected = conv(x, index)
    out = conv(x, index)
    out.sum().backward()
    assert_close(out, expected)


@pytest.mark.parametrize("template", [nn.GCNConv, nn.SAGEConv])
def test_a_cache_is_freed_with_its_tensor(template):
    index = make_edge_case_graph()
    gc.disable()
    try:
        template(2, 2)(torch.randn(9, 2), index).sum().backward()
        reference = weakref.ref(Adjacency(index).edge_index)
        assert reference() is not None
        del index
        assert reference() is None
    finally:
        gc.enable()


def test_a_tampered_graph_cannot_make_a_kernel_read_out_of_bounds():
    graph = Adjacency(make_edge_case_graph(), num_nodes=9)
    graph.edge_index[0, 0] = 10**9
    with pytest.raises(IndexError):
        graph.sum(torch.randn(9, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(3, 2).long(),), r"shape \[2, edges\]"),
        ((torch.zeros(2, 3),), "integers"),
        ((torch.zeros(2, 3).long(), torch.ones(4)), "one entry for each of the 3 edges"),
        ((torch.eye(3).to_sparse(), None, 4), "3 source and 3 target nodes"),
    ],
)
def test_invalid_graphs_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        Adjacency(*arguments)
