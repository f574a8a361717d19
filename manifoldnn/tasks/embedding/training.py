"""`embed_graph`, and the training loop that all objectives and geometries share."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Literal

import torch
from torch import Tensor

from manifoldnn.data import DataError, Graph, ReadOptions, load
from manifoldnn.geometry import Euclidean, Geometry
from manifoldnn.kernels.device import fork_rng_with_seed
from manifoldnn.tasks.embedding.distance_objective import DistanceObjective
from manifoldnn.tasks.embedding.geometries import (
    GeometrySpec,
    build_geometry,
    make_curvatures_learnable,
)
from manifoldnn.tasks.embedding.hierarchy import Hierarchy
from manifoldnn.tasks.embedding.hierarchy_objective import HierarchyObjective
from manifoldnn.tasks.embedding.node_embeddings import NodeEmbeddings
from manifoldnn.tasks.embedding.objective import STEPS_PER_EPOCH, Objective
from manifoldnn.tasks.embedding.shortest_paths import GraphMetric
from manifoldnn.tasks.resolvers import Source, resolve_device
from manifoldnn.tasks.training.interrupts import track_interrupts
from manifoldnn.tasks.training.loop import create_progress_bar
from manifoldnn.tasks.training.training_run import Interrupted

MAX_DIM = 1024
_WARMUP_FRACTION = 0.02
# In a hierarchy, a node can be both a child and a parent. Of parallel edges, the shortest counts.
READ_DEFAULTS = {
    "hierarchy": ReadOptions(directed=True, bipartite=False),
    "distance": ReadOptions(merge_weights="min"),
}


def embed_graph(
    data: Source,
    objective: Literal["hierarchy", "distance"] = "hierarchy",
    geometry: GeometrySpec = "lorentz",
    dim: int = 10,
    *,
    epochs: int | None = None,
    holdout: float = 0.0,
    compare_flat: bool = False,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: bool = True,
) -> NodeEmbeddings:
    """Learn one point per node. Node features and labels are not used.

    Args:
        data: Anything that `manifoldnn.data.load` reads, or a `Graph`.
        objective: `"hierarchy"` makes each node nearer to its ancestors than to other nodes; each
            edge leads from a child to a parent. `"distance"` matches shortest-path distances,
            with edge weights as lengths and directions ignored.
        geometry: A name, an object, or a list of these for their `Product`. An object is copied.
            `"distance"` learns each curvature, unless its constructor was given a curvature
            without `learnable=True`, or `learnable=False`.
        dim: The dimension, summed over the factors of a product.
        epochs: The number of epochs. The default depends on the objective and the node count.
        holdout: For a hierarchy, the fraction of edges to exclude from training and score.
        compare_flat: Also train in `Euclidean` with the same dimension, epochs and seed, and
            report those scores with the prefix `flat_`.
        seed: Fixes the result for one device and thread count.
        device: The device to train on. It must support float64.
        progress: Whether to show a progress bar on stderr.

    Returns:
        The float64 points on the CPU, with their ids, geometry and scores.

    Raises:
        DataError: If the graph has no edge, a hierarchy has a cycle, or a length is not positive.
        Interrupted: On Ctrl-C during training. Its `model` is the `NodeEmbeddings` so far.
    """
    _validate_arguments(objective, dim, epochs, holdout, seed)
    device, geometry = resolve_device(device), build_geometry(geometry)
    graph = data if isinstance(data, Graph) else load(data, defaults=READ_DEFAULTS[objective])

    create_objective: Callable[[Geometry, int, torch.device], Objective]
    if objective == "distance":
        geometry = make_curvatures_learnable(geometry)
        create_objective = partial(DistanceObjective, GraphMetric(graph))
    else:
        hierarchy = Hierarchy(_get_child_to_parent_edges(graph), graph.ids)
        _warn_if_reversed(hierarchy)
        with fork_rng_with_seed(seed, device):
            remaining, held_out = hierarchy.split_edges(holdout) if holdout else (hierarchy, None)
        create_objective = partial(HierarchyObjective, hierarchy, remaining, held_out)

    with fork_rng_with_seed(seed, device):
        training_objective = create_objective(geometry.double(), dim, device)
        epoch_count = epochs or training_objective.default_epoch_count

        def create_embeddings() -> NodeEmbeddings:
            learned_geometry, points = training_objective.compute_embedding()
            learned_geometry.requires_grad_(False)
            ids, edge_index = graph.unique_ids, training_objective.edge_index
            return NodeEmbeddings(ids, points, learned_geometry, {}, edge_index, objective)

        result = None
        try:
            _optimize(training_objective, epoch_count, progress)
            result = create_embeddings()
            result.scores = training_objective.compute_scores(result.geometry, result.points)
            if compare_flat:
                with fork_rng_with_seed(seed, device):
                    training_objective = create_objective(Euclidean(), dim, device)
                    _optimize(training_objective, epoch_count, progress)
                    flat_embedding = training_objective.compute_embedding()
                    scores = training_objective.compute_scores(*flat_embedding)
                result.scores |= {f"flat_{name}": value for name, value in scores.items()}
        except KeyboardInterrupt:
            raise Interrupted(result or create_embeddings()) from None  # type: ignore[arg-type]
    return result


@torch.enable_grad()
def _optimize(objective: Objective, epoch_count: int, progress: bool) -> None:
    """Run Adam with a linear warmup, and a linear decay to zero."""
    optimizer, step_count = objective.optimizer, epoch_count * STEPS_PER_EPOCH
    warmup_count = math.ceil(_WARMUP_FRACTION * step_count)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup_count, 1) * (1 - step / step_count)
    )
    progress_bar = create_progress_bar(epoch_count, "epoch", progress)
    with progress_bar, track_interrupts() as raise_if_interrupted:
        for epoch in range(epoch_count):
            for _ in range(STEPS_PER_EPOCH):
                raise_if_interrupted()
                optimizer.zero_grad()
                loss = objective.compute_loss()
                if not loss.isfinite():
                    raise FloatingPointError(
                        f"The loss is {loss.item()} in epoch {epoch + 1}. Check that the "
                        "geometry's `dist` and its gradient are finite, with `check_geometry`."
                    )
                loss.backward()
                optimizer.step()
                scheduler.step()
            progress_bar.set_postfix_str(f"loss {loss.item():.4f}", refresh=False)
            progress_bar.update()


def _validate_arguments(
    objective: str, dim: int, epochs: int | None, holdout: float, seed: int
) -> None:
    if objective not in READ_DEFAULTS:
        raise ValueError(f"objective must be 'hierarchy' or 'distance', but is {objective!r}.")
    min_dim = 2 if objective == "hierarchy" else 1
    if not isinstance(dim, Integral) or not min_dim <= dim <= MAX_DIM:
        raise ValueError(f"dim must be an integer from {min_dim} to {MAX_DIM}, but is {dim!r}.")
    if epochs is not None and (not isinstance(epochs, Integral) or epochs < 1):
        raise ValueError(f"epochs must be a positive integer, but is {epochs!r}.")
    if not isinstance(seed, Integral) or not 0 <= seed < 2**63:
        raise ValueError(f"seed must be a non-negative 63-bit integer, but is {seed!r}.")
    if not 0 <= holdout < 1:
        raise ValueError(f"holdout must be at least 0 and below 1, but is {holdout!r}.")
    if holdout and objective != "hierarchy":
        raise ValueError(f"holdout={holdout} requires objective='hierarchy', not {objective!r}.")


def _get_child_to_parent_edges(graph: Graph) -> Tensor:
    if not graph.directed and graph.num_edges:
        raise DataError(
            f"objective='hierarchy' needs edges that lead from a child to a parent, but "
            f"{graph.name} is undirected. Read it with --directed (directed=True in `load`), or "
            "use objective='distance'."
        )
    edge_index = graph.data.edge_index.cpu()
    is_parent_first = graph.reading.get("edges", {}).get("parent") == "source"
    return edge_index.flip(0) if is_parent_first else edge_index


def _warn_if_reversed(hierarchy: Hierarchy) -> None:
    has_parent, has_child = hierarchy.parents.counts > 0, hierarchy.children.counts > 0
    root_count = int((has_child & ~has_parent).sum())
    leaf_count = int((has_parent & ~has_child).sum())
    if root_count > 5 * leaf_count:
        warnings.warn(
            f"The hierarchy has {root_count} roots and {leaf_count} leaves. Each edge must lead "
            "from a child to a parent. If the parent is in the first column, pass "
            "--source-column 2 --target-column 1.",
            stacklevel=3,
        )
