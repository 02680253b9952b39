"""The options of loading and of sampling as flags, for all commands."""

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
LoadKeywords = dict[str, Any]  # the flags that were given, as keywords for `logitpack.load`
Command = Callable[..., None]
_SAMPLING_FLAGS = {int: (int, "N"), float: (float, "X"), dict: (str, "JSON")}  # type and metavar


def load_flags(*, without: tuple[str, ...] = (), side: str = "") -> Callable[[Command], Command]:
    """Give a command `load`'s flags. It receives them as its `load_options` argument.

    With a `side` such as "other", they are --other-dtype and so on, received as `other_options`.
    """
    flagged = {name: about for name, about in LOAD_OPTIONS.items() if about.help}
    chosen = (name for name, about in flagged.items() if about.per_side or not side)
    names = [name for name in chosen if name not in without]
    prefix, panel = (f"{side}_", "One side") if side else ("", "Model")
    parameters = {}
    for name in names:
        about = flagged[name]
        text = f"As --{name.replace('_', '-')}, for {side.upper()} alone." if side else about.help
        parameters[name] = _parameter(prefix + name, about.flag_type, about.metavar, text, panel)
    return _gathered(f"{side or 'load'}_options", parameters, _parse)


def sampling_flags() -> Callable[[Command], Command]:
    """Give a command the sampling options' flags. It receives them as its `sampling` argument."""
    parameters = {}
    for name, about in SAMPLING_OPTIONS.items():
        if about.help:
            kind, metavar = _SAMPLING_FLAGS[about.flag_type]
            parameters[name] = _parameter(name, kind, metavar, about.help, "Sampling")
    return _gathered("sampling", parameters, _parse_sampling)


def _gathered(
    argument: str, parameters: dict[str, inspect.Parameter], parse: Callable[[str, Any], Any]
) -> Callable[[Command], Command]:
    """The command gets the flags that were given as one dict, under the keys of `parameters`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            flags = {name: arguments.pop(each.name) for name, each in parameters.items()}
            given = {name: parse(name, flag) for name, flag in flags.items() if flag is not None}
            command(**arguments, **{argument: given})

        own = dict(inspect.signature(command).parameters)
        del own[argument]
        every = [*own.values(), *parameters.values()]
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


def _parse(name: str, flag: Any) -> Any:
    if LOAD_OPTIONS[name].metavar == "N" and str(flag).isdecimal():  # Some also take "auto".
        return int(flag)
    if name != "buckets":
        return flag
    try:
        buckets = [tuple(map(int, bucket.split(":"))) for bucket in flag.split(",")]
    except ValueError:
        raise InputError(f"--buckets takes sizes such as 256,1024:4096, not {flag!r}") from None
    return [bucket[0] if len(bucket) == 1 else bucket for bucket in buckets]
