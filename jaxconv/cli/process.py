"""Process-wide settings that a command may make and a library may not."""

import atexit
import gc
import logging
import os
import sys
import warnings
from contextlib import suppress
from typing import Any

from jaxconv.console import note
from jaxconv.files import cache_folder


def tune_process() -> None:
    """Keep compiled programs between runs and messages short, and speed up CPU steps.

    Call it before JAX opens its devices. The commands do.
    """
    # Importing and tracing make many objects and little garbage, and at the end none need be found.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    with suppress(ImportError, ValueError, OSError):  # a data set may have thousands of shards
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    import absl.logging  # noqa: F401 (it must make its own logger)
    import jax

    from jaxconv.ops.cpu import calls

    for name in ("absl", "asyncio"):  # orbax logs a traceback for each error that it also raises
        logging.getLogger(name).setLevel(logging.CRITICAL)
    own = logging.getLogger("jaxconv")  # the core does not print
    own.handlers, own.propagate = [_Notes()], False
    own.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", module="PIL")  # of damaged metadata, which is not used
    sys.unraisablehook = _without_late_callbacks
    folder = cache_folder() / "compiled"
    existing = next(path for path in folder.absolute().parents if path.exists())
    if not jax.config.values["jax_compilation_cache_dir"] and os.access(existing, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    # A CPU device then frees its temporaries before it takes the next. Several still overlap.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    calls.huge_page_reach = 4


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def _without_late_callbacks(failure: Any) -> None:
    """After a failed save, tensorstore prints a traceback for each write that was under way."""
    if str(failure.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(failure)
