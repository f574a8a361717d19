"""What containers and models need to know about a module that they did not write."""

import inspect
from typing import cast

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric.nn import Linear, MessagePassing

from manifoldnn.geometry import Euclidean, Geometry
from manifoldnn.geometry.fusion.fast_path import has_hooks
from manifoldnn.geometry.linear import Linear as GeometryLinear

_GRAPH_PARAMETERS = ("edge_index", "adj_t")


def get_geometries(module: torch.nn.Module) -> tuple[Geometry, Geometry]:
    """Return a module's input and output geometries. Undeclared ones are Euclidean."""
    return getattr(module, "in_geometry", Euclidean()), getattr(module, "out_geometry", Euclidean())


def get_forward_parameters(module: torch.nn.Module) -> tuple[str, ...]:
    """Return the parameter names of `forward`; for a wrapper, those of the wrapped layer."""
    declared = getattr(module, "forward_parameters", None)
    return tuple(inspect.signature(module.forward).parameters) if declared is None else declared


def is_plain_linear(module: torch.nn.Module) -> bool:
    """Whether a module is PyG's `Linear` without hooks. A lazy one has a hook until it runs."""
    return type(module).forward is Linear.forward and not has_hooks(module)


def get_affine_parameters(module: object) -> tuple[Tensor, Tensor | None] | None:
    """Return `(weight, bias)` if calling `module` does nothing but `x @ weight.T + bias`."""
    if type(module) is GeometryLinear:
        is_affine = type(module.in_geometry) is type(module.geometry) is Euclidean
    else:
        is_affine = type(module) in (torch.nn.Linear, Linear)
    linear = cast(torch.nn.Linear, module)
    if not is_affine or has_hooks(linear) or is_lazy(linear.weight):
        return None
    return linear.weight, linear.bias


def takes_graph(module: torch.nn.Module) -> bool:
    """Whether a module's second argument is a graph."""
    if isinstance(module, MessagePassing):
        return True
    # `Sequential` calls this at every step, for which `inspect.signature` is too slow.
    code = getattr(module.forward, "__code__", None)
    names: tuple[str, ...] = () if code is None else code.co_varnames[: code.co_argcount]
    return getattr(module, "takes_graph", any(name in _GRAPH_PARAMETERS for name in names[2:3]))
