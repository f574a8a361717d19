"""The modules that map a `Batch` to outputs, for nodes, pairs and graphs.

Saved keys mirror these module trees, so attribute names are part of the file format.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from manifoldnn.geometry import Euclidean, Geometry, Product
from manifoldnn.models import GNN, PRESETS
from manifoldnn.nn import APPNP, Embedding, Pool
from manifoldnn.registry import CONVS, GEOMETRIES
from manifoldnn.tasks.definitions.batch import Batch
from manifoldnn.tasks.definitions.label_inputs import NODE_BLOCK_COUNT, get_count_width, mask_labels
from manifoldnn.tasks.definitions.schema import Schema
from manifoldnn.tasks.settings import Settings

_ITEM_HEAD_WIDTH = 64


class Network(nn.Module):
    """A `GNN` with its input and output stages. Subclasses add `forward`.

    Args:
        settings: The architecture.
        schema: The inputs and the outputs.
        classify: Whether the `GNN` ends in a head with one column per output.

    Attributes:
        gnn: The `GNN`.
        table: The learned vector of each node, if any.
        item_head: The module that maps `Batch.item_features` to a term of the outputs, if any.
        reads_edge_attr: Whether the layers take `Batch.edge_attr`.
    """

    supports_edge_attr: ClassVar[bool] = False

    def __init__(self, settings: Settings, schema: Schema, *, classify: bool = True) -> None:
        super().__init__()
        settings = settings.filled()
        assert settings.hidden is not None
        self.table, self.target, width = None, schema.target, schema.width
        if schema.node_vectors and schema.ids is not None:
            self.table = Embedding(len(schema.ids), settings.hidden, geometry=Euclidean())
            width += settings.hidden
        self.frequencies, self.smoothing = settings.frequencies or 0, settings.smoothing or 0
        self.restart, self.label_width = settings.restart, schema.label_width
        self.reads_edge_attr = bool(schema.edge_width) and self._can_pass_edge_attr(settings)
        self.gnn = _build_gnn(
            settings,
            width * (1 + 2 * self.frequencies),
            len(schema.classes) if classify else None,
            schema.edge_width if self.reads_edge_attr else None,
        )
        self.item_head: nn.Module | None = None

    @property
    def geometry(self) -> Geometry:
        """The geometry of the points that `embed` returns."""
        return self.gnn.out_geometry

    def encode_features(self, x: Tensor) -> Tensor:
        """Map rows of `Batch.x` to the input of the `GNN`."""
        if self.training and self.label_width:
            x = mask_labels(x, self.label_width)
        if self.table is not None and x.dim() == 1:
            x = self.table(x)
        elif self.table is not None:
            rows = x[:, -1].long()  # A new node has row -1, and gets a zero vector.
            x = torch.cat([x[:, :-1], self.table(rows.clamp(min=0)) * (rows >= 0)[:, None]], dim=1)
        if not self.frequencies:
            return x
        # Layers learn high-frequency functions of a raw feature slowly (spectral bias).
        angles = (x[:, :, None] * 2 ** torch.arange(self.frequencies, device=x.device)).flatten(1)
        return torch.cat([x, angles.sin(), angles.cos()], dim=1)

    def embed(self, batch: Batch) -> Tensor:
        """Return one point per node, `(N, columns)`."""
        edge_attr = batch.edge_attr if self.reads_edge_attr else None
        points = self.gnn.embed(self.encode_features(batch.x), batch.adjacency, edge_attr=edge_attr)
        return self._get_appnp()(points, batch.adjacency) if self.smoothing else points

    def adjust_logits(self, logits: Tensor, item_features: Tensor | None) -> Tensor:
        """Map the last layer's `logits` to the outputs: add the item head, and rescale."""
        if self.item_head is not None:
            if item_features is None:
                raise ValueError("This network needs item_features from Schema.encode_items.")
            device = next(self.item_head.parameters()).device
            logits = logits + self.item_head(item_features.to(device)).to(logits.device)
        return self.target.rescale_outputs(logits)

    def _can_pass_edge_attr(self, settings: Settings) -> bool:
        return self.supports_edge_attr and not settings.batch_size and _has_edge_dim(settings)

    def _get_appnp(self) -> APPNP:
        # Stored outside the module tree, where it would repeat the geometry's saved keys.
        if "_appnp" not in vars(self):
            vars(self)["_appnp"] = APPNP(self.smoothing, self.restart, geometry=self.geometry)
        return vars(self)["_appnp"]


class NodeNetwork(Network):
    """Predicts for nodes."""

    supports_edge_attr = True

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__(settings, schema)
        if schema.has_label_summaries:
            # Training starts from plain label propagation, and learns corrections to it.
            output_count = len(schema.classes)
            self.item_head = nn.Linear(NODE_BLOCK_COUNT * output_count, output_count, bias=False)
            nn.init.eye_(self.item_head.weight)

    def forward(self, batch: Batch) -> Tensor:
        """Return the outputs for the nodes `batch.items`, `(B, outputs)`."""
        logits = self.gnn.head(self.embed(batch).index_select(0, batch.items))
        return self.adjust_logits(logits, batch.item_features)


