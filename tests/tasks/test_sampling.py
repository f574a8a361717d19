"""Training on sampled subgraphs, and layer-wise inference."""

import sys
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import Data

from manifoldnn import nn
from manifoldnn.data import Encoding, Graph, load
from manifoldnn.geometry import GEOMETRIES
from manifoldnn.kernels.device import get_memory_limit
from manifoldnn.models import PRESETS
from manifoldnn.sparse import Adjacency
from manifoldnn.tasks import TASKS, Model, Settings, evaluate, run, train
from manifoldnn.tasks.minibatch import layerwise, memory_limit

QUICK = {"epochs": 2, "hidden": 8, "search": False, "progress": False}
CONV_NAMES = ["gcn", "graph", "gated", "gat", "sage", "gin"]
MODELS = (
    [{"conv": conv, "geometry": "lorentz"} for conv in CONV_NAMES]
    + [{"conv": conv, "geometry": name} for conv in ("gcn", "gat") for name in GEOMETRIES]
    + [{"preset": preset} for preset in PRESETS]
    + [
        {"conv": None},
        {"conv": pyg.GraphConv},
        {"conv": "gated", "conv_options": {"gate": "input"}},
        {"conv": "gat", "conv_options": {"heads": 2}, "frequencies": 2},
        {"geometry": "euclidean", "conv_options": {"aggr": "max"}},
        {"layers": 3, "residual": True, "norm": "batch", "head": "mlr"},
    ]
)


def create_network_and_tasks(task, data, **changes):
    """Returns an untrained network, a full-batch task, and the same task with sampling."""
    graph, settings = Graph.from_pyg(data), Settings(hidden=8, **changes).filled()
    full_task, sampled_task = (
        TASKS[task](graph, settings.replace(batch_size=size)) for size in (None, 16)
    )
    return full_task.network(settings, full_task.schema).eval(), full_task, sampled_task


def to_pair_set(pairs):
    return {frozenset(pair) for pair in pairs.T.tolist()}


@pytest.mark.parametrize("changes", MODELS, ids=str)
def test_blocks_and_samples_of_all_neighbors_equal_the_full_batch(changes, data, monkeypatch):
    monkeypatch.setattr(layerwise, "MAX_BLOCK_ELEMENTS", 2000)
    data.edge_index, data.edge_y = data.edge_index[:, ::3], None
    data.edge_weight = torch.rand(data.edge_index.size(1))
    network, full_task, sampled_task = create_network_and_tasks("node", data, **changes)
    expected = network(next(full_task.batches("test")))
    batch = next(sampled_task.batches("test"))
    torch.testing.assert_close(batch.logits(network), expected, atol=1e-4, rtol=1e-4)
    sampled = replace(batch, fanout=-1).logits(network)
    torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=1e-4)


PAIR_MODELS = [
    ("edge", {}),
    ("link", {"decoder": "fermi-dirac"}),
    ("link", {"decoder": "neighbours"}),
]


