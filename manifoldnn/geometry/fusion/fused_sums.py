"""Hands a deferred sum to a backend that reads float32 points and accumulates in float64."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from manifoldnn.geometry.fusion.points import Points
from manifoldnn.geometry.fusion.sums import NeighborSum, sum_gated
from manifoldnn.geometry.math.rows import RowTerm
from manifoldnn.kernels.backend import get_backend
from manifoldnn.kernels.projected_sum import ProjectedSum, SumInputs
from manifoldnn.kernels.row_program import RowCall, RowProgram
from manifoldnn.sparse import operators


def project_fused_sum(
    total: NeighborSum,
    describe_embedding: Callable[[Points], RowTerm],
    project: RowProgram,
    bias: Tensor | None,
    c: Tensor,
    max_rounded_head: float,
) -> Tensor | None:
    """Return the `ProjectedSum` of `total`, or None if it does not apply."""
    graph, weight = total.graph, total.graph.weight
    if total.summation is None:
        names = ["x"]
    elif total.summation is sum_gated and (weight is None or not weight.requires_grad):
        names = ["query", "x", "key", "addend"]
    else:
        return None
    if not (graph.fused and graph.edge_index.numel()):
        return None
    tensors: dict[str, Any] = dict.fromkeys(SumInputs._fields) | {"weight": weight, "bias": bias}
    heads, embeds, body_shapes = () if weight is None else weight.shape[1:], {}, []
    for index, (name, points) in enumerate(zip(names, total.points, strict=False)):
        rows, program, term_bias = describe_embedding(points)
        shape = graph.size[index >= total.source_count], *heads
        if program is None or not program.output_replaces_input or rows.shape[:-1] != shape:
            return None
        tensors[name], tensors[f"{name}_bias"], embeds[name] = rows, term_bias, program
        body_shapes.append((rows.size(-1) - program.input_head_count,))
    given = {name: x for name, x in tensors.items() if x is not None}
    body_shapes += [x.shape for name, x in given.items() if name.endswith("bias")]
    types = {(x.dtype, x.device, x.layout) for x in given.values()}
    if types != {(torch.float32, graph.edge_index.device, torch.strided)}:
        return None
    if len(set(body_shapes)) > 1 or any(size < 1 for size in (*body_shapes[0], *heads)):
        return None
    inputs = SumInputs(**tensors | {"c": c})
    matrix = graph._get_view()
    operation = ProjectedSum(matrix, embeds, project, max_rounded_head, _evaluate_in_float64)
    return get_backend(inputs.x).project_sum(operation, inputs)


def _evaluate_in_float64(operation: ProjectedSum, inputs: SumInputs) -> Tensor:
    backend, view = get_backend(inputs.x), cast(operators.CsrView, operation.matrix)

    def embed_term(name: str) -> Tensor:
        call = RowCall(operation.embeds[name], torch.float64)
        return backend.map_rows(call, inputs.get_term(name))[0]

    weight = None if inputs.weight is None else inputs.weight.double()
    if inputs.key is None:
        sums = operators.spmm(view, embed_term("x"), weight)
    else:
        sums = operators.gated_spmm(view, weight, *map(embed_term, ("key", "query", "x")))
    return backend.map_rows(*operation.describe_projection(sums, inputs))[0]
