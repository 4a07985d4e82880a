"""A function as a command: flags from its signature, and short messages for what goes wrong."""

import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxconv.cli.process import tune_process
from jaxconv.console import COMPILER_THREADS, printable
from jaxconv.errors import UserError


def run_command(
    command: Callable[..., object],
    args: Sequence[str] | None = None,
    prog: str | None = None,
    skip: int = 0,
    recipe: Mapping[str, Any] | None = None,
) -> None:
    """Without `args` it is the process's own command line. The first `skip` named the command.

    `recipe` has the defaults that the command gives to training settings, for its help to show.
    """
    try:
        _run(command, list(sys.argv[1:] if args is None else args)[skip:], prog, recipe or {})
    except SystemExit as stop:
        # The compiler cannot be interrupted, and an orderly exit would wait a minute for it.
        if args is None and any(x.name.startswith(COMPILER_THREADS) for x in threading.enumerate()):
            sys.stdout.flush()
            os._exit(int(stop.code or 0))
        raise


def _run(
    command: Callable[..., object], args: list[str], prog: str | None, recipe: Mapping[str, Any]
) -> None:
    from jaxconv.cli import flags

    try:
        if {"-h", "--help", "--help-all"} & set(args):
            shown = flags.for_help(command, recipe, is_short="--help-all" not in args)
            flags.print_help(shown, prog)
        else:
            tune_process()
            flags.parse_and_call(command, args, prog)
    except UserError as error:
        _fail(f"error: {error}", 2)
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (NotADirectoryError, FileExistsError, PermissionError) as error:
        _fail(f"error: {error.filename}: {error.strerror}: give a folder that you may write to", 2)
    except OSError as error:
        _fail(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}", 1
        )
    except Exception as error:
        if not _has_peers():
            raise
        _fail(f"error: {error}\nIf another process has died, the same command resumes the run", 1)
    except KeyboardInterrupt as interrupt:
        is_agreed = hasattr(interrupt, "status")  # all processes have stopped at one step
        _fail(str(interrupt) or "Stopped.", getattr(interrupt, "status", 130), is_agreed)


def _fail(message: str, status: int, is_agreed: bool = False) -> None:
    print(printable(message), file=sys.stderr, flush=True)
    if not is_agreed and _has_peers():
        os._exit(status)  # an orderly exit would wait for processes that are waiting for this one
    sys.exit(status)


def _has_peers() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
