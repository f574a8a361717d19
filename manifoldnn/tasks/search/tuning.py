"""Uses the rest of a time limit to tune the best candidate with Optuna."""

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from manifoldnn.tasks.metrics import METRICS
from manifoldnn.tasks.search.portfolio import Search, Trial

_SPACE: dict[str, BaseDistribution] = {
    "hidden": CategoricalDistribution((16, 32, 64, 128)),
    "dropout": FloatDistribution(0, 0.7),
    "input_dropout": CategoricalDistribution((0.0, 0.2, 0.5, 0.8)),
    "lr": FloatDistribution(2e-3, 5e-2, log=True),
    "weight_decay": CategoricalDistribution((0.0, 1e-4, 5e-4, 2e-3, 5e-3)),
}
_MIN_TRIALS = 10
_STARTUP_TRIALS = 5


def tune_best_candidate(search: Search) -> Trial:
    """Try other values of the best candidate's unset fields until the deadline; return the best.

    A small validation set also limits the number of trials, since more would only fit its noise.
    """
    base, task = search.get_best(), search.task
    space = _SPACE | {"geometry": CategoricalDistribution(task.geometries)}
    space = {name: space[name] for name in search.settings.unset_fields if name in space}
    metric = METRICS[task.metric]
    perfect_score = metric.bounds[1] if metric.higher_is_better else -metric.bounds[0]
    sampler = optuna.samplers.TPESampler(seed=base.settings.seed, n_startup_trials=_STARTUP_TRIALS)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
    best = base
    for index in range(max(_MIN_TRIALS, len(task.split.val) // 2) if space else 0):
        if search.is_out_of_time() or (best.result and best.result.score >= perfect_score):
            break
        suggestion = study.ask(space)
        settings = base.settings.replace(**suggestion.params)
        trial = search.try_variant(base, f"trial {index + 1}", settings)
        if trial.result is None:
            study.tell(suggestion, state=optuna.trial.TrialState.FAIL)
            continue
        study.tell(suggestion, trial.result.score)
        if trial is not best and trial.status != "dropped":
            best, loser = (
                search.rank_trials([best, trial]) if trial.result.is_finished else (best, trial)
            )
            search.drop_trial(loser)
    return best
