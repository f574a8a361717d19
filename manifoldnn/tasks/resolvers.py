"""Resolves the arguments of `train` and `compare` to a task class and a device."""

import os
from collections.abc import Iterable

import torch
from torch_geometric.data import Batch, Data

from manifoldnn.data import Graph
from manifoldnn.kernels.device import is_available
from manifoldnn.tasks.definitions.base import Task
from manifoldnn.tasks.definitions.edge import EdgeTask
from manifoldnn.tasks.definitions.graph import GraphTask
from manifoldnn.tasks.definitions.node import NodeTask
from manifoldnn.tasks.links.task import LinkTask

type Source = Graph | Data | Iterable[Data] | str | os.PathLike[str]

TASKS: dict[str, type[Task]] = {
    "node": NodeTask,
    "link": LinkTask,
    "edge": EdgeTask,
    "graph": GraphTask,
}


def resolve_task(name: str | None, graph: Graph) -> type[Task]:
    """Returns the named task, or by default the one that the graph has labels for."""
    if name is None:
        if isinstance(graph.data, Batch):
            return GraphTask
        return NodeTask if graph.classes else EdgeTask if graph.edge_classes else LinkTask
    if name not in TASKS:
        raise ValueError(f"task must be one of {', '.join(TASKS)}, but is {name!r}.")
    return TASKS[name]


def resolve_device(name: torch.device | str) -> torch.device:
    """Returns the device, or raises `ValueError` if this machine does not have it."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"{name!r} is no device name. Use one like 'cpu' or 'cuda:0'.") from None
    if not is_available(device):
        raise ValueError(f"PyTorch finds no device {str(device)!r}. Use 'cpu'.")
    return device
