"""CLIP. Each of its two towers is a stack of the shared layers, with a projection on the host."""

from dataclasses import replace

from logitpack.families import limits
from logitpack.families.config import Config
from logitpack.families.family import Family, Projection, Sources, each_block
from logitpack.layers.architecture import Architecture, Layer

MODEL_TYPE = "clip"
CLASS_TOKEN = "vision_model.embeddings.class_embedding"
PATCHES = "vision_model.embeddings.patch_embedding.weight"
POSITIONS = "vision_model.embeddings.position_embedding"
FIRST_NORM = "vision_model.pre_layrnorm"  # transformers spells it so.
_BLOCK = {
    "attention_norms.input": "layer_norm1",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.out_proj",
    "feed_forward_norms.input": "layer_norm2",
    "feed_forward.up": "mlp.fc1",
    "feed_forward.down": "mlp.fc2",
}


def describe(config: Config) -> Family:
    """The text tower, which is causal. Its `vision` is the other."""
    text = _section(config, "text_config")
    vocab = text.size("vocab_size", default=49408)
    limit = text.size("max_position_embeddings", default=77, most=limits.LEARNED_POSITIONS)
    architecture = replace(_stack(text, 512, 8, vocab, limit), learned_positions=True)
    ends = {
        "embedding.tokens": "text_model.embeddings.token_embedding",
        "embedding.positions": "text_model.embeddings.position_embedding",
        "decoder.final.norm": "text_model.final_layer_norm",
    }
    eos = text.get("eos_token_id", 49407)
    if type(eos) is not int:
        text.refuse("eos_token_id", "it must be one token id")
    return replace(
        _tower(config, architecture, "text_model", "text_projection", ends),
        unused=("vision_model", "visual_projection"),
        vision=_vision(config),
        # The first configs wrongly say 2. transformers then reads a text at its largest id.
        pooled_token=None if eos == 2 else eos,
    )


def _vision(config: Config) -> Family:
    """The host makes the first layer's input. Only checks of binaries read the embedding."""
    vision = _section(config, "vision_config")
    size, patch = vision.size("image_size", default=224), vision.size("patch_size", default=32)
    if vision.size("num_channels", default=3) != 3:
        vision.refuse("num_channels", "only RGB images are supported")
    tokens = (size // patch) ** 2 + 1
    if tokens > (most := limits.LEARNED_POSITIONS):
        vision.refuse("image_size", f"logitpack's limit is {most:,} patches; correct the file")
    architecture = replace(_stack(vision, 768, 12, tokens, tokens), bidirectional=True)
    ends = {"embedding.tokens": POSITIONS, "decoder.final.norm": "vision_model.post_layernorm"}
    width = architecture.width
    family = _tower(config, architecture, "vision_model", "visual_projection", ends)
    vectors = CLASS_TOKEN, f"{FIRST_NORM}.weight", f"{FIRST_NORM}.bias"
    on_host = {PATCHES: (width, 3, patch, patch), f"{POSITIONS}.weight": (tokens, width)}
    return replace(
        family,
        unused=("text_model", "text_projection"),
        on_host={**on_host, **dict.fromkeys(vectors, (width,))},
    )


def _section(config: Config, key: str) -> Config:
    """Early configs have a second copy of each section, which wins."""
    usual = config.section(key)
    return Config(config.section(f"{key}_dict") or usual, f"{key}.")


def _stack(
    config: Config, usual_width: int, usual_heads: int, vocab: int, limit: int
) -> Architecture:
    width = config.size("hidden_size", default=usual_width)
    heads = config.size("num_attention_heads", default=usual_heads)
    head_dim = config.head_dim(width, heads)
    is_quick = config.get("hidden_act", "quick_gelu") == "quick_gelu"
    architecture = Architecture(
        vocab=vocab,
        width=width,
        inner=config.size("intermediate_size", default=4 * usual_width),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        layers=(Layer(head_dim**-0.5),) * config.size("num_hidden_layers", default=12),
        max_positions=limit,
        norm="layer",
        norm_eps=config.number("layer_norm_eps", 1e-5),
        activation="quick_gelu" if is_quick else config.activation("hidden_act", "gelu"),
        biases=("qkv", "output", "feed_forward"),
    )
    config.check_unread(architecture)
    return architecture


def _tower(
    config: Config, architecture: Architecture, name: str, projection: str, ends: Sources
) -> Family:
    blocks = each_block(len(architecture.layers), f"{name}.encoder.layers.{{}}", _BLOCK)
    return Family(
        architecture=architecture,
        prefix="clip",
        sources={**ends, "head": "lm_head", **blocks},
        tied=False,
        projection=Projection(f"{projection}.weight", config.size("projection_dim", default=512)),
    )
