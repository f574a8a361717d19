"""`Stereographic` against 60-digit arithmetic, on both sides of curvature zero and at zero."""

import networkx as nx
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from manifoldnn import Euclidean, Lorentz, Poincare, Product, Stereographic, nn
from manifoldnn.models import GNN
from manifoldnn.serialization import from_json, to_json
from manifoldnn.testing import check_geometry, check_layer
from tests.mpmath_reference import mp, to_tensor
from tests.parameters import make_edge_case_graph, perturb_parameters

# The values near 1e-3 put the test points on both sides of the switch to the power series.
CURVATURES = [-2.0, -3e-3, -1e-12, 0.0, 1e-12, 3e-3, 2.0]


def scale_vector(function, v, k):
    """Return function(√k |v|) / (√k |v|) * v. The root is imaginary for k < 0."""
    r = mp.sqrt(k * mp.fdot(v, v))
    return v * (mp.re(function(r) / r) if r else 1)


def mobius_add(x, y, k):
    xx, xy, yy = mp.fdot(x, x), mp.fdot(x, y), mp.fdot(y, y)
    return (x * (1 - 2 * k * xy - k * yy) + y * (1 + k * xx)) / (1 - 2 * k * xy + k * k * xx * yy)


def compute_distance(x, y, k):
    return [2 * mp.norm(scale_vector(mp.atan, mobius_add(-x, y, k), k))]


def compute_logmap(x, y, k):
    return scale_vector(mp.atan, mobius_add(-x, y, k), k) * (1 + k * mp.fdot(x, x))


def compute_expmap(x, u, k):
    return mobius_add(x, scale_vector(mp.tan, u / (1 + k * mp.fdot(x, x)), k), k)


def compute_transport(x, y, k):
    """Transport the vector 2x + 1 from x to y, by the definition of the gyration."""
    u = (2 * x + 1) * mp.mpf("1e-15")
    gyrated = mobius_add(-mobius_add(y, -x, k), mobius_add(y, mobius_add(-x, u, k), k), k)
    return gyrated * mp.mpf("1e15") * (1 + k * mp.fdot(y, y)) / (1 + k * mp.fdot(x, x))


OPERATIONS = {
    "lift": (lambda g, x, y: g.lift(x), lambda x, y, k: scale_vector(mp.tan, x, k)),
    "lower": (lambda g, x, y: g.lower(x), lambda x, y, k: scale_vector(mp.atan, x, k)),
    "shift": (
        lambda g, x, y: g.shift(x, y[0]),
        lambda x, y, k: mobius_add(x, scale_vector(mp.tan, y, k), k),
    ),
    "dist": (lambda g, x, y: g.dist(x, y), compute_distance),
    "pair_dist": (lambda g, x, y: g.pair_dist(x, y), compute_distance),
    "expmap": (lambda g, x, y: g.expmap(x, y), compute_expmap),
    "logmap": (lambda g, x, y: g.logmap(x, y), compute_logmap),
    "transp": (lambda g, x, y: g.transp(x, y, 2 * x + 1), compute_transport),
}


@pytest.mark.parametrize("curvature", CURVATURES)
@pytest.mark.parametrize(("operation", "reference"), OPERATIONS.values(), ids=OPERATIONS)
def test_values_and_gradients_match_mpmath(operation, reference, curvature, backend):
    geometry = Stereographic(curvature, learnable=True).double()
    inputs = torch.tensor([0.3, -0.5, 0.2, 0.1, 0.25, -0.4], dtype=torch.float64).requires_grad_()
    values = [mp.mpf(value) for value in (*inputs.tolist(), curvature)]

    def evaluate(index=0, step=0):
        *xy, k = (value + step * (i == index) for i, value in enumerate(values))
        return list(reference(mp.matrix(xy[:3]), mp.matrix(xy[3:]), k))

    actual = operation(geometry, inputs[None, :3], inputs[None, 3:]).flatten()
    assert_close(actual, to_tensor(evaluate()), rtol=1e-13, atol=1e-15)
    step = mp.mpf("1e-12")
    expected = [
        (mp.fsum(evaluate(i, step)) - mp.fsum(evaluate(i, -step))) / (2 * step) for i in range(7)
    ]
    gradients = torch.autograd.grad(actual.sum(), [inputs, geometry.curvature.drift])
    assert_close(torch.hstack(gradients), to_tensor(expected), rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("curvature", "norm", "factor"),
    [(-1.0, 0.9999, 1.0), (0.0, 1e4, 1.0), (1.0, 100.0, 1.0), (1.0, 2.0, -0.25), (1.0, 1.0, -1.0)],
    ids=["boundary", "flat", "far", "antipodes", "equatorial antipodes"],
)
def test_distances_are_exact_for_close_pairs_and_antipodes(curvature, norm, factor, dtype, backend):
    geometry = Stereographic(curvature)
    x = norm * F.normalize(torch.randn(4, 3, dtype=torch.float64))
    x, y = x.to(dtype), (factor * x * (1 + 1e-6 * torch.randn_like(x))).to(dtype)
    rows = [[mp.matrix(row) for row in points.tolist()] for points in (x, y)]
    expected = [to_tensor(compute_distance(a, b, curvature)[0] for b in rows[1]) for a in rows[0]]
    expected, index = torch.stack(expected).to(dtype), torch.arange(4).expand(2, -1)
    # In float64, the rounding of |x|² is amplified by 1 / (1 - |x|²) at the boundary.
    tolerance = {"rtol": 2e-7 if dtype == torch.float32 else 2e-12, "atol": 0}
    assert_close(geometry.dist(x[:, None], y), expected, **tolerance)
    assert_close(geometry.pair_dist(x, y), expected, **tolerance)
    assert_close(geometry.pair_dist(x, y, index), expected.diagonal(), **tolerance)


