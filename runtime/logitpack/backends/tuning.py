"""The settings that `logitpack tune` found best for a model, as the compile cache keeps them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, fields, is_dataclass
from importlib.resources import files

from logitpack.layers import architecture as parts
from logitpack_compiler import records
from logitpack_compiler.graph import Graph
from logitpack_compiler.store import Store

CacheDir = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Tuning:
    """A setting that is None or empty keeps its default."""

    pack_size: int | None = None
    layers_per_graph: int | None = None
    prefill_flags: tuple[str, ...] = ()  # for neuronx-cc
    decode_flags: tuple[str, ...] = ()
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


# Writes a model's values in the fixed form from which the key of its tuned settings is made.
#
# The values fill the templates in tuning_key.txt by position, so no name in the source plays a
# part.
# That file is a stored format, and must never change. A new field goes last in its class.


_CLASSES = (
    parts.Rotary,
    parts.DeltaNet,
    parts.RelativeBias,
    parts.QueryGrowth,
    parts.ClampedGate,
    parts.Mixture,
    parts.Layer,
    parts.Architecture,
)
_LINES = files("logitpack.backends").joinpath("tuning_key.txt").read_text().splitlines()
_TEMPLATES: dict[type, str] = dict(zip(_CLASSES, _LINES, strict=True))


def fixed_form(value: object) -> str:
    if isinstance(value, tuple):
        items = ", ".join(map(fixed_form, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    if not is_dataclass(value):
        return repr(value)  # It is a number, a string, a dtype or None.
    template = _TEMPLATES.get(type(value), "")
    values = [getattr(value, field.name) for field in fields(value)]
    text = template.format(*map(fixed_form, values))
    # A field that is newer than the template counts only where it differs from its default.
    for position, field in enumerate(fields(value)):
        if position >= template.count("{}") and values[position] != field.default:
            text += f"[{position}={fixed_form(values[position])}]"
    return text
