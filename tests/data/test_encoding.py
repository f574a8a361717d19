import json
import tracemalloc

import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from torch.profiler import ProfilerActivity
from torch_geometric.data import Data

from manifoldnn.data import DataError, Encoding, Graph, encoding, load, scaling

TRAINING_NODES = "id,age,city\na,10,Paris\nb,30,Rome\nc,,paris\nd,1000,Oslo\ne,20,Rome\n"


def make_tensor_graph(x):
    return Graph.from_pyg(Data(x=x, edge_index=torch.tensor([[0], [1]])))


@pytest.fixture
def load_nodes(write_file):
    return lambda nodes, **options: load(
        write_file("a,a\n"), nodes=write_file(nodes, "nodes.csv"), **options
    )


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float64, 1e9), (torch.float32, 1e6)])
def test_scaling_matches_scikit_learn_on_the_training_rows(monkeypatch, dtype, mean):
    monkeypatch.setattr(scaling, "_BLOCK_CELLS", 30)
    monkeypatch.setattr(scaling, "_TASK_CELLS", 30)
    x = torch.randn(50, 4, dtype=dtype) * 3 + mean
    x[:25][torch.rand(25, 4) < 0.2] = torch.nan
    graph, mask = make_tensor_graph(x), torch.arange(50) % 3 > 0
    expected = np.nan_to_num(StandardScaler().fit(x[mask].double()).transform(x.double()))
    for rows in (mask, mask.nonzero().flatten().tolist()):
        encoded = Encoding.fit(graph, rows)(graph)
        assert encoded.dtype == torch.float32
        np.testing.assert_allclose(encoded, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["bool", "uint16", "int64", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("rows", [[1, 2, 3], [3, 0, 3]])
def test_consecutive_and_scattered_rows_are_scaled_in_any_dtype(monkeypatch, dtype, rows):
    monkeypatch.setattr(scaling, "_BLOCK_CELLS", 4)
    x = torch.arange(8).view(4, 2).to(getattr(torch, dtype))
    encoded = Encoding(None, [1, 2], [2, 4], {})(make_tensor_graph(x), rows)
    assert encoded.tolist() == [[(a - 1) / 2, (b - 2) / 4] for a, b in x.double()[rows].tolist()]


def test_features_that_were_replaced_by_fewer_rows_are_rejected():
    graph = make_tensor_graph(torch.randn(5, 2))
    fitted = Encoding.fit(graph)
    graph.data.x = graph.data.x[:3]
    with pytest.raises(DataError, match="has 3 rows, for 5 nodes"):
        fitted(graph)


def test_infinite_feature_is_rejected_when_encoding():
    graph = make_tensor_graph(torch.tensor([[0, 1], [2, 3], [4, -torch.inf]]))
    with pytest.raises(DataError, match="Feature 1 of node 2 is infinite"):
        Encoding.fit(graph, [0, 1])(graph, [2, 0])


@pytest.mark.parametrize("rows", [[0.5, 1.7], [[0], [1]], [-1], 0])
def test_rows_that_are_not_indices_are_rejected(rows):
    with pytest.raises(DataError, match="1-D sequence of node indices from 0 to 2"):
        Encoding.fit(make_tensor_graph(torch.eye(3)), rows)


def test_other_rows_affect_neither_scaling_nor_categories(load_nodes):
    graph = load_nodes(TRAINING_NODES)
    fitted = Encoding.fit(graph, [0, 1, 2])
    assert fitted == Encoding.fit(
        load_nodes(TRAINING_NODES.replace("1000,Oslo", "-5,Bern")), [0, 1, 2]
    )
    assert fitted(graph).tolist() == [[-1, 1, 0], [1, 0, 1], [0, 1, 0], [98, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("layout", [torch.Tensor.clone, torch.Tensor.to_sparse])
def test_bag_of_words_is_not_scaled(layout):
    x = torch.randint(1, 9, (60, 40)) * (torch.rand(60, 40) < 0.05)
    x[1:, 0] = 3
    x[0, 0] = 0
    graph = make_tensor_graph(layout(x))
    assert torch.equal(Encoding.fit(graph, range(20))(graph), x.float())


def test_sparse_amounts_are_rescaled_without_a_shift():
    graph = make_tensor_graph(torch.tensor([0, 0, 0, 20_000, 80_000]))
    assert Encoding.fit(graph)(graph).flatten().tolist() == [0, 0, 0, 0.25, 1]


def test_saved_encoding_reads_reordered_columns_and_unseen_categories(load_nodes):
    saved = json.dumps(
        Encoding.fit(load_nodes(TRAINING_NODES), [0, 1, 2]).to_json(), sort_keys=True
    )
    restored = Encoding.from_json(json.loads(saved))
    # Every city differs, so on its own this table would be read as titles.
    new_graph = load_nodes("CITY,extra,ID,Age\nROME,1,a,40\nLima,2,b,\nParis,3,c,20\n")
    assert restored(new_graph).tolist() == [[2, 0, 1], [0, 0, 0], [0, 1, 0]]
    assert restored(new_graph, [2, 0]).tolist() == [[0, 1, 0], [2, 0, 1]]


def test_categories_are_recognized_when_a_new_file_contains_only_numbers(load_nodes):
    fitted = Encoding.fit(load_nodes("id,grade\na,K\nb,K\nc,K\nd,01\ne,2\n"))
    assert fitted(load_nodes("id,grade\na,2\nb,1\nc,\n")).tolist() == [
        [0, 1, 0],
        [1, 0, 0],
        [0, 0, 0],
    ]


def test_only_the_most_frequent_categories_get_a_column(load_nodes, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_CATEGORIES", 2)
    assert Encoding.fit(load_nodes(TRAINING_NODES)).categories == {"city": ["paris", "rome"]}


def test_features_that_differ_from_training_are_named(load_nodes):
    fitted = Encoding.fit(load_nodes(TRAINING_NODES))
    with pytest.raises(DataError, match="lacks the feature column 'age'"):
        fitted(load_nodes("id,city\na,Rome\n"))
    with pytest.raises(DataError, match="'age' held numbers.*node 'a' has 'old'"):
        fitted(load_nodes("id,age,city\na,old,Rome\n"))
    with pytest.raises(DataError, match="with 3 columns, but graph has 2"):
        Encoding.fit(make_tensor_graph(torch.ones(2, 3)))(make_tensor_graph(torch.ones(2, 2)))
    with pytest.raises(DataError, match="Feature 0 of node 1 is infinite"):
        Encoding.fit(make_tensor_graph(torch.tensor([0, torch.inf])))


def test_no_features_give_width_zero(write_file):
    graph = load(write_file("1,2\n2,3\n"))
    fitted = Encoding.from_json(Encoding.fit(graph, [0]).to_json())
    assert (fitted.width, fitted(graph).shape) == (0, (3, 0))


def test_subset_of_a_memory_mapped_tensor_is_encoded_without_a_copy(tmp_path):
    x = np.memmap(tmp_path / "x", np.float32, "w+", shape=(20_000, 500))
    x[[5, 7], 0] = 2, 6
    x[6] = np.inf  # Reading this row would raise.
    graph = make_tensor_graph(torch.from_numpy(x))
    # Both allocators are measured: tracemalloc sees NumPy's, and the profiler sees torch's.
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profile:
        tracemalloc.start()
        encoded = Encoding.fit(graph, [5, 7])(graph, torch.tensor([7, 5]))
        numpy_peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    torch_peak = max(event.cpu_memory_usage for event in profile.events())
    assert encoded[:, 0].tolist() == [1, -1]
    assert 0 < torch_peak < x.nbytes / 20
    assert numpy_peak < x.nbytes / 20


@pytest.mark.parametrize(
    "damage", [{"scale": [0]}, {"scale": [np.inf]}, {"shift": []}, {"categories": 3}]
)
def test_damaged_encoding_is_rejected(damage):
    with pytest.raises(DataError, match="damaged"):
        Encoding.from_json(
            {"columns": ["a"], "shift": [0], "scale": [1], "categories": []} | damage
        )


BOOLEAN_SPELLINGS = [
    ("True", "False"),
    ("1", "0"),
    ("yes", "no"),
    ("1.0", "0.0"),
    ("TRUE", "FALSE"),
]


@pytest.mark.parametrize("training", BOOLEAN_SPELLINGS[:3])
def test_boolean_spellings_encode_identically(load_nodes, training):
    template = "id,member\na,{0}\nb,{1}\nc,{0}\nd,{1}\n"
    graph = load_nodes(template.format(*training))
    fitted = Encoding.fit(graph)
    assert not torch.equal(fitted(graph)[0], fitted(graph)[1])
    for spelling in BOOLEAN_SPELLINGS:
        assert torch.equal(fitted(load_nodes(template.format(*spelling))), fitted(graph))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,,Rome\nb,,Rome\n", "'age' is empty"),
        ("a,1,\nb,2,\n", "'city' has none of the values of training"),
        ("a,1,FR\nb,2,IT\n", "'city' has none of the values of training"),
    ],
)
def test_empty_or_entirely_unseen_column_is_rejected(load_nodes, rows, message):
    fitted = Encoding.fit(load_nodes(TRAINING_NODES))
    with pytest.raises(DataError, match=message):
        fitted(load_nodes(f"id,age,city\n{rows}"), [0])


def test_codes_that_are_equal_as_numbers_are_distinct_categories(load_nodes):
    graph = load_nodes("id,code\na,1.1\nb,1.10\nc,007\nd,7\n", categorical="code")
    assert Encoding.fit(graph)(graph).sum(0).tolist() == [1, 1, 1, 1]


def test_edge_features_of_a_file_follow_edge_index(write_file):
    path = write_file("from,to,km,road\nb,a,10,toll\nb,c,20,free\nb,c,40,free\n")
    assert load(path).num_edge_features == 0
    graph = load(path, edge_features=["km", "road"])
    encoded = Encoding.fit_edges(graph).encode_edges(graph)
    actual = dict(
        zip(map("".join, graph.ids[graph.data.edge_index.T]), encoded.tolist(), strict=True)
    )
    assert actual == {"ab": [-1, 0, 1], "ba": [-1, 0, 1], "bc": [1, 1, 0], "cb": [1, 1, 0]}
    with pytest.raises(DataError, match="different columns"):
        load(path, edge_features="road", edge_label="road")


def test_edge_attr_is_scaled_on_the_training_edges():
    data = Data(edge_index=torch.tensor([[0, 1, 2], [1, 2, 0]]), edge_attr=torch.tensor([2, 4, 9]))
    graph = load(data)
    fitted = Encoding.fit_edges(graph, torch.tensor([True, True, False]))
    assert fitted.encode_edges(graph).tolist() == [[-1], [1], [6]]
    with pytest.raises(DataError, match="expects data.edge_attr with 1 columns"):
        fitted.encode_edges(make_tensor_graph(torch.ones(2)))
