"""The `Backend` protocol with its reference implementation, in torch's own operations."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from manifoldnn.kernels.csr import CsrIndex, SparseMatrix, get_or_compute, is_capturing
from manifoldnn.kernels.pair_formula import Pair, PairFormula
from manifoldnn.kernels.projected_sum import ProjectedSum, SumInputs
from manifoldnn.kernels.row_program import Row, RowCall, RowInputs, RowResults
from manifoldnn.kernels.tape.steps import PlanOptions, Tape, TapePlan

_BAG_SIZE = 64


class Nonzeros(NamedTuple):
    """The nonzero entries of a matrix in row-major order, with their `[2, E]` columns and rows."""

    edge_index: Tensor
    csr: CsrIndex
    values: Tensor


class EdgeSoftmax(NamedTuple):
    """`weight * exp(score)`, scaled to sum to one over each row's edges.

    Attributes:
        matrix: The edges.
        weight: Constant non-negative `[E]` weights in the unsorted order, if any. An edge of weight
            zero gets zero, whatever its score and the other weights of its row.
        negative_slope: That of an additive score.
        definition: Evaluates the softmax of its terms by other operations, with autograd.
    """

    matrix: SparseMatrix
    weight: Tensor | None
    negative_slope: float
    definition: Callable[..., Tensor]


def get_working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which kernels process data of `dtype`: at least float32."""
    return dtype if dtype is torch.float64 else torch.float32


def select_rows(x: Tensor, index: Tensor) -> Tensor:
    """Return `x[index]`, with autograd."""
    # On a CPU, selecting from a vector is several times faster than from one column, and from
    # contiguous rows than from strided ones.
    if x.dim() == 2 and x.size(1) == 1:
        return x[:, 0].index_select(0, index)[:, None]
    return x.contiguous().index_select(0, index)


def supports_float64(x: Tensor) -> bool:
    """Return whether the device of `x` has float64."""
    return x.device.type != "mps"


def to_float64(x: Tensor) -> Tensor:
    """Return `x.double()`, or explain that its device cannot run a curved geometry."""
    if not supports_float64(x):
        raise TypeError(
            "Curved geometries compute norms in float64, which the device "
            f"'{x.device.type}' lacks. "
            "Use device='cpu' or 'cuda', or the Euclidean geometry."
        )
    return x.double()


