import numpy as np
import pytest

from manifoldnn.data import DataError, load

CANONICAL = (
    "id,name,age,city,label\n"
    "c,Cy Dunn,28.5,Paris,red\n"
    "a,Ann Lee,,Rome,blue\n"
    "b,Bob Ray,-1.25,,\n"
    "d,Di Fox,1500,Paris,red\n"
)
DIALECTS = {
    "canonical": CANONICAL,
    "Windows": "\ufeff" + CANONICAL.replace("\n", "\r\n"),
    "decimal commas": CANONICAL.replace(",", ";").replace(".", ","),
    "thousands points": CANONICAL.replace(",", ";").replace(".", ",").replace("1500", "1.500"),
    "quoted decimal commas": CANONICAL.replace("28.5", '"28,5"').replace("-1.25", '"-1,25"'),
    "tabs": CANONICAL.replace(",", "\t"),
    "padded": CANONICAL.replace(",", " , "),
    "title and groups": "Members\n\nWho,,Facts,,\n" + CANONICAL,
    "empty rows": CANONICAL.replace("\n", "\n,,,,\n"),
    "R's NA": CANONICAL.replace("Lee,,", "Lee,NA,").replace(",,\n", ",,NA\n"),
    "typographic minus": CANONICAL.replace("-", "−"),
    "class in upper case": CANONICAL.replace("1500,Paris,red", "1500,Paris, RED."),
    "line break in a cell": CANONICAL.replace("Cy Dunn", '"Cy,\n""D"""'),
    "long cell": CANONICAL.replace("Cy Dunn", '"' + "word, " * 30_000 + '"'),
    "long cell of many lines": CANONICAL.replace("Cy Dunn", '"' + "a word\n" * 30_000 + '"'),
    "text after a quote": CANONICAL.replace("Cy Dunn", '"Cy" Dunn'),
    "reversed": "\n".join(",".join(row.split(",")[::-1]) for row in CANONICAL.splitlines()),
    "pandas index": "".join(f"{i or ''},{row}\n" for i, row in enumerate(CANONICAL.splitlines())),
    "empty last column": CANONICAL.replace("\n", ",\n"),
}


@pytest.fixture
def load_nodes(write_file):
    def load_tables(nodes, edges="source,target\na,b\nb,c\n", **options):
        return load(write_file(edges), nodes=write_file(nodes, "nodes.csv"), **options)

    return load_tables


@pytest.mark.parametrize("content", DIALECTS.values(), ids=DIALECTS)
def test_every_dialect_gives_the_same_nodes(load_nodes, get_edges, content):
    graph = load_nodes(content, directed=True)
    assert list(graph.ids) == ["c", "a", "b", "d"]
    assert get_edges(graph) == {("a", "b"), ("b", "c")}
    assert (graph.classes, graph.data.y.tolist()) == (["blue", "red"], [1, 0, -1, 1])
    assert sorted(graph.table) == ["age", "city"]
    np.testing.assert_array_equal(graph.table["age"], [28.5, np.nan, -1.25, 1500])
    assert graph.table["city"].dropna().to_dict() == {0: "Paris", 1: "Rome", 3: "Paris"}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            CANONICAL + "\na,Al,1,Rome,red\n",
            {},
            r"nodes.csv, row 7, column 'id'.*'a' repeats row 3",
        ),
        (CANONICAL.replace("b,Bob", "e,Bob"), {}, r"edges.csv, row 2, column 'target': node 'b'"),
        (CANONICAL.replace("b,Bob", "B,Bob"), {}, "It has 'B'"),
        ("id,code\n1,a\n2,b\n3,c\n", {}, "Column 'code' has it.*--id-column"),
        (CANONICAL.replace("1500", "15OO"), {}, "row 5, column 'age': '15OO' is not a number"),
        (CANONICAL.replace("1500", "inf"), {}, "row 5, column 'age'.*finite"),
        ("id,pay\na,$5\nb,$7\nc,$5\n", {}, r"row 2, column 'pay': '\$5' is not a number"),
        ("id;x\na;1,5\nb;2.5\nc;3,5\n", {}, "row 3, column 'x': '2.5' is not a number like 1234,5"),
        ('id,x\na,"1,500"\nb,2\nc,3\n', {}, "row 2.*ambiguous"),
        (CANONICAL.replace("Ann Lee,,", "Ann Lee,"), {}, "row 3: expected 5 cells"),
        (CANONICAL.replace("28.5", "28,5"), {}, "row 2: expected 5 cells"),
        (CANONICAL.replace("Ann", '"Ann').replace("Di", '"Di'), {}, "row 3"),
        (CANONICAL + "Total,,1527.25,,\n", {}, "row 6.*totals"),
        (CANONICAL.replace("city", "age"), {}, "names 'age' twice"),
        (CANONICAL, {"label": "color"}, "'color'.*nodes.csv are 'id'.*edges.csv are 'source'"),
        ("who,7,9\na,1,2\nb,3,4\nc,5,6\n", {}, "row 1.*header or a node.*--node-header"),
        (CANONICAL, {"label": "id"}, "different columns"),
        (CANONICAL, {"label": "city", "features": ["city"]}, "different columns"),
        (CANONICAL, {"ignore": ["height"]}, "--ignore.*'height'"),
    ],
)
def test_invalid_table_raises_with_its_file_and_row(load_nodes, content, options, message):
    with pytest.raises(DataError, match=message):
        load_nodes(content, **options)


