"""Named data sets: those that PyG downloads, and directories of files under the root."""

import os
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import platformdirs

from manifoldnn.data.errors import DataError, format_cause, format_list, format_option
from manifoldnn.data.graph import Graph
from manifoldnn.data.options import ReadOptions
from manifoldnn.data.readers.text import get_format_suffix

if TYPE_CHECKING:
    from torch_geometric.data import Dataset

# The directory under the root, and the names that PyG can download into it.
_COLLECTIONS = {
    "Planetoid": ["Cora", "CiteSeer", "PubMed"],
    "WebKB": ["cornell", "texas", "wisconsin"],
    "TU": ["MUTAG", "PROTEINS", "ENZYMES", "NCI1", "DD", "IMDB-BINARY"],
}
_GRAPH_SUFFIXES = {".csv", ".tsv", ".txt", ".edges", ".edgelist", ".parquet", ".cites"}
_GRAPH_SUFFIXES |= {".graphml", ".xml", ".gml", ".mtx"}
# These often accompany a graph as documentation, so they have a lower priority.
_SECONDARY_SUFFIXES = {".gexf", ".json", ".sif", ".xlsx", ".xls", ".ods"}


def get_data_root(root: str | os.PathLike[str] | None) -> Path:
    """Returns the directory that holds the named data sets."""
    root = root or os.environ.get("MANIFOLDNN_DATA") or platformdirs.user_cache_dir("manifoldnn")
    return Path(root).expanduser()


def list_file_datasets(root: Path) -> dict[str, Path]:
    """Returns the directories in `root/files`, by their names in lower case."""
    return {path.name.lower(): path for path in sorted(root.glob("files/*/"))}


def list_pyg_datasets(root: Path) -> dict[str, Path | None]:
    """Returns the directory of each PyG data set, by its name in lower case. Karate has none."""
    directories = [raw.parent for raw in root.glob("TU/*/raw/")]
    directories += [root / group / name for group, names in _COLLECTIONS.items() for name in names]
    return {"karate": None} | {path.name.lower(): path for path in directories}


def get_preset_options(name: str, options: ReadOptions) -> ReadOptions:
    """Returns the options that the published files of a data set do not declare."""
    if name == "polbooks":
        return ReadOptions(label="political_ideology")
    if name != "bitcoin-otc":
        return ReadOptions()
    preset = ReadOptions(header=("source", "target", "rating", "time"), directed=True)
    if options.label is None and options.edge_label is None:
        return preset.with_defaults(ReadOptions(edge_label="rating", signed=True))
    return preset


def list_graph_files(directory: Path) -> list[Path]:
    """Returns the files of a directory that could hold its graph or its node table."""
    files = [
        path
        for path in sorted(directory.glob("[!.~]*"))
        if not path.stem.lower().startswith(("readme", "lic"))
    ]
    primary = [path for path in files if get_format_suffix(path) in _GRAPH_SUFFIXES]
    return primary or [path for path in files if get_format_suffix(path) in _SECONDARY_SUFFIXES]


def select_graph_files(directory: Path, needs_nodes: bool) -> tuple[Path, Path | None]:
    """Returns a directory's one graph file, and its node table if that is needed and exists."""
    files = list_graph_files(directory)
    edges = [path for path in files if re.search("edge|link", path.name, re.IGNORECASE)]
    nodes = [path for path in files if "node" in path.name.lower() and path not in edges]
    edges = edges or [path for path in files if path not in nodes]
    if len(edges) != 1 or (len(nodes) > 1 and needs_nodes):
        content = format_list([path.name for path in files]) or "no graph file"
        raise DataError(
            f"Cannot infer which file in {directory} is the graph: it holds {content}. "
            f"Pass the file itself, and its node table with {format_option('nodes')}."
        )
    return edges[0], nodes[0] if nodes and needs_nodes else None


def read_pyg_dataset(name: str, directory: Path | None, options: ReadOptions) -> Graph:
    """Reads an entry of `list_pyg_datasets`, which PyG downloads if it is absent."""
    from torch_geometric.datasets import KarateClub

    dataset = KarateClub() if directory is None else _open_dataset(directory, options)
    graph = Graph.from_pyg(
        dataset, name=name, directed=bool(options.directed), target_type=options.target_type
    )
    graph.reading["format"] = f"PyG {type(dataset).__name__}"
    if directory is not None:
        graph.files = [path.resolve() for path in sorted(directory.glob("*/*")) if path.is_file()]
    return graph


def _open_dataset(directory: Path, options: ReadOptions) -> Dataset:
    from torch_geometric import datasets

    def construct_dataset(root: Path) -> Dataset:
        if directory.parent.name != "TU":
            return getattr(datasets, directory.parent.name)(str(root), directory.name)
        use_node_attr = options.node_attributes is not False
        return datasets.TUDataset(
            str(root), directory.name, use_node_attr=use_node_attr, use_edge_attr=True
        )

    try:
        if not (directory / "raw").is_dir() or os.access(directory, os.W_OK):
            return construct_dataset(directory.parent)
        # PyG writes beside the raw files, so a read-only root is processed from a copy.
        with TemporaryDirectory() as temporary:
            raw_copy = Path(temporary, directory.name, "raw")
            raw_copy.mkdir(parents=True)
            for file in (directory / "raw").iterdir():
                shutil.copyfile(file, raw_copy / file.name)
            return construct_dataset(Path(temporary))
    except Exception as error:  # Downloading and unpickling raise many libraries' own types.
        raise DataError(
            f"Cannot load {directory.name} from {directory} ({type(error).__name__}: "
            f"{format_cause(error)}). The first use needs the network and a writable "
            f"{format_option('root')}. If that directory is damaged, delete it."
        ) from error
