"""OLMo 2: Llama, with norms after each branch and across all heads' queries and keys."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from logitpack.families import llama
from logitpack.families._config import Config
from logitpack.families._family import Family
from logitpack.layers.architecture import Architecture

BLOCK = llama.BLOCK | {
    "attention_norms.output": "post_attention_layernorm",
    "feed_forward_norms.output": "post_feedforward_layernorm",
}


def describe(config: Config) -> Family:
    return llama.family(config, architecture(config), BLOCK)


def architecture(config: Config, rotary_settings: Mapping[str, Any] | None = None) -> Architecture:
    config.assume(rms_norm_eps=1e-5)
    base = llama.architecture(config, rotary_settings=rotary_settings)
    biases = llama.attention_biases(config)
    return replace(base, norm_at="output", qk_norm="all_heads", biases=biases)
