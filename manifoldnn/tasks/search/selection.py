"""Ranks candidates by their validation results, allowing for the noise of a small sample."""

from collections.abc import Sequence
from typing import NamedTuple

from manifoldnn.tasks.intervals import compute_jackknife_scores, estimate_sampling_variance
from manifoldnn.tasks.metrics import METRICS, Predictions


class Result(NamedTuple):
    """A candidate's best epoch so far, on validation.

    Attributes:
        score: The metric, negated if lower is better.
        standard_error: The sampling error of `score`.
        loss: `Predictions.compute_selection_loss`, or `-score` if there is none.
        best_epoch: The epoch of `score` and `loss`.
        epochs: The number of epochs trained.
        is_finished: Whether training has reached its end.
    """

    score: float
    standard_error: float
    loss: float
    best_epoch: int
    epochs: int
    is_finished: bool


def summarize_predictions(predictions: Predictions, metric: str) -> tuple[float, float, float]:
    """Return the `score`, `standard_error` and `loss` of a `Result`."""
    score = METRICS[metric].sign * predictions.score(metric)
    variance = estimate_sampling_variance(compute_jackknife_scores(predictions, metric))
    loss = predictions.compute_selection_loss()
    return score, variance.value**0.5, -score if loss is None else loss


def select_best(results: Sequence[Result], is_transductive: Sequence[bool]) -> int:
    """Return the index of the result with the lowest loss among those that tie on the score.

    Scores tie within one standard error of the highest. A transductive model applies only to its
    training graph, so it needs a higher score than every inductive one.
    """
    indices = range(len(results))
    inductive = [results[i].score for i in indices if not is_transductive[i]]
    eligible = [
        i for i in indices if not is_transductive[i] or all(results[i].score > s for s in inductive)
    ]
    highest = max((results[i] for i in eligible), key=lambda result: result.score)
    threshold = highest.score - highest.standard_error
    return min(
        (i for i in eligible if results[i].score >= threshold), key=lambda i: results[i].loss
    )
