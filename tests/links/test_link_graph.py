"""Degrees and path counts, against networkx and dense matrix products."""

import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.utils import to_dense_adj

from manifoldnn.tasks.definitions.splits import encode_pairs
from manifoldnn.tasks.links import link_graph
from manifoldnn.tasks.links.link_graph import LinkGraph
from manifoldnn.tasks.links.pair_sets import PairGrid, PairList
from manifoldnn.tasks.links.pairs import decode_pairs, sample_non_edges


@pytest.mark.parametrize("chunk_entry_count", [7, 10**6])
def test_degrees_and_path_counts_match_networkx(chunk_entry_count, monkeypatch):
    monkeypatch.setattr(link_graph, "_CHUNK_ENTRY_COUNT", chunk_entry_count)
    # Directed edges with parallel edges and self-loops, and two isolated nodes.
    edges = torch.randint(18, (2, 70), generator=torch.Generator().manual_seed(0))
    reference, pairs = nx.empty_graph(20), torch.triu_indices(20, 20, 1)
    reference.add_edges_from((u, v) for u, v in edges.T.tolist() if u != v)
    graph = LinkGraph.from_edges(edges, 20)
    assert graph.degrees.tolist() == [reference.degree[node] for node in range(20)]
    expected = [index for *_, index in nx.resource_allocation_index(reference, pairs.T.tolist())]
    for oriented in (pairs, pairs.flip(0)):
        actual = graph.count_paths_between(oriented, 1 / graph.degrees.clamp(min=1))
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("masked_count", [0, 40])
def test_lists_and_grids_count_the_paths_of_the_unmasked_graph(masked_count, graph, monkeypatch):
    monkeypatch.setattr(link_graph, "_CHUNK_ENTRY_COUNT", 3000)
    generator, edges = torch.Generator().manual_seed(0), graph.data.edge_index
    masked = edges[:, torch.randperm(edges.size(1), generator=generator)[:masked_count]]
    links = LinkGraph.from_edges(edges, 120, graph.num_sources).mask_links(masked)
    adjacency, weights = to_dense_adj(edges)[0], torch.rand(120, generator=generator)
    adjacency[*masked] = adjacency[*masked.flip(0)] = 0
    expected = (adjacency * weights) @ adjacency
    if graph.bipartite:
        expected = (expected * weights) @ adjacency
    torch.testing.assert_close(links.degrees, adjacency.sum(1))

    grid = PairGrid(links.queries.flip(0)[::2], links.candidates.flip(0)[::3])
    expected = expected[grid.sources][:, grid.targets]
    torch.testing.assert_close(grid.count_paths_dense(links, weights), expected)
    pairs = torch.cartesian_prod(grid.sources, grid.targets).T
    for oriented in (pairs, pairs.flip(0)):
        actual = PairList(*oriented).count_paths_dense(links, weights)
        torch.testing.assert_close(actual, expected.flatten())


@pytest.mark.parametrize(("edge_count", "pair_count"), [(0, 3), (3, 0)])
def test_path_counts_accept_no_edges_and_no_pairs(edge_count, pair_count):
    path = torch.tensor([[0, 1, 2], [1, 2, 3]])
    graph = LinkGraph.from_edges(path[:, :edge_count], 4)
    assert (
        graph.count_paths_between(path[:, :pair_count], torch.ones(4)).tolist() == [0] * pair_count
    )


@pytest.mark.parametrize(("edge_count", "count"), [(20, 30), (570, 30)])
def test_bipartite_non_edges_are_distinct_and_cross_the_sides(edge_count, count):
    generator = torch.Generator().manual_seed(0)
    all_keys = encode_pairs(torch.cartesian_prod(torch.arange(20), torch.arange(20, 50)).T, 50)
    edge_keys = all_keys[torch.randperm(600, generator=generator)[:edge_count]].sort().values
    keys = sample_non_edges(
        edge_keys, 50, count, source_count=20, distinct=True, generator=generator
    )
    sources, targets = decode_pairs(keys, 50)
    assert len(keys.unique()) == count and not torch.isin(keys, edge_keys).any()
    assert sources.max() < 20 <= targets.min()
