"""Qwen2 and Qwen2.5: Llama, with biased queries, keys and values."""

from dataclasses import replace

from logitpack.families import llama
from logitpack.families._config import Config
from logitpack.families._family import Family
from logitpack.layers.architecture import Architecture


def describe(config: Config) -> Family:
    return llama.family(config, replace(architecture(config), biases=("qkv",)))


def architecture(config: Config, head_dim: int | None = None) -> Architecture:
    base = llama.architecture(config, kv_heads=32, head_dim=head_dim)
    window = config.optional_size("sliding_window", 4096)
    first_sliding = config.number("max_window_layers", 28)
    sliding = llama.sliding_layers(config, [i >= first_sliding for i in range(len(base.layers))])
    return (
        llama.with_window(base, window, sliding)
        if config.flag("use_sliding_window", False)
        else base
    )
