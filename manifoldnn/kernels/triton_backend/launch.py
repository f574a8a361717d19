"""Kernels with a low launch overhead, and the shapes of their tiles."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.language.extra import libdevice

from manifoldnn.kernels.expression import FUNCTIONS

IS_INTERPRETED = not isinstance(tl.sum, triton.JITFunction)
"""Whether `TRITON_INTERPRET=1` was set when Triton was imported. Kernels then run in NumPy."""

MAX_WIDTH = 8192
"""The most columns that a tile holds in registers."""

WARP_SIZE = 32
_MAX_THREADS = 512


def _interpret_function(name: str, *operands: tl.tensor) -> tl.tensor:
    first = operands[0]
    data = getattr(np, name)(*(operand.handle.data for operand in operands))
    return tl.tensor(type(first.handle)(data, first.dtype), first.type)


# The interpreter has no libdevice.
elementary = (
    SimpleNamespace(**{name: partial(_interpret_function, name) for name in FUNCTIONS})
    if IS_INTERPRETED
    else libdevice
)


class Tile(NamedTuple):
    """A `[vector_count, row_count, vector_size]` block. Each row is a sequence of vectors.

    Each thread holds `access_size` consecutive entries of every vector of one row. With short
    vectors, few threads repeat a row's scalar arithmetic, and a row sum needs few shuffles.
    """

    vector_count: int
    row_count: int
    vector_size: int
    access_size: int = 1

    @property
    def warp_count(self) -> int:
        return max(self.row_count * self.vector_size // (self.access_size * WARP_SIZE), 1)


def create_tile(
    width: int,
    columns_per_thread: int,
    min_row_threads: int,
    min_threads: int,
    access_size: int = 1,
) -> Tile:
    """Return a tile of at least `width` columns, with about `columns_per_thread` in each thread."""
    width = triton.next_power_of_2(width)
    row_threads = max(width // columns_per_thread, min_row_threads)
    row_threads = min(row_threads, width // access_size, _MAX_THREADS)
    # The interpreter's cost is per operation, so it gets large tiles.
    thread_count = 64 * min(row_threads, WARP_SIZE) if IS_INTERPRETED else min_threads
    vector_size = row_threads * access_size
    return Tile(width // vector_size, max(thread_count // row_threads, 1), vector_size, access_size)


def get_triton_dtype(working_dtype: torch.dtype) -> tl.dtype:
    return tl.float64 if working_dtype is torch.float64 else tl.float32


def make_contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


class Kernel:
    """A Triton kernel whose parameters are pointers, then typed scalars, then constants.

    It is not specialized on the alignment of a pointer or on the value of a scalar. Its machine
    code then depends only on dtypes and constants, which are cheaper to look up than Triton's key.
    """

    def __init__(self, function: Callable[..., None], **options: bool) -> None:
        parameters = inspect.signature(function).parameters.values()
        names = [p.name for p in parameters if "constexpr" not in str(p.annotation)]
        self.function = triton.jit(
            function, do_not_specialize=names, do_not_specialize_on_alignment=names
        )
        self.options = options
        self._compiled: dict[Hashable, CompiledKernel] = {}

    def launch(
        self,
        program_count: int,
        tile: Tile,
        pointers: Sequence[Tensor | None],
        scalars: Sequence[float],
        constants: Sequence[Hashable],
    ) -> None:
        """Run on the current stream of the first pointer's device, with `tile`'s shape last."""
        grid, arguments = (program_count, 1, 1), (*pointers, *scalars, *constants, *tile[:3])
        if IS_INTERPRETED:
            with np.errstate(all="ignore"):
                self.function[grid](*arguments)
            return
        device = pointers[0].get_device()  # type: ignore[union-attr]
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                self.launch(program_count, tile, pointers, scalars, constants)
            return
        key = (device, tile, *constants, *[p if p is None else p.dtype for p in pointers])
        if (compiled := self._compiled.get(key)) is None:
            self._compiled[key] = self.function[grid](
                *arguments, num_warps=tile.warp_count, **self.options
            )
        else:
            compiled[grid](*arguments)


@triton.jit
def get_columns(VECTOR_COUNT: tl.constexpr, VECTOR_SIZE: tl.constexpr):
    vector_starts = tl.arange(0, VECTOR_COUNT)[:, None, None] * VECTOR_SIZE
    return vector_starts + tl.arange(0, VECTOR_SIZE)[None, None, :]


@triton.jit
def get_rows(tile_index, TILE_ROWS: tl.constexpr):
    return tile_index.to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :, None]


@triton.jit
def _flatten_tile(x, offsets):
    return tl.reshape(tl.broadcast_to(x, offsets.shape), (offsets.numel,))


@triton.jit
def load_tile(pointer, offsets, mask, ACCESS_SIZE: tl.constexpr = 1):
    """Load from `pointer`. The result is zero where `mask` is false, or if `pointer` is None.

    A flat access gives consecutive entries to consecutive threads, as `Tile` assumes. With several
    axes, the assignment would depend on the version of Triton. An `ACCESS_SIZE` above 1 promises
    that groups of so many entries are consecutive, aligned, and masked together.
    """
    if pointer is None:
        values = tl.zeros(offsets.shape, tl.float32)
    elif offsets.shape[-1] == 1:
        values = tl.load(pointer + offsets, mask, 0)
    else:
        pointers = pointer + _flatten_tile(offsets, offsets)
        if ACCESS_SIZE > 1:
            BYTES: tl.constexpr = ACCESS_SIZE * pointer.dtype.element_ty.primitive_bitwidth // 8
            pointers = tl.max_contiguous(tl.multiple_of(pointers, BYTES), ACCESS_SIZE)
            # A hint on the result of a reshape would be lost, so it goes on a comparison.
            mask = tl.max_constancy(_flatten_tile(mask.to(tl.int32), offsets) > 0, ACCESS_SIZE)
        else:
            mask = _flatten_tile(mask, offsets)
        values = tl.reshape(tl.load(pointers, mask, 0), offsets.shape)
    return values


@triton.jit
def store_tile(pointer, offsets, values, mask):
    """The counterpart of `load_tile`."""
    if offsets.shape[-1] == 1:
        tl.store(pointer + offsets, values, mask)
    else:
        pointers = pointer + _flatten_tile(offsets, offsets)
        tl.store(pointers, _flatten_tile(values, offsets), _flatten_tile(mask, offsets))
