"""Drops a tape's unused steps, and merges others, such as a bias and the ReLU that follows it."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from manifoldnn.kernels.row_program import RowInputs, RowProgram
from manifoldnn.kernels.tape.copies import compose_copies
from manifoldnn.kernels.tape.steps import Step, Tape, Value
from manifoldnn.kernels.tape.sums import merge_sums


@lru_cache(maxsize=1024)
def _chain_programs(first: RowProgram, second: RowProgram) -> RowProgram:
    has_heads = bool(first.input_head_count), bool(second.output_head_count)
    return RowProgram([*first.stages, *second.stages], *has_heads)


def _uses_bias(program: RowProgram) -> bool:
    return any(stage.adds_bias or stage.reads_bias for stage in program.stages)


def _merge_steps(first: Step, second: Step) -> Step | None:
    """Return one step for `second` of the result of `first`, or None if they need two."""
    if not first.operation == second.operation == "map_rows":
        return None
    calls = first.option, second.option
    inner, outer = RowInputs(*first.inputs), RowInputs(*second.inputs)
    is_mergeable = (
        outer.addend is None
        and not any(calls[1].prologues)
        and not any(call.needs_heads for call in calls)
        and calls[0].dtype is calls[1].dtype
        and calls[0].program.output_head_count == calls[1].program.input_head_count
        and not all(_uses_bias(call.program) for call in calls)
        and len({inner.c, outer.c} - {None}) <= 1
    )
    if not is_mergeable:
        return None
    call = calls[0]._replace(program=_chain_programs(calls[0].program, calls[1].program))
    bias = inner.bias if _uses_bias(calls[0].program) else outer.bias
    return Step("map_rows", inner._replace(bias=bias, c=inner.c or outer.c), second.outputs, call)


def _drop_unused_steps(steps: Iterable[Step], output: Value) -> list[Step]:
    used_values, used_steps = {output}, []
    for step in reversed(list(steps)):
        if not step.outputs or not used_values.isdisjoint(step.outputs):
            used_values.update(step.inputs)
            used_steps.append(step)
    return used_steps[::-1]


def simplify_tape(tape: Tape) -> None:
    """Replace the steps of `tape` by fewer ones with the same result."""
    used_steps = merge_sums(_drop_unused_steps(tape.steps, tape.output))
    used_steps = _drop_unused_steps(compose_copies(used_steps), tape.output)
    use_counts = Counter([tape.output, *(value for step in used_steps for value in step.inputs)])
    steps: list[Step] = []
    for step in used_steps:
        is_only_use = (
            steps and steps[-1].outputs == step.inputs[:1] and use_counts[step.inputs[0]] == 1
        )
        if is_only_use and (merged := _merge_steps(steps[-1], step)):
            steps[-1] = merged
        else:
            steps.append(step)
    tape.steps = steps
