"""Checks the options of `generate`, and pairs each prompt with its own."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from logitpack.api.frontend import Frontend, LogprobOptions
from logitpack.arguments import each_request, integer, listed, number
from logitpack.arrays import Ids
from logitpack.engine.request import Request
from logitpack.engine.sampler import SamplingParams
from logitpack.errors import InputError
from logitpack.text.chat import is_chat

SAMPLING_OPTIONS = (
    "max_new_tokens",
    "min_new_tokens",
    "stop",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "seed",
    "eos_token_ids",
)
_LISTS = ("stop", "eos_token_ids")  # One value of these options is itself a list.


@dataclass(frozen=True)
class Prompt:
    context: Ids
    truncated: bool
    sampling: SamplingParams
    stop: Sequence[str]

    def request(self, frontend: Frontend, options: LogprobOptions, sample: int = 0) -> Request:
        sampling = replace(self.sampling, seed=(*self.sampling.seed, sample))
        return frontend.request(self.context, options.spec, sampling=sampling)


def checked_prompts(
    frontend: Frontend, items: list[Any], options: Mapping[str, Any]
) -> list[Prompt]:
    """Each option is one value, or a list with one for each prompt."""
    contexts = frontend.inputs.contexts(items)
    columns = [_per_prompt(name, value, len(contexts)) for name, value in options.items()]

    def checked(row: tuple[Any, ...]) -> Prompt:
        item, context, *values = row
        prompt = checked_prompt(frontend, context, **dict(zip(options, values, strict=True)))
        if prompt.truncated:
            frontend.check_cut(may_be_cut=not is_chat(item))
        return prompt

    return each_request(checked, zip(items, contexts, *columns, strict=True))


def checked_prompt(
    frontend: Frontend,
    context: Ids,
    *,
    max_new_tokens: Any,
    min_new_tokens: Any = 0,
    stop: Any = None,
    temperature: Any = 0.0,
    top_k: Any = None,
    top_p: Any = 1.0,
    repetition_penalty: Any = 1.0,
    seed: Any = None,
    eos_token_ids: Any = None,
) -> Prompt:
    budget = integer("max_new_tokens", max_new_tokens, 1)
    room = frontend.max_length - (budget if frontend.decoder_start is None else 0)
    if room < 1 or budget > frontend.max_length:
        raise InputError(
            f"max_new_tokens={budget} leaves no room for a prompt within "
            f"max_length={frontend.max_length}; lower the first or raise the second "
            f"(--max-length {budget + len(context)})"
        )
    kept = context if len(context) <= room else context[-room:]
    temperature = number("temperature", temperature, "of 0 or more", lambda value: value >= 0)
    if seed is None:  # It comes from torch, so that torch.manual_seed governs it.
        seed = int(torch.randint(2**62, ())) if temperature else 0
    sampling = SamplingParams(
        max_new_tokens=budget,
        min_new_tokens=integer("min_new_tokens", min_new_tokens, 0),
        eos_ids=_eos_ids(frontend, eos_token_ids),
        temperature=temperature,
        top_k=0 if top_k is None else integer("top_k", top_k, 0),
        top_p=number("top_p", top_p, "above 0 and at most 1", lambda value: 0 < value <= 1),
        repetition_penalty=number(
            "repetition_penalty", repetition_penalty, "above 0", lambda value: value > 0
        ),
        # The seed takes in the prompt and not its index, so the rest of the call changes nothing.
        seed=(integer("seed", seed, -(2**63), 2**64 - 1) % 2**64, zlib.crc32(kept.tobytes())),
    )
    return Prompt(kept, kept is not context, sampling, _stop_strings(frontend, stop))


def _per_prompt(name: str, value: Any, count: int) -> list[Any]:
    value = _plain(value)
    is_list = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0
    if is_list and name in _LISTS:
        is_list = any(
            each is None or isinstance(each, list | tuple) or getattr(each, "ndim", 0) > 0
            for each in value
        )
    if not is_list:
        return [value] * count
    if len(value) != count:
        raise InputError(
            f"{name} has {len(value)} entries for {count} prompts; give one, or one each"
        )
    return [_plain(each) for each in value]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value


def _eos_ids(frontend: Frontend, given: Any) -> frozenset[int]:
    if given is None:
        return frontend.eos_ids
    ids = [given] if np.isscalar(given) else map(_plain, listed("eos_token_ids", given))
    return frozenset(integer("an EOS id", each, 0, frontend.inputs.vocab - 1) for each in ids)


def _stop_strings(frontend: Frontend, stop: Any) -> list[str]:
    strings = [] if stop is None else [stop] if isinstance(stop, str) else listed("stop", stop)
    if not all(isinstance(string, str) and string for string in strings):
        raise InputError(f"stop must hold strings that are not empty, not {stop!r:.60}")
    if strings and frontend.inputs.tokenizer is None:
        raise InputError(
            "stop strings need a tokenizer; use eos_token_ids, or load with tokenizer="
        )
    return strings
