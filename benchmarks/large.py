"""Sampled training and layer-wise inference on generated graphs: `python -m benchmarks.large`.

Each graph is written as NumPy files. A new process then calls `load`, `train` and `predict` on it.
The largest graph needs 2.4 GB of temporary disk space. Linux only.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np

EDGES_PER_NODE, FEATURE_COUNT, CLASS_COUNT, BATCH_SIZE, STEP_COUNT = 20, 128, 8, 1024, 100
FIXED_MODEL = {"geometry": "lorentz", "layers": 2, "search": False, "progress": False}
SETTINGS = FIXED_MODEL | {"batch_size": BATCH_SIZE, "fanout": 10, "epochs": 1, "val": 0}


def generate_graph(directory, node_count):
    """Writes a graph with power-law degrees (exponent 3) and 70% of edges within a class."""
    directory.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    # Shuffled indices, so that neither hubs nor classes are contiguous in memory.
    permutation = generator.permutation(node_count)
    y = np.empty(node_count, np.int64)
    y[permutation] = np.arange(node_count) % CLASS_COUNT

    def create_array(name, dtype, *shape):
        return np.lib.format.open_memmap(directory / f"{name}.npy", "w+", dtype, shape)

    x = create_array("x", np.float32, node_count, FEATURE_COUNT)
    class_means = generator.normal(0, 0.1, (CLASS_COUNT, FEATURE_COUNT))
    for rows in np.array_split(np.arange(node_count), 100):
        noise = generator.standard_normal((len(rows), FEATURE_COUNT), np.float32)
        x[rows] = class_means[y[rows]] + noise
    edges = create_array("edge_index", np.int64, 2, 2 * node_count * EDGES_PER_NODE)
    edges = edges.reshape(2, 2, EDGES_PER_NODE, node_count)
    for chunk in range(EDGES_PER_NODE):
        ranks = generator.random((2, node_count)) ** 2 * (node_count // CLASS_COUNT)
        classes = generator.integers(CLASS_COUNT, size=(2, node_count))
        classes[1] = np.where(generator.random(node_count) < 0.7, classes[0], classes[1])
        edges[:, 0, chunk] = permutation[ranks.astype(np.int64) * CLASS_COUNT + classes]
        edges[:, 1, chunk] = edges[::-1, 0, chunk]
    train_count = min(BATCH_SIZE * STEP_COUNT, node_count // 2)
    np.save(directory / "y.npy", y)
    np.save(directory / "test_mask.npy", np.zeros(node_count, bool))
    np.save(directory / "train_mask.npy", np.arange(node_count) < train_count)


def measure_graph(directory, conv, hidden):
    from manifoldnn.data import load
    from manifoldnn.tasks import train
    from manifoldnn.tasks.minibatch.batch import SampledBatch

    seconds, options = Counter(), SETTINGS | {"conv": conv, "hidden": hidden}

    def add_timer(name, function):
        def call_with_timer(*args, **kwargs):
            start_time = time.perf_counter()
            result = function(*args, **kwargs)
            seconds[name] += time.perf_counter() - start_time
            return result

        return call_with_timer

    with tempfile.TemporaryDirectory() as warmup_directory:
        generate_graph(Path(warmup_directory), 8000)
        train(warmup_directory, **options).predict(warmup_directory)

    graph = add_timer("load", load)(directory)
    with mock.patch.object(
        SampledBatch, "sample_subgraph", add_timer("sample", SampledBatch.sample_subgraph)
    ):
        model = add_timer("train", train)(graph, **options)
    table = add_timer("predict", model.predict)(graph)
    step_seconds, train_count = model.history.seconds, len(model.split.train)
    held_out = table[table["split"] != "train"]
    peak_bytes = 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    return {
        "Nodes": f"{graph.num_nodes:,}",
        "Undirected edges": f"{len(graph.data.edge_index[0]) // 2:,}",
        "Open and validate the files, s": f"{seconds['load']:.1f}",
        "Fit the scaling and index the edges, s": f"{seconds['train'] - step_seconds:.1f}",
        "One step, ms": f"{1e3 * step_seconds / np.ceil(train_count / BATCH_SIZE):.0f}",
        "of which sampling": f"{seconds['sample'] / step_seconds:.0%}",
        "Predict all nodes, s": f"{seconds['predict']:.1f}",
        "Accuracy on the other nodes": f"{(held_out['predicted'] == held_out['label']).mean():.1%}",
        "Peak memory with mapped files, GB": f"{peak_bytes / 1e9:.1f}",
    }


def compare_accuracy_on_cora(seed_count):
    from manifoldnn.data import load
    from manifoldnn.tasks import train

    graph = load("cora")
    print("| Template | Full batch | Sampled |\n|---|---|---|")
    for conv in "gcn", "sage":
        cells = []
        for batch_size in None, 64:
            options = FIXED_MODEL | {"conv": conv, "batch_size": batch_size}
            options |= {"smoothing": 0, "consistency": 0, "dropout": 0.5, "input_dropout": 0.5}
            models = [train(graph, seed=seed, **options) for seed in range(seed_count)]
            scores = [100 * model.scores["test"]["accuracy"] for model in models]
            cells.append(f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}")
        print(f"| {conv} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[200_000, 2_000_000])
    parser.add_argument("--conv", default="sage")
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--keep", type=Path, help="a directory in which to cache the graphs")
    parser.add_argument("--cora", action="store_true", help="compare accuracy on Cora instead")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.cora:
        compare_accuracy_on_cora(seed_count=5)
        return
    if args.measure:
        print(json.dumps(measure_graph(args.measure, args.conv, args.hidden)))
        return
    columns = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for node_count in args.nodes:
            directory = (args.keep or Path(temporary_directory)) / str(node_count)
            if not (directory / "train_mask.npy").exists():
                generate_graph(directory, node_count)
            command = [sys.executable, "-m", "benchmarks.large", *sys.argv[1:]]
            columns.append(json.loads(subprocess.check_output([*command, "--measure", directory])))
    for index, name in enumerate(columns[0]):
        print(f"| {name} | {' | '.join(column[name] for column in columns)} |")
        if index == 0:
            print("|---" * (1 + len(columns)) + "|")


if __name__ == "__main__":
    main()
