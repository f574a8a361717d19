"""Link ranking: `python -m benchmarks.links cora`, `recommend FILE` or `suggest`.

`recommend` takes a table of (user, item) rows, such as Amazon-CD. `suggest` needs Linux.
"""

import argparse
import resource
import time
from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
import torch
from torch_geometric.data import Data

from manifoldnn.data import Graph, load
from manifoldnn.tasks import TASKS, Settings, Split, run, train

METRICS = ["recall@10", "recall@20", "ndcg@20", "mrr", "roc_auc"]
TEST_FRACTION, VAL_FRACTION = 0.2, 0.03


def score_baselines(task):
    return {name: predictions.scores(METRICS) for name, predictions in task.heuristics().items()}


@torch.no_grad()
def score_by_distance(model, task):
    """Returns the test metrics of ranking by distance, without the decoder's heuristics."""
    batch, network = next(task.with_settings(model.settings).batches("test")), model.network
    score = partial(network.score_points, batch.encode_nodes(network))
    return {name: v.mean() for name, v in batch.evaluator.compute_query_scores(score).items()}


def print_scores(scores):
    table = pd.DataFrame(scores).T.reindex(columns=METRICS)
    print(table.to_string(float_format="{:.4f}".format, na_rep=""), flush=True)


def benchmark_cora(arguments):
    """Trains with the defaults on several random splits, and prints the mean test scores."""
    graph, tables = load("cora"), []
    for seed in range(arguments.seeds):
        start = time.perf_counter()
        model = train(graph, "link", seed=seed, progress=False)
        print(f"Seed {seed}: {model.search['winner']}, {time.perf_counter() - start:.0f} s")
        task = TASKS["link"](graph, model.settings, model.split)
        scores = {"default": model.scores["test"], **score_baselines(task)}
        print_scores(scores)
        tables.append(pd.DataFrame(scores))
    print("Mean")
    print_scores(sum(tables) / len(tables))


def split_per_user(graph, seed):
    """Holds out `TEST_FRACTION` of each user's links, and validates on part of the remainder."""
    users, generator = graph.data.edge_index[0].numpy(), np.random.default_rng(seed)
    columns = generator.permutation(np.flatnonzero(users < graph.num_sources))
    groups = pd.Series(users[columns]).groupby(users[columns])
    is_test = (groups.cumcount() < (TEST_FRACTION * groups.transform("size")).round()).to_numpy()
    is_val = ~is_test & (generator.random(len(columns)) < VAL_FRACTION)
    return Split(columns[~is_test & ~is_val], columns[is_val], columns[is_test], "per user")


def benchmark_recommendation(arguments):
    """Trains the default model in 50 dimensions, and the same model in other geometries."""
    graph, settings = load(arguments.file, bipartite=True), Settings(hidden=50)
    task = TASKS["link"](graph, settings, split_per_user(graph, settings.seed))
    start = time.perf_counter()
    model = default = train(graph, "link", settings, items=task.split, progress=False)
    for geometry in [None, *arguments.geometries]:
        if geometry:
            start = time.perf_counter()
            model = run(task, default.settings.replace(geometry=geometry))
        history, name = model.history, model.settings.geometry
        print(
            f"{name}: {time.perf_counter() - start:.0f} s, epoch {history.best_epoch} of "
            f"{len(history.val_score)}, validation NDCG@20 {max(history.val_score):.4f}"
        )
        distances = score_by_distance(model, task)
        print_scores({name: model.scores["test"], f"{name}, distances alone": distances})
    print_scores(score_baselines(task))


def benchmark_suggestions(arguments):
    """Times the top ten of each node of a Barabasi-Albert graph with 32 random features."""
    torch.manual_seed(0)
    edges = torch.tensor(list(nx.barabasi_albert_graph(arguments.nodes, 5, seed=0).edges)).T
    data = Data(
        x=torch.randn(arguments.nodes, 32), edge_index=torch.randperm(arguments.nodes)[edges]
    )
    graph = Graph.from_pyg(data, directed=False)
    model = train(graph, "link", epochs=1, val=0, test=0, progress=False)
    start, cpu_start = time.perf_counter(), time.process_time()
    row_count = len(model.predict(graph, top=10))
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"{row_count:,} suggestions in {seconds:.0f} s ({cpu_seconds:.0f} CPU s); "
        f"peak memory {peak_gigabytes:.2f} GB, including training"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def add_command(name, function):
        command = commands.add_parser(name, help=function.__doc__)
        command.set_defaults(function=function)
        return command

    add_command("cora", benchmark_cora).add_argument("--seeds", type=int, default=3)
    recommend = add_command("recommend", benchmark_recommendation)
    recommend.add_argument("file")
    recommend.add_argument("--geometries", nargs="*", default=["euclidean"])
    add_command("suggest", benchmark_suggestions).add_argument("--nodes", type=int, default=100_000)
    arguments = parser.parse_args()
    arguments.function(arguments)


if __name__ == "__main__":
    main()
