"""Float32 results against mpmath, on the stored points."""

import math

import pytest
import torch

from manifoldnn import Adjacency, Euclidean, Lorentz, Poincare, Product, Sphere, nn
from tests import mpmath_reference as reference
from tests.mpmath_reference import mp
from tests.parameters import GEOMETRIES, every_geometry, every_template, perturb_parameters

RADII = [0, 1e-3, 0.5, 0.88, 1, 2, 2.7, 3, 5, 8, 11, 15]
SEPARATIONS = [1e-6, 1e-4, 1e-2, 1, 10]
every_radius = pytest.mark.parametrize("radius", RADII)


def compute_relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


@every_radius
@pytest.mark.parametrize("c", [1.0, 0.3])
@pytest.mark.parametrize("radial", [False, True])
def test_distance_its_gradient_and_log_are_within_1e_6(radius, c, radial):
    g = Lorentz(c)
    for separation in SEPARATIONS:
        points = reference.sample_cluster(radius, separation, 5, c=c, radial=radial)
        for other in points[1:]:
            if torch.equal(other, points[0]):
                continue
            x, y = pair = [p.clone().requires_grad_() for p in (points[0], other)]
            exact_x, exact_y = (reference.to_exact_point(p, c) for p in pair)
            expected = float(reference.dist(exact_x, exact_y, c))
            for d in g.dist(x, y), g.pair_dist(x[None], y[None]):
                assert d.item() == pytest.approx(expected, rel=1e-6, abs=0)
            grad_x, grad_y = torch.autograd.grad(g.dist(x, y), pair)
            for gradient, order in (grad_x, (exact_x, exact_y)), (grad_y, (exact_y, exact_x)):
                expected_gradient = reference.dist_gradient(*order, c)
                assert compute_relative_error(gradient[1:], expected_gradient) < 1e-6
            expected_log = reference.to_tensor(reference.logmap(exact_x, exact_y, c))
            assert compute_relative_error(g.logmap(x, y), expected_log) < 1e-6


def assert_centroid(actual, total):
    expected = reference.compute_centroid(total)
    error = reference.dist(reference.to_exact_point(actual), expected)
    assert error <= 1e-4 + 4 * 2**-24 * expected[0]


def make_star_graph(count):
    """Return a graph with an edge from each node to node 0."""
    return Adjacency(torch.stack([torch.arange(count), torch.zeros(count).long()]))


@every_radius
@pytest.mark.parametrize("separation", SEPARATIONS)
@pytest.mark.usefixtures("backend", "lorentz_route")
def test_centroids_are_exact_up_to_float32_rounding(radius, separation):
    g, x, weight = Lorentz(), reference.sample_cluster(radius, separation, 40), torch.rand(40)
    points = [reference.to_exact_point(p) for p in x]
    total = sum((p * w for p, w in zip(points, weight.tolist(), strict=True)), 0 * points[0])
    assert_centroid(g.aggregate(x, make_star_graph(40), weight)[0], total)
    assert_centroid(g.add(x[:1], x[1:2])[0], points[0] + points[1])
    assert_centroid(nn.Pool(geometry=g)(x)[0], sum(points[1:], points[0]))


def set_identity_weights(conv):
    """Make every linear map copy the space part, so that all error comes from the sums."""
    for module in conv.modules():
        if isinstance(module, nn.Linear):
            module.weight.data = torch.eye(4)[1:].clone()
            if module.bias is not None:
                module.bias.data.zero_()
    return conv


@every_radius
@pytest.mark.parametrize("separation", [1e-6, 1e-2, 1])
@pytest.mark.usefixtures("lorentz_route")
def test_centroids_in_convolutions_are_exact_up_to_float32_rounding(radius, separation):
    g, x, graph = Lorentz(), reference.sample_cluster(radius, separation, 6), make_star_graph(6)
    points = [reference.to_exact_point(p) for p in x]
    leaf_sum = sum(points[2:], points[1])
    gcn = set_identity_weights(nn.GCNConv(3, 3, geometry=g))
    assert_centroid(gcn(x, graph)[0], points[0] / 6 + leaf_sum / 6**0.5)
    neighbors = reference.compute_centroid(points[0] + leaf_sum)
    for template in nn.GraphConv, nn.SAGEConv:
        conv = set_identity_weights(template(3, 3, geometry=g))
        assert_centroid(conv(x, graph)[0], points[0] + neighbors)
    attention = set_identity_weights(nn.GATConv(3, 3, geometry=g))
    attention.att_src.data.zero_()
    assert_centroid(attention(x, graph)[0], points[0] + leaf_sum)
    # Gates of 1 are the worst case: smaller ones move the sum toward the origin.
    gated = set_identity_weights(nn.ResGatedGraphConv(3, 3, geometry=g))
    gated.lin_key.weight.data.zero_(), gated.lin_query.weight.data.zero_()
    gated.lin_key.bias.data.fill_(100)
    assert_centroid(gated(x, graph)[0], 2 * points[0] + leaf_sum)


