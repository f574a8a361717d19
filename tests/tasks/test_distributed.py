"""Training in two processes on loopback. `distributed_workers.py` is the program that they run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from manifoldnn.data import Graph
from manifoldnn.tasks import TASKS, Model, Settings, train
from tests.tasks.conftest import create_community_graph
from tests.tasks.distributed_workers import DETERMINISTIC, KILLED_IN_STEP

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork and Linux's loopback")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, data = tmp_path_factory.mktemp("ranks"), create_community_graph()
    (directory / "graph").mkdir()
    for key in "x", "y", "edge_index":
        np.save(directory / "graph" / key, data[key].numpy())
    result = subprocess.run(
        [sys.executable, "-m", "tests.tasks.distributed_workers", directory],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    (directory / "stdout").write_text(result.stdout)
    return directory


@pytest.fixture(scope="module")
def rank_results(directory):
    return [torch.load(directory / f"{rank}.pt", weights_only=True) for rank in range(2)]


def test_two_processes_get_the_gradient_of_their_joint_batch(rank_results):
    settings = Settings(**DETERMINISTIC)
    task = TASKS["node"](Graph.from_pyg(create_community_graph()), settings)
    network = train(create_community_graph(), settings=settings, progress=False).network
    steps = list(zip(*(rank["gradients"] for rank in rank_results), strict=True))
    sizes = [(len(first[0]), len(second[0])) for first, second in steps]
    assert sizes == [(17, 17), (17, 17), (16, 0)] * 2
    epoch = torch.cat([items for step in steps[:3] for items, _, _ in step])
    assert torch.equal(epoch.sort().values, task.split.train)
    for (items, weights, gradients), (other_items, other_weights, other_gradients) in steps:
        torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)
        network.load_state_dict(weights, strict=False)
        network.zero_grad()
        joint_items = torch.cat([items, other_items])
        cross_entropy(
            network(task.full_batch.asking(joint_items)), task.labels[joint_items]
        ).backward()
        expected = {name: parameter.grad for name, parameter in network.named_parameters()}
        assert any("curvature" in name and value != 0 for name, value in expected.items())
        torch.testing.assert_close(gradients, expected)
        torch.testing.assert_close(other_gradients, expected)


@pytest.mark.parametrize("scenario", [*TASKS, "existing group"])
def test_all_ranks_end_with_equal_weights_and_curvature(scenario, rank_results):
    first, second = (rank[scenario] for rank in rank_results)
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert first["scores"] == second["scores"]
    assert any(name.endswith("drift") and value != 0 for name, value in first["weights"].items())


def test_only_rank_zero_writes_and_prints(directory):
    assert [path.name for path in directory.glob("model-*")] == ["model-0"]
    results = (directory / "stdout").read_text().replace("}\n{", "},{")
    assert [result["out"] for result in json.loads(f"[{results}]")] == ["uninterrupted", "killed"]


def test_sharded_test_score_equals_the_accuracy_of_predictions(directory):
    model = Model.load(directory / "model-0")
    rows = model.predict(create_community_graph()).query("split == 'test'")
    assert model.scores["test"]["accuracy"] == (rows["predicted"] == rows["label"]).mean()


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("full batch", "--batch-size"),
        ("different data", "different data"),
        ("diverged", "Try an lr below"),
    ],
)
def test_all_ranks_raise_the_same_error(scenario, message, rank_results):
    assert all(message in rank[scenario] for rank in rank_results)


def test_distributed_false_trains_separate_models(rank_results):
    first, second = (rank["separate"]["weights"]["gnn.head.weight"] for rank in rank_results)
    assert not torch.equal(first, second)


def test_restart_with_unequal_restart_counts_resumes_from_the_checkpoint(
    directory, have_equal_weights
):
    # The step in which rank 1 was killed is repeated.
    assert (directory / "killed.steps").read_text().count(".") - (15 - KILLED_IN_STEP) in (0, 1)
    assert have_equal_weights(
        Model.load(directory / "killed"), Model.load(directory / "uninterrupted")
    )
    assert not (directory / "killed.checkpoint").exists()
