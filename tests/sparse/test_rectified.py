"""`relu_sum`, `leaky_dots` and maxima against their formulas on one row per edge."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch_geometric.utils import scatter

from manifoldnn import Adjacency, nn


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("width", "attr_width", "edge_count"), [(1, 1, 0), (5, 3, 40), (65, 8, 300), (150, 2, 20_000)]
)
def test_relu_sum_and_its_gradients(backend, width, attr_width, edge_count, is_weighted):
    source, target = torch.randint(30, (edge_count,)), torch.randint(20, (edge_count,))
    x = torch.randn(30, 2 * width, dtype=torch.float64)[:, ::2].requires_grad_()
    matrix = torch.randn(attr_width, width, dtype=torch.float64, requires_grad=True)
    edge_attr = torch.randn(edge_count, attr_width, dtype=torch.float64)
    weight = torch.randn(edge_count).double() if is_weighted else None
    graph = Adjacency(torch.stack([source, target]), weight, (30, 21)).with_edge_attr(edge_attr)
    messages = (x[source] + edge_attr @ matrix).relu() * (weight[:, None] if is_weighted else 1)
    gradient = torch.randn(21, width, dtype=torch.float64)
    actual, expected = (
        (out, torch.autograd.grad(out, (x, matrix), gradient))
        for out in (
            graph.relu_sum(x, matrix),
            x.new_zeros(21, width).index_add(0, target, messages),
        )
    )
    assert_close(actual, expected)


def test_relu_sum_has_second_derivatives():
    graph = Adjacency(torch.randint(4, (2, 9))).with_edge_attr(torch.randn(9, 2).double())
    inputs = [torch.randn(rows, 3, dtype=torch.float64, requires_grad=True) for rows in (4, 2)]
    assert torch.autograd.gradgradcheck(lambda *args: graph.relu_sum(*args).sin(), inputs)


def test_a_matrix_of_the_wrong_shape_is_rejected():
    graph = Adjacency(torch.tensor([[0], [1]])).with_edge_attr(torch.ones(1, 2))
    with pytest.raises(ValueError, match=r"\[F, C\]"):
        graph.relu_sum(torch.ones(2, 3), torch.ones(3, 3))
    x = torch.ones(2, 1, 3)
    with pytest.raises(ValueError, match=r"\[F, heads, C\]"):
        graph.leaky_dots(x, x, x[0], matrix=torch.ones(3, 1, 3))


@pytest.mark.parametrize("attr_width", [0, 3])
@pytest.mark.parametrize(("heads", "width", "edge_count"), [(1, 1, 0), (3, 5, 40), (2, 37, 20_000)])
def test_leaky_dots_and_their_gradients(backend, heads, width, edge_count, attr_width):
    j, i = torch.randint(30, (edge_count,)), torch.randint(20, (edge_count,))
    source, target, vectors, matrix = leaves = [
        torch.randn(*rows, heads, width, dtype=torch.float64, requires_grad=True)
        for rows in ([30], [21], [], [attr_width])
    ]
    edge_attr, gradient = (
        torch.randn(edge_count, n, dtype=torch.float64) for n in (attr_width, heads)
    )
    graph = Adjacency(torch.stack([j, i])).with_edge_attr(edge_attr)
    hidden = source[j] + target[i] + torch.einsum("ef,fhc->ehc", edge_attr, matrix)
    actual, expected = (
        (out, torch.autograd.grad(out, leaves if attr_width else leaves[:3], gradient))
        for out in (
            graph.leaky_dots(source, target, vectors, 0.3, matrix if attr_width else None),
            (F.leaky_relu(hidden, 0.3) * vectors).sum(-1),
        )
    )
    assert_close(actual, expected)


def test_leaky_dots_have_second_derivatives():
    graph = Adjacency(torch.randint(4, (2, 9))).with_edge_attr(torch.randn(9, 5).double())
    x, vectors, matrix = (
        torch.randn(*rows, 2, 3).double().requires_grad_() for rows in ([4], [], [5])
    )
    assert torch.autograd.gradgradcheck(
        lambda x, vectors, matrix: graph.leaky_dots(x, x, vectors, 0.3, matrix).sin(),
        (x, vectors, matrix),
    )


@pytest.mark.parametrize("aggr", ["max", "min"])
@pytest.mark.parametrize(("width", "edge_count"), [(1, 0), (5, 40), (70, 3000)])
def test_extremes_share_their_gradient_among_ties_as_in_pyg(backend, aggr, width, edge_count):
    j, i = torch.randint(30, (edge_count,)), torch.randint(20, (edge_count,))
    x, gradient = (
        torch.randn(30, 2 * width).round()[:, ::2].requires_grad_(),
        torch.randn(30, width),
    )
    actual, expected = (
        (out, torch.autograd.grad(out, x, gradient))
        for out in (
            nn.LGConv(normalize=False, aggr=aggr)(x, torch.stack([j, i])),
            scatter(x[j], i, 0, 30, aggr),
        )
    )
    assert_close(actual, expected)


def test_a_maximum_keeps_nan_and_infinity(backend):
    x = torch.tensor([[torch.nan, 1, -torch.inf, torch.inf], [1, torch.nan, -torch.inf, 0]])
    out = nn.LGConv(normalize=False, aggr="max")(x, torch.tensor([[0, 1], [0, 0]]))
    assert_close(out, torch.stack([x.amax(0), torch.zeros(4)]), equal_nan=True)


def test_a_maximum_has_second_derivatives():
    layer, index = nn.LGConv(normalize=False, aggr="max"), torch.randint(4, (2, 9))
    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: layer(x, index).sin(), x)
