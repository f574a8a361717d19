"""Layers, models and tasks on a GPU, against the same on the CPU or without a CUDA graph."""

import copy
from contextlib import contextmanager, nullcontext

import pandas as pd
import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data

from benchmarks.workloads import generate_power_law_graph
from manifoldnn import Adjacency, Lorentz, Mixed, nn, use_backend
from manifoldnn.data import Graph
from manifoldnn.kernels import csr, cuda_graph
from manifoldnn.models import GNN
from manifoldnn.tasks import TASKS, History, Model, Settings, compare, embed_graph, fit, train
from manifoldnn.tasks.training.training_run import TrainingRun
from tests.models.test_tools import build_model
from tests.parameters import (
    every_geometry,
    every_template,
    make_edge_case_graph,
    perturb_parameters,
)
from tests.tasks.conftest import create_community_graph, create_stars_and_paths

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
every_backend = pytest.mark.parametrize("backend_name", ["triton", "torch"])
every_conv = pytest.mark.parametrize("conv", ["gcn", "graph", "gated", "gat"])


def assert_matches_cpu(module, x, *inputs, geometry=None, backend_name=None, **tolerance):
    """Compare outputs and gradients. With a `geometry`, `x` holds the coordinates of its points."""

    def compute_results(device):
        module_copy, geometry_copy = copy.deepcopy((module, geometry))
        module_copy, leaf = module_copy.to(device), x.detach().to(device).requires_grad_()
        points = leaf if geometry is None else geometry_copy.to(device).lift(leaf)
        out = module_copy(points, *(tensor.to(device) for tensor in inputs))
        leaves = leaf, *module_copy.parameters()
        return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)

    with use_backend(backend_name) if backend_name else nullcontext():
        actual = compute_results("cuda")
    assert_close(actual, compute_results("cpu"), check_device=False, **tolerance)


def make_graph_with_a_hub(node_count=300):
    index = torch.randint(node_count, (2, 3000))
    index[1, :700] = index[0, 700:1400] = 7
    return index


@every_geometry
@every_template
def test_templates_match_the_cpu(template, make_geometry):
    geometry = make_geometry()
    conv = perturb_parameters(template(8, 8, geometry=geometry)).double()
    x, index = torch.randn(9, 8, dtype=torch.float64) / 4, make_edge_case_graph()
    assert_matches_cpu(conv, x, index, geometry=geometry, rtol=1e-9, atol=1e-9)


