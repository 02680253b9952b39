"""Llama, on which most later families build, and those that differ from it in a few settings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from logitpack.families.config import Config, is_list_of, read_rotary, rotary_settings
from logitpack.families.family import (
    QUERY_KEY_VALUE,
    Family,
    Sources,
    each_block,
    fused,
    made_bidirectional,
    register,
)
from logitpack.layers.architecture import Architecture, Bias, Layer

BLOCK = {
    "attention_norms.input": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "attention.output": "self_attn.o_proj",
    "feed_forward_norms.input": "post_attention_layernorm",
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.up": "mlp.up_proj",
    "feed_forward.down": "mlp.down_proj",
}


def architecture(
    config: Config, share: float | None = None, rotary_settings: Mapping[str, Any] | None = None
) -> Architecture:
    """`share` is the fraction of each head that rotates, in a family that lets it be under 1."""
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.size("head_dim", default=width // heads)
    theta = config.number("rope_theta", 1e4)
    rotary, limit, stretches = read_rotary(
        config, head_dim, theta, share=share, settings=rotary_settings
    )
    return Architecture(
        vocab=config.size("vocab_size"),
        width=width,
        inner=config.size("intermediate_size"),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", default=heads),
        head_dim=head_dim,
        layers=(Layer(head_dim**-0.5, rotary),) * config.size("num_hidden_layers"),
        max_positions=limit,
        stretches=stretches,
        norm="rms",
        norm_eps=config.number("rms_norm_eps", 1e-6),
        activation=config.activation("hidden_act", "silu"),
        gated=True,
    )


def family(
    config: Config, architecture: Architecture, block: Sources = BLOCK, tied: bool = False
) -> Family:
    ends = {"embedding.tokens": "embed_tokens", "decoder.final.norm": "norm", "head": "lm_head"}
    base = Family(
        architecture=architecture,
        prefix="model",
        sources={**ends, **each_block(len(architecture.layers), "layers.{}", block)},
        tied=config.flag("tie_word_embeddings", tied),
    )
    is_causal = config.get("is_causal") is None or config.flag("is_causal", True)
    if is_causal or architecture.bidirectional:
        return base
    return made_bidirectional(config, "is_causal", base)


def attention_biases(config: Config) -> tuple[Bias, ...]:
    return ("qkv", "output") if config.flag("attention_bias", False) else ()


def _all_biases(config: Config) -> tuple[Bias, ...]:
    feed_forward: tuple[Bias, ...] = ("feed_forward",) if config.flag("mlp_bias", False) else ()
    return attention_biases(config) + feed_forward


def layers_of_type(config: Config, kind: str, default: Sequence[bool]) -> Sequence[bool]:
    """Whether each layer is of this kind, from `layer_types` or else from `default`."""
    if (kinds := config.get("layer_types")) is None:
        return default
    if not is_list_of(kinds, len(default), lambda each: each in ("full_attention", kind)):
        config.refuse("layer_types", f"each layer must be full_attention or {kind}")
    return [each == kind for each in kinds]


def sliding_layers(config: Config, default: Sequence[bool]) -> Sequence[bool]:
    return layers_of_type(config, "sliding_attention", default)


def all_but_every(period: int, depth: int) -> list[bool]:
    """For each of `depth` layers, True unless it is the last of a run of `period`."""
    return [(index + 1) % period > 0 for index in range(depth)]


def with_window(
    base: Architecture, window: int | None, sliding: Sequence[bool] | None = None
) -> Architecture:
    """Give a window to the `sliding` layers, or else to all."""
    layers = tuple(
        replace(layer, window=window) if sliding is None or sliding[index] else layer
        for index, layer in enumerate(base.layers)
    )
    return replace(base, layers=layers)


@register("llama")
def describe_llama(config: Config) -> Family:
    """Llama 1 to 3 and their kin, such as SmolLM2."""
    config.assume(max_position_embeddings=2048)  # Early conversions of Llama 1 lack it.
    return family(config, replace(architecture(config), biases=_all_biases(config)))


@register("granite")
def describe_granite(config: Config) -> Family:
    """Granite 3 and its dense kin: Llama, with four constant multipliers."""
    config.assume(max_position_embeddings=2048)
    base, scale = architecture(config), config.number("attention_multiplier", 1.0)
    scaled = replace(
        base,
        layers=tuple(replace(layer, scale=scale) for layer in base.layers),
        biases=_all_biases(config),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        branch_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )
    return family(config, scaled)


@register("phi3")
def describe_phi3(config: Config) -> Family:
    """Phi-3 and Phi-4: Llama, with fused projections."""
    # Published checkpoints name remote code, which transformers has since taken in.
    config.get("auto_map")
    config.assume(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    settings = rotary_settings(config)
    if settings.get("rope_type", settings.get("type")) in ("su", "yarn"):  # Old names of longrope.
        settings["rope_type"] = "longrope"
    share = config.number("partial_rotary_factor", 1.0)
    base = architecture(config, share, settings)
    window = config.optional_size("sliding_window")

    sizes = [heads * base.head_dim for heads in (base.heads, base.kv_heads, base.kv_heads)]
    qkv = dict(zip(QUERY_KEY_VALUE, torch.arange(sum(sizes)).split(sizes), strict=True))
    gate, up = torch.arange(2 * base.inner).chunk(2)
    block = {
        **BLOCK,
        **fused("self_attn.qkv_proj", qkv),
        **fused("mlp.gate_up_proj", {"feed_forward.gate": gate, "feed_forward.up": up}),
    }
    return family(config, with_window(base, window), block)


@register("smollm3")
def describe_smollm3(config: Config) -> Family:
    """SmolLM3: Llama, with no rotation in every fourth layer."""
    config.assume(num_key_value_heads=4, max_position_embeddings=32768, rope_theta=2e6)
    base = architecture(config)
    depth, period = len(base.layers), config.size("no_rope_layer_interval", default=4)
    rotates = config.get("no_rope_layers")  # Despite its name, 1 marks a layer that rotates.
    if rotates is None:
        rotates = all_but_every(period, depth)
    if not isinstance(rotates, list) or not is_list_of(
        rotates[:depth], depth, lambda r: r in (0, 1)
    ):
        config.refuse("no_rope_layers", "it must have a 0 or a 1 for each layer")
    rotates, layer = rotates[:depth], base.layers[0]
    layers = tuple(layer if each else replace(layer, rotary=None) for each in rotates)
    base = replace(base, layers=layers, biases=_all_biases(config))
    has_window = config.flag("use_sliding_window", False)
    sliding = sliding_layers(config, [has_window and not each for each in rotates])
    base = with_window(base, config.optional_size("sliding_window"), sliding)
    return family(config, base, tied=True)
