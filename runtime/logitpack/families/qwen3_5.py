"""Qwen3.5, without its vision tower."""

from logitpack.families import qwen3_5_text
from logitpack.families._config import Config
from logitpack.families._family import Family
from logitpack.families._multimodal import text_half

MEDIA_TOKENS = {"image_token_id": 248056, "video_token_id": 248057}


def describe(config: Config) -> Family:
    return text_half(config, qwen3_5_text.describe, tied=False, **MEDIA_TOKENS)
