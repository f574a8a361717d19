"""The optimizer steps of one epoch, in one process or data-parallel across several."""

import math
from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from manifoldnn.kernels.device import fork_rng_with_seed
from manifoldnn.tasks.definitions.batch import Batch
from manifoldnn.tasks.training.cuda_graph import capture_function
from manifoldnn.tasks.training.distributed import ProcessGroup
from manifoldnn.tasks.training.evaluation import count_items, set_training_mode
from manifoldnn.tasks.training.state import TrainingState

type LossFunction = Callable[[nn.Module, Batch], Tensor]


class EpochRunner:
    """Takes optimizer steps. Each uses one batch per rank, and the gradient of their union.

    Args:
        state: The network, the optimizer and the position in the current epoch.
        compute_loss: Maps the network and a batch to the mean loss of the batch's items.
        process_group: The processes that share each step.
    """

    def __init__(
        self, state: TrainingState, compute_loss: LossFunction, process_group: ProcessGroup
    ) -> None:
        self._state, self._compute_loss, self._process_group = state, compute_loss, process_group
        self._local_step = capture_function(self._take_local_step, state.network)
        self._distributed_loss: nn.Module | None = None
        if process_group.size > 1:
            self._distributed_loss = DistributedDataParallel(
                _LossModule(state.network, compute_loss)
            )

    def iter_steps(self, batches: Iterator[Batch]) -> Iterator[None]:
        """Trains on the rest of the current epoch, and yields after each step.

        Args:
            batches: A lazy iterator over the whole epoch, equal on all ranks.

        Raises:
            FloatingPointError: If a loss is not finite. The weights are then invalid.
        """
        state = self._state
        if state.batch_count:
            self._skip_completed_batches(batches)
        else:
            state.epoch_rng_state = torch.get_rng_state()
        set_training_mode(state.network, True)
        while rank_batches := list(islice(batches, self._process_group.size)):
            item_count = sum(map(count_items, rank_batches))
            if self._distributed_loss is None:
                loss = self._local_step(rank_batches[0]).item()
            else:
                loss = self._take_distributed_step(rank_batches, item_count).item()
            if not math.isfinite(loss):
                raise FloatingPointError(f"The training loss is {loss}.")
            state.batch_count += len(rank_batches)
            state.item_count += item_count
            state.loss_sum += loss * item_count
            yield

    def set_learning_rate(self, lr: float) -> None:
        """Sets the learning rate of all parameter groups, in place if it is a tensor."""
        for group in self._state.optimizer.param_groups:
            group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr

    def release_memory(self) -> None:
        """Frees the gradients and the CUDA graph."""
        self._state.optimizer.zero_grad()
        self._local_step.reset()

    def _skip_completed_batches(self, batches: Iterator[Batch]) -> None:
        current_rng_state = torch.get_rng_state()
        torch.set_rng_state(self._state.epoch_rng_state)
        next(islice(batches, self._state.batch_count - 1, None), None)
        torch.set_rng_state(current_rng_state)

    def _take_local_step(self, batch: Batch) -> Tensor:
        self._state.optimizer.zero_grad()
        loss = self._compute_loss(self._state.network, batch)
        loss.backward()
        self._state.optimizer.step()
        return loss.detach()

    def _take_distributed_step(self, rank_batches: list[Batch], item_count: int) -> Tensor:
        assert self._distributed_loss is not None
        group = self._process_group
        batch = rank_batches[group.rank] if group.rank < len(rank_batches) else None
        self._state.optimizer.zero_grad()
        # The shared random stream orders the batches. Dropout and sampling use one per rank.
        with fork_rng_with_seed(int(torch.randint(2**31, ())) + group.rank, group.device):
            loss = self._distributed_loss(batch) * (count_items(batch) / item_count if batch else 0)
            # DistributedDataParallel averages over ranks, regardless of their batch sizes.
            (loss * group.size).backward()
        self._state.optimizer.step()
        return group.all_reduce_sum(loss.detach())


class _LossModule(nn.Module):
    """A loss that depends on every parameter, so that no rank skips a gradient all-reduce."""

    def __init__(self, network: nn.Module, compute_loss: LossFunction) -> None:
        super().__init__()
        self.network, self.compute_loss = network, compute_loss

    def forward(self, batch: Batch | None) -> Tensor:
        zero = torch.stack([p.flatten()[:0].sum() for p in self.network.parameters()]).sum()
        try:
            return zero if batch is None else zero + self.compute_loss(self.network, batch)
        except FloatingPointError:
            return zero + math.nan
