"""Runs all GPU tests, then times training on the GPU against PyG: `python -m benchmarks.gpu`."""

import argparse
import gc
import math
import os
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
import torch_geometric
import triton
from torch_geometric.nn import GCN
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, sort_edge_index, to_torch_csr_tensor

from benchmarks.harness import measure_peak_megabytes, print_header, print_row, time_workloads
from benchmarks.workloads import TwoLayers, create_training_step, generate_power_law_graph
from manifoldnn import Adjacency, Lorentz, use_backend
from manifoldnn.data import load
from manifoldnn.kernels.cuda_graph import CapturedFunction
from manifoldnn.models import GNN
from manifoldnn.tasks import train

DEVICE = torch.device("cuda")
TEST_FILES = (
    "tests/test_cuda.py",
    "tests/kernels/test_triton.py",
    "tests/kernels/test_conformance.py",
)
# The nodes of a graph, by its edges.
NODE_COUNTS = {2_000_000: 100_000, 20_000_000: 1_000_000}
CONV_OPTIONS = {"gcn": {}, "graph": {}, "gated": {}, "gat": {"heads": 4}}
HIDDEN, CLASS_COUNT = 128, 10


def run_tests():
    worker_count = min(os.cpu_count() or 1, 12)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"-n{worker_count}", *TEST_FILES]
    variables = {"OMP_NUM_THREADS": "1", "MANIFOLDNN_BACKEND": "triton"}
    return subprocess.run(command, env=os.environ | variables).returncode


def make_graph(edge_count):
    """A power-law graph whose edges are sorted by source, as in PyG's data sets."""
    data = generate_power_law_graph(NODE_COUNTS[edge_count], edge_count).to(DEVICE)
    data.edge_index = sort_edge_index(data.edge_index)
    return data


def convert_to_csr(edge_index, weight, node_count):
    with warnings.catch_warnings(action="ignore"):
        return to_torch_csr_tensor(edge_index.flip(0), weight, node_count)


def create_pyg_steps(conv, data):
    """PyG's Euclidean step as called, and in its fast forms, on a graph prepared in advance."""

    def create_step(graph, wrap=lambda model: model, **options):
        model = TwoLayers(conv, data.num_features, HIDDEN, CLASS_COUNT, **options).to(DEVICE)
        return create_training_step(wrap(model), data.y, data.x, *graph)

    index, weight, options = data.edge_index, None, CONV_OPTIONS[conv]
    steps = {"PyG": create_step([index], **options)}
    if conv == "gcn":
        (index, weight), options = gcn_norm(index, None, data.num_nodes), {"normalize": False}
    elif conv == "gat":
        index, options = add_self_loops(index)[0], options | {"add_self_loops": False}
    torch.compiler.reset()
    steps["PyG compiled"] = create_step([index, weight], torch.compile, **options)
    # The other two layers have no fused form, and would convert the matrix back to edges.
    if conv in ("gcn", "graph"):
        steps["PyG CSR"] = create_step([convert_to_csr(index, weight, data.num_nodes)], **options)
    return steps


def create_lorentz_steps(conv, data):
    def create_step(graph):
        sizes = data.num_features, HIDDEN, 2, CLASS_COUNT
        model = GNN(*sizes, conv=conv, geometry=Lorentz(), **CONV_OPTIONS[conv]).to(DEVICE)
        return create_training_step(model, data.y, data.x, graph)

    prepared = Adjacency(data.edge_index, num_nodes=data.num_nodes)
    return {"Lorentz": create_step(data.edge_index), "Lorentz prepared": create_step(prepared)}


def capture_step(step):
    """Return `step` as a CUDA graph, or None if it synchronizes or needs much of the memory."""
    captured = CapturedFunction(lambda _: step() or torch.empty(1, device=DEVICE), DEVICE)
    for _ in range(3):
        captured(step)
    return partial(captured, step) if captured.is_enabled else None


def measure_step(step):
    """Return milliseconds and peak megabytes, which are NaN if the step runs out of memory."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        step()
        return time_workloads({"step": step}, DEVICE)["step"].ms, measure_peak_megabytes(
            step, DEVICE
        )
    except torch.OutOfMemoryError:
        return math.nan, math.nan


def measure_forms(conv, data):
    """Return the `measure_step` of each form. A library's captured form is its fastest one."""
    steps = create_pyg_steps(conv, data) | create_lorentz_steps(conv, data)
    results = {form: measure_step(step) for form, step in steps.items()}
    for form in "PyG compiled", "PyG CSR", "Lorentz prepared":
        # On the larger graph, launches take a negligible part of the time.
        if form in steps and data.num_edges == min(NODE_COUNTS):
            name = f"{form.split()[0]} captured"
            if captured := capture_step(steps[form]):
                results[name] = min(measure_step(captured), results.get(name, (math.inf,)))
    return results


