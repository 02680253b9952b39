"""`generate`."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from logitpack.arguments import each_request, flag, integer, listed, number
from logitpack.calls.calls import Calls, Details, check_callback, fed, naming
from logitpack.errors import InputError
from logitpack.results import Generation
from logitpack.running.sampling import Sampling
from logitpack.running.streams import Drawn, Prompt
from logitpack.scheduling.plan import Ids
from logitpack.text.codec import StopStrings

OnGeneration = Callable[[int, Generation], object] | None
_LISTS = ("stop", "eos_token_ids")  # options for which one value is itself a list


def generate(
    calls: Calls,
    inputs: Any,
    options: Mapping[str, Any],  # each is one value, or a list with one per prompt
    n: int,
    details: Details,
    return_logits: bool,
    on_result: OnGeneration,
) -> list[Generation]:
    check_callback(on_result)
    n, return_logits = integer("n", n, 1), flag("return_logits", return_logits)
    contexts = calls.inputs.contexts(listed("prompts", inputs))
    columns = [_per_prompt(name, value, len(contexts)) for name, value in options.items()]
    rows = zip(contexts, *columns, strict=True)
    firsts = each_request(
        lambda row: _prompt(calls, row[0], **dict(zip(options, row[1:], strict=True))), rows
    )
    cut = [len(_context(first)) < len(given) for first, given in zip(firsts, contexts, strict=True)]
    calls.warn_of_truncation(sum(cut), len(cut))
    prompts = [
        replace(first, seed=(*first.seed, sample)) for first in firsts for sample in range(n)
    ]

    outs: dict[int, Generation] = {}
    with calls.session.turn() as engine:
        if not prompts:
            return []
        with closing(engine.generate(prompts, details.top_k, return_logits)) as results:
            for index, drawn in naming(results, lambda sample: sample // n):
                calls.session.tokens_requested += fed(prompts[index]) + len(drawn.token_ids) - 1
                outs[index] = Generation(
                    context_ids=_context(prompts[index]),
                    token_ids=drawn.token_ids,
                    truncated=cut[index // n],
                    text=_text(calls, prompts[index], drawn),
                    finish_reason=drawn.finish_reason,
                    logits=drawn.logits,
                    **details.fields(drawn.predictions),
                )
                if on_result:
                    on_result(index, outs[index])
    return [outs[index] for index in range(len(prompts))]


def _per_prompt(name: str, value: Any, count: int) -> list[Any]:
    is_list = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0
    if is_list and name in _LISTS:
        is_list = any(each is None or isinstance(each, list | tuple) for each in value)
    if not is_list:
        return [value] * count
    if len(value) != count:
        raise InputError(
            f"{name} has {len(value)} entries for {count} prompts; give one, or one each"
        )
    return list(value.tolist() if hasattr(value, "tolist") else value)


def _prompt(
    calls: Calls,
    context: Ids,
    *,
    max_new_tokens: Any,
    min_new_tokens: Any,
    stop: Any,
    temperature: Any,
    top_k: Any,
    top_p: Any,
    repetition_penalty: Any,
    seed: Any,
    eos_token_ids: Any,
) -> Prompt:
    budget = integer("max_new_tokens", max_new_tokens, 1)
    room = calls.max_length - (budget if calls.decoder_start is None else 0)
    if room < 1 or budget > calls.max_length:
        raise InputError(
            f"max_new_tokens={budget} leaves no room for a prompt within "
            f"max_length={calls.max_length}; lower the first or raise the second"
        )
    context = context[-room:]
    sampling = Sampling(
        number("temperature", temperature, "of 0 or more", lambda value: value >= 0),
        0 if top_k is None else integer("top_k", top_k, 0),
        number("top_p", top_p, "above 0 and at most 1", lambda value: 0 < value <= 1),
        number("repetition_penalty", repetition_penalty, "above 0", lambda value: value > 0),
    )
    if seed is None:  # from torch, so that torch.manual_seed governs it as it does transformers
        seed = int(torch.randint(2**62, ())) if sampling.temperature else 0
    eos_ids = calls.eos_ids
    if eos_token_ids is not None:
        given = (
            [eos_token_ids]
            if np.isscalar(eos_token_ids)
            else listed("eos_token_ids", eos_token_ids)
        )
        eos_ids = frozenset(integer("an EOS id", each, 0, calls.inputs.vocab - 1) for each in given)
    ids, source = calls.fed_to(context)
    return Prompt(
        ids=ids,
        source=source,
        budget=budget,
        eos_ids=eos_ids,
        least=integer("min_new_tokens", min_new_tokens, 0),
        stops=_stops(calls, stop),
        sampling=sampling,
        # The prompt, not its place in the call, tells streams apart: the batch changes nothing.
        seed=(integer("seed", seed, -(2**63), 2**64 - 1) % 2**64, zlib.crc32(context.tobytes())),
    )


def _stops(calls: Calls, stop: Any) -> StopStrings | None:
    strings = [] if stop is None else [stop] if isinstance(stop, str) else listed("stop", stop)
    if not all(isinstance(string, str) and string for string in strings):
        raise InputError(f"stop must hold strings that are not empty, not {stop!r:.60}")
    if not strings:
        return None
    if calls.inputs.codec is None:
        raise InputError(
            "stop strings need a tokenizer; use eos_token_ids, or load with tokenizer="
        )
    return StopStrings(calls.inputs.codec, strings)


def _context(prompt: Prompt) -> Ids:
    return prompt.ids if prompt.source is None else prompt.source


def _text(calls: Calls, prompt: Prompt, drawn: Drawn) -> str | None:
    if calls.inputs.codec is None:
        return None
    ids = drawn.token_ids.tolist()
    text = calls.inputs.codec.decode_after(
        prompt.ids.tolist(), ids[: len(ids) - (ids[-1] in prompt.eos_ids)]
    )
    return prompt.stops.cut(text) if isinstance(prompt.stops, StopStrings) else text
