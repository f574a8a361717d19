"""Confidence intervals of one score, and of the paired difference between two models."""

import math
from typing import NamedTuple

import numpy as np
import scipy

from manifoldnn.tasks.metrics import METRICS, Predictions

CONFIDENCE = 0.95
_JACKKNIFE_GROUP_COUNT = 20


class Variance(NamedTuple):
    """An estimate of the variance of a mean, and its degrees of freedom."""

    value: float
    degrees_of_freedom: float


def compute_jackknife_scores(predictions: Predictions, metric: str) -> np.ndarray:
    """Return the scores with each of up to 20 groups of samples omitted in turn.

    Where omitting a group leaves the metric undefined, the score of all samples is used.
    """
    size = predictions.count_samples(metric)
    groups = np.random.default_rng(0).permutation(size) % _JACKKNIFE_GROUP_COUNT
    subsets = (predictions.select_samples(metric, groups != group) for group in np.unique(groups))
    return np.array([(s if s.supports(metric) else predictions).score(metric) for s in subsets])


def estimate_sampling_variance(jackknife_scores: np.ndarray) -> Variance:
    """Return the variance of a score that is due to the choice of its samples."""
    degrees_of_freedom = len(jackknife_scores) - 1
    return Variance(float(jackknife_scores.var()) * degrees_of_freedom, degrees_of_freedom)


def estimate_resampling_variance(differences: np.ndarray, test_train_ratio: float) -> Variance:
    """Return the variance of a mean over random splits of one data set.

    The splits overlap, so their results are correlated and `s² / n` is too small. This is the
    correction of Nadeau and Bengio (2003).
    """
    factor = 1 / len(differences) + test_train_ratio
    return Variance(float(differences.var(ddof=1)) * factor, len(differences) - 1)


def estimate_fixed_split_variance(differences: np.ndarray, jackknife: np.ndarray) -> Variance:
    """Return the variance of a mean over seeds that share one test set.

    More seeds do not reduce the sampling error of the test set, so it is added. The degrees of
    freedom of the sum are Satterthwaite's.

    Args:
        differences: One per seed, `(seeds,)`.
        jackknife: Differences of `compute_jackknife_scores`, `(seeds, groups)`.
    """
    terms = (
        estimate_resampling_variance(differences, 0),
        estimate_sampling_variance(jackknife.mean(0)),
    )
    total = sum(term.value for term in terms)
    denominator = sum(term.value**2 / max(term.degrees_of_freedom, 1) for term in terms)
    return Variance(total, total**2 / denominator if denominator else 0)


def compute_t_interval(
    mean: float, variance: Variance, comparison_count: int = 1, limit: float = math.inf
) -> tuple[float, float] | None:
    """Return a t interval within ±`limit`, with Bonferroni's correction for `comparison_count`.

    The result is `None` if the variance is zero, since no bounds can then be estimated.
    """
    if variance.value < 1e-20:
        return None
    tail = (1 - CONFIDENCE) / (2 * comparison_count)
    radius = float(scipy.stats.t.isf(tail, variance.degrees_of_freedom)) * math.sqrt(variance.value)
    return max(mean - radius, -limit), min(mean + radius, limit)


def compute_score_interval(predictions: Predictions, metric: str) -> tuple[float, float] | None:
    """Return the interval of a score: Wilson's for accuracy, and otherwise the jackknife's."""
    score, size = predictions.score(metric), predictions.count_samples(metric)
    if metric == "accuracy":
        test = scipy.stats.binomtest(round(score * size), size)
        wilson = test.proportion_ci(CONFIDENCE, "wilson")
        return float(wilson.low), float(wilson.high)
    variance = estimate_sampling_variance(compute_jackknife_scores(predictions, metric))
    bounds = compute_t_interval(score, variance)
    if bounds is None:
        return None
    minimum, maximum = METRICS[metric].bounds
    return max(bounds[0], minimum), min(bounds[1], maximum)
