"""A sum of float32 points in float64, and its projection, as one operation of a backend."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from manifoldnn.kernels.csr import SparseMatrix
from manifoldnn.kernels.row_program import RowCall, RowInputs, RowProgram


class SumInputs(NamedTuple):
    """The tensors of a `ProjectedSum`. All but `c` are float32 and on one device.

    The first four are its terms, and the next four are the biases of their programs.

    Attributes:
        x: The rows that are summed, `[sources, columns]`, or with heads `[sources, H, columns]`.
        key: With `query`, each message is multiplied by `sigmoid(key[i] + query[j])`.
        query: See `key`.
        addend: One more row for each row of the result.
        weight: `[E]` or `[E, H]` weights, in the unsorted order. With a gate, they are constant.
        bias: The bias of the projection.
        c: The geometry's `c`.
    """

    x: Tensor
    key: Tensor | None
    query: Tensor | None
    addend: Tensor | None
    x_bias: Tensor | None
    key_bias: Tensor | None
    query_bias: Tensor | None
    addend_bias: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    c: Tensor

    def get_term(self, name: str) -> RowInputs:
        """Return the inputs of the program that embeds the term `name`."""
        return RowInputs(getattr(self, name), None, getattr(self, f"{name}_bias"), self.c)


class ProjectedSum(NamedTuple):
    """`project(matrix @ embed(x) + embed(addend))`, evaluated in float64 and rounded to float32.

    Attributes:
        matrix: The edges, of which there is at least one.
        embeds: The program of each term that is given, by its name in `SumInputs`. Each has
            `output_replaces_input`: it derives a head from a body that is exact in float32.
        project: A program from sums to points.
        max_rounded_head: Up to this first head of `project`, times sqrt(c), the gradient of a
            sum's body may be rounded to float32.
        definition: Evaluates the operation by other operations, with autograd.
    """

    matrix: SparseMatrix
    embeds: Mapping[str, RowProgram]
    project: RowProgram
    max_rounded_head: float
    definition: Callable[[ProjectedSum, SumInputs], Tensor]

    def describe_projection(self, sums: Tensor, inputs: SumInputs) -> tuple[RowCall, RowInputs]:
        """Return the row map from the float64 `sums` over the edges to the result."""
        call = RowCall(self.project, torch.float32, (None, self.embeds.get("addend")), sums.dtype)
        return call, RowInputs(sums, inputs.addend, inputs.bias, inputs.c, None, inputs.addend_bias)
