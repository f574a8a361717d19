"""The transition after a convolution in a `GNN`: the norm, the activation and dropout."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch_geometric.nn.resolver import activation_resolver, normalization_resolver

from manifoldnn import nn
from manifoldnn.geometry import Geometry
from manifoldnn.geometry.fusion.fast_path import has_hooks, is_relu
from manifoldnn.nn.conv import Nodes
from manifoldnn.nn.introspection import get_geometries
from manifoldnn.nn.norms import NormMap

Activation = Callable[[Tensor], Tensor] | str | None
Norm = Callable[..., torch.nn.Module] | str | None

_NORM_CLASSES = nn.LayerNorm, nn.BatchNorm, NormMap
_MAP_CLASSES = *_NORM_CLASSES, nn.Map, nn.Dropout


def build_norm(
    norm: Norm, channels: int, geometry: Geometry, options: Mapping[str, Any]
) -> torch.nn.Module | None:
    """Return a norm of `channels` dimensions in `geometry`, from a name, a class or a module."""
    if norm is None:
        return None
    if norm == "layer":
        return nn.LayerNorm(channels, geometry=geometry, **{"mode": "node", **options})
    # A node type, or a batch, may have a single node. It is normalized with the running statistics.
    allows_single_node = options.get("track_running_stats", True)
    if norm == "batch":
        options = {"allow_single_element": allows_single_node, **options}
        return nn.BatchNorm(channels, geometry=geometry, **options)
    if isinstance(norm, torch.nn.Module):
        if not get_geometries(norm)[0].plain:
            raise ValueError(f"norm is applied to coordinates, so it must be Euclidean: {norm}.")
        module = copy.deepcopy(norm)
    elif isinstance(norm, str):
        module = _resolve_norm(norm, channels, options)
    else:
        module = norm(channels, **options)
    if not isinstance(norm, torch.nn.Module) and hasattr(module, "allow_single_element"):
        module.allow_single_element = options.get("allow_single_element", allows_single_node)
    return NormMap(module, channels, geometry)


def _resolve_norm(name: str, channels: int, options: Mapping[str, object]) -> torch.nn.Module:
    # These constructors have no `in_channels` parameter.
    is_unsized = name.lower().replace("_", "").startswith(("pair", "meansubtraction", "graphsize"))
    try:
        return normalization_resolver(name, *(() if is_unsized else (channels,)), **options)
    except ValueError as error:
        raise ValueError(
            f"norm must be 'layer', 'batch' or the name of one of PyG's norms, but is {name!r}."
        ) from error


def build_transition(
    norm: torch.nn.Module | None,
    act: Activation,
    act_first: bool,
    act_kwargs: Mapping[str, object],
    dropout: float,
    geometry: Geometry,
) -> torch.nn.Sequential:
    """Return the norm and the activation in the requested order, followed by dropout."""
    activation = None if act is None else nn.Map(activation_resolver(act, **act_kwargs), geometry)
    modules = (activation, norm) if act_first else (norm, activation)
    return torch.nn.Sequential(*filter(None, modules), nn.Dropout(dropout, geometry))


def can_fuse_relu(conv: torch.nn.Module, transition: torch.nn.Sequential | None, x: Nodes) -> bool:
    """Whether `conv` can apply the ReLU in `transition[0]`, and no hook observes the difference."""
    # Under `to_hetero`, the ReLU belongs after the sum over relations.
    if isinstance(x, Proxy) or not (transition and isinstance(conv, nn.Conv) and conv.takes_relu):
        return False
    first = next(iter(transition))
    is_relu_map = type(first).forward is nn.Map.forward and is_relu(first.function)
    return is_relu_map and not (has_hooks(conv) or has_hooks(transition) or has_hooks(first))


def apply_transition(
    transition: torch.nn.Sequential | None,
    x: Tensor,
    norm_inputs: tuple[Tensor | int | None, ...],
    is_activated: bool = False,
) -> Tensor:
    """Apply the modules, except the first if `is_activated`. The norm also gets `norm_inputs`."""
    if transition is None:
        return x
    is_plain = type(transition) is torch.nn.Sequential and not has_hooks(transition)
    if not (is_activated or norm_inputs) and (isinstance(x, Proxy) or not is_plain):
        return transition(x)
    calls: list[tuple[Any, tuple[object, ...]]] = [
        (module, norm_inputs if isinstance(module, _NORM_CLASSES) else ())
        for module in list(transition)[is_activated:]
        if not _is_inactive_dropout(module)
    ]
    if len(calls) > 1 and not isinstance(x, Proxy) and _can_fuse_maps([call[0] for call in calls]):
        functions = [module._bind_function(*arguments) for module, arguments in calls]
        return calls[0][0].geometry._map_in_sequence(functions, x)
    for module, arguments in calls:
        x = module(x, *arguments)
    return x


def _can_fuse_maps(modules: list[Any]) -> bool:
    """Whether each module only applies its `_bind_function` in one geometry, without hooks."""
    return all(
        type(module) in _MAP_CLASSES
        and module.in_geometry is module.geometry is modules[0].geometry
        and not has_hooks(module)
        for module in modules
    )


def _is_inactive_dropout(module: torch.nn.Module) -> bool:
    """Whether `module` is a dropout that returns its input, and no hook observes its call."""
    return type(module) is nn.Dropout and not ((module.training and module.p) or has_hooks(module))


def rename_pyg_keys(
    state: dict[str, Tensor], prefix: str, transitions: torch.nn.ModuleList
) -> None:
    """Move the entries `norms.LAYER.*` of the `state_dict` of a PyG model to the transitions."""
    for path, module in transitions.named_modules():
        if isinstance(module, _NORM_CLASSES):
            source = f"{prefix}norms.{path.partition('.')[0]}."
            target = f"{prefix}transitions.{path}.{'function.' * isinstance(module, NormMap)}"
            for key in [key for key in state if key.startswith(source)]:
                state[key.replace(source, target, 1)] = state.pop(key)
