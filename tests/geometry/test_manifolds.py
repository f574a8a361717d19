"""`geometry.manifold` satisfies geoopt's `Manifold` contract in every geometry."""

import copy
import inspect
import pickle

import geoopt
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from manifoldnn import Euclidean, Lorentz, Mixed, Poincare, Product, Sphere, Stereographic

GEOMETRIES = {
    "euclidean": Euclidean,
    "mixed": lambda: Mixed(0.5),
    "lorentz": lambda: Lorentz(2.0, learnable=True),
    "poincare": lambda: Poincare(0.7, learnable=True),
    "sphere": lambda: Sphere(1.5),
    "stereographic": lambda: Stereographic(0.5, learnable=True),
    "product": lambda: Product(
        Lorentz(), Product(Sphere(0.5), Euclidean()), Poincare(), split=(1, 2, 1)
    ),
}
every_geometry = pytest.mark.parametrize("make_geometry", GEOMETRIES.values(), ids=GEOMETRIES)

# The methods of `geoopt.Manifold` whose required arguments are points x, y and vectors u, v.
CONTRACT_METHODS = [
    name
    for name, method in inspect.getmembers(geoopt.Manifold, inspect.isfunction)
    if name in vars(geoopt.Manifold)
    and not name.startswith("_")
    and {"x", "u"} & inspect.signature(method).parameters.keys()
]


def make_arguments(geometry, dtype=torch.float64):
    """Return points x and y, and the tangent vectors u and v at x."""
    x, y, *targets = geometry.lift(torch.randn(4, 6, 4, dtype=dtype) / 4).detach()
    u, v = (geometry.logmap(x, target).detach() for target in targets)
    return {"x": x, "y": y, "u": u, "v": v}


def select_arguments(method, arguments):
    return {
        name: arguments[name] for name in inspect.signature(method).parameters if name in arguments
    }


def fit_points(
    geometry, start, target, optimizer_class=geoopt.optim.RiemannianAdam, lr=0.2, steps=300
):
    """Return the largest distance to `target` after the optimization."""
    points = geoopt.ManifoldParameter(start.detach(), manifold=geometry.manifold)
    optimizer = optimizer_class([points], lr=lr, stabilize=10)
    for _ in range(steps):
        optimizer.zero_grad()
        geometry.dist(points, target.detach()).square().sum().backward()
        optimizer.step()
    assert geometry.check(points)
    return geometry.dist(points, target).max()


@pytest.mark.parametrize(("geometry", "norm"), [(Lorentz(), 7), (Poincare(), 3.5)], ids=str)
def test_riemannian_adam_converges_at_radius_7_in_float32(geometry, norm):
    start, target = geometry.exp0(norm * F.normalize(torch.randn(2, 50, 5), dim=-1))
    assert fit_points(geometry, start, target) < 0.01


@every_geometry
@pytest.mark.parametrize(
    "optimizer_class", [geoopt.optim.RiemannianAdam, geoopt.optim.RiemannianSGD]
)
def test_optimizers_converge(make_geometry, optimizer_class):
    geometry = make_geometry()
    start, target = geometry.lift(torch.randn(2, 5, 4) / 3)
    assert fit_points(geometry, start, target, optimizer_class, lr=0.1, steps=80) < 0.05


@every_geometry
def test_methods_accept_geoopts_keywords_and_batch_axes(make_geometry):
    geometry = make_geometry()
    arguments = make_arguments(geometry)
    assert {"norm", "retr_transp", "check_vector_on_tangent"} < set(CONTRACT_METHODS)
    for name in CONTRACT_METHODS:
        method = getattr(geometry.manifold, name)
        keywords = select_arguments(getattr(geoopt.Manifold, name), arguments)
        result = method(**keywords)
        if "check" in name:
            assert result in (True, None), name
            continue
        assert_close(result, method(*keywords.values()), msg=name)
        batched = method(**{key: value.unflatten(0, (2, 3)) for key, value in keywords.items()})
        last = batched[-1] if isinstance(batched, tuple) else batched
        assert_close(
            last.flatten(0, 1), result[-1] if isinstance(result, tuple) else result, msg=name
        )


