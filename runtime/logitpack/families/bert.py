"""BERT, on which most encoders build, and DistilBERT, which differs mostly in its names."""

from dataclasses import replace

from logitpack.families import encoder
from logitpack.families.config import Config
from logitpack.families.family import ClassifierHead, Family, Projection, each_block, register

BLOCK = {
    "attention.query": "attention.self.query",
    "attention.key": "attention.self.key",
    "attention.value": "attention.self.value",
    "attention.output": "attention.output.dense",
    "attention_norms.sum": "attention.output.LayerNorm",
    "feed_forward.up": "intermediate.dense",
    "feed_forward.down": "output.dense",
    "feed_forward_norms.sum": "output.LayerNorm",
}
_DISTILBERT_BLOCK = {
    "attention.query": "attention.q_lin",
    "attention.key": "attention.k_lin",
    "attention.value": "attention.v_lin",
    "attention.output": "attention.out_lin",
    "attention_norms.sum": "sa_layer_norm",
    "feed_forward.up": "ffn.lin1",
    "feed_forward.down": "ffn.lin2",
    "feed_forward_norms.sum": "output_layer_norm",
}


@register("bert")
def describe_bert(config: Config) -> Family:
    config.choice("position_embedding_type", {"absolute": None}, "absolute")
    base = encoder.architecture(config)
    base = replace(base, token_types=config.size("type_vocab_size", default=2))
    transform = "cls.predictions.transform"
    sources = {
        **each_block(len(base.layers), "encoder.layer.{}", BLOCK),
        "head_transform.dense": f"{transform}.dense",
        "head_transform.norm": f"{transform}.LayerNorm",
        "head": "cls.predictions.decoder",
    }
    pooler = Projection("pooler.dense", base.width, True, "tanh")
    classifier = ClassifierHead("cls", "classifier", True, (pooler,))
    return encoder.family(config, base, "bert", sources, classifier)


@register("distilbert")
def describe_distilbert(config: Config) -> Family:
    config.assume(
        hidden_size=config.size("dim", default=768),
        intermediate_size=config.size("hidden_dim", default=3072),
        num_attention_heads=config.size("n_heads", default=12),
        num_hidden_layers=config.size("n_layers", default=6),
    )
    base = replace(encoder.architecture(config, "activation"), norm_eps=1e-12)
    sources = {
        **each_block(len(base.layers), "transformer.layer.{}", _DISTILBERT_BLOCK),
        "head_transform.dense": "vocab_transform",
        "head_transform.norm": "vocab_layer_norm",
        "head": "vocab_projector",
    }
    first = Projection("pre_classifier", base.width, True, "relu")
    classifier = ClassifierHead("cls", "classifier", True, (first,))
    return encoder.family(config, base, "distilbert", sources, classifier)
