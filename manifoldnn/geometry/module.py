"""What a module declares about the points that it takes and returns, and its input validation."""

import threading
from typing import Any, cast

import torch
from torch import Tensor

from manifoldnn.geometry.base import Geometry
from manifoldnn.geometry.euclidean import Euclidean
from manifoldnn.kernels.backend import can_read_values, can_synchronize, is_tracing
from manifoldnn.sparse import dense


class _ThreadState(threading.local):
    skip_depth = 0


_thread_state = _ThreadState()


class _Submodule:
    """Reads a registered submodule several times faster than `Module.__getattr__` does."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: torch.nn.Module | None, owner: type) -> Any:
        if module is None or self.name not in module._modules:
            raise AttributeError(self.name)
        return module._modules[self.name]


class GeometryModule(torch.nn.Module):
    """A module that takes points of `in_geometry` and returns points of `out_geometry`."""

    geometry = cast(Geometry, _Submodule())
    in_geometry = cast(Geometry, _Submodule())

    checks_points: bool = True
    """Whether to test the input's values as well as its width."""

    _has_checked_points = False

    def set_geometries(
        self, geometry: Geometry | None, in_geometry: Geometry | None = None
    ) -> None:
        """Set the geometries: Euclidean by default, and the same on both sides by default."""
        geometry = Euclidean() if geometry is None else geometry
        in_geometry = geometry if in_geometry is None else in_geometry
        for name, value in ("geometry", geometry), ("in_geometry", in_geometry):
            if not isinstance(value, Geometry):
                raise TypeError(f"{name} must be an object such as Lorentz(), but is {value!r}.")
        self.geometry, self.in_geometry = geometry, in_geometry
        self.checks_points = not in_geometry.unconstrained

    @property
    def out_geometry(self) -> Geometry:
        """The geometry of the output."""
        return self.geometry

    def reset_parameters(self) -> None:
        """Reset the submodules. Geometries may be shared, so a learned curvature is kept."""
        reset_modules(*self.children())

    def validate_input(self, x: Tensor, channels: int = -1) -> None:
        """Raise a ValueError unless `x` holds input points of this dimension (-1: of any)."""
        if channels > 0 and x.size(-1) != (columns := self.in_geometry.columns(channels)):
            raise ValueError(
                f"{type(self).__name__} expects {type(self.in_geometry).__name__} points with "
                f"{columns} columns, but x has {x.size(-1)}. "
                + self._format_advice(x.size(-1) == channels, x.size(-1) == channels + 1)
            )
        if not self.checks_points or is_tracing() or _thread_state.skip_depth:
            return
        # Where the test would synchronize a device, only the first input takes it.
        if can_read_values(x) or (not self._has_checked_points and can_synchronize(x)):
            try:
                self.in_geometry.check(dense(x))
            except ValueError as error:
                advice = (
                    f"{self._format_advice(True, True)} Apply activations, dropout and norms "
                    "through Map, add points with geometry.add, and join relations with "
                    "manifoldnn.nn.HeteroConv or to_hetero."
                    if dense(x).isfinite().all()
                    else "Look for NaN in the features, or lower the learning rate."
                )
                raise ValueError(
                    f"{type(self).__name__} got invalid input. {error} {advice}"
                ) from None
            self.__dict__["_has_checked_points"] = True

    @staticmethod
    def _format_advice(may_be_features: bool, may_be_points: bool) -> str:
        advice = ["If x holds plain features, pass in_geometry=Euclidean()."] * may_be_features
        advice += [
            "If x holds points of another geometry, pass that as in_geometry."
        ] * may_be_points
        return " ".join(advice) or "Check in_channels and in_geometry."

    def format_geometries(self) -> str:
        """The geometry keywords, as they would be written in the constructor."""
        if self.in_geometry.matches(self.geometry):
            return f"geometry={self.geometry}"
        return f"geometry={self.geometry}, in_geometry={self.in_geometry}"


class skip_input_validation:  # noqa: N801
    """Skip the tests of input values, while a model feeds its own layers."""

    def __enter__(self) -> None:
        # torch.compile cannot trace thread-local state, and traced code tests nothing.
        self.is_active = not is_tracing()
        if self.is_active:
            _thread_state.skip_depth += 1

    def __exit__(self, *_: object) -> None:
        if self.is_active:
            _thread_state.skip_depth -= 1


def reset_modules(*modules: torch.nn.Module) -> None:
    """Reset modules by `reset_parameters`, or else their children. Geometries are left alone."""
    for module in modules:
        if isinstance(module, Geometry):
            continue
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]
        else:
            reset_modules(*module.children())
