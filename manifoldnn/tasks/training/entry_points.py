"""`train` and `run`: from data to a scored, saved model."""

import os
import time
from typing import Any

import torch

from manifoldnn.data import load
from manifoldnn.tasks.definitions.base import Task
from manifoldnn.tasks.definitions.splits import Split
from manifoldnn.tasks.model import Model
from manifoldnn.tasks.resolvers import Source, resolve_device, resolve_task
from manifoldnn.tasks.search.portfolio import Search
from manifoldnn.tasks.settings import Settings
from manifoldnn.tasks.storage.run_files import check_outputs
from manifoldnn.tasks.training.distributed import SINGLE_PROCESS, ProcessGroup, init_process_group
from manifoldnn.tasks.training.scoring import score_model
from manifoldnn.tasks.training.trainer import Trainer
from manifoldnn.tasks.training.training_run import TrainingRun

_HOLDOUT_FRACTION = 0.25
_MIN_ITEMS_FOR_HOLDOUT = 40


def train(
    data: Source,
    task: str | None = None,
    settings: Settings | None = None,
    *,
    items: Split | None = None,
    target_type: str | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    checkpoint_seconds: float | None = None,
    device: torch.device | str = "cpu",
    distributed: bool = True,
    progress: bool = True,
    **changes: Any,
) -> Model:
    """Search over the unset settings on validation data, and return the best model, scored.

    Args:
        data: Anything that `manifoldnn.data.load` accepts, such as a `Graph`, PyG data, a data
            set's name or a path.
        task: `"node"`, `"link"`, `"edge"` or `"graph"`; by default, what `data` has labels for.
        settings: The settings. Those that are set stay fixed.
        items: Your own split, instead of the one that the settings describe.
        target_type: `"class"`, `"regression"` or `"multilabel"`; by default from the labels.
        out: The file to save the model to. Until the run ends, `<out>.checkpoint` holds its
            progress, and the best model so far is saved with it and on Ctrl-C.
        overwrite: Whether `out` may replace a file.
        resume: Whether to continue from the checkpoint, if there is one.
        checkpoint_seconds: The interval between checkpoints. By default five seconds, or more if
            writing them would take over 5% of the run.
        device: The device to train on.
        distributed: Whether the processes of `torchrun`, or of an open process group, train one
            model together. All of them return it, and rank 0 writes it.
        progress: Whether to show a progress bar on stderr.
        **changes: Fields of `Settings`, which take precedence over `settings`.

    Raises:
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that carries the best model.
    """
    settings, device = (settings or Settings()).replace(**changes), resolve_device(device)
    with init_process_group(device, distributed) as process_group:
        if out is not None and process_group.is_rank_zero:
            check_outputs(out, overwrite, resume)
        graph = load(data, target_type=target_type)
        prepared_task = resolve_task(task, graph)(graph, settings, items, process_group.device)
        with TrainingRun(
            prepared_task,
            settings,
            out=out,
            overwrite=overwrite,
            resume=resume,
            checkpoint_seconds=checkpoint_seconds,
            process_group=process_group,
        ) as training_run:
            return _search_and_train(prepared_task, settings, training_run, process_group, progress)


def run(
    task: Task,
    settings: Settings,
    *,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    checkpoint_seconds: float | None = None,
    process_group: ProcessGroup = SINGLE_PROCESS,
    progress: bool = False,
) -> Model:
    """Train one model on a prepared task, without a search and without baselines.

    Unset fields take the values of the task's first candidate. The split and the batch size are
    the task's, so `settings.seed` changes only the weights. The other arguments are those of
    `train`, and the `process_group` that `init_process_group` yields.

    Raises:
        ValueError: If `settings` describes another split than the task's.
    """
    complete = next(iter(task.resolve_candidates(settings).values()))
    task = task.with_settings(complete)
    complete = task.settings.replace(seed=settings.seed)
    with TrainingRun(
        task,
        settings,
        out=out,
        overwrite=overwrite,
        resume=resume,
        checkpoint_seconds=checkpoint_seconds,
        process_group=process_group,
    ) as training_run:
        trainer = Trainer(task, training_run.saved_settings or complete, process_group)
        model = training_run.train(trainer, progress=progress, deadline=_get_deadline(settings))
        score_model(model, task, process_group, baselines=False)
        return model


def _create_search_task(task: Task) -> Task | None:
    """Return a task with a validation set to search on, or `None` if there can be none."""
    if len(task.split.val):
        return task
    if task.settings.val == 0 or len(task.split.train) < _MIN_ITEMS_FOR_HOLDOUT:
        return None
    return task.hold_out_validation(_HOLDOUT_FRACTION)


def _search_and_train(
    task: Task,
    settings: Settings,
    training_run: TrainingRun,
    process_group: ProcessGroup,
    progress: bool,
) -> Model:
    deadline, trainer = _get_deadline(settings), None
    # The state holds the journal while the search runs, and also its report once it has ended.
    state: dict[str, Any] = training_run.search_state or {}  # type: ignore[assignment]
    complete = training_run.saved_settings or task.settings
    search_task = None if training_run.saved_settings else _create_search_task(task)
    if search_task is not None:
        search = Search(
            search_task,
            settings,
            process_group,
            journal=state.get("journal"),
            on_progress=lambda journal, best: training_run.save_search_state(
                {"journal": journal}, best
            ),
            # A model that was selected on held-out items needs time to train again.
            deadline=deadline if search_task is task else _get_deadline(settings, 0.5),
            progress=progress,
        )
        if len(search.trials) > 1 or search.can_tune:
            winner = search.run()
            if search.can_tune:
                from manifoldnn.tasks.search.tuning import tune_best_candidate  # Imports Optuna.

                winner = tune_best_candidate(search)
            state = {"journal": search.journal, "report": search.describe_result(winner)}
            training_run.save_search_state(state)
            complete, trainer = winner.settings, winner.trainer
            if search_task is not task:
                # Train on all items, for as many epochs as were best on the held-out ones.
                assert winner.result is not None
                complete, trainer = complete.replace(epochs=winner.result.best_epoch), None
            elif trainer is None:
                deadline = None  # A winner from the journal must reach its best epoch again.
    task = task.with_settings(complete)
    trainer = trainer or Trainer(task, complete, process_group)
    model = training_run.train(trainer, progress=progress, deadline=deadline)
    model.search = state.get("report", {})
    score_model(model, task, process_group, baselines=True)
    return model


def _get_deadline(settings: Settings, fraction: float = 1.0) -> float | None:
    return settings.time_limit and time.monotonic() + fraction * settings.time_limit
