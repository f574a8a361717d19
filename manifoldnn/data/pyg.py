"""Validates PyG data and wraps it as a `Graph`."""

import copy
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, Dataset, HeteroData

from manifoldnn.data.errors import DataError, format_option
from manifoldnn.data.graph import MAX_IMPLIED_NODES, SPLIT_NAMES, Graph
from manifoldnn.data.hashing import hash_edges
from manifoldnn.data.options import ReadOptions, TargetType
from manifoldnn.data.targets import Targets, infer_targets

# The attributes in which an undirected edge equals its reverse.
_SYMMETRIC_KEYS = ("edge_weight", "edge_y", *(f"edge_{name}_mask" for name in SPLIT_NAMES))


def convert_pyg(
    source: Data | Iterable[Data],
    name: str | None,
    directed: bool | None,
    target_type: TargetType | None,
) -> Graph:
    """Implements `Graph.from_pyg`."""
    ReadOptions.from_json({"directed": directed, "target_type": target_type})
    data = _collate_graphs(source)
    _validate_nodes(data)
    _validate_edge_attributes(data)
    item_count = data.num_graphs if isinstance(data, Batch) else data.num_nodes
    targets = _convert_targets(data, "y", item_count, target_type)
    edge_targets = _convert_targets(
        data, "edge_y", data.num_edges, None if targets else target_type
    )
    is_symmetric = not directed and _is_symmetric(data)
    if directed is False and not is_symmetric:
        _add_reverse_edges(data)
    primary = targets or edge_targets
    graph = Graph(
        data,
        ids=np.fromiter(map(str, range(data.num_nodes)), object, data.num_nodes),
        directed=not is_symmetric if directed is None else directed,
        name=name or str(getattr(source, "name", "graph")),
        reading={"format": "PyG", "notes": []},
    )
    graph.options = ReadOptions(
        directed=graph.directed, bipartite=False, target_type=primary.type if primary else None
    )
    for key, converted in ("y", targets), ("edge_y", edge_targets):
        if converted:
            graph.set_target_names(converted, edges=key == "edge_y")
    if primary and primary.type == "regression" and target_type is None:
        graph.reading["notes"].append(
            f"The targets are read as regression. If they are classes, set "
            f"{format_option('target_type')} to class."
        )
    return graph


def _collate_graphs(source: Data | Iterable[Data]) -> Data:
    if isinstance(source, Data | HeteroData) or not isinstance(source, Iterable | Dataset):
        graphs = [source]
    else:
        graphs = list(source)
    if not graphs or not all(isinstance(graph, Data) for graph in graphs):
        actual = f"a {type(graphs[0]).__name__}" if graphs else "no graphs"
        raise DataError(
            f"Expected a PyG Data, a data set or a list of Data, but got {actual}. "
            "load() also reads paths, DataFrames of edges, NetworkX graphs and SciPy sparse "
            "matrices. Convert a HeteroData with to_homogeneous()."
        )
    if len(graphs) == 1:
        return copy.copy(graphs[0])
    try:
        return Batch.from_data_list(graphs)
    except (KeyError, RuntimeError) as error:
        raise DataError(
            f"The graphs must all have the same attributes, of the same widths: {error}"
        ) from error


