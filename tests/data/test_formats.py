import duckdb
import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse
import torch

from manifoldnn.data import DataError, load

WRITERS = {
    "g.graphml": nx.write_graphml,
    "g.gml": nx.write_gml,
    "g.graphml.gz": nx.write_graphml,
    "g.gexf": nx.write_gexf,
}
GRAPHML = (
    '<graphml><key id="k" for="node" attr.name="age" attr.type="double"><default>7</default></key>'
    '<graph edgedefault="undirected"><node id="a"><data key="k">1</data></node>{}</graph></graphml>'
)
BANNER = "%%MatrixMarket matrix coordinate pattern general\n"


@pytest.mark.parametrize("graph_class", [nx.Graph, nx.DiGraph])
@pytest.mark.parametrize("name", WRITERS)
def test_attributes_written_by_networkx_are_read(tmp_path, get_edges, name, graph_class):
    oracle = graph_class()
    oracle.add_nodes_from(
        [("Zoë K", {"age": 3.5, "color": "x"}), ("b", {"color": "y"}), "isolated", "c"]
    )
    oracle.add_weighted_edges_from([("b", "Zoë K", 2.5), ("b", "c", 1.0), ("c", "c", 4.0)])
    WRITERS[name](oracle, tmp_path / name)
    graph = load(tmp_path / name, label="color", weight="weight")
    assert (list(graph.ids), graph.directed) == (list(oracle), oracle.is_directed())
    assert get_edges(graph, "edge_weight") == nx.get_edge_attributes(oracle.to_directed(), "weight")
    assert (graph.classes, graph.data.y.tolist()) == (["x", "y"], [0, 1, -1, -1])
    np.testing.assert_array_equal(graph.table, [[3.5], [np.nan], [np.nan], [np.nan]])


def test_graphml_defaults_apply_and_an_undirected_file_keeps_both_directions(write_file, get_edges):
    path = write_file(GRAPHML.format('<node id="b"/><edge source="a" target="b"/>'), "g.graphml")
    graph = load(path, directed=True)
    assert graph.table["age"].tolist() == [1, 7]
    assert (graph.directed, get_edges(graph)) == (True, {("a", "b"), ("b", "a")})


def test_node_table_labels_a_graphml_file(write_file):
    path = write_file(GRAPHML.format('<node id="b"/><edge source="a" target="b"/>'), "g.graphml")
    graph = load(path, nodes=write_file("id,class\nb,x\na,y\n", "nodes.csv"))
    assert (list(graph.ids), graph.data.y.tolist(), graph.num_edges) == (["b", "a"], [0, 1], 1)


def test_gml_may_repeat_an_edge_and_have_no_labels(write_file):
    edge = "edge [ source 4 target 9 ] "
    graph = load(write_file(f"graph [ node [ id 4 ] node [ id 9 ] {edge * 2}]", "g.gml"))
    assert (list(graph.ids), graph.num_edges) == (["4", "9"], 1)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.coo_array])
def test_matrix_market_matches_its_matrix(tmp_path, get_edges, symmetric, convert):
    rng = np.random.default_rng(0)
    matrix = rng.integers(1, 9, (12, 12)) * (rng.random((12, 12)) < 0.2)
    matrix = matrix + matrix.T if symmetric else matrix
    matrix[-1] = matrix[:, -1] = 0
    scipy.io.mmwrite(tmp_path / "m.mtx", convert(matrix))
    graph = load(tmp_path / "m.mtx")
    assert (graph.num_nodes, graph.directed) == (12, not symmetric)
    expected = {(str(i + 1), str(j + 1)): matrix[i, j] for i, j in np.argwhere(matrix)}
    assert get_edges(graph, "edge_weight") == expected


@pytest.mark.parametrize("name", ["tiny.cites", "tiny.content"])
def test_linqs_edges_run_from_citing_to_cited(write_file, get_edges, name):
    write_file("35\t1033\n35\t40\n", "tiny.cites")
    content = write_file("1033\t0\t1\tRules\n35\t1\t0\tTheory\n40\t1\t1\tRules\n", "tiny.content")
    graph = load(content.with_name(name))
    assert get_edges(graph) == {("1033", "35"), ("40", "35")}
    assert (graph.classes, graph.data.y.tolist()) == (["Rules", "Theory"], [0, 1, 0])
    assert graph.table.to_numpy().tolist() == [[0, 1], [1, 0], [1, 1]]


