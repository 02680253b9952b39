"""Qwen2 and Qwen2.5: Llama, with biased queries, keys and values."""

from dataclasses import replace

from logitpack.families import llama
from logitpack.families._config import Config
from logitpack.families._family import Family
from logitpack.layers.architecture import Architecture


def describe(config: Config) -> Family:
    return llama.family(config, replace(architecture(config), biases=("qkv",)))


def architecture(config: Config) -> Architecture:
    config.assume(num_key_value_heads=32)
    base = llama.architecture(config)
    first_sliding = config.optional_number("max_window_layers", 28) or 0
    sliding = llama.sliding_layers(config, [i >= first_sliding for i in range(len(base.layers))])
    if not config.flag("use_sliding_window", False):
        config.get("sliding_window")  # Published configs give a size even when it is off.
        return base
    return llama.with_window(base, config.optional_size("sliding_window", 4096), sliding)
