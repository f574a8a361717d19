"""The state of a training loop: everything that is needed to resume it."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from manifoldnn.kernels.device import get_device, get_rng_states, set_rng_states
from manifoldnn.serialization import Json
from manifoldnn.tasks.metrics import METRICS
from manifoldnn.tasks.storage.model_file import load_weights

_COUNTERS = ("last_improved_epoch", "batch_count", "item_count", "loss_sum")


@dataclass
class History:
    """The learning curves of a run. The lists have one entry per epoch.

    Attributes:
        metric: The name of the validation score.
        train_loss: The mean training loss during the epoch.
        val_loss: The validation loss after the epoch; empty without a validation set.
        val_score: The validation score after the epoch; empty without a validation set.
        best_epoch: The epoch whose weights are kept, counted from 1; 0 before the first.
        stopped: `"epochs"`, `"patience"`, `"time_limit"`, `"diverged"`, or `"interrupted"` if
            the run is unfinished.
        seconds: The training time.
    """

    metric: str
    train_loss: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    val_score: list[float] = field(default_factory=list)
    best_epoch: int = 0
    stopped: str = "interrupted"
    seconds: float = 0.0

    def to_json(self) -> dict[str, Json]:
        """Returns the fields as plain values for `json.dumps`."""
        return asdict(self)


@dataclass(eq=False)
class TrainingState:
    """The training loop's variables. They are equal in all processes of a run.

    Attributes:
        network: The module, with the current weights.
        optimizer: The optimizer, with its moment estimates.
        history: The completed epochs.
        best_weights: The `state_dict` of the best epoch.
        last_improved_epoch: The last epoch in which the validation score or loss improved.
        batch_count: The number of completed batches in the current epoch.
        item_count: The number of items in those batches.
        loss_sum: The sum of those items' losses.
        epoch_rng_state: The CPU random state at the start of the current epoch, which determines
            its batches.
    """

    network: nn.Module
    optimizer: torch.optim.Optimizer
    history: History
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    last_improved_epoch: int = 0
    batch_count: int = 0
    item_count: int = 0
    loss_sum: float = 0.0
    epoch_rng_state: Tensor = field(default_factory=torch.get_rng_state)

    def end_epoch(self, validation: tuple[float, float] | None) -> None:
        """Records an epoch with its validation (score, loss), and keeps its weights if best."""
        history, epoch = self.history, len(self.history.train_loss) + 1
        is_best = validation is None or self._is_best(*validation)
        best_weights = copy_weights(self.network) if is_best else self.best_weights
        # A discrete score such as accuracy can stay constant while the loss decreases.
        if is_best or (validation and validation[1] < min(history.val_loss)):
            self.last_improved_epoch = epoch
        # Python handles signals at calls and loops, so an interrupt cannot split these updates.
        self.best_weights = best_weights
        history.best_epoch = epoch if is_best else history.best_epoch
        history.train_loss += [self.loss_sum / self.item_count]
        if validation is not None:
            history.val_score += [validation[0]]
            history.val_loss += [validation[1]]
        self.batch_count, self.item_count, self.loss_sum = 0, 0, 0.0

    def to_checkpoint(self) -> tuple[dict[str, Tensor], dict[str, Json]]:
        """Returns the state, including torch's random state, as tensors and JSON values."""
        groups = {
            "random": {"shuffle": self.epoch_rng_state} | get_rng_states(get_device(self.network)),
            "network": self.network.state_dict(),
            "best": self.best_weights,
            **self.optimizer.state_dict()["state"],
        }
        tensors = {
            f"{key}/{name}": tensor
            for key, group in groups.items()
            for name, tensor in group.items()
        }
        counters = {name: getattr(self, name) for name in _COUNTERS}
        return tensors, counters | {"history": self.history.to_json()}

    def load_checkpoint(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        """Restores the state that `to_checkpoint` returned."""
        groups: dict[str, dict[str, Tensor]] = {}
        for path, tensor in tensors.items():
            key, name = path.split("/", 1)
            groups.setdefault(key, {})[name] = tensor.clone()
        self.best_weights = {}
        if "best" in groups:
            load_weights(self.network, groups["best"])
            self.best_weights = copy_weights(self.network)
        load_weights(self.network, groups["network"])
        moments = {int(key): group for key, group in groups.items() if key.isdigit()}
        if not all(t.is_floating_point() for group in moments.values() for t in group.values()):
            raise ValueError("The optimizer state has an integer dtype.")
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        self.epoch_rng_state = groups["random"]["shuffle"]
        set_rng_states(groups["random"], get_device(self.network))
        vars(self).update({name: values[name] for name in _COUNTERS})
        vars(self.history).update(vars(History(**values["history"])))

    def _is_best(self, score: float, loss: float) -> bool:
        history, index = self.history, self.history.best_epoch - 1
        if index < 0:
            return True
        sign = METRICS[history.metric].sign
        return (sign * score, -loss) > (sign * history.val_score[index], -history.val_loss[index])


def copy_weights(network: nn.Module) -> dict[str, Tensor]:
    """Returns a copy of the `state_dict`."""
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}
