"""Matplotlib figures. Each function returns a `Figure` and does not change pyplot's state."""

from manifoldnn.plot.disk import to_disk
from manifoldnn.plot.points import embedding
from manifoldnn.plot.results import comparison, curves
from manifoldnn.plot.tree import hierarchy

__all__ = ["comparison", "curves", "embedding", "hierarchy", "to_disk"]
