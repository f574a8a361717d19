"""Property tests for geometries and layers. Requires the `testing` extra."""

try:
    import hypothesis  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "manifoldnn.testing requires Hypothesis. Install it, or the extra `testing`."
    ) from error

from manifoldnn.testing.geometry_laws import check_geometry, list_geometry_laws
from manifoldnn.testing.layer_laws import check_layer, list_layer_laws
from manifoldnn.testing.runner import Law, LawViolation
from manifoldnn.testing.strategies import RandomGraph, coordinates, geometries, graphs, points

__all__ = [
    "Law",
    "LawViolation",
    "RandomGraph",
    "check_geometry",
    "check_layer",
    "coordinates",
    "geometries",
    "graphs",
    "list_geometry_laws",
    "list_layer_laws",
    "points",
]
