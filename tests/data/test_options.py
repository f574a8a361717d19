"""`ReadOptions`, reading another file the same way, and files of pairs."""

import json
from dataclasses import fields
from pathlib import Path

import pytest

from manifoldnn.data import DataError, ReadOptions, load, read_pairs


def save_and_restore(options):
    return ReadOptions.from_json(json.loads(json.dumps(options.to_json())))


def test_every_option_has_help_and_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "files.md").read_text(encoding="utf-8")
    for field in fields(ReadOptions):
        assert ReadOptions.__pydantic_fields__[field.name].description
        assert f"`{field.name}`" in manual


def test_json_round_trip_keeps_types_and_drops_locations():
    values = {"label": "1", "weight": 1, "split_column": False, "header": ["a"], "ignore": [2, "b"]}
    options = ReadOptions.from_json(values | {"nodes": Path("nodes.csv"), "root": "data"})
    assert json.dumps(save_and_restore(options).to_json(), sort_keys=True) == json.dumps(
        values, sort_keys=True
    )


@pytest.mark.parametrize(
    "values", [{"decimal": ";"}, {"target_type": "number"}, {"label": 1.5}, {"directed": "maybe"}]
)
def test_invalid_value_names_its_option(values):
    with pytest.raises(DataError, match=f"{next(iter(values))}= in Python"):
        ReadOptions.from_json(values)


def test_defaults_reproduce_the_graph(write_file, get_edges):
    path = write_file("1;2;0,5;x\n2;3;4;y\n")
    graph = load(path, source_column=2, target_column=1, directed=True, weight=3, edge_label=4)
    stored = save_and_restore(graph.options)
    reloaded = load(path, defaults=stored)
    assert get_edges(reloaded, "edge_weight") == {("2", "1"): 0.5, ("3", "2"): 4}
    assert (reloaded.edge_classes, reloaded.options) == (["x", "y"], graph.options)
    assert not load(path, defaults=stored, directed=False).directed


def test_defaults_apply_to_a_file_without_labels_split_or_time(write_file):
    edges = write_file("user_id,item_id\n1,2\n")
    nodes = write_file("id,zip,color,part,year\n1,100,a,train,1\n2,200,b,test,2\n", "nodes.csv")
    options = {
        "label": "color",
        "categorical": "zip",
        "split_column": "part",
        "time_column": "year",
    }
    stored = save_and_restore(load(edges, nodes=nodes, bipartite=False, **options).options)
    weighted = write_file("user_id,item_id,weight\n1,2,5\n")
    graph = load(weighted, nodes=write_file("zip,id\n200,1\n300,2\n", "new.csv"), defaults=stored)
    assert set(graph.data.keys()) == {"edge_index", "num_nodes"}
    assert (graph.bipartite, graph.table["zip"].tolist()) == (False, ["200", "300"])
    assert load("karate", defaults=stored).num_edges == 78


def test_stored_endpoints_are_names_and_must_exist(write_file, get_edges):
    graph = load(write_file("p,q\n1,2\n"), source_column=2, directed=True)
    assert get_edges(load(write_file("q,p\n2,1\n"), defaults=graph.options)) == {("2", "1")}
    with pytest.raises(DataError, match="names 'q'"):
        load(write_file("from,to\n1,2\n"), defaults=graph.options)


def test_certain_header_overrides_a_stored_default(write_file):
    graph = load(write_file("ann,bob\ncy,di\n"), header=False)
    assert load(write_file("source,target\nann,bob\n"), defaults=graph.options).num_edges == 1


@pytest.mark.parametrize("header", ["", "source,target\n", "who,whom\n"])
def test_pairs_keep_their_order_and_repeats(write_file, header):
    graph = load(write_file("".join(f"{i},{i + 1}\n" for i in range(1, 9))))
    pairs = read_pairs(write_file(f"{header}9,1\n2,3.0\n9,1\n5,4\n", "pairs.csv"), graph, weight=3)
    assert graph.ids[pairs.T].tolist() == [["9", "1"], ["2", "3"], ["9", "1"], ["5", "4"]]


def test_pairs_use_the_sides_and_column_names_of_the_graph(write_file):
    graph = load(write_file("user_id,item_id\n1,2\n2,3\n"))
    assert read_pairs(write_file("item_id,user_id\n2,2\n", "p.csv"), graph).tolist() == [[1], [2]]
    assert read_pairs(write_file("1,3\n2,2\n", "p.csv"), graph, header=True).tolist() == [[1], [2]]
    with pytest.raises(DataError, match="p.csv, row 2.*'1' is not a target node"):
        read_pairs(write_file("1,2\n1,1\n", "p.csv"), graph)
    with pytest.raises(DataError, match="a path or a DataFrame, not a list"):
        read_pairs([("1", "2")], graph)
