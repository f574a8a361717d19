"""The one module that selects a backend, from the device and from torch's tracing mode."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import TypeGuard

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from manifoldnn.kernels.csr import is_capturing
from manifoldnn.kernels.custom_ops import CustomOpBackend
from manifoldnn.kernels.reference import Backend

_BACKEND_CLASSES = {
    "torch": ("torch_backend", "TorchBackend"),
    "numba": ("numba_backend.backend", "NumbaBackend"),
    "triton": ("triton_backend.backend", "TritonBackend"),
}
_selected_name = os.environ.get("MANIFOLDNN_BACKEND") or None


@cache
def _load_backend(name: str) -> Backend:
    if name not in _BACKEND_CLASSES:
        raise ValueError(
            f"The backend must be one of {', '.join(_BACKEND_CLASSES)}, but use_backend or "
            f"MANIFOLDNN_BACKEND gave {name!r}."
        )
    module, class_name = _BACKEND_CLASSES[name]
    return getattr(import_module(f"manifoldnn.kernels.{module}"), class_name)()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Select the backend "torch", "numba" or "triton" within a `with` block, for all threads.

    The backend changes the cost of a layer, never its result beyond rounding. A tensor on a device
    that the backend does not serve keeps its default. `MANIFOLDNN_BACKEND` selects one for a whole
    process.
    """
    global _selected_name
    _load_backend(name)
    previous, _selected_name = _selected_name, name
    try:
        yield
    finally:
        _selected_name = previous


def _get_device_backend(x: Tensor) -> Backend:
    if _selected_name is not None and (backend := _load_backend(_selected_name)).supports_device(x):
        return backend
    return _load_backend("numba" if x.is_cpu else "torch")


def _uses_numba(x: Tensor) -> bool:
    # The compiler's CPU code for a row program is several times slower than the kernel.
    return x.is_cpu and _selected_name in (None, "numba")


_REFERENCE, _CUSTOM_OPS = Backend(), CustomOpBackend(_get_device_backend, _uses_numba)


def get_backend(x: Tensor) -> Backend:
    """Return the backend for an operation on `x`."""
    if not is_tracing():
        return _get_device_backend(x)
    return _CUSTOM_OPS if is_compiling() else _REFERENCE


def is_tracing() -> bool:
    """Return whether torch records or transforms operations, so that it must see all of them."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
        or (torch._C._len_torch_dispatch_stack() > 0 and get_proxy_mode() is not None)
    )


def is_compiling() -> bool:
    """Return whether `torch.compile` is tracing. Unlike an export, it may call our operators."""
    return (
        torch.compiler.is_compiling()
        and not torch.compiler.is_exporting()
        and not torch._C._are_functorch_transforms_active()
    )


def needs_plain_operations(x: Tensor) -> bool:
    """Return whether a transform or an export is active that knows only torch's own operators."""
    if is_tracing():
        return not is_compiling()
    # A batch of gradients, as in `jacobian(vectorize=True)`, has no storage of its own.
    return not torch._C._has_storage(x)


def needs_static_shapes() -> bool:
    """Return whether no shape may depend on a tensor's values."""
    return torch.compiler.is_compiling()


def can_read_values(x: Tensor) -> bool:
    """Return whether Python may branch on the values of `x` without a device synchronization."""
    return not is_tracing() and _get_device_backend(x).can_read_values


def can_synchronize(x: Tensor) -> bool:
    """Return whether Python may read the values of `x`, if need be by waiting for its device."""
    if is_tracing() or x.is_meta:
        return False
    return not (x.is_cuda and is_capturing())


def is_plain_tensor(x: Tensor | None) -> TypeGuard[Tensor]:
    """Return whether a replay can read `x` by its address."""
    is_plain = type(x) is Tensor or type(x) is torch.nn.Parameter
    return x is not None and is_plain and x.is_cpu and x.layout is torch.strided


def can_replay_tape(x: Tensor) -> bool:
    """Return whether the backend of `x` replays tapes, and no mode needs to see torch's calls."""
    return (
        not is_tracing()
        and _get_device_backend(x).replays_tapes
        and not torch._C._is_torch_function_mode_enabled()
        and not torch._C._len_torch_dispatch_stack()
        and not torch.is_autocast_enabled("cpu")
    )


def can_assert_without_sync(x: Tensor) -> bool:
    """Return whether `assert_all` can test the values of `x` without waiting for its device."""
    return is_compiling() or can_read_values(x)


def assert_all(condition: Tensor, message: str) -> None:
    """Raise a ValueError unless all of `condition` is true. Compiled code raises a RuntimeError."""
    if is_compiling():
        torch._assert_async(condition.all(), message)
    elif can_synchronize(condition) and not condition.all():
        raise ValueError(message)
