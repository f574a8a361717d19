"""The processes of `test_distributed.py`: `python -m tests.tasks.distributed_workers DIRECTORY`.

It acts as torchrun's agent: it hosts one store on loopback, and forks two workers per attempt.
Forking saves each worker the import of torch.
"""

import multiprocessing
import os
import signal
import socket
import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from manifoldnn.cli import main
from manifoldnn.tasks import train
from manifoldnn.tasks.minibatch.batch import SampledBatch
from tests.tasks.conftest import create_community_graph, create_stars_and_paths

QUICK = {"hidden": 8, "epochs": 3, "learn_curvature": True, "search": False, "geometry": "lorentz"}
DETERMINISTIC = QUICK | {"dropout": 0.0, "input_dropout": 0.0, "conv": "gcn", "norm": None}
# Five batches per epoch, so three steps in two processes.
COMMAND = (
    "train graph --batch-size 17 --fanout 3 --epochs 5 --hidden 8 --learn-curvature --no-search "
    "--geometry lorentz --resume --checkpoint-seconds 0 --json"
)
KILLED_IN_STEP = 8
TIMEOUT_SECONDS = 600


def record_gradients():
    """Returns each step's items, weights and gradients. The 84 training nodes make five batches."""
    steps, current, original = [], {}, SampledBatch.sample_subgraph

    def sample_and_record(batch, network):
        current.update(network=network, items=batch.items)
        return original(batch, network)

    def record_step(*_):
        parameters = dict(current["network"].named_parameters())
        weights = {name: parameter.detach().clone() for name, parameter in parameters.items()}
        gradients = {name: parameter.grad.clone() for name, parameter in parameters.items()}
        steps.append((current.pop("items", torch.empty(0, dtype=torch.long)), weights, gradients))

    SampledBatch.sample_subgraph = sample_and_record
    with register_optimizer_step_pre_hook(record_step):
        options = DETERMINISTIC | {"epochs": 2, "batch_size": 17, "fanout": -1}
        train(create_community_graph(), progress=False, **options)
    SampledBatch.sample_subgraph = original
    return steps


def train_or_get_error(source, *task, **options):
    try:
        model = train(source, *task, progress=False, **QUICK | options)
    except (ValueError, FloatingPointError) as error:
        return str(error)
    return {"weights": model.network.state_dict(), "scores": model.scores}


def run_scenarios(rank):
    """Each call of `train` creates and destroys a process group, except the last."""
    data = create_community_graph()
    results = {
        "gradients": record_gradients(),
        "node": train_or_get_error(data, batch_size=16, norm="batch", out=f"model-{rank}"),
        "link": train_or_get_error(data, "link", batch_size=256),
        "edge": train_or_get_error(data, "edge", batch_size=128),
        "graph": train_or_get_error(create_stars_and_paths(), batch_size=10),
        "full batch": train_or_get_error(data),
        "different data": train_or_get_error(create_community_graph(seed=rank), batch_size=16),
        "diverged": train_or_get_error(data, batch_size=16, lr=1e37, val=0),
        "separate": train_or_get_error(data, seed=rank, distributed=False),
    }
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group("gloo", Path("store").resolve().as_uri(), timeout, 2, rank)
    results["existing group"] = train_or_get_error(data, batch_size=16, norm="batch")
    dist.destroy_process_group()
    torch.save(results, f"{rank}.pt")


def train_twice_with_store_on_rank_zero(rank):
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="False", MASTER_PORT=os.environ["SECOND_PORT"])
    for _ in range(2):
        train(create_community_graph(), batch_size=64, progress=False, **QUICK)


def run_command(rank, out, kill_rank_one=False):
    """Rank 0 appends one character per step to the file `<out>.steps`."""
    steps = []

    def record_step(*_):
        steps.append(None)
        if rank == 0:
            with Path(f"{out}.steps").open("a") as file:
                file.write("x" if kill_rank_one else ".")
        elif kill_rank_one and len(steps) == KILLED_IN_STEP:
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_pre_hook(record_step)
    sys.exit(main([*COMMAND.split(), "--out", out]))


def run_workers(function, *args, restart_counts=(0, 0)):
    """Runs `function` on two ranks, and returns their exit codes."""

    def run_worker(rank):
        os.environ.update(RANK=str(rank), TORCHELASTIC_RESTART_COUNT=str(restart_counts[rank]))
        function(rank, *args)

    workers = [CONTEXT.Process(target=run_worker, args=(rank,), daemon=True) for rank in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(TIMEOUT_SECONDS)
    return [worker.exitcode for worker in workers]


def serve_store(listener):
    port, descriptor = listener.getsockname()[1], listener.detach()
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=descriptor)  # noqa: F841
    signal.pause()


if __name__ == "__main__":
    CONTEXT = multiprocessing.get_context("fork")
    os.chdir(sys.argv[1])
    listener = socket.create_server(("127.0.0.1", 0))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ["SECOND_PORT"] = str(probe.getsockname()[1])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(listener.getsockname()[1]))
    os.environ.update(WORLD_SIZE="2", TORCHELASTIC_USE_AGENT_STORE="True")
    CONTEXT.Process(target=serve_store, args=(listener,), daemon=True).start()
    assert run_workers(run_scenarios) == [0, 0]
    assert run_workers(train_twice_with_store_on_rank_zero) == [0, 0]
    assert run_workers(run_command, "uninterrupted") == [0, 0]
    assert run_workers(run_command, "killed", True) == [1, -signal.SIGKILL]
    # Only the agent whose worker failed counts a restart.
    assert run_workers(run_command, "killed", restart_counts=(0, 1)) == [0, 0]