@pytest.mark.parametrize("curvature", [-1.0, 0.0, 1.0])
def test_distance_gradients_are_finite_for_equal_points_and_antipodes(curvature, backend):
    geometry = Stereographic(curvature, learnable=True)
    x = torch.tensor([[0.0, 0], [0.5, 0], [-2.0 if curvature > 0 else -0.5, 0]], requires_grad=True)
    total = geometry.pair_dist(x, x).sum() + geometry.dist(x[:, None], x).sum()
    gradients = torch.autograd.grad(total, [x, geometry.curvature.drift])
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize(
    "geometry",
    [
        Stereographic(-2.0),
        Stereographic(0.0, learnable=True),
        Stereographic(2.0, learnable=True),
        Product(Stereographic(0.5, learnable=True), Stereographic(-0.5), Lorentz()),
    ],
    ids=str,
)
def test_kit_passes(geometry):
    check_geometry(geometry, max_examples=3)
    check_layer(perturb_parameters(nn.GraphConv(4, 4, geometry=geometry), 0.1), max_examples=1)


@pytest.mark.parametrize(("curvature", "other"), [(-0.7, Poincare(0.7)), (0.0, Euclidean())])
def test_network_equals_that_of_the_builtin_geometry(curvature, other):
    x, graph = torch.randn(9, 3), make_edge_case_graph()
    expected = perturb_parameters(GNN(3, 5, 2, 2, geometry=other))
    actual = GNN(3, 5, 2, 2, geometry=Stereographic(curvature))
    actual.load_state_dict(dict(expected.named_parameters()), strict=False)
    assert_close(actual(x, graph), expected(x, graph))


def test_lift_saturates_on_a_sphere_and_exp0_wraps():
    geometry, v = Stereographic(4.0), torch.tensor([[1.0, 0.0]])
    assert_close(geometry.lower(geometry.lift(v)), 0.75 * v)
    assert_close(geometry.log0(geometry.exp0(v)), (1 - torch.pi / 2) * v)


@pytest.mark.parametrize(
    ("graph", "sign"),
    [(nx.balanced_tree(2, 3), -1), (nx.cycle_graph(12), 1)],
    ids=["tree", "cycle"],
)
def test_fitting_distances_from_zero_learns_the_sign_of_the_curvature(graph, sign):
    distances = torch.tensor(nx.floyd_warshall_numpy(graph), dtype=torch.float32)
    pairs = torch.triu_indices(len(graph), len(graph), 1)
    expected = distances[*pairs] / distances.max()
    geometry = Stereographic(0.0, learnable=True)
    v = (torch.randn(len(graph), 3) / 10).requires_grad_()
    optimizer = torch.optim.Adam(
        [{"params": [v], "lr": 0.01}, {"params": geometry.parameters()}], lr=0.05
    )
    for _ in range(300):
        optimizer.zero_grad()
        x = geometry.exp0(v)
        loss = (geometry.pair_dist(x, x, pairs) / expected - 1).square().mean()
        loss.backward()
        optimizer.step()
    assert sign * geometry.c > 3 and loss < 0.01


def test_learned_curvature_is_saved_and_reset():
    geometry = Stereographic(-0.25, learnable=True)
    torch.nn.init.ones_(geometry.curvature.drift)
    restored = from_json(to_json(geometry))
    restored.load_state_dict(geometry.state_dict())
    assert repr(restored) == "Stereographic(curvature=0.75, learnable=True)"
    restored.reset_geometry()
    assert restored.c == -0.25


def test_fixed_curvatures_of_opposite_sign_are_distinguished():
    assert Stereographic(1.0).matches(Stereographic(1.0))
    assert not Stereographic(1.0).matches(Stereographic(-1.0))
    with pytest.raises(RuntimeError, match="saved with c=-1"):
        Stereographic(1.0).load_state_dict(Stereographic(-1.0).state_dict())


def test_non_finite_curvature_raises():
    with pytest.raises(ValueError, match="curvature must be finite, but is nan"):
        Stereographic(torch.nan)
