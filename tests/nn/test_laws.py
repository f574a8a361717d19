"""Every layer, in every geometry, through the public testing kit."""

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given, settings
from hypothesis import strategies as st

from manifoldnn import Adjacency, Euclidean, Lorentz, Mixed, nn
from manifoldnn.testing import check_layer, coordinates, graphs
from tests.parameters import (
    GEOMETRIES,
    every_geometry,
    every_template,
    make_edge_case_graph,
    perturb_parameters,
)


@every_geometry
@every_template
def test_templates_satisfy_the_laws(template, make_geometry):
    check_layer(perturb_parameters(template(4, 5, geometry=make_geometry())), 4, max_examples=1)


@every_template
def test_templates_satisfy_the_laws_between_geometries(template):
    check_layer(
        template(3, 4, geometry=GEOMETRIES["sphere"](), in_geometry=Lorentz()), 3, max_examples=4
    )


def call_pool(layer, x, graph):
    return layer(x).expand(len(x), -1)


def call_decoder(layer, x, graph):
    scores, targets = layer(x, graph), Adjacency(graph).edge_index[1]
    return scores.new_zeros(len(x)).index_add(0, targets, scores)[:, None]


def call_embedding(layer, x, graph):
    return layer.geometry.shift(layer((x[:, 0] > 0).long()), x.sum(0).tanh())


LAYERS = {
    "linear": lambda g: (nn.Linear(4, 3, geometry=g), {}),
    "map": lambda g: (nn.Map(torch.nn.PReLU(), g), {}),
    "dropout": lambda g: (nn.Dropout(0.5, g), {}),
    "layer-norm": lambda g: (nn.LayerNorm(4, mode="node", geometry=g), {}),
    "batch-norm": lambda g: (nn.BatchNorm(4, geometry=g), {}),
    "residual": lambda g: (nn.Residual(nn.GCNConv(4, 4, geometry=g), 0.5, learnable=True), {}),
    "tangent": lambda g: (nn.Tangent(pyg.Linear(4, 3), g), {"max_norm": 10}),
    "pool": lambda g: (nn.Pool(geometry=g), {"call": call_pool}),
    "embedding": lambda g: (nn.Embedding(2, 4, g), {"call": call_embedding}),
    "linear-head": lambda g: (nn.LinearHead(4, 3, g), {}),
    "distance-head": lambda g: (nn.DistanceHead(4, 3, g), {}),
    "fermi-dirac": lambda g: (nn.FermiDirac(geometry=g), {"call": call_decoder}),
    "inner-product": lambda g: (nn.InnerProduct(g), {"call": call_decoder}),
    "edge-gated": lambda g: (nn.ResGatedGraphConv(4, 4, edge_dim=2, geometry=g), {}),
    "edge-gat": lambda g: (nn.GATConv(4, 4, heads=2, edge_dim=2, residual=True, geometry=g), {}),
}


@pytest.mark.parametrize("name", ["euclidean", "mixed", "lorentz", "product"])
@pytest.mark.parametrize("make_layer", LAYERS.values(), ids=LAYERS)
def test_other_layers_satisfy_the_laws(make_layer, name):
    layer, options = make_layer(GEOMETRIES[name]())
    check_layer(perturb_parameters(layer, 0.1), 4, max_examples=1, **options)


@every_geometry
@pytest.mark.parametrize("head", [nn.MLRHead, nn.BusemannHead])
def test_hyperbolic_heads_satisfy_the_laws_or_raise(head, make_geometry):
    geometry = make_geometry()
    if geometry.hyperbolic:
        check_layer(perturb_parameters(head(4, 3, geometry)), 4, max_examples=1)
    else:
        with pytest.raises(ValueError, match="hyperbolic"):
            head(4, 3, geometry)


@pytest.mark.parametrize("geometry", [Lorentz(c=0.3), Mixed()], ids=str)
@pytest.mark.parametrize("isometry", [nn.LorentzBoost, nn.LorentzRotation])
def test_lorentz_transformations_satisfy_the_laws(isometry, geometry):
    check_layer(perturb_parameters(isometry(4, geometry)), 4, max_examples=1)


@every_template
@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    data=st.data(),
    graph=graphs(),
    c=st.floats(0.01, 100),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    magnitude=st.sampled_from([1e-3, 1.0, 30.0, 1e4]),
)
def test_lorentz_points_stay_on_the_hyperboloid(template, data, graph, c, dtype, magnitude):
    torch.manual_seed(0)
    g = Lorentz(c)
    x = g.lift(data.draw(coordinates(graph.num_nodes, 3, magnitude, dtype)))
    weighted = Adjacency(graph.edge_index, graph.edge_weight)
    y = perturb_parameters(template(3, 3, geometry=g)).to(dtype)(x, weighted)
    for out in x, y, g.add(x, y), g.map(torch.tanh, y), g.aggregate(y, weighted):
        time = (1 / c + out[:, 1:].double().square().sum(1)).sqrt()
        assert out.dtype == dtype
        torch.testing.assert_close(
            out[:, 0].double(), time, rtol=8 * torch.finfo(dtype).eps, atol=0
        )


@pytest.mark.parametrize("name", [name for name in GEOMETRIES if name != "euclidean"])
@pytest.mark.parametrize("template", [nn.GCNConv, nn.GraphConv, nn.ResGatedGraphConv])
def test_every_curved_geometry_differs_from_the_euclidean_one(template, name):
    """No affine map of the Euclidean layer's output reproduces the curved layer's output."""
    x, graph, geometry = torch.randn(60, 3), make_edge_case_graph(60, 200), GEOMETRIES[name]()
    curved = perturb_parameters(template(3, 4, geometry=geometry, in_geometry=Euclidean()))
    euclidean = template(3, 4)
    euclidean.load_state_dict(
        {key: curved.state_dict()[key][-4:] for key in euclidean.state_dict()}
    )
    basis = torch.cat([euclidean(x, graph), torch.ones(60, 1)], 1)
    out = geometry.embed(curved(x, graph))
    assert (basis @ torch.linalg.lstsq(basis, out).solution - out).abs().max() > 0.02
