"""Gemma 4 12B, without its embeddings of images and sounds."""

from logitpack.families import gemma4, gemma4_unified_text
from logitpack.families._config import Config
from logitpack.families._family import Family
from logitpack.families._multimodal import text_half


def describe(config: Config) -> Family:
    return text_half(config, gemma4_unified_text.describe, tied=True, **gemma4.MEDIA_TOKENS)