def test_ids_titles_and_dates_are_neither_features_nor_classes(load_nodes):
    rows = [
        f"{3 * i},Book {i},{i + 1},{3 * i},{i % 4},Tale {i},2024-01-0{i % 3 + 1},train,{i % 5},x"
        for i in range(30)
    ]
    content = "\n".join(["Id,Label,n,copy,author_id,blurb,sold,split,pages,remark", *rows])
    graph = load_nodes(content, "0,3\n")
    assert list(graph.table) == ["pages"]
    assert (graph.data.y, graph.classes) == (None, [])
    assert list(load_nodes(content, "0,3\n", features=["N", "author_id"]).table) == [
        "n",
        "author_id",
    ]
    with pytest.raises(DataError, match="30 distinct values in 30 rows are titles"):
        load_nodes(content, "0,3\n", label="label")


def test_class_column_has_priority_over_a_label_column_of_titles(load_nodes):
    graph = load_nodes("Id,Label,Class\na,Ann,x\nb,Bob,y\nc,Cy,x\n")
    assert (graph.classes, graph.table) == (["x", "y"], None)


def test_options_select_the_columns(load_nodes):
    content = "key,code,zip,x,label,color\n1,a,75001,0.5,u,A\n2,b,00100,1.5,v,B\n3,c,75001,2,u,A\n"
    graph = load_nodes(content, id_column="CODE", label=6, categorical="zip", ignore=["x"])
    assert (list(graph.ids), graph.classes) == (["a", "b", "c"], ["A", "B"])
    assert graph.table.to_dict("list") == {"zip": ["75001", "00100", "75001"]}


@pytest.mark.parametrize(
    ("cells", "classes", "y"),
    [
        ("10 9 1.0 1", ["1", "9", "10"], [2, 1, 0, 0]),
        ("1.1 1.10 1.2 1.1", ["1.1", "1.10", "1.2"], [0, 1, 2, 0]),
        ("007 7 8 7", ["007", "7", "8"], [0, 1, 2, 1]),
        ("Na Cl NA O", ["Cl", "Na", "O"], [1, 0, -1, 2]),
        ("-1 0 1 2", ["0", "1", "2"], [-1, 0, 1, 2]),
        ("-1 1 1 -1", ["-1", "1"], [0, 1, 1, 0]),
        ("EU NA EU ?", ["EU", "NA"], [0, 1, 0, -1]),
        ("none + - n/a", ["+", "-", "none"], [2, 0, 1, -1]),
        ("02134 02134 10001 NaN", ["02134", "10001"], [0, 0, 1, -1]),
    ],
)
def test_classes_keep_their_names_and_missing_values_are_unlabeled(load_nodes, cells, classes, y):
    rows = [f"{node},{cell}" for node, cell in zip("abcd", cells.split(), strict=True)]
    graph = load_nodes("\n".join(["id,kind", *rows]), label="kind")
    assert (graph.classes, graph.data.y.tolist()) == (classes, y)


def test_tables_without_headers(load_nodes):
    graph = load_nodes("a 0.5 x\nb 1.5 y\nc 2.5 x\nd 1 x\n", "a b\nc d\n", label=3)
    assert (graph.num_edges, graph.classes) == (2, ["x", "y"])
    assert graph.table.to_dict("list") == {"2": [0.5, 1.5, 2.5, 1]}


def test_single_column_of_names_adds_isolated_nodes(load_nodes):
    graph = load_nodes("name\nAnn Lee\nBob Ray\nCy Dunn\n", "Ann Lee,Bob Ray\n")
    assert (list(graph.ids), graph.num_edges) == (["Ann Lee", "Bob Ray", "Cy Dunn"], 1)


def test_label_that_the_nodes_lack_is_looked_up_in_the_edge_table(load_nodes):
    graph = load_nodes(CANONICAL, "source,target,tie\na,b,kin\nb,c,work\n", label="tie")
    assert (graph.edge_classes, graph.classes) == (["kin", "work"], ["blue", "red"])


def test_header_of_years_is_a_header(load_nodes):
    graph = load_nodes("country,2019,2020\na,1,2\nb,3,4\nc,5,6\n")
    assert (list(graph.ids), list(graph.table)) == (["a", "b", "c"], ["2019", "2020"])


def test_copies_of_the_label_are_excluded_unless_named(load_nodes):
    rows = [
        f"{i},{(7, 5, 9)[i % 3]},{'uvw'[i % 3] if i > 3 else ''},{int(i % 3 == 1)},{i % 2},"
        f"{'xyz'[i % 3]}"
        for i in range(30)
    ]
    content = "\n".join(["id,code,partial,is_y,size,label", *rows])
    assert list(load_nodes(content, "0,1\n").table) == ["size"]
    assert list(load_nodes(content, "0,1\n", features=["code", "size"]).table) == ["code", "size"]


def test_copy_of_the_label_is_excluded_from_a_small_table(load_nodes):
    graph = load_nodes("id,color,city,label\na,x,u,x\nb,y,v,y\nc,x,u,x\n")
    assert list(graph.table) == ["city"]


def test_rescaled_copy_of_a_regression_target_is_excluded(load_nodes):
    rows = [f"{i},{i * i % 17 * 100 + 50},{i % 4},{i * i % 17 + 0.5}" for i in range(30)]
    graph = load_nodes("\n".join(["id,cents,rooms,price", *rows]), "0,1\n", label="price")
    assert list(graph.table) == ["rooms"]


def test_column_position_refers_to_the_node_table_first(load_nodes):
    graph = load_nodes(CANONICAL, "source,target,weight\na,b,2\n", ignore=[3])
    assert (list(graph.table), graph.data.edge_weight.tolist()) == (["city"], [2, 2])
