"""GPT-2."""

import torch

from logitpack.families import limits
from logitpack.families.config import Config
from logitpack.families.family import QUERY_KEY_VALUE, Family, Source, each_block, fused, register
from logitpack.layers.architecture import Architecture, Layer

ENDS = {
    "embedding.tokens": "wte",
    "embedding.positions": "wpe",
    "decoder.final.norm": "ln_f",
    "head": "lm_head",
}


@register("gpt2")
def describe_gpt2(config: Config) -> Family:
    width = config.size("hidden_size", "n_embd")
    heads = config.size("num_attention_heads", "n_head")
    depth, head_dim = config.size("num_hidden_layers", "n_layer"), config.head_dim(width, heads)
    scale = head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    architecture = Architecture(
        vocab=config.size("vocab_size", default=50257),
        width=width,
        inner=config.size("n_inner", default=4 * width),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        layers=tuple(Layer(scale / (index + 1) if by_depth else scale) for index in range(depth)),
        max_positions=config.size(
            "max_position_embeddings", "n_positions", default=1024, most=limits.LEARNED_POSITIONS
        ),
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        activation=config.activation("activation_function", "gelu_new"),
        biases=("qkv", "output", "feed_forward"),
        learned_positions=True,
    )
    qkv = dict(zip(QUERY_KEY_VALUE, torch.arange(3 * width).chunk(3), strict=True))
    block = {
        "attention_norms.input": "ln_1",
        **fused("attn.c_attn", qkv, inputs_first=True),
        "attention.output": Source("attn.c_proj", inputs_first=True),
        "feed_forward_norms.input": "ln_2",
        "feed_forward.up": Source("mlp.c_fc", inputs_first=True),
        "feed_forward.down": Source("mlp.c_proj", inputs_first=True),
    }
    return Family(
        architecture=architecture,
        prefix="transformer",
        sources={**ENDS, **each_block(depth, "h.{}", block)},
        tied=config.flag("tie_word_embeddings", True),
    )
