"""Gemma 2 and Gemma 3."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from logitpack.families import llama
from logitpack.families.config import Config, by_layer_type
from logitpack.families.family import Family, Source, register, text_half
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


@register("gemma2")
def describe_gemma2(config: Config) -> Family:
    """Gemma 2: norms on both sides of each branch, soft caps, and a window in every other layer."""
    base = _gemma2_architecture(config, logit_cap=30.0)
    cap = config.optional_number("attn_logit_softcapping", 50.0)
    base = replace(base, layers=tuple(replace(layer, cap=cap) for layer in base.layers))
    sliding = llama.sliding_layers(config, [index % 2 == 0 for index in range(len(base.layers))])
    window = config.optional_size("sliding_window", 4096)
    return _gemma2_family(config, llama.with_window(base, window, sliding))


def _gemma2_architecture(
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


def _gemma2_family(config: Config, architecture: Architecture) -> Family:
    norms = {ours: Source(theirs, offset=1) for ours, theirs in NORMS.items()}
    base = llama.family(config, architecture, {**llama.BLOCK, **norms}, tied=True)
    return replace(base, sources={**base.sources, "decoder.final.norm": Source("norm", offset=1)})


@register("gemma3_text")
def describe_gemma3_text(config: Config) -> Family:
    """Gemma 3's text model: Gemma 2, with normed queries and keys and two rotations."""
    # The published configs of the larger models leave these out.
    config.assume(vocab_size=262208, num_attention_heads=8, max_position_embeddings=131072)
    theta = config.number("rope_theta", 1e6)
    local_theta = config.number("rope_local_base_freq", 1e4)
    rotations = by_layer_type(config, theta, local_theta)
    full, local = (_gemma2_architecture(config, None, each) for each in rotations)
    window = config.optional_size("sliding_window", 4096)
    if is_encoder := config.flag("use_bidirectional_attention", False):  # EmbeddingGemma
        window = window and window // 2 + 1
    windowed = replace(local.layers[0], window=window)
    period = config.size("sliding_window_pattern", default=6)
    sliding = llama.sliding_layers(config, llama.all_but_every(period, len(full.layers)))
    layers = tuple(windowed if slides else full.layers[0] for slides in sliding)
    architecture = replace(full, layers=layers, qk_norm="per_head", bidirectional=is_encoder)
    return _gemma2_family(config, architecture)


@register("gemma3")
def describe_gemma3(config: Config) -> Family:
    """Gemma 3 from 4B up, without its vision tower."""
    # Prompts mark an image with the opening token, which transformers' processor then expands.
    return text_half(
        config, _gemma3_text, tied=True, image_token_index=262144, boi_token_index=255999
    )


def _gemma3_text(config: Config) -> Family:
    if config.get("final_logit_softcapping"):
        config.refuse("final_logit_softcapping", "transformers applies it only without the tower")
    return describe_gemma3_text(config)
