"""Under Euclidean, a template equals PyG's layer."""

import inspect

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

from manifoldnn import nn
from tests.parameters import make_edge_case_graph, perturb_parameters

REVERSED_FLOW = {"flow": "target_to_source"}
OPTIONS = {
    "GCNConv": [
        {},
        {"weighted": True},
        {"weighted": True, "improved": True},
        {"weighted": True, "add_self_loops": False},
        {"weighted": True, "normalize": False},
        {"bias": False, "cached": True},
        {"weighted": True, **REVERSED_FLOW},
        {"aggr": "mean"},
        {"aggr": "max", "weighted": True},
        {"batched": True},
    ],
    "GraphConv": [
        {},
        {"weighted": True},
        {"weighted": True, "out_channels": 2},
        {"weighted": True, "aggr": "mean"},
        {"aggr": "max"},
        {"aggr": "max", **REVERSED_FLOW},
        {"aggr": "softmax", "aggr_kwargs": {"learn": True}},
        {"bias": False, **REVERSED_FLOW},
        {"bipartite": True, "weighted": True},
        {"bipartite": True, "no_target": True},
        {"batched": True, "weighted": True},
    ],
    "ResGatedGraphConv": [
        {},
        {"out_channels": 37},
        {"root_weight": False, "bias": False},
        {"act": torch.nn.Tanh()},
        {"edge_dim": 3},
        {"edge_dim": 3, "bipartite": True, "aggr": "mean"},
        {"edge_dim": 3, "aggr": "max"},
        {"bipartite": True},
        {"aggr": "mean"},
        {"aggr": "max"},
        {"batched": True},
        REVERSED_FLOW,
    ],
    "GATConv": [
        {},
        {"heads": 3},
        {"heads": 3, "concat": False, "residual": True},
        {"heads": 2, "residual": True, "negative_slope": 0.5, "bias": False},
        {"add_self_loops": False},
        {"heads": 2, "edge_dim": 3},
        {"edge_dim": 3, "fill_value": 0.5},
        {"edge_dim": 3, "fill_value": "max"},
        {"edge_dim": 3, "add_self_loops": False},
        {"heads": 2, "bipartite": True, "residual": True},
        {"bipartite": True, "no_target": True},
        {"aggr": "max", "heads": 2},
        REVERSED_FLOW,
    ],
    "SAGEConv": [
        {},
        {"aggr": "sum", "normalize": True},
        {"project": True, "aggr": "max"},
        {"root_weight": False, "bias": False},
        {"aggr": ["mean", "max", "std"]},
        {"aggr": "lstm", "sorted_edges": True},
        {"bipartite": True},
        {"bipartite": True, "no_target": True},
        REVERSED_FLOW,
    ],
    "GINConv": [{}, {"eps": 0.3}, {"eps": 0.3, "train_eps": True}, {"aggr": "mean"}, REVERSED_FLOW],
    "GATv2Conv": [
        {},
        {"heads": 3, "share_weights": True},
        {"heads": 3, "concat": False, "residual": True, "negative_slope": 0.5},
        {"heads": 2, "edge_dim": 3, "bias": False},
        {"edge_dim": 3, "fill_value": 0.5},
        {"edge_dim": 3, "add_self_loops": False},
        {"heads": 2, "bipartite": True, "residual": True},
        {"aggr": "max", "heads": 2},
        REVERSED_FLOW,
    ],
    "GINEConv": [
        {"edge_dim": 3},
        {"edge_attr_width": 5, "eps": 0.3, "train_eps": True},
        {"edge_dim": 3, "aggr": "mean"},
        {"edge_dim": 3, "aggr": "max"},
        {"edge_dim": 3, **REVERSED_FLOW},
    ],
    "LGConv": [{}, {"weighted": True}, {"normalize": False}, {"batched": True}, REVERSED_FLOW],
    "APPNP": [
        {},
        {"weighted": True},
        {"weighted": True, "add_self_loops": False},
        {"normalize": False},
        {"aggr": "max"},
        {"batched": True},
        REVERSED_FLOW,
    ],
}
LINEAR_TEMPLATES = ["GCNConv", "GraphConv", "ResGatedGraphConv", "GATConv", "GATv2Conv", "SAGEConv"]
CASES = [(name, options) for name, choices in OPTIONS.items() for options in choices]
INPUT_OPTIONS = (
    "weighted",
    "bipartite",
    "no_target",
    "batched",
    "out_channels",
    "sorted_edges",
    "edge_attr_width",
)


def build_layer(library, name, options):
    arguments = {key: value for key, value in options.items() if key not in INPUT_OPTIONS}
    sizes = {"LGConv": (), "APPNP": (3, 0.2)}
    if name in ("GINConv", "GINEConv"):
        sizes[name] = (pyg.MLP([5, 7, 6]),)
    if name in sizes:
        return getattr(library, name)(*sizes[name], **arguments)
    channels = (5, 4) if options.get("bipartite") else 5
    return getattr(library, name)(channels, options.get("out_channels", 6), **arguments)


