"""Reads a task's generation options as `hf` and transformers read them between them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs

from logitpack.errors import InputError
from logitpack.integrations.lm_eval.tokens import Ids

_MAX_GEN_TOKS = 256
# What `generate` cannot do, with the value that asks for nothing.
_UNSUPPORTED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
}
_UNSUPPORTED_IN_SAMPLING = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_p": 0,
    "top_h": None,
    "typical_p": 1,
}
_DEFAULTS = {
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "eos_token_id": None,
    "min_new_tokens": 0,
}
# The harness converts these, with errors that name nothing.
_NUMBERS = (
    "max_completion_tokens",
    "max_gen_toks",
    "max_length",
    "max_new_tokens",
    "max_tokens",
    "temperature",
)
_KNOWN = {
    *_UNSUPPORTED,
    *_UNSUPPORTED_IN_SAMPLING,
    *_DEFAULTS,
    *("do_sample", "max_gen_toks", "max_length", "temperature", "until"),
    *("early_stopping", "length_penalty"),  # only beams heed these
}


def _check_number(name: str, value: Any) -> None:
    try:
        float(value) if name == "temperature" else int(value or 0)
    except (OverflowError, TypeError, ValueError):
        raise InputError(f"{name} must be a number, not {value!r:.60}") from None


@dataclass(frozen=True)
class Plan:
    prompt: Ids
    options: dict[str, Any]  # for `Model.generate`
    until: list[str]
    truncated: bool
    shortened: bool  # `hf` would generate beyond max_length


@dataclass(frozen=True)
class Recipe:
    until: list[str]
    max_gen_toks: int
    settings: Mapping[str, Any]  # the task's, over the checkpoint's, over transformers' defaults

    @classmethod
    def of(
        cls, gen_kwargs: Mapping[str, Any], checkpoint: Mapping[str, Any], eos: str | None
    ) -> "Recipe":
        for name in _NUMBERS:
            _check_number(name, gen_kwargs.get(name, 0))
        task = normalize_gen_kwargs(gen_kwargs, _MAX_GEN_TOKS)
        if unknown := task.keys() - _KNOWN:
            raise InputError(f"logitpack has no generation option {min(unknown)}; leave it out")
        own = {name: value for name, value in checkpoint.items() if value is not None}
        # `hf` always sets a temperature and a length, so the checkpoint's never count.
        settings = _DEFAULTS | own | {"temperature": 0.0, "max_length": None} | task
        if settings["do_sample"] and not settings["temperature"]:
            raise InputError("do_sample needs a temperature above 0; add one to --gen_kwargs")
        refused = _UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if settings["do_sample"] else {})
        for name, neutral in refused.items():
            if settings.get(name) not in (None, neutral):
                raise InputError(
                    f"{'the task' if name in task else 'the checkpoint'} asks for "
                    f"{name}={settings[name]}, which logitpack does not support; "
                    f"to go without it, add --gen_kwargs {name}={neutral}"
                )
        until = handle_stop_sequences([stop for stop in task["until"] if stop is not None], eos)
        return cls(until, task["max_gen_toks"], settings)

    def plan(self, prompt: Ids, max_length: int, is_encoder_decoder: bool) -> Plan:
        room = max_length if is_encoder_decoder else max_length - self.max_gen_toks
        if room < 1:
            raise InputError(
                f"max_gen_toks={self.max_gen_toks} leaves no room for a prompt within "
                f"max_length={max_length}; lower the first in --gen_kwargs, or raise the second"
            )
        kept = prompt[-room:]
        wanted = self._budget(len(kept), is_encoder_decoder)
        budget = min(wanted, max_length if is_encoder_decoder else max_length - len(kept))
        options = self._options() | {"max_new_tokens": budget}
        return Plan(kept, options, self.until, len(kept) < len(prompt), budget < wanted)

    def _budget(self, prompt_length: int, is_encoder_decoder: bool) -> int:
        """How many tokens `hf` would generate, at batch size 1."""
        if "" in self.until:  # every text holds it
            return 1
        if own := self.settings.get("max_new_tokens"):  # the checkpoint's outranks the task's
            return int(own)
        # `hf` limits prompt plus answer, even where the decoder sees only a start token.
        total = self.settings["max_length"] or prompt_length + self.max_gen_toks
        budget = int(total) - (1 if is_encoder_decoder else prompt_length)
        if budget < 1:
            raise InputError(
                f"a prompt of {prompt_length} tokens leaves none to generate within a total of "
                f"{total}; set max_gen_toks to 1 or more, and no max_length"
            )
        return budget

    def _options(self) -> dict[str, Any]:
        settings = self.settings
        eos = settings["eos_token_id"]
        return {
            "stop": [stop for stop in self.until if stop],
            "eos_token_ids": [eos] if isinstance(eos, int) else eos,
            "min_new_tokens": settings["min_new_tokens"] or 0,
            "temperature": settings["temperature"],
            "top_k": settings["top_k"] if settings["do_sample"] else None,
            "top_p": settings["top_p"] if settings["do_sample"] else 1.0,
            "repetition_penalty": settings["repetition_penalty"],
        }
