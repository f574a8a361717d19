"""What every backend must compute, against dense formulas and finite differences."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from manifoldnn import Adjacency, Lorentz, Poincare, Sphere
from manifoldnn.geometry.math.rows import RowMap, RowTerm, create_stage
from manifoldnn.kernels.backend import get_backend
from manifoldnn.kernels.row_program import ADD_BIAS, RELU, Stage
from tests.parameters import make_edge_case_graph, to_dense_matrix

pytestmark = pytest.mark.usefixtures("any_backend")
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def make_leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def get_tolerance(dtype):
    return dict.fromkeys(["rtol", "atol"], 300 * torch.finfo(dtype).eps)


def compute_gradients(out, leaves):
    return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)


def test_sort_groups_edges_by_row_in_their_order():
    rows, columns = torch.randint(7, (2, 50))
    csr = get_backend(rows).sort_csr(rows, columns, (9, 7))
    order = sorted(range(50), key=rows.tolist().__getitem__)
    assert csr.permutation.tolist() == order
    assert csr.column_indices.tolist() == columns[order].tolist()
    assert csr.row_pointers.tolist() == [int((rows < row).sum()) for row in range(10)]


@pytest.mark.parametrize("edge_count", [1, 7, 100])
def test_node_bounds_match_python(edge_count):
    index = torch.randint(-(2**40), 2**40, (edge_count, 2)).T
    minima, maxima = get_backend(index).find_node_bounds(index)
    assert [*minima, *maxima] == [*map(min, index.tolist()), *map(max, index.tolist())]


@every_dtype
def test_mean_weights_are_reciprocal_degrees(dtype):
    index = make_edge_case_graph()
    degrees = to_dense_matrix(index, 9).sum(1)
    weight = Adjacency(index, num_nodes=9).normalize_mean(dtype).weight
    assert_close(weight, (1 / degrees[index[1]]).to(dtype))


@every_dtype
@pytest.mark.parametrize("width", [0, 1, 7, 8, 10, 17, 31, 41, 64, 65, 129, 150, 267])
def test_sums_match_dense_formulas(width, dtype):
    index = make_edge_case_graph(6, 150 if width in (10, 65) else 14)
    index[1, 20:] = 3
    weight = torch.rand(index.size(1), dtype=torch.float64)
    key, query, value = inputs = torch.randn(3, 6, width, dtype=torch.float64)
    matrix, graph, (j, i) = to_dense_matrix(index, 6, weight), Adjacency(index, weight), index
    gated = (matrix[..., None] * (key[:, None] + query[None]).sigmoid() * value).sum(1)
    k, q, v = inputs.to(dtype)
    expected = matrix @ value, to_dense_matrix(index, 6) @ value, gated, (key @ query.T)[i, j]
    actual = graph.sum(v), Adjacency(index).sum(v), graph.gated_sum(k, q, v), graph.dots(q, k)
    assert_close(actual, [x.to(dtype) for x in expected], **get_tolerance(dtype))


def test_a_graph_without_edges_gives_zeros():
    graph, x = Adjacency(torch.zeros(2, 0, dtype=torch.long)), torch.randn(4, 9)
    assert_close([graph.sum(x), graph.gated_sum(x, x, x)], [torch.zeros_like(x)] * 2)
    assert graph.dots(x, x).shape == (0,)


@pytest.mark.parametrize("head_count", [1, 3])
def test_spmm_uses_separate_weights_per_head(head_count):
    index = make_edge_case_graph()
    x, weight = leaves = make_leaves((9, head_count, 11), (index.size(1), head_count))
    heads = [to_dense_matrix(index, 9, weight[:, h]) @ x[:, h] for h in range(head_count)]
    actual = Adjacency(index).with_weights(weight).sum(x)
    assert_close(
        compute_gradients(actual, leaves), compute_gradients(torch.stack(heads, 1), leaves)
    )


def test_strided_features_match_the_dense_product():
    index, x = make_edge_case_graph(), torch.randn(9, 40, dtype=torch.float64)
    for view in x[:, 3:20], x[:, ::2], x[:1].expand(9, -1):
        assert_close(Adjacency(index).sum(view), to_dense_matrix(index, 9) @ view)
        assert_close(Adjacency(index).dots(view, view), (view @ view.T)[*index])


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_derivatives_of_sums_match_finite_differences(check):
    index = make_edge_case_graph(6, 12)
    graph = Adjacency(index, num_nodes=(6, 5))
    key, query, value, weight = make_leaves((5, 3), (6, 3), (6, 3), index.size(1))
    fixed, options = graph.with_weights(weight.detach()), {"fast_mode": True}
    assert check(lambda x, w: graph.with_weights(w).sum(x), (value, weight), **options)
    assert check(graph.dots, (query, key), **options)
    assert check(fixed.gated_sum, (key, query, value), **options)
    assert check(lambda k, x: fixed.gated_sum(k, x, x), (key, value), **options)
    assert check(lambda x: graph.softmax(graph.gather_sources(x)), (value,), **options)


@every_dtype
def test_gates_are_exact_at_any_magnitude(dtype):
    z = torch.cat([torch.linspace(-60, 60, 199), torch.tensor([-1e30, -1e4, 1e4, 1e30])]).to(dtype)
    key = z[None].requires_grad_()
    out = Adjacency(torch.tensor([[0], [0]])).gated_sum(key, 0 * z[None], torch.ones_like(key))
    expected, eps = z.double().sigmoid(), torch.finfo(dtype).eps
    assert_close(out[0].double(), expected, rtol=4 * eps, atol=1e-34)
    slope = expected * (-z.double()).sigmoid()
    assert_close(torch.autograd.grad(out.sum(), key)[0][0].double(), slope, rtol=0, atol=2 * eps)


@pytest.mark.parametrize("size", [1, 35, 90, 400])
def test_a_large_key_and_query_that_cancel_give_their_gate(size):
    key, query = torch.randn(2, 1, 50) + torch.tensor([size, -size]).view(2, 1, 1)
    out = Adjacency(torch.tensor([[0], [0]])).gated_sum(key, query, torch.ones(1, 50))
    assert_close(out, (key.double() + query).sigmoid().float(), rtol=1e-6, atol=0)


def test_nan_propagates_through_a_gate():
    x = torch.tensor([[torch.nan, 1.0]])
    out = Adjacency(torch.tensor([[0], [0]])).gated_sum(x, x, torch.ones(1, 2))
    assert out.isnan().tolist() == [[True, False]]


def test_the_sum_of_a_high_degree_node_is_accurate():
    count = 30_000
    graph = Adjacency(torch.zeros(2, count, dtype=torch.long))
    x = torch.full((1, 20), 0.1)
    assert_close(graph.sum(x), x * count, rtol=2e-6, atol=0)
    assert_close(graph.gated_sum(0 * x, 0 * x, x), x * count / 2, rtol=2e-6, atol=0)


def rescale_row(row):
    return row.head * torch.cos(row.c) + row.squared_norm, torch.rsqrt(row.c + row.squared_norm)


def set_head(row):
    return torch.sqrt(row.c + row.squared_norm), 1


def mix_bias(row):
    return row.head, 1 + row.bias_dot * row.c, torch.tanh(row.bias_squared_norm + row.squared_norm)


RESCALE, SET_HEAD, MIX_BIAS = (
    create_stage(rescale_row)[0],
    create_stage(set_head)[0],
    Stage(mix_bias),
)


def run_stages_densely(stages, reads_head, writes_head, x, bias, c):
    """Evaluate the stages above with dense tensor operations."""
    head, body = (x[:, :1], x[:, 1:]) if reads_head else (0 * x[:, :1], x)
    for stage in stages:
        n = body.square().sum(1, keepdim=True)
        if stage is RESCALE:
            head, body = head * c.cos() + n, body / (c + n).sqrt()
        elif stage is SET_HEAD:
            head = (c + n).sqrt()
        elif stage is MIX_BIAS:
            body = (1 + c * body @ bias[:, None]) * body + (bias @ bias + n).tanh() * bias
        else:
            body = body.relu() if stage is RELU else body + bias
    return torch.cat([head, body], 1) if writes_head else body


PROGRAMS = {
    "rescale": ([RESCALE], True, True),
    "drop head": ([RESCALE, RELU], True, False),
    "bias and head": ([ADD_BIAS, SET_HEAD], False, True),
    "relu and head": ([SET_HEAD, ADD_BIAS, RELU, SET_HEAD], True, True),
    "relu first": ([RELU, RESCALE, ADD_BIAS], True, True),
    "three passes": ([RESCALE, MIX_BIAS, RELU, RESCALE, ADD_BIAS, RESCALE], True, True),
}
every_program = pytest.mark.parametrize("description", PROGRAMS.values(), ids=PROGRAMS)


def make_row_inputs(description, row_count, width):
    x, addend, bias = make_leaves(*[(row_count, width + description[1])] * 2, width)
    return x, addend, bias, torch.tensor(0.8, dtype=torch.float64, requires_grad=True)


@every_program
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(1, torch.float64), (16, torch.float64), (70, torch.float64), (21, torch.float32)],
)
def test_row_programs_match_their_dense_formulas(description, width, dtype):
    x, addend, bias, c = leaves = make_row_inputs(description, 37, width)
    x, addend, bias = x / width, addend / width, bias / width
    expected = run_stages_densely(*description, x + addend, bias, c)
    terms = [RowTerm(x.to(dtype)), RowTerm(addend.to(dtype))]
    actual, _ = RowMap(*description).map_sum(terms, c, bias.to(dtype))
    assert actual.dtype == dtype
    # Both results share the scaling of the inputs, whose graph each backward pass needs.
    gradients = [
        torch.autograd.grad(out.sin().sum(), leaves, retain_graph=True, materialize_grads=True)
        for out in (actual, expected)
    ]
    assert_close((actual.double(), gradients[0]), (expected, gradients[1]), **get_tolerance(dtype))


@every_program
def test_second_derivatives_of_row_programs_match_finite_differences(description):
    def run_program(x, addend, bias, c):
        return RowMap(*description).map_sum([RowTerm(x), RowTerm(addend)], c, bias)[0]

    assert gradgradcheck(run_program, make_row_inputs(description, 2, 3), fast_mode=True)


PROLOGUES = {
    "both": (PROGRAMS["bias and head"], PROGRAMS["three passes"]),
    "first": (PROGRAMS["relu and head"], None),
    "second": (None, ([MIX_BIAS, SET_HEAD, RELU], False, True)),
}


def map_terms_both_ways(prologues, leaves, dtypes):
    """Return a program on the sum of two mapped terms, by the backend and by the dense formulas."""
    (*rows, bias, first_bias, second_bias, c), description = leaves, PROGRAMS["three passes"]
    terms, total, dtype = [], 0, dtypes[1]
    for x, term_bias, prologue in zip(rows, (first_bias, second_bias), prologues, strict=True):
        if prologue is None:
            terms.append(RowTerm(x.to(dtype)))
        else:
            x = x if prologue[1] else x[:, 1:]
            terms.append(RowTerm(x.to(dtype), RowMap(*prologue), term_bias.to(dtype)))
            x = run_stages_densely(*prologue, x, term_bias, c)
        total = total + x
    actual, _ = RowMap(*description).map_sum(terms, c, bias.to(dtype), dtypes)
    return actual, run_stages_densely(*description, total, bias, c)


@pytest.mark.parametrize("prologues", PROLOGUES.values(), ids=PROLOGUES)
@pytest.mark.parametrize("dtypes", ["float64 float64", "float32 float32", "float64 float32"])
def test_each_term_passes_through_its_own_program(prologues, dtypes):
    dtypes = tuple(getattr(torch, name) for name in dtypes.split())
    leaves = [x.detach().div(20).requires_grad_() for x in make_leaves(*[(37, 22)] * 2, *[21] * 3)]
    leaves.append(torch.tensor(0.8, dtype=torch.float64, requires_grad=True))
    actual, expected = map_terms_both_ways(prologues, leaves, dtypes)
    assert actual.dtype == dtypes[1]
    results = (compute_gradients(out.double(), leaves) for out in (actual, expected))
    assert_close(*results, **get_tolerance(dtypes[1]))


def test_second_derivatives_of_mapped_terms_match_finite_differences():
    def map_terms(*leaves):
        return map_terms_both_ways(PROLOGUES["both"], leaves, (torch.float64,) * 2)[0]

    leaves = [*make_leaves((2, 4), (2, 4), 3, 3, 3), torch.tensor(0.8).double().requires_grad_()]
    assert gradgradcheck(map_terms, leaves, fast_mode=True)


@every_dtype
@pytest.mark.parametrize("head_shape", [(), (1,), (3,), (11,)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_softmax_matches_the_dense_formula(head_shape, is_weighted, dtype):
    j, i = index = make_edge_case_graph(6, 40)
    weight = torch.randn(len(j)).relu() * (i != i[0]) if is_weighted else torch.ones(len(j))
    graph = Adjacency(index, weight if is_weighted else None, num_nodes=6)
    source, target, scores = leaves = make_leaves(*[(n, *head_shape) for n in (6, 6, len(j))])

    def normalize_densely(scores):
        factors = weight.view(-1, *[1] * len(head_shape))
        exponentials = factors * (scores - scores.detach().amin(0)).exp()
        totals = (i[:, None] == i).double() @ exponentials
        return exponentials / totals.masked_fill(totals == 0, 1)

    actual = (
        graph.softmax(20 * scores.to(dtype)),
        graph.additive_softmax(source.to(dtype), target.to(dtype), 0.3),
    )
    expected = map(normalize_densely, (20 * scores, F.leaky_relu(source[j] + target[i], 0.3)))
    for pair in zip(actual, expected, strict=True):
        results = (compute_gradients(3 * out.double(), leaves) for out in pair)
        assert_close(*results, **get_tolerance(dtype))


@every_dtype
def test_softmax_gives_a_masked_score_no_weight_and_keeps_nan_in_its_row(dtype):
    scores = torch.tensor(
        [[0, -torch.inf, 2], [1, torch.nan, 0], [-900, 3, -torch.inf]], dtype=dtype
    )
    graph = Adjacency(torch.arange(3).repeat_interleave(3).expand(2, -1))
    actual = graph.softmax(scores.flatten()).view(3, 3)
    assert_close(actual, scores.softmax(1), equal_nan=True, atol=0, rtol=1e-6)


def test_a_row_program_converts_dtypes_and_reports_its_first_heads():
    description, c = ([RESCALE, ADD_BIAS, SET_HEAD], True, True), torch.tensor(0.8).double()
    x, bias = torch.randn(5, 30)[:, 4:13].requires_grad_(), torch.randn(8)
    dtypes = torch.float32, torch.float64
    out, heads = RowMap(*description).map_sum([RowTerm(x)], c, bias, dtypes, needs_heads=True)
    expected = run_stages_densely(*description, x.double(), bias.double(), c)
    assert_close(compute_gradients(out, x), compute_gradients(expected, x))
    assert_close(
        heads.flatten(), run_stages_densely([RESCALE], True, True, x.double(), None, c)[:, 0]
    )
    assert RowMap(*description)(x.double(), c, bias, x.dtype).dtype == x.dtype


def compute_textbook_distance(geometry, x, y):
    c = geometry.c
    if isinstance(geometry, Lorentz):
        product = (x * y * F.pad(-torch.ones_like(x[0, 1:]), (1, 0), value=1)).sum(-1)
        return (c * product).acosh() / c.sqrt()
    if isinstance(geometry, Sphere):
        return (c * (x * y).sum(-1)).acos() / c.sqrt()
    gaps = (1 - c * x.square().sum(-1)) * (1 - c * y.square().sum(-1))
    return (1 + 2 * c * (x - y).square().sum(-1) / gaps).acosh() / c.sqrt()


@pytest.mark.parametrize("geometry_class", [Lorentz, Poincare, Sphere])
@pytest.mark.parametrize("width", [2, 19])
def test_distances_match_textbook_formulas(geometry_class, width):
    geometry = geometry_class(0.7, learnable=True).double()
    leaves = (*make_leaves((7, width), (5, width)), *geometry.parameters())
    pairs = torch.stack([torch.randint(7, (40,)), torch.randint(5, (40,))])

    def compute_results(dist):
        x, y = (geometry.exp0(v * 1.2 / width**0.5) for v in leaves[:2])
        return compute_gradients(dist(x, y), leaves)

    j, i = pairs
    expected = compute_results(lambda x, y: compute_textbook_distance(geometry, x[j], y[i]))
    assert_close(compute_results(lambda x, y: geometry.dist(x[j], y[i])), expected)
    assert_close(compute_results(lambda x, y: geometry.dist(x[:, None], y)[j, i]), expected)
    assert_close(compute_results(lambda x, y: geometry.pair_dist(x, y, pairs)), expected)
    assert_close(compute_results(lambda x, y: geometry.pair_dist(x, y)[j, i]), expected)
