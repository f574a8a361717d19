"""Arithmetic that emits LLVM instructions, each on all rows of a block at once.

A formula is one long chain of dependent operations. LLVM's loop vectorizer would run it on four
rows at a time, so that the processor mostly waits for results.
"""

from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from manifoldnn.kernels.numba_backend.simd import broadcast_scalar, call_llvm

BLOCK_ROWS = 16

_FLOAT64, _INT64, _BOOLEAN = ir.DoubleType(), ir.IntType(64), ir.IntType(1)
_VECTOR = ir.VectorType(_FLOAT64, BLOCK_ROWS)

type Operand = BlockValue | float


class BlockValue:
    """An LLVM value: a vector with one lane per row, or one scalar for all rows.

    Its operators are those of float64, and `&`, `|` and `~` those of booleans.
    """

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def _apply_instruction(self, name: str, *others: Operand, boolean_count: int = 0) -> BlockValue:
        return _emit_operation(
            lambda builder, *xs: getattr(builder, name)(*xs),
            self,
            *others,
            boolean_count=boolean_count,
        )

    def _apply_reflected(self, name: str, other: Operand) -> BlockValue:
        return _emit_operation(lambda builder, *xs: getattr(builder, name)(*xs), other, self)

    def _compare_values(self, operator: str, other: Operand) -> BlockValue:
        return _emit_operation(
            lambda builder, *xs: builder.fcmp_ordered(operator, *xs), self, other
        )

    __add__ = __radd__ = partialmethod(_apply_instruction, "fadd")
    __mul__ = __rmul__ = partialmethod(_apply_instruction, "fmul")
    __sub__ = partialmethod(_apply_instruction, "fsub")
    __rsub__ = partialmethod(_apply_reflected, "fsub")
    __truediv__ = partialmethod(_apply_instruction, "fdiv")
    __rtruediv__ = partialmethod(_apply_reflected, "fdiv")
    __and__ = __rand__ = partialmethod(_apply_instruction, "and_", boolean_count=2)
    __or__ = __ror__ = partialmethod(_apply_instruction, "or_", boolean_count=2)
    __invert__ = partialmethod(_apply_instruction, "not_", boolean_count=1)
    __neg__ = partialmethod(_apply_instruction, "fneg")
    __lt__, __le__ = partialmethod(_compare_values, "<"), partialmethod(_compare_values, "<=")
    __gt__, __ge__ = partialmethod(_compare_values, ">"), partialmethod(_compare_values, ">=")

    def __abs__(self) -> BlockValue:
        return call_intrinsic("fabs", self)

    def apply_to_bits(self, *instructions: tuple[str, int]) -> BlockValue:
        """Apply each integer instruction, with its second operand, to the 64 bits of each lane."""
        builder, bits = self.builder, self.builder.bitcast(self.value, self._get_type(_INT64))
        for name, operand in instructions:
            bits = getattr(builder, name)(bits, bits.type(operand))
        return BlockValue(builder, builder.bitcast(bits, self.value.type))

    def test_bit(self, index: int) -> BlockValue:
        """Return whether bit `index` of each lane is set."""
        bits = self.builder.bitcast(self.value, self._get_type(_INT64))
        bits = self.builder.lshr(bits, bits.type(index))
        return BlockValue(self.builder, self.builder.trunc(bits, self._get_type(_BOOLEAN)))

    def convert_value(self, to_boolean: bool) -> Any:
        """Return the LLVM value as booleans, or as float64."""
        if (self.value.type == self._get_type(_BOOLEAN)) == to_boolean:
            return self.value
        if to_boolean:
            return self.builder.fcmp_unordered("!=", self.value, self.value.type(None))
        return self.builder.uitofp(self.value, self._get_type(_FLOAT64))

    def _get_type(self, element: Any) -> Any:
        return ir.VectorType(element, BLOCK_ROWS) if _is_vector(self.value) else element


def _is_vector(value: Any) -> bool:
    return isinstance(value.type, ir.VectorType)


def _emit_operation(
    emit: Callable[..., Any], *operands: Operand, boolean_count: int = 0
) -> BlockValue:
    """Return `emit(builder, *values)`, where all values are vectors if any operand is one.

    The first `boolean_count` operands are converted to booleans, and the others to float64.
    """
    builder = next(x.builder for x in operands if isinstance(x, BlockValue))
    wrapped = (
        x if isinstance(x, BlockValue) else BlockValue(builder, _FLOAT64(x)) for x in operands
    )
    values = [x.convert_value(index < boolean_count) for index, x in enumerate(wrapped)]
    if any(map(_is_vector, values)):
        values = [x if _is_vector(x) else broadcast_scalar(builder, x, BLOCK_ROWS) for x in values]
    return BlockValue(builder, emit(builder, *values))


def call_intrinsic(name: str, *operands: Operand) -> BlockValue:
    """Call LLVM's intrinsic `name`. Where that is no instruction, each lane calls the C library."""

    def emit_call(builder: Any, *values: Any) -> Any:
        suffix = f"v{BLOCK_ROWS}f64" if _is_vector(values[0]) else "f64"
        return call_llvm(builder, f"llvm.{name}.{suffix}", values[0].type, *values)

    return _emit_operation(emit_call, *operands)


def select_values(condition: BlockValue, if_true: Operand, if_false: Operand) -> BlockValue:
    """`torch.where`."""
    return _emit_operation(
        lambda builder, *xs: builder.select(*xs), condition, if_true, if_false, boolean_count=1
    )


def evaluate_polynomial(coefficients: Sequence[float], x: BlockValue) -> BlockValue:
    """Evaluate a polynomial at `x`, from its `coefficients` by rising power."""
    result: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = call_intrinsic("fmuladd", x, result, coefficient)
    return result


class Block:
    """A float64 table in memory, with `BLOCK_ROWS` entries per field."""

    def __init__(self, builder: Any, pointer: Any) -> None:
        self._builder, self._pointer = builder, pointer

    def _get_address(self, field: int, target: Any) -> Any:
        address = self._builder.gep(self._pointer, [_INT64(field * BLOCK_ROWS)])
        return self._builder.bitcast(address, target.as_pointer())

    def load_field(self, field: int, is_shared: bool) -> BlockValue:
        """Return the entries of a field, or if it `is_shared` the first one."""
        address = self._get_address(field, _FLOAT64 if is_shared else _VECTOR)
        return BlockValue(self._builder, self._builder.load(address, align=8))

    def store_field(self, field: int, value: Operand) -> None:
        """Write all entries of a field."""
        _emit_operation(
            lambda builder, _, x: builder.store(x, self._get_address(field, _VECTOR), align=8),
            BlockValue(self._builder, _VECTOR(None)),
            value,
        )


def create_intrinsic(function: Callable[[Block], None]) -> Any:
    """Return a numba function of a block's pointer, which runs what `function` emits."""

    def infer_signature(typing_context: Any, pointer: Any) -> Any:
        return types.void(pointer), lambda _, builder, __, xs: function(Block(builder, xs[0]))

    return intrinsic(infer_signature)
