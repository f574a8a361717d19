import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data

from manifoldnn.data import DataError, Graph, load
from manifoldnn.tasks import Model, train

QUICK = {"epochs": 5, "hidden": 8, "search": False, "progress": False}


def get_probabilities(table):
    return table.filter(regex="^p_").to_numpy()


def test_node_table_has_original_names_labels_and_split(data):
    data.y[5] = -1
    graph = Graph.from_pyg(data)
    graph.ids, graph.classes = "n" + graph.ids, ["red", "green", "blue"]
    model = train(graph, **QUICK)
    table = model.predict(graph)
    assert list(table) == ["id", "predicted", "p_red", "p_green", "p_blue", "label", "split"]
    assert table["id"].tolist() == [f"n{node}" for node in range(120)]
    assert np.allclose(get_probabilities(table).sum(1), 1)
    assert table["label"][:3].tolist() == graph.classes
    assert table.loc[5, ["label", "split"]].isna().all()
    for part in ("train", "val", "test"):
        assert table.index[table["split"] == part].tolist() == model.split[part].tolist()


@pytest.mark.parametrize("task", ["node", "edge", "graph"])
def test_test_rows_of_a_loaded_model_reproduce_its_score(task, source, tmp_path):
    # An MLP does not depend on the held-out edges, which carry messages in `predict`.
    model = train(source, task, conv=None, out=tmp_path / "model", **QUICK)
    rows = Model.load(tmp_path / "model").predict(source).query("split == 'test'")
    assert len(rows) == len(model.split.test)
    assert (rows["predicted"] == rows["label"]).mean() == model.scores["test"]["accuracy"]


def test_split_column_is_absent_for_another_graph(data):
    model = train(data, **QUICK)
    data.edge_index = (data.edge_index + 3) % 120
    assert list(model.predict(data))[-2:] == ["p_2", "label"]


@pytest.mark.parametrize("suffixes", [[""], ["_0", "_1"]])
def test_regression_predicts_in_the_units_of_the_labels(suffixes, data):
    data.y = 1000 + 50 * data.x[:, : len(suffixes)]
    model = train(data, **QUICK | {"epochs": 30})
    table = model.predict(data)
    predicted, labels = ([name + suffix for suffix in suffixes] for name in ("predicted", "label"))
    assert list(table) == ["id", *predicted, *labels, "split"]
    np.testing.assert_allclose(table[labels], data.y)
    errors = (table[predicted].to_numpy() - data.y.numpy())[table["split"] == "test"]
    assert np.sqrt((errors**2).mean()) == pytest.approx(model.scores["test"]["rmse"], rel=1e-4)
    assert model.scores["test"]["rmse"] < 50


def test_multilabel_table_joins_the_labels_above_one_half(data):
    data.y = (data.x[:, :2] > 0.5).float()
    table = train(data, target_type="multilabel", **QUICK).predict(data)
    names = np.array(["", "0", "1", "0|1"])
    assert table["label"].tolist() == names[data.y.long().numpy() @ [1, 2]].tolist()
    assert table["predicted"].tolist() == names[(get_probabilities(table) > 0.5) @ [1, 2]].tolist()


@pytest.mark.parametrize("has_features", [True, False])
def test_new_unlabeled_nodes_are_predicted_like_their_copies(has_features, data):
    data.num_nodes, data.x = 120, data.x if has_features else None
    model = train(data, featureless="degree", **QUICK)
    edges = torch.cat([data.edge_index, data.edge_index + 120], dim=1)
    doubled = Data(x=data.x.repeat(2, 1) if has_features else None, edge_index=edges, num_nodes=240)
    expected = get_probabilities(model.predict(data))
    assert np.allclose(get_probabilities(model.predict(doubled))[120:], expected, atol=1e-6)


def test_node_vectors_follow_ids_and_reject_new_nodes(data):
    data.num_nodes, data.x = 120, None
    model = train(data, featureless="embedding", **QUICK)
    reverse = Graph.from_pyg(Data(edge_index=119 - data.edge_index, num_nodes=120))
    reverse.ids = reverse.ids[::-1].copy()
    assert np.allclose(model.predict(reverse)["p_0"][::-1], model.predict(data)["p_0"], atol=1e-6)
    with pytest.raises(DataError, match="1 new node.*'120'.*degree"):
        model.predict(Data(edge_index=data.edge_index, num_nodes=121))


