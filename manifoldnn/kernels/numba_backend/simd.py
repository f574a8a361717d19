"""SIMD vectors for numba, so that sums stay in registers and rows of any width vectorize.

LLVM splits a vector over as many registers as the processor needs.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

type Vector = Any

_INT32 = ir.IntType(32)
# Flush-to-zero and denormals-are-zero.
_FLUSH_BITS = 0x8040
_EXPONENT_LIMITS = {32: 80.0, 64: 700.0}


class SimdVector(types.Type):
    """The numba type of `count` floats."""

    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        element = ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
        self.llvm = ir.VectorType(element, count)
        self.suffix = f"v{count}f{dtype.bitwidth}"
        super().__init__(f"SimdVector({dtype}, {count})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: SimdVector) -> None:
        super().__init__(manager, vector, vector.llvm)


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    """Emit a call of the function `name`, whose return type is `result`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **options)


def broadcast_scalar(builder: Any, value: Any, count: int) -> Any:
    """Emit a vector of `count` copies of `value`."""
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, count)(None))


def _get_address(builder: Any, pointer: Any, index: Any, target: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), target.as_pointer())


def _create_mask(builder: Any, count: Any, size: int) -> Any:
    limit = broadcast_scalar(builder, builder.trunc(count, _INT32), size)
    return builder.icmp_signed("<", ir.VectorType(_INT32, size)(list(range(size))), limit)


@intrinsic(prefer_literal=True)
def create_zeros(typing_context: Any, pointer: Any, count: Any) -> Any:
    """Return a vector of `count` zeros of the pointer's dtype."""
    vector = SimdVector(pointer.dtype, count.literal_value)
    return vector(pointer, count), lambda *_: vector.llvm(None)


@intrinsic
def offset_pointer(typing_context: Any, pointer: Any, index: Any) -> Any:
    """Return the pointer to `pointer[index]`."""
    return pointer(pointer, types.intp), lambda _, builder, __, v: builder.gep(v[0], [v[1]])


@intrinsic
def load_vector(typing_context: Any, pointer: Any, index: Any, like: Any) -> Any:
    """Return as many lanes as `like` has, from `pointer[index:]`."""
    vector = SimdVector(pointer.dtype, like.count)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_get_address(builder, values[0], values[1], vector.llvm), align=1)

    return vector(pointer, types.intp, like), generate_code


@intrinsic
def load_masked(typing_context: Any, pointer: Any, index: Any, count: Any, like: Any) -> Any:
    """As `load_vector`, but lanes from `count` on are not read, and are zero."""
    vector = SimdVector(pointer.dtype, like.count)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _get_address(builder, values[0], values[1], vector.llvm)
        mask = _create_mask(builder, values[2], vector.count)
        name = f"llvm.masked.load.{vector.suffix}.p0"
        return call_llvm(builder, name, vector.llvm, address, _INT32(1), mask, vector.llvm(None))

    return vector(pointer, types.intp, types.intp, like), generate_code


@intrinsic
def store_vector(typing_context: Any, pointer: Any, index: Any, count: Any, vector: Any) -> Any:
    """Write at most `count` lanes to `pointer[index:]`, rounded to the pointer's dtype."""
    stored = SimdVector(pointer.dtype, vector.count)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _get_address(builder, values[0], values[1], stored.llvm)
        value, mask = (
            builder.fptrunc(values[3], stored.llvm),
            _create_mask(builder, values[2], stored.count),
        )
        fits = builder.icmp_signed(">=", values[2], values[2].type(stored.count))
        # A masked store is slow on AMD processors, so a whole vector does not take one.
        with builder.if_else(fits, likely=True) as (full, partial):
            with full:
                builder.store(value, address, align=1)
            with partial:
                name = f"llvm.masked.store.{stored.suffix}.p0"
                call_llvm(builder, name, ir.VoidType(), value, address, _INT32(1), mask)

    return types.void(pointer, types.intp, types.intp, vector), generate_code


@intrinsic
def prefetch_range(typing_context: Any, pointer: Any, index: Any, count: Any) -> Any:
    """Start to fetch `pointer[index : index + count]` from memory. Any address is allowed."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        step = values[2].type(512 // pointer.dtype.bitwidth)
        with cgutils.for_range_slice(builder, step.type(0), values[2], step) as (offset, _):
            address = _get_address(
                builder, values[0], builder.add(values[1], offset), ir.IntType(8)
            )
            hints = _INT32(0), _INT32(3), _INT32(1)
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, *hints)

    return types.void(pointer, types.intp, types.intp), generate_code


@intrinsic
def swap_float_mode(typing_context: Any, mode: Any) -> Any:
    """Set x86's register MXCSR, and return its old value. -1 adds the flushing of subnormals."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if not builder.module.triple.startswith("x86_64"):
            return values[0]
        register = cgutils.alloca_once(builder, _INT32)
        call_llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), register)
        old, is_flushed = builder.load(register), builder.icmp_signed("<", values[0], _INT32(0))
        builder.store(
            builder.select(is_flushed, builder.or_(old, _INT32(_FLUSH_BITS)), values[0]), register
        )
        call_llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), register)
        return old

    return types.int32(types.int32), generate_code


