import pytest
import torch
from torch_geometric.data import Batch as GraphSet

from manifoldnn.data import Graph, load
from manifoldnn.geometry import GEOMETRIES
from manifoldnn.models import PRESETS
from manifoldnn.tasks import TASKS, Interrupted, Model, Settings, train

QUICK = {"search": False, "epochs": 5, "hidden": 8, "progress": False}


@pytest.mark.parametrize("task", TASKS)
def test_each_task_is_learned(task, source):
    model = train(source, task, epochs=50, search=False, progress=False)
    assert model.scores["test"]["roc_auc" if task == "link" else "accuracy"] > (
        0.75 if task == "link" else 0.9
    )


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("task", ["node", "edge", "graph"])
def test_loss_decreases_in_every_geometry(task, source, geometry):
    options = {"geometry": geometry, "learn_curvature": True, "dropout": 0, "epochs": 10}
    losses = train(source, task, **QUICK | options).history.train_loss
    assert min(losses[5:]) < losses[0]


@pytest.mark.parametrize(
    "changes",
    [{"conv": conv} for conv in ["gcn", "graph", "gated", "gat", "gin", None]]
    + [{"preset": preset} for preset in PRESETS]
    + [{"head": head} for head in (None, "distance", "mlr", "busemann", "mlp")]
    + [
        {"conv_options": {"aggr": "sum"}},
        {"geometry": ["euclidean", "lorentz"]},
        {"bounded": True},
        {"curvature": 2.0},
        {"norm": "batch"},
        {"residual": True},
        {"input_dropout": 0.1},
        {"act": "tanh"},
        {"lr_decay": 0.5},
        {"degree_features": True},
    ],
    ids=str,
)
def test_each_setting_changes_the_model_trains_and_reloads(changes, data, tmp_path):
    model = train(data, dropout=0, out=tmp_path / "model", **QUICK, **changes)
    assert model.history.train_loss != train(data, dropout=0, **QUICK).history.train_loss
    assert model.history.train_loss[-1] < model.history.train_loss[0]
    assert Model.load(tmp_path / "model").predict(data).equals(model.predict(data))


def test_the_mlp_ignores_the_graph(data, have_equal_weights):
    before = train(data, conv=None, **QUICK)
    data.edge_index, data.edge_y = data.edge_index[:, :0], None
    assert have_equal_weights(before, train(data, conv=None, **QUICK))


@pytest.mark.parametrize("task", TASKS)
def test_a_seed_reproduces_a_run_and_preserves_the_rng_state(task, source, have_equal_weights):
    state = torch.get_rng_state()
    first = train(source, task, **QUICK)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(99)
    assert have_equal_weights(first, train(source, task, **QUICK))
    assert not have_equal_weights(first, train(source, task, seed=1, **QUICK))


def test_early_stopping_keeps_the_best_epoch(data, have_equal_weights):
    data.y = torch.randint(3, (120,))
    model = train(data, **QUICK | {"epochs": 500, "patience": 5})
    history = model.history
    assert history.stopped == "patience" and history.best_epoch < len(history.val_score) < 500
    assert model.scores["val"]["accuracy"] == max(history.val_score)
    assert have_equal_weights(model, train(data, **QUICK | {"epochs": history.best_epoch}))


def test_without_validation_all_epochs_run(data):
    model = train(data, val=0, patience=1, **QUICK)
    assert (model.history.best_epoch, model.history.val_score) == (5, [])
    assert list(model.scores) == ["test"]


def test_imbalanced_classes_are_not_scored_by_accuracy(data):
    assert train(data, **QUICK).history.metric == "accuracy"
    data.y = (torch.arange(120) % 6 == 0).long()
    assert train(data, **QUICK).history.metric == "macro_f1"


def test_graph_batches_match_pyg_collation(graphs):
    for index, graph in enumerate(graphs):
        graph.edge_weight = torch.arange(graph.num_edges) + float(index)
    task = TASKS["graph"](Graph.from_pyg(graphs), Settings(batch_size=3))
    for batch, graph_indices in zip(task.batches("test"), task.split.test.split(3), strict=True):
        expected = GraphSet.from_data_list([graphs[index] for index in graph_indices])
        assert torch.equal(batch.edge_index, expected.edge_index)
        assert torch.equal(batch.edge_weight, expected.edge_weight)
        assert torch.equal(batch.items, expected.batch)
        assert torch.equal(batch.target, expected.y)
        assert torch.equal(batch.x, task.schema.encoding(Graph.from_pyg(expected)))
    assert sum(len(batch.target) for batch in task.batches("train")) == len(task.split.train)


