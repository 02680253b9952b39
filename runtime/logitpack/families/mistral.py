"""Mistral, Ministral and Mixtral."""

from dataclasses import replace

from logitpack.families import llama
from logitpack.families.config import Config, rotary_settings
from logitpack.families.family import (
    REGISTRY,
    Family,
    expert_sources,
    in_every_layer,
    read_mixture,
    register,
    text_half,
)
from logitpack.layers.architecture import QueryGrowth

_MINISTRAL3_ROTARY = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@register("mistral")
def describe_mistral(config: Config) -> Family:
    """Mistral: Llama, with a sliding window in every layer."""
    config.assume(num_key_value_heads=8)
    base = llama.architecture(config)
    sliding = llama.sliding_layers(config, [True] * len(base.layers))
    window = config.optional_size("sliding_window", 4096)
    return llama.family(config, llama.with_window(base, window, sliding))


@register("ministral")
def describe_ministral(config: Config) -> Family:
    """Ministral 8B: Mistral, where `layer_types` says which layers have the sliding window."""
    config.assume(max_position_embeddings=131072)
    return describe_mistral(config)


@register("ministral3")
def describe_ministral3(config: Config) -> Family:
    """Ministral 3's and Devstral 2's text model: Mistral, with queries that grow with position."""
    config.assume(head_dim=128, num_key_value_heads=8, rms_norm_eps=1e-5)
    config.assume(max_position_embeddings=262144)
    settings = rotary_settings(config) or dict(_MINISTRAL3_ROTARY)
    own = Config(dict(settings), within="the rotary setting ")
    period = own.size("original_max_position_embeddings")
    rate = own.optional_number("llama_4_scaling_beta")
    for key in ("llama_4_scaling_beta", "max_position_embeddings"):
        settings.pop(key, None)  # These do not change the rotation.
    base = llama.architecture(config, rotary_settings=settings)
    layer = replace(
        base.layers[0],
        window=config.optional_size("sliding_window"),
        query_growth=QueryGrowth(rate, period) if rate else None,
    )
    return llama.family(config, replace(base, layers=(layer,) * len(base.layers)))


@register("mistral3")
def describe_mistral3(config: Config) -> Family:
    """Mistral Small 3.1 and later, and Ministral 3, without their vision tower."""
    return text_half(config, _mistral3_text, tied=True, image_token_index=10)


def _mistral3_text(config: Config) -> Family:
    models = {name: REGISTRY[name] for name in ("mistral", "ministral", "ministral3")}
    describe_text = config.choice("model_type", models, "mistral")
    if describe_text is describe_mistral and config.get("layer_types"):
        config.refuse("layer_types", 'transformers reads it only if the model_type is "ministral"')
    return describe_text(config)


@register("mixtral")
def describe_mixtral(config: Config) -> Family:
    """Mixtral: Mistral, with experts in place of each feed-forward network."""
    config.assume(num_key_value_heads=8, num_experts_per_tok=2, rms_norm_eps=1e-5, rope_theta=1e6)
    base = llama.architecture(config)
    base = llama.with_window(base, config.optional_size("sliding_window"))
    mixture = read_mixture(config, base.inner)
    sources = expert_sources(
        mixture, "block_sparse_moe.gate", "block_sparse_moe.experts", ("w1", "w3", "w2")
    )
    family = llama.family(config, in_every_layer(base, mixture), {**llama.BLOCK, **sources})
    # transformers 5 renames the module in memory, and keeps the old name on disk.
    synonyms = {
        f"layers.{index}.mlp.{part}": f"layers.{index}.block_sparse_moe.{part}"
        for index in range(len(base.layers))
        for part in ("gate", "experts")
    }
    return replace(family, synonyms=synonyms)
