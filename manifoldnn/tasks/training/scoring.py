"""The final scores of a model, with their confidence interval and the baselines' scores."""

import warnings

import torch

from manifoldnn.tasks.definitions.base import Task
from manifoldnn.tasks.intervals import CONFIDENCE, compute_score_interval
from manifoldnn.tasks.metrics import METRICS
from manifoldnn.tasks.model import Model
from manifoldnn.tasks.training.distributed import ProcessGroup

_COLLAPSE_TOLERANCE = 1e-3


def score_model(model: Model, task: Task, process_group: ProcessGroup, *, baselines: bool) -> None:
    """Fill `model.scores` and `model.evaluation`, and warn if the model has collapsed."""
    parts = [part for part in ("val", "test") if len(task.split[part])]
    predictions = {part: task.evaluate(model.network, part, process_group) for part in parts}
    model.scores = {part: predictions[part].scores(task.metrics) for part in parts}
    messages = []
    if has_collapsed(model, task):
        messages.append(
            "The model has collapsed: it maps all inputs to one point, so its score does not "
            f"depend on its embeddings. Try an lr below {model.settings.lr}, or another geometry."
        )
        warnings.warn(messages[-1], stacklevel=4)
    metric, target, test = task.metric, task.target, predictions.get("test")
    is_binary = target.type_name == "class" and len(target.names) == 2
    interval, baseline_scores, is_better = None, {}, []
    if test is not None and test.supports(metric):
        interval, sign = compute_score_interval(test, metric), METRICS[metric].sign
        for name, outputs in (task.compute_baselines() if baselines else {}).items():
            baseline_scores[name] = outputs.score(metric)
            is_better.append(sign * test.score(metric) > sign * baseline_scores[name])
    model.evaluation = {
        "metric": metric,
        "test_size": test.count_samples(metric) if test else 0,
        "interval": list(interval) if interval else None,
        "confidence": CONFIDENCE,
        "baselines": baseline_scores,
        "beats_baselines": all(is_better) if is_better else None,
        "positive_class": target.names[target.positive_class] if is_binary else None,
        "warnings": messages,
    }


@torch.no_grad()
def has_collapsed(model: Model, task: Task) -> bool:
    """Return whether the network maps nearly all distinct inputs to one point.

    The check needs all points at once, so it is skipped under neighbor sampling. It is also
    skipped for a network with an item head, whose outputs need not depend on its points.
    """
    if task.is_sampled or model.network.item_head is not None:
        return False
    batch = next(task.batches("val" if len(task.split.val) else "train"))
    points = batch.points(model.network.eval())
    if len(points) < 2 or bool((batch.x == batch.x[0]).all()):
        return False
    center = points.median(0).values
    is_at_center = (points - center).norm(dim=1) <= _COLLAPSE_TOLERANCE * center.norm()
    return bool(is_at_center.float().mean() >= 0.99)
