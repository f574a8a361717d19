"""The laws of a geometry. Their names, in `list_geometry_laws`, are public."""

import copy
import numbers
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from manifoldnn.geometry import Geometry, Lorentz
from manifoldnn.sparse import Adjacency
from manifoldnn.testing.reference import FUSED_METHODS, overrides_any
from manifoldnn.testing.runner import (
    Law,
    Subject,
    assert_finite_with_gradients,
    check_laws,
    select_laws,
)
from manifoldnn.testing.strategies import RandomGraph, make_graph_cases, make_point_cases

type GeometrySubject = Subject[Geometry]


def _check_lower_inverts_lift(subject: GeometrySubject, v: Tensor) -> None:
    g = subject.module
    subject.assert_close(g.lower(g.lift(v.clone())), v)


def _check_lift_returns_points(subject: GeometrySubject, v: Tensor) -> None:
    g, x = subject.module, subject.module.lift(v)
    g.check(x)
    expected = (len(v), g.columns(v.size(1)))
    assert x.shape == expected, f"lift returns {tuple(x.shape)}, but columns implies {expected}"


def _check_project_inverts_embed(subject: GeometrySubject, v: Tensor) -> None:
    g = subject.module
    subject.assert_close(g.project(g.embed(g.lift(v))), g.lift(v))


def _check_projected_sums(subject: GeometrySubject, v: Tensor) -> None:
    g = subject.module
    total = g.embed(g.lift(v / len(v))).sum(0, keepdim=True)
    g.check(g.project(total))
    if not g.takes_centroids:
        subject.assert_close(g.embed(g.project(total)), total)


def _check_gradients_at_origin(subject: GeometrySubject, v: Tensor) -> None:
    g, zero = subject.module, torch.zeros_like(v).requires_grad_()
    origin = g.lift(zero)
    for out in g.lower(origin), g.log0(origin), g.add(origin, origin), g.dist(origin, g.lift(v)):
        assert_finite_with_gradients(out, zero, *g.parameters())


def _check_add(subject: GeometrySubject, v: Tensor) -> None:
    g = subject.module
    x, y = g.lift(v), g.lift(v.roll(1, 0))
    subject.assert_close(g.add(x, y), g.project(g.embed(x) + g.embed(y)))
    subject.assert_close(g.add(x, y, weights=(1, 0.25)), g.project(g.embed(x) + 0.25 * g.embed(y)))


def _check_linear_and_bias(subject: GeometrySubject, v: Tensor) -> None:
    g, x, zero = subject.module, subject.module.lift(v), torch.zeros_like(v[0])
    g.check(g.linear(v.size(1), v.size(1)).double()(x))
    g.check(g.shift(x, v[-1]))
    g.check(g.place(v, v[-1]))
    subject.assert_close(g.shift(x, zero), x)
    subject.assert_close(g.place(v, zero), x)


def _check_map(subject: GeometrySubject, v: Tensor) -> None:
    g = subject.module
    for function in torch.relu, torch.sin:
        subject.assert_close(g.map(function, g.lift(v)), g.lift(function(v)))


def _check_log0_inverts_exp0(subject: GeometrySubject, v: Tensor) -> None:
    g = subject.module
    subject.assert_close(g.log0(g.exp0(v)), v)
    subject.assert_close(g.exp0(0 * v), g.lift(0 * v))


def _check_finite_differences(subject: GeometrySubject, v: Tensor) -> None:
    g = subject.module

    def compute_outputs(v: Tensor) -> tuple[Tensor, Tensor]:
        half = g.lift(v / 2)
        return g.lift(v), g.lower(g.add(half, g.shift(half, v[-1] / 4)))

    torch.autograd.gradcheck(compute_outputs, (v.requires_grad_(),), fast_mode=True)


def _check_metric(subject: GeometrySubject, v: Tensor) -> None:
    g, x = subject.module, subject.module.lift(v)
    d = g.dist(x[:, None], x[None])
    subject.assert_close(d.diagonal(), torch.zeros_like(v[:, 0]))
    is_distinct = (v[:, None] - v[None]).norm(dim=-1) > 10 * subject.atol
    assert (d[is_distinct] > 0).all(), f"distinct points must have positive distances, but got {d}"
    subject.assert_close(d, d.T)
    bound = (d[:, None] + d[None]) * (1 + subject.rtol) + subject.atol
    assert (d[:, :, None] <= bound).all(), f"the distances {d} violate the triangle inequality"
    subject.assert_close(g.pair_dist(x, x), d)
    pairs = torch.ones_like(d).triu().nonzero().T
    subject.assert_close(g.pair_dist(x, x, pairs), d[pairs[0], pairs[1]])


