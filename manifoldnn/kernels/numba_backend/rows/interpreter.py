"""The one kernel of all row programs: it interprets instructions on blocks of rows.

A block's intermediate results stay in the cache, so a program is one pass over memory.
`planner` writes the instructions, for the forward and the backward pass alike.
"""

import torch
from numba.types import CPointer, float32, float64, int64

from manifoldnn.kernels.numba_backend.block_values import BLOCK_ROWS
from manifoldnn.kernels.numba_backend.launch import (
    REGISTER_BYTES,
    Floats,
    Int64s,
    Kernel,
    Varargs,
    call_address,
    jit_inline,
    partition_range,
    reinterpret_word,
)
from manifoldnn.kernels.numba_backend.simd import (
    Vector,
    add_products,
    clamp_min,
    create_zeros,
    get_vector_size,
    load_masked,
    load_vector,
    mask_nonpositive,
    offset_pointer,
    prefetch_range,
    store_vector,
    sum_four_vectors,
    widen_vector,
)

VECTOR_SIZE = 16
# Instructions visit all rows of one tile of columns at a time. A loop over the columns of each row
# would be so short that entering it costs as much as its arithmetic.
_TILE_WIDTH = 4 * REGISTER_BYTES // torch.float32.itemsize
# An inner product has this many partial sums.
_PARTIAL_SUM_COUNT = 8

# An instruction is an opcode, a flag, and the index of its first operand, which it writes. The
# others follow that one. "Scalars" are one float64 per row.
#   COMBINE      out, x, y, bias, the scalars of those three, and two addresses to prefetch: writes
#                their weighted sum. Flags: `RELU`, `MASK` for zero where y is not positive,
#                the terms that it has besides x, and whether it `PREFETCHES`.
#   DOT          scalars, x, y, and an address to prefetch. Flags: `HAS_Y` unless y is x, and
#                whether it `PREFETCHES`.
#   SUM_COLUMNS  float64 totals, rows, scalars: adds the rows, each times its scalar.
#   FORMULA      a block of `compile_formula`. The flag is the formula's address.
#   ADD          scalars, then two terms. The second is zero past the block's last row.
#   MOVE         one entry per row, of either dtype.
#   CONVERT      rows, of either dtype.
COMBINE, DOT, SUM_COLUMNS, FORMULA, ADD, MOVE, CONVERT = range(7)
RELU, MASK, HAS_Y, HAS_BIAS, PREFETCHES = 1, 2, 4, 8, 16
INSTRUCTION_SIZE = 3
# An operand is at `slots[slot] + offset + first_row * advance`. Each property has its own array.
SLOT, OFFSET, ADVANCE, STRIDE, IS_FLOAT64 = range(5)
# The slots: absolute addresses, the zeroed and the other part of the workspace, and the tensors.
ABSOLUTE, ZEROED, BUFFERS, FIRST_TENSOR = range(4)
# A workspace starts with words for the slots, and then for the scratch of one instruction. The
# zeroed part, the buffers and the operands' addresses follow.
_SCRATCH = 32
WORKSPACE_HEADER = _SCRATCH + _PARTIAL_SUM_COUNT * BLOCK_ROWS

_FLOAT32S, _FLOAT64S, _INT64S = CPointer(float32), CPointer(float64), CPointer(int64)

type Operands = tuple[Int64s, Int64s, Int64s, Floats]
"""The operands' addresses in this block, `STRIDE`, `IS_FLOAT64`, and scratch of the rows' dtype."""


@jit_inline
def _get_rows(operands: Operands, index: int) -> tuple[Floats, int]:
    """Return an operand's pointer and row stride."""
    return reinterpret_word(operands[0][index], operands[3]), operands[1][index]


@jit_inline
def _get_scalars(operands: Operands, index: int) -> Floats:
    return reinterpret_word(operands[0][index], _FLOAT64S)


@jit_inline
def _round_scalars(operands: Operands, index: int, scratch_index: int, zero: Vector) -> Floats:
    """Return a copy of an operand's scalars in the rows' dtype."""
    out = offset_pointer(operands[3], scratch_index * BLOCK_ROWS)
    store_vector(out, 0, BLOCK_ROWS, load_vector(_get_scalars(operands, index), 0, zero))
    return out


