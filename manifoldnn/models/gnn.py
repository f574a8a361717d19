from collections.abc import Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Proxy
from torch_geometric.nn import JumpingKnowledge

from manifoldnn import nn
from manifoldnn.geometry import Euclidean, Geometry
from manifoldnn.geometry.fusion.fast_path import has_hooks, is_user_defined
from manifoldnn.geometry.module import reset_modules, skip_input_validation
from manifoldnn.models.convolutions import (
    Template,
    build_convolution,
    takes_edge_attr,
    unpack_graph,
)
from manifoldnn.models.transitions import (
    Activation,
    Norm,
    apply_transition,
    build_norm,
    build_transition,
    can_fuse_relu,
    rename_pyg_keys,
)
from manifoldnn.nn.chart import measure_chart
from manifoldnn.nn.conv import Nodes
from manifoldnn.nn.introspection import (
    get_forward_parameters,
    get_geometries,
    takes_graph,
)
from manifoldnn.nn.norms import RowNormClip
from manifoldnn.nn.residual import Skip
from manifoldnn.sparse import Adjacency, GraphLike, skip_zeros

_MAX_LAYERS_WITHOUT_RESIDUAL = 4

# The attributes that a model pickled by version 0.1 lacks. Its `skips` locate the residuals.
_VERSION_0_1_ATTRIBUTES = {
    "residual": True,
    "jk_mode": None,
    "input_clip": None,
    "_names_edge_attr": False,
    "_norm_takes_batch": False,
}


@torch.fx.wrap
def _prepare_graph(edge_index: GraphLike | None, edge_weight: Tensor | None) -> Adjacency | None:
    """Validate the graph once for all layers. `to_hetero` must copy this call, not trace it."""
    if edge_index is None or (isinstance(edge_index, Adjacency) and edge_weight is None):
        return edge_index
    return Adjacency(edge_index, edge_weight)


