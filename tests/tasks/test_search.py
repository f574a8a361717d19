"""The search that `train` runs over unset settings."""

import time

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from manifoldnn.data import load
from manifoldnn.tasks import TASKS, Interrupted, Model, Settings, Split, train
from manifoldnn.tasks.search.portfolio import Search
from manifoldnn.tasks.search.selection import Result, select_best
from manifoldnn.tasks.training.trainer import Trainer

FAST_OPTIONS = {"epochs": 32, "hidden": 8, "progress": False}


def list_trials(data, task="node", **changes):
    settings = Settings(**changes)
    return Search(TASKS[task](load(data), settings), settings).trials


def test_portfolio_covers_each_model_family(data):
    data.edge_index = data.edge_index[:, ::2]
    data.edge_y = data.edge_y[::2]
    models = [trial.settings for trial in list_trials(data)]
    assert any(s.conv is None and not (s.smoothing or s.label_inputs) for s in models)
    assert any(s.layers >= 8 and s.residual for s in models)
    assert {s.direction for s in models} == {"forward", "reverse", "both"}
    for name in ("smoothing", "node_vectors", "label_inputs", "frequencies"):
        assert any(getattr(s, name) for s in models)
    assert any(s.label_inputs is True and s.smoothing for s in models)
    assert any(s.label_inputs == "masked" for s in models)
    assert any(trial.settings.label_inputs for trial in list_trials(data, "edge"))


def test_limit_of_100_epochs_excludes_no_candidate(data):
    assert len(list_trials(data, epochs=100)) == len(list_trials(data)) > 100 // 8


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden": 32},
        {"layers": 2},
        {"label_inputs": False},
        {"dropout": 0.0},
        {"norm": None},
        {"smoothing": 0},
    ],
)
def test_set_fields_are_fixed_in_every_candidate(changes, data):
    trials = list_trials(data, **changes)
    assert len(trials) > 5
    assert all(changes.items() <= vars(trial.settings).items() for trial in trials)


@pytest.mark.parametrize(
    ("changes", "limit"),
    [({"conv": "gat"}, 3), ({"preset": "hgcn"}, 3), ({"epochs": 20}, 1), ({"search": False}, 1)],
)
def test_named_model_or_few_epochs_limit_the_search(changes, limit, data):
    assert len(list_trials(data, **changes)) == limit


def test_candidates_beyond_the_budget_are_not_started(data):
    assert len(list_trials(data, time_limit=0.001)) == 1 < len(list_trials(data, time_limit=100))


def test_tied_scores_are_decided_by_loss():
    def create_results(standard_error):
        return [Result(*pair, 1, 1, True) for pair in [(0.9, standard_error, 0.5), (0.88, 0, 0.3)]]

    assert select_best(create_results(0.05), [False, False]) == 1
    assert select_best(create_results(0.01), [False, False]) == 0
    assert select_best(create_results(0.05), [False, True]) == 0


def test_test_labels_change_neither_the_choice_nor_any_weight(data, have_equal_weights):
    data.x = torch.randn(120, 5)
    before = train(data, **FAST_OPTIONS | {"epochs": 64})
    assert "label propagation" in [item["name"] for item in before.search["candidates"]]
    data.y[before.split.test] = (data.y[before.split.test] + 1) % 3
    after = train(data, items=before.split, **FAST_OPTIONS | {"epochs": 64})
    assert before.search == after.search and have_equal_weights(before, after)
    assert before.scores["test"] != after.scores["test"]


def test_recorded_settings_reproduce_the_winner(data, have_equal_weights):
    model = train(data, **FAST_OPTIONS | {"epochs": 100, "patience": 5, "layers": 2})
    names = [item["name"] for item in model.search["candidates"]]
    assert any(name.endswith("lorentz") for name in names)
    assert repr(model.search["winner"]) in model.search["reason"]
    assert have_equal_weights(model, train(data, settings=model.settings, progress=False))


