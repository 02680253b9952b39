"""GPT-J, CodeGen and GPT-NeoX, which compute attention beside the feed-forward network."""

import torch
from torch import Tensor

from logitpack.families import gpt2
from logitpack.families.config import Config, read_rotary
from logitpack.families.family import (
    QUERY_KEY_VALUE,
    Family,
    Source,
    each_block,
    fused,
    fused_by_head,
    register,
)
from logitpack.layers.architecture import Architecture, Bias, Layer, Rotary

_BLOCK = {
    "attention_norms.input": "ln_1",
    "attention.output": "attn.out_proj",
    "feed_forward.up": "mlp.fc_in",
    "feed_forward.down": "mlp.fc_out",
}
_CODEGEN_SLICES = 4
_NEOX_ENDS = {
    "embedding.tokens": "embed_in",
    "decoder.final.norm": "final_layer_norm",
    "head": "embed_out",
}
_NEOX_BLOCK = {
    "attention_norms.input": "input_layernorm",
    "attention.output": "attention.dense",
    "feed_forward_norms.input": "post_attention_layernorm",
    "feed_forward.up": "mlp.dense_h_to_4h",
    "feed_forward.down": "mlp.dense_4h_to_h",
}


@register("gptj")
def describe_gptj(config: Config) -> Family:
    """GPT-J: one norm for both branches, and a rotary that pairs neighbours."""
    base = _architecture(config)
    outputs = _in_halves(base, torch.arange(base.width))
    projections = {
        "attention.query": Source("attn.q_proj", outputs, base.width),
        "attention.key": Source("attn.k_proj", outputs, base.width),
        "attention.value": Source("attn.v_proj"),
    }
    return gpt2.family(config, base, {**_BLOCK, **projections}, tied=False)


@register("codegen")
def describe_codegen(config: Config) -> Family:
    """CodeGen: GPT-J, with its projections fused in the four slices that it was trained in."""
    base = _architecture(config)
    if base.heads % _CODEGEN_SLICES:
        config.refuse("n_head", f"CodeGen's heads come in {_CODEGEN_SLICES} equal slices")
    query, value, key = torch.arange(3 * base.width).view(_CODEGEN_SLICES, 3, -1).unbind(1)
    outputs = _in_halves(base, query), _in_halves(base, key), value
    projections = fused("attn.qkv_proj", dict(zip(QUERY_KEY_VALUE, outputs, strict=True)))
    return gpt2.family(config, base, {**_BLOCK, **projections}, tied=False)


@register("gpt_neox")
def describe_gpt_neox(config: Config) -> Family:
    """GPT-NeoX and Pythia: GPT-J, with a norm for each branch and the usual rotary."""
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    depth, head_dim = config.size("num_hidden_layers"), config.head_dim(width, heads)
    theta = config.number("rotary_emb_base", config.number("rope_theta", 1e4))
    share = config.number("rotary_pct", config.number("partial_rotary_factor", 0.25))
    rotary, limit, stretches = read_rotary(config, head_dim, theta, share=share)
    biases: tuple[Bias, ...] = ("qkv", "output") if config.flag("attention_bias", True) else ()
    architecture = Architecture(
        vocab=config.size("vocab_size"),
        width=width,
        inner=config.size("intermediate_size"),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        layers=(Layer(head_dim**-0.5, rotary),) * depth,
        max_positions=limit,
        stretches=stretches,
        norm="layer",
        norm_eps=config.number("layer_norm_eps", 1e-5),
        parallel="two_norms" if config.flag("use_parallel_residual", True) else None,
        activation=config.activation("hidden_act", "gelu"),
        biases=(*biases, "feed_forward"),
    )
    block = {**_NEOX_BLOCK, **fused_by_head("attention.query_key_value", heads, head_dim)}
    return Family(
        architecture=architecture,
        prefix="gpt_neox",
        sources={**_NEOX_ENDS, **each_block(depth, "layers.{}", block)},
        tied=config.flag("tie_word_embeddings", False),
        synonyms={"lm_head": "embed_out"},
    )


def _architecture(config: Config) -> Architecture:
    width = config.size("hidden_size", "n_embd")
    heads = config.size("num_attention_heads", "n_head")
    head_dim, dims = config.head_dim(width, heads), config.optional_size("rotary_dim", 64) or width
    if dims % 2 or dims > head_dim:
        config.refuse("rotary_dim", f"it must be even and at most the head size, {head_dim}")
    layer = Layer(head_dim**-0.5, Rotary(dims, 1e4))
    return Architecture(
        vocab=config.size("vocab_size"),
        width=width,
        inner=config.size("n_inner", default=4 * width),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        layers=(layer,) * config.size("num_hidden_layers", "n_layer"),
        max_positions=config.size("max_position_embeddings", "n_positions"),
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        parallel="one_norm",
        activation=config.activation("activation_function", "gelu_new"),
        biases=("feed_forward", "head"),
    )


def _in_halves(architecture: Architecture, outputs: Tensor) -> Tensor:
    """GPT-J rotates entry 2i with 2i + 1, and we rotate entry i with i + dims / 2.

    Reordering the queries and the keys alike leaves their products the same.
    """
    rotary = architecture.layers[0].rotary
    assert rotary
    dims, heads = rotary.dims, outputs.reshape(architecture.heads, -1)
    return torch.cat([heads[:, 0:dims:2], heads[:, 1:dims:2], heads[:, dims:]], 1).flatten()
