"""The layers other than convolutions, against their equations in float64."""

import geoopt
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch.testing import assert_close

from manifoldnn import Euclidean, Lorentz, Poincare, Sphere, nn
from tests.nn.dense_reference import REFERENCES, C
from tests.parameters import every_geometry, make_edge_case_graph, perturb_parameters

NODE_COUNT = 9
REFERENCE = REFERENCES["lorentz"]
GEOMETRY, lift = REFERENCE.geometry, REFERENCE.lift


@pytest.fixture
def x():
    return lift(torch.randn(NODE_COUNT, 4, dtype=torch.float64))


@pytest.fixture
def edge_index():
    return make_edge_case_graph(NODE_COUNT)


def build_layer(layer_class, *sizes, geometry=GEOMETRY, **options):
    return perturb_parameters(layer_class(*sizes, geometry=geometry, **options)).double()


def test_linear_matches_the_matrix_of_chen_et_al(x):
    """Their first row, sqrt(|Wx|² + 1/c) / (v.x) v, gives the same point for every v."""
    linear, v = build_layer(nn.Linear, 4, 3, bias=False), torch.randn(5, dtype=torch.float64)
    for point, out in zip(x, linear(x), strict=True):
        first = ((linear.weight @ point).square().sum() + 1 / C).sqrt() / (v @ point) * v
        assert_close(out, torch.cat([first[None], linear.weight]) @ point)


def test_bounded_linear(x):
    linear = Lorentz(C, bounded=True).linear(4, 3).double()
    u = F.linear(x, linear.weight, linear.bias)
    time = (10 * u[:, :1].sigmoid() + 1.1) / C**0.5
    space = F.normalize(u[:, 1:]) * (time.square() - 1 / C).sqrt()
    assert_close(linear(x), torch.cat([time, space], 1), rtol=1e-6, atol=0)


def test_poincare_linear_has_a_mobius_bias():
    ball = geoopt.PoincareBall(torch.tensor(C, dtype=torch.float64))
    linear = build_layer(nn.Linear, 4, 3, geometry=Poincare(C))
    x = ball.expmap0(torch.randn(NODE_COUNT, 4, dtype=torch.float64) / 2)
    expected = ball.mobius_add(ball.mobius_matvec(linear.weight, x), ball.expmap0(linear.bias))
    assert_close(linear(x), expected)


def test_map_and_norms(x):
    assert_close(nn.Map(torch.nn.ReLU(), GEOMETRY)(x), lift(x[:, 1:].relu()))
    assert_close(nn.Map(torch.cos, Euclidean(), GEOMETRY)(x), x[:, 1:].cos())
    layer_norm = nn.LayerNorm(4, mode="node", geometry=GEOMETRY).double()
    assert_close(layer_norm(x), lift(F.layer_norm(x[:, 1:], [4])))
    batch_norm = nn.BatchNorm(4, geometry=GEOMETRY).double()
    assert_close(batch_norm(x), lift(F.batch_norm(x[:, 1:], None, None, training=True)))


def test_dropout_zeroes_or_rescales_each_coordinate():
    x = lift(torch.randn(2000, 8, dtype=torch.float64))
    out = nn.Dropout(0.25, GEOMETRY)(x)
    is_retained = out[:, 1:] != 0
    assert_close(out, lift(x[:, 1:] * is_retained / 0.75))
    assert is_retained.double().mean().item() == pytest.approx(0.75, abs=0.015)


def test_residual(x):
    block = nn.Residual(build_layer(nn.Linear, 4, 4), weight=0.3)
    assert_close(block(x), REFERENCE.project(x + 0.3 * REFERENCE.apply_linear(block.layer, x)))


def test_pool(x):
    batch = torch.tensor([0, 0, 0, 3, 3, 1, 1, 1, 0])
    expected = REFERENCE.project(F.one_hot(batch, 5).double().T @ x)
    assert_close(nn.Pool(geometry=GEOMETRY)(x, batch, 5), expected)
    assert_close(nn.Pool("max")(x, batch), pyg.global_max_pool(x, batch))
    assert_close(nn.Pool("mean")(x, batch), pyg.global_mean_pool(x, batch))


def test_count_pool_lifts_the_sum_of_the_coordinates(x):
    batch = torch.tensor([0, 0, 0, 3, 3, 1, 1, 1, 0])
    expected = lift(F.one_hot(batch, 5).double().T @ x[:, 1:])
    assert_close(nn.Pool("count", GEOMETRY)(x, batch, 5), expected)
    assert_close(nn.Pool("count")(x, batch), pyg.global_add_pool(x, batch))


@every_geometry
def test_count_pool_orders_graphs_of_equal_nodes_by_size(make_geometry):
    geometry, sizes = make_geometry(), torch.arange(1, 60)
    batch = torch.repeat_interleave(sizes)
    x = geometry.lift(torch.full((len(batch), 8), 0.2))
    coordinates = geometry.lower(nn.Pool("count", geometry)(x, batch))
    assert (coordinates.diff(dim=0) > 0).all()