@every_geometry
def test_methods_are_consistent_with_each_other(make_geometry):
    geometry = make_geometry()
    manifold, (x, y, u, v) = geometry.manifold, make_arguments(geometry).values()
    end, transported = manifold.expmap_transp(x, u, v)
    assert_close(manifold.dist(x, end), manifold.norm(x, u))
    assert_close(manifold.dist2(x, end, keepdim=True), manifold.inner(x, u, keepdim=True))
    assert_close(
        manifold.inner(end, transported, -manifold.logmap(end, x)), manifold.inner(x, v, u)
    )
    assert_close(manifold.transp_follow_retr(x, u, v), transported)
    assert_close(manifold.proju(x, u), u)
    assert manifold.check_vector_on_tangent(end, transported)
    assert manifold.inner(x, u[0]).shape == manifold.dist(x, y[0]).shape == (6,)
    gradient = torch.randn_like(x)
    assert_close(manifold.inner(x, manifold.egrad2rgrad(x, gradient), u), (gradient * u).sum(-1))


@every_geometry
def test_manifold_parameter_methods_call_the_manifold(make_geometry):
    geometry = make_geometry()
    x, y, u, v = make_arguments(geometry).values()
    point = geoopt.ManifoldParameter(x, manifold=geometry.manifold)
    calls = {"logmap": [y], "transp": [y, v]}
    calls |= dict.fromkeys(["expmap", "retr", "inner", "proju"], [u])
    calls |= dict.fromkeys(["retr_transp", "expmap_transp", "transp_follow_expmap"], [u, v])
    for name, arguments in calls.items():
        expected = getattr(geometry.manifold, name)(x, *arguments)
        assert_close(getattr(point, name)(*arguments), expected, msg=name)
    assert_close(point.dist(y, p="g"), geometry.dist(x, y))


@every_geometry
def test_norm_and_distance_have_finite_gradients_at_zero(make_geometry):
    geometry = make_geometry()
    x = make_arguments(geometry)["x"].requires_grad_()
    zero, manifold = torch.zeros_like(x).requires_grad_(), geometry.manifold
    outputs = [manifold.norm(x, zero), manifold.expmap(x, zero)]
    outputs += [manifold.dist(x, x), manifold.logmap(x, x)]
    gradients = torch.autograd.grad(sum(map(torch.sum, outputs)), [x, zero])
    assert all(gradient.isfinite().all() for gradient in gradients)


@every_geometry
def test_origin_and_random_points_belong_to_the_manifold(make_geometry):
    geometry = make_geometry().double()
    manifold, columns = geometry.manifold, geometry.columns(4)
    assert not geometry.lower(manifold.origin(3, columns)).any()
    for points in manifold.origin((3, columns)), manifold.random(3, columns):
        assert points.shape == (3, columns) and points.dtype == (manifold.dtype or torch.float32)
        assert manifold.check_point_on_manifold(points)
        assert geoopt.ManifoldParameter(points, manifold=geometry.manifold).manifold is manifold


@pytest.mark.parametrize("name", ["mixed", "lorentz", "poincare", "sphere", "product"])
def test_point_check_uses_the_tolerances(name):
    geometry = GEOMETRIES[name]()
    v = torch.full((2, 4), 5.0 if name == "poincare" else 0.3)
    x, check = 1.001 * geometry.lift(v).detach(), geometry.manifold.check_point_on_manifold
    assert not check(x) and not check(x * torch.inf, atol=1)
    assert check(x, atol=0.01, rtol=0) and check(x, atol=0, rtol=0.01)


@every_geometry
def test_scaled_manifold_multiplies_distances(make_geometry):
    geometry = make_geometry()
    scaled, (x, y, u, _) = geoopt.Scaled(geometry.manifold, 2), make_arguments(geometry).values()
    assert_close(scaled.dist(x, y, keepdim=True)[:, 0], 2 * geometry.dist(x, y))
    assert_close(scaled.expmap(x, 2 * u), geometry.expmap(x, u))


