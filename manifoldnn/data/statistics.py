"""Counts and structural statistics of a graph, in memory proportional to its size."""

from itertools import combinations
from typing import Any

import numpy as np
from scipy.sparse import csgraph, csr_array

from manifoldnn.data.graph import SPLIT_NAMES, Graph
from manifoldnn.data.loading import Source, read_source
from manifoldnn.data.options import ReadOptions
from manifoldnn.data.targets import Targets

_SAMPLE_SIZE = 40  # One search per node; all 91,390 quadruples are evaluated.


def inspect(graph: Source, *, seed: int = 0, **options: object) -> dict[str, Any]:
    """Describes a graph in JSON values.

    Args:
        graph: A `Graph`, or any other source of `load`. A file is read without importing torch.
        seed: Selects the nodes from which hyperbolicity is estimated.
        **options: The fields of `ReadOptions`.

    Returns:
        A dictionary with these keys. Statistics ignore weights and direction, and one that is
        undefined is `None`.

        - `name`, `graphs`, `nodes`, `edges`, `directed`, `weighted`, `self_loops`. An undirected
            edge counts once. `sources`, `targets`: the size of each side of a bipartite graph.
        - `features`, `edge_features`: the number of raw columns.
        - `target_type`, `edge_target_type`. `classes`, `edge_classes`: the number of classes or
            labels. `class_counts`, `edge_class_counts`: the size of each. `labelled`: the number
            of nodes, or graphs, that have a target.
        - `split`: the number of `train`, `val` and `test` nodes, or else edges, in the source's
            own split (its first, if it has several).
        - `degree`: the `min`, `median`, `mean` and `max` number of neighbors, and the number of
            `isolated` nodes.
        - `components`: their `count`, and the number of nodes in the `largest`.
        - `homophily`: the fraction of edges between labeled nodes that are within a class
            (`edge`), and that fraction `adjusted` so that chance is 0 and the maximum is 1.
        - `hyperbolicity`: Gromov's four-point delta in the largest component, over all quadruples
            of `sampled_nodes` nodes: its maximum `delta` (a lower bound, and 0 on a tree), its
            `mean`, the sample's `diameter`, and `relative` = 2 `delta` / `diameter`.
        - `reading`: how the source was read.
    """
    graph = read_source(graph, ReadOptions.from_json(options), ReadOptions())
    source, target = _get_array(graph, "edge_index")
    is_counted = (source <= target) | graph.directed
    adjacency = build_simple_graph(source, target, graph.num_nodes)
    degrees = np.diff(adjacency.indptr)
    component_count, components = csgraph.connected_components(adjacency, connection="strong")
    largest = np.flatnonzero(components == np.bincount(components).argmax())
    targets = edge_targets = homophily = None
    if graph.target_type:
        targets = Targets(graph.target_type, _get_array(graph, "y"), graph.classes)
        if targets.type == "class" and not hasattr(graph.data, "num_graphs"):
            homophily = _compute_homophily(adjacency, targets.values)
    if graph.edge_target_type:
        edge_y = _get_array(graph, "edge_y")[is_counted]
        edge_targets = Targets(graph.edge_target_type, edge_y, graph.edge_classes)
    class_counts, edge_class_counts = _count_classes(targets), _count_classes(edge_targets)
    return {
        "name": graph.name,
        "graphs": graph.num_graphs,
        "nodes": graph.num_nodes,
        "sources": graph.num_sources,
        "targets": None if graph.num_sources is None else graph.num_nodes - graph.num_sources,
        "edges": graph.num_edges,
        "directed": graph.directed,
        "weighted": getattr(graph.data, "edge_weight", None) is not None,
        "self_loops": int((source == target).sum()),
        "features": graph.num_features,
        "edge_features": graph.num_edge_features,
        "target_type": graph.target_type,
        "classes": len(class_counts),
        "labelled": int(targets.is_labeled.sum()) if targets else 0,
        "class_counts": class_counts,
        "edge_target_type": graph.edge_target_type,
        "edge_classes": len(edge_class_counts),
        "edge_class_counts": edge_class_counts,
        "split": _count_split(graph, "", slice(None)) or _count_split(graph, "edge_", is_counted),
        "degree": {
            "min": int(degrees.min()),
            "median": float(np.median(degrees)),
            "mean": float(degrees.mean()),
            "max": int(degrees.max()),
            "isolated": int((degrees == 0).sum()),
        },
        "components": {"count": int(component_count), "largest": len(largest)},
        "homophily": homophily,
        "hyperbolicity": _estimate_hyperbolicity(adjacency, largest, seed),
        "reading": graph.reading,
    }


