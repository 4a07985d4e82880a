"""Decoding on every core: a pool of threads, each of which hands long jobs to a process of its own.

Threads alone stop scaling at a few cores, because of the interpreter lock. The processes are fresh
interpreters that import neither JAX nor the user's script, and they end when this one does.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import numpy as np
from PIL import ImageFile

from jaxconv import resources
from jaxconv.data.images import Images, Subset
from jaxconv.errors import UserError, first_few
from jaxconv.files import cache_folder

T = TypeVar("T")
U = TypeVar("U")

LONG_JOB = 512  # images; fewer do not repay starting the processes
MOST_IMAGES = 32  # in one task
_BYTES_PER_WORKER = 500 * 10**6  # it needs a fifth of that for photos of ordinary size
# A scheduler signals every process of a job, and the run needs its workers until it has saved.
_PROGRAM = """
import signal, sys, warnings
warnings.filterwarnings("ignore", module="PIL")
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
from jaxconv.data.workers import serve
serve(int(sys.argv[1]))
"""
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Freed pictures stay mapped, or the next would have to fault its pages in.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}
_own = threading.local()
is_worker = False


@cache
def count() -> int:
    """One for each core, unless JAXCONV_WORKERS says otherwise. With 0 they are only threads."""
    if not (given := os.environ.get("JAXCONV_WORKERS") or "0").isdecimal():
        raise UserError(f"JAXCONV_WORKERS must be a number, not {given!r}")
    return int(given) or max(
        min(resources.cores(), resources.free_memory() // _BYTES_PER_WORKER), 1
    )


@cache
def pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count(), "jaxconv-decode")


if hasattr(os, "register_at_fork"):  # a forked child has none of the threads
    os.register_at_fork(after_in_child=pool.cache_clear)


def in_parallel(
    function: Callable[[T], U],
    items: Iterable[T],
    threads: ThreadPoolExecutor | None = None,
    ahead: int = 0,
) -> Iterator[U]:
    """`map(function, items)`, at most `ahead` items before their use. By default on the `pool`."""
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append((threads or pool()).submit(function, item))
            if len(pending) > (ahead or 4 * count()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def tasks(indices: np.ndarray) -> list[np.ndarray]:
    """Parts that are small enough to keep every worker busy."""
    size = min(max(-(-len(indices) // count()), 1), MOST_IMAGES)
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def apply(function: Callable[..., U], images: Images, indices: np.ndarray, *arguments: Any) -> U:
    """`function(those images, *arguments)`, for a thread of the pool."""
    has_processes = os.name == "posix" and os.environ.get("JAXCONV_WORKERS") != "0"
    if (
        not has_processes
        or len(images) < LONG_JOB
        or (portable := images.portable(indices)) is None
    ):
        return function(Subset(images, indices), *arguments)
    for _ in range(2):  # one that was killed from outside is replaced
        _own.worker = getattr(_own, "worker", None) or _Worker()
        try:
            failure, result = _own.worker.call(function, portable, *arguments)
        except (EOFError, ConnectionError):
            status, _own.worker = _own.worker.process.wait(), None
            continue
        if failure:
            raise failure
        return result  # type: ignore[no-any-return]
    names = first_few([images.name(index) for index in indices.tolist()], MOST_IMAGES)
    raise OSError(f"a decoding process ended twice with status {status} on one of {names}")


class _Worker:
    def __init__(self) -> None:
        self.channel, far_end = socket.socketpair()
        self.channel.setblocking(True)  # whatever default timeout the program has set
        kernels = {"NUMBA_CACHE_DIR": str(cache_folder().absolute() / "kernels")}
        with far_end:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    _PROGRAM,
                    str(far_end.fileno()),
                    *map(os.path.abspath, sys.path),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=kernels | os.environ | _ENVIRONMENT,
                pass_fds=[far_end.fileno()],
                start_new_session=True,  # out of the reach of Ctrl-C
            )
        weakref.finalize(self, _stop, self.process, self.channel)

    def call(self, *task: Any) -> Any:
        _send(self.channel, (os.getcwd(), ImageFile.LOAD_TRUNCATED_IMAGES, *task))  # noqa: PTH109
        return _receive(self.channel)


def _stop(process: subprocess.Popen, channel: socket.socket) -> None:
    channel.close()
    with process:
        process.kill()  # nothing happens in a forked child, whose own child it is not


def serve(descriptor: int) -> None:
    """A worker's whole life."""
    global is_worker
    is_worker, channel = True, socket.socket(fileno=descriptor)

    def end_with_parent() -> None:
        os.read(0, 1)  # nothing is ever written, but the pipe closes however the parent ends
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            folder, ImageFile.LOAD_TRUNCATED_IMAGES, function, *arguments = _receive(channel)
            try:
                os.chdir(folder)
                reply: tuple = None, function(*arguments)
            except Exception as failure:
                reply = failure, None
            _send(channel, reply)


def _send(channel: socket.socket, value: object) -> None:
    """Arrays travel beside the pickle, so that they are copied without the interpreter lock."""
    arrays: list[pickle.PickleBuffer] = []
    body = pickle.dumps(value, 5, buffer_callback=arrays.append)
    header = pickle.dumps((body, [array.raw().nbytes for array in arrays]))
    channel.sendall(len(header).to_bytes(8) + header)
    for array in arrays:
        channel.sendall(array.raw())


def _receive(channel: socket.socket) -> Any:
    def read(size: int) -> memoryview:
        left = buffer = np.empty(size, np.uint8).data
        while left:
            if not (received := channel.recv_into(left, 0, socket.MSG_WAITALL)):
                raise EOFError
            left = left[received:]
        return buffer

    body, sizes = pickle.loads(read(int.from_bytes(read(8))))
    return pickle.loads(body, buffers=[read(size) for size in sizes])
