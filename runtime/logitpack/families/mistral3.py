"""Mistral Small 3.1 and later, and Ministral 3, without their vision tower."""

from logitpack.families import ministral, ministral3, mistral
from logitpack.families._config import Config
from logitpack.families._family import Family
from logitpack.families._multimodal import text_half

_TEXT_MODELS = {
    "mistral": mistral.describe,
    "ministral": ministral.describe,
    "ministral3": ministral3.describe,
}


def describe(config: Config) -> Family:
    return text_half(config, _text, tied=True, image_token_index=10)


def _text(config: Config) -> Family:
    describe_text = config.choice("model_type", _TEXT_MODELS, "mistral")
    if describe_text is mistral.describe and config.get("layer_types"):
        config.refuse("layer_types", 'transformers reads it only if the model_type is "ministral"')
    return describe_text(config)
