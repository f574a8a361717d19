"""The inputs of a network: geometry objects, edge features, node vectors and training labels."""

import copy

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import APPNP

from manifoldnn import Lorentz, Product, Sphere, nn
from manifoldnn.data import DataError, load
from manifoldnn.tasks import Model, Split, train
from manifoldnn.tasks.definitions.label_inputs import count_edge_labels, propagate_labels
from manifoldnn.tasks.definitions.targets import ClassTarget

FAST_OPTIONS = {"epochs": 5, "hidden": 8, "progress": False}
NO_SEARCH_OPTIONS = {"search": False, "epochs": 60, "geometry": "euclidean", "progress": False}


def test_geometry_objects_are_copied_trained_and_saved(data, tmp_path):
    geometries = [Lorentz(c=2.0, learnable=True), Product(Lorentz(), Sphere())]
    state = copy.deepcopy(geometries[0].state_dict())
    model = train(data, geometry=geometries, out=tmp_path / "model", **FAST_OPTIONS)
    trained = model.network.gnn.convs[0].geometry
    assert isinstance(model.geometry, Product) and model.geometry is not geometries[1]
    assert trained.c.item() != pytest.approx(2.0, abs=1e-4)
    torch.testing.assert_close(geometries[0].state_dict(), state)
    assert Model.load(tmp_path / "model").predict(data).equals(model.predict(data))


def test_names_joined_by_plus_are_a_product(data):
    geometry = train(data, geometry="lorentz+sphere", curvature=2.0, **FAST_OPTIONS).geometry
    assert geometry.matches(Product(Lorentz(c=2.0), Sphere(c=2.0)))


def test_unregistered_template_trains(data):
    class Custom(nn.GraphConv):
        pass

    assert isinstance(train(data, conv=Custom, **FAST_OPTIONS).network.gnn.convs[1], Custom)


def test_euclidean_smoothing_matches_pyg(data):
    model = train(data, geometry="euclidean", smoothing=3, restart=0.2, **FAST_OPTIONS)
    points = model.network.gnn.embed(model.schema.encoding(load(data)), data.edge_index)
    torch.testing.assert_close(model.embed(data), APPNP(3, 0.2)(points, data.edge_index))


@pytest.mark.parametrize("conv", ["gcn", "gated"])
@pytest.mark.parametrize("task", ["node", "edge", "graph"])
def test_labels_that_only_edge_features_determine_are_learned(task, conv, tmp_path):
    y, nodes = torch.randint(2, (200,)), torch.arange(200)
    edge_attr = (y + 0.1 * torch.randn(200))[:, None]
    source = Data(torch.ones(400, 1), torch.stack([nodes + 200, nodes]), edge_attr)
    if task == "graph":
        edge = torch.tensor([[1], [0]])
        source = [Data(torch.ones(2, 1), edge, edge_attr[[i]], y[[i]]) for i in range(200)]
    elif task == "node":
        source.y = torch.cat([y, torch.full((200,), -1)])
    else:
        source.edge_y = y
    model = train(
        source, task, conv=conv, out=tmp_path / "model", **NO_SEARCH_OPTIONS | {"epochs": 30}
    )
    assert model.network.reads_edge_attr == (conv == "gated")
    predicted = Model.load(tmp_path / "model").predict(source).predicted[:200].astype(int)
    assert (predicted == y.numpy()).mean() > 0.95


def test_propagated_labels_match_a_dense_formula_and_exclude_the_own_label(data):
    nodes, target = torch.arange(60), ClassTarget(["a", "b", "c"])
    vectors, graph = target.to_vectors(data.y[nodes]), (data.edge_index, None, 120, nodes)
    features = propagate_labels(*graph, vectors, target)
    adjacency = torch.zeros(120, 120).index_put_(tuple(data.edge_index), torch.tensor(1.0))
    adjacency = adjacency / (adjacency.sum(0) * adjacency.sum(1, keepdim=True)).sqrt()
    sums = torch.linalg.solve(torch.eye(120) - 0.9 * adjacency, adjacency[:, :60] @ vectors)
    expected = (sums / sums.sum(1, keepdim=True))[60:]
    torch.testing.assert_close(
        (features[60:, :3] / target.propagation_gain).softmax(1), expected, atol=0.02, rtol=0
    )
    vectors[0] = vectors[0].roll(1)
    changed = propagate_labels(*graph, vectors, target)
    assert torch.equal(changed[0, :3], features[0, :3]) and not torch.equal(changed, features)


@pytest.mark.parametrize("batch_size", [None, 200])
def test_masked_labels_predict_a_node_from_the_label_of_its_neighbor(batch_size):
    # Each node has the opposite class of its only neighbor, and no informative feature.
    nodes, classes = torch.arange(400), torch.randint(2, (200,))
    edge_index = torch.stack([nodes, nodes.roll(200)])
    data = Data(torch.ones(400, 1), edge_index, y=torch.cat([classes, 1 - classes]))
    options = {"items": Split(nodes[:340], nodes[340:370], nodes[370:]), "batch_size": batch_size}
    model = train(data, label_inputs="masked", **options, **NO_SEARCH_OPTIONS | {"epochs": 30})
    assert model.predict(data).predicted.astype(int).tolist() == data.y.tolist()


def test_masked_labels_are_rejected_for_edges(data):
    with pytest.raises(ValueError, match="needs the node task"):
        train(data, "edge", label_inputs="masked", **FAST_OPTIONS)


def test_edge_label_counts_match_brute_force():
    edges, labels = torch.randint(6, (2, 60)), torch.randint(2, (60,))
    counts = count_edge_labels(edges, 6, edges, torch.eye(2)[labels], directed=True)
    rows = list(zip(*edges.tolist(), labels.tolist(), strict=True))
    for (source, target, _), actual in zip(rows, counts.sinh(), strict=True):
        others = [row for row in rows if {*row[:2]} != {source, target}]
        for offset, node, endpoint in (
            (0, source, 0),
            (5, source, 1),
            (10, target, 0),
            (15, target, 1),
        ):
            expected = np.bincount([row[2] for row in others if row[endpoint] == node], minlength=2)
            assert actual[offset : offset + 2].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("node", {"label_inputs": True}),
        ("node", {"label_inputs": "masked", "node_vectors": True}),
        ("edge", {"label_inputs": True}),
        ("node", {"node_vectors": True}),
    ],
)
def test_models_with_per_node_state_predict_without_labels(task, changes, data, tmp_path):
    model = train(data, task, out=tmp_path / "model", **changes, **FAST_OPTIONS)
    expected, loaded = model.predict(data).filter(like="p_"), Model.load(tmp_path / "model")
    unlabeled = Data(data.x, data.edge_index)
    for batch_size in (None, 50):
        actual = loaded.predict(unlabeled, batch_size=batch_size).filter(like="p_")
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    with_new_node = Data(torch.cat([data.x, torch.zeros(1, 5)]), data.edge_index)
    np.testing.assert_allclose(
        loaded.predict(with_new_node).filter(like="p_")[:120], expected[:120], atol=1e-5
    )
    with pytest.raises(DataError, match="new or have other features"):
        loaded.predict(Data(data.x.flip(0), data.edge_index))
