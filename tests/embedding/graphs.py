"""Graphs, a custom geometry and brute-force metrics for the embedding tests."""

import random
from statistics import mean

import networkx as nx
import numpy as np
import torch
from torch_geometric.data import Data

from manifoldnn import Geometry
from manifoldnn.data import Graph


class Doubled(Geometry):
    """A geometry with only the two required methods."""

    def lift(self, v):
        return 2 * v

    def lower(self, x):
        return x / 2


class Sinh(Geometry):
    """Hyperbolic space with a `dist`, but with no `exp0`, `to_hyperboloid` or `manifold`."""

    def lift(self, v):
        return v

    def lower(self, x):
        return x

    def dist(self, x, y):
        x_time, y_time = ((1 + p.square().sum(-1)).sqrt() for p in (x, y))
        return (x_time * y_time - (x * y).sum(-1)).clamp(min=1 + 1e-12).acosh()


def generate_dag(node_count, extra_parent_probability=0.0, seed=0):
    """Return child-to-parent edges, in which each node has one or two earlier parents."""
    generator, dag = random.Random(seed), nx.DiGraph()
    dag.add_nodes_from(range(node_count))
    for child in range(1, node_count):
        parent_count = 1 + (generator.random() < extra_parent_probability)
        dag.add_edges_from((child, generator.randrange(child)) for _ in range(parent_count))
    return dag


def get_edge_index(nx_graph):
    indices = {node: index for index, node in enumerate(nx_graph)}
    edges = [[indices[u], indices[v]] for u, v in nx_graph.to_directed().edges]
    return torch.tensor(edges, dtype=torch.long).view(-1, 2).T


def create_graph(nx_graph):
    data = Data(edge_index=get_edge_index(nx_graph), num_nodes=len(nx_graph))
    if nx.is_weighted(nx_graph):
        weights = [weight for *_, weight in nx_graph.to_directed().edges(data="weight")]
        data.edge_weight = torch.tensor(weights, dtype=torch.float64)
    return Graph(
        data, np.array([str(n) for n in nx_graph], object), directed=nx_graph.is_directed()
    )


def compute_all_distances(geometry, points):
    return geometry.dist(points[:, None], points[None]).tolist()


def compute_ranking_by_brute_force(dag, distances, positives=None):
    """Return MAP and mean rank. Nodes are 0 to N - 1, and ties count against an ancestor."""
    precisions, ranks = [], []
    for node in dag:
        ancestors = nx.descendants(dag, node)  # Edges lead from a child to a parent.
        negatives = [distances[node][other] for other in dag if other not in {node, *ancestors}]
        ranked = ancestors if positives is None else positives.get(node, [])
        counts = sorted(sum(d <= distances[node][a] for d in negatives) for a in ranked)
        ranks += [count + 1 for count in counts]
        if counts:
            precisions.append(mean(i / (i + count) for i, count in enumerate(counts, 1)))
    return {"map": mean(precisions), "mean_rank": mean(ranks)}


def compute_distortion_by_brute_force(nx_graph, embeddings):
    distances = compute_all_distances(embeddings.geometry, embeddings.points)
    indices = {node: index for index, node in enumerate(nx_graph)}
    return mean(
        abs(distances[indices[source]][indices[target]] / length - 1)
        for source, lengths in nx.all_pairs_dijkstra_path_length(nx_graph)
        for target, length in lengths.items()
        if source != target
    )
