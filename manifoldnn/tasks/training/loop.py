"""The training loop that all tasks share."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from manifoldnn.kernels.device import get_device, supports_graph_capture
from manifoldnn.tasks.definitions.base import Task
from manifoldnn.tasks.definitions.batch import Batch
from manifoldnn.tasks.settings import Settings
from manifoldnn.tasks.training.cuda_graph import capture_function, replace_forward
from manifoldnn.tasks.training.distributed import SINGLE_PROCESS, ProcessGroup
from manifoldnn.tasks.training.epoch import EpochRunner
from manifoldnn.tasks.training.evaluation import skip_validation_in_task_network
from manifoldnn.tasks.training.interrupts import track_interrupts
from manifoldnn.tasks.training.state import History, TrainingState, copy_weights


class Checkpointer(Protocol):
    """Stores the state of a run, so that it can resume."""

    def restore_state(self, state: TrainingState) -> None:
        """Loads the checkpoint into `state`, if there is one."""

    def save_if_due(self, state: TrainingState) -> None:
        """Writes a checkpoint if its interval has elapsed. Called after each step and epoch."""


class TrainingLoop:
    """Trains a network with early stopping. `run` can pause, and a later call continues.

    The arguments are those of `fit`. Outside `run`, the network holds its best weights.
    """

    def __init__(
        self,
        network: nn.Module,
        task: Task,
        settings: Settings,
        history: History,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self._task, self._settings, self._process_group = task, settings.filled(), process_group
        self._state = TrainingState(network, _create_optimizer(network, self._settings), history)
        compute_loss = partial(_compute_loss, task, self._settings)
        self._epoch_runner = EpochRunner(self._state, compute_loss, process_group)
        self._validation_forward = capture_function(network.forward, network)
        self._has_validation = len(task.split.val) > 0
        self._epoch_limit = self._settings.epoch_limit(validated=self._has_validation)
        self._latest_weights: dict[str, Tensor] = {}

    def run(
        self,
        *,
        until_epoch: int | None = None,
        deadline: float | None = None,
        progress: bool = False,
        after_epoch: Callable[[dict[str, Tensor]], None] | None = None,
        checkpointer: Checkpointer | None = None,
    ) -> None:
        """Trains until a stopping rule applies, `until_epoch` epochs are done, or `deadline`.

        `deadline` is a value of `time.monotonic()`. It ends the current epoch after the current
        step, and at least one step is always taken over all calls.
        """
        state, history = self._state, self._state.history
        if history.stopped == "diverged":
            return
        try:
            if self._latest_weights:
                state.network.load_state_dict(self._latest_weights)
            if checkpointer:
                checkpointer.restore_state(state)
            history.stopped, start_time = "interrupted", time.perf_counter() - history.seconds
            is_shown = progress and self._process_group.is_rank_zero
            epoch_count = len(history.train_loss)
            progress_bar = create_progress_bar(self._epoch_limit, "epoch", is_shown, epoch_count)
            with progress_bar, track_interrupts() as raise_if_interrupted:
                for is_epoch_end in self._iter_progress(until_epoch, deadline):
                    raise_if_interrupted()
                    history.seconds = time.perf_counter() - start_time
                    if checkpointer:
                        checkpointer.save_if_due(state)
                    if is_shown:
                        progress_bar.set_postfix_str(_format_status(state), refresh=False)
                        progress_bar.update(is_epoch_end)
                    if is_epoch_end and after_epoch:
                        after_epoch(state.best_weights)
                        # The callback may have changed the network, which a replay would ignore.
                        self._release_graphs()
        except FloatingPointError:
            history.stopped = "diverged"
        finally:
            try:
                self._pause_training()
            except KeyboardInterrupt:
                self._pause_training()  # Otherwise the network may mix two epochs' weights.
                raise
        if history.stopped == "diverged":
            self._report_divergence()

    def _iter_progress(self, until_epoch: int | None, deadline: float | None) -> Iterator[bool]:
        """Trains, yields False after each step and True after each epoch, and sets `stopped`."""
        state, task, history = self._state, self._task, self._state.history
        while not (reason := self._get_stop_reason(until_epoch, deadline)):
            lr = task.get_learning_rate(self._settings, len(history.train_loss))
            self._epoch_runner.set_learning_rate(lr)
            batches = (
                minibatch
                for batch in task.batches("train")
                for minibatch in batch.steps(task.settings.batch_size, self._settings.fanout)
            )
            for _ in self._epoch_runner.iter_steps(batches):
                yield False
                if self._is_past_deadline(deadline):
                    break
            self._process_group.broadcast_buffers(state.network)
            state.end_epoch(self._run_validation() if self._has_validation else None)
            yield True
        history.stopped = reason

    def _get_stop_reason(self, until_epoch: int | None, deadline: float | None) -> str | None:
        epoch_count, patience = len(self._state.history.train_loss), self._settings.patience
        if isinstance(patience, int) and epoch_count - self._state.last_improved_epoch >= patience:
            return "patience"
        if epoch_count >= self._epoch_limit:
            return "epochs"
        if epoch_count and self._is_past_deadline(deadline):
            return "time_limit"
        return "interrupted" if until_epoch is not None and epoch_count >= until_epoch else None

    def _is_past_deadline(self, deadline: float | None) -> bool:
        if deadline is None:
            return False
        return self._process_group.all_reduce_any(time.monotonic() >= deadline)

    def _run_validation(self) -> tuple[float, float]:
        network = self._state.network
        with replace_forward(network, self._validation_forward):
            score, loss = self._task.score_validation(network, self._process_group)
        if not math.isfinite(loss):
            raise FloatingPointError(f"The validation loss is {loss}.")
        return score, loss

    def _pause_training(self) -> None:
        state = self._state
        can_continue = state.history.stopped in ("interrupted", "time_limit")
        self._latest_weights = copy_weights(state.network) if can_continue else {}
        if state.best_weights:
            state.network.load_state_dict(state.best_weights)
        state.network.eval()
        self._release_graphs()

    def _release_graphs(self) -> None:
        self._epoch_runner.release_memory()
        self._validation_forward.reset()

    def _report_divergence(self) -> None:
        history = self._state.history
        message = (
            f"The loss is not finite in epoch {len(history.train_loss) + 1}. "
            f"Try an lr below {self._settings.lr}."
        )
        if not (history.best_epoch and self._has_validation):
            raise FloatingPointError(message)
        warnings.warn(f"{message} Epoch {history.best_epoch} is kept.", stacklevel=4)


def fit(
    network: nn.Module,
    task: Task,
    settings: Settings,
    history: History,
    *,
    progress: bool = False,
    after_epoch: Callable[[dict[str, Tensor]], None] | None = None,
    process_group: ProcessGroup = SINGLE_PROCESS,
    checkpointer: Checkpointer | None = None,
) -> None:
    """Trains `network`, and leaves it with its best weights even if interrupted.

    The loop reads only `task.batches("train")` and `task.batches("val")`.

    Args:
        network: Maps a `Batch` to logits `(B, classes)`.
        task: The source of batches.
        settings: The optimizer's settings and the stopping rule.
        history: Updated after each epoch, so that it is valid after an interruption.
        progress: Whether to show a progress bar on stderr.
        after_epoch: Called after each epoch with the best `state_dict` so far.
        process_group: The processes that share the work. Each must call `fit` with the same task
            and the same torch seed.
        checkpointer: Restores the state before training, and saves it during training.

    Raises:
        FloatingPointError: If training diverges before any epoch has been validated.
    """
    loop = TrainingLoop(network, task, settings, history, process_group)
    loop.run(progress=progress, after_epoch=after_epoch, checkpointer=checkpointer)


def create_progress_bar(total: int, unit: str, is_shown: bool, initial: int = 0) -> tqdm:
    """Returns a progress bar on stderr that is redrawn rarely enough for a log file."""
    options = {"mininterval": 1, "miniters": 0, "smoothing": 0, "leave": False}
    return tqdm(total=total, initial=initial, unit=unit, disable=not is_shown, **options)


def _compute_loss(task: Task, settings: Settings, network: nn.Module, batch: Batch) -> Tensor:
    with skip_validation_in_task_network(network):
        return task.compute_loss(network, batch, settings)


def _create_optimizer(network: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    # Biases, curvatures, radii and temperatures are exempt from weight decay.
    matrices = [parameter for parameter in network.parameters() if parameter.dim() > 1]
    vectors = [parameter for parameter in network.parameters() if parameter.dim() <= 1]
    groups: list[dict[str, object]] = [
        {"params": matrices, "weight_decay": settings.weight_decay},
        {"params": vectors},
    ]
    assert settings.lr is not None
    device = get_device(network)
    is_capturable = supports_graph_capture(device)
    # A CUDA graph would freeze a Python number, but reads a tensor at each replay.
    lr = torch.tensor(settings.lr, device=device) if is_capturable else settings.lr
    return torch.optim.Adam(groups, lr, fused=True, capturable=is_capturable)


def _format_status(state: TrainingState) -> str:
    history = state.history
    parts = [f"loss {loss:.3f}" for loss in history.train_loss[-1:]]
    parts += [f"validation {history.metric} {score:.3f}" for score in history.val_score[-1:]]
    if state.batch_count > 1:
        parts.append(f"batch {state.batch_count}")
    return ", ".join(parts)
