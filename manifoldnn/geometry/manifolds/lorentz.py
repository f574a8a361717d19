"""The manifold of `Lorentz` and `Mixed`."""

import geoopt
import torch
from torch import Tensor

from manifoldnn.geometry.manifolds.adapter import (
    CheckResult,
    ManifoldAdapter,
    along_dim,
    check_all,
    reduce_dim,
)
from manifoldnn.geometry.math import lorentz
from manifoldnn.geometry.math.common import compute_squared_norms, safe_sqrt
from manifoldnn.kernels.backend import assert_all


class LorentzManifold(ManifoldAdapter, geoopt.Lorentz):
    """geoopt's `Lorentz`, whose k is 1/c. Only space parts are read, so zeros are the origin."""

    random = geoopt.Lorentz.random_normal

    @property
    def k(self) -> Tensor:
        return 1 / self.geometry.curvature.get_rounded()

    def _compute_inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return lorentz.inner(x, u, v, self.geometry.c)

    @reduce_dim
    def norm(self, x: Tensor | None = None, u: Tensor | None = None) -> Tensor:
        """Accept both `Manifold.norm(x, u)` and the `norm(u)` of `geoopt.Lorentz`."""
        if x is not None and u is not None:
            return safe_sqrt(self.inner(x, u))
        (u,) = (vector for vector in (x, u) if vector is not None)
        squared_time = u[..., 0].double().square()
        square = compute_squared_norms(u[..., 1:].double())[..., 0] - squared_time
        assert_all(
            ~(torch.finfo(u.dtype).eps * squared_time > 0.01 * square.abs()),
            f"This far from the origin, u in {u.dtype} does not determine its norm to 1%. "
            "Pass its base point too: norm(x, u).",
        )
        return safe_sqrt(square).to(u.dtype)

    @along_dim
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return lorentz.expmap(x, u, self.geometry.c)

    @along_dim
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return lorentz.logmap(x, y, self.geometry.c)

    @along_dim
    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return lorentz.transp(x, y, v, self.geometry.c)

    @along_dim
    def projx(self, x: Tensor) -> Tensor:
        return lorentz.recompute_time(x, self.geometry.c)

    @along_dim
    def proju(self, x: Tensor, u: Tensor | None = None, v: Tensor | None = None) -> Tensor:
        """`Manifold` names the vector u, and `geoopt.Lorentz` names it v."""
        (vector,) = (vector for vector in (u, v) if vector is not None)
        return lorentz.proju(x, vector, self.geometry.c)

    @along_dim
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return lorentz.egrad2rgrad(x, u, self.geometry.c)

    @along_dim
    def geodesic_unit(self, t: Tensor, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, t * u)

    @along_dim
    def expmap0(self, u: Tensor) -> Tensor:
        return self.geometry.exp0(u[..., 1:])

    @along_dim
    def logmap0(self, y: Tensor) -> Tensor:
        return lorentz.pad_time(self.geometry.log0(y))

    @along_dim
    def logmap0back(self, x: Tensor) -> Tensor:
        return self.logmap(x, torch.zeros_like(x))

    @reduce_dim
    def dist0(self, x: Tensor) -> Tensor:
        return self.dist(torch.zeros_like(x), x)

    @along_dim
    def transp0(self, y: Tensor, u: Tensor) -> Tensor:
        return self.transp(torch.zeros_like(y), y, u)

    @along_dim
    def transp0back(self, x: Tensor, u: Tensor) -> Tensor:
        return self.transp(x, torch.zeros_like(x), u)

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5, dim: int = -1
    ) -> CheckResult:
        x, u = x.movedim(dim, -1), u.movedim(dim, -1)
        normal, magnitude = lorentz.compute_normal_part(x, u, self.geometry.c)
        return check_all(normal.abs() <= atol + rtol * magnitude, "<x, u> must be zero")