def _check_geodesics(subject: GeometrySubject, v: Tensor) -> None:
    g = subject.module
    x, y = g.lift(v / 2), g.lift(v.roll(1, 0))
    u = g.logmap(x, y)
    subject.assert_close(g.expmap(x, u), y)
    subject.assert_close(g.manifold.inner(x, u, keepdim=True)[:, 0].sqrt(), g.dist(x, y))
    subject.assert_close(g.transp(x, y, u), -g.logmap(y, x))


def _check_to_hyperboloid(subject: GeometrySubject, v: Tensor) -> None:
    g, lorentz = subject.module, Lorentz()
    x = g.lift(v)
    image = g.to_hyperboloid(x)
    assert image is not None, "hyperbolic is True, but to_hyperboloid returns None"
    lorentz.check(image)
    actual, expected = lorentz.pair_dist(image, image), g.dist(x[:, None], x[None])
    # The ratio is sqrt(c), which the interface does not expose.
    subject.assert_close(actual * expected.max(), expected * actual.max())
    assert actual.max() > 0 or expected.max() <= subject.atol, "all points have the same image"


def _iter_row_functions(g: Geometry, v: Tensor) -> Iterator[tuple[Callable[..., Tensor], Tensor]]:
    """Yield each function that acts on single rows, with a valid argument for it."""
    x = g.lift(v.clone())
    yield from ((function, v) for function in (g.lift, g.exp0))
    yield from ((function, x) for function in (g.lower, g.embed, g.log0, g.readout))
    yield g.project, g.embed(x.clone()) / 2


def _check_row_independence(subject: GeometrySubject, v: Tensor) -> None:
    for function, rows in _iter_row_functions(subject.module, v):
        expected = torch.cat([function(row) for row in rows.clone().split(1)])
        subject.assert_close(function(rows.clone()), expected)
        subject.assert_close(function(torch.stack([rows, rows]))[1], expected)


def _check_inputs_unmodified(subject: GeometrySubject, v: Tensor) -> None:
    for function, rows in _iter_row_functions(subject.module, v):
        argument = rows.clone()
        function(argument)
        assert torch.equal(argument, rows), f"{function.__name__} modifies its argument in place"


def _make_dense_matrix(graph: RandomGraph) -> Tensor:
    source, target = graph.edge_index
    zeros = graph.edge_weight.new_zeros(graph.num_nodes, graph.num_nodes)
    return zeros.index_put((target, source), graph.edge_weight, accumulate=True)


def _check_aggregate(subject: GeometrySubject, v: Tensor, graph: RandomGraph) -> None:
    g, matrix = subject.module, _make_dense_matrix(graph)
    out = g.aggregate(g.lift(v), graph.edge_index, graph.edge_weight)
    subject.assert_close(out, g.project(matrix @ g.embed(g.lift(v))))
    g.check(out)
    isolated = g.lower(out)[matrix.sum(1) == 0]
    is_origin = isolated.abs() <= subject.atol
    assert is_origin.all(), f"a node without neighbors must have coordinates 0, but has {isolated}"


def _check_fused_operations(subject: GeometrySubject, v: Tensor, graph: RandomGraph) -> None:
    g = subject.module
    # Random offsets keep the coordinates away from 0, where ReLU has no derivative.
    bias, vectors = torch.randn_like(v.sum(0)) / 64, torch.randn(2, v.size(1), dtype=v.dtype)
    inputs = [tensor.requires_grad_() for tensor in (v, bias, graph.edge_weight)]
    x, y = g.lift(v), g.lift(v.flip(0))
    adjacency = Adjacency(graph.edge_index, graph.edge_weight, graph.num_nodes)
    neighbor_sum, point_sum = _make_dense_matrix(graph) @ g.embed(x), g.embed(x) + g.embed(y)
    actual, expected = [g.dots(x, vectors)], [g.readout(x) @ vectors.T]
    for relu in False, True:
        ending = g.ending(bias, relu)
        actual += [ending.aggregate(x, adjacency), ending.add(x, y)]
        for total in neighbor_sum, point_sum:
            shifted = g.shift(g.project(total), bias)
            expected.append(g.lift(g.lower(shifted).relu()) if relu else shifted)
    subject.assert_close_with_gradients(
        torch.cat(actual, -1), torch.cat(expected, -1), [*inputs, *g.parameters()]
    )


