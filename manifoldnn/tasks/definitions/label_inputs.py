"""Training labels as input features.

Propagated and counted labels exclude a training item's own label, so that they have the same
distribution as those of a held-out item. They are added at the output, so message passing cannot
leak that label. Masked labels enter the first layer instead, as in UniMP (Shi et al. 2021).
"""

import torch
from torch import Tensor

from manifoldnn.sparse import Adjacency
from manifoldnn.tasks.definitions.targets import Target

NODE_BLOCK_COUNT = 3
"""`propagate_labels` returns this many blocks, each with one column per output."""

MAX_OUTPUTS = 100
"""The search uses label inputs only up to this many outputs, since their width grows with it."""

_FOLD_COUNT = 5
_STEP_COUNT = 30
_RESTART_PROBABILITY = 0.1
_MASK_PROBABILITY = 0.3


def scatter_labels(num_nodes: int, nodes: Tensor, vectors: Tensor) -> Tensor:
    """Return `(num_nodes, outputs + 1)`: `vectors` and a one for `nodes`, and zeros for others."""
    return torch.zeros(num_nodes, vectors.size(1) + 1).index_put_((nodes,), _append_ones(vectors))


def mask_labels(x: Tensor, width: int) -> Tensor:
    """Zero the first `width` columns of a random subset of rows, which then look unlabeled."""
    is_visible = torch.rand(len(x), 1, device=x.device) >= _MASK_PROBABILITY
    return torch.cat([x[:, :width] * is_visible, x[:, width:]], dim=1)


def propagate_labels(
    edge_index: Tensor,
    edge_weight: Tensor | None,
    num_nodes: int,
    nodes: Tensor,
    vectors: Tensor,
    target: Target,
    *,
    cross_fit: bool = True,
) -> Tensor:
    """Average the label `vectors` of the training `nodes` around each node, ignoring direction.

    With `cross_fit`, each training node sees only the labels of the other folds.

    Returns:
        `(num_nodes, NODE_BLOCK_COUNT * outputs)`: the outputs that label propagation (Zhou et al.
        2004) predicts, then the centered means over walks of length one and of length two.
    """
    edges = torch.cat([edge_index, edge_index.flip(0)], dim=1)
    weight = torch.ones(edges.size(1)) if edge_weight is None else edge_weight.abs().repeat(2)
    scale = torch.zeros(num_nodes).index_add_(0, edges[1], weight).clamp(min=1e-12).rsqrt()
    graph = Adjacency(edges, weight * scale[edges[0]] * scale[edges[1]], num_nodes)
    prior = vectors.mean(0)

    def normalize_sums(sums: Tensor) -> Tensor:
        return torch.where(sums[:, -1:] > 0, sums[:, :-1] / sums[:, -1:], prior)

    def compute_features(is_visible: Tensor) -> Tensor:
        start = scatter_labels(num_nodes, nodes[is_visible], vectors[is_visible])
        total = one_hop = graph.sum(start)
        for _ in range(_STEP_COUNT):
            total = graph.sum(total).lerp(one_hop, _RESTART_PROBABILITY)
        means = [normalize_sums(sums) - prior for sums in (one_hop, graph.sum(one_hop))]
        return torch.cat(
            [target.propagation_gain * target.from_vectors(normalize_sums(total)), *means], dim=1
        )

    folds = torch.randperm(len(nodes), generator=torch.Generator().manual_seed(0)) % _FOLD_COUNT
    features = compute_features(folds >= 0)
    for fold in range(_FOLD_COUNT if cross_fit else 0):
        members = nodes[folds == fold]
        features[members] = compute_features(folds != fold)[members]
    return features


def get_count_width(outputs: int) -> int:
    """Return the number of columns that `count_edge_labels` returns."""
    return 4 * (2 * outputs + 1)


def count_edge_labels(
    pairs: Tensor, num_nodes: int, edges: Tensor, vectors: Tensor, *, directed: bool
) -> Tensor:
    """Summarize the label `vectors` of the training `edges` at both endpoints of `pairs`.

    Edges between the two nodes of a pair are excluded from its features.

    Returns:
        `(P, get_count_width(outputs))`: the sums, number and means of the labels of each
        endpoint's outgoing and incoming edges. For an undirected graph they are symmetric.
    """
    values = _append_ones(vectors).double()
    if not directed:
        edges, values = torch.cat([edges, edges.flip(0)], dim=1), values.repeat(2, 1)

    def sum_by_key(keys: Tensor, queries: Tensor) -> Tensor:
        distinct, groups = torch.cat([keys, queries]).unique(return_inverse=True)
        sums = values.new_zeros(len(distinct), values.size(1))
        return sums.index_add_(0, groups[: len(keys)], values)[groups[len(keys) :]]

    def summarize_endpoint(node: Tensor, other: Tensor) -> Tensor:
        blocks = []
        for endpoints, neighbors in (edges, edges.flip(0)):
            pair_sums = sum_by_key(endpoints * num_nodes + neighbors, node * num_nodes + other)
            sums = sum_by_key(endpoints, node) - pair_sums
            blocks += [sums.asinh(), sums[:, :-1] / (sums[:, -1:] + 1)]
        return torch.cat(blocks, dim=1).float()

    source, target = summarize_endpoint(pairs[0], pairs[1]), summarize_endpoint(pairs[1], pairs[0])
    return torch.cat(
        [source, target] if directed else [source + target, (source - target).abs()], 1
    )


def _append_ones(vectors: Tensor) -> Tensor:
    return torch.nn.functional.pad(vectors, (0, 1), value=1.0)
