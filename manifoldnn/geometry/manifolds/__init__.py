"""geoopt's manifolds, bound to a geometry's curvature, with their inexact methods replaced.

Signatures are geoopt's. Results always lie on the manifold and tangent vectors are taken as given,
so its keywords `project` and `norm_tan` are accepted and have no effect.
"""

import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", message=".*torch.jit.script.*")  # From importing geoopt.
    from manifoldnn.geometry.manifolds.lorentz import LorentzManifold
    from manifoldnn.geometry.manifolds.product import ProductManifold
    from manifoldnn.geometry.manifolds.sphere import SphereManifold
    from manifoldnn.geometry.manifolds.stereographic import BallManifold, StereographicManifold

__all__ = [
    "BallManifold",
    "LorentzManifold",
    "ProductManifold",
    "SphereManifold",
    "StereographicManifold",
]
