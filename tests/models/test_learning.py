"""Models learn tasks whose test nodes can be classified only through the edges."""

import pytest
import torch
import torch.nn.functional as F

from manifoldnn import Euclidean, Lorentz, Poincare, Sphere, nn
from manifoldnn.models import GNN, PRESETS, hgcn
from tests.parameters import GEOMETRIES

CLASS_COUNT, PAIR_COUNT = 4, 100


def make_neighbor_task():
    """Nodes with no features, whose class is in the features of their only neighbor."""
    labels = torch.arange(PAIR_COUNT) % CLASS_COUNT
    x = torch.cat([torch.zeros(PAIR_COUNT, CLASS_COUNT), F.one_hot(labels).float()])
    targets = torch.arange(PAIR_COUNT)
    return x, torch.stack([targets + PAIR_COUNT, targets]), labels


def train_and_score(model, x, edge_index, labels, epochs, lr=0.02, weight_decay=0.0):
    """Train on the first half of the labeled nodes, and return the accuracy on the second."""
    optimizer = torch.optim.Adam(model.parameters(), lr=lr, weight_decay=weight_decay, fused=True)
    half = len(labels) // 2
    for _ in range(epochs):
        optimizer.zero_grad()
        F.cross_entropy(model(x, edge_index)[:half], labels[:half]).backward()
        optimizer.step()
    predicted = model.eval()(x, edge_index).argmax(1)[: len(labels)]
    return (predicted == labels)[half:].float().mean().item()


@pytest.mark.parametrize("geometry_name", ["euclidean", "lorentz", "poincare", "sphere", "product"])
@pytest.mark.parametrize("conv", nn.CONVS)
def test_every_template_learns_from_neighbors(conv, geometry_name):
    model = GNN(4, 16, 2, 4, conv=conv, geometry=GEOMETRIES[geometry_name](), head="linear")
    assert train_and_score(model, *make_neighbor_task(), epochs=25) == 1


def test_a_model_without_convolutions_cannot_learn_from_neighbors():
    model = GNN(4, 16, 2, 4, conv=None, geometry=Lorentz(), head="linear")
    assert train_and_score(model, *make_neighbor_task(), epochs=25) < 0.3


@pytest.mark.parametrize("name", PRESETS)
def test_presets_learn_from_neighbors_in_hyperbolic_space(name):
    model = PRESETS[name](4, 16, 2, 4)
    assert model.out_geometry.hyperbolic
    assert train_and_score(model, *make_neighbor_task(), epochs=25) == 1


@pytest.mark.parametrize("geometry", [Euclidean(), Lorentz(), Poincare(), Sphere()], ids=str)
def test_sixteen_layers_learn_by_default(geometry):
    model = GNN(4, 16, 16, 4, conv="sage", geometry=geometry, dropout=0.2, head="linear")
    assert train_and_score(model, *make_neighbor_task(), epochs=30, weight_decay=5e-4) == 1


def make_bag_of_words_task():
    labels = torch.arange(200) % CLASS_COUNT
    is_topic_word = torch.arange(200) % CLASS_COUNT == labels[:, None]
    x = (torch.rand(200, 200) < torch.where(is_topic_word, 0.3, 0.02)).float()
    nodes = torch.arange(200)
    return x, torch.stack([nodes, nodes.roll(CLASS_COUNT)]), labels


@pytest.mark.parametrize("geometry_name", ["sphere", "product"])
def test_a_spherical_model_learns_from_large_features(geometry_name):
    x, edge_index, labels = make_bag_of_words_task()
    model = GNN(200, 32, 2, 4, geometry=GEOMETRIES[geometry_name](), head="linear")
    assert train_and_score(model, 100 * x, edge_index, labels, epochs=30, lr=0.01) > 0.95


def test_hgcn_keeps_its_points_inside_the_float32_ball():
    (x, edge_index, labels), model = make_bag_of_words_task(), hgcn(200, 32, 2, 4)
    assert train_and_score(model, x, edge_index, labels, epochs=100, lr=0.01) > 0.95
    geometry = model.out_geometry
    radii = geometry.lower(model.embed(x, edge_index)).norm(dim=1) * geometry.c.sqrt()
    assert radii.max() < 7