class GNN(torch.nn.Module):
    """Convolutions in one geometry or one each, from Euclidean features to logits.

    Each convolution but the last is followed by the norm, the activation and dropout. If the first
    geometry's coordinates wrap around, as `Sphere`'s do, the norm of each row of features is
    clipped to about the distance at which they wrap.

    Args:
        in_channels: The input's dimension, or -1 to infer it.
        hidden_channels: The dimension between layers. Attention heads divide it among them.
        num_layers: The number of convolutions.
        out_channels: The number of logits. Default: `hidden_channels`.
        conv: A template, its name in `manifoldnn.nn.CONVS`, or any PyG layer class, which runs in
            `Tangent`. None gives linear layers that ignore the graph.
        geometry: One geometry for all layers, or one per layer. Default: Euclidean.
        in_geometry: The input's geometry. Default: Euclidean.
        act: The activation, as a function or by name, or None.
        act_first: Whether the activation precedes the norm.
        act_kwargs: The arguments of an activation that is given by name.
        dropout: The probability of dropping a hidden coordinate.
        input_dropout: The probability of dropping an input feature.
        norm: None, "layer" (per node), "batch", or one of PyG's norms: a name such as
            "graph_norm", a class, or a module to copy.
        norm_kwargs: The arguments of the norm.
        residual: The residual connection of each later layer that keeps the dimension. True adds
            the input to the convolution's output. "scaled" adds it after dropout, where the layer
            has a learned weight that starts at 1 / `num_layers`; deep networks need this. "auto"
            is "scaled" for more than four layers, and False otherwise.
        jk: PyG's jumping knowledge over all layers' coordinates, followed by a linear map: "last",
            "cat", "max" or "lstm". The last convolution is then followed by the activation too.
        head: "linear", "distance", "mlr" or "busemann", on points of the hidden dimension. With
            None, the points have `out_channels` dimensions, and their `Readout` is the logits.
        **conv_kwargs: For every convolution.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int = 2,
        out_channels: int | None = None,
        *,
        conv: Template | str | None = nn.GCNConv,
        geometry: Geometry | Sequence[Geometry] | None = None,
        in_geometry: Geometry | None = None,
        act: Activation = "relu",
        act_first: bool = False,
        act_kwargs: Mapping[str, object] | None = None,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        norm: Norm = None,
        norm_kwargs: Mapping[str, object] | None = None,
        residual: bool | Literal["auto", "scaled"] = "auto",
        jk: Literal["last", "cat", "max", "lstm"] | None = None,
        head: str | None = None,
        **conv_kwargs: Any,
    ) -> None:
        super().__init__()
        if num_layers < 1:
            raise ValueError(f"num_layers must be at least 1, but is {num_layers}.")
        _validate_choice("residual", residual, (False, True, "auto", "scaled"))
        _validate_choice("jk", jk, (None, "last", "cat", "max", "lstm"))
        _validate_choice("head", head, (None, *nn.HEADS))
        self.in_channels, self.hidden_channels = in_channels, hidden_channels
        self.num_layers, self.out_channels = num_layers, out_channels or hidden_channels
        if residual == "auto" and num_layers <= _MAX_LAYERS_WITHOUT_RESIDUAL:
            residual = False
        self.residual = residual if isinstance(residual, str) else bool(residual)
        self.jk_mode = jk
        geometries = [in_geometry or Euclidean(), *_expand_geometries(geometry, num_layers)]
        embedding_channels = hidden_channels if head else self.out_channels
        dimensions = [in_channels, *[hidden_channels] * num_layers]
        dimensions[-1] = hidden_channels if jk else embedding_channels
        template = nn.CONVS[conv] if isinstance(conv, str) else conv

        self.input_dropout = nn.Dropout(input_dropout, geometries[0])
        self.convs, self.skips, self.transitions = (torch.nn.ModuleList() for _ in range(3))
        for layer, (source, target) in enumerate(pairwise(geometries)):
            is_output = layer == num_layers - 1 and jk is None
            sizes = dimensions[layer], dimensions[layer + 1], hidden_channels
            self.convs.append(
                build_convolution(template, *sizes, target, source, is_output, conv_kwargs)
            )
            self.skips.append(self._build_skip(layer > 0 and sizes[0] == sizes[1], target, source))
            if not is_output:
                norm_module = build_norm(norm, hidden_channels, target, norm_kwargs or {})
                self.transitions.append(
                    build_transition(norm_module, act, act_first, act_kwargs or {}, dropout, target)
                )
        self.input_clip = _build_input_clip(geometries[0], geometries[1], dimensions[1])
        if jk is not None:
            self.readouts = torch.nn.ModuleList(map(nn.Readout, geometries[1:]))
            self.jk = None if jk == "last" else JumpingKnowledge(jk, hidden_channels, num_layers)
            dimension = hidden_channels * (num_layers if jk == "cat" else 1)
            self.lin = geometries[-1].linear(dimension, embedding_channels, in_geometry=Euclidean())
        self.head: torch.nn.Module = nn.Readout(geometries[-1])
        if head is not None:
            self.head = nn.HEADS[head](embedding_channels, self.out_channels, geometries[-1])

        has_edge_dim = conv_kwargs.get("edge_dim") is not None
        self._takes_edge_attr = has_edge_dim or takes_edge_attr(self.convs[0])
        self._names_edge_attr = "edge_attr" in get_forward_parameters(self.convs[0])
        self._norm_takes_batch = any(
            "batch" in get_forward_parameters(module)
            for transition in self.transitions
            for module in transition.children()
        )

    def _build_skip(
        self, preserves_dimension: bool, geometry: Geometry, in_geometry: Geometry
    ) -> torch.nn.Module:
        if not (preserves_dimension and self.residual):
            return torch.nn.Identity()
        if self.residual is True:
            return Skip(geometry, in_geometry)
        # Where sums are centroids, the input keeps a fraction 1 / (1 + w) per layer. With
        # w = 1 / num_layers, more than a third of it is left at any depth.
        return Skip(geometry, in_geometry, 1 / self.num_layers, learnable=True)

    @property
    def out_geometry(self) -> Geometry:
        """The geometry of the points that `embed` returns."""
        return get_geometries(self.convs[-1])[1]

    def reset_parameters(self) -> None:
        """Reset all parameters, including those of the geometries."""
        for module in self.modules():
            if isinstance(module, Geometry):
                module.reset_geometry()
        reset_modules(*self.children())

    def forward(
        self,
        x: Tensor,
        edge_index: GraphLike | None = None,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """Return the `[N, out_channels]` logits.

        Args:
            x: `[N, in columns]` features.
            edge_index: The graph. Optional if `conv` is None.
            edge_weight: `[E]` weights.
            edge_attr: `[E, edge_dim]` edge features.
            batch: `[N]`, each node's graph, for norms that work per graph.
            batch_size: The number of graphs. Default: from `batch`.
        """
        norm_inputs = (batch, batch_size) if self._norm_takes_batch else ()
        points = self.embed(x, edge_index, edge_weight, edge_attr, *norm_inputs)
        with skip_input_validation():
            return self.head(points)

    def embed(
        self,
        x: Tensor,
        edge_index: GraphLike | None = None,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """Return the `[N, columns]` points that the head reads. The arguments are `forward`'s."""
        if isinstance(edge_attr, Tensor) and not self._takes_edge_attr:
            raise ValueError("edge_attr requires a model built with edge_dim, and a conv with it.")
        graph = _prepare_graph(edge_index, edge_weight) if takes_graph(self.convs[0]) else None
        x = self.input_dropout(self._sparsify_input(x))
        norm_inputs = (batch, batch_size) if self._norm_takes_batch else ()
        layer_outputs = []
        with skip_input_validation():
            for layer in range(self.num_layers):
                x = self.step(layer, x, graph, edge_attr, *norm_inputs)
                if self.jk_mode is not None:
                    layer_outputs.append(self.readouts[layer](x))
            if self.jk_mode is None:
                return x
            return self.lin(layer_outputs[-1] if self.jk is None else self.jk(layer_outputs))

    def step(
        self,
        layer: int,
        x: Nodes,
        graph: GraphLike | None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """Apply one convolution, transition and residual. `x` may be a (source, target) pair."""
        # Iterating over a ModuleList is several times faster than indexing it.
        layers: list[tuple[Any, ...]] = [*zip_longest(self.convs, self.skips, self.transitions)]
        conv, skip, transition = layers[layer]
        if layer == 0 and self.input_clip is not None:
            x = tuple(map(self.input_clip, x)) if isinstance(x, tuple) else self.input_clip(x)
        args: tuple[object, ...] = (x, graph) if takes_graph(conv) else (x,)
        kwargs: dict[str, object] = {}
        if isinstance(graph, Adjacency) and has_hooks(conv) and takes_graph(conv):
            graph, kwargs = unpack_graph(conv, graph)
            args = x, graph
        if self._takes_edge_attr and self._names_edge_attr:
            kwargs["edge_attr"] = edge_attr
        elif self._takes_edge_attr:
            args += (edge_attr,)
        norm_inputs = (batch, batch_size) if self._norm_takes_batch and batch is not None else ()
        if isinstance(skip, Skip) and self.residual is True:
            return apply_transition(transition, skip(x, conv(*args, **kwargs)), norm_inputs)
        if is_activated := can_fuse_relu(conv, transition, x):
            kwargs["relu"] = True
        out = apply_transition(transition, conv(*args, **kwargs), norm_inputs, is_activated)
        return skip(x, out) if isinstance(skip, Skip) else out

    def _sparsify_input(self, x: Tensor) -> Tensor:
        """Make mostly zero features sparse, if that saves work and no user code receives them."""
        dropout = self.input_dropout
        is_modified = self.input_clip is not None or (dropout.training and dropout.p > 0)
        if isinstance(x, Proxy) or not (is_modified and dropout.geometry.plain):
            return x
        consumers = [dropout, *self.convs[0].modules()]
        consumers += [] if self.input_clip is None else [self.input_clip]
        runs_user_code = any(
            has_hooks(module) or is_user_defined(type(module)) for module in consumers
        )
        return x if runs_user_code or is_user_defined(type(self).step) else skip_zeros(x)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        children = {key[len(prefix) :].partition(".")[0] for key in state if key.startswith(prefix)}
        # Weights that were trained without one of these automatic modules are used without it.
        if "convs" in children and "input_clip" not in children:
            self.input_clip = None
        if "convs" in children and "skips" not in children and self.residual == "auto":
            self.residual = False
            self.skips = torch.nn.ModuleList(torch.nn.Identity() for _ in self.skips)
        rename_pyg_keys(state, prefix, self.transitions)
        super()._load_from_state_dict(state, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state if "jk_mode" in state else _VERSION_0_1_ATTRIBUTES | state)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, num_layers={self.num_layers}"


def _build_input_clip(
    in_geometry: Geometry, geometry: Geometry, channels: int
) -> RowNormClip | None:
    """Return a clip if coordinates wrap around: one step on large features would wrap them."""
    chart = measure_chart(geometry, channels)
    return RowNormClip(chart.radius) if chart.wraps and in_geometry.plain else None


def _expand_geometries(
    geometry: Geometry | Sequence[Geometry] | None, num_layers: int
) -> list[Geometry]:
    if not isinstance(geometry, list | tuple):
        return [geometry or Euclidean()] * num_layers  # type: ignore[list-item]
    if len(geometry) != num_layers:
        raise ValueError(f"There are {num_layers} layers, but {len(geometry)} geometries.")
    return list(geometry)


def _validate_choice(parameter: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(
            f"{parameter} must be one of {', '.join(map(str, choices))}, but is {value!r}."
        )
