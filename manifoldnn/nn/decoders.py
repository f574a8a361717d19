"""Link decoders: points `[N, columns]` and pairs `[2, P]` to logits `[P]`."""

import math

import torch
from torch import Tensor

from manifoldnn.geometry import Euclidean, Geometry
from manifoldnn.geometry.module import GeometryModule
from manifoldnn.sparse import Adjacency, GraphLike


class _Decoder(GeometryModule):
    takes_graph = True

    def __init__(self, geometry: Geometry | None = None) -> None:
        super().__init__()
        self.set_geometries(geometry)

    @property
    def out_geometry(self) -> Geometry:
        return Euclidean()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.format_geometries()})"


class FermiDirac(_Decoder):
    """The logit (r - d²) / t of a link between points at distance d.

    Args:
        r: The squared distance at which a link has probability one half.
        t: The temperature, above zero.
        learnable: Whether to learn both.
        geometry: The points' geometry. Default: Euclidean.
    """

    def __init__(
        self,
        r: float = 2.0,
        t: float = 1.0,
        learnable: bool = True,
        *,
        geometry: Geometry | None = None,
    ) -> None:
        super().__init__(geometry)
        if not 0 < t < math.inf:
            raise ValueError(f"t must be positive and finite, but is {t}.")
        self.initial = r, t
        self.offset = torch.nn.Parameter(torch.zeros(()), requires_grad=learnable)
        self.log_gain = torch.nn.Parameter(torch.zeros(()), requires_grad=learnable)

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.offset)
        torch.nn.init.zeros_(self.log_gain)

    def forward(self, x: Tensor, pairs: GraphLike) -> Tensor:
        """Return the logits `[P]` of `pairs` `[2, P]`, which index the points `[N, columns]`."""
        self.validate_input(x)
        return self._score_distances(self.geometry.pair_dist(x, x, pairs))

    def score_all_pairs(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the logits `[len(x), len(y)]` between two sets of points."""
        return self._score_distances(self.geometry.pair_dist(x, y))

    def _score_distances(self, distances: Tensor) -> Tensor:
        r, t = self.initial[0] + self.offset, self.initial[1] * self.log_gain.exp()
        return torch.addcmul(r / t, distances, distances / -t)


class InnerProduct(_Decoder):
    """The inner product of two points' tangent vectors at the origin.

    Args:
        geometry: The points' geometry. Default: Euclidean.
    """

    def forward(self, x: Tensor, pairs: GraphLike) -> Tensor:
        """Return the logits `[P]` of `pairs` `[2, P]`, which index the points `[N, columns]`."""
        self.validate_input(x)
        vectors = self.geometry.log0(x)
        return Adjacency(pairs).dots(vectors, vectors)

    def score_all_pairs(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the logits `[len(x), len(y)]` between two sets of points."""
        return self.geometry.log0(x) @ self.geometry.log0(y).T
