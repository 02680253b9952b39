"""Qwen3.5, dense or with experts, without its vision tower."""

from dataclasses import replace

import torch

from logitpack.families import llama
from logitpack.families.config import Config, rotary_settings
from logitpack.families.family import (
    Family,
    Source,
    Sources,
    each_block,
    expert_sources,
    fused,
    in_every_layer,
    read_mixture,
    register,
    text_half,
)
from logitpack.layers.architecture import Architecture, DeltaNet, Layer

# These norms are stored less one, but the one inside DeltaNet is not.
_NORMS = {
    "attention_norms.input": "input_layernorm",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "feed_forward_norms.input": "post_attention_layernorm",
}
_DELTA_NET = {
    "attention": "linear_attn",
    "attention.query_key_value": "linear_attn.in_proj_qkv",
    "attention.convolution": "linear_attn.conv1d",
    "attention.strength": "linear_attn.in_proj_b",
    "attention.time_step": "linear_attn.in_proj_a",
    "attention.gate": "linear_attn.in_proj_z",
    "attention.norm": "linear_attn.norm",
    "attention.output": "linear_attn.out_proj",
}
_MEDIA_TOKENS = {"image_token_id": 248056, "video_token_id": 248057}
_SHARED_EXPERT = {
    "feed_forward.gate": "mlp.shared_expert.gate_proj",
    "feed_forward.up": "mlp.shared_expert.up_proj",
    "feed_forward.down": "mlp.shared_expert.down_proj",
    "mixture.shared_gate": "mlp.shared_expert_gate",
}


@register("qwen3_5_text")
def describe_qwen3_5_text(config: Config) -> Family:
    """Qwen3.5's text model: gated DeltaNet in most layers, and gated attention in the rest."""
    config.assume(num_key_value_heads=4)
    return _family(config, _architecture(config))


@register("qwen3_5")
def describe_qwen3_5(config: Config) -> Family:
    """Qwen3.5, without its vision tower."""
    return text_half(config, describe_qwen3_5_text, tied=False, **_MEDIA_TOKENS)


@register("qwen3_5_moe_text")
def describe_qwen3_5_moe_text(config: Config) -> Family:
    """Qwen3.5's text model with experts in every layer, and a gated one that all tokens share."""
    inner = config.size("shared_expert_intermediate_size", default=512)
    config.assume(num_key_value_heads=2, num_experts_per_tok=8, intermediate_size=inner)
    mixture = read_mixture(config, config.size("moe_intermediate_size", default=512))
    mixture = replace(mixture, renormalised=True, shared="gated")
    base = replace(_architecture(config), inner=inner)
    block = {**llama.BLOCK, **_SHARED_EXPERT, **expert_sources(mixture)}
    return _family(config, in_every_layer(base, mixture), block)


@register("qwen3_5_moe")
def describe_qwen3_5_moe(config: Config) -> Family:
    """Qwen3.5's mixtures of experts, such as Qwen3.5-35B-A3B, without their vision tower."""
    return text_half(config, describe_qwen3_5_moe_text, tied=False, **_MEDIA_TOKENS)


def _architecture(config: Config) -> Architecture:
    config.assume(head_dim=256, max_position_embeddings=32768)
    if not config.flag("attn_output_gate", True):
        config.refuse("attn_output_gate", "logitpack computes only Qwen3.5's gated attention")
    for key in ("hidden_act", "output_gate_type"):
        config.choice(key, {"silu": None, "swish": None}, "silu")
    # These share the rotation among an image's axes, on all of which text has the same position.
    settings = {key: value for key, value in rotary_settings(config).items() if "mrope" not in key}
    base = llama.architecture(config, config.number("partial_rotary_factor", 0.25), settings)
    delta_net = DeltaNet(
        key_heads=config.size("linear_num_key_heads", default=16),
        key_dim=config.size("linear_key_head_dim", default=128),
        value_heads=config.size("linear_num_value_heads", default=32),
        value_dim=config.size("linear_value_head_dim", default=128),
        taps=config.size("linear_conv_kernel_dim", default=4),
    )
    if delta_net.value_heads % delta_net.key_heads:
        config.refuse("linear_num_key_heads", "it must divide linear_num_value_heads")
    interval = 1  # The interval counts only if the config does not list the layers' types.
    if config.get("layer_types") is None:
        interval = config.size("full_attention_interval", default=4)
    usual = llama.all_but_every(interval, len(base.layers))
    layers = zip(base.layers, llama.layers_of_type(config, "linear_attention", usual), strict=True)
    return replace(
        base,
        layers=tuple(Layer(1.0, linear=True) if linear else layer for layer, linear in layers),
        qk_norm="per_head",
        attention_gate=True,
        delta_net=delta_net,
        biases=llama.attention_biases(config),
    )


def _family(config: Config, architecture: Architecture, block: Sources = llama.BLOCK) -> Family:
    heads, head_dim, layers = architecture.heads, architecture.head_dim, architecture.layers
    query, gate = torch.arange(heads * 2 * head_dim).view(heads, 2, head_dim).unbind(1)
    norms = {ours: Source(theirs, offset=1) for ours, theirs in _NORMS.items()}
    gated = fused("self_attn.q_proj", {"attention.query": query, "attention.gate": gate})
    base = llama.family(config, architecture, {**block, **norms, **gated})
    linear = {
        ours: source
        for ours, source in each_block(len(layers), "layers.{}", _DELTA_NET).items()
        if layers[int(ours.split(".")[2])].linear
    }
    sources = {**base.sources, **linear, "decoder.final.norm": Source("norm", offset=1)}
    # `mtp` drafts further tokens for speculative decoding.
    return replace(base, sources=sources, unused=("mtp",))