@intrinsic
def select_value(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """`torch.where` on float64 scalars, without a branch."""
    signature = types.float64(types.boolean, types.float64, types.float64)
    return signature, lambda _, builder, __, values: builder.select(*values)


@intrinsic
def get_vector_size(typing_context: Any, vector: Any) -> Any:
    """Return the number of lanes."""
    return types.intp(vector), lambda context, *_: context.get_constant(types.intp, vector.count)


@intrinsic
def widen_vector(typing_context: Any, vector: Any) -> Any:
    """Return the same lanes in float64."""
    wide = SimdVector(types.float64, vector.count)
    return wide(vector), lambda _, builder, __, values: builder.fpext(values[0], wide.llvm)


@intrinsic
def narrow_vector(typing_context: Any, vector: Any, like: Any) -> Any:
    """Return the same lanes in the dtype of `like`."""
    return like(vector, like), lambda _, builder, __, values: builder.fptrunc(values[0], like.llvm)


@intrinsic
def sum_vector(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name, scalar = f"llvm.vector.reduce.fadd.{vector.suffix}", vector.llvm.element
        return call_llvm(builder, name, scalar, scalar(0), values[0], fastmath=("reassoc", "nsz"))

    return vector.dtype(vector), generate_code


@intrinsic
def add_products(typing_context: Any, total: Any, x: Any, y: Any) -> Any:
    """Return `total` plus the product of `x` and `y` in each of their slices of its size."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result, size = values[0], total.count
        for start in range(0, x.count, size):
            mask = ir.VectorType(_INT32, size)(list(range(start, start + size)))
            factors = (builder.shuffle_vector(value, value, mask) for value in values[1:])
            result = call_llvm(
                builder, f"llvm.fmuladd.{total.suffix}", total.llvm, *factors, result
            )
        return result

    return total(total, x, x), generate_code


@intrinsic
def sum_four_vectors(typing_context: Any, pointer: Any) -> Any:
    """Return the vector of the sums of four consecutive rows of 8 entries at `pointer`."""
    row_type = SimdVector(pointer.dtype, 8).llvm

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def add_entries(x: Any, y: Any, indices: list[int], distance: int) -> Any:
            """Add to each of the `indices` of x and y, side by side, the one `distance` further."""
            mask_type = ir.VectorType(_INT32, len(indices))
            masks = mask_type(indices), mask_type([index + distance for index in indices])
            return builder.fadd(*(builder.shuffle_vector(x, y, mask) for mask in masks))

        addresses = (_get_address(builder, values[0], _INT32(8 * i), row_type) for i in range(4))
        a, b, c, d = (builder.load(address, align=1) for address in addresses)
        ab, cd = (add_entries(*pair, [0, 8, 2, 10, 4, 12, 6, 14], 1) for pair in ((a, b), (c, d)))
        halves = add_entries(ab, cd, [0, 1, 8, 9, 4, 5, 12, 13], 2)
        return add_entries(halves, halves, [0, 1, 2, 3], 4)

    return SimdVector(pointer.dtype, 4)(pointer), generate_code


@intrinsic
def transpose_8x8(
    typing_context: Any, source: Any, source_stride: Any, target: Any, target_stride: Any
) -> Any:
    """Write the transpose of 8 rows of 8 entries at `source` to `target`."""
    row_type = SimdVector(source.dtype, 8).llvm

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def get_row_address(pointer: Any, stride: Any, row: int) -> Any:
            return _get_address(builder, pointer, builder.mul(stride, stride.type(row)), row_type)

        rows = [builder.load(get_row_address(values[0], values[1], i), align=1) for i in range(8)]
        # Each round swaps one bit of the row index with that bit of the column index.
        for bit in 1, 2, 4:
            low = [column + 8 - bit if column & bit else column for column in range(8)]
            high = [column + 8 if column & bit else column + bit for column in range(8)]
            masks = [ir.VectorType(_INT32, 8)(high if i & bit else low) for i in range(8)]
            rows = [
                builder.shuffle_vector(rows[i & ~bit], rows[i | bit], masks[i]) for i in range(8)
            ]
        for i in range(8):
            builder.store(rows[i], get_row_address(values[2], values[3], i), align=1)

    return types.void(source, types.intp, target, types.intp), generate_code


def _define_lanewise(function: Any, emit: Callable[..., Any]) -> Any:
    """Define `function(vector, vector or scalar)` as `emit(builder, left, right)`."""

    @type_callable(function)
    def infer_type(context: Any) -> Any:
        def get_result_type(left: Any, right: Any) -> Any:
            is_valid = isinstance(left, SimdVector) and (
                right == left or isinstance(right, types.Number)
            )
            return left if is_valid else None

        return get_result_type

    @lower_builtin(function, SimdVector, types.Any)
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (left_type, right_type), (left, right) = signature.args, values
        if not isinstance(right_type, SimdVector):
            scalar = context.cast(builder, right, right_type, left_type.dtype)
            right = broadcast_scalar(builder, scalar, left_type.count)
        return emit(builder, left, right)

    return function


def _create_lanewise(emit: Callable[..., Any]) -> Callable[[Vector, Vector], Vector]:
    return _define_lanewise(lambda left, right: None, emit)


_define_lanewise(operator.add, lambda b, x, y: b.fadd(x, y, flags=["contract"]))
_define_lanewise(operator.sub, lambda b, x, y: b.fsub(x, y, flags=["contract"]))
_define_lanewise(operator.mul, lambda b, x, y: b.fmul(x, y, flags=["contract"]))
_define_lanewise(operator.truediv, lambda b, x, y: b.fdiv(x, y))

#: `x` where `y` is positive or NaN, else zero.
mask_nonpositive = _create_lanewise(
    lambda b, x, y: b.select(b.fcmp_unordered(">", y, y.type(None)), x, x.type(None))
)
#: The smaller of `x` and `y`. NaN in `x` propagates.
clamp_max = _create_lanewise(lambda b, x, y: b.select(b.fcmp_ordered("<", y, x), y, x))
#: The larger of `x` and `y`. NaN in `x` propagates.
clamp_min = _create_lanewise(lambda b, x, y: b.select(b.fcmp_ordered(">", y, x), y, x))
#: One where `x` differs from `y`, else zero.
compare_unequal = _create_lanewise(
    lambda b, x, y: b.select(
        b.fcmp_unordered("!=", x, y), x.type([1.0] * x.type.count), x.type(None)
    )
)


@intrinsic
def get_exponent_limit(typing_context: Any, vector: Any) -> Any:
    """Return the magnitude at which `exp_negative` clamps its argument."""
    limit = _EXPONENT_LIMITS[vector.dtype.bitwidth]
    return types.float64(vector), lambda context, *_: context.get_constant(types.float64, limit)


@intrinsic
def exp_negative(typing_context: Any, vector: Any) -> Any:
    """Return exp(-x), to the last few bits."""
    bits = vector.dtype.bitwidth
    (mantissa_bits, degree), limit = (23, 7) if bits == 32 else (52, 13), _EXPONENT_LIMITS[bits]
    integers = ir.VectorType(ir.IntType(bits), vector.count)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def get_constant(value: float) -> Any:
            return vector.llvm([value] * vector.count)

        def multiply_add(a: Any, b: Any, c: Any) -> Any:
            return call_llvm(builder, f"llvm.fmuladd.{vector.suffix}", vector.llvm, a, b, c)

        z = builder.fneg(values[0])
        for comparison, bound in (("<", get_constant(limit)), (">", get_constant(-limit))):
            z = builder.select(builder.fcmp_ordered(comparison, bound, z), bound, z)
        # exp(z) = 2^n exp(r). Adding 1.5 * 2^mantissa_bits rounds n into the lowest bits.
        rounding_offset = get_constant(1.5 * 2.0**mantissa_bits)
        rounded = multiply_add(z, get_constant(1 / math.log(2)), rounding_offset)
        n = builder.fsub(rounded, rounding_offset)
        # ln 2 is split so that n times its first part is exact.
        r = multiply_add(n, get_constant(-0.693359375), z)
        r = multiply_add(n, get_constant(2.1219444005469057e-4), r)
        series = get_constant(1 / math.factorial(degree))
        for power in reversed(range(degree)):
            series = multiply_add(series, r, get_constant(1 / math.factorial(power)))
        shift = integers([mantissa_bits] * vector.count)
        exponent = builder.shl(builder.bitcast(rounded, integers), shift)
        scale = builder.add(exponent, builder.bitcast(get_constant(1.0), integers))
        return builder.fmul(series, builder.bitcast(scale, vector.llvm))

    return vector(vector), generate_code
