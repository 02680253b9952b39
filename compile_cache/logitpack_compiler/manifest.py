"""Which binary runs each graph of a model, and how it is bound: all that a warm start needs."""

import ast
import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

from logitpack_compiler.store import MANIFEST, Store, key_of, read_entry

# A manifest's `identity`: which model its graphs are for, and which source defined them.
#
# Only an equal identity allows a warm start. The description inside it serves to recognise a model
# that another release compiled. No binary is ever chosen by that description, only by its HLO.


@dataclass(frozen=True)
class Identity:
    model: dict[str, Any]  # the architecture, dtype and so on, under keys that never change
    layout: Any  # the buckets and other sizes, whose defaults may differ between releases
    source: str  # a digest of the source that defines the graphs

    def __str__(self) -> str:
        return json.dumps(self, default=_as_json)

    @classmethod
    def parse(cls, text: str) -> "Identity | None":
        """Dataclasses come back as dicts. Gives None for text that describes no model."""
        try:
            stored = json.loads(text) if text.startswith("{") else _from_release_0_1(text)
            return cls(stored["model"], stored["layout"], stored["source"])
        except (SyntaxError, ValueError, KeyError, TypeError):
            return None


def difference(stored: Any, current: Any, name: str = "") -> str | None:
    """The first way in which two descriptions are of different models, such as "width 48, not 64".

    Releases add, rename and remove fields, so a field that only one side has is not compared. The
    exception is a whole new part, such as experts, which the stored model cannot have had.
    """
    if isinstance(stored, dict) and isinstance(current, dict):
        for key in current:
            if key in stored and (found := difference(stored[key], current[key], key)):
                return found
        if stored.keys() <= current.keys():  # Otherwise the part may be old fields, regrouped.
            parts = (key for key in current if key not in stored and isinstance(current[key], dict))
            return next((f"no {key}" for key in parts), None)
        return None
    if isinstance(stored, list) and isinstance(current, list):
        if len(stored) != len(current):
            return f"{len(stored)} {name}, not {len(current)}"
        found_in_items = (difference(*pair, name) for pair in zip(stored, current, strict=True))
        return next(filter(None, found_in_items), None)
    if isinstance(stored, float) and isinstance(current, float) and math.isclose(stored, current):
        return None
    return None if stored == current else f"{name} {stored}, not {current}"


def _as_json(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return str(value)


def _from_release_0_1(text: str) -> dict[str, Any]:
    """That release wrote two Python reprs and a digest: `Architecture(...) Layout(...) DIGEST`."""
    reprs, _, source = text.rpartition(" ")
    parsed = ast.parse(reprs.replace(") Layout(", "), Layout("), mode="eval")
    architecture, layout = _value_of(parsed.body)
    model = {key: layout[key] for key in ("dtype", "tp_degree", "max_length")}
    return {"model": {"architecture": architecture, **model}, "layout": layout, "source": source}


def _value_of(node: ast.expr) -> Any:
    """Reads a repr as plain data, without running it."""
    match node:
        case ast.Call(keywords=keywords):
            return {keyword.arg: _value_of(keyword.value) for keyword in keywords}
        case ast.Tuple(elts=items):
            return [_value_of(item) for item in items]
        case ast.Attribute():  # such as torch.float32
            return ast.unparse(node)
        case ast.Name(id=name):  # inf or nan
            return float(name)
    return ast.literal_eval(node)


# Which binary runs each graph of a model, and how it is bound: all that a warm start needs.


class Binding(TypedDict):
    name: str
    shape: list[int]  # on one rank, row-major
    dtype: str
    is_weight: bool


class Record(TypedDict):
    binary: str  # its key in the store
    signature: str  # a digest of the ports that the graph declared
    inputs: list[Binding]
    outputs: list[Binding]
    replicas: int
    has_collectives: bool


@dataclass
class Manifest:
    identity: str
    target: str
    lowering: str  # a digest of the source that writes HLO, or the version of torch-neuronx
    flags: list[str]
    compiler_version: str | None
    label: str = ""  # `cache list` shows it. It plays no part in finding a binary.
    graphs: dict[str, Record] = field(default_factory=dict)
    builds: dict[str, str] = field(default_factory=dict)  # by graph, if its usual build failed

    @classmethod
    def read(cls, path: Path) -> "Manifest | None":
        """Fields that a later release has added are ignored."""
        if (payload := read_entry(path)) is None:
            return None
        known = {each.name for each in fields(cls)}
        return cls(**{key: value for key, value in json.loads(payload).items() if key in known})

    @classmethod
    def read_all(cls, store: Store, prefix: str = "") -> Iterator["Manifest"]:
        return filter(None, map(cls.read, sorted(store.manifests.glob(f"{prefix}*{MANIFEST}"))))

    def path(self, store: Store) -> Path:
        tools = key_of(flags=self.flags, compiler_version=self.compiler_version)
        return store.manifests / f"{self._model_key()}{tools[:32]}{MANIFEST}"

    def variants(self, store: Store) -> Iterator["Manifest"]:
        """The stored manifests of this identity and target, whatever their compiler and flags."""
        return self.read_all(store, self._model_key())

    def from_other_releases(self, store: Store) -> Iterator["Manifest"]:
        """The stored manifests of this model and target that other source code wrote."""
        ours = Identity.parse(self.identity)
        for other in self.read_all(store):
            theirs = Identity.parse(other.identity) if other.target == self.target else None
            if not ours or not theirs or difference(theirs.model, ours.model):
                continue
            if (theirs.source, other.lowering) != (ours.source, self.lowering):
                yield other

    def placed_otherwise(self, store: Store) -> list[str]:
        """Each other target and degree for which this model is stored."""
        ours, found = Identity.parse(self.identity), set()
        for other in self.read_all(store):
            if not ours or not (theirs := Identity.parse(other.identity)):
                continue
            degree = theirs.model["tp_degree"]
            is_same_model = not difference(theirs.model, ours.model | {"tp_degree": degree})
            if is_same_model and (other.target, degree) != (self.target, ours.model["tp_degree"]):
                found.add(f"{other.target} at tp_degree {degree}")
        return sorted(found)

    def upgrade_note(self, store: Store, reused: int, missing: int) -> str | None:
        """Explains why binaries are missing, if another release compiled this model here."""
        if not any(self.from_other_releases(store)):
            return None
        return (
            f"another release compiled this model in {store.root}: {reused} of the binaries "
            f"needed now can be reused, and {missing} must be rebuilt"
        )

    def save(self, store: Store, optional: bool = False) -> None:
        """Merge with what is stored, since another process may have built other graphs."""
        path = self.path(store)
        with store.locked(path.stem):
            stored = self.read(path) or self
            graphs, label = stored.graphs | self.graphs, self.label or stored.label
            builds = stored.builds | self.builds
            replace(self, graphs=graphs, label=label, builds=builds).overwrite(store, optional)

    def overwrite(self, store: Store, optional: bool = False) -> None:
        store.write_entry(self.path(store), json.dumps(asdict(self)).encode(), optional)

    def _model_key(self) -> str:
        return key_of(identity=self.identity, target=self.target, lowering=self.lowering)[:32]