def raise_in_epoch(monkeypatch, epoch, error):
    original, calls = TASKS["node"].batches, []

    def get_batches_or_raise(self, part):
        calls.append(part)
        if part == "train" and calls.count(part) == epoch:
            raise error
        return original(self, part)

    monkeypatch.setattr(TASKS["node"], "batches", get_batches_or_raise)


def test_an_interrupted_run_keeps_its_best_model(data, tmp_path, monkeypatch, have_equal_weights):
    expected = train(data, **QUICK)
    raise_in_epoch(monkeypatch, 6, KeyboardInterrupt)
    with pytest.raises(Interrupted) as caught:
        train(data, out=tmp_path / "model", **QUICK | {"epochs": 100})
    saved = Model.load(tmp_path / "model")
    assert have_equal_weights(expected, caught.value.model) and have_equal_weights(expected, saved)
    assert saved.history.stopped == "interrupted"


def test_a_crashed_run_keeps_its_best_model(data, tmp_path, monkeypatch, have_equal_weights):
    expected = train(data, **QUICK)
    raise_in_epoch(monkeypatch, 6, MemoryError)
    with pytest.raises(MemoryError):
        train(data, out=tmp_path / "model", checkpoint_seconds=0, **QUICK | {"epochs": 100})
    assert have_equal_weights(expected, Model.load(tmp_path / "model"))


@pytest.mark.parametrize("geometry", ["euclidean", "lorentz"])
def test_divergence_is_an_error_and_not_a_model(geometry, data):
    with pytest.raises(FloatingPointError, match="Try an lr below"):
        train(data, geometry=geometry, lr=1e37, val=0, **QUICK)


def test_late_divergence_restores_the_best_epoch(data, monkeypatch, have_equal_weights):
    expected = train(data, **QUICK)
    raise_in_epoch(monkeypatch, 6, FloatingPointError)
    with pytest.warns(UserWarning, match="not finite in epoch 6"):
        model = train(data, **QUICK | {"epochs": 100})
    assert model.history.stopped == "diverged" and have_equal_weights(expected, model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "nodes"}, "task must be one of"),
        ({"task": "graph"}, "needs a set of graphs"),
        ({"task": "link", "split": "public"}, "no public split"),
        ({"task": "link", "metric": "accuracy"}, "metrics are"),
        ({"metric": "roc_auc"}, "two classes"),
        ({"batch_size": 8, "fanout": 0}, "fanout must be"),
        ({"batch_size": 8, "smoothing": 2}, "full-batch"),
        ({"batch_size": 8, "consistency": 1}, "no batch_size"),
        ({"task": "link", "consistency": 1}, "needs the node task"),
        ({"balance": 1.5}, "less than or equal to 1,"),
        ({"resume": True}, "requires out"),
        ({"device": "gpu"}, "device"),
        ({"device": "cuda:99"}, "device"),
        ({"conv_options": {"unknown_option": 2}}, "unknown_option"),
    ],
)
def test_invalid_options_name_the_cause(options, message, data):
    with pytest.raises(ValueError, match=message):
        train(data, **QUICK, **options)


def test_missing_labels_error_names_the_option(data):
    data.y = None
    with pytest.raises(ValueError, match="--label"):
        train(data, "node")


@pytest.mark.parametrize(
    ("name", "task", "baseline", "margin"),
    [
        ("cora", "node", "linear model", 0.15),
        ("bitcoin-otc", "edge", "majority class", 0.15),
        ("mutag", "graph", "majority class", 0.05),
    ],
)
def test_real_data_beats_a_baseline(name, task, baseline, margin, data_root):
    options = {"epochs": 40, "search": False, "test": 0.4} if task != "node" else {"epochs": 15}
    model = train(load(name, root=data_root), task, progress=False, **options)
    score = model.scores["test"][model.history.metric]
    assert score > model.evaluation["baselines"][baseline] + margin


@pytest.mark.parametrize("geometry", ["lorentz", "poincare", "sphere"])
def test_sixteen_layers_train_with_default_settings(geometry, data):
    model = train(data, geometry=geometry, layers=16, **QUICK | {"epochs": 25, "hidden": 16})
    assert model.scores["test"]["accuracy"] > 0.9


def test_sphere_trains_on_large_features(data):
    data.x = 100 * (data.x > 1.5).float()  # Sparse counts, which the encoding does not rescale.
    model = train(data, geometry="sphere", **QUICK | {"epochs": 40, "hidden": 16})
    assert model.scores["test"]["accuracy"] > 0.85
