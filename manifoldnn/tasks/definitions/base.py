"""The interface between a graph and the training loop."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch as GraphSet

from manifoldnn.data import DataError, Encoding, Graph
from manifoldnn.tasks.definitions.batch import Batch
from manifoldnn.tasks.definitions.candidates import Candidates, create_fallback, merge_candidates
from manifoldnn.tasks.definitions.cost import check_network_memory, estimate_pass_cost
from manifoldnn.tasks.definitions.network import Network
from manifoldnn.tasks.definitions.schema import Schema, compute_checksums
from manifoldnn.tasks.definitions.splits import Split, hold_out_validation
from manifoldnn.tasks.definitions.targets import TARGETS
from manifoldnn.tasks.metrics import Predictions
from manifoldnn.tasks.minibatch.batch import SampledBatch, validate_sampling_settings
from manifoldnn.tasks.minibatch.memory_limit import check_memory_limit
from manifoldnn.tasks.settings import SPLIT_FIELDS, Settings
from manifoldnn.tasks.training.distributed import SINGLE_PROCESS, ProcessGroup
from manifoldnn.tasks.training.evaluation import evaluate

_INPUT_FIELDS = (
    "direction", "featureless", "node_vectors", "degree_features", "label_inputs",
    "use_edge_features",
)  # fmt: skip
_MAX_BASELINE_ROWS = 20_000
_MAX_BASELINE_CELLS = 20_000_000


class Task(ABC):
    """One split of one graph, as batches. Many models can train on the same task.

    Args:
        graph: The data.
        settings: The split, the metric, the batch size and the inputs.
        split: The split to use instead of the one that the settings describe.
        device: The device of the batches.

    Attributes:
        split: The items of each part.
        labels: The label of every item that a split can index.
        target: The target type, with the statistics of the training labels.
        schema: The inputs and outputs, fitted on the training part.
        full_batch: The encoded graph on the CPU, without the held-out edges and without items.
        geometries: The geometries that the finalists of a search try.
        default_fractions: The default sizes of the validation and test sets.
        is_sampled: Whether `batch_size` has enabled neighbor sampling.
    """

    name: ClassVar[str]
    network: ClassVar[type[Network]]
    default_fractions: ClassVar[tuple[float, float]] = (0.15, 0.15)
    takes_graph_set: ClassVar[bool] = False
    geometries: ClassVar[tuple[str, ...]] = ("euclidean", "mixed", "lorentz")

    def __init__(
        self,
        graph: Graph,
        settings: Settings,
        split: Split | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.check_kind(graph)
        self.graph, self.settings, self.device = graph, settings, torch.device(device)
        self.is_sampled = self._uses_sampling(settings)
        self.labels, names = self._load_labels()
        target_class = TARGETS[self._get_target_type()]
        self.strata = target_class.get_strata(self.labels)
        self.split = split or self._create_split()
        items = self.split.all()
        if items.max() >= len(self.labels) or (self.strata[items] < 0).any():
            raise ValueError("The split contains items that are unlabeled, or not in the graph.")
        self.target = target_class.fit(
            names, self.labels[self.split.train], settings.positive_class
        )
        self.check_model(graph, settings.filled(), self.device)
        self.encoding = Encoding.fit(graph, self._get_training_nodes())
        self._inputs: dict[tuple[object, ...], tuple[Schema, Batch]] = {}
        self._set_inputs(next(iter(self.resolve_candidates(settings).values())))

    @classmethod
    def check_kind(cls, graph: Graph) -> None:
        """Raise `DataError` if `graph` is one graph where a set is needed, or the reverse."""
        if isinstance(graph.data, GraphSet) != cls.takes_graph_set:
            kinds = ("a set of graphs", "one graph")
            expected, actual = kinds if cls.takes_graph_set else reversed(kinds)
            raise DataError(f"The {cls.name} task needs {expected}, but {graph.name} is {actual}.")

    def check_model(self, graph: Graph, settings: Settings, device: torch.device) -> None:
        """Raise `ValueError` or `MemoryError` if such a model cannot train on this task."""
        settings = settings.filled()
        if settings.metric not in (None, *self.metrics):
            raise ValueError(
                f"The {self.name} task's metrics are {', '.join(self.metrics)}, but "
                f"metric={settings.metric!r}."
            )
        self._check_options(settings)
        check_network_memory(graph, settings, self._count_outputs_per_step(settings), device)
        if self.is_sampled:
            validate_sampling_settings(settings)
        elif not self.takes_graph_set:
            check_memory_limit(graph, settings, device)

    @abstractmethod
    def batches(self, part: str) -> Iterator[Batch]:
        """Yield one epoch of `"train"`, `"val"` or `"test"`; the last two in a fixed order."""

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of the metrics that may apply."""
        return self.target.metrics

    @property
    def metric(self) -> str:
        """The metric that selects epochs and models. It depends on no held-out label."""
        return self.settings.metric or self.target.default_metric

    def get_learning_rate(self, settings: Settings, epoch: int) -> float:
        """Return the learning rate of the complete `settings` in an epoch, counted from 0."""
        assert settings.lr is not None and settings.lr_decay is not None
        return settings.lr * settings.lr_decay**epoch

    def compute_loss(self, network: nn.Module, batch: Batch, settings: Settings) -> Tensor:
        """Return the mean loss of one training batch."""
        assert batch.target is not None
        outputs = batch.logits(network)
        return self.target.compute_loss(outputs, batch.target.to(outputs.device))

    def evaluate(
        self, network: nn.Module, part: str, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> Predictions:
        """Return the predictions of `network` on `"val"` or `"test"`."""
        predictions = evaluate(network, self.batches(part), process_group)
        if predictions.query_scores:
            return predictions
        return self.target.wrap_outputs(predictions.target, predictions.logits)

    def score_validation(
        self, network: nn.Module, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> tuple[float, float]:
        """Return the validation score and the validation loss."""
        predictions = self.evaluate(network, "val", process_group)
        if predictions.query_scores:
            return predictions.score(self.metric), float(predictions.query_scores["loss"].mean())
        outputs, labels = map(torch.from_numpy, (predictions.logits, predictions.target))
        return predictions.score(self.metric), self.target.compute_loss(outputs, labels).item()

    def heuristics(self) -> dict[str, Predictions]:
        """Return the test predictions of the baselines that need no training."""
        mean = self.target.get_mean_vector().expand(len(self.split.test), -1)
        outputs = self.target.rescale_outputs(self.target.from_vectors(mean))
        return {self.target.baseline_name: self._wrap_test_outputs(outputs)}

    def compute_baselines(self) -> dict[str, Predictions]:
        """Return the test predictions of all simple baselines, for `Model.evaluation`."""
        baselines, train = self.heuristics(), self.split.train
        train = train[torch.randperm(len(train), generator=torch.Generator().manual_seed(0))]
        first_row = self._get_linear_features(train[:1])
        if first_row is None:
            return baselines
        # A sample of the training items keeps the fit far cheaper than the network.
        row_count = _MAX_BASELINE_CELLS // (first_row.size(1) * len(self.target.names))
        train = train[: max(100, min(row_count, _MAX_BASELINE_ROWS))]
        features = self._get_linear_features(torch.cat([train, self.split.test]))
        assert features is not None
        features, queries = features.tensor_split([len(train)])
        outputs = self.target.predict_linear(features, self.labels[train], queries)
        return baselines | {"linear model": self._wrap_test_outputs(outputs)}

    def get_candidates(self) -> Candidates:
        """Return the models to search among. Their values apply to unset fields only."""
        return {"default": {}}

    def resolve_candidates(self, settings: Settings) -> dict[str, Settings]:
        """Return the distinct complete settings that are valid for this task, by priority."""
        candidates = self.get_candidates()
        for name, values in candidates.items():
            if self._learns_vectors(settings.filled(**values)):
                # The gradient of one node's vector is so small that weight decay would erase it.
                candidates[name] = values | {"weight_decay": 0.0}
        resolved: dict[str, Settings] = {}
        for name, candidate in merge_candidates(candidates, settings):
            try:
                self.check_model(self.graph, candidate, self.device)
            except ValueError, MemoryError:
                continue
            if candidate not in resolved.values():
                resolved[name] = candidate
        return resolved or {"default": create_fallback(candidates, settings)}

    def estimate_epoch_cost(self, settings: Settings) -> float:
        """Return the work of one epoch in units of about one CPU second, from sizes alone."""
        return estimate_pass_cost(self.graph, settings, self._input_size, len(self.target.names))

    def with_settings(self, settings: Settings) -> Self:
        """Return a task with this split, and the inputs and metric of the complete `settings`.

        Raises:
            ValueError: If `settings` describes another split, or a model that cannot train here.
        """
        current = self.settings
        for name in (*SPLIT_FIELDS, "positive_class"):
            if not settings.is_default(name) and getattr(settings, name) != getattr(current, name):
                raise ValueError(
                    f"settings has {name}={getattr(settings, name)!r}, but the task was built "
                    f"with {name}={getattr(current, name)!r}. Create a new task."
                )
        fixed_fields = (*SPLIT_FIELDS, "positive_class", "batch_size", "seed")
        settings = settings.replace(
            **{name: getattr(current, name) for name in fixed_fields},
            metric=settings.metric or current.metric,
        )
        if settings == current:
            return self
        self.check_model(self.graph, settings, self.device)
        task = copy.copy(self)
        task._set_inputs(settings)
        return task

    def hold_out_validation(self, fraction: float) -> Self:
        """Return a task whose validation set is a `fraction` of this task's training items."""
        seed, groups = self.settings.seed, self._get_item_groups()
        split = hold_out_validation(self.split, self.strata, fraction, seed, groups)
        return type(self)(self.graph, self.settings, split, self.device)

    @abstractmethod
    def _load_labels(self) -> tuple[Tensor, list[str]]:
        """Return the label of every item that a split can index, and the names of the outputs."""

    @abstractmethod
    def _create_split(self) -> Split:
        """Return the split that the settings describe."""

    @abstractmethod
    def _get_training_nodes(self) -> Tensor:
        """Return the nodes on which feature scaling may be fitted."""

    @abstractmethod
    def _prepare_batches(self) -> None:
        """Precompute the state of `batches`, from `schema`, `full_batch` and `settings`."""

    def _get_message_mask(self) -> Tensor | None:
        """Return a mask of the edges that may carry messages, or `None` for all."""
        return None

    def _get_target_type(self) -> str:
        return "class"

    def _uses_sampling(self, settings: Settings) -> bool:
        return bool(settings.batch_size)

    def _learns_vectors(self, settings: Settings) -> bool:
        if self.encoding.width:
            return bool(settings.node_vectors)
        return settings.featureless != "degree"

    def _get_item_groups(self) -> Tensor | None:
        """Return a key per item, if items with equal keys must stay in one part of a split."""
        return None

    def _get_label_items(self) -> Tensor:
        """Return the training nodes `(T,)` or edges `(2, T)` whose labels become inputs."""
        raise ValueError(f"label_inputs needs the node or edge task, not the {self.name} task.")

    def _get_linear_features(self, items: Tensor) -> Tensor | None:
        """Return the inputs `(B, D)` of the linear baseline, if the task has one."""
        return None

    def _count_outputs_per_step(self, settings: Settings) -> int:
        return (settings.batch_size or len(self.split.train)) * len(self.target.names)

    def _check_options(self, settings: Settings) -> None:
        if settings.consistency:
            raise ValueError(
                f"consistency={settings.consistency} classifies every node at each step, so it "
                "needs the node task, class labels and no batch_size."
            )

    def _require_labels(self, key: str, names: list[str]) -> tuple[Tensor, list[str]]:
        labels = self.graph.data.get(key)
        if labels is None or len(names) < (2 if labels.dim() == 1 else 1):
            raise DataError(
                f"The {self.name} task needs {self.name} labels of at least two classes, but "
                f"{self.graph.name} has {len(names) or 'none'}. Name their column with --label "
                f"(data.{key} in PyG), or choose another task."
            )
        return labels.cpu(), names

    def _wrap_test_outputs(self, outputs: Tensor) -> Predictions:
        return self.target.wrap_outputs(self.labels[self.split.test].numpy(), outputs.numpy())

    @cached_property
    def _input_size(self) -> float:
        """The mean number of non-zero encoded features per node."""
        rows = self.encoding(self.graph, torch.arange(min(self.graph.num_nodes, 256)))
        return int(rows.count_nonzero()) / len(rows)

    def _set_inputs(self, settings: Settings) -> None:
        self.settings = settings
        key = tuple(getattr(settings, name) for name in _INPUT_FIELDS)
        if key not in self._inputs:
            edge_mask = self._get_message_mask()
            schema = self._create_schema(settings, edge_mask)
            if self.is_sampled:
                self._inputs[key] = schema, SampledBatch.from_graph(schema, self.graph, edge_mask)
            else:
                self._inputs[key] = schema, schema.encode_inputs(self.graph, edge_mask)
        self.schema, self.full_batch = self._inputs[key]
        self._prepare_batches()

    def _create_schema(self, settings: Settings, edge_mask: Tensor | None) -> Schema:
        graph, has_vectors, tensors = self.graph, self._learns_vectors(settings), {}
        if settings.label_inputs:
            tensors["label_items"] = self._get_label_items().contiguous()
            tensors["label_vectors"] = self.target.to_vectors(self.labels[self.split.train])
        ids = graph.unique_ids.tolist() if has_vectors or tensors else None
        if ids and self.encoding.width and ids[-1] == str(len(ids) - 1):
            tensors["checksums"] = compute_checksums(self.encoding, graph)
        edge_encoding = None
        if settings.use_edge_features and graph.num_edge_features:
            edge_encoding = Encoding.fit_edges(graph, self._get_training_edges(edge_mask))
        return Schema(
            self.name,
            self.target,
            self.encoding,
            ids,
            graph.directed,
            graph.data.get("edge_weight") is not None,
            edge_encoding,
            direction=settings.direction if graph.directed else "forward",
            node_vectors=has_vectors,
            degree_features=settings.degree_features or not (self.encoding.width or has_vectors),
            masked_labels=settings.label_inputs == "masked",
            tensors=tensors,
            bipartite=graph.bipartite,
        )

    def _get_training_edges(self, edge_mask: Tensor | None) -> Tensor | None:
        """Return a mask of the edges on which the scaling of edge features may be fitted."""
        return edge_mask
