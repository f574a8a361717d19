"""`torch.export` and ONNX compute what eager mode computes."""

import pytest
import torch
from torch.testing import assert_close

from manifoldnn import Euclidean, Lorentz, Poincare, Sphere, nn
from manifoldnn.models import GNN
from tests.parameters import make_edge_case_graph, perturb_parameters


def test_an_exported_mean_stays_a_mean():
    conv = nn.SAGEConv(1, 1, root_weight=False, bias=False)
    torch.nn.init.ones_(conv.lin_l.weight)
    inputs = torch.tensor([[0.0], [2.0], [4.0]]), torch.tensor([[1, 2], [0, 0]])
    assert torch.export.export(conv, inputs).module()(*inputs)[0].item() == 3


@pytest.mark.parametrize(
    ("conv", "geometry"),
    [("gcn", Poincare()), ("sage", Lorentz()), ("gated", Sphere()), ("gatv2", Euclidean())],
    ids=str,
)
def test_an_exported_model_runs_on_another_graph(conv, geometry):
    model = perturb_parameters(GNN(5, 6, 2, 3, conv=conv, geometry=geometry), 0.1).eval()
    x, edge_index = torch.randn(9, 5), make_edge_case_graph()
    exported = torch.export.export(model, (x, edge_index)).module()
    other_edge_index = torch.randint(9, edge_index.shape)
    assert_close(exported(x, other_edge_index), model(x, other_edge_index), atol=1e-5, rtol=1e-4)


def test_an_exported_pool_infers_the_number_of_graphs():
    pool, x = nn.Pool("mean", Lorentz()), Lorentz().lift(torch.randn(9, 4))
    exported = torch.export.export(pool, (x, torch.arange(9) // 3)).module()
    assert_close(exported(x, torch.arange(9) // 2), pool(x, torch.arange(9) // 2))


def test_an_onnx_model_runs_on_a_graph_of_another_size(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = perturb_parameters(GNN(5, 6, 2, 3, geometry=Lorentz()), 0.1).eval()
    path, dynamic = tmp_path / "model.onnx", torch.export.Dim.DYNAMIC
    example = torch.randn(9, 5), make_edge_case_graph()
    torch.onnx.export(model, example, path, dynamic_shapes=({0: dynamic}, {1: dynamic}))
    x, edge_index = torch.randn(20, 5), make_edge_case_graph(20, 70)
    inputs = {"x": x.numpy(), "edge_index": edge_index.numpy()}
    (out,) = onnxruntime.InferenceSession(path).run(None, inputs)
    assert_close(torch.from_numpy(out), model(x, edge_index), atol=1e-5, rtol=1e-4)


def test_an_exported_gcn_counts_a_repeated_self_loop_once():
    conv, inputs = nn.GCNConv(5, 4), (torch.randn(3, 5), torch.tensor([[0, 0, 1, 2], [0, 0, 0, 1]]))
    assert_close(torch.export.export(conv, inputs).module()(*inputs), conv(*inputs))
