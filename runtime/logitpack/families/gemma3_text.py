"""Gemma 3, text only: Gemma 2, with normed queries and keys and a rotary per kind of layer."""

from dataclasses import replace
from typing import Any

from logitpack.families import gemma2, llama
from logitpack.families._config import Config
from logitpack.families._family import Family
from logitpack.families._rotary import both_forms
from logitpack.layers.architecture import Architecture


def describe(config: Config) -> Family:
    # The published configs of the larger models leave these out.
    config.assume(vocab_size=262208, num_attention_heads=8, max_position_embeddings=131072)
    scaling, by_kind = both_forms(config)
    if by_kind.keys() - set(llama.LAYER_TYPES):
        config.refuse("rope_parameters", f"it must be split into {' and '.join(llama.LAYER_TYPES)}")
    kinds = Config(by_kind, within="the rotary setting ")

    def with_rotary(theta: float, settings: dict[str, Any]) -> Architecture:
        return gemma2.architecture(config, None, {"rope_theta": theta} | settings)

    # `rope_scaling` is for the full layers alone.
    full = with_rotary(config.number("rope_theta", 1e6), kinds.section("full_attention") | scaling)
    theta = config.number("rope_local_base_freq", 1e4)
    local = with_rotary(theta, kinds.section("sliding_attention")).layers[0]
    local = replace(local, window=config.optional_size("sliding_window", 4096))

    period = config.size("sliding_window_pattern", default=6)
    sliding = llama.sliding_layers(config, [(i + 1) % period > 0 for i in range(len(full.layers))])
    layers = tuple(local if slides else full.layers[0] for slides in sliding)
    return gemma2.family(config, replace(full, layers=layers, qk_norm="per_head"))
