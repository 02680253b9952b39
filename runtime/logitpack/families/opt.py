"""OPT. The 350m variant norms after each sum, and has a narrower embedding."""

import torch

from logitpack.families.config import MAX_LEARNED_POSITIONS, Config
from logitpack.families.family import Family, Source, each_block, register
from logitpack.layers.architecture import Architecture, Layer

_UNUSED_POSITIONS = 2  # The table of positions starts with two rows that are never read.
_ENDS = {
    "embedding.tokens": "decoder.embed_tokens",
    "embedding.projection": "decoder.project_in",
    "decoder.final.norm": "decoder.final_layer_norm",
    "decoder.final.projection": "decoder.project_out",
    "head": "lm_head",
}
_BLOCK = {
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.out_proj",
    "attention_norms.input": "self_attn_layer_norm",
    "attention_norms.sum": "self_attn_layer_norm",
    "feed_forward.up": "fc1",
    "feed_forward.down": "fc2",
    "feed_forward_norms.input": "final_layer_norm",
    "feed_forward_norms.sum": "final_layer_norm",
}


@register("opt")
def describe_opt(config: Config) -> Family:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    depth, head_dim = config.size("num_hidden_layers"), config.head_dim(width, heads)
    limit = config.size("max_position_embeddings", most=MAX_LEARNED_POSITIONS)
    narrow = config.size("word_embed_proj_dim", default=width)
    norm_first = config.flag("do_layer_norm_before", True)
    architecture = Architecture(
        vocab=config.size("vocab_size"),
        width=width,
        inner=config.size("ffn_dim"),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        layers=(Layer(head_dim**-0.5),) * depth,
        max_positions=limit,
        norm="layer",
        norm_eps=1e-5,
        norm_at="input" if norm_first else "sum",
        final_norm=norm_first and not config.flag("_remove_final_layer_norm", False),
        activation=config.activation("activation_function", "relu"),
        biases=("qkv", "output", "feed_forward") if config.flag("enable_bias", True) else (),
        embedding_width=None if narrow == width else narrow,
        learned_positions=True,
    )
    rows = limit + _UNUSED_POSITIONS
    positions = Source("decoder.embed_positions", torch.arange(_UNUSED_POSITIONS, rows), rows)
    return Family(
        architecture=architecture,
        prefix="model",
        sources={
            **_ENDS,
            "embedding.positions": positions,
            **each_block(depth, "decoder.layers.{}", _BLOCK),
        },
        tied=config.flag("tie_word_embeddings", True),
    )
