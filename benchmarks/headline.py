"""A training step of two layers with 128 hidden channels: curved, against PyG's Euclidean ones."""

import copy
import statistics
import warnings

import torch
from torch_geometric.utils import to_torch_csr_tensor

from benchmarks.harness import measure_peak_megabytes, print_header, print_row, time_workloads
from benchmarks.workloads import TwoLayers, create_training_step, load_graph
from manifoldnn import Adjacency, Lorentz, Mixed
from manifoldnn.models import GNN
from manifoldnn.sparse import skip_zeros

CONVS, HIDDEN = ("gcn", "graph", "gated"), 128
GEOMETRIES = {"Mixed": Mixed, "Lorentz": Lorentz}


def create_pyg_steps(conv, data, classes, compiled):
    """PyG's step as called, and in each form that might be its fastest."""
    x, index = data.x, data.edge_index
    with warnings.catch_warnings(action="ignore"):
        csr, sparse = to_torch_csr_tensor(index.flip(0), size=len(x)), x.to_sparse_csr()
    is_sparse = len(sparse.values()) < x.numel() / 2

    def create_step(features, edges, wrap=lambda model: model, **options):
        model = TwoLayers(conv, x.size(1), HIDDEN, classes, **options).to(x.device)
        return create_training_step(wrap(model), data.y, features, edges)

    cached = {"cached": True} if conv == "gcn" else {}
    forms = {"as called": create_step(x, index)}
    # The gated layer has no fused form, and GraphConv cannot aggregate sparse features.
    if conv != "gated":
        forms["CSR"] = create_step(x, csr, **cached)
    if is_sparse and conv != "graph":
        forms["sparse features"] = create_step(sparse, index if conv == "gated" else csr, **cached)
    if compiled:
        torch.compiler.reset()
        forms["compiled"] = create_step(x, index, torch.compile, **cached)
    return forms


def check_agreement(conv, data, classes):
    reference = TwoLayers(conv, data.num_features, HIDDEN, classes).to(data.x.device)
    model = GNN(data.num_features, HIDDEN, 2, classes, conv=conv).to(data.x.device)
    model.load_state_dict(reference.state_dict())
    with torch.no_grad():
        actual, expected = (module(data.x, data.edge_index) for module in (model, reference))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def measure_cell(conv, data, compiled):
    classes, device = int(data.y.max()) + 1, data.x.device
    check_agreement(conv, data, classes)
    workloads = create_pyg_steps(conv, data, classes, compiled)
    forms = list(workloads)
    prepared = skip_zeros(data.x), Adjacency(data.edge_index, num_nodes=data.num_nodes)
    for name, geometry in GEOMETRIES.items():
        model = GNN(data.num_features, HIDDEN, 2, classes, conv=conv, geometry=geometry()).to(
            device
        )
        workloads[name] = create_training_step(model, data.y, data.x, data.edge_index)
        workloads[f"{name} prepared"] = create_training_step(
            copy.deepcopy(model), data.y, *prepared
        )
    # A period of load on a shared machine lasts for several rounds of a short step.
    rounds = 3 if data.num_edges > 1e6 else 15
    times = time_workloads(workloads, device, seconds=0.08 * rounds, rounds=rounds)
    best = min(forms, key=lambda form: times[form].ms)
    memory = [
        measure_peak_megabytes(workloads[name], device) for name in ("as called", best, *GEOMETRIES)
    ]
    return times, best, memory


def run_suite(options):
    cells = {}
    for name in options.graphs:
        data = load_graph(name).to(options.device)
        for conv in CONVS:
            cells[name, conv] = measure_cell(conv, data, options.compile)

    workload_names = [f"{name}{form}" for name in GEOMETRIES for form in ("", " prepared")]
    print_header("ms", "PyG as called", "PyG fastest", "its form", *workload_names)
    for cell, (times, best, _) in cells.items():
        print_row(
            " ".join(cell),
            times["as called"],
            times[best],
            best,
            *map(times.get, workload_names),
        )

    ratios = {
        f"{name}, {'at its fastest' if fastest else 'as called'}": [
            times[best if fastest else "as called"].ms / times[name + " prepared" * fastest].ms
            for times, best, _ in cells.values()
        ]
        for fastest in (False, True)
        for name in GEOMETRIES
    }
    labels = [" ".join(cell) for cell in cells] + ["geometric mean"]
    for values in ratios.values():
        values.append(statistics.geometric_mean(values))
    print_header("times as fast as PyG", *ratios)
    for i, label in enumerate(labels):
        print_row(label, *(f"{values[i]:.1f}" for values in ratios.values()))

    print_header("peak MB", "PyG as called", "PyG fastest", *GEOMETRIES)
    for cell, (*_, memory) in cells.items():
        print_row(" ".join(cell), *(f"{megabytes:.0f}" for megabytes in memory))
