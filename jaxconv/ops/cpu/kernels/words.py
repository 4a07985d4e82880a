"""What C has and Numba lacks: words at addresses, atomic operations, and calls by address."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxconv.ops.cpu.kernels.vectors import INT64

WORD = types.int64

aligned_alloc = types.ExternalFunction("aligned_alloc", WORD(WORD, WORD))
calloc = types.ExternalFunction("calloc", WORD(WORD, WORD))
free = types.ExternalFunction("free", types.void(WORD))
madvise = types.ExternalFunction("madvise", types.int32(WORD, WORD, types.int32))
sched_yield = types.ExternalFunction("sched_yield", types.int32())


def _place(builder: Any, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, INT64.as_pointer()), [index])


@intrinsic
def word(_: Any, address: Any, index: Any) -> Any:
    return WORD(WORD, WORD), lambda _, to, __, x: to.load_atomic(_place(to, *x), "acquire", 8)


def _atomic(operation: str) -> Any:
    """`function(address, index, operand)`, which gives the word as it was."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        address, index, operand = arguments
        return builder.atomic_rmw(operation, _place(builder, address, index), operand, "acq_rel")

    return intrinsic(lambda _, address, index, operand: (WORD(WORD, WORD, WORD), emit))


add_to_word, swap_word = _atomic("add"), _atomic("xchg")


@intrinsic
def on_stack(_: Any, words: Any) -> Any:
    """The address of a copy of this tuple."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, *arguments), INT64)

    return WORD(types.UniTuple(WORD, len(words))), emit


@intrinsic
def call(_: Any, function: Any, argument: Any) -> Any:
    """A C function from a word to a word, by its address."""
    kind = ir.FunctionType(INT64, [INT64]).as_pointer()
    return WORD(WORD, WORD), lambda _, to, __, x: to.call(to.inttoptr(x[0], kind), x[1:])


def address_of(make: Any) -> Any:
    """A function that gives the address of the global that `make(context, module)` adds."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        return builder.ptrtoint(make(context, builder.module), INT64)

    return intrinsic(lambda _: (WORD(), emit))
