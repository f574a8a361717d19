"""A subclass of a built-in geometry equals a plain `Geometry` with the same methods."""

from functools import cache

import geoopt
import pytest
import torch
from torch.testing import assert_close

from manifoldnn import (
    Euclidean,
    Geometry,
    GeooptGeometry,
    Lorentz,
    Mixed,
    Poincare,
    Product,
    Sphere,
    Stereographic,
    nn,
)
from manifoldnn.models import GNN
from tests.parameters import make_edge_case_graph, perturb_parameters

# The methods that each built-in defines mathematically. All others must follow from the defaults.
HYPERBOLOID_METHODS = ("embed", "project", "dist", "exp0", "log0", "contains")
BUILTINS = {
    Euclidean: ((), ("contains",)),
    Lorentz: ((0.7,), HYPERBOLOID_METHODS),
    Mixed: ((0.7,), (*HYPERBOLOID_METHODS, "shift")),
    Poincare: ((0.7,), ("place", "shift", "dist", "contains")),
    Sphere: ((0.7,), ("embed", "project", "readout", "dist", "contains")),
    Stereographic: ((0.7,), ("place", "shift", "dist", "exp0", "contains")),
    GeooptGeometry: ((geoopt.Sphere(),), ("dist", "contains")),
    Product: ((Lorentz(), Sphere(0.5)), HYPERBOLOID_METHODS),
}
POINT_METHODS = ("project", "place", "shift", "map", "exp0", "aggregate", "aggregate_with", "add")
HEAD_METHODS = ("split_heads", "concat_heads")
VECTOR_METHODS = ("lower", "embed", "readout", "dots", "log0", "dist", "pair_dist")


def create_override(base, name, builtin):
    """Return a method that changes the result of `base`'s, and keeps points valid."""

    def run_override(self, *args, **kwargs):
        if name == "lift":
            return base.lift(self, 0.8 * args[0])
        if name == "linear":
            linear = base.linear(self, *args, **kwargs)
            return nn.Sequential(linear, nn.Map(torch.tanh, self))
        out = getattr(base, name)(self, *args, **kwargs)
        return 0.8 * out if name in VECTOR_METHODS else builtin.lift(0.8 * builtin.lower(out))

    return run_override


def create_plain_geometry(subclass, method_names, name, override):
    """Return a direct subclass of `Geometry`, which can inherit no fast path."""
    methods = {n: lambda self, *args, n=n: getattr(subclass, n)(*args) for n in method_names}
    if name not in method_names:
        methods[name] = override
    methods["takes_centroids"] = subclass.takes_centroids
    return type("Plain", (Geometry,), methods)()


def run_layers(geometry):
    """Return the outputs and the input's gradient of models that use every method."""
    torch.manual_seed(1)
    x, index = torch.randn(9, 4, dtype=torch.float64, requires_grad=True), make_edge_case_graph()
    options = {"geometry": geometry, "residual": False}
    models = [
        GNN(4, 4, 2, 3, conv="gcn", **options),
        GNN(4, 4, 2, 3, conv="sage", head="linear", **options),
        GNN(4, 4, 2, 3, conv="gated", head="distance", **options),
        GNN(4, 4, 2, 4, conv="gat", heads=2, **options),
        GNN(4, 4, 2, 3, conv="gin", norm="layer", **options),
    ]
    outputs = [perturb_parameters(model.double(), 0.1)(x / 2, index) for model in models]
    points = models[0].embed(x / 2, index)
    for decoder in nn.FermiDirac(geometry=geometry).double(), nn.InnerProduct(geometry):
        outputs.append(decoder(points, index))
    outputs.append(nn.Pool("mean", geometry)(points))
    return outputs, torch.autograd.grad(sum(out.sin().sum() for out in outputs), x)


@cache
def compute_builtin_gradient(base):
    return run_layers(base(*BUILTINS[base][0]))[1][0]


@pytest.mark.parametrize("name", ["lift", "linear", *POINT_METHODS, *HEAD_METHODS, *VECTOR_METHODS])
@pytest.mark.parametrize("base", BUILTINS)
def test_every_layer_honors_an_override(base, name):
    arguments, method_names = BUILTINS[base]
    builtin = base(*arguments)
    overrides = {name: create_override(base, name, builtin), "contains": Mixed.contains}
    subclass = type("Subclass", (base,), overrides)(*arguments)
    override = create_override(Geometry, name, builtin)
    if base is Product and name != "lower":
        method_names += ("readout",)
    plain = create_plain_geometry(subclass, ("lift", "lower", *method_names), name, override)
    actual = run_layers(subclass)
    assert_close(actual, run_layers(plain))
    assert not torch.allclose(actual[1][0], compute_builtin_gradient(base))


def test_the_bias_of_a_ball_is_lifted_by_an_overridden_lift():
    class Halved(Poincare):
        def lift(self, v):
            return super().lift(v / 2)

    v, bias = torch.randn(5, 3), torch.randn(3)
    assert_close(Halved().place(v, bias), Poincare().place(v / 2, bias / 2))


def test_an_override_that_calls_super_uses_the_other_overrides():
    class Doubled(Lorentz):
        def lift(self, v):
            return super().lift(2 * v)

        def place(self, v, bias):
            return super().place(v, bias)

    v, bias = torch.randn(5, 3), torch.randn(3)
    assert_close(Doubled().place(v, bias)[:, 1:], 2 * (v + bias))