@pytest.mark.parametrize("norm", [nn.BatchNorm, nn.LayerNorm])
@pytest.mark.parametrize("geometry", [Sphere(), Poincare()], ids=str)
def test_a_norm_of_128_channels_neither_wraps_nor_saturates(norm, geometry):
    v = F.layer_norm(torch.randn(200, 128), [128]) / 20
    layer = norm(128, geometry=geometry)
    gain = next(layer.parameters())[0]
    expected = gain * getattr(pyg, norm.__name__)(128)(v)
    assert_close(geometry.lower(layer(geometry.lift(v))), expected, atol=1e-3, rtol=0)


def test_embedding():
    embedding = build_layer(nn.Embedding, 6, 3)
    assert_close(embedding(torch.tensor([4, 1])), REFERENCE.exp0(embedding.weight[[4, 1]]))


def test_tangent(x, edge_index):
    layer = pyg.TransformerConv(4, 3).double()
    expected = REFERENCE.exp0(layer(REFERENCE.log0(x), edge_index))
    assert_close(nn.Tangent(layer, GEOMETRY)(x, edge_index), expected)


def test_heads(x):
    linear, distance_head, mlr, busemann = (build_layer(head, 4, 3) for head in nn.HEADS.values())
    assert_close(linear(x), x[:, 1:] @ linear.weight.T + linear.bias)
    distances = REFERENCE.dist(x[:, None], REFERENCE.exp0(distance_head.weight))
    assert_close(distance_head(x), distance_head.bias - distances)
    time, space, length = C**0.5 * x[:, :1], C**0.5 * x[:, 1:], mlr.weight.norm(dim=1)
    a = mlr.bias.cosh() * (space @ mlr.weight.T) - mlr.bias.sinh() * length * time
    assert_close(mlr(x), length * (a / length).asinh())
    products = time - space @ F.normalize(busemann.weight).T
    assert_close(busemann(x), busemann.bias - busemann.weight.norm(dim=1) * products.log())


def test_decoders(x, edge_index):
    decoder = nn.FermiDirac(3.0, 0.5, geometry=GEOMETRY).double()
    assert_close(decoder(x, edge_index), (3 - REFERENCE.dist(*x[edge_index]).square()) / 0.5)
    expected = REFERENCE.log0(x)[edge_index].prod(0).sum(1)
    assert_close(nn.InnerProduct(GEOMETRY)(x, edge_index), expected)


@pytest.mark.parametrize("decoder_class", [nn.FermiDirac, nn.InnerProduct])
def test_all_pairs_get_the_scores_of_listed_pairs(decoder_class, x, edge_index):
    decoder = build_layer(decoder_class)
    assert_close(decoder.score_all_pairs(x, x)[*edge_index], decoder(x, edge_index))


def test_boost_matches_the_velocity_formula(x):
    boost = build_layer(nn.LorentzBoost, 4)
    v = boost.weight / (1 + boost.weight.square().sum()).sqrt()
    gamma = (1 - v @ v).rsqrt()
    space = x[:, 1:] @ (torch.eye(4) + gamma**2 / (1 + gamma) * v.outer(v)) - gamma * x[:, :1] * v
    assert_close(boost(x), torch.cat([(gamma * (x[:, 0] - x[:, 1:] @ v))[:, None], space], 1))


def test_rotation_is_special_orthogonal(x):
    rotation = build_layer(nn.LorentzRotation, 4)
    matrix = torch.linalg.lstsq(x[:, 1:], rotation(x)[:, 1:]).solution
    assert_close(rotation(x)[:, 0], x[:, 0])
    assert_close(matrix @ matrix.T, torch.eye(4, dtype=torch.float64))
    assert torch.linalg.det(matrix).item() == pytest.approx(1)


def test_transformations_stay_isometries_under_a_euclidean_optimizer(x):
    geometry, x = GEOMETRY, x.float()
    isometry = nn.Sequential(nn.LorentzRotation(4, geometry), nn.LorentzBoost(4, geometry))
    target = lift(torch.full((4,), 5.0))
    optimizer = torch.optim.Adam(isometry.parameters(), lr=0.2)
    for _ in range(100):
        optimizer.zero_grad()
        loss = geometry.dist(isometry(x)[0], target).square()
        loss.backward()
        optimizer.step()
    y, x = isometry(x).double(), x.double()
    assert loss < 0.1
    assert_close(geometry.pair_dist(y, y), geometry.pair_dist(x, x), rtol=1e-5, atol=1e-5)


def test_centroid_commutes_with_boosts(x, edge_index):
    geometry, boost = GEOMETRY, build_layer(nn.LorentzBoost, 4)
    targets = edge_index[1].unique()
    expected = boost(geometry.aggregate(x, edge_index))
    assert_close(geometry.aggregate(boost(x), edge_index)[targets], expected[targets])
