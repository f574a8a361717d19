"""The lifecycle of one call of `train`: checkpoints, resuming, interruption and saving."""

import json
import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from safetensors import torch as safetensors
from torch import Tensor
from torch.nn.functional import cross_entropy

from manifoldnn.serialization import Json
from manifoldnn.tasks.definitions.base import Task
from manifoldnn.tasks.model import Model
from manifoldnn.tasks.settings import Settings
from manifoldnn.tasks.storage.atomic_write import PathLike, check_output_is_not_input
from manifoldnn.tasks.storage.fingerprint import compute_data_digest, compute_format_1_data_digest
from manifoldnn.tasks.storage.model_file import ModelFile, ModelFileError
from manifoldnn.tasks.storage.run_files import RunFiles, get_checkpoint_path
from manifoldnn.tasks.storage.saved_split import SavedSplit
from manifoldnn.tasks.training.distributed import SINGLE_PROCESS, ProcessGroup
from manifoldnn.tasks.training.evaluation import evaluate
from manifoldnn.tasks.training.state import TrainingState, copy_weights
from manifoldnn.tasks.training.trainer import Trainer

CHECKPOINT_SECONDS = 5.0
"""The default checkpoint interval. It grows so that writing takes at most 5% of a run."""

_STOPPING_SETTINGS = ("epochs", "patience", "time_limit")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during training, after at least one epoch.

    Attributes:
        model: The best model so far.
        path: The file that it was saved to, if any.
    """

    def __init__(self, model: Model, path: Path | None = None) -> None:
        location = f" It is in {path}." if path else ""
        super().__init__(f"The best model so far is kept.{location}")
        self.model, self.path = model, path


class TrainingRun:
    """A context manager that saves the trained model, or the best one so far after an exception.

    Only rank 0 accesses the files, so machines need no shared file system. `train` documents the
    keyword arguments.

    Args:
        task: The data.
        settings: The settings as the user gave them, before any search.

    Attributes:
        saved_settings: The complete settings of the training to resume, if there is one.
        search_state: The value last passed to `save_search_state`, also by the resumed run.
    """

    def __init__(
        self,
        task: Task,
        settings: Settings,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        resume: bool = False,
        checkpoint_seconds: float | None = None,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        if resume and out is None:
            raise ValueError("resume=True requires out, from which the checkpoint path is derived.")
        if checkpoint_seconds is not None and not checkpoint_seconds >= 0:
            raise ValueError(f"checkpoint_seconds must be at least 0, but is {checkpoint_seconds}.")
        self._task, self._process_group, self._interval = task, process_group, checkpoint_seconds
        self.saved_settings: Settings | None = None
        self.search_state: dict[str, Any] | None = None
        self._files: RunFiles | None = None
        self._checkpoint = ModelFile({}, {})
        self._model: Model | None = None
        self._saved_epoch, self._has_progress = 0, False
        if process_group.size > 1:
            self._validate_ranks(settings, has_out=out is not None)
        if out is not None:
            # This raises before training if a geometry or template cannot be saved.
            self._requested_settings = _normalize_settings(settings)
            process_group.call_on_rank_zero(lambda: self._open_files(out, overwrite, resume))
            self._load_checkpoint(get_checkpoint_path(out))
        self._schedule_checkpoint(write_seconds=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self._process_group.call_on_rank_zero(self._save_finished_model)
            return
        model = self._model if self._model and self._model.history.best_epoch else None
        path = None
        if model and not isinstance(error, FloatingPointError):
            model.history.stopped = "interrupted"
            path = self._save_unfinished_model(model)
        if self._files and not (path or self._has_progress):
            self._files.delete_checkpoint()
        if model and isinstance(error, KeyboardInterrupt):
            raise Interrupted(model, path) from None

    def train(
        self, trainer: Trainer, *, progress: bool = False, deadline: float | None = None
    ) -> Model:
        """Trains the run's final model to completion, with checkpoints, and returns it."""
        self._model, self._saved_epoch = self._attach_metadata(trainer.model), 0
        trainer.train(deadline=deadline, progress=progress, checkpointer=self)
        return trainer.model

    def save_search_state(
        self, search_state: dict[str, Any], best_model: Model | None = None
    ) -> None:
        """Stores a search's progress, and the model to keep if the search is interrupted."""
        self.search_state, self._has_progress = search_state, True
        if best_model is not None:
            self._model = self._attach_metadata(best_model)
        if self._files:
            self._write_checkpoint()
            if self._model and time.monotonic() >= self._next_checkpoint_time:
                start_time = time.monotonic()
                self._save_unfinished_model(self._model)
                self._schedule_checkpoint(time.monotonic() - start_time)

    def restore_state(self, state: TrainingState) -> None:
        """Loads the checkpoint into `state`, if the run resumes from one."""
        (tensors, description, _), self._checkpoint = self._checkpoint, ModelFile({}, {})
        if not description.get("training_state"):
            return
        try:
            state.load_checkpoint(tensors, description["training_state"])
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            self._model = None
            raise ModelFileError(f"The checkpoint does not match this run: {error}") from error
        if description["requested_settings"] is None and not self._reproduces_val_loss(state):
            self._model = None
            raise _create_mismatch_error("The checkpoint", ["the data"])

    def save_if_due(self, state: TrainingState) -> None:
        """Writes the checkpoint and the best model so far, if the interval has elapsed."""
        start_time = time.monotonic()
        if not (self._files and self._model) or start_time < self._next_checkpoint_time:
            return
        self._write_checkpoint(state)
        if state.history.best_epoch > self._saved_epoch:
            with _use_best_weights(state):
                self._save_unfinished_model(self._model)
            self._saved_epoch = state.history.best_epoch
        self._schedule_checkpoint(time.monotonic() - start_time)

    @cached_property
    def _data_digest(self) -> str:
        return compute_data_digest(self._task)

    @cached_property
    def _saved_split(self) -> SavedSplit:
        return SavedSplit.from_task(self._task)

    def _attach_metadata(self, model: Model) -> Model:
        model.saved_split = self._saved_split
        model.read_options = self._task.graph.options
        return model

    def _validate_ranks(self, settings: Settings, *, has_out: bool) -> None:
        # Geometry and template objects need not be serializable, so only scalars are compared.
        scalars = [
            item for item in vars(settings).items() if isinstance(item[1], str | int | float)
        ]
        group, task = self._process_group, self._task
        if not group.all_ranks_equal(json.dumps([scalars, self._data_digest, has_out]).encode()):
            raise ValueError("The ranks were given different data or settings. They must be equal.")
        if not (task.is_sampled or task.takes_graph_set):
            raise ValueError(
                f"Full-batch training cannot use {group.size} processes. Add --batch-size "
                "(batch_size= in Python), or pass distributed=False to train separate models."
            )

    def _open_files(self, out: PathLike, overwrite: bool, resume: bool) -> None:
        for path in (out, get_checkpoint_path(out)):
            check_output_is_not_input(path, self._task.graph.files)
        self._files = RunFiles(out, overwrite, resume)
        if self._files.is_resuming:
            self._checkpoint, self._has_progress = self._files.read_checkpoint(), True
        else:
            # An empty checkpoint makes a concurrent run with the same `out` fail at its start.
            self._write_checkpoint()

    def _load_checkpoint(self, path: Path) -> None:
        group, (tensors, description, _) = self._process_group, self._checkpoint
        if group.size > 1:
            description = json.loads(group.broadcast_bytes(json.dumps(description).encode()))
            tensors = safetensors.load(group.broadcast_bytes(safetensors.save(tensors)))
            self._checkpoint = ModelFile(tensors, description)
        if not description:
            return
        if differences := self._find_differences(description):
            raise _create_mismatch_error(str(path), differences)
        self.search_state = description["search_state"]
        if description["settings"]:
            previous = description["requested_settings"] or {}
            changes = {
                name: value
                for name, value in self._requested_settings.items()
                if name in _STOPPING_SETTINGS and (name not in previous or previous[name] != value)
            }
            self.saved_settings = Settings.from_json(description["settings"] | changes).filled()

    def _find_differences(self, description: dict[str, Any]) -> list[str]:
        """Returns the names of the settings, and "the data", that differ from the checkpoint's."""
        if description["requested_settings"] is None:
            # Format 1 stores only the complete settings, so a setting may also be left unset.
            allowed_settings = [Settings.from_json(description["settings"]), Settings()]
            data_digest = compute_format_1_data_digest(self._task)
        else:
            allowed_settings = [Settings.from_json(description["requested_settings"])]
            data_digest = self._data_digest
        allowed_values = list(map(_normalize_settings, allowed_settings))
        return [
            name
            for name, value in self._requested_settings.items()
            if name not in _STOPPING_SETTINGS and all(v[name] != value for v in allowed_values)
        ] + ["the data"] * (description["data_digest"] != data_digest)

    def _reproduces_val_loss(self, state: TrainingState) -> bool:
        """Detects changed features, of which a format-1 checkpoint has no digest."""
        if not state.history.val_loss:
            return True
        with _use_best_weights(state):
            outputs = evaluate(state.network, self._task.batches("val"), self._process_group)
        loss = cross_entropy(torch.from_numpy(outputs.logits), torch.from_numpy(outputs.target))
        expected = state.history.val_loss[state.history.best_epoch - 1]
        return math.isclose(loss, expected, rel_tol=1e-3, abs_tol=1e-4)

    def _schedule_checkpoint(self, write_seconds: float) -> None:
        default = max(CHECKPOINT_SECONDS, 20 * write_seconds)
        interval = default if self._interval is None else self._interval
        self._next_checkpoint_time = time.monotonic() + interval

    def _write_checkpoint(self, state: TrainingState | None = None) -> None:
        assert self._files
        tensors: dict[str, Tensor] = {}
        description = {
            "data_digest": self._data_digest,
            "requested_settings": self._requested_settings,
            "search_state": self.search_state,
            "settings": None,
            "training_state": None,
        }
        if state and self._model:
            tensors, description["training_state"] = state.to_checkpoint()
            description["settings"], self._has_progress = self._model.settings.to_json(), True
        with _warn_on_os_error("the checkpoint"):
            self._files.write_checkpoint(ModelFile(tensors, description))

    def _save_unfinished_model(self, model: Model) -> Path | None:
        with _warn_on_os_error("the best model so far"):
            if self._files:
                return self._files.write_unfinished_model(model.to_model_file())
        return None

    def _save_finished_model(self) -> None:
        if not (self._files and self._model):
            return
        try:
            self._files.write_finished_model(self._model.to_model_file())
        except FileExistsError as error:
            # Another process has created `out` during the run.
            path = self._save_unfinished_model(self._model)
            location = f" This run's model is in {path}." if path else ""
            raise FileExistsError(f"{error}{location}") from None


@contextmanager
def _use_best_weights(state: TrainingState) -> Iterator[None]:
    latest_weights = copy_weights(state.network)
    state.network.load_state_dict(state.best_weights)
    yield
    state.network.load_state_dict(latest_weights)


@contextmanager
def _warn_on_os_error(subject: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        warnings.warn(f"Could not write {subject}: {error}", stacklevel=3)


def _normalize_settings(settings: Settings) -> dict[str, Json]:
    return json.loads(json.dumps(settings.to_json()))


def _create_mismatch_error(subject: str, differences: list[str]) -> ValueError:
    return ValueError(
        f"{subject} is from a run that differs in {', '.join(differences)}. Resume with that "
        "run's data and settings, or start again with --force and without --resume."
    )
