"""What the conformance suite does not cover of the Triton backend."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.utils import softmax

from benchmarks.workloads import TwoLayers, create_training_step
from manifoldnn import Adjacency, Lorentz, use_backend
from manifoldnn.geometry.fusion.points import PlacedPoints, evaluate_points
from manifoldnn.geometry.fusion.sums import sum_gated
from manifoldnn.geometry.math.rows import RowMap
from manifoldnn.kernels.backend import get_backend
from manifoldnn.kernels.expression import FUNCTIONS
from manifoldnn.models import GNN
from tests.parameters import (
    GEOMETRIES,
    TEMPLATES,
    make_edge_case_graph,
    perturb_parameters,
    to_dense_matrix,
)

launch = pytest.importorskip("manifoldnn.kernels.triton_backend.launch", exc_type=ImportError)
on_triton = pytest.mark.usefixtures("triton_backend")


def make_graph_with_hubs():
    """Rows that start, end and lie on the boundaries of the chunks, with empty rows between."""
    degrees = torch.tensor([128, 0, 127, 1, 257, 255, 0, 3, 400, 0, 130, 0])
    targets = torch.repeat_interleave(degrees)
    index = torch.stack([torch.randint(12, targets.shape), targets])
    return index[:, torch.randperm(len(targets))]


@on_triton
@pytest.mark.parametrize(("width", "sorts_rows"), [(5, False), (8, True)])
def test_rows_that_span_chunks_match_dense_formulas(width, sorts_rows, monkeypatch):
    if sorts_rows:
        monkeypatch.setattr("manifoldnn.kernels.triton_backend.spmm._MIN_ORDERED_EDGES", 0)
    index = make_graph_with_hubs()
    graph, (j, i), weight = Adjacency(index), index, torch.rand(index.size(1), 2).double()
    key, query, value = x = torch.randn(3, 12, 2, width, dtype=torch.float64)
    heads = [to_dense_matrix(index, 12, weight[:, h]) @ value[:, h] for h in range(2)]
    assert_close(graph.with_weights(weight).sum(value), torch.stack(heads, 1))
    assert_close(graph.dots(query, key), (key[i] * query[j]).sum(-1))
    key, query, value = x.flatten(2).requires_grad_().unbind()
    messages = (key[i] + query[j]).sigmoid() * value[j]
    results = graph.gated_sum(key, query, value), torch.zeros_like(key).index_add(0, i, messages)
    assert_close(*[(y, torch.autograd.grad(y.sin().sum(), (key, query, value))) for y in results])


@on_triton
@pytest.mark.parametrize("offsets", [(0, 0, 0), (1, 0, 0), (0, 2, 0), (0, 0, 3)])
def test_gated_sums_accept_any_alignment_and_skip_the_keys_of_empty_rows(offsets):
    j, i = index = torch.tensor([[0, 1, 2, 2], [1, 1, 2, 0]])
    key, query, value = (torch.randn(offset + 32)[offset:].view(4, 8) for offset in offsets)
    key[3] = torch.nan
    expected = torch.zeros(4, 8).index_add(0, i, (key[i] + query[j]).sigmoid() * value[j])
    assert_close(Adjacency(index, num_nodes=4).gated_sum(key, query, value), expected)


@on_triton
@pytest.mark.parametrize("shape", [(70_001, 9), (20_000, 4, 6)])
def test_tall_products_and_their_gradients_match_torch(shape):
    leaves = [
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in (shape, (3, shape[-1]))
    ]
    results = (
        get_backend(leaves[0]).apply_linear(*leaves),
        torch.nn.functional.linear(*leaves),
    )
    assert_close(*[(y, torch.autograd.grad(y.sin().sum(), leaves)) for y in results])


@pytest.mark.usefixtures("any_backend")
@pytest.mark.parametrize("scale", [1, 1000])
def test_softmax_matches_pyg(scale):
    j, i = index = make_graph_with_hubs()
    source, target = leaves = [(scale * torch.randn(12, 3).double()).requires_grad_() for _ in "st"]
    graph, results = Adjacency(index), []
    for normalize in (
        lambda scores: softmax(scores, i),
        graph.softmax,
        lambda _: graph.additive_softmax(source, target, 0.2),
    ):
        alpha = normalize(torch.nn.functional.leaky_relu(source[j] + target[i], 0.2))
        results.append((alpha, torch.autograd.grad((alpha * j[:, None]).sin().sum(), leaves)))
    assert_close(results[1:], [results[0]] * 2, rtol=1e-10, atol=1e-10)


@on_triton
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_and_constants_keep_float64_precision(name):
    def compute_scale(row):
        operands = [0.1 + row.squared_norm * row.c, row.c + row.eps][: 1 + (name == "atan2")]
        return getattr(torch, name)(*operands)

    x = (torch.rand(3, 2, dtype=torch.float64) / 2).requires_grad_()
    c = torch.tensor(0.7, dtype=torch.float64, device="cpu")
    row = {"squared_norm": x.square().sum(1, keepdim=True), "c": c.to(x.device), "eps": 2.0**-52}
    expected = x * compute_scale(type("Row", (), row))
    results = RowMap.from_formula(compute_scale, reads_head=False)(x, c), expected
    assert_close(*[(y, torch.autograd.grad(y.sum(), x)) for y in results], rtol=1e-13, atol=0)


@on_triton
def test_spmm_and_row_maps_accept_rows_above_the_maximum_width():
    index, x = make_edge_case_graph(), torch.randn(9, launch.MAX_WIDTH + 1, dtype=torch.float64)
    assert_close(Adjacency(index).sum(x), to_dense_matrix(index, 9) @ x)
    assert_close(Lorentz().lift(x)[:, 0], (1 + x.square().sum(1)).sqrt())


SUMS = {
    "weighted": lambda out, graph, w, x, *_: out.aggregate(x, graph.with_weights(w[:, 0])),
    "unweighted": lambda out, graph, w, x, *_: out.aggregate(x, graph),
    "heads": lambda out, graph, w, x, y, *_: out.aggregate(
        torch.stack([evaluate_points(x), evaluate_points(y)], 1), graph.with_weights(w)
    ),
    "gated": lambda out, graph, w, x, q, k, s: out.aggregate_with(sum_gated, graph, (q, x), (k, s)),
    "gated without skip": lambda out, graph, w, x, q, k, s: out.aggregate_with(
        sum_gated, graph.with_weights(w[:, 0].detach()), (q, x), (k,)
    ),
    "pair": lambda out, graph, w, x, y, *_: out.add(x, y),
}


def differentiate_sum(name, index, inputs, dtype, order, is_pending):
    """Return a Lorentz sum of placed coordinates, and its derivatives of the given order."""
    geometry = Lorentz(0.7, learnable=True).to(index.device)
    coordinates, weight, bias = leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
    leaves += geometry.parameters()
    graph = Adjacency(index, num_nodes=coordinates.size(1))
    terms = [PlacedPoints(geometry, *term) for term in zip(coordinates, bias[1:], strict=True)]
    terms = terms if is_pending else map(evaluate_points, terms)
    out = SUMS[name](geometry.ending(bias[0], relu=True), graph, weight, *terms)
    loss = (out * torch.linspace(-1, 2, out.size(-1))).sum()
    for _ in range(order):
        gradients = torch.autograd.grad(
            loss, leaves, create_graph=order > 1, materialize_grads=True
        )
        loss = gradients[0].square().sum()
    return out, *gradients


def assert_sum_matches_float64(name, index, coordinates, order=1, is_pending=True):
    # Multiples of 2^-8 add up exactly, so both dtypes sum the same points.
    coordinates, bias = (
        (x * 256).round() / 256 for x in (coordinates, torch.randn(5, coordinates.size(-1)))
    )
    inputs = coordinates, torch.rand(index.size(1), 2), bias
    actual = differentiate_sum(name, index, inputs, torch.float32, order, is_pending)
    with use_backend("torch"):
        expected = differentiate_sum(name, index, inputs, torch.float64, order, is_pending)
    # A derivative that is zero, as of c in a far centroid, errs relative to the terms that cancel.
    for i, (result, reference) in enumerate(zip(actual, expected, strict=True)):
        scale = reference.abs().max() + (expected[0].abs().max() if i > 1 else 0)
        assert (result - reference).abs().max() <= 2e-5 * scale, f"result {i}"


@on_triton
@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize(("width", "is_pending"), [(5, False), (8, True)])
def test_lorentz_sums_of_float32_points_have_float32_precision_at_any_radius(
    name, offset, width, is_pending
):
    # A cluster at distance 1000 cancels six digits in its centroid, and in its gradient.
    coordinates = torch.randn(4, 12, width) / 2 + offset * torch.rand(width)
    assert_sum_matches_float64(name, make_graph_with_hubs(), coordinates, is_pending=is_pending)


@on_triton
@pytest.mark.parametrize("name", ["weighted", "gated", "pair"])
def test_second_derivatives_of_lorentz_sums_match_float64(name):
    assert_sum_matches_float64(name, make_edge_case_graph(), torch.randn(4, 9, 5) / 2, order=2)


@on_triton
@pytest.mark.parametrize(
    ("template", "geometry_name"),
    [(name, "lorentz") for name in TEMPLATES]
    + [("graph", name) for name in GEOMETRIES if name != "lorentz"],
)
def test_layers_match_the_torch_backend(template, geometry_name):
    geometry, index = GEOMETRIES[geometry_name](), make_edge_case_graph()
    conv = perturb_parameters(TEMPLATES[template](8, 8, geometry=geometry))
    leaves = (x := (torch.randn(9, 8) / 4).requires_grad_()), *conv.parameters()

    def compute_results():
        out = conv(geometry.lift(x), index)
        return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)

    assert_close(compute_results(), use_backend("torch")(compute_results)(), rtol=1e-4, atol=1e-4)


class OperatorLog(TorchDispatchMode):
    """Records the operators that would launch a kernel on a GPU, or synchronize with it."""

    def __init__(self, host_constant=None):
        super().__init__()
        self.launches, self.synchronizations, self.host_constant = [], [], host_constant

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if tags.intersection(operator.tags):
            self.synchronizations += [operator] * (args[0] is not self.host_constant)
        elif not operator.is_view and operator.namespace == "aten" and "empty" not in str(operator):
            self.launches.append(operator)
        return operator(*args, **(kwargs or {}))


@on_triton
@pytest.mark.parametrize("conv", ["gcn", "graph", "gated", "gat"])
def test_a_prepared_step_never_synchronizes_and_launches_about_as_much_as_pyg(conv, monkeypatch):
    x, y, index = torch.randn(12, 16), torch.randint(4, (12,)), make_graph_with_hubs()
    options = {"heads": 2} if conv == "gat" else {}
    geometry = Lorentz()
    model = GNN(16, 16, 2, 4, conv=conv, geometry=geometry, **options)
    log, pyg_log = OperatorLog(geometry.c), OperatorLog()
    step = create_training_step(model, y, x, Adjacency(index, num_nodes=12))
    pyg_step = create_training_step(TwoLayers(conv, 16, 16, 4, **options).to(x.device), y, x, index)
    step(), pyg_step()
    monkeypatch.setattr(launch.Kernel, "launch", lambda kernel, *_: log.launches.append(kernel))
    monkeypatch.setattr(torch.Tensor, "tolist", lambda _: pytest.fail("tolist synchronizes"))
    with log:
        step()
    with pyg_log:
        pyg_step()
    print(f"{conv}: {len(log.launches)} launches, PyG {len(pyg_log.launches)}")
    assert log.synchronizations == []
    assert len(log.launches) <= 1.5 * len(pyg_log.launches)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile for the GPU")
def test_kernels_compile_for_sm_80_and_sm_90_but_need_a_device_to_run():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_triton"]
    result = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    kernels = "_map_forward", "_map_backward", "_sum_edges", "_map_scores", "_map_pairs"
    assert set(result.stdout.splitlines()) == {f"{k} sm_{a}" for k in kernels for a in (80, 90)}
