import json

import numpy as np
import pytest
import torch
from scipy import stats

from manifoldnn import Lorentz, Product, Sphere, nn
from manifoldnn.data import Graph, load
from manifoldnn.tasks import TASKS, Comparison, Settings, compare, intervals, train
from manifoldnn.tasks.comparison.result import Difference
from manifoldnn.tasks.metrics import Predictions

FAST_OPTIONS = {"epochs": 4, "hidden": 8, "seeds": 3, "progress": False}
BASELINES = {"no graph", "euclidean mean"}


def get_candidates(result, family):
    return {item.name: item for item in result.candidates if item.family == family}


def test_karate_runs_without_validation_and_reports_it():
    result = compare(**FAST_OPTIONS)
    for family in ("euclidean", "mixed", "lorentz"):
        assert list(get_candidates(result, family)) == ["smoothed gcn"]
    assert not any(result.chosen.values())
    assert "Without validation" in str(result) and "4 epochs" in str(result)
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["verdict"] == result.verdict


@pytest.mark.parametrize("task", TASKS)
def test_every_geometry_is_paired_with_every_baseline(task, source):
    result = compare(source, task, convs=["gcn"], geometries=["lorentz"], **FAST_OPTIONS)
    heuristics = set(TASKS[task](load(source), Settings()).heuristics())
    assert {item.reference for item in result.differences} == {"euclidean"} | BASELINES | heuristics
    assert all(name in str(result) for name in BASELINES | heuristics)


def test_differences_pair_the_candidates_chosen_on_validation(data):
    grid = [{"lr": 0.001}, {"lr": 0.03}]
    result = compare(
        data, convs=["gcn", "graph"], geometries=["lorentz"], grid=grid, **FAST_OPTIONS
    )

    def get_chosen_scores(family):
        alternatives = get_candidates(result, family).values()
        return [max(alternatives, key=lambda c: c.val[s]).test["accuracy"][s] for s in range(3)]

    assert list(get_candidates(result, "lorentz")) == list(get_candidates(result, "euclidean"))
    assert len(get_candidates(result, "no graph")) == 2
    gains = np.subtract(get_chosen_scores("lorentz"), get_chosen_scores("no graph"))
    actual = next(item for item in result.differences if item.reference == "no graph")
    error = np.sqrt(gains.var(ddof=1) * (1 / 3 + 18 / 102))
    expected = stats.t.interval(1 - 0.05 / 4, 2, gains.mean(), error)
    assert actual.mean == pytest.approx(gains.mean())
    assert actual.interval == pytest.approx(np.clip(expected, -1, 1))

    candidate = get_candidates(result, "lorentz")["graph lr=0.03"]
    rerun = train(data, settings=candidate.settings, seed=2, progress=False)
    assert rerun.scores["test"]["accuracy"] == candidate.test["accuracy"][2]


def test_test_labels_do_not_change_the_selection(data):
    split = train(data, epochs=1, progress=False).split
    before = compare(data, items=split, geometries=["lorentz"], **FAST_OPTIONS)
    data.y[split.test] = (data.y[split.test] + 1) % 3
    after = compare(data, items=split, geometries=["lorentz"], **FAST_OPTIONS)
    assert before.chosen == after.chosen
    assert [item.val for item in before.candidates] == [item.val for item in after.candidates]


def test_interval_on_one_test_set_detects_a_true_gain():
    rng = np.random.default_rng(0)
    pair = [
        Predictions(np.zeros(1000, int), rng.normal([margin, 0], size=(1000, 2)))
        for margin in (1, 0)
    ]
    gains = pair[0].score("accuracy") - pair[1].score("accuracy") + rng.normal(0, 0.002, 5)
    first, second = (intervals.compute_jackknife_scores(outputs, "accuracy") for outputs in pair)
    variance = intervals.estimate_fixed_split_variance(gains, np.tile(first - second, (5, 1)))
    low, high = intervals.compute_t_interval(gains.mean(), variance, 8)
    assert 0 < low < stats.norm.cdf(0.5**0.5) - 0.5 < high