def _check_float32(subject: GeometrySubject, v: Tensor, graph: RandomGraph) -> None:
    g = subject.module
    v, weight = v.float().requires_grad_(), graph.edge_weight.float().requires_grad_()
    out = g.aggregate(g.lift(v), graph.edge_index, weight)
    assert out.dtype == torch.float32, f"float32 coordinates give {out.dtype} points"
    g.check(out)
    assert_finite_with_gradients(g.lower(out), v, weight, *g.parameters())


def _has_manifold(geometry: Geometry) -> bool:
    try:
        return geometry.manifold is not None
    except NotImplementedError:
        return False


def get_default_max_norm(module: torch.nn.Module) -> float:
    """Return a norm of coordinates at which no sphere wraps around and no ball saturates."""
    values = [getattr(m, "c", 1) for m in module.modules() if isinstance(m, Geometry)]
    tensors = [torch.as_tensor(c) for c in values if isinstance(c, Tensor | numbers.Real)]
    return max([1.0, *(c.abs().max().item() for c in tensors)]) ** -0.5


def list_geometry_laws(
    geometry: Geometry,
    *,
    channels: int | None = None,
    max_norm: float | None = None,
    max_examples: int = 25,
    skip: str | Collection[str] = (),
    rtol: float = 1e-6,
    atol: float = 1e-7,
) -> list[Law]:
    """Return the laws that `check_geometry` tests with these arguments, without running them.

    A law that could only compare a default method with its own definition is omitted.
    """
    if not isinstance(geometry, Geometry):
        raise TypeError(f"geometry must be an object such as Lorentz(), but is {geometry!r}.")
    g = copy.deepcopy(geometry).double()
    float32_subject = Subject(copy.deepcopy(geometry).float(), rtol, atol)
    max_norm = get_default_max_norm(g) if max_norm is None else max_norm
    points = Subject(g, rtol, atol), make_point_cases(channels, max_norm)
    graphs = Subject(g, rtol, atol), make_graph_cases(channels, max_norm / 8)
    large_values = float32_subject, make_graph_cases(channels, 1e4)
    is_fused, has_exp0 = overrides_any(g, *FUSED_METHODS), overrides_any(g, "exp0", "log0")
    laws = [
        Law("lower inverts lift", _check_lower_inverts_lift, *points),
        Law("lift gives points", _check_lift_returns_points, *points),
        Law("project inverts embed", _check_project_inverts_embed, *points),
        Law("projected sums are points", _check_projected_sums, *points),
        Law("gradients are finite at the origin", _check_gradients_at_origin, *points),
        Law("add is the projected sum", _check_add, *points, overrides_any(g, "add")),
        Law("linear maps and biases give points", _check_linear_and_bias, *points),
        Law("map acts on coordinates", _check_map, *points, overrides_any(g, "map")),
        Law("log0 inverts exp0", _check_log0_inverts_exp0, *points, has_exp0),
        Law("gradients match finite differences", _check_finite_differences, *points),
        Law("dist is a metric", _check_metric, *points),
        Law("exp and log follow geodesics", _check_geodesics, *points, _has_manifold(g)),
        Law("aggregate is the projected weighted sum", _check_aggregate, *graphs),
        Law("float32 stays finite at any scale", _check_float32, *large_values),
        Law("rows are independent", _check_row_independence, *points),
        Law("inputs are not modified", _check_inputs_unmodified, *points),
        Law("to_hyperboloid is an isometry", _check_to_hyperboloid, *points, g.hyperbolic),
        Law("fused path equals the definition", _check_fused_operations, *graphs, is_fused),
    ]
    return select_laws(laws, skip, max_examples)


def check_geometry(
    geometry: Geometry,
    *,
    channels: int | None = None,
    max_norm: float | None = None,
    max_examples: int = 25,
    skip: str | Collection[str] = (),
    rtol: float = 1e-6,
    atol: float = 1e-7,
) -> None:
    """Test every law of a geometry on generated cases. The runs are seeded, and use a copy.

    Args:
        geometry: The geometry.
        channels: The dimension to test. Default: 1 to 5.
        max_norm: The largest norm of coordinates for the float64 laws. Default: 1, or
            1/sqrt(|c|) if that is less. Finiteness is always tested up to norm 10,000.
        max_examples: The number of generated cases per law.
        skip: The names of laws to omit.
        rtol: The relative tolerance for float64 results.
        atol: The absolute tolerance for float64 results.

    Raises:
        LawViolation: With every law that fails, and the smallest failing case of each.
    """
    check_laws(
        list_geometry_laws(
            geometry,
            channels=channels,
            max_norm=max_norm,
            max_examples=max_examples,
            skip=skip,
            rtol=rtol,
            atol=atol,
        )
    )
