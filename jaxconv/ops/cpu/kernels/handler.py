"""The C function through which XLA calls a kernel, and which shares its tasks among XLA's threads.

The structures are those of xla/ffi/api/c_api.h, read as arrays of 64-bit words.
"""

import inspect
import mmap
import re
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxconv.ops.cpu.kernels.vectors import INT64, POINTER, compiled
from jaxconv.ops.cpu.library import FFI_HEADER, HANDLER

_MAJOR, _MINOR = map(int, re.findall(r"define XLA_FFI_API_M\w+OR (\d+)", FFI_HEADER.read_text()))
EXTENSION, API, CONTEXT, INPUT_COUNT, INPUTS = 1, 2, 3, 7, 9  # a call frame
OUTPUT_COUNT, OUTPUTS, ATTRIBUTES = 12, 14, 20
CREATE_ERROR, SCHEDULE, COUNT_THREADS = 6, 17, 18  # the API
DATA, RANK, DIMENSIONS = 3, 4, 5  # a buffer
VALUES = 2  # an array attribute
FRAME, TASKS, SCRATCH, WORKERS, STARTED, DONE, USERS, FAILED = range(8)  # a job
COUNTERS, APART = 16, 16  # and in it each worker's count of tasks, on a cache line of its own
ALIGNMENT, INTERNAL_ERROR = 64, 13
HUGE_PAGE, REACH, USE_HUGE_PAGES = 2 << 20, 4, getattr(mmap, "MADV_HUGEPAGE", 0)
FAILURE = "a CPU kernel of jaxconv ran out of memory, or failed its bounds check"


def _word_address(builder: Any, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, INT64.as_pointer()), [index])


@intrinsic
def word(_: Any, address: Any, index: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.load_atomic(_word_address(builder, *arguments), "acquire", 8)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def add_to_word(_: Any, address: Any, index: Any, amount: Any) -> Any:
    """Atomically. It gives the word as it was."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        target = _word_address(builder, *arguments[:2])
        return builder.atomic_rmw("add", target, arguments[2], "acq_rel")

    return types.int64(types.int64, types.int64, types.int64), emit


@intrinsic
def structure(_: Any, fields: Any) -> Any:
    """The address of these words on the stack, after the size and extension that XLA expects."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        words = [INT64(8 * (2 + len(fields))), INT64(0), *cgutils.unpack_tuple(builder, *arguments)]
        stored = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words))
        return builder.ptrtoint(stored, INT64)

    return types.int64(types.UniTuple(types.int64, len(fields))), emit


@intrinsic
def call(_: Any, function: Any, argument: Any) -> Any:
    """A C function from a word to a word, by its address."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(INT64, [INT64]).as_pointer()
        return builder.call(builder.inttoptr(arguments[0], kind), arguments[1:])

    return types.int64(types.int64, types.int64), emit


@intrinsic
def failure_text(_: Any) -> Any:
    def emit(context: Any, builder: Any, *_: Any) -> Any:
        return builder.ptrtoint(context.insert_const_string(builder.module, FAILURE), INT64)

    return types.int64(), emit


malloc = types.ExternalFunction("malloc", types.int64(types.int64))
calloc = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
free = types.ExternalFunction("free", types.void(types.int64))
madvise = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))
sched_yield = types.ExternalFunction("sched_yield", types.int32())


@compiled
def unpack(frame: int, place: int) -> tuple[int, int, int]:
    """A pointer to one of the call's arrays, the inputs counted first."""
    inputs = word(frame, INPUT_COUNT)
    if place < inputs:
        buffer = word(word(frame, INPUTS), place)
    else:
        buffer = word(word(frame, OUTPUTS), place - inputs)
    size = 1
    for axis in range(word(buffer, RANK)):
        size *= word(word(buffer, DIMENSIONS), axis)
    return word(buffer, DATA), 0, size


@compiled
def ask_for_huge_pages(frame: int) -> None:
    """As NumPy does for its large arrays, since small pages fault 512 times as often.

    XLA maps a block for all its temporaries anew in each call. Its ends are unknown, so the advice
    reaches a few times an output's size to either side.
    """
    inputs = word(frame, INPUT_COUNT)
    for place in range(inputs, inputs + word(frame, OUTPUT_COUNT)):
        start, _, floats = unpack(frame, place)
        if 4 * floats >= HUGE_PAGE:
            madvise(
                max(start - REACH * 4 * floats, 0) & -HUGE_PAGE,
                (2 * REACH + 1) * 4 * floats,
                USE_HUGE_PAGES,
            )


@compiled
def attribute(frame: int, place: int) -> int:
    return word(word(word(frame, ATTRIBUTES), place), VALUES)


