import numpy as np
import pytest
from sklearn import metrics

from manifoldnn.tasks.definitions.targets import MultilabelPredictions, RegressionPredictions
from manifoldnn.tasks.intervals import compute_score_interval
from manifoldnn.tasks.metrics import Predictions


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_scores(predictions, expected):
    assert predictions.scores(expected) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_class_scores_match_scikit_learn_when_a_predicted_class_is_absent(rng):
    target, logits = rng.choice([0, 1, 3], 200), rng.normal(size=(200, 5))
    predicted = logits.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(target, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(target, predicted),
        "macro_f1": metrics.f1_score(target, predicted, average="macro"),
    }
    assert_scores(Predictions(target, logits), expected)


def test_roc_auc_matches_scikit_learn_with_ties(rng):
    target, logits = rng.choice(2, 200, p=[0.8, 0.2]), rng.integers(4, size=(200, 2))
    expected = metrics.roc_auc_score(target, logits[:, 1] - logits[:, 0])
    assert_scores(Predictions(target, logits), {"roc_auc": expected})


def test_regression_scores_match_scikit_learn(rng):
    target, values = rng.normal(size=(2, 50, 3))
    expected = {
        "rmse": metrics.mean_squared_error(target, values) ** 0.5,
        "mae": metrics.mean_absolute_error(target, values),
        "r2": metrics.r2_score(target, values),
    }
    assert_scores(RegressionPredictions(target, values), expected)


def test_multilabel_scores_match_scikit_learn(rng):
    target, logits = rng.choice(2, (50, 4)).astype(float), rng.normal(size=(50, 4))
    expected = {
        "micro_f1": metrics.f1_score(target, logits > 0, average="micro"),
        "macro_f1": metrics.f1_score(target, logits > 0, average="macro"),
        "roc_auc": metrics.roc_auc_score(target, logits),
        "average_precision": metrics.average_precision_score(target, logits),
    }
    assert_scores(MultilabelPredictions(target, logits), expected)


def test_score_interval_covers_the_population_value(rng):
    samples = (RegressionPredictions(x, 0 * x) for x in rng.normal(size=(200, 100, 1)))
    bounds = np.array([compute_score_interval(sample, "rmse") for sample in samples])
    assert 0.9 < ((bounds[:, 0] < 1) & (bounds[:, 1] > 1)).mean() < 0.99
