"""SmolLM3: Llama, with no rotation in every fourth layer."""

from dataclasses import replace

from logitpack.families import llama
from logitpack.families._config import Config
from logitpack.families._family import Family


def describe(config: Config) -> Family:
    config.assume(num_key_value_heads=4, max_position_embeddings=32768, rope_theta=2e6)
    base = llama.architecture(config)
    depth, period = len(base.layers), config.size("no_rope_layer_interval", default=4)
    rotates = config.get("no_rope_layers")  # Despite its name, 1 marks a layer that rotates.
    if rotates is None:
        rotates = [(index + 1) % period > 0 for index in range(depth)]
    if not isinstance(rotates, list) or [r in (0, 1) for r in rotates[:depth]] != [True] * depth:
        config.refuse("no_rope_layers", "it must have a 0 or a 1 for each layer")
    rotates, layer = rotates[:depth], base.layers[0]
    layers = tuple(layer if each else replace(layer, rotary=None) for each in rotates)
    base = replace(base, layers=layers, biases=llama.all_biases(config))
    has_window = config.flag("use_sliding_window", False)
    sliding = llama.sliding_layers(config, [has_window and not each for each in rotates])
    base = llama.with_window(base, config.optional_size("sliding_window"), sliding)
    return llama.family(config, base, tied=True)
