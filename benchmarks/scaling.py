"""Time and memory of a Lorentz training step as the graph grows tenfold."""

from benchmarks.harness import measure_peak_megabytes, print_header, print_row, time_workloads
from benchmarks.workloads import create_training_step, generate_power_law_graph
from manifoldnn import Lorentz
from manifoldnn.models import GNN

SIZES = [(10_000, 140_000), (100_000, 1_400_000), (100_000, 14_000_000)]


def run_suite(options):
    print_header("nodes", "edges", "gcn, ms", "gcn, peak MB", "gated, ms", "gated, peak MB")
    for node_count, edge_count in SIZES:
        data, cells = generate_power_law_graph(node_count, edge_count).to(options.device), []
        for conv in "gcn", "gated":
            model = GNN(128, 128, 2, 10, conv=conv, geometry=Lorentz()).to(options.device)
            workload = create_training_step(model, data.y, data.x, data.edge_index)
            cells.append(time_workloads({conv: workload}, options.device, rounds=2)[conv])
            cells.append(f"{measure_peak_megabytes(workload, options.device):.0f}")
        print_row(f"{node_count:,}", f"{edge_count:,}", *cells)
