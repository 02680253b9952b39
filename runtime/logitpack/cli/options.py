"""Gives commands the options of loading and of sampling as flags."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

from logitpack.errors import InputError
from logitpack.options import LOAD_OPTIONS, SAMPLING_OPTIONS

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub id, a folder or a GGUF file.")
]
LoadKeywords = dict[str, Any]  # These are the flags that were given, as keywords of `load`.
Command = Callable[..., None]
# This gives the type and the metavar of a flag, by the type of its option.
_SAMPLING_FLAGS = {int: (int, "N"), float: (float, "X"), dict: (str, "JSON")}


def load_flags(*, without: tuple[str, ...] = (), side: str = "") -> Callable[[Command], Command]:
    """Give a command `load`'s flags. It receives them as its `load_options` argument.

    With a `side` such as "other", they are --other-dtype and so on, received as `other_options`.
    """
    prefix = f"{side}_" if side else ""
    parameters = []
    for name, about in LOAD_OPTIONS.items():
        if not about.help or name in without or (side and not about.in_compare):
            continue
        text = f"As --{name.replace('_', '-')}, for {side.upper()} alone." if side else about.help
        panel = "One side" if side else "Model"
        parameters.append(_parameter(prefix + name, about.flag_type, about.metavar, text, panel))

    def parse(**flags: Any) -> LoadKeywords:
        given = {name.removeprefix(prefix): flag for name, flag in flags.items()}
        return {name: _parse_load(name, flag) for name, flag in given.items() if flag is not None}

    return flag_group(f"{side or 'load'}_options", parameters, parse)


def sampling_flags() -> Callable[[Command], Command]:
    """Give a command the sampling options' flags. It receives them as its `sampling` argument."""
    parameters = [
        _parameter(name, *_SAMPLING_FLAGS[about.flag_type], about.help, "Sampling")
        for name, about in SAMPLING_OPTIONS.items()
        if about.help
    ]

    def parse(**flags: Any) -> dict[str, Any]:
        return {
            name: _parse_sampling(name, flag) for name, flag in flags.items() if flag is not None
        }

    return flag_group("sampling", parameters, parse)


def flag_group(
    argument: str, parameters: list[inspect.Parameter], parse: Callable[..., Any]
) -> Callable[[Command], Command]:
    """Show Typer `parameters` in place of a command's `argument`, which gets `parse` of them."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            flags = {each.name: arguments.pop(each.name) for each in parameters}
            command(**arguments, **{argument: parse(**flags)})

        own = dict(inspect.signature(command).parameters)
        del own[argument]
        every = [*own.values(), *parameters]
        with_flags.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in every}
        return with_flags

    return decorate


def _parameter(
    name: str, kind: Any, metavar: str | None, description: str | None, panel: str
) -> inspect.Parameter:
    option = typer.Option(metavar=metavar, help=description, rich_help_panel=panel)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _parse_sampling(name: str, flag: Any) -> Any:
    if SAMPLING_OPTIONS[name].flag_type is not dict:
        return flag
    try:
        return json.loads(flag)
    except (RecursionError, ValueError):
        flag_name = name.replace("_", "-")
        raise InputError(f"--{flag_name} takes a JSON object, not {flag!r:.60}") from None


def _parse_load(name: str, flag: Any) -> Any:
    if LOAD_OPTIONS[name].metavar == "N" and str(flag).isdecimal():  # Some also take "auto".
        return int(flag)
    if name != "buckets":
        return flag
    try:
        buckets = [tuple(map(int, bucket.split(":"))) for bucket in flag.split(",")]
    except ValueError:
        raise InputError(f"--buckets takes sizes such as 256,1024:4096, not {flag!r}") from None
    return [bucket[0] if len(bucket) == 1 else bucket for bucket in buckets]
