from typing import Any

import torch
from torch import Tensor

from manifoldnn.geometry import Geometry
from manifoldnn.nn.conv import Conv, Nodes
from manifoldnn.nn.wrapper import LayerWrapper
from manifoldnn.sparse import Adjacency, dense


class Tangent(LayerWrapper):
    r"""Any Euclidean layer, PyG's included, run in the tangent space at the origin.

    $$y = \exp_g(\mathrm{layer}(\log_f(x)))$$

    It also loads the `state_dict` of the layer alone.

    Args:
        layer: The Euclidean module.
        geometry: The output's geometry g. Default: Euclidean.
        in_geometry: The input's geometry f. Default: `geometry`.
    """

    def __init__(
        self,
        layer: torch.nn.Module,
        geometry: Geometry | None = None,
        in_geometry: Geometry | None = None,
    ) -> None:
        super().__init__(layer, geometry, in_geometry)

    def forward(self, x: Nodes, *args: Any, **kwargs: Any) -> Any:
        """Return the `[N, out columns]` points, first in a tuple if the layer returns one.

        Args:
            x: `[N, in columns]` points, or a (source, target) pair.
            *args: The layer's other arguments. An `Adjacency` reaches a PyG layer as its
                `edge_index` and `edge_weight`.
            **kwargs: The layer's keyword arguments.
        """
        if isinstance(kwargs.get("edge_index"), Adjacency):
            args = (kwargs.pop("edge_index"), *args)
        if args and isinstance(args[0], Adjacency) and not self._accepts_adjacency():
            kwargs = self._get_edge_inputs(args[0]) | kwargs
            args = (args[0].edge_index, *args[1:])
        if isinstance(x, (tuple, list)):
            vectors = tuple(
                None if points is None else self._map_to_tangent(points) for points in x
            )
            out = self.layer(vectors, *args, **kwargs)
        else:
            out = self.layer(self._map_to_tangent(x), *args, **kwargs)
        return (
            (self._map_to_points(out[0]), *out[1:])
            if isinstance(out, tuple)
            else self._map_to_points(out)
        )

    def _accepts_adjacency(self) -> bool:
        return isinstance(self.layer, Conv) or hasattr(self.layer, "out_geometry")

    def _get_edge_inputs(self, graph: Adjacency) -> dict[str, Tensor]:
        inputs = {} if graph.edge_attr is None else {"edge_attr": graph.edge_attr}
        # A sample's weights are rescaled to estimate sums, which PyG's layers do not expect.
        weight = graph.weight if graph.full_graph is None else graph.full_graph.weight
        if weight is None:
            return inputs
        if "edge_weight" in self.forward_parameters:
            return inputs | {"edge_weight": weight}
        if (weight != 1).any():
            raise ValueError(
                f"The graph has weights, but {type(self.layer).__name__} takes no edge_weight. "
                "Pass an unweighted graph, or choose a layer that takes weights."
            )
        return inputs

    def _map_to_tangent(self, x: Tensor) -> Tensor:
        self.validate_input(x)
        return self.in_geometry.log0(
            x if self.in_geometry.plain and self._accepts_adjacency() else dense(x)
        )

    def _map_to_points(self, v: Tensor) -> Tensor:
        # Under autocast, the layer returns a lower precision than the geometry needs.
        if torch.is_autocast_enabled(v.device.type):
            v = v.to(torch.promote_types(v.dtype, torch.float32))
        return self.geometry.exp0(v)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name in self.layer.state_dict(keep_vars=True):
            is_own_key = name.startswith(("geometry.", "in_geometry.", "layer."))
            if prefix + name in state and not is_own_key:
                state.setdefault(f"{prefix}layer.{name}", state.pop(prefix + name))
        super()._load_from_state_dict(state, prefix, *args)

    def __repr__(self) -> str:
        return f"Tangent({self.layer}, {self.format_geometries()})"
