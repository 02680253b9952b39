"""GPT-NeoX and Pythia."""

from logitpack.families.config import Config, read_rotary
from logitpack.families.family import Family, each_block, fused_by_head, register
from logitpack.layers.architecture import Architecture, Bias, Layer

ENDS = {
    "embedding.tokens": "embed_in",
    "decoder.final.norm": "final_layer_norm",
    "head": "embed_out",
}
BLOCK = {
    "attention_norms.input": "input_layernorm",
    "attention.output": "attention.dense",
    "feed_forward_norms.input": "post_attention_layernorm",
    "feed_forward.up": "mlp.dense_h_to_4h",
    "feed_forward.down": "mlp.dense_4h_to_h",
}


@register("gpt_neox")
def describe_gpt_neox(config: Config) -> Family:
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
    block = {**BLOCK, **fused_by_head("attention.query_key_value", heads, head_dim)}
    return Family(
        architecture=architecture,
        prefix="gpt_neox",
        sources={**ENDS, **each_block(depth, "layers.{}", block)},
        tied=config.flag("tie_word_embeddings", False),
        synonyms={"lm_head": "embed_out"},
    )
