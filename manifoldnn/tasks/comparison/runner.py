"""Trains the same models in several geometries, and pairs their test scores."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from manifoldnn.data import load
from manifoldnn.tasks import intervals
from manifoldnn.tasks.comparison.result import Candidate, Comparison, Difference, get_label
from manifoldnn.tasks.definitions.base import Task
from manifoldnn.tasks.definitions.splits import PARTS, Split
from manifoldnn.tasks.metrics import METRICS, Predictions
from manifoldnn.tasks.resolvers import Source, resolve_device, resolve_task
from manifoldnn.tasks.search.portfolio import FINALIST_COUNT, Search, Trial
from manifoldnn.tasks.settings import PROTOCOL_FIELDS, Settings
from manifoldnn.tasks.training.loop import create_progress_bar
from manifoldnn.tasks.training.trainer import Trainer

EUCLIDEAN = "euclidean"
DEFAULT_EPOCHS = 150
"""Lower than the limit of `train`, because a comparison trains many more models."""

_VARIED_FIELDS = ("geometry", "conv", "preset")
_NO_GRAPH: dict[str, Any] = {
    "conv": None,
    "conv_options": {},
    "smoothing": 0,
    "label_inputs": False,
}
_MEAN_AGGREGATION: dict[str, Any] = {"conv": "graph", "conv_options": {"aggr": "mean"}}


@dataclass(frozen=True)
class _Run:
    """One candidate on one seed."""

    test: dict[str, float]
    predictions: Predictions
    settings: Settings | None = None
    val: float | None = None
    seconds: float = 0.0
    hit_epoch_limit: bool = False


type _Runs = dict[str, dict[str, list[_Run]]]
"""By family, then by the candidate's name, one run per seed."""


def compare(
    data: Source = "karate",
    task: str | None = None,
    settings: Settings | None = None,
    *,
    convs: Sequence[object] | None = None,
    geometries: Sequence[object] = ("mixed", "lorentz"),
    grid: Sequence[Mapping[str, Any]] = ({},),
    seeds: int = 5,
    items: Split | None = None,
    target_type: str | None = None,
    device: torch.device | str = "cpu",
    progress: bool = True,
    **changes: Any,
) -> Comparison:
    """Test whether a curved geometry beats Euclidean models and simple baselines.

    On each seed, every geometry trains the same models under each entry of `grid`. Its model that
    is best on validation represents it on the test set; without validation, their mean does.

    Args:
        data: As for `train`; by default Zachary's karate club.
        task: As for `train`.
        settings: The settings that all models share.
        convs: The layers to try, as names or classes. By default, the models are the finalists
            of the search that `train` runs on that seed.
        geometries: The curved geometries, each a name, a `Geometry`, or a list with one per
            layer. Euclidean is always included.
        grid: Changes to the settings that each model tries, such as
            `[{"lr": 0.01}, {"lr": 0.003}]`.
        seeds: The number of seeds, counted from `settings.seed`.
        items: Your own split, for all seeds.
        target_type: As for `train`.
        device: The device to train on.
        progress: Whether to show a progress bar on stderr.
        **changes: Fields of `Settings`, which take precedence over `settings`.
    """
    if isinstance(seeds, bool) or not isinstance(seeds, int) or seeds < 1:
        raise ValueError(f"seeds must be an integer of at least 1, but is {seeds!r}.")
    shared, device = (settings or Settings()).replace(**changes), resolve_device(device)
    _validate_arguments(shared, changes, convs, geometries, grid)
    curved = _label_uniquely([geometry for geometry in geometries if geometry != EUCLIDEAN])
    shared = shared.replace(geometry="auto", conv="auto")
    # A list of geometries determines the depth, which the other families must share.
    for geometry in curved.values():
        shared = shared.replace(layers=shared.replace(geometry=geometry).layers)
    layers = None if convs is None else _label_uniquely(convs)
    graph = load(data, target_type=target_type)
    task_class = resolve_task(task, graph)
    first_task = task_class(graph, shared, items, device)
    # The first split determines these, so that all seeds have the same protocol.
    metric = first_task.metric
    epoch_limit = shared.epoch_limit(validated=len(first_task.split.val) > 0)
    shared = shared.replace(metric=metric, epochs=shared.epochs or min(epoch_limit, DEFAULT_EPOCHS))

    runs: _Runs = defaultdict(lambda: defaultdict(list))
    seed_values, splits = list(range(shared.seed, shared.seed + seeds)), []
    finalist_names: Counter[str] = Counter()
    with create_progress_bar(seeds, "seed", progress) as bar:
        for seed in seed_values:
            seed_settings = shared.replace(seed=seed)
            seed_task = task_class(graph, seed_settings, items, device)
            if len(seed_task.split.test) < 2:
                raise ValueError("A comparison needs at least two test items. Set a larger test.")
            splits.append(seed_task.split)
            bar.set_description_str(f"seed {seed}, search")
            models = _select_models(seed_task, seed_settings, layers)
            finalist_names.update(
                {trial.name for trial in models.values()} if layers is None else ()
            )
            for family, name, trial in _list_trials(seed_task, seed_settings, models, curved, grid):
                bar.set_description_str(f"seed {seed}, {family} {name}")
                runs[family][name].append(_run_trial(seed_task, trial))
            for family, predictions in seed_task.heuristics().items():
                runs[family][""].append(_Run(predictions.scores(seed_task.metrics), predictions))
            bar.update()

    candidates = [
        _summarize_runs(family, name, seed_runs)
        for family, members in runs.items()
        for name, seed_runs in members.items()
    ]
    chosen = {family: _select_per_seed(members, metric) for family, members in runs.items()}
    differences = _compute_differences(runs, chosen, list(curved), metric, splits)
    protocol = _describe_protocol(runs, splits, shared, task_class.name, finalist_names)
    return Comparison(
        graph.name, task_class.name, metric, seed_values, protocol, candidates, chosen, differences
    )


