"""Reads transformers' generation settings, for hosts that pass them to its `generate`."""

from collections.abc import Mapping
from typing import Any

from logitpack.arguments import integer
from logitpack.families import text_settings
from logitpack.model import Model

# What transformers uses where neither the caller nor the checkpoint gives a value.
DEFAULTS = {
    "top_k": 50,
    "top_p": 1.0,
    "min_p": None,
    "repetition_penalty": 1.0,
    "min_length": 0,
    "min_new_tokens": None,
}
# Settings that `Model.generate` lacks, each with the value that switches it off. None does too.
_UNSUPPORTED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
}
_UNSUPPORTED_IN_SAMPLING = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "typical_p": 1,
}
_FOR_BEAMS = ("early_stopping", "length_penalty")
SETTINGS = frozenset({*DEFAULTS, *_UNSUPPORTED, *_UNSUPPORTED_IN_SAMPLING, *_FOR_BEAMS})


def checkpoint_settings(model: Model) -> dict[str, Any]:
    """The checkpoint's, over the defaults. Without generation_config.json, config.json has them."""
    stored = model.generation_config or text_settings(model.config)
    return DEFAULTS | {name: value for name, value in stored.items() if value is not None}


def unsupported(settings: Mapping[str, Any], sampling: bool) -> dict[str, Any]:
    """The settings in force that `Model.generate` lacks, with the values that switch them off."""
    lacking = _UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if sampling else {})
    return {name: off for name, off in lacking.items() if settings.get(name) not in (None, off)}


def generate_options(
    settings: Mapping[str, Any], temperature: float, decoder_length: int
) -> dict[str, Any]:
    """Keywords for `Model.generate`, where the decoder starts with `decoder_length` tokens."""
    least, top_p, penalty = (settings[k] for k in ("min_new_tokens", "top_p", "repetition_penalty"))
    if least is None:
        least = max(integer("min_length", settings["min_length"] or 0, 0) - decoder_length, 0)
    return {
        "min_new_tokens": least,
        "temperature": temperature,
        "top_k": settings["top_k"] if temperature else None,
        "top_p": top_p if temperature and top_p is not None else 1.0,
        "min_p": (settings["min_p"] or 0.0) if temperature else 0.0,
        "repetition_penalty": 1.0 if penalty is None else penalty,
    }
