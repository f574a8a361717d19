"""The link task's batches, losses and splits, and the absence of leaks."""

import math
from functools import partial

import networkx as nx
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_dense_adj

from manifoldnn.data import Graph, load
from manifoldnn.tasks import TASKS, Settings, Split, run, train
from manifoldnn.tasks.links import batch as link_batch
from manifoldnn.tasks.links import loss as link_loss
from manifoldnn.tasks.links.link_graph import LinkGraph
from manifoldnn.tasks.links.loss import (
    compute_ranking_loss,
    compute_softmax_loss,
    is_reserved_for_mixture,
)
from manifoldnn.tasks.links.pair_sets import PairList

OPTIONS = {"epochs": 4, "hidden": 8, "progress": False}


def gather_scores(matrix, pairs):
    rows = pairs.sources if isinstance(pairs, PairList) else pairs.sources[:, None]
    return matrix[rows, pairs.targets]


def to_pair_set(pairs):
    return {frozenset(pair) for pair in pairs.T.tolist()}


@pytest.mark.parametrize("directed", [False, True])
def test_supervision_links_carry_no_message_in_their_epoch(directed, data):
    data.edge_index = torch.cat([data.edge_index.repeat(1, 2), torch.tensor([[5], [5]])], dim=1)
    data.edge_weight = 1.0 + data.edge_index.sum(0)
    task = TASKS["link"](
        Graph.from_pyg(data, directed=directed), Settings(held_back=0.25, decoder="neighbours")
    )
    training_pairs, links_by_epoch = to_pair_set(task.full_batch.edge_index), []
    torch.manual_seed(0)
    for _ in range(2):
        batch = next(task.batches("train"))
        links, non_edges = (to_pair_set(batch.select_pairs(target)) for target in (1, 0))
        assert len(links) == round(0.25 * len(task.split.train)) == (batch.target == 0).sum()
        assert links < training_pairs and not non_edges & training_pairs
        assert to_pair_set(batch.edge_index) == training_pairs - links
        expected_degrees = LinkGraph.from_edges(batch.edge_index, 120).degrees
        assert torch.equal(batch.link_graph.degrees, expected_degrees)
        is_loop = batch.edge_index[0] == batch.edge_index[1]
        ratios = batch.edge_weight[~is_loop] / (1 + batch.edge_index[:, ~is_loop].sum(0))
        assert is_loop.any() and len(ratios.unique()) == 1
        links_by_epoch.append(links)
    assert links_by_epoch[0] != links_by_epoch[1]


def test_the_steps_of_a_full_batch_partition_its_links(graph, monkeypatch):
    monkeypatch.setattr(link_batch, "_LINKS_PER_STEP", 20)
    batch = next(TASKS["link"](graph, Settings()).batches("train"))
    step_links = [step.select_pairs(1) for step in batch.steps(None, 10)]
    assert len(step_links) > 2
    assert sorted(torch.cat(step_links, 1).T.tolist()) == sorted(batch.select_pairs(1).T.tolist())


def test_softmax_loss_over_all_candidates_matches_the_dense_formula(graph):
    edges, generator = graph.data.edge_index, torch.Generator().manual_seed(0)
    link_graph = LinkGraph.from_edges(edges, 120, graph.num_sources)
    matrix = torch.randn(120, 120, generator=generator)
    matrix, is_known = matrix + matrix.T, (to_dense_adj(edges)[0] + torch.eye(120)).bool()
    links, non_edges = edges[:, edges[0] < edges[1]][:, ::5], (~is_known).nonzero().T[:, ::99]
    score, negatives = partial(gather_scores, matrix), link_graph.candidates.flip(0)
    actual = compute_softmax_loss(score, link_graph, links, non_edges, negatives)

    is_known[:, : graph.num_sources or 0] = True
    ranked = links.T.tolist() + ([] if graph.bipartite else links.flip(0).T.tolist())
    logits = [torch.cat([matrix[u, v, None], matrix[u, ~is_known[u]]]) for u, v in ranked]
    likelihoods = torch.cat([matrix[*links].sigmoid(), 1 - matrix[*non_edges].sigmoid()])
    expected = (
        -sum(row.log_softmax(0)[0] for row in logits) / len(logits) - likelihoods.log().mean()
    )
    torch.testing.assert_close(actual, expected)


def test_softmax_loss_of_a_large_step_ranks_a_sample_of_its_queries(monkeypatch):
    monkeypatch.setattr(link_loss, "MAX_GRID_SIZE", 60)
    monkeypatch.setattr(link_loss, "_MIN_NEGATIVE_COUNT", 6)
    links, grids = torch.stack([torch.arange(30), torch.arange(30, 60)]), []
    graph = LinkGraph.from_edges(links, 80, source_count=30)

    def score_by_source(pairs):
        if isinstance(pairs, PairList):
            return pairs.sources.float()
        grids.append(pairs)
        return pairs.sources[:, None].expand(pairs.shape).float()

    actual = compute_softmax_loss(score_by_source, graph, links, links[:, :0], torch.arange(60, 80))
    # Each link ties with its own query's negatives, which represent 50 candidates.
    expected = math.log(1 + 50) - torch.arange(30.0).sigmoid().log().mean()
    assert [grid.shape for grid in grids] == [(10, 6)]
    torch.testing.assert_close(actual, expected)


