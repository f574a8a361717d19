"""No held-out label or edge may influence a trained weight."""

import pytest
import torch

from manifoldnn.data import Graph
from manifoldnn.tasks import TASKS, Settings, Split, train

FAST_OPTIONS = {"epochs": 6, "hidden": 8, "progress": False}


def to_pair_set(pairs):
    return {frozenset(pair) for pair in pairs.T.tolist()}


@pytest.mark.parametrize(
    ("task", "label_inputs"),
    [
        ("node", False),
        ("node", True),
        ("node", "masked"),
        ("edge", False),
        ("edge", True),
        ("graph", False),
    ],
)
def test_test_labels_change_no_weight(task, label_inputs, source, have_equal_weights):
    before = train(source, task, label_inputs=label_inputs, **FAST_OPTIONS)
    test = before.split.test
    if task == "graph":
        for index in test:
            source[index].y = 1 - source[index].y
    else:
        source = Graph.from_pyg(source)
        labels = source.data.y if task == "node" else source.data.edge_y
        labels[test] = (labels[test] + 1) % (labels.max() + 1)
    after = train(source, task, items=before.split, label_inputs=label_inputs, **FAST_OPTIONS)
    assert have_equal_weights(before, after)
    assert before.scores["val"] == after.scores["val"]
    assert before.scores["test"] != after.scores["test"]


def test_masked_labels_contain_no_held_out_label(data):
    task = TASKS["node"](Graph.from_pyg(data), Settings(label_inputs="masked"))
    expected = torch.zeros(120, 4)
    expected[task.split.train, data.y[task.split.train]] = expected[task.split.train, 3] = 1
    assert torch.equal(next(task.batches("val")).x[:, :4], expected)


@pytest.mark.parametrize("featureless", [None, "degree", "embedding"])
@pytest.mark.parametrize("task", ["link", "edge"])
def test_test_edges_change_no_weight(task, featureless, data, have_equal_weights):
    if featureless:
        data.num_nodes, data.x = 120, None
    options = FAST_OPTIONS | {"val": 0, "featureless": featureless or "degree"}
    before = train(data, task, **options)

    held_out = to_pair_set(data.edge_index[:, before.split.test])
    is_visible = torch.tensor(
        [frozenset(pair) not in held_out for pair in data.edge_index.T.tolist()]
    )
    data.edge_index, data.edge_y = data.edge_index[:, is_visible], data.edge_y[is_visible]
    training_only = Split((is_visible.cumsum(0) - 1)[before.split.train], [], [])
    assert have_equal_weights(before, train(data, task, items=training_only, **options))


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("task", ["link", "edge"])
def test_held_out_pairs_carry_no_message_in_either_direction(task, directed, data):
    data.edge_index, data.edge_y = data.edge_index.repeat(1, 2), data.edge_y.repeat(2)
    prepared_task = TASKS[task](Graph.from_pyg(data, directed=directed), Settings(held_back=0))
    batches = {part: next(prepared_task.batches(part)) for part in ("train", "val", "test")}
    held_out = to_pair_set(batches["val"].items) | to_pair_set(batches["test"].items)
    assert not to_pair_set(batches["val"].items) & to_pair_set(batches["test"].items)
    for batch in batches.values():
        assert to_pair_set(batch.edge_index) == to_pair_set(data.edge_index) - held_out


def test_links_are_split_85_5_10_with_true_non_edges(data):
    prepared_task, edges = (
        TASKS["link"](Graph.from_pyg(data), Settings()),
        to_pair_set(data.edge_index),
    )
    for part, fraction in (("val", 0.05), ("test", 0.1)):
        batch = next(prepared_task.batches(part))
        links, non_links = (to_pair_set(batch.items[:, batch.target == label]) for label in (1, 0))
        assert len(links) == len(non_links) == round(fraction * len(edges))
        assert links <= edges and not non_links & edges


def test_a_split_that_separates_an_edge_from_its_reverse_is_rejected(data):
    reverse = int((data.edge_index[:, 0].flip(0) == data.edge_index.T).all(1).nonzero())
    with pytest.raises(ValueError, match="both directions"):
        train(data, "edge", items=Split([0], [], [reverse]), **FAST_OPTIONS)


def test_scaling_is_learned_from_training_nodes(data):
    model = train(data, "node", **FAST_OPTIONS)
    expected = data.x[model.split.train].mean(0).tolist()
    assert model.schema.encoding.shift == pytest.approx(expected, abs=1e-6)


def test_test_graphs_change_no_weight_even_with_batch_norm(graphs, have_equal_weights):
    before = train(graphs, norm="batch", batch_size=8, **FAST_OPTIONS)
    for index in before.split.test:
        graphs[index].x = graphs[index].x * 100 + 7
    assert have_equal_weights(before, train(graphs, norm="batch", batch_size=8, **FAST_OPTIONS))
