"""OLMo 3: OLMo 2, with a window in three layers of four. Only the others scale their rotation."""

from dataclasses import replace

from logitpack.families import llama, olmo2
from logitpack.families._config import Config
from logitpack.families._family import Family
from logitpack.families._rotary import by_layer_type

_THETA = 5e5


def describe(config: Config) -> Family:
    config.assume(max_position_embeddings=2048)
    theta = config.number("rope_theta", _THETA)
    if theta != _THETA and not config.section("rope_parameters"):
        config.refuse(
            "rope_theta",
            "transformers 4 applies it to the layers with a window and transformers 5 does not; "
            "give rope_parameters for full_attention and sliding_attention instead",
        )
    full, local = (olmo2.architecture(config, s) for s in by_layer_type(config, theta, _THETA))
    windowed = replace(local.layers[0], window=config.optional_size("sliding_window", 4096))
    sliding = llama.sliding_layers(config, [(i + 1) % 4 > 0 for i in range(len(full.layers))])
    layers = tuple(windowed if slides else full.layers[0] for slides in sliding)
    return llama.family(config, replace(full, layers=layers), olmo2.BLOCK)
