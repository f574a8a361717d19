"""The settings of a run. Each field's type, range, default and help are declared once, here.

The command line derives its flags from this module, so it must not import torch or NumPy.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral, Real
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic.dataclasses import dataclass

from manifoldnn import registry
from manifoldnn.serialization import from_json, to_json

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
MetricName = Literal[
    "accuracy", "balanced_accuracy", "macro_f1", "micro_f1", "roc_auc", "average_precision",
    "rmse", "mae", "r2", "recall@10", "recall@20", "ndcg@10", "ndcg@20", "mrr",
]  # fmt: skip

SPLIT_FIELDS = ("split", "val", "test", "folds")
PROTOCOL_FIELDS = (*SPLIT_FIELDS, "seed", "metric", "positive_class", "batch_size")
"""Runs that agree on these fields have the same split and metric, so they can be paired."""

BASE_VALUES: dict[str, object] = {
    "conv": "sage",
    "geometry": "lorentz",
    "head": "linear",
    "hidden": 32,
    "layers": 2,
    "norm": None,
    "residual": False,
    "dropout": 0.2,
    "input_dropout": 0.0,
    "frequencies": 0,
    "smoothing": 0,
    "direction": "forward",
    "featureless": "embedding",
    "node_vectors": False,
    "degree_features": False,
    "label_inputs": False,
    "pool": "mean",
    "lr": 0.01,
    "lr_decay": 1.0,
    "weight_decay": 5e-4,
    "consistency": 0.0,
    "patience": 30,
}
"""The searchable fields, and their values where neither the user nor a candidate sets one."""

# Without residual connections, the first layer's gradient vanishes in a deeper network.
_MAX_PLAIN_LAYERS = 4
_PRESET_FIELDS = ("conv", "geometry", "curvature", "learn_curvature", "bounded")
_CONFIG = ConfigDict(
    strict=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
)


@dataclass(frozen=True, kw_only=True, config=_CONFIG)
class Settings:
    """The model, the optimizer and the split of a run.

    A field of the model or the optimizer that is left at its default of `None` or `"auto"` is
    unset: `train` searches over it, and `Model.settings` records the value that won.
    """

    conv: str | Callable[..., object] | None = "auto"
    """The layer: gcn, graph, gated, gat, gatv2, sage, gin, gine, a registered name, or none for
    an MLP. In Python, also a class."""
    conv_options: Mapping[str, object] = Field(default_factory=dict)
    """Further arguments of the layer, such as {"aggr": "mean"}."""
    preset: Literal["hgcn", "hgnn", "hat", "hybonet"] | None = None
    """A published model, which determines conv, geometry, curvature, learn_curvature, bounded."""
    geometry: str | tuple[object, ...] | object = "auto"
    """euclidean, mixed, lorentz, poincare, sphere, stereographic or a registered name: one for
    all layers, or one per layer. Names joined by + are their product. In Python, also Geometry
    objects, which are copied."""
    curvature: Positive = 1.0
    """The magnitude of the curvature of a geometry that is given by name."""
    learn_curvature: bool = False
    """Train the curvature of a geometry that is given by name."""
    bounded: bool = False
    """Use the bounded linear map in a geometry that is given by name and has one."""
    hidden: Count | None = None
    """The dimension of the hidden layers."""
    layers: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """The number of layers."""
    act: str = "relu"
    """The name of the activation function."""
    norm: Literal["auto", "layer", "batch"] | None = "auto"
    """The normalization between layers."""
    residual: bool | Literal["auto", "scaled"] = "auto"
    """Add residual connections. scaled weights each layer's update by a learned factor; it is
    the default above four layers."""
    dropout: Fraction | None = None
    """The dropout probability between layers."""
    input_dropout: Fraction | None = None
    """The dropout probability of the input features."""
    frequencies: Annotated[int, Field(ge=0, le=16)] | None = None
    """The number of octaves of Fourier features (sine and cosine) added per input feature."""
    smoothing: Annotated[int, Field(ge=0)] | None = None
    """The number of personalized PageRank steps (APPNP) after the last layer."""
    restart: Fraction = 0.1
    """The teleport probability of smoothing."""
    direction: Literal["auto", "forward", "reverse", "both"] = "auto"
    """The direction in which the edges of a directed graph carry messages."""
    featureless: Literal["auto", "embedding", "degree"] = "auto"
    """The input of a graph without features: a learned vector per node, or the node's degrees,
    which also exist for new nodes."""
    node_vectors: bool | None = None
    """Append a learned vector per node to the features."""
    degree_features: bool | None = None
    """Append each node's in-degree and out-degree to the features."""
    label_inputs: bool | Literal["masked"] | None = None
    """Use the training labels as inputs: propagated over the graph in the node task, and counted
    at both endpoints in the edge task. In Python, the node task also accepts "masked", which adds
    them to the features and hides a random 30% of them in each training step."""
    use_edge_features: bool = True
    """Use the edge features, if the data has any."""
    head: Literal["auto", "linear", "distance", "mlr", "busemann", "mlp"] | None = "auto"
    """The output layer of the node and graph tasks. With none, the coordinates of the last
    layer are the outputs."""
    pool: Literal["auto", "mean", "sum", "count"] = "auto"
    """Graph task: the pooling of nodes. count sums coordinates, also in curved geometries."""
    decoder: Literal["hybrid", "neighbours", "fermi-dirac", "inner-product"] = "hybrid"
    """Link task: the score of a pair. fermi-dirac uses its distance; neighbours adds degrees and
    common neighbors; hybrid also adds feature similarity and path counts."""
    loss: Literal["softmax", "binary"] = "softmax"
    """Link task: softmax ranks each link against sampled negatives; binary is the cross-entropy
    against one non-edge per link."""
    negatives: Count = 256
    """Link task: the number of negative nodes that one step of the softmax loss shares."""
    held_back: Fraction = 0.2
    """Link task: the fraction of training links that each epoch removes from message passing and
    predicts. With 0, all links carry messages and all are predicted."""

    lr: Positive | None = None
    """Adam's learning rate."""
    lr_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """The factor by which each epoch multiplies the learning rate."""
    weight_decay: NonNegative | None = None
    """Adam's L2 penalty on weight matrices."""
    consistency: NonNegative | None = None
    """Node classification: the weight of a consistency loss on all nodes, against sharpened
    predictions made without dropout."""
    balance: Annotated[float, Field(ge=0, le=1)] = 0.5
    """How far the consistency loss moves the predicted class frequencies toward those of the
    training labels, from 0 to 1."""
    epochs: Count | None = None
    """The maximum number of epochs per model. Default: the candidate's own limit or 500; 100
    without a validation set; 150 in compare."""
    patience: Count | Literal["auto"] | None = "auto"
    """Stop after this many epochs without a better validation score or loss; none never stops."""
    batch_size: Count | None = None
    """Nodes or pairs per step and process, which enables neighbor sampling. In the graph task,
    graphs per step (default: 128)."""
    fanout: Annotated[int, Field(ge=-1)] = 10
    """With batch_size, the maximum number of neighbors sampled per node and layer; -1 for all."""
    search: bool = True
    """Search over the unset fields. Otherwise they take the values of the first candidate."""
    time_limit: Positive | None = None
    """The seconds for search and training. Time left after the default search extends it."""

    metric: MetricName | None = None
    """The validation score that selects the epoch and the model. Default: by task and target."""
    positive_class: str | int | None = None
    """The positive one of two classes. Default: the rarer one among the training labels."""
    split: Literal["auto", "public", "time", "random"] = "auto"
    """public uses the data's masks or split column, and time its time column. auto takes the
    first of these that the data has, and otherwise a random split."""
    val: Fraction | None = None
    """The validation fraction (default: 0.15; 0.05 for links). With 0, all epochs run."""
    test: Fraction | None = None
    """The test fraction (default: 0.15; 0.1 for links)."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """Test on fold number (seed mod folds), and validate within the other folds."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The seed of the split, the initial weights, dropout and sampling."""

    @field_validator("*", mode="wrap")
    @classmethod
    def _validate_field(
        cls, value: object, validate: Callable[[object], object], info: ValidationInfo
    ) -> object:
        """Accept NumPy scalars and lists, and name the field and its value in errors."""
        if isinstance(value, Real) and not isinstance(value, bool):
            value = int(value) if isinstance(value, Integral) else float(value)
        try:
            return validate(tuple(value) if isinstance(value, list) else value)
        except ValidationError as error:
            expected = (item["msg"].removeprefix("Input should be ") for item in error.errors())
            message = f"{info.field_name} must be {' or '.join(expected)}, but is {value!r}."
            raise ValueError(message) from None

    def __post_init__(self) -> None:
        if isinstance(self.conv, str) and self.conv != "auto":
            _validate_name("conv", self.conv, registry.CONVS)
        if isinstance(self.geometry, tuple):
            if self.layers not in (None, len(self.geometry)) or not self.geometry:
                raise ValueError(
                    f"geometry lists {len(self.geometry)} geometries, but layers is "
                    f"{self.layers}. Give one for all layers, or one for each."
                )
            object.__setattr__(self, "layers", len(self.geometry))
            _validate_geometries(self.geometry)
        elif self.geometry != "auto":
            _validate_geometries([self.geometry])
        for name in _PRESET_FIELDS if self.preset else ():
            if not self.is_default(name):
                raise ValueError(
                    f"The preset {self.preset} decides {name}, but {name} is set to "
                    f"{getattr(self, name)!r}. Omit one of the two."
                )
        try:
            object.__setattr__(self, "conv_options", json.loads(json.dumps({**self.conv_options})))
        except TypeError:
            raise ValueError(
                f"conv_options must map names to JSON values, but is {self.conv_options!r}."
            ) from None
        if self.fanout == 0:
            raise ValueError("fanout must be at least 1, or -1 for all neighbors, but is 0.")
        if self.folds and self.test is not None:
            raise ValueError("Set folds or test, not both: the test set is one fold.")
        if self.split == "public" and self.resizes_split:
            raise ValueError("A public split has its own sizes. Omit val, test and folds.")

    @property
    def resizes_split(self) -> bool:
        """Whether `val`, `test` or `folds` requests sizes that a public split cannot provide."""
        return bool(self.val or self.folds) or self.test is not None

    @property
    def unset_fields(self) -> list[str]:
        """The fields that a search may choose."""
        fixed = _PRESET_FIELDS if self.preset else ()
        return [name for name in BASE_VALUES if self.is_default(name) and name not in fixed]

    def is_default(self, name: str) -> bool:
        """Return whether the field `name` has its default value."""
        return bool(getattr(self, name) == getattr(_DEFAULTS, name))

    def epoch_limit(self, *, validated: bool) -> int:
        """Return `epochs`, or its default for a run with or without a validation set."""
        return self.epochs or (500 if validated else 100)

    def filled(self, /, **chosen: Any) -> Settings:
        """Return a copy in which each unset field has its `chosen` value, or its base value."""
        is_deep = (self.layers or chosen.get("layers", 0)) > _MAX_PLAIN_LAYERS
        values = BASE_VALUES | ({"residual": "scaled"} if is_deep else {}) | chosen
        if self.preset:
            values["head"] = "auto"  # Each preset has its own head.
        changes = {name: values[name] for name in self.unset_fields}
        return self.replace(**changes, epochs=self.epochs or chosen.get("epochs"))

    def replace(self, /, **changes: Any) -> Settings:
        """Return a validated copy with some fields changed."""
        names = [field.name for field in fields(self)]
        for name in changes:
            if name not in names:
                raise ValueError(f"There is no setting {name!r}. Choose from {', '.join(names)}.")
        try:
            return replace(self, **changes)
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None

    def to_json(self) -> dict[str, Any]:
        """Return the fields as plain values for `json.dumps`.

        Raises:
            ValueError: If `geometry` or `conv` is an object whose class is not registered.
        """
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        geometry = list(self.geometry) if isinstance(self.geometry, tuple) else self.geometry
        objects = {"geometry": to_json(geometry), "conv": to_json(self.conv)}
        return values | objects | {"conv_options": dict(self.conv_options)}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Settings:
        """Invert `to_json`. Absent fields take their defaults."""
        names = [name for name in ("geometry", "conv") if name in values]
        objects = {name: from_json(values[name]) for name in names}
        return cls().replace(**{**values, **objects})


def _validate_name(field: str, name: str, choices: Mapping[str, object]) -> None:
    if name not in choices:
        raise ValueError(
            f"{field} must be one of {', '.join(choices)}, but is {name!r}. To use a plug-in, "
            "install or import it, or pass --plugin FILE.py|MODULE."
        )


def _validate_geometries(geometries: Sequence[object]) -> None:
    for geometry in geometries:
        if isinstance(geometry, str):
            for name in geometry.split("+"):
                _validate_name("geometry", name, registry.GEOMETRIES)
            continue
        from manifoldnn.geometry import Geometry  # Deferred, because it imports torch.

        if not isinstance(geometry, Geometry):
            raise ValueError(
                f"geometry must be a name, a Geometry instance such as Lorentz(c=2.0), or a list "
                f"of these, but contains {geometry!r}."
            )


_DEFAULTS = Settings()