def _call(context: Any, builder: Any, function: Any, *arguments: Any) -> tuple[Any, Any]:
    """The status and result of a compiled function, which `module_of` links in."""
    (result,) = function.overloads.values()
    return context.call_internal_no_propagate(builder, result.fndesc, result.signature, arguments)  # type: ignore[no-any-return]


def _runner(kernel: Any) -> Any:
    """Calls `kernel` with a frame's arrays and its `plan` and `work`, and says if it failed."""
    kinds = dict(zip(inspect.signature(kernel.py_func).parameters, *kernel.signatures, strict=True))
    arrays = list(kinds.values()).count(POINTER) - 1

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        frame, task, previous, scratch = arguments
        pointers = [scratch]
        pointers += [_call(context, builder, unpack, frame, INT64(i))[1] for i in range(arrays)]
        words = (cgutils.unpack_tuple(builder, pointer) for pointer in pointers)
        given = [task, previous, *(cgutils.make_anonymous_struct(builder, x) for x in words)]
        for place, name in enumerate(["plan", "work"]):  # XLA sorts attributes by name
            values = _call(context, builder, attribute, frame, INT64(place))[1]
            kind = context.get_value_type(kinds[name]).as_pointer()
            given.append(builder.load(builder.inttoptr(values, kind)))
        return _call(context, builder, kernel, *given)[0].is_error

    signature = types.boolean(*[types.int64] * 3, types.UniTuple(types.int64, 3))
    return intrinsic(lambda _, frame, task, previous, scratch: (signature, emit))


def _c_address(function: Any, name: str) -> Any:
    """Gives the address of a C function of this name, which calls `function`."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        wrapper = ir.Function(builder.module, ir.FunctionType(INT64, [INT64]), name)
        inside = ir.IRBuilder(wrapper.append_basic_block())
        inside.ret(_call(context, inside, function, *wrapper.args)[1])
        return builder.ptrtoint(wrapper, INT64)

    return intrinsic(lambda _: (types.int64(), emit))


def module_of(kernel: Any) -> llvm.ModuleRef:
    """A kernel and its handler. It needs nothing from outside but the C library."""
    run = _runner(kernel)

    @compiled
    def leave(job: int) -> None:
        if add_to_word(job, USERS, -1) == 1:
            free(job)

    @compiled
    def take_tasks(job: int) -> int:
        """First its own run of tasks, whose data it may have in its cache, and then the others'.

        A helper that starts late finds none left, and so never reads a frame that is gone.
        """
        tasks, workers, floats = word(job, TASKS), word(job, WORKERS), word(job, SCRATCH)
        own, memory, previous, done = add_to_word(job, STARTED, 1), 0, -1, 0
        for turn in range(own, own + workers):
            owner = turn % workers
            while True:
                task = owner * tasks // workers + add_to_word(job, COUNTERS + APART * owner, 1)
                if task >= (owner + 1) * tasks // workers:
                    break
                memory = memory or malloc(4 * floats + ALIGNMENT)
                scratch = memory + -memory % ALIGNMENT, 0, floats
                if not memory or run(word(job, FRAME), task, previous, scratch):
                    add_to_word(job, FAILED, 1)
                previous, done = task if memory else -1, done + 1
        add_to_word(job, DONE, done)
        free(memory)
        leave(job)
        return 0

    helper = _c_address(take_tasks, "jaxconv_helper")

    @compiled
    def handle(frame: int) -> int:
        if word(frame, EXTENSION):  # XLA asks for the version when it registers
            metadata = word(word(frame, EXTENSION), 3)
            add_to_word(metadata, 3, (_MINOR << 32) + _MAJOR - word(metadata, 3))
            return 0
        ask_for_huge_pages(frame)
        api, context, work = word(frame, API), word(frame, CONTEXT), attribute(frame, 1)
        tasks, threads = word(work, 0), structure((1,))
        call(word(api, COUNT_THREADS), structure((context, threads + 16)))
        workers = max(min(word(threads, 2), word(work, 2), tasks), 1)
        job = calloc(COUNTERS + APART * workers, 8)
        for field, value in enumerate((frame, tasks, word(work, 1), workers)):
            add_to_word(job, field, value)
        add_to_word(job, USERS, workers + 1)
        for _ in range(workers - 1):
            call(word(api, SCHEDULE), structure((context, helper(), job)))
        take_tasks(job)
        while word(job, DONE) < tasks:  # only for tasks that are running, so it cannot deadlock
            sched_yield()
        failed = word(job, FAILED)
        leave(job)
        error = structure((failure_text(), INTERNAL_ERROR))
        return call(word(api, CREATE_ERROR), error) if failed else 0

    handler = _c_address(handle, HANDLER)

    @compiled
    def export() -> int:
        return handler()

    parts = export, handle, take_tasks, unpack, attribute, kernel
    module, *others = (llvm.parse_assembly(x.inspect_llvm(*x.signatures)) for x in parts)
    for other in others:
        module.link_in(other)
    return module
