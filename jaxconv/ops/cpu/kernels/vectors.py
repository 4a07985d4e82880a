"""What the kernels are written in: Numba, with pointers to floats and vectors of them.

`pointer + n` is n floats further, and `pointer[n]` reads one. Vectors have the arithmetic and
comparisons of arrays. With NUMBA_BOUNDSCHECK=1 every access is checked against its array.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, get_type_hints

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from jaxconv.ops.cpu.target import LANES

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


class _Primitive(types.Type):
    """A Numba type that is one of LLVM's."""

    def __init__(self, in_llvm: ir.Type) -> None:
        super().__init__(str(in_llvm))
        self.in_llvm = in_llvm


@register_model(_Primitive)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Primitive) -> None:
        super().__init__(manager, kind, kind.in_llvm)


POINTER = _Primitive(ir.LiteralStructType([INT64] * 3))  # an array's address, an index, its size
VECTOR = _Primitive(ir.VectorType(FLOAT, LANES))
Pointer: TypeAlias = Annotated[Any, POINTER]
Vector: TypeAlias = Annotated[Any, VECTOR]


def compiled(function: Callable, inline: bool = False) -> Any:
    """Compile now, for the annotated types. Only other compiled functions can call the result."""
    hints = get_type_hints(function, include_extras=True)
    signature = tuple(numba_type(hint) for name, hint in hints.items() if name != "return")
    bare = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(signature, error_model="numpy", forceinline=inline, **bare)(function)


def inlined(function: Callable) -> Any:
    return compiled(function, inline=True)


def numba_type(hint: Any) -> types.Type:
    if hasattr(hint, "_fields"):
        fields = get_type_hints(hint, include_extras=True).values()
        return types.BaseTuple.from_types([*map(numba_type, fields)], hint)
    return {int: types.int64, bool: types.boolean}.get(hint) or hint.__metadata__[0]


