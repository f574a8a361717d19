"""Opens a source as an edge table and a node table, with the reader for its type or extension."""

import os
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from pathlib import Path

import pandas as pd
from scipy import sparse

from manifoldnn.data.columns.names import make_edge_header_hints, make_node_header_hints
from manifoldnn.data.errors import DataError, format_option
from manifoldnn.data.options import ReadOptions
from manifoldnn.data.readers.csv_dialect import HeaderHints
from manifoldnn.data.readers.delimited import open_delimited
from manifoldnn.data.readers.excel import find_named_sheet, read_workbook, select_sheet
from manifoldnn.data.readers.frames import open_frame
from manifoldnn.data.readers.gml import read_gml
from manifoldnn.data.readers.matrix import convert_matrix, read_matrix_market
from manifoldnn.data.readers.parquet import open_parquet
from manifoldnn.data.readers.records import GraphTables, convert_networkx, read_node_link
from manifoldnn.data.readers.table import Table
from manifoldnn.data.readers.text import get_format_suffix, read_text
from manifoldnn.data.readers.xml_formats import read_gexf, read_graphml

GRAPH_READERS: dict[str, Callable[[Path, ReadOptions], GraphTables]] = {
    ".graphml": read_graphml,
    ".xml": read_graphml,
    ".gml": read_gml,
    ".gexf": read_gexf,
    ".json": read_node_link,
    ".mtx": read_matrix_market,
}
WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_PARQUET_SUFFIXES = {".parquet", ".pq"}
_UNSUPPORTED_SUFFIXES = {".jsonl", ".net", ".dot", ".gv", ".zip", ".adjlist"}
_TENSOR_SUFFIXES = {".pt", ".pth", ".pkl", ".pickle", ".npy", ".npz"}


def is_tabular_object(source: object) -> bool:
    """Returns whether `source` is a DataFrame, a SciPy sparse matrix or a NetworkX graph."""
    # A NetworkX graph can exist only if that package has been imported.
    networkx = sys.modules.get("networkx")
    is_networkx = networkx is not None and isinstance(source, networkx.Graph)
    return is_networkx or isinstance(source, pd.DataFrame) or sparse.issparse(source)


def resolve_table_source(source: object, name: str) -> Path | pd.DataFrame:
    """Validates the argument `name`, which must be a path or a DataFrame."""
    if isinstance(source, str | os.PathLike):
        return Path(source).expanduser()
    if not isinstance(source, pd.DataFrame):
        raise DataError(f"{name} must be a path or a DataFrame, not a {type(source).__name__}.")
    return source


