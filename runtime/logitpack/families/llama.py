"""Llama 1 to 3 and their kin, such as SmolLM2. Most later families start from this one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from logitpack.families._config import Config
from logitpack.families._family import Family, Sources, each_block
from logitpack.families._rotary import read_rotary
from logitpack.layers.architecture import Architecture, Bias, Layer

LAYER_TYPES = ("full_attention", "sliding_attention")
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


def describe(config: Config) -> Family:
    config.assume(max_position_embeddings=2048)  # Early conversions of Llama 1 lack it.
    return family(config, replace(architecture(config), biases=all_biases(config)))


def architecture(
    config: Config, share: float | None = None, rotary_settings: Mapping[str, Any] | None = None
) -> Architecture:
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
    return Family(
        architecture=architecture,
        prefix="model",
        sources={**ends, **each_block(len(architecture.layers), "layers.{}", block)},
        tied=config.flag("tie_word_embeddings", tied),
    )


def attention_biases(config: Config) -> tuple[Bias, ...]:
    return ("qkv", "output") if config.flag("attention_bias", False) else ()


def all_biases(config: Config) -> tuple[Bias, ...]:
    feed_forward: tuple[Bias, ...] = ("feed_forward",) if config.flag("mlp_bias", False) else ()
    return attention_biases(config) + feed_forward


def sliding_layers(config: Config, default: Sequence[bool]) -> Sequence[bool]:
    """Whether each layer has a window, from `layer_types` or else from `default`."""
    kinds = config.get("layer_types")
    if kinds is None:
        return default
    if not isinstance(kinds, list) or [k in LAYER_TYPES for k in kinds] != [True] * len(default):
        config.refuse("layer_types", f"each layer must be {' or '.join(LAYER_TYPES)}")
    return [kind == "sliding_attention" for kind in kinds]


def with_window(base: Architecture, window: int | None, sliding: Sequence[bool]) -> Architecture:
    layers = zip(base.layers, sliding, strict=True)
    return replace(base, layers=tuple(replace(a, window=window) if b else a for a, b in layers))
