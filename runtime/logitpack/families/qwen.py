"""Qwen2, Qwen3 and Qwen3's mixtures of experts."""

from dataclasses import replace

from logitpack.families import llama
from logitpack.families.config import Config
from logitpack.families.family import Family, expert_sources, read_mixture, register
from logitpack.layers.architecture import Architecture


@register("qwen2")
def describe_qwen2(config: Config) -> Family:
    """Qwen2 and Qwen2.5: Llama, with biased queries, keys and values."""
    return llama.family(config, replace(_qwen2_architecture(config), biases=("qkv",)))


def _qwen2_architecture(config: Config) -> Architecture:
    config.assume(num_key_value_heads=32)
    base = llama.architecture(config)
    first_sliding = config.optional_number("max_window_layers", 28) or 0
    sliding = llama.sliding_layers(config, [i >= first_sliding for i in range(len(base.layers))])
    if not config.flag("use_sliding_window", False):
        config.get("sliding_window")  # Published configs give a size even when it is off.
        return base
    return llama.with_window(base, config.optional_size("sliding_window", 4096), sliding)


@register("qwen3")
def describe_qwen3(config: Config) -> Family:
    """Qwen3: Qwen2, with normed queries and keys in place of their biases."""
    config.assume(head_dim=128)
    base, biases = _qwen2_architecture(config), llama.attention_biases(config)
    return llama.family(config, replace(base, qk_norm="per_head", biases=biases))


@register("qwen3_moe")
def describe_qwen3_moe(config: Config) -> Family:
    """Qwen3's mixtures of experts, such as Qwen3-30B-A3B. Some layers may stay dense."""
    config.assume(num_key_value_heads=4, num_experts_per_tok=8)
    base = llama.architecture(config)
    window = config.optional_size("sliding_window", 4096)
    if config.flag("use_sliding_window", False):  # Unlike in Qwen3, it applies to every layer.
        base = llama.with_window(base, window)

    mixture = read_mixture(config, config.size("moe_intermediate_size"))
    step, dense = config.size("decoder_sparse_step", default=1), config.get("mlp_only_layers") or []
    if not isinstance(dense, list) or any(type(index) is not int for index in dense):
        config.refuse("mlp_only_layers", "it must list the numbers of layers")
    architecture = replace(
        base,
        qk_norm="per_head",
        biases=llama.attention_biases(config),
        mixture=replace(mixture, renormalised=config.flag("norm_topk_prob", False)),
        layers=tuple(
            replace(layer, routed=index not in dense and (index + 1) % step == 0)
            for index, layer in enumerate(base.layers)
        ),
    )
    return llama.family(config, architecture, {**llama.BLOCK, **expert_sources(mixture)})
