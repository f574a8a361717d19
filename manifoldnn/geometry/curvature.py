"""A fixed or learned curvature, and the base of the geometries that have one."""

import math
from typing import Any

import torch
from torch import Tensor

from manifoldnn.geometry.base import Geometry

_LOG_RANGE = math.log(1000)


class Curvature(torch.nn.Module):
    """A positive number. A learned one stays within a factor of 1000 of its initial value."""

    anchor: Tensor

    def __init__(self, c: float, learnable: bool) -> None:
        super().__init__()
        c = float(c)
        if not 0 < c < math.inf:
            raise ValueError(
                f"c must be positive and finite, but is {c}. It is the curvature's magnitude; "
                "the geometry gives the sign, and Euclidean() is the flat one."
            )
        self.learnable = learnable
        # An empty buffer that tracks the module's dtype and device.
        self.register_buffer("anchor", torch.empty(0), persistent=False)
        initial = torch.tensor(c, dtype=torch.float64)
        if learnable:
            self.register_buffer("initial", initial)
            self.drift = torch.nn.Parameter(torch.zeros(()))
        else:
            # Not a buffer, so that casting the module cannot round it.
            self.initial = initial

    def reset_parameters(self) -> None:
        if self.learnable:
            torch.nn.init.zeros_(self.drift)

    def forward(self) -> Tensor:
        if not self.learnable:
            return self.initial
        return self.initial * (_LOG_RANGE * (self.drift.double() / _LOG_RANGE).tanh()).exp()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self.learnable:
            destination[prefix + "initial"] = self.initial.clone()

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        # A state from PyG, or from version 0.1, has no fixed curvature.
        saved = None if self.learnable else state.pop(prefix + "initial", None)
        if saved is not None and not math.isclose(
            saved, self.initial, rel_tol=2 * torch.finfo(saved.dtype).eps
        ):
            error_messages = args[-1]
            error_messages.append(
                f"{prefix}initial: the weights were saved with c={float(saved):.6g}, but this "
                f"geometry has c={float(self.initial):.6g}. Construct it with the saved value."
            )
        super()._load_from_state_dict(state, prefix, *args)

    def get_rounded(self) -> Tensor:
        """The value in the module's dtype and on its device."""
        return self().to(self.anchor)


class Curved(Geometry):
    """A geometry of constant curvature.

    Args:
        c: The magnitude of the curvature, above zero.
        learnable: Whether to learn it. It then stays within a factor of 1000 of `c`.
    """

    def __init__(self, c: float = 1.0, learnable: bool = False) -> None:
        super().__init__()
        self.curvature = Curvature(c, learnable)

    @property
    def c(self) -> Tensor:
        """The magnitude of the curvature: a float64 scalar, with a gradient if it is learned."""
        return self._modules["curvature"].forward()  # type: ignore[union-attr]

    def extra_repr(self) -> str:
        return f"c={self.c.item():.6g}" + (", learnable=True" if self.curvature.learnable else "")
