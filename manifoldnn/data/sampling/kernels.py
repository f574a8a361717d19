"""The sampler's compiled loops, on a CSR index whose rows are the target nodes.

An edge's position is its index in that CSR order. The loops run on one thread and keep no state,
so forked workers and Python threads can share a graph.
"""

import numpy as np
from numpy import ndarray

from manifoldnn.data.jit import compile_kernel
from manifoldnn.kernels.numba_backend.random_bits import GOLDEN_RATIO, mix_bits


@compile_kernel
def sort_by_target(
    source: ndarray,
    target: ndarray,
    row_pointers: ndarray,
    loop_counts: ndarray,
    column_indices: ndarray,
    permutation: ndarray,
) -> None:
    """A counting sort that puts each node's self-loops first. `permutation` may be empty."""
    for edge in range(target.size):
        row_pointers[target[edge] + 1] += 1
        if source[edge] == target[edge]:
            loop_counts[target[edge]] += 1
    for node in range(loop_counts.size):
        row_pointers[node + 1] += row_pointers[node]
    next_loop, next_other = row_pointers[:-1].copy(), row_pointers[:-1] + loop_counts
    for edge in range(target.size):
        node = target[edge]
        if source[edge] == node:
            position = next_loop[node]
            next_loop[node] += 1
        else:
            position = next_other[node]
            next_other[node] += 1
        column_indices[position] = source[edge]
        if permutation.size:
            permutation[position] = edge


@compile_kernel
def find_edges(
    row_pointers: ndarray,
    column_indices: ndarray,
    targets: ndarray,
    source_pointers: ndarray,
    sources: ndarray,
    out: ndarray,
) -> int:
    """Writes the positions of the edges into `targets[k]` from row `k` of the CSR `sources`."""
    count = 0
    for k in range(targets.size):
        row = sources[source_pointers[k] : source_pointers[k + 1]]
        for position in range(row_pointers[targets[k]], row_pointers[targets[k] + 1]):
            index = np.searchsorted(row, column_indices[position])
            if index < row.size and row[index] == column_indices[position]:
                out[count] = position
                count += 1
    return count


@compile_kernel
def sample_edges(
    row_starts: ndarray,
    degrees: ndarray,
    loop_counts: ndarray,
    sample_sizes: ndarray,
    masked: ndarray,
    seed: int,
    out: ndarray,
) -> None:
    """Writes the positions of each node's self-loops and of a uniform subset of its other edges.

    `sample_sizes` includes the self-loops. `degrees` and `loop_counts` exclude the `masked`
    positions, which are sorted.
    """
    state, end = np.uint64(seed), 0
    for k in range(row_starts.size):
        start, end = end, end + sample_sizes[k]
        fixed_count = sample_sizes[k] if sample_sizes[k] == degrees[k] else loop_counts[k]
        for rank in range(fixed_count):
            out[start + rank] = rank
        # Floyd's algorithm, whose cost does not grow with the degree.
        for index in range(start + fixed_count, end):
            max_rank = degrees[k] - (end - index)
            state += GOLDEN_RATIO
            rank = fixed_count + np.int64(mix_bits(state) % np.uint64(max_rank - fixed_count + 1))
            for previous in range(start + fixed_count, index):
                if out[previous] == rank:
                    rank = max_rank
                    break
            out[index] = rank
        first_masked = np.searchsorted(masked, row_starts[k])
        for index in range(start, end):
            position, skipped = row_starts[k] + out[index], first_masked
            while skipped < masked.size and masked[skipped] <= position:
                position, skipped = position + 1, skipped + 1
            out[index] = position


@compile_kernel
def relabel_sources(
    nodes: ndarray, node_count: int, sources: ndarray, local_targets: ndarray, out: ndarray
) -> int:
    """Writes the index in `nodes` of each source, appending new ones. Returns the new count."""
    bits = 1
    while 1 << bits < 2 * nodes.size:
        bits += 1
    # A hash table, so that the cost of a batch does not depend on the size of the graph.
    table, mask = np.full(1 << bits, -1, np.int32), (1 << bits) - 1
    length = node_count
    for k in range(-node_count, sources.size):
        node = nodes[k + node_count] if k < 0 else np.int64(sources[k])
        slot = np.int64((np.uint64(node) * GOLDEN_RATIO) >> np.uint64(64 - bits))
        while table[slot] >= 0 and nodes[table[slot]] != node:
            slot = (slot + 1) & mask
        if k < 0:
            table[slot] = k + node_count
            continue
        if table[slot] < 0:
            table[slot], nodes[length] = length, node
            length += 1
        # A self-loop stays a self-loop even if its node occurs twice among the seeds.
        out[k] = local_targets[k] if nodes[local_targets[k]] == node else table[slot]
    return length


@compile_kernel
def mark_sources(
    row_pointers: ndarray, column_indices: ndarray, nodes: ndarray, mask: ndarray
) -> None:
    """Sets `mask` for `nodes` and for the sources of their incoming edges."""
    for node in nodes:
        mask[node] = True
        for position in range(row_pointers[node], row_pointers[node + 1]):
            mask[column_indices[position]] = True
