"""`train` with its defaults on public data sets. Each split has its own search."""

import os
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from benchmarks.evidence.records import Record, Records, format_mean, format_table
from manifoldnn.data import Graph, load
from manifoldnn.tasks import Model, train
from manifoldnn.tasks.metrics import METRICS, Predictions

# The data set's name: its title, and the arguments of `train` that define the benchmark.
BENCHMARKS: dict[str, tuple[str, dict[str, str]]] = {
    "cora": ("Cora nodes", {}),
    "pubmed": ("PubMed nodes", {}),
    "airport": ("Airport nodes", {}),
    "texas": ("Texas nodes", {}),
    "wisconsin": ("Wisconsin nodes", {}),
    "minesweeper": ("Minesweeper nodes", {"metric": "roc_auc"}),
    "bitcoin-otc": ("Bitcoin-OTC signs", {"task": "edge"}),
    "esol": ("ESOL molecules", {}),
}


def load_benchmark(name: str) -> Graph:
    """Load a data set from `$MANIFOLDNN_DATA`."""
    root = Path(os.environ.get("MANIFOLDNN_DATA", "."))
    if name not in ("minesweeper", "wisconsin"):
        return load(name)
    with np.load(root / "heterophilous" / f"{name}.npz") as file:
        arrays = {key: torch.from_numpy(array) for key, array in file.items()}
    masks = {f"{part}_mask": arrays[f"{part}_masks"].T for part in ("train", "val", "test")}
    edge_index = to_undirected(arrays["edges"].T)
    return load(Data(arrays["node_features"], edge_index, y=arrays["node_labels"], **masks))


def run_benchmark(name: str, seed_count: int) -> Record:
    """Return the test score, the winning candidate, the baselines and the CPU time per seed."""
    graph, record, baselines = load_benchmark(name), defaultdict(list), defaultdict(list)
    for seed in range(seed_count):
        start_time = time.process_time()
        model = train(graph, seed=seed, progress=False, **BENCHMARKS[name][1])
        record["cpu_seconds"].append(time.process_time() - start_time)
        record["test"].append(model.scores["test"][model.history.metric])
        record["winner"].append(model.search.get("winner"))
        for baseline, score in model.evaluation["baselines"].items():
            baselines[baseline].append(score)
        if model.schema.task == "edge":
            baselines["gradient boosting"].append(score_gradient_boosting(graph, model))
    return {"metric": model.history.metric, "baselines": baselines, **record}


def score_gradient_boosting(graph: Graph, model: Model) -> float:
    """Score gradient boosting on the counts of each sign at both endpoints, on `model`'s split."""
    assert model.split is not None
    edges, signs = graph.data.edge_index.numpy(), graph.data.edge_y.numpy()
    train_edges, test_edges = model.split.train.numpy(), model.split.test.numpy()
    one_hot = np.zeros((len(signs), 2))
    one_hot[train_edges, signs[train_edges]] = 1
    outgoing, incoming = np.zeros((2, graph.num_nodes, 2))
    np.add.at(outgoing, edges[0], one_hot)
    np.add.at(incoming, edges[1], one_hot)
    source, target = edges
    features = np.hstack(
        [outgoing[source] - one_hot, incoming[source], outgoing[target], incoming[target] - one_hot]
    )
    classifier = HistGradientBoostingClassifier(random_state=0)
    classifier.fit(features[train_edges], signs[train_edges])
    logits = np.log(classifier.predict_proba(features[test_edges]))
    return Predictions(signs[test_edges], logits).score(model.history.metric)


def format_records(records: Records) -> str:
    """Tabulate each benchmark's test score beside its best baseline."""
    rows = [["Data", "Metric", "Splits", "`train`", "Best baseline"]]
    for name, (title, _) in BENCHMARKS.items():
        if record := records.get(name):
            metric, baselines = METRICS[record["metric"]], record["baselines"]
            best = max(baselines, key=lambda key: metric.sign * np.mean(baselines[key]))  # noqa: B023
            scores = [format_mean(s, record["metric"]) for s in (record["test"], baselines[best])]
            rows.append(
                [title, metric.title, str(len(record["test"])), scores[0], f"{scores[1]} ({best})"]
            )
    return format_table(rows)


JOBS = {name: partial(run_benchmark, name) for name in BENCHMARKS}
