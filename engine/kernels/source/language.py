"""What the kernels add to Numba: a vector type, and a way to declare an LLVM instruction."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import binding, ir
from numba.core import datamodel, imputils, types
from numba.core.typing import templates

from sessionstore.engine.kernels.layout import LANES

Function = TypeVar("Function", bound=Callable[..., Any])
Vector: TypeAlias = Any
"""LANES float32 values, in compiled code."""
Value: TypeAlias = Any
"""An LLVM value, while code is generated."""
Builder: TypeAlias = Any

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

# How values are stored, by NumPy's character for the type.
FLOAT32, FLOAT16, BFLOAT16 = ord("f"), ord("e"), ord("H")
KINDS = (FLOAT32, FLOAT16, BFLOAT16)
CODES = ord("b")

INT, REAL, NOTHING = types.int64, types.float64, types.none

ONLY_ONCE = 4
"""As the level of a prefetch: the line is not kept once it has been read."""

OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True}


class _VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR = _VectorType("vector")
datamodel.register_default(_VectorType)(
    lambda manager, kind: datamodel.models.PrimitiveModel(manager, kind, FLOATS)
)


def compiled(function: Function) -> Function:
    return cast(Function, numba.njit(no_cfunc_wrapper=True, **OPTIONS)(function))


def inlined(function: Function) -> Function:
    return cast(Function, numba.njit(no_cfunc_wrapper=True, forceinline=True, **OPTIONS)(function))


def instruction(result: Any, *parameters: Any, name: Any = None) -> Callable[[Callable[..., Value]], Any]:
    """Turn `emit(builder, *values)` into something that kernels call, or into the operator `name`."""

    def declare(emit: Callable[..., Value]) -> Any:
        def lower(context: Any, builder: Builder, _: Any, values: list[Value]) -> Value:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is NOTHING else value

        key = name or emit
        typing = {"key": key, "cases": [result(*parameters)]}
        templates.infer_global(
            key, types.Function(type(emit.__name__, (templates.ConcreteTemplate,), typing))
        )
        imputils.lower_builtin(key, *parameters)(lower)
        return key

    return declare


def call(builder: Builder, name: str, result: Any, *values: Value) -> Value:
    """An LLVM intrinsic, or a function of the C library."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), values)


def linked(name: str, parameters: int, result: Any = NOTHING) -> Any:
    """A function of whole numbers that is generated for each target, and linked in after Numba has done its part."""
    # Numba links what it compiles, and insists on an address. That copy is never run.
    binding.add_symbol(name, 1)

    def emit(builder: Builder, *values: Value) -> Value:
        return call(builder, name, ir.VoidType() if result is NOTHING else I64, *values)

    return instruction(result, *[INT] * parameters)(emit)


def define_linked(module: ir.Module, name: str, parameters: int, result: Any = None) -> Builder:
    function = ir.Function(module, ir.FunctionType(result or ir.VoidType(), [I64] * parameters), name)
    return ir.IRBuilder(function.append_basic_block())


def pointer(builder: Builder, address: Value, kind: Any, offset: Value | int = 0) -> Value:
    byte = builder.gep(
        builder.inttoptr(address, I8.as_pointer()), [I64(offset) if isinstance(offset, int) else offset]
    )
    return builder.bitcast(byte, kind.as_pointer())


def prefetch(builder: Builder, address: Value, offset: Value | int, level: int = 2) -> None:
    """Into the cache of that level. Any address is harmless."""
    call(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        pointer(builder, address, I8, offset),
        I32(0),
        I32(4 - level),
        I32(1),
    )


def shuffle(builder: Builder, first: Value, second: Value, lanes: list[int]) -> Value:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def broadcast(builder: Builder, scalar: Value, lanes: int = LANES) -> Value:
    one = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, one, one, [0] * lanes)


def read(builder: Builder, kind: Any, address: Value, offset: Value | int = 0) -> Value:
    return builder.load(pointer(builder, address, kind, offset), align=1)


def write(builder: Builder, value: Value, address: Value, offset: Value | int = 0) -> None:
    builder.store(value, pointer(builder, address, value.type, offset), align=1)


def filled(vector: Any, number: float) -> Value:
    return vector([number] * vector.count)


def widened(builder: Builder, kind: int, address: Value, offset: Value | int, count: int) -> Value:
    """Load `count` stored values as float32, which is exact."""
    floats, words = ir.VectorType(F32, count), ir.VectorType(I32, count)
    stored = ir.VectorType({FLOAT32: F32, FLOAT16: ir.HalfType(), BFLOAT16: I16}[kind], count)
    values = read(builder, stored, address, offset)
    if kind == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(values, words), filled(words, 16)), floats)
    return builder.fpext(values, floats) if kind == FLOAT16 else values


def for_each_case(builder: Builder, selector: Value, cases: Any, emit: Callable[[int], object]) -> None:
    """Generate code for each case, and choose among them at run time."""
    after = builder.append_basic_block()
    switch = builder.switch(selector, after)
    for case in cases:
        block = builder.append_basic_block()
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        emit(case)
        builder.branch(after)
    builder.position_at_end(after)
