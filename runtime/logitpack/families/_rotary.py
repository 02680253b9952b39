"""Rotary settings, as transformers 4 and 5 write them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from logitpack.errors import InputError
from logitpack.families._config import Config
from logitpack.layers.architecture import Rotary

_TRAINED = "original_max_position_embeddings"


def rotary_settings(config: Config) -> dict[str, Any]:
    """transformers 5 keeps all in `rope_parameters`; 4 keeps the scaling in `rope_scaling`."""
    for key in ("rope_scaling", "rope_parameters"):
        if not isinstance(config.get(key) or {}, dict):
            config.refuse(key, "it must be an object")
    return dict(config.get("rope_scaling") or config.get("rope_parameters") or {})


def read_rotary(
    config: Config,
    head_dim: int,
    theta: float,
    *,
    share: float | None = None,
    settings: Mapping[str, Any] | None = None,
) -> tuple[Rotary, int, bool]:
    """The rotary, the positions that it covers, and whether it is defined beyond them.

    `theta` and `share`, the part of a head that rotates, apply if the rotary's own settings lack
    them. Without `share`, the family rotates whole heads.
    """
    settings = rotary_settings(config) if settings is None else settings
    own = Config(settings, within="the rotary setting ")
    own_share = own.number("partial_rotary_factor", share or 1.0)
    dims = int(head_dim * own_share)
    if (share is None and own_share != 1) or dims % 2 or not 0 < dims <= head_dim:
        raise InputError(
            f"config.json's partial_rotary_factor and head size rotate {dims} of each head's "
            f"{head_dim} entries, which logitpack does not compute for this family"
        )
    rotary = Rotary(dims, own.number("rope_theta", theta))
    limit = config.size("max_position_embeddings")
    trained = config.size(_TRAINED, default=own.size(_TRAINED, default=limit))

    key = "rope_type" if "rope_type" in settings else "type"
    kinds = {kind: kind for kind in ("default", "linear", "llama3", "yarn", "longrope")}
    kind = own.choice(key, kinds, "default")
    if kind == "linear":
        rotary = replace(rotary, factor=own.number("factor"))
    elif kind == "llama3":
        turns = own.number("low_freq_factor"), own.number("high_freq_factor")
        rotary = Rotary(dims, rotary.theta, 1.0, own.number("factor"), "llama3", turns, trained)
    elif kind == "yarn":
        rotary = _yarn(own, rotary, own.number("factor", limit / trained), trained)
    elif kind == "longrope":
        # Past the trained length all angles switch, so a prefix's logits depend on what follows.
        rotary, limit = (
            _longrope(own, rotary, own.number("factor", limit / trained), trained),
            trained,
        )
    if kind != "default":
        for unread in sorted(settings.keys() - own.read - {"type", "finetuned"}):
            if settings[unread] is not None:
                own.refuse(unread, f"logitpack does not compute that for {kind} scaling")
    return rotary, limit, kind in ("linear", "yarn")


def _yarn(own: Config, rotary: Rotary, factor: float, trained: int) -> Rotary:
    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    above, below = own.optional_number("mscale"), own.optional_number("mscale_all_dim")
    magnitude = own.number(
        "attention_factor", gain(above) / gain(below) if above and below else gain(1)
    )
    turns = own.optional_number("beta_slow") or 1.0, own.optional_number("beta_fast") or 32.0
    rounded = own.flag("truncate", True)
    return Rotary(
        rotary.dims,
        rotary.theta,
        magnitude,
        factor,
        "yarn" if rounded else "yarn_unrounded",
        turns,
        trained,
    )


def _longrope(own: Config, rotary: Rotary, factor: float, trained: int) -> Rotary:
    own.get("long_factor")
    factors = own.get("short_factor")
    if not isinstance(factors, list) or len(factors) != rotary.dims // 2:
        own.refuse("short_factor", f"it must list {rotary.dims // 2} numbers")
    magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
    return replace(
        rotary,
        magnitude=own.number("attention_factor", magnitude),
        factor=tuple(map(float, factors)),
    )
