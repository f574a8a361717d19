"""Successive halving over a task's candidates, within a deterministic budget of work."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from manifoldnn.tasks.definitions.base import Task
from manifoldnn.tasks.definitions.candidates import has_explicit_conv
from manifoldnn.tasks.metrics import METRICS, format_score
from manifoldnn.tasks.model import Model
from manifoldnn.tasks.search.selection import Result, select_best, summarize_predictions
from manifoldnn.tasks.settings import Settings
from manifoldnn.tasks.training.distributed import SINGLE_PROCESS, ProcessGroup
from manifoldnn.tasks.training.trainer import Trainer

DEFAULT_BUDGET = 200.0
"""The work of a search without a time limit, in the units of `Task.estimate_epoch_cost`."""

RUNG_EPOCHS = (25, 60)
"""The epochs after which the weaker half of the candidates is dropped."""

FINALIST_COUNT = 2
_MIN_SURVIVORS = 3
_FINAL_RUNG_EPOCHS = 120
_COMPETITIVE_STANDARD_ERRORS = 2
_SCREENING_BUDGET_FRACTION = 0.3
_VARIANT_BUDGET_FRACTION = 0.5
_EPOCH_LIMIT_PER_CANDIDATE = 8
_MIN_EPOCHS_FOR_FULL_SEARCH = 100
_TYPICAL_EPOCHS = 200

type Journal = dict[str, Result | str]
"""The `Result` of each step of a search, or its failure status. Resuming replays it."""


@dataclass(eq=False)
class Trial:
    """One candidate. It has no `trainer` once dropped, or if its result came from the journal."""

    name: str
    settings: Settings
    result: Result | None = None
    trainer: Trainer | None = None
    status: str = "not started"


class Search:
    """Selects among the candidates of `task` on its validation set. It never reads the test set.

    Args:
        task: The data.
        settings: The user's settings. Only their unset fields are searched.
        process_group: The processes that train each candidate together.
        journal: The journal of an interrupted search with the same arguments.
        on_progress: Called with the journal and the best model after each new step.
        deadline: The `time.monotonic()` after which no further epoch starts.
        progress: Whether to show a progress bar on stderr.
    """

    def __init__(
        self,
        task: Task,
        settings: Settings,
        process_group: ProcessGroup = SINGLE_PROCESS,
        *,
        journal: Journal | None = None,
        on_progress: Callable[[Journal, Model | None], None] | None = None,
        deadline: float | None = None,
        progress: bool = False,
    ) -> None:
        self.task, self.settings, self.process_group = task, settings, process_group
        self.on_progress, self.deadline = on_progress, deadline
        # JSON has turned each saved `Result` into a list.
        self.journal: Journal = {
            key: entry if isinstance(entry, str) else Result(*entry)
            for key, entry in (journal or {}).items()
        }
        self.budget, self.work = settings.time_limit or DEFAULT_BUDGET, 0.0
        self._progress = progress and process_group.is_rank_zero
        self.trials = self._create_trials()

    def run(self) -> Trial:
        """Return the winner among the candidates and the finalists' variants."""
        finalists = self.select_finalists()
        for finalist in finalists if self._should_try_variants else ():
            for label, changes in self._list_variants(finalist.settings).items():
                variant = finalist.settings.replace(**changes)
                assert finalist.result is not None
                fits_budget = self._fits_budget(
                    variant, finalist.result.epochs, _VARIANT_BUDGET_FRACTION
                )
                if fits_budget and self._is_competitive(finalist):
                    self.try_variant(finalist, label, variant)
        return self.get_best()

    def try_variant(self, base: Trial, label: str, settings: Settings) -> Trial:
        """Train a variant of `base`, unless it is a standard error worse at the last rung."""
        trial = self.add_trial(f"{base.name}, {label}", settings)
        self.advance_trial(trial, RUNG_EPOCHS[-1])
        reference = self.journal.get(f"{base.name}/{RUNG_EPOCHS[-1]}", base.result)
        if trial.result and isinstance(reference, Result) and not trial.result.is_finished:
            if trial.result.score >= reference.score - reference.standard_error:
                self.advance_trial(trial)
            else:
                self.drop_trial(trial)
        return trial

    def select_finalists(self) -> list[Trial]:
        """Train the candidates with successive halving, and return the best, in order."""
        survivors = list(self.trials)
        for epochs in RUNG_EPOCHS:
            for trial in survivors:
                self.advance_trial(trial, epochs)
            ranked = self.rank_trials(survivors)
            survivors = ranked[: max(_MIN_SURVIVORS, math.ceil(len(ranked) / 2))]
            for trial in ranked[len(survivors) :]:
                self.drop_trial(trial)
        self.advance_trial(survivors[0])
        for trial in survivors[1:]:
            self.advance_trial(trial, _FINAL_RUNG_EPOCHS)
            remaining = (trial.settings.epochs or _TYPICAL_EPOCHS) - _FINAL_RUNG_EPOCHS
            if self._is_competitive(trial) and self._fits_budget(trial.settings, remaining):
                self.advance_trial(trial)
            elif trial.status == "unfinished":
                self.drop_trial(trial)
        return self.rank_trials([t for t in survivors if t.status != "dropped"])[:FINALIST_COUNT]

    def add_trial(self, name: str, settings: Settings) -> Trial:
        """Return the trial with these complete settings, which is new unless one has them."""
        for trial in self.trials:
            if trial.settings == settings:
                return trial
        self.trials.append(Trial(name, settings))
        return self.trials[-1]

    def advance_trial(self, trial: Trial, until_epoch: int | None = None) -> None:
        """Train `trial` up to `until_epoch` or to its end, and update its result."""
        if trial.status not in ("not started", "unfinished"):
            return
        key = f"{trial.name}/{until_epoch}"
        is_new = key not in self.journal
        if is_new and self.is_out_of_time() and any(other.result for other in self.trials):
            return
        if is_new:
            self.journal[key] = self._train_trial(trial, until_epoch)
        previous_epochs = trial.result.epochs if trial.result else 0
        if isinstance(entry := self.journal[key], str):
            trial.result, trial.trainer, trial.status = None, None, entry
            return
        trial.result, trial.status = entry, "finished" if entry.is_finished else "unfinished"
        self.work += (entry.epochs - previous_epochs) * self.task.estimate_epoch_cost(
            trial.settings
        )
        if is_new and self.on_progress:
            best = self.get_best().trainer
            self.on_progress(self.journal, best.model if best else None)

    def drop_trial(self, trial: Trial) -> None:
        """Exclude `trial` from the selection, and free its network."""
        trial.trainer, trial.status = None, "dropped"

    def rank_trials(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return those of `trials` that have a result, best first."""
        remaining, ranked = [trial for trial in trials if trial.result], []
        if not remaining:
            raise FloatingPointError(
                f"Every candidate diverged. Try an lr below {trials[0].settings.lr}."
            )
        while remaining:
            results = [trial.result for trial in remaining if trial.result]
            is_transductive = [self._is_transductive(trial.settings) for trial in remaining]
            ranked.append(remaining.pop(select_best(results, is_transductive)))
        return ranked

    def get_best(self) -> Trial:
        """Return the best trial that has not been dropped."""
        return self.rank_trials([trial for trial in self.trials if trial.status != "dropped"])[0]

    def is_out_of_time(self) -> bool:
        """Return whether the deadline has passed in any process."""
        deadline = self.deadline
        return deadline is not None and self.process_group.all_reduce_any(
            time.monotonic() >= deadline
        )

    def describe_result(self, winner: Trial) -> dict[str, Any]:
        """Return `Model.search`: the candidates' validation scores, and why `winner` won."""
        metric = self.task.metric
        sign = METRICS[metric].sign
        candidates = [
            {
                "name": trial.name,
                "val_score": trial.result and sign * trial.result.score,
                "epochs": trial.result.epochs if trial.result else 0,
                "status": trial.status,
            }
            for trial in self.trials
        ]
        assert winner.result is not None
        highest = max(trial.result.score for trial in self.trials if trial.result)
        reason = (
            f"{winner.name!r} has a validation {METRICS[metric].title} of "
            f"{format_score(metric, sign * winner.result.score)}"
        )
        if winner.result.score == highest:
            reason += f", the best of {len(self.trials)} candidates."
        else:
            reason += (
                f". The best, {format_score(metric, sign * highest)}, is within the noise of "
                f"{len(self.task.split.val):,} validation items, so the calibrated loss decided."
            )
        return {"candidates": candidates, "winner": winner.name, "reason": reason}

    @property
    def can_tune(self) -> bool:
        """Whether `time_limit` enables trials beyond the candidates."""
        has_few_epochs = (self.settings.epochs or math.inf) <= RUNG_EPOCHS[0]
        return self.settings.search and self.deadline is not None and not has_few_epochs

    @property
    def _should_try_variants(self) -> bool:
        has_few_epochs = (self.settings.epochs or math.inf) < _MIN_EPOCHS_FOR_FULL_SEARCH
        return not (has_few_epochs or has_explicit_conv(self.settings))

    def _create_trials(self) -> list[Trial]:
        """Return the candidates that the epoch limit and the screening budget allow."""
        settings, candidates = self.settings, self.task.resolve_candidates(self.settings)
        max_count = len(candidates)
        if not settings.search or (settings.epochs or math.inf) <= RUNG_EPOCHS[0]:
            max_count = 1
        elif settings.epochs and settings.epochs < _MIN_EPOCHS_FOR_FULL_SEARCH:
            max_count = settings.epochs // _EPOCH_LIMIT_PER_CANDIDATE
        trials: list[Trial] = []
        work, values = 0.0, self.task.get_candidates()
        for name, candidate in list(candidates.items())[:max_count]:
            has_geometry = settings.geometry != "auto" or "geometry" in values.get(name, {})
            if self._should_try_variants and max_count > 1 and not has_geometry:
                # Euclidean layers are the cheapest to screen. The finalists try every geometry.
                candidate = candidate.replace(geometry="euclidean")
            cost = RUNG_EPOCHS[0] * self.task.estimate_epoch_cost(candidate)
            if not trials or work + cost <= _SCREENING_BUDGET_FRACTION * self.budget:
                trials.append(Trial(name, candidate))
                work += cost
        return trials

    def _list_variants(self, finalist: Settings) -> dict[str, dict[str, str]]:
        variants: dict[str, dict[str, str]] = {}
        if self.settings.geometry == "auto":
            variants |= {name: {"geometry": name} for name in self.task.geometries}
        uses_graph = finalist.conv or finalist.smoothing
        if self.settings.direction == "auto" and self.task.graph.directed and uses_graph:
            variants |= {name: {"direction": name} for name in ("forward", "reverse", "both")}
        return variants

    def _is_competitive(self, trial: Trial) -> bool:
        best = self.get_best().result
        assert best is not None
        margin = _COMPETITIVE_STANDARD_ERRORS * best.standard_error
        return trial.result is not None and trial.result.score >= best.score - margin

    def _fits_budget(self, settings: Settings, epochs: int, fraction: float = 1.0) -> bool:
        return (
            self.work + epochs * self.task.estimate_epoch_cost(settings) <= fraction * self.budget
        )

    def _is_transductive(self, settings: Settings) -> bool:
        """Whether the model stores values per node although the nodes have features."""
        return bool(self.task.encoding.width and (settings.node_vectors or settings.label_inputs))

    def _train_trial(self, trial: Trial, until_epoch: int | None) -> Result | str:
        """Return the result of `trial` after further training, or its failure status."""
        title = f"search: {trial.name}"
        try:
            with tqdm(desc=title, bar_format="{desc}", disable=not self._progress, leave=False):
                task = self.task.with_settings(trial.settings)
                # After a resume, a new trainer repeats the journaled epochs exactly.
                trainer = trial.trainer or Trainer(task, trial.settings, self.process_group)
                trial.trainer = trainer
                trainer.train(until_epoch, self.deadline, self._progress)
        except FloatingPointError:
            return "diverged"
        except ValueError as error:
            # The first candidate reveals invalid arguments. A later one may be incompatible with
            # this data, as a Lorentz centroid is with negative edge weights.
            if trial is self.trials[0]:
                raise
            return f"failed: {error}"
        predictions = task.evaluate(trainer.model.network, "val", self.process_group)
        history, summary = trainer.model.history, summarize_predictions(predictions, task.metric)
        return Result(*summary, history.best_epoch, len(history.train_loss), trainer.is_finished)
