"""The options of loading and of sampling. Signatures, flags and the adapters derive from them.

This module imports no torch, so that `logitpack --help` can read it at once.
"""
# ruff: noqa: RUF009

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import numpy as np

from logitpack.arguments import flag, integer, listed, number
from logitpack.errors import InputError

if TYPE_CHECKING:
    import torch

    from logitpack.layers.quantization import Quantization

Name = str | os.PathLike[str]
Degree = int | Literal["auto"]
Buckets = Sequence[int | tuple[int, int]]
F = TypeVar("F", bound=Callable[..., Any])


class LoadOption(NamedTuple):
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
    return field(default=default, metadata={"about": LoadOption(help, **about)})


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


LOAD_OPTIONS: dict[str, LoadOption] = {
    each.name: each.metadata["about"] for each in fields(LoadOptions)
}
# These keys of `Model.info`, with the fingerprint, tell whether two models give the same scores.
SCORE_SETTINGS = tuple(name for name, about in LOAD_OPTIONS.items() if about.changes_scores)


class LogitBias(NamedTuple):
    """It is applied as `scores[ids] += values`, so that its size hardly slows a step."""

    ids: np.ndarray | slice  # They ascend. A bias on many tokens has a value for every id.
    values: np.ndarray


# A check is given an option's name, its value and the vocabulary's size. It returns the value.
Check = Callable[[str, Any, int], Any]
_LARGEST = 1e100  # A float32 logit stays finite in float64 after a factor or a shift of this size.


def _integer(least: int, most: float = math.inf) -> Check:
    return lambda name, value, _: integer(name, value, least, most)


def _number(bounds: str, within: Callable[[float], bool]) -> Check:
    return lambda name, value, _: number(name, value, bounds, within)


_shift = _number("from -1e100 to 1e100", lambda value: abs(value) <= _LARGEST)


def _stop_strings(name: str, given: Any, _: int) -> tuple[str, ...]:
    strings = [given] if isinstance(given, str) else listed(name, given)
    if not all(isinstance(string, str) and string for string in strings):
        raise InputError(f"{name} must hold strings that are not empty, not {given!r:.60}")
    return tuple(strings)


def _token_ids(name: str, given: Any, vocab: int) -> frozenset[int]:
    ids = [given] if np.isscalar(given) else listed(name, given)
    return frozenset(integer("an EOS id", plain(each), 0, vocab - 1) for each in ids)


def _logit_bias(name: str, given: Any, vocab: int) -> LogitBias | None:
    if not isinstance(given, Mapping):
        raise InputError(f"{name} must be a dict from token ids to numbers, not {given!r:.60}")
    if not given:
        return None
    try:
        # JSON's keys are strings, so OpenAI's clients write the ids so.
        keys = np.array([int(key) if isinstance(key, str) else key for key in given])
        values = np.array(list(given.values()))
    except (RuntimeError, TypeError, ValueError):
        keys = values = np.array(None)
    is_flat = keys.ndim == values.ndim == 1
    if not is_flat or keys.dtype.kind not in "iu" or values.dtype.kind not in "iuf":
        raise InputError(f"{name} must map token ids to numbers, as in {{50256: -100}}")
    if len(strays := keys[(keys < 0) | (keys >= vocab)]):
        raise InputError(f"{name}: this model's ids are 0 to {vocab - 1}, so not {strays[0]}")
    values = values.astype(np.float64)
    if not ((abs(values) <= _LARGEST) | np.isneginf(values)).all():
        raise InputError(f"{name} must hold numbers from -1e100 to 1e100, or -inf to ban a token")
    if len(keys) > vocab // 16:
        return LogitBias(slice(None), np.bincount(keys.astype(np.int64), values, vocab))
    ids, places = np.unique(keys.astype(np.int64), return_inverse=True)
    return LogitBias(ids, np.bincount(places, values))


def plain(value: Any) -> Any:
    """A tensor or an array as Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


class SamplingOption(NamedTuple):
    default: Any  # If it is None, None needs no check.
    check: Check
    help: str | None = None  # With help, `logitpack generate` gets a flag for it.
    flag_type: type = float
    is_list: bool = False  # One value of it is itself a list.

    def checked(self, name: str, value: Any, vocab: int) -> Any:
        if value is None and self.default is None:
            return None
        return self.check(name, plain(value), vocab)


def _sampling(default: Any, *about: Any, **more: Any) -> Any:
    return field(default=default, metadata={"about": SamplingOption(default, *about, **more)})


@dataclass(frozen=True, kw_only=True, eq=False)
class SamplingParams:
    """The options of `Model.generate`, in their checked form. docs/api.md describes them."""

    max_new_tokens: int = _sampling(64, _integer(1))
    min_new_tokens: int = _sampling(0, _integer(0), "Sample no EOS before this many tokens.", int)
    stop: Sequence[str] | None = _sampling(None, _stop_strings, is_list=True)
    eos_token_ids: Collection[int] | None = _sampling(None, _token_ids, is_list=True)
    temperature: float = _sampling(
        0.0, _number("of 0 or more", lambda value: value >= 0), "Sample if above 0, else greedy."
    )
    top_k: int | None = _sampling(None, _integer(0), "Sample from the likeliest N tokens.", int)
    top_p: float = _sampling(
        1.0,
        _number("above 0 and at most 1", lambda value: 0 < value <= 1),
        "Sample from the likeliest mass X.",
    )
    min_p: float = _sampling(
        0.0,
        _number("from 0 to 1", lambda value: 0 <= value <= 1),
        "Sample from the tokens at least X times as likely as the best.",
    )
    repetition_penalty: float = _sampling(
        1.0,
        _number("from 1e-100 to 1e100", lambda value: 1 / _LARGEST <= value <= _LARGEST),
        "Above 1, curbs the tokens of the prompt and of the new text.",
    )
    presence_penalty: float = _sampling(0.0, _shift, "Taken from the logit of a generated token.")
    frequency_penalty: float = _sampling(0.0, _shift, "The same, once for each of its uses.")
    logit_bias: LogitBias | None = _sampling(
        None, _logit_bias, 'Added to logits, by token id: {"50256": -100}.', dict
    )
    seed: int | None = _sampling(
        None, _integer(-(2**63), 2**64 - 1), "Make the samples repeatable.", int
    )
    skip_special_tokens: bool = _sampling(False, lambda name, value, _: flag(name, value))
    # This is no option. It gives each prompt and each sample of one seed its own random numbers.
    substream: tuple[int, ...] = ()

    def takes_argmax(self, generated: int) -> bool:
        """Whether the next token is the model's first choice, so that no logits are needed."""
        shifts = self.presence_penalty or self.frequency_penalty or self.logit_bias
        is_plain = self.temperature == 0 and self.repetition_penalty == 1 and not shifts
        return is_plain and generated >= self.min_new_tokens

    def is_eos(self, token: int) -> bool:
        return token in (self.eos_token_ids or ())


SAMPLING_OPTIONS: dict[str, SamplingOption] = {
    each.name: each.metadata["about"] for each in fields(SamplingParams) if each.metadata
}


def keywords_of(options: type, without: Container[str] = ()) -> Callable[[F], F]:
    """Show the fields of a dataclass in place of a function's `**options`, as `help` lists them."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        kind = inspect.Parameter.KEYWORD_ONLY
        added = [
            inspect.Parameter(each.name, kind, default=each.default)
            for each in fields(options)
            if each.metadata and each.name not in without
        ]
        function.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        return function

    return decorate
