"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B. Some layers may stay dense."""

from dataclasses import replace

from logitpack.families import _experts, llama
from logitpack.families._config import Config
from logitpack.families._family import Family


def describe(config: Config) -> Family:
    config.assume(num_key_value_heads=4, num_experts_per_tok=8)
    base = llama.architecture(config)
    window = config.optional_size("sliding_window", 4096)
    if config.flag("use_sliding_window", False):  # Unlike in Qwen3, it applies to every layer.
        base = llama.with_window(base, window, [True] * len(base.layers))

    mixture = _experts.read_mixture(config, config.size("moe_intermediate_size"))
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
    return llama.family(config, architecture, {**llama.BLOCK, **_experts.sources(mixture)})
