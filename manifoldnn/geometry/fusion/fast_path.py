"""Fast paths: methods that change the cost of an inherited definition, never its result."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import torch
from torch.nn.modules import module as torch_module

_LIBRARIES = ("manifoldnn", "torch", "torch_geometric")


def fast_path[F: Callable[..., Any]](*dependencies: str) -> Callable[[F], F]:
    """Mark a method as a faster form of the one that it overrides, which calls `dependencies`.

    In a subclass that overrides one of those, the inherited definition runs instead.
    """

    def decorate_method(method: F) -> F:
        key = method.__qualname__

        @wraps(method)
        def select_method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return self._fallbacks.get(key, method)(self, *args, **kwargs)

        select_method.__dict__["dependencies"] = dependencies
        return cast(F, select_method)

    return decorate_method


def is_overridden(cls: type, base: type, *names: str) -> bool:
    """Return whether `cls` resolves any of `names` differently from its base class `base`."""
    return any(getattr(cls, name) is not getattr(base, name) for name in names)


def find_fallbacks(cls: type) -> dict[str, Callable[..., Any]]:
    """Return the inherited definition of each fast path that is not valid for `cls`."""
    return {
        method.__qualname__: getattr(super(base, cls), name)  # type: ignore[arg-type]
        for base in cls.__mro__[1:]
        for name, method in vars(base).items()
        if is_overridden(cls, base, *getattr(method, "dependencies", ()))
    }


def has_hooks(module: torch.nn.Module) -> bool:
    """Return whether a hook, or a `forward` set on the instance, requires calling the module."""
    return bool(
        "forward" in module.__dict__
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_global_hooks()
    )


def has_global_hooks() -> bool:
    """Return whether a hook is registered for all modules."""
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_user_defined(definition: object) -> bool:
    """Return whether a class or a function is defined outside this library, torch and PyG."""
    return str(getattr(definition, "__module__", "")).partition(".")[0] not in _LIBRARIES


def is_relu(function: object) -> bool:
    """Return whether `function` is a ReLU that a fast path may apply by itself."""
    if isinstance(function, torch.nn.ReLU):
        return type(function).forward is torch.nn.ReLU.forward and not has_hooks(function)
    return function is torch.relu or function is torch.nn.functional.relu
