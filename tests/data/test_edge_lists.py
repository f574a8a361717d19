import gzip
import random
import tracemalloc

import networkx as nx
import pytest

from manifoldnn.data import DataError, load
from manifoldnn.data.readers import table, text

TRIANGLE = {("1", "2"): 0.5, ("2", "10"): 1234.5, ("10", "1"): 2.0}
CANONICAL = "source,target,weight\n1,2,0.5\n2,10,1234.5\n10,1,2\n"
BODY = CANONICAL.partition("\n")[2]
DIALECTS = {
    "canonical": CANONICAL,
    "byte-order mark": "\ufeff" + CANONICAL,
    "CRLF": CANONICAL.replace("\n", "\r\n"),
    "CR": CANONICAL.replace("\n", "\r"),
    "no last newline": CANONICAL.rstrip(),
    "tabs": CANONICAL.replace(",", "\t"),
    "pipes": CANONICAL.replace(",", "|"),
    "aligned spaces": " " + CANONICAL.replace(",", "   ").replace("\n", " \n "),
    "space after comma": CANONICAL.replace(",", ", "),
    "decimal commas": CANONICAL.replace(",", ";").replace(".", ","),
    "decimal commas and spaces": CANONICAL.replace(",", " ").replace(".", ","),
    "thousands points": "source;target;weight\n1;2;0,5\n2;10;1.234,5\n10;1;2\n",
    "thousands commas": CANONICAL.replace("1234.5", '"1,234.5"'),
    "upper case": CANONICAL.upper(),
    "quotes": '"' + CANONICAL.replace(",", '","').replace("\n", '"\n"')[:-1],
    "spaces before quotes": CANONICAL.replace("1234.5", '  "1,234.5"').replace("\n10,", '\n "10",'),
    "empty rows": "\n" + CANONICAL.replace("\n", "\n\n,,\n  \n"),
    "title": "My network,,\n,,\n" + CANONICAL,
    "export details": "Exported by:,Ann\nRows:,3\n\n" + CANONICAL,
    "Excel's separator line": "sep=,\n" + CANONICAL,
    "comments": "# made today\n%sym\n" + CANONICAL.replace("\n10", "\n# the last\n10"),
    "commented header": "# " + CANONICAL,
    "code fence": f"```csv\n{CANONICAL}```\n",
    "trailing separators": CANONICAL.replace("\n", ",\n"),
    "trailing separators below the header": "source,target,weight\n" + BODY.replace("\n", ",\n"),
    "reordered": "weight,to,from\n0.5,2,1\n1234.5,10,2\n2,1,10\n",
    "paired names": "weight,year,node_a,node_b,x\n0.5,1,1,2,1\n1234.5,1,2,10,1\n2,1,10,1,1\n",
    "other names": "user,friend,weight\n" + BODY,
    "pandas index": ",a,b,weight\n0,1,2,0.5\n1,2,10,1234.5\n2,10,1,2\n",
    "R row names": '"from" "to" "weight"\n"1" 1 2 0.5\n"2" 2 10 1234.5\n"3" 10 1 2\n',
    "float ids": "source,target,weight\n1,2.0,0.5\n2,1.000000e+01,1234.5\n10,1.0,2\n",
    "full-width digits": CANONICAL.replace("10,1,", "10,１,"),
}


