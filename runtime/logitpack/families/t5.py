"""T5, v1.1, Flan-T5 and T0."""

from dataclasses import replace

from logitpack.families.config import Config
from logitpack.families.family import Family, Sources, each_block, register
from logitpack.layers.architecture import Architecture, Layer, RelativeBias

_ENDS = {
    "embedding.tokens": "shared",
    "encoder.positions": "encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
    "encoder.final.norm": "encoder.final_layer_norm",
    "decoder.positions": "decoder.block.0.layer.0.SelfAttention.relative_attention_bias",
    "decoder.final.norm": "decoder.final_layer_norm",
    "head": "lm_head",
}


@register("t5")
def describe_t5(config: Config) -> Family:
    config.get("is_encoder_decoder")  # T5 has an encoder whatever this says.
    kind = str(config.get("feed_forward_proj", "relu"))
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    heads = config.size("num_attention_heads", "num_heads")
    buckets = config.size("relative_attention_num_buckets", default=32)
    farthest = config.size("relative_attention_max_distance", default=128)
    if buckets < 4 or farthest <= buckets // 2:
        config.refuse("relative_attention_num_buckets", f"it must be from 4 to {2 * farthest - 1}")
    encoder = Architecture(
        vocab=config.size("vocab_size"),
        width=config.size("hidden_size", "d_model"),
        inner=config.size("d_ff"),
        heads=heads,
        kv_heads=heads,
        head_dim=config.size("head_dim", "d_kv"),
        layers=(Layer(1.0),) * config.size("num_hidden_layers", "num_layers"),
        max_positions=config.size("n_positions", default=512),
        stretches=True,
        norm="rms",
        norm_eps=config.number("layer_norm_epsilon", 1e-6),
        activation=config.activation("dense_act_fn", activation),
        gated=config.flag("is_gated_act", kind.startswith("gated-")),
        relative_bias=RelativeBias(buckets, farthest, bidirectional=True),
    )
    # The original T5 ties its head and scales the head's input. transformers 5 always writes that
    # the head is tied, and has a setting of its own for the scaling.
    tied = config.get("tie_word_embeddings") is not False
    decoder = replace(
        encoder,
        layers=(Layer(1.0),) * config.size("num_decoder_layers", "num_layers"),
        relative_bias=RelativeBias(buckets, farthest, bidirectional=False),
        logit_scale=encoder.width**-0.5 if config.flag("scale_decoder_outputs", tied) else 1.0,
        encoder=encoder,
    )
    start = config.get("decoder_start_token_id")
    if type(start) is not int or not 0 <= start < decoder.vocab:
        config.refuse("decoder_start_token_id", "T5 needs a token id there (0 in Google's models)")

    own = _attention("attention", "0", "SelfAttention")
    cross = _attention("cross", "1", "EncDecAttention")
    encoder_block = {**own, **_feed_forward("1", encoder.gated)}
    decoder_block = {**own, **cross, **_feed_forward("2", encoder.gated)}
    return Family(
        architecture=decoder,
        prefix="transformer",
        sources={
            **_ENDS,
            **each_block(len(encoder.layers), "encoder.block.{}.layer", encoder_block, "encoder"),
            **each_block(len(decoder.layers), "decoder.block.{}.layer", decoder_block),
        },
        tied=tied,
        synonyms={"encoder.embed_tokens": "shared", "decoder.embed_tokens": "shared"},
        decoder_start=start,
    )


def _attention(ours: str, part: str, theirs: str) -> Sources:
    projections = ("query", "key", "value", "output")
    sources = {f"{ours}.{each}": f"{part}.{theirs}.{each[0]}" for each in projections}
    return sources | {f"{ours}_norms.input": f"{part}.layer_norm"}


def _feed_forward(part: str, gated: bool) -> Sources:
    return {
        "feed_forward_norms.input": f"{part}.layer_norm",
        "feed_forward.gate": f"{part}.DenseReluDense.wi_0",
        "feed_forward.up": f"{part}.DenseReluDense.{'wi_1' if gated else 'wi'}",
        "feed_forward.down": f"{part}.DenseReluDense.wo",
    }
