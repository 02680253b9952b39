"""Ministral 8B: Mistral, where `layer_types` says which layers have the sliding window."""

from logitpack.families import mistral
from logitpack.families._config import Config
from logitpack.families._family import Family


def describe(config: Config) -> Family:
    config.assume(max_position_embeddings=131072)
    return mistral.describe(config)