@pytest.mark.parametrize(("task", "changes"), PAIR_MODELS, ids=str)
def test_step_equals_the_full_batch_without_its_own_pairs(task, changes, data):
    network, full_task, sampled_task = create_network_and_tasks(task, data, conv="gcn", **changes)
    step = next(next(sampled_task.batches("train")).steps(64, -1))
    step_pairs, edges = to_pair_set(step.items), full_task.full_batch.edge_index
    is_kept = torch.tensor([frozenset(edge) not in step_pairs for edge in edges.T.tolist()])
    assert not is_kept.all()
    expected = network(
        replace(full_task.full_batch, edge_index=edges[:, is_kept], items=step.items)
    )
    torch.testing.assert_close(step.logits(network), expected, atol=1e-4, rtol=1e-4)
    held_out = [
        evaluate(network, variant.batches("test")).logits for variant in (sampled_task, full_task)
    ]
    torch.testing.assert_close(*held_out, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("task", ["link", "edge"])
def test_no_target_or_held_out_pair_carries_a_message(task, data):
    network, _, sampled_task = create_network_and_tasks(task, data)
    held_out = to_pair_set(
        data.edge_index[:, torch.cat([sampled_task.split.val, sampled_task.split.test])]
    )
    trained_pairs = set()
    for step in next(sampled_task.batches("train")).steps(10_000, 5):
        sample, _ = step.sample_subgraph(network)
        messages = to_pair_set(sample.nodes[sample.edge_index])
        assert len(messages) > 50 and not messages & (to_pair_set(step.items) | held_out)
        trained_pairs |= to_pair_set(step.items)
    assert trained_pairs >= to_pair_set(data.edge_index) - held_out


@pytest.mark.parametrize("task", ["node", "link", "edge"])
def test_each_task_is_learned_from_samples(task, data):
    batch_size = 256 if task == "link" else 64
    model = train(
        data, task, batch_size=batch_size, fanout=4, epochs=10, search=False, progress=False
    )
    metric, minimum = ("roc_auc", 0.7) if task == "link" else ("accuracy", 0.85)
    assert model.scores["test"][metric] > minimum


@pytest.mark.parametrize("featureless", [None, "embedding", "degree"])
@pytest.mark.parametrize("task", ["node", "link", "edge"])
def test_layerwise_prediction_gives_the_same_table(task, featureless, data):
    if featureless:
        data.num_nodes, data.x = 120, None
    model = train(data, task, conv="gcn", featureless=featureless or "degree", **QUICK)
    pairs = torch.randint(120, (2, 50)) if task == "link" else None
    expected, actual = model.predict(data, pairs), model.predict(data, pairs, batch_size=25)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)
    torch.testing.assert_close(model.embed(data, batch_size=25), model.embed(data))


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_layerwise_embedding_with_smoothing_equals_the_full_batch(geometry, data):
    data.edge_weight = torch.rand(data.edge_index.size(1))
    model = train(data, geometry=geometry, smoothing=3, **QUICK)
    torch.testing.assert_close(model.embed(data, batch_size=25), model.embed(data))


def test_layerwise_smoothing_sums_over_one_block_at_a_time(data, monkeypatch):
    model = train(data, smoothing=3, **QUICK)
    target_counts, original = [], Adjacency.sum

    def sum_and_record(graph, x):
        target_counts.append(graph.size[1])
        return original(graph, x)

    monkeypatch.setattr(Adjacency, "sum", sum_and_record)
    model.embed(data, batch_size=25)
    assert max(target_counts) == 25


@pytest.mark.parametrize("batch_size", [None, 25])
def test_smoothing_of_centroids_rejects_a_negative_weight(batch_size, data):
    data.edge_weight = torch.ones(data.edge_index.size(1))
    model = train(data, conv=None, geometry="lorentz", smoothing=3, **QUICK)
    data.edge_weight[(data.edge_index == 0).any(0)] = -0.01
    with pytest.raises(ValueError, match="edge_weight cannot be negative"):
        model.embed(data, batch_size=batch_size)


def test_layerwise_smoothing_is_exact_for_points_far_from_the_origin(data):
    model = train(data, geometry="lorentz", smoothing=3, **QUICK)
    data.x[:3] *= 1e4
    data.edge_index, data.edge_y = torch.stack([torch.arange(119), torch.arange(1, 120)]), None
    path = Graph.from_pyg(data, directed=False)
    expected = model.embed(path, batch_size=25)
    torch.testing.assert_close(model.embed(path), expected, rtol=1e-3, atol=1e-3)


def test_bag_of_words_is_learned_from_samples_under_input_dropout(data):
    is_class_word = torch.arange(3000) % 3 == data.y[:, None]
    data.x = (torch.rand(120, 3000) < 0.05 * is_class_word).float()
    model = train(data, batch_size=42, input_dropout=0.5, **QUICK | {"epochs": 8})
    assert model.scores["test"]["accuracy"] > 0.9
    pd.testing.assert_frame_equal(model.predict(data, batch_size=7), model.predict(data), atol=1e-5)


