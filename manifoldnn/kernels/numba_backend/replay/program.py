"""Assembles launches into code for `driver`: it gives each buffer its memory, and encodes words."""

import ctypes
import struct
from array import array
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any, cast

from manifoldnn.kernels.numba_backend.replay.driver import (
    CHUNK_ALIGNMENT,
    OWN_VARIABLES,
    UNCHUNKED,
)
from manifoldnn.kernels.numba_backend.replay.launches import (
    Argument,
    Buffer,
    Launch,
    Pointer,
    Word,
    group_stages,
    to_pointer,
)
from manifoldnn.kernels.numba_backend.replay.operations import OperationList
from manifoldnn.kernels.numba_backend.threads import FRAME_HEADER_WORDS

# A chunk's rows of all buffers take about this much of a core's L2 cache.
_CHUNK_BYTES = 1 << 20
_CACHE_LINE_BYTES = 64


def _pad_size(size: int) -> int:
    """Return an aligned size, whose surplus keeps equal buffers in different sets of the cache."""
    return (size // _CACHE_LINE_BYTES + 5) * _CACHE_LINE_BYTES


class _Arena:
    """Buffers side by side, at the address in `variable`."""

    def __init__(self, variable: str, operations: OperationList) -> None:
        self._variable, self._row_counts = variable, operations.capacities
        self._fixed_bytes = self._node_bytes = 0

    def place_buffer(self, buffer: Buffer) -> None:
        buffer.address = {
            self._variable: 1,
            None: self._fixed_bytes,
            "padded_nodes": self._node_bytes,
        }
        row_bytes = buffer.width * buffer.dtype.itemsize
        if buffer.axis == "nodes":
            self._node_bytes += row_bytes
        self._fixed_bytes += _pad_size(
            0 if buffer.axis == "nodes" else row_bytes * self._row_counts[buffer.axis]
        )

    def count_bytes(self, padded_node_count: int) -> int:
        return self._fixed_bytes + self._node_bytes * padded_node_count


class Program:
    """The launches of one pass, encoded.

    Besides `variables`, they read "nodes", "padded_nodes" (the next multiple of `CHUNK_ALIGNMENT`)
    and the address of each arena.

    Args:
        operations: The launches.
        variables: The variables that follow those in the arguments of a call.
        saved: The buffers that outlive the pass.

    Attributes:
        calls: For each call of `run_stages`, the part count and the arguments before `workspace`.
        workspace_bytes: The size of all parts' workspaces.
        intermediates: The arena of the `saved` buffers.
        temporaries: The arena of the other buffers that outlive a chunk.
        used_variables: The variables that the launches read.
    """

    def __init__(
        self, operations: OperationList, variables: Sequence[Hashable], saved: Collection[Buffer]
    ) -> None:
        self.intermediates = _Arena("intermediates", operations)
        self.temporaries = _Arena("temporaries", operations)
        self.used_variables: set[Hashable] = set()
        variables = ["nodes", "padded_nodes", "temporaries", "intermediates", *variables]
        self._variables, self._constants = [*OWN_VARIABLES, *variables], [*operations.constants]
        word_count = sum(2 + FRAME_HEADER_WORDS + len(x.arguments) for x in operations.launches)
        self._scratch_offset = _pad_size(8 * (len(self._variables) + word_count))
        stages = group_stages(operations.launches)
        shared = {*saved, *find_shared_buffers(stages)}
        part_bytes = chunk_offset = self._scratch_offset + _pad_size(operations.scratch_bytes)
        codes: list[tuple[int, list[int]]] = []
        for stage in stages:
            chunk_nodes, offset = _count_chunk_nodes(stage), chunk_offset
            for buffer in _find_buffers(stage):
                if buffer.address is None and buffer.axis == "nodes" and buffer not in shared:
                    buffer.address = {"workspace": 1, None: offset}
                    offset += _pad_size(chunk_nodes * buffer.width * buffer.dtype.itemsize)
                elif buffer.address is None:
                    (self.intermediates if buffer in saved else self.temporaries).place_buffer(
                        buffer
                    )
            part_bytes, part_count = (
                max(part_bytes, offset),
                stage[0].part_count or operations.part_count,
            )
            # Each call ends in a barrier, which consecutive stages of one part do not need.
            if not codes or part_count > 1 or codes[-1][0] > 1:
                codes.append((part_count, []))
            codes[-1][1].extend((chunk_nodes, *self._encode_stage(stage)))
        self.workspace_bytes, self.calls = part_bytes * operations.part_count, []
        for part_count, code in codes:
            self._constants.append(words := array("q", code))
            arguments = array("q", (*words.buffer_info(), part_bytes, len(variables)))
            self.calls.append((part_count, arguments.tobytes()))

    def _encode_stage(self, stage: list[Launch]) -> list[int]:
        words: list[Word] = []
        for launch in stage:
            entry_point = cast(Any, launch.kernel.get_entry_point(launch.variant))
            part_count = launch.part_count or 1
            frame: list[Argument] = [{"part": int(part_count > 1)}, part_count]
            frame += [*[0] * (FRAME_HEADER_WORDS - 2), *launch.arguments]
            arguments = ctypes.cast(entry_point, ctypes.c_void_p).value, len(frame), *frame
            words += [self._encode_argument(to_pointer(x), launch) for x in arguments]
        terms: list[int] = []
        for index, word in enumerate(words):
            for variable, coefficient in word.items():
                if variable is not None and coefficient:
                    self.used_variables.add(variable)
                    terms += index, self._variables.index(variable), coefficient
        return [len(words), len(terms) // 3, *(word.get(None, 0) for word in words), *terms]

    def _encode_argument(self, argument: Argument, launch: Launch) -> Word:
        match argument:
            case Pointer(Buffer(axis, width, dtype, address), offset) if address:
                word = {**address, None: address.get(None, 0) + offset * dtype.itemsize}
                if launch.is_row_local(argument) and "workspace" not in address:
                    word["first_node" if axis == "nodes" else "part"] = width * dtype.itemsize
                return word
            case {"scratch": _}:
                return {"workspace": 1, None: self._scratch_offset}
            case dict():
                return argument
            case float():
                return {None: struct.unpack("q", struct.pack("d", argument))[0]}
        return {None: cast(int, argument or 0)}


def _count_chunk_nodes(stage: Sequence[Launch]) -> int:
    if stage[0].part_count is not None:
        return UNCHUNKED
    node_bytes = sum(b.width * b.dtype.itemsize for b in _find_buffers(stage) if b.axis == "nodes")
    return max(_CHUNK_BYTES // node_bytes // CHUNK_ALIGNMENT, 1) * CHUNK_ALIGNMENT


def find_shared_buffers(stages: Sequence[Sequence[Launch]]) -> list[Buffer]:
    """Return the buffers that more than one stage uses, and that therefore outlive a chunk."""
    stage_counts = Counter(buffer for stage in stages for buffer in _find_buffers(stage))
    return [buffer for buffer, count in stage_counts.items() if count > 1]


def _find_buffers(launches: Sequence[Launch]) -> list[Buffer]:
    return list(dict.fromkeys(x.buffer for launch in launches for x in launch.get_pointers()))
