"""Euclidean against Lorentz geometry, with the same model and splits."""

from functools import partial
from typing import Any

from benchmarks.evidence.records import Record, Records, format_mean, format_table
from manifoldnn.data import load
from manifoldnn.tasks import train
from manifoldnn.tasks.metrics import METRICS

GEOMETRIES = ("euclidean", "lorentz")

# With the Fermi-Dirac decoder, distance is the only evidence for a link.
_LINKS = {
    "task": "link", "conv": "sage", "decoder": "fermi-dirac", "loss": "binary", "metric": "roc_auc",
    "lr": 0.03, "dropout": 0.0, "weight_decay": 0.0, "epochs": 120, "search": False,
}  # fmt: skip
_NODES = {"conv": "sage", "epochs": 200}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "Airport links, 4 dimensions": ("airport", _LINKS | {"hidden": 4, "frequencies": 4}),
    "Airport links, 16 dimensions": ("airport", _LINKS | {"hidden": 16, "frequencies": 4}),
    "Cora links, 16 dimensions": ("cora", _LINKS | {"hidden": 16, "input_dropout": 0.5}),
    "Disease links, 16 dimensions": ("disease", _LINKS | {"hidden": 16}),
    "Airport nodes": ("airport", _NODES),
    "Cora nodes": ("cora", _NODES),
}


def run_case(name: str, seed_count: int) -> Record:
    """Return the test scores of each geometry, per seed."""
    data, options = CASES[name]
    graph, record = load(data), {}
    for geometry in GEOMETRIES:
        models = [
            train(graph, geometry=geometry, seed=seed, progress=False, **options)
            for seed in range(seed_count)
        ]
        record["metric"] = metric = models[0].history.metric
        record[geometry] = [model.scores["test"][metric] for model in models]
    return record


def format_records(records: Records) -> str:
    """Tabulate the test scores of both geometries."""
    rows = [["Task", "Metric", "Seeds", *map(str.title, GEOMETRIES)]]
    for name in CASES:
        if record := records.get(name):
            scores = [format_mean(record[geometry]) for geometry in GEOMETRIES]
            rows.append(
                [name, METRICS[record["metric"]].title, str(len(record["lorentz"])), *scores]
            )
    return format_table(rows)


JOBS = {name: partial(run_case, name) for name in CASES}
