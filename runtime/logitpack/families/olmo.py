"""OLMo 2, OLMo 3 and OLMoE."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from logitpack.families import llama
from logitpack.families.config import Config, by_layer_type
from logitpack.families.family import Family, expert_sources, in_every_layer, read_mixture, register
from logitpack.layers.architecture import Architecture

_BLOCK = llama.BLOCK | {
    "attention_norms.output": "post_attention_layernorm",
    "feed_forward_norms.output": "post_feedforward_layernorm",
}
_OLMO3_THETA = 5e5


@register("olmo2")
def describe_olmo2(config: Config) -> Family:
    """OLMo 2: Llama, with norms after each branch and across all heads' queries and keys."""
    return llama.family(config, _olmo2_architecture(config), _BLOCK)


def _olmo2_architecture(
    config: Config, rotary_settings: Mapping[str, Any] | None = None
) -> Architecture:
    config.assume(rms_norm_eps=1e-5)
    base = llama.architecture(config, rotary_settings=rotary_settings)
    biases = llama.attention_biases(config)
    return replace(base, norm_at="output", qk_norm="all_heads", biases=biases)


@register("olmo3")
def describe_olmo3(config: Config) -> Family:
    """OLMo 3: OLMo 2, with a window in three layers of four. Only the fourth scales its angles."""
    config.assume(max_position_embeddings=2048)
    theta = config.number("rope_theta", _OLMO3_THETA)
    if theta != _OLMO3_THETA and not config.section("rope_parameters"):
        config.refuse(
            "rope_theta",
            "transformers 4 applies it to the layers with a window and transformers 5 does not; "
            "give rope_parameters for full_attention and sliding_attention instead",
        )
    rotations = by_layer_type(config, theta, _OLMO3_THETA)
    full, local = (_olmo2_architecture(config, each) for each in rotations)
    windowed = replace(local.layers[0], window=config.optional_size("sliding_window", 4096))
    sliding = llama.sliding_layers(config, llama.all_but_every(4, len(full.layers)))
    layers = tuple(windowed if slides else full.layers[0] for slides in sliding)
    return llama.family(config, replace(full, layers=layers), _BLOCK)


@register("olmoe")
def describe_olmoe(config: Config) -> Family:
    """OLMoE: Llama, with experts, and with norms across all heads' queries and keys."""
    config.assume(num_experts_per_tok=8, rms_norm_eps=1e-5)
    biases = llama.attention_biases(config)
    base = replace(llama.architecture(config), qk_norm="all_heads", biases=biases)
    mixture = read_mixture(config, base.inner)
    mixture = replace(mixture, renormalised=config.flag("norm_topk_prob", False))
    block = {**llama.BLOCK, **expert_sources(mixture)}
    return llama.family(config, in_every_layer(base, mixture), block)