@pytest.mark.parametrize(
    ("geometry", "reference"),
    [
        (Lorentz(0.5), geoopt.Lorentz(torch.tensor(2.0).double())),
        (Poincare(0.5), geoopt.PoincareBall(torch.tensor(0.5).double())),
        (Stereographic(0.5), geoopt.Stereographic(torch.tensor(0.5).double())),
        (Sphere(), geoopt.SphereExact()),
    ],
    ids=["lorentz", "poincare", "stereographic", "sphere"],
)
def test_every_method_of_geoopts_class_agrees_with_it_near_the_origin(geometry, reference):
    arguments = make_arguments(geometry)
    arguments |= {"z": arguments["y"].flip(0), "p": arguments["y"], "a": arguments["u"]}
    arguments |= {"w": arguments["v"], "xs": arguments["x"]}
    arguments |= {"t": torch.tensor(0.3).double(), "r": torch.tensor(1.5).double()}
    arguments |= {"m": torch.eye(4).double().roll(1, 0), "fn": torch.tanh}
    # geoopt's retractions are first order, and its transport on the sphere is a projection.
    excluded = ("retr", "check", "subspace") + (("transp",) if isinstance(geometry, Sphere) else ())
    manifold, compared_count = geometry.manifold, 0
    for name, method in inspect.getmembers(reference, inspect.ismethod):
        keywords = select_arguments(method, arguments)
        if hasattr(torch.nn.Module, name) or not keywords or any(word in name for word in excluded):
            continue
        if name in ("expmap0", "transp0"):
            keywords["u"] = reference.logmap0(arguments["x"])
        if name == "geodesic_unit":
            keywords["u"] = keywords["u"] / manifold.norm(keywords["x"], keywords["u"])[:, None]
        if "keepdim" in inspect.signature(method).parameters:
            keywords["keepdim"] = True
        expected = method(**copy.deepcopy(keywords))
        assert_close(getattr(manifold, name)(**keywords), expected, atol=1e-6, rtol=1e-6, msg=name)
        compared_count += 1
    assert isinstance(manifold, geoopt.Sphere if isinstance(geometry, Sphere) else type(reference))
    assert compared_count >= 10


@pytest.mark.parametrize("geometry", [Lorentz(), Poincare()], ids=str)
def test_dim_selects_the_axis_of_the_columns(geometry):
    manifold, (x, y, u, _) = geometry.manifold, make_arguments(geometry).values()
    assert_close(manifold.expmap(x.T, u=u.T, dim=0), manifold.expmap(x, u).T)
    assert_close(manifold.dist(x.T, y.T, dim=0, keepdim=True), manifold.dist(x, y)[None])


def test_lorentz_norm_at_radius_7_6_is_exact_or_raises():
    geometry, expected = Lorentz(), torch.tensor(2.0).log()
    x, y = geometry.lift(torch.tensor([[1000.0], [2000.0]]))
    u = geometry.logmap(x, y)
    assert_close(geometry.manifold.norm(x, u), expected)
    assert_close(geometry.manifold.norm(geometry.logmap(x.double(), y.double())).float(), expected)
    with pytest.raises(ValueError, match=r"norm\(x, u\)"):
        geometry.manifold.norm(u)


def test_mobius_operations_do_not_clip_float32_points_at_radius_9():
    geometry = Poincare(0.7)
    manifold, x = geometry.manifold, geometry.exp0(5.4 * F.normalize(torch.randn(8, 3)))
    zero, one = torch.zeros(3), torch.tensor(1.0)
    for result in (
        manifold.mobius_add(x, zero),
        manifold.mobius_coadd(x, zero),
        manifold.mobius_scalar_mul(one, x),
        manifold.mobius_matvec(torch.eye(3), x),
        manifold.mobius_fn_apply_chain(x, torch.neg, torch.neg),
        manifold.geodesic(one, zero, x),
    ):
        assert result.dtype == torch.float32 and geometry.dist(result, x).max() < 0.01


def test_manifold_follows_the_curvature_dtype_and_device():
    geometry = Lorentz(0.5, learnable=True)
    manifold = geometry.manifold
    torch.nn.init.ones_(geometry.curvature.drift)
    assert manifold.k.item() == pytest.approx(1 / geometry.c.item()) != pytest.approx(2)
    assert torch.autograd.grad(manifold.k, geometry.curvature.drift)[0] < 0
    assert manifold.origin(2, 3).dtype == manifold.dtype == torch.float32
    geometry.double()
    assert manifold.random_normal(2, 3).dtype == manifold.dtype == torch.float64
    assert geometry.check(manifold.random_normal(2, 3))
    geometry.to("meta")
    assert manifold.k.device.type == manifold.device.type == "meta"


@every_geometry
def test_cached_manifold_adds_no_submodule_and_follows_copies(make_geometry):
    geometry = make_geometry()
    modules, keys = list(geometry.modules()), list(geometry.state_dict())
    assert geometry.manifold is geometry.manifold
    assert (list(geometry.modules()), list(geometry.state_dict())) == (modules, keys)
    assert geometry.matches(make_geometry()) == make_geometry().matches(make_geometry())
    x = geoopt.ManifoldParameter(geometry.lift(torch.randn(3, 4)), manifold=geometry.manifold)
    for copied, copied_x in copy.deepcopy((geometry, x)), pickle.loads(pickle.dumps((geometry, x))):
        assert copied_x.manifold is copied.manifold is not geometry.manifold
        assert_close(copied.manifold.dist(copied_x[0], copied_x[1]), geometry.dist(x[0], x[1]))
