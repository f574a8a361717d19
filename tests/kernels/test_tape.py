"""Tapes whose sums are merged and whose copies become views equal their dense definitions."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from manifoldnn import Adjacency
from manifoldnn.geometry.replay.recording import record_layer
from manifoldnn.kernels.numba_backend import copying, spmm
from manifoldnn.kernels.numba_backend.replay.program import Program
from manifoldnn.sparse.recording import ReplayedGraph

NODE_COUNT, EDGE_COUNT = 40, 150


def assert_replay_matches_dense_sums(update, width):
    """`update(x, sum_neighbors)` runs once from a tape, and once with a dense matrix."""
    edge_index = torch.randint(NODE_COUNT, (2, EDGE_COUNT))
    x = torch.randn(NODE_COUNT, width, dtype=torch.float64, requires_grad=True)
    weight = torch.rand(EDGE_COUNT, dtype=torch.float64, requires_grad=True)
    recording = record_layer(lambda x, graph: update(x, graph.sum), x, [x, weight], math.inf)
    graph = ReplayedGraph(Adjacency(edge_index, weight, (NODE_COUNT, NODE_COUNT)), None)
    replay = recording.run_forward(graph, [x, weight])
    matrix = x.new_zeros(NODE_COUNT, NODE_COUNT)
    matrix = matrix.index_put((edge_index[1], edge_index[0]), weight, accumulate=True)
    outputs = replay.attach_backward(replay.output, x), update(x, matrix.matmul)
    gradient = torch.randn_like(outputs[1])
    actual, expected = (
        (out, torch.autograd.grad(out, (x, weight), gradient, materialize_grads=True))
        for out in outputs
    )
    assert_close(actual, expected)


@pytest.fixture
def launched_kernels(monkeypatch):
    """The kernels of the launches on nodes, for each pass that is planned."""
    passes, initialize = [], Program.__init__

    def record_kernels(self, operations, *arguments):
        passes.append([x.kernel for x in operations.launches if x.part_count is None])
        initialize(self, operations, *arguments)

    monkeypatch.setattr(Program, "__init__", record_kernels)
    return passes


def test_independent_sums_of_columns_take_one_launch_and_no_copy(launched_kernels):
    def update(x, sum_neighbors):
        parts = [sum_neighbors(part.relu()) for part in x.split([3, 18, 5], 1)]
        return torch.cat([part + part for part in parts], 1)

    assert_replay_matches_dense_sums(update, 26)
    assert [kernels.count(spmm.sum_weighted) for kernels in launched_kernels] == [1, 1]
    assert copying.add_rows not in launched_kernels[0]


def test_a_sum_adds_the_earlier_gradient_terms_of_its_input(launched_kernels):
    assert_replay_matches_dense_sums(lambda x, sum_neighbors: sum_neighbors(x) + x.relu(), 70)
    assert copying.add_rows not in launched_kernels[1]


@pytest.mark.parametrize("seed", range(60))
def test_random_copies_maps_and_sums_match_the_dense_definition(seed):
    def update(x, sum_neighbors):
        generator, values = random.Random(seed), [x]
        for _ in range(14):
            first, second = generator.choices(values[-5:], k=2)
            start = generator.randrange(first.size(1))
            match generator.randrange(7):
                case 0 if start:
                    values += first.split([start, first.size(1) - start], 1)
                case 1:
                    values.append(torch.cat([first, second[:, :9]], 1))
                case 2:
                    values.append(F.pad(first[:, start:], (1, 2)))
                case 3 | 4:
                    values.append(sum_neighbors(first))
                case 5 if first.shape == second.shape:
                    values.append(first + second)
                case _:
                    values.append(first.relu())
        return torch.cat(generator.choices(values[-6:], k=generator.randint(1, 4)), 1)

    assert_replay_matches_dense_sums(update, 19)
