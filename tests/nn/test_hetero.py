"""`HeteroConv` and `to_hetero`."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

from manifoldnn import Euclidean, Lorentz, Poincare, Product, Sphere, nn
from manifoldnn.models import GNN
from tests.geometry.scaled import Scaled
from tests.parameters import perturb_parameters

EDGE_TYPES = [("user", "follows", "user"), ("item", "sold_to", "user"), ("user", "buys", "item")]
METADATA = ["user", "item"], EDGE_TYPES


class SingleLayerModel(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


def make_graph(user_count=6, item_count=4):
    x = {"user": torch.randn(user_count, 5) / 2, "item": torch.randn(item_count, 5) / 2}
    nodes = {key: [torch.randint(len(x[end]), (12,)) for end in key[::2]] for key in EDGE_TYPES}
    return x, {key: torch.stack(pair) for key, pair in nodes.items()}


def join_relations(convs, geometry, x, edges):
    follows, sold_to, buys = (
        conv((x[key[0]], x[key[2]]), edges[key])
        for key, conv in zip(EDGE_TYPES, convs, strict=True)
    )
    return {"user": geometry.add(follows, sold_to), "item": buys}


def test_hetero_conv_joins_relations_in_the_geometry():
    (x, edges), in_geometry = make_graph(), Euclidean()
    for geometry in Lorentz(learnable=True), Poincare(), Sphere():
        convs = [nn.SAGEConv(5, 5, geometry=geometry, in_geometry=in_geometry) for _ in EDGE_TYPES]
        expected = join_relations(convs, geometry, x, edges)
        x = nn.HeteroConv(dict(zip(EDGE_TYPES, convs, strict=True)))(x, edges)
        assert_close(x, expected)
        in_geometry = geometry


@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "cat", None])
def test_euclidean_hetero_conv_matches_pyg(aggr):
    widths = [3, 4, 2] if aggr == "cat" else [3, 3, 3]
    convs = {key: pyg.GraphConv(5, width) for key, width in zip(EDGE_TYPES, widths, strict=True)}
    (x, edges), weights = make_graph(), {EDGE_TYPES[1]: torch.rand(12)}
    del edges[EDGE_TYPES[2]]
    actual, expected = (
        library.HeteroConv(convs, aggr)(x, edges, edge_weight_dict=weights) for library in (nn, pyg)
    )
    assert_close(actual, expected)


ROOTLESS_LAYERS = {
    "sage": lambda **options: nn.SAGEConv(5, 4, root_weight=False, **options),
    "reversed": lambda **options: nn.SAGEConv(
        5, 4, root_weight=False, flow="target_to_source", **options
    ),
    "gat": lambda **options: nn.GATConv(5, 4, add_self_loops=False, **options),
    "tangent": lambda **options: nn.Tangent(pyg.GATv2Conv(5, 4, add_self_loops=False), **options),
}


@pytest.mark.parametrize("aggr", ["sum", "mean"])
@pytest.mark.parametrize("tool", ["HeteroConv", "to_hetero"])
@pytest.mark.parametrize("build_layer", ROOTLESS_LAYERS.values(), ids=ROOTLESS_LAYERS)
def test_a_relation_without_edges_into_a_node_is_ignored_for_it(build_layer, tool, aggr):
    options = {"geometry": Lorentz(), "in_geometry": Euclidean()}
    edge_types = [("node", f"relation_{index}", "node") for index in range(11)]
    if tool == "HeteroConv":
        convs = [build_layer(**options) for _ in edge_types]
        model = nn.HeteroConv(dict(zip(edge_types, convs, strict=True)), aggr)
    else:
        model = nn.to_hetero(SingleLayerModel(build_layer(**options)), (["node"], edge_types), aggr)
        convs = list(model.conv.values())
    perturb_parameters(model)
    # Only the first relation has an edge into node 1, and none has one into node 0.
    edges = {key: torch.tensor([[0], [2 if index else 1]]) for index, key in enumerate(edge_types)}
    if getattr(convs[0], "flow", None) == "target_to_source":
        edges = {key: edge_index.flip(0) for key, edge_index in edges.items()}
    x = 3 * torch.randn(3, 5)
    points = [conv(x, edge_index) for conv, edge_index in zip(convs, edges.values(), strict=True)]
    expected = torch.stack([Lorentz().add(*points)[0], points[0][1], Lorentz().add(*points[1:])[2]])
    assert_close(model({"node": x}, edges)["node"], expected)


def test_a_relation_whose_edges_have_weight_zero_is_ignored():
    options = {"normalize": False, "geometry": Sphere(), "in_geometry": Euclidean()}
    convs = {("node", name, "node"): nn.GCNConv(5, 4, **options) for name in ("first", "second")}
    x, edge_index = torch.randn(2, 5), torch.tensor([[0], [1]])
    weights = dict(zip(convs, [torch.ones(1), torch.zeros(1)], strict=True))
    out = nn.HeteroConv(convs)({"node": x}, dict.fromkeys(convs, edge_index), weights)
    assert_close(out["node"][1], next(iter(convs.values()))(x, edge_index)[1])


@pytest.mark.parametrize(
    "wrap",
    [
        nn.Tangent,
        lambda layer: nn.Residual(nn.Tangent(layer)),
        lambda layer: nn.Sequential(nn.Tangent(layer)),
    ],
)
def test_self_loops_between_two_node_types_are_rejected_inside_wrappers(wrap):
    conv = wrap(pyg.GATv2Conv(5, 5))
    with pytest.raises(ValueError, match="add_self_loops"):
        nn.HeteroConv({EDGE_TYPES[2]: conv})
    with pytest.raises(ValueError, match="add_self_loops"):
        nn.to_hetero(SingleLayerModel(conv), METADATA)


def test_pygs_hetero_conv_rejects_self_loops_inside_tangent():
    with pytest.raises(ValueError, match="add_self_loops"):
        pyg.HeteroConv({EDGE_TYPES[2]: nn.Tangent(pyg.GATv2Conv(5, 5))})


@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_to_hetero_joins_relations_and_shares_curvatures(aggr):
    first, second = Lorentz(learnable=True), Sphere(learnable=True)
    homogeneous = GNN(-1, 6, 2, 3, conv="sage", geometry=[first, second])
    model, (x, edges) = nn.to_hetero(homogeneous, METADATA, aggr), make_graph()
    out = model(x, edges)
    x = join_relations(model.convs[0].values(), first, x, edges)
    x = {node_type: first.map(torch.relu, points) for node_type, points in x.items()}
    x = join_relations(model.convs[1].values(), second, x, edges)
    assert_close(out, {node_type: points[:, 1:] for node_type, points in x.items()})
    assert sum("drift" in name for name, _ in model.named_parameters()) == 2


class ResettableScaled(Scaled):
    """PyG's `to_hetero` calls `reset_parameters` on each copy of a module."""

    def reset_parameters(self):
        torch.nn.init.ones_(self.factor)


