"""The models among which `train` searches for the link task."""

from manifoldnn.tasks.definitions.candidates import Candidates

_STEP_LIMIT = 480
_MIN_EPOCH_LIMIT, _MAX_EPOCH_LIMIT = 60, 200

# Masking the supervision links regularizes, and weight decay would shrink all distances.
_COMMON: dict[str, object] = {"dropout": 0.0, "weight_decay": 0.0, "patience": 20}
# A link has no direction, so the edges of a directed graph carry messages both ways.
_GCN: dict[str, object] = {"conv": "gcn", "direction": "both"}
# One linear map, then propagation without weights, as in LightGCN (He et al. 2020). On the
# sphere, each propagated sum is normalized, so distance ranks like cosine similarity.
_SMOOTHED: dict[str, object] = {
    "conv": None,
    "layers": 1,
    "smoothing": 2,
    "direction": "both",
    "geometry": "sphere",
}

_WITH_FEATURES: Candidates = {
    "gcn": _GCN | {"geometry": "lorentz"},
    "smoothed features": _SMOOTHED,
    "default": {},
    "gcn, node vectors": _GCN | {"node_vectors": True},
}
_WITHOUT_FEATURES: Candidates = {"smoothed node vectors": _SMOOTHED, "default": {}, "gcn": _GCN}


def create_candidates(*, has_features: bool, steps_per_epoch: int) -> Candidates:
    """Returns the candidates for a graph with or without node features, in order of priority."""
    epochs = min(max(_STEP_LIMIT // steps_per_epoch, _MIN_EPOCH_LIMIT), _MAX_EPOCH_LIMIT)
    candidates = _WITH_FEATURES if has_features else _WITHOUT_FEATURES
    return {name: _COMMON | {"epochs": epochs} | values for name, values in candidates.items()}