def test_interrupted_search_resumes_without_repeating_trials(
    data, tmp_path, monkeypatch, have_equal_weights
):
    expected, original, calls = train(data, **FAST_OPTIONS), Trainer.train, []

    def interrupt_fourth_call(self, *args, **kwargs):
        calls.append(self.model.settings)
        if len(calls) == 4:
            raise KeyboardInterrupt
        original(self, *args, **kwargs)

    monkeypatch.setattr(Trainer, "train", interrupt_fourth_call)
    with pytest.raises(Interrupted):
        train(data, out=tmp_path / "model", **FAST_OPTIONS)
    assert Model.load(tmp_path / "model").history.best_epoch
    resumed = train(data, out=tmp_path / "model", resume=True, **FAST_OPTIONS)
    assert calls[4] == calls[3] != calls[0]
    assert resumed.search == expected.search and have_equal_weights(resumed, expected)


def test_time_limit_stops_or_extends_the_search(data, monkeypatch):
    data.y = torch.randint(3, (120,))
    options = FAST_OPTIONS | {"conv": None, "patience": 3}
    unlimited = train(data, **options).search["candidates"]
    extended = train(data, time_limit=1e6, **options).search["candidates"]
    assert extended[: len(unlimited)][0]["val_score"] == unlimited[0]["val_score"]
    assert len(extended) >= len(unlimited) + 10
    clock = iter(range(10**9))
    monkeypatch.setattr(time, "monotonic", lambda: float(next(clock)))
    stopped = train(data, time_limit=20, progress=False)
    assert stopped.history.stopped == "time_limit" and len(stopped.history.train_loss) < 20


def test_split_without_validation_searches_on_training_items(data):
    model = train(data, items=Split(torch.arange(90), [], torch.arange(90, 120)), **FAST_OPTIONS)
    assert len(model.search["candidates"]) > 1 and list(model.scores) == ["test"]
    assert len(model.split.train) == 90 and model.scores["test"]["accuracy"] > 0.7


@pytest.mark.parametrize("geometry", ["auto", "euclidean", "lorentz"])
def test_karate_is_learned_from_one_label_per_class(geometry):
    assert train("karate", geometry=geometry, progress=False).scores["test"]["accuracy"] > 0.7


def test_search_reverses_edges_if_labels_depend_on_out_neighbors():
    nodes = torch.arange(300)
    x = torch.randn(600, 1, generator=torch.Generator().manual_seed(0))
    y = torch.cat([(x[300:, 0] > 0).long(), torch.full((300,), -1)])
    model = train(
        Data(x, torch.stack([nodes, nodes + 300]), y=y),
        smoothing=0,
        layers=2,
        epochs=100,
        geometry="euclidean",
        progress=False,
    )
    assert model.settings.direction != "forward" and model.scores["test"]["accuracy"] > 0.9


def test_search_finds_fourier_features_for_a_high_frequency_target():
    x = torch.rand(600, 1, generator=torch.Generator().manual_seed(0))
    data = Data(x, torch.empty(2, 0, dtype=torch.long), y=(x[:, 0] * 30).long() % 2)
    model = train(data, conv=None, geometry="euclidean", epochs=60, progress=False)
    assert model.settings.frequencies and model.scores["test"]["accuracy"] > 0.85
    assert np.isclose(model.evaluation["baselines"]["linear model"], 0.5, atol=0.15)


def test_candidates_that_reject_negative_weights_do_not_end_the_search(data):
    data.edge_weight = torch.where(
        data.y[data.edge_index[0]] == data.y[data.edge_index[1]], 1.0, -1.0
    )
    model = train(data, **FAST_OPTIONS | {"epochs": 100, "patience": 5, "layers": 2})
    assert any(item["status"].startswith("failed") for item in model.search["candidates"])
    assert model.scores["test"]["accuracy"] > 0.8
