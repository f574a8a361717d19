"""Edge cases of graphs and features, and inputs that must be rejected."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch_geometric import EdgeIndex

from manifoldnn import Adjacency, Euclidean, Lorentz, Mixed, Poincare, Sphere, nn
from tests.parameters import every_geometry, every_template, make_edge_case_graph, to_dense_matrix

X = torch.tensor([[1.0], [2.0], [4.0]])
EDGE_INDEX = torch.tensor([[0, 1], [1, 0]])


def build_unit_gcn(**options):
    conv = nn.GCNConv(1, 1, bias=False, **options)
    torch.nn.init.ones_(conv.lin.weight)
    return conv


def assert_column(out, expected):
    assert_close(out[:, 0], torch.tensor(expected), atol=1e-3, rtol=0)


def test_a_negative_degree_is_rejected():
    with pytest.raises(ValueError, match="edge_weight"):
        build_unit_gcn()(X, EDGE_INDEX, torch.tensor([-2.0, -2.0]))


def test_cached_does_not_reuse_another_graph():
    conv = build_unit_gcn(cached=True)
    conv(X, EDGE_INDEX)
    assert_column(conv(X, EDGE_INDEX + 1), [1.0, 3, 3])


def test_a_self_loop_in_a_sparse_matrix_is_not_doubled():
    adj_t = torch.tensor([[1.0, 1, 0], [1, 0, 0], [0, 0, 0]]).to_sparse_csr()
    assert_column(build_unit_gcn()(X, adj_t), [1.5, 1.5, 4])


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64, torch.bool])
def test_weights_of_any_dtype_give_the_layers_dtype(dtype):
    assert_column(build_unit_gcn()(X, EDGE_INDEX, torch.ones(2, dtype=dtype)), [1.5, 1.5, 4])


def test_zero_weights_have_finite_gradients():
    weight = torch.zeros(2, requires_grad=True)
    build_unit_gcn(add_self_loops=False)(X, EDGE_INDEX, weight).sum().backward()
    assert weight.grad.isfinite().all()


def test_repeated_self_loops_add_their_weights():
    edge_index = torch.tensor([[0, 1, 0, 0], [1, 0, 0, 0]])
    assert_column(build_unit_gcn()(X, edge_index, torch.tensor([1.0, 1, 2, 3])), [1.411, 1.289, 4])


def test_improved_works_without_weights():
    assert_column(build_unit_gcn(improved=True)(X, EDGE_INDEX), [1.333, 1.667, 4])


def test_two_sets_of_weights_are_rejected():
    with pytest.raises(ValueError, match="edge_weight"):
        nn.GraphConv(1, 1)(X, torch.eye(3).to_sparse_csr(), torch.ones(3))


def test_a_float16_hub_does_not_overflow():
    leaves = torch.arange(1, 70_001)
    edge_index = torch.stack([leaves, 0 * leaves])
    out = build_unit_gcn().half()(torch.ones(70_001, 1).half(), edge_index)
    assert out.dtype == torch.float16
    assert out[0].item() == pytest.approx(70_000 / 70_001**0.5, abs=0.25)


@every_geometry
@every_template
def test_all_formats_of_a_weighted_graph_agree(template, make_geometry):
    geometry, edge_index = make_geometry(), make_edge_case_graph().unique(dim=1).contiguous()
    conv, x = template(4, 4, geometry=geometry), geometry.lift(torch.randn(9, 4) / 3)
    weight = torch.rand(edge_index.size(1))
    matrix = to_dense_matrix(edge_index, 9, weight)
    expected = conv(x, Adjacency(edge_index, weight))
    matrices = matrix.to_sparse(), matrix.to_sparse_csr(), matrix.to_sparse_csc()
    graphs = Adjacency(EdgeIndex(edge_index), weight.double()), Adjacency(edge_index.int(), weight)
    for graph in *matrices, *graphs:
        assert_close(conv(x, graph), expected)


@every_geometry
@every_template
def test_zero_and_integer_weights_work_in_every_layer(template, make_geometry):
    geometry, edge_index = make_geometry(), make_edge_case_graph()
    conv, x = template(4, 4, geometry=geometry), geometry.lift(torch.randn(9, 4) / 3)
    assert_close(
        conv(x, Adjacency(edge_index, torch.ones_like(edge_index[0]))), conv(x, edge_index)
    )
    weight = torch.zeros(edge_index.size(1), requires_grad=True)
    conv(x, Adjacency(edge_index, weight)).sum().backward()
    assert weight.grad.isfinite().all()


@every_template
def test_unlifted_features_are_rejected(template):
    with pytest.raises(ValueError, match=r"in_geometry=Euclidean\(\)"):
        template(4, 4, geometry=Lorentz())(torch.randn(9, 4), make_edge_case_graph())


@every_template
@pytest.mark.parametrize(
    ("geometry", "x"),
    [
        (Lorentz(), 2 * Mixed().lift(torch.ones(9, 4))),
        (Lorentz(), Lorentz(c=2).lift(torch.ones(9, 4))),
        (Lorentz(), Sphere().lift(torch.ones(9, 4))),
        (Sphere(), Lorentz().lift(torch.ones(9, 4))),
        (Poincare(), torch.ones(9, 4)),
    ],
)
def test_points_of_another_geometry_are_rejected(template, geometry, x):
    with pytest.raises(ValueError, match="not points of .* in_geometry"):
        template(4, 4, geometry=geometry)(x, make_edge_case_graph())


@every_template
@pytest.mark.parametrize("node", [-1, 9, 2**40])
@pytest.mark.parametrize("row", [0, 1])
def test_a_node_index_out_of_range_is_rejected(template, node, row):
    edge_index = make_edge_case_graph()
    edge_index[row, 3] = node
    with pytest.raises(IndexError, match=f"node {node}"):
        template(4, 4)(torch.randn(9, 4), edge_index)


@pytest.mark.parametrize("geometry", [Lorentz(), Sphere()], ids=str)
def test_centroids_reject_negative_weights_and_other_aggregations(geometry):
    x = geometry.lift(X)
    with pytest.raises(ValueError, match="edge_weight cannot be negative"):
        nn.GraphConv(1, 1, geometry=geometry)(x, EDGE_INDEX, torch.tensor([1.0, -0.1]))
    with pytest.raises(ValueError, match="weights cannot be negative"):
        geometry.add(x, x, weights=(1, -0.5))
    with pytest.raises(ValueError, match="no meaning"):
        nn.SAGEConv(1, 1, aggr="max", geometry=geometry)
    with pytest.raises(ValueError, match="no meaning"):
        nn.Pool("max", geometry)


def test_a_gate_that_leaves_the_cone_is_rejected():
    conv = nn.ResGatedGraphConv(1, 1, act=torch.neg, root_weight=False, geometry=Lorentz())
    with pytest.raises(ValueError, match="future cone"):
        conv(Lorentz().lift(X), EDGE_INDEX)


def test_sequential_checks_adjacent_geometries():
    learned = Lorentz(learnable=True)
    first = nn.GCNConv(4, 4, geometry=learned, in_geometry=Euclidean())
    with pytest.raises(ValueError, match="Wrap it in Map"):
        nn.Sequential(first, torch.nn.ReLU())
    with pytest.raises(ValueError, match="as its in_geometry"):
        nn.Sequential(first, nn.GCNConv(4, 4, geometry=Mixed()))
    with pytest.raises(ValueError, match="same geometry object"):
        nn.Sequential(first, nn.Map(torch.relu, Lorentz(learnable=True)))
    last = nn.GraphConv(4, 2, geometry=Euclidean(), in_geometry=learned)
    x, edge_index = torch.randn(9, 4), make_edge_case_graph()
    model = nn.Sequential(first, nn.Map(torch.relu, learned), last, torch.nn.Tanh())
    assert_close(
        model(x, edge_index), last(learned.map(torch.relu, first(x, edge_index)), edge_index).tanh()
    )


def test_a_new_layer_keeps_a_shared_learned_curvature():
    geometry = Lorentz(learnable=True)
    torch.nn.init.ones_(geometry.curvature.drift)
    learned = geometry.c.item()
    nn.GCNConv(2, 2, geometry=geometry).reset_parameters()
    assert geometry.c.item() == learned != 1


def test_a_geometry_class_instead_of_an_object_is_rejected():
    with pytest.raises(TypeError, match=r"such as Lorentz\(\)"):
        nn.GCNConv(2, 2, geometry=Lorentz)


def test_a_users_template_can_aggregate_features_that_are_mostly_zero():
    class Smoothing(nn.Conv):
        def forward(self, x, edge_index):
            x, _ = self.ends(x)
            return self.geometry.add(x, self.geometry.aggregate(x, self.graph(edge_index, x, x)))

    x, edge_index = (torch.rand(500, 300) < 0.03).double(), make_edge_case_graph(500, 900)
    assert_close(Smoothing(300, 300)(x, edge_index), x + to_dense_matrix(edge_index, 500) @ x)


@pytest.mark.parametrize("template", [nn.GATConv, nn.GATv2Conv, nn.ResGatedGraphConv])
def test_edge_attr_with_the_wrong_row_count_is_rejected(template):
    with pytest.raises(ValueError, match="edge_attr"):
        template(1, 1, edge_dim=2)(X, EDGE_INDEX, torch.ones(3, 2))


@pytest.mark.parametrize(
    ("edge_dim", "edge_attr", "message"),
    [(2, None, "pass edge_attr"), (None, torch.ones(2, 3), "Set edge_dim")],
)
def test_gine_rejects_missing_or_mismatched_edge_attr(edge_dim, edge_attr, message):
    with pytest.raises(ValueError, match=message):
        nn.GINEConv(torch.nn.Linear(1, 1), edge_dim=edge_dim)(X, EDGE_INDEX, edge_attr)


@pytest.mark.parametrize("conv", [nn.GCNConv(1, 1), nn.LGConv(), nn.APPNP(2, 0.1)], ids=str)
def test_normalized_layers_reject_bipartite_input(conv):
    with pytest.raises(ValueError, match="bipartite"):
        conv((X, X), EDGE_INDEX)


def test_tangent_passes_an_adjacency_to_a_pyg_layer():
    layer, weight = pyg.GraphConv(1, 2), torch.tensor([0.5, 2.0])
    assert_close(nn.Tangent(layer)(X, Adjacency(EDGE_INDEX, weight)), layer(X, EDGE_INDEX, weight))
    with pytest.raises(ValueError, match="SAGEConv takes no edge_weight"):
        nn.Tangent(pyg.SAGEConv(1, 2))(X, Adjacency(EDGE_INDEX, weight))


def test_dropout_returns_dense_features_for_a_torch_layer():
    x = (torch.rand(500, 300) < 0.03).float()
    out = nn.Dropout(0.5)(x)
    assert type(out) is torch.Tensor and out.layout == torch.strided
    assert set((out - x)[x == 0].tolist()) == {0} and set(out[x == 1].tolist()) == {0, 2}


@pytest.mark.parametrize("graph_index", [-1, 2])
def test_pool_rejects_a_graph_index_out_of_range(graph_index):
    with pytest.raises((IndexError, RuntimeError)):
        nn.Pool("sum", Lorentz())(Lorentz().lift(X), torch.tensor([0, graph_index, 1]), 2)