def call_intrinsic(builder: Any, name: str, result: ir.Type, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [x.type for x in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def splat(builder: Any, scalar: Any, width: int) -> Any:
    kind = ir.VectorType(scalar.type, width)
    first = builder.insert_element(kind(ir.Undefined), scalar, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, width)(None))


def moved(builder: Any, pointer: Any, floats: Any) -> Any:
    # Every kernel moves pointers. Most loops are short, and unrolled they only start more slowly.
    builder.function.attributes.add("optsize")
    return builder.insert_value(pointer, builder.add(builder.extract_value(pointer, 1), floats), 1)


def address(context: Any, builder: Any, pointer: Any, kind: ir.Type, count: Any = None) -> Any:
    """Of a float or a vector, of which the first `count` floats will be touched."""
    start, index, size = (builder.extract_value(pointer, i) for i in range(3))
    if context.enable_boundscheck:
        last = builder.add(index, builder.sub(count or INT64(getattr(kind, "count", 1)), INT64(1)))
        cgutils.do_boundscheck(context, builder, index, size)
        cgutils.do_boundscheck(context, builder, last, size)
    first = builder.gep(builder.inttoptr(start, FLOAT.as_pointer()), [index])
    return builder.bitcast(first, kind.as_pointer())


@type_callable(operator.getitem)
def _type_item(_: Any) -> Callable:
    return lambda pointer, index: types.float32 if pointer == POINTER else None


@lower_builtin(operator.getitem, _Primitive, types.Integer)
def _item(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
    return builder.load(address(context, builder, moved(builder, *arguments), FLOAT))


def _define(*functions: Callable, emit: Callable, compares: bool = False) -> None:
    """For two vectors, a vector and a number, or a pointer and an offset."""

    def result(a: Any, b: Any) -> Any:
        kind = next((x for x in (a, b) if isinstance(x, _Primitive)), None)
        return _Primitive(ir.VectorType(ir.IntType(1), LANES)) if kind and compares else kind

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if signature.args[0] == POINTER:
            return moved(builder, *arguments)
        width, operands = signature.return_type.in_llvm.count, []
        for kind, x in zip(signature.args, arguments, strict=True):
            is_number = not isinstance(kind, _Primitive)
            number = is_number and context.cast(builder, x, kind, types.float32)
            operands.append(splat(builder, number, width) if is_number else x)
        return emit(builder, *operands)

    for function in functions:
        type_callable(function)(lambda _: result)
        for pair in (
            (_Primitive, _Primitive),
            (_Primitive, types.Number),
            (types.Number, _Primitive),
        ):
            lower_builtin(function, *pair)(lower)


FUSED = ("contract",)  # a product and a sum may become one instruction
_define(operator.add, operator.iadd, emit=lambda to, a, b: to.fadd(a, b, flags=FUSED))
_define(operator.sub, emit=lambda to, a, b: to.fsub(a, b, flags=FUSED))
_define(operator.mul, emit=lambda to, a, b: to.fmul(a, b, flags=FUSED))
_define(operator.truediv, emit=lambda to, a, b: to.fdiv(a, b))
_define(operator.or_, emit=lambda to, a, b: to.or_(a, b))
_define(operator.gt, emit=lambda to, a, b: to.fcmp_ordered(">", a, b), compares=True)
_define(operator.eq, emit=lambda to, a, b: to.fcmp_ordered("==", a, b), compares=True)
_define(operator.ne, emit=lambda to, a, b: to.fcmp_unordered("!=", a, b), compares=True)


def vector_functions(width: int) -> tuple[Any, Any]:
    """`load(pointer)` and `full(number)`. LLVM keeps a wide vector in several registers."""
    kind = _Primitive(ir.VectorType(FLOAT, width))

    @intrinsic
    def load(_: Any, pointer: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            return builder.load(address(context, builder, arguments[0], kind.in_llvm), align=4)

        return kind(POINTER), emit

    @intrinsic
    def full(_: Any, number: Any) -> Any:
        return kind(types.float32), lambda _, builder, __, x: splat(builder, x[0], width)

    return load, full


load, full = vector_functions(LANES)


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(arguments[1], address(context, builder, arguments[0], vector.in_llvm), 4)

    return types.void(POINTER, vector), emit


def _masked(context: Any, builder: Any, pointer: Any, count: Any) -> tuple[Any, Any, Any]:
    """The address, alignment and mask with which LLVM touches only the first `count` lanes."""
    lanes = ir.VectorType(INT32, LANES)(list(range(LANES)))
    mask = builder.icmp_signed("<", lanes, splat(builder, builder.trunc(count, INT32), LANES))
    return address(context, builder, pointer, VECTOR.in_llvm, count), INT32(4), mask


@intrinsic
def load_first(_: Any, pointer: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        name, kind = f"llvm.masked.load.v{LANES}f32.p0", VECTOR.in_llvm
        return call_intrinsic(
            builder, name, kind, *_masked(context, builder, *arguments), kind(None)
        )

    return VECTOR(POINTER, types.int64), emit


@intrinsic
def store_first(_: Any, pointer: Any, count: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        name, where = f"llvm.masked.store.v{LANES}f32.p0", _masked(context, builder, *arguments[:2])
        call_intrinsic(builder, name, ir.VoidType(), arguments[2], *where)

    return types.void(POINTER, types.int64, VECTOR), emit


@intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    return VECTOR(mask, VECTOR, VECTOR), lambda _, builder, __, x: builder.select(*x)


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    name, kind = f"llvm.sqrt.v{LANES}f32", VECTOR.in_llvm
    return VECTOR(VECTOR), lambda _, builder, __, x: call_intrinsic(builder, name, kind, *x)


@intrinsic
def opaque(_: Any, number: Any) -> Any:
    """The number. LLVM cannot see through this, so keeps it in a register of its own."""
    identity = ir.FunctionType(INT64, [INT64])
    return types.int64(types.int64), lambda _, to, __, x: to.asm(identity, "", "=r,0", x, False)


@intrinsic
def sum_of_lanes(_: Any, vector: Any) -> Any:
    """In every lane."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        (total,) = arguments
        for bit in range(LANES.bit_length() - 1):
            partners = ir.VectorType(INT32, LANES)([lane ^ 1 << bit for lane in range(LANES)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, partners))
        return total

    return VECTOR(VECTOR), emit
