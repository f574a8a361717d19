"""Numerical edge cases: points far from the origin, nearly equal points and invalid values."""

import math

import pytest
import torch
from torch.testing import assert_close

from manifoldnn import Euclidean, Lorentz, Mixed, Poincare, Product, Sphere
from manifoldnn.geometry import conversions
from tests.mpmath_reference import sample_cluster

LORENTZ = Lorentz()


def make_point(*space):
    return LORENTZ.lift(torch.tensor([space], dtype=torch.float32))


def test_a_far_point_is_at_distance_zero_from_itself():
    x = make_point(3000, 4000).requires_grad_()
    distance = LORENTZ.dist(x, x.detach())
    assert distance == 0
    assert not torch.autograd.grad(distance, x)[0].any()


def test_nearly_equal_points_have_accurate_distances():
    for norm, offset, expected in (1, 0.0001, 0.0001), (100, 0.01, 0.00999996):
        distance = LORENTZ.dist(make_point(norm, 0), make_point(norm, offset))
        assert distance.item() == pytest.approx(expected, rel=1e-6)


def test_the_centroid_of_two_copies_is_the_point():
    x = make_point(3000, 4000)
    assert_close(LORENTZ.add(x, x), x)
    assert_close(LORENTZ.aggregate(x, torch.zeros(2, 2).long()), x)


@pytest.mark.parametrize(
    "jacobian", [torch.autograd.functional.jacobian, lambda f, v: torch.func.jacrev(f)(v)]
)
def test_log_has_the_identity_as_its_jacobian_at_the_origin(jacobian):
    for log in LORENTZ.log0, lambda x: LORENTZ.logmap(make_point(0, 0)[0], x)[1:]:
        assert_close(
            jacobian(lambda v, log=log: log(LORENTZ.lift(v)), torch.zeros(2)), torch.eye(2)
        )


def test_membership_accepts_far_points_and_rejects_the_lower_sheet():
    g = Lorentz(0.2)
    x = g.lift(torch.tensor([[1e7 / 3, 1e7 / 7]], dtype=torch.float64))
    assert g.check(x) and g.manifold.check_point_on_manifold(x)
    assert not g.manifold.check_point_on_manifold(-x)
    with pytest.raises(ValueError, match="row 0 must have time"):
        g.check(-x)
    with pytest.raises(ValueError, match="row 1 must be finite"):
        g.check(torch.cat([x, x * torch.nan]))


def test_transport_to_the_same_far_point_is_the_identity():
    x = LORENTZ.exp0(10 * torch.nn.functional.normalize(torch.randn(200, 3)))
    u = LORENTZ.logmap(x, x.roll(1, 0))
    assert_close(LORENTZ.transp(x, x, u), u)


def test_a_learned_curvature_stays_in_range():
    """The ends of two perpendicular unit vectors are √2 to 2 apart, so c tends to a bound."""
    for target in 2.0, 1.0:
        g = Lorentz(learnable=True)
        optimizer = torch.optim.Adam(g.parameters(), lr=0.5)
        for _ in range(200):
            optimizer.zero_grad()
            loss = (g.dist(*g.exp0(torch.eye(2))) - target).square()
            loss.backward()
            optimizer.step()
        assert loss.isfinite()
        assert (100 < g.c <= 1000) if target == 2 else (0.001 <= g.c < 0.01)


@pytest.mark.parametrize("bounded", [False, True])
def test_a_zero_linear_map_gives_the_origin(bounded):
    linear = Lorentz(0.25, bounded=bounded).linear(3, 2, in_geometry=Euclidean())
    for parameter in linear.weight, linear.bias:
        torch.nn.init.zeros_(parameter)
    out = linear(torch.randn(1, 3))
    out.sum().backward()
    assert out.tolist() == [[2, 0, 0]]
    assert linear.weight.grad.isfinite().all()


@pytest.mark.parametrize("geometry_class", [Lorentz, Poincare, Sphere])
def test_float64_data_gets_float64_accuracy(geometry_class):
    g, v = geometry_class(c=0.5).float(), torch.tensor([0.0006, 0.0008], dtype=torch.float64)
    assert_close(g.log0(g.exp0(v)), v, rtol=1e-15, atol=0)


def test_exp_is_finite_or_raises_with_its_limit():
    assert LORENTZ.exp0(torch.tensor([46.0, 0]))[1].item() == pytest.approx(math.sinh(46), rel=1e-6)
    with pytest.raises(ValueError, match="radius 89"):
        LORENTZ.exp0(torch.tensor([100.0, 0]))
    with pytest.raises(ValueError, match="radius 89"):
        LORENTZ.expmap(make_point(0, 0), torch.tensor([[0, 1000.0, 0]]))


@pytest.mark.parametrize("geometry_class", [Lorentz, Mixed, Poincare, Sphere])
@pytest.mark.parametrize("c", [-1, 0, math.inf, math.nan])
def test_an_invalid_curvature_is_rejected(geometry_class, c):
    with pytest.raises(ValueError, match="c must be positive and finite"):
        geometry_class(c)


@pytest.mark.parametrize("c", [0.05, 1.0, 7.0])
def test_conversions_are_isometries_that_commute(c):
    x = Lorentz(c).lift(sample_cluster(2, 1, 6, c=c)[:, 1:].double())
    ball, klein = conversions.hyperboloid_to_ball(x, c), conversions.hyperboloid_to_klein(x, c)
    assert_close(klein, x[:, 1:] / (x[:, :1] * c**0.5))
    assert_close(Poincare(c).dist(ball[0], ball[1:]), Lorentz(c).dist(x[0], x[1:]))
    assert_close(conversions.ball_to_hyperboloid(ball, c), x)
    assert_close(conversions.klein_to_hyperboloid(klein, c), x)
    assert_close(conversions.ball_to_klein(ball, c), klein)
    assert_close(conversions.klein_to_ball(klein, c), ball)
    with pytest.raises(ValueError, match="norm below"):
        conversions.ball_to_hyperboloid(x, c)


def test_a_product_splits_dimensions_in_proportion():
    g = Product([Lorentz(), Euclidean(), Sphere()], split=(2, 5, 1))
    assert [g.dimensions(k) for k in (8, 16, 3)] == [[2, 5, 1], [4, 10, 2], [1, 2, 0]]
    assert [factor.size(1) for factor in g.pieces(g.lift(torch.zeros(1, 8)))] == [3, 5, 2]
    with pytest.raises(ValueError, match="a positive integer"):
        Product(Lorentz(), Sphere(), split=(1, 0))


def test_a_vector_outside_the_ball_has_no_distance():
    assert Poincare().dist(torch.zeros(3), torch.ones(3)).isnan()
