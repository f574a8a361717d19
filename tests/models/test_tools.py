"""PyG's and torch's tools, on models with a different geometry in each layer."""

import copy
import io
import multiprocessing
import os
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.loader import DataLoader

from manifoldnn import Euclidean, Lorentz, Mixed, Poincare, Sphere, nn
from manifoldnn.models import GNN
from tests.parameters import make_edge_case_graph, perturb_parameters

every_conv = pytest.mark.parametrize("conv", nn.CONVS)


def build_model(conv, in_channels=5, **options):
    geometries = [Mixed(), Lorentz(0.5, learnable=True), Poincare(), Sphere()]
    return GNN(in_channels, 6, 4, 3, conv=conv, geometry=geometries, **options)


@pytest.fixture
def graph():
    return torch.randn(9, 5) / 2, make_edge_case_graph()


@every_conv
def test_a_batch_gives_each_graph_its_own_result(conv):
    model = build_model(conv)
    pool = nn.Pool(geometry=model.out_geometry)
    graphs = [Data(torch.randn(n, 5) / 2, make_edge_case_graph(n, 12)) for n in (5, 9, 6)]
    (batch,) = DataLoader(graphs, batch_size=3)
    expected = torch.cat([pool(model.embed(g.x, g.edge_index)) for g in graphs])
    assert_close(pool(model.embed(batch.x, batch.edge_index), batch.batch), expected)


def test_pygs_sequential(graph):
    first, second = Lorentz(), Poincare()
    layers = [
        nn.GCNConv(5, 6, geometry=first, in_geometry=Euclidean()),
        nn.Map(torch.relu, first),
        nn.GATConv(6, 3, geometry=second, in_geometry=first),
    ]
    modules = [(layer, "x, edge_index -> x") if i != 1 else layer for i, layer in enumerate(layers)]
    assert_close(pyg.Sequential("x, edge_index", modules)(*graph), nn.Sequential(*layers)(*graph))


@every_conv
def test_lazy_input_dimension(conv, graph):
    lazy, loaded = build_model(conv, -1), build_model(conv, -1)
    loaded.load_state_dict(copy.deepcopy(lazy).state_dict())
    out = lazy(*graph)
    for other in loaded, build_model(conv):
        other.load_state_dict(lazy.state_dict())
        assert_close(other(*graph), out)


def test_a_lazy_layer_counts_dimensions_not_columns(graph):
    conv = nn.GraphConv(-1, 3, geometry=Lorentz())
    conv(Lorentz().lift(graph[0]), graph[1])
    assert conv.lin_rel.in_channels == 5


@every_conv
def test_target_to_source_flow_reverses_the_edges(conv, graph):
    model, reversed_model = build_model(conv), build_model(conv, flow="target_to_source")
    reversed_model.load_state_dict(model.state_dict())
    assert_close(reversed_model(*graph), model(graph[0], graph[1].flip(0)))


@every_conv
def test_gnn_explainer_finds_only_edges_within_the_receptive_field(conv):
    model, path = build_model(conv), torch.stack([torch.arange(8), torch.arange(1, 9)])
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(model, GNNExplainer(epochs=3), "model", config, "attributes", "object")
    x = torch.randn(9, 5) / 2
    expected, mask = model(x, path), explainer(x, path, index=3).edge_mask
    assert mask[2] > 0 and not mask[3:].any()
    assert torch.equal(model(x, path), expected)


@pytest.mark.parametrize(
    ("conv", "geometry"),
    [("gcn", Poincare()), ("gated", Mixed()), ("gat", Lorentz()), ("sage", Sphere(learnable=True))],
    ids=str,
)
def test_compile_has_no_graph_breaks(conv, geometry, graph):
    """Set MANIFOLDNN_COMPILER=inductor to use the real compiler, which takes minutes."""
    torch.compiler.reset()
    model = perturb_parameters(GNN(5, 6, 1, 3, conv=conv, geometry=geometry))
    x, edge_index = graph
    weight = torch.rand(edge_index.size(1), requires_grad=conv != "gated")
    backend = os.environ.get("MANIFOLDNN_COMPILER", "aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=backend)

    def compute_results(module, edge_index):
        out = module(x, edge_index, weight)
        leaves = [t for t in (weight, *model.parameters()) if t.requires_grad]
        return out, torch.autograd.grad(out.sin().sum(), leaves)

    for edges in edge_index, edge_index.flip(0):
        assert_close(
            compute_results(compiled, edges), compute_results(model, edges), atol=1e-4, rtol=1e-3
        )
    with pytest.raises((IndexError, RuntimeError)):
        compiled(x, edge_index + 5, weight)


@every_conv
def test_autocast(conv, graph):
    model = build_model(conv, head="linear")
    with torch.autocast("cpu", torch.bfloat16):
        out = model(*graph)
    out.sum().backward()
    assert_close(out, model(*graph), atol=0.1, rtol=0.05)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@every_conv
def test_copies_and_saved_states_predict_the_same(conv, graph):
    model, loaded, file = perturb_parameters(build_model(conv)), build_model(conv), io.BytesIO()
    expected = model(*graph)
    torch.save(model.state_dict(), file)
    file.seek(0)
    loaded.load_state_dict(torch.load(file, weights_only=True))
    for other in loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(other(*graph), expected)
        assert other.convs[1].geometry is other.convs[2].in_geometry is not model.convs[1].geometry


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_workers_run_kernels_after_the_parent_has():
    model, thread_count = build_model("gated").requires_grad_(False), torch.get_num_threads()
    data = Data(torch.randn(3000, 5), torch.randint(3000, (2, 30_000)))
    torch.set_num_threads(2)
    try:
        expected = model(data.x, data.edge_index)
        loader = torch.utils.data.DataLoader(
            [data],
            collate_fn=lambda items: model(items[0].x, items[0].edge_index),
            num_workers=1,
            multiprocessing_context="fork",
            timeout=120,
        )
        assert_close(next(iter(loader)), expected, atol=1e-4, rtol=1e-3)
    finally:
        torch.set_num_threads(thread_count)


@pytest.mark.parametrize("options", [{}, {"conv": pyg.SAGEConv, "norm": "batch", "jk": "cat"}])
def test_summary_shows_each_convolution(options, graph):
    model = GNN(5, 6, 2, 3, geometry=Lorentz(learnable=True), **options)
    rows = [row for row in pyg.summary(model, *graph).splitlines() if "Conv" in row]
    assert len(rows) == 2 and "[9, 5]" in rows[0]


@pytest.mark.parametrize("conv", ["gcn", "sage"])
def test_a_hook_does_not_change_the_result_on_a_weighted_graph(conv, graph):
    model, weight = build_model(conv), torch.rand(graph[1].size(1))
    expected = model(*graph, weight)
    model.convs[1].register_forward_hook(lambda *_: None)
    assert_close(model(*graph, weight), expected)


def test_summary_takes_edge_weights(graph):
    assert "[9, 7]" in pyg.summary(build_model("gcn"), *graph, torch.rand(graph[1].size(1)))
