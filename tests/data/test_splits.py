"""Split and time columns."""

from datetime import UTC, datetime

import pytest

from manifoldnn.data import DataError, inspect, load

NAMES = ("train", "val", "test")


@pytest.fixture
def load_nodes(write_file):
    def load_columns(header, *rows, **options):
        lines = [f"n{index},{index % 3},{row}\n" for index, row in enumerate(rows)]
        nodes = write_file(f"id,x,{header}\n{''.join(lines)}", "nodes.csv")
        return load(write_file("n0,n1\n"), nodes=nodes, **options)

    return load_columns


@pytest.mark.parametrize(
    ("header", "rows", "options"),
    [
        ("split", "train val test NA", {}),
        ("Split", "Training dev TEST unused", {"features": ["x"]}),
        ("usage_2024", "train validation test -", {}),
        ("part", "train valid test ?", {"split_column": "part"}),
        ("train_mask,val_mask,test_mask", "1,0,0 0,1,0 0,0,1 0,0,0", {}),
        ("is_test,is_val,is_train", "False,,True False,True, True,False,False ,,", {}),
    ],
)
def test_split_columns_become_masks(load_nodes, header, rows, options):
    graph = load_nodes(header, *rows.split(), **options)
    assert [graph.data[f"{n}_mask"].nonzero().tolist() for n in NAMES] == [[[0]], [[1]], [[2]]]
    assert list(graph.table) == ["x"]
    assert inspect(graph)["split"] == dict.fromkeys(NAMES, 1)


def test_single_mask_implies_its_complement(load_nodes):
    for header, rows in ("test_mask", "010"), ("train_mask", "101"):
        data = load_nodes(header, *rows).data
        assert (data.train_mask.tolist(), data.test_mask.tolist()) == ([1, 0, 1], [0, 1, 0])


def test_split_can_be_disabled(load_nodes):
    graph = load_nodes("split", "0", "1", "2", split_column="none")
    assert "train_mask" not in graph.data
    assert list(graph.table) == ["x"]


@pytest.mark.parametrize(
    ("header", "rows", "options", "message"),
    [
        ("split", "train tset test", {}, "row 3.*not 'tset'.*--split-column"),
        ("train_mask,test_mask", "1,0 1,1", {}, "row 3.*also in another mask"),
        ("train_mask", "1 2", {}, "row 3.*a mask holds"),
        ("a", "1 2", {"split_column": "b"}, "--split-column.*names 'b'"),
        ("t,label", "1,a ,b 3,a", {"time_column": "t"}, "row 3.*time is missing"),
        ("t", "01/02/2024 03/04/2024", {"time_column": "t"}, "row 2.*day or the month"),
        ("t", "2024-01-02 soon", {"time_column": "t"}, "row 3.*'soon' is not a number, or a date"),
    ],
)
def test_invalid_split_or_time_raises(load_nodes, header, rows, options, message):
    with pytest.raises(DataError, match=message):
        load_nodes(header, *rows.split(), **options)


@pytest.mark.parametrize(
    "rows",
    [
        ("2024-02-01", "2024-03-13T01:00:00+01:00"),
        ("01.02.2024", "13.03.2024"),
        ("1 Feb 2024", "13 Mar 2024"),
        ("2/1/2024", "3/13/2024"),
        ("1706745600", "1710288000"),
    ],
)
def test_dates_become_epoch_seconds(load_nodes, rows):
    graph = load_nodes("joined", *rows, time_column="joined")
    expected = [datetime(2024, *day, tzinfo=UTC).timestamp() for day in [(2, 1), (3, 13)]]
    assert (graph.data.time.tolist(), list(graph.table)) == (expected, ["x"])


def test_month_name_may_does_not_determine_the_format(load_nodes):
    times = load_nodes("t", "1 May 2024", "2 Jun 2024", time_column="t").data.time
    assert times.diff().item() == 32 * 86_400


def test_edge_split_covers_both_directions(write_file, get_edges):
    graph = load(write_file("from,to,set\na,b,train\nc,b,test\n"))
    tested = {edge for edge, value in get_edges(graph, "edge_test_mask").items() if value}
    assert tested == {("b", "c"), ("c", "b")}
    assert graph.data.edge_train_mask.sum() == 2
    with pytest.raises(DataError, match="rows 2, 3 give one edge different splits"):
        load(write_file("from,to,split\na,b,train\nb,a,test\n"))


def test_repeated_edge_has_only_its_earliest_row(write_file, get_edges):
    path = write_file("from,to,weight,year\na,b,5,2021\nb,a,2,2019\nb,c,3,2020\n")
    graph = load(path, time_column="year")
    assert get_edges(graph, "edge_time")["a", "b"] == 2019
    assert get_edges(graph, "edge_weight")["a", "b"] == 2
    assert graph.options.time_column == "year"
