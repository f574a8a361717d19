"""Estimates of a model's work and memory. They use sizes only, so they are reproducible."""

import torch

from manifoldnn.data import Graph
from manifoldnn.kernels.device import get_memory_limit
from manifoldnn.tasks.settings import Settings

# Approximate CPU seconds for a forward, a backward and a validation pass.
LAYER_CALL_COST = 1e-3
ACTIVATION_COST = 1.2e-8
MULTIPLICATION_COST = 2.5e-10

# Weights, gradients, Adam's two moments and the best epoch's copy, in float32.
_BYTES_PER_PARAMETER = 20
# Logits, log-probabilities and their gradient.
_BYTES_PER_OUTPUT = 12


def estimate_pass_cost(
    graph: Graph, settings: Settings, input_size: float, output_count: int, step_count: int = 1
) -> float:
    """Return the approximate CPU seconds of one pass over all nodes, in `step_count` steps.

    `input_size` is the mean number of non-zero features per node.
    """
    assert settings.hidden and settings.layers
    nodes, edges, hidden = graph.num_nodes, graph.data.edge_index.size(1), settings.hidden
    edges *= (2 if settings.direction == "both" and graph.directed else 1) * bool(settings.conv)
    inputs = (input_size + hidden * bool(settings.node_vectors)) * (
        1 + 2 * (settings.frequencies or 0)
    )
    width = hidden if settings.head else output_count
    smoothing = (settings.smoothing or 0) * graph.data.edge_index.size(1) * width
    products = (nodes * (inputs + settings.layers * hidden) + settings.layers * edges) * hidden
    cost = (
        LAYER_CALL_COST * step_count * (settings.layers + 1)
        + ACTIVATION_COST * nodes * (settings.layers * hidden + inputs + output_count)
        + MULTIPLICATION_COST * (products + 4 * smoothing)
    )
    return (
        cost
        * (1.5 if settings.consistency else 1)
        * (1 if settings.geometry == "euclidean" else 1.5)
    )


def check_network_memory(
    graph: Graph, settings: Settings, outputs_per_step: int, device: torch.device
) -> None:
    """Raise `MemoryError` if the parameters or the outputs of one step cannot fit on `device`."""
    assert settings.hidden and settings.layers
    hidden, limit = settings.hidden, get_memory_limit(device)
    parameters = hidden * (graph.num_features + (settings.layers - 1) * hidden)
    requirements = {
        f"hidden={hidden} with layers={settings.layers} needs": (
            parameters * _BYTES_PER_PARAMETER,
            "Reduce hidden or layers.",
        ),
        f"The {outputs_per_step:,} outputs of one step (items x classes) need": (
            outputs_per_step * _BYTES_PER_OUTPUT,
            "Set batch_size, or target_type='regression' if the labels are measurements.",
        ),
    }
    for subject, (byte_count, remedy) in requirements.items():
        if byte_count > limit:
            raise MemoryError(
                f"{subject} at least {byte_count / 1e9:,.1f} GB, but {device} has "
                f"{limit / 1e9:,.1f} GB. {remedy}"
            )
