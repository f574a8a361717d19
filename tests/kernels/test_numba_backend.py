"""What only the CPU backend has: dense loops, threads, the buffer pool and the kernel cache."""

import platform
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from manifoldnn import Adjacency, Lorentz, Poincare, use_backend
from manifoldnn.kernels import generated, memory
from manifoldnn.kernels.backend import get_backend
from manifoldnn.kernels.numba_backend import threads
from manifoldnn.models import GNN

BACKEND = get_backend(torch.empty(0))


@pytest.mark.parametrize("shape", [(9001, 129, 1), (2003, 35, 10), (9002, 9, 131), (4100, 70, 124)])
def test_products_and_their_gradients_match_torch(shape):
    row_count, input_count, output_count = shape
    leaves = [torch.randn(n, input_count, requires_grad=True) for n in (row_count, output_count)]
    gradient = torch.randn(row_count, output_count)
    actual, expected = (
        (out, torch.autograd.grad(out, leaves, gradient))
        for out in (BACKEND.apply_linear(*leaves), F.linear(*leaves))
    )
    assert_close(actual, expected, rtol=1e-4, atol=1e-3)


def test_second_derivatives_of_products_match_torch():
    leaves = [torch.randn(n, 70, dtype=torch.float64, requires_grad=True) for n in (1000, 5)]

    def differentiate_twice(out):
        first = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
        return first, torch.autograd.grad(sum(g.square().mean() for g in first), leaves)

    assert_close(*(differentiate_twice(f(*leaves)) for f in (BACKEND.apply_linear, F.linear)))


@pytest.mark.parametrize("shape", [(8, 5001), (4099, 9), (131, 1433), (3, 20_000)])
def test_a_transpose_and_its_gradient_are_exact(shape):
    x, gradient = torch.randn(shape, requires_grad=True), torch.randn(shape[::-1])
    out = BACKEND.transpose_matrix(x)
    assert torch.equal(out, x.T)
    assert torch.equal(torch.autograd.grad(out, x, gradient)[0], gradient.T)


