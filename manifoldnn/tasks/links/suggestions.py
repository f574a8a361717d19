"""Probabilities of given pairs, and each node's most probable new links."""

import torch
from torch import Tensor

from manifoldnn.data import DataError, Graph
from manifoldnn.tasks.definitions.batch import Batch
from manifoldnn.tasks.links.batch import create_link_batch
from manifoldnn.tasks.links.link_graph import LinkGraph
from manifoldnn.tasks.links.network import DecoderInputs, LinkNetwork
from manifoldnn.tasks.links.pair_sets import PairGrid, PairList
from manifoldnn.tasks.top_k import find_top_k


@torch.no_grad()
def predict_links(
    network: LinkNetwork, batch: Batch, graph: Graph, pairs: Tensor | None, top: int
) -> tuple[Tensor, Tensor]:
    """Returns pairs of nodes `(2, P)` and the probability of a link for each, on the CPU.

    Args:
        network: The trained network.
        batch: The encoded `graph`.
        graph: The nodes, and the existing links.
        pairs: The pairs to score. With `None`, each query node's best new links, best first.
        top: The number of new links per query node.
    """
    if graph.bipartite != network.is_bipartite:
        raise DataError(
            f"The model was trained with bipartite={network.is_bipartite}, but {graph.name} was "
            f"read with bipartite={graph.bipartite}. Read it as in training."
        )
    link_graph = LinkGraph.from_edges(graph.data.edge_index, graph.num_nodes, graph.num_sources)
    inputs = create_link_batch(batch, link_graph, network.feature_count).encode_nodes(network)
    if pairs is None:
        pairs, scores = _find_top_links(network, inputs, top)
    else:
        scores = network.score_pairs(inputs, PairList(*pairs.cpu())).cpu()
    return pairs, scores.sigmoid()


def _find_top_links(network: LinkNetwork, inputs: DecoderInputs, top: int) -> tuple[Tensor, Tensor]:
    graph = inputs.graph
    queries, candidates = graph.queries, graph.candidates

    def score_block(rows: slice, columns: slice) -> Tensor:
        grid = PairGrid(queries[rows], candidates[columns])
        return grid.mask_known_pairs(network.score_pairs(inputs, grid), graph)

    (rows, columns), scores = find_top_k(
        score_block, len(queries), len(candidates), top, is_symmetric=not graph.is_bipartite
    )
    return torch.stack([queries[rows], candidates[columns]]), scores.float()
