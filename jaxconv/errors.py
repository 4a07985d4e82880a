"""The one error that means "your input is wrong", as opposed to a fault of the library."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any


class UserError(ValueError):
    """Names a cause and a cure. Commands print it without a traceback and exit with status 2."""


@contextmanager
def reading(source: object, kind: str) -> Iterator[None]:
    """Blame `source` for whatever goes wrong: parsers raise every kind of error on bad bytes."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if os.strerror(errno.EMFILE) in str(error):  # no fault of this file, so it is not skipped
            raise OSError(errno.EMFILE, "Too many open files: raise `ulimit -n`") from error
        if "previous exception" in str(error) and error.__cause__:  # as rasterio words it
            raise UserError(f"{source}: cannot be read as {kind} ({error.__cause__})") from error
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise UserError(f"{source}: cannot be read as {kind} ({cause})") from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


def first_few(items: Sequence[object], limit: int = 5) -> str:
    """The first few items, for a message."""
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + more


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_positive(**flags: float | None) -> None:
    for name, value in flags.items():
        if value is not None and not value > 0:
            raise UserError(f"{flag(name)} must be above 0, not {value}")


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise UserError(f"--threshold is a probability from 0 to 1, such as 0.9, not {threshold:g}")


def needs_extra(package: str, purpose: str, extra: str = "all") -> Any:
    try:
        return import_module(package)
    except ImportError:
        cure = f"pip install {package}, or install jaxconv with its `{extra}` extra"
        raise UserError(f"{purpose} needs {package}: {cure}") from None


def nearest(value: int, unit: int) -> str:
    """The multiples of `unit` either side of `value`, for a message."""
    return " or ".join(str(x) for x in (value - value % unit, value + -value % unit) if x)


def check_divides(batch_size: int, shards: int, parts: int = 1) -> None:
    if batch_size % (shards * parts):
        each = f", each in {parts} parts" if parts > 1 else ""
        among = f"{shards} data shards{each}" if shards > 1 else f"{parts} parts"
        raise UserError(
            f"a batch of {batch_size} does not divide into {among}: "
            f"use {nearest(batch_size, shards * parts)} as --batch-size"
        )
