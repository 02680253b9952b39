"""Tokenises and generates as `hf` does, whose rules for scoring and for generating differ."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lm_eval import utils
from lm_eval.models.utils import (
    handle_stop_sequences,
    has_bos_prefix,
    normalize_gen_kwargs,
    postprocess_generated_text,
)

from logitpack.api.lengths import room_beside
from logitpack.arguments import integer
from logitpack.errors import InputError
from logitpack.integrations.transformers_arguments import (
    GENERATION_SETTINGS,
    decoder_length,
    decoder_start,
    generate_options,
    unsupported_settings,
)
from logitpack.model import Model

_MAX_GEN_TOKS = 256
# The harness converts these to numbers itself, with errors that do not name the option.
_NUMBERS = (
    "max_completion_tokens",
    "max_gen_toks",
    "max_length",
    "max_new_tokens",
    "max_tokens",
    "temperature",
)
_KNOWN_OPTIONS = {
    *GENERATION_SETTINGS,
    *("do_sample", "eos_token_id", "max_gen_toks", "max_length", "num_return_sequences"),
    *("temperature", "until"),
}

Ids = list[int]


class HfTokenizer:
    """Turns text into ids and back, exactly as `hf` does."""

    def __init__(self, model: Model, add_bos: bool | None, prefix_id: int | None) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        self._causal = not model.is_encoder_decoder
        self._add_special = add_bos is not False
        starts = (prefix_id, tokenizer.bos_token_id, tokenizer.eos_token_id)
        start = next((each for each in starts if each is not None), None)
        self.prefix_id = integer("prefix_token_id", start, 0, model.vocab_size - 1)
        # `hf` decodes a decoder's start token with its answer. Usually it is special, and dropped.
        self._answer_start = [] if self._causal else [decoder_start(model)]
        self._prefix: str = tokenizer.decode(self.prefix_id)
        eos_id = tokenizer.eos_token_id
        self.eos: str | None = None if eos_id is None else tokenizer.decode(eos_id)
        # A question's choices come one after another, and share their context.
        self._encode = functools.lru_cache(maxsize=4)(self._tokenize)

    def encode(self, text: str, add_special_tokens: bool | None = None) -> Ids:
        if add_special_tokens is None:
            add_special_tokens = self._add_special and not has_bos_prefix(text, self._prefix)
        return list(self._encode(text, add_special_tokens))

    def windows(self, text: str, length: int) -> list[tuple[Ids, Ids]]:
        """Where the tokenizer adds a BOS, the first has it twice, and scores the second."""
        overlapping = utils.get_rolling_token_windows(self.encode(text), self.prefix_id, length, 1)
        return list(map(utils.make_disjoint_window, overlapping))

    def prompt(self, text: str, truncation: bool) -> Ids:
        has_bos = has_bos_prefix(text, self._tokenizer.bos_token)
        special = not self._causal or (self._add_special and not has_bos)
        return self._tokenize(text, special, truncation) or [self.prefix_id]

    def answer(self, ids: Ids, until: list[str], think_end: Any) -> str:
        """`think_end` is the text or the id after which the answer starts, or None."""
        ids = self._answer_start + ids
        if not isinstance(think_end, int):
            text = self._tokenizer.decode(ids, skip_special_tokens=True)
            return str(postprocess_generated_text(text, until, think_end))
        start = max((i + 1 for i, token in enumerate(ids) if token == think_end), default=0)
        text = self._tokenizer.decode(ids[start:], skip_special_tokens=True).lstrip()
        return str(postprocess_generated_text(text, until, None))

    def _tokenize(self, text: str, special: bool, truncation: bool = False) -> Ids:
        try:
            text.encode()
        except UnicodeEncodeError:
            message = "the text has half of a surrogate pair; mend the task's data"
            raise InputError(message) from None
        options = {"add_special_tokens": special, "truncation": truncation, "verbose": False}
        return list(self._tokenizer.encode(text, **options))


@dataclass(frozen=True)
class GenerationRequest:
    prompt: Ids
    options: dict[str, Any]  # for `Model.generate`
    until: list[str]
    truncated: bool  # The prompt lost its start.
    shortened: bool  # `hf` would generate beyond the model's max_length.


def prepare(
    model: Model,
    prompt: Ids,
    gen_kwargs: Mapping[str, Any],
    checkpoint: Mapping[str, Any],
    eos: str | None,
    max_length: int,
) -> GenerationRequest:
    """`max_length` cuts the prompt. The answer may go beyond it, as far as the model can."""
    settings = _settings(gen_kwargs, checkpoint)
    until = handle_stop_sequences([stop for stop in settings["until"] if stop is not None], eos)
    max_gen_toks = settings["max_gen_toks"]
    room = room_beside(model, max_gen_toks, max_length)
    if room < 1:
        raise InputError(
            f"max_gen_toks={max_gen_toks} leaves no room for a prompt within "
            f"max_length={max_length}; put max_gen_toks={max_length // 2} in --gen_kwargs, "
            f"or max_length={max_gen_toks + len(prompt)} in --model_args"
        )
    kept = prompt[-room:]
    start = decoder_length(model, len(kept))
    # Every text contains the empty string, so with that stop string `hf` stops at once.
    wanted = 1 if "" in until else _hf_new_tokens(settings, len(kept), start)
    most = room_beside(model, len(kept))
    # `hf` stops at these ids. The tokenizer's EOS ends an answer as one of the stop strings.
    eos_ids = settings.get("eos_token_id")
    if isinstance(eos_ids, int):
        eos_ids = [eos_ids]
    options = generate_options(settings, settings["temperature"], start) | {
        "max_new_tokens": min(wanted, most),
        "stop": [stop for stop in until if stop],
        "eos_token_ids": [] if eos_ids is None else eos_ids,
    }
    return GenerationRequest(
        kept, options, until, truncated=len(kept) < len(prompt), shortened=most < wanted
    )


def _settings(gen_kwargs: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The task's generation settings over the checkpoint's. Those that we lack are refused."""
    for name in _NUMBERS:
        value = gen_kwargs.get(name, 0)
        try:
            float(value) if name == "temperature" else int(value or 0)
        except (OverflowError, TypeError, ValueError):
            raise InputError(f"{name} must be a number, not {value!r:.60}") from None
    task = normalize_gen_kwargs(gen_kwargs, _MAX_GEN_TOKS)
    if unknown := task.keys() - _KNOWN_OPTIONS:
        raise InputError(f"logitpack has no generation option {min(unknown)}; leave it out")
    # Where gen_kwargs is a string, the harness leaves an empty list as the text "[]".
    task = {name: [] if value == "[]" else value for name, value in task.items()}
    # `hf` always sets a temperature and a length, so the checkpoint's never count.
    settings = {**checkpoint, "temperature": 0.0, "max_length": None, **task}
    if settings["do_sample"] and not settings["temperature"]:
        raise InputError("do_sample needs a temperature above 0; add one to --gen_kwargs")
    refused = unsupported_settings(settings, settings["do_sample"])
    if settings.get("num_return_sequences") not in (None, 1):
        refused["num_return_sequences"] = 1
    if refused:
        source = "the task" if refused.keys() & task.keys() else "the checkpoint"
        asked = ", ".join(f"{name}={settings[name]!r:.60}" for name in refused)
        # None needs no quotes in a shell, and every form of gen_kwargs reads it.
        advice = ",".join(f"{name}={None if off == [] else off}" for name, off in refused.items())
        raise InputError(
            f"{source} asks for {asked}, which logitpack does not support; "
            f"to go without it, add --gen_kwargs {advice}"
        )
    return settings


def _hf_new_tokens(settings: Mapping[str, Any], prompt_length: int, start: int) -> int:
    """How many tokens `hf` would generate at batch size 1, after `start` in the decoder."""
    if own := settings.get("max_new_tokens"):  # The checkpoint's overrides the task's.
        return int(own)
    # `hf` limits prompt plus answer, even where the decoder sees only a start token.
    total = settings["max_length"] or prompt_length + settings["max_gen_toks"]
    if int(total) <= start:
        raise InputError(
            f"a prompt of {prompt_length} tokens leaves none to generate within a total of "
            f"{total}; set max_gen_toks to 1 or more, and no max_length"
        )
    return int(total) - start
