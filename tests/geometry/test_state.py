"""The state of a geometry: saving, matching, resetting, dtypes and torch's transforms."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from manifoldnn import Lorentz, Poincare, Product
from manifoldnn.models import GNN
from tests.geometry.scaled import Scaled
from tests.parameters import every_geometry, make_edge_case_graph


def test_a_state_dict_of_another_curvature_is_rejected():
    state = GNN(3, 4, geometry=Lorentz(0.1)).state_dict()
    GNN(3, 4, geometry=Lorentz(0.1)).load_state_dict(state)
    with pytest.raises(RuntimeError, match="saved with c=0.1, but this geometry has c=1"):
        GNN(3, 4, geometry=Lorentz(1.0)).load_state_dict(state)


def test_a_state_dict_without_curvatures_loads():
    saved, model = (GNN(3, 4, geometry=Lorentz(0.1)) for _ in range(2))
    model.load_state_dict({k: v for k, v in saved.state_dict().items() if "curvature" not in k})
    assert_close(model.state_dict(), saved.state_dict())


def test_geometries_match_only_if_their_constants_do():
    assert Scaled(2.0).matches(Scaled())
    assert Lorentz().matches(Lorentz(bounded=True))
    assert not Scaled(2.0).matches(Scaled(3.0))
    assert not Lorentz(1.0).matches(Lorentz(1.0 + 1e-9))
    assert not Scaled(learnable=True).matches(Scaled(learnable=True))
    assert not Product(Scaled(2.0)).matches(Product(Scaled(3.0)))
    assert repr(Scaled(3.0, learnable=True)) == "Scaled(3.0, learnable=True)"


def test_learned_parameters_are_reset_to_their_initial_values():
    geometry = Product(Scaled(3.0, learnable=True), Lorentz(0.5, learnable=True))
    for parameter in geometry.parameters():
        parameter.data += 1
    geometry.reset_geometry()
    assert (geometry.factors[0].factor.item(), geometry.factors[1].c.item()) == (3.0, 0.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_ball_rejects_half_precision(dtype):
    with pytest.raises(TypeError, match=str(dtype)):
        Poincare().exp0(torch.tensor([4.0, 0.0], dtype=dtype))
    model = GNN(3, 4, geometry=Poincare()).to(dtype)
    with pytest.raises(TypeError, match=str(dtype)):
        model(torch.randn(9, 3, dtype=dtype), make_edge_case_graph())


@every_geometry
@pytest.mark.parametrize("conv", ["gcn", "gated"])
def test_forward_mode_and_batched_gradients_match_finite_differences(conv, make_geometry):
    options = {"geometry": make_geometry(), "head": "distance", "act": "tanh"}
    model = GNN(3, 4, 2, 2, conv=conv, **options).double()
    (x, direction), index = torch.randn(2, 9, 3, dtype=torch.float64) / 2, make_edge_case_graph()
    with torch.no_grad():
        expected = (model(x + 1e-6 * direction, index) - model(x - 1e-6 * direction, index)) / 2e-6
        with forward_ad.dual_level():
            dual = model(forward_ad.make_dual(x, direction), index)
            tangent = forward_ad.unpack_dual(dual).tangent
    jacobian = torch.autograd.functional.jacobian(lambda x: model(x, index), x, vectorize=True)
    for actual in tangent, (jacobian * direction).sum((2, 3)):
        assert_close(actual, expected, rtol=1e-5, atol=1e-6)


def test_make_fx_records_the_operations_of_a_kernel():
    geometry, v = Lorentz(), torch.randn(5, 3)
    traced = make_fx(lambda v: geometry.lift(v))(torch.zeros(5, 3))
    assert_close(traced(v)[:, 0], (1 + v.square().sum(1)).sqrt())