@pytest.mark.parametrize("wrap", [lambda geometry: geometry, lambda g: Product(g, Lorentz())])
def test_to_hetero_ties_a_custom_geometrys_parameters(wrap):
    geometry = ResettableScaled(0.5, learnable=True)
    options = {"norm": "layer", "residual": True, "head": "linear", "jk": "cat"}
    model = nn.to_hetero(GNN(5, 6, 3, 2, conv="sage", geometry=wrap(geometry), **options), METADATA)
    scales = [value for name, value in model.named_parameters() if name.endswith(".factor")]
    assert len(scales) == 1 and scales[0] is geometry.factor and geometry.factor == 0.5
    assert model(*make_graph())["item"].shape == (4, 2)


def test_to_hetero_finds_the_convolution_inside_tangent():
    conv, graph = nn.Tangent(pyg.SAGEConv(5, 3), Lorentz(), Euclidean()), make_graph()
    model = nn.to_hetero(SingleLayerModel(conv), METADATA)
    assert_close(model(*graph), join_relations(model.conv.values(), Lorentz(), *graph))


@pytest.mark.parametrize("norm", ["batch", "batch_norm"])
@pytest.mark.parametrize("geometry", [Lorentz(), Sphere()], ids=str)
def test_batch_norm_trains_with_a_single_node_of_a_type(norm, geometry):
    homogeneous = GNN(5, 6, 5, 3, conv="sage", geometry=geometry, norm=norm)
    model, graph = nn.to_hetero(homogeneous, METADATA), make_graph(item_count=1)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.02), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(*graph)["item"], torch.tensor([1])))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("learnable", [False, True])
def test_pygs_to_hetero_is_rejected_when_it_leaves_the_hyperboloid(learnable):
    homogeneous = GNN(5, 6, 2, 3, conv="sage", geometry=Lorentz(learnable=learnable))
    with pytest.raises(ValueError, match="manifoldnn.nn.HeteroConv or to_hetero"):
        pyg.to_hetero(homogeneous, METADATA)(*make_graph())
