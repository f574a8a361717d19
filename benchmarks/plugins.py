"""Time a training step in plug-in geometries, relative to `Lorentz`."""

import argparse
from pathlib import Path

import geoopt
import torch

from benchmarks.harness import print_header, print_row, time_workloads
from benchmarks.workloads import create_training_step, load_graph
from manifoldnn import GeooptGeometry, Lorentz, Poincare, Stereographic
from manifoldnn.models import GNN
from manifoldnn.registry import load_plugin

PLUGIN_DIRECTORY = Path(__file__).parents[1] / "examples" / "klein_plugin"
HIDDEN_CHANNELS = 128


def run_suite(options):
    geometries = {
        "Lorentz": Lorentz,
        "RadialKlein": load_plugin(PLUGIN_DIRECTORY / "radial_klein.py").RadialKlein,
        "Klein": load_plugin(PLUGIN_DIRECTORY / "klein.py").Klein,
        "Poincare": Poincare,
        "Stereographic": Stereographic,
        "GeooptGeometry": lambda: GeooptGeometry(geoopt.PoincareBall()),
    }
    print_header("Graph", "Layer", "Lorentz (ms)", *list(geometries)[1:])
    for name in options.graphs:
        data = load_graph(name).to(options.device)
        sizes = data.num_features, HIDDEN_CHANNELS, 2, int(data.y.max()) + 1
        for conv in options.convs:
            workloads = {}
            for label, create_geometry in geometries.items():
                model = GNN(*sizes, conv=conv, geometry=create_geometry()).to(options.device)
                workloads[label] = create_training_step(model, data.y, data.x, data.edge_index)
            baseline, *others = time_workloads(workloads, options.device).values()
            print_row(
                name, conv, baseline, *(f"{timing.ms / baseline.ms:.2f}x" for timing in others)
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plugins", description=__doc__)
    parser.add_argument("--graphs", nargs="+", default=["cora", "pubmed"])
    parser.add_argument("--convs", nargs="+", default=["gcn", "graph", "gated"])
    parser.add_argument("--device", default="cpu", type=torch.device)
    torch.manual_seed(0)
    run_suite(parser.parse_args())
