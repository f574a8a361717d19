"""Runs a `Program`: it fills in the variables, and allocates the arenas."""

from array import array
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import product

import torch
from torch import Tensor

from manifoldnn.kernels.memory import allocate_like
from manifoldnn.kernels.numba_backend.replay.driver import CHUNK_ALIGNMENT, run_stages
from manifoldnn.kernels.numba_backend.replay.launches import Buffer, group_stages
from manifoldnn.kernels.numba_backend.replay.operations import OperationList
from manifoldnn.kernels.numba_backend.replay.program import Program, find_shared_buffers
from manifoldnn.kernels.numba_backend.replay.sparse_operations import INDEX_ARRAYS, Index
from manifoldnn.kernels.numba_backend.rows.launcher import WORKSPACE
from manifoldnn.kernels.numba_backend.threads import run_parts
from manifoldnn.kernels.tape.steps import ReplayGraph

_BYTES = torch.empty(0, dtype=torch.uint8, device="cpu")
# A smaller arena comes from the workspace or from torch, either of which is cheaper than the pool.
_MIN_POOLED_BYTES = 1 << 22


def _pad_node_count(node_count: int) -> int:
    return -(-node_count // CHUNK_ALIGNMENT) * CHUNK_ALIGNMENT


def separate_large_buffers(buffers: Iterable[Buffer], max_nodes: int) -> list[Buffer]:
    """Return the large ones of `buffers` that had no address. Each is now its own variable.

    The pool reuses a buffer of typical width for any other, but an arena only for the same pass.
    """
    large = []
    for buffer in buffers:
        size = max_nodes * buffer.width * buffer.dtype.itemsize
        if buffer.address is None and buffer.axis == "nodes" and size > _MIN_POOLED_BYTES:
            buffer.address = {buffer: 1}
            large.append(buffer)
    return large


def allocate_buffers(buffers: Iterable[Buffer], node_count: int) -> list[Tensor]:
    """Return the memory of each of the results of `separate_large_buffers`."""
    return [allocate_like(_BYTES, node_count * x.width * x.dtype.itemsize) for x in buffers]


class Runner:
    """One pass, whose variables are a graph's arrays, a flag, and the addresses of `tensors`."""

    def __init__(
        self, operations: OperationList, tensors: Sequence[Hashable], saved: Collection[Buffer] = ()
    ) -> None:
        arguments = (x for launch in operations.launches for x in launch.arguments)
        variables = {variable for x in arguments if isinstance(x, dict) for variable in x}
        indices = [Index(*flags) for flags in product((False, True), repeat=2)]
        indices = [index for index in indices if (index, "row_pointers") in variables]
        arrays = product(indices, INDEX_ARRAYS)
        shared = find_shared_buffers(group_stages(operations.launches))
        temporaries = (buffer for buffer in shared if buffer not in saved)
        self._large = separate_large_buffers(temporaries, operations.capacities["nodes"])
        self._program = Program(
            operations, ["edges", "flag", *tensors, *self._large, *arrays], saved
        )
        used = self._program.used_variables
        self._requests = [(*index, (index, "sorted_weights") in used) for index in indices]
        self._entry_point = run_stages.get_entry_point((torch.float32, ()))

    def allocate_intermediates(self, node_count: int) -> Tensor:
        """Return the arena of the saved buffers."""
        size = self._program.intermediates.count_bytes(_pad_node_count(node_count))
        return _BYTES.new_empty(size) if size < _MIN_POOLED_BYTES else allocate_like(_BYTES, size)

    def run_pass(
        self, graph: ReplayGraph, intermediates: Tensor, tensors: list[Tensor | None]
    ) -> bool:
        """Run the pass, and return whether it has set the flag."""
        tensors += allocate_buffers(self._large, graph.node_count)
        for request in self._requests:
            csr, weight = graph.get_index(*request)
            tensors += csr.row_pointers, csr.column_indices, csr.permutation, weight
        program, padded_count = self._program, _pad_node_count(graph.node_count)
        size, flag = program.temporaries.count_bytes(padded_count), array("q", (0,))
        pooled = allocate_like(_BYTES, size) if size >= _MIN_POOLED_BYTES else None
        workspace = WORKSPACE.reserve_bytes(program.workspace_bytes + _MIN_POOLED_BYTES)
        temporaries = workspace + program.workspace_bytes if pooled is None else pooled.data_ptr()
        values = [workspace, graph.node_count, padded_count, temporaries, intermediates.data_ptr()]
        values += graph.edge_count, flag.buffer_info()[0]
        values += [0 if x is None else x.data_ptr() for x in tensors]
        arguments = array("q", values).tobytes()
        for part_count, header in program.calls:
            run_parts(self._entry_point, part_count, header + arguments)
        return flag[0] != 0


def view_intermediate(intermediates: Tensor, buffer: Buffer, node_count: int) -> Tensor:
    """Return the entries of a saved buffer that has a row per node."""
    assert buffer.address is not None
    start = buffer.address[None] + buffer.address["padded_nodes"] * _pad_node_count(node_count)
    size = node_count * buffer.width * buffer.dtype.itemsize
    return intermediates[start : start + size].view(buffer.dtype)
