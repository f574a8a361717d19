"""A model's description as rows of text, for the command line and for notebooks."""

from html import escape
from typing import TYPE_CHECKING

from torch import Tensor, nn

from manifoldnn.geometry import Geometry
from manifoldnn.tasks.metrics import format_score

if TYPE_CHECKING:
    from manifoldnn.tasks.model import Model

_STOP_REASONS = {
    "epochs": "reached the epoch limit",
    "patience": "stopped early",
    "time_limit": "reached the time limit",
    "diverged": "the loss diverged",
    "interrupted": "unfinished",
}


def get_geometry_parameters(network: nn.Module) -> dict[str, float]:
    """Returns each geometry's `c` by module path, and its other scalar parameters by theirs."""
    values: dict[str, float] = {}
    for path, module in network.named_modules():
        if not isinstance(module, Geometry):
            continue
        curvature = getattr(module, "c", None)
        if isinstance(curvature, Tensor) and curvature.numel() == 1:
            values[path] = curvature.item()
        elif isinstance(curvature, int | float):
            values[path] = float(curvature)
        has_factors = sum(isinstance(child, Geometry) for child in module.modules()) > 1
        recurse = path not in values and not has_factors
        for name, parameter in module.named_parameters(path, recurse):
            if parameter.numel() == 1 and parameter is not curvature:
                values[name] = parameter.item()
    return values


def get_summary_rows(model: Model) -> dict[str, str]:
    """Returns the architecture, the training result and the scores. Rows may be empty."""
    history = model.history
    criterion = f"best validation {history.metric}" if history.val_score else "no validation set"
    rows = {
        "model": _format_architecture(model),
        "epochs": f"{len(history.train_loss)} ({_STOP_REASONS[history.stopped]})",
        "kept": f"epoch {history.best_epoch} ({criterion})",
        "curvature": _format_curvatures(model),
        "validation": _format_scores(model.scores.get("val", {})),
        "test": _format_scores(model.scores.get("test", {})),
    }
    return rows | _get_evaluation_rows(model) if model.evaluation else rows


def get_candidate_rows(model: Model) -> dict[str, str]:
    """Returns the validation score and the status of each candidate of the search."""
    rows = {}
    for candidate in model.search.get("candidates", []):
        score = candidate["val_score"]
        text = "no score" if score is None else format_score(model.history.metric, score)
        rows[candidate["name"]] = (
            f"{text} after {candidate['epochs']} epochs, {candidate['status']}"
        )
    return rows


def get_summary_notes(model: Model) -> list[str]:
    """Returns the reason for the choice of model, and warnings about its scores."""
    notes = [model.search["reason"]] if model.search.get("reason") else []
    if model.evaluation.get("beats_baselines") is False:
        notes.append("The model does not beat the best baseline on the test set.")
    return notes + model.evaluation.get("warnings", [])


def format_html(model: Model) -> str:
    """Returns the summary as HTML tables, with all text escaped."""
    tables = {
        f"Model for the {model.schema.task} task": get_summary_rows(model),
        f"Candidates, by validation {model.history.metric}": get_candidate_rows(model),
    }
    parts = []
    for caption, rows in tables.items():
        cells = [
            f'<tr><th>{escape(name)}</th><td style="text-align: left">{escape(text)}</td></tr>'
            for name, text in rows.items()
            if text
        ]
        if cells:
            parts += [f"<table><caption>{escape(caption)}</caption>", *cells, "</table>"]
    parts += [f"<p>{escape(note)}</p>" for note in get_summary_notes(model)]
    # The classes stop MathJax from typesetting dollar signs in class names.
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *parts, "</div>"])


def _get_evaluation_rows(model: Model) -> dict[str, str]:
    evaluation = model.evaluation
    metric, interval = evaluation["metric"], evaluation.get("interval")
    test_score = model.scores.get("test", {}).get(metric)
    result = ""
    if test_score is not None:
        result = f"{metric} {format_score(metric, test_score)}"
        result += f" on {evaluation['test_size']:,} test items"
    if result and interval:
        low, high = (format_score(metric, bound) for bound in interval)
        result += f" ({evaluation['confidence']:.0%} interval: {low} to {high})"
    baselines = evaluation.get("baselines", {})
    positive_class = None if model.schema.task == "link" else evaluation.get("positive_class")
    return {
        "result": result,
        "baselines": "; ".join(
            f"{name} {format_score(metric, baselines[name])}" for name in baselines
        ),
        "positive class": positive_class or "",
    }


def _format_architecture(model: Model) -> str:
    settings = model.settings
    geometries = settings.geometry if isinstance(settings.geometry, tuple) else [settings.geometry]
    geometry = ", ".join(" ".join(str(geometry).split()) for geometry in geometries)
    conv = settings.conv or "mlp"
    if not isinstance(conv, str):
        conv = type(model.network.gnn.convs[0]).__name__
    layers = "1 layer" if settings.layers == 1 else f"{settings.layers} layers"
    parts = [settings.preset or f"{geometry} {conv}", f"{layers} of {settings.hidden}"]
    for name in "smoothing", "frequencies", "node_vectors", "degree_features", "label_inputs":
        if value := getattr(settings, name):
            parts.append(f"{name}={value}")
    return ", ".join(parts)


def _format_curvatures(model: Model) -> str:
    module_paths = dict(model.network.named_modules())
    return ", ".join(
        f"{value:.3g}" if path in module_paths else f"{path.rpartition('.')[2]}={value:.3g}"
        for path, value in model.curvatures.items()
    )


def _format_scores(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {format_score(name, score)}" for name, score in scores.items())
