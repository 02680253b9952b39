"""RoBERTa and XLM-RoBERTa, and MPNet, which adds a bias by distance."""

from dataclasses import replace

from logitpack.families import bert, encoder
from logitpack.families.config import Config
from logitpack.families.family import (
    ClassifierHead,
    Family,
    Projection,
    Sources,
    each_block,
    register,
)
from logitpack.layers.architecture import Architecture, RelativeBias

_HEAD = {
    "head_transform.dense": "lm_head.dense",
    "head_transform.norm": "lm_head.layer_norm",
    "head": "lm_head.decoder",
}
_MPNET_BLOCK = bert.BLOCK | {
    "attention.query": "attention.attn.q",
    "attention.key": "attention.attn.k",
    "attention.value": "attention.attn.v",
    "attention.output": "attention.attn.o",
    "attention_norms.sum": "attention.LayerNorm",
}
_MPNET_BIAS = RelativeBias(32, 128, bidirectional=True)


@register("roberta")
@register("xlm-roberta")
def describe_roberta(config: Config) -> Family:
    if config.get("model_type") == "roberta":
        config.assume(vocab_size=50265)
    if type(padding_id := config.get("pad_token_id", 1)) is not int or padding_id < 0:
        config.refuse("pad_token_id", "it must be a token id, since positions count from it")
    config.choice("position_embedding_type", {"absolute": None}, "absolute")
    types = config.size("type_vocab_size", default=2)
    base = replace(_architecture(config, padding_id), token_types=types)
    blocks = each_block(len(base.layers), "encoder.layer.{}", bert.BLOCK)
    return _family(config, base, "roberta", blocks)


@register("mpnet")
def describe_mpnet(config: Config) -> Family:
    config.assume(vocab_size=30527)
    if config.size("relative_attention_num_buckets", default=32) != _MPNET_BIAS.buckets:
        config.refuse("relative_attention_num_buckets", "transformers always uses 32")
    base = replace(_architecture(config, padding_id=1), relative_bias=_MPNET_BIAS)
    blocks = each_block(len(base.layers), "encoder.layer.{}", _MPNET_BLOCK)
    bias = {"decoder.positions": "encoder.relative_attention_bias"}
    return _family(config, base, "mpnet", {**blocks, **bias})


def _architecture(config: Config, padding_id: int) -> Architecture:
    base = encoder.architecture(config)
    if (limit := base.max_positions - padding_id - 1) < 1:
        config.refuse(
            "max_position_embeddings", f"positions start after pad_token_id, {padding_id}"
        )
    return replace(base, max_positions=limit, padding_id=padding_id, head_transform="gelu")


def _family(config: Config, base: Architecture, prefix: str, sources: Sources) -> Family:
    first = Projection("classifier.dense", base.width, True, "tanh")
    classifier = ClassifierHead("cls", "classifier.out_proj", True, (first,))
    return encoder.family(config, base, prefix, {**sources, **_HEAD}, classifier)
