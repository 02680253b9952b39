"""Reads the text half of a checkpoint that wraps a language model with image or audio towers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from logitpack.families._config import Config
from logitpack.families._family import Family

# Published files put `language_model.model.` before the text model's names, or
# `model.language_model.` as transformers does in memory from 4.52 on.
PREFIX = r"(?:model\.)?language_model(?:\.model)?|model"
_TOWERS = ("vision_tower", "audio_tower", "visual")
_PROJECTORS = ("multi_modal_projector", "embed_vision", "embed_audio", "vision_embedder")


def text_half(
    config: Config, describe: Callable[[Config], Family], *, tied: bool, **media_tokens: int
) -> Family:
    """The family that `describe` reads from `text_config`.

    `tied` is the wrapper's default for `tie_word_embeddings`. Each of `media_tokens` is a setting
    that holds the id of a placeholder for an image, a video or a sound, with its default.
    """
    config.get("vision_config")
    config.get("audio_config")
    text = config.nested("text_config")
    family = describe(text)
    text.check_unread(family.architecture)
    # transformers takes `image_token_id` and `image_token_index` to mean the same.
    ids = [
        config.get(key.replace("_index", "_id"), config.get(key, default))
        for key, default in media_tokens.items()
    ]
    return replace(
        family,
        prefix=PREFIX,
        unused=(*family.unused, *_TOWERS, *_PROJECTORS),
        tied=config.flag("tie_word_embeddings", tied or family.tied),
        media_ids=frozenset(each for each in ids if isinstance(each, int)),
    )


def text_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The contents of a config.json, with the gaps filled from its `text_config`."""
    text = settings.get("text_config") or {}
    return {**settings, **{key: text[key] for key in text if settings.get(key) is None}}


def with_vocab(settings: Mapping[str, Any], vocab: int) -> dict[str, Any]:
    """The contents of a config.json for another vocabulary size."""
    if text := settings.get("text_config"):
        return {**settings, "text_config": with_vocab(text, vocab)}
    per_layer = settings.keys() & {"vocab_size_per_layer_input"}
    return {**settings, **dict.fromkeys(["vocab_size", *per_layer], vocab)}
