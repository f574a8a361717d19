"""The kit for templates against PyG, and its memory."""

import pytest
import torch
from torch.autograd import gradgradcheck
from torch.autograd.functional import jacobian
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric import utils
from torch_geometric.nn import summary
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from manifoldnn import Adjacency, Euclidean, Lorentz, use_backend
from manifoldnn.nn import GCNConv
from tests.parameters import every_template, make_edge_case_graph

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("fill_value", ["mean", "max", 0.5])
def test_self_loop_features_match_pyg(fill_value):
    index = make_edge_case_graph()
    edge_attr = torch.randn(index.size(1), 3)
    graph = Adjacency(index, num_nodes=9).with_edge_attr(edge_attr).add_self_loops(None, fill_value)
    expected = utils.add_self_loops(*utils.remove_self_loops(index, edge_attr), fill_value, 9)
    assert_close((graph.edge_index, graph.edge_attr), expected)


@pytest.mark.parametrize("self_loop_weight", [None, 1.0, 2.0])
def test_gcn_weights_match_pyg(self_loop_weight):
    index = make_edge_case_graph()
    weight = torch.rand(index.size(1))
    graph = Adjacency(index, weight, 9).normalize_gcn(self_loop_weight)
    expected = gcn_norm(index, weight, 9, self_loop_weight == 2, self_loop_weight is not None)
    assert_close((graph.edge_index, graph.weight), expected)


@pytest.mark.parametrize("heads", [(), (3,)])
def test_softmax_matches_pyg(heads):
    index = make_edge_case_graph()
    scores = 50 * torch.randn(index.size(1), *heads)
    assert_close(Adjacency(index, num_nodes=9).softmax(scores), utils.softmax(scores, index[1]))


@pytest.mark.parametrize("block_entries", [8, 1 << 19])
def test_edge_functions_are_independent_of_the_block_size(block_entries, monkeypatch):
    monkeypatch.setattr("manifoldnn.kernels.csr.CPU_BLOCK_ENTRIES", block_entries)
    j, i = index = make_edge_case_graph()
    shapes = (9, 2), (len(j), 2), len(j), 2
    leaves = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes]

    def compute_results(x, edge_attr, weight, factor):
        def compute_message(x_j, x_i, edge_attr):
            return (x_j * edge_attr + x_i * factor).tanh()

        graph = Adjacency(index, weight).with_edge_attr(edge_attr)
        messages = compute_message(x[j], x[i], edge_attr)
        actual = (
            graph.sum_messages(compute_message, (x,), (x,)),
            graph.map_edges(compute_message, x, x),
        )
        expected = utils.scatter(messages * weight[:, None], i, dim_size=9), messages
        return torch.cat(actual), torch.cat(expected)

    results = compute_results(*leaves)
    assert_close(*((out, torch.autograd.grad(out.sin().sum(), leaves)) for out in results))
    assert gradgradcheck(lambda *inputs: compute_results(*inputs)[0], leaves, fast_mode=True)


def test_a_random_message_is_recomputed_with_the_same_random_numbers(monkeypatch):
    monkeypatch.setattr("manifoldnn.kernels.csr.CPU_BLOCK_ENTRIES", 8)
    monkeypatch.setattr("manifoldnn.kernels.csr.DEVICE_BLOCK_ENTRIES", 8)
    x = torch.randn(9, 4, requires_grad=True)
    out = Adjacency(make_edge_case_graph()).sum_messages(lambda x: x * torch.rand_like(x), (x,))
    # The sum is linear in x, so it equals x times its gradient.
    assert_close((torch.autograd.grad(out.sum(), x)[0] * x).sum(), out.sum())


def test_a_vectorized_jacobian_of_edge_dots_matches_indexing():
    index, x = make_edge_case_graph(), torch.randn(9, 4)
    actual = jacobian(lambda x: Adjacency(index).dots(x, x.sin()), x, vectorize=True)
    assert_close(actual, jacobian(lambda x: (x[index[0]] * x[index[1]].sin()).sum(1), x))


def test_pygs_summary_shows_the_size_of_a_prepared_graph():
    graph = Adjacency(make_edge_case_graph(), num_nodes=9)
    assert "[9, 3], [9, 9]" in summary(GCNConv(3, 4), torch.randn(9, 3), graph)


class OutputRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.max_entry_count, self.dtypes = 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor):
            self.max_entry_count = max(self.max_entry_count, out.numel())
            self.dtypes.add(out.dtype)
        return out


@every_template
def test_no_tensor_has_edges_times_channels_entries(template, monkeypatch):
    monkeypatch.setattr("manifoldnn.kernels.csr.CPU_BLOCK_ENTRIES", 8000)
    monkeypatch.setattr("manifoldnn.kernels.csr.DEVICE_BLOCK_ENTRIES", 8000)
    node_count, edge_count, channels = 100, 5000, 64
    conv = template(channels, channels, geometry=Lorentz(), in_geometry=Euclidean())
    x, weight = torch.randn(node_count, channels), torch.rand(edge_count, requires_grad=True)
    with OutputRecorder() as recorder:
        conv(x, Adjacency(torch.randint(node_count, (2, edge_count)), weight)).sum().backward()
    assert weight.grad.abs().sum() > 0
    assert edge_count <= recorder.max_entry_count < edge_count * channels / 10


@every_template
def test_euclidean_layers_need_no_float64(template):
    index = torch.randint(4, (2, 900))
    with use_backend("torch"), OutputRecorder() as recorder:
        template(3, 4)(torch.randn(9, 3), Adjacency(index, torch.rand(900))).sum().backward()
    assert torch.float32 in recorder.dtypes
    assert torch.float64 not in recorder.dtypes


def test_a_curved_geometry_names_the_device_that_lacks_float64(monkeypatch):
    monkeypatch.setattr("manifoldnn.kernels.reference.supports_float64", lambda x: False)
    with use_backend("torch"), pytest.raises(TypeError, match="float64, which the device"):
        Lorentz().lift(torch.randn(3, 2))
