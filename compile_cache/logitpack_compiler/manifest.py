"""Which binary runs each graph of a model, and how it is bound: all that a warm start needs."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TypedDict

from logitpack_compiler.store import MANIFEST, Store, key_of, read_entry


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
    lowering: str  # a digest of the source that writes HLO
    flags: list[str]
    compiler_version: str | None
    label: str = ""  # for people; it plays no part in look-up
    graphs: dict[str, Record] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Manifest | None":
        payload = read_entry(path)
        return None if payload is None else cls(**json.loads(payload))

    def path(self, store: Store) -> Path:
        tools = key_of(flags=self.flags, compiler_version=self.compiler_version)
        return store.manifests / f"{self._model_key()}{tools[:32]}{MANIFEST}"

    def relatives(self, store: Store) -> Iterator["Manifest"]:
        """The stored manifests of this model and target, whatever their compiler and flags."""
        for path in sorted(store.manifests.glob(f"{self._model_key()}*{MANIFEST}")):
            if manifest := self.read(path):
                yield manifest

    def save(self, store: Store) -> None:
        """Add to what is stored: another process may have built other graphs of the model."""
        path = self.path(store)
        with store.locked(path.stem):
            stored = self.read(path) or self
            graphs, label = stored.graphs | self.graphs, self.label or stored.label
            replace(self, graphs=graphs, label=label).overwrite(store)

    def overwrite(self, store: Store) -> None:
        store.write_entry(self.path(store), json.dumps(asdict(self)).encode())

    def _model_key(self) -> str:
        return key_of(identity=self.identity, target=self.target, lowering=self.lowering)[:32]
