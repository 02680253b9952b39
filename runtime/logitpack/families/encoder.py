"""What BERT and the encoders after it have in common."""

from logitpack.families.config import MAX_LEARNED_POSITIONS, Config
from logitpack.families.family import ClassifierHead, Family, Sources
from logitpack.layers.architecture import Architecture, Layer

_EMBEDDING = {
    "embedding.tokens": "embeddings.word_embeddings",
    "embedding.positions": "embeddings.position_embeddings",
    "embedding.types": "embeddings.token_type_embeddings",
    "embedding.norm": "embeddings.LayerNorm",
}
# A checkpoint that was saved for another task is read without that task's head.
_OTHER_HEADS = ("pooler", "pre_classifier", "classifier", "qa_outputs", "seq_relationship")


def architecture(config: Config, activation_key: str = "hidden_act") -> Architecture:
    """BERT's, with the head of a masked language model."""
    for key in ("is_decoder", "is_causal"):
        if config.flag(key, False):
            config.refuse(key, "logitpack runs this family only as an encoder")
    width = config.size("hidden_size", default=768)
    heads = config.size("num_attention_heads", default=12)
    head_dim, activation = config.head_dim(width, heads), config.activation(activation_key, "gelu")
    return Architecture(
        vocab=config.size("vocab_size", default=30522),
        width=width,
        inner=config.size("intermediate_size", default=3072),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        layers=(Layer(head_dim**-0.5),) * config.size("num_hidden_layers", default=12),
        max_positions=config.size(
            "max_position_embeddings", default=512, most=MAX_LEARNED_POSITIONS
        ),
        norm="layer",
        norm_eps=config.number("layer_norm_eps", 1e-12),
        norm_at="sum",
        final_norm=False,
        bidirectional=True,
        activation=activation,
        biases=("qkv", "output", "feed_forward", "head", "head_transform"),
        embedding_norm=True,
        learned_positions=True,
        head_transform=activation,
    )


def family(
    config: Config, base: Architecture, prefix: str, sources: Sources, classifier: ClassifierHead
) -> Family:
    """`sources` name the blocks and the head, and may replace BERT's names for the embedding."""
    head = str(sources["head"])
    parent = head.rpartition(".")[0]  # It may hold the head's bias.
    return Family(
        architecture=base,
        prefix=prefix,
        sources={**_EMBEDDING, **sources},
        tied=config.flag("tie_word_embeddings", True),
        synonyms={parent: head} if parent else {},
        unused=_OTHER_HEADS,
        classifier=classifier,
    )