def _validate_arguments(
    shared: Settings,
    changes: Mapping[str, object],
    convs: Sequence[object] | None,
    geometries: Sequence[object],
    grid: Sequence[Mapping[str, object]],
) -> None:
    if shared.preset or set(changes) & set(_VARIED_FIELDS):
        raise ValueError("compare takes convs and geometries, not conv, geometry or preset.")
    if shared.time_limit:
        raise ValueError("compare takes no time_limit. Set fewer seeds or epochs instead.")
    lists = [geometries, grid, [None] if convs is None else convs]
    is_valid = all(isinstance(values, list | tuple) and values for values in lists)
    if not is_valid or all(geometry == EUCLIDEAN for geometry in geometries):
        raise ValueError(
            "compare needs lists of convs, of geometries other than euclidean, and of grid "
            "entries, with at least one in each."
        )
    for conv in convs or ():
        shared.replace(conv=conv)
    if fixed := sorted(set().union(*grid) & {*PROTOCOL_FIELDS, *_VARIED_FIELDS}):
        raise ValueError(f"A grid cannot vary {', '.join(fixed)}: the results could not be paired.")


def _label_uniquely(values: Sequence[object]) -> dict[str, object]:
    """Map a distinct label to each distinct value. Two objects may have the same repr."""
    labeled: dict[str, object] = {}
    for value in values:
        if value not in labeled.values():
            label = get_label(value)
            labeled[f"{label} #{len(labeled) + 1}" if label in labeled else label] = value
    return labeled


def _search_finalists(task: Task, settings: Settings) -> list[Trial]:
    """Return the finalists of a Euclidean search, or without validation its first candidate."""
    search = Search(task, settings.replace(geometry=EUCLIDEAN))
    if len(search.trials) == 1 or not len(task.split.val):
        return search.trials[:1]
    finalists = search.select_finalists()
    return (finalists * FINALIST_COUNT)[:FINALIST_COUNT]


def _select_models(
    task: Task, settings: Settings, convs: Mapping[str, object] | None
) -> dict[str, Trial]:
    """Return the Euclidean models that every geometry repeats."""
    if convs is None:
        finalists = _search_finalists(task, settings)
        if len(finalists) == 1:
            return {finalists[0].name: finalists[0]}
        return {f"finalist {rank}": trial for rank, trial in enumerate(finalists, 1)}
    # All layers share the training settings that are best for the first.
    best = _search_finalists(task, settings.replace(conv=next(iter(convs.values()))))[0]
    return {name: _modify_trial(best, {"conv": conv}) for name, conv in convs.items()}


def _list_trials(
    task: Task,
    settings: Settings,
    models: Mapping[str, Trial],
    curved: Mapping[str, object],
    grid: Sequence[Mapping[str, Any]],
) -> Iterator[tuple[str, str, Trial]]:
    """Yield the family, the name and the trial of every model of one seed."""
    members = [
        (family, name, trial, {"geometry": geometry})
        for family, geometry in ({EUCLIDEAN: EUCLIDEAN} | dict(curved)).items()
        for name, trial in models.items()
    ]
    members += [
        ("no graph", "mlp", _search_finalists(task, settings.replace(**_NO_GRAPH))[0], _NO_GRAPH),
        ("euclidean mean", "graph", next(iter(models.values())), _MEAN_AGGREGATION),
    ]
    for family, name, trial, fixed in members:
        for entry in grid:
            label = " ".join([name, *(f"{key}={value}" for key, value in entry.items())])
            yield family, label, _modify_trial(trial, {**entry, **fixed})


