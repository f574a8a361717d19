"""A matrix and a sum over edges run in the cheaper order, with the result of PyG's order."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch.nn.utils.parametrizations import spectral_norm
from torch.testing import assert_close

from manifoldnn import Euclidean, Lorentz, nn, use_backend
from tests.parameters import make_edge_case_graph

LINEAR_FACTORIES = {
    "torch": torch.nn.Linear,
    "unbiased": partial(torch.nn.Linear, bias=False),
    "pyg": pyg.Linear,
    "manifoldnn": nn.Linear,
    "curved": lambda i, o: nn.Linear(i, o - 1, geometry=Lorentz(), in_geometry=Euclidean()),
    "spectral": lambda *sizes: spectral_norm(torch.nn.Linear(*sizes)),
}


def compute_results(layer, *inputs):
    out = layer(*inputs)
    return out, torch.autograd.grad(out.sin().sum(), list(layer.parameters())), layer.state_dict()


@pytest.mark.parametrize("case", ["dense", "sparse", "batched", "bipartite", "no target"])
@pytest.mark.parametrize("create_linear", LINEAR_FACTORIES.values(), ids=LINEAR_FACTORIES)
def test_gin_with_a_narrowing_first_layer_matches_pyg(create_linear, case):
    network = torch.nn.Sequential(create_linear(12, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))
    reference = pyg.GINConv(network, 0.3, train_eps=case != "no target").double()
    layer = nn.GINConv(copy.deepcopy(network), 0.3, train_eps=case != "no target").double()
    layer.load_state_dict(reference.state_dict())
    x, other = torch.randn(2, 9, 12, dtype=torch.float64)
    cases = {
        "batched": torch.stack([x, other]),
        "bipartite": (x, other[:8]),
        "no target": (x, None),
    }
    x, edge_index = cases.get(case, x), make_edge_case_graph()
    actual = compute_results(layer, x.to_sparse() if case == "sparse" else x, edge_index)
    assert_close(actual, compute_results(reference, x, edge_index))


@pytest.mark.parametrize("is_on_container", [False, True])
def test_a_hook_in_gins_network_receives_the_sum(is_on_container):
    network, inputs = torch.nn.Sequential(torch.nn.Linear(12, 3)), []
    hooked = network if is_on_container else network[0]
    hooked.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments))
    x, edge_index = torch.randn(9, 12), make_edge_case_graph()
    for library in nn, pyg:
        library.GINConv(network)(x, edge_index)
    assert_close(*inputs)


@pytest.mark.parametrize(
    ("size", "widths", "multiplied_row_count"),
    [((600, 100), (256, 64), 100), ((150, 100), (256, 4), 150), ((10, 600), (64, 128), 10)],
)
def test_a_bipartite_layer_multiplies_the_cheaper_side(size, widths, multiplied_row_count):
    edge_index = torch.stack([torch.randint(count, (1000,)) for count in size])
    reference, layer = (library.SAGEConv(*widths, root_weight=False) for library in (pyg, nn))
    layer.load_state_dict(reference.state_dict())
    inputs = (torch.randn(size[0], widths[0]), None), edge_index, size
    with use_backend("torch"), mock.patch.object(F, "linear", wraps=F.linear) as linear:
        out = layer(*inputs)
    assert [len(call.args[0]) for call in linear.call_args_list] == [multiplied_row_count]
    assert_close(out, reference(*inputs))
