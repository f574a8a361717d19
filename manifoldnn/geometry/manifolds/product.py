"""The manifold of `Product`."""

from functools import reduce
from typing import Any

import geoopt
import torch
from torch import Tensor

from manifoldnn.geometry.manifolds.adapter import CheckResult, ManifoldAdapter, along_dim


class ProductManifold(ManifoldAdapter):
    """The product of the factors' manifolds. Unlike geoopt's, it accepts any dimension."""

    name = "Product"
    reversible = False

    def _call_factors(self, method: str, *tensors: Tensor, **options: object) -> list[Any]:
        parts = zip(self.geometry.factors, *map(self.geometry.pieces, tensors), strict=True)
        return [getattr(factor.manifold, method)(*part, **options) for factor, *part in parts]

    def _concatenate_factors(self, method: str, *tensors: Tensor) -> Tensor:
        return torch.cat(self._call_factors(method, *torch.broadcast_tensors(*tensors)), -1)

    def _compute_inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return reduce(torch.add, self._call_factors("inner", x, u, v, keepdim=True))

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        x, u, v = torch.broadcast_tensors(x, u, u if v is None else v)
        parts = zip(
            self._call_factors("component_inner", x, u, v), self.unpack_tensor(x), strict=True
        )
        return torch.cat([inner.expand_as(point) for inner, point in parts], -1)

    @along_dim
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._concatenate_factors("expmap", x, u)

    @along_dim
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self._concatenate_factors("logmap", x, y)

    @along_dim
    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self._concatenate_factors("transp", x, y, v)

    @along_dim
    def projx(self, x: Tensor) -> Tensor:
        return self._concatenate_factors("projx", x)

    @along_dim
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._concatenate_factors("proju", x, u)

    @along_dim
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self._concatenate_factors("egrad2rgrad", x, u)

    def random(self, *size: Any, dtype: Any = None, device: Any = None) -> Tensor:
        origins = self.unpack_tensor(self.origin(*size, dtype=dtype, device=device))
        parts = zip(self.geometry.factors, origins, strict=True)
        points = [f.exp0(torch.randn_like(f.log0(origin))) for f, origin in parts]
        return geoopt.ManifoldTensor(self.pack_point(*points), manifold=self)

    def unpack_tensor(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return self.geometry.pieces(tensor)

    def pack_point(self, *tensors: Tensor) -> Tensor:
        return torch.cat(tensors, -1)

    def _check_point_on_manifold(self, x: Tensor, **tolerances: Any) -> CheckResult:
        results = self._call_factors("_check_point_on_manifold", x, **tolerances)
        return min(results, key=lambda result: result[0])

    def _check_vector_on_tangent(self, x: Tensor, u: Tensor, **tolerances: Any) -> CheckResult:
        results = self._call_factors("_check_vector_on_tangent", x, u, **tolerances)
        return min(results, key=lambda result: result[0])
