"""Replayed layers equal the torch backend's, which runs each layer's Python code."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from manifoldnn import (
    Adjacency,
    Euclidean,
    Lorentz,
    Poincare,
    Product,
    RadialGeometry,
    Sphere,
    nn,
    use_backend,
)
from manifoldnn.geometry.replay import decorator
from manifoldnn.kernels import memory
from manifoldnn.kernels.numba_backend.backend import NumbaBackend
from manifoldnn.kernels.numba_backend.replay import program, runner
from tests.parameters import GEOMETRIES, make_edge_case_graph, perturb_parameters


def create_gin_conv(in_channels, out_channels, geometry, in_geometry=None, **options):
    columns = (in_geometry or geometry).embedded_columns(in_channels)
    network = pyg.MLP([columns, 9, out_channels], norm=None, act=torch.nn.ReLU(inplace=True))
    return nn.GINConv(network, 0.3, geometry=geometry, in_geometry=in_geometry, **options)


REPLAYED_TEMPLATES = {
    "gcn": nn.GCNConv,
    "graph": nn.GraphConv,
    "sage": partial(nn.SAGEConv, project=True),
    "gated": nn.ResGatedGraphConv,
    "input-gated": partial(nn.ResGatedGraphConv, gate="input"),
    "gat": nn.GATConv,
    "gat-heads": partial(nn.GATConv, heads=2, residual=True),
    "gat-mean": partial(nn.GATConv, heads=3, concat=False),
    "gin": partial(create_gin_conv, train_eps=True),
}
REPLAYED_GEOMETRIES = {name: make for name, make in GEOMETRIES.items() if name != "bounded"}
every_replayed_template = pytest.mark.parametrize(
    "template", REPLAYED_TEMPLATES.values(), ids=REPLAYED_TEMPLATES
)


def is_replayed(out):
    return "AttachBackward" in out.grad_fn.name()


def create_case(template, geometry, node_count=9, edge_count=30, channels=(8, 4)):
    """A float64 layer, coordinates that require a gradient, and a graph."""
    layer = perturb_parameters(template(*channels, geometry=geometry), 0.1).double()
    v = torch.randn(node_count, channels[0], dtype=torch.float64) * 0.3
    return layer, v.requires_grad_(), make_edge_case_graph(node_count, edge_count)


def call_layer(layer, v, *graph, **options):
    """The output on the lifted `v`, since routes agree only on gradients along the manifold."""
    return layer(layer.in_geometry.lift(v), *graph, **options)


def compute_results(layer, *inputs, **options):
    """The output, and its gradients with respect to all inputs and parameters that have one."""
    out = call_layer(layer, *inputs, **options)
    leaves = [x for x in (*inputs, *layer.parameters()) if getattr(x, "requires_grad", False)]
    return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)


def assert_matches_torch_backend(layer, *inputs, replays=True, **options):
    actual = compute_results(layer, *inputs, **options)
    with use_backend("torch"):
        assert_close(actual, compute_results(layer, *inputs, **options))
    assert is_replayed(actual[0]) == replays


@pytest.fixture
def small_chunks(monkeypatch, three_threads):
    """Gives each of three threads several chunks, and takes wide buffers from the pool."""
    monkeypatch.setattr(program, "_CHUNK_BYTES", 1 << 15)
    monkeypatch.setattr(runner, "_MIN_POOLED_BYTES", 1 << 17)


@every_replayed_template
@pytest.mark.parametrize("make_geometry", REPLAYED_GEOMETRIES.values(), ids=REPLAYED_GEOMETRIES)
def test_replayed_and_direct_layers_match_the_torch_backend(template, make_geometry, monkeypatch):
    layer, x, edge_index = create_case(template, make_geometry())
    assert_matches_torch_backend(layer, x, edge_index, relu=True)
    assert_matches_torch_backend(layer, x, edge_index)
    monkeypatch.setattr(NumbaBackend, "replays_tapes", False)
    assert_matches_torch_backend(layer, x, edge_index, relu=True, replays=False)


@every_replayed_template
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("is_product", [False, True], ids=["lorentz", "product"])
def test_one_plan_serves_graphs_of_several_sizes_in_chunks(template, is_product):
    geometry = Lorentz(learnable=True)
    geometry = Product(geometry, Product(Sphere(), Poincare(0.1))) if is_product else geometry
    layer, x, _ = create_case(template, geometry, 512, channels=(32, 34))
    for node_count, edge_count in (512, 4000), (257, 2100), (301, 3000), (400, 500):
        edge_index = torch.randint(node_count, (2, edge_count)) ** 2 // node_count
        assert_matches_torch_backend(layer, x[:node_count], edge_index, relu=True)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("is_learned", [False, True])
@pytest.mark.parametrize("sizes", [(9, 30), (13_000, 40_000)], ids=["small", "segments"])
def test_edge_weights_are_read_and_validated_at_each_call(sizes, is_learned):
    layer, x, edge_index = create_case(nn.GraphConv, Lorentz(), *sizes)
    weight = torch.rand(edge_index.size(1), dtype=torch.float64, requires_grad=is_learned)
    graph = Adjacency(edge_index, weight)
    assert_matches_torch_backend(layer, x, graph)
    weight.detach().numpy()[::2] *= 3
    assert_matches_torch_backend(layer, x, graph)
    assert_matches_torch_backend(layer, x, edge_index, weight)
    weight.detach().numpy()[0] = -1
    with pytest.raises(ValueError, match="cannot be negative"):
        call_layer(layer, x, graph)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("name", ["gcn", "graph", "gated", "gat"])
@pytest.mark.parametrize("convert", ["to_dense", "to_sparse_coo", "to_sparse_csr"])
def test_sparse_features_are_replayed(name, convert):
    geometries = {"geometry": Lorentz(), "in_geometry": Euclidean()}
    layer = REPLAYED_TEMPLATES[name](200, 5 if name == "gat" else 70, **geometries).double()
    x = torch.randn(700, 200, dtype=torch.float64) * (torch.rand(700, 200) < 0.05)
    assert_matches_torch_backend(layer, getattr(x, convert)(), torch.randint(700, (2, 3000)))


@pytest.mark.parametrize("name", ["gcn", "graph", "gated", "gat"])
@pytest.mark.parametrize("far_count", [5, 60], ids=["few", "all"])
@pytest.mark.parametrize("scale", [40, 3000], ids=["values", "gradients"])
def test_far_points_are_as_exact_as_in_float64(name, far_count, scale, monkeypatch):
    monkeypatch.setattr(decorator, "_MIN_ASSUMED_ENTRIES", 0)
    monkeypatch.setattr(decorator, "_MIN_CORRECTED_ENTRIES", 0)
    geometry = Lorentz()
    layer = REPLAYED_TEMPLATES[name](4, 4, geometry=geometry, in_geometry=Euclidean())
    for module in layer.modules():
        if isinstance(module, nn.Linear):
            torch.nn.init.eye_(module.weight)
            module.bias = None
    # Each node's only neighbor is itself, so that a far node's sum is a far point.
    x, edge_index = torch.rand(60, 4) + 0.1, torch.arange(60).expand(2, -1)
    x[:far_count] *= scale / x[:far_count].norm(dim=1, keepdim=True)
    gradient, results = torch.randn(60, 5), []
    for dtype in torch.float32, torch.float64:
        leaf = x.to(dtype).requires_grad_()
        with use_backend("numba" if dtype is torch.float32 else "torch"):
            out = layer.to(dtype)(leaf, edge_index)
        results.append((out, *torch.autograd.grad(out, leaf, gradient.to(dtype))))
    (out, grad_x), (expected_out, expected_grad_x) = results
    assert_close(out, expected_out, rtol=1e-5, atol=1e-6, check_dtype=False)
    assert_close(
        grad_x,
        expected_grad_x,
        rtol=0,
        atol=2e-3 * expected_grad_x.abs().max().item(),
        check_dtype=False,
    )


CHANGES = {
    "attribute": lambda layer: setattr(layer, "root_weight", False),
    "parameter": lambda layer: setattr(layer.lin_l, "bias", None),
    "new parameter": lambda layer: setattr(
        layer, "bias", torch.nn.Parameter(torch.ones(4).double())
    ),
    "data": lambda layer: setattr(layer.lin_l.weight, "data", layer.lin_l.weight.T.contiguous().T),
    "frozen": lambda layer: layer.lin_r.requires_grad_(False),
    "curvature": lambda layer: layer.geometry.curvature.initial.mul_(2),
    "submodule": lambda layer: setattr(layer, "lin_r", copy.deepcopy(layer.lin_l)),
    "geometry": lambda layer: layer.set_geometries(Lorentz(3.0), layer.in_geometry),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_the_first_call_takes_effect(change):
    layer = nn.SAGEConv(8, 4, geometry=Lorentz(), in_geometry=Euclidean()).double()
    inputs = torch.randn(9, 8, dtype=torch.float64), make_edge_case_graph()
    layer(*inputs)
    change(layer)
    assert_matches_torch_backend(layer, *inputs)


def test_tied_weights_can_be_untied():
    layer, x, edge_index = create_case(nn.SAGEConv, Lorentz())
    layer.lin_r.weight = layer.lin_l.weight
    assert_matches_torch_backend(layer, x, edge_index, replays=False)
    layer = copy.deepcopy(layer)
    layer.lin_r.weight = torch.nn.Parameter(torch.randn_like(layer.lin_l.weight))
    assert_matches_torch_backend(layer, x, edge_index)


def test_functional_calls_read_their_own_parameters():
    layer, x, edge_index = create_case(nn.SAGEConv, Lorentz())
    other, x = perturb_parameters(copy.deepcopy(layer)), layer.geometry.lift(x)
    layer(x, edge_index)
    out = torch.func.functional_call(layer, dict(other.named_parameters()), (x, edge_index))
    assert is_replayed(out)
    assert torch.equal(out, other(x, edge_index))


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_runs_once_per_call_on_the_real_input(is_global):
    layer, x, edge_index = create_case(nn.GCNConv, Lorentz())
    x, row_counts = layer.geometry.lift(x), []
    layer(x, edge_index)

    def record_rows(module, _, out):
        row_counts.extend([len(out)] * (module is layer.lin))

    register_globally = torch.nn.modules.module.register_module_forward_hook
    with (register_globally if is_global else layer.lin.register_forward_hook)(record_rows):
        layer(x, edge_index)
    assert is_replayed(layer(x, edge_index))
    assert row_counts == [len(x)]


def test_a_users_function_runs_once_per_call_on_the_real_input():
    shapes, x = [], torch.randn(9, 4)
    layer = nn.GINConv(lambda rows: shapes.append(rows.shape) or rows)
    for _ in range(2):
        layer(x, make_edge_case_graph())
    assert shapes == [x.shape] * 2


def test_a_geometry_of_formulas_is_replayed_until_a_layer_calls_its_own_method():
    class Scaled(RadialGeometry):
        lift_formula = staticmethod(lambda row: row.c)
        lower_formula = staticmethod(lambda row: 1 / row.c)

        def dist(self, x, y):
            return (x - y).abs().sum(-1)

    class Shifted(Scaled):
        def shift(self, x, bias):
            return x - bias

    assert_matches_torch_backend(*create_case(nn.GCNConv, Scaled(2.0)))
    assert_matches_torch_backend(*create_case(nn.GCNConv, Shifted(2.0)), replays=False)
    template = partial(nn.GATConv, score="distance")
    assert_matches_torch_backend(*create_case(template, Scaled(2.0)), replays=False)


def test_an_abandoned_recording_leaves_statistics_and_random_numbers_as_in_pyg():
    modules = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
    x, edge_index, results = torch.randn(9, 4), make_edge_case_graph(), []
    for template in nn.GINConv, pyg.GINConv:
        torch.manual_seed(1)
        layer = template(copy.deepcopy(torch.nn.Sequential(*modules)))
        results.append((layer(x, edge_index), layer.state_dict()))
    assert_close(*results)


def test_dropout_that_was_inactive_when_recorded_can_be_activated():
    layer = nn.GINConv(pyg.MLP([4, 4, 4], norm=None, dropout=[0.5, 0.0])).eval()
    x, edge_index = torch.randn(9, 4), make_edge_case_graph()
    assert is_replayed(out := layer(x, edge_index))
    assert not torch.allclose(layer.train()(x, edge_index), out)
    layer.eval().nn.dropout[0] = 0.0
    assert torch.equal(layer.train()(x, edge_index), out)
    layer.nn.dropout[0] = 0.5
    assert not torch.allclose(layer(x, edge_index), out)


@every_replayed_template
def test_second_derivatives_match_the_torch_backend(template):
    layer, x, edge_index = create_case(template, Lorentz(learnable=True))
    leaves, results = [x, *layer.parameters()], []
    for name in "numba", "torch":
        with use_backend(name):
            loss = call_layer(layer, x, edge_index).sin().sum()
            first = torch.autograd.grad(loss, leaves, create_graph=True)
            results.append(torch.autograd.grad(sum(g.square().sum() for g in first), leaves))
    assert_close(*results)


def test_second_derivatives_on_sparse_features_match_dense_ones():
    layer = nn.GCNConv(6, 4, geometry=Lorentz(), in_geometry=Euclidean()).double()
    x, edge_index, results = torch.randn(9, 6).double().relu(), make_edge_case_graph(), []
    for features in x, x.to_sparse_coo():
        loss = layer(features, edge_index).sin().sum()
        (first,) = torch.autograd.grad(loss, layer.lin.weight, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), layer.lin.weight))
    assert_close(*results)


def test_every_call_gives_the_same_bits():
    layer, x, edge_index = create_case(nn.SAGEConv, Lorentz(learnable=True))
    expected = compute_results(layer, x, edge_index)
    for other in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_close(compute_results(other, x, edge_index), expected, rtol=0, atol=0)
        with torch.inference_mode():
            assert torch.equal(call_layer(other, x, edge_index), expected[0])
    with ThreadPoolExecutor(4) as executor:
        for results in executor.map(lambda _: compute_results(layer, x, edge_index), range(40)):
            assert_close(results, expected, rtol=0, atol=0)


def test_a_first_call_can_be_checkpointed_and_differentiated_twice():
    layer, x, edge_index = create_case(nn.GATConv, Lorentz(learnable=True))
    loss = checkpoint(call_layer, layer, x, edge_index, use_reentrant=False).sin().sum()
    expected = compute_results(layer, x, edge_index)[1][0]
    for retains_graph in True, False:
        assert torch.equal(torch.autograd.grad(loss, x, retain_graph=retains_graph)[0], expected)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_an_input_that_pyg_does_not_save_may_be_edited_in_place():
    network, edge_index, results = torch.nn.Linear(4, 4), make_edge_case_graph(), []
    layers, leaf = (
        [nn.GINConv(network), pyg.GINConv(network)],
        torch.randn(9, 4, requires_grad=True),
    )
    for layer in layers:
        x = leaf.clone()
        x += layer(x, edge_index)
        results.append(torch.autograd.grad(x.sin().sum(), [leaf, *network.parameters()]))
    assert_close(*results)
    x = leaf.clone()
    x += layers[0](x, edge_index)
    with pytest.raises(RuntimeError, match="inplace operation"):
        torch.autograd.grad(x.sum(), leaf, create_graph=True)


def test_neither_the_cache_nor_a_kept_loss_keeps_objects_alive():
    layer, x, edge_index = create_case(create_gin_conv, Lorentz())
    x = layer.geometry.lift(x.detach())
    references, loss = [weakref.ref(x), weakref.ref(layer)], layer(x, edge_index).sum()
    loss.backward()
    del layer, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_passes_of_different_layers_reuse_each_others_buffers():
    x, edge_index = torch.randn(17_000, 128), torch.randint(17_000, (2, 20_000))

    def count_pooled_bytes(template):
        template(128, 128, geometry=Lorentz(), in_geometry=Euclidean())(
            x, edge_index
        ).sum().backward()
        return sum(buffer.memory.size for buffer in memory._pool)

    memory.release()
    gated_bytes = count_pooled_bytes(nn.ResGatedGraphConv)
    assert count_pooled_bytes(nn.GCNConv) < gated_bytes + x.nbytes
