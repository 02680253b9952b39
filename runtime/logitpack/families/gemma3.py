"""Gemma 3 from 4B up, without its vision tower."""

from logitpack.families import gemma3_text
from logitpack.families._config import Config
from logitpack.families._family import Family
from logitpack.families._multimodal import text_half


def describe(config: Config) -> Family:
    # Prompts mark an image with the opening token, which transformers' processor then expands.
    return text_half(config, _text, tied=True, image_token_index=262144, boi_token_index=255999)


def _text(config: Config) -> Family:
    if config.get("final_logit_softcapping"):
        config.refuse("final_logit_softcapping", "transformers applies it only without the tower")
    return gemma3_text.describe(config)
