"""Table 1 of Cui and Sonthalia, and the controls that explain it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.evidence.records import Record, Records, format_mean, format_table
from manifoldnn.data import load
from manifoldnn.tasks import TASKS, Settings, Split, Task, run

DATASETS = ("karate", "cora", "pubmed")
CONVS = {"gcn": "GCN", "graph": "GC", "gated": "RGGC"}
GEOMETRIES = ("euclidean", "mixed", "lorentz")
# Mean accuracy in percent, Euclidean and then mixed, in the order of CONVS.
PUBLISHED_SCORES = {
    "karate": ((46, 47), (53, 55), (54, 57)),
    "cora": ((75, 77), (67, 78), (68, 78)),
    "pubmed": ((74, 75), (62, 73), (66, 73)),
}
LEARNING_RATES, HEADS = (0.003, 0.01, 0.03), (None, "linear", "distance")
# The grid search has separate seeds, so that no selected run is also reported.
GRID_SEEDS = (100, 101)

_PAPER_SETTINGS = {
    "hidden": 128,
    "layers": 2,
    "dropout": 0,
    "input_dropout": 0,
    "weight_decay": 0,
    "frequencies": 0,
    "smoothing": 0,
    "consistency": 0,
}
SCHEDULES: dict[str, dict[str, Any]] = {
    "10 epochs": {"epochs": 10, "val": 0},
    "converged": {"epochs": 300, "patience": 20},
}
_MEAN, _GATE = {"conv_options": {"aggr": "mean"}}, {"conv_options": {"gate": "input"}}
# Name: the changes, and the templates to which they apply.
VARIANTS: dict[str, tuple[dict[str, Any], Sequence[str]]] = {
    "euclidean": ({"geometry": "euclidean"}, list(CONVS)),
    "euclidean, mean": ({"geometry": "euclidean", **_MEAN}, ["graph", "gated"]),
    "euclidean, no head": ({"geometry": "euclidean", "head": None}, list(CONVS)),
    "euclidean, distance head": ({"geometry": "euclidean", "head": "distance"}, list(CONVS)),
    "mixed": ({"geometry": "mixed"}, list(CONVS)),
    "mixed, no head": ({"geometry": "mixed", "head": None}, list(CONVS)),
    "mixed, linear head": ({"geometry": "mixed", "head": "linear"}, list(CONVS)),
    "mixed, distance head": ({"geometry": "mixed", "head": "distance"}, list(CONVS)),
    "mixed, paper's gate": ({"geometry": "mixed", **_GATE}, ["gated"]),
    "mixed, bounded": ({"geometry": "mixed", "bounded": True}, list(CONVS)),
    "mixed, mean": ({"geometry": "mixed", **_MEAN}, ["graph", "gated"]),
    "lorentz": ({"geometry": "lorentz"}, list(CONVS)),
    "lorentz, no head": ({"geometry": "lorentz", "head": None}, list(CONVS)),
    "lorentz, paper's gate": ({"geometry": "lorentz", **_GATE}, ["gated"]),
}
CONVERGED_VARIANTS = ("euclidean", "euclidean, mean", "mixed", "lorentz")
KARATE_VARIANTS = (
    "euclidean, mean",
    "mixed, paper's gate",
    "mixed, bounded",
    "mixed, mean",
    "lorentz, paper's gate",
)


class Scores(NamedTuple):
    """The validation and test accuracy of one run."""

    val: float
    test: float


class Cell(NamedTuple):
    """One figure of a table."""

    data: str
    conv: str
    variant: str
    schedule: str = "10 epochs"

    @property
    def name(self) -> str:
        return "/".join(self)


def iter_table_cells() -> Iterator[Cell]:
    """Yield the cells of the paper's table."""
    return (Cell(*cell) for cell in product(DATASETS, CONVS, GEOMETRIES))


def iter_control_cells() -> Iterator[Cell]:
    """Yield every variant on Cora, some of them at convergence, and some on Karate."""
    for schedule, variants in zip(SCHEDULES, (VARIANTS, CONVERGED_VARIANTS), strict=True):
        for variant in variants:
            yield from (Cell("cora", conv, variant, schedule) for conv in VARIANTS[variant][1])
    yield from (Cell("karate", "gated", variant) for variant in KARATE_VARIANTS)


