"""The graphs, models and training step that the benchmarks share."""

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch_geometric.data import Data

from manifoldnn import nn
from manifoldnn.data import load


def generate_power_law_graph(nodes=100_000, edges=1_400_000, features=128, exponent=0.5):
    """An undirected graph whose expected degrees fall as rank^-exponent, in shuffled order."""
    generator = torch.Generator().manual_seed(0)
    ranks = torch.rand(edges, generator=generator, dtype=torch.float64) ** (1 / (1 - exponent))
    endpoints = torch.randperm(nodes, generator=generator)[(ranks * nodes).long()].view(2, -1)
    # PyG's GCN mishandles repeated loops, so its output could not be checked against ours.
    endpoints[1] = torch.where(
        endpoints[0] == endpoints[1], (endpoints[1] + 1) % nodes, endpoints[1]
    )
    return Data(
        x=torch.randn(nodes, features, generator=generator),
        edge_index=torch.cat([endpoints, endpoints.flip(0)], 1),
        y=torch.randint(10, (nodes,), generator=generator),
    )


def load_graph(name):
    return generate_power_law_graph() if name == "power-law" else load(name).data


class TwoLayers(torch.nn.Module):
    """PyG's layers, composed as `GNN` composes the templates."""

    def __init__(self, conv, features, hidden, classes, **options):
        super().__init__()

        def create_layer(inputs, outputs):
            if conv == "gin":
                parts = pyg.Linear(inputs, hidden), torch.nn.ReLU(), pyg.Linear(hidden, outputs)
                return pyg.GINConv(torch.nn.Sequential(*parts))
            template, heads = getattr(pyg, nn.CONVS[conv].__name__), options.get("heads", 1)
            if outputs % heads:
                return template(inputs, outputs, concat=False, **options)
            return template(inputs, outputs // heads, **options)

        self.convs = torch.nn.ModuleList(
            [create_layer(features, hidden), create_layer(hidden, classes)]
        )

    def forward(self, x, *graph):
        return self.convs[1](self.convs[0](x, *graph).relu(), *graph)


def create_training_step(model, y, *inputs, extra=(), decay=5e-4):
    """A full step: forward, cross-entropy on all nodes, backward, and fused Adam.

    An input that is a function is called at each step.
    """
    optimizer = torch.optim.Adam(
        [*model.parameters(), *extra], lr=0.01, weight_decay=decay, fused=True, capturable=y.is_cuda
    )

    def run_step():
        optimizer.zero_grad()
        F.cross_entropy(model(*(x() if callable(x) else x for x in inputs)), y).backward()
        optimizer.step()

    return run_step