@pytest.mark.parametrize("content", DIALECTS.values(), ids=DIALECTS)
def test_every_dialect_gives_the_same_graph(write_file, get_edges, content):
    graph = load(write_file(content), weight="weight", directed=True)
    assert list(graph.ids) == ["1", "2", "10"]
    assert get_edges(graph, "edge_weight") == TRIANGLE


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("0,1\n0,2\n", "0>1 0>2"),
        ("0,1,2\n1,2,3\n", "0>1 1>2"),
        ("6, 2, 4, 99\n6, 5, -2, 98\n", "6>2 6>5"),
        ("1 2\n2\t3\n3 4\n4\t5\n", "1>2 2>3 3>4 4>5"),
        ("1 2 1\t99\n2 3 1\t98\n", "1>2 2>3"),
        ("ann bob\nbob cy\n", "ann>bob bob>cy"),
        ("a1,a2\na3,a4\n", "a1>a2 a3>a4"),
        ("node1,node2\nann,bob\n", "ann>bob"),
        ("user,item,kind\n1,2,user\n2,3,item\n", "1>2 2>3"),
        ("root,1\nroot,2\n1,3\n", "root>1 root>2 1>3"),
        (",0,1\n0,5,6\n1,6,7\n", "5>6 6>7"),
        ("#cat,#dog\n#dog,#eel\n", "#cat>#dog #dog>#eel"),
        ("a#1 b\nb c#2\n", "a#1>b b>c#2"),
        ("from,to\nNA,ZA\nUS,NA\n", "NA>ZA US>NA"),
        ("from,to\n007,7\n1.10,1.1\n", "007>7 1.10>1.1"),
        ("from,to\n9007199254740993,9007199254740992\n", "9007199254740993>9007199254740992"),
        ("from,to\nZo\u00eb,a\nZoe\u0308 ,b\n", "Zoë>a Zoë>b"),
        ("user_id,item_id\nann,pen\nbob,ink\n", "ann>pen bob>ink"),
        ("employee,manager\nann,bob\ncy,bob\n", "ann>bob cy>bob"),
        ("employee,title,manager\nann,ceo,\nbob,cto,ann\n", "bob>ann"),
        ("1,pen,5\n2,ink,4\n3,pen,5\n4,cap,1\n", "1>pen 2>ink 3>pen 4>cap"),
        ("origen,destino\nLima,Quito\nCali,Lima\n", "Lima>Quito Cali>Lima"),
        ("wer,wen\nAnn,Bob\nCy,Di\nEd,Ann\n", "Ann>Bob Cy>Di Ed>Ann"),
        ("id,name,parent_id\n1,top,\n2,left,1\n3,right,1\n", "2>1 3>1"),
        ("subject,predicate,object\na,likes,b\n", "a>b"),
        ("source,target\nplay,##ing\n##ing,##s\n", "play>##ing ##ing>##s"),
        ("#ai,ann\nann,bob\n#ml,bob\n", "#ai>ann ann>bob #ml>bob"),
        ("%a,b\nb,%c\n", "%a>b b>%c"),
        ("#source,target\nann,bob\n", "ann>bob"),
        ("#My graph\n1 2\n", "1>2"),
        ("ann bob\n# friends\nbob cy\n", "ann>bob bob>cy"),
        ('from to\n"a  b"  "a b"\n', "a__b>a_b"),
        (
            'Source Target Type timeset\nivy oak Directed "[1, 2]"\noak elm Directed "[2, 3]"\n',
            "ivy>oak oak>elm",
        ),
        ("0 1 {}\n1 2 {'weight': 4, 'kind': 'a b'}\n", "0>1 1>2"),
    ],
)
def test_headers_comments_and_ids_are_distinguished(write_file, get_edges, content, expected):
    graph = load(write_file(content), directed=True)
    assert get_edges(graph) == {
        tuple(edge.replace("_", " ").split(">")) for edge in expected.split()
    }


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "holds no rows"),
        ("source,target\n", {}, "header but no rows"),
        ("1\n2\n", {}, "one column"),
        ("#ai,ann\n#ml,bob\nann,bob\n", {}, "row 1.*comment or data.*--no-comments"),
        ("1,2\n#2,3\n3,4\n", {}, "row 2.*comment or data"),
        ("from to\nof %\n% of\n", {}, "row 3.*comment or data"),
        ("source,target\nann,NULL\nbob,ann\ncy,NULL\n", {}, "row 2.*'NULL' is not a node id"),
        ("source,target\nann,bob\nNone,ann\n", {}, "row 3.*'None' is not a node id"),
        ("source,target\nann,bob\nExported today,\n", {}, "row 3.*empty"),
        (",A,B,C,D\nA,0,2,0,1\nB,2,0,3,0\nC,0,3,0,0\nD,1,0,0,0\n", {}, "adjacency matrix"),
        ("A,B,C,D\n0,2,0,1\n2,0,3,0\n0,3,0,0\n1,0,0,0\n", {}, "adjacency matrix"),
        (",1,2,3\n1,0,2,0\n2,5,0,3\n3,0,4,0\n", {}, "adjacency matrix"),
        (",i1,i2,i3\nann,5,0,2\nbob,0,3,1\n", {}, "adjacency matrix"),
        ("1001 _kind_of 2001\n1002 _part_of 2002\n1003 _kind_of 2003\n", {}, "relation in the"),
        ("a pp b\nc pp d\ne pd f\n", {"header": False}, "relation in the middle"),
        ("graph_id,source,target\n0,1,2\n1,1,2\n", {}, "several graphs.*--ignore"),
        ("4 3\n1 2\n2 3\n3 4\n", {}, "row 1.*numbers of nodes and edges.*--header"),
        ("%%MatrixMarket matrix\n9 9 2\n1 2 1\n2 3 1\n", {}, "row 2.*numbers of nodes"),
        ("shop_id,depot_id\n1,2\n2,3\n", {}, "'2' is in both.*--bipartite"),
        (CANONICAL + "3,4,-1\n", {}, "row 5.*negative.*--weight"),
        (CANONICAL, {"color": 1}, "--color"),
        ("source,target\n1,2\n\n# note\n3\n4,5\n6,7\n", {}, "row 5: expected 2 cells"),
        ("source,target\n1,2\n3,4,5\n6,7\n8,9\n", {}, "row 3: expected 2 cells"),
        ("34\n1 2\n2 3\n3 4\n", {}, "row 1: expected 2 cells"),
        ("1\t3\n1\t6\n3\t6\n7\t\t3\n8\t3\n", {}, "expected . cells"),
        ('source,target\n1,2\n"3,4\n5,6\n', {}, "row 3"),
        ('source,target\n1,2\n3,"4\n', {}, "row 3.*not terminated"),
        ('source,target\n"say "hi"",b\nb,c\n', {}, "row 2.*double any quote"),
        ('source,target,note\n1,2,"a\nb"\n\n3,,c\n', {}, "row 5, column 'target'.*empty"),
        (",2,4\n6,5,2\n1,5,1\n", {}, "row 1, column '1'.*empty"),
        ("1,2\nNaN,3\n", {}, "row 2.*'NaN' is not a node id"),
        ("#REF!,2\n1,3\n", {}, "row 1.*'#REF!' is not a node id"),
        ("1,2\n1.23457E+15,3\n", {}, "row 2.*lost digits"),
        ("from,to\n1,2\nfrom,to\n2,3\n", {}, "row 3.*repeats the header"),
        ("from,to\n1,2\n2,3\nTotal,2\n", {}, "row 4.*totals"),
        ("from,to\n(id),(id)\n1,2\n2,3\n", {}, "row 2.*units"),
        ("ann,bob\ncy,di\n", {}, "could be a header or data.*--header"),
        ("when,who,whom\n5,1,2\n", {}, "Cannot infer which columns.*--source-column"),
        ("0,1,1\n1,0,0\n1,0,0\n", {}, "adjacency matrix"),
        ("0,1,2,3,3,7\n1,2,3,0,1,2\n", {}, "one edge per column"),
        ("a likes b\nb knows c\nc likes a\n", {}, "relation in the middle"),
        ("from,to\nZo\xeb,a\n".encode("cp1252"), {}, "row 2: this is not UTF-8.*--encoding"),
        ("1,2\n".encode("utf-16-le"), {}, "NUL"),
        (CANONICAL, {"encoding": "klingon"}, "no encoding called"),
        (CANONICAL, {"weight": "cost"}, "'cost'.*'source', 'target', 'weight'"),
        (BODY, {"label": "rating"}, "no header: give a position from 1 to 3"),
        (CANONICAL, {"weight": 2}, "different columns"),
        (CANONICAL, {"signed": True}, "--edge-label"),
        (CANONICAL, {"features": ["weight"]}, "needs a node table"),
        (CANONICAL, {"separator": "::"}, "one ASCII character"),
        (
            CANONICAL + "3,4,heavy\n",
            {"weight": 3},
            "row 5, column 'weight': 'heavy' is not a number",
        ),
        (CANONICAL + "3,4,\n", {"weight": 3}, "row 5.*weight is missing"),
        (CANONICAL + "3,4,1e99\n", {"weight": 3}, "row 5.*finite"),
        (CANONICAL + "3,4,-1\n", {"weight": 3}, "row 5.*negative.*--signed"),
        (
            CANONICAL + "2,1,7\n",
            {"weight": 3},
            "rows 2, 5 give one edge different weights.*--directed",
        ),
        ("1,2,a\n1,2,b\n", {"label": 3}, "rows 1, 2 give one edge different labels"),
        ("a;b;w\n1;2;1.500\n2;3;950\n", {"weight": "w"}, "row 2.*'1.500' is ambiguous.*--decimal"),
        ("source,target,type\n1,2,Directed\n2,3,Undirected\n", {}, "row 3.*some edges"),
    ],
)
def test_malformed_or_ambiguous_file_raises_with_the_cause(write_file, content, options, message):
    with pytest.raises(DataError, match=message):
        load(write_file(content), **options)


