"""BLOOM: ALiBi in place of position embeddings."""

from logitpack.families.config import Config
from logitpack.families.family import Family, each_block, fused_by_head, register
from logitpack.layers.architecture import Architecture, Layer

_ENDS = {
    "embedding.tokens": "word_embeddings",
    "embedding.norm": "word_embeddings_layernorm",
    "decoder.final.norm": "ln_f",
    "head": "lm_head",
}
_BLOCK = {
    "attention_norms.input": "input_layernorm",
    "attention.output": "self_attention.dense",
    "feed_forward_norms.input": "post_attention_layernorm",
    "feed_forward.up": "mlp.dense_h_to_4h",
    "feed_forward.down": "mlp.dense_4h_to_h",
}


@register("bloom")
def describe_bloom(config: Config) -> Family:
    width = config.size("n_embed", "hidden_size")
    heads = config.size("num_attention_heads", "n_head")
    depth, head_dim = config.size("num_hidden_layers", "n_layer"), config.head_dim(width, heads)
    if config.flag("slow_but_exact", False) and config.size("pretraining_tp", default=1) > 1:
        config.refuse("slow_but_exact", "transformers then drops two biases; set it to false")
    architecture = Architecture(
        vocab=config.size("vocab_size"),
        width=width,
        inner=4 * width,
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        layers=(Layer(head_dim**-0.5),) * depth,
        max_positions=config.size("seq_length", default=2048),
        stretches=True,
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        activation="gelu_tanh",
        biases=("qkv", "output", "feed_forward"),
        embedding_norm=True,
        alibi=True,
    )
    block = {**_BLOCK, **fused_by_head("self_attention.query_key_value", heads, head_dim)}
    return Family(
        architecture=architecture,
        prefix="transformer",
        sources={**_ENDS, **each_block(depth, "h.{}", block)},
        tied=config.flag("tie_word_embeddings", True),
    )
