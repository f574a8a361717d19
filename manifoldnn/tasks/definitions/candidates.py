"""Combines a task's candidates with the settings that the user has set."""

from collections.abc import Iterator, Mapping

from manifoldnn.data import Graph
from manifoldnn.tasks.settings import Settings

type Candidates = dict[str, dict[str, object]]
"""The values of each candidate model by its name, in descending order of priority."""

# A candidate is excluded if the user sets one of these fields to a different value.
_ARCHITECTURE_FIELDS = frozenset({
    "conv", "layers", "smoothing", "direction", "featureless", "node_vectors", "degree_features",
    "label_inputs",
})  # fmt: skip


def get_data_candidates(graph: Graph) -> Candidates:
    """Return the candidates that need directed edges or edge features, if `graph` has them."""
    candidates: Candidates = {}
    if graph.directed:
        candidates["reversed edges"] = {"direction": "reverse"}
        candidates["both directions"] = {"direction": "both"}
    if graph.num_edge_features:
        candidates["gated by edge features"] = {"conv": "gated"}
    return candidates


def has_explicit_conv(settings: Settings) -> bool:
    """Return whether `conv`, `conv_options` or `preset` is set, which fixes the architecture."""
    return bool(settings.preset or settings.conv_options) or settings.conv != "auto"


def merge_candidates(candidates: Candidates, settings: Settings) -> Iterator[tuple[str, Settings]]:
    """Yield the complete settings of each candidate that does not contradict `settings`."""
    for name, values in candidates.items():
        if _is_compatible(values, settings):
            yield name, settings.filled(**values)


def create_fallback(candidates: Candidates, settings: Settings) -> Settings:
    """Complete `settings` from the first candidate, without that candidate's architecture."""
    first = next(iter(candidates.values()))
    tuning = {key: value for key, value in first.items() if key not in _ARCHITECTURE_FIELDS}
    return settings.filled(**tuning)


def _is_compatible(values: Mapping[str, object], settings: Settings) -> bool:
    architecture = _ARCHITECTURE_FIELDS & values.keys()
    if has_explicit_conv(settings) and architecture:
        return False
    # featureless="degree" requests an inductive model, which also applies to new nodes.
    is_transductive = values.get("node_vectors") or values.get("label_inputs")
    if settings.featureless == "degree" and is_transductive:
        return False
    return all(
        settings.is_default(name) or getattr(settings, name) == values[name]
        for name in architecture | (values.keys() & {"frequencies"})
    )
