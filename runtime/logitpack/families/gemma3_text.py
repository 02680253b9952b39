"""Gemma 3, text only: Gemma 2, with normed queries and keys and a rotary per kind of layer."""

from dataclasses import replace

from logitpack.families import gemma2, llama
from logitpack.families._config import Config
from logitpack.families._family import Family
from logitpack.families._rotary import rotary_settings
from logitpack.layers.architecture import Architecture


def describe(config: Config) -> Family:
    settings = rotary_settings(config)
    if not settings.keys() & {"full_attention", "sliding_attention"}:
        settings = {"full_attention": settings}  # transformers 4 scales the full layers alone

    def with_rotary(kind: str, theta: float) -> Architecture:
        own = {"rope_theta": theta} | (settings.get(kind) or {})
        return gemma2.architecture(config, logit_cap=None, rotary_settings=own)

    full = with_rotary("full_attention", config.number("rope_theta", 1e6))
    local = with_rotary("sliding_attention", config.number("rope_local_base_freq", 1e4)).layers[0]
    local = replace(local, window=config.optional_size("sliding_window", 4096))

    period = config.size("sliding_window_pattern", default=6)
    sliding = llama.sliding_layers(config, [(i + 1) % period > 0 for i in range(len(full.layers))])
    layers = tuple(local if slides else full.layers[0] for slides in sliding)
    return gemma2.family(config, replace(full, layers=layers, qk_norm="per_head"))
