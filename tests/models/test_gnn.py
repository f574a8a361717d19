import pickle

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch.testing import assert_close

from manifoldnn import Euclidean, Lorentz, Mixed, Sphere, nn
from manifoldnn.models import GNN
from tests.parameters import GEOMETRIES, make_edge_case_graph, perturb_parameters


def test_logits_are_the_coordinates_of_the_embedding():
    model = GNN(5, 8, 3, 7, conv=nn.GraphConv, geometry=[Euclidean(), Mixed(), Lorentz()])
    arguments = torch.randn(9, 5), make_edge_case_graph()
    points = model.embed(*arguments)
    assert model.out_geometry.check(points)
    assert_close(model(*arguments), points[:, 1:])


def test_norm_activation_residual_and_head_are_applied_in_order():
    geometry, x, edge_index = Lorentz(), torch.randn(9, 5), make_edge_case_graph()
    model = GNN(
        5, 8, 2, 3, geometry=geometry, norm="layer", residual=True, act="tanh", head="linear"
    )
    hidden = geometry.lift(F.layer_norm(model.convs[0](x, edge_index)[:, 1:], [8]).tanh())
    last = geometry.add(hidden, model.convs[1](hidden, edge_index))
    assert_close(model(x, edge_index), F.linear(last[:, 1:], model.head.weight, model.head.bias))


def test_a_scaled_residual_follows_the_activation():
    geometry, x, edge_index = Lorentz(), torch.randn(9, 5), make_edge_case_graph()
    model = GNN(5, 8, 3, 2, geometry=geometry, residual="scaled")
    first = geometry.lift(model.convs[0](x, edge_index)[:, 1:].relu())
    branch = geometry.lift(model.convs[1](first, edge_index)[:, 1:].relu())
    second = geometry.project(first + branch / 3)
    assert_close(model(x, edge_index), model.convs[2](second, edge_index)[:, 1:])


def test_weights_trained_without_the_automatic_modules_predict_as_before():
    x, edge_index = 10 * torch.randn(9, 5), make_edge_case_graph()
    trained = GNN(5, 8, 6, 3, geometry=Sphere(), residual=False)
    state = {key: value for key, value in trained.state_dict().items() if "clip" not in key}
    expected = trained.convs[0](x, edge_index)
    for conv in trained.convs[1:]:
        expected = conv(Sphere().map(torch.relu, expected), edge_index)
    model = GNN(5, 8, 6, 3, geometry=Sphere())
    model.load_state_dict(state)
    assert_close(model(x, edge_index), expected[:, 1:])
    assert model.state_dict().keys() == state.keys()


def test_a_pickle_without_the_attributes_of_version_0_2_predicts_as_before():
    model = GNN(5, 8, 3, 3, geometry=Lorentz(), norm="layer", residual=True)
    inputs = torch.randn(9, 5), make_edge_case_graph()
    expected = model(*inputs)
    del model.residual, model.jk_mode, model.input_clip
    del model._names_edge_attr, model._norm_takes_batch
    assert torch.equal(pickle.loads(pickle.dumps(model))(*inputs), expected)


def test_input_clip_treats_sparse_and_dense_features_equally():
    x = torch.randn(9, 5) * torch.logspace(-1, 2, 9)[:, None] * (torch.rand(9, 5) < 0.7)
    clip = GNN(5, 8, geometry=Sphere()).input_clip
    expected = x.renorm(2, 0, clip.max_norm.item())
    assert_close(clip(x), expected)
    assert_close(clip(x.to_sparse_csr()).to_dense(), expected)


@pytest.mark.parametrize("user_code", ["hook", "linear hook", "template"])
def test_user_code_receives_dense_features_after_input_dropout(user_code):
    class UserConv(nn.GCNConv):
        def forward(self, x, edge_index):
            captured.append(x)
            return super().forward(x, edge_index)

    x, edge_index = (torch.rand(500, 300) < 0.03).float(), make_edge_case_graph(500, 900)
    captured, reference = [], GNN(300, 8, 1, input_dropout=0.5)
    model = GNN(300, 8, 1, input_dropout=0.5, conv=UserConv if user_code == "template" else "gcn")
    model.load_state_dict(reference.state_dict())
    if user_code != "template":
        module = model.convs[0] if user_code == "hook" else model.convs[0].lin
        module.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0]))

    def run_seeded(module):
        torch.manual_seed(1)
        return module(x, edge_index)

    assert_close(run_seeded(model), run_seeded(reference))
    assert [(type(x), x.layout) for x in captured] == [(torch.Tensor, torch.strided)]


@pytest.mark.parametrize("option", ["dropout", "input_dropout"])
def test_dropout_acts_only_in_training(option):
    x, edge_index = (torch.rand(500, 300) < 0.03).float(), make_edge_case_graph(500, 900)
    model = GNN(300, 8, 2, 3, conv="gated", geometry=Lorentz(), **{option: 0.5})
    assert not torch.equal(model(x, edge_index), model(x, edge_index))
    model.eval()
    assert torch.equal(model(x, edge_index), model(x, edge_index))


@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
@pytest.mark.parametrize(
    ("conv", "geometry_name"),
    [
        *[("gcn", name) for name in GEOMETRIES],
        *[(conv, "lorentz") for conv in ("graph", "gated", "gat", "gatv2", "gine")],
        ("graph", "poincare"),
        ("gated", "product"),
        ("gat", "sphere"),
    ],
)
def test_first_and_second_derivatives_of_a_model(conv, geometry_name, check):
    geometry = GEOMETRIES[geometry_name]()
    model = perturb_parameters(GNN(3, 4, 2, 4, conv=conv, geometry=geometry), 0.1).double()
    edge_index, parameters = make_edge_case_graph(5, 10), dict(model.named_parameters())
    x, weight = torch.randn(5, 3).double() / 3, torch.rand(edge_index.size(1)).double() + 0.5

    def run_model(x, weight, *values):
        state = dict(zip(parameters, values, strict=True))
        return torch.func.functional_call(model, state, (x, edge_index, weight))

    inputs = x.requires_grad_(), weight.requires_grad_(), *parameters.values()
    assert check(run_model, inputs, fast_mode=True)


def test_reset_parameters_restores_a_learned_curvature():
    model = perturb_parameters(GNN(3, 4, 2, geometry=Lorentz(0.5, learnable=True)))
    model.reset_parameters()
    assert model.out_geometry.c == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"geometry": [Lorentz()]}, "2 layers, but 1 geometries"),
        ({"conv": "gnc"}, "Choose one of gcn"),
        ({"head": "linaer"}, "head must be one of None, linear"),
        ({"norm": "bacth"}, "norm must be 'layer', 'batch' or"),
        ({"jk": "sum"}, "jk must be one of"),
        ({"residual": "yes"}, "residual must be one of"),
        ({"head": "mlr"}, "no meaning in Euclidean"),
        ({"conv": "gat", "heads": 3}, "3 heads cannot share 8"),
        ({"conv": pyg.FAConv}, "FAConv requires x_0, which GNN does not pass"),
        ({"conv": pyg.RGCNConv, "num_relations": 2}, "RGCNConv requires edge_type"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        GNN(5, 8, 2, 3, **options)


def test_a_layer_instance_as_conv_is_rejected():
    with pytest.raises(TypeError, match=r"class or a factory, but is the instance GCNConv\(5, 8"):
        GNN(5, 8, conv=pyg.GCNConv(5, 8))
