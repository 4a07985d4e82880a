"""From a command's signature to its flags: how switches are written, and what help shows."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, field, fields, is_dataclass, make_dataclass
from types import FunctionType
from typing import Annotated, Any

import tyro

from jaxconv.errors import flag

_STYLE = (
    tyro.conf.OmitArgPrefixes,
    tyro.conf.FlagConversionOff,
    tyro.conf.DisallowNone,
    tyro.conf.PositionalMetavarFromFieldName,
)


def parse_and_call(command: Callable[..., object], args: list[str], prog: str | None) -> None:
    tyro.cli(command, prog=prog, args=_with_switch_values(command, args), config=_STYLE)


def print_help(command: Callable[..., object], prog: str | None) -> None:
    """A docstring's examples come last, as they are written. tyro would leave them out."""
    try:
        tyro.cli(command, prog=prog, args=["--help"], config=_STYLE)
    finally:
        if examples := examples_of(command):
            print("\nExamples:", *examples, sep="\n  ")


def examples_of(command: Callable[..., object]) -> list[str]:
    return [
        line.strip()
        for line in (command.__doc__ or "").partition("Examples:")[2].strip().splitlines()
    ]


def _with_switch_values(command: Callable[..., object], args: list[str]) -> list[str]:
    """A switch is written `--mirror`, `--mirror True` or `--mirror False`. tyro wants the value."""
    switches, result = set(map(flag, _switches(command))), list[str]()
    for before, word, after in zip(["", *args], args, [*args[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if before.replace("_", "-") in switches and _is_truth(word):
            word = word.capitalize()
        elif name.replace("_", "-") in switches and (equals or not _is_truth(after)):
            word = f"{name}={value.capitalize() if equals else True}"
        result.append(word)
    return result


def for_help(original: Any, recipe: Mapping[str, Any], is_short: bool) -> Callable[..., object]:
    """A copy whose flags show their real defaults, where tyro would show None.

    A dataclass of settings keeps the everyday ones in its first base class.
    """
    command = FunctionType(original.__code__, original.__globals__, argdefs=original.__defaults__)
    for name, parameter in inspect.signature(original).parameters.items():
        kind = parameter.annotation
        if isinstance(kind, type) and is_dataclass(kind):
            shown = kind.__mro__[1] if is_short and is_dataclass(kind.__mro__[1]) else kind
            hinted = [
                (x.name, _hinted(x.type, _default_of(x, recipe)), field(default=x.default))
                for x in fields(shown)
            ]
            namespace = {"__doc__": shown.__doc__.partition("\n")[0]}  # type: ignore[union-attr]
            kind = make_dataclass(
                kind.__name__, hinted, bases=(shown,), namespace=namespace, frozen=True
            )
        elif parameter.default in (None, ()):
            kind = _hinted(kind, "")
        command.__annotations__[name] = kind
    return command


def _switches(command: Callable[..., object]) -> Iterator[str]:
    for name, parameter in inspect.signature(command).parameters.items():
        kind = parameter.annotation
        kinds = {x.name: x.type for x in fields(kind)} if is_dataclass(kind) else {name: kind}
        yield from (name for name, kind in kinds.items() if kind in (bool, bool | None))


def _is_truth(word: str) -> bool:
    return word.capitalize() in ("True", "False")


def _default_of(setting: Field, recipe: Mapping[str, Any]) -> str:
    default = recipe.get(
        setting.name, setting.metadata.get("rule") or setting.metadata.get("default")
    )
    if isinstance(default, tuple):
        return ("x" if setting.name in ("image_size", "resize") else " ").join(map(str, default))
    return "" if default is None else str(default)


def _hinted(kind: Any, default: str) -> Any:
    return Annotated[kind, tyro.conf.arg(help_behavior_hint=default and f"(default: {default})")]
