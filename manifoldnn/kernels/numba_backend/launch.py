"""Compiles loops over raw pointers, and launches them."""

import ast
import ctypes
import gc
import inspect
import struct
import textwrap
from collections.abc import Callable
from typing import Any, cast

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from manifoldnn.kernels.generated import import_source
from manifoldnn.kernels.numba_backend.threads import FRAME_HEADER_WORDS, EntryPoint, run_parts

# A kernel's annotations declare its C signature. `Floats` points to the dtype of the launch.
type Floats = Any
type Float64s = Any
type Int32s = Any
type Int64s = Any
# A pointer to all remaining arguments, which must be integers.
type Varargs = Any

_NUMBA_TYPES = {
    "Floats": "CPointer({dtype})",
    "Float64s": "CPointer(float64)",
    "Int32s": "CPointer(int32)",
    "Int64s": "CPointer(int64)",
    "int": "int64",
    "float": "float64",
}

WORKING_DTYPES = torch.float32, torch.float64
TEMPLATES = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in WORKING_DTYPES}
"""A tensor of each dtype, to allocate others like it."""

REGISTER_BYTES = 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 32
"""The width of a vector register. LLVM's code is much slower unless a size is a power of two."""

# numba's rewrites serve arrays, and take a tenth of the compile time.
_JIT_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_rewrites": True}
jit = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_JIT_OPTIONS)
jit_inline = numba.njit(
    no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_JIT_OPTIONS
)


def compile_entry_point(source: str) -> Any:
    """Compile the function `run(frame)` in `source` as a C function, cached on disk.

    The module's `FRAME_TYPE` is the numba type of `frame`.
    """
    module = import_source(source)
    # The compiler allocates enough to trigger collections, each of which visits all of torch.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return numba.cfunc(types.void(module.FRAME_TYPE), cache=True, **_JIT_OPTIONS)(module.run)
    finally:
        if was_enabled:
            gc.enable()


@jit_inline
def partition_range(count: int, part: int, part_count: int) -> tuple[int, int]:
    """Return the bounds of one part of `range(count)`."""
    return count * part // part_count, count * (part + 1) // part_count


