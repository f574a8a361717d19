"""Seeded property tests: a random graph that another library writes is read back unchanged."""

import csv
import gzip
import json
import random
from functools import partial

import duckdb
import networkx as nx
import pandas as pd
import pytest
import scipy.io

from manifoldnn.data import load

IDS = [
    *("007", "7", "1.10", "1.1", "-3", "1e5", "9007199254740993", "9007199254740992", "True"),
    *("NA", "Na", "Ann", "ann", "Zoë", "北京", "a b", "a  b", "a,b", "a;b", "a|b", 'say "hi"'),
    *("#tag", "##ing", "50%", "%x", "=1+1", "<b>&amp;", "it's", "[1]", "a\\b", "source", "id"),
]


def make_random_graph(seed):
    rng = random.Random(seed)
    graph = nx.DiGraph() if seed % 2 else nx.Graph()
    for index, node in enumerate(rng.sample(IDS, rng.randint(8, len(IDS)))):
        graph.add_node(node, mass=rng.randint(-4000, 4000) / 8, color="xy"[index % 2])
    nodes = list(graph)
    for _ in range(rng.randint(3, 40)):
        weight = rng.choice([2**-17, 0.5, 2.0, 1234.5, 2.0**70])
        graph.add_edge(rng.choice(nodes), rng.choice(nodes), weight=weight)
    return graph


def make_frames(graph):
    nodes = pd.DataFrame([{"id": node} | values for node, values in graph.nodes(data=True)])
    return nx.to_pandas_edgelist(graph), nodes


def write_tables(write, suffix, graph, directory, **options):
    paths = [directory / f"{name}{suffix}" for name in ("edges", "nodes")]
    for frame, path in zip(make_frames(graph), paths, strict=True):
        write(frame, path)
    return paths[0], {"nodes": paths[1], "directed": graph.is_directed()} | options


def make_csv_writer(suffix=".csv", options=None, **dialect):
    write = partial(pd.DataFrame.to_csv, **{"index": False} | dialect)
    return partial(write_tables, write, suffix, **options or {})


def write_document(write, name, graph, directory):
    write(graph, directory / name)
    return directory / name, {}


def write_parquet(frame, path):
    duckdb.from_df(frame).write_parquet(str(path))


def write_json(graph, path):
    path.write_bytes(gzip.compress(json.dumps(nx.node_link_data(graph)).encode()))


def write_workbook(frame, path):
    # openpyxl would store "=1+1" as a formula.
    with pd.ExcelWriter(path) as writer:
        frame.to_excel(writer, index=False)
        for cell in (cell for row in writer.book.active for cell in row if cell.data_type == "f"):
            cell.data_type = "s"


def make_frame_source(graph, directory):
    edges, nodes = make_frames(graph)
    return edges, {"nodes": nodes, "directed": graph.is_directed()}


WRITERS = {
    "commas": make_csv_writer(),
    "gzip": make_csv_writer(".csv.gz"),
    "pandas index": make_csv_writer(index=True),
    "all quoted": make_csv_writer(quoting=csv.QUOTE_ALL),
    "Windows": make_csv_writer(encoding="utf-8-sig", lineterminator="\r\n"),
    "UTF-16": make_csv_writer(options={"encoding": "utf-16"}, encoding="utf-16", sep="\t"),
    "semicolons": make_csv_writer(sep=";", decimal=","),
    "pipes": make_csv_writer(sep="|"),
    "spaces": make_csv_writer(sep=" "),
    "Parquet": partial(write_tables, write_parquet, ".parquet"),
    "Excel": partial(write_tables, write_workbook, ".xlsx"),
    "GraphML": partial(write_document, nx.write_graphml, "g.graphml"),
    "GML": partial(write_document, nx.write_gml, "g.gml"),
    "GEXF": partial(write_document, nx.write_gexf, "g.gexf"),
    "JSON": partial(write_document, write_json, "g.json.gz"),
    "DataFrame": make_frame_source,
    "NetworkX": lambda graph, directory: (graph, {}),
}
SEEDS = range(4)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_random_graph_round_trips(tmp_path, get_edges, write, seed):
    expected = make_random_graph(seed)
    source, options = write(expected, tmp_path)
    graph = load(source, label="color", **options)
    assert (list(graph.ids), graph.directed) == (list(expected), expected.is_directed())
    weights = nx.get_edge_attributes(expected.to_directed(), "weight")
    assert get_edges(graph, "edge_weight") == weights
    assert graph.table.to_dict("list") == {"mass": [mass for _, mass in expected.nodes("mass")]}
    assert [graph.classes[y] for y in graph.data.y] == [
        color for _, color in expected.nodes("color")
    ]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_file", [False, True])
def test_random_matrix_round_trips(tmp_path, get_edges, is_file, seed):
    expected = nx.convert_node_labels_to_integers(make_random_graph(seed), first_label=int(is_file))
    source = nx.to_scipy_sparse_array(expected)
    if is_file:
        scipy.io.mmwrite(tmp_path / "m.mtx", source)
    graph = load(tmp_path / "m.mtx" if is_file else source)
    assert (graph.num_nodes, graph.directed) == (len(expected), expected.is_directed())
    weights = {(str(a), str(b)): w for a, b, w in expected.to_directed().edges(data="weight")}
    assert get_edges(graph, "edge_weight") == weights
