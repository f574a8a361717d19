"""Interleaved timing, peak memory, and Markdown tables."""

import ctypes
import gc
import math
import re
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from manifoldnn.kernels import memory


@dataclass
class Timing:
    """A median in milliseconds, and half the interquartile range as a fraction of it."""

    ms: float
    spread: float

    def __str__(self):
        digits = max(0, 2 - math.floor(math.log10(self.ms)))
        return f"{self.ms:.{digits}f} ±{self.spread:.0%}"


def _time_call(workload, device):
    start = time.perf_counter()
    workload()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def time_workloads(workloads, device, seconds=0.4, rounds=5):
    """Time the workloads round-robin, so that load on the machine affects all of them equally."""
    call_counts = {}
    for name, workload in workloads.items():
        workload()
        call_counts[name] = min(max(round(seconds / rounds / _time_call(workload, device)), 1), 50)
    samples = {name: [] for name in workloads}
    for _ in range(rounds):
        for name, workload in workloads.items():
            # The first call after another workload finds cold caches, unlike steady training.
            if not samples[name] or samples[name][-1] < 2:
                workload()
            samples[name] += [_time_call(workload, device) for _ in range(call_counts[name])]
    timings = {}
    for name, times in samples.items():
        low, median, high = statistics.quantiles(times, n=4, method="inclusive")
        timings[name] = Timing(1e3 * median, (high - low) / 2 / median)
    return timings


def measure_peak_megabytes(workload, device):
    """The most memory that a call adds. On the CPU this needs Linux, and is NaN elsewhere."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        workload()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    if sys.platform != "linux":
        return math.nan

    def read_peak_kilobytes():
        return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    memory.release()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = read_peak_kilobytes()
    workload()
    return (read_peak_kilobytes() - before) * 1024 / 1e6


def print_header(*columns):
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
