"""Consistency regularization, as in GRAND (Feng et al. 2020). It reads only training labels."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from manifoldnn.tasks.definitions.batch import Batch

_INVERSE_TEMPERATURE = 4
_SINKHORN_ITERATIONS = 3


def compute_consistency_loss(
    network: nn.Module, batch: Batch, all_nodes: Batch, weight: float, balance: float
) -> Tensor:
    """Return the cross-entropy of `batch`, plus `weight` times a penalty on `all_nodes`.

    The penalty is the squared distance between the predictions with dropout and the sharpened
    predictions without it.
    """
    assert batch.target is not None
    with torch.no_grad():
        soft_labels = sharpen_probabilities(all_nodes.logits(network.eval()), batch.target, balance)
    logits = all_nodes.logits(network.train())
    penalty = (logits.softmax(1) - soft_labels).square().sum(1).mean()
    return cross_entropy(logits.index_select(0, batch.items), batch.target) + weight * penalty


def sharpen_probabilities(logits: Tensor, labels: Tensor, balance: float) -> Tensor:
    """Return low-temperature probabilities `(N, classes)` with unchanged class frequencies.

    Without that constraint, the largest class would grow at each step. `balance` interpolates the
    frequencies toward those of the training `labels`.
    """
    # `bincount` would force a device synchronization.
    increments = logits.new_full(labels.shape, 1 / len(labels))
    label_frequencies = logits.new_zeros(logits.size(1)).index_add_(0, labels, increments)
    frequencies = logits.softmax(1).mean(0).lerp(label_frequencies, balance)
    probabilities = (_INVERSE_TEMPERATURE * logits).softmax(1)
    epsilon = torch.finfo(logits.dtype).tiny ** 0.5
    for _ in range(_SINKHORN_ITERATIONS):
        probabilities = probabilities * (frequencies + epsilon) / (probabilities.mean(0) + epsilon)
        probabilities = probabilities / probabilities.sum(1, keepdim=True)
    return probabilities
