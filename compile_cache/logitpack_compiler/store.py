"""The folder of compiled binaries, their logs, manifests and records.

Every file is written whole and then renamed, and carries a format version and a checksum. So a
reader needs no lock and no right to write, and anything damaged is simply a miss.
"""

import ast
import contextlib
import hashlib
import json
import logging
import math
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

import filelock
import platformdirs

from logitpack_compiler.errors import CompileError

FORMAT = 1
BINARY, LOG, MANIFEST, RECORD, PARTIAL = ".bin", ".log", ".manifest", ".record", ".partial"

_log = logging.getLogger("logitpack.compiler")


def key_of(**fields: Any) -> str:
    """A digest of labelled fields, each of them bytes or something that JSON can hold."""
    return _sha256(json.dumps(fields, sort_keys=True, default=_sha256).encode())


def read_entry(path: Path) -> bytes | None:
    """The payload, or None if the file is missing, damaged or of another format."""
    try:
        header, _, payload = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return payload if header == _header(path, payload) else None


class Store:
    """A failure to write is an error if the store is `strict`, and otherwise a warning."""

    def __init__(
        self, cache_dir: str | os.PathLike[str] | None = None, strict: bool = False
    ) -> None:
        chosen = cache_dir or os.environ.get("LOGITPACK_CACHE_DIR")
        self.root = Path(chosen or platformdirs.user_cache_dir("logitpack")).expanduser().absolute()
        self.binaries, self.logs, self.manifests, self.records, self.failures, self._locks = (
            self.root / f"v{FORMAT}" / name
            for name in ("binaries", "logs", "manifests", "records", "failures", "locks")
        )
        self._strict, self._has_warned = strict, False

    def binary_path(self, key: str) -> Path:
        return self.binaries / f"{key}{BINARY}"

    def log_path(self, key: str) -> Path:
        return self.logs / f"{key}{LOG}"

    def get(self, key: str) -> bytes | None:
        code = read_entry(self.binary_path(key))
        if code is not None:
            self.mark_used(self.binary_path(key))
        return code

    def put(self, key: str, code: bytes) -> None:
        self.write_entry(self.binary_path(key), code)

    def get_log(self, key: str) -> bytes:
        """The compiler's log of that binary. It is empty if none is kept."""
        return read_entry(self.log_path(key)) or b""

    def put_log(self, key: str, log: bytes) -> None:
        if log:
            self.write_entry(self.log_path(key), log, optional=True)

    def write_entry(self, path: Path, payload: bytes, optional: bool = False) -> None:
        """An `optional` entry only saves time, so a failure to write it is not reported."""
        partial = path.with_name(f"{path.stem}.{uuid.uuid4().hex}{PARTIAL}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.writelines([_header(path, payload), b"\n", payload])
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            if not optional:
                self._cannot_write(error)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def write_error(self) -> OSError | None:
        """Why a binary could not be stored, or None if it could."""
        try:
            self.binaries.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.binaries).close()
        except OSError as error:
            return error
        return None

    def check_writable(self) -> None:
        """Report a read-only store before minutes of compiling, rather than after."""
        if error := self.write_error():
            self._cannot_write(error)

    def mark_used(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            os.utime(path)

    @contextlib.contextmanager
    def locked(self, key: str, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Keep other processes from doing the same work. A holder's death frees the lock.

        Where no lock can be had, work may be done twice, but no entry can come out wrong.
        """
        lock = filelock.FileLock(self._locks / f"{key}.lock")
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError, NotImplementedError):
                self._locks.mkdir(parents=True, exist_ok=True)
                while not lock.is_locked:
                    try:
                        held.enter_context(lock.acquire(timeout=0.5))
                    except filelock.Timeout:
                        while_waiting()
            yield

    def _cannot_write(self, error: OSError) -> None:
        fault = f"compiled graphs cannot be kept in {self.root} ({error.strerror})"
        if self._strict:
            raise CompileError(f"{fault}; choose another cache folder") from error
        if not self._has_warned:
            remedy = "to avoid that, use a copy of the folder that can be written"
            _log.warning("%s, so they will be compiled again next time; %s", fault, remedy)
        self._has_warned = True


def _header(path: Path, payload: bytes) -> bytes:
    """The header holds the key too, so that a renamed file is not taken for another entry."""
    return json.dumps({"format": FORMAT, "key": path.stem, "sha256": _sha256(payload)}).encode()


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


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
