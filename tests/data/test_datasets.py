import json
import os
from pathlib import Path

import pytest

from manifoldnn.data import DataError, inspect, load

# Nodes, edges, features and classes, as the publishers count them.
COUNTS = {
    "Cora": (2708, 5278, 1433, 7),
    "PUBMED": (19717, 44324, 500, 3),
    "mutag": (3371, 3721, 7, 2),
    "proteins": (43471, 81044, 4, 2),
    "amazon-cd": (41342, 422301, 0, 0),
    "Texas": (183, 295, 1703, 5),
    "Airport": (3188, 18631, 4, 4),
    "disease": (2665, 2664, 11, 2),
    "bitcoin-otc": (5881, 35592, 0, 0),
    "as20": (6474, 13895, 0, 0),
    "polbooks": (105, 441, 0, 3),
    "quakers": (96, 162, 0, 0),
    "chesapeake": (39, 170, 0, 0),
    "cornell": (195, 304, 1703, 5),
}


@pytest.mark.parametrize("name", COUNTS)
def test_real_graphs_have_their_published_counts(data_root, name):
    summary = json.loads(json.dumps(inspect(load(name, root=data_root)), allow_nan=False))
    assert tuple(summary[key] for key in ("nodes", "edges", "features", "classes")) == COUNTS[name]
    assert summary["directed"] == (name in ("bitcoin-otc", "cornell"))


def test_bitcoin_has_sign_classes_unless_the_rating_is_named(data_root):
    counts = inspect(load("bitcoin-otc", root=data_root))["edge_class_counts"]
    assert counts == {"negative": 3563, "positive": 32029}
    ratings = [str(rating) for rating in range(-10, 11) if rating]
    assert load("bitcoin-otc", root=data_root, label="rating").edge_classes == ratings


def test_polbooks_is_one_graph_in_both_of_its_formats(data_root, get_edges):
    directory = data_root / "files" / "polbooks"
    gml, tables = load(directory / "polbooks.gml", id_column="id", label="value"), load(directory)
    assert get_edges(gml) == get_edges(tables)
    assert (gml.classes, tables.classes) == (["c", "l", "n"], [])


def test_cora_keeps_its_public_split(data_root):
    data = load("cora", root=data_root).data
    assert [int(data[f"{part}_mask"].sum()) for part in ("train", "val", "test")] == [
        140,
        500,
        1000,
    ]


def test_karate_needs_no_files(tmp_path):
    graph = load("Karate", root=tmp_path)
    assert (graph.num_nodes, graph.num_edges, graph.directed) == (34, 78, False)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(DataError, match="--label.*does not apply"):
        load("karate", label="club")


def test_nothing_is_written_under_a_read_only_root(write_file, tmp_path, monkeypatch):
    parts = {"A": "1, 2\n2, 1\n3, 4\n4, 3\n", "graph_indicator": "1\n1\n2\n2\n"}
    for part, content in (parts | {"graph_labels": "1\n-1\n"}).items():
        write_file(content, f"TU/MUTAG/raw/MUTAG_{part}.txt")
    before = set(tmp_path.rglob("*"))
    # Permission bits do not apply to the superuser, who may be running the tests.
    monkeypatch.setattr(os, "access", lambda path, mode, **_: mode != os.W_OK)
    graph = load("mutag", root=tmp_path)
    assert (graph.num_graphs, graph.num_edges, graph.data.y.tolist()) == (2, 2, [1, 0])
    assert set(tmp_path.rglob("*")) == before


def test_directory_under_the_root_is_loaded_by_name(write_file, tmp_path, monkeypatch):
    write_file("1,2\n", "files/Club/edges.csv")
    write_file("id,label\n1,a\n2,b\n3,a\n", "files/Club/nodes.csv")
    write_file("Members of a club", "files/Club/README.txt")
    monkeypatch.setenv("MANIFOLDNN_DATA", str(tmp_path))
    graph = load("CLUB")
    assert (graph.name, graph.num_nodes, graph.classes) == ("Club", 3, ["a", "b"])
    with pytest.raises(DataError, match="no file or data set called 'clubs'.*club, cora"):
        load("clubs")
    with pytest.raises(DataError, match="Cannot read.*absent.csv"):
        load("club", nodes=tmp_path / "absent.csv")
    write_file("2,3\n", "files/Club/more-edges.csv")
    with pytest.raises(DataError, match="Cannot infer which file"):
        load("club")


def test_tu_data_set_has_all_its_attributes(write_file, tmp_path):
    files = {
        "A": "1, 2\n2, 1\n3, 4\n4, 3\n",
        "graph_indicator": "1\n1\n2\n2\n",
        "graph_labels": "1\n2\n",
        "node_labels": "1\n2\n2\n1\n",
        "node_attributes": "0.5, 1\n1.5, 2\n2.5, 3\n3.5, 4\n",
        "edge_attributes": "7\n7\n8\n8\n",
    }
    paths = [write_file(text, f"TU/ENZYMES/raw/ENZYMES_{name}.txt") for name, text in files.items()]
    graph = load("enzymes", root=tmp_path)
    assert graph.data.x[:2].tolist() == [[0.5, 1, 1, 0], [1.5, 2, 0, 1]]
    assert graph.data.edge_attr.flatten().tolist() == [7, 7, 8, 8]
    assert {path.resolve() for path in paths} <= set(graph.files)
    assert load("enzymes", root=tmp_path, node_attributes=False).num_features == 2


def test_local_directory_with_a_graph_shadows_a_name(write_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "karate").mkdir()
    assert load("karate").num_nodes == 34
    with pytest.raises(DataError, match="no graph file"):
        load(Path("./karate"))
    edges, nodes = (
        write_file("1,2\n", "karate/edges.csv"),
        write_file("id\n1\n2\n", "karate/nodes.csv"),
    )
    for source in "karate", Path("./karate"):
        graph = load(source)
        assert (graph.num_nodes, set(graph.files)) == (2, {edges.resolve(), nodes.resolve()})
