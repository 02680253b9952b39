"""Describes each family of models in the shared layers. Close relatives share a file."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, get_args

from logitpack.errors import InputError
from logitpack.families.config import MAX_TOTAL_EXPERTS, Config
from logitpack.families.family import REGISTRY, Family, Projection, Source
from logitpack.layers.architecture import Bias

__all__ = ["MODEL_TYPES", "Family", "Source", "describe", "text_settings", "with_vocab"]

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
        if experts > MAX_TOTAL_EXPERTS:
            raise InputError(
                f"config.json gives {experts:,} experts in all layers together, but logitpack's "
                f"limit is {MAX_TOTAL_EXPERTS:,}; correct the file"
            )
    for layer in architecture.layers:
        kv_heads = layer.kv_heads or architecture.kv_heads
        if architecture.heads % kv_heads:
            raise InputError(
                f"config.json has {architecture.heads} attention heads, which do not divide into "
                f"its {kv_heads} key/value heads; correct num_key_value_heads"
            )
    return _with_saved_head(config, _with_extra_biases(config, family))


def text_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The contents of a config.json, with the gaps filled from its `text_config`."""
    text = settings.get("text_config") or {}
    return {**settings, **{key: text[key] for key in text if settings.get(key) is None}}


def with_vocab(settings: Mapping[str, Any], vocab: int) -> dict[str, Any]:
    """The contents of a config.json for another vocabulary size."""
    if text := settings.get("text_config"):
        return {**settings, "text_config": with_vocab(text, vocab)}
    per_layer = settings.keys() & {"vocab_size_per_layer_input"}
    return {**settings, **dict.fromkeys(["vocab_size", *per_layer], vocab)}


def _with_extra_biases(config: Config, family: Family) -> Family:
    """The config of a GGUF file names the biases that it has and that its family lacks."""
    if not (extra := config.get("extra_biases")):
        return family
    if not isinstance(extra, list) or any(each not in get_args(Bias) for each in extra):
        config.refuse("extra_biases", f"it must list some of {', '.join(get_args(Bias))}")
    biases = (*family.architecture.biases, *extra)
    return replace(family, architecture=replace(family.architecture, biases=biases))


def _with_saved_head(config: Config, family: Family) -> Family:
    """The class that config.json names shows which head the checkpoint was saved with."""
    classes = config.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    if family.architecture.bidirectional:
        may_be_masked = not name or name.endswith(("ForMaskedLM", "ForPreTraining"))
        if not (may_be_masked and family.architecture.head_transform):
            family = _without_masked_head(family)
    if name.endswith("Model") and not name.endswith("HeadModel"):
        return replace(family, may_lack_head=True)
    if not name.endswith("ForSequenceClassification"):
        return family
    if family.architecture.encoder:
        config.refuse("architectures", "the classifiers of encoder-decoders are not supported")
    labels, head = _labels(config), family.classifier
    projections = (*head.before, Projection(head.module, len(labels), head.bias))
    used = {name for each in projections for name in (each.module, each.norm) if name}
    used |= {name.partition(".")[0] for name in used}
    unused = (each for each in (*family.unused, family.source("head").module) if each not in used)
    return replace(family, labels=labels, projections=projections, unused=tuple(unused))


def _without_masked_head(family: Family) -> Family:
    """An encoder whose logits are never computed. A head that the checkpoint holds is skipped."""
    heads = [family.source(ours).module for ours in family.sources if ours.startswith("head")]
    heads += [name for name, meant in family.synonyms.items() if meant in heads]
    biases = tuple(each for each in family.architecture.biases if not each.startswith("head"))
    architecture = replace(family.architecture, head_transform=None, biases=biases)
    return replace(family, architecture=architecture, tied=True, unused=(*family.unused, *heads))


def _labels(config: Config) -> tuple[str, ...]:
    names = {str(index): str(name) for index, name in config.section("id2label").items()}
    count = config.size("num_labels", default=len(names) or 2)
    if len(names) != count:
        return tuple(f"LABEL_{index}" for index in range(count))
    if names.keys() != set(map(str, range(count))):
        config.refuse("id2label", f"its keys must be the numbers from 0 to {count - 1}")
    return tuple(names[str(index)] for index in range(count))
