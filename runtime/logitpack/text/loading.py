"""Finds a checkpoint's tokenizer."""

import os
from typing import Any

from logitpack.checkpoints.location import Location
from logitpack.errors import InputError

# Without any of these, transformers builds an empty tokenizer and does not complain.
_FILES = (
    "tokenizer.json",
    "vocab.json",
    "tokenizer.model",
    "spiece.model",
    "tokenizer_config.json",
)


def load_tokenizer(given: Any, beside: Location | None) -> Any:
    """`given` is a tokenizer, the name of one, or None for the one `beside` the weights, if any."""
    if isinstance(given, str | os.PathLike):
        tokenizer = _load(Location(given, None, None))
        if tokenizer is None:
            raise InputError(
                f"{given} has no tokenizer files, such as tokenizer.json; check the name"
            )
        return tokenizer
    if given is not None and not (callable(given) and hasattr(given, "decode")):
        raise InputError(
            f"tokenizer must be a transformers tokenizer or its name, not {given!r:.60}"
        )
    return _load(beside) if given is None and beside else given


def _load(location: Location) -> Any:
    if not any(map(location.find, _FILES)):
        return None
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            location.folder or location.name, revision=location.revision, trust_remote_code=False
        )
    except Exception as error:  # the tokenizers library raises nothing finer
        cause = " ".join(str(error).split())
        raise InputError(
            f"the tokenizer of {location.name} failed to load ({cause:.300}); "
            "mend its files, or pass another as tokenizer="
        ) from error
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{location.name} lacks its tokenizer's vocabulary; add tokenizer.json")
    return tokenizer
