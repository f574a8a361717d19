"""Layers that are written once and run in any geometry."""

from manifoldnn.geometry import Linear
from manifoldnn.nn.appnp import APPNP
from manifoldnn.nn.conv import Conv
from manifoldnn.nn.decoders import FermiDirac, InnerProduct
from manifoldnn.nn.embedding import Embedding
from manifoldnn.nn.gat_conv import GATConv
from manifoldnn.nn.gatv2_conv import GATv2Conv
from manifoldnn.nn.gcn_conv import GCNConv
from manifoldnn.nn.gin_conv import GINConv, GINEConv
from manifoldnn.nn.graph_conv import GraphConv
from manifoldnn.nn.heads import HEADS, BusemannHead, DistanceHead, LinearHead, MLRHead, Readout
from manifoldnn.nn.hetero import HeteroConv, to_hetero
from manifoldnn.nn.isometries import LorentzBoost, LorentzRotation
from manifoldnn.nn.lg_conv import LGConv
from manifoldnn.nn.map import Dropout, Map
from manifoldnn.nn.norms import BatchNorm, LayerNorm
from manifoldnn.nn.pool import Pool
from manifoldnn.nn.res_gated_graph_conv import ResGatedGraphConv
from manifoldnn.nn.residual import Residual
from manifoldnn.nn.sage_conv import SAGEConv
from manifoldnn.nn.sequential import Sequential
from manifoldnn.nn.tangent import Tangent
from manifoldnn.registry import CONVS

__all__ = [
    "APPNP",
    "CONVS",
    "HEADS",
    "BatchNorm",
    "BusemannHead",
    "Conv",
    "DistanceHead",
    "Dropout",
    "Embedding",
    "FermiDirac",
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GINConv",
    "GINEConv",
    "GraphConv",
    "HeteroConv",
    "InnerProduct",
    "LGConv",
    "LayerNorm",
    "Linear",
    "LinearHead",
    "LorentzBoost",
    "LorentzRotation",
    "MLRHead",
    "Map",
    "Pool",
    "Readout",
    "ResGatedGraphConv",
    "Residual",
    "SAGEConv",
    "Sequential",
    "Tangent",
    "to_hetero",
]
