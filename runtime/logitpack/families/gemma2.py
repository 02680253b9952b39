"""Gemma 2: norms on both sides of each branch, soft caps, and a window in every other layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from logitpack.families import llama
from logitpack.families._config import Config
from logitpack.families._family import Family, Source
from logitpack.layers.architecture import Architecture

# Gemma 2 and 3 store each of these norms' weights minus 1.
NORMS = {
    "attention_norms.input": "input_layernorm",
    "attention_norms.output": "post_attention_layernorm",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "feed_forward_norms.input": "pre_feedforward_layernorm",
    "feed_forward_norms.output": "post_feedforward_layernorm",
}


def describe(config: Config) -> Family:
    base = architecture(config, logit_cap=30.0)
    cap = config.optional_number("attn_logit_softcapping", 50.0)
    base = replace(base, layers=tuple(replace(layer, cap=cap) for layer in base.layers))
    sliding = llama.sliding_layers(config, [index % 2 == 0 for index in range(len(base.layers))])
    window = config.optional_size("sliding_window", 4096)
    return family(config, llama.with_window(base, window, sliding))


def architecture(
    config: Config, logit_cap: float | None, rotary_settings: Mapping[str, Any] | None = None
) -> Architecture:
    config.assume(head_dim=256, num_key_value_heads=4)
    base = llama.architecture(config, rotary_settings=rotary_settings)
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    return replace(
        base,
        layers=tuple(replace(layer, scale=scale) for layer in base.layers),
        norm_at="both",
        activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
        biases=llama.attention_biases(config),
        embedding_scale=base.width**0.5,
        logit_cap=config.optional_number("final_logit_softcapping", logit_cap),
    )


def family(config: Config, architecture: Architecture) -> Family:
    norms = {ours: Source(theirs, offset=1) for ours, theirs in NORMS.items()}
    base = llama.family(config, architecture, {**llama.BLOCK, **norms}, tied=True)
    return replace(base, sources={**base.sources, "decoder.final.norm": Source("norm", offset=1)})
