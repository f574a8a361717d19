"""Overrides, hooks and explainers act on a template as they do on PyG's layer."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch_geometric.explain import AttentionExplainer, Explainer
from torch_geometric.explain.algorithm.utils import set_masks

from manifoldnn import Adjacency, Lorentz, nn
from manifoldnn.models import GNN
from tests.parameters import GEOMETRIES, every_geometry, make_edge_case_graph, perturb_parameters

LAYERS = {
    "GCNConv": lambda cls, **options: cls(4, 4, **options),
    "GraphConv": lambda cls, **options: cls(4, 4, **options),
    "SAGEConv": lambda cls, **options: cls(4, 4, **options),
    "ResGatedGraphConv": lambda cls, **options: cls(4, 4, **options),
    "GATConv": lambda cls, **options: cls(4, 4, heads=2, **options),
    "GATv2Conv": lambda cls, **options: cls(4, 4, heads=2, **options),
    "GINConv": lambda cls, **options: cls(pyg.Linear(-1, 4), **options),
    "LGConv": lambda cls, **options: cls(**options),
    "APPNP": lambda cls, **options: cls(2, 0.1, **options),
}


class SourceMessage:
    def message(self, x_j):
        return x_j.sin()


class DifferenceMessage:
    def message(self, x_i, x_j):
        return (x_j - 2 * x_i).sin()


class WeightedMessage:
    def message(self, x_j, edge_weight):
        return 2 * super().message(x_j, edge_weight)


class AttentionMessage:
    def message(self, x_j, x_i, alpha):
        return super().message(x_j + x_i.sin(), alpha)


class GatedMessage:
    def message(self, k_i, q_j, v_j, edge_attr):
        return super().message(2 * k_i, q_j, v_j, edge_attr).sin()


class EdgeMessage:
    def message(self, x_j, edge_attr):
        return super().message(x_j, 2 * edge_attr)


class SquareUpdate:
    def update(self, inputs):
        return inputs.square()


class ScaledAttention:
    def edge_update(self, alpha_j, alpha_i, edge_attr, index, ptr, dim_size):
        return super().edge_update(3 * alpha_j, alpha_i, edge_attr, index, ptr, dim_size)


class ScaledDynamicAttention:
    def edge_update(self, x_j, x_i, edge_attr, index, ptr, dim_size):
        return super().edge_update(3 * x_j, x_i, edge_attr, index, ptr, dim_size)


OVERRIDES = [
    *[(name, SourceMessage, {}) for name in LAYERS if name != "ResGatedGraphConv"],
    *[(name, DifferenceMessage, {}) for name in ("GCNConv", "GraphConv", "SAGEConv", "GINConv")],
    *[(name, SquareUpdate, {}) for name in ("GCNConv", "ResGatedGraphConv", "GATConv")],
    ("GCNConv", WeightedMessage, {}),
    ("SAGEConv", DifferenceMessage, {"project": True}),
    ("GATConv", AttentionMessage, {}),
    ("GATv2Conv", AttentionMessage, {}),
    ("ResGatedGraphConv", GatedMessage, {}),
    ("ResGatedGraphConv", GatedMessage, {"edge_dim": 3}),
    ("GINEConv", EdgeMessage, {"edge_dim": 3}),
    ("GATConv", ScaledAttention, {"edge_dim": 3}),
    ("GATv2Conv", ScaledDynamicAttention, {"edge_dim": 3}),
]
# PyG generates these per class from its source, unless the class defines them.
GENERIC_METHODS = {
    "propagate": lambda *args, **kwargs: pyg.MessagePassing.propagate(*args, **kwargs),
    "edge_updater": lambda *args, **kwargs: pyg.MessagePassing.edge_updater(*args, **kwargs),
}


def build_subclass_pair(name, mixin, options):
    def build_subclass(library):
        methods = GENERIC_METHODS if library is pyg else {}
        cls = type(mixin.__name__, (mixin, getattr(library, name)), methods)
        if name in ("GINConv", "GINEConv"):
            return cls(torch.nn.Linear(4, 4), **options)
        return LAYERS[name](cls, **options)

    reference, layer = perturb_parameters(build_subclass(pyg)), build_subclass(nn)
    layer.load_state_dict(reference.state_dict())
    return reference, layer


@pytest.mark.parametrize(("name", "mixin", "options"), OVERRIDES, ids=str)
def test_an_override_acts_as_in_pyg(name, mixin, options):
    reference, layer = build_subclass_pair(name, mixin, options)
    edge_index = make_edge_case_graph()
    edge_attr = [torch.randn(edge_index.size(1), 3)] if "edge_dim" in options else []
    inputs = torch.randn(9, 4), edge_index, *edge_attr
    assert_close(layer(*inputs), reference(*inputs))


@pytest.mark.parametrize("target_count", [7, 9])
@pytest.mark.parametrize("name", ["GraphConv", "SAGEConv", "GINConv", "GATConv", "GATv2Conv"])
def test_x_i_comes_from_the_targets_of_a_bipartite_graph(name, target_count):
    reference, layer = build_subclass_pair(name, DifferenceMessage, {})
    edge_index = torch.stack([torch.randint(9, (30,)), torch.randint(target_count, (30,))])
    x = torch.randn(9, 4), torch.randn(target_count, 4)
    assert_close(layer(x, edge_index), reference(x, edge_index))


@pytest.mark.parametrize("geometry_name", ["lorentz", "product"])
def test_a_message_gets_all_columns_in_the_dtype_of_its_parameters(geometry_name):
    class DistanceWeighted(nn.GraphConv):
        def message(self, x_i, x_j):
            return self.scorer(x_i - x_j).sigmoid() * x_j

    geometry, edge_index = GEOMETRIES[geometry_name](), make_edge_case_graph()
    x = tuple(geometry.lift(torch.randn(9, 8) / 3) for _ in range(2))
    layer = DistanceWeighted(8, 4, geometry=geometry)
    plain_layer = nn.GraphConv(8, 4, geometry=geometry)
    plain_layer.load_state_dict(layer.state_dict())
    layer.scorer = torch.nn.Linear(geometry.embedded_columns(8), 1)
    differences = geometry.embed(x[1])[edge_index[1]] - geometry.embed(x[0])[edge_index[0]]
    weight = layer.scorer(differences).sigmoid()[:, 0]
    assert_close(layer(x, edge_index), plain_layer(x, edge_index, weight), atol=1e-4, rtol=1e-4)


@every_geometry
@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_an_edge_update_hook_receives_the_attention_and_keeps_the_output(flow, name, make_geometry):
    geometry, edge_index, captured = make_geometry(), make_edge_case_graph(), []
    layer = LAYERS[name](getattr(nn, name), geometry=geometry, flow=flow)
    x = geometry.lift(torch.randn(9, 4) / 3)
    graph = Adjacency(edge_index, torch.rand(edge_index.size(1)))
    expected, (_, alpha) = layer(x, graph, return_attention_weights=True)
    layer.register_edge_update_forward_hook(lambda module, inputs, out: captured.append(out))
    assert_close(layer(x, graph), expected)
    assert_close(captured, [alpha])


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "GINConv"])
def test_an_explainers_mask_acts_as_in_pyg(name):
    reference, layer = (LAYERS[name](getattr(library, name)) for library in (pyg, nn))
    layer.load_state_dict(reference.state_dict())
    x, edge_index = torch.randn(9, 4), make_edge_case_graph()
    mask = torch.randn(edge_index.size(1))
    for module in layer, reference:
        set_masks(module, mask, edge_index)
    assert_close(layer(x, edge_index), reference(x, edge_index))


def explain_attention(model, x, edge_index):
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(model, AttentionExplainer(), "model", config, edge_mask_type="object")
    return explainer(x, edge_index, index=2).edge_mask


@pytest.mark.parametrize("conv", ["gat", "gatv2"])
def test_attention_explainer_matches_pyg(conv):
    reference = pyg.GAT(4, 8, 2, 3, heads=2, v2=conv == "gatv2")
    model = GNN(4, 8, 2, 3, conv=conv, heads=2)
    model.load_state_dict(reference.state_dict())
    inputs = torch.randn(9, 4), make_edge_case_graph()
    assert_close(explain_attention(model, *inputs), explain_attention(reference, *inputs))


def test_attention_explainer_reads_a_curved_layers_weights():
    model = GNN(4, 4, 1, conv="gat", geometry=Lorentz())
    x, edge_index = torch.randn(4, 4), torch.tensor([[0, 1, 3], [2, 2, 2]])
    _, (_, alpha) = model.convs[0](x, edge_index, return_attention_weights=True)
    assert_close(explain_attention(model, x, edge_index).float(), alpha[:3, 0])


def test_a_users_template_with_heads_and_messages_runs_under_a_hook():
    class UserConv(nn.Conv):
        def forward(self, x, edge_index):
            graph = self.edges(edge_index, x, x)
            heads = self.geometry.split_heads(x, 2)
            weighted = graph.with_weights(graph.softmax(graph.gather_sources(x[:, :2])))
            out = self.geometry.aggregate(heads, self.route(weighted, x.dtype))
            differences = self.route(graph, x.dtype).sum_messages(torch.sub, (x,), (x,))
            return self.geometry.concat_heads(out) + differences

    layer, inputs, calls = UserConv(4, 4), (torch.randn(9, 4), make_edge_case_graph()), []
    expected = layer(*inputs)
    layer.register_message_forward_hook(lambda *_: calls.append(1))
    assert_close(layer(*inputs), expected)
    assert len(calls) == 2


def test_propagate_on_an_adjacency_names_the_supported_call():
    class DirectConv(nn.Conv):
        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x)

    with pytest.raises(TypeError, match=r"DirectConv passed an Adjacency.*self\.graph"):
        DirectConv(2, 2)(torch.randn(2, 2), Adjacency(torch.tensor([[0], [1]])))
