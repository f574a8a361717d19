"""Self-loops and edge weights that are computed from a topology and its weights."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import scatter

from manifoldnn.kernels.backend import get_backend, is_tracing
from manifoldnn.kernels.reference import EdgeSoftmax, get_working_dtype
from manifoldnn.sparse.cache import get_cached
from manifoldnn.sparse.operators import CsrView, gather_rows, sum_segments
from manifoldnn.sparse.topology import Topology


class SelfLoops(NamedTuple):
    """A topology with one self-loop per node after its other edges, which is PyG's order.

    Attributes:
        topology: The new edges.
        kept_edges: The old indices of the edges before the new loops, or None for all edges.
        loop_nodes: For each old edge its node if it is a loop, else the node count.
    """

    topology: Topology
    kept_edges: Tensor | None
    loop_nodes: Tensor

    def select_kept(self, values: Tensor) -> Tensor:
        return values if self.kept_edges is None else values.index_select(0, self.kept_edges)


def replace_self_loops(topology: Topology, keep_shape: bool) -> SelfLoops:
    """Return the edges with new loops. With `keep_shape`, the old loops stay among them."""

    def build_loops() -> SelfLoops:
        index, node_count = topology.index, min(topology.size)
        sources, targets = topology.get_endpoints()
        is_kept, kept_edges = sources != targets, None
        if not keep_shape and (is_tracing() or not is_kept.all()):
            kept_edges = is_kept.nonzero()[:, 0]
            index = torch.stack(
                [sources.index_select(0, kept_edges), targets.index_select(0, kept_edges)]
            )
        loops = torch.arange(node_count, device=index.device).expand(2, -1)
        looped = Topology(torch.cat([index, loops], 1), topology.size)
        return SelfLoops(looped, kept_edges, sources.masked_fill(is_kept, node_count))

    return get_cached(topology.cache, ("self_loops", keep_shape), build_loops)


def add_loop_weights(loops: SelfLoops, weight: Tensor, fill_value: float | None) -> Tensor:
    """Return the weights of `loops.topology`, in which an old loop that was kept weighs zero.

    A node's old loops add up to the weight of its new one, and a node with none gets `fill_value`.
    If that is None, every loop weighs 1.
    """
    node_count = min(loops.topology.size)
    # The extra last entry collects the edges that are not loops.
    loop_weight = weight.new_full((node_count + 1,), 1 if fill_value is None else fill_value)
    if fill_value is not None:
        loop_weight = loop_weight.index_fill(0, loops.loop_nodes, 0).scatter_add(
            0, loops.loop_nodes, weight
        )
    return torch.cat(
        [loops.select_kept(weight * (loops.loop_nodes == node_count)), loop_weight[:-1]]
    )


def add_loop_features(
    loops: SelfLoops, targets: Tensor, edge_attr: Tensor, fill_value: float | Tensor | str
) -> Tensor:
    """Return the features of `loops.topology`: a value, or a reduction over a node's edges."""
    node_count, target_count = min(loops.topology.size), loops.topology.size[1]
    if isinstance(fill_value, str):
        targets = targets.masked_fill(loops.loop_nodes != node_count, target_count)
        loop_attr = scatter(edge_attr, targets, 0, target_count + 1, fill_value)[:node_count]
    else:
        loop_attr = torch.as_tensor(fill_value).to(edge_attr).expand(node_count, edge_attr.size(1))
    return torch.cat([loops.select_kept(edge_attr), loop_attr])


def get_weights(topology: Topology, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return `weight`, or ones if it is None, in the working dtype of `dtype`."""
    if weight is None:
        return topology.index.new_ones(topology.index.size(1), dtype=get_working_dtype(dtype))
    return weight.to(get_working_dtype(dtype))


def compute_degrees(topology: Topology, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return each target's sum of `weight`, or its number of edges if that is None."""
    if weight is None and not is_tracing():
        return topology.get_csr().row_pointers.diff().to(get_working_dtype(dtype))
    return sum_segments(CsrView(topology), get_weights(topology, weight, dtype))


def compute_mean_weights(topology: Topology, counts: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return `1 / counts[target]` for each edge. By default, `counts` are the targets' degrees."""
    dtype = get_working_dtype(dtype)
    if counts is None and not is_tracing():
        return get_backend(topology.index).compute_mean_weights(CsrView(topology), dtype)
    counts = compute_degrees(topology, None, dtype) if counts is None else counts.to(dtype)
    return counts.reciprocal().index_select(0, topology.get_endpoints()[1])


def scale_symmetrically(topology: Topology, weight: Tensor | None, degree: Tensor) -> Tensor:
    """Return `weight / sqrt(degree[source] * degree[target])`, or zero where a degree is zero."""
    scale = degree.masked_fill(degree <= 0, torch.inf).rsqrt()
    source_scale, target_scale = (
        gather_rows(CsrView(topology, flag), scale) for flag in (True, False)
    )
    return (
        source_scale if weight is None else source_scale * weight.to(scale.dtype)
    ) * target_scale


def compute_softmax(
    topology: Topology, weight: Tensor | None, terms: tuple[Tensor, ...], negative_slope: float = 1
) -> Tensor:
    """Return `weight * exp(scores)`, scaled to sum to one at each target.

    `terms` are the scores, or the sources' and the targets' terms of `Adjacency.additive_softmax`.
    They and `weight` have one working dtype.
    """
    view = CsrView(topology)

    def normalize_terms(scores: Tensor, target_terms: Tensor | None = None) -> Tensor:
        if target_terms is not None:
            scores = gather_rows(view.transpose(), scores) + gather_rows(view, target_terms)
            scores = F.leaky_relu(scores, negative_slope)
        return _normalize_scores(topology, weight, scores)

    if weight is not None and (weight.requires_grad or weight.dim() > 1):
        return normalize_terms(*terms)
    softmax = EdgeSoftmax(view, weight, float(negative_slope), normalize_terms)
    return get_backend(terms[0]).normalize_scores(softmax, terms)


def _normalize_scores(topology: Topology, weight: Tensor | None, scores: Tensor) -> Tensor:
    if scores.shape[1:] == (1,) and (weight is None or weight.dim() == 1):
        return _normalize_scores(topology, weight, scores[:, 0])[:, None]
    view = CsrView(topology)
    if weight is not None:
        weight = weight.view(weight.shape + (1,) * (scores.dim() - weight.dim()))
        scores = scores.masked_fill(weight == 0, torch.finfo(scores.dtype).min)
    index = topology.index[1].view(-1, *[1] * (scores.dim() - 1)).expand_as(scores)
    maxima = scores.new_full((topology.size[1], *scores.shape[1:]), -torch.inf)
    exponentials = (
        scores - gather_rows(view, maxima.scatter_reduce(0, index, scores.detach(), "amax"))
    ).exp()
    exponentials = exponentials if weight is None else exponentials * weight
    totals = sum_segments(view, exponentials)
    return exponentials * gather_rows(view, totals.masked_fill(totals <= 0, 1).reciprocal())
