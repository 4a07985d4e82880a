"""The C function through which XLA calls a kernel, and which shares its tasks among XLA's threads.

The structures are those of xla/ffi/api/c_api.h, read as arrays of 64-bit words.
"""

import inspect
import re
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxconv.ops.cpu.kernels.memory import ask_for_huge_pages, borrow, give_back
from jaxconv.ops.cpu.kernels.vectors import INT64, POINTER, compiled
from jaxconv.ops.cpu.kernels.words import (
    WORD,
    add_to_word,
    address_of,
    call,
    calloc,
    free,
    on_stack,
    sched_yield,
    swap_word,
    word,
)
from jaxconv.ops.cpu.library import FFI_HEADER, HANDLER

MAJOR, MINOR = map(int, re.findall(r"define XLA_FFI_API_M\w+OR (\d+)", FFI_HEADER.read_text()))
EXTENSION, API, CONTEXT, INPUT_COUNT, INPUTS = 1, 2, 3, 7, 9  # of XLA_FFI_CallFrame
OUTPUT_COUNT, OUTPUTS, ATTRIBUTES = 12, 14, 20
METADATA, VERSION = 3, 3  # of XLA_FFI_Metadata_Extension, and of XLA_FFI_Metadata
CREATE_ERROR, SCHEDULE, COUNT_THREADS = 6, 17, 18  # of XLA_FFI_Api
DATA, RANK, DIMENSIONS = 3, 4, 5  # of XLA_FFI_Buffer
VALUES = 2  # of XLA_FFI_Array
MOST_THREADS, HUGE_PAGE_REACH, WORK = range(3)  # of the attribute `work`, as `launch` makes it
INTERNAL_ERROR = 13
FAILURE = "a CPU kernel of jaxconv ran out of memory, or failed its bounds check"

# A job is one call. It is on the heap, and the last of its `USERS` frees it.
FRAME, TASKS, SCRATCH, WORKERS, STARTED, DONE, USERS, FAILED = range(8)
COUNTERS, APART = 16, 16  # each worker's count of tasks taken, on a cache line of its own

failure_text = address_of(lambda context, module: context.insert_const_string(module, FAILURE))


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
        for place, (name, first) in enumerate([("plan", 0), ("work", WORK)]):  # sorted by name
            values = _call(context, builder, attribute, frame, INT64(place))[1]
            values = builder.add(values, INT64(8 * first))
            kind = context.get_value_type(kinds[name]).as_pointer()
            given.append(builder.load(builder.inttoptr(values, kind)))
        return _call(context, builder, kernel, *given)[0].is_error

    signature = types.boolean(WORD, WORD, WORD, types.UniTuple(WORD, 3))
    return intrinsic(lambda _, frame, task, previous, scratch: (signature, emit))


def _as_c_function(function: Any, name: str) -> Any:
    """Gives the address of a C function of this name, which calls `function`."""

    def wrapper(context: Any, module: ir.Module) -> ir.Function:
        outer = ir.Function(module, ir.FunctionType(INT64, [INT64]), name)
        builder = ir.IRBuilder(outer.append_basic_block())
        builder.ret(_call(context, builder, function, *outer.args)[1])
        return outer

    return address_of(wrapper)


@compiled
def begin(frame: int) -> int:
    """The job of this call, or 0 if there is no memory for it."""
    inputs, work, threads = word(frame, INPUT_COUNT), attribute(frame, 1), on_stack((1,))
    for place in range(inputs, inputs + word(frame, OUTPUT_COUNT)):
        start, _, floats = unpack(frame, place)
        ask_for_huge_pages(start, 4 * floats, word(work, HUGE_PAGE_REACH))
    # XLA's arguments begin with their size and an extension.
    call(word(word(frame, API), COUNT_THREADS), on_stack((32, 0, word(frame, CONTEXT), threads)))
    tasks, scratch, most = word(work, WORK), word(work, WORK + 1), word(work, MOST_THREADS)
    workers = max(min(word(threads, 0), most, tasks), 1)
    job = calloc(COUNTERS + APART * workers, 8)
    if not job:
        return 0
    for field, value in enumerate((frame, tasks, scratch, workers)):
        swap_word(job, field, value)
    swap_word(job, USERS, workers + 1)
    return job


@compiled
def leave(job: int) -> None:
    if add_to_word(job, USERS, -1) == 1:
        free(job)


@compiled
def failure(frame: int) -> int:
    details = on_stack((28, 0, failure_text(), INTERNAL_ERROR))
    return call(word(word(frame, API), CREATE_ERROR), details)


@compiled
def finish(job: int) -> int:
    """Gives an error or 0. It waits only for tasks that are running, so it cannot deadlock."""
    while word(job, DONE) < word(job, TASKS):
        sched_yield()
    frame, failed = word(job, FRAME), word(job, FAILED)
    leave(job)
    return failure(frame) if failed else 0


def module_of(kernel: Any) -> llvm.ModuleRef:
    """A kernel and its handler. It needs nothing from outside but the C library and the shelf."""
    run = _runner(kernel)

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
                memory = memory or borrow(own, 4 * floats)
                if not memory or run(word(job, FRAME), task, previous, (memory, 0, floats)):
                    swap_word(job, FAILED, 1)
                previous, done = task if memory else -1, done + 1
        give_back(own, memory)
        add_to_word(job, DONE, done)
        leave(job)
        return 0

    helper = _as_c_function(take_tasks, "jaxconv_helper")

    @compiled
    def handle(frame: int) -> int:
        if word(frame, EXTENSION):  # XLA asks for the version when it registers a handler
            swap_word(word(word(frame, EXTENSION), METADATA), VERSION, MINOR << 32 | MAJOR)
            return 0
        job = begin(frame)
        if not job:
            return failure(frame)
        for _ in range(word(job, WORKERS) - 1):
            call(
                word(word(frame, API), SCHEDULE),
                on_stack((40, 0, word(frame, CONTEXT), helper(), job)),
            )
        take_tasks(job)
        return finish(job)

    handler = _as_c_function(handle, HANDLER)

    @compiled
    def export() -> int:
        return handler()

    parts = export, handle, take_tasks, unpack, attribute, kernel
    module, *others = (llvm.parse_assembly(x.inspect_llvm(*x.signatures)) for x in parts)
    for other in others:
        module.link_in(other)
    return module
