"""The Triton implementation of the `Backend` protocol."""

from collections.abc import Sequence

import torch
from torch import Tensor

from manifoldnn.kernels.csr import CsrIndex
from manifoldnn.kernels.kernel_backend import KernelBackend, RowGradients
from manifoldnn.kernels.pair_formula import PairFormula
from manifoldnn.kernels.projected_sum import ProjectedSum, SumInputs
from manifoldnn.kernels.reference import EdgeSoftmax, get_working_dtype
from manifoldnn.kernels.row_program import RowCall, RowInputs, RowResults
from manifoldnn.kernels.torch_backend import TorchBackend
from manifoldnn.kernels.triton_backend.launch import IS_INTERPRETED, MAX_WIDTH
from manifoldnn.kernels.triton_backend.pair_map import PairMap
from manifoldnn.kernels.triton_backend.projected_sum import FusedProjectedSum
from manifoldnn.kernels.triton_backend.row_map import RowMapLauncher
from manifoldnn.kernels.triton_backend.softmax import compute_softmax, compute_softmax_gradient
from manifoldnn.kernels.triton_backend.spmm import SplitRows, sum_edges

# With fewer rows, the launches of a blocked product cost more than it saves.
_MIN_TALL_ROWS = 1 << 16


def _fits_kernel(csr: CsrIndex, x: Tensor) -> bool:
    return csr.edge_count > 0 and x.numel() > 0 and x.size(-1) <= MAX_WIDTH


class TritonBackend(KernelBackend, TorchBackend):
    """The CUDA backend. In Triton's interpreter, it also serves the CPU."""

    fuses_projected_sums = True
    softmax_forward = staticmethod(compute_softmax)
    softmax_backward = staticmethod(compute_softmax_gradient)

    def __init__(self) -> None:
        if not (IS_INTERPRETED or torch.cuda.is_available()):
            raise RuntimeError(
                "The backend 'triton' requires a CUDA device, but torch finds none. To run its "
                "kernels on the CPU for testing, start Python with TRITON_INTERPRET=1."
            )

    def supports_device(self, x: Tensor) -> bool:
        return x.is_cuda or (IS_INTERPRETED and x.is_cpu)

    def spmm(self, csr: CsrIndex, weight: Tensor | None, x: Tensor) -> Tensor:
        if not _fits_kernel(csr, x):
            return super().spmm(csr, weight, x)
        return sum_edges(csr, SplitRows(x.contiguous()), weight).sums

    def gated_spmm(
        self, csr: CsrIndex, weight: Tensor | None, key: Tensor, query: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        if not _fits_kernel(csr, value):
            return super().gated_spmm(csr, weight, key, query, value)
        keys, queries, values = (SplitRows(x.contiguous()) for x in (key, query, value))
        return sum_edges(csr, values, weight, gate=(keys, queries), needs_derivatives=True)[:2]

    def sddmm(self, csr: CsrIndex, row_features: Tensor, column_features: Tensor) -> Tensor:
        if not _fits_kernel(csr, column_features):
            return super().sddmm(csr, row_features, column_features)
        rows, columns = (SplitRows(x.contiguous()) for x in (row_features, column_features))
        return sum_edges(csr, columns, row_features=rows, needs_sums=False).dots

    def fits_row_kernel(self, call: RowCall, inputs: RowInputs) -> bool:
        return inputs.x.size(-1) <= MAX_WIDTH and super().fits_row_kernel(call, inputs)

    def row_map_forward(self, call: RowCall, inputs: RowInputs) -> RowResults:
        return RowMapLauncher(call, inputs).run_forward()

    def row_map_backward(
        self, call: RowCall, inputs: RowInputs, grad_output: Tensor, needs_grad: Sequence[bool]
    ) -> RowGradients:
        grad_x, gradients = RowMapLauncher(call, inputs).run_backward(grad_output, needs_grad)
        return grad_x.values, *gradients

    def is_tall(self, x: Tensor) -> bool:
        is_supported = x.layout is torch.strided and x.dtype is get_working_dtype(x.dtype)
        return is_supported and x.numel() > 0 and x.shape[:-1].numel() >= _MIN_TALL_ROWS

    def project_sum(self, operation: ProjectedSum, inputs: SumInputs) -> Tensor:
        if inputs.x.size(-1) > MAX_WIDTH:
            return super().project_sum(operation, inputs)
        return FusedProjectedSum.apply(operation, *inputs)

    def normalize_scores(self, softmax: EdgeSoftmax, terms: tuple[Tensor, ...]) -> Tensor:
        if terms[0].shape[1:].numel() > MAX_WIDTH:
            return softmax.definition(*terms)
        return super().normalize_scores(softmax, tuple(x.contiguous() for x in terms))

    def map_pairs(
        self, formula: PairFormula, x: Tensor, y: Tensor, c: Tensor, index: Tensor | None = None
    ) -> Tensor:
        dtype, width = torch.result_type(x, y), x.size(-1)
        is_supported = formula.head_count < width == y.size(-1) <= MAX_WIDTH and c.dim() == 0
        if not (
            is_supported and index is None and x.numel() and y.numel() and x.device == y.device
        ):
            return super().map_pairs(formula, x, y, c, index)
        x, y = torch.broadcast_tensors(*(rows.to(get_working_dtype(dtype)) for rows in (x, y)))
        return PairMap.apply(formula, x, y, c).to(dtype)