@every_geometry
def test_other_layers_match_the_cpu(make_geometry):
    geometry = make_geometry().double()
    layers = [
        (nn.Pool(geometry=geometry), torch.arange(9) // 4),
        (nn.LayerNorm(8, geometry=geometry),),
        (nn.BatchNorm(8, geometry=geometry),),
        (nn.FermiDirac(geometry=geometry), make_edge_case_graph()),
        (nn.LinearHead(8, 3, geometry),),
        (nn.DistanceHead(8, 3, geometry),),
    ]
    if geometry.hyperbolic:
        layers.append((nn.MLRHead(8, 3, geometry),))
    x = torch.randn(9, 8, dtype=torch.float64) / 4
    for layer, *inputs in layers:
        assert_matches_cpu(layer.double(), x, *inputs, geometry=geometry)


@every_conv
@every_backend
@pytest.mark.parametrize("width", [6, 128])
def test_float32_models_match_the_cpu(conv, backend_name, width):
    x, options = torch.randn(300, 5) / 2, {"heads": 2} if conv == "gat" else {}
    model = GNN(5, width, 2, 3, conv=conv, geometry=Lorentz(learnable=True), **options)
    index = make_graph_with_a_hub()
    assert_matches_cpu(model, x, index, backend_name=backend_name, rtol=1e-3, atol=1e-3)


@every_conv
def test_float32_models_match_float64_on_a_graph_large_enough_for_every_fast_path(conv):
    data = generate_power_law_graph(70_000, 600_000).to("cuda")
    options = {"heads": 4} if conv == "gat" else {}
    # Without a ReLU, no rounding error can switch a gradient on or off.
    model = GNN(128, 128, 2, 10, conv=conv, geometry=Lorentz(), act=None, **options).cuda()

    def compute_results(dtype):
        out = model.to(dtype)(data.x.to(dtype), data.edge_index)
        return out, *torch.autograd.grad(out.sin().sum(), list(model.parameters()))

    actual = use_backend("triton")(compute_results)(torch.float32)
    expected = use_backend("torch")(compute_results)(torch.float64)
    scale = max(gradient.norm() for gradient in expected[1:])
    for result, reference in zip(actual, expected, strict=True):
        assert (result - reference).norm() <= 1e-4 * reference.norm() + 1e-7 * scale


@every_conv
@every_backend
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_steps_match_eager_steps(conv, backend_name, mode):
    x, graph = torch.randn(300, 5).cuda() / 2, Adjacency(make_graph_with_a_hub().cuda(), None, 300)
    model = GNN(5, 6, 2, 3, conv=conv, geometry=[Mixed(), Lorentz(learnable=True)]).cuda()
    eager = copy.deepcopy(model)
    torch.compiler.reset()
    compiled = torch.compile(model, mode=mode, fullgraph=True)
    for _ in range(4):
        x = x.roll(1, 0)
        for function in compiled, eager:
            function.zero_grad()
            with use_backend(backend_name):
                function(x, graph).sin().mean().backward()
        gradients = [[p.grad for p in module.parameters()] for module in (model, eager)]
        assert_close(*gradients, rtol=1e-3, atol=1e-4)


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@every_conv
@every_geometry
def test_a_prepared_step_is_deterministic_and_never_synchronizes(conv, make_geometry):
    x, graph = torch.randn(300, 8).cuda() / 4, Adjacency(make_graph_with_a_hub().cuda(), None, 300)
    model = GNN(8, 8, 2, 4, conv=conv, geometry=make_geometry()).cuda()

    def compute_gradients():
        loss = model(x, graph).sin().sum()
        return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    expected = compute_gradients()
    with forbid_synchronization():
        actual = compute_gradients()
    assert_close(actual, expected, rtol=0, atol=0)


@every_conv
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_is_close_to_float32(conv, dtype):
    model, x = build_model(conv).cuda(), torch.randn(9, 5).cuda() / 2
    index = make_edge_case_graph().cuda()
    with torch.autocast("cuda", dtype):
        out = model(x, index)
    out.sum().backward()
    assert_close(out.float(), model(x, index), rtol=0.1, atol=0.1)
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


def test_a_random_message_over_several_blocks_gets_the_gradient_of_its_own_draws(monkeypatch):
    monkeypatch.setattr(csr, "DEVICE_BLOCK_ENTRIES", 2000)
    graph = Adjacency(make_graph_with_a_hub().cuda())
    x = torch.randn(300, 8, dtype=torch.float64, device="cuda", requires_grad=True)
    calls = []

    def drop_entries(x_j):
        calls.append(len(x_j))
        return torch.nn.functional.dropout(x_j)

    out = graph.sum_messages(drop_entries, (x,))
    assert len(calls) > 3
    # The sum is linear in x, so Euler's identity holds if the backward pass repeats the masks.
    assert_close((torch.autograd.grad(out.sum(), x)[0] * x).sum(0), out.sum(0))


SHORT_RUN = {"epochs": 6, "hidden": 8, "progress": False, "search": False}
NO_DROPOUT = {"dropout": 0, "input_dropout": 0}
every_task = pytest.mark.parametrize(
    ("task", "size"),
    [("node", None), ("node", 32), ("link", None), ("link", 256), ("edge", None), ("graph", 10)],
)


def make_data(task):
    return create_stars_and_paths() if task == "graph" else create_community_graph()


@pytest.fixture
def replays(monkeypatch):
    """The CUDA graph of each replay."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (graphs.append(g), replay(g)))
    return graphs


@pytest.mark.parametrize(
    "options",
    [
        *({"conv": conv, "geometry": "lorentz"} for conv in ("gcn", "graph", "gated", "gat")),
        {"geometry": "poincare", "learn_curvature": True, "norm": "batch", "lr_decay": 0.8},
        {"geometry": "poincare", "learn_curvature": True, "head": "mlr"},
        {"consistency": 1.0, "smoothing": 2},
        {"target_type": "regression"},
        {},
    ],
    ids=str,
)
def test_full_batch_training_replays_cuda_graphs_and_equals_eager(options, replays, monkeypatch):
    data, options = create_community_graph(), SHORT_RUN | {"epochs": 10, "dropout": 0.5} | options
    captured = train(data, "node", device="cuda", **options)
    assert len(set(replays)) == 2, "one graph for the step, and one for the validation"
    replays.clear()
    monkeypatch.setattr(cuda_graph, "_MAX_MEMORY_FRACTION", 0)
    eager = train(data, "node", device="cuda", **options)
    assert not replays
    assert captured.history.train_loss == pytest.approx(eager.history.train_loss, rel=1e-5)
    assert_close(captured.network.state_dict(), eager.network.state_dict(), rtol=1e-3, atol=1e-4)


def test_a_weight_that_after_epoch_freezes_is_not_updated_again():
    settings = Settings(epochs=8, hidden=8, search=False)
    task = TASKS["node"](Graph.from_pyg(create_community_graph()), settings, device="cuda")
    network, snapshots = task.network(settings, task.schema).cuda(), []
    weight = next(network.parameters())

    def freeze_weight(_):
        snapshots.append(weight.detach().clone())
        weight.requires_grad_(len(snapshots) < 5)

    fit(network, task, settings, History(task.metric), after_epoch=freeze_weight)
    assert [torch.equal(x, snapshots[-1]) for x in snapshots] == [False] * 4 + [True] * 4


@pytest.mark.parametrize("reason", ["synchronization", "CPU generator", "failed capture"])
def test_a_function_that_cannot_be_replayed_stays_eager(reason, replays):
    device, batch = torch.device("cuda"), object()

    def draw_numbers(_):
        numbers = torch.rand(3, device="cuda")
        if reason == "CPU generator":
            return numbers * torch.rand(()).item()
        if reason == "synchronization" or torch.cuda.is_current_stream_capturing():
            numbers.sum().item()
        return numbers

    results = []
    for function in cuda_graph.CapturedFunction(draw_numbers, device), draw_numbers:
        torch.manual_seed(0)
        results.append([function(batch) for _ in range(6)])
    assert_close(*results)
    assert not replays and torch.cuda.current_stream() == torch.cuda.default_stream()


@every_task
def test_training_follows_the_cpu_and_its_file_opens_there(task, size, tmp_path):
    data, options = make_data(task), SHORT_RUN | NO_DROPOUT | {"batch_size": size}
    model = train(data, task, device="cuda", out=tmp_path / "model", **options)
    expected = train(data, task, **options)
    assert model.history.train_loss == pytest.approx(expected.history.train_loss, rel=1e-2)
    queries = [{"pairs": torch.tensor([[0, 2], [1, 5]])} if task in ("link", "edge") else {}]
    for query in queries + [{"top": 3}] * (task == "link"):
        on_cpu, on_gpu = (m.predict(data, **query) for m in (Model.load(tmp_path / "model"), model))
        pd.testing.assert_frame_equal(on_gpu, on_cpu, atol=1e-4)


@every_task
def test_a_resumed_run_draws_the_dropout_of_an_uninterrupted_one(task, size, tmp_path, monkeypatch):
    data = make_data(task)
    options = SHORT_RUN | {"batch_size": size, "dropout": 0.5, "device": "cuda", "epochs": 10}
    expected, save_if_due = train(data, task, **options), TrainingRun.save_if_due

    def save_and_fail(self, state):
        save_if_due(self, state)
        if len(state.history.train_loss) == 5:
            raise BrokenPipeError

    with monkeypatch.context() as patch, pytest.raises(BrokenPipeError):
        patch.setattr(TrainingRun, "save_if_due", save_and_fail)
        train(data, task, out=tmp_path / "model", checkpoint_seconds=0, **options)
    resumed = train(data, task, out=tmp_path / "model", resume=True, **options)
    assert resumed.history.train_loss == pytest.approx(expected.history.train_loss, rel=1e-3)


def test_a_smoothed_embedding_in_batches_equals_that_of_the_full_graph():
    data, options = create_community_graph(), {"geometry": "lorentz", "learn_curvature": True}
    model = train(data, smoothing=3, device="cuda", **SHORT_RUN, **options)
    assert_close(model.embed(data, batch_size=25), model.embed(data), check_device=False)


def test_the_search_pauses_its_candidates_without_changing_them():
    data, options = create_community_graph(), {"device": "cuda", "progress": False}
    searched = train(data, hidden=8, epochs=40, **options)
    direct = train(data, settings=searched.settings, search=False, **options)
    assert searched.history.train_loss == pytest.approx(direct.history.train_loss, rel=1e-3)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_training_restores_the_random_state_of_the_gpu(device):
    before = torch.cuda.get_rng_state()
    train(create_community_graph(), device=device, seed=5, **SHORT_RUN)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_compare_scores_as_on_the_cpu():
    options = SHORT_RUN | NO_DROPOUT | {"convs": ["gcn"], "seeds": 2}
    on_cpu, on_gpu = (
        compare(create_community_graph(), device=name, **options) for name in ("cpu", "cuda")
    )
    for actual, expected in zip(on_gpu.candidates, on_cpu.candidates, strict=True):
        assert actual.val == pytest.approx(expected.val, abs=0.12)


@pytest.mark.parametrize("objective", ["hierarchy", "distance"])
def test_embed_graph_scores_as_on_the_cpu(objective):
    children = torch.arange(1, 121)
    tree = Data(edge_index=torch.stack([children, (children - 1) // 3]), num_nodes=121)
    on_cpu, on_gpu = (
        embed_graph(tree, objective, dim=5, epochs=100, device=name, progress=False)
        for name in ("cpu", "cuda")
    )
    assert on_gpu.scores == pytest.approx(on_cpu.scores, rel=0.2, abs=0.05)
