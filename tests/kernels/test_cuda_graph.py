"""The conditions under which a function may be replayed. `tests/test_cuda.py` replays them."""

import random
import threading

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

from manifoldnn import Adjacency, Lorentz, nn, use_backend
from manifoldnn.kernels import csr, cuda_graph
from manifoldnn.kernels.cuda_graph import CapturedFunction, HostState
from manifoldnn.models import GNN
from manifoldnn.tasks import train
from manifoldnn.tasks.training.cuda_graph import capture_function
from tests.parameters import to_dense_matrix
from tests.tasks.conftest import create_community_graph

SIDE_EFFECTS = {
    "torch generator": lambda layer: torch.rand(()),
    "Python generator": lambda layer: random.random(),
    "NumPy generator": lambda layer: np.random.rand(),
    "generator attribute": lambda layer: layer.generator.random(),
    "nested counter": lambda layer: layer.schedule.update(step=layer.schedule["step"] + 1),
    "appended list": lambda layer: layer.outputs.append(layer.weight),
    "replaced tensor": lambda layer: setattr(layer, "average", layer.average * 1),
    "edited CPU tensor": lambda layer: layer.average.add_(1),
}


class StatefulLayer(torch.nn.Linear):
    def __init__(self, side_effect):
        super().__init__(2, 2)
        self.side_effect, self.generator = side_effect, np.random.default_rng(0)
        self.schedule, self.outputs, self.average = {"step": 0}, [], torch.zeros(())

    def forward(self, x):
        self.side_effect(self)
        return super().forward(x)


@pytest.mark.parametrize("name", [*SIDE_EFFECTS, None])
def test_host_state_changes_with_each_side_effect(name):
    network = torch.nn.Sequential(StatefulLayer(SIDE_EFFECTS.get(name, lambda _: None)))
    state = HostState(network.forward)
    network(torch.ones(2))
    assert state.is_unchanged() is (name is None)


def test_host_state_that_cannot_be_pickled_counts_as_changed():
    layer = torch.nn.Linear(2, 2)
    layer.lock = threading.Lock()
    assert not HostState(layer.forward).is_unchanged()


@pytest.mark.parametrize("task", ["node", "edge"])
def test_full_batch_steps_repeat_their_batch_and_keep_the_host_state(task, monkeypatch):
    results, previous_batches = [], {}

    def call_and_record(captured, batch):
        state, output = HostState(captured._function), captured._function(batch)
        if previous_batches.get(captured) is batch:
            results.append(state.is_unchanged())
        previous_batches[captured] = batch
        return output

    monkeypatch.setattr(CapturedFunction, "__call__", call_and_record)
    # On a GPU, the weights that the optimizer edits are not on the host.
    monkeypatch.setattr(cuda_graph, "_get_host_version", lambda _: None)
    options = {"epochs": 3, "hidden": 8, "dropout": 0, "input_dropout": 0, "progress": False}
    with use_backend("torch"):
        train(create_community_graph(), task, search=False, **options)
    assert results == [True, True]


@pytest.mark.parametrize(
    "register_hook",
    [
        lambda layer: layer.register_forward_hook,
        lambda layer: layer.weight.register_hook,
        lambda layer: layer.weight.register_post_accumulate_grad_hook,
    ],
)
def test_a_network_with_hooks_stays_eager(register_hook, monkeypatch):
    monkeypatch.setattr(cuda_graph, "supports_graph_capture", lambda _: True)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: None)
    network = torch.nn.Sequential(torch.nn.Linear(2, 2))
    assert capture_function(network.forward, network).is_enabled
    register_hook(network[0])(lambda *_: None)
    assert not capture_function(network.forward, network).is_enabled


class CustomLorentz(Lorentz):
    pass


class CustomConv(nn.GCNConv):
    pass


@pytest.mark.parametrize(
    ("options", "is_enabled"),
    [
        *[({"conv": name}, True) for name in nn.CONVS],
        ({"conv": pyg.TAGConv, "act": torch.tanh, "norm": "batch"}, True),
        ({"geometry": CustomLorentz()}, True),
        ({"conv": CustomConv}, False),
        ({"act": lambda x: x * len(SIDE_EFFECTS)}, False),
    ],
)
def test_a_network_with_users_layers_stays_eager(options, is_enabled, monkeypatch):
    monkeypatch.setattr(cuda_graph, "supports_graph_capture", lambda _: True)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: None)
    network = GNN(4, 4, 2, 3, **options)
    assert capture_function(network.forward, network).is_enabled is is_enabled


@use_backend("torch")
def test_the_torch_backend_reads_and_caches_no_values_during_a_capture(monkeypatch):
    index, x = torch.randint(9, (2, 6000)), torch.randn(9, 4, dtype=torch.float64)
    index[1, :5000] = 7
    graph, matrix = Adjacency(index, num_nodes=9), to_dense_matrix(index, 9)
    cache = graph.topology.get_csr().cache
    gated = (matrix[..., None] * (x[:, None] + x).sigmoid() * x).sum(1)
    with monkeypatch.context() as patch:
        patch.setattr(csr, "CPU_BLOCK_ENTRIES", 2000)
        for name in "is_initialized", "is_current_stream_capturing":
            patch.setattr(torch.cuda, name, lambda: True)
        for name in "item", "tolist", "__int__", "__bool__":
            patch.setattr(torch.Tensor, name, lambda _: pytest.fail("The call synchronizes."))
        actual = graph.sum(x), graph.gated_sum(x, x, x)
    assert_close(actual, (matrix @ x, gated))
    assert not cache
