"""The laws of a layer. Their names, in `list_layer_laws`, are public."""

import copy
import inspect
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from manifoldnn.geometry import Geometry
from manifoldnn.nn import Conv, Linear
from manifoldnn.nn.introspection import get_geometries, takes_graph
from manifoldnn.sparse import Adjacency, GraphLike
from manifoldnn.testing.geometry_laws import get_default_max_norm
from manifoldnn.testing.reference import FUSED_METHODS, make_reference_layer, overrides_any
from manifoldnn.testing.runner import (
    Law,
    Subject,
    assert_finite_with_gradients,
    check_laws,
    select_laws,
)
from manifoldnn.testing.strategies import Cases, RandomGraph, add_edge_inputs, make_graph_cases

type Call = Callable[..., Tensor]
type _Assertion = Callable[[_LayerSubject, _Inputs], None]


@dataclass(frozen=True)
class _Inputs:
    """A layer's arguments. `v` holds the coordinates of the input points."""

    v: Tensor
    graph: GraphLike
    edge_weight: Tensor | None
    edge_attr: Tensor | None

    def list_features(self) -> list[Tensor]:
        return [self.v] if self.edge_attr is None else [self.v, self.edge_attr]


@dataclass(frozen=True)
class _LayerSubject(Subject[torch.nn.Module]):
    call: Call | None
    has_weight_keyword: bool

    def lift(self, v: Tensor) -> Tensor:
        return get_geometries(self.module)[0].lift(v)

    def check_output(self, out: Tensor) -> None:
        get_geometries(self.module)[1].check(out)

    def run(self, inputs: _Inputs, x: Tensor | None = None, **keywords: object) -> Tensor:
        """Call the layer on `x`, which defaults to the lifted `inputs.v`."""
        x, graph = self.lift(inputs.v) if x is None else x, inputs.graph
        if inputs.edge_attr is not None:
            keywords["edge_attr"] = inputs.edge_attr
        if self.call is not None:
            return self.call(self.module, x, graph, **keywords)
        if inputs.edge_weight is not None and self.has_weight_keyword:
            keywords["edge_weight"] = inputs.edge_weight
        elif inputs.edge_weight is not None:
            graph = Adjacency(graph, inputs.edge_weight)
        return self.module(*((x, graph) if _takes_graph(self.module) else (x,)), **keywords)


def _adapt_assertion(
    assertion: _Assertion, dtype: torch.dtype = torch.float64
) -> Callable[..., None]:
    """Adapt `assertion` to a generated case, whose features become leaf tensors of `dtype`."""

    def check_case(
        subject: _LayerSubject,
        v: Tensor,
        graph: RandomGraph,
        is_weighted: bool,
        edge_attr: Tensor | None,
    ) -> None:
        edge_weight = graph.edge_weight.to(dtype) if is_weighted else None
        edge_attr = None if edge_attr is None else edge_attr.to(dtype).requires_grad_()
        v = v.to(dtype).requires_grad_()
        assertion(subject, _Inputs(v, graph.edge_index, edge_weight, edge_attr))

    return check_case


def _check_outputs_are_points(subject: _LayerSubject, inputs: _Inputs) -> None:
    subject.check_output(subject.run(inputs))


def _check_equivariance(subject: _LayerSubject, inputs: _Inputs) -> None:
    permutation = torch.randperm(len(inputs.v))
    edge_index = permutation.argsort()[Adjacency(inputs.graph).edge_index].flip(1)
    per_edge = (None if t is None else t.flip(0) for t in (inputs.edge_weight, inputs.edge_attr))
    permuted = _Inputs(inputs.v[permutation], edge_index, *per_edge)
    subject.assert_close(subject.run(permuted), subject.run(inputs)[permutation])


def _check_graph_formats(subject: _LayerSubject, inputs: _Inputs) -> None:
    index, expected = inputs.graph, subject.run(inputs)
    graphs = [EdgeIndex(index)]
    if not _has_pyg_layer(subject.module):
        graphs += [Adjacency(index), Adjacency(index, num_nodes=len(inputs.v))]
    for graph in graphs:
        subject.assert_close(subject.run(replace(inputs, graph=graph)), expected)
    if inputs.edge_weight is not None and _has_only_templates(subject.module):
        weighted = replace(inputs, graph=Adjacency(index, inputs.edge_weight), edge_weight=None)
        subject.assert_close(subject.run(weighted), expected)


