"""Compiling a kernel once, keeping its machine code, and registering it with XLA.

Numba's own cache is not used: importing Numba takes longer than a prediction, and that cache does
not notice a change in another file.
"""

import ctypes
import hashlib
import logging
import os
import threading
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import jax
from filelock import FileLock
from llvmlite import binding as llvm

from jaxconv.files import cache_folder, replacing
from jaxconv.ops.cpu import target

HANDLER, SHELF, SHELF_PLACES = "jaxconv_handler", "jaxconv_shelf", 512
FFI_HEADER = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
_DIGEST_BYTES = 32
_registered: set[str] = set()
_lock = threading.Lock()
# The kernels keep their scratch memory here. It is never freed, since they may outlive Python.
_calloc = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)(
    ("calloc", ctypes.CDLL(None))
)
llvm.add_symbol(SHELF, _calloc(SHELF_PLACES, 8))


def register(kernel: str) -> None:
    """`kernel` is jaxconv.MODULE.FUNCTION, for a function in `kernels`."""
    with _lock:
        if kernel in _registered:
            return
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(_machine_code(kernel)))
        engine.finalize_object()
        handler = ctypes.c_void_p(engine.get_function_address(HANDLER))
        jax.ffi.register_ffi_target(kernel, jax.ffi.pycapsule(handler), platform="cpu")
        engine.detach()  # a helper thread may still be in its code when Python exits
        _registered.add(kernel)


def _machine_code(kernel: str) -> bytes:
    """A stored copy begins with its digest, since damaged code would crash the process."""
    with suppress(OSError, RuntimeError):  # not stored, or no home folder
        stored = _path(kernel).read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    _say(logging.INFO, "Compiling the CPU kernels, once for this machine")
    code = _compiled(kernel)
    try:
        path = _path(kernel)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name("lock")), replacing(path) as partial:
            partial.write_bytes(hashlib.sha256(code).digest() + code)
    except (OSError, RuntimeError):
        _say(
            logging.WARNING,
            "The CPU kernels cannot be kept: set JAXCONV_CACHE to a folder that you may write to",
        )
    return code


@cache
def _say(level: int, message: str) -> None:
    """Once."""
    logging.getLogger("jaxconv").log(level, message)


def _path(kernel: str) -> Path:
    return cache_folder() / "kernels" / _fingerprint() / kernel


def _compiled(kernel: str) -> bytes:
    from jaxconv.ops.cpu.kernels import handler

    _, module, name = kernel.split(".")
    function = getattr(import_module(f"{__package__}.kernels.{module}"), name)
    return bytes(target.machine().emit_object(handler.module_of(function)))


@cache
def _fingerprint() -> str:
    """Of all that the machine code depends on."""
    here = Path(__file__).parent
    files = [*sorted(here.glob("kernels/*.py")), FFI_HEADER]
    files += [here / name for name in ("library.py", "plans.py", "target.py")]
    options = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    facts = [
        version("numba"),
        llvm.llvm_version_info,
        llvm.get_process_triple(),
        target.NAME,
        target.FEATURES,
    ]
    text = repr([facts, target.LANES, target.REGISTERS, options]).encode()
    return hashlib.sha256(text + b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
