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
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import numpy as np

from logitpack.arguments import flag, integer, listed, number
from logitpack.errors import InputError

if TYPE_CHECKING:
    import torch

Name = str | os.PathLike[str]
Degree = int | Literal["auto"]
Buckets = Sequence[int | tuple[int, int]]
F = TypeVar("F", bound=Callable[..., Any])


class LoadOption(NamedTuple):
    """What the rest of the program needs to know of one option of `load`."""

    help: str | None = None  # An option without help has no flag.
    metavar: str | None = "NAME"
    flag_type: type = str
    in_compare: bool = False  # `logitpack compare` may set it for each of its two models.
    is_for_files: bool = False  # It means nothing for a model that is in memory.
    in_info: bool = True  # `Model.info` shows it.


def _option(default: Any, help: str | None = None, **about: Any) -> Any:
    return field(default=default, metadata={"about": LoadOption(help, **about)})


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The keywords of `logitpack.load`. Most are also flags, such as `--max-length`.

    Attributes:
        backend: `"torch"`, `"neuron"`, `"xla"` or `"torch-neuronx"`. The default, `"auto"`, is
            `"neuron"` if a NeuronCore is visible, and otherwise `"torch"`.
        device: For the `torch` back end: `"cpu"`, `"cuda"` or `"cuda:N"`. The default is a GPU if
            there is one.
        dtype: `"float32"`, `"bfloat16"` or `"float16"`. The default, `"auto"`, is float32 on a CPU
            and bfloat16 elsewhere. Norms, softmax and the residual stream are always float32.
        quantization: `"int8"` or `"int4"` rounds the weights as they load. Norms, biases, routers,
            a classifier's head and Gemma 4's small per-layer projections are not rounded, nor in
            `"int8"` are embeddings that are not tied to the head. The rounding is the same on every
            back end and at every `tp_degree`.
        tp_degree: How many cores share one copy of the model, on `neuron` and `xla`. The default,
            `"auto"`, is 1, or on `neuron` the fewest that hold the model with 2.5 GiB of each core
            to spare.
        dp_degree: How many copies of the model run. With more than one, each is a process. The
            default, `"auto"`, is 1, or on NeuronCores as many as the visible cores hold.
        max_length: The most tokens that the model sees at once. The default is the model's own
            limit, or less if memory cannot hold that. On NeuronCores, and for an encoder, the
            default is at most 8,192.
        buckets: The shapes of the forward passes. Each is a number of tokens, or a pair of that and
            the number of cached tokens that they can attend to. By default a pass has 512 tokens on
            the compiled back ends, and on `torch` 1,024 on a CPU or 4,096 on a GPU. For an encoder,
            the second number is the longest input that the pass takes, and must divide the first.
        layers_per_graph: How many layers are compiled into one graph. The default is the number
            from 2 to 4, or to 6 for layers that repeat a pattern, that needs the fewest binaries.
        prefix_cache: How many tokens the prefix cache keeps between calls. 0 keeps none. With the
            default, `"auto"`, the KV cache takes memory that is free, and its idle part keeps them.
            On a CPU, `torch` then keeps 512 MiB of tokens, but at least one sequence of 8,192
            tokens, or of the `max_length` that you give. With a number, the KV cache is only a
            little larger than that needs, so the graphs of a compiled back end change.
        cache_dir: The folder of compiled graphs. The default is `$LOGITPACK_CACHE_DIR`, or else
            `~/.cache/logitpack`.
        revision: A branch, tag or commit on the hub. The default is `main`.
        gguf_file: The GGUF file to load from a hub repository or a folder.
        tokenizer: A transformers tokenizer, a hub id or a folder. The default is the adapter's
            tokenizer, or else the model's.
        adapter: A LoRA adapter to merge into the weights: a hub id or a folder. It replaces any
            adapter that the checkpoint holds.
        add_bos: Whether text starts with a BOS. By default the tokenizer decides. With a GGUF
            file's own tokenizer, this applies to chats too.
        token: A hub token for gated and private models. The default is your saved login, and
            `False` sends none. It is also used for the adapter, the tokenizer and `update_weights`.
        pretrained: `False` draws the random weights that transformers' `from_config` would draw
            after the same `torch.manual_seed`. No weights are downloaded, no saved adapter is
            applied, and the host keeps a copy of the weights.
    """

    backend: str = _option(
        "auto",
        "torch, xla, neuron or torch-neuronx. By default neuron if there is a chip.",
        in_compare=True,
    )
    device: str | torch.device | None = _option(
        None,
        "For the torch back end: cpu, cuda or cuda:N. By default a GPU if there is one.",
        in_compare=True,
    )
    dtype: str | torch.dtype = _option(
        "auto",
        "float32, bfloat16 or float16. By default float32 on a CPU, and bfloat16 elsewhere.",
        in_compare=True,
    )
    quantization: Literal["int8", "int4"] | None = _option(
        None, "Round the weights to int8 or int4 as they load.", in_compare=True
    )
    tp_degree: Degree = _option(
        "auto",
        "The cores that share one copy of the model. By default the fewest that hold it.",
        metavar="N",
        in_compare=True,
    )
    dp_degree: Degree = _option(
        "auto",
        "The copies of the model. By default 1, or as many as the NeuronCores hold.",
        metavar="N",
        in_compare=True,
    )
    max_length: int | None = _option(
        None,
        "The most tokens that the model sees at once. By default its own limit, if that fits.",
        metavar="N",
        flag_type=int,
    )
    buckets: Buckets | None = _option(
        None,
        "The sizes of forward passes: T tokens that can attend to C cached ones.",
        metavar="T[:C],...",
        in_compare=True,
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
        None, "A branch, tag or commit on the hub.", in_compare=True, is_for_files=True
    )
    gguf_file: str | None = _option(
        None,
        "The GGUF file to load from a hub repository or folder.",
        metavar="FILE",
        in_compare=True,
        is_for_files=True,
        in_info=False,
    )
    tokenizer: Any = _option(None, "A hub id or folder, if not the model's own.", in_info=False)
    adapter: Name | None = _option(
        None, "A LoRA adapter to merge: a hub id or folder.", in_compare=True
    )
    add_bos: bool | None = _option(
        None,
        "Start text with a BOS. By default the tokenizer decides.",
        metavar=None,
        flag_type=bool,
    )
    token: str | bool | None = _option(None, is_for_files=True, in_info=False)
    pretrained: bool = _option(True, is_for_files=True, in_info=False)


LOAD_OPTIONS: dict[str, LoadOption] = {
    each.name: each.metadata["about"] for each in fields(LoadOptions)
}
# These options change scores only by rounding, or in a way that the fingerprint covers.
_SAME_SCORES = {
    "backend",
    "device",
    "tp_degree",
    "dp_degree",
    "buckets",
    "layers_per_graph",
    "prefix_cache",
    "cache_dir",
    "revision",
    "gguf_file",
    "tokenizer",
    "adapter",
    "token",
    "pretrained",
}
# These keys of `Model.info`, with the fingerprint, tell whether two models give the same scores.
SCORE_SETTINGS = tuple(name for name in LOAD_OPTIONS if name not in _SAME_SCORES)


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
    """The sampling options of `generate`, `stream` and `stream_batch`.

    Pass them as keywords. Each takes one value, or a list with one for each prompt. For `stop` and
    `eos_token_ids`, that is a list of lists.

    Attributes:
        max_new_tokens: The most tokens to generate. The default is 64.
        min_new_tokens: An EOS cannot be one of this many first tokens. The default is 0.
        stop: Strings that end a sample. They are looked for both with and without the special
            tokens in the text.
        eos_token_ids: Tokens that end a sample. The default is the checkpoint's EOS ids and the
            tokenizer's EOS.
        temperature: Above 0, tokens are sampled at this temperature. The default, 0, always takes
            the likeliest.
        top_k: Sample only from this many of the likeliest tokens. By default there is no limit.
        top_p: Sample only from the likeliest tokens whose probabilities add up to this. The default
            is 1.
        min_p: Sample only from tokens that are at least this many times as likely as the best. The
            default is 0.
        repetition_penalty: As in transformers, a value above 1 makes the tokens of the prompt and
            of the new text less likely. It may be from 1e-100 to 1e100, and the default is 1.
        presence_penalty: This is subtracted from the logit of each token that has already been
            generated. The default is 0.
        frequency_penalty: This is subtracted from a token's logit once for each time that it has
            been generated. The default is 0.
        logit_bias: A dict from token ids to numbers, which are added to their logits. `-math.inf`
            bans a token.
        seed: A seed and a prompt fix the samples, whatever else is in the call. So equal prompts
            need different seeds, or `n`. By default the seed comes from torch's generator.
        skip_special_tokens: Whether to leave tokens such as `<unk>` out of `text`. The default is
            `False`.
    """

    max_new_tokens: int = _sampling(64, _integer(1))
    min_new_tokens: int = _sampling(0, _integer(0), "Sample no EOS before this many tokens.", int)
    stop: Sequence[str] | None = _sampling(None, _stop_strings, is_list=True)
    eos_token_ids: Collection[int] | None = _sampling(None, _token_ids, is_list=True)
    temperature: float = _sampling(
        0.0,
        _number("of 0 or more", lambda value: value >= 0),
        "Above 0, sample at this temperature. By default the likeliest token is taken.",
    )
    top_k: int | None = _sampling(None, _integer(0), "Sample from the likeliest N tokens.", int)
    top_p: float = _sampling(
        1.0,
        _number("above 0 and at most 1", lambda value: 0 < value <= 1),
        "Sample from the likeliest tokens whose probabilities add up to X.",
    )
    min_p: float = _sampling(
        0.0,
        _number("from 0 to 1", lambda value: 0 <= value <= 1),
        "Sample from the tokens at least X times as likely as the best.",
    )
    repetition_penalty: float = _sampling(
        1.0,
        _number("from 1e-100 to 1e100", lambda value: 1 / _LARGEST <= value <= _LARGEST),
        "Above 1, make the tokens of the prompt and of the new text less likely.",
    )
    presence_penalty: float = _sampling(
        0.0, _shift, "Subtract X from the logit of each token that has been generated."
    )
    frequency_penalty: float = _sampling(
        0.0, _shift, "Subtract X from a token's logit for each time that it has been generated."
    )
    logit_bias: LogitBias | None = _sampling(
        None, _logit_bias, 'Add to the logits, by token id: {"50256": -100}.', dict
    )
    seed: int | None = _sampling(
        None, _integer(-(2**63), 2**64 - 1), "Make the samples repeatable.", int
    )
    skip_special_tokens: bool = _sampling(False, lambda name, value, _: flag(name, value))
    # This is no option. It joins the seed, so each prompt and sample gets other random numbers.
    substream: tuple[int, ...] = ()

    def takes_argmax(self, generated: int) -> bool:
        """Whether the next token is the model's first choice, so that no logits are needed."""
        return self._is_greedy and generated >= self.min_new_tokens

    @cached_property
    def _is_greedy(self) -> bool:
        others = SAMPLING_OPTIONS.keys() - _SAME_ARGMAX
        return all(getattr(self, name) == SAMPLING_OPTIONS[name].default for name in others)

    def is_eos(self, token: int) -> bool:
        return token in (self.eos_token_ids or ())


SAMPLING_OPTIONS: dict[str, SamplingOption] = {
    each.name: each.metadata["about"] for each in fields(SamplingParams) if each.metadata
}
# Greedy decoding skips the sampler, unless an option other than these is set.
_SAME_ARGMAX = {
    "max_new_tokens",
    "min_new_tokens",
    "stop",
    "eos_token_ids",
    "skip_special_tokens",
    "top_k",
    "top_p",
    "min_p",
    "seed",
}


def checked_sampling(given: Mapping[str, Any], vocab: int) -> SamplingParams:
    """`given` has one value for each of some of `SAMPLING_OPTIONS`."""
    checked = {name: SAMPLING_OPTIONS[name].checked(name, given[name], vocab) for name in given}
    return SamplingParams(**checked)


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
