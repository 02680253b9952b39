"""Describes each family of models in the shared layers. Close relatives share a file."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, get_args

from logitpack.errors import InputError
from logitpack.families import limits
from logitpack.families.config import Config
from logitpack.families.family import (
    REGISTRY,
    Family,
    Source,
    text_settings,
    with_saved_head,
    with_vocab,
)
from logitpack.layers.architecture import Bias

__all__ = ["MODEL_TYPES", "Family", "Source", "describe", "limits", "text_settings", "with_vocab"]

for module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{module.name}")  # Its families register themselves.
MODEL_TYPES = sorted(REGISTRY)


def describe(settings: Mapping[str, Any]) -> Family:
    """Read the contents of a config.json, or refuse it by naming the cause."""
    config = Config(settings)
    model_type = settings.get("model_type")
    if model_type not in MODEL_TYPES:
        remote = ", and code from a checkpoint is never run" if settings.get("auto_map") else ""
        raise InputError(
            f"model_type {model_type!r} is not supported{remote}; "
            f"use one of {', '.join(MODEL_TYPES)}"
        )
    family = REGISTRY[model_type](config)
    architecture = family.architecture
    config.check_unread(architecture)
    if architecture.mixture:
        experts = architecture.mixture.experts * sum(each.routed for each in architecture.layers)
        if experts > limits.ALL_EXPERTS:
            raise InputError(
                f"config.json gives {experts:,} experts in all layers together, but logitpack's "
                f"limit is {limits.ALL_EXPERTS:,}; correct the file"
            )
    for layer in architecture.layers:
        kv_heads = layer.kv_heads or architecture.kv_heads
        if architecture.heads % kv_heads:
            raise InputError(
                f"config.json has {architecture.heads} attention heads, which do not divide into "
                f"its {kv_heads} key/value heads; correct num_key_value_heads"
            )
    return with_saved_head(config, _with_extra_biases(config, family))


def _with_extra_biases(config: Config, family: Family) -> Family:
    """The config of a GGUF file names the biases that it has and that its family lacks."""
    if not (extra := config.get("extra_biases")):
        return family
    if not isinstance(extra, list) or any(each not in get_args(Bias) for each in extra):
        config.refuse("extra_biases", f"it must list some of {', '.join(get_args(Bias))}")
    biases = (*family.architecture.biases, *extra)
    return replace(family, architecture=replace(family.architecture, biases=biases))