def test_link_pairs_keep_their_order_and_have_labels_and_split(data):
    model = train(data, "link", **QUICK)
    train_edge, test_edge = (
        data.edge_index[:, model.split[p][0]].tolist() for p in ("train", "test")
    )
    pairs = [test_edge[::-1], [0, 0], train_edge, test_edge]
    table = model.predict(data, pairs)
    assert table[["source", "target"]].astype(int).to_numpy().tolist() == pairs
    assert table["label"].tolist() == [1, 0, 1, 1]
    assert table["split"].fillna("").tolist() == ["test", "", "train", "test"]


def test_bipartite_suggestions_lead_from_each_source_to_new_targets(tmp_path):
    edges = {(user, (user * step) % 12) for user in range(20) for step in (1, 3, 5)}
    pd.DataFrame(sorted(edges), columns=["user", "item"]).to_csv(tmp_path / "e.csv", index=False)
    model = train(load(tmp_path / "e.csv", bipartite=True), "link", **QUICK)
    pairs = model.predict(tmp_path / "e.csv", top=4)[["source", "target"]].astype(int)
    assert pairs["source"].value_counts().to_dict() == dict.fromkeys(range(20), 4)
    assert pairs["target"].max() < 12 and not edges & set(pairs.itertuples(index=False))
    assert model.predict(tmp_path / "e.csv", [(4, 0), (0, 4)])["label"].tolist() == [1, 0]


@pytest.mark.parametrize("directed", [False, True])
def test_edge_prediction_depends_on_direction_only_in_a_directed_graph(directed, data):
    graph = Graph.from_pyg(data, directed=directed)
    model = train(graph, "edge", **QUICK)
    assert len(model.predict(graph)) == data.num_edges // (1 if directed else 2)
    forward, backward = model.predict(graph, torch.tensor([[0, 1], [1, 0]]))["p_1"]
    assert (abs(forward - backward) > 1e-6) == directed


def test_graph_prediction_does_not_depend_on_the_other_graphs(graphs):
    model = train(graphs, **QUICK)
    table = model.predict(graphs)
    assert table["graph"].tolist() == list(range(40))
    assert np.allclose(model.predict(graphs[3:5])["p_1"], table["p_1"][3:5], atol=1e-6)
    graphs[3].y = None
    assert np.allclose(model.predict(graphs[3])["p_1"], table["p_1"][3], atol=1e-6)


def test_unknown_pairs_are_rejected(data):
    model = train(data, "link", **QUICK)
    with pytest.raises(DataError, match="'unknown'"):
        model.predict(data, [(0, "unknown")])
    with pytest.raises(ValueError, match="below 120"):
        model.predict(data, torch.tensor([[0], [-1]]))


def test_malformed_pairs_are_rejected(data):
    model, table = train(data, "link", **QUICK), pd.DataFrame({"source": [1], "target": [2]})
    for pairs in ("10", "25"), (10, 25), [(1, 2, 3)], np.ones((2, 3), int), table, "pairs.csv":
        with pytest.raises(ValueError, match=r"list of \(source, target\) ids"):
            model.predict(data, pairs)
    with pytest.raises(ValueError, match="node indices"):
        model.predict(data, torch.tensor([[True], [False]]))


def test_direction_and_weights_must_match_training(data):
    data.edge_weight, data.edge_y = torch.ones(data.num_edges), None
    model = train(data, **QUICK)
    one_direction = data.edge_subgraph(data.edge_index[0] < data.edge_index[1])
    expected = get_probabilities(model.predict(data))
    assert np.allclose(get_probabilities(model.predict(one_direction)), expected, atol=1e-5)
    with pytest.raises(DataError, match="trained with directed=False"):
        model.predict(Graph.from_pyg(one_direction, directed=True))
    data.edge_weight = None
    with pytest.raises(DataError, match="--weight"):
        model.predict(data)


def test_non_finite_output_is_an_error(data):
    model = train(data, geometry="euclidean", **QUICK)
    model.network.gnn.head.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="120 of 120 output rows"):
        model.predict(data)


def test_notebook_table_has_scores_and_escapes_class_names(data):
    data.y = (data.y == 0).long()
    graph = Graph.from_pyg(data)
    graph.classes = ["common", "<b>rare</b>"]
    model = train(graph, **QUICK)
    html = model._repr_html_()
    assert f"accuracy {model.scores['test']['accuracy']:.1%} on 18 test items" in html
    assert "&lt;b&gt;rare&lt;/b&gt;" in html and "<b>" not in html and "majority class" in html
