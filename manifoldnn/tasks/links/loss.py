"""The ranking loss: a sampled softmax over shared negatives, with a binary calibration term."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import softplus

from manifoldnn.tasks.definitions.splits import encode_pairs
from manifoldnn.tasks.links.link_graph import LinkGraph
from manifoldnn.tasks.links.network import DecoderInputs, LinkNetwork
from manifoldnn.tasks.links.pair_sets import PairGrid, PairList, PairSet, Scorer, select_rows

MAX_GRID_SIZE = 2**21
"""One softmax scores at most this many pairs, by using fewer negatives and then fewer queries."""

_MIN_NEGATIVE_COUNT = 128
# The heuristics and the mixture have few parameters, so a few links per step suffice. They need
# many negatives, because few random nodes have a path to the query.
_HEURISTIC_LINK_COUNT = 32
_HEURISTIC_NEGATIVE_COUNT = 2**14
# One training link in this many is reserved for the mixture, up to about the maximum count.
_MIN_MIXTURE_PERIOD = 16
_MAX_MIXTURE_LINK_COUNT = 4096
_MIXTURE_PRIOR_WEIGHT = 2.0


def compute_softmax_loss(
    score: Scorer,
    graph: LinkGraph,
    links: Tensor,
    non_edges: Tensor,
    negatives: Tensor,
) -> Tensor:
    """Returns the links' mean softmax loss plus the mean binary cross-entropy of all pairs.

    Args:
        score: Returns the log-odds of pairs. It must be symmetric.
        graph: The training links, which are never negatives.
        links: At least one link, `(2, P)`.
        non_edges: Uniformly sampled pairs `(2, Q)` that are not training links.
        negatives: Distinct candidates in random order, against which each link is ranked.
    """
    pair_scores = score(PairList(*torch.cat([links, non_edges], dim=1)))
    link_scores, non_edge_scores = pair_scores.split([links.size(1), non_edges.size(1)])
    binary_loss = torch.cat([softplus(-link_scores), softplus(non_edge_scores)]).mean()

    queries, query_rows = graph.orient_links(links)[0].unique(return_inverse=True)
    link_scores = link_scores.repeat(len(query_rows) // len(link_scores))
    if len(queries) > (max_query_count := MAX_GRID_SIZE // _MIN_NEGATIVE_COUNT):
        order = torch.randperm(len(queries))
        queries, query_rows = queries[order[:max_query_count]], order.argsort()[query_rows]
        is_ranked = query_rows < max_query_count
        link_scores, query_rows = link_scores[is_ranked], query_rows[is_ranked]
    negatives = negatives[: MAX_GRID_SIZE // len(queries)]

    grid_scores = score(PairGrid(queries, negatives))
    known_pairs = graph.find_known_pairs(queries, negatives).to(grid_scores.device)
    # A finite value keeps the gradient defined for a query that is linked to all negatives.
    masked_score = grid_scores.new_tensor(torch.finfo(grid_scores.dtype).min / 2)
    normalizers = grid_scores.index_put(tuple(known_pairs), masked_score).logsumexp(1)
    # The sum over the negatives is scaled to estimate the sum over all candidates.
    normalizers = normalizers + math.log(graph.candidate_count / len(negatives))
    return softplus(select_rows(normalizers, query_rows) - link_scores).mean() + binary_loss


def compute_ranking_loss(
    network: LinkNetwork,
    inputs: DecoderInputs,
    links: Tensor,
    non_edges: Tensor,
    negatives: Tensor,
    negative_count: int,
) -> Tensor:
    """Returns the loss of one step. `compute_softmax_loss` describes the tensors.

    An encoder memorizes its training links, so a jointly trained hybrid decoder would learn to
    ignore its heuristics. The encoder and the heuristics therefore have separate losses, and the
    weights that mix them are fitted on a fixed subset of links that the encoder never fits.

    The encoder's loss uses the first `negative_count` negatives.
    """
    graph = inputs.graph
    if network.heuristics is None:
        score = partial(network.score_pairs, inputs)
        return compute_softmax_loss(score, graph, links, non_edges, negatives[:negative_count])

    # With held_back=0 every link carries messages, so none shows how the encoder generalizes.
    fits_weights = graph.masked is not None
    links, non_edges = (pairs[:, torch.randperm(pairs.size(1))] for pairs in (links, non_edges))
    is_reserved = is_reserved_for_mixture(links, graph)
    encoder_links = links[:, ~(is_reserved & fits_weights)]
    count = min(_HEURISTIC_LINK_COUNT, max(1, graph.link_count // 10))
    heuristic_links, mixture_links = encoder_links[:, :count], links[:, is_reserved][:, : 2 * count]
    # Masking only the scored links keeps the degrees and paths close to those of prediction.
    inputs = replace(inputs, graph=graph.mask_links(torch.cat([heuristic_links, mixture_links], 1)))

    # A Gaussian prior on the mixture, for graphs that reserve only a few links.
    reserved_count = max(1, graph.link_count / _get_mixture_period(graph))
    loss = _MIXTURE_PRIOR_WEIGHT / reserved_count * network.mixture.square().sum()
    if encoder_links.numel():
        loss = loss + compute_softmax_loss(
            partial(network.score_points, inputs),
            graph,
            encoder_links,
            non_edges,
            negatives[:negative_count],
        )
        loss = loss + compute_softmax_loss(
            partial(_score_heuristics, network, inputs),
            graph,
            heuristic_links,
            non_edges[:, : heuristic_links.size(1)],
            graph.sample_candidates(_HEURISTIC_NEGATIVE_COUNT),
        )
    if mixture_links.numel():
        loss = loss + compute_softmax_loss(
            partial(_score_mixture, network, inputs, fits_weights),
            graph,
            mixture_links,
            non_edges[:, : mixture_links.size(1)],
            negatives[:_HEURISTIC_NEGATIVE_COUNT],
        )
    return loss


def is_reserved_for_mixture(links: Tensor, graph: LinkGraph) -> Tensor:
    """Returns which of `links` `(2, P)` belong to the fixed pseudorandom subset for the mixture."""
    hashes = encode_pairs(links, graph.node_count) * -0x61C8864680B583EB >> 32  # Fibonacci hashing.
    return hashes % _get_mixture_period(graph) == 0


def _get_mixture_period(graph: LinkGraph) -> int:
    return max(_MIN_MIXTURE_PERIOD, graph.link_count // _MAX_MIXTURE_LINK_COUNT)


def _score_heuristics(network: LinkNetwork, inputs: DecoderInputs, pairs: PairSet) -> Tensor:
    """Returns the unweighted sum of the heuristic terms."""
    scores = network.mixture.new_zeros(pairs.shape)
    for add_term in network.build_terms(inputs, pairs):
        add_term(scores, 1.0)
    return scores


def _score_mixture(
    network: LinkNetwork, inputs: DecoderInputs, fits_weights: bool, pairs: PairSet
) -> Tensor:
    """Returns `network.score_pairs`, with a gradient for the mixture's parameters only."""
    with torch.no_grad():
        terms = [network.score_points(inputs, pairs)]
        for add_term in network.build_terms(inputs, pairs):
            terms.append(torch.zeros_like(terms[0]))
            add_term(terms[-1], 1.0)
    weights, offset = network.get_mixture_weights()
    weights = weights if fits_weights else weights.detach()
    return torch.tensordot(weights, torch.stack(terms), 1) + offset
