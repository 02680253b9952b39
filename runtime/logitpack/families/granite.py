"""Granite 3 and its dense kin: Llama, with four constant multipliers."""

from dataclasses import replace

from logitpack.families import llama
from logitpack.families._config import Config
from logitpack.families._family import Family


def describe(config: Config) -> Family:
    config.assume(max_position_embeddings=2048)
    base, scale = llama.architecture(config), config.number("attention_multiplier", 1.0)
    architecture = replace(
        base,
        layers=tuple(replace(layer, scale=scale) for layer in base.layers),
        biases=llama.all_biases(config),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        branch_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )
    return llama.family(config, architecture)