@pytest.mark.parametrize("radius", [2.7, 8, 15])
@pytest.mark.usefixtures("lorentz_route")
def test_the_centroid_of_a_hub_is_exact_up_to_float32_rounding(radius):
    x = reference.sample_cluster(radius, 0.01, 4)
    index = torch.stack([torch.arange(100_000) % 4, torch.zeros(100_000).long()])
    out = Lorentz().aggregate(x, index, torch.full((100_000,), 0.1))
    points = [reference.to_exact_point(p) for p in x]
    assert_centroid(out[0], sum(points[1:], points[0]))


@pytest.mark.parametrize("radius", [1, 2.7, 6, 10])
@pytest.mark.usefixtures("lorentz_route")
def test_the_centroid_of_one_point_has_the_identity_as_its_jacobian(radius):
    g, space = Lorentz(), reference.sample_cluster(radius, 1, 3)[:, 1:]
    jacobian = torch.autograd.functional.jacobian(
        lambda v: g.aggregate(g.lift(v), make_star_graph(1))[0, 1:], space
    )
    torch.testing.assert_close(jacobian[:, 0], torch.eye(3), atol=1e-4, rtol=0)


@pytest.mark.parametrize("radius", [0.1, 5, 12])
def test_ball_distances_are_within_1e_6(radius):
    x = torch.nn.functional.normalize(torch.randn(1, 3) + 1e-3 * torch.randn(2, 3))
    x = x * math.tanh(radius / 2)
    (a, b), norm = map(mp.matrix, x.tolist()), mp.norm
    expected = mp.acosh(1 + 2 * norm(a - b) ** 2 / ((1 - norm(a) ** 2) * (1 - norm(b) ** 2)))
    assert Poincare().dist(*x).item() == pytest.approx(float(expected), rel=1e-6)


@pytest.mark.parametrize("angle", [1e-5, 1, math.pi - 1e-5])
def test_sphere_distances_are_within_1e_6(angle):
    x = torch.tensor([[1.0, 0, 0], [math.cos(angle), math.sin(angle), 0]]) / 2
    assert Sphere(4).dist(*x).item() == pytest.approx(angle / 2, rel=1e-6)


def test_product_distance_is_pythagorean():
    g = Product(Euclidean(), Sphere(), split=(2, 1))
    x = g.lift(torch.tensor([[0.0, 0, 0], [0.3, 0.4, 1.2]]))
    assert g.dist(*x).item() == pytest.approx(1.3)


def make_hub_graph():
    leaves = torch.randint(1, 500, (100_000,))
    edges = torch.stack([leaves, 0 * leaves])
    return torch.cat([edges, edges[:, :1000].flip(0)], 1)


def assert_finite(layers, geometry, scale):
    x = (torch.randn(510, 6) * scale).requires_grad_()
    model = perturb_parameters(nn.Sequential(*layers), 0.05)
    out = model(x, make_hub_graph())
    geometry.lower(out).square().mean().backward()
    assert out.isfinite().all() and x.grad.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@every_geometry
@every_template
def test_two_layers_stay_finite_at_any_scale(template, make_geometry):
    for scale in 1e-6, 1, 1e4:
        g = make_geometry()
        first = template(6, 8, geometry=g, in_geometry=Euclidean())
        assert_finite([first, nn.Map(torch.relu, g), template(8, 4, geometry=g)], g, scale)


@every_geometry
@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
def test_32_layers_stay_finite_at_any_scale(make_geometry, scale):
    g = make_geometry()
    layers = [nn.GCNConv(6, 8, geometry=g, in_geometry=Euclidean())]
    for _ in range(31):
        layers += [nn.Map(torch.relu, g), nn.GCNConv(8, 8, geometry=g)]
    assert_finite(layers, g, scale)


@every_template
@pytest.mark.parametrize("name", [name for name in GEOMETRIES if name != "euclidean"])
def test_geometry_is_float32_under_autocast(template, name):
    g, x, index = GEOMETRIES[name](), torch.randn(20, 6) / 3, torch.randint(20, (2, 60))
    conv = template(6, 8, geometry=g, in_geometry=Euclidean())
    with torch.autocast("cpu", torch.bfloat16):
        out = conv(x, index)
    out.sum().backward()
    assert out.dtype == torch.float32 and g.check(out)
    assert 0 < compute_relative_error(out, conv(x, index).double()) < 0.05
