"""GPT-Neo: GPT-2, with unscaled attention that is local in some layers."""

from logitpack.families import gpt2, limits
from logitpack.families.config import Config
from logitpack.families.family import Family, each_block, register
from logitpack.layers.architecture import Architecture, Layer

BLOCK = {
    "attention_norms.input": "ln_1",
    "attention.query": "attn.attention.q_proj",
    "attention.key": "attn.attention.k_proj",
    "attention.value": "attn.attention.v_proj",
    "attention.output": "attn.attention.out_proj",
    "feed_forward_norms.input": "ln_2",
    "feed_forward.up": "mlp.c_fc",
    "feed_forward.down": "mlp.c_proj",
}


@register("gpt_neo")
def describe_gpt_neo(config: Config) -> Family:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads", "num_heads")
    depth = config.size("num_hidden_layers", "num_layers")
    architecture = Architecture(
        vocab=config.size("vocab_size"),
        width=width,
        inner=config.size("intermediate_size", default=4 * width),
        heads=heads,
        kv_heads=heads,
        head_dim=config.head_dim(width, heads),
        layers=_layers(config, depth),
        max_positions=config.size("max_position_embeddings", most=limits.LEARNED_POSITIONS),
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        activation=config.activation("activation_function", "gelu_new"),
        biases=("output", "feed_forward"),
        learned_positions=True,
    )
    return Family(
        architecture=architecture,
        prefix="transformer",
        sources={**gpt2.ENDS, **each_block(depth, "h.{}", BLOCK)},
        tied=config.flag("tie_word_embeddings", True),
    )


def _layers(config: Config, depth: int) -> tuple[Layer, ...]:
    """`attention_layers` lists what `attention_types` abbreviates, and wins if they differ."""
    windows = {"global": None, "local": config.size("window_size", default=256)}
    runs = config.get("attention_types") or [[["global", "local"], 12]]
    listed = config.get("attention_layers")
    try:
        # One layer too many is enough to refuse a huge run.
        kinds = listed or [
            kind for pattern, times in runs for kind in pattern * min(times, depth + 1)
        ]
        layers = tuple(Layer(1.0, window=windows[kind]) for kind in kinds)
    except (KeyError, TypeError, ValueError):
        layers = ()
    if len(layers) != depth:
        key = "attention_layers" if listed else "attention_types"
        config.refuse(key, f"it must make each of {depth} layers global or local")
    return layers
