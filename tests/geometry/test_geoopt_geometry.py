"""geoopt's manifolds as geometries."""

import json

import geoopt
import pytest
import torch
from torch.testing import assert_close

from manifoldnn import (
    GeooptGeometry,
    Lorentz,
    Poincare,
    Product,
    Sphere,
    Stereographic,
    nn,
    register_geometry,
)
from manifoldnn.models import GNN
from manifoldnn.serialization import from_json, to_json
from manifoldnn.tasks import Model, train
from manifoldnn.testing import check_geometry, check_layer

MANIFOLDS = {
    "euclidean": geoopt.Euclidean,
    "ball": lambda: geoopt.PoincareBall(0.7, learnable=True),
    "lorentz": lambda: geoopt.Lorentz(0.7, learnable=True),
    "sphere": geoopt.Sphere,
    "stereographic": lambda: geoopt.Stereographic(0.5),
    "scaled": lambda: geoopt.Scaled(geoopt.Sphere(), 2.0, learnable=True),
}
every_manifold = pytest.mark.parametrize("make_manifold", MANIFOLDS.values(), ids=MANIFOLDS)


class CustomManifold(geoopt.Euclidean):
    """A manifold that geoopt does not ship."""


@every_manifold
def test_adapted_manifolds_pass_the_kit(make_manifold):
    geometry = GeooptGeometry(make_manifold())
    # geoopt's own transport on a sphere is a projection, not parallel transport.
    skip = ["exp and log follow geodesics"] if "Sphere" in repr(geometry) else []
    check_geometry(geometry, max_examples=3, skip=skip)
    check_layer(nn.GCNConv(3, 4, geometry=geometry), max_examples=1)


@pytest.mark.parametrize("norm", [0.0, 1e-6, 9e-4, 2e-3, 1.0, 2.5])
@pytest.mark.parametrize(
    ("manifold", "builtin"),
    [
        (geoopt.PoincareBall(), Poincare()),
        (geoopt.Lorentz(2.0), Lorentz(0.5)),
        (geoopt.Sphere(), Sphere()),
        (type("CustomSphere", (geoopt.Sphere,), {})(), Sphere()),
        (type("CustomLorentz", (geoopt.Lorentz,), {})(2.0), Lorentz(0.5)),
    ],
    ids=["ball", "lorentz", "sphere", "custom sphere", "custom lorentz"],
)
def test_float32_values_and_gradients_match_the_builtin_geometry(manifold, builtin, norm):
    v = (norm * torch.nn.functional.normalize(torch.randn(2, 3))).requires_grad_()
    results = []
    for g in GeooptGeometry(manifold), builtin:
        x = g.exp0(v)
        outputs = x, g.log0(x), g.dist(x[0], x[1])
        results.append([*outputs, *torch.autograd.grad(sum(map(torch.sum, outputs)), v)])
    assert_close(*results, rtol=1e-4, atol=1e-5)


@every_manifold
def test_geoopts_manifolds_are_saved_and_reloaded(make_manifold):
    geometry = GeooptGeometry(make_manifold())
    data = json.dumps(to_json(geometry))
    with torch.no_grad():
        for parameter in geometry.parameters():
            parameter += 0.1 * parameter.requires_grad
    assert json.dumps(to_json(geometry)) == data
    restored, v = from_json(json.loads(data)), torch.randn(4, 3)
    restored.load_state_dict(geometry.state_dict())
    assert repr(restored) == repr(geometry)
    assert torch.equal(restored.lift(v), geometry.lift(v))


def test_trained_model_is_reloaded_with_its_learned_curvatures(tmp_path):
    ball = GeooptGeometry(geoopt.PoincareBall(0.5, learnable=True))
    geometry = Product(ball, Stereographic(0.0, learnable=True))
    model = train(
        "karate", conv="gcn", geometry=geometry, head="distance", epochs=10, progress=False
    )
    model.save(tmp_path / "model")
    restored = Model.load(tmp_path / "model")
    assert repr(restored.geometry) == repr(model.geometry) != repr(geometry)
    assert torch.equal(restored.embed("karate"), model.embed("karate"))


def test_custom_manifold_is_saved_through_a_registered_subclass(isolated_registry):
    with pytest.raises(ValueError, match="cannot be saved"):
        to_json(GeooptGeometry(CustomManifold(ndim=1)))

    @register_geometry("custom")
    class CustomGeometry(GeooptGeometry):
        def __init__(self):
            super().__init__(CustomManifold(ndim=1))

    assert type(from_json(to_json(CustomGeometry())).manifold) is CustomManifold


def test_description_cannot_name_another_class():
    with pytest.raises(ValueError, match="not 'ManifoldParameter'"):
        GeooptGeometry({"class": "ManifoldParameter"})


def test_learned_curvature_gets_a_gradient_and_is_reset():
    manifold = geoopt.Lorentz(2.0, learnable=True)
    model = GNN(3, 4, 2, 2, geometry=Product(GeooptGeometry(manifold), Sphere()), head="distance")
    model(torch.randn(4, 3), torch.tensor([[0, 1, 2], [1, 2, 3]])).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert manifold.k.dtype == torch.float32 and manifold.k != 2
    model.reset_parameters()
    assert manifold.k == 2


def test_geometries_match_only_with_equal_fixed_curvatures():
    def make_ball(*args):
        return GeooptGeometry(geoopt.PoincareBall(*args))

    assert make_ball(0.5).matches(make_ball(0.5))
    assert not make_ball(0.5).matches(make_ball(0.6))
    assert not make_ball(0.5, True).matches(make_ball(0.5, True))


@pytest.mark.parametrize(
    "manifold",
    [
        geoopt.Stiefel(),
        geoopt.ProductManifold((geoopt.Sphere(), 3)),
        geoopt.Sphere(intersection=torch.eye(3)[:, 1:]),
    ],
    ids=["matrices", "product", "subspace"],
)
def test_unsupported_manifold_raises(manifold):
    with pytest.raises(ValueError, match="cannot adapt"):
        GeooptGeometry(manifold)
