"""How a checkpoint that sentence-transformers saved turns a text into one vector."""

import json
from dataclasses import dataclass
from typing import Any

from logitpack.checkpoints.location import Location
from logitpack.errors import Error, InputError

_MODES = {"lasttoken": "last", "mean": "mean", "weightedmean": "weightedmean"}
# Before version 5.4, sentence-transformers wrote a flag for each mode.
_FLAGS = {"mean_tokens": "mean", "weightedmean_tokens": "weightedmean"}
# Settings that change the vectors, each with its harmless value.
_PLAIN = {
    "do_lower_case": False,
    "processing_kwargs": {},
    "transformer_task": "feature-extraction",
    "truncate_dim": None,
}


@dataclass(frozen=True)
class Pooling:
    mode: str = "last"
    normalize: bool = False
    prompt: str = ""  # It goes before every text.
    as_chat: bool = False  # Each text goes through the chat template, as a user's message.
    max_tokens: int | None = None
    refusal: str | None = None  # Why the checkpoint's own pooling cannot be followed.


def read_pooling(location: Location) -> Pooling | None:
    """None if there is no modules.json. A fault stops only `embed`, so it is not raised here."""
    try:
        path = location.find("modules.json")
        return _read(location, json.loads(path.read_bytes())) if path else None
    except Error as error:
        return Pooling(refusal=error.reason)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        return Pooling(refusal=f"its sentence-transformers files are damaged ({error!r:.100})")


def _read(location: Location, modules: list[dict[str, Any]]) -> Pooling:
    kinds = [
        each["type"].rpartition(".")[2]
        if each["type"].startswith("sentence_transformers.")
        else each["type"]
        for each in modules
    ]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise InputError(
            f"its modules.json lists {', '.join(kinds)}, but logitpack computes only Transformer, "
            "Pooling and Normalize, in that order"
        )
    pooling = location.read_json(f"{modules[1]['path']}/config.json")
    if not pooling:
        raise location.missing(f"it lacks {modules[1]['path']}/config.json")
    settings = location.read_json("sentence_bert_config.json")
    settings |= location.read_json("config_sentence_transformers.json")
    for key, harmless in _PLAIN.items():
        if settings.get(key) not in (None, harmless):
            raise InputError(f"it sets {key} = {settings[key]!r:.100}, which logitpack lacks")
    name = settings.get("default_prompt_name")
    prompt = settings["prompts"][name] if name else ""
    as_chat = "message" in settings.get("modality_config", {})
    if prompt and (as_chat or not pooling.get("include_prompt", True)):
        other = "a chat template" if as_chat else "include_prompt = false"
        raise InputError(f"it has both a default prompt and {other}, which logitpack lacks")
    limit = int(settings.get("max_seq_length") or 0) or None
    return Pooling(_mode(pooling), "Normalize" in kinds, prompt, as_chat, limit)


def _mode(config: dict[str, Any]) -> str:
    flags = [key for key in config if key.startswith("pooling_mode_") and config[key]]
    names = [key.removeprefix("pooling_mode_") for key in flags]
    given = config.get("pooling_mode") or [_FLAGS.get(name, name) for name in names] or "mean"
    mode = given if isinstance(given, str) else " and ".join(given)
    if mode not in _MODES:
        raise InputError(f"its pooling is {mode}, but logitpack computes only {', '.join(_MODES)}")
    return _MODES[mode]