def _check_per_edge_messages(subject: _LayerSubject, inputs: _Inputs) -> None:
    fused = subject.run(inputs)
    with ExitStack() as hooks:
        # A message hook makes a template call `propagate`, with one message per edge.
        for conv in _find_modules(subject.module, Conv):
            hooks.enter_context(conv.register_message_forward_hook(lambda *_: None))  # type: ignore[operator]
        leaves = [*inputs.list_features(), *subject.module.parameters()]
        subject.assert_close_with_gradients(fused, subject.run(inputs), leaves)


def _check_finite(subject: _LayerSubject, inputs: _Inputs) -> None:
    out = subject.run(inputs)
    assert out.dtype == inputs.v.dtype, f"the input is {inputs.v.dtype}, the output {out.dtype}"
    subject.check_output(out)
    assert_finite_with_gradients(out, *inputs.list_features(), *subject.module.parameters())


def _check_determinism(subject: _LayerSubject, inputs: _Inputs) -> None:
    subject.assert_close(subject.run(inputs), subject.run(inputs))


@torch.no_grad()
def _check_inputs_unmodified(subject: _LayerSubject, inputs: _Inputs) -> None:
    x = subject.lift(inputs.v).clone()
    arguments = {"x": x, **vars(inputs)}
    before = {name: t.clone() for name, t in arguments.items() if isinstance(t, Tensor)}
    subject.run(inputs, x)
    for name, expected in before.items():
        assert torch.equal(arguments[name], expected), f"the layer modifies {name} in place"


def _check_sparse_features(subject: _LayerSubject, inputs: _Inputs) -> None:
    x = inputs.v.detach() * (torch.rand_like(inputs.v) < 0.5)
    actual, expected = subject.run(inputs, x.to_sparse()), subject.run(inputs, x)
    subject.assert_close_with_gradients(actual, expected, subject.module.parameters())


def _check_definition(reference: _LayerSubject, subject: _LayerSubject, inputs: _Inputs) -> None:
    leaves = [*inputs.list_features(), *subject.module.parameters()]
    expected = reference.run(inputs)
    subject.assert_close_with_gradients(subject.run(inputs), expected, leaves)
    if subject.call is None and _has_parameter(subject.module, "relu"):
        rectified = get_geometries(reference.module)[1].map(torch.relu, expected)
        subject.assert_close(subject.run(inputs, relu=True), rectified)


def _find_modules[M](layer: torch.nn.Module, cls: type[M]) -> list[M]:
    return [module for module in layer.modules() if isinstance(module, cls)]


def _has_parameter(module: torch.nn.Module, name: str) -> bool:
    return name in inspect.signature(module.forward).parameters


def _takes_graph(layer: torch.nn.Module) -> bool:
    return takes_graph(layer) or _has_parameter(layer, "edge_index")


def _has_pyg_layer(layer: torch.nn.Module) -> bool:
    return any(not isinstance(conv, Conv) for conv in _find_modules(layer, MessagePassing))


def _has_only_templates(layer: torch.nn.Module) -> bool:
    return bool(_find_modules(layer, Conv)) and not _has_pyg_layer(layer)


def _accepts_keyword(layer: torch.nn.Module, name: str) -> bool:
    """Whether `forward` has this parameter, or forwards `**kwargs` to convolutions with it."""
    parameters = inspect.signature(layer.forward).parameters.values()
    convs = _find_modules(layer, MessagePassing)
    has_kwargs = bool(convs) and any(p.kind is p.VAR_KEYWORD for p in parameters)
    is_forwarded = has_kwargs and all(_has_parameter(conv, name) for conv in convs)
    return is_forwarded or _has_parameter(layer, name)


def _infer_edge_dim(layer: torch.nn.Module) -> int | None:
    values = [getattr(module, "edge_dim", None) for module in layer.modules()]
    edge_dim = next((value for value in values if isinstance(value, int) and value > 0), None)
    return edge_dim if _accepts_keyword(layer, "edge_attr") else None


