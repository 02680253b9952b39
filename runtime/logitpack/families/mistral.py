"""Mistral: Llama, with a sliding window in every layer."""

from logitpack.families import llama
from logitpack.families._config import Config
from logitpack.families._family import Family


def describe(config: Config) -> Family:
    config.assume(num_key_value_heads=8)
    base = llama.architecture(config)
    sliding = llama.sliding_layers(config, [True] * len(base.layers))
    window = config.optional_size("sliding_window", 4096)
    return llama.family(config, llama.with_window(base, window, sliding))
