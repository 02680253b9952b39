"""Gemma 4, without its vision and audio towers."""

from dataclasses import replace
from typing import Any

from logitpack.families import gemma, llama
from logitpack.families.config import Config, by_layer_type, read_rotary
from logitpack.families.family import (
    Family,
    Sources,
    expert_sources,
    in_every_layer,
    read_mixture,
    register,
    text_half,
)
from logitpack.layers.architecture import Architecture, Layer

# The default rotary settings of the layers without a window, and of those with one.
_ROTARY: tuple[dict[str, Any], dict[str, Any]] = (
    {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    {"rope_theta": 1e4},
)
_BLOCK = {
    **llama.BLOCK,
    **gemma.NORMS,
    "layer_input.gate": "per_layer_input_gate",
    "layer_input.output": "per_layer_projection",
    "layer_input.norm": "post_per_layer_input_norm",
}
_MIXTURE = {
    "mixture.scales": "router",
    "mixture.input_norm": "pre_feedforward_layernorm_2",
    "mixture.output_norm": "post_feedforward_layernorm_2",
    "mixture.shared_norm": "post_feedforward_layernorm_1",
}
_LAYER_EMBEDDING = {
    "layer_embedding.tokens": "embed_tokens_per_layer",
    "layer_embedding.projection": "per_layer_model_projection",
    "layer_embedding.norm": "per_layer_projection_norm",
}
_MEDIA_TOKENS = {"image_token_id": 258880, "audio_token_id": 258881, "video_token_id": 258884}


@register("gemma4_text")
def describe_gemma4_text(config: Config) -> Family:
    """Gemma 4's text model. Layers with and without a window differ in the size of their heads.

    The small models add an embedding for each layer, and their later layers reuse keys and values.
    """
    config.assume(head_dim=256, num_key_value_heads=4, max_position_embeddings=131072)
    config.assume(vocab_size_per_layer_input=262144)
    if config.get("use_bidirectional_attention") not in (None, "vision"):
        config.refuse("use_bidirectional_attention", "logitpack computes only causal attention")
    base = llama.architecture(config, rotary_settings={})
    layer_input_width = config.count("hidden_size_per_layer_input", 256) or None
    if config.get("vocab_size_per_layer_input") != base.vocab and layer_input_width:
        config.refuse("vocab_size_per_layer_input", "it must equal vocab_size")
    layers, limit = _layers(config, base)
    architecture = replace(
        base,
        layers=_share_keys(config, layers, base.inner),
        max_positions=limit,
        norm_at="both",
        qk_norm="per_head",
        value_norm=True,
        layer_scalars=True,
        activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
        biases=llama.attention_biases(config),
        embedding_scale=base.width**0.5,
        layer_input_width=layer_input_width,
        logit_cap=config.optional_number("final_logit_softcapping"),
    )
    block: Sources = _BLOCK
    if config.flag("enable_moe_block", False):
        if config.get("num_experts") is None:
            config.refuse("enable_moe_block", "it gives no num_experts")
        inner = config.size("moe_intermediate_size")
        mixture = replace(read_mixture(config, inner, "top_k_experts"), shared="normed")
        architecture = in_every_layer(architecture, mixture)
        block = {**_BLOCK, **_MIXTURE, **expert_sources(mixture, "router.proj", "experts")}
    config.read |= {"num_experts", "top_k_experts", "moe_intermediate_size"}
    family = llama.family(config, architecture, block, tied=True)
    scalars = {f"decoder.blocks.{index}": f"layers.{index}" for index in range(len(layers))}
    # Published files hold key and value projections for the layers that reuse another's too.
    reusing = [i for i, layer in enumerate(architecture.layers) if layer.kv_source is not None]
    unused = tuple(rf"layers\.{index}\.self_attn\.[kv]_(proj|norm)" for index in reusing)
    return replace(family, sources={**family.sources, **scalars, **_LAYER_EMBEDDING}, unused=unused)


def _layers(config: Config, base: Architecture) -> tuple[list[Layer], int]:
    """The layers, and the number of positions that all their rotations cover."""
    depth, window = len(base.layers), config.size("sliding_window", default=512)
    sliding = llama.sliding_layers(config, llama.all_but_every(6, depth))
    sliding = [*sliding[:-1], False]  # transformers never gives the last layer a window.
    keys_as_values = config.flag("attention_k_eq_v", False)
    wide = {
        "head_dim": config.size("global_head_dim", default=512),
        "num_key_value_heads": config.optional_size("num_global_key_value_heads"),
    }
    if not keys_as_values:
        wide["num_key_value_heads"] = None
    sizes = _per_layer_config(config, [{} if slides else wide for slides in sliding])
    if config.get("rope_scaling"):
        config.refuse("rope_scaling", "this family's scaling belongs in rope_parameters")
    is_given = config.get("rope_parameters") is not None
    full_rotary, sliding_rotary = by_layer_type(config, 1e6, 1e4) if is_given else _ROTARY
    layers, limit = [], base.max_positions
    for index, (slides, settings) in enumerate(zip(sliding, sizes, strict=True)):
        own = Config(settings, within=f"per_layer_config.{index}.")
        head_dim = own.size("head_dim", default=base.head_dim)
        kv_heads = own.size("num_key_value_heads", default=base.kv_heads)
        for key in sorted(settings.keys() - own.read):
            own.refuse(key, "logitpack lets only the heads differ between layers")
        rotary_settings = sliding_rotary if slides else full_rotary
        rotation = read_rotary(config, head_dim, 1e4, settings=rotary_settings)
        layer = Layer(1.0, rotation.rotary, kv_heads=kv_heads, head_dim=head_dim)
        if slides:
            layers.append(replace(layer, window=window))
        else:
            layers.append(replace(layer, keys_as_values=keys_as_values))
        limit = min(limit, rotation.limit)
    return layers, limit


def _per_layer_config(config: Config, default: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Recent versions of transformers save each layer's sizes in place of the `global` ones."""
    if config.get("per_layer_config") is None:
        return default
    section = config.section("per_layer_config")
    given = Config(section, within="per_layer_config.")
    if not all(key.isdecimal() and int(key) < len(default) for key in section):
        config.refuse("per_layer_config", "its keys must be the numbers of layers")
    by_index = {int(key): given.section(key) for key in section}
    return [by_index.get(index, {}) for index in range(len(default))]


def _share_keys(config: Config, layers: list[Layer], inner: int) -> tuple[Layer, ...]:
    """Each of the last layers reads the keys and values of the last other layer of its type."""
    first = max(len(layers) - config.count("num_kv_shared_layers", 0), 0)
    if config.flag("use_double_wide_mlp", False):
        inner *= 2
    sources = {layer.window: index for index, layer in enumerate(layers[:first])}
    shared = layers[:first]
    for layer in layers[first:]:
        if layer.window not in sources or layers[sources[layer.window]] != layer:
            config.refuse("num_kv_shared_layers", "a layer then has no earlier one of its type")
        shared.append(replace(layer, kv_source=sources[layer.window], inner=inner))
    return tuple(shared)


@register("gemma4")
def describe_gemma4(config: Config) -> Family:
    """Gemma 4, without its vision and audio towers."""
    return text_half(config, describe_gemma4_text, tied=True, **_MEDIA_TOKENS)


@register("gemma4_unified_text")
def describe_gemma4_unified_text(config: Config) -> Family:
    """The text model of Gemma 4 12B: Gemma 4's, without experts or per-layer embeddings."""
    config.assume(max_position_embeddings=262144, sliding_window=1024)
    config.assume(hidden_size_per_layer_input=0)
    for key in ("hidden_size_per_layer_input", "enable_moe_block"):
        if config.get(key):
            config.refuse(key, "only the model_type gemma4_text has that")
    return describe_gemma4_text(config)


@register("gemma4_unified")
def describe_gemma4_unified(config: Config) -> Family:
    """Gemma 4 12B, without its embeddings of images and sounds."""
    return text_half(config, describe_gemma4_unified_text, tied=True, **_MEDIA_TOKENS)
