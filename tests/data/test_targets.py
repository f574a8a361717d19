"""The inference of target types, for columns and for tensors."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from manifoldnn.data import DataError, inspect, load

AGES = [20 + i * 7 % 40 for i in range(200)]
CODES = [i * 7 % 40 for i in range(200)]
NAN = float("nan")


@pytest.fixture
def load_labels(write_file):
    def load_column(name, cells, **options):
        rows = "".join(f'{index},"{cell}"\n' for index, cell in enumerate(cells))
        nodes = write_file(f"id,{name}\n{rows}", "nodes.csv")
        return load(write_file("0,1\n"), nodes=nodes, **{"label": name} | options)

    return load_column


def load_tensor(y, **options):
    return load(Data(edge_index=torch.tensor([[0], [1]]), y=torch.tensor(y)), **options)


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("age", AGES, "regression"),
        ("age", [20, 21, 22, 20], "regression"),
        ("y", AGES, "regression"),
        ("y", [0.5, 1.5, 0.5, 2], "regression"),
        ("y", ["1,5", "2,25", "3"], "regression"),
        ("y", [0.0, 1.0, 2.0, ""], "class"),
        ("label", CODES, "class"),
        ("community", AGES, "class"),
        ("class", [1.1, 1.2, 2.1], "class"),
        ("y", ["a|b", "b|a", "c"], "multilabel"),
        ("y", ["a; b", "a", "c"], "multilabel"),
        ("y", ["['a', 'b']", "[]"], "multilabel"),
        ("y", ["0-1,000", "1,000-2,000"], "class"),
        ("y", ["Paris, France", "Lyon, France"], "class"),
    ],
)
def test_column_type_is_inferred(load_labels, name, cells, expected):
    assert load_labels(name, cells).target_type == expected


@pytest.mark.parametrize(("name", "cells"), [("visits", CODES), ("label", AGES)])
def test_ambiguous_integers_need_the_option(load_labels, name, cells):
    with pytest.raises(DataError, match="could be classes or measurements.*--target-type"):
        load_labels(name, cells)
    assert len(load_labels(name, cells, target_type="class").classes) == 40
    assert load_labels(name, cells, target_type="regression").data.y[:, 0].tolist() == cells


def test_conventional_label_column_may_hold_measurements(load_labels):
    graph = load_labels("label", [0.25, "", 1.5, 7.75], label=None)
    assert (graph.classes, graph.data.y.dtype) == (["label"], torch.float32)
    np.testing.assert_array_equal(graph.data.y, [[0.25], [NAN], [1.5], [7.75]])


def test_label_sets_ignore_order(load_labels):
    graph = load_labels("tags", ["a|b", "b|a", "", "c"])
    assert graph.classes == ["a", "b", "c"]
    np.testing.assert_array_equal(graph.data.y, [[1, 1, 0], [1, 1, 0], [NAN] * 3, [0, 0, 1]])
    summary = inspect(graph)
    assert (summary["labelled"], summary["class_counts"]) == (3, {"a": 2, "b": 2, "c": 1})


def test_several_label_columns(write_file):
    nodes = write_file("id,p,q,r\n0,1,no,2.5\n1,1,yes,\n", "nodes.csv")
    graph = load(write_file("0,1\n"), nodes=nodes, label="p,q")
    assert (graph.target_type, graph.data.y.tolist()) == ("multilabel", [[1, 0], [1, 1]])
    graph = load(write_file("0,1\n"), nodes=nodes, label=["r", "p"])
    assert (graph.target_type, graph.classes) == ("regression", ["r", "p"])


def test_edge_regression_targets_follow_both_directions(write_file, get_edges):
    graph = load(write_file("from,to,km\nb,a,1.5\nb,c,2.5\n"), label="km")
    assert (graph.edge_target_type, graph.edge_classes) == ("regression", ["km"])
    expected = {("a", "b"): [1.5], ("b", "a"): [1.5], ("b", "c"): [2.5], ("c", "b"): [2.5]}
    assert get_edges(graph, "edge_y") == expected


@pytest.mark.parametrize(
    ("y", "expected_type", "expected"),
    [
        ([3.0, 5.0, 4.0], "regression", [[3], [5], [4]]),
        (AGES, "regression", [[age] for age in AGES]),
        (CODES, "class", CODES),
        ([1.0, NAN, 0.0], "class", [1, -1, 0]),
        ([True, False], "class", [1, 0]),
        ([[0, 1], [1, 0]], "class", [1, 0]),
        ([[1, 1], [1, 0]], "multilabel", [[1, 1], [1, 0]]),
        ([[1.5, 1], [1, 0]], "regression", [[1.5, 1], [1, 0]]),
    ],
)
def test_tensor_type_is_inferred(y, expected_type, expected):
    graph = load_tensor(y)
    assert (graph.target_type, graph.data.y.tolist()) == (expected_type, expected)


def test_set_of_graphs_has_one_regression_row_per_graph():
    edges = torch.tensor([[0, 1], [1, 0]])
    graph = load([Data(edge_index=edges, y=torch.tensor([y]), num_nodes=2) for y in (0.5, -2.0)])
    assert [item.y.tolist() for item in graph.data.to_data_list()] == [[[0.5]], [[-2]]]


def test_conversion_returns_a_copy(load_labels):
    graph = load_labels("stars", [5, 3, "", 5])
    converted = load(graph, target_type="regression")
    np.testing.assert_array_equal(converted.data.y, [[5], [3], [NAN], [5]])
    restored = converted.with_target_type("class")
    for actual in graph, restored:
        assert (actual.classes, actual.data.y.tolist()) == (["3", "5"], [1, 0, -1, 1])
    with pytest.raises(DataError, match="'x', 'y' are not numbers"):
        load_labels("color", "xyx").with_target_type("regression")
    with pytest.raises(DataError, match="already been read.*--label"):
        load(graph, label="other")
