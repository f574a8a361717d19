"""Regression and multi-label targets, the positive class, and the report of a score."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import linear_model, metrics

from manifoldnn.data import load
from manifoldnn.tasks import TASKS, Model, Settings, run, train

NO_SEARCH_OPTIONS = {"search": False, "epochs": 60, "geometry": "euclidean", "progress": False}


def set_targets(task, source, function):
    """Replace the labels by `function` of two numbers that each item's inputs determine."""
    if task == "graph":
        for graph in source:
            graph.y = function(graph.x.mean(0, keepdim=True) - torch.tensor([1.74, 5.9]))
    elif task == "node":
        source.y, source.edge_y = function(source.x[:, 3:]), None
    else:
        source.y, source.edge_y = None, function(source.x[source.edge_index, 3:].mean(0))


@pytest.mark.parametrize("task", ["node", "edge", "graph"])
def test_regression_predicts_in_the_units_of_the_labels(task, source, tmp_path):
    set_targets(task, source, lambda inputs: 1000 + 50 * inputs[:, 1])
    model = train(source, task, out=tmp_path / "model", **NO_SEARCH_OPTIONS)
    history, evaluation = model.history, model.evaluation
    assert history.metric == "rmse" and model.scores["test"]["r2"] > 0.7
    assert history.val_score[history.best_epoch - 1] == min(history.val_score)
    assert evaluation["baselines"]["training mean"] > model.scores["test"]["rmse"]
    table = Model.load(tmp_path / "model").predict(source)
    assert metrics.r2_score(table.label.astype(float), table.predicted) > 0.7


@pytest.mark.parametrize("task", ["node", "edge", "graph"])
def test_multilabel_targets_are_learned(task, source):
    set_targets(task, source, lambda inputs: (inputs > 0).float())
    model = train(source, task, target_type="multilabel", **NO_SEARCH_OPTIONS)
    assert model.history.metric == "micro_f1" and model.scores["test"]["roc_auc"] > 0.85
    assert model.predict(source).filter(like="p_").sum(axis=1).max() > 1.2


def test_missing_values_of_one_output_are_ignored(data):
    data.y, data.edge_y = data.x[:, 3:].clone(), None
    data.y[::3, 0] = data.y[::4, 1] = torch.nan
    model = train(data, target_type="regression", **NO_SEARCH_OPTIONS)
    assert len(model.split.all()) == 110 and model.scores["test"]["r2"] > 0.6


@pytest.mark.parametrize("rare", [0, 1])
def test_rarer_class_is_positive(rare, data):
    data.y = torch.where(torch.arange(120) % 5 == 0, rare, 1 - rare)
    for positive_class, expected in ((None, rare), (1 - rare, 1 - rare)):
        model = train(data, positive_class=positive_class, **NO_SEARCH_OPTIONS | {"epochs": 2})
        test = model.predict(data).iloc[model.split.test.numpy()]
        score = metrics.average_precision_score(
            data.y[model.split.test] == expected, test[f"p_{expected}"]
        )
        assert model.evaluation["positive_class"] == str(expected)
        assert model.scores["test"]["average_precision"] == pytest.approx(score)


def test_evaluation_has_size_interval_and_baselines(data):
    model = train(data, conv=None, lr=1e-6, **NO_SEARCH_OPTIONS | {"epochs": 1})
    evaluation, split = model.evaluation, model.split
    correct_count = round(18 * model.scores["test"]["accuracy"])
    x = model.schema.encoding(load(data))
    baseline = linear_model.LogisticRegression().fit(x[split.train], data.y[split.train])
    assert evaluation["test_size"] == 18 and evaluation["beats_baselines"] is False
    assert evaluation["baselines"]["linear model"] == baseline.score(
        x[split.test], data.y[split.test]
    )
    # At Wilson's bounds, the score test of the observed accuracy is exactly at its critical value.
    bounds = np.array(evaluation["interval"])
    z = np.abs(correct_count / 18 - bounds) / np.sqrt(bounds * (1 - bounds) / 18)
    assert z == pytest.approx(stats.norm.ppf(0.975))


def test_collapsed_model_is_reported(data):
    # So strong a decay drives every weight matrix to zero, and leaves only the biases.
    options = NO_SEARCH_OPTIONS | {
        "weight_decay": 1e6,
        "lr_decay": 0.95,
        "lr": 0.05,
        "epochs": 150,
        "val": 0,
    }
    with pytest.warns(UserWarning, match="collapsed"):
        assert "collapsed" in train(data, **options).evaluation["warnings"][0]
    assert not train(data, **NO_SEARCH_OPTIONS | {"epochs": 2}).evaluation["warnings"]


def test_run_honors_or_rejects_settings_that_differ_from_the_task(data):
    settings = Settings(epochs=2, val=0.3)
    task = TASKS["node"](load(data), settings)
    model = run(task, Settings(epochs=2, metric="balanced_accuracy"))
    assert (model.history.metric, model.settings.val) == ("balanced_accuracy", 0.3)
    with pytest.raises(ValueError, match=r"val=0\.2, but the task was built with val=0\.3"):
        run(task, settings.replace(val=0.2))


def test_run_honors_held_back(data, have_equal_weights):
    task = TASKS["link"](load(data), Settings())
    expected = train(data, "link", held_back=0.5, epochs=2, progress=False)
    assert have_equal_weights(expected, run(task, Settings(held_back=0.5, epochs=2)))
    assert not have_equal_weights(expected, run(task, Settings(epochs=2)))


def test_models_that_cannot_fit_in_memory_are_rejected(data, monkeypatch):
    with pytest.raises(MemoryError, match="hidden=10000000"):
        train(data, hidden=10**7)
    monkeypatch.setattr("manifoldnn.tasks.definitions.cost.get_memory_limit", lambda device: 1e5)
    data.y = torch.arange(120)
    with pytest.raises(MemoryError, match="items x classes"):
        train(data, hidden=4, target_type="class")
