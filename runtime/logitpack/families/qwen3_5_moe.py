"""Qwen3.5's mixtures of experts, such as Qwen3.5-35B-A3B, without their vision tower."""

from logitpack.families import qwen3_5, qwen3_5_moe_text
from logitpack.families._config import Config
from logitpack.families._family import Family
from logitpack.families._multimodal import text_half


def describe(config: Config) -> Family:
    return text_half(config, qwen3_5_moe_text.describe, tied=False, **qwen3_5.MEDIA_TOKENS)
