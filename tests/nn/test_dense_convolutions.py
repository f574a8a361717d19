"""Each convolution in each curved geometry, against its equation in dense float64 matrices."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from manifoldnn import Euclidean, nn
from tests.nn.dense_reference import REFERENCES
from tests.parameters import make_edge_case_graph, perturb_parameters, to_dense_matrix

NODE_COUNT, CHANNELS = 9, 6


@pytest.fixture(params=REFERENCES.values(), ids=REFERENCES)
def reference(request):
    return request.param


@pytest.fixture
def x(reference):
    return reference.lift(torch.randn(NODE_COUNT, CHANNELS, dtype=torch.float64) / 4)


@pytest.fixture
def edge_index():
    return make_edge_case_graph(NODE_COUNT)


@pytest.fixture
def edge_weight(edge_index):
    return torch.rand(edge_index.size(1), dtype=torch.float64)


@pytest.fixture
def edge_attr(edge_index):
    return torch.randn(edge_index.size(1), 2, dtype=torch.float64)


@pytest.fixture
def adjacency(edge_index):
    return to_dense_matrix(edge_index, NODE_COUNT)


@pytest.fixture
def incidence(edge_index):
    """The [targets, edges] matrix."""
    return F.one_hot(edge_index[1], NODE_COUNT).double().T


@pytest.fixture
def build_layer(reference):
    def build_perturbed(template, *args, **options):
        layer = template(*args, geometry=reference.geometry, **options)
        return perturb_parameters(layer, 0.1).double()

    return build_perturbed


def normalize_symmetrically(matrix, add_self_loops=True):
    if add_self_loops:
        matrix = matrix + torch.diag((matrix.diagonal() == 0).double())
    scale = matrix.sum(1).rsqrt().nan_to_num(posinf=0)
    return scale[:, None] * matrix * scale


def test_gcn(reference, build_layer, x, edge_index, edge_weight):
    conv = build_layer(nn.GCNConv, CHANNELS, 3)
    matrix = normalize_symmetrically(to_dense_matrix(edge_index, NODE_COUNT, edge_weight))
    expected = reference.aggregate(matrix, reference.apply_linear(conv.lin, x))
    assert_close(conv(x, edge_index, edge_weight), reference.shift(expected, conv.bias))


def test_lg_conv(reference, build_layer, x, edge_index, edge_weight):
    matrix = normalize_symmetrically(to_dense_matrix(edge_index, NODE_COUNT, edge_weight), False)
    assert_close(build_layer(nn.LGConv)(x, edge_index, edge_weight), reference.aggregate(matrix, x))


def test_appnp(reference, build_layer, x, edge_index, edge_weight):
    step = 0.8 * normalize_symmetrically(to_dense_matrix(edge_index, NODE_COUNT, edge_weight))
    page_rank = step.matrix_power(3) + 0.2 * sum(step.matrix_power(k) for k in range(3))
    conv = build_layer(nn.APPNP, 3, 0.2)
    assert_close(conv(x, edge_index, edge_weight), reference.aggregate(page_rank, x))


def test_a_parameter_free_layer_lifts_euclidean_input(reference, build_layer, x, edge_index):
    conv = build_layer(nn.LGConv, in_geometry=Euclidean())
    assert_close(conv(reference.lower(x), edge_index), build_layer(nn.LGConv)(x, edge_index))


def test_graph_conv(reference, build_layer, x, edge_index, edge_weight):
    conv = build_layer(nn.GraphConv, CHANNELS, 3)
    neighbors = reference.aggregate(to_dense_matrix(edge_index, NODE_COUNT, edge_weight), x)
    expected = reference.add(
        reference.apply_linear(conv.lin_root, x), reference.apply_linear(conv.lin_rel, neighbors)
    )
    assert_close(conv(x, edge_index, edge_weight), expected)


def test_graph_conv_from_euclidean_features(reference, build_layer, edge_index, adjacency):
    conv = build_layer(nn.GraphConv, 5, 3, in_geometry=Euclidean())
    features = torch.randn(NODE_COUNT, 5, dtype=torch.float64) / 4
    expected = reference.add(
        reference.apply_matrix(conv.lin_root, features),
        reference.apply_matrix(conv.lin_rel, adjacency @ features),
    )
    assert_close(conv(features, edge_index), expected)


def test_sage(reference, build_layer, x, edge_index, adjacency):
    conv = build_layer(nn.SAGEConv, CHANNELS, 3)
    mean = reference.aggregate(adjacency / adjacency.sum(1, keepdim=True).clamp_min(1), x)
    expected = reference.add(
        reference.apply_linear(conv.lin_r, x), reference.apply_linear(conv.lin_l, mean)
    )
    assert_close(conv(x, edge_index), expected)


@pytest.mark.parametrize("gate", ["output", "input"])
@pytest.mark.parametrize("edge_dim", [None, 2])
def test_gated(gate, edge_dim, reference, build_layer, x, edge_index, edge_attr, incidence):
    conv = build_layer(nn.ResGatedGraphConv, CHANNELS, 3, gate=gate, edge_dim=edge_dim)
    x_j, x_i = reference.embed(x)[edge_index]
    source, target = (torch.cat([end, edge_attr[:, : edge_dim or 0]], 1) for end in (x_j, x_i))

    def compute_vectors(linear, inputs):
        return reference.embed(reference.apply_matrix(linear, inputs))

    key, query = compute_vectors(conv.lin_key, target), compute_vectors(conv.lin_query, source)
    eta = (key + query).sigmoid()
    skip = reference.apply_linear(conv.lin_skip, x)
    if gate == "output":
        neighbors = incidence @ (eta * compute_vectors(conv.lin_value, source))
        expected = reference.project(reference.embed(skip) + neighbors)
    else:
        neighbors = reference.project(incidence @ (eta * x_j))
        expected = reference.add(skip, reference.apply_linear(conv.lin_value, neighbors))
    out = conv(x, edge_index, edge_attr if edge_dim else None)
    assert_close(out, reference.shift(expected, conv.bias))


def split_heads(reference, points):
    return [reference.lift(v) for v in reference.lower(points).chunk(2, 1)]


def join_heads(reference, conv, adjacency, heads, scores):
    outputs = []
    for points, head_scores in zip(heads, scores, strict=True):
        weights = adjacency.clone().fill_diagonal_(1) * head_scores.exp()
        outputs.append(reference.aggregate(weights / weights.sum(1, keepdim=True), points))
    if conv.concat:
        out = reference.lift(torch.cat([reference.lower(head) for head in outputs], 1))
    else:
        out = reference.project(sum(map(reference.embed, outputs)) / 2)
    return reference.shift(out, conv.bias)


@pytest.mark.parametrize("score", ["additive", "distance"])
@pytest.mark.parametrize("concat", [True, False])
def test_gat(score, concat, reference, build_layer, x, edge_index, adjacency):
    conv = build_layer(nn.GATConv, CHANNELS, 3, heads=2, concat=concat, score=score)
    heads, scores = split_heads(reference, reference.apply_linear(conv.lin, x)), []
    for head, points in enumerate(heads):
        if score == "distance":
            scores.append(-reference.dist(points[:, None], points[None]).fill_diagonal_(0))
        else:
            v = reference.readout(points)
            terms = (v @ conv.att_dst[0, head])[:, None] + v @ conv.att_src[0, head]
            scores.append(F.leaky_relu(terms, 0.2))
    assert_close(conv(x, edge_index), join_heads(reference, conv, adjacency, heads, scores))


@pytest.mark.parametrize("concat", [True, False])
def test_gatv2(concat, reference, build_layer, x, edge_index, adjacency):
    conv = build_layer(nn.GATv2Conv, CHANNELS, 3, heads=2, concat=concat)
    left = split_heads(reference, reference.apply_linear(conv.lin_l, x))
    right = split_heads(reference, reference.apply_linear(conv.lin_r, x))
    scores = [
        F.leaky_relu(reference.readout(target)[:, None] + reference.readout(source), 0.2) @ vector
        for source, target, vector in zip(left, right, conv.att[0], strict=True)
    ]
    assert_close(conv(x, edge_index), join_heads(reference, conv, adjacency, left, scores))


def test_gin(reference, build_layer, x, edge_index, adjacency):
    vectors = reference.embed(x)
    conv = build_layer(nn.GINConv, torch.nn.Linear(vectors.size(1), 3), eps=0.25)
    assert_close(conv(x, edge_index), reference.lift(conv.nn(1.25 * vectors + adjacency @ vectors)))


def test_gine(reference, build_layer, x, edge_index, edge_attr, incidence):
    vectors = reference.embed(x)
    conv = build_layer(nn.GINEConv, torch.nn.Linear(vectors.size(1), 3), eps=0.25, edge_dim=2)
    messages = (vectors[edge_index[0]] + F.linear(edge_attr, conv.lin.weight, conv.lin.bias)).relu()
    expected = reference.lift(conv.nn(1.25 * vectors + incidence @ messages))
    assert_close(conv(x, edge_index, edge_attr), expected)