def test_options_resolve_ambiguities(write_file, get_edges):
    names = write_file("ann,bob\ncy,di\n")
    assert load(names, header=False).num_edges == 2
    assert list(load(names, header=True).ids) == ["cy", "di"]
    thousands = write_file("a;b;w\n1;2;1.500\n")
    assert load(thousands, weight="w", decimal=",").data.edge_weight.tolist() == [1500, 1500]
    assert load(thousands, weight="w", decimal=".").data.edge_weight.tolist() == [1.5, 1.5]
    triples = write_file("a:likes:Zoë\nZoë:knows:c\n".encode("cp1252"))
    graph = load(
        triples, separator=":", encoding="cp1252", source_column=3, target_column=1, directed=True
    )
    assert get_edges(graph) == {("Zoë", "a"), ("c", "Zoë")}


@pytest.mark.parametrize("directed", [False, True])
def test_repeated_edges_and_self_loops_match_networkx(write_file, get_edges, directed):
    rng = random.Random(0)
    rows = [(str(7 * rng.randrange(30)), str(7 * rng.randrange(30))) for _ in range(400)]
    oracle = (nx.DiGraph if directed else nx.Graph)(rows)
    graph = load(write_file("".join(f"{a} {b}\n" for a, b in rows)), directed=directed)
    assert get_edges(graph) == set(oracle.to_directed().edges)
    assert (graph.num_nodes, graph.num_edges) == (len(oracle), oracle.number_of_edges())


