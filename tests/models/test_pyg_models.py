"""`GNN` against PyG's models, and with PyG's layers."""

from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

from manifoldnn import Euclidean, Lorentz, Poincare, nn
from manifoldnn.models import GNN
from tests.nn.dense_reference import REFERENCES
from tests.parameters import make_edge_case_graph, perturb_parameters

BATCH = torch.tensor([0, 0, 0, 0, 1, 1, 1, 2, 2])


class ForwardingGAT(pyg.GATConv):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


class SplitHeads(nn.GraphConv):
    """It has no `concat`, so its output has `out_channels` for any number of heads."""

    def __init__(self, in_channels, out_channels, heads, **kwargs):
        super().__init__(in_channels, out_channels, **kwargs)


@pytest.mark.parametrize(
    ("reference_class", "conv", "options"),
    [
        (pyg.GCN, "gcn", {}),
        (pyg.GCN, "gcn", {"num_layers": 8}),
        (pyg.GCN, pyg.GCNConv, {}),
        (pyg.GraphSAGE, "sage", {"act": "leaky_relu", "act_kwargs": {"negative_slope": 0.3}}),
        (pyg.GraphSAGE, pyg.SAGEConv, {"aggr": "max"}),
        (pyg.GAT, "gat", {"heads": 4}),
        (pyg.GAT, pyg.GATConv, {"heads": 4, "jk": "max"}),
        *[(pyg.GCN, "gcn", {"jk": jk}) for jk in ("last", "cat", "max", "lstm")],
        (pyg.GCN, "gcn", {"norm": "batch", "act_first": True, "jk": "cat"}),
        (pyg.GCN, "gcn", {"norm": "batch_norm", "norm_kwargs": {"eps": 0.1}}),
        (pyg.GCN, "gcn", {"norm": "layer", "norm_kwargs": {"mode": "graph"}}),
        (pyg.GCN, "gcn", {"norm": "layer_norm"}),
        (pyg.GCN, "gcn", {"norm": "graph_norm", "act_first": True}),
        (pyg.GCN, "gcn", {"norm": "instance_norm"}),
        (pyg.GCN, "gcn", {"norm": pyg.PairNorm()}),
        (pyg.GCN, "gcn", {"norm": torch.nn.LayerNorm(8)}),
    ],
    ids=str,
)
def test_a_euclidean_model_loads_and_matches_pygs(reference_class, conv, options):
    options = {"num_layers": 3, "out_channels": 2, **options}
    reference = perturb_parameters(reference_class(5, 8, **options))
    model = GNN(5, 8, conv=conv, **options)
    model.load_state_dict(reference.state_dict())
    inputs = torch.randn(9, 5), make_edge_case_graph()
    assert_close(model(*inputs, batch=BATCH), reference(*inputs, batch=BATCH))


@pytest.mark.parametrize(
    "conv",
    [
        pyg.ChebConv,
        lambda in_channels, out_channels: pyg.ChebConv(in_channels, out_channels, 2),
        lambda *sizes, **geometries: nn.Tangent(pyg.ChebConv(*sizes, 2), **geometries),
    ],
)
def test_a_pyg_layer_runs_in_the_tangent_space(conv):
    reference, options = REFERENCES["lorentz"], {"K": 2} if conv is pyg.ChebConv else {}
    model = GNN(5, 8, 2, 3, conv=conv, geometry=reference.geometry, **options).double()
    x, edge_index = torch.randn(9, 5).double() / 4, make_edge_case_graph()
    weight = torch.rand(edge_index.size(1)).double()
    first, second = (tangent.layer for tangent in model.convs)
    hidden = reference.lift(reference.exp0(first(x, edge_index, weight))[:, 1:].relu())
    expected = reference.exp0(second(reference.log0(hidden), edge_index, weight))
    assert_close(model.embed(x, edge_index, weight), expected)


@pytest.mark.parametrize(
    ("conv", "options"),
    [
        (pyg.TransformerConv, {"heads": 2, "edge_dim": 2}),
        (partial(pyg.GATv2Conv, heads=4), {}),
        (pyg.FeaStConv, {"heads": 3}),
        (pyg.GINConv, {}),
        (pyg.GINEConv, {"edge_dim": 2}),
        (pyg.EdgeConv, {}),
        (pyg.GatedGraphConv, {"num_layers": 2}),
        (pyg.CGConv, {"dim": 2}),
        (pyg.GMMConv, {"dim": 2, "kernel_size": 2}),
        (pyg.AGNNConv, {}),
        (pyg.AntiSymmetricConv, {}),
        (pyg.MixHopConv, {}),
        (pyg.FiLMConv, {}),
        (ForwardingGAT, {"heads": 2}),
        (SplitHeads, {"heads": 2}),
        (pyg.APPNP, {"K": 2, "alpha": 0.1}),
        (nn.APPNP, {"K": 2, "alpha": 0.1}),
        (nn.LGConv, {}),
        ("gine", {"edge_dim": 2}),
        ("gatv2", {"edge_dim": 2, "heads": 2}),
    ],
    ids=str,
)
def test_gnn_builds_layers_of_any_constructor_and_passes_them_the_edges(conv, options):
    conv = partial(nn.CONVS[conv] if isinstance(conv, str) else conv, **options)
    model = GNN(5, 8, 2, 3, conv=conv, geometry=[Lorentz(), Poincare()])
    x, edge_index = torch.randn(9, 5) / 4, make_edge_case_graph()
    has_edge_attr = "edge_dim" in options or "dim" in options
    edge_attr = torch.rand(edge_index.size(1), 2, requires_grad=True) if has_edge_attr else None
    out = model(x, edge_index, edge_attr=edge_attr)
    assert out.shape == (9, 3)
    assert not torch.allclose(out, model(x, edge_index.flip(0), edge_attr=edge_attr))
    if has_edge_attr:
        assert torch.autograd.grad(out.sum(), edge_attr)[0].abs().sum() > 0


def test_jumping_knowledge_reads_each_layers_coordinates():
    geometries = [Euclidean(), Poincare(), Lorentz()]
    model = GNN(5, 8, 3, 2, geometry=geometries, jk="cat", head="linear")
    x = features = torch.randn(9, 5)
    edge_index, coordinates = make_edge_case_graph(), []
    for conv, geometry in zip(model.convs, geometries, strict=True):
        coordinates.append(geometry.lower(conv(x, edge_index)).relu())
        x = geometry.lift(coordinates[-1])
    expected = torch.cat(coordinates, 1) @ model.lin.weight.T + model.lin.bias
    assert_close(model.embed(features, edge_index), Lorentz().lift(expected))


def test_edge_attr_is_rejected_if_no_layer_would_use_it():
    with pytest.raises(ValueError, match="edge_dim"):
        GNN(5, 8, conv=pyg.GATConv)(
            torch.randn(2, 5), torch.tensor([[0], [1]]), None, torch.ones(1)
        )