def _validate_nodes(data: Data) -> None:
    """Checks `edge_index` and `x`, converts them to their standard form, and sets `num_nodes`."""
    edges, x = data.edge_index, data.x
    if not isinstance(edges, Tensor) or edges.dim() != 2 or len(edges) != 2:
        raise DataError("The Data needs an edge_index: a tensor of shape (2, number of edges).")
    if edges.is_floating_point() or edges.is_complex():
        raise DataError(f"edge_index holds {edges.dtype} values. Convert it with .long().")
    data.edge_index = edges = (edges.as_tensor() if isinstance(edges, EdgeIndex) else edges).long()
    if x is not None:
        x = torch.as_tensor(x)
        data.x = x = x.unsqueeze(1) if x.dim() == 1 else x
    low, high = (int(edges.min()), int(edges.max())) if edges.numel() else (0, -1)
    if "num_nodes" not in data and not isinstance(data, Batch):
        label_count = 0 if data.y is None else len(torch.atleast_1d(torch.as_tensor(data.y)))
        if x is None and high >= max(label_count, edges.numel() + MAX_IMPLIED_NODES):
            raise DataError(
                f"edge_index has {edges.size(1):,} edges but contains the node index {high:,}, "
                f"which implies over {MAX_IMPLIED_NODES:,} isolated nodes. Renumber the nodes "
                "from 0, as edge_index.unique(return_inverse=True) does, or set x."
            )
        data.num_nodes = len(x) if x is not None and x.dim() else max(high + 1, label_count)
    if x is not None and (x.dim() != 2 or len(x) != data.num_nodes):
        raise DataError(
            f"x has shape {tuple(x.shape)}, but needs {data.num_nodes} rows, one per node."
        )
    if not data.num_nodes:
        raise DataError("The graph has no nodes. Set x or num_nodes.")
    if low < 0 or high >= data.num_nodes:
        raise DataError(
            f"edge_index contains node {low if low < 0 else high}, but the graph has "
            f"{data.num_nodes} nodes, numbered from 0."
        )


def _validate_edge_attributes(data: Data) -> None:
    edge_count = data.edge_index.size(1)
    for key in set(_SYMMETRIC_KEYS) - {"edge_y"}:
        if data.get(key) is not None:
            data[key] = torch.as_tensor(data[key])
            if data[key].numel() != edge_count:
                raise DataError(f"{key} has {data[key].numel()} values for {edge_count} edges.")
    if data.edge_attr is not None:
        features = torch.as_tensor(data.edge_attr)
        data.edge_attr = features = features.unsqueeze(1) if features.dim() == 1 else features
        if features.dim() != 2 or len(features) != edge_count:
            raise DataError(
                f"edge_attr has shape {tuple(features.shape)}, but needs {edge_count} rows, "
                "one per edge."
            )


def _convert_targets(
    data: Data, key: str, count: int, target_type: TargetType | None
) -> Targets | None:
    """Replaces `data[key]` with its standard form."""
    if data.get(key) is None:
        return None
    values = torch.atleast_1d(torch.as_tensor(data[key]))
    if values.numel() == count:
        values = values.reshape(count)
    if len(values) != count or values.dim() > 2 or values.is_complex():
        raise DataError(
            f"{key} has shape {tuple(values.shape)}, but needs {count} rows of real numbers. "
            "Pass a set of graphs as a list, each with a y of shape (1,) or (1, T)."
        )
    array = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    targets = infer_targets(array, key, target_type)
    # A copy, since a NumPy view of a tensor dangles once torch moves it to shared memory.
    data[key] = torch.tensor(targets.values, device=values.device)
    return Targets(targets.type, np.empty(0), targets.names)


def _is_symmetric(data: Data) -> bool:
    source, target = data.edge_index
    present = [data[key] for key in _SYMMETRIC_KEYS if data.get(key) is not None]
    columns = torch.Size([len(source), -1 if len(source) else 0])
    values = [column for value in present for column in value.reshape(columns).T]
    return hash_edges(source, target, *values) == hash_edges(target, source, *values)


def _add_reverse_edges(data: Data) -> None:
    if isinstance(data, Batch):
        raise DataError("These graphs are directed. Apply PyG's ToUndirected transform to them.")
    (source, target), node_count = data.edge_index, data.num_nodes
    unpaired = ~torch.isin(target * node_count + source, source * node_count + target)
    for key in set(data.edge_attrs()) - {"edge_index"}:
        data[key] = torch.cat([data[key], data[key][unpaired]])
    data.edge_index = torch.cat([data.edge_index, data.edge_index[:, unpaired].flip(0)], dim=1)
    if not _is_symmetric(data):
        raise DataError(
            "Some edges are repeated, or differ from their reverses in edge_weight, edge_y or "
            "their split. Merge them with PyG's to_undirected, or pass directed=True."
        )
