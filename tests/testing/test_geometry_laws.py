"""Correct geometries pass the kit, and each defective one fails the law that it violates."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings

from manifoldnn import Euclidean, Geometry, Lorentz, Poincare
from manifoldnn.testing import LawViolation, check_geometry, geometries, list_geometry_laws
from tests.parameters import every_geometry


class Minimal(Geometry):
    """The hyperboloid, with only the two required methods."""

    def lift(self, v):
        return torch.cat([(1 + v.square().sum(-1, keepdim=True)).sqrt(), v], -1)

    def lower(self, x):
        return x[..., 1:]


class Centroid(Minimal):
    def embed(self, x):
        return x

    def project(self, s):
        squared_norm = s[..., :1].square() - s[..., 1:].square().sum(-1, keepdim=True)
        return self.lift(s[..., 1:] / squared_norm.clamp_min(1e-6).sqrt())


class InexactOrigin(Geometry):
    """Correct, although `lower(lift(0))` is 7e-18 and `dist(x, x)` is 1e-15."""

    def lift(self, v):
        return v + 0.05

    def lower(self, x):
        return x - 0.05 + 7e-18

    def dist(self, x, y):
        return ((x - y).square().sum(-1) + 1e-30).sqrt()


class DoubledLower(Minimal):
    def lower(self, x):
        return 2 * x[..., 1:]


class WrongColumnCount(Minimal):
    def columns(self, channels):
        return channels


class ScaledEmbed(Minimal):
    def embed(self, x):
        return 2 * self.lower(x)


class MissingProjection(Centroid):
    def project(self, s):
        return s


class NanGradientAtOrigin(Minimal):
    def lift(self, v):
        norm = v.square().sum(-1, keepdim=True).sqrt()
        return torch.cat([(1 + norm * norm).sqrt(), v], -1)


class AddIgnoresWeights(Minimal):
    def add(self, *points, weights=None):
        return super().add(*points)


class BiasLeavesManifold(Minimal):
    def shift(self, x, bias):
        return x if bias is None else x + torch.nn.functional.pad(bias, (1, 0))


class MapOnAmbientColumns(Minimal):
    def map(self, function, x):
        return function(x)


class ExpWithoutLog(Minimal):
    def exp0(self, v):
        return self.lift(v.sinh())


class DetachedTime(Minimal):
    def lift(self, v):
        return torch.cat([super().lift(v.detach())[..., :1], v], -1)


class SquaredDistance(Minimal):
    def dist(self, x, y):
        return (self.lower(x) - self.lower(y)).square().sum(-1)


class DistanceOfAnotherMetric(Geometry):
    lift = lower = staticmethod(torch.clone)
    manifold = property(lambda self: Euclidean().manifold)

    def dist(self, x, y):
        return 2 * super().dist(x, y)


class ReversedEdges(Minimal):
    def aggregate(self, x, edge_index, edge_weight=None):
        return super().aggregate(x, edge_index.flip(0), edge_weight)


class Overflowing(Geometry):
    lift, lower = staticmethod(torch.sinh), staticmethod(torch.asinh)


class NormOverAllRows(Minimal):
    def lift(self, v):
        return torch.cat([(1 + v.square().sum()).sqrt().expand_as(v[..., :1]), v], -1)


class InPlaceLift(Geometry):
    def lift(self, v):
        return v.mul_(2)

    def lower(self, x):
        return x / 2


class FlatButDeclaredHyperbolic(Minimal):
    hyperbolic = True

    def to_hyperboloid(self, x):
        return x.double()


class EndingDropsBias(Minimal):
    def ending(self, bias=None, relu=False):
        return super().ending(None, relu)


DEFECTS = {
    "lower inverts lift": DoubledLower,
    "lift gives points": WrongColumnCount,
    "project inverts embed": ScaledEmbed,
    "projected sums are points": MissingProjection,
    "gradients are finite at the origin": NanGradientAtOrigin,
    "add is the projected sum": AddIgnoresWeights,
    "linear maps and biases give points": BiasLeavesManifold,
    "map acts on coordinates": MapOnAmbientColumns,
    "log0 inverts exp0": ExpWithoutLog,
    "gradients match finite differences": DetachedTime,
    "dist is a metric": SquaredDistance,
    "exp and log follow geodesics": DistanceOfAnotherMetric,
    "aggregate is the projected weighted sum": ReversedEdges,
    "float32 stays finite at any scale": Overflowing,
    "rows are independent": NormOverAllRows,
    "inputs are not modified": InPlaceLift,
    "to_hyperboloid is an isometry": FlatButDeclaredHyperbolic,
    "fused path equals the definition": EndingDropsBias,
}


@every_geometry
def test_builtin_geometries_pass(make_geometry):
    check_geometry(make_geometry(), max_examples=5)


@settings(max_examples=5, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(geometries())
def test_generated_geometries_pass(geometry):
    check_geometry(geometry, max_examples=1)


@pytest.mark.parametrize("cls", [Minimal, Centroid, InexactOrigin])
def test_correct_custom_geometries_pass(cls):
    check_geometry(cls(), max_examples=5)


@pytest.mark.parametrize(("name", "cls"), DEFECTS.items(), ids=DEFECTS)
def test_defective_geometry_fails_its_law(name, cls):
    (law,) = (law for law in list_geometry_laws(cls(), max_examples=1) if law.name == name)
    with pytest.raises(LawViolation, match="Smallest failing case") as caught:
        law.check()
    assert caught.value.law == name


def test_every_law_has_a_defective_geometry():
    laws = list_geometry_laws(Lorentz()) + list_geometry_laws(Poincare())
    assert {law.name for law in laws} == set(DEFECTS)


def test_laws_that_restate_default_methods_are_omitted():
    names = {str(law) for law in list_geometry_laws(Minimal())}
    assert names.isdisjoint({"add is the projected sum", "map acts on coordinates"})
    assert "log0 inverts exp0" not in names


def test_violation_reports_every_failed_law():
    class TwoDefects(SquaredDistance, MapOnAmbientColumns):
        pass

    with pytest.raises(LawViolation) as caught:
        check_geometry(TwoDefects(), max_examples=1)
    expected = ["map acts on coordinates", "dist is a metric"]
    assert [violation.law for violation in caught.value.violations][:2] == expected
    assert caught.value.law == expected[0]
    assert all(f"breaks the law '{name}'" in str(caught.value) for name in expected)


def test_failing_case_is_shrunk():
    with pytest.raises(LawViolation) as caught:
        list_geometry_laws(DoubledLower())[0].check()
    assert caught.value.case["v"].shape == (1, 1)


def test_skip_omits_a_law_and_rejects_unknown_names():
    check_geometry(SquaredDistance(), skip=["dist is a metric"], max_examples=1)
    with pytest.raises(ValueError, match=r"unknown laws: \['metric'\].*'dist is a metric'"):
        check_geometry(SquaredDistance(), skip="metric")


@pytest.mark.parametrize("tolerance", [{"rtol": 1e-3}, {"atol": 1e-3}], ids=str)
def test_tolerance_accepts_an_approximate_inverse(tolerance):
    class Approximate(Minimal):
        def lower(self, x):
            return 1.0001 * x[..., 1:]

    list_geometry_laws(Approximate(), max_examples=1, **tolerance)[0].check()
    with pytest.raises(LawViolation, match="lower inverts lift"):
        list_geometry_laws(Approximate(), max_examples=1)[0].check()


def test_check_preserves_the_geometry_and_the_random_state():
    geometry, state = Lorentz(learnable=True), torch.get_rng_state()
    check_geometry(geometry, max_examples=1)
    (parameter,) = geometry.parameters()
    assert parameter.dtype == torch.float32 and parameter.grad is None
    assert torch.equal(torch.get_rng_state(), state)