def test_repeated_weights_are_added_per_direction(write_file, get_edges):
    graph = load(write_file("1,2,3\n2,1,3\n2,3,1\n2,3,4\n3,3,2\n"), weight=3)
    expected = {("1", "2"): 3, ("2", "1"): 3, ("2", "3"): 5, ("3", "2"): 5, ("3", "3"): 2}
    assert get_edges(graph, "edge_weight") == expected


def test_repeated_lengths_keep_their_minimum(write_file):
    graph = load(write_file("1,2,5\n1,2,2\n2,1,3\n"), weight=3, merge_weights="min")
    assert graph.data.edge_weight.tolist() == [2, 2]


@pytest.mark.parametrize("column", [3, "3"])
def test_label_position_selects_edge_classes(write_file, get_edges, column):
    path = write_file("6,2,10,99\n6,5,-2,98\n2,5,,97\n5,7,4,96\n")
    graph = load(path, label=column)
    assert graph.edge_classes == ["-2", "4", "10"]
    forward = {("6", "2"): 2, ("6", "5"): 0, ("2", "5"): -1, ("5", "7"): 1}
    assert get_edges(graph, "edge_y") == forward | {pair[::-1]: y for pair, y in forward.items()}
    signs = load(path, label=column, signed=True, directed=True)
    assert signs.edge_classes == ["negative", "positive"]
    assert get_edges(signs, "edge_y") == forward | {("6", "2"): 1}


def test_gephi_type_column_sets_the_direction_unless_overridden(write_file):
    path = write_file("Source,Target,Type\n1,2,Directed\n2,1,Directed\n")
    assert (load(path).directed, load(path).num_edges) == (True, 2)
    assert load(path, directed=False).num_edges == 1


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("from,to\nAnn,Bob\nann,Cy\n", "'Ann', 'ann' are two nodes"),
        ("from,to\n1,2\n3,4\nabout 5,6\n", "integers, except 'about 5'"),
        ("My network\nfrom,to\n1,2\n", "skipped 'My network'"),
    ],
)
def test_load_reports_suspicious_ids_and_skipped_titles(write_file, content, note):
    assert note in " ".join(load(write_file(content)).reading["notes"])


def test_gzip_is_decompressed_and_a_truncated_archive_is_rejected(write_file, get_edges):
    compressed = gzip.compress(CANONICAL.encode())
    assert get_edges(load(write_file(compressed, "EDGES.CSV.GZ"), directed=True)) == set(TRIANGLE)
    with pytest.raises(DataError, match="Cannot read"):
        load(write_file(compressed[:-12], "truncated.csv.gz"))


def test_input_over_a_limit_is_rejected(write_file, monkeypatch):
    with pytest.raises(DataError, match="100,001 columns; the limit is 100,000"):
        load(write_file("1," * table.MAX_COLUMNS + "1\n"))
    monkeypatch.setattr(text, "MAX_BYTES", 1000)
    content = b"1,2\n" * 251
    for path in (write_file(content), write_file(gzip.compress(content), "edges.csv.gz")):
        with pytest.raises(DataError, match="more than the limit"):
            load(path)