def _modify_trial(trial: Trial, changes: Mapping[str, object]) -> Trial:
    """Return a trial with changed settings, or `trial` and its trained model if none differs."""
    settings = trial.settings.replace(**changes)
    return trial if settings == trial.settings else Trial(trial.name, settings)


def _run_trial(task: Task, trial: Trial) -> _Run:
    task = task.with_settings(trial.settings)
    trainer = trial.trainer or Trainer(task, trial.settings)
    trainer.train()
    history, predictions = trainer.model.history, task.evaluate(trainer.model.network, "test")
    # Requesting the selection metric by name raises if it is undefined on the test set.
    test = predictions.scores(task.metrics) | {task.metric: predictions.score(task.metric)}
    val = history.val_score[history.best_epoch - 1] if history.val_score else None
    is_improving = val is not None and history.best_epoch > 0.9 * len(history.train_loss)
    hit_epoch_limit = history.stopped == "epochs" and is_improving
    return _Run(test, predictions, trial.settings, val, history.seconds, hit_epoch_limit)


def _summarize_runs(family: str, name: str, runs: list[_Run]) -> Candidate:
    metrics = [metric for metric in METRICS if all(metric in run.test for run in runs)]
    return Candidate(
        family,
        name,
        runs[0].settings,
        val=[run.val for run in runs if run.val is not None],
        test={metric: [run.test[metric] for run in runs] for metric in metrics},
        seconds=[run.seconds for run in runs],
    )


def _select_per_seed(members: dict[str, list[_Run]], metric: str) -> list[str]:
    """Select separately for each seed: one split's validation items are another's test items."""
    scores = [[run.val for run in runs] for runs in members.values()]
    if any(None in row for row in scores):
        return []
    return [list(members)[index] for index in (METRICS[metric].sign * np.array(scores)).argmax(0)]


def _compute_differences(
    runs: _Runs, chosen: dict[str, list[str]], curved: list[str], metric: str, splits: list[Split]
) -> list[Difference]:
    seed_count, is_fixed, sign = len(splits), _has_fixed_test_set(splits), METRICS[metric].sign
    scores, jackknife = {}, {}
    for family, members in runs.items():
        names = [[name] for name in chosen[family]] or [list(members)] * seed_count
        selected = [[members[name][seed] for name in names[seed]] for seed in range(seed_count)]
        scores[family] = sign * np.mean([[r.test[metric] for r in row] for row in selected], axis=1)
        if is_fixed:
            values = [
                [intervals.compute_jackknife_scores(run.predictions, metric) for run in row]
                for row in selected
            ]
            jackknife[family] = np.mean(values, axis=1)

    pairs = [(family, other) for family in curved for other in runs if other not in curved]
    ratio = len(splits[0].test) / (len(splits[0].train) + len(splits[0].val))
    limit = 1 if METRICS[metric].is_fraction else np.inf
    differences = []
    for family, other in pairs:
        gains, bounds = scores[family] - scores[other], None
        if seed_count > 1:
            if is_fixed:
                paired = jackknife[family] - jackknife[other]
                variance = intervals.estimate_fixed_split_variance(gains, paired)
            else:
                variance = intervals.estimate_resampling_variance(gains, ratio)
            bounds = intervals.compute_t_interval(float(gains.mean()), variance, len(pairs), limit)
        differences.append(Difference(family, other, float(gains.mean()), bounds))
    return differences


def _has_fixed_test_set(splits: list[Split]) -> bool:
    return all(torch.equal(split.test, splits[0].test) for split in splits)


def _describe_protocol(
    runs: _Runs, splits: list[Split], settings: Settings, task: str, finalist_names: Counter[str]
) -> str:
    origin, (train, val, test) = splits[0].origin, (len(splits[0][part]) for part in PARTS)
    kind = f"the {origin} one" if _has_fixed_test_set(splits) else f"a {origin} one per seed"
    lines = [
        f"Split: {kind}, with {train:,} training, {val:,} validation and {test:,} test {task}s."
    ]
    if not val:
        lines.append(
            f"Without validation nothing is chosen: each model trains for {settings.epochs} epochs "
            "and keeps\nits last weights, and a family counts as the mean of its models."
        )
        return "\n".join(lines)
    title = METRICS[str(settings.metric)].title
    lines.append(f"Validation {title} chooses the epoch and each family's model, for each seed.")
    if len(finalist_names) > 1:
        counts = (f"{name} ({count})" for name, count in finalist_names.most_common())
        lines.append(f"Finalists of the search, with their number of seeds: {'; '.join(counts)}.")
    all_runs = (run for members in runs.values() for row in members.values() for run in row)
    trained = [run for run in all_runs if run.settings]
    if count := sum(run.hit_epoch_limit for run in trained):
        lines.append(
            f"{count} of {len(trained)} runs were still improving at the limit of "
            f"{settings.epochs} epochs; more epochs may change the result."
        )
    return "\n".join(lines)
