"""The target types. Each has its loss, metrics, constant baseline and output decoding here."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from manifoldnn.tasks.metrics import RANKING_SCORERS, Predictions, Scorer

_IMBALANCED_FRACTION = 0.7
_MIN_PROBABILITY = 1e-3


@dataclass(frozen=True)
class Target(ABC):
    """What a model predicts, with the statistics of the training labels.

    The defaults are for labels that are float rows `(B, outputs)` with NaN for a missing value.

    Attributes:
        names: The name of each output.
        mean: The mean of each output over the training labels, such as the class frequencies.
        scale: For regression, the standard deviation of each output.
        positive_class: For two classes, the index of the positive one.
    """

    names: list[str]
    mean: list[float] | None = None
    scale: list[float] | None = None
    positive_class: int = 1

    type_name: ClassVar[str]
    baseline_name: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]
    predictions_class: ClassVar[type[Predictions]] = Predictions
    propagation_gain: ClassVar[float] = 1.0
    """The factor on the outputs of label propagation."""

    @classmethod
    def fit(cls, names: list[str], labels: Tensor, positive_class: str | int | None) -> Self:
        """Return the target for the training `labels`."""
        if positive_class is not None:
            raise ValueError(
                f"positive_class needs two classes, but the target is {cls.type_name}."
            )
        return cls(names, labels.double().nanmean(0).nan_to_num().tolist())

    @staticmethod
    def get_strata(labels: Tensor) -> Tensor:
        """Return each item's stratum for a random split, or -1 if it is unlabeled."""
        return -labels.isnan().all(1).long()

    @property
    def default_metric(self) -> str:
        """The metric that selects epochs and models, unless the settings name one."""
        return self.metrics[0]

    @abstractmethod
    def compute_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss of the network's `outputs`."""

    @abstractmethod
    def decode(self, outputs: Tensor) -> Tensor:
        """Map the network's outputs to probabilities, or to values in the labels' units."""

    @abstractmethod
    def from_vectors(self, vectors: Tensor) -> Tensor:
        """Map means of `to_vectors` to the unscaled outputs that predict them."""

    def to_vectors(self, labels: Tensor) -> Tensor:
        """Map labels to rows `(B, outputs)` that can be averaged."""
        return torch.where(labels.isnan(), labels.new_tensor(self.mean), labels)

    def get_mean_vector(self) -> Tensor:
        """Return the mean of `to_vectors` over the training labels, `(1, outputs)`."""
        return torch.tensor([self.mean])

    def predict_linear(self, features: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        """Fit a linear baseline on `features`, and return its outputs for `queries`."""
        from sklearn.linear_model import Ridge  # Deferred: `predict` does not need it.

        ridge = Ridge().fit(features.double().numpy(), self.to_vectors(labels).numpy())
        vectors = torch.from_numpy(ridge.predict(queries.numpy())).reshape(len(queries), -1)
        return self.rescale_outputs(self.from_vectors(vectors))

    def rescale_outputs(self, outputs: Tensor) -> Tensor:
        """Map the outputs of the last layer to the network's outputs."""
        return outputs

    def wrap_outputs(self, labels: np.ndarray, outputs: np.ndarray) -> Predictions:
        """Return the `Predictions` that score `outputs` against `labels`."""
        return self.predictions_class(labels, outputs, positive_class=self.positive_class)


class ClassTarget(Target):
    """One class per item. Labels are int64 `(B,)`, with -1 for unlabeled."""

    type_name = "class"
    baseline_name = "majority class"
    metrics = (*Predictions.scorers, *RANKING_SCORERS)
    propagation_gain = 8.0  # Propagated class distributions are underconfident.

    @classmethod
    def fit(cls, names: list[str], labels: Tensor, positive_class: str | int | None) -> Self:
        frequencies = (labels.bincount(minlength=len(names)).double() / len(labels)).tolist()
        if positive_class is None:
            # A class without training labels, such as "no link", is not the rare one.
            is_first_rarer = len(names) == 2 and 0 < frequencies[0] < frequencies[1]
            return cls(names, frequencies, positive_class=0 if is_first_rarer else 1)
        if len(names) != 2 or str(positive_class) not in names:
            raise ValueError(
                f"positive_class must name one of two classes, but is {positive_class!r} and the "
                f"classes are {', '.join(names[:10])}."
            )
        return cls(names, frequencies, positive_class=names.index(str(positive_class)))

    @staticmethod
    def get_strata(labels: Tensor) -> Tensor:
        return labels

    @property
    def default_metric(self) -> str:
        return "macro_f1" if max(self.mean or [0]) >= _IMBALANCED_FRACTION else "accuracy"

    def compute_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(outputs, labels)

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def to_vectors(self, labels: Tensor) -> Tensor:
        return one_hot(labels, len(self.names)).float()

    def from_vectors(self, vectors: Tensor) -> Tensor:
        logits = (vectors + _MIN_PROBABILITY).log()
        return logits - logits.mean(1, keepdim=True)

    def predict_linear(self, features: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        from sklearn.linear_model import LogisticRegression

        classes, probabilities = labels.unique(), torch.zeros(len(queries), len(self.names))
        probabilities[:, classes] = 1
        if len(classes) > 1:
            # An approximate fit suffices, so scikit-learn's convergence warning is suppressed.
            with warnings.catch_warnings(action="ignore"):
                model = LogisticRegression().fit(features.numpy(), labels.numpy())
            probabilities[:, classes] = torch.tensor(model.predict_proba(queries.numpy())).float()
        return probabilities.clamp(min=1e-30).log()


def _compute_r2(target: np.ndarray, values: np.ndarray) -> float:
    """Return the mean R² of the outputs that have labels; 0 for a constant one."""
    has_labels = ~np.isnan(target).all(0)
    target, values = target[:, has_labels].astype(float), values[:, has_labels]
    error, variance = np.nanmean((target - values) ** 2, 0), np.nanvar(target, 0)
    return 1 - np.divide(error, variance, out=np.ones_like(error), where=variance > 0).mean()


class RegressionPredictions(Predictions):
    """Predicted values. Missing labels are ignored."""

    scorers: ClassVar[dict[str, Scorer]] = {
        "rmse": lambda target, values: np.nanmean((target - values).astype(float) ** 2) ** 0.5,
        "mae": lambda target, values: np.nanmean(np.abs(target - values)),
        "r2": _compute_r2,
    }

    def compute_selection_loss(self) -> None:
        return None

    def _get_binary_problems(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return []


class RegressionTarget(Target):
    """One or more numbers per item. The last layer predicts them standardized."""

    type_name = "regression"
    baseline_name = "training mean"
    metrics = tuple(RegressionPredictions.scorers)
    predictions_class = RegressionPredictions

    @classmethod
    def fit(cls, names: list[str], labels: Tensor, positive_class: str | int | None) -> Self:
        mean = super().fit(names, labels, positive_class).mean
        deviation = (labels - torch.tensor(mean, dtype=torch.float64)).square().nanmean(0).sqrt()
        return cls(names, mean, torch.where(deviation > 0, deviation, 1).tolist())

    def compute_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        errors = (outputs - labels.nan_to_num()) / self._get_statistics(outputs)[1]
        return _average_labeled(errors.square(), labels)

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs

    def to_vectors(self, labels: Tensor) -> Tensor:
        return (
            (labels - labels.new_tensor(self.mean)) / labels.new_tensor(self.scale)
        ).nan_to_num()

    def from_vectors(self, vectors: Tensor) -> Tensor:
        return vectors

    def get_mean_vector(self) -> Tensor:
        return torch.zeros(1, len(self.names))

    def rescale_outputs(self, outputs: Tensor) -> Tensor:
        mean, scale = self._get_statistics(outputs)
        return outputs * scale + mean

    def _get_statistics(self, outputs: Tensor) -> Tensor:
        assert self.mean is not None and self.scale is not None
        rows = tuple(self.mean), tuple(self.scale)
        return _create_constant(rows, outputs.dtype, outputs.device)


@cache
def _create_constant(
    rows: tuple[tuple[float, ...], ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Copy to the device once. Entries are never evicted, since a CUDA graph may read them."""
    with torch.inference_mode(False):
        return torch.tensor(rows, dtype=dtype, device=device)


def _compute_f1(target: np.ndarray, logits: np.ndarray, axis: int | None) -> float:
    """Return the mean F1 along `axis`, where 0/0 counts as 0, as in scikit-learn."""
    actual, predicted = target == 1, (logits > 0) & ~np.isnan(target)
    totals = actual.sum(axis) + predicted.sum(axis)
    return np.mean(2 * (actual & predicted).sum(axis) / np.maximum(totals, 1))


class MultilabelPredictions(Predictions):
    """One logit per label. Ranking metrics are means over the labels that have both values."""

    scorers: ClassVar[dict[str, Scorer]] = {
        "micro_f1": lambda target, logits: _compute_f1(target, logits, None),
        "macro_f1": lambda target, logits: _compute_f1(target, logits, 0),
    }

    def compute_selection_loss(self) -> float:
        probabilities = torch.from_numpy(self.logits).sigmoid().numpy()
        return float(np.nanmean((probabilities - self.target) ** 2))

    def _get_binary_problems(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [
            (labels[~np.isnan(labels)] == 1, logits[~np.isnan(labels)])
            for labels, logits in zip(self.target.T, self.logits.T, strict=True)
            if (labels == 0).any() and (labels == 1).any()
        ]


class MultilabelTarget(Target):
    """Any number of labels per item, as a row of zeros and ones."""

    type_name = "multilabel"
    baseline_name = "label frequencies"
    metrics = (*MultilabelPredictions.scorers, *RANKING_SCORERS)
    predictions_class = MultilabelPredictions

    def compute_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        losses = binary_cross_entropy_with_logits(outputs, labels.nan_to_num(), reduction="none")
        return _average_labeled(losses, labels)

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def from_vectors(self, vectors: Tensor) -> Tensor:
        return vectors.logit(_MIN_PROBABILITY)


def _average_labeled(losses: Tensor, labels: Tensor) -> Tensor:
    is_labeled = ~labels.isnan()
    return torch.where(is_labeled, losses, 0).sum() / is_labeled.sum()


TARGETS: dict[str, type[Target]] = {
    "class": ClassTarget,
    "regression": RegressionTarget,
    "multilabel": MultilabelTarget,
}
