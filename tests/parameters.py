"""Every geometry and template of the library, for the tests that run over all of them."""

import pytest
import torch

from manifoldnn import Euclidean, Lorentz, Mixed, Poincare, Product, Sphere, nn

GEOMETRIES = {
    "euclidean": Euclidean,
    "mixed": lambda: Mixed(c=0.5),
    "lorentz": lambda: Lorentz(c=2.0, learnable=True),
    "bounded": lambda: Lorentz(c=0.5, bounded=True),
    "poincare": lambda: Poincare(c=0.7, learnable=True),
    "sphere": lambda: Sphere(c=1.5, learnable=True),
    "product": lambda: Product(Lorentz(), Sphere(c=0.5), Poincare(), split=(2, 1, 1)),
}


def create_gin_conv(in_channels, out_channels, geometry=None, in_geometry=None, **options):
    columns = (in_geometry or geometry or Euclidean()).embedded_columns(in_channels)
    network = torch.nn.Sequential(torch.nn.Linear(columns, out_channels), torch.nn.Tanh())
    return nn.GINConv(network, geometry=geometry, in_geometry=in_geometry, **options)


TEMPLATES = {
    "gcn": nn.GCNConv,
    "graph": nn.GraphConv,
    "gated": nn.ResGatedGraphConv,
    "input-gated": lambda *sizes, **options: nn.ResGatedGraphConv(*sizes, gate="input", **options),
    "gat": lambda i, o, **options: nn.GATConv(i, o, heads=2, concat=False, **options),
    "distance-gat": lambda *sizes, **options: nn.GATConv(*sizes, score="distance", **options),
    "sage": nn.SAGEConv,
    "gin": create_gin_conv,
}

every_geometry = pytest.mark.parametrize("make_geometry", GEOMETRIES.values(), ids=GEOMETRIES)
every_template = pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)


def perturb_parameters(module, std=0.3):
    """The module with every parameter moved, so that no bias is zero."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * std)
    return module


def make_edge_case_graph(nodes=9, edges=30):
    """Random edges with a repeat, one loop, and an isolated last node."""
    index = torch.randint(nodes - 1, (2, edges))
    index = index[:, index[0] != index[1]]
    return torch.cat([index, index[:, :1], torch.tensor([[2], [2]])], 1)


def to_dense_matrix(edge_index, nodes, weight=None):
    """The dense float64 [targets, sources] matrix."""
    weight = torch.ones(edge_index.size(1)) if weight is None else weight
    zeros = torch.zeros(nodes, nodes, dtype=torch.float64)
    return zeros.index_put((edge_index[1], edge_index[0]), weight.double(), accumulate=True)
