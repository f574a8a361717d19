"""Whole networks, wired from the layers."""

from manifoldnn.models.gnn import GNN
from manifoldnn.models.presets import PRESETS, hat, hgcn, hgnn, hybonet

__all__ = ["GNN", "PRESETS", "hat", "hgcn", "hgnn", "hybonet"]
