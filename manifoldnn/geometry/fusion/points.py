"""Points whose last map is pending, so that a geometry can fuse it with the next one."""

from typing import NamedTuple, Protocol

from torch import Tensor

from manifoldnn.sparse import dense


class _Geometry(Protocol):
    def place(self, v: Tensor, bias: Tensor | None) -> Tensor: ...


class PlacedPoints(NamedTuple):
    """`geometry.place(rows, bias)`, not yet evaluated."""

    geometry: _Geometry
    rows: Tensor
    bias: Tensor | None


class EmbeddedPoints(NamedTuple):
    """The points `rows` with their `geometry.embed`, which several consumers share."""

    geometry: _Geometry
    rows: Tensor
    vectors: Tensor


type Points = Tensor | PlacedPoints | EmbeddedPoints


def get_rows(x: Points) -> Tensor:
    """Return a tensor with the dtype, the device and the leading axes of the points."""
    return x if isinstance(x, Tensor) else x.rows


def evaluate_points(x: Points) -> Tensor:
    """Return the points as a tensor."""
    return x.geometry.place(x.rows, x.bias) if isinstance(x, PlacedPoints) else get_rows(x)


def evaluate_dense(x: Points) -> Tensor:
    """Return the points as a dense tensor."""
    return dense(evaluate_points(x))


def select_points(x: Points, index: Tensor) -> Points:
    """Return the points at `index`."""
    rows = get_rows(x).index_select(0, index)
    return PlacedPoints(x.geometry, rows, x.bias) if isinstance(x, PlacedPoints) else rows
