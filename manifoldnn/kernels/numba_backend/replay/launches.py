"""Launches on buffers that have no address yet, and the stages into which they can be grouped."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch

from manifoldnn.kernels.numba_backend.launch import Kernel, Variant
from manifoldnn.kernels.tape.steps import Axis

type Word = Mapping[Any, int]
"""A sum of variables, each times its coefficient. The variable None is 1."""


@dataclass(eq=False)
class Buffer:
    """Contiguous rows of `width` entries: one per node, edge or part, or without an `axis` one.

    A buffer with a `base` is a view instead: its rows start there, in those of a wider buffer.
    """

    axis: Axis | Literal["parts"]
    width: int
    dtype: torch.dtype
    address: Word | None = None
    base: Pointer | None = None


class Pointer(NamedTuple):
    """The address of entry `offset` in a buffer's first row.

    In a launch on a chunk, that is the row of the chunk's first node, or of the chunk's part,
    unless the pointer `is_gathered`.
    """

    buffer: Buffer
    offset: int = 0
    is_gathered: bool = False

    def resolve_view(self) -> Pointer:
        """Return the same address in a buffer that is no view."""
        if (base := self.buffer.base) is None:
            return self
        return self._replace(buffer=base.buffer, offset=base.offset + self.offset).resolve_view()


type Argument = Word | Buffer | Pointer | float | None


class Launch(NamedTuple):
    """A call of a kernel. With a `part_count` of None, it runs on each chunk of the nodes.

    Attributes:
        ends_stage: Whether the launches that read its outputs must run in a later stage.
        recreate: If the kernel accepts views, returns the launch for the buffers' present bases.
        final_copy: The source, the target and the width, if the launch only copies columns, and
            no later one changes them on either side.
    """

    kernel: Kernel
    variant: Variant
    part_count: int | None
    arguments: Sequence[Argument]
    outputs: Sequence[object]
    ends_stage: bool = False
    recreate: Callable[[], Launch] | None = None
    final_copy: tuple[Pointer, Pointer, int] | None = None

    def get_pointers(self) -> list[Pointer]:
        return [x for x in map(to_pointer, self.arguments) if isinstance(x, Pointer)]

    def is_row_local(self, pointer: Pointer) -> bool:
        """Return whether the launch touches only its chunk's rows through `pointer`."""
        is_divided = pointer.buffer.axis in ("nodes", "parts") and not pointer.is_gathered
        return is_divided and self.part_count is None


def to_pointer(argument: Argument) -> Argument:
    """Return `argument`, or for a buffer the pointer to its start."""
    return Pointer(argument) if isinstance(argument, Buffer) else argument


def group_stages(launches: Sequence[Launch]) -> list[list[Launch]]:
    """Reorder launches into few stages, within which no part reads what another has written.

    The launches of a stage have one `part_count`. If it is None, a chunk passes through all of
    them while it is in the cache.
    """
    # Launches on chunks have odd levels, and the others even ones.
    levels: list[int] = []
    writers: dict[Buffer, tuple[int, bool]] = {}
    for launch in launches:
        level, is_chunked, pointers = 0, launch.part_count is None, launch.get_pointers()
        for pointer in pointers:
            written_level, was_local = writers.get(pointer.buffer, (0, True))
            waits = written_level % 2 and not (was_local and launch.is_row_local(pointer))
            level = max(level, written_level + waits)
        levels.append(level + (level % 2 != is_chunked))
        for pointer in pointers:
            if pointer.buffer in launch.outputs:
                is_local = launch.is_row_local(pointer) and not launch.ends_stage
                writers[pointer.buffer] = levels[-1], is_local

    def identify_stage(index: int) -> Hashable:
        return levels[index], (launches[index].part_count or 1) > 1 and index + 1

    order = sorted(range(len(launches)), key=levels.__getitem__)
    return [[launches[i] for i in stage] for _, stage in groupby(order, identify_stage)]
