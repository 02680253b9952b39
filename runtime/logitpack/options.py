"""The options of loading. Signatures, flags, `Model.info` and the adapters derive from them.

This module imports no torch, so that `logitpack --help` can read it at once.
"""
# ruff: noqa: RUF009

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

if TYPE_CHECKING:
    import torch

    from logitpack.layers.quantization import Quantization

Name = str | os.PathLike[str]
Degree = int | Literal["auto"]
Buckets = Sequence[int | tuple[int, int]]
F = TypeVar("F", bound=Callable[..., Any])


class About(NamedTuple):
    """What the rest of the program needs to know of one option of `load`."""

    help: str | None = None  # An option without help has no flag.
    metavar: str | None = "NAME"
    flag_type: type = str
    per_side: bool = False  # The two sides of `logitpack compare` may differ in it.
    # It changes what a score means, beyond rounding and beyond what the fingerprint covers.
    changes_scores: bool = False
    finds_files: bool = False  # It means nothing for a model that is in memory.
    in_info: bool = True


def _option(default: Any, help: str | None = None, **about: Any) -> Any:
    return field(default=default, metadata={"about": About(help, **about)})


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The keywords of `logitpack.load`. docs/api.md describes them."""

    backend: str = _option("auto", "auto, torch, xla, neuron or torch-neuronx.", per_side=True)
    device: str | torch.device | None = _option(
        None, "For the torch back end: cpu, cuda, cuda:1, ...", per_side=True
    )
    dtype: str | torch.dtype = _option(
        "auto", "auto, float32, bfloat16 or float16.", per_side=True, changes_scores=True
    )
    quantization: Quantization | None = _option(
        None, "int8 or int4: round the weights as they load.", per_side=True, changes_scores=True
    )
    tp_degree: Degree = _option(
        "auto", "Cores that share one copy of the model.", metavar="N", per_side=True
    )
    dp_degree: Degree = _option("auto", "Copies of the model.", metavar="N", per_side=True)
    max_length: int | None = _option(
        None,
        "The most tokens that the model sees at once.",
        metavar="N",
        flag_type=int,
        changes_scores=True,
    )
    buckets: Buckets | None = _option(
        None, "Pack sizes to compile, each with its cache rows.", metavar="T[:C],...", per_side=True
    )
    layers_per_graph: int | None = _option(
        None, "Compile this many layers to a graph.", metavar="N", flag_type=int
    )
    prefix_cache: int | Literal["auto"] = _option(
        "auto", "Tokens to keep between calls. 0 keeps none.", metavar="N"
    )
    cache_dir: Name | None = _option(
        None, "Where compiled graphs are kept.", metavar="DIR", flag_type=Path, in_info=False
    )
    revision: str | None = _option(
        None, "A branch, tag or commit on the hub.", per_side=True, finds_files=True
    )
    gguf_file: str | None = _option(
        None,
        "The GGUF file to load from a hub repository or folder.",
        metavar="FILE",
        per_side=True,
        finds_files=True,
        in_info=False,
    )
    tokenizer: Any = _option(None, "A hub id or folder, if not the model's own.", in_info=False)
    adapter: Name | None = _option(
        None, "A LoRA adapter to merge: a hub id or folder.", per_side=True
    )
    add_bos: bool | None = _option(
        None,
        "Start text with a BOS. By default the tokenizer decides.",
        metavar=None,
        flag_type=bool,
        changes_scores=True,
    )
    token: str | bool | None = _option(None, finds_files=True, in_info=False)
    pretrained: bool = _option(True, finds_files=True, in_info=False)


LOAD_OPTIONS: dict[str, About] = {each.name: each.metadata["about"] for each in fields(LoadOptions)}
# These keys of `Model.info`, with the fingerprint, tell whether two models give the same scores.
SCORE_SETTINGS = tuple(name for name, about in LOAD_OPTIONS.items() if about.changes_scores)


def keywords_of(options: type, without: Container[str] = ()) -> Callable[[F], F]:
    """Show the fields of a dataclass in place of a function's `**options`, as `help` lists them."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        listed = inspect.signature(options).parameters
        added = [each for name, each in listed.items() if name not in without]
        function.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        return function

    return decorate