def report_steps(graphs):
    eager_forms = "PyG", "PyG compiled", "PyG CSR", "Lorentz", "Lorentz prepared"
    forms = *eager_forms, "PyG captured", "Lorentz captured"
    ratios = "speedup as called", "speedup prepared", "speedup with capture"
    print_header("step", *(f"{form} ms" for form in forms), *ratios, "PyG MB", "Lorentz MB")
    speedups = []
    for data, conv in product(graphs, CONV_OPTIONS):
        results = measure_forms(conv, data)
        times = {form: ms for form, (ms, _) in results.items() if not math.isnan(ms)}
        fastest = min(times.get(form, math.inf) for form in eager_forms[:3])
        prepared = times["Lorentz prepared"]
        speedups.append(
            (
                results["PyG"][0] / times["Lorentz"],
                fastest / prepared,
                min(fastest, times.get("PyG captured", math.inf))
                / times.get("Lorentz captured", prepared),
            )
        )
        print_row(
            f"{conv}, {data.num_edges // 10**6}M edges",
            *(f"{results[form][0]:.2f}" if form in results else "" for form in forms),
            *(f"{speedup:.1f}" for speedup in speedups[-1]),
            *(f"{results[form][1]:.0f}" for form in ("PyG", "Lorentz")),
        )
    columns = ([x for x in column if math.isfinite(x)] for column in zip(*speedups, strict=True))
    means = (f"{statistics.geometric_mean(column):.2f}" for column in columns)
    print_row("geometric mean", *[""] * len(forms), *means, "", "")


def report_sums(graphs):
    print_header("weighted sum", "cuSPARSE ms", "Triton ms")
    for data in graphs:
        graph = Adjacency(data.edge_index, num_nodes=data.num_nodes).normalize_mean()
        matrix = convert_to_csr(graph.edge_index, graph.weight, data.num_nodes)
        for width in CLASS_COUNT, HIDDEN, HIDDEN + 1:
            x = torch.randn(data.num_nodes, width, device=DEVICE)
            times = [
                triton.testing.do_bench(partial(multiply, x), return_mode="median")
                for multiply in (matrix.matmul, graph.sum)
            ]
            print_row(
                f"{data.num_edges // 10**6}M edges, {width} columns", *(f"{t:.2f}" for t in times)
            )


def time_pyg_epochs(data, epoch_count):
    """A plain loop: one step, then the validation accuracy."""
    model = GCN(data.num_features, 64, 2, int(data.y.max()) + 1, dropout=0.5).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    start = time.perf_counter()
    for _ in range(epoch_count):
        model.train()
        optimizer.zero_grad()
        logits = model(data.x, data.edge_index)
        F.cross_entropy(logits[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
        model.eval()
        with torch.no_grad():
            is_correct = model(data.x, data.edge_index).argmax(1) == data.y
            is_correct[data.val_mask].float().mean().item()
    return (time.perf_counter() - start) / epoch_count


def time_train_epochs(graph, epoch_count):
    """The same network and epoch in `train`, including the warm-up and the capture."""
    network = {"conv": "gcn", "geometry": "lorentz", "hidden": 64, "layers": 2, "dropout": 0.5}
    disabled = {"smoothing": 0, "consistency": 0, "search": False, "patience": None}
    model = train(graph, epochs=epoch_count, device=DEVICE, progress=False, **network, **disabled)
    return model.history.seconds / epoch_count


def report_epochs():
    graph = load("cora")
    data = graph.data.clone().to(DEVICE)
    rounds = [(time_pyg_epochs(data, 200), time_train_epochs(graph, 200)) for _ in range(3)]
    pyg_ms, train_ms = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    print_header("epoch on Cora", "PyG loop ms", "train ms", "speedup")
    print_row("GCN", f"{pyg_ms:.2f}", f"{train_ms:.2f}", f"{pyg_ms / train_ms:.1f}")


@use_backend("triton")
def run_benchmarks(parts):
    graphs = [make_graph(count) for count in NODE_COUNTS if {"steps", "sums"} & set(parts)]
    if "steps" in parts:
        report_steps(graphs)
    if "sums" in parts:
        report_sums(graphs)
    if "epochs" in parts:
        report_epochs()


def main():
    parts = ["tests", "steps", "sums", "epochs"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts, help="default: all")
    parts = parser.parse_args().parts or parts
    if not torch.cuda.is_available():
        sys.exit("This benchmark requires a CUDA GPU, but torch finds none.")
    start = time.perf_counter()
    versions = (f"{m.__name__} {m.__version__}" for m in (torch, triton, torch_geometric))
    print(torch.cuda.get_device_name(), *versions, sep=", ", flush=True)
    exit_code = run_tests() if "tests" in parts else 0
    run_benchmarks(parts)
    print(f"\nFinished in {time.perf_counter() - start:.0f} s.")
    sys.exit(exit_code)


if __name__ == "__main__":
    main()