def make_inputs(options):
    def make_leaf(*shape):
        return (torch.rand(*shape, dtype=torch.float64) + 0.1).requires_grad_()

    edge_index, keywords = make_edge_case_graph(), {}
    leaves = [make_leaf(2, 9, 5) if options.get("batched") else make_leaf(9, 5)]
    x = leaves[0]
    if options.get("sorted_edges"):
        edge_index = edge_index[:, edge_index[1].argsort()]
    if options.get("bipartite"):
        edge_index = edge_index[:, edge_index[1] < 7]
        if options.get("no_target"):
            x, keywords = (x, None), {"size": (9, 7)}
        else:
            leaves.append(make_leaf(7, 4))
            x = tuple(leaves)
    width = options.get("edge_dim") or options.get("edge_attr_width")
    if options.get("weighted") or width:
        leaves.append(make_leaf(edge_index.size(1), *([width] if width else [])))
        return (x, edge_index, leaves[-1]), keywords, leaves
    return (x, edge_index), keywords, leaves


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_outputs_and_gradients_match(name, options):
    reference = perturb_parameters(build_layer(pyg, name, options)).double()
    layer = build_layer(nn, name, options).double()
    layer.load_state_dict(reference.state_dict())
    arguments, keywords, leaves = make_inputs(options)

    def compute_results(module):
        out = module(*arguments, **keywords)
        parameters = [value for _, value in sorted(module.named_parameters())]
        return out, torch.autograd.grad(
            out.sin().sum(), leaves + parameters, materialize_grads=True
        )

    assert_close(compute_results(layer), compute_results(reference), rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", OPTIONS)
def test_the_same_seed_gives_the_same_initial_weights(name):
    def get_initial_state(library):
        torch.manual_seed(1)
        return dict(build_layer(library, name, {}).state_dict())

    assert_close(get_initial_state(nn), get_initial_state(pyg), rtol=0, atol=0)


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_returned_attention_matches(name, flow):
    reference, layer = (getattr(library, name)(5, 3, heads=2, flow=flow) for library in (pyg, nn))
    layer.load_state_dict(reference.state_dict())
    arguments = torch.randn(9, 5), make_edge_case_graph()
    assert_close(
        layer(*arguments, return_attention_weights=True),
        reference(*arguments, return_attention_weights=True),
    )


@pytest.mark.parametrize("name", LINEAR_TEMPLATES)
@pytest.mark.parametrize("layout", ["dense", "csr", "coo"])
def test_mostly_zero_features_match(name, layout):
    x = torch.randn(500, 300) * (torch.rand(500, 300) < 0.03)
    edge_index = make_edge_case_graph(500, 2000)
    reference, layer = (getattr(library, name)(300, 8) for library in (pyg, nn))
    layer.load_state_dict(reference.state_dict())
    features = {"dense": x, "csr": x.to_sparse_csr(), "coo": x.to_sparse()}[layout]
    outputs = layer(features, edge_index), reference(x, edge_index)
    assert_close(*outputs)
    for out in outputs:
        out.square().mean().backward()
    assert_close(*({k: p.grad for k, p in m.named_parameters()} for m in (layer, reference)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ResGatedGraphConv", {"edge_dim": 3}),
        ("ResGatedGraphConv", {"act": torch.nn.Tanh()}),
        ("GATv2Conv", {"edge_dim": 3, "heads": 2}),
        ("GINEConv", {"edge_dim": 3}),
    ],
    ids=str,
)
def test_results_match_when_computed_in_blocks(name, options, monkeypatch):
    monkeypatch.setattr("manifoldnn.kernels.csr.CPU_BLOCK_ENTRIES", 1)
    test_outputs_and_gradients_match(name, options)


def test_appnp_drops_the_same_edge_weights():
    def run_seeded(library):
        torch.manual_seed(1)
        return library.APPNP(3, 0.2, dropout=0.3)(x, edge_index)

    x, edge_index = torch.randn(9, 5), make_edge_case_graph()
    assert_close(run_seeded(nn), run_seeded(pyg))


@pytest.mark.parametrize("name", OPTIONS)
def test_repr_adds_the_geometry_to_pygs(name):
    expected = repr(build_layer(pyg, name, {}))[:-1]
    actual = repr(build_layer(nn, name, {}))
    assert actual.endswith("geometry=Euclidean())")
    assert actual.removesuffix("geometry=Euclidean())").rstrip(", ") == expected


@pytest.mark.parametrize("name", OPTIONS)
def test_signatures_extend_pygs(name):
    for method in "__init__", "forward":
        expected = list(inspect.signature(getattr(getattr(pyg, name), method)).parameters)
        actual = list(inspect.signature(getattr(getattr(nn, name), method)).parameters)
        expected = [parameter for parameter in expected if parameter != "kwargs"]
        assert actual[: len(expected)] == expected
    assert {"geometry", "in_geometry"} <= set(inspect.signature(getattr(nn, name)).parameters)