def test_sampled_model_never_reads_all_features_at_once(tmp_path, monkeypatch):
    nodes = torch.arange(2000)
    ring = torch.stack([nodes, nodes.roll(1)])
    graph = Graph.from_pyg(Data(x=torch.randn(2000, 8), edge_index=ring, y=nodes % 2))
    monkeypatch.setattr(layerwise, "MAX_BLOCK_ELEMENTS", 1600)
    encode, sizes = Encoding.__call__, []

    def encode_and_record(*arguments):
        sizes.append(len(rows := encode(*arguments)))
        return rows

    monkeypatch.setattr("manifoldnn.data.Encoding.__call__", encode_and_record)
    settings = Settings(batch_size=64, frequencies=0, epochs=2, hidden=8)
    run(TASKS["node"](graph, settings), settings, out=tmp_path / "model")
    assert len(Model.load(tmp_path / "model").predict(graph)) == 2000
    assert max(sizes) <= 400


def test_full_batch_over_the_memory_limit_is_rejected_before_allocation(data):
    # Allocating these layers would raise torch's RuntimeError instead.
    with pytest.raises(MemoryError, match=r"hidden=10000000000 .*at least [\d,.]+ GB"):
        train(data, hidden=10**10, progress=False)
    task = TASKS["node"](Graph.from_pyg(data), Settings())
    with pytest.raises(MemoryError, match="hidden=10000000000"):
        run(task, Settings(hidden=10**10))


def test_batch_size_avoids_the_full_batch_memory_limit(data, monkeypatch):
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda device: 10_000)
    with pytest.raises(MemoryError, match="--batch-size"):
        train(data, **QUICK)
    assert train(data, batch_size=1024, **QUICK).history.stopped == "epochs"


def test_memory_limit_includes_the_cgroup_limit(tmp_path, monkeypatch):
    files = [tmp_path / name for name in ("own", "parent", "absent")]
    files[0].write_text("max\n")
    files[1].write_text("123456\n")
    monkeypatch.setattr("manifoldnn.kernels.device._get_cgroup_limit_paths", lambda: files)
    assert get_memory_limit(torch.device("cpu")) == 123456


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX resource limits")
def test_memory_limit_includes_the_address_space_limit(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda resource: (654321, -1))
    assert get_memory_limit(torch.device("cpu")) == 654321


def test_prediction_table_over_the_memory_limit_is_rejected(data, monkeypatch):
    model = train(data, **QUICK)
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda device: 1000)
    with pytest.raises(MemoryError, match="3 classes or outputs for 120 rows"):
        model.predict(data)


@pytest.mark.parametrize("options", [{"flow": "target_to_source"}, {"jk": "cat"}], ids=str)
def test_options_that_need_the_full_batch_reject_batch_size(options, data):
    with pytest.raises(ValueError, match="requires full-batch training"):
        train(data, conv="sage", conv_options=options, batch_size=16, **QUICK)
    model = train(data, conv="sage", conv_options=options, **QUICK)
    with pytest.raises(ValueError, match="requires full-batch inference"):
        model.predict(data, batch_size=16)


@pytest.mark.parametrize(
    ("conv", "name"),
    [(pyg.TAGConv, "TAGConv"), (partial(nn.APPNP, K=2, alpha=0.1), "APPNP"), (nn.LGConv, "LGConv")],
)
def test_layer_without_bipartite_inputs_uses_only_the_full_batch(conv, name, data, monkeypatch):
    with pytest.raises(ValueError, match=f"{name} requires full-batch training"):
        train(data, conv=conv, batch_size=16, **QUICK)
    model = train(data, conv=conv, **QUICK)
    with pytest.raises(ValueError, match=f"{name} requires full-batch inference"):
        model.embed(data, batch_size=16)
    expected = model.embed(data)
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda device: 1000)
    assert model.embed(data).equal(expected)


def test_sampled_accuracy_on_cora_is_within_two_points_of_the_full_batch(data_root):
    graph, options = load("cora", root=data_root), {"conv": "gcn", "epochs": 25, "progress": False}
    options |= {"search": False, "dropout": 0.2, "input_dropout": 0.0}

    def compute_accuracy(**changes):
        models = [train(graph, seed=seed, **options, **changes) for seed in range(2)]
        return sum(model.scores["test"]["accuracy"] for model in models) / len(models)

    assert compute_accuracy(batch_size=70, fanout=5) > compute_accuracy() - 0.02
