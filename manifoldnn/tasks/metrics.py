"""Metrics, and the predictions of a classifier.

The metrics that select epochs by default are computed directly, because scikit-learn's input
validation costs a fifth of an epoch on a small graph.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch.nn.functional import cross_entropy

type Scorer = Callable[[np.ndarray, np.ndarray], float]


class Metric(NamedTuple):
    """A metric's display name, its direction, and the range of its values."""

    title: str
    higher_is_better: bool = True
    bounds: tuple[float, float] = (0, 1)

    @property
    def is_fraction(self) -> bool:
        """Whether the values lie in [0, 1], so that they are shown as percentages."""
        return self.bounds == (0, 1)

    @property
    def sign(self) -> int:
        """The factor that makes a higher value better."""
        return 1 if self.higher_is_better else -1


METRICS = {
    "accuracy": Metric("accuracy"),
    "balanced_accuracy": Metric("balanced accuracy"),
    "macro_f1": Metric("macro F1"),
    "micro_f1": Metric("micro F1"),
    "roc_auc": Metric("ROC AUC"),
    "average_precision": Metric("average precision"),
    "rmse": Metric("RMSE", higher_is_better=False, bounds=(0, np.inf)),
    "mae": Metric("MAE", higher_is_better=False, bounds=(0, np.inf)),
    "r2": Metric("R²", bounds=(-np.inf, 1)),
    "recall@10": Metric("Recall@10"),
    "recall@20": Metric("Recall@20"),
    "ndcg@10": Metric("NDCG@10"),
    "ndcg@20": Metric("NDCG@20"),
    "mrr": Metric("MRR"),
}


def format_score(metric: str, value: float) -> str:
    """Format a fraction as a percentage, and any other score with four significant digits."""
    return f"{value:.1%}" if METRICS[metric].is_fraction else f"{value:.4g}"


def compute_accuracy(target: np.ndarray, logits: np.ndarray) -> float:
    """Return the fraction of rows whose largest logit is that of the target class."""
    return (target == logits.argmax(1)).mean()


def compute_balanced_accuracy(target: np.ndarray, logits: np.ndarray) -> float:
    """Return the mean recall of the classes that occur in `target`."""
    counts, true_positives = np.bincount(target), np.bincount(target, target == logits.argmax(1))
    return (true_positives[counts > 0] / counts[counts > 0]).mean()


def compute_macro_f1(target: np.ndarray, logits: np.ndarray) -> float:
    """Return the mean F1 of the classes that occur in `target` or are predicted."""
    predicted = logits.argmax(1)
    totals = np.bincount(np.concatenate([target, predicted]))
    true_positives = np.bincount(target[target == predicted], minlength=len(totals))
    return (2 * true_positives[totals > 0] / totals[totals > 0]).mean()


def compute_roc_auc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the probability that a positive outscores a negative; a tie counts as half."""
    positive, negative = scores[is_positive], np.sort(scores[~is_positive])
    u_statistic = sum(negative.searchsorted(positive, side).sum() for side in ("left", "right")) / 2
    return u_statistic / (len(positive) * len(negative))


def compute_average_precision(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the mean over the positives of the precision at their score."""
    from sklearn.metrics import average_precision_score  # Deferred: `predict` does not need it.

    return average_precision_score(is_positive, scores)


RANKING_SCORERS: dict[str, Scorer] = {
    "roc_auc": compute_roc_auc,
    "average_precision": compute_average_precision,
}
"""The functions of (is_positive, scores), which need both a positive and a negative item."""

_TEMPERATURES = 2 ** np.linspace(-3, 3, 13)


@dataclass(frozen=True, eq=False)
class Predictions:
    """The outputs of a model or a baseline on labeled items. Each target type has a subclass.

    Attributes:
        target: The true classes `(B,)`; in a subclass, the true values `(B, outputs)`.
        logits: Unnormalized log-probabilities `(B, classes)`; for regression, predicted values.
        query_scores: For a ranking task, each ranking metric and `"loss"` per query.
        positive_class: The class that ROC AUC and average precision treat as positive.
    """

    target: np.ndarray
    logits: np.ndarray
    query_scores: Mapping[str, np.ndarray] | None = None
    positive_class: int = 1

    scorers: ClassVar[dict[str, Scorer]] = {
        "accuracy": compute_accuracy,
        "balanced_accuracy": compute_balanced_accuracy,
        "macro_f1": compute_macro_f1,
    }

    def supports(self, metric: str) -> bool:
        """Return whether `metric` is defined on these items."""
        if self.query_scores and metric in self.query_scores:
            return len(self.query_scores[metric]) > 0
        if metric in RANKING_SCORERS:
            return bool(self._get_binary_problems())
        return metric in self.scorers and len(self.target) > 0

    def score(self, metric: str) -> float:
        """Return the value of `metric`, a key of `METRICS`."""
        if not self.supports(metric):
            needs = " It needs two classes, both held out." if metric in RANKING_SCORERS else ""
            raise ValueError(
                f"metric={metric!r} is undefined on these {len(self.target)} items.{needs} "
                "Choose another metric, or a larger val and test."
            )
        if self.query_scores and metric in self.query_scores:
            return float(self.query_scores[metric].mean())
        if metric in RANKING_SCORERS:
            return float(
                np.mean([RANKING_SCORERS[metric](*p) for p in self._get_binary_problems()])
            )
        return float(self.scorers[metric](self.target, self.logits))

    def scores(self, names: Iterable[str]) -> dict[str, float]:
        """Return those of the named metrics that are defined on these items."""
        return {name: self.score(name) for name in names if self.supports(name)}

    def count_samples(self, metric: str) -> int:
        """Return the number of independent samples (items or queries) of `metric`."""
        return len((self.query_scores or {}).get(metric, self.target))

    def select_samples(self, metric: str, index: np.ndarray) -> Self:
        """Return the samples of `metric` that the indices or the mask `index` selects."""
        if self.query_scores and metric in self.query_scores:
            return replace(self, query_scores={metric: self.query_scores[metric][index]})
        return replace(self, target=self.target[index], logits=self.logits[index])

    def compute_selection_loss(self) -> float | None:
        """Return a loss that ranks models with less noise than their metric, if there is one.

        For classes it is the Brier score at the best temperature, so that it does not depend on
        how confident a model's regularization makes it.
        """
        if self.query_scores:
            return None
        logits, target = torch.from_numpy(self.logits), torch.from_numpy(self.target)
        temperature = min(_TEMPERATURES, key=lambda t: cross_entropy(logits / t, target).item())
        errors = (logits / temperature).softmax(1)
        errors[torch.arange(len(target)), target] -= 1
        return errors.square().sum(1).mean().item()

    def _get_binary_problems(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the (is_positive, scores) pairs over which a ranking metric is averaged."""
        is_positive = self.target == self.positive_class
        if self.logits.shape[1] != 2 or is_positive.all() or not is_positive.any():
            return []
        # Log-odds, because probabilities round to 0 and 1, which would create false ties.
        positive = self.positive_class
        return [(is_positive, self.logits[:, positive] - self.logits[:, 1 - positive])]
