"""Makes a copy of copies read the original columns, so that the steps between become unused."""

from collections.abc import Iterator, Sequence

from manifoldnn.kernels.tape.steps import Run, Step, Value

type _Source = tuple[Value, Run]
"""A run with its input. Its `input_index` has no meaning."""


def compose_copies(steps: Sequence[Step]) -> Iterator[Step]:
    """Yield `steps`, where no copy but a change of shape reads the result of another."""
    sources: dict[Value, list[_Source]] = {}
    aliases: dict[Value, Value] = {}
    for step in steps:
        if step.operation != "copy":
            yield step._replace(inputs=tuple(aliases.get(x, x) for x in step.inputs))
            continue
        (out,) = step.outputs
        originals: list[_Source] = []
        for run in step.option:
            x = step.inputs[run.input_index]
            originals += _restrict_sources(sources[x], run) if x in sources else [(x, run)]
        sources[out] = _join_adjacent(originals)
        inputs = tuple(dict.fromkeys(x for x, _ in sources[out]))
        runs = [run._replace(input_index=inputs.index(x)) for x, run in sources[out]]
        if runs == [Run(0, 0, 0, out.width)] and inputs[0].shape == out.shape:
            aliases[out] = inputs[0]
        # A change of shape costs nothing, whereas its composition would repeat the earlier copy.
        is_reshape = step.option == [Run(0, 0, 0, out.width)] and step.inputs[0].width == out.width
        yield step if is_reshape or not runs else Step("copy", inputs, step.outputs, runs)


def _restrict_sources(sources: list[_Source], outer: Run) -> Iterator[_Source]:
    """Yield the sources of what `outer` copies from a value that consists of `sources`."""
    for x, inner in sources:
        start = max(inner.output_offset, outer.input_offset)
        end = min(inner.output_offset + inner.width, outer.input_offset + outer.width)
        if start < end:
            input_offset = inner.input_offset + start - inner.output_offset
            output_offset = outer.output_offset + start - outer.input_offset
            yield x, Run(0, input_offset, output_offset, end - start)


def _join_adjacent(sources: list[_Source]) -> list[_Source]:
    joined: list[_Source] = []
    for x, run in sorted(sources, key=lambda source: source[1].output_offset):
        if joined and joined[-1][0] is x:
            last = joined[-1][1]
            steps = run.input_offset - last.input_offset, run.output_offset - last.output_offset
            if steps == (last.width, last.width):
                joined[-1] = x, last._replace(width=last.width + run.width)
                continue
        joined.append((x, run))
    return joined
