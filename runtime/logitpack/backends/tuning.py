"""The settings that `logitpack tune` found best for a model, as the compile cache keeps them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, fields, is_dataclass

from logitpack.layers import architecture as parts
from logitpack_compiler import records
from logitpack_compiler.graph import Graph
from logitpack_compiler.store import Store

CacheDir = str | os.PathLike[str] | None

# The key of a model's settings is made from its values, written under these names: a class's, and
# then its fields' by position. They are a stored format, so they stay when the source's change.
_STORED_NAMES: dict[type, str] = {
    parts.Rotary: "Rotary dims theta magnitude factor blend turns trained_length still_pairs",
    parts.DeltaNet: "DeltaNet key_heads key_dim value_heads value_dim taps",
    parts.RelativeBias: "RelativeBias buckets max_distance bidirectional",
    parts.QueryGrowth: "QueryGrowth rate period",
    parts.ClampedGate: "ClampedGate limit alpha",
    parts.Mixture: "Mixture experts top_k inner renormalised biased clamped_gate shared",
    parts.Layer: (
        "Layer scale rotary window cap query_growth kv_heads head_dim inner keys_as_values "
        "kv_source routed linear"
    ),
    parts.Architecture: (
        "Architecture vocab width inner heads kv_heads head_dim layers max_positions stretches "
        "norm norm_eps norm_at qk_norm sinks value_norm branch_scale layer_scalars attention_gate "
        "delta_net final_norm bidirectional parallel activation gated mixture biases "
        "embedding_scale embedding_norm embedding_width layer_input_width learned_positions alibi "
        "relative_bias logit_scale logit_cap encoder"
    ),
}


@dataclass(frozen=True)
class Tuning:
    """A setting that is None or empty keeps its default."""

    pack_size: int | None = None
    layers_per_graph: int | None = None
    prefill_flags: tuple[str, ...] = ()  # for neuronx-cc
    decode_flags: tuple[str, ...] = ()
    single_softmax: bool = False  # Attention is not cut into blocks of keys.
    # While `tune` times these settings, every binary is checked, and none gets a safer build.
    on_trial: bool = False

    def flags_for(self, graph: Graph) -> tuple[str, ...]:
        phase = graph.name.partition(".")[0]
        return {"prefill": self.prefill_flags, "decode": self.decode_flags}.get(phase, ())


_candidate = ContextVar[Tuning | None]("candidate", default=None)


@contextmanager
def trying(tuning: Tuning) -> Iterator[None]:
    """Meanwhile, a model that this thread loads gets `tuning` instead of what is stored."""
    token = _candidate.set(tuning)
    try:
        yield
    finally:
        _candidate.reset(token)


def stored(key: str, cache_dir: CacheDir) -> Tuning:
    if candidate := _candidate.get():
        return candidate
    record = records.read(Store(cache_dir), "tuning", key) or {}
    known = {field.name: record[field.name] for field in fields(Tuning) if field.name in record}
    known |= {name: tuple(value) for name, value in known.items() if isinstance(value, list)}
    return Tuning(**known)


def store(tuning: Tuning, key: str, cache_dir: CacheDir) -> None:
    settings = {name: value for name, value in asdict(tuning).items() if name != "on_trial"}
    records.write(Store(cache_dir, strict=True), "tuning", key, settings)


def fixed_form(value: object) -> str:
    """Like `repr`, but the same in every release, since no name in the source plays a part."""
    if isinstance(value, tuple):
        items = ", ".join(map(fixed_form, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    if not is_dataclass(value):
        return repr(value)  # It is a number, a string, a dtype or None.
    title, _, listed = _STORED_NAMES.get(type(value), "").partition(" ")
    names, named, newer = listed.split(), [], ""
    for position, field in enumerate(fields(value)):
        setting = getattr(value, field.name)
        if position < len(names):
            named.append(f"{names[position]}={fixed_form(setting)}")
        elif setting != field.default:  # A newer field counts only where it is not at its default.
            newer += f"[{position}={fixed_form(setting)}]"
    return f"{title}({', '.join(named)}){newer}"
