"""Trains one model in stages, so that a search can interleave and prune candidates."""

from manifoldnn.kernels.device import (
    fork_rng_with_seed,
    get_rng_states,
    set_rng_states,
)
from manifoldnn.tasks.definitions.base import Task
from manifoldnn.tasks.model import Model
from manifoldnn.tasks.settings import Settings
from manifoldnn.tasks.training.distributed import SINGLE_PROCESS, ProcessGroup
from manifoldnn.tasks.training.loop import Checkpointer, TrainingLoop
from manifoldnn.tasks.training.state import History


class Trainer:
    """A new network with its own optimizer and random stream. Pauses do not change its result.

    Args:
        task: The data.
        settings: Complete settings. `settings.seed` determines the weights and the random stream.
        process_group: The processes that train the model together.

    Attributes:
        model: The model, with the best weights so far.
    """

    def __init__(
        self, task: Task, settings: Settings, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        self._device = task.device
        with fork_rng_with_seed(settings.seed, task.device):
            network = task.network(settings, task.schema).to(task.device)
            self._rng_states = get_rng_states(task.device)
        self.model = Model(network, settings, task.schema, History(task.metric), split=task.split)
        self._loop = TrainingLoop(network, task, settings, self.model.history, process_group)

    @property
    def is_finished(self) -> bool:
        """Whether training has reached the epoch limit, stopped early or diverged."""
        return self.model.history.stopped not in ("interrupted", "time_limit")

    def train(
        self,
        until_epoch: int | None = None,
        deadline: float | None = None,
        progress: bool = False,
        checkpointer: Checkpointer | None = None,
    ) -> None:
        """Continues training. `TrainingLoop.run` describes the arguments."""
        with fork_rng_with_seed(0, self._device):
            set_rng_states(self._rng_states, self._device)
            self._loop.run(
                until_epoch=until_epoch,
                deadline=deadline,
                progress=progress,
                checkpointer=checkpointer,
            )
            self._rng_states = get_rng_states(self._device)
