"""Qwen3: Qwen2, with normed queries and keys in place of their biases."""

from dataclasses import replace

from logitpack.families import llama, qwen2
from logitpack.families._config import Config
from logitpack.families._family import Family


def describe(config: Config) -> Family:
    config.assume(head_dim=128)
    base, biases = qwen2.architecture(config), llama.attention_biases(config)
    return llama.family(config, replace(base, qk_norm="per_head", biases=biases))
