"""The text model of Ministral 3 and Devstral 2: Mistral, with queries that grow with position."""

from dataclasses import replace

from logitpack.families import llama
from logitpack.families._config import Config
from logitpack.families._family import Family
from logitpack.families._rotary import rotary_settings
from logitpack.layers.architecture import QueryGrowth

_ROTARY = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def describe(config: Config) -> Family:
    config.assume(head_dim=128, num_key_value_heads=8, rms_norm_eps=1e-5)
    config.assume(max_position_embeddings=262144)
    settings = rotary_settings(config) or dict(_ROTARY)
    own = Config(dict(settings), within="the rotary setting ")
    period = own.size("original_max_position_embeddings")
    rate = own.optional_number("llama_4_scaling_beta")
    for key in ("llama_4_scaling_beta", "max_position_embeddings"):
        settings.pop(key, None)  # These do not change the rotation.
    base = llama.architecture(config, rotary_settings=settings)
    layer = replace(
        base.layers[0],
        window=config.optional_size("sliding_window"),
        query_growth=QueryGrowth(rate, period) if rate else None,
    )
    return llama.family(config, replace(base, layers=(layer,) * len(base.layers)))
