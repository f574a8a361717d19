"""Memory estimates, which reject an oversized job early and select layer-wise inference."""

import torch

from manifoldnn.data import Graph
from manifoldnn.kernels.device import get_memory_limit
from manifoldnn.registry import CONVS
from manifoldnn.tasks.settings import Settings

_FLOAT_BYTES = 4


def estimate_full_batch_bytes(graph: Graph, settings: Settings, *, training: bool) -> int:
    """Returns a lower bound on the memory of one pass over the whole graph."""
    settings = settings.filled()
    assert settings.layers and settings.hidden
    # For the backward pass, each layer keeps its aggregate, its linear map and its output.
    activation_count = 3 * settings.layers if training else 2
    node_bytes = _FLOAT_BYTES * (graph.num_features + activation_count * settings.hidden)
    # The layers keep a copy of `edge_index`, and a CSR index per direction of aggregation.
    edge_bytes = 16 + (16 if training else 8) if settings.conv or settings.preset else 0
    return node_bytes * graph.num_nodes + edge_bytes * graph.data.edge_index.size(1)


def check_memory_limit(graph: Graph, settings: Settings, device: torch.device) -> None:
    """Raises `MemoryError` if full-batch training cannot fit on `device`."""
    required = estimate_full_batch_bytes(graph, settings, training=True)
    if required > (limit := get_memory_limit(device)):
        raise MemoryError(
            f"Full-batch training on {graph.name} with hidden={settings.filled().hidden} needs at "
            f"least {required / 1e9:,.1f} GB, but {device} has {limit / 1e9:,.1f} GB. Reduce "
            "--hidden, or enable neighbor sampling with --batch-size 1024 (batch_size= in Python)."
        )


def check_table_size(row_count: int, output_count: int) -> None:
    """Raises `MemoryError` if the logits, probabilities and table of `predict` cannot fit."""
    required = 3 * _FLOAT_BYTES * row_count * output_count
    if required > (limit := get_memory_limit(torch.device("cpu"))):
        raise MemoryError(
            f"Predicting {output_count:,} classes or outputs for {row_count:,} rows needs at "
            f"least {required / 1e9:,.1f} GB, but the memory limit is {limit / 1e9:,.1f} GB."
        )


def should_split_inference(graph: Graph, settings: Settings, device: torch.device) -> bool:
    """Returns whether inference runs layer-wise by default."""
    if settings.batch_size:
        return True
    # A custom layer may read several hops or the whole graph, so it is split only on request.
    layer = CONVS.get(settings.conv) if isinstance(settings.conv, str) else settings.conv
    if layer is not None and not layer.__module__.startswith("manifoldnn."):
        return False
    # The estimate is a lower bound, and other processes also need memory.
    return 4 * estimate_full_batch_bytes(graph, settings, training=False) > get_memory_limit(device)
