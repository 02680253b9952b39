"""`load`'s keywords as flags, declared once for all commands."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from logitpack.errors import InputError

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub id, a folder or a GGUF file.")
]
LoadOptions = dict[str, Any]  # the flags that were given, as keywords for `logitpack.load`
Command = Callable[..., None]

# keyword: (type, metavar, help)
_FLAGS: dict[str, tuple[Any, str | None, str]] = {
    "backend": (str, "NAME", "auto, torch, xla, neuron or torch-neuronx."),
    "dtype": (str, "NAME", "auto, float32, bfloat16 or float16."),
    "quantization": (str, "NAME", "int8 or int4: round the weights as they load."),
    "tp_degree": (str, "N", "Cores that share one copy of the model."),
    "dp_degree": (str, "N", "Copies of the model."),
    "max_length": (int, "N", "The most tokens that the model sees at once."),
    "buckets": (str, "T[:C],...", "Pack sizes to compile, each with its cache rows."),
    "layers_per_graph": (int, "N", "Compile this many layers to a graph."),
    "prefix_cache": (str, "N", "Tokens to keep between calls. 0 keeps none."),
    "cache_dir": (Path, "DIR", "Where compiled graphs are kept."),
    "revision": (str, "NAME", "A branch, tag or commit on the hub."),
    "gguf_file": (str, "FILE", "The GGUF file to load from a hub repository or folder."),
    "tokenizer": (str, "NAME", "A hub id or folder, if not the model's own."),
    "adapter": (str, "NAME", "A LoRA adapter to merge: a hub id or folder."),
    "add_bos": (bool, None, "Start text with a BOS. By default the tokenizer decides."),
    "device": (str, "NAME", "For the torch back end: cpu, cuda, cuda:1, ..."),
}


# The keywords in which the two sides of a comparison may differ.
_PER_SIDE = (
    "backend",
    "dtype",
    "quantization",
    "tp_degree",
    "dp_degree",
    "buckets",
    "revision",
    "gguf_file",
    "adapter",
    "device",
)


def load_flags(*, without: tuple[str, ...] = (), side: str = "") -> Callable[[Command], Command]:
    """Give a command `load`'s flags. It receives them as its `load_options` argument.

    With a `side` such as "other", they are --other-dtype and so on, received as `other_options`.
    """
    names = [name for name in (_PER_SIDE if side else _FLAGS) if name not in without]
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
    kind, metavar, description = _FLAGS[name]
    if side:
        description = f"As --{name.replace('_', '-')}, for {side.upper()} alone."
        name = f"{side}_{name}"
    panel = "One side" if side else "Model"
    option = typer.Option(metavar=metavar, help=description, rich_help_panel=panel)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _parse(name: str, flag: Any) -> Any:
    if name in ("tp_degree", "dp_degree", "prefix_cache") and flag.isdecimal():
        return int(flag)
    if name != "buckets":
        return flag
    try:
        buckets = [tuple(map(int, bucket.split(":"))) for bucket in flag.split(",")]
    except ValueError:
        raise InputError(f"--buckets takes sizes such as 256,1024:4096, not {flag!r}") from None
    return [bucket[0] if len(bucket) == 1 else bucket for bucket in buckets]