def test_links_reserved_for_the_mixture_never_train_the_encoder(data):
    task = TASKS["link"](Graph.from_pyg(data), Settings())
    network, batch = task.network(task.settings, task.schema), next(task.batches("train"))
    links = batch.select_pairs(1)
    reserved = links[:, is_reserved_for_mixture(links, batch.link_graph)]
    assert not is_reserved_for_mixture(batch.edge_index, batch.link_graph).any()
    assert 0 < reserved.size(1) < len(task.split.train) / 8
    inputs, negatives = batch.encode_step(network, 50)
    compute_ranking_loss(network, inputs, reserved, batch.select_pairs(0), negatives, 50).backward()
    assert [name for name, p in network.named_parameters() if p.grad is not None] == ["mixture"]


@pytest.mark.parametrize("batch_size", [None, 256])
def test_test_links_change_no_weight_and_no_validation_score(batch_size, graph):
    options = OPTIONS | {"batch_size": batch_size}
    expected, edges = train(graph, "link", **options), graph.data.edge_index
    test_pairs = to_pair_set(edges[:, expected.split.test])
    is_kept = torch.tensor([frozenset(pair) not in test_pairs for pair in edges.T.tolist()])
    graph.data.edge_index, new_columns = edges[:, is_kept], is_kept.cumsum(0) - 1
    split = Split(new_columns[expected.split.train], new_columns[expected.split.val], [])
    actual = train(graph, "link", items=split, **options)
    assert actual.history.val_score == expected.history.val_score
    assert actual.history.val_loss == expected.history.val_loss
    torch.testing.assert_close(
        *(m.network.state_dict() for m in (actual, expected)), atol=0, rtol=0
    )


def test_bipartite_negatives_cross_the_sides(bipartite_graph):
    task = TASKS["link"](bipartite_graph, Settings())
    for part in ("train", "val", "test"):
        sources, targets = next(task.batches(part)).items
        assert sources.max() < 70 <= targets.min()
    network = task.network(task.settings, task.schema)
    assert next(task.batches("train")).encode_step(network, 10)[1].min() >= 70


def test_a_temporal_split_predicts_the_latest_new_links(data):
    sources, targets = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]
    times = torch.randperm(len(sources), generator=torch.Generator().manual_seed(0))
    frame = pd.DataFrame({"source": sources, "target": targets, "time": times})
    # A link that recurs in the test period is not new there.
    recurring = frame.nsmallest(20, "time").assign(time=len(times))
    graph = load(pd.concat([frame, recurring]), time_column="time")
    task = TASKS["link"](graph, Settings())
    time_of_pair = {frozenset(map(str, row[:2])): row[2] for row in frame.to_numpy().tolist()}

    def get_times(pairs):
        return [time_of_pair[frozenset(pair)] for pair in graph.ids[pairs.T].tolist()]

    val, test = (next(task.batches(part)) for part in ("val", "test"))
    val_times, test_times = get_times(val.select_pairs(1)), get_times(test.select_pairs(1))
    assert max(get_times(test.edge_index)) < min(val_times) <= max(val_times) < min(test_times)
    assert sorted(test_times) == list(range(len(times) - round(0.1 * len(times)), len(times)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"decoder": "fermi-dirac"},
        {"decoder": "neighbours", "loss": "binary"},
        {"batch_size": 256, "epochs": 6},
    ],
    ids=str,
)
def test_training_learns_to_rank(options, graph):
    model = train(graph, "link", **{"epochs": 25, "test": 0.2} | options, progress=False)
    # Chance is about 0.1 in the unipartite graph and 0.2 in the bipartite one.
    assert model.scores["test"]["recall@10"] > 0.6
    assert model.scores["test"]["roc_auc"] > 0.8


@pytest.mark.parametrize(
    "reference", [nx.path_graph(4), nx.star_graph(6), nx.wheel_graph(7)], ids=str
)
def test_tiny_graphs_train(reference):
    graph = Graph.from_pyg(Data(edge_index=torch.tensor(list(reference.edges)).T), directed=False)
    model = train(graph, "link", **OPTIONS)
    assert model.predict(graph)["probability"].between(0, 1).all()


@pytest.mark.parametrize("decoder", ["hybrid", "fermi-dirac"])
def test_a_sampled_step_may_have_no_link_or_no_non_edge(decoder):
    data = Data(edge_index=torch.tensor(list(nx.cycle_graph(6).edges)).T, num_nodes=6)
    model = train(data, "link", decoder=decoder, batch_size=1, **OPTIONS | {"epochs": 1})
    assert model.history.stopped == "epochs"


@pytest.mark.parametrize(
    ("options", "feature_scale"),
    [
        ({"geometry": "poincare", "lr": 0.05}, 1),
        ({"preset": "hgcn"}, 1),
        ({"geometry": "sphere", "conv": "gcn"}, 100),
    ],
    ids=str,
)
def test_points_do_not_collapse_on_cora(options, feature_scale, data_root):
    graph = load("cora", root=data_root)
    graph.data.x = graph.data.x * feature_scale
    settings = Settings(epochs=20, test=0, **options)
    task = TASKS["link"](graph, settings)
    network, batch = run(task, settings).network, next(task.batches("val"))
    with torch.no_grad():
        score_distances = partial(network.score_points, batch.encode_nodes(network))
    # Chance is 0.004. The heuristics, which would hide a collapse, are not part of this score.
    assert batch.evaluator.compute_query_scores(score_distances)["recall@10"].mean() > 0.1
