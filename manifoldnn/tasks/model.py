"""A trained model: predictions, embeddings, saving and loading."""

from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import Batch as GraphSet

from manifoldnn.data import DataError, Graph, ReadOptions, load
from manifoldnn.geometry import Geometry
from manifoldnn.kernels.device import fork_rng_with_seed, get_device
from manifoldnn.tasks import prediction
from manifoldnn.tasks.definitions.batch import Batch
from manifoldnn.tasks.definitions.network import Network, PairNetwork
from manifoldnn.tasks.definitions.schema import Schema
from manifoldnn.tasks.definitions.splits import Split
from manifoldnn.tasks.links.network import LinkNetwork
from manifoldnn.tasks.links.suggestions import predict_links
from manifoldnn.tasks.minibatch.batch import SampledBatch, find_full_batch_requirement
from manifoldnn.tasks.minibatch.memory_limit import check_table_size, should_split_inference
from manifoldnn.tasks.model_summary import format_html, get_geometry_parameters
from manifoldnn.tasks.resolvers import TASKS, Source, resolve_device
from manifoldnn.tasks.settings import Settings
from manifoldnn.tasks.storage.atomic_write import PathLike
from manifoldnn.tasks.storage.model_file import (
    ModelFile,
    ModelFileError,
    load_weights,
    read_model_file,
    to_byte_tensor,
    write_model_file,
)
from manifoldnn.tasks.storage.saved_split import SavedSplit
from manifoldnn.tasks.training.state import History

_SPLIT_KEY = "__split__"
_SCHEMA_PREFIX = "__schema__/"


class Evaluation(TypedDict, total=False):
    """The keys of `Model.evaluation`. A model of format 1, or an unfinished one, has none."""

    metric: str
    test_size: int
    interval: list[float] | None
    confidence: float
    baselines: dict[str, float]
    beats_baselines: bool | None
    positive_class: str | None
    warnings: list[str]


