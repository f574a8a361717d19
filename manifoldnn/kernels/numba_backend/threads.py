"""Runs the parts of a compiled loop on torch's threads.

Part i always runs on thread i, as in torch's own loops, so a row stays in one core's cache from
one operation to the next.
"""

import ctypes
import os
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import torch

type EntryPoint = Callable[[bytes], None]
"""A C function of a frame: a header, then one 64-bit word per argument of the loop."""

FRAME_HEADER_WORDS = 5
"""A part; the part count; zeros, or to take the parts from OpenMP instead, the addresses of
`omp_get_thread_num` and `omp_get_num_threads`; and whether to flush subnormal numbers to zero."""

_HEADER = struct.Struct(f"{FRAME_HEADER_WORDS}q")
# Below this many touched numbers, waking a second thread costs more than it saves.
_MIN_PARALLEL_WORK = 20_000
_PROCESS_ID = os.getpid()


class _OpenMp(NamedTuple):
    run_parallel: Callable[[EntryPoint, bytes, int, int], None]
    query_addresses: list[int | None]


def get_part_count(work: int) -> int:
    """Return the number of parts in which to run a loop that touches `work` numbers."""
    return torch.get_num_threads() if work >= _MIN_PARALLEL_WORK else 1


def run_parts(entry_point: EntryPoint, part_count: int, arguments: bytes) -> None:
    """Run all parts of a loop, and wait for them."""
    # A saturated softmax has subnormal gradients, which make x86 arithmetic several times slower.
    flushes = torch._C._current_graph_task_id() >= 0
    if part_count == 1:
        entry_point(_HEADER.pack(0, 1, 0, 0, flushes) + arguments)
        return
    # No pool of threads survives a fork.
    is_forked = os.getpid() != _PROCESS_ID
    if not is_forked and (openmp := _load_openmp()):
        header = _HEADER.pack(0, part_count, *openmp.query_addresses, flushes)
        # GNU OpenMP would end the threads that a smaller team leaves out.
        openmp.run_parallel(entry_point, header + arguments, torch.get_num_threads(), 0)
        return
    frames = [
        _HEADER.pack(part, part_count, 0, 0, flushes) + arguments for part in range(part_count)
    ]
    futures = [] if is_forked else [_get_executor().submit(entry_point, f) for f in frames[1:]]
    try:
        for frame in frames[: part_count - len(futures)]:
            entry_point(frame)
    finally:
        # The caller's tensors must outlive every thread that writes them, also after Ctrl-C.
        for future in futures:
            future.result()


@cache
def _load_openmp() -> _OpenMp | None:
    """Return torch's own OpenMP runtime, if it has one.

    numba's thread pool would compete with torch's for the cores, and may load a second runtime.
    """
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel"):
        return None
    queries = library.omp_get_thread_num, library.omp_get_num_threads
    return _OpenMp(library.GOMP_parallel, [ctypes.cast(f, ctypes.c_void_p).value for f in queries])


@cache
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor()
