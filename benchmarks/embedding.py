"""Measure `embed_graph` with its defaults. The real graphs are read from $MANIFOLDNN_DATA/files."""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import networkx as nx
import numpy as np
import torch
from matplotlib.figure import Figure
from torch_geometric.data import Data

from benchmarks import harness
from manifoldnn import Poincare, plot
from manifoldnn.data import Graph, load
from manifoldnn.tasks import embed_graph
from manifoldnn.tasks.embedding.hierarchy import Hierarchy
from manifoldnn.tasks.embedding.ranking import score_ranking


def create_graph(edge_index, ids=None):
    node_count = int(edge_index.max()) + 1
    ids = np.array(ids or [str(node) for node in range(node_count)], object)
    return Graph(Data(edge_index=edge_index, num_nodes=node_count), ids, directed=True)


def load_nouns():
    return load("wordnet-nouns", directed=True, source_column="child", target_column="parent")


def load_mammals():
    nouns = load_nouns()
    dag = nx.DiGraph(nouns.ids[nouns.data.edge_index.T].tolist())
    ids = sorted(nx.ancestors(dag, "mammal.n.01") | {"mammal.n.01"})
    indices = {name: index for index, name in enumerate(ids)}
    edges = sorted((indices[child], indices[parent]) for child, parent in dag.subgraph(ids).edges)
    return create_graph(torch.tensor(edges).T, ids)


def generate_hierarchy(node_count, second_parent_fraction=0.0, root_count=1):
    """Give each node but the roots a random earlier parent, and a fraction of them a second one."""
    generator = torch.Generator().manual_seed(0)
    children = torch.arange(root_count, node_count)
    has_second_parent = torch.rand(len(children), generator=generator) < second_parent_fraction
    children = torch.cat([children, children[has_second_parent]])
    fractions = torch.rand(len(children), dtype=torch.float64, generator=generator)
    return create_graph(torch.stack([children, (fractions * children).long()]))


def time_embedding(graph, **options):
    """Return the scores, and the seconds of training and scoring."""
    start = time.perf_counter()
    scores = embed_graph(graph, progress=False, **options).scores
    return scores, f"{time.perf_counter() - start:.0f}"


def format_ranking(scores, prefix=""):
    return f"{scores[prefix + 'map']:.3f}", f"{scores[prefix + 'mean_rank']:.2f}"


def measure_wordnet(options):
    harness.print_header("Hierarchy", "Geometry", "MAP", "Mean rank", "Seconds")
    scores, seconds = time_embedding(load_nouns(), geometry=options.geometry)
    harness.print_row("WordNet nouns", options.geometry, *format_ranking(scores), seconds)


def measure_mammals(options):
    graph = load_mammals()
    harness.print_header("Method", "Dimension", "MAP", "Mean rank", "Seconds")
    for geometry in "lorentz", "euclidean":
        for dim in 2, 10:
            scores, seconds = time_embedding(graph, geometry=geometry, dim=dim)
            harness.print_row(geometry, dim, *format_ranking(scores), seconds)
        scores, seconds = time_embedding(graph, geometry=geometry, holdout=0.1)
        harness.print_row(
            f"{geometry}, held-out edges", 10, *format_ranking(scores, "holdout_"), seconds
        )
    if options.gensim_python:
        scores, seconds = time_gensim(options.gensim_python, graph, dim=10, epochs=100)
        harness.print_row("gensim, 100 epochs", 10, *format_ranking(scores), seconds)


def time_gensim(python, graph, dim, epochs):
    """Train gensim on the same closure, and score it with the same metric."""
    hierarchy = Hierarchy(graph.data.edge_index, graph.ids)
    pairs = torch.stack(hierarchy.ancestors.gather_entries(torch.arange(graph.num_nodes)), 1)
    with tempfile.TemporaryDirectory() as directory:
        paths = Path(directory, "pairs.npy"), Path(directory, "points.npy")
        np.save(paths[0], pairs.numpy())
        script = Path(__file__).with_name("embedding_gensim.py")
        start = time.perf_counter()
        subprocess.run([python, script, *paths, str(dim), str(epochs)], check=True)
        seconds = f"{time.perf_counter() - start:.0f}"
        points = torch.from_numpy(np.load(paths[1]))
    queries = pairs[:, 0].unique()
    return score_ranking(Poincare(), points, hierarchy, hierarchy.ancestors, queries), seconds


