"""A pool of CPU output buffers. A page fault costs several times as much as writing the page.

Large buffers come from NumPy, which requests huge pages, and are reused once no tensor needs them.
The pool polls weak references: Python discards a KeyboardInterrupt that arrives in a callback.
"""

import math
import threading
import weakref
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

MIN_POOLED_ENTRIES = 1 << 16
_MAX_POOL_BYTES = 1 << 30
_MAX_BUFFER_COUNT = 256
_ALIGNMENT = 64
_INDICES = torch.empty(0, dtype=torch.int32, device="cpu")
_NUMPY_DTYPES = {torch.uint8: np.uint8, torch.float32: np.float32, torch.float64: np.float64}


@dataclass(eq=False, slots=True)
class _PooledBuffer:
    memory: np.ndarray
    # A tensor's storage keeps this array alive for exactly as long as any tensor uses it.
    array: weakref.ref[np.ndarray]


# Least recently used first.
_pool: list[_PooledBuffer] = []
_lock = threading.Lock()


def release() -> None:
    """Free the buffers that are kept for reuse."""
    _pool.clear()


def round_up_to_power_of_two(count: int) -> int:
    """Return the size of a vector, or the capacity of a plan, for `count` entries."""
    return 1 << max(count - 1, 0).bit_length()


def allocate_like(like: Tensor, *shape: int) -> Tensor:
    """Return `like.new_empty(shape)` for a CPU tensor."""
    size = math.prod(shape) * like.element_size()
    # A locked pool is skipped, since in a forked process no thread would unlock it.
    if size < 4 * MIN_POOLED_ENTRIES or like.dtype not in _NUMPY_DTYPES or _lock.locked():
        return like.new_empty(*shape)
    with _lock:
        memory = _acquire_memory(size)
        array = np.ndarray(shape, _NUMPY_DTYPES[like.dtype], memory)
        if _reserve_capacity(memory.size):
            _pool.append(_PooledBuffer(memory, weakref.ref(array)))
    return torch.from_numpy(array)


def allocate_indices(count: int) -> Tensor:
    """Return `count` int32 entries outside the pool, since an index may outlive many steps."""
    if count < MIN_POOLED_ENTRIES:
        return _INDICES.new_empty(count)
    return torch.from_numpy(np.empty(count, np.int32))


def _acquire_memory(size: int) -> np.ndarray:
    for buffer in reversed(_pool):
        if buffer.array() is None and size <= buffer.memory.size <= size * 1.25:
            _pool.remove(buffer)
            return buffer.memory
    # The surplus lets points with a time column reuse the buffer of their coordinates.
    memory = np.empty(size + size // 32 + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :]


def _reserve_capacity(size: int) -> bool:
    """Evict unused buffers until `size` more bytes fit, and return whether they do."""
    if len(_pool) >= _MAX_BUFFER_COUNT:
        del _pool[0]
    excess = size + sum([buffer.memory.size for buffer in _pool]) - _MAX_POOL_BYTES
    for buffer in _pool.copy() if excess > 0 else ():
        if excess > 0 and buffer.array() is None:
            _pool.remove(buffer)
            excess -= buffer.memory.size
    return excess <= 0


def move_to_huge_pages(x: Tensor) -> Tensor:
    """Return `x`, copied if torch allocated it and random reads of it would miss the TLB."""
    if x.numel() < 64 * MIN_POOLED_ENTRIES or not x.untyped_storage().resizable():
        return x
    return allocate_like(x, *x.shape).copy_(x)
