"""The term `edge_attr @ matrix` inside a loop over edges, and the gradient of its matrix."""

from manifoldnn.kernels.csr import CsrIndex
from manifoldnn.kernels.numba_backend.launch import Floats, jit_inline
from manifoldnn.kernels.numba_backend.simd import Vector, load_masked, store_vector
from manifoldnn.kernels.numba_backend.threads import get_part_count

# The edges over which one part accumulates a matrix's gradient without float64.
_EDGES_PER_PART = 1 << 14

type EdgeTerm = tuple[Floats, int, Floats, Floats, int]
"""`edge_attr @ matrix`: the features, their width, the matrix, its gradient and its width."""


@jit_inline
def add_edge_term(hidden: Vector, term: EdgeTerm, edge: int, column: int, count: int) -> Vector:
    """Return `hidden` plus `count` columns of the term of an `edge` in the unsorted order."""
    edge_attr, attr_width, matrix, _, width = term
    for feature in range(attr_width):
        matrix_row = load_masked(matrix, feature * width + column, count, hidden)
        hidden = hidden + matrix_row * edge_attr[edge * attr_width + feature]
    return hidden


@jit_inline
def add_matrix_gradient(
    gradient: Vector, term: EdgeTerm, edge: int, column: int, count: int
) -> None:
    """The backward pass of `add_edge_term`."""
    edge_attr, attr_width, _, grad_matrix, width = term
    for feature in range(attr_width):
        index, factor = feature * width + column, edge_attr[edge * attr_width + feature]
        previous = load_masked(grad_matrix, index, count, gradient)
        store_vector(grad_matrix, index, count, previous + gradient * factor)


def count_parts(csr: CsrIndex) -> int:
    """Return the number of parts, each of which has its own gradient of the matrix."""
    return max(1 + csr.edge_count // _EDGES_PER_PART, get_part_count(64 * csr.edge_count))