def test_equally_good_models_on_one_test_set_rarely_differ():
    """Each model misclassifies its own fixed items, so seeds agree and only the test set varies."""
    rng, false_positives = np.random.default_rng(0), 0
    for _ in range(30):
        pair = [Predictions(np.zeros(40, int), rng.normal(size=(40, 2))) for _ in range(2)]
        gains = pair[0].score("accuracy") - pair[1].score("accuracy") + rng.normal(0, 0.002, 10)
        first, second = (
            intervals.compute_jackknife_scores(outputs, "accuracy") for outputs in pair
        )
        variance = intervals.estimate_fixed_split_variance(gains, np.tile(first - second, (10, 1)))
        low, high = intervals.compute_t_interval(gains.mean(), variance, 1)
        false_positives += not low < 0 < high
    assert false_positives <= 3


@pytest.mark.parametrize(
    ("against_euclidean", "against_mlp", "verdict"),
    [
        ((0.01, 0.03), (0.1, 0.2), "Curvature helps"),
        ((0.01, 0.03), (-0.1, 0.2), "No clear winner"),
        ((0.01, 0.03), None, "No clear winner"),
        ((0.01, 0.03), (-0.2, -0.1), "Curvature does not help here: 'no graph'"),
    ],
)
def test_a_geometry_must_beat_every_reference(against_euclidean, against_mlp, verdict):
    differences = [
        Difference("lorentz", "euclidean", 0.02, against_euclidean),
        Difference("lorentz", "no graph", 0.0, against_mlp),
    ]
    result = Comparison("data", "node", "accuracy", [0, 1], "", [], {}, differences)
    assert result.verdict.startswith(verdict)


def test_runs_that_hit_the_epoch_limit_are_counted(data):
    result = compare(data, convs=["gcn"], **FAST_OPTIONS | {"epochs": 1})
    assert "15 of 15 runs were still improving" in str(result)


def test_one_seed_gives_no_interval(data):
    result = compare(data, convs=["gcn"], **FAST_OPTIONS | {"seeds": 1})
    assert all(item.interval is None for item in result.differences)
    assert not result.winners


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 0}, "at least 1"),
        ({"geometries": ["euclidean"]}, "other than euclidean"),
        ({"geometry": "lorentz"}, "takes convs and geometries"),
        ({"grid": [{"test": 0.5}]}, "cannot vary test"),
        ({"test": 0}, "two test items"),
    ],
)
def test_unpaired_or_empty_comparisons_are_rejected(options, message, data):
    with pytest.raises(ValueError, match=message):
        compare(data, **FAST_OPTIONS | options)


def test_the_majority_baseline_predicts_the_most_frequent_training_class(data):
    data.y = (torch.arange(120) % 3 > 0).long()
    outputs = TASKS["node"](Graph.from_pyg(data), Settings()).heuristics()["majority class"]
    assert outputs.score("accuracy") == pytest.approx(2 / 3)


def test_default_models_are_the_finalists_of_train(data):
    options = {"epochs": 32, "hidden": 8, "progress": False}
    result = compare(data, geometries=["lorentz"], seeds=1, **options)
    model = train(data, geometry="euclidean", metric="accuracy", **options)
    assert get_candidates(result, "euclidean")["finalist 1"].settings == model.settings
    curved = get_candidates(result, "lorentz")["finalist 1"].settings
    assert curved == model.settings.replace(geometry="lorentz")


def test_geometry_objects_and_custom_templates_are_compared(data):
    class Custom(nn.GraphConv):
        pass

    geometries = [Lorentz(learnable=True), Product(Lorentz(), Sphere()), ["mixed", Sphere()]]
    result = compare(data, convs=[Custom], geometries=geometries, **FAST_OPTIONS | {"seeds": 2})
    assert len({item.family for item in result.differences}) == 3
    assert geometries[0].c.item() == pytest.approx(1.0)
    assert json.loads(json.dumps(result.to_json()))["candidates"][0]["settings"]["conv"] == "Custom"


def test_lower_error_counts_as_a_gain(data):
    data.y, data.edge_y = data.x[:, 4] + 0.5, None
    result = compare(
        data, convs=["sage"], geometries=["mixed"], lr=0.05, **FAST_OPTIONS | {"epochs": 20}
    )
    errors = result.to_frame().groupby("family").rmse.mean()
    (gain,) = (item.mean for item in result.differences if item.reference == "training mean")
    assert gain == pytest.approx(errors["training mean"] - errors["mixed"]) and gain > 0


def test_notebook_table_escapes_names(data):
    graph = Graph.from_pyg(data, name="<script>")
    html = compare(graph, convs=["gcn"], **FAST_OPTIONS | {"seeds": 1})._repr_html_()
    assert html.count("<table") == 2 and "&lt;script&gt;" in html and "<script>" not in html