def test_names_given_for_the_columns_are_not_reported_as_a_header(write_file):
    graph = load(
        write_file("1,2,5\n2,3,-1\n"), header=["source", "target", "rating"], label="rating"
    )
    assert graph.reading["edges"]["header"] is False
    assert load(write_file("source,target\n1,2\n")).reading["edges"]["header"] is True


def test_column_named_weight_is_the_weight_unless_disabled(write_file, get_edges):
    path = write_file(CANONICAL.title())
    assert get_edges(load(path, directed=True), "edge_weight") == TRIANGLE
    for options in {"weight": False}, {"weight": "none"}, {"edge_label": "weight"}:
        assert load(path, **options).data.edge_weight is None
    assert "unused edge column 'Weight'" in load(path, weight=False).reading["notes"][0]
    assert load(write_file(BODY)).data.edge_weight is None


@pytest.mark.parametrize(
    "content", ["0 1 {}\n1 2 {'kind': 'a b', 'weight': 4}\n", "% asym positive\n0 1 1\n1 2 4\n"]
)
def test_declared_weights_are_read(write_file, get_edges, content):
    graph = load(write_file(content), directed=True)
    assert get_edges(graph, "edge_weight") == {("0", "1"): 1, ("1", "2"): 4}


@pytest.mark.parametrize(
    ("comment", "directed"),
    [
        ("# Directed graph: x.txt", True),
        ("% asym unweighted", True),
        ("#directed", True),
        ("# Undirected graph: x.txt", False),
        ("# Directed Node Graph\n# (graph is undirected, each edge is saved twice)", False),
        ("# Films directed by Ann", False),
        ("% sym unweighted", False),
    ],
)
def test_comment_declares_the_direction(write_file, comment, directed):
    path = write_file(f"{comment}\n1\t2\n2\t3\n")
    assert load(path).directed == directed
    assert load(path, directed=not directed).directed != directed


def test_comments_option_resolves_prefixed_lines(write_file):
    path = write_file("#ai,ann\n#ml,bob\nann,bob\nbob,cy\n")
    assert load(path, comments=False).num_edges == 4
    assert load(path, comments=True).num_edges == 2


def test_header_option_resolves_a_size_line(write_file):
    path = write_file("4 4\n1 2\n2 3\n3 4\n4 1\n")
    assert (load(path, header=True).num_edges, load(path, header=False).num_edges) == (4, 5)


@pytest.mark.parametrize(
    ("header", "root", "parent"),
    [("employee,manager", "", "target"), ("id,parent_id", "NULL", "target"), ("from,to", "", None)],
)
def test_root_without_a_parent_is_a_node(write_file, get_edges, header, root, parent):
    graph = load(write_file(f"{header}\nann,{root}\nbob,ann\ncy,ann\n"), directed=True)
    assert list(graph.ids) == ["ann", "bob", "cy"]
    assert get_edges(graph) == {("bob", "ann"), ("cy", "ann")}
    assert graph.reading["edges"]["parent"] == parent


def test_null_is_an_id_if_the_node_table_lists_it(write_file):
    graph = load(
        write_file("from,to\nnull,void\n"), nodes=write_file("id\nnull\nvoid\n", "nodes.csv")
    )
    assert (list(graph.ids), graph.num_edges) == (["null", "void"], 1)


def test_large_labeled_matrix_is_not_read_as_an_edge_list(write_file):
    frame = nx.to_pandas_adjacency(nx.cycle_graph([f"n{i}" for i in range(250)]), dtype=int)
    with pytest.raises(DataError, match="adjacency matrix"):
        load(write_file(frame.to_csv()))


def test_sif_interaction_is_not_a_node(write_file, get_edges):
    graph = load(write_file("a pp b\nc pd d\n", "g.sif"), directed=True)
    assert get_edges(graph) == {("a", "b"), ("c", "d")}


def test_extreme_compression_is_rejected_without_holding_the_content(write_file, monkeypatch):
    monkeypatch.setattr(text, "_UNCHECKED_BYTES", 1 << 20)
    path = write_file(gzip.compress(b"1,2\n" * (4 << 20)), "edges.csv.gz")
    tracemalloc.start()
    with pytest.raises(DataError, match="300 times its size"):
        load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20
