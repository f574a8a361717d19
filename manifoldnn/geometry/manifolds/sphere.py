"""The manifold of `Sphere`."""

from typing import Any

import geoopt
from torch import Tensor

from manifoldnn.geometry.manifolds.adapter import ManifoldAdapter, along_dim
from manifoldnn.geometry.math import sphere
from manifoldnn.geometry.math.common import compute_dots, compute_squared_norms


class SphereManifold(ManifoldAdapter, geoopt.Sphere):
    """geoopt's `Sphere`, with radius 1/sqrt(c) and true parallel transport."""

    projector = None

    @along_dim
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return sphere.expmap(x, u, self.geometry.c)

    @along_dim
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return sphere.logmap(x, y, self.geometry.c)

    @along_dim
    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return sphere.transp(x, y, v)

    @along_dim
    def projx(self, x: Tensor) -> Tensor:
        return sphere.projx(x, self.geometry.c)

    @along_dim
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u - compute_dots(x, u) / compute_squared_norms(x) * x

    egrad2rgrad = proju

    def random_uniform(self, *size: Any, dtype: Any = None, device: Any = None) -> Tensor:
        return super().random_uniform(
            *size, dtype=dtype or self.dtype, device=device or self.device
        )

    random = random_uniform
