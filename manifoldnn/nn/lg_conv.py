from typing import Any

from torch import Tensor

from manifoldnn.geometry import Geometry
from manifoldnn.nn.conv import Conv
from manifoldnn.nn.gcn_conv import validate_not_bipartite
from manifoldnn.nn.map import convert_points
from manifoldnn.sparse import GraphLike


class LGConv(Conv):
    r"""The convolution of LightGCN (He et al.), which has no parameters and adds no self-loops.

    $$x'_i = \mathrm{aggregate}_j\left(\frac{e_{ji}}{\sqrt{d_j d_i}},\ x_j\right)$$

    Args:
        normalize: Whether to divide the weights by the square roots of the degrees.
        geometry: The output's geometry. Default: Euclidean.
        in_geometry: The input's geometry. Default: `geometry`.
        **kwargs: For PyG's `MessagePassing`, such as `aggr` and `flow`.
    """

    def __init__(
        self,
        normalize: bool = True,
        *,
        geometry: Geometry | None = None,
        in_geometry: Geometry | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(-1, -1, geometry=geometry, in_geometry=in_geometry, **kwargs)
        self.normalize = normalize
        self._converts = not self.in_geometry.matches(self.geometry)

    def forward(
        self,
        x: Tensor,
        edge_index: GraphLike,
        edge_weight: Tensor | None = None,
        *,
        relu: bool = False,
    ) -> Tensor:
        """Return the `[N, out columns]` points, which have the input's dimension.

        Args:
            x: `[N, in columns]` points.
            edge_index: The graph.
            edge_weight: `[E]` weights.
            relu: Whether to apply a ReLU to the output's coordinates, in the same pass.
        """
        validate_not_bipartite(self, x, edge_index)
        x, target = self.ends(x)
        graph = self.edges(edge_index, x, target, edge_weight)
        if self.normalize:
            graph = graph.normalize_gcn(None, x.dtype)
        x = convert_points(x, self.in_geometry, self.geometry) if self._converts else x
        return self.output(relu).aggregate(x, self.route(graph, x.dtype))

    def extra_repr(self) -> str:
        return ""
