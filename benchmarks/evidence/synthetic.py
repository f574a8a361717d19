"""`train` against scikit-learn's and PyG's textbook baselines, on generated graphs."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import GCN, LabelPropagation
from torch_geometric.utils import coalesce, to_undirected

from benchmarks.evidence.records import Record, Records, format_mean, format_table
from manifoldnn.tasks import train

NODE_COUNT, CLASS_COUNT, VALIDATION_COUNT = 1500, 4, 300


class Scenario(NamedTuple):
    """The parameters of a generated graph.

    Attributes:
        homophily: The probability that an edge is drawn within a class.
        signal: The distance of each class mean from the origin, in standard deviations.
        label_rate: The fraction of nodes with a training label.
        width: The number of features.
        degree: The number of edges that are drawn per node.
        directed: Whether the edges are directed.
        seed_offset: The number that is added to the seed of the graph.
    """

    homophily: float
    signal: float
    label_rate: float
    width: int = 16
    degree: int = 3
    directed: bool = False
    seed_offset: int = 0


def sample_scenario(seed: int) -> Scenario:
    """Return a scenario with random parameters."""
    rng = np.random.default_rng(seed)
    return Scenario(
        homophily=rng.uniform(0, 0.9),
        signal=rng.uniform(0, 2.5),
        label_rate=np.exp(rng.uniform(np.log(0.02), np.log(0.5))),
        width=int(rng.choice([4, 16, 64, 200])),
        degree=int(rng.integers(2, 7)),
        directed=rng.random() < 0.3,
        seed_offset=seed,
    )


SCENARIOS = {
    "homophilous, few labels": Scenario(0.75, 1.0, 0.03),
    "homophilous, many labels": Scenario(0.6, 1.0, 0.5),
    "wide features, few labels": Scenario(0.6, 2.0, 0.05, width=200),
    "noise features, few labels": Scenario(0.85, 0.0, 0.05),
    "noise features, many labels": Scenario(0.7, 0.0, 0.4),
    "random edges, few labels": Scenario(0.0, 2.0, 0.05),
    "random edges, many labels": Scenario(0.0, 1.5, 0.5),
    "directed": Scenario(0.7, 1.0, 0.2, directed=True),
    "no features": Scenario(0.7, 0.0, 0.3, width=0),
    "one random column": Scenario(0.7, 0.0, 0.3, width=1),
} | {f"random parameters {index}": sample_scenario(1000 * index) for index in range(1, 11)}


def generate_graph(scenario: Scenario, seed: int) -> Data:
    """Return a stochastic block model with Gaussian features and a random split."""
    generator = torch.Generator().manual_seed(scenario.seed_offset + seed)
    y = torch.arange(NODE_COUNT) % CLASS_COUNT
    source = torch.arange(NODE_COUNT).repeat(scenario.degree)
    target = torch.randint(NODE_COUNT, source.shape, generator=generator)
    is_within = torch.rand(source.shape, generator=generator) < scenario.homophily
    edges = torch.stack([source, torch.where(is_within, target - y[target] + y[source], target)])
    data = Data(edge_index=(coalesce if scenario.directed else to_undirected)(edges), y=y)
    rank = torch.randperm(NODE_COUNT, generator=generator)
    train_count = scenario.label_rate * NODE_COUNT
    data.train_mask, data.test_mask = rank < train_count, rank >= train_count + VALIDATION_COUNT
    data.val_mask, data.num_nodes = ~(data.train_mask | data.test_mask), NODE_COUNT
    if scenario.width:
        means = torch.randn(CLASS_COUNT, scenario.width, generator=generator)
        means *= scenario.signal / means.norm(dim=1, keepdim=True)
        data.x = means[y] + torch.randn(NODE_COUNT, scenario.width, generator=generator)
    return data


def run_scenario(name: str, seed_count: int) -> Record:
    """Return the test accuracy of `train` and of each baseline, per seed."""
    record = defaultdict(list)
    for seed in range(seed_count):
        data = generate_graph(SCENARIOS[name], seed)
        model = train(data, seed=seed, progress=False)
        record["train"].append(model.scores["test"]["accuracy"])
        record["winner"].append(model.search["winner"])
        for baseline, predict in BASELINES.items():
            record[baseline].append(_compute_accuracy(predict(data), data, data.test_mask))
    return record


def _compute_accuracy(predicted: Tensor, data: Data, mask: Tensor) -> float:
    return (predicted == data.y)[mask].float().mean().item()


def _get_features(data: Data) -> Tensor:
    return torch.ones(data.num_nodes, 1) if data.x is None else data.x


def _predict_logistic_regression(data: Data) -> Tensor:
    x, mask = _get_features(data).numpy(), data.train_mask.numpy()
    return torch.from_numpy(LogisticRegression().fit(x[mask], data.y.numpy()[mask]).predict(x))


def _predict_label_propagation(data: Data) -> Tensor:
    propagation = LabelPropagation(num_layers=30, alpha=0.9)
    return propagation(data.y, to_undirected(data.edge_index), data.train_mask).argmax(1)


def _predict_gcn(data: Data) -> Tensor:
    """Kipf and Welling's model and settings, at its best validation epoch."""
    torch.manual_seed(0)
    x, edge_index, mask = _get_features(data), to_undirected(data.edge_index), data.train_mask
    model = GCN(x.size(1), 16, 2, CLASS_COUNT, dropout=0.5, cached=True)
    optimizer, predictions = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4), []
    for _ in range(200):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            model.train()(x, edge_index)[mask], data.y[mask]
        ).backward()
        optimizer.step()
        with torch.no_grad():
            predictions.append(model.eval()(x, edge_index).argmax(1))
    return max(predictions, key=lambda predicted: _compute_accuracy(predicted, data, data.val_mask))


BASELINES = {
    "logistic regression": _predict_logistic_regression,
    "label propagation": _predict_label_propagation,
    "GCN": _predict_gcn,
}
JOBS = {name: partial(run_scenario, name) for name in SCENARIOS}


def format_records(records: Records) -> str:
    """Tabulate the test accuracies, and the gain of `train` over the best baseline."""
    rows = [["Graph", "Seeds", "`train`", *BASELINES, "Gain"]]
    for name in SCENARIOS:
        if record := records.get(name):
            gain = np.mean(record["train"]) - max(np.mean(record[key]) for key in BASELINES)
            scores = [format_mean(record[key]) for key in ("train", *BASELINES)]
            rows.append([name, str(len(record["train"])), *scores, f"{100 * gain:+.1f}"])
    return format_table(rows)
