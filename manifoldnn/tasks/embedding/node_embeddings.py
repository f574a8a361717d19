"""A point per node, with the node ids: queries, tables and files."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from manifoldnn.data import DataError
from manifoldnn.geometry import Geometry
from manifoldnn.serialization import from_json, to_json
from manifoldnn.tasks.model import Model
from manifoldnn.tasks.resolvers import Source
from manifoldnn.tasks.storage.atomic_write import PathLike
from manifoldnn.tasks.storage.model_file import (
    ModelFile,
    ModelFileError,
    load_weights,
    read_model_file,
    write_model_file,
)
from manifoldnn.tasks.storage.tables import is_table_path, write_table
from manifoldnn.tasks.top_k import find_top_k

type NodeIds = str | int | Iterable[str | int] | Tensor

_FILE_FORMAT = "manifoldnn embeddings"
_GEOMETRY_PREFIX = "geometry."


@dataclass(eq=False, repr=False)
class NodeEmbeddings:
    """A point per node. `embed_graph` returns one.

    Attributes:
        ids: The distinct node ids, as a NumPy array of `str`.
        points: `[len(ids), columns]` points of `geometry`.
        geometry: Their geometry, with the learned curvatures.
        scores: The metrics that `embed_graph` measured, by name.
        edge_index: The `[2, E]` edges, for plots. In a hierarchy they lead from child to parent.
        objective: `"hierarchy"` or `"distance"`; None for points from another source.
    """

    ids: np.ndarray
    points: Tensor
    geometry: Geometry
    scores: dict[str, float] = field(default_factory=dict)
    edge_index: Tensor | None = None
    objective: str | None = None

    def __post_init__(self) -> None:
        self.ids = _convert_ids(self.ids)
        if self.points.dim() != 2 or len(self.points) != len(self.ids):
            raise ValueError(
                f"points must have one row for each of the {len(self.ids)} ids, but has shape "
                f"{list(self.points.shape)}."
            )
        self._id_index = pd.Index(self.ids, dtype=object)
        if not self._id_index.is_unique:
            duplicate = self.ids[self._id_index.duplicated().argmax()]
            raise ValueError(f"ids must be distinct, but {duplicate!r} is repeated.")

    @classmethod
    def from_model(
        cls, model: Model, data: Source, *, batch_size: int | None = None
    ) -> NodeEmbeddings:
        """Return the result of `model.embed` with its ids: graph indices in the graph task."""
        graph = model.read_graph(data)
        points = model.embed(graph, batch_size=batch_size).cpu()
        geometry = copy.deepcopy(model.geometry).cpu().requires_grad_(False)
        if model.schema.task == "graph":
            return cls(np.arange(len(points)), points, geometry)
        return cls(graph.unique_ids, points, geometry, edge_index=graph.data.edge_index.cpu())

    def find_nearest(self, ids: NodeIds, top: int = 10) -> pd.DataFrame:
        """Find the exact nearest neighbors, in memory that does not grow with the node count.

        Args:
            ids: One id or several, compared as text.
            top: The number of neighbors of each. A node is not its own neighbor.

        Returns:
            The columns `id`, `neighbor` and `distance`, in the order of `ids`, nearest first.

        Raises:
            DataError: If an id is unknown.
        """
        queries = _convert_ids(ids)
        nodes = torch.from_numpy(self._id_index.get_indexer(queries)).long()
        if (nodes < 0).any():
            raise DataError(
                f"{queries[int(nodes.argmin())]!r} is not one of the {len(self.ids):,} embedded "
                f"ids, such as {self.ids[0]!r}."
            )

        def score_block(rows: slice, columns: slice) -> Tensor:
            distances = self.geometry.pair_dist(self.points[nodes[rows]], self.points[columns])
            is_query = nodes[rows, None] == torch.arange(columns.start, columns.stop)
            return distances.neg().masked_fill_(is_query.to(distances.device), -torch.inf)

        (rows, neighbors), scores = find_top_k(score_block, len(nodes), len(self.ids), top)
        return pd.DataFrame(
            {
                "id": self.ids[nodes[rows].numpy()],
                "neighbor": self.ids[neighbors.numpy()],
                "distance": scores.neg().numpy(),
            }
        )

    def to_frame(self) -> pd.DataFrame:
        """Return a table with the column `id`, and the columns `x0`, `x1`, ... of `points`."""
        frame = pd.DataFrame(self.points.numpy(force=True)).add_prefix("x")
        frame.insert(0, "id", self.ids)
        return frame

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one file atomically.

        A name that ends in `.csv` or `.parquet` exports `to_frame()`. Any other name gives a
        safetensors file with all attributes, which `load` reads.

        Raises:
            FileExistsError: If `path` exists and `overwrite` is false.
        """
        if is_table_path(path):
            write_table(self.to_frame(), path, overwrite)
            return
        tensors = self.geometry.state_dict(prefix=_GEOMETRY_PREFIX) | {"points": self.points}
        if self.edge_index is not None:
            tensors["edge_index"] = self.edge_index
        description = {
            "geometry": to_json(self.geometry),
            "scores": self.scores,
            "objective": self.objective,
        }
        content = ModelFile(tensors, description, self.ids.tolist())
        write_model_file(path, content, overwrite=overwrite, file_format=_FILE_FORMAT)

    @classmethod
    def load(cls, path: PathLike) -> NodeEmbeddings:
        """Read a safetensors file that `save` wrote. Nothing in it is unpickled or imported.

        Raises:
            ModelFileError: If the file is damaged or of another format, or if its geometry is
                not registered.
        """
        if is_table_path(path):
            raise ModelFileError(
                f"{path} is an exported table, which does not store the geometry. Save the "
                "embeddings under a name with another suffix, such as .safetensors."
            )
        tensors, description, ids = read_model_file(path, _FILE_FORMAT)
        try:
            points, edge_index = tensors.pop("points"), tensors.pop("edge_index", None)
            geometry = from_json(description["geometry"])
            geometry = geometry.double() if points.dtype == torch.float64 else geometry
            weights = {key.removeprefix(_GEOMETRY_PREFIX): value for key, value in tensors.items()}
            load_weights(geometry, weights)
            scores, objective = description["scores"], description["objective"]
            geometry.requires_grad_(False)
            return cls(np.array(ids, object), points, geometry, scores, edge_index, objective)
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise ModelFileError(f"Cannot load the embeddings in {path}: {error}") from error

    def __repr__(self) -> str:
        return (
            f"NodeEmbeddings(nodes={len(self.ids)}, geometry={self.geometry}, scores={self.scores})"
        )


def _convert_ids(ids: NodeIds) -> np.ndarray:
    """Return one id or several as an array of `str`."""
    ids = ids.tolist() if isinstance(ids, Tensor) else ids
    ids = ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    return np.fromiter(map(str, ids), object)
