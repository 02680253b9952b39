"""How a checkpoint turns a text into one vector, by sentence-transformers' files or by GGUF's."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from logitpack.checkpoints.gguf.file import Contents, Metadata
from logitpack.checkpoints.location import Location
from logitpack.checkpoints.saved import SavedModel
from logitpack.errors import Error, InputError

_MODES = {"lasttoken": "last", "mean": "mean", "weightedmean": "weightedmean"}
# Before version 5.4, sentence-transformers wrote a flag for each mode.
_FLAGS = {"mean_tokens": "mean", "weightedmean_tokens": "weightedmean"}
# These are the values of llama.cpp's `llama_pooling_type`. It does not pool for 0.
_GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}
# Settings that change the hidden states, each with its harmless value.
_PLAIN = {
    "config_args": {},
    "config_kwargs": {},
    "do_lower_case": False,
    "processing_kwargs": {},
    "transformer_task": "feature-extraction",
}
_HARMLESS_TOKENIZER_OPTIONS = {"model_max_length", "padding_side", "trust_remote_code"}


@dataclass(frozen=True)
class Pooling:
    mode: str = "last"
    normalize: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # These are by name.
    default_prompt: str = ""
    include_prompt: bool = True  # The tokens of a prompt before a text are pooled too.
    as_chat: bool = False  # A text is a user's message, and a prompt is a system message.
    max_tokens: int | None = None
    from_gguf: bool = False
    unsupported: str | None = None  # A step after the hidden states that logitpack lacks.
    refusal: str | None = None  # Why even the checkpoint's hidden states cannot be had.


def read_pooling(saved: SavedModel, adapters: Sequence[Location] = ()) -> Pooling | None:
    """None for a plain model. A fault stops only `embed`, so it is not raised here.

    The settings of the last of `adapters` that has any replace the model's.
    """
    try:
        locations = adapters if saved.gguf else [saved.location, *adapters]
        for location in reversed(locations):
            if path := location.find("modules.json"):
                return _read_modules(location, saved.config, json.loads(path.read_bytes()))
        return _read_gguf(saved.gguf) if saved.gguf else None
    except Error as error:
        return Pooling(refusal=error.reason)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        return Pooling(refusal=f"its settings for embedding are damaged ({error!r:.100})")


def _read_gguf(contents: Contents) -> Pooling | None:
    number = Metadata(contents).get("pooling_type")
    if not number and not contents.metadata.get("tokenizer.ggml.add_eos_token"):
        return None
    mode = _GGUF_MODES.get(number, f"type {number}") if number else "lasttoken"
    return Pooling(_MODES.get(mode, mode), from_gguf=True, unsupported=_unsupported_mode(mode))


def _read_modules(
    location: Location, config: Mapping[str, Any], modules: list[dict[str, Any]]
) -> Pooling:
    kinds = [re.sub(r"^sentence_transformers\.(.*\.)?", "", each["type"]) for each in modules]
    other_modules = (
        f"its modules.json lists {', '.join(kinds)}, but logitpack computes only Transformer, "
        "Pooling and Normalize, in that order"
    )
    if kinds[:2] != ["Transformer", "Pooling"]:
        raise InputError(other_modules)
    pooling = location.read_json(f"{modules[1]['path']}/config.json")
    if not pooling:
        raise location.missing(f"it lacks {modules[1]['path']}/config.json")
    settings = location.read_json("sentence_bert_config.json")
    settings |= location.read_json("config_sentence_transformers.json")
    for key, harmless in _PLAIN.items():
        if settings.get(key) not in (None, harmless):
            raise InputError(f"it sets {key} = {settings[key]!r:.100}, which logitpack lacks")

    mode = _mode(pooling)
    unsupported = _unsupported_mode(mode)
    if kinds[2:] not in ([], ["Normalize"]):
        unsupported = other_modules
    elif settings.get("truncate_dim"):
        unsupported = f"it sets truncate_dim = {settings['truncate_dim']}, which logitpack lacks"
    # sentence-transformers always knows these two names.
    prompts = {"query": "", "document": ""}
    prompts |= {name: str(text or "") for name, text in settings.get("prompts", {}).items()}
    default_name = settings.get("default_prompt_name")
    return Pooling(
        _MODES.get(mode, mode),
        normalize="Normalize" in kinds,
        prompts=prompts,
        default_prompt=prompts[default_name] if default_name else "",
        include_prompt=bool(pooling.get("include_prompt", True)),
        as_chat="message" in settings.get("modality_config", {}),
        max_tokens=_max_tokens(location, settings, config),
        unsupported=unsupported,
    )


def _max_tokens(
    location: Location, settings: Mapping[str, Any], config: Mapping[str, Any]
) -> int | None:
    """Older versions save the limit among their own settings, and version 6 in the tokenizer's."""
    options = settings.get("tokenizer_args") or settings.get("processor_kwargs") or {}
    if others := options.keys() - _HARMLESS_TOKENIZER_OPTIONS:
        raise InputError(f"it gives its tokenizer the option {min(others)}, which logitpack lacks")
    if limit := options.get("model_max_length") or settings.get("max_seq_length"):
        return int(limit)
    tokenizer_limit = location.read_json("tokenizer_config.json").get("model_max_length")
    limits = (tokenizer_limit, config.get("max_position_embeddings"))
    return min((int(each) for each in limits if each), default=None)


def _mode(config: Mapping[str, Any]) -> str:
    flags = [key for key in config if key.startswith("pooling_mode_") and config[key]]
    names = [key.removeprefix("pooling_mode_") for key in flags]
    given = config.get("pooling_mode") or [_FLAGS.get(name, name) for name in names] or "mean"
    return given if isinstance(given, str) else " and ".join(given)


def _unsupported_mode(mode: str) -> str | None:
    if mode in _MODES:
        return None
    return f"its pooling is {mode}, but logitpack computes only {', '.join(_MODES)}"
