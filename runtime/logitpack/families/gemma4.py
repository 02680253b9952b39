"""Gemma 4, without its vision and audio towers."""

from logitpack.families import gemma4_text
from logitpack.families._config import Config
from logitpack.families._family import Family
from logitpack.families._multimodal import text_half

MEDIA_TOKENS = {"image_token_id": 258880, "audio_token_id": 258881, "video_token_id": 258884}


def describe(config: Config) -> Family:
    return text_half(config, gemma4_text.describe, tied=True, **MEDIA_TOKENS)