def run_cell(cell: Cell, seed_count: int) -> Record:
    """Select the learning rate and the head on validation, and then train on other seeds."""
    grid_seeds = GRID_SEEDS[:1] if cell.schedule == "converged" else GRID_SEEDS
    # Karate's validation nodes differ by seed, and are test nodes under other seeds.
    chosen = [
        _select_grid_point(cell, [seed] if cell.data == "karate" else grid_seeds)
        for seed in range(seed_count)
    ]
    val, test = zip(*(_score_run(cell, *p, seed) for seed, p in enumerate(chosen)), strict=True)
    return {"chosen": chosen, "val": val, "test": test}


def _select_grid_point(cell: Cell, seeds: Sequence[int]) -> tuple[float, str | None]:
    changes = VARIANTS[cell.variant][0]
    grid = product(LEARNING_RATES, [changes["head"]] if "head" in changes else HEADS)
    return max(grid, key=lambda point: np.mean([_score_run(cell, *point, s).val for s in seeds]))


@cache
def _score_run(cell: Cell, lr: float, head: str | None, seed: int) -> Scores:
    changes = VARIANTS[cell.variant][0]
    if "head" in changes:
        return _score_run(cell._replace(variant=changes["geometry"]), lr, head, seed)
    settings = Settings(conv=cell.conv, lr=lr, head=head, seed=seed)
    settings = settings.replace(**_PAPER_SETTINGS | SCHEDULES[cell.schedule] | changes)
    split_seed = seed if cell.data == "karate" else 0
    # With val=0 the last weights are kept, and only they are scored on validation.
    model = run(_create_task(cell.data, split_seed, settings.val), settings)
    val = _create_task(cell.data, split_seed, None).evaluate(model.network, "val")
    return Scores(val.score("accuracy"), model.scores["test"]["accuracy"])


@lru_cache(maxsize=4)
def _create_task(data: str, seed: int, val: float | None) -> Task:
    graph = load(data)
    split = TASKS["node"](graph, Settings()).split
    if data == "karate":
        # Karate has no validation set, so a third of its 30 test nodes becomes one.
        held_out = split.test[torch.randperm(30, generator=torch.Generator().manual_seed(seed))]
        split = Split(split.train, held_out[:10], held_out[10:])
    split = replace(split, val=split.val[:0]) if val == 0 else split
    return TASKS["node"](graph, Settings(val=val), split)


def format_paper_table(records: Records) -> str:
    """Tabulate our accuracy beside the paper's. Bold figures reach its mixed one."""
    rows = [["Data", "Layer", "Paper, Euclidean", "Paper, mixed", *map(str.title, GEOMETRIES)]]
    for data in DATASETS:
        for (conv, title), published in zip(CONVS.items(), PUBLISHED_SCORES[data], strict=True):
            row = [data, title, *map(str, published)]
            for geometry in GEOMETRIES:
                test = records.get(Cell(data, conv, geometry).name, {}).get("test")
                bold = "**" if test and 100 * np.mean(test) >= published[1] else ""
                row.append(f"{bold}{format_mean(test)}{bold}" if test else "")
            rows.append(row)
    return format_table(rows)


def format_controls(records: Records) -> str:
    """Tabulate the accuracy of each variant."""
    rows = [["Data", "Training", "Variant", *CONVS.values()]]
    for cell in dict.fromkeys(cell._replace(conv="") for cell in iter_control_cells()):
        cell_records = [records.get(cell._replace(conv=conv).name) for conv in CONVS]
        scores = [format_mean(record["test"]) if record else "" for record in cell_records]
        rows.append([cell.data, cell.schedule, cell.variant, *scores])
    return format_table(rows)


TABLE_JOBS = {cell.name: partial(run_cell, cell) for cell in iter_table_cells()}
CONTROL_JOBS = {cell.name: partial(run_cell, cell) for cell in iter_control_cells()}
