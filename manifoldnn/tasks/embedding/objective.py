"""The interface between the training loop and an embedding objective."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from manifoldnn.geometry import Geometry

STEPS_PER_EPOCH = 8


class Objective(ABC):
    """The parameters, loss and scores of one kind of embedding. Indices stay on the CPU.

    Attributes:
        optimizer: Updates the parameters, with the peak learning rates.
        default_epoch_count: The number of epochs if the caller gives none.
        edge_index: The `[2, E]` edges that are saved with the result.
    """

    optimizer: torch.optim.Optimizer
    default_epoch_count: int
    edge_index: Tensor

    @abstractmethod
    def compute_loss(self) -> Tensor:
        """Sample a batch, and return its mean loss."""

    @abstractmethod
    def compute_embedding(self) -> tuple[Geometry, Tensor]:
        """Return a copy of the geometry and the `[N, columns]` points, on the CPU."""

    @abstractmethod
    def compute_scores(self, geometry: Geometry, points: Tensor) -> dict[str, float]:
        """Score the result of `compute_embedding`."""
