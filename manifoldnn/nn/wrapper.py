"""The base class of the modules that wrap one layer and pass their arguments on to it."""

import torch

from manifoldnn.geometry import Geometry
from manifoldnn.geometry.module import GeometryModule
from manifoldnn.nn.introspection import get_forward_parameters, takes_graph


class LayerWrapper(GeometryModule):
    """A module that presents the call signature and the `add_self_loops` of its `layer`."""

    def __init__(
        self, layer: torch.nn.Module, geometry: Geometry | None, in_geometry: Geometry | None
    ) -> None:
        super().__init__()
        self.set_geometries(geometry, in_geometry)
        self.layer, self.takes_graph = layer, takes_graph(layer)
        self.forward_parameters = get_forward_parameters(layer)

    @property
    def add_self_loops(self) -> bool:
        """What PyG reads to reject self-loops on a relation between two node types."""
        return getattr(self.layer, "add_self_loops", False)
