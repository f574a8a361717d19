"""Models and checkpoints that manifoldnn 0.1.0 saved. `fixtures/write_v1.py` wrote them."""

import copy
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch_geometric.data import Data

from manifoldnn.data import load
from manifoldnn.tasks import Model, ModelFileError, Task, train
from manifoldnn.tasks.links.task import LinkTask
from manifoldnn.tasks.training.training_run import TrainingRun

DIRECTORY = Path(__file__).parent / "fixtures" / "v1"
FIXTURES = json.loads((DIRECTORY / "expected.json").read_text())
CHECKPOINTS = [name for name in FIXTURES if name.startswith("resume-")]


def read_input(fixture):
    options = fixture["input"]
    if options == "graphs":
        graphs = json.loads((DIRECTORY / "graphs.json").read_text())
        return [Data(**{key: torch.tensor(graph[key]) for key in graph}) for graph in graphs]
    paths = {key: DIRECTORY / options[key] for key in options.keys() & {"source", "nodes"}}
    return load(**options | paths)


def copy_fixture(name, directory):
    for file in DIRECTORY.glob(f"{name}.safetensors*"):
        shutil.copy(file, directory)
    return directory / f"{name}.safetensors"


def assert_stored_predictions(model, fixture, tolerance):
    table = model.predict(read_input(fixture), fixture["pairs"])
    for column, expected in fixture["predictions"].items():
        np.testing.assert_allclose(table[column], expected, atol=tolerance)


@pytest.mark.parametrize("name", [name for name in FIXTURES if name not in CHECKPOINTS])
def test_model_gives_stored_predictions_before_and_after_saving_again(name, tmp_path):
    # Near the boundary of the ball, float32 rounding differs between processors.
    tolerance = 2e-3 if re.search("poincare|per-layer|hgcn|hgnn|hat", name) else 1e-4
    model = Model.load(DIRECTORY / f"{name}.safetensors")
    assert_stored_predictions(model, FIXTURES[name], tolerance)
    model.save(tmp_path / "model")
    assert_stored_predictions(Model.load(tmp_path / "model"), FIXTURES[name], tolerance)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_resumed_checkpoint_continues_as_in_the_release(name, tmp_path, monkeypatch):
    # The release had no learning rate warmup in the link task.
    monkeypatch.setattr(LinkTask, "get_learning_rate", Task.get_learning_rate)
    fixture, path = FIXTURES[name], copy_fixture(name, tmp_path)
    completed_losses = Model.load(path).history.train_loss
    model = train(read_input(fixture), out=path, resume=True, progress=False, **fixture["options"])
    assert model.history.train_loss[: len(completed_losses)] == completed_losses
    assert len(model.history.train_loss) == len(fixture["train_loss"])
    assert list(tmp_path.iterdir()) == [path]
    # Adam amplifies the rounding error in the gradient of a bias that batch norm cancels.
    tolerance = 2e-2 if fixture["options"].get("norm") == "batch" else 1e-3
    np.testing.assert_allclose(model.history.train_loss, fixture["train_loss"], rtol=tolerance)
    assert_stored_predictions(model, fixture, tolerance)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_every_tensor_and_counter_of_a_checkpoint_is_restored(name, tmp_path, monkeypatch):
    fixture, path = FIXTURES[name], copy_fixture(name, tmp_path)
    with safe_open(f"{path}.checkpoint", "pt") as file:
        description = json.loads(file.metadata()["model"])
        expected = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    states, restore_state = [], TrainingRun.restore_state

    def restore_and_copy(run, state):
        restore_state(run, state)
        states.append((copy.deepcopy(state), torch.get_rng_state()))

    monkeypatch.setattr(TrainingRun, "restore_state", restore_and_copy)
    train(read_input(fixture), out=path, resume=True, progress=False, **fixture["options"])
    [(state, rng_state)] = states
    groups = {
        "network": state.network.state_dict(),
        "best": state.best_weights,
        "random": {"now": rng_state, "shuffle": state.epoch_rng_state},
        **state.optimizer.state_dict()["state"],
    }
    actual = {f"{prefix}/{key}": group[key] for prefix, group in groups.items() for key in group}
    # Format 1 has no tensor for a fixed curvature, so `actual` may have more keys.
    torch.testing.assert_close({key: actual[key] for key in expected}, expected, rtol=0, atol=0)
    counters = [state.last_improved_epoch, state.batch_count, state.item_count, state.loss_sum]
    assert counters == [description[key] for key in ("last_gain", "batches", "items", "loss")]
    assert state.history.to_json() == description["history"]


def test_model_without_the_later_settings_gives_stored_predictions():
    model = Model.load(DIRECTORY.with_name("karate-v1.safetensors"))
    expected = json.loads(DIRECTORY.with_name("karate-v1.json").read_text())
    np.testing.assert_allclose(model.predict("karate").filter(like="p_"), expected, atol=1e-4)


def test_changed_dtype_is_rejected(tmp_path):
    path = copy_fixture("conv-gcn", tmp_path)
    path.write_bytes(path.read_bytes().replace(b'"F32"', b'"I32"', 1))
    with pytest.raises(ModelFileError, match="dtype torch.int32"):
        Model.load(path)


def test_checkpoint_is_rejected_for_an_inverted_feature_or_another_setting(tmp_path):
    fixture, path = FIXTURES["resume-node"], copy_fixture("resume-node", tmp_path)
    content = {file: file.read_bytes() for file in tmp_path.iterdir()}
    graph, options = read_input(fixture), fixture["options"] | {"out": path, "resume": True}
    with pytest.raises(ValueError, match="differs in lr"):
        train(graph, **options | {"lr": 0.5})
    graph.table["height"] *= -1
    with pytest.raises(ValueError, match="differs in the data"):
        train(graph, **options)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == content


def test_columns_that_are_now_inferred_do_not_change_predictions(tmp_path):
    edges = tmp_path / "edges.csv"
    edges.write_text((DIRECTORY / "edges.csv").read_text().replace("strength", "weight"))
    model = Model.load(DIRECTORY / "conv-gcn.safetensors")
    graph = model.read_graph(edges, nodes=DIRECTORY / "nodes.csv")
    assert graph.data.edge_weight is None
    expected = FIXTURES["conv-gcn"]["predictions"]["p_ash"]
    np.testing.assert_allclose(model.predict(graph)["p_ash"], expected, atol=1e-4)
