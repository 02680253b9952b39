"""Decides whether a fast path may stand in for the shared layers.

Each fast path lists the settings that it computes. Whatever has any other setting runs through the
plain module, so a new setting can cost speed but never gives a different result.
"""

from collections.abc import Set
from dataclasses import fields

from torch import nn

from logitpack.layers.architecture import Layer

# The fields of `Layer` that are applied outside the attention kernel, which may ignore them.
_OUTSIDE_ATTENTION = {
    "rotary",
    "query_growth",
    "kv_heads",
    "head_dim",
    "inner",
    "keys_as_values",
    "kv_source",
    "routed",
}
_BOOKKEEPING = frozenset(vars(nn.Module()))


def is_known_module(module: nn.Module, kind: type[nn.Module], settings: Set[str]) -> bool:
    """Whether `module` is exactly a `kind`, and its attributes are among `settings` or None."""
    attributes = vars(module) | module._parameters | module._buffers | module._modules
    others = attributes.keys() - settings - _BOOKKEEPING
    return type(module) is kind and all(attributes[name] is None for name in others)


def is_known_attention(layer: Layer, settings: Set[str]) -> bool:
    """Whether every field of `layer` that attention reads is among `settings` or at its default."""
    return has_only(layer, settings | _OUTSIDE_ATTENTION)


def has_only(layer: Layer, settings: Set[str]) -> bool:
    """Whether every field of `layer` is among `settings` or at its default."""
    return all(
        field.name in settings or getattr(layer, field.name) == field.default
        for field in fields(layer)
    )
