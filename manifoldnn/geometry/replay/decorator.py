"""Decides whether a call of a layer is replayed, and from which tape."""

import math
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from manifoldnn.geometry.fusion.fast_path import has_global_hooks
from manifoldnn.geometry.replay.module_state import ModuleState, may_run_user_code
from manifoldnn.geometry.replay.recording import Recording, Replay, record_layer
from manifoldnn.kernels.backend import can_replay_tape, is_plain_tensor
from manifoldnn.kernels.memory import round_up_to_power_of_two
from manifoldnn.sparse import Adjacency
from manifoldnn.sparse.features import get_nonzeros
from manifoldnn.sparse.recording import ReplayedGraph

# Below this many entries, a route that may have to be repeated saves nothing.
_MIN_ASSUMED_ENTRIES = 1 << 15
# Below this many, correcting some nodes costs more than replaying the tape that assumes nothing.
_MIN_CORRECTED_ENTRIES = 1 << 19
# A layer whose attributes change at every step is not recorded at every step.
_MAX_STATE_COUNT = 16

type Update = Callable[..., Any]
"""A method `update(layer, source, target, graph, *options)`, whose options are hashable. A target's
result must depend only on its own row and on those of its in-neighbors."""

type _Recordings = dict[Hashable, Recording | None]

_caches: WeakKeyDictionary[torch.nn.Module, list[tuple[ModuleState, _Recordings]]] = (
    WeakKeyDictionary()
)


def enable_replay[F: Update](update: F) -> F:
    """Mark the `Update` of a template: all that it does once its input and its graph are valid."""

    @wraps(update)
    def run_update(
        layer: Any, source: Tensor, target: Any, graph: Adjacency, *options: Hashable
    ) -> Any:
        if source is target and can_replay_tape(source) and _is_plain_graph(graph, source):
            found, nonzeros = _find_recordings(layer), get_nonzeros(source)
            if found and _is_plain_input(source, nonzeros):
                replayed = ReplayedGraph(graph, nonzeros)
                out = _LayerCall(update, layer, source, replayed, options, *found).compute_output()
                if out is not None:
                    return out
        return update(layer, source, target, graph, *options)

    return cast(F, run_update)


def _is_plain_input(x: Tensor, nonzeros: Adjacency | None) -> bool:
    if nonzeros is None:
        return is_plain_tensor(x)
    return is_plain_tensor(nonzeros.weight) and not x.requires_grad


def _is_plain_graph(graph: Adjacency, x: Tensor) -> bool:
    topology = graph.topology
    return (
        graph.fused
        and graph.edge_attr is None
        and graph.full_graph is None
        and (graph.weight is None or is_plain_tensor(graph.weight))
        and topology.device == x.device
        and topology.edge_count > 0
        and topology.size == x.shape[:-1] * 2
    )


class _LayerCall:
    """One call of a layer whose `recordings` hold. `tensors` are those of its `ModuleState`."""

    def __init__(
        self,
        update: Update,
        layer: torch.nn.Module,
        x: Tensor,
        graph: ReplayedGraph,
        options: tuple[Hashable, ...],
        recordings: _Recordings,
        tensors: list[Tensor | None],
    ) -> None:
        self._update, self._layer, self._options = update, layer, options
        self._x, self._graph, self._recordings = x, graph, recordings
        weight, is_sparse = graph.graph.weight, graph.nonzeros is not None
        self._sources = [None if is_sparse else x, weight, *tensors]
        self._signature: Any = (
            update,
            options,
            (x.dtype, x.size(1), is_sparse),
            None if weight is None else (weight.dtype, weight.shape[1:], weight.requires_grad),
            *[(t.dtype, t.shape) if is_plain_tensor(t) else type(t) for t in tensors],
        )

    def compute_output(self) -> Tensor | None:
        """Return the result of `update`, or None if that must run by itself.

        Nodes that exceed a bound get their result from `update` on their subgraph if they are few,
        and otherwise from the tape that assumes nothing.
        """
        node_count = self._graph.node_count
        min_assumed_width = _MIN_ASSUMED_ENTRIES // round_up_to_power_of_two(node_count)
        if not (replay := self._run_forward(min_assumed_width)):
            return None
        if (grades := replay.grades) is None:
            return replay.attach_backward(replay.output, self._x)
        needs_gradient = torch.is_grad_enabled() and int(grades.max()) > 1
        is_large = node_count * replay.tape.get_max_width() >= _MIN_CORRECTED_ENTRIES
        if is_large and 4 * len(nodes := grades.nonzero()[:, 0]) < node_count:
            out = replay.attach_backward(replay.output, self._x)
            with torch.set_grad_enabled(needs_gradient):
                out.index_copy_(0, nodes, self._update_subset(nodes))
            return out
        with torch.set_grad_enabled(needs_gradient):
            exact = self._run_forward(math.inf)
        if not exact or exact.grades is not None:
            return None
        return (exact if needs_gradient else replay).attach_backward(exact.output, self._x)

    def _run_forward(self, min_assumed_width: float) -> Replay | None:
        key = min_assumed_width, self._signature
        if (recording := self._recordings.get(key)) is None and key not in self._recordings:
            recording = self._recordings[key] = record_layer(
                lambda x, graph: self._update(self._layer, x, x, graph, *self._options),
                self._x,
                self._sources,
                min_assumed_width,
            )
        return recording.run_forward(self._graph, self._sources) if recording else None

    def _update_subset(self, nodes: Tensor) -> Tensor:
        subgraph, sources = self._graph.graph.extract_in_subgraph(nodes)
        x = self._x if self._x.layout is torch.strided else self._x.to_sparse_coo()
        ends = x.index_select(0, sources), x.index_select(0, nodes)
        return self._update(self._layer, *ends, subgraph, *self._options)


def _find_recordings(layer: torch.nn.Module) -> tuple[_Recordings, list[Any]] | None:
    """Return the recordings that hold for the layer's present state, and its tensors."""
    entries = _caches.setdefault(layer, [])
    for state, recordings in () if has_global_hooks() else entries:
        if (tensors := state.get_tensors()) is not None:
            return recordings, tensors
    if has_global_hooks() or may_run_user_code(layer):
        entries.clear()  # A hook may refer to the layer, which the cache would then keep alive.
    elif len(entries) < _MAX_STATE_COUNT:
        entries.append((ModuleState(layer), {}))
        return _find_recordings(layer)
    return None
