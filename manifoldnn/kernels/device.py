"""What training needs to know of a device: its availability, random state and memory."""

import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor, nn

if sys.platform != "win32":
    import resource


def get_device(network: nn.Module) -> torch.device:
    """Return the device of the network's first parameter."""
    return next(network.parameters()).device


def is_available(device: torch.device) -> bool:
    """Return whether this machine has `device`."""
    if device.type == "cpu":
        return True
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    has_type = accelerator is not None and accelerator.type == device.type
    return has_type and (device.index or 0) < torch.accelerator.device_count()


def set_current_device(device: torch.device, default_index: int | None) -> torch.device:
    """Make an accelerator the current one, and return it with its index."""
    if device.type == "cpu":
        return device
    if (index := default_index if device.index is None else device.index) is not None:
        torch.accelerator.set_device_index(index)
    return torch.device(device.type, torch.accelerator.current_device_index())


def supports_graph_capture(device: torch.device) -> bool:
    """Return whether the work on `device` can be recorded and replayed as a CUDA graph."""
    return device.type == "cuda"


def get_rng_states(device: torch.device) -> dict[str, Tensor]:
    """Return the random state of the CPU as `"now"` and of an accelerator as `"gpu"`.

    The keys are part of the checkpoint format.
    """
    states = {"now": torch.get_rng_state()}
    if device.type != "cpu":
        states["gpu"] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_rng_states(states: Mapping[str, Tensor], device: torch.device) -> None:
    """Restore the states that `get_rng_states` returned."""
    torch.set_rng_state(states["now"])
    if device.type != "cpu" and "gpu" in states:
        torch.get_device_module(device).set_rng_state(states["gpu"], device)


@contextmanager
def fork_rng_with_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch inside the block, and restore the caller's random state after it."""
    seed, previous_states = int(seed), get_rng_states(device)  # torch rejects NumPy integers.
    # `torch.manual_seed` would also seed the other GPUs, whose states are not restored.
    states = {"now": torch.Generator().manual_seed(seed).get_state()}
    if device.type != "cpu":
        states["gpu"] = torch.Generator(device).manual_seed(seed).get_state()
    try:
        set_rng_states(states, device)
        yield
    finally:
        set_rng_states(previous_states, device)


def get_memory_limit(device: torch.device) -> float:
    """Return the total bytes of the device, container or address space; infinity if unknown."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [math.inf]
    if sys.platform != "win32":
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for path in _get_cgroup_limit_paths():
        with suppress(ValueError, OSError):
            limits.append(int(path.read_text()))
    return min(limit for limit in limits if limit > 0)


def _get_cgroup_limit_paths() -> list[Path]:
    """Return the memory limit files of this process's cgroup and its ancestors, v1 and v2."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    paths = []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers in ("", "memory"):
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"
            group_path = Path(group.lstrip("/"))
            for directory in (group_path, *group_path.parents):
                paths.append(Path("/sys/fs/cgroup", controllers, directory, file_name))
    return paths