def list_layer_laws(
    layer: torch.nn.Module,
    in_channels: int | None = None,
    *,
    call: Call | None = None,
    max_norm: float = 1e4,
    min_nodes: int = 0,
    max_examples: int = 15,
    edge_dim: int | None = None,
    skip: str | Collection[str] = (),
    rtol: float = 1e-6,
    atol: float = 1e-7,
) -> list[Law]:
    """Return the laws that `check_layer` tests with these arguments, without running them.

    A law that could only compare a computation with itself is omitted.
    """
    if not isinstance(layer, torch.nn.Module):
        raise TypeError(f"layer must be a module such as GCNConv(3, 4), but is {layer!r}.")
    channels = getattr(layer, "in_channels", None) if in_channels is None else in_channels
    if not isinstance(channels, int) or channels < 1:
        raise ValueError(f"Pass a positive integer as in_channels: it is {channels} for {layer}.")
    has_weight_keyword = _accepts_keyword(layer, "edge_weight")
    uses_graph = call is not None or _takes_graph(layer)
    takes_weights = call is None and (has_weight_keyword or _has_only_templates(layer))
    edge_dim = edge_dim or (_infer_edge_dim(layer) if call is None else None)

    def make_subject(dtype: torch.dtype, training: bool) -> _LayerSubject:
        module = copy.deepcopy(layer).to(dtype).train(training)
        return _LayerSubject(module, rtol, atol, call, has_weight_keyword)

    def make_cases(max_norm: float, min_nodes: int) -> Cases:
        cases = make_graph_cases(channels, max_norm, min_nodes)
        return add_edge_inputs(cases, takes_weights, edge_dim)

    subject = make_subject(torch.float64, training=False)
    reference = replace(subject, module=make_reference_layer(subject.module))
    cases = make_cases(get_default_max_norm(layer), min_nodes)

    def make_law(name: str, assertion: _Assertion, is_applicable: bool = True) -> Law:
        return Law(name, _adapt_assertion(assertion), subject, cases, is_applicable)

    def make_finiteness_law(name: str, training: bool, min_nodes: int) -> Law:
        assertion = _adapt_assertion(_check_finite, torch.float32)
        large_cases = make_cases(max_norm, min_nodes)
        return Law(name, assertion, make_subject(torch.float32, training), large_cases)

    has_template = bool(_find_modules(layer, Conv))
    takes_sparse = call is None and isinstance(layer, Conv | Linear) and layer.in_geometry.plain
    is_fused = _has_parameter(layer, "relu") or any(
        overrides_any(g, *FUSED_METHODS, "pair_dist")
        for g in _find_modules(layer, Geometry)  # type: ignore[type-abstract]
    )
    check_definition = partial(_check_definition, reference)
    laws = [
        make_law("outputs are points", _check_outputs_are_points),
        make_law("renumbering nodes renumbers outputs", _check_equivariance),
        make_law("all forms of a graph agree", _check_graph_formats, uses_graph),
        make_law("fused and per edge sums agree", _check_per_edge_messages, has_template),
        make_finiteness_law("float32 outputs and gradients are finite", False, min_nodes),
        # A batch norm requires two rows in training mode.
        make_finiteness_law("training outputs and gradients are finite", True, max(min_nodes, 2)),
        make_law("evaluation is deterministic", _check_determinism),
        make_law("inputs are not modified", _check_inputs_unmodified),
        make_law("sparse and dense features agree", _check_sparse_features, takes_sparse),
        make_law("fused path equals the definition", check_definition, is_fused),
    ]
    return select_laws(laws, skip, max_examples)


def check_layer(
    layer: torch.nn.Module,
    in_channels: int | None = None,
    *,
    call: Call | None = None,
    max_norm: float = 1e4,
    min_nodes: int = 0,
    max_examples: int = 15,
    edge_dim: int | None = None,
    skip: str | Collection[str] = (),
    rtol: float = 1e-6,
    atol: float = 1e-7,
) -> None:
    """Test every law of a layer on generated graphs. The runs are seeded, and use a copy.

    Args:
        layer: A module that returns one row per node. It gets `edge_weight` and `edge_attr` if it
            accepts them.
        in_channels: The input's dimension. Default: the layer's `in_channels`.
        call: `(layer, points, graph) -> rows`, for a layer with another signature. With
            `edge_dim`, it also gets the keyword `edge_attr`.
        max_norm: The largest norm of input coordinates for which float32 results must be finite.
        min_nodes: The minimum number of nodes in a graph.
        max_examples: The number of generated cases per law.
        edge_dim: The number of columns of `edge_attr`. Default: the layer's `edge_dim`, if any.
        skip: The names of laws to omit.
        rtol: The relative tolerance for float64 results.
        atol: The absolute tolerance for float64 results.

    Raises:
        LawViolation: With every law that fails, and the smallest failing case of each.
    """
    check_laws(
        list_layer_laws(
            layer,
            in_channels,
            call=call,
            max_norm=max_norm,
            min_nodes=min_nodes,
            max_examples=max_examples,
            edge_dim=edge_dim,
            skip=skip,
            rtol=rtol,
            atol=atol,
        )
    )
