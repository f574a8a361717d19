"""Replays a function of one constant argument as a CUDA graph, to remove its launch overhead."""

import io
import pickle
import random
import warnings
from collections.abc import Callable, Hashable
from types import FunctionType, ModuleType

import numpy as np
import torch
from torch import Tensor

from manifoldnn.kernels.device import get_memory_limit, supports_graph_capture

# A graph has a private memory pool, and gains nothing on a call that allocates this much.
_MAX_MEMORY_FRACTION = 0.25


class CapturedFunction[T]:
    """Calls `function(argument)`, through a CUDA graph from the third call with the same object.

    Every call runs the function's device work exactly once, so capture changes only the cost.
    Calls stay eager on other devices, and if the function synchronizes with the host, changes its
    `HostState`, or cannot be captured.

    Args:
        function: Returns one tensor. It may update tensors on the device in place.
        device: The device on which it runs.
    """

    def __init__(self, function: Callable[[T], Tensor], device: torch.device) -> None:
        self._function, self._device = function, device
        self.is_enabled = supports_graph_capture(device)
        self._stream = torch.cuda.Stream(device) if self.is_enabled else None
        self.reset()

    def reset(self) -> None:
        """Free the graph. Later calls capture a new one."""
        self._argument: T | None = None
        self._is_checked = False
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, argument: T) -> Tensor:
        if not self.is_enabled:
            return self._function(argument)
        if argument is not self._argument:
            # This call compiles the kernels, sorts the edges and creates the optimizer's state.
            self.reset()
            self._argument = argument
            return self._function(argument)
        with torch.cuda.device(self._device):
            if not self._is_checked:
                return self._call_and_check(argument)
            self._captured = self._captured or self._capture_graph(argument)
            if self._captured is None:
                self.is_enabled = False
                return self._function(argument)
            graph, output = self._captured
            graph.replay()
            return output.clone()

    def _call_and_check(self, argument: T) -> Tensor:
        """Make an eager call on the capture's stream. Disable capture if a replay would differ."""
        assert self._stream is not None
        host_state, initial_byte_count = HostState(self._function), _count_allocated_bytes()
        debug_mode, current_stream = torch.cuda.get_sync_debug_mode(), torch.cuda.current_stream()
        self._stream.wait_stream(current_stream)
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            torch.cuda.stream(self._stream),
        ):
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self._function(argument)
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
                current_stream.wait_stream(self._stream)
        byte_count = _count_allocated_bytes() - initial_byte_count
        self._is_checked = True
        self.is_enabled = (
            not any("called a synchronizing" in str(warning.message) for warning in caught)
            and byte_count < _MAX_MEMORY_FRACTION * get_memory_limit(self._device)
            and host_state.is_unchanged()
        )
        return output

    def _capture_graph(self, argument: T) -> tuple[torch.cuda.CUDAGraph, Tensor] | None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            try:
                with torch.cuda.graph(
                    graph, stream=self._stream, capture_error_mode="thread_local"
                ):
                    return graph, self._function(argument)
            except RuntimeError:
                # The generator stays in capture mode until a capture ends without an error.
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin()
                torch.zeros(1, device=self._device)
                graph.capture_end()
                return None


def _count_allocated_bytes() -> int:
    """Return the total size of all allocations so far on the current device, freed or not."""
    return torch.cuda.memory_stats().get("allocated_bytes.all.allocated", 0)


class HostState:
    """A snapshot of the state that a call of `function` may change, but a replay would not.

    That is the CPU's random generators, and every object that a bound method or a `partial`
    refers to: a layer's step counter, a list that it appends to, or a tensor that it replaces.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        # While these objects are alive, no other can get their id.
        self._objects: list[object] = []
        self._snapshot = self._serialize_state()

    def is_unchanged(self) -> bool:
        """Return whether the state still equals the snapshot. False if it cannot be pickled."""
        return self._snapshot is not None and self._snapshot == self._serialize_state()

    def _serialize_state(self) -> bytes | None:
        pickler = pickle.Pickler(buffer := io.BytesIO())
        pickler.persistent_id = self._get_identity  # type: ignore[method-assign, assignment]
        generators = torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()
        try:
            pickler.dump((self._function, generators))
        except Exception:  # A user's `__reduce__` may raise any type.
            return None
        return buffer.getvalue()

    def _get_identity(self, value: object) -> Hashable:
        """Return the key of an object that is compared by identity, or None to pickle it."""
        if not isinstance(value, Tensor | type | FunctionType | ModuleType | CapturedFunction):
            return None
        self._objects.append(value)
        return id(value), _get_host_version(value) if isinstance(value, Tensor) else None


def _get_host_version(x: Tensor) -> int | None:
    """Return the count of in-place edits of a CPU tensor, which a replay would not repeat."""
    return x._version if x.is_cpu and not x.is_inference() else None