def measure_shapes(options):
    nodes = torch.arange(1, 3000)
    graphs = {
        "Chain": create_graph(torch.stack([nodes, nodes - 1])[:, :499]),
        "Star": create_graph(torch.stack([nodes, nodes * 0])),
        "Binary tree": create_graph(torch.stack([nodes, (nodes - 1) // 2])),
        "Forest of 300 trees": generate_hierarchy(3000, root_count=300),
        "10% with a second, random parent": generate_hierarchy(3000, 0.1),
        "50% with a second, random parent": generate_hierarchy(3000, 0.5),
    }
    harness.print_header("Hierarchy", "Nodes", "MAP", "Mean rank", "Seconds")
    for name, graph in graphs.items():
        scores, seconds = time_embedding(graph, geometry=options.geometry)
        harness.print_row(name, graph.num_nodes, *format_ranking(scores), seconds)


def measure_distortion(options):
    harness.print_header("Graph", "Geometry", "Distortion", "Seconds")
    for name in options.graphs:
        scores, seconds = time_embedding(load(name), objective="distance", geometry=options.factors)
        harness.print_row(name, " x ".join(options.factors), f"{scores['distortion']:.4f}", seconds)


def measure_scaling(options):
    embed_graph(generate_hierarchy(100), epochs=1, progress=False)  # Loads the kernels.
    harness.print_header("Nodes", "Closure", "MAP", "Mean rank", "Seconds", "MB")
    for node_count in options.nodes:
        graph, results = generate_hierarchy(node_count), []
        closure_size = len(Hierarchy(graph.data.edge_index, graph.ids).ancestors.values)

        def run_embedding(graph=graph, results=results):
            results.extend(time_embedding(graph, epochs=options.epochs))

        megabytes = harness.measure_peak_megabytes(run_embedding, torch.device("cpu"))
        scores, seconds = results
        sizes = f"{node_count:,}", f"{closure_size:,}"
        harness.print_row(*sizes, *format_ranking(scores), seconds, f"{megabytes:.0f}")


def draw_mammals(options):
    embeddings = embed_graph(load_mammals(), progress=False)
    embeddings.ids[:] = [name.rsplit(".", 2)[0].replace("_", " ") for name in embeddings.ids]
    ax = Figure(figsize=(5.6, 5.9), layout="compressed").subplots()
    title = f"The {len(embeddings.ids):,} mammals of WordNet 3.0"
    plot.hierarchy(embeddings, max_names=24, title=title, ax=ax).savefig(options.out, dpi=150)


SUITES = {
    "wordnet": measure_wordnet,
    "mammals": measure_mammals,
    "shapes": measure_shapes,
    "distortion": measure_distortion,
    "scaling": measure_scaling,
    "figure": draw_mammals,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embedding", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--geometry", default="lorentz", help="for wordnet and shapes")
    parser.add_argument("--gensim-python", help="for mammals: an interpreter that has gensim")
    parser.add_argument("--graphs", nargs="+", default=["cs-phds", "power"], help="for distortion")
    parser.add_argument(
        "--factors", nargs="+", default=["lorentz", "sphere"], help="for distortion"
    )
    parser.add_argument(
        "--nodes", nargs="+", type=int, default=[10**4, 10**5, 10**6], help="for scaling"
    )
    parser.add_argument("--epochs", type=int, default=2, help="for scaling")
    parser.add_argument("--out", default="docs/images/hierarchy.png", help="for figure")
    arguments = parser.parse_args()
    SUITES[arguments.suite](arguments)
