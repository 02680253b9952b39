"""Gemma 3's text model: Gemma 2, with normed queries and keys and a rotary per type of layer."""

from dataclasses import replace

from logitpack.families import gemma2, llama
from logitpack.families._config import Config
from logitpack.families._family import Family
from logitpack.families._rotary import by_layer_type


def describe(config: Config) -> Family:
    # The published configs of the larger models leave these out.
    config.assume(vocab_size=262208, num_attention_heads=8, max_position_embeddings=131072)
    thetas = config.number("rope_theta", 1e6), config.number("rope_local_base_freq", 1e4)
    full, local = (gemma2.architecture(config, None, s) for s in by_layer_type(config, *thetas))
    windowed = replace(local.layers[0], window=config.optional_size("sliding_window", 4096))
    period = config.size("sliding_window_pattern", default=6)
    sliding = llama.sliding_layers(config, [(i + 1) % period > 0 for i in range(len(full.layers))])
    layers = tuple(windowed if slides else full.layers[0] for slides in sliding)
    return gemma2.family(config, replace(full, layers=layers, qk_norm="per_head"))
