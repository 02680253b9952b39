"""GPT-J, and CodeGen, which differs only in how it stores its projections."""

import torch
from torch import Tensor

from logitpack.families import gpt2
from logitpack.families.config import Config
from logitpack.families.family import (
    QUERY_KEY_VALUE,
    Family,
    Source,
    Sources,
    each_block,
    fused,
    register,
)
from logitpack.layers.architecture import Architecture, Layer, Rotary

# GPT-J: attention beside the feed-forward network, and a rotary that pairs neighbours.


BLOCK = {
    "attention_norms.input": "ln_1",
    "attention.output": "attn.out_proj",
    "feed_forward.up": "mlp.fc_in",
    "feed_forward.down": "mlp.fc_out",
}


@register("gptj")
def describe_gptj(config: Config) -> Family:
    base = _architecture(config)
    outputs = in_halves(base, torch.arange(base.width))
    projections = {
        "attention.query": Source("attn.q_proj", outputs, base.width),
        "attention.key": Source("attn.k_proj", outputs, base.width),
        "attention.value": Source("attn.v_proj"),
    }
    return _family(config, base, projections)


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


def in_halves(architecture: Architecture, outputs: Tensor) -> Tensor:
    """GPT-J rotates entry 2i with 2i + 1, and we rotate entry i with i + dims / 2.

    Reordering the queries and the keys alike leaves their products the same.
    """
    rotary = architecture.layers[0].rotary
    dims, heads = rotary.dims if rotary else 0, outputs.reshape(architecture.heads, -1)
    return torch.cat([heads[:, 0:dims:2], heads[:, 1:dims:2], heads[:, dims:]], 1).flatten()


def _family(config: Config, architecture: Architecture, projections: Sources) -> Family:
    blocks = each_block(len(architecture.layers), "h.{}", {**BLOCK, **projections})
    return Family(
        architecture=architecture,
        prefix="transformer",
        sources={**gpt2.ENDS, **blocks},
        tied=config.flag("tie_word_embeddings", False),
    )


# CodeGen: GPT-J, with its projections fused in the four slices that it was trained in.


SLICES = 4


@register("codegen")
def describe_codegen(config: Config) -> Family:
    base = _architecture(config)
    if base.heads % SLICES:
        config.refuse("n_head", f"CodeGen's heads come in {SLICES} equal slices")
    query, value, key = torch.arange(3 * base.width).view(SLICES, 3, -1).unbind(1)
    outputs = in_halves(base, query), in_halves(base, key), value
    projections = fused("attn.qkv_proj", dict(zip(QUERY_KEY_VALUE, outputs, strict=True)))
    return _family(config, base, projections)
