"""Mixtral: Mistral, with experts in place of each feed-forward network."""

from dataclasses import replace

from logitpack.families import _experts, llama
from logitpack.families._config import Config
from logitpack.families._family import Family


def describe(config: Config) -> Family:
    config.assume(num_key_value_heads=8, num_experts_per_tok=2, rms_norm_eps=1e-5, rope_theta=1e6)
    base = llama.architecture(config)
    depth = len(base.layers)
    base = llama.with_window(base, config.optional_size("sliding_window"), [True] * depth)
    mixture = _experts.read_mixture(config, base.inner)
    sources = _experts.sources(
        mixture, "block_sparse_moe.gate", "block_sparse_moe.experts", ("w1", "w3", "w2")
    )
    family = llama.family(
        config, _experts.in_every_layer(base, mixture), {**llama.BLOCK, **sources}
    )
    # transformers 5 renames the module in memory, and keeps the old name on disk.
    synonyms = {
        f"layers.{index}.mlp.{part}": f"layers.{index}.block_sparse_moe.{part}"
        for index in range(depth)
        for part in ("gate", "experts")
    }
    return replace(family, synonyms=synonyms)