def test_parquet_keeps_long_ids_nulls_and_vectors(tmp_path, get_edges):
    directory = tmp_path / "label=x [1]"
    directory.mkdir()
    long_id = 2**53 + 1
    for name, rows in {
        "edges": f"(1, {long_id}, 0.5, 7), (2, 1, 2.0, NULL)) t(src, dst, w, kind)",
        "nodes": f"(1, 5, [1.0, 2.0], true, 3), (2, NULL, NULL, false, NULL), "
        f"({long_id}, 7, [3.0, NULL], true, 3)) t(id, age, v, member, label)",
    }.items():
        duckdb.sql(f"FROM (VALUES {rows}").write_parquet(str(directory / f"{name}.parquet"))
    graph = load(directory, weight="w", edge_label="kind", directed=True)
    assert get_edges(graph, "edge_weight") == {("1", str(long_id)): 0.5, ("2", "1"): 2}
    assert get_edges(graph, "edge_y") == {("1", str(long_id)): 0, ("2", "1"): -1}
    assert (graph.classes, graph.data.y.tolist()) == (["3"], [0, -1, 0])
    expected = [[5, 1, 2], [np.nan] * 3, [7, 3, np.nan]]
    np.testing.assert_array_equal(graph.table[["age", "v[0]", "v[1]"]], expected)
    assert graph.table["member"].tolist() == ["True", "False", "True"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.graphml", GRAPHML.format("")[:-9], "as GraphML.*line 1"),
        ("g.graphml", GRAPHML.format('<node id="a"/>'), "'a' is repeated"),
        ("g.graphml", GRAPHML.format('<edge source="a" target="z"/>'), "undeclared node 'z'"),
        ("g.xml", "<html/>", "0 GraphML graphs"),
        ("g.gml", "graph [ node [ id 1 ] edge [ source 1 target 2 ] ]", "undeclared node '2'"),
        ("g.gml", "graph [ node [ id 1 ", "as GML"),
        ("m.mtx", BANNER + "3 3 2\n1 2\n", "as Matrix Market"),
        ("m.mtx", BANNER + "3 3 1\n1 4\n", "Line 3"),
        ("m.mtx", BANNER + "100000000 100000000 1\n1 2\n", "the limit is"),
        ("g.graphml", GRAPHML.format("<hyperedge/>"), "hyperedges"),
        ("g.graphml", GRAPHML.format("").replace(">1<", ">old<"), "'old' in 'age'"),
        ("g.gexf", "<gexf><graph><edge source='a'/></graph></gexf>", "lacks its source or"),
        ("g.json", '{"a": 1}', '"nodes" and "edges"'),
        ("g.json", '{"nodes": [{"\\ud800": 1}], "links": []}', "surrogates"),
        ("g.json", "{", "as node-link JSON"),
        ("m.mtx", BANNER + "9000000000 9000000000 1\n1 2\n", "the limit is"),
        ("m.mtx", BANNER + "3 3 9000000000\n1 2\n", "too short"),
        ("e.parquet", "1,2\n", "as Parquet"),
        ("e.xlsx", "PK", "as a workbook"),
        ("e.pt", "PK", "Graph.from_pyg"),
    ],
)
def test_malformed_file_raises_with_its_name(write_file, name, content, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        load(write_file(content, name))


def test_gml_numbers_and_reverse_edges(write_file, get_edges):
    nodes = "node [ id 1 mass NaN ] node [ id 2 mass 3 graphics [ x 1 ] ] node [ id 3 mass 4.5 ]"
    edges = [(1, 2, "2"), (2, 1, "2"), (2, 3, "1e-05")]
    for key in "weight", "value":
        entries = " ".join(f"edge [ source {s} target {t} {key} {w} ]" for s, t, w in edges)
        graph = load(write_file(f"# a comment\ngraph [ {nodes} {entries} ]", "g.gml"))
        weights = get_edges(graph, "edge_weight")
        assert (weights["1", "2"], weights["3", "2"]) == (2, pytest.approx(1e-5))
        np.testing.assert_array_equal(graph.table, [[np.nan], [3], [4.5]])


def test_graphml_nesting_shared_defaults_parallel_edges_and_booleans(write_file, get_edges):
    content = """<graphml xmlns="http://graphml.graphdrawing.org/xmlns">
      <key id="w" for="all" attr.name="weight" attr.type="double"><default>3</default></key>
      <key id="m" for="node" attr.name="member" attr.type="boolean"/>
      <graph edgedefault="undirected">
        <node id="a"><data key="m"> true </data>
          <graph edgedefault="undirected">
            <node id="a::1"/><node id="a::2"/><edge source="a::1" target="a::2"/>
          </graph>
        </node>
        <edge id="e" source="a" target="b"><data key="w">1</data></edge>
        <edge id="e" source="a" target="b"><data key="w">4</data></edge>
        <node id="b"><data key="m">0</data></node>
      </graph></graphml>"""
    graph = load(write_file(content, "g.graphml"))
    weights = get_edges(graph, "edge_weight")
    assert list(graph.ids) == ["a", "b", "a::1", "a::2"]
    assert (graph.num_edges, weights["b", "a"], weights["a::1", "a::2"]) == (2, 5, 3)
    assert graph.table["weight"].tolist() == [3] * 4
    assert graph.table["member"].dropna().tolist() == ["True", "False"]


def test_graphml_with_mixed_directions(write_file, get_edges):
    edges = '<edge source="a" target="b" directed="true"/><edge source="b" target="c"/>'
    path = write_file(GRAPHML.format(f'<node id="b"/><node id="c"/>{edges}'), "g.graphml")
    assert load(path, directed=False).num_edges == 2
    assert get_edges(load(path, directed=True)) == {("a", "b"), ("b", "c"), ("c", "b")}
    with pytest.raises(DataError, match="some edges are directed.*--directed"):
        load(path)


def test_yed_drawing_is_not_a_feature(write_file):
    shape = '<y:ShapeNode><y:Geometry x="{0}" y="{0}"/></y:ShapeNode>'
    nodes = "".join(f'<node id="n{i}"><data key="d">{shape.format(i)}</data></node>' for i in "12")
    content = (
        '<graphml xmlns:y="http://www.yworks.com/xml/graphml">'
        f'<key id="d" for="node" yfiles.type="nodegraphics"/><graph>{nodes}</graph></graphml>'
    )
    graph = load(write_file(content, "g.graphml"))
    assert (graph.num_nodes, graph.num_features) == (2, 0)


def test_matrix_market_banner_in_lower_case_and_skew_symmetry(write_file, get_edges):
    content = "%%matrixmarket matrix coordinate real skew-symmetric\n3 3 1\n2 1 1.5\n"
    graph = load(write_file(content, "m.mtx"))
    assert (graph.directed, get_edges(graph)) == (True, {("2", "1"), ("1", "2")})
    assert graph.data.edge_weight is None


def test_parquet_skips_nested_columns_and_keeps_decimal_ids(tmp_path):
    long_id = 10**30 + 1
    first, second = (f"{value}::DECIMAL(38, 0)" for value in (long_id, long_id + 1))
    nested = "{'a': 1}, 'x'::BLOB, ['u'], TIMESTAMPTZ '2024-01-01 00:00:00+00'"
    for name, rows in {
        "edges": f"({first}, {second})) t(src, dst)",
        "nodes": f"({first}, 1.5, {nested}), ({second}, 2, {nested})) t(id, x, s, b, tags, seen)",
    }.items():
        duckdb.sql(f"FROM (VALUES {rows}").write_parquet(str(tmp_path / f"{name}.parquet"))
    graph = load(tmp_path)
    assert list(graph.ids) == [str(long_id), str(long_id + 1)]
    assert graph.table.to_dict("list") == {"x": [1.5, 2]}
    assert load(tmp_path, label="tags", target_type="multilabel").classes == ["u"]


def test_parquet_duration_is_a_number(tmp_path, write_file):
    nodes = pd.DataFrame({"id": [1, 2], "delay": np.array([30, 90], "timedelta64[s]")})
    nodes.to_parquet(tmp_path / "nodes.parquet")
    graph = load(write_file("1,2\n"), nodes=tmp_path / "nodes.parquet")
    assert graph.table.to_dict("list") == {"delay": [30, 90]}


def test_data_frame_with_arrow_vectors_and_complex_numbers(write_file):
    vectors = pd.array([[1, 2], [3, 4]], pd.ArrowDtype(pa.list_(pa.float64())))
    nodes = pd.DataFrame({"id": [1, 2], "v": vectors, "z": [1j, 2j]})
    graph = load(write_file("1,2\n"), nodes=nodes)
    assert graph.table.to_dict("list") == {"v[0]": [1, 3], "v[1]": [2, 4], "z": ["1j", "2j"]}


def test_d3_links_refer_to_nodes_by_index(write_file, get_edges):
    content = '{"nodes": [{"name": "a"}, {"name": "b"}], "links": [%s]}'
    path = write_file(content % '{"source": 1, "target": 0, "value": 8}', "g.json")
    assert get_edges(load(path, id_column="name"), "edge_weight") == {("a", "b"): 8, ("b", "a"): 8}


def test_workbook_with_titles_and_a_node_sheet(tmp_path, get_edges):
    path = tmp_path / "g.xlsx"
    with pd.ExcelWriter(path) as writer:
        edges = pd.DataFrame({"Source": [1, 2], "Target": [2, "007"], "Weight": [1.5, 2]})
        edges.to_excel(writer, sheet_name="Edges", index=False, startrow=2)
        writer.sheets["Edges"]["A1"] = "My network"
        nodes = pd.DataFrame(
            {"Id": [1, 2, "007"], "Age": [3, None, 4], "Class": ["NA", "EU", "EU"]}
        )
        nodes.to_excel(writer, sheet_name="Nodes", index=False)
        pd.DataFrame({"from": [1], "to": [10**17]}).to_excel(writer, sheet_name="Old", index=False)
    graph = load(path, directed=True)
    assert get_edges(graph, "edge_weight") == {("1", "2"): 1.5, ("2", "007"): 2}
    assert (graph.classes, graph.files) == (["EU", "NA"], [path.resolve()])
    np.testing.assert_array_equal(graph.table, [[3], [np.nan], [4]])
    with pytest.raises(DataError, match=r"\[Old\], row 2.*lost digits"):
        load(path, sheet="old")
    with pytest.raises(DataError, match="'Edges', 'Nodes', 'Old'.*--sheet"):
        load(path, sheet="New")


def test_workbook_ignores_a_sheet_of_documentation(tmp_path):
    with pd.ExcelWriter(tmp_path / "g.xlsx") as writer:
        pd.DataFrame({"About": ["A network"]}).to_excel(writer, sheet_name="Read me", index=False)
        pd.DataFrame({"from": [1], "to": [2]}).to_excel(writer, sheet_name="Data", index=False)
    assert list(load(tmp_path / "g.xlsx").ids) == ["1", "2"]


def test_data_frames_with_ids_in_the_index_and_vector_features(get_edges):
    edges = pd.DataFrame({"src": ["a", "b"], "dst": ["b", "c"], "weight": [2, 3]}, index=[5, 9])
    columns = {"v": [np.ones(2), [2, 3], None], "label": ["x", "y", "x"]}
    nodes = pd.DataFrame(columns, index=["c", "b", "a"])
    before = edges.copy()
    graph = load(edges, nodes=nodes, directed=True)
    assert get_edges(graph, "edge_weight") == {("a", "b"): 2, ("b", "c"): 3}
    assert (list(graph.ids), graph.data.y.tolist(), graph.files) == (["c", "b", "a"], [0, 1, 0], [])
    np.testing.assert_array_equal(graph.table, [[1, 1], [2, 3], [np.nan, np.nan]])
    pd.testing.assert_frame_equal(edges, before)
    with pytest.raises(DataError, match="adjacency matrix"):
        load(nx.to_pandas_adjacency(nx.path_graph("ab")))


def test_networkx_tensor_attribute_is_a_feature():
    oracle = nx.path_graph(2)
    nx.set_node_attributes(oracle, dict(enumerate(torch.eye(2))), "x")
    assert load(oracle).table.to_dict("list") == {"x[0]": [1, 0], "x[1]": [0, 1]}


def test_nan_matrix_entry_is_rejected():
    with pytest.raises(DataError, match="an entry is NaN"):
        load(scipy.sparse.csr_array([[0, np.nan], [1, 0]]))


def test_networkx_graph_keeps_its_attributes(get_edges):
    oracle = nx.karate_club_graph()
    graph = load(oracle, label="club")
    expected = {(str(a), str(b)): w for a, b, w in oracle.to_directed().edges(data="weight")}
    assert get_edges(graph, "edge_weight") == expected
    assert [graph.classes[y] for y in graph.data.y] == [club for _, club in oracle.nodes("club")]
