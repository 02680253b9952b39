"""Finds a checkpoint's tokenizer."""

import os
from typing import Any

from logitpack.checkpoints.location import DEFAULT_HUB, Hub, Location, is_denial
from logitpack.errors import InputError

VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "spiece.model")
# Without any of these, transformers builds an empty tokenizer and does not complain.
_FILES = (*VOCABULARY_FILES, "tokenizer_config.json")


def load_tokenizer(
    given: Any, *beside: Location, revision: str | None = None, hub: Hub = DEFAULT_HUB
) -> Any:
    """`given` is a tokenizer, or its name at `revision`. None takes the first one in `beside`."""
    if isinstance(given, str | os.PathLike):
        location = Location(given, revision, None, hub)
        if not _has_tokenizer(location):
            raise location.missing(
                f"{given} has no tokenizer files, such as tokenizer.json; check the name"
            )
        return _load(location)
    if given is None:
        return next(map(_load, filter(_has_tokenizer, beside)), None)
    if not (callable(given) and hasattr(given, "decode")):
        raise InputError(
            f"tokenizer must be a transformers tokenizer or its name, not {given!r:.60}"
        )
    return given


def _has_tokenizer(location: Location) -> bool:
    return any(map(location.find, _FILES))


def _load(location: Location, **overrides: Any) -> Any:
    from transformers import AutoTokenizer

    arguments = location.hub_arguments | overrides
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            location.folder or location.name, trust_remote_code=False, **arguments
        )
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        if is_denial(error) and not arguments["local_files_only"]:
            return _load(location, local_files_only=True)
        cause = " ".join(str(error).split())
        raise InputError(
            f"the tokenizer of {location.name} failed to load ({cause:.300}); "
            "mend its files, or pass another as tokenizer="
        ) from error
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{location.name} lacks its tokenizer's vocabulary; add tokenizer.json")
    return tokenizer
