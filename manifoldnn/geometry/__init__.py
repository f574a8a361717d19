"""The `Geometry` interface, and the geometries that ship with the library."""

from manifoldnn.geometry.base import Geometry
from manifoldnn.geometry.euclidean import Euclidean
from manifoldnn.geometry.geoopt_geometry import GeooptGeometry
from manifoldnn.geometry.linear import Linear
from manifoldnn.geometry.lorentz import Lorentz
from manifoldnn.geometry.mixed import Mixed
from manifoldnn.geometry.poincare import Poincare
from manifoldnn.geometry.product import Product
from manifoldnn.geometry.radial import RadialGeometry
from manifoldnn.geometry.sphere import Sphere
from manifoldnn.geometry.stereographic import Stereographic
from manifoldnn.registry import GEOMETRIES

__all__ = [
    "GEOMETRIES",
    "Euclidean",
    "Geometry",
    "GeooptGeometry",
    "Linear",
    "Lorentz",
    "Mixed",
    "Poincare",
    "Product",
    "RadialGeometry",
    "Sphere",
    "Stereographic",
]
