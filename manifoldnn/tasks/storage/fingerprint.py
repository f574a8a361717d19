"""Digests that identify the graph that a model or a checkpoint was trained on."""

import hashlib
import json
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from manifoldnn.data import Graph
from manifoldnn.data.hashing import hash_edges
from manifoldnn.tasks.definitions.base import Task
from manifoldnn.tasks.definitions.splits import PARTS

_CHUNK_SIZE = 1 << 20

type DigestInput = Tensor | pd.DataFrame | np.ndarray | str | None


def compute_structure_digest(graph: Graph) -> str:
    """Hashes the node ids, the edges and the graph boundaries, in their order."""
    return _compute_digest([graph.ids, graph.data.edge_index, graph.data.get("ptr")])


def compute_data_digest(task: Task) -> str:
    """Hashes everything that training reads: structure, features, weights, split and labels."""
    graph = task.graph
    values: list[DigestInput] = [task.name, json.dumps(task.schema.classes), str(graph.directed)]
    values += [compute_structure_digest(graph), graph.table, graph.edge_table]
    values += [graph.data.get(key) for key in ("x", "edge_weight", "edge_attr")]
    for part in PARTS:
        values += [task.split[part], task.labels[task.split[part]]]
    return _compute_digest(values)


def compute_format_1_data_digest(task: Task) -> str:
    """Returns the digest that format-1 checkpoints store. Of the features it covers the scale."""
    batch, schema = task.full_batch, task.schema
    weights = [] if batch.edge_weight is None else [batch.edge_weight]
    edge_hash = hash_edges(*batch.edge_index, *weights)
    header = [schema.task, schema.classes, schema.ids, task.graph.num_nodes, edge_hash]
    digest = hashlib.sha256(json.dumps(header).encode())
    digest.update(" ".join(f"{value:.4g}" for value in schema.encoding.scale).encode())
    for items in (task.split[part] for part in PARTS):
        digest.update(items.numpy().tobytes() + b"/" + task.labels[items].numpy().tobytes())
    return digest.hexdigest()


def _compute_digest(values: Iterable[DigestInput]) -> str:
    digest = hashlib.sha256()
    for value in values:
        for chunk in _iter_chunks(value):
            digest.update(chunk)
        digest.update(b"/")
    return digest.hexdigest()


def _iter_chunks(value: DigestInput) -> Iterator[bytes | memoryview]:
    """Yields the bytes of `value` in chunks, so that a memory-mapped array is not copied."""
    match value:
        case str():
            yield value.encode()
        case np.ndarray():
            for start in range(0, len(value), _CHUNK_SIZE):
                yield json.dumps(value[start : start + _CHUNK_SIZE].tolist()).encode()
        case pd.DataFrame() if len(value.columns):
            yield json.dumps(list(map(str, value.columns))).encode()
            yield pd.util.hash_pandas_object(value, index=False).to_numpy().tobytes()
        case Tensor() if value.layout != torch.strided:
            sparse = value.detach().to_sparse_coo().coalesce()
            yield from _iter_chunks(sparse.indices())
            yield from _iter_chunks(sparse.values())
        case Tensor() if value.numel():
            yield f"{value.dtype}{list(value.shape)}".encode()
            rows = value.detach().reshape(len(value), -1)
            for chunk in rows.split(max(1, _CHUNK_SIZE // rows.size(1))):
                yield chunk.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
