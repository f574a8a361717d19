"""Classification heads: points `[N, columns]` to logits `[N, classes]`."""

import torch
from torch import Tensor
from torch.nn import Parameter, init

from manifoldnn.geometry import Euclidean, Geometry
from manifoldnn.geometry.module import GeometryModule
from manifoldnn.sparse.features import apply_linear


class Readout(GeometryModule):
    """Points as logits, with no parameters: their coordinates, or the sphere's last k columns.

    Args:
        geometry: The points' geometry. Default: Euclidean.
    """

    takes_graph = False

    def __init__(self, geometry: Geometry | None = None) -> None:
        super().__init__()
        self.set_geometries(geometry)

    @property
    def out_geometry(self) -> Geometry:
        return Euclidean()

    def forward(self, x: Tensor) -> Tensor:
        """Map points `[N, columns]` of dimension k to logits `[N, k]`."""
        self.validate_input(x)
        return self.geometry.readout(x).contiguous()

    def __repr__(self) -> str:
        return f"Readout({self.format_geometries()})"


class _Head(Readout):
    requires_hyperbolic = False

    def __init__(self, channels: int, classes: int, geometry: Geometry | None = None) -> None:
        super().__init__(geometry)
        if self.requires_hyperbolic and not self.geometry.hyperbolic:
            raise ValueError(
                f"{type(self).__name__} has no meaning in {self.geometry}: it requires a "
                "hyperbolic geometry. Use the linear or the distance head."
            )
        self.channels, self.classes = channels, classes
        self.weight = Parameter(torch.empty(classes, channels))
        self.bias = Parameter(torch.empty(classes))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.uniform_(self.weight, -(self.channels**-0.5), self.channels**-0.5)
        init.zeros_(self.bias)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.channels}, {self.classes}, {self.format_geometries()})"


class LinearHead(_Head):
    """W readout(x) + b, in any geometry."""

    def forward(self, x: Tensor) -> Tensor:
        """Map points `[N, columns]` to logits `[N, classes]`."""
        self.validate_input(x, self.channels)
        return self.geometry.dots(x, self.weight) + self.bias


class DistanceHead(_Head):
    """b - d(x, p) for a learned point p per class, in any geometry."""

    def forward(self, x: Tensor) -> Tensor:
        """Map points `[N, columns]` to logits `[N, classes]`."""
        self.validate_input(x, self.channels)
        return self.bias - self.geometry.pair_dist(x, self.geometry.exp0(self.weight))


class _HyperbolicHead(_Head):
    """A function of one Minkowski inner product per class.

    The product cancels far from the origin, so it is taken in float64. What follows does not.
    """

    requires_hyperbolic = True

    def _to_hyperboloid(self, x: Tensor) -> Tensor:
        self.validate_input(x, self.channels)
        points = self.geometry.to_hyperboloid(x)
        assert points is not None
        return points

    def _split_weight(self) -> tuple[Tensor, Tensor]:
        """Return the float64 unit vectors `[classes, channels]` and the norms `[classes]`."""
        weight = self.weight.double()
        norms = torch.linalg.vector_norm(weight, dim=-1).clamp_min(1e-30)
        return weight / norms[:, None], norms


class MLRHead(_HyperbolicHead):
    r"""Lorentz multinomial regression: the signed distance to a hyperplane per class, times |z|.

    $$|z|\,\mathrm{asinh}(\cosh(b)\, \hat z \cdot x_s - \sinh(b)\, x_0)$$

    on the unit hyperboloid. It requires a hyperbolic geometry.
    """

    def forward(self, x: Tensor) -> Tensor:
        """Map points `[N, columns]` to logits `[N, classes]`."""
        directions, norms = self._split_weight()
        offsets = self.bias.double()[:, None]
        normals = torch.cat([-offsets.sinh(), offsets.cosh() * directions], 1)
        dtype = torch.promote_types(x.dtype, torch.float32)
        products = apply_linear(self._to_hyperboloid(x), normals).to(dtype)
        return (norms.to(dtype) * products.asinh()).to(x.dtype)


class BusemannHead(_HyperbolicHead):
    r"""The negative Busemann function of an ideal point per class.

    $$b - \alpha \log(x_0 - \hat v \cdot x_s)$$

    on the unit hyperboloid, with $\alpha$ the norm of the class's vector v. It requires a
    hyperbolic geometry.
    """

    def forward(self, x: Tensor) -> Tensor:
        """Map points `[N, columns]` to logits `[N, classes]`."""
        directions, norms = self._split_weight()
        ideal_points = torch.nn.functional.pad(-directions, (1, 0), value=1)
        points, dtype = self._to_hyperboloid(x), torch.promote_types(x.dtype, torch.float32)
        # The exact product exceeds 1 / (2 x_0), so anything lower is a rounding error.
        lower_bound = (0.5 / points.detach()[..., :1]).to(dtype)
        products = apply_linear(points, ideal_points).to(dtype).clamp_min(lower_bound)
        return torch.addcmul(self.bias, -norms.to(dtype), products.log()).to(x.dtype)


HEADS: dict[str, type[_Head]] = {
    "linear": LinearHead,
    "distance": DistanceHead,
    "mlr": MLRHead,
    "busemann": BusemannHead,
}
"""The heads by name. Each is built from `(channels, classes, geometry)`."""
