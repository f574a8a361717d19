"""Evaluates a network on labeled batches, in one process or sharded across several."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from manifoldnn.geometry.module import skip_input_validation
from manifoldnn.tasks.definitions.batch import Batch
from manifoldnn.tasks.definitions.network import Network
from manifoldnn.tasks.metrics import Predictions
from manifoldnn.tasks.prediction import check_finite
from manifoldnn.tasks.training.distributed import SINGLE_PROCESS, ProcessGroup


@torch.no_grad()
def evaluate(
    network: nn.Module, batches: Iterable[Batch], process_group: ProcessGroup = SINGLE_PROCESS
) -> Predictions:
    """Runs `network` in evaluation mode on labeled batches.

    Args:
        network: Maps a `Batch` to logits.
        batches: Batches with targets, such as `task.batches("test")`.
        process_group: The processes that share the work. All of them return the same result.

    Raises:
        FloatingPointError: If an output is NaN or infinite.
    """
    set_training_mode(network, False)
    targets, logits, query_scores = [], [], None
    for batch in batches:
        assert batch.target is not None
        targets.append(batch.target.cpu())
        with skip_validation_in_task_network(network):
            logits.append(check_finite(_gather_logits(network, batch, process_group).cpu()))
        if hasattr(batch, "compute_query_scores"):
            query_scores = batch.compute_query_scores(network)
    wrap = network.target.wrap_outputs if isinstance(network, Network) else Predictions
    predictions = wrap(torch.cat(targets).numpy(), torch.cat(logits).numpy())
    return predictions if query_scores is None else replace(predictions, query_scores=query_scores)


def set_training_mode(network: nn.Module, is_training: bool) -> None:
    """Like `network.train(is_training)`, which visits a shared geometry once per reference."""
    modules = list(network.modules())
    if any(type(module).train is not nn.Module.train for module in modules):
        network.train(is_training)
        return
    for module in modules:
        # `Module.__setattr__` would first search the parameters, buffers and submodules.
        vars(module)["training"] = is_training


def skip_validation_in_task_network(network: nn.Module) -> AbstractContextManager[None]:
    """Skips the layers' input checks in a task's own network, but not in a user's module.

    They synchronize with the device, and would report a diverged run as invalid input.
    """
    return skip_input_validation() if isinstance(network, Network) else nullcontext()


def count_items(batch: Batch) -> int:
    """Returns the number of labeled items in a batch."""
    assert batch.target is not None
    return len(batch.target)


def _gather_logits(network: nn.Module, batch: Batch, process_group: ProcessGroup) -> Tensor:
    """Returns identical logits on all ranks, so that they all stop in the same epoch."""
    if process_group.size == 1:
        return batch.logits(network)
    shards, rank = batch.shares(process_group.size), process_group.rank
    shard_logits, has_failed = torch.empty(0, 0), False
    try:
        if rank < len(shards):
            shard_logits = shards[rank].logits(network)
    except FloatingPointError:
        has_failed = True
    status = torch.tensor([has_failed, shard_logits.size(1) * process_group.is_rank_zero])
    failure_count, column_count = process_group.all_reduce_sum(status).tolist()
    if failure_count:
        raise FloatingPointError(f"The network overflowed on {failure_count} rank(s).")
    logits = torch.zeros(count_items(batch), column_count)
    if len(shard_logits):
        start = sum(map(count_items, shards[:rank]))
        logits[start : start + len(shard_logits)] = shard_logits
    return process_group.all_reduce_sum(logits)
