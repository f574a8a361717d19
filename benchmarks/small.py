"""A step of three layers of 64 channels on small graphs, where fixed costs dominate."""

import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Batch

from benchmarks.harness import print_header, print_row, time_workloads
from benchmarks.workloads import create_training_step, generate_power_law_graph, load_graph
from manifoldnn import Euclidean, Lorentz
from manifoldnn.models import GNN

PYG_MODELS = {"gcn": pyg.GCN, "sage": pyg.GraphSAGE, "gat": pyg.GAT, "gin": pyg.GIN}


def run_suite(suite_options):
    device = suite_options.device
    karate = load_graph("karate").to(device)
    batch = Batch.from_data_list([generate_power_law_graph(18, 40, 8) for _ in range(48)]).to(
        device
    )
    # A loader yields new tensors at each step, so nothing that is derived from them is reused.
    new_inputs = batch.x.clone, batch.edge_index.clone
    cases = {
        "Karate": (karate, (karate.x, karate.edge_index), {}),
        "48 graphs of 18 nodes": (batch, new_inputs, {}),
        "with a batch norm": (batch, new_inputs, {"norm": "batch"}),
        "with dropout too": (batch, new_inputs, {"norm": "batch", "dropout": 0.2}),
    }
    print_header("times as fast as PyG", "PyG, ms", "Euclidean", "Lorentz")
    for name, (data, arguments, options) in cases.items():
        sizes = data.num_features, 64, 3, int(data.y.max()) + 1
        for conv, pyg_model in PYG_MODELS.items():
            models = torch.nn.ModuleList([pyg_model(*sizes, **options)])
            for geometry in Euclidean(), Lorentz():
                models.append(GNN(*sizes, conv=conv, geometry=geometry, **options))
            workloads = [create_training_step(m, data.y, *arguments) for m in models.to(device)]
            reference, *times = time_workloads(
                dict(enumerate(workloads)), device, seconds=1, rounds=40
            ).values()
            print_row(f"{name}, {conv}", reference, *(f"{reference.ms / t.ms:.2f}" for t in times))
