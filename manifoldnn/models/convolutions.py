"""Builds one convolution of a `GNN` from a template, a PyG layer class or a factory."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

import torch
from torch_geometric.nn import EdgeConv, MessagePassing, MixHopConv

from manifoldnn import nn
from manifoldnn.geometry import Geometry
from manifoldnn.nn.introspection import get_forward_parameters
from manifoldnn.sparse import Adjacency, GraphLike

Template = Callable[..., torch.nn.Module]

_SIZE_PARAMETERS = "in_channels", "out_channels", "channels"


def build_convolution(
    template: Template | None,
    in_channels: int,
    out_channels: int,
    hidden_channels: int,
    geometry: Geometry,
    in_geometry: Geometry,
    is_output: bool,
    options: dict[str, Any],
) -> torch.nn.Module:
    """Return a module from `in_channels` of `in_geometry` to `out_channels` of `geometry`.

    Args:
        hidden_channels: The hidden dimension of the network that a layer such as `GINConv` takes.
        is_output: Whether attention heads that do not divide `out_channels` may be averaged.
        options: Further keyword arguments of the template.
    """
    if template is None:
        return geometry.linear(in_channels, out_channels, in_geometry=in_geometry, **options)
    if isinstance(template, torch.nn.Module):
        raise TypeError(f"conv must be a class or a factory, but is the instance {template}.")
    options = dict(options)
    if isinstance(template, partial) and not template.args:
        options = template.keywords | options
        template = template.func
    parameters = inspect.signature(template).parameters
    is_euclidean = not _takes_geometry(template)
    required = [
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.KEYWORD_ONLY)
        and name not in options
    ]
    size_parameters = [name for name in _SIZE_PARAMETERS if name in parameters]
    linear_before = []
    if required == ["nn"]:
        columns = in_channels
        if in_channels > 0 and not is_euclidean:
            columns = in_geometry.embedded_columns(in_channels)
        if in_channels > 0 and _is_subclass(template, EdgeConv):
            columns *= 2
        arguments: tuple[object, ...] = (_build_mlp(columns, hidden_channels, out_channels),)
    elif required == size_parameters and len(required) < 2:
        # The layer cannot change the dimension, so a linear map precedes it.
        linear_before = [geometry.linear(in_channels, out_channels, in_geometry=in_geometry)]
        arguments, in_geometry = (out_channels,) * len(required), geometry
    elif _takes_concat(template):
        arguments = in_channels, _divide_among_heads(out_channels, is_output, options)
    else:
        arguments = in_channels, out_channels
    if is_euclidean:
        conv = _wrap_in_tangent(template(*arguments, **options), geometry, in_geometry)
    else:
        conv = template(*arguments, **options | {"geometry": geometry, "in_geometry": in_geometry})
    return nn.Sequential(*linear_before, conv) if linear_before else conv


def takes_edge_attr(conv: torch.nn.Module) -> bool:
    """Whether a convolution uses `edge_attr`. One whose `edge_dim` is None does not."""
    edge_dims = [module.edge_dim for module in conv.modules() if hasattr(module, "edge_dim")]
    if edge_dims:
        return any(edge_dim is not None for edge_dim in edge_dims)
    return "edge_attr" in get_forward_parameters(conv)


def unpack_graph(conv: torch.nn.Module, graph: Adjacency) -> tuple[GraphLike, dict[str, object]]:
    """Return a graph as PyG passes it, for hooks such as `summary`'s, if `conv` accepts that."""
    if graph.full_graph is not None or graph.edge_attr is not None:
        return graph, {}
    if graph.weight is not None and "edge_weight" not in get_forward_parameters(conv):
        return graph, {}
    return graph.edge_index.clone(), {} if graph.weight is None else {"edge_weight": graph.weight}


def _is_subclass(template: Template, base: type) -> TypeGuard[type]:
    return isinstance(template, type) and issubclass(template, base)


def _takes_geometry(template: Template) -> bool:
    parameters = inspect.signature(template).parameters
    if "geometry" in parameters or _is_subclass(template, nn.Conv):
        return True
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return has_kwargs and not _is_subclass(template, MessagePassing)


def _takes_concat(template: Template) -> bool:
    """Whether the output has `heads * out_channels` channels unless `concat` is false."""
    if _is_subclass(template, MessagePassing):
        return any("concat" in inspect.signature(cls).parameters for cls in template.__mro__)
    return "concat" in inspect.signature(template).parameters or _takes_geometry(template)


def _wrap_in_tangent(
    layer: torch.nn.Module, geometry: Geometry, in_geometry: Geometry
) -> torch.nn.Module:
    names = get_forward_parameters(layer)
    unsupported = names[1 : names.index("edge_index")] if "edge_index" in names else ()
    if "edge_type" in names and getattr(layer, "num_relations", 1) > 1:
        unsupported += ("edge_type",)
    if unsupported:
        raise ValueError(
            f"{type(layer).__name__} requires {', '.join(unsupported)}, which GNN does not "
            "pass. Call Tangent(layer, geometry) in a model of your own."
        )
    conv = nn.Tangent(layer, geometry, in_geometry)
    if isinstance(layer, MixHopConv):  # It concatenates one output per power.
        channels = layer.out_channels
        return nn.Sequential(conv, geometry.linear(len(layer.powers) * channels, channels))
    return conv


def _build_mlp(in_channels: int, hidden_channels: int, out_channels: int) -> torch.nn.Sequential:
    return torch.nn.Sequential(
        nn.Linear(in_channels, hidden_channels),
        torch.nn.ReLU(),
        nn.Linear(hidden_channels, out_channels),
    )


def _divide_among_heads(channels: int, is_output: bool, options: dict[str, Any]) -> int:
    """Return each head's dimension, and set `options["concat"]` if there are several heads."""
    heads = options.get("heads", 1)
    if heads == 1 or not options.setdefault("concat", not is_output or channels % heads == 0):
        return channels
    if channels % heads:
        raise ValueError(f"{heads} heads cannot share {channels} channels equally.")
    return channels // heads
