"""Data-parallel training of one model in several processes, through `torch.distributed`."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor, nn
from torch import distributed as dist

from manifoldnn.kernels.device import set_current_device
from manifoldnn.tasks.storage.model_file import to_byte_tensor

_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class ProcessGroup:
    """The processes of a run, as seen from one of them. The default is a single process.

    All ranks must call the collective methods in the same order.

    Attributes:
        rank: This process's rank.
        size: The number of processes.
        device: This process's device.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the process that reads and writes files and prints."""
        return self.rank == 0

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Returns the sum of all ranks' equally shaped tensors, on the CPU."""
        if self.size > 1:
            values = values.to(self.device, copy=True)
            dist.all_reduce(values)
        return values.cpu()

    def all_reduce_any(self, flag: bool) -> bool:
        """Returns whether `flag` is true on any rank."""
        return bool(self.all_reduce_sum(torch.tensor([int(flag)]))) if self.size > 1 else flag

    def all_ranks_equal(self, content: bytes) -> bool:
        """Returns whether all ranks passed the same bytes."""
        return not self.all_reduce_any(self.broadcast_bytes(content) != content)

    def broadcast_bytes(self, content: bytes) -> bytes:
        """Returns rank 0's bytes. Unlike torch's object collectives, it unpickles nothing."""
        if self.size == 1:
            return content
        length = int(self.all_reduce_sum(torch.tensor([len(content) * self.is_rank_zero])))
        if not length:
            return b""
        buffer = to_byte_tensor(content if self.is_rank_zero else bytes(length)).to(self.device)
        dist.broadcast(buffer, 0)
        return buffer.cpu().numpy().tobytes()

    def broadcast_buffers(self, module: nn.Module) -> None:
        """Copies rank 0's buffers, such as batch norm statistics, to all ranks."""
        for buffer in module.buffers() if self.size > 1 else ():
            if buffer.numel():
                dist.broadcast(buffer, 0)

    def call_on_rank_zero(self, function: Callable[[], None]) -> None:
        """Calls `function` on rank 0 while the other ranks wait. If it raises, all ranks raise."""
        try:
            if self.is_rank_zero:
                function()
        except Exception as error:
            self.broadcast_bytes(f"Rank 0 failed: {error}".encode(errors="replace"))
            raise
        if message := self.broadcast_bytes(b""):
            raise RuntimeError(message.decode())


SINGLE_PROCESS = ProcessGroup()


def get_rank_and_world_size() -> tuple[int, int]:
    """Returns this process's rank and the number of processes, from torch or the environment."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


@contextmanager
def init_process_group(device: torch.device, enabled: bool = True) -> Iterator[ProcessGroup]:
    """Connects the launched processes inside the block: with gloo on CPUs, and NCCL on GPUs.

    An existing default group is used and left open. `"cuda"` means the local rank's GPU.
    """
    rank, size = get_rank_and_world_size()
    if size == 1 or not enabled:
        yield ProcessGroup(device=device)
        return
    local_rank = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None
    device = set_current_device(device, local_rank)
    owns_group = not dist.is_initialized()
    if owns_group:
        store = _connect_to_store()
        store = dist.PrefixStore(_negotiate_key_prefix(store, rank, size), store)
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    try:
        yield ProcessGroup(rank, size, device)
    finally:
        if owns_group:
            dist.destroy_process_group()


@cache
def _connect_to_store() -> dist.Store:
    # Cached, because rank 0 may host the store, which must outlive each process group.
    return dist.PrefixStore("manifoldnn", next(dist.rendezvous("env://"))[0])


def _negotiate_key_prefix(store: dist.Store, rank: int, size: int) -> str:
    """Returns a prefix that is equal on all ranks and that no earlier process group has used.

    torchrun's store keeps the addresses of earlier groups, also across restarts, and its restart
    count can differ between agents. So each rank requests the prefix from rank 0 with a new nonce.
    """
    nonce = uuid.uuid4().hex
    if rank > 0:
        store.set(f"request/{rank}", nonce)
        prefix = store.get(f"reply/{nonce}").decode()
        store.set(f"{prefix}/joined/{rank}", "1")
        return prefix
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    for other_rank in range(1, size):
        while not store.check([f"{nonce}/joined/{other_rank}"]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"Rank {other_rank} did not join the process group.")
            if store.check([f"request/{other_rank}"]):
                store.set(f"reply/{store.get(f'request/{other_rank}').decode()}", nonce)
            time.sleep(_POLL_SECONDS)
    return nonce
