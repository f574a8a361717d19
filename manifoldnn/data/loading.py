"""The entry points that read a name, a path or an object as a `Graph`, and a file of pairs."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, get_args

import numpy as np
import pandas as pd

from manifoldnn.data import datasets
from manifoldnn.data.builder import build_graph
from manifoldnn.data.columns.endpoints import select_endpoint_columns
from manifoldnn.data.columns.node_ids import IdColumns
from manifoldnn.data.errors import DataError, format_option, format_value
from manifoldnn.data.graph import Graph, Side
from manifoldnn.data.options import ReadOptions
from manifoldnn.data.readers.dispatch import TableSource, is_tabular_object, resolve_table_source

if TYPE_CHECKING:
    import networkx as nx
    from scipy.sparse import sparray, spmatrix
    from torch import Tensor
    from torch_geometric.data import Data

type Source = (
    str
    | os.PathLike[str]
    | pd.DataFrame
    | nx.Graph
    | sparray
    | spmatrix
    | Data
    | Iterable[Data]
    | Graph
)

_EDGE_INDEX_FILE = "edge_index.npy"
_DIALECT_OPTIONS = ("header", "separator", "encoding", "comments", "sheet")


def load(source: Source, *, defaults: ReadOptions | None = None, **options: object) -> Graph:
    """Reads a named data set, a graph file, a directory that holds one, or a Python object.

    Args:
        source: One of these:

            - The name of a data set, such as `"cora"`.
            - The path of an edge list (text, Parquet or Excel), or of a GraphML, GML, GEXF,
                node-link JSON, Matrix Market or LINQS file.
            - The path of a directory with such a file, or with `edge_index.npy` and other NumPy
                files, which are memory-mapped.
            - A pandas DataFrame of edges, a NetworkX graph, a SciPy sparse matrix, or PyG data.
            - A `Graph`, to which only `target_type` applies.
        defaults: The `options` of another `Graph`, to read this source the same way. They apply
            where `options` sets nothing, and the label, split and time columns that they name
            may be absent.
        **options: The fields of `ReadOptions`, such as `nodes`, `label` and `directed`.

    Returns:
        The graph. Its `reading` records how the source was interpreted.

    Raises:
        DataError: If the source is absent, malformed or ambiguous.
    """
    graph = read_source(source, ReadOptions.from_json(options), defaults or ReadOptions())
    if isinstance(graph.data, SimpleNamespace):
        import torch
        from torch_geometric.data import Data

        arrays = vars(graph.data)
        node_count = arrays.pop("num_nodes")
        tensors = {
            key: torch.from_numpy(np.require(a, None, ["C", "W"])) for key, a in arrays.items()
        }
        graph.data = Data(**tensors, num_nodes=node_count)
    return graph


def read_source(source: Source, options: ReadOptions, defaults: ReadOptions) -> Graph:
    """Like `load`, but for tables `data` is a namespace of NumPy arrays, so torch is not needed."""
    if isinstance(source, Graph):
        return _apply_options(source, options)
    if is_tabular_object(source):
        return build_graph(source, "graph", options, defaults)
    if not isinstance(source, str | os.PathLike):

        def convert_data(merged: ReadOptions) -> Graph:
            return Graph.from_pyg(source, directed=merged.directed, target_type=merged.target_type)

        return _read_tensors(convert_data, "PyG data", options, defaults)

    path, name = Path(source).expanduser(), os.fspath(source).lower()
    # os.path returns False for a name that the system rejects, where pathlib may raise.
    is_directory = os.path.isdir(path)  # noqa: PTH112
    if os.path.exists(path) and not is_directory:  # noqa: PTH110
        return build_graph(path, path.name, options, defaults)
    root = datasets.get_data_root(options.root)
    file_datasets = datasets.list_file_datasets(root)
    pyg_datasets = datasets.list_pyg_datasets(root)
    if is_directory and not (name in file_datasets and path.samefile(file_datasets[name])):
        # A directory that holds no graph, such as one for results, does not shadow a name.
        is_name = isinstance(source, str) and name in file_datasets | pyg_datasets
        if not is_name or (path / _EDGE_INDEX_FILE).is_file() or datasets.list_graph_files(path):
            return _read_directory(path, options, defaults)
    if name in file_datasets:
        preset = datasets.get_preset_options(name, options.with_defaults(defaults))
        return _read_directory(file_datasets[name], options, defaults.with_defaults(preset))
    if name in pyg_datasets:
        read = partial(datasets.read_pyg_dataset, name, pyg_datasets[name])
        return _read_tensors(read, name, options, defaults)
    raise DataError(
        f"There is no file or data set called {os.fspath(source)!r}. The known names are "
        f"{', '.join(sorted(pyg_datasets | file_datasets))}; others are looked up as directories "
        f"in {root / 'files'}, which {format_option('root')} changes."
    )


def read_pairs(
    source: str | os.PathLike[str] | pd.DataFrame, graph: Graph, **options: object
) -> Tensor:
    """Reads a table of node pairs, in its order and with its repeats.

    Args:
        source: A text, Parquet or Excel file, or a DataFrame. The pairs are in the columns that
            have the names of the graph's endpoint columns; else they are found as in an edge list.
        graph: The graph whose ids the table holds.
        **options: Fields of `ReadOptions`. Only those that describe the file's dialect apply:
            `header`, `separator`, `encoding`, `comments` and `sheet`.

    Returns:
        Node indices of `graph`, as an int64 tensor `(2, P)`.

    Raises:
        DataError: If the table is malformed, or holds an id that is not in the graph.
    """
    import torch

    explicit = ReadOptions.from_json(options)
    dialect = ReadOptions(**{name: getattr(explicit, name) for name in _DIALECT_OPTIONS})
    if isinstance(dialect.header, tuple):
        dialect = replace(dialect, header=False)  # The names are those of the graph's own file.
    tables = TableSource(resolve_table_source(source, "source"), ReadOptions(), dialect)
    table = tables.open_edges(set(graph.ids))
    roles = [str(graph.reading.get("edges", {}).get(side, "")) for side in get_args(Side)]
    names = [table.find_column(role) for role in roles]
    if table.has_names and all(names) and not roles[0].isdecimal():
        dialect = ReadOptions(source_column=names[0], target_column=names[1])
    endpoint_names = list(select_endpoint_columns(table, dialect))
    frame = table.fetch_columns(endpoint_names, [])
    indices = []
    for name, side in zip(endpoint_names, get_args(Side), strict=True):
        column = IdColumns.factorize(table, frame[name])
        exact = graph.get_node_indices(column.ids, side)
        canonical = graph.get_node_indices(column.get_canonical_ids([]), side)
        indices.append(np.where(exact >= 0, exact, canonical)[column.codes[0]])
        if (is_unknown := indices[-1] < 0).any():
            node_id = format_value(column.ids[column.codes[0, is_unknown.argmax()]])
            kind = f"{side} node" if graph.bipartite else "node"
            raise table.make_error(
                frame[name], is_unknown, f"{node_id} is not a {kind} of {graph.name}."
            )
    return torch.from_numpy(np.stack(indices))


def _apply_options(graph: Graph, options: ReadOptions) -> Graph:
    for name in options.unset_options("root", "target_type").get_set_names():
        actual = getattr(graph if name in ("directed", "bipartite") else graph.options, name)
        if name == "nodes" or getattr(options, name) != actual:
            raise DataError(
                f"{graph.name} has already been read, so {format_option(name)} does not apply. "
                "Pass it to the load() that reads the source."
            )
    return graph if options.target_type is None else graph.with_target_type(options.target_type)


def _read_directory(directory: Path, options: ReadOptions, defaults: ReadOptions) -> Graph:
    if (directory / _EDGE_INDEX_FILE).is_file():
        from manifoldnn.data.readers.numpy_directory import read_numpy_directory

        read = partial(read_numpy_directory, directory)
        return _read_tensors(read, str(directory), options, defaults)
    path, nodes = datasets.select_graph_files(directory, needs_nodes=options.nodes is None)
    options = options.with_defaults(ReadOptions(nodes=nodes))
    return build_graph(path, directory.resolve().name, options, defaults)


def _read_tensors(
    read: Callable[[ReadOptions], Graph], name: str, options: ReadOptions, defaults: ReadOptions
) -> Graph:
    """Reads a source that has tensors instead of columns."""
    options.require_no_columns(name)
    options = options.with_defaults(defaults)
    graph = read(options)
    if options.weight is False:
        graph.data.edge_weight = None
    if options.bipartite:
        low, high = graph.data.edge_index.sort(dim=0).values
        graph.num_sources = int(low.max()) + 1 if len(low) else 0
        if graph.num_graphs > 1 or not len(low) or high.min() < graph.num_sources:
            raise DataError(
                f"{format_option('bipartite')} is set, but {name} is not one graph whose edges all "
                "join a low node index (a source) to a high one (a target). Renumber the nodes."
            )
    graph.options = replace(
        graph.options,
        bipartite=graph.bipartite,
        weight=False if options.weight is False else None,
        node_attributes=options.node_attributes,
    )
    return graph
