"""A snapshot of everything that a module's `forward` can read of the module."""

import inspect
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from manifoldnn.geometry.fusion.fast_path import is_user_defined

# What a subclass of a geometry may define besides formulas, since no tape depends on it.
_UNREPLAYED_METHODS = {"__init__", "__annotate_func__", "extra_repr", "reset_parameters"}
_UNREPLAYED_METHODS |= {"contains", "dist", "to_hyperboloid", "manifold"}


class ModuleState:
    """The attributes of a module and of its submodules, apart from the content of their tensors.

    `may_run_user_code` must be false for the module.
    """

    def __init__(self, root: torch.nn.Module) -> None:
        self._attributes = [vars(module) for module in root.modules()]
        self._copies = [
            {name: _copy_attribute(name, value) for name, value in entries.items()}
            for entries in self._attributes
        ]
        self._hook_dicts = [
            v for entries in self._attributes for k, v in entries.items() if _is_hook_dict(k)
        ]
        self._tensor_slots: list[tuple[dict[str, Any], str]] = []
        for entries in self._attributes:
            for tensors in entries["_parameters"], entries["_buffers"]:
                self._tensor_slots += [(tensors, name) for name in tensors]
            self._tensor_slots += [(entries, k) for k, v in entries.items() if torch.is_tensor(v)]

    def get_tensors(self) -> list[Tensor | None] | None:
        """Return the current tensors, in a fixed order, or None if anything else has changed."""
        try:
            if self._attributes == self._copies and not any(self._hook_dicts):
                return [entries[name] for entries, name in self._tensor_slots]
        except KeyError, RuntimeError, ValueError:
            pass  # A parameter was removed, or an array replaced, whose `==` has no truth value.
        return None


def may_run_user_code(root: torch.nn.Module) -> bool:
    """Return whether calling a module may run a hook, or a function or a method of the user's."""
    if not all(map(_is_library_class, map(type, root.modules()))):
        return True
    return any(
        not inspect.isbuiltin(value) if callable(value) else _is_hook_dict(name) and value
        for module in root.modules()
        for name, value in vars(module).items()
    )


def _copy_attribute(name: str, value: Any) -> Any:
    return value.copy() if name == "_modules" or isinstance(value, list) else value


def _is_hook_dict(name: str) -> bool:
    return name.endswith("_hooks") and "state_dict" not in name


@lru_cache
def _is_library_class(cls: type) -> bool:
    """Return whether a class is a plain module of the libraries, or adds only formulas to one."""
    if cls.__module__.partition(".")[0] == "torch":
        return cls.__module__.startswith("torch.nn.modules.")
    if cls.__module__ in ("builtins", "abc") or not is_user_defined(cls):
        return True
    methods = [k for k, v in vars(cls).items() if callable(v) or hasattr(v, "__get__")]
    has_only_formulas = all(k.endswith("_formula") or k in _UNREPLAYED_METHODS for k in methods)
    return has_only_formulas and all(map(_is_library_class, cls.__bases__))
