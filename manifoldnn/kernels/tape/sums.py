"""Merges sums over the same edges, such as those of a product's factors, into one wider sum."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate

from manifoldnn.kernels.tape.steps import Run, Step, Value

_SUMS = "sum", "gated_sum"


def merge_sums(steps: Sequence[Step]) -> list[Step]:
    """Return `steps` with one sum for each group of independent ones that have equal weights."""
    # A value's depth is the most sums on a path to it, so sums of equal depth are independent.
    depths: dict[Value, int] = {}
    groups: defaultdict[Hashable, list[Step]] = defaultdict(list)
    for index, step in enumerate(steps):
        is_sum = step.operation in _SUMS
        depth = is_sum + max(depths.get(value, 0) for value in step.inputs)
        depths.update(dict.fromkeys(step.outputs, depth))
        x, weight = step.inputs[0], step.inputs[-1]
        key = (step.operation, depth, weight, x.dtype, x.shape[:-1]) if is_sum else index
        groups[key].append(step)
    return _sort_steps([step for group in groups.values() for step in _merge_group(group)])


def _merge_group(group: list[Step]) -> list[Step]:
    """Return steps that concatenate the features of the sums in `group`, sum, and split."""
    if len(group) == 1:
        return group
    *features, weights = zip(*(step.inputs for step in group), strict=True)
    widths, like = [x.shape[-1] for x in features[0]], features[0][0]
    *offsets, total_width = 0, *accumulate(widths)
    heads, shape = range(math.prod(like.shape[:-1])), (*like.shape[:-1], total_width)
    *joined, total = (Value(like.axis, shape, like.dtype) for _ in range(len(features) + 1))
    runs, splits = [], []
    for index, (step, offset, width) in enumerate(zip(group, offsets, widths, strict=True)):
        starts = [(head * width, head * total_width + offset) for head in heads]
        runs += [Run(index, part, whole, width) for part, whole in starts]
        inverse_runs = [Run(0, whole, part, width) for part, whole in starts]
        splits.append(Step("copy", (total,), step.outputs, inverse_runs))
    joins = [Step("copy", parts, (x,), runs) for parts, x in zip(features, joined, strict=True)]
    return [*joins, Step(group[0].operation, (*joined, weights[0]), (total,)), *splits]


def _sort_steps(steps: list[Step]) -> list[Step]:
    """Return `steps` in order, except that each moves before the first one that needs it."""
    producers = {value: index for index, step in enumerate(steps) for value in step.outputs}
    ordered: dict[int, Step] = {}

    def visit_step(index: int | None) -> None:
        if index is not None and index not in ordered:
            for value in steps[index].inputs:
                visit_step(producers.get(value))
            ordered[index] = steps[index]

    for index in range(len(steps)):
        visit_step(index)
    return list(ordered.values())
