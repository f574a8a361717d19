"""Time GATv2Conv, GINEConv, LGConv and APPNP against PyG's layers, forward and backward."""

import argparse

import torch
import torch_geometric.nn as pyg

from benchmarks.harness import measure_peak_megabytes, print_header, print_row, time_workloads
from benchmarks.workloads import generate_power_law_graph
from manifoldnn import Euclidean, Lorentz, nn

CHANNELS, HEADS, EDGE_DIM, STEPS = 64, 4, 8, 4


def build_layer(name, library, columns, **options):
    if name == "GATv2Conv":
        return library.GATv2Conv(CHANNELS, CHANNELS // HEADS, HEADS, **options)
    if name == "GINEConv":
        return library.GINEConv(torch.nn.Linear(columns, CHANNELS), edge_dim=EDGE_DIM, **options)
    return library.LGConv(**options) if name == "LGConv" else library.APPNP(STEPS, 0.1, **options)


def create_step(layer, x, *graph):
    x = x.detach().requires_grad_()
    gradient = torch.randn_like(x)
    return lambda: torch.autograd.grad(layer(x, *graph), [x, *layer.parameters()], gradient)


def run_suite(options):
    device = options.device
    data = generate_power_law_graph(options.nodes, 14 * options.nodes, CHANNELS).to(device)
    features = data.x / CHANNELS**0.5
    edge_attr = torch.randn(data.num_edges, EDGE_DIM, device=device)
    geometries = {"Euclidean": Euclidean(), "Lorentz": Lorentz().to(device)}
    print(f"{data.num_nodes:,} nodes, {data.num_edges:,} edges, {CHANNELS} channels")
    speedups = [f"{name} speedup" for name in geometries]
    print_header("Layer", "PyG (ms)", *speedups, "PyG (MB)", "Lorentz (MB)")
    for name in options.layers:
        graph = (data.edge_index, edge_attr) if name == "GINEConv" else (data.edge_index,)
        steps = {"PyG": create_step(build_layer(name, pyg, CHANNELS).to(device), features, *graph)}
        for label, geometry in geometries.items():
            layer = build_layer(name, nn, geometry.embedded_columns(CHANNELS), geometry=geometry)
            steps[label] = create_step(layer.to(device), geometry.lift(features), *graph)
        timings = time_workloads(steps, device, rounds=2)
        ratios = [f"{timings['PyG'].ms / timings[label].ms:.1f}x" for label in geometries]
        megabytes = [
            f"{measure_peak_megabytes(steps[label], device):.0f}" for label in ("PyG", "Lorentz")
        ]
        print_row(name, timings["PyG"], *ratios, *megabytes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.templates", description=__doc__)
    layers = ["GATv2Conv", "GINEConv", "LGConv", "APPNP"]
    parser.add_argument("--layers", nargs="+", choices=layers, default=layers)
    parser.add_argument("--nodes", default=100_000, type=int)
    parser.add_argument("--device", default="cpu", type=torch.device)
    torch.manual_seed(0)
    run_suite(parser.parse_args())
