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


def load_flags(*, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Give a command `load`'s flags. It receives them as its `load_options` argument."""
    names = [name for name in _FLAGS if name not in without]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in names}
            given = {name: _parse(name, flag) for name, flag in flags.items() if flag is not None}
            command(**arguments, load_options=given)

        own = dict(inspect.signature(command).parameters)
        del own["load_options"]
        parameters = [*own.values(), *map(_parameter, names)]
        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_flags

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    kind, metavar, description = _FLAGS[name]
    option = typer.Option(metavar=metavar, help=description, rich_help_panel="Model")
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
