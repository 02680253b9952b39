"""Rotary settings, as transformers 4 and 5 write them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from logitpack.errors import InputError
from logitpack.families._config import Config, is_positive
from logitpack.layers.architecture import Rotary

_TRAINED = "original_max_position_embeddings"
_FACTORS = ("factor", "partial_rotary_factor")  # For these, 1 is the same as absent.
_KINDS = {
    kind: kind
    for kind in ("default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional")
}


class Rotation(NamedTuple):
    rotary: Rotary
    limit: int  # The number of positions that the rotation covers.
    stretches: bool  # Whether it is defined beyond `limit` too.


def both_forms(config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """transformers 4 keeps the scaling in `rope_scaling`; 5 keeps all in `rope_parameters`."""
    return config.section("rope_scaling"), config.section("rope_parameters")


def rotary_settings(config: Config) -> dict[str, Any]:
    scaling, parameters = both_forms(config)
    if not scaling:
        return parameters
    for key in sorted(parameters.keys() & {"rope_theta", "partial_rotary_factor"}):
        if parameters[key] != scaling.get(key, config.get(key)):
            Config(parameters, within="rope_parameters.").ignore(key, "beside rope_scaling")
    return scaling


def by_layer_type(
    config: Config, full_theta: float, sliding_theta: float
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The rotary settings of the layers without a window, and of those with one."""
    scaling, parameters = both_forms(config)
    if parameters.keys() - {"full_attention", "sliding_attention"}:
        config.refuse(
            "rope_parameters", "it must be split into full_attention and sliding_attention"
        )
    types = Config(parameters, within="the rotary setting ")
    return (
        {"rope_theta": full_theta} | types.section("full_attention") | scaling,
        {"rope_theta": sliding_theta} | types.section("sliding_attention"),
    )


def read_rotary(
    config: Config,
    head_dim: int,
    theta: float,
    *,
    share: float | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Rotation:
    """The rotation that `settings` describe. By default they are the config's own.

    `theta` and `share`, the fraction of a head that rotates, apply if `settings` lack them. A
    family that passes no `share` always rotates whole heads.
    """
    settings = rotary_settings(config) if settings is None else settings
    own = Config(settings, within="the rotary setting ")
    kind = own.choice("rope_type" if "rope_type" in settings else "type", _KINDS, "default")
    if kind == "proportional":
        own_share = 1.0  # Its pairs span the whole head, and the share says how many of them turn.
    elif share is None and kind == "default":
        own_share = 1.0  # transformers then rotates whole heads, whatever the config says.
    else:
        general = config.number("partial_rotary_factor", 1.0) if share is None else share
        own_share = own.number("partial_rotary_factor", general)
    dims = int(head_dim * own_share)
    if (share is None and own_share != 1) or dims % 2 or not 0 < dims <= head_dim:
        raise InputError(
            f"config.json's partial_rotary_factor and head size rotate {dims} of each head's "
            f"{head_dim} entries, which logitpack does not compute for this family"
        )
    rotary = Rotary(dims, own.number("rope_theta", theta))
    limit = config.size("max_position_embeddings")
    trained = config.size(_TRAINED, default=own.size(_TRAINED, default=limit))

    if kind == "linear":
        rotary = replace(rotary, factor=own.number("factor"))
    elif kind == "proportional":
        general = config.number("partial_rotary_factor", 1.0) if share is None else share
        rotary = _proportional(own, rotary, own.number("partial_rotary_factor", general))
    elif kind == "llama3":
        rotary = _llama3(own, rotary, trained)
    elif kind == "yarn":
        rotary = _yarn(own, rotary, own.number("factor", limit / trained), trained)
    # Past the trained length, the next two kinds change the angles of earlier positions too. A
    # prefix's logits would then depend on what follows it, so that length is their limit.
    elif kind == "dynamic":
        own.number("factor")
    elif kind == "longrope":
        rotary = _longrope(own, rotary, own.number("factor", limit / trained), trained)
        limit = min(limit, trained)
    for key in sorted(settings.keys() - own.read - {"type", "finetuned"}):
        if settings[key] is not None and not (key in _FACTORS and settings[key] == 1):
            own.ignore(key, f"for the rope type {kind!r}")
    return Rotation(rotary, limit, stretches=kind in ("linear", "yarn"))


def _proportional(own: Config, rotary: Rotary, share: float) -> Rotary:
    if share > 1:
        own.refuse("partial_rotary_factor", "it must be at most 1")
    still_pairs = rotary.dims // 2 - int(share * rotary.dims // 2)
    return replace(rotary, factor=own.number("factor", 1.0), still_pairs=still_pairs)


def _llama3(own: Config, rotary: Rotary, trained: int) -> Rotary:
    turns = own.number("low_freq_factor"), own.number("high_freq_factor")
    if turns[0] >= turns[1]:
        own.refuse("high_freq_factor", "it must be above low_freq_factor")
    factor = own.number("factor")
    return replace(rotary, factor=factor, blend="llama3", turns=turns, trained_length=trained)


def _yarn(own: Config, rotary: Rotary, factor: float, trained: int) -> Rotary:
    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    above, below = own.optional_number("mscale"), own.optional_number("mscale_all_dim")
    magnitude = own.number(
        "attention_factor", gain(above) / gain(below) if above and below else gain(1)
    )
    turns = own.optional_number("beta_slow") or 1.0, own.optional_number("beta_fast") or 32.0
    return replace(
        rotary,
        magnitude=magnitude,
        factor=factor,
        blend="yarn" if own.flag("truncate", True) else "yarn_unrounded",
        turns=turns,
        trained_length=trained,
    )


def _longrope(own: Config, rotary: Rotary, factor: float, trained: int) -> Rotary:
    own.get("long_factor")  # It applies only past `trained`, which `read_rotary` rules out.
    factors, pairs = own.get("short_factor"), rotary.dims // 2
    if not isinstance(factors, list) or list(map(is_positive, factors)) != [True] * pairs:
        own.refuse("short_factor", f"it must list {pairs} positive numbers")
    magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))
    return replace(
        rotary,
        magnitude=own.number("attention_factor", magnitude),
        factor=tuple(map(float, factors)),
    )
