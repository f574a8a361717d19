"""A layer's fused sum, bias and ReLU, against the same steps taken separately."""

import copy

import pytest
import torch
from torch.testing import assert_close

from manifoldnn import Adjacency, Euclidean, Lorentz, Poincare, Product, nn, use_backend
from manifoldnn.models import GNN
from tests.parameters import (
    every_geometry,
    every_template,
    make_edge_case_graph,
    perturb_parameters,
)


def compute_results(out, leaves):
    return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)


@every_geometry
@every_template
def test_relu_is_a_map_after_the_layer(template, make_geometry):
    geometry, edge_index = make_geometry(), make_edge_case_graph()
    conv = perturb_parameters(template(5, 8, geometry=geometry, in_geometry=Euclidean())).double()
    x = torch.randn(9, 5, dtype=torch.float64, requires_grad=True)
    leaves = x, *conv.parameters()
    expected = compute_results(geometry.lift(geometry.lower(conv(x, edge_index)).relu()), leaves)
    assert_close(compute_results(conv(x, edge_index, relu=True), leaves), expected)


@every_template
@pytest.mark.parametrize("is_product", [False, True])
@pytest.mark.parametrize("scale", [1, 300])
@pytest.mark.usefixtures("lorentz_route")
def test_fused_float32_sums_match_unfused_float64_ones(template, is_product, scale):
    geometry = Product(Lorentz(), Lorentz(0.5)) if is_product else Lorentz(0.7, learnable=True)
    conv = perturb_parameters(template(4, 6, geometry=geometry), 0.05)
    unfused, edge_index = copy.deepcopy(conv).double(), make_edge_case_graph(60, 50)
    for module in unfused.modules():
        module.register_forward_hook(lambda *_: None)
    v = torch.randn(60, 4) / 2
    v[:2] *= scale
    results = []
    for layer, backend, dtype in (conv, "numba", v.dtype), (unfused, "torch", torch.float64):
        with use_backend(backend):
            leaves = v.to(dtype).requires_grad_(), *layer.parameters()
            out = layer(layer.geometry.lift(leaves[0]), edge_index, relu=True)
            results.append(
                [out, *torch.autograd.grad(out.asinh().sum(), leaves, materialize_grads=True)]
            )
    for actual, expected in zip(*results, strict=True):
        assert_close(actual.double(), expected, rtol=1e-3, atol=1e-3 * expected.abs().max().item())


@every_geometry
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"norm": "batch"},
        {"norm": "layer", "dropout": 0.3},
        {"norm": "graph_norm", "act": "elu", "act_first": True, "dropout": 0.3},
        {"act": "tanh", "dropout": 0.3},
    ],
    ids=str,
)
def test_a_fused_transition_matches_its_modules_in_turn(options, is_training, make_geometry):
    model = GNN(5, 8, 2, 4, geometry=make_geometry(), **options)
    # Large parameters make a sphere wrap around, but at a ball's boundary rounding would dominate.
    std = 0.1 if isinstance(model.out_geometry, Poincare) else 1
    model = perturb_parameters(model, std).double().train(is_training)
    hooked, called = copy.deepcopy(model), []
    for module in hooked.transitions[0]:
        module.register_forward_hook(lambda module, *_: called.append(module))
    inputs, results = (torch.randn(9, 5, dtype=torch.float64), make_edge_case_graph()), []
    for network in model, hooked:
        torch.manual_seed(1)
        out = network(*inputs, batch=torch.arange(9) // 5)
        results.append((compute_results(out, list(network.parameters())), network.state_dict()))
    assert called == list(hooked.transitions[0])
    assert_close(*results, rtol=1e-6, atol=1e-6)


def test_a_forward_that_is_set_on_a_linear_map_is_called():
    conv, inputs = nn.GCNConv(5, 5), (torch.randn(9, 5), make_edge_case_graph())
    conv.lin.forward = torch.zeros_like
    assert_close(conv(*inputs), torch.zeros(9, 5))


def test_sage_normalizes_before_the_relu():
    conv, arguments = nn.SAGEConv(5, 8, normalize=True), (torch.randn(9, 5), make_edge_case_graph())
    assert_close(conv(*arguments, relu=True), conv(*arguments).relu())


@pytest.mark.parametrize("far_count", [0, 30, 3000])
@pytest.mark.parametrize("scale", [30.0, 3000.0])
def test_far_rows_get_their_bias_and_relu(far_count, scale):
    geometry, count = Lorentz(), 3000
    v, bias = torch.randn(count, 32) / 4, torch.randn(32, requires_grad=True)
    v[:far_count] *= scale
    nodes, leaves = torch.arange(count), (v.requires_grad_(), bias)
    # The centroid of one point is that point.
    out = geometry.ending(bias, relu=True).aggregate(
        geometry.lift(v), Adjacency(torch.stack([nodes, nodes]))
    )
    expected, weights = (v + bias).relu(), torch.randn(count, 32)
    assert_close(out, geometry.lift(expected), rtol=1e-4, atol=1e-3)
    # Within rounding of zero, the two ReLUs may have different gradients.
    weights[(v + bias).abs() < 1e-2] = 0
    gradients = [torch.autograd.grad(x, leaves, weights) for x in (out[:, 1:], expected)]
    assert_close(*gradients, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_receives_a_convolutions_output_before_the_relu(is_global):
    model, outputs = GNN(5, 8, 2, 3, geometry=Lorentz()), {}
    arguments = torch.randn(9, 5), make_edge_case_graph()
    expected, conv = model(*arguments), model.convs[0]
    register = torch.nn.modules.module.register_module_forward_hook
    with (register if is_global else conv.register_forward_hook)(
        lambda module, _, out: outputs.update({module: out})
    ):
        assert_close(model(*arguments), expected)
    assert_close(outputs[conv], conv(*arguments))


def test_an_overridden_aggregate_is_not_fused():
    class IdentityAggregate(Lorentz):
        def aggregate(self, x, edge_index, edge_weight=None):
            return x

    conv = nn.GCNConv(5, 8, geometry=IdentityAggregate(), in_geometry=Euclidean())
    x = torch.randn(9, 5)
    assert_close(conv(x, make_edge_case_graph()), conv.lin(x))


def test_gnn_fuses_the_relu_into_a_users_template():
    class UserConv(nn.GCNConv):
        def forward(self, x, edge_index, *, relu=False):
            relu_arguments.append(relu)
            return super().forward(x, edge_index, relu=relu)

    relu_arguments, inputs = [], (torch.randn(9, 5), make_edge_case_graph())
    model = GNN(5, 8, 2, 3, conv=UserConv, geometry=Lorentz())
    out = model(*inputs)
    assert relu_arguments == [True, False]
    hidden = Lorentz().map(torch.relu, model.convs[0](*inputs))
    assert_close(out, model.convs[1](hidden, inputs[1])[:, 1:])


@every_geometry
def test_chained_deferred_linear_maps_match_their_calls(make_geometry):
    conv = perturb_parameters(nn.SAGEConv(4, 4, geometry=make_geometry())).double()
    x = conv.geometry.lift(torch.randn(9, 4, dtype=torch.float64))
    deferred = conv.defer_linear(conv.lin_r, conv.defer_linear(conv.lin_l, x))
    assert_close(conv.add_terms(deferred, x), conv.geometry.add(conv.lin_r(conv.lin_l(x)), x))