class GraphNetwork(Network):
    """Predicts for the graphs of a set."""

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__(settings, schema)
        self.pool = Pool(settings.filled().pool, geometry=self.geometry)

    def embed(self, batch: Batch) -> Tensor:
        """Return one point per graph, `(B, columns)`."""
        return self.pool(super().embed(batch), batch.items)

    def forward(self, batch: Batch) -> Tensor:
        """Return the outputs for the batch's graphs, `(B, outputs)`."""
        return self.adjust_logits(self.gnn.head(self.embed(batch)), None)

    def _can_pass_edge_attr(self, settings: Settings) -> bool:
        return _has_edge_dim(settings)


class PairNetwork(Network):
    """Predicts for pairs of nodes. Subclasses add `decode`."""

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__(settings, schema, classify=False)

    def decode(self, points: Tensor, pairs: Tensor) -> Tensor:
        """Map the nodes' points and pairs `(2, B)` to the input of `adjust_logits`."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        """Return the outputs for the pairs `batch.items`, `(B, outputs)`."""
        logits = self.decode(self.embed(batch), batch.items)
        return self.adjust_logits(logits, batch.item_features)


class EdgeNetwork(PairNetwork):
    """Predicts for an edge by an MLP on its endpoints' tangent coordinates and their distance."""

    supports_edge_attr = True

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__(settings, schema)
        width, output_count = self.gnn.hidden_channels, len(schema.classes)
        self.lin_source = nn.Linear(width, width)
        self.lin_target = nn.Linear(width, width) if schema.directed else None
        self.distance_weight = nn.Parameter(torch.zeros(width))
        self.lin_out = nn.Linear(width, output_count)
        count_width = get_count_width(output_count) * schema.has_label_summaries
        if item_width := schema.edge_width + count_width:
            self.item_head = nn.Sequential(
                nn.Linear(item_width, _ITEM_HEAD_WIDTH),
                nn.ReLU(),
                nn.Linear(_ITEM_HEAD_WIDTH, output_count),
            )

    def decode(self, points: Tensor, pairs: Tensor) -> Tensor:
        tangent = self.geometry.log0(points)
        source = self.lin_source(tangent)
        # One map for both endpoints makes the output symmetric.
        target = source if self.lin_target is None else self.lin_target(tangent)
        hidden = source.index_select(0, pairs[0]) + target.index_select(0, pairs[1])
        distance = self.geometry.dist(*(points.index_select(0, nodes) for nodes in pairs))
        return self.lin_out(hidden.addr(distance, self.distance_weight).relu())


def _has_edge_dim(settings: Settings) -> bool:
    conv = settings.conv
    if settings.preset or conv is None:
        return False
    template = CONVS[conv] if isinstance(conv, str) else conv
    return "edge_dim" in inspect.signature(template).parameters


def _build_gnn(
    settings: Settings, in_channels: int, out_channels: int | None, edge_dim: int | None
) -> GNN:
    if out_channels and settings.head == "mlp":
        gnn = _build_gnn(settings.replace(head="linear"), in_channels, settings.hidden, edge_dim)
        width = gnn.hidden_channels
        layers = nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, out_channels)
        gnn.head = nn.Sequential(gnn.head, *layers)
        return gnn
    names = ["act", "dropout", "input_dropout", "norm", "residual"]
    names += ["head"] if out_channels and settings.head != "auto" else []
    options: dict[str, Any] = {name: getattr(settings, name) for name in names}
    conv_options = dict(settings.conv_options)
    if conv_options.get("edge_dim", edge_dim) not in (edge_dim, None):
        raise ValueError(
            f"conv_options has edge_dim={conv_options['edge_dim']}, but these layers receive "
            f"{edge_dim or 'no'} edge features. Omit edge_dim, which is set from the data."
        )
    if edge_dim:
        conv_options["edge_dim"] = edge_dim
    build: Callable[..., GNN] = GNN
    if settings.preset:
        build = PRESETS[settings.preset]
    else:
        # The copy keeps training from changing the user's objects, or sharing them between runs.
        geometry = copy.deepcopy(settings.geometry)
        if isinstance(geometry, tuple):
            options["geometry"] = [_build_geometry(item, settings) for item in geometry]
        else:
            options["geometry"] = _build_geometry(geometry, settings)
        options["conv"] = settings.conv
    try:
        sizes = (in_channels, settings.hidden, settings.layers, out_channels)
        return build(*sizes, **options, **conv_options)
    except TypeError as error:
        if not settings.conv_options:
            raise
        raise ValueError(f"conv_options={settings.conv_options} is invalid: {error}") from error


def _build_geometry(geometry: object, settings: Settings) -> Geometry:
    """Build a named geometry with those of the settings that its constructor accepts."""
    if isinstance(geometry, Geometry):
        return geometry
    if len(factors := str(geometry).split("+")) > 1:
        return Product(*(_build_geometry(name, settings) for name in factors))
    options = {
        "c": settings.curvature,
        "learnable": settings.learn_curvature,
        "bounded": settings.bounded,
    }
    if geometry == "stereographic":
        options["curvature"] = -settings.curvature  # Signed, and initially hyperbolic.
    geometry_class = GEOMETRIES[str(geometry)]
    accepted = inspect.signature(geometry_class).parameters
    return geometry_class(**{name: value for name, value in options.items() if name in accepted})
