"""GPT-2 and GPT-Neo."""

import torch

from logitpack.families.config import MAX_LEARNED_POSITIONS, Config
from logitpack.families.family import (
    QUERY_KEY_VALUE,
    Family,
    Source,
    Sources,
    each_block,
    fused,
    register,
)
from logitpack.layers.architecture import Architecture, Layer

_ENDS = {
    "embedding.tokens": "wte",
    "embedding.positions": "wpe",
    "decoder.final.norm": "ln_f",
    "head": "lm_head",
}
_NEO_BLOCK = {
    "attention_norms.input": "ln_1",
    "attention.query": "attn.attention.q_proj",
    "attention.key": "attn.attention.k_proj",
    "attention.value": "attn.attention.v_proj",
    "attention.output": "attn.attention.out_proj",
    "feed_forward_norms.input": "ln_2",
    "feed_forward.up": "mlp.c_fc",
    "feed_forward.down": "mlp.c_proj",
}


def family(config: Config, architecture: Architecture, block: Sources, tied: bool) -> Family:
    """A family whose checkpoints use GPT-2's names for everything outside the blocks."""
    return Family(
        architecture=architecture,
        prefix="transformer",
        sources={**_ENDS, **each_block(len(architecture.layers), "h.{}", block)},
        tied=config.flag("tie_word_embeddings", tied),
    )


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
            "max_position_embeddings", "n_positions", default=1024, most=MAX_LEARNED_POSITIONS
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
    return family(config, architecture, block, tied=True)


@register("gpt_neo")
def describe_gpt_neo(config: Config) -> Family:
    """GPT-Neo: GPT-2, with unscaled attention that is local in some layers."""
    width, heads = config.size("hidden_size"), config.size("num_attention_heads", "num_heads")
    depth = config.size("num_hidden_layers", "num_layers")
    architecture = Architecture(
        vocab=config.size("vocab_size"),
        width=width,
        inner=config.size("intermediate_size", default=4 * width),
        heads=heads,
        kv_heads=heads,
        head_dim=config.head_dim(width, heads),
        layers=_neo_layers(config, depth),
        max_positions=config.size("max_position_embeddings", most=MAX_LEARNED_POSITIONS),
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        activation=config.activation("activation_function", "gelu_new"),
        biases=("output", "feed_forward"),
        learned_positions=True,
    )
    return family(config, architecture, _NEO_BLOCK, tied=True)


def _neo_layers(config: Config, depth: int) -> tuple[Layer, ...]:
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
