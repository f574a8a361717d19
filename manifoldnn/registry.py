"""Geometries and templates by name, and the plug-ins that add to them.

The command line lists the names without importing torch, so classes are imported on lookup.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import cached_property
from importlib import import_module, util
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.nn import Module

    from manifoldnn.geometry import Geometry


class UnknownNameError(KeyError, ValueError):
    """No class is registered under a name."""

    __str__ = ValueError.__str__  # KeyError would quote the message.


class Registry[T](MutableMapping[str, type[T]]):
    """Classes by name. Built-in and installed ones are imported on their first lookup.

    Args:
        kind: "geometry" or "conv".
        base: The class that every entry extends, as "module:name".
        group: The entry point group of installed packages.
        builtins: The library's classes by name, each as "module:name".
        unlisted: Further built-in classes, which iteration omits because they require arguments.
    """

    def __init__(
        self,
        kind: str,
        base: str,
        group: str,
        builtins: Mapping[str, str],
        unlisted: Mapping[str, str] | None = None,
    ) -> None:
        self.kind, self._group, self._unlisted = kind, group, unlisted or {}
        self._base = EntryPoint(kind, base, group)
        self._builtins = {**builtins, **self._unlisted}

    @cached_property
    def _entries(self) -> dict[str, type[T] | EntryPoint]:
        entries: dict[str, type[T] | EntryPoint] = {
            name: EntryPoint(name, target, self._group) for name, target in self._builtins.items()
        }
        for entry_point in entry_points(group=self._group):
            entries.setdefault(entry_point.name, entry_point)
        return entries

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in self._entries if name in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return name in self._entries and name not in self._unlisted

    def __getitem__(self, name: str) -> type[T]:
        return self.get_class(name)

    def __setitem__(self, name: str, cls: type[T]) -> None:
        self._validate_class(name, cls)
        self._entries[name] = cls

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __repr__(self) -> str:
        return f"Registry({self.kind!r}, names={list(self)})"

    def register[C: type](self, name: str) -> Callable[[C], C]:
        """Return a class decorator that adds its class under `name`."""
        if not isinstance(name, str):
            raise TypeError(f'name must be a string, as in @register_{self.kind}("name").')
        if not name.replace("-", "_").isidentifier() or name.lower() in ("auto", "none"):
            raise ValueError(
                f"name must be an identifier, optionally with hyphens, other than 'auto' and "
                f"'none', but is {name!r}."
            )

        def add_class(cls: C) -> C:
            self._validate_class(name, cls)
            existing = self._entries.get(name)
            if existing is not None and not _is_same_definition(existing, cls):
                definition = existing.value if isinstance(existing, EntryPoint) else existing
                raise ValueError(
                    f"The {self.kind} name {name!r} is already registered for {definition}. "
                    f"Choose another name for {cls.__qualname__}."
                )
            self._entries[name] = cls
            return cls

        return add_class

    def get_class(self, name: str, module: str | None = None) -> type[T]:
        """Return the class registered as `name`. `module` is only quoted in the error message."""
        if name not in self._entries:
            origin = f" (it was saved from the module {module!r})" if module else ""
            raise UnknownNameError(
                f"Unknown {self.kind} {name!r}. Choose one of {', '.join(self)}, or load the "
                f"plug-in that registers it{origin}: install its package, import it, or pass "
                "--plugin FILE.py|MODULE."
            )
        entry = self._entries[name]
        if not isinstance(entry, EntryPoint):
            return entry
        self[name] = cls = entry.load()
        return cls

    def get_name(self, cls: object) -> str | None:
        """Return the name of exactly this class, or None. A subclass does not inherit a name."""
        for name, entry in list(self._entries.items()):
            is_imported = not isinstance(entry, EntryPoint) or entry.module in sys.modules
            if is_imported and self[name] is cls:
                return name
        return None

    def _validate_class(self, name: str, cls: object) -> None:
        if not (isinstance(cls, type) and issubclass(cls, self._base.load())):
            raise TypeError(
                f"The {self.kind} {name!r} must be a subclass of {self._base.attr}, but is {cls!r}."
            )


def _is_same_definition(existing: type | EntryPoint, cls: type) -> bool:
    """Whether `cls` is the class that `existing` refers to, or a re-execution of its source."""
    if isinstance(existing, EntryPoint):
        is_in_package = f"{cls.__module__}.".startswith(f"{existing.module}.")
        return is_in_package and existing.attr == cls.__qualname__
    files = {
        getattr(sys.modules.get(c.__module__), "__file__", c.__module__) for c in (existing, cls)
    }
    return len(files) == 1 and existing.__qualname__ == cls.__qualname__


GEOMETRIES: Registry[Geometry] = Registry(
    "geometry",
    base="manifoldnn.geometry:Geometry",
    group="manifoldnn.geometries",
    builtins={
        "euclidean": "manifoldnn.geometry:Euclidean",
        "mixed": "manifoldnn.geometry:Mixed",
        "lorentz": "manifoldnn.geometry:Lorentz",
        "poincare": "manifoldnn.geometry:Poincare",
        "sphere": "manifoldnn.geometry:Sphere",
        "stereographic": "manifoldnn.geometry:Stereographic",
    },
    unlisted={
        "product": "manifoldnn.geometry:Product",
        "geoopt": "manifoldnn.geometry:GeooptGeometry",
    },
)
"""The geometry classes by name."""

CONVS: Registry[Module] = Registry(
    "conv",
    base="torch.nn:Module",
    group="manifoldnn.convs",
    builtins={
        "gcn": "manifoldnn.nn:GCNConv",
        "graph": "manifoldnn.nn:GraphConv",
        "gated": "manifoldnn.nn:ResGatedGraphConv",
        "gat": "manifoldnn.nn:GATConv",
        "gatv2": "manifoldnn.nn:GATv2Conv",
        "sage": "manifoldnn.nn:SAGEConv",
        "gin": "manifoldnn.nn:GINConv",
        "gine": "manifoldnn.nn:GINEConv",
    },
)
"""The template classes by name."""


def register_geometry[C: type](name: str) -> Callable[[C], C]:
    """Return a class decorator that names a geometry for tasks, commands and saved files.

    Raises:
        ValueError: If another class has this name.
    """
    return GEOMETRIES.register(name)


def register_conv[C: type](name: str) -> Callable[[C], C]:
    """Return a class decorator that names a template for `GNN`, tasks, commands and saved files.

    Raises:
        ValueError: If another class has this name.
    """
    return CONVS.register(name)


def load_plugin(plugin: str | os.PathLike[str]) -> ModuleType:
    """Import a `.py` file or a module by name, once, so that its classes register."""
    path = Path(plugin)
    if path.suffix == ".py":
        if not path.is_file():
            raise FileNotFoundError(f"The plug-in file {str(path)!r} does not exist.")
        return _import_file(path.resolve())
    name = os.fspath(plugin)
    message = (
        f"The plug-in {name!r} is not an importable module. Install its package, or pass the path "
        "of a .py file."
    )
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(message)
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The plug-in exists, and one of its own imports failed.
        raise ValueError(message) from None


def _import_file(path: Path) -> ModuleType:
    # As for a script, modules beside the file are importable, also in spawned worker processes.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = util.find_spec(path.stem) if path.stem.isidentifier() else None
    if spec and spec.origin and Path(spec.origin).resolve() == path:
        return import_module(path.stem)
    # The stem is not a module name, or belongs to another module, which must stay importable.
    name = f"{path.parent.name}/{path.name}"
    if getattr(sys.modules.get(name), "__file__", None) != str(path):
        spec = util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
