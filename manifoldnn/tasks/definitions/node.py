"""The node task."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from manifoldnn.tasks.definitions.batch import Batch
from manifoldnn.tasks.definitions.candidates import Candidates, get_data_candidates
from manifoldnn.tasks.definitions.label_inputs import MAX_OUTPUTS, propagate_labels
from manifoldnn.tasks.definitions.network import NodeNetwork
from manifoldnn.tasks.definitions.node_or_graph import NodeOrGraphTask
from manifoldnn.tasks.definitions.splits import PARTS
from manifoldnn.tasks.metrics import Predictions
from manifoldnn.tasks.settings import Settings
from manifoldnn.tasks.training.consistency import compute_consistency_loss

# Fourier features and learned vectors make the input dense, which is too slow for wider features.
_MAX_DENSE_WIDTH = 64

_NO_HEAD: dict[str, object] = {"head": None, "dropout": 0.5}
_SMOOTHED = _NO_HEAD | {"geometry": "mixed", "direction": "both", "consistency": 1.0}
_SMOOTHED_MLP = _SMOOTHED | {"conv": None, "smoothing": 8, "lr": 0.02, "patience": 70}
_LINEAR: dict[str, object] = {"conv": None, "layers": 1, "head": None, "lr": 0.05}
_PROPAGATION = _LINEAR | {"label_inputs": True, "lr": 0.01, "weight_decay": 5e-3}
_RESIDUAL: dict[str, object] = {"norm": "batch", "residual": True, "lr": 0.02, "weight_decay": 0.0}
_CANDIDATES: Candidates = {
    "default": {},
    "regularized": {"hidden": 64, "dropout": 0.5, "input_dropout": 0.2, "weight_decay": 5e-3},
    "fourier features": {"frequencies": 8, "lr": 0.02},
    "gcn": _NO_HEAD | {"conv": "gcn", "direction": "both", "lr": 0.02},
    "mlp": {"conv": None, "hidden": 64, "dropout": 0.5, "weight_decay": 5e-3, "patience": 70},
    "label propagation": _PROPAGATION,
    "smoothed mlp": _SMOOTHED_MLP | {"input_dropout": 0.8, "weight_decay": 5e-4},
    "smoothed mlp, strong decay": _SMOOTHED_MLP | {"input_dropout": 0.8, "weight_decay": 5e-3},
    "smoothed gcn": _SMOOTHED | {"conv": "gcn", "smoothing": 2},
    "linear": _LINEAR | {"weight_decay": 5e-3},
    "smoothed linear": _LINEAR | {"smoothing": 4, "direction": "both", "geometry": "mixed"},
    "node vectors": {"node_vectors": True},
    "smoothed node vectors": _SMOOTHED | {"conv": "gcn", "smoothing": 2, "node_vectors": True},
    "degrees": {"degree_features": True, "featureless": "degree"},
    "smoothed label propagation": _PROPAGATION | {"smoothing": 4, "direction": "both", "lr": 0.02},
    "masked labels": _RESIDUAL | {
        "layers": 8, "label_inputs": "masked", "featureless": "degree", "direction": "both",
        "dropout": 0.0, "lr_decay": 0.99, "patience": 50, "epochs": 300,
    },
    "deep residual": _RESIDUAL | {
        "layers": 12, "dropout": 0.1, "lr_decay": 0.997, "patience": 150, "epochs": 800,
    },
}  # fmt: skip


class NodeTask(NodeOrGraphTask):
    """Predicts `data.y`. A split indexes nodes; unlabeled nodes only carry messages."""

    name = "node"
    network = NodeNetwork

    def batches(self, part: str) -> Iterator[Batch]:
        yield self._batches[part]

    def compute_loss(self, network: nn.Module, batch: Batch, settings: Settings) -> Tensor:
        if not settings.consistency:
            return super().compute_loss(network, batch, settings)
        return compute_consistency_loss(
            network, batch, self._all_nodes, settings.consistency, settings.balance
        )

    def get_candidates(self) -> Candidates:
        candidates = _CANDIDATES | get_data_candidates(self.graph)
        width, excluded = self.encoding.width, []
        if not width:
            excluded += ["mlp", "linear", "smoothed mlp, strong decay"]
        if not 0 < width < _MAX_DENSE_WIDTH:
            excluded += ["fourier features", "node vectors", "smoothed node vectors"]
        if width >= max(_MAX_DENSE_WIDTH, 2 * self._input_size):
            excluded.append("masked labels")  # Masking would copy the sparse features in each step.
        if len(self.target.names) > MAX_OUTPUTS:
            excluded += [name for name, values in candidates.items() if "label_inputs" in values]
        if not self._supports_consistency:
            candidates = {name: v | {"consistency": 0.0} for name, v in candidates.items()}
        if len(self.split.train) < 3 * len(self.target.names):
            # So few labels cannot validate a choice, and only smoothing can generalize from them.
            candidates = {"smoothed gcn": candidates["smoothed gcn"]} | candidates
        return {name: values for name, values in candidates.items() if name not in excluded}

    def compute_baselines(self) -> dict[str, Predictions]:
        baselines, train = super().compute_baselines(), self.split.train
        if self.is_sampled or len(self.target.names) > MAX_OUTPUTS:
            return baselines
        graph = self.full_batch.edge_index, self.full_batch.edge_weight, self.graph.num_nodes
        vectors = self.target.to_vectors(self.labels[train])
        features = propagate_labels(*graph, train, vectors, self.target, cross_fit=False)
        outputs = self.target.rescale_outputs(features[self.split.test, : vectors.size(1)])
        return baselines | {"label propagation": self._wrap_test_outputs(outputs)}

    @property
    def _supports_consistency(self) -> bool:
        return self.target.type_name == "class" and not self.is_sampled

    def _check_options(self, settings: Settings) -> None:
        if not self._supports_consistency:
            super()._check_options(settings)

    def _get_training_nodes(self) -> Tensor:
        return self.split.train

    def _get_label_items(self) -> Tensor:
        return self.split.train

    def _get_linear_features(self, items: Tensor) -> Tensor | None:
        return self.encoding(self.graph, items) if self.encoding.width else None

    def _prepare_batches(self) -> None:
        full_batch, nodes = self.full_batch.to(self.device), torch.arange(self.graph.num_nodes)
        features = self.schema.encode_items(self.graph, nodes)
        self._all_nodes = full_batch.asking(nodes, None, features)
        self._batches = {
            part: full_batch.asking(
                items := self.split[part],
                self.labels[items],
                None if features is None else features[items],
            )
            for part in PARTS
        }
