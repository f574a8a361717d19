"""Checkpoints, interruptions, and which files a run may replace."""

import shutil
import signal
import time
import weakref
from contextlib import contextmanager
from itertools import count

import pytest
import torch
from safetensors import safe_open
from torch.optim.optimizer import register_optimizer_step_pre_hook

from manifoldnn.data import Graph
from manifoldnn.tasks import TASKS, Interrupted, Model, ModelFileError, Settings, train
from manifoldnn.tasks.storage import run_files
from manifoldnn.tasks.training.trainer import Trainer

SETTINGS = {"epochs": 4, "hidden": 8, "learn_curvature": True, "norm": "batch", "search": False}
QUICK = SETTINGS | {"progress": False}


class SimulatedCrash(Exception):
    pass


@pytest.fixture
def out(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run" / "model"


def list_files(out):
    return sorted(path.name for path in out.parent.iterdir())


@contextmanager
def call_before_step(step_number, function):
    """Calls `function` before an optimizer step, counted from 1. Yields the step counter."""
    counter = count(1)

    def count_step(*_):
        if next(counter) == step_number:
            function()

    with register_optimizer_step_pre_hook(count_step):
        yield counter


def train_until_killed(step_number, out, *args, **options):
    """Leaves the files as they are at an optimizer step, as SIGKILL would."""
    snapshot = out.parent.with_name("snapshot")

    def copy_files_and_crash():
        shutil.copytree(out.parent, snapshot)
        raise SimulatedCrash

    with call_before_step(step_number, copy_files_and_crash), pytest.raises(SimulatedCrash):
        train(*args, out=out, checkpoint_seconds=0, **QUICK | options)
    shutil.rmtree(out.parent)
    snapshot.rename(out.parent)


@pytest.mark.parametrize("step_number", [2, 4])
@pytest.mark.parametrize(
    ("task", "batch_size"),
    [("node", None), ("node", 42), ("link", None), ("link", 256), ("graph", 10)],
)
def test_resumed_run_equals_uninterrupted_run(
    task, batch_size, step_number, source, out, have_equal_weights
):
    options = {"batch_size": batch_size, "lr_decay": 0.8}
    with call_before_step(0, None) as all_steps:
        expected = train(source, task, **QUICK | options)
    train_until_killed(step_number, out, source, task, **options)
    with call_before_step(0, None) as remaining_steps:
        resumed = train(source, task, out=out, resume=True, **QUICK | options)
    assert next(all_steps) - next(remaining_steps) == step_number - 1
    assert have_equal_weights(expected, resumed) and have_equal_weights(expected, Model.load(out))
    assert resumed.history.train_loss == expected.history.train_loss
    assert list_files(out) == ["model"]


def test_resume_without_checkpoint_starts_but_replaces_no_model(data, out):
    assert train(data, out=out, resume=True, **QUICK).history.stopped == "epochs"
    with pytest.raises(FileExistsError, match="--force"):
        train(data, out=out, resume=True, **QUICK)


def test_checkpoint_is_kept_and_rejected_for_other_settings(data, out):
    train_until_killed(3, out, data)
    checkpoint = out.with_name("model.checkpoint")
    content = checkpoint.read_bytes()
    with pytest.raises(FileExistsError, match="--resume"):
        train(data, out=out, **QUICK)
    with pytest.raises(ValueError, match="differs in lr"):
        train(data, out=out, resume=True, lr=0.5, **QUICK)
    assert checkpoint.read_bytes() == content
    extended = train(data, out=out, resume=True, **QUICK | {"epochs": 6})
    assert len(extended.history.train_loss) == 6


@pytest.mark.parametrize("key", ["x", "edge_index", "y"])
def test_checkpoint_is_rejected_for_other_data(key, data, out):
    train_until_killed(3, out, data)
    changes = {"x": -data.x, "edge_index": (data.edge_index + 1) % 120, "y": data.y.roll(1)}
    data[key] = changes[key]
    with pytest.raises(ValueError, match="differs in the data"):
        train(data, out=out, resume=True, **QUICK)


def test_checkpoint_has_a_checksum_and_is_not_a_model(data, out):
    train_until_killed(3, out, data)
    checkpoint = out.with_name("model.checkpoint")
    with safe_open(checkpoint, "pt") as file:
        assert file.metadata()["format"] == "manifoldnn checkpoint"
    with pytest.raises(ModelFileError, match="--resume"):
        Model.load(checkpoint)
    content = checkpoint.read_bytes()
    checkpoint.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(ModelFileError, match="damaged"):
        train(data, out=out, resume=True, **QUICK)
    train(data, out=out, overwrite=True, **QUICK)
    assert list_files(out) == ["model"]


def test_resume_does_not_replace_the_finished_model_of_another_run(data, out):
    train_until_killed(3, out, data)
    train(data, seed=1, **QUICK).save(out, overwrite=True)
    content = out.read_bytes()
    with pytest.raises(FileExistsError, match="--force"):
        train(data, out=out, resume=True, **QUICK)
    assert out.read_bytes() == content


def test_second_run_with_the_same_out_fails_at_its_start(data, out):
    def start_second_run():
        with pytest.raises(FileExistsError, match="unfinished run"):
            train(data, out=out, seed=1, **QUICK)

    with call_before_step(1, start_second_run):
        train(data, out=out, **QUICK)
    assert Model.load(out).settings.seed == 0


def test_file_created_during_the_run_and_the_model_are_both_kept(data, out):
    with (
        call_before_step(2, lambda: out.write_text("other")),
        pytest.raises(FileExistsError, match="model.unfinished"),
    ):
        train(data, out=out, **QUICK)
    assert out.read_text() == "other"
    assert Model.load(f"{out}.unfinished").scores["test"]


def test_overwrite_keeps_the_finished_model_until_the_new_one_is_complete(data, out):
    train(data, out=out, seed=1, **QUICK)
    content = out.read_bytes()
    train_until_killed(3, out, data, overwrite=True)
    assert out.read_bytes() == content
    assert Model.load(f"{out}.unfinished").history.stopped == "interrupted"
    train(data, out=out, overwrite=True, resume=True, **QUICK)
    assert Model.load(out).settings.seed == 0 and list_files(out) == ["model"]


def test_failed_checkpoint_writes_do_not_lose_the_model(data, out, monkeypatch):
    def fail_to_write(self, content):
        raise OSError("disk full")

    monkeypatch.setattr(run_files.RunFiles, "write_checkpoint", fail_to_write)
    with pytest.warns(UserWarning, match="checkpoint: disk full"):
        train(data, out=out, checkpoint_seconds=0, **QUICK)
    assert Model.load(out).history.stopped == "epochs"


@pytest.mark.parametrize(("step_number", "files"), [(1, []), (3, ["model", "model.checkpoint"])])
def test_exception_saves_the_best_model_or_leaves_no_file(step_number, files, data, out):
    def raise_crash():
        raise SimulatedCrash

    with call_before_step(step_number, raise_crash), pytest.raises(SimulatedCrash):
        train(data, out=out, **QUICK)
    assert list_files(out) == files


def test_interrupt_in_a_weakref_callback_stops_training(data, out, monkeypatch, request):
    # A shell starts a background job with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))

    def interrupt_in_callback():
        weakref.finalize(torch.nn.Identity(), signal.raise_signal, signal.SIGINT)

    discarded = []
    monkeypatch.setattr("sys.unraisablehook", discarded.append)
    with call_before_step(3, interrupt_in_callback), pytest.raises(Interrupted) as caught:
        train(data, out=out, **QUICK)
    assert [report.exc_type for report in discarded] == [KeyboardInterrupt]
    assert len(caught.value.model.history.train_loss) == 2 == len(Model.load(out).history.val_loss)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def create_trainer(data, **changes):
    settings = Settings(**SETTINGS | changes).filled()
    return Trainer(TASKS["node"](Graph.from_pyg(data), settings), settings)


def test_pausing_and_interleaving_trainers_changes_no_weight(data, have_equal_weights):
    expected, paused, other = (create_trainer(data, lr=0.5, seed=seed) for seed in (0, 0, 1))
    expected.train()
    for epoch in range(1, 5):
        assert not paused.is_finished
        paused.train(until_epoch=epoch)
        other.train(until_epoch=epoch)
    assert paused.is_finished and have_equal_weights(paused.model, expected.model)
    assert paused.model.history.train_loss == expected.model.history.train_loss


def test_deadline_ends_the_epoch_after_one_step(data):
    trainer = create_trainer(data, batch_size=8)
    with call_before_step(0, None) as steps:
        trainer.train(deadline=time.monotonic())
    history = trainer.model.history
    assert (next(steps), history.best_epoch, history.stopped) == (2, 1, "time_limit")


def test_lr_decay_multiplies_the_learning_rate_in_each_epoch(data):
    rates = []
    with register_optimizer_step_pre_hook(
        lambda adam, *_: rates.append(adam.param_groups[1]["lr"])
    ):
        create_trainer(data, lr=0.08, lr_decay=0.5).train()
    assert rates == pytest.approx([0.08, 0.04, 0.02, 0.01])


def test_run_killed_during_the_search_resumes_to_the_same_model(data, out, have_equal_weights):
    options = {"search": True, "epochs": 26, "geometry": "euclidean", "learn_curvature": False}
    expected = train(data, **QUICK | options)
    train_until_killed(60, out, data, **options)
    assert Model.load(out).history.best_epoch > 0
    resumed = train(data, out=out, resume=True, **QUICK | options)
    assert len(resumed.search["candidates"]) > 1
    assert have_equal_weights(expected, resumed) and resumed.search == expected.search