class Backend:
    """The operations through which the library reaches a device.

    This class is the definition of each, and runs on any device. A subclass overrides some of them
    for speed. Callers have validated all indices and shapes, and converted floating-point arguments
    to one working dtype. The sparse operations need no autograd: `sparse.operators` adds it.
    """

    can_read_values = False
    """Whether Python may branch on a tensor's values without a device synchronization."""

    can_index_pairs = False
    """Whether `map_pairs` takes an `index` without making a pairs x columns tensor."""

    fuses_projected_sums = False
    """Whether `project_sum` is faster than its definition."""

    has_rectified_kernels = False
    """Whether the backend is also a `RectifiedKernels`. If not, their definitions run."""

    replays_tapes = False
    """Whether `plan_tape` is implemented."""

    def supports_device(self, x: Tensor) -> bool:
        """Return whether the backend runs on the device of `x`."""
        return True

    def find_node_bounds(self, edge_index: Tensor) -> tuple[Sequence[int], Sequence[int]]:
        """Return the two minima and the two maxima of the rows of a non-empty int64 `[2, E]`."""
        minima, maxima = edge_index.aminmax(dim=1)
        return minima.tolist(), maxima.tolist()

    def sort_csr(self, rows: Tensor, columns: Tensor, size: tuple[int, int]) -> CsrIndex:
        """Sort `[E]` int64 edges stably by row, for a matrix of `size` (rows, columns)."""
        rows, permutation = rows.sort(stable=True)
        row_pointers = torch.searchsorted(rows, torch.arange(size[0] + 1, device=rows.device))
        return CsrIndex(row_pointers, columns[permutation].int(), permutation.int())

    def sort_weights(self, csr: CsrIndex, weight: Tensor) -> Tensor:
        """Return `[E]` or `[E, H]` weights in CSR order."""
        return select_rows(weight, csr.permutation)

    def compute_mean_weights(self, matrix: SparseMatrix, dtype: torch.dtype) -> Tensor:
        """Return the reciprocal of the edge count of each edge's row, in the unsorted order."""
        counts = matrix.get_csr().row_pointers.diff().to(dtype)
        return counts.reciprocal().index_select(0, matrix.get_row_indices())

    def spmm(self, csr: CsrIndex, weight: Tensor | None, x: Tensor) -> Tensor:
        """Return `out[i] = sum of weight * x[j]` over the edges (i, j).

        `x` is `[columns, C]` with `[E]` weights, or `[columns, H, C]` with `[E, H]` weights.
        Weights are in CSR order. A row of many edges must be as accurate as any other.
        """
        if csr.edge_count == 0 or x.numel() == 0:
            return x.new_zeros(csr.row_count, *x.shape[1:])
        if x.dim() == 3:
            assert weight is not None
            heads = zip(weight.T.contiguous(), x.unbind(1), strict=True)
            return torch.stack([Backend.spmm(self, csr, *head) for head in heads], 1)
        for indices, offsets in get_or_compute(csr.cache, "bags", lambda: _plan_bags(csr)):
            x = F.embedding_bag(
                indices, x.contiguous(), offsets, mode="sum", per_sample_weights=weight
            )
            weight = None
        return x

    def gated_spmm(
        self, csr: CsrIndex, weight: Tensor | None, key: Tensor, query: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `out[i] = sum of weight * sigmoid(key[i] + query[j]) * value[j]`.

        The second result is the elementwise derivative of `out` with respect to `key`.
        """
        out, key_derivative = key.new_empty(key.shape), key.new_empty(key.shape)
        for block in csr.split_rows(key.size(1)):
            incidence, columns = csr.get_block_incidence(block), csr.column_indices[block.edges]
            gate = _repeat_rows(incidence, key[block.rows])
            gate = gate.add_(query.index_select(0, columns)).sigmoid_()
            message = value.index_select(0, columns).mul_(gate)
            block_weight = None if weight is None else weight[block.edges]
            out[block.rows] = self.spmm(incidence, block_weight, message)
            message.addcmul_(message, gate, value=-1)
            key_derivative[block.rows] = self.spmm(incidence, block_weight, message)
        return out, key_derivative

    def sddmm(self, csr: CsrIndex, row_features: Tensor, column_features: Tensor) -> Tensor:
        """Return `row_features[i] . column_features[j]` for each edge, in the unsorted order.

        Features `[nodes, C]` give `[E]`, and `[nodes, H, C]` give `[E, H]`.
        """
        out = row_features.new_empty(csr.edge_count, *row_features.shape[1:-1])
        for block in csr.split_rows(row_features.shape[1:].numel()):
            products = _repeat_rows(csr.get_block_incidence(block), row_features[block.rows])
            products.mul_(column_features.index_select(0, csr.column_indices[block.edges]))
            out[csr.permutation[block.edges]] = products.sum(-1)
        return out

    def normalize_scores(
        self,
        softmax: EdgeSoftmax,
        terms: tuple[Tensor, ...],
    ) -> Tensor:
        """Return the result of `softmax`, with autograd.

        One term is the `[E, ...]` scores. Two give the edge (i, j) the score
        `leaky_relu(terms[0][j] + terms[1][i], softmax.negative_slope)`.
        """
        return softmax.definition(*terms)

    def map_rows(self, call: RowCall, inputs: RowInputs) -> RowResults:
        """Evaluate `call` on each row, with autograd."""
        x, addend, bias, c, x_bias, addend_bias = inputs
        (first, second), program, dtype = call.prologues, call.program, call.dtype
        if first is not None or second is not None:
            term_dtype = call.term_dtype or dtype
            if first is not None:
                x = self.map_rows(RowCall(first, term_dtype), RowInputs(x, None, x_bias, c))[0]
            if second is not None and addend is not None:
                term = RowInputs(addend, None, addend_bias, c)
                addend = self.map_rows(RowCall(second, term_dtype), term)[0]
            plain_call = RowCall(program, dtype, needs_heads=call.needs_heads)
            return self.map_rows(plain_call, RowInputs(x, addend, bias, c))
        working_dtype = get_working_dtype(torch.promote_types(x.dtype, dtype))
        body = x.to(working_dtype) if addend is None else x.to(working_dtype) + addend
        head, body = body.split(
            [program.input_head_count, x.size(-1) - program.input_head_count], -1
        )
        head = to_float64(head if program.input_head_count else body.new_zeros(*body.shape[:-1], 1))
        heads = []
        for stage in program.stages:
            squared_norm = bias_dot = bias_squared_norm = None
            if stage.reads_norm:
                squared_norm = self.compute_squared_norms(body)
            if stage.reads_bias and bias is not None:
                bias_dot = (body.double() * bias).sum(-1, keepdim=True)
                bias_squared_norm = self.compute_squared_norms(bias)
            eps = torch.finfo(working_dtype).eps
            row = Row(head, squared_norm, bias_dot, bias_squared_norm, c, eps)
            new_head, scale, bias_scale = stage.formula(row)
            is_per_row = isinstance(new_head, Tensor) and new_head.dim() > 0
            head = new_head if is_per_row else torch.zeros_like(head) + new_head
            heads.append(head)
            if stage.scales:
                body = _scale_rows(body, scale)
            if stage.adds_bias and bias is not None:
                body = body + _scale_rows(bias.to(working_dtype), bias_scale)
            if stage.relu:
                body = body.relu()
        out = body.to(dtype)
        if program.output_head_count:
            out = torch.cat([head.to(dtype).expand(*out.shape[:-1], 1), out], -1)
        return out, heads[0].detach()

    def project_sum(self, operation: ProjectedSum, inputs: SumInputs) -> Tensor:
        """Return the result of `operation`, with autograd."""
        return operation.definition(operation, inputs)

    def map_pairs(
        self, formula: PairFormula, x: Tensor, y: Tensor, c: Tensor, index: Tensor | None = None
    ) -> Tensor:
        """Return `formula` of the broadcast rows of `x` and `y`, `[...]`, with autograd.

        With a `[2, P]` index, the rows are `x[index[0]]` and `y[index[1]]`.
        """
        dtype = torch.result_type(x, y)
        if index is not None:
            x, y = x.index_select(0, index[0]), y.index_select(0, index[1])
        x, y = (to_float64(rows[..., formula.head_count :]) for rows in (x, y))
        swap = self.compute_squared_norms(x) > self.compute_squared_norms(y)
        pair, _ = decompose_pair(
            torch.where(swap, y, x), torch.where(swap, x, y), c, formula.threshold
        )
        return formula.function(pair).squeeze(-1).to(dtype)

    def compute_squared_norms(self, x: Tensor) -> Tensor:
        """Return each row's squared norm in float64, `[..., 1]`, with autograd."""
        return x.double().square().sum(-1, keepdim=True)

    def apply_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return `x @ weight.T`, with autograd."""
        return F.linear(x, weight)

    def concatenate_columns(self, parts: Sequence[Tensor]) -> Tensor:
        """Return `torch.cat(parts, -1)`, with autograd."""
        return torch.cat(list(parts), -1)

    def split_columns(self, x: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
        """Return `x.split(widths, -1)`, with autograd."""
        return x.split(widths, -1)

    def transpose_matrix(self, x: Tensor) -> Tensor:
        """Return `x.T.contiguous()`, with autograd."""
        return x.T.contiguous()

    def apply_dropout(self, x: Tensor, probability: float) -> Tensor:
        """Return `x` after dropout, with autograd."""
        return F.dropout(x, probability)

    def clip_row_norms(self, x: Tensor, max_norm: Tensor) -> Tensor:
        """Return `x` with each row scaled down to a norm of at most `max_norm`, with autograd."""
        norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return x * (max_norm / norms.clamp_min(max_norm))

    def multiply_entries(self, x: Tensor, y: Tensor) -> Tensor:
        """Return `x * y` for equal shapes, without autograd."""
        return x * y

    def plan_tape(self, tape: Tape, options: PlanOptions) -> TapePlan:
        """Translate `tape` into launches."""
        raise NotImplementedError

    def find_nonzeros(self, x: Tensor, previous: Nonzeros | None) -> Nonzeros | None:
        """Return the nonzeros of a dense matrix if a sparse product would be faster, else None.

        `previous` is returned if it still describes `x`.
        """
        return None


def decompose_pair(x: Tensor, y: Tensor, c: Tensor, threshold: float) -> tuple[Pair, Tensor]:
    """Return the `Pair` of float64 rows `x` and `y`, and the residual vector."""
    step, squared_norm = y - x, x.square().sum(-1, keepdim=True)
    step_dot, is_near = (x * step).sum(-1, keepdim=True), c.abs() * squared_norm < threshold
    coefficient = (step_dot / squared_norm.masked_fill(is_near, 1)).masked_fill(is_near, 0)
    residual = torch.addcmul(step, coefficient, x, value=-1)
    return Pair(squared_norm, step_dot, residual.square().sum(-1, keepdim=True), c), residual


def _scale_rows(rows: Tensor, scale: Tensor | float) -> Tensor:
    if isinstance(scale, Tensor):
        return rows * scale.to(rows.dtype)
    return rows if scale == 1 else rows * scale


def _repeat_rows(csr: CsrIndex, x: Tensor) -> Tensor:
    """Return row i of `x` once for each edge of row i."""
    return x.repeat_interleave(csr.row_pointers.diff(), dim=0, output_size=csr.edge_count)


def _plan_bags(csr: CsrIndex) -> list[tuple[Tensor, Tensor]]:
    """Return the indices and offsets of `embedding_bag` calls that sum each row as a tree.

    Short bags keep hubs accurate without float64, and spread their work over threads.
    """
    indices, pointers, levels = csr.column_indices, csr.row_pointers, []
    max_length = csr.edge_count if is_capturing() else int(pointers.diff().max())
    while max_length > _BAG_SIZE:
        # A bag starts with each row and at each multiple of the size, so all shapes are static.
        cuts = torch.arange(0, len(indices), _BAG_SIZE, device=pointers.device)
        offsets = torch.cat([pointers[:-1], cuts]).sort().values
        levels.append((indices, offsets.int()))
        indices = torch.arange(len(offsets), dtype=torch.int32, device=pointers.device)
        pointers = indices[: len(pointers)] + (pointers + _BAG_SIZE - 1) // _BAG_SIZE
        max_length = max_length // _BAG_SIZE + 2
    return [*levels, (indices, pointers[:-1].int())]
