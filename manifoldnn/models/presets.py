"""Earlier hyperbolic models, as configurations of `GNN`.

Each takes `GNN`'s arguments, which override its settings. Without `out_channels` it has no head.
"""

from typing import Any

from manifoldnn import nn
from manifoldnn.geometry import Geometry, Lorentz, Poincare
from manifoldnn.models.gnn import GNN


def _build_preset(sizes: tuple[Any, ...], options: dict[str, Any], head: str, **preset: Any) -> GNN:
    preset["head"] = head if _is_classifier(sizes, options) else None
    return GNN(*sizes, **preset | options)


def _is_classifier(sizes: tuple[int | None, ...], options: dict[str, Any]) -> bool:
    return bool(sizes[3] if len(sizes) > 3 else options.get("out_channels"))


def _build_tangent_gcn(
    in_channels: int, out_channels: int, geometry: Geometry, in_geometry: Geometry, **options: Any
) -> nn.Tangent:
    return nn.Tangent(nn.GCNConv(in_channels, out_channels, **options), geometry, in_geometry)


def hgcn(*sizes: int | None, **options: Any) -> GNN:
    """The `GNN` of Chami et al.: Möbius layers, tangent sums, a learned curvature per layer."""
    num_layers = sizes[2] if len(sizes) > 2 else options.get("num_layers", 2)
    # Cross-entropy increases the norm of the coordinates, which float32 clips at 7.3 / sqrt(c).
    c = 0.02 if _is_classifier(sizes, options) else 1.0
    balls = [Poincare(c, learnable=True) for _ in range(num_layers or 0)]
    return _build_preset(sizes, options, "linear", geometry=balls)


def hgnn(*sizes: int | None, **options: Any) -> GNN:
    """The `GNN` of Liu et al.: a Euclidean GCN in the tangent space, and a distance head."""
    return _build_preset(sizes, options, "distance", conv=_build_tangent_gcn, geometry=Poincare())


def hat(*sizes: int | None, **options: Any) -> GNN:
    """The `GNN` of Zhang et al.: attention by the negative distance in the ball."""
    return _build_preset(
        sizes, options, "linear", conv=nn.GATConv, score="distance", geometry=Poincare()
    )


def hybonet(*sizes: int | None, **options: Any) -> GNN:
    """The `GNN` of Chen et al.: bounded linear maps and centroids on the hyperboloid."""
    return _build_preset(sizes, options, "mlr", geometry=Lorentz(bounded=True), bias=False)


PRESETS = {"hgcn": hgcn, "hgnn": hgnn, "hat": hat, "hybonet": hybonet}
"""The configurations by name."""
