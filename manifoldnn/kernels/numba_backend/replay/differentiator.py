"""Translates a tape's steps into the operations of a forward pass, and of a backward pass."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from manifoldnn.kernels.numba_backend.replay.launches import Buffer, Pointer
from manifoldnn.kernels.numba_backend.replay.operations import OperationList
from manifoldnn.kernels.numba_backend.replay.sparse_operations import SparseOperationList
from manifoldnn.kernels.tape.steps import Run, Step, Tape, Value


class _Term(NamedTuple):
    """One run of a buffer, as a term of another."""

    buffer: Buffer
    run: Run


def _create_term(buffer: Buffer) -> _Term:
    return _Term(buffer, Run(0, 0, 0, buffer.width))


def _sum_terms(operations: OperationList, terms: Sequence[_Term], value: Value) -> Buffer:
    """Return a buffer that holds the sum of `terms`. They are left unchanged."""
    terms = sorted(terms, key=lambda term: (-term.run.width, term.run.output_offset))
    out = Buffer(value.axis, value.width, value.dtype)
    total: Buffer | None = None
    if terms[0].run.width == terms[0].buffer.width == value.width:
        total, terms = terms[0].buffer, terms[1:]
    written = [
        i for _, run in terms for i in range(run.output_offset, run.output_offset + run.width)
    ]
    is_partition = total is None and sorted(written) == list(range(value.width))
    if terms and terms[0].run.width < value.width and not is_partition:
        operations.copy_run(total, out, Run(0, 0, 0, value.width))
        total = out
    for buffer, run in terms:
        operations.copy_run(buffer, out, run, None if is_partition else total, is_partition)
        total = out
    assert total is not None
    return total


class Differentiator:
    """Appends each step to `forward`, and remembers how to append its gradient to `backward`.

    The method `_plan_<operation>` returns the buffers of a step's outputs, and a function from the
    gradient of the first to those of its inputs. That may omit the unneeded ones.
    """

    def __init__(
        self,
        forward: SparseOperationList,
        backward: SparseOperationList,
        inputs: dict[Value, Buffer],
        differentiated: Iterable[Value],
        sparse_input: Buffer | None,
    ) -> None:
        self.forward, self.backward, self._buffers = forward, backward, dict(inputs)
        self._differentiated, self._sparse_input = set(differentiated), sparse_input
        self._rules: list[tuple[Step, Callable[[Buffer], Any]]] = []
        self._gradient_terms: defaultdict[Value, list[_Term]] = defaultdict(list)

    def _add_step(self, step: Step) -> None:
        buffers: list[Any] = [value and self._buffers[value] for value in step.inputs]
        if step.operation == "assume_bounds":
            self.forward.grade_heads(buffers[0], buffers[1], step.option)
            return
        needs_grad = [value in self._differentiated for value in step.inputs]
        outputs, rule = getattr(self, f"_plan_{step.operation}")(step, buffers, needs_grad)
        self._buffers.update(zip(step.outputs, outputs, strict=False))
        if any(needs_grad):
            self._differentiated.add(step.outputs[0])
            self._rules.append((step, rule))

    def differentiate_tape(self, tape: Tape, grad_output: Buffer) -> Buffer:
        """Append both passes of all steps, and return the buffer of the output."""
        for step in tape.steps:
            self._add_step(step)
        self._output = self._buffers[tape.output]
        self._gradient_terms[tape.output].append(_create_term(grad_output))
        for step, rule in reversed(self._rules):
            if (gradient := self.sum_gradient(step.outputs[0])) is None:
                continue
            for value, terms in zip(step.inputs, rule(gradient), strict=False):
                if value in self._differentiated:
                    if isinstance(terms, Buffer):
                        terms = [_create_term(self.backward.select_rows(terms, value.dtype))]
                    self._gradient_terms[value] += terms
        return self._output

    def sum_gradient(self, value: Value) -> Buffer | None:
        """Return the gradient of `value`, once those of all steps that read it are known."""
        terms = self._gradient_terms[value]
        return _sum_terms(self.backward, terms, value) if terms else None

    def _plan_copy(self, step: Step, inputs: list[Buffer], needs_grad: list[bool]) -> Any:
        def compute_gradients(gradient: Buffer) -> list[list[_Term]]:
            terms: list[list[_Term]] = [[] for _ in inputs]
            for index, input_offset, output_offset, width in step.option:
                terms[index].append(_Term(gradient, Run(0, output_offset, input_offset, width)))
            return terms

        terms = [_Term(inputs[run.input_index], run) for run in step.option]
        return [_sum_terms(self.forward, terms, step.outputs[0])], compute_gradients

    def _plan_linear(self, step: Step, inputs: list[Buffer], needs_grad: list[bool]) -> Any:
        (x, weight), shape = inputs, step.inputs[1].shape

        def compute_gradients(gradient: Buffer) -> Sequence[object]:
            if x is self._sparse_input:
                product = self.backward.multiply_transposed_features(gradient, shape[1])
                return None, self.backward.transpose_matrix(product, shape[1])
            return (
                needs_grad[0]
                and self.backward.multiply_matrix(gradient, weight, transposed, shape[1]),
                needs_grad[1] and self.backward.multiply_transposed(gradient, x, shape),
            )

        transposed = self.forward.transpose_matrix(weight, shape[0])
        if x is self._sparse_input:
            return [self.forward.multiply_features(transposed, shape[0])], compute_gradients
        return [self.forward.multiply_matrix(x, transposed, weight, shape[0])], compute_gradients

    def _plan_map_rows(self, step: Step, inputs: list[Any], needs_grad: list[bool]) -> Any:
        call, values, shape = step.option, step.inputs, step.inputs[0].shape
        operands = [
            x and (Pointer(x), (1, *value.shape)[-1])
            for x, value in zip(inputs, values, strict=True)
        ]
        norms, norm_count = None, call.count_norms()
        if norm_count and any(needs_grad):
            width = norm_count * math.prod(shape[:-1])
            norms = Pointer(Buffer(values[0].axis, width, torch.float64)), norm_count
        outputs: list[Any] = self.forward.map_rows(call, shape, [*operands, None, norms], None)

        def compute_gradients(gradient: Buffer) -> Sequence[object]:
            saved, stride = operands, step.outputs[0].shape[-1]
            if call.can_replace_inputs(inputs[0].dtype) and outputs[0] is not self._output:
                body = Pointer(outputs[0], 1 - call.program.input_head_count), stride
                saved = [body, None, None, operands[3], None, None]
            is_translation = call.is_translation() and gradient.dtype is inputs[0].dtype
            needed = (False, False, *needs_grad[2:]) if is_translation else tuple(needs_grad)
            gradients: list[Any] = [None] * len(needed)
            if any(needed):
                gradients = self.backward.map_rows(
                    call, shape, [*saved, (Pointer(gradient), stride), norms], needed
                )
            grad_x = gradient if is_translation else gradients[0]
            others = zip(gradients[2:], values[2:], strict=True)
            sums = (
                parts and self.backward.sum_parts(parts, value.width) for parts, value in others
            )
            return grad_x, gradients[1] or grad_x, *sums

        return outputs, compute_gradients

    def _plan_sum(self, step: Step, inputs: list[Buffer], needs_grad: list[bool]) -> Any:
        x, weight = inputs

        def compute_gradients(gradient: Buffer) -> Sequence[object]:
            # The sum starts from the terms so far, which saves a pass that would add them.
            addend = self.sum_gradient(step.inputs[0])
            del self._gradient_terms[step.inputs[0]]
            return (
                needs_grad[0] and self.backward.sum_neighbors(gradient, weight, True, addend),
                needs_grad[1] and self.backward.compute_edge_dots(gradient, x, weight.width),
            )

        return [self.forward.sum_neighbors(x, weight, False)], compute_gradients

    def _plan_gated_sum(self, step: Step, inputs: list[Buffer], needs_grad: list[bool]) -> Any:
        key, query, value, weight = inputs
        out, key_derivative = self.forward.sum_gated(key, query, value, weight, False)

        def compute_gradients(gradient: Buffer) -> Sequence[object]:
            grad_value, query_derivative = self.backward.sum_gated(
                query, key, gradient, weight, True
            )
            return (
                self.backward.multiply_entries(key_derivative, gradient),
                self.backward.multiply_entries(query_derivative, value),
                grad_value,
            )

        return [out], compute_gradients

    def _plan_softmax(self, step: Step, inputs: list[Buffer], needs_grad: list[bool]) -> Any:
        out = self.forward.normalize_scores(inputs, step.option)

        def compute_gradients(gradient: Buffer) -> Sequence[object]:
            scores = self.backward.normalize_scores(inputs, step.option, out, gradient)
            return [self.backward.sum_neighbors(scores, None, flag) for flag in (True, False)]

        return [out], compute_gradients
