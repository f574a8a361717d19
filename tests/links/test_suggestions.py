"""Suggested links, against the probabilities of all pairs."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from manifoldnn import Geometry, Lorentz, Product, Sphere
from manifoldnn.data import DataError, Graph, load
from manifoldnn.tasks import TASKS, Model, top_k, train
from manifoldnn.tasks.links import pair_sets

OPTIONS = {"epochs": 3, "hidden": 8, "progress": False}
DECODERS = ["hybrid", "neighbours", "fermi-dirac", "inner-product"]


class Taxicab(Geometry):
    """A user's geometry, whose distance is not a function of inner products."""

    def lift(self, v):
        return v

    def lower(self, x):
        return x

    def dist(self, x, y):
        return (x - y).abs().sum(-1)


def assert_suggestions_are_best_non_edges(model, graph, top=3, **options):
    size, source_count = graph.num_nodes, graph.num_sources
    all_pairs = torch.cartesian_prod(torch.arange(size), torch.arange(size)).T
    matrix = torch.tensor(model.predict(graph, all_pairs)["probability"].to_numpy()).view(
        size, size
    )
    torch.testing.assert_close(matrix, matrix.T)
    matrix[*graph.data.edge_index] = -1
    matrix.fill_diagonal_(-1)[:, : source_count or 0] = -1
    expected = matrix[:source_count].topk(top).values

    table = model.predict(graph, top=top, **options)
    pairs = torch.tensor(table[["source", "target"]].to_numpy(int)).T
    assert pairs[0].tolist() == np.arange(len(expected)).repeat(top).tolist()
    np.testing.assert_allclose(matrix[*pairs], expected.flatten(), atol=1e-5)
    np.testing.assert_allclose(table["probability"], expected.flatten(), atol=1e-5)


@pytest.mark.parametrize("decoder", DECODERS)
def test_suggestions_are_the_best_non_edges(decoder, graph, monkeypatch):
    model = train(graph, "link", decoder=decoder, **OPTIONS)
    monkeypatch.setattr(top_k, "_BLOCK_SIZE", 50)
    monkeypatch.setattr(pair_sets, "_TILE_ELEMENT_COUNT", 1000)
    monkeypatch.setattr(pair_sets, "_TILE_ROW_COUNT", 30)
    monkeypatch.setattr(pair_sets, "_CHUNK_ELEMENT_COUNT", 1000)
    assert_suggestions_are_best_non_edges(model, graph)


@pytest.mark.parametrize("geometry", [Taxicab(), Product(Lorentz(), Sphere())], ids=repr)
def test_suggestions_are_exact_in_any_geometry(geometry, data):
    model = train(data, "link", geometry=geometry, **OPTIONS)
    assert_suggestions_are_best_non_edges(model, Graph.from_pyg(data))


def test_layerwise_inference_suggests_the_same_links(data):
    model = train(data, "link", **OPTIONS)
    assert_suggestions_are_best_non_edges(model, Graph.from_pyg(data), batch_size=25)


def test_a_large_top_lists_each_non_edge_once(bipartite_graph):
    table = train(bipartite_graph, "link", **OPTIONS).predict(bipartite_graph, top=1000)
    assert len(table) == 70 * 50 - bipartite_graph.num_edges
    assert not table.duplicated(["source", "target"]).any()


def test_a_saved_bipartite_model_suggests_targets_by_their_own_ids(tmp_path):
    ratings = [(user, item) for user in range(30) for item in range(12) if (user + item) % 3 == 0]
    path = tmp_path / "ratings.csv"
    path.write_text("source,target\n" + "".join(f"{user},{item}\n" for user, item in ratings))
    graph = load(path, bipartite=True)
    model = train(graph, "link", out=tmp_path / "model", **OPTIONS)
    table = Model.load(tmp_path / "model").predict(path, top=20)
    expected = {(user, item) for user in range(30) for item in range(12)} - set(ratings)
    assert {*map(tuple, table[["source", "target"]].to_numpy(int))} == expected
    np.testing.assert_allclose(table["probability"], model.predict(graph, top=20)["probability"])


def test_a_unipartite_model_rejects_a_bipartite_graph(data):
    model, graph = train(data, "link", **OPTIONS), Graph.from_pyg(data)
    graph.num_sources = 60
    with pytest.raises(DataError, match="bipartite=False"):
        model.predict(graph)


def test_predict_accepts_no_pairs_and_a_graph_without_edges(data):
    model = train(data, "link", **OPTIONS)
    assert model.predict(data, torch.empty(2, 0, dtype=torch.long)).empty
    assert len(model.predict(Data(x=data.x, edge_index=data.edge_index[:, :0]), top=2)) == 240
    with pytest.raises(ValueError, match="top must be an integer of at least 1, but is 0"):
        model.predict(data, top=0)


@pytest.mark.parametrize("decoder", DECODERS)
def test_predict_on_the_training_graph_matches_the_test_batch(decoder, data):
    model = train(data, "link", decoder=decoder, **OPTIONS)
    batch = next(TASKS["link"](Graph.from_pyg(data), model.settings).batches("test"))
    data.edge_index = batch.edge_index
    expected = model.network(batch).softmax(1)[:, 1].tolist()
    actual = model.predict(data, batch.items)["probability"].tolist()
    assert actual == pytest.approx(expected, rel=1e-4)