@Kernel
def run_instructions(
    part: int,
    part_count: int,
    code: Int64s,
    setup_end: int,
    body_end: int,
    finish_end: int,
    operand_count: int,
    zeroed_size: int,
    workspace_bytes: int,
    width: int,
    row_count: int,
    workspace: Floats,
    tensor_count: int,
    tensor_addresses: Varargs,
) -> None:
    """Run the setup, then the body on each block of this part, then the finish on row `part`.

    In `code`, the arrays of the operands' properties follow the instructions.
    """
    start = reinterpret_word(workspace, int64) + part * workspace_bytes
    slots = reinterpret_word(start, _INT64S)
    slots[ABSOLUTE], slots[ZEROED] = 0, start + 8 * WORKSPACE_HEADER
    slots[BUFFERS] = slots[ZEROED] + zeroed_size
    for index in range(tensor_count):
        slots[FIRST_TENSOR + index] = tensor_addresses[index]
    for index in range(_SCRATCH, WORKSPACE_HEADER + zeroed_size // 8):
        slots[index] = 0
    addresses = offset_pointer(slots, workspace_bytes // 8 - operand_count)
    table, current_row = offset_pointer(code, finish_end), 0
    for index in range(operand_count):
        slot = table[SLOT * operand_count + index]
        addresses[index] = slots[slot] + table[OFFSET * operand_count + index]
    zero, tile_zero = create_zeros(workspace, VECTOR_SIZE), create_zeros(workspace, _TILE_WIDTH)
    scratch = reinterpret_word(start + 8 * _SCRATCH, workspace)
    tiled_width = width - width % _TILE_WIDTH
    block_count = (row_count + BLOCK_ROWS - 1) // BLOCK_ROWS
    first_block, end_block = partition_range(block_count, part, part_count)
    for block in range(first_block - 1, end_block + 1):
        first_row, position, end = block * BLOCK_ROWS, setup_end, body_end
        count = min(BLOCK_ROWS, row_count - first_row)
        if block < first_block:
            first_row, count, position, end = 0, 1, 0, setup_end
        elif block == end_block:
            first_row, count, position, end = part, 1, body_end, finish_end
        for index in range(operand_count):
            addresses[index] += (first_row - current_row) * table[ADVANCE * operand_count + index]
        current_row = first_row
        while position < end:
            opcode, first = code[position], code[position + 2]
            # Loops read the flags through a pointer. LLVM would compile each loop for each value.
            flags = offset_pointer(code, position + 1)
            position += INSTRUCTION_SIZE
            operands = (
                offset_pointer(addresses, first),
                offset_pointer(table, STRIDE * operand_count + first),
                offset_pointer(table, IS_FLOAT64 * operand_count + first),
                scratch,
            )
            if opcode == COMBINE:
                for term in range(3):
                    _round_scalars(operands, 4 + term, term, zero)
                for column in range(0, tiled_width, _TILE_WIDTH):
                    _combine_tile(operands, count, column, _TILE_WIDTH, flags, tile_zero)
                for column in range(tiled_width, width, VECTOR_SIZE):
                    _combine_tile(operands, count, column, width - column, flags, zero)
            elif opcode == DOT:
                for column in range(0, tiled_width, _TILE_WIDTH):
                    _multiply_tile(operands, count, column, _TILE_WIDTH, flags, tile_zero)
                for column in range(tiled_width, width, VECTOR_SIZE):
                    _multiply_tile(operands, count, column, width - column, flags, zero)
                for row in range(0, BLOCK_ROWS, 4):
                    sums = offset_pointer(
                        reinterpret_word(scratch, _FLOAT64S), row * _PARTIAL_SUM_COUNT
                    )
                    store_vector(_get_scalars(operands, 0), row, 4, sum_four_vectors(sums))
            elif opcode == SUM_COLUMNS:
                _sum_columns(operands, count, width, zero)
            elif opcode == FORMULA:
                call_address(flags[0], (addresses[first],))
            elif opcode == MOVE:
                _move_entries(operands, count)
            elif opcode == ADD:
                total = load_vector(_get_scalars(operands, 1), 0, zero)
                total = total + load_masked(_get_scalars(operands, 2), 0, count, zero)
                store_vector(_get_scalars(operands, 0), 0, BLOCK_ROWS, total)
            else:
                _convert_rows(operands, count, width)


@jit_inline
def _combine_tile(
    operands: Operands, count: int, column: int, size: int, flags: Int64s, zero: Vector
) -> None:
    """Write a vector like `zero` of each row, or its first `size` lanes."""
    (out, out_stride), (x, x_stride) = _get_rows(operands, 0), _get_rows(operands, 1)
    (y, y_stride), bias = _get_rows(operands, 2), _get_rows(operands, 3)[0]
    prefetched, second_prefetched = _get_rows(operands, 7), _get_rows(operands, 8)
    scales, entry_count = operands[3], get_vector_size(zero)
    for row in range(count):
        flag = flags[0]
        if flag & PREFETCHES:
            prefetch_range(prefetched[0], row * prefetched[1] + column, entry_count)
            prefetch_range(second_prefetched[0], row * second_prefetched[1] + column, entry_count)
        total = load_masked(x, row * x_stride + column, size, zero) * scales[row]
        if flag & HAS_Y:
            second = load_masked(y, row * y_stride + column, size, zero)
            total = total + second * scales[BLOCK_ROWS + row]
            if flag & HAS_BIAS:
                total = total + load_masked(bias, column, size, zero) * scales[2 * BLOCK_ROWS + row]
            if flag & MASK:
                total = mask_nonpositive(total, second)
        if flag & RELU:
            total = clamp_min(total, 0.0)
        store_vector(out, row * out_stride + column, size, total)


@jit_inline
def _multiply_tile(
    operands: Operands, count: int, column: int, size: int, flags: Int64s, zero: Vector
) -> None:
    """Add the products of the same lanes as in `_combine_tile` to each row's partial sums."""
    (x, x_stride), (y, y_stride) = _get_rows(operands, 1), _get_rows(operands, 2)
    sums, prefetched = reinterpret_word(operands[3], _FLOAT64S), _get_rows(operands, 3)
    empty_sums = create_zeros(sums, _PARTIAL_SUM_COUNT)
    for row in range(count):
        flag = flags[0]
        if flag & PREFETCHES:
            prefetch_range(prefetched[0], row * prefetched[1] + column, get_vector_size(zero))
        # The first tile loads no lanes, so it starts from zero.
        total = load_masked(sums, row * _PARTIAL_SUM_COUNT, column, empty_sums)
        left = widen_vector(load_masked(x, row * x_stride + column, size, zero))
        if flag & HAS_Y:
            right = widen_vector(load_masked(y, row * y_stride + column, size, zero))
            total = add_products(total, left, right)
        else:
            total = add_products(total, left, left)
        store_vector(sums, row * _PARTIAL_SUM_COUNT, _PARTIAL_SUM_COUNT, total)


@jit_inline
def _sum_columns(operands: Operands, count: int, width: int, zero: Vector) -> None:
    totals, scales = _get_scalars(operands, 0), _round_scalars(operands, 2, 0, zero)
    x, stride = _get_rows(operands, 1)
    for column in range(0, width, VECTOR_SIZE):
        total, size = zero, width - column
        for row in range(count):
            total = total + load_masked(x, row * stride + column, size, zero) * scales[row]
        previous = load_masked(totals, column, VECTOR_SIZE, zero)
        store_vector(totals, column, VECTOR_SIZE, previous + widen_vector(total))


@jit_inline
def _move_entries(operands: Operands, count: int) -> None:
    # The stores may alias the operands' tables, so the loop would otherwise read them for each row.
    target, target_stride, writes_float64 = operands[0][0], operands[1][0], operands[2][0]
    source, source_stride, reads_float64 = operands[0][1], operands[1][1], operands[2][1]
    for row in range(count):
        if reads_float64:
            value = reinterpret_word(source, _FLOAT64S)[row * source_stride]
        else:
            value = reinterpret_word(source, _FLOAT32S)[row * source_stride]
        if writes_float64:
            reinterpret_word(target, _FLOAT64S)[row * target_stride] = value
        else:
            reinterpret_word(target, _FLOAT32S)[row * target_stride] = value


@jit_inline
def _convert_rows(operands: Operands, count: int, width: int) -> None:
    addresses, strides, is_float64 = operands[0], operands[1], operands[2]
    floats = reinterpret_word(addresses[1], _FLOAT32S)
    zero = create_zeros(floats, VECTOR_SIZE)
    for row in range(count):
        for column in range(0, width, VECTOR_SIZE):
            index, size = row * strides[1] + column, width - column
            if is_float64[1]:
                vector = load_masked(_get_scalars(operands, 1), index, size, zero)
            else:
                vector = widen_vector(load_masked(floats, index, size, zero))
            index = row * strides[0] + column
            if is_float64[0]:
                store_vector(_get_scalars(operands, 0), index, size, vector)
            else:
                store_vector(reinterpret_word(addresses[0], _FLOAT32S), index, size, vector)