def _get_array(graph: Graph, key: str) -> np.ndarray:
    values = getattr(graph.data, key)
    return values if isinstance(values, np.ndarray) else values.numpy(force=True)


def build_simple_graph(
    source: np.ndarray, target: np.ndarray, node_count: int, dtype: type = np.float64
) -> csr_array:
    """Returns the symmetric adjacency matrix, without self-loops or repeated edges."""
    is_not_loop = source != target
    entries = np.ones(is_not_loop.sum(), bool), (source[is_not_loop], target[is_not_loop])
    adjacency = csr_array(entries, shape=(node_count, node_count))
    return (adjacency + adjacency.T).astype(dtype)


def _count_classes(targets: Targets | None) -> dict[str, int]:
    if targets is None or targets.type == "regression":
        return {}
    if targets.type == "class":
        counts = np.bincount(targets.values[targets.is_labeled], minlength=len(targets.names))
    else:
        counts = (targets.values == 1).sum(0)
    return dict(zip(targets.names, counts.tolist(), strict=True))


def _count_split(graph: Graph, prefix: str, rows: np.ndarray | slice) -> dict[str, int] | None:
    keys = {name: f"{prefix}{name}_mask" for name in SPLIT_NAMES}
    masks = {name: _get_array(graph, k)[rows] for name, k in keys.items() if hasattr(graph.data, k)}
    counts = {name: int(np.ravel(mask.sum(0))[0]) for name, mask in masks.items()}
    return dict.fromkeys(SPLIT_NAMES, 0) | counts if counts else None


def _compute_homophily(adjacency: csr_array, labels: np.ndarray) -> dict[str, float | None] | None:
    first, second = np.repeat(labels, np.diff(adjacency.indptr)), labels[adjacency.indices]
    is_labeled = (first >= 0) & (second >= 0)
    if not is_labeled.any():
        return None
    fraction = float((first[is_labeled] == second[is_labeled]).mean())
    chance = float(((np.bincount(first[is_labeled]) / is_labeled.sum()) ** 2).sum())
    return {
        "edge": fraction,
        "adjusted": (fraction - chance) / (1 - chance) if chance < 1 else None,
    }


def _estimate_hyperbolicity(
    adjacency: csr_array, component: np.ndarray, seed: int
) -> dict[str, float] | None:
    if len(component) < 4:
        return None
    size = min(_SAMPLE_SIZE, len(component))
    sample = np.random.default_rng(seed).choice(component, size, replace=False)
    hops = np.stack([_compute_hop_counts(adjacency, start, sample) for start in sample])
    a, b, c, d = np.array(list(combinations(range(size), 4))).T
    sums = np.sort([hops[a, b] + hops[c, d], hops[a, c] + hops[b, d], hops[a, d] + hops[b, c]], 0)
    delta = (sums[2] - sums[1]) / 2
    return {
        "delta": float(delta.max()),
        "mean": float(delta.mean()),
        "diameter": int(hops.max()),
        "relative": float(2 * delta.max() / hops.max()),
        "sampled_nodes": size,
    }


def _compute_hop_counts(adjacency: csr_array, start: int, targets: np.ndarray) -> np.ndarray:
    """Returns depths in a breadth-first tree, which costs less than `csgraph.shortest_path`."""
    _, ancestors = csgraph.breadth_first_order(adjacency, start)
    hops = (ancestors >= 0).astype(np.int32)
    ancestors[ancestors < 0] = start
    # Pointer jumping: each pass doubles the stride, so a long path takes few passes.
    while (ancestors[targets] != start).any():
        hops, ancestors = hops + hops[ancestors], ancestors[ancestors]
    return hops[targets]