class TableSource:
    """Opens the tables of one source, and records the files that it reads.

    Args:
        source: A path, or an object that `is_tabular_object` accepts.
        options: The explicit options.
        defaults: The options that apply where they fit the source.

    Attributes:
        defaults: `defaults`, with the options that the format implies.
        files: The resolved path of each file that was opened.
    """

    def __init__(self, source: object, options: ReadOptions, defaults: ReadOptions) -> None:
        self.files: list[Path] = []
        self._explicit, self._read_workbook = options, cache(read_workbook)
        if isinstance(source, Path):
            source, implied = _get_implied_options(source, options)
            # The format determines its columns, but a saved model determines the direction.
            defaults = ReadOptions(directed=defaults.directed).with_defaults(
                implied.with_defaults(defaults)
            )
        self._source, self.defaults = source, defaults
        self._options = options.with_defaults(defaults)
        self._graph = self._read_graph_format()

    def open_nodes(self) -> Table | None:
        """Opens the node table: the one that `nodes` names, else the source's own."""
        source, embedded = self._options.nodes, self._graph.nodes if self._graph else None
        hints = make_node_header_hints(self._options, self._explicit.node_header is None)
        if source is None:
            if self._graph:
                id_column = self.defaults.id_column
                if not (embedded and id_column and embedded.find_column(id_column)):
                    self.defaults = replace(self.defaults, id_column=self._graph.id_column)
                return embedded
            if not self._has_node_sheet():
                return None
            source = self._source
        source = resolve_table_source(source, format_option("nodes"))
        table = self._open_table(source, hints, is_edge_list=False)
        if embedded and len(embedded.names) > 1:
            table.add_note(f"replaces the node attributes of {embedded.file}.")
        is_linqs = isinstance(source, Path) and get_format_suffix(source) == ".content"
        if is_linqs and self._explicit.label is None:
            self.defaults = replace(self.defaults, label=len(table.names))
        return table

    def open_edges(self, node_ids: Collection[str]) -> Table:
        """Opens the edge table. Known `node_ids` help to distinguish a header from data."""
        if self._graph:
            return self._graph.edges
        hints = make_edge_header_hints(self._options, node_ids, self._explicit.header is None)
        return self._open_table(self._source, hints, is_edge_list=True)

    def _read_graph_format(self) -> GraphTables | None:
        source = self._source
        if isinstance(source, pd.DataFrame):
            return None
        if not isinstance(source, Path):
            convert = convert_matrix if sparse.issparse(source) else convert_networkx
            return convert(source, self._options)
        if (reader := GRAPH_READERS.get(get_format_suffix(source))) is None:
            return None
        self.files.append(source.resolve())
        return reader(source, self._options)

    def _has_node_sheet(self) -> bool:
        source = self._source
        if not isinstance(source, Path) or get_format_suffix(source) not in WORKBOOK_SUFFIXES:
            return False
        sheets = self._read_workbook(source)
        edge_sheet = select_sheet(source, sheets, "edges", self._options.sheet)
        return find_named_sheet(sheets, "nodes") not in (None, edge_sheet)

    def _open_table(self, source: object, hints: HeaderHints, *, is_edge_list: bool) -> Table:
        if not isinstance(source, Path):
            return open_frame(source, is_edge_list=is_edge_list)
        suffix, options = get_format_suffix(source), self._options
        if suffix in _UNSUPPORTED_SUFFIXES | _TENSOR_SUFFIXES or suffix in GRAPH_READERS:
            advice = "Save it as CSV, Parquet or Excel."
            if suffix in _TENSOR_SUFFIXES:
                advice = "Pass tensors to Graph.from_pyg, or name a directory with edge_index.npy."
            role = "graphs" if is_edge_list else "node tables"
            raise DataError(f"{source}: {suffix} files are not read as {role}. {advice}")
        if source.resolve() not in self.files:
            self.files.append(source.resolve())
        if suffix in _PARQUET_SUFFIXES:
            return open_parquet(source)
        if suffix not in WORKBOOK_SUFFIXES:
            text = read_text(source, options.encoding)
            return open_delimited(str(source), text, options, hints, is_edge_list=is_edge_list)
        sheets = self._read_workbook(source)
        role, name = ("edges", options.sheet) if is_edge_list else ("nodes", None)
        name = select_sheet(source, sheets, role, name)
        options = replace(options, separator=",", decimal=".")
        file = f"{source} [{name}]"
        table = open_delimited(file, sheets[name], options, hints, is_edge_list=is_edge_list)
        table.format, table.separator = "Excel", None
        return table


def _get_implied_options(path: Path, options: ReadOptions) -> tuple[Path, ReadOptions]:
    """Returns the file of edges, and the options that its format implies."""
    suffix = get_format_suffix(path)
    if suffix == ".sif":
        return path, ReadOptions(header=("source", "interaction", "target"))
    if suffix not in (".cites", ".content"):
        return path, ReadOptions()
    # LINQS: `.cites` lists (cited, citing), and the `.content` file beside it holds the nodes.
    implied = ReadOptions(header=("cited", "citing"), directed=True)
    if options.nodes is None and path.with_suffix(".content").is_file():
        implied = replace(implied, nodes=path.with_suffix(".content"), node_header=False)
    return path if suffix == ".cites" else path.with_suffix(".cites"), implied