@pytest.mark.parametrize("is_flipped", [False, True])
def test_a_few_long_rows_match_the_dense_product(is_flipped):
    index = torch.stack([torch.randint(9001, (30_000,)), torch.randint(7, (30_000,))])
    index, size = (index.flip(0), (7, 9001)) if is_flipped else (index, (9001, 7))
    shapes = (size[0], 70), 30_000
    x, weight = leaves = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes]
    matrix = x.new_zeros(size[::-1]).index_put((index[1], index[0]), weight, accumulate=True)
    actual, expected = (
        (out, torch.autograd.grad(out.sin().sum(), leaves))
        for out in (Adjacency(index, weight, size).sum(x), matrix @ x)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("row_count", [1, 900, 30_000, 100_000])
def test_a_parallel_sort_matches_a_stable_sort(row_count, three_threads):
    rows, columns = torch.randint(row_count, (70_001,)), torch.randint(50, (70_001,))
    csr, order = BACKEND.sort_csr(rows, columns, (row_count, 50)), rows.argsort(stable=True)
    assert torch.equal(csr.permutation, order)
    assert torch.equal(csr.column_indices, columns[order])
    assert torch.equal(
        csr.row_pointers, F.pad(rows.bincount(minlength=row_count).cumsum(0), (1, 0))
    )
    weights = torch.randn(70_001, 3)
    for weight in weights, weights[:, 1], weights.double()[:, 1:]:
        assert torch.equal(BACKEND.sort_weights(csr, weight), weight[order])


@pytest.mark.parametrize("edge", [0, 35_000, -1])
@pytest.mark.parametrize(("endpoint", "node"), [(0, -1), (0, 50), (1, -1), (1, 50)])
def test_each_part_of_a_sort_rejects_an_invalid_node(edge, endpoint, node, three_threads):
    index = torch.randint(50, (2, 70_001))
    index[endpoint, edge] = node
    with pytest.raises(IndexError, match="does not exist"):
        BACKEND.sort_csr(*index, (50, 50))


@pytest.mark.parametrize("has_openmp", [True, False])
def test_several_threads_give_the_results_of_one(has_openmp, monkeypatch):
    if not has_openmp:
        monkeypatch.setattr(threads, "_load_openmp", lambda: None)
    graph, geometry = Adjacency(torch.randint(3000, (2, 20_000)) ** 2 // 3000), Lorentz()
    x, bias = torch.randn(3000, 33, requires_grad=True), torch.randn(33, requires_grad=True)
    previous_count, outputs, gradients = torch.get_num_threads(), [], []
    try:
        for thread_count in 1, 3:
            torch.set_num_threads(thread_count)
            points = geometry.place(x, bias)
            distances = geometry.pair_dist(points, points, graph)
            outputs.append([graph.sum(x), graph.dots(x, x), graph.gated_sum(x, x, x), distances])
            gradients.append(torch.autograd.grad(distances.sum(), (x, bias)))
            assert torch.get_num_threads() == thread_count
    finally:
        torch.set_num_threads(previous_count)
    assert_close(*outputs, rtol=0, atol=0)
    assert_close(*gradients, rtol=1e-4, atol=1e-3)


def test_a_buffer_is_reused_only_once_nothing_refers_to_it():
    memory.release()
    first = memory.allocate_like(torch.empty(0), 1000, 100).fill_(1)
    address, view = first.data_ptr(), first[5:].detach().numpy()
    del first
    second = memory.allocate_like(torch.empty(0), 1000, 100).fill_(2)
    assert (view == 1).all()
    del view
    assert memory.allocate_like(second, 1000, 101).data_ptr() == address


def test_freeing_tensors_runs_no_python_code_that_could_discard_an_interrupt():
    model, calls = GNN(100, 64, 2, 3, geometry=Lorentz()), []
    x = torch.randn(2000, 100) * (torch.rand(2000, 100) < 0.05)
    tensors = [x, torch.randint(2000, (2, 9000))]
    tensors.append(model.embed(*tensors))
    del x
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    tensors.clear()
    sys.setprofile(None)
    assert calls == []


def test_a_change_to_any_kernel_source_renames_the_compiled_files(tmp_path, monkeypatch):
    shutil.copytree(Path(generated.__file__).parent, tmp_path / "kernels")
    monkeypatch.setattr(generated, "__file__", str(tmp_path / "kernels" / "generated.py"))
    monkeypatch.setattr(
        generated, "_hash_kernel_sources", generated._hash_kernel_sources.__wrapped__
    )
    monkeypatch.setattr(generated, "_get_directory", lambda: tmp_path)
    first, second = (generated.import_source("VALUE = 1").__file__ for _ in range(2))
    with (tmp_path / "kernels" / "numba_backend" / "simd.py").open("a") as file:
        file.write("# changed")
    assert first == second != generated.import_source("VALUE = 1").__file__


@pytest.mark.parametrize("row_count", [20_001, 100_001])
def test_dropout_is_unbiased_and_follows_the_seed(row_count):
    def draw_mask():
        return BACKEND.apply_dropout(torch.ones(row_count, 3), 0.3)

    torch.manual_seed(3)
    first, second = draw_mask(), draw_mask()
    torch.manual_seed(3)
    assert torch.equal(draw_mask(), first)
    tolerance = 4 / row_count**0.5
    assert (first == 0).double().mean(0).tolist() == pytest.approx([0.3] * 3, abs=tolerance / 2)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7], rel=1e-4)
    assert_close(torch.cat([first, second], 1).T.corrcoef(), torch.eye(6), rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_large_dropout_has_the_derivatives_of_a_constant_mask(dtype, three_threads):
    x = torch.randn(70, 1000, dtype=dtype).T.requires_grad_()
    gradients = torch.randn(2, *x.shape, dtype=dtype)

    def differentiate_output(out):
        batched = torch.autograd.grad(out, x, gradients, retain_graph=True, is_grads_batched=True)
        (first,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
        return out, batched, first, torch.autograd.grad(first.sum(), x)

    out = BACKEND.apply_dropout(x, 0.5)
    assert_close(differentiate_output(out), differentiate_output(x * (out != 0) * 2))


def test_use_backend_selects_a_backend_for_its_block_only():
    x = torch.empty(0)
    with use_backend("torch"):
        assert get_backend(x) is not BACKEND
    assert get_backend(x) is BACKEND
    with pytest.raises(ValueError, match="torch, numba, triton.*'cupy'"), use_backend("cupy"):
        pass


def test_splitting_and_joining_columns_match_torch():
    x = torch.randn(9000, 30, requires_grad=True)

    def swap_columns(split, concatenate):
        left, _, right = split(x, [10, 3, 17])
        out = concatenate([right.sin(), left])
        return out, torch.autograd.grad(out.square().sum(), x)

    expected = swap_columns(lambda x, widths: x.split(widths, 1), torch.hstack)
    assert_close(swap_columns(BACKEND.split_columns, BACKEND.concatenate_columns), expected)


def test_only_a_backward_pass_flushes_subnormal_numbers():
    graph, tiny = Adjacency(torch.arange(3).expand(2, -1)), torch.full((3, 4), 1e-40)
    x = tiny.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(graph.sum(x), x, tiny)
    assert torch.equal(graph.sum(x), tiny)
    assert (tiny * 2 > tiny).all()
    assert gradient.any() == (platform.machine() not in ("x86_64", "AMD64"))


def test_large_rows_are_clipped_as_by_renorm():
    x = (torch.randn(3000, 40) * torch.rand(3000, 1)).index_fill(0, torch.tensor(7), 0)
    x, gradient = x.double().requires_grad_(), torch.randn(3000, 40).double()
    actual, expected = (
        (out, torch.autograd.grad(out, x, gradient))
        for out in (BACKEND.clip_row_norms(x, torch.tensor(3.0)), x.renorm(2, 0, 3))
    )
    assert_close(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("width", [63, 64, 165])
def test_row_programs_on_several_tiles_match_the_torch_backend(width):
    geometry, shapes = Poincare(learnable=True), [(37, width), (width,)]
    v, bias = [(torch.randn(shape).double() / width**0.5).requires_grad_() for shape in shapes]
    results = []
    for name in "numba", "torch":
        with use_backend(name):
            out = geometry.ending(bias, relu=True).lift(v)
        results.append(
            (out, torch.autograd.grad(out.sin().sum(), (v, bias, *geometry.parameters())))
        )
    assert_close(*results)
