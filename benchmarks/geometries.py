"""A step on the large graph in each geometry and under torch.compile, relative to Euclidean."""

import torch

from benchmarks.harness import print_header, print_row, time_workloads
from benchmarks.wide import GEOMETRIES
from benchmarks.workloads import create_training_step, generate_power_law_graph
from manifoldnn import Lorentz, Stereographic
from manifoldnn.models import GNN


def run_suite(options):
    data = generate_power_law_graph().to(options.device)
    geometries = GEOMETRIES | {"Stereographic": Stereographic}
    print_header(
        "times the Euclidean step", "Euclidean, ms", *list(geometries)[1:], "Lorentz, compiled"
    )
    for conv in "gcn", "sage", "gated", "gat":
        models = [GNN(128, 128, 2, 10, conv=conv, geometry=g()) for g in geometries.values()]
        if options.compile and conv == "gcn":
            models.append(torch.compile(GNN(128, 128, 2, 10, geometry=Lorentz())))
        workloads = [
            create_training_step(m.to(options.device), data.y, data.x, data.edge_index)
            for m in models
        ]
        reference, *times = time_workloads(
            dict(enumerate(workloads)), options.device, rounds=7
        ).values()
        ratios = [f"{time.ms / reference.ms:.2f}" for time in times]
        print_row(conv, reference, *ratios, *[""] * (len(geometries) - len(ratios)))
