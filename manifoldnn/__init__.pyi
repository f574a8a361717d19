from .geometry import Euclidean as Euclidean
from .geometry import Geometry as Geometry
from .geometry import GeooptGeometry as GeooptGeometry
from .geometry import Lorentz as Lorentz
from .geometry import Mixed as Mixed
from .geometry import Poincare as Poincare
from .geometry import Product as Product
from .geometry import RadialGeometry as RadialGeometry
from .geometry import Sphere as Sphere
from .geometry import Stereographic as Stereographic
from .kernels.backend import use_backend as use_backend
from .registry import register_conv as register_conv
from .registry import register_geometry as register_geometry
from .sparse import Adjacency as Adjacency

__version__: str
