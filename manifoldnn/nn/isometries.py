"""Lorentz transformations as layers. Every value of their parameters gives an exact isometry."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from manifoldnn.geometry import Geometry, Lorentz
from manifoldnn.geometry.hyperboloid import Hyperboloid
from manifoldnn.geometry.module import GeometryModule


class _Transformation(GeometryModule, ABC):
    geometry: Hyperboloid

    def __init__(self, channels: int, geometry: Geometry | None, *shape: int) -> None:
        super().__init__()
        self.set_geometries(Lorentz() if geometry is None else geometry)
        if not hasattr(self.geometry, "to_float64"):
            raise ValueError(
                f"{type(self).__name__} acts on the hyperboloid, so it requires Lorentz or Mixed "
                f"points, not those of {self.geometry}."
            )
        self.channels = channels
        self.weight = torch.nn.Parameter(torch.zeros(shape))

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.weight)

    @abstractmethod
    def compute_matrix(self) -> Tensor:
        """Return the float64 `[k + 1, k + 1]` Lorentz matrix."""

    def forward(self, x: Tensor) -> Tensor:
        """Map points `[..., k + 1]` to their images."""
        self.validate_input(x, self.channels)
        return (self.geometry.to_float64(x) @ self.compute_matrix().T).to(x.dtype)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.channels}, {self.format_geometries()})"


class LorentzRotation(_Transformation):
    """A learned rotation of space, exp(W - Wᵀ), which starts as the identity.

    Args:
        channels: The dimension k.
        geometry: `Lorentz` (default) or `Mixed`.
    """

    def __init__(self, channels: int, geometry: Geometry | None = None) -> None:
        super().__init__(channels, geometry, channels, channels)

    def compute_matrix(self) -> Tensor:
        weight = self.weight.double()
        return torch.block_diag(weight.new_ones(1, 1), torch.linalg.matrix_exp(weight - weight.T))


class LorentzBoost(_Transformation):
    """A learned boost, which starts as the identity. Its weight is γv, so that |v| stays below 1.

    Args:
        channels: The dimension k.
        geometry: `Lorentz` (default) or `Mixed`.
    """

    def __init__(self, channels: int, geometry: Geometry | None = None) -> None:
        super().__init__(channels, geometry, channels)

    def compute_matrix(self) -> Tensor:
        momentum = self.weight.double()
        gamma = (1 + momentum @ momentum).sqrt()
        identity = torch.eye(self.channels, device=momentum.device)
        space_block = identity + momentum.outer(momentum) / (1 + gamma)
        time_row = torch.cat([gamma[None], -momentum])
        return torch.cat([time_row[None], torch.cat([-momentum[:, None], space_block], 1)])
