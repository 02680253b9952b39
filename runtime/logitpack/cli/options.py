"""`load`'s options as flags, for all commands."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from logitpack.errors import InputError
from logitpack.options import LOAD_OPTIONS

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub id, a folder or a GGUF file.")
]
LoadKeywords = dict[str, Any]  # the flags that were given, as keywords for `logitpack.load`
Command = Callable[..., None]


def load_flags(*, without: tuple[str, ...] = (), side: str = "") -> Callable[[Command], Command]:
    """Give a command `load`'s flags. It receives them as its `load_options` argument.

    With a `side` such as "other", they are --other-dtype and so on, received as `other_options`.
    """
    flagged = {name: about for name, about in LOAD_OPTIONS.items() if about.help}
    chosen = (name for name, about in flagged.items() if about.per_side or not side)
    names = [name for name in chosen if name not in without]
    prefix, argument = f"{side}_" if side else "", f"{side or 'load'}_options"

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            flags = {name: arguments.pop(prefix + name) for name in names}
            given = {name: _parse(name, flag) for name, flag in flags.items() if flag is not None}
            command(**arguments, **{argument: given})

        own = dict(inspect.signature(command).parameters)
        del own[argument]
        parameters = [*own.values(), *(_parameter(name, side) for name in names)]
        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_flags

    return decorate


def _parameter(name: str, side: str) -> inspect.Parameter:
    about = LOAD_OPTIONS[name]
    description = about.help
    if side:
        description = f"As --{name.replace('_', '-')}, for {side.upper()} alone."
        name = f"{side}_{name}"
    panel = "One side" if side else "Model"
    option = typer.Option(metavar=about.metavar, help=description, rich_help_panel=panel)
    annotation = Annotated[about.flag_type | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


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