@dataclass(eq=False, repr=False)
class Model:
    """A trained network, with the schema and options to read a new graph. `train` returns one.

    Attributes:
        network: The torch module; `network.gnn` is its `GNN`.
        settings: The complete settings that it was trained with.
        schema: Its task, class names and feature encoding.
        history: Its learning curves.
        scores: Under `"val"` and `"test"`, each metric of the kept weights.
        split: The indices of the training, validation and test items; None in a loaded model.
        evaluation: The size of the test set, the confidence interval of the test score, and the
            scores of the baselines.
        search: The candidates that `train` tried, and the reason for selecting this one.
        read_options: How the training data was read. Files are read the same way by default.
        saved_split: The form of `split` that is saved, from which `predict` labels its rows.
    """

    network: Network
    settings: Settings
    schema: Schema
    history: History
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    split: Split | None = None
    evaluation: Evaluation = field(default_factory=lambda: Evaluation())
    search: dict[str, Any] = field(default_factory=dict)
    read_options: ReadOptions = field(default_factory=ReadOptions)
    saved_split: SavedSplit | None = None

    @property
    def geometry(self) -> Geometry:
        """The geometry of the points that `embed` returns."""
        return self.network.geometry

    @property
    def curvatures(self) -> dict[str, float]:
        """The curvature or other learned scalars of each geometry, by module path."""
        return get_geometry_parameters(self.network)

    def read_graph(self, data: Source, **options: object) -> Graph:
        """Loads `data` as the training data was loaded. `options` of `load` take precedence.

        Raises:
            DataError: If the graph's direction or weights do not match the model's.
        """
        schema, task = self.schema, TASKS[self.schema.task]
        defaults = replace(self.read_options, directed=schema.directed)
        graph = load(data, defaults=defaults, **options)
        if task.takes_graph_set and not isinstance(graph.data, GraphSet):
            graph = replace(graph, data=GraphSet.from_data_list([graph.data]))
        task.check_kind(graph)
        if graph.directed != schema.directed:
            raise DataError(
                f"The model was trained with directed={schema.directed}, but {graph.name} was "
                f"read with directed={graph.directed}. Load it with directed={schema.directed}."
            )
        if schema.weighted and graph.data.get("edge_weight") is None:
            raise DataError(
                f"The model was trained with edge weights, but {graph.name} has none. Name their "
                "column with --weight (data.edge_weight in PyG)."
            )
        return graph

    @torch.no_grad()
    def embed(self, data: Source, *, batch_size: int | None = None) -> Tensor:
        """Returns a point of `geometry` per node, or per graph in the graph task.

        After layer-wise inference, which `predict` describes, the points are on the CPU.
        """
        batch = self._create_batch(self.read_graph(data), batch_size)
        return prediction.check_finite(batch.points(self.network))

    @torch.no_grad()
    def predict(
        self,
        data: Source,
        pairs: prediction.Pairs | None = None,
        *,
        top: int = 10,
        batch_size: int | None = None,
    ) -> pd.DataFrame:
        """Predicts on a graph, which may have new nodes and needs no labels.

        Every edge of `data` carries messages, so take a model's score from `scores`.

        Args:
            data: A graph with the features of the training data.
            pairs: For the link and edge tasks, the pairs to score: pairs of ids, a tensor of
                node indices `(2, P)`, or a `Graph` whose edges they are. By default the edge
                task scores the graph's edges, and the link task suggests new ones.
            top: The number of links to suggest per node; per source in a bipartite graph.
            batch_size: Run layer-wise inference on blocks of at most this many nodes, with the
                same result. It is also used, with blocks limited by memory, if the model was
                trained with a `batch_size` or the graph is large for the device.

        Returns:
            One row per item: `id`, `graph`, or `source` and `target`. Then `probability` for
            links; otherwise `predicted` and, except in regression, `p_<class>` for each class.
            Then `label` if `data` has labels, and `split` if it is the training graph.
        """
        graph, task = self.read_graph(data), self.schema.task
        if pairs is not None and task not in ("link", "edge"):
            raise ValueError(f"A model of the {task} task cannot score pairs.")
        indices = None if pairs is None else prediction.resolve_pairs(graph, pairs)
        batch = self._create_batch(graph, batch_size)
        if task == "link":
            return pd.DataFrame(self._predict_links(graph, batch, indices, top))
        if task == "edge":
            return pd.DataFrame(self._predict_edges(graph, batch, indices))
        return pd.DataFrame(self._predict_nodes_or_graphs(graph, batch))

    def get_part_codes(self, graph: Graph) -> np.ndarray | None:
        """Returns 0 (train), 1 (val), 2 (test) or -1 per node, graph or `edge_index` column.

        The result is None unless `graph` has the ids and the edges of the training graph.
        """
        return self.saved_split.get_part_codes(graph) if self.saved_split else None

    def to_json(self) -> dict[str, object]:
        """Describes the model, without its weights, encoding or ids, in plain values."""
        return {
            "task": self.schema.task,
            "target_type": self.schema.target_type,
            "classes": self.schema.classes,
            "directed": self.schema.directed,
            "weighted": self.schema.weighted,
            "read_options": self.read_options.to_json(),
            "settings": self.settings.to_json(),
            "curvatures": self.curvatures,
            "scores": self.scores,
            "evaluation": self.evaluation,
            "search": self.search,
            "history": self.history.to_json(),
        }

    def to_model_file(self) -> ModelFile:
        """Returns the content of the file that `save` writes."""
        tensors = dict(self.network.state_dict())
        tensors |= {_SCHEMA_PREFIX + key: value for key, value in self.schema.to_tensors().items()}
        description = self.schema.to_json() | self.to_json() | {"structure_digest": None}
        if self.saved_split:
            tensors[_SPLIT_KEY] = to_byte_tensor(self.saved_split.compressed_codes)
            description["structure_digest"] = self.saved_split.structure_digest
        return ModelFile(tensors, description, self.schema.ids)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Writes one safetensors file, atomically.

        Raises:
            FileExistsError: If `path` exists and `overwrite` is false.
            ValueError: If the class of a custom geometry or template is not registered.
        """
        write_model_file(path, self.to_model_file(), overwrite=overwrite)

    @classmethod
    def load(cls, path: PathLike, *, device: torch.device | str = "cpu") -> Model:
        """Reads a file that `save` wrote. Nothing in it is unpickled, imported or run.

        Raises:
            ModelFileError: If the file is truncated, damaged or of another format, or names a
                geometry or template that is not registered.
        """
        device = resolve_device(device)
        content = read_model_file(path)
        try:
            model = cls._from_model_file(content)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise ModelFileError(f"Cannot build the model in {path}: {error}") from error
        model.network.to(device).eval()
        return model

    def __repr__(self) -> str:
        return f"Model(task={self.schema.task!r}, geometry={self.geometry}, scores={self.scores})"

    def _repr_html_(self) -> str:
        return format_html(self)

    @classmethod
    def _from_model_file(cls, content: ModelFile) -> Model:
        weights, description, ids = content
        schema_keys = [key for key in weights if key.startswith(_SCHEMA_PREFIX)]
        tensors = {key.removeprefix(_SCHEMA_PREFIX): weights.pop(key) for key in schema_keys}
        saved_split = None
        if digest := description["structure_digest"]:
            saved_split = SavedSplit(digest, weights.pop(_SPLIT_KEY).numpy().tobytes())
        settings = Settings.from_json(description["settings"])
        schema = Schema.from_json(description, ids, tensors)
        with fork_rng_with_seed(0, torch.device("cpu")):
            network = TASKS[schema.task].network(settings, schema)
        load_weights(network, weights)
        return cls(
            network,
            settings,
            schema,
            History(**description["history"]),
            description["scores"],
            evaluation=description["evaluation"],
            search=description["search"],
            read_options=ReadOptions.from_json(description["read_options"]),
            saved_split=saved_split,
        )

    def _create_batch(self, graph: Graph, batch_size: int | None) -> Batch:
        device, is_graph_set = get_device(self.network), TASKS[self.schema.task].takes_graph_set
        items = graph.data.batch if is_graph_set else torch.arange(graph.num_nodes)
        self.network.eval()
        requirement = (
            "The graph task" if is_graph_set else find_full_batch_requirement(self.network)
        )
        if batch_size is not None:
            self.settings.replace(batch_size=batch_size)  # Validates the value.
            if requirement:
                raise ValueError(f"{requirement} requires full-batch inference. Omit batch_size.")
        elif requirement or not should_split_inference(graph, self.settings, device):
            return self.schema.encode_inputs(graph).to(device).asking(items)
        return (
            SampledBatch.from_graph(self.schema, graph, None, batch_size).to(device).asking(items)
        )

    def _predict_nodes_or_graphs(self, graph: Graph, batch: Batch) -> prediction.Columns:
        is_graph_set = TASKS[self.schema.task].takes_graph_set
        rows = np.arange(graph.num_graphs if is_graph_set else graph.num_nodes)
        check_table_size(len(rows), len(self.schema.classes))
        item_features = self.schema.encode_items(graph, None if is_graph_set else batch.items)
        if item_features is not None:
            batch = batch.asking(batch.items, None, item_features)
        return (
            ({"graph": rows} if is_graph_set else {"id": graph.ids})
            | self._get_prediction_columns(batch.logits(self.network))
            | prediction.get_label_columns(graph, rows, self.schema.target_type, edges=False)
            | prediction.get_split_column(self.get_part_codes(graph), rows)
        )

    def _predict_edges(
        self, graph: Graph, batch: Batch, pairs: Tensor | None
    ) -> prediction.Columns:
        if pairs is None:
            rows = prediction.select_edges(graph)
            pairs = graph.data.edge_index.cpu()[:, rows]
        else:
            rows = prediction.find_edges(graph, pairs, symmetric=False)
        check_table_size(len(rows), len(self.schema.classes))
        assert isinstance(self.network, PairNetwork)
        logits = batch.decode(self.network, batch.points(self.network), pairs)
        logits = self.network.adjust_logits(logits, self.schema.encode_items(graph, pairs))
        return (
            prediction.get_pair_columns(graph, pairs)
            | self._get_prediction_columns(logits)
            | prediction.get_label_columns(graph, rows, self.schema.target_type, edges=True)
            | self._get_pair_split_column(graph, pairs, symmetric=not graph.directed)
        )

    def _predict_links(
        self, graph: Graph, batch: Batch, pairs: Tensor | None, top: int
    ) -> prediction.Columns:
        assert isinstance(self.network, LinkNetwork)
        scored_pairs, probability = predict_links(self.network, batch, graph, pairs, top)
        columns = prediction.get_pair_columns(graph, scored_pairs)
        columns["probability"] = prediction.check_finite(probability[:, None]).numpy()[:, 0]
        if pairs is None:
            return columns
        is_link = prediction.find_edges(graph, pairs, symmetric=True) >= 0
        columns["label"] = is_link.astype(np.int64)
        return columns | self._get_pair_split_column(graph, pairs, symmetric=True)

    def _get_prediction_columns(self, logits: Tensor) -> prediction.Columns:
        values = self.schema.decode_outputs(prediction.check_finite(logits.cpu())).numpy()
        return prediction.get_prediction_columns(
            values, self.schema.classes, self.schema.target_type
        )

    def _get_pair_split_column(
        self, graph: Graph, pairs: Tensor, *, symmetric: bool
    ) -> prediction.Columns:
        if (part_codes := self.get_part_codes(graph)) is None:
            return {}
        rows = prediction.find_edges(graph, pairs, symmetric=symmetric, mask=part_codes >= 0)
        return prediction.get_split_column(part_codes, rows)
