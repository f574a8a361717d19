"""How large a geometry's coordinates can be, measured through `lift` and `lower` alone."""

import math
from itertools import chain
from typing import NamedTuple

import torch

from manifoldnn.geometry import Geometry

# The norms that are probed: four per octave, from 1/64 to 64.
_NORMS = [2 ** (step / 4) for step in range(-24, 25)]
_RELATIVE_TOLERANCE = 0.05


class Chart(NamedTuple):
    """The region of coordinates v in which `lower(lift(v))` equals v."""

    radius: float
    """The largest probed norm inside the region, or infinity if all are inside."""

    wraps: bool
    """Whether larger coordinates change sign, as on a sphere, instead of saturating."""


@torch.no_grad()
def measure_chart(geometry: Geometry, channels: int) -> Chart:
    """Probe a geometry's coordinates along the diagonal of `channels` dimensions."""
    like = next(chain(geometry.parameters(), geometry.buffers()), torch.empty(0))
    if geometry.plain or like.is_meta:
        return Chart(math.inf, wraps=False)
    coordinates = like.new_tensor(_NORMS).outer(like.new_full((channels,), channels**-0.5))
    ratios = geometry.lower(geometry.lift(coordinates)) / coordinates
    is_inside = ((ratios - 1).abs() < _RELATIVE_TOLERANCE).all(1).tolist()
    if all(is_inside):
        return Chart(math.inf, wraps=False)
    return Chart(_NORMS[max(is_inside.index(False) - 1, 0)], wraps=bool((ratios < 0).any()))