@intrinsic
def call_address(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address` on a tuple of words. Only an `int` result is valid."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = cgutils.unpack_tuple(builder, values[1], len(arguments))
        function = ir.FunctionType(ir.IntType(32), [word.type for word in words])
        return builder.call(builder.inttoptr(values[0], function.as_pointer()), words)

    return types.int32(types.int64, arguments), generate_code


@intrinsic
def reinterpret_word(typing_context: Any, word: Any, target: Any) -> Any:
    """Return the 64 bits of `word` as a value of the numba type `target`, or of its type."""
    result = getattr(target, "instance_type", target)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cast = builder.bitcast
        if isinstance(word, types.CPointer) != isinstance(result, types.CPointer):
            cast = builder.inttoptr if isinstance(result, types.CPointer) else builder.ptrtoint
        return cast(values[0], context.get_value_type(result))

    return result(word, target), generate_code


# The loop's statements and global variables are copied into its entry point. Calling it would make
# LLVM optimize it twice, and numba's own inlining takes an eighth of the compile time.
_ENTRY_POINT = """\
from numba.types import CPointer, float32, float64, int32, int64
from manifoldnn.kernels.numba_backend.launch import call_address, reinterpret_word
from manifoldnn.kernels.numba_backend.simd import create_zeros, offset_pointer, swap_float_mode
from {module} import {name}

for key, value in {name}.global_variables.items():
    globals().setdefault(key, value)
FRAME_TYPE = CPointer(int64)
FLOATS = CPointer({dtype})
{types}

def run(_frame):
    _part, _step = _frame[0], _frame[1]
    if _frame[2]:
        _part, _step = call_address(_frame[2], ()), call_address(_frame[3], ())
    _mode = swap_float_mode(-1) if _frame[4] else 0
    while _part < _frame[1]:
{statements}
        _part += _step
    if _frame[4]:
        swap_float_mode(_mode)
"""


def _inline_call(source: str, arguments: list[str]) -> str:
    """Return the `statements` of `_ENTRY_POINT`: the function in `source`, on `arguments`."""
    function = cast(ast.FunctionDef, ast.parse(source).body[0])
    if any(isinstance(node, ast.Return) for node in ast.walk(function)):
        raise SyntaxError(f"The kernel {function.name} must not have a return statement.")
    parameters = [parameter.arg for parameter in function.args.args]
    assignments = map(" = ".join, zip(parameters, arguments, strict=True))
    return textwrap.indent("\n".join([*assignments, *map(ast.unparse, function.body)]), " " * 8)


type Variant = tuple[torch.dtype, tuple[int, ...]]
"""The dtype and the vector sizes for which a kernel is compiled."""


class Kernel:
    """Decorates `loop(part, part_count, *arguments)`, which does one part of the work.

    `kernel(dtype, part_count, *arguments)` runs all parts. A tensor arrives as the pointer to its
    first entry and None as a null pointer, so callers ensure dtypes, strides and bounds. Any last
    parameters of type `Vector` are zeros of the `vector_sizes`, which are compile-time constants.
    The loop has no `return` statement.
    """

    def __init__(self, loop: Callable[..., None]) -> None:
        self.global_variables, self._function = loop.__globals__, loop
        self._source = inspect.getsource(loop)
        parameters = list(inspect.signature(loop, eval_str=True).parameters.values())[2:]
        names = [parameter.annotation.__name__ for parameter in parameters]
        self._type_names = [name for name in names if name in _NUMBA_TYPES]
        self._has_varargs = "Varargs" in names
        codes = "".join("d" if name == "float" else "q" for name in self._type_names)
        self._arguments = struct.Struct(codes)
        self._pointer_indices = [i for i, name in enumerate(self._type_names) if name.endswith("s")]
        self._entry_points: dict[Variant, tuple[EntryPoint, object]] = {}

    def _compile_loop(self, dtype: torch.dtype, vector_sizes: tuple[int, ...]) -> Any:
        dtype_name = {torch.float32: "float32", torch.float64: "float64"}[dtype]
        numba_types = [_NUMBA_TYPES[name].format(dtype=dtype_name) for name in self._type_names]
        arguments = [
            f"reinterpret_word(_frame[{i + FRAME_HEADER_WORDS}], TYPE_{i})"
            for i in range(len(numba_types))
        ]
        if self._has_varargs:
            arguments.append(f"offset_pointer(_frame, {len(arguments) + FRAME_HEADER_WORDS})")
        arguments += [f"create_zeros(reinterpret_word(0, FLOATS), {n})" for n in vector_sizes]
        source = _ENTRY_POINT.format(
            module=self._function.__module__,
            name=self._function.__name__,
            dtype=dtype_name,
            types="\n".join(f"TYPE_{i} = {name}" for i, name in enumerate(numba_types)),
            statements=_inline_call(self._source, ["_part", "_frame[1]", *arguments]),
        )
        return compile_entry_point(source)

    def get_entry_point(self, variant: Variant) -> EntryPoint:
        """Return the loop's C function, compiled on first use."""
        if variant not in self._entry_points:
            # The compiled function owns the machine code.
            function = self._compile_loop(*variant)
            entry_point = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(function.address)
            self._entry_points.setdefault(variant, (entry_point, function))
        return self._entry_points[variant][0]

    def __call__(
        self,
        dtype: torch.dtype,
        part_count: int,
        *arguments: Tensor | float | None,
        vector_sizes: tuple[int, ...] = (),
    ) -> None:
        words: list[Any] = list(arguments)
        for index in self._pointer_indices:
            words[index] = 0 if words[index] is None else words[index].data_ptr()
        arguments_bytes = self._arguments.pack(*words)
        run_parts(self.get_entry_point((dtype, vector_sizes)), part_count, arguments_bytes)
