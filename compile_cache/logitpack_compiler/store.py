"""The folder of a compile cache, in format 1. Another format would get a folder beside `v1/`.

- `v1/binaries/KEY.bin` is a NEFF, the HLO itself for `xla`, or a trace of torch-neuronx. `KEY` is
  the SHA-256 of the HLO, the target, the flags and the compiler's version. For a trace, its
  arguments and the version of torch-neuronx replace the target. A trace of a graph that cannot be
  lowered has its `signature` as its key.
- `v1/logs/KEY.log` is the abridged log of that binary's compile. No load needs it.
- `v1/failures/KEY/` holds what a failed compile of that binary left.
- `v1/manifests/KEY.manifest` lists the graphs of one model. `KEY` is 32 hexadecimal digits from
  `identity`, `target` and `lowering`, and then 32 from `flags` and `compiler_version`.
- `v1/records/` holds what `logitpack_compiler.records` describes.
- `v1/locks/` holds empty lock files, which need not be copied.

A binary, log, manifest or record starts with the line `{"format": 1, "key": KEY, "sha256": SUM}`,
and the payload with that checksum follows. It is written to a `.partial` file, synced and renamed.
So a reader needs no lock and no right to write, and anything damaged is a miss.

A manifest's payload is JSON with these fields:

- `identity`: JSON text with `model` (its `architecture`, `dtype`, `tp_degree`, `max_length` and any
  `quantization`), `layout` (all else that sets the shapes) and `source` (a digest of the source
  that defines the graphs). Release 0.1.0 wrote `Architecture(...) Layout(...) DIGEST` instead.
- `target`, `flags` and `compiler_version`: the compiler and its settings.
- `lowering`: a digest of the source that writes HLO, or for traces the version of torch-neuronx.
- `label`: the name that `logitpack cache list` shows. It plays no part in finding a binary.
- `graphs`: for each graph's name, the key of its `binary`; its `inputs` and `outputs` in the
  binary's order, each with a `name`, a row-major `shape` on one rank, a `dtype` and `is_weight`;
  its number of `replicas`; whether it `has_collectives`; and a `signature`, which is a digest of
  the tensors that it declares. An entry whose signature has changed is not used.
- `builds`: for each graph whose usual build failed, the name of the safer build that worked, or ""
  if none did. The parts of that build are listed under `graphs`.
"""

import ast
import contextlib
import hashlib
import json
import logging
import math
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

import filelock
import platformdirs

from logitpack_compiler.errors import CompileError

BINARY, LOG, MANIFEST, RECORD, PARTIAL = ".bin", ".log", ".manifest", ".record", ".partial"
_FORMAT = 1
_log = logging.getLogger("logitpack.compiler")


def key_of(**parts: Any) -> str:
    """A digest of labelled parts, each of them bytes or something that JSON can hold."""
    return _sha256(json.dumps(parts, sort_keys=True, default=_sha256).encode())


def read_entry(path: Path) -> bytes | None:
    """The payload, or None if the file is missing, damaged or of another format."""
    try:
        header, _, payload = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return payload if header == _header(path, payload) else None


def _header(path: Path, payload: bytes) -> bytes:
    """The header holds the key too, so that a renamed file is not taken for another entry."""
    return json.dumps({"format": _FORMAT, "key": path.stem, "sha256": _sha256(payload)}).encode()


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class Store:
    """Reads and writes the folder. A failed write is an error if `strict`, and else a warning."""

    def __init__(
        self, cache_dir: str | os.PathLike[str] | None = None, strict: bool = False
    ) -> None:
        chosen = cache_dir or os.environ.get("LOGITPACK_CACHE_DIR")
        self.root = Path(chosen or platformdirs.user_cache_dir("logitpack")).expanduser().absolute()
        folder = self.root / f"v{_FORMAT}"
        self.binaries = folder / "binaries"
        self.logs = folder / "logs"
        self.manifests = folder / "manifests"
        self.records = folder / "records"
        self.failures = folder / "failures"
        self._locks = folder / "locks"
        self._strict = strict
        self._has_warned = False

    def binary_path(self, key: str) -> Path:
        return self.binaries / f"{key}{BINARY}"

    def log_path(self, key: str) -> Path:
        return self.logs / f"{key}{LOG}"

    def manifest_path(self, key: str) -> Path:
        return self.manifests / f"{key}{MANIFEST}"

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
        """Reports a read-only store before minutes of compiling, rather than after."""
        if error := self.write_error():
            self._cannot_write(error)

    def mark_used(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            os.utime(path)

    @contextlib.contextmanager
    def locked(self, key: str, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Keeps other processes from doing the same work. A holder's death frees the lock.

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


class Binding(TypedDict):
    name: str
    shape: list[int]
    dtype: str
    is_weight: bool


class GraphEntry(TypedDict):
    binary: str
    signature: str
    inputs: list[Binding]
    outputs: list[Binding]
    replicas: int
    has_collectives: bool


@dataclass
class Manifest:
    """Which binary runs each graph of a model, and how it is bound: all that a warm start needs."""

    identity: str
    target: str
    lowering: str
    flags: list[str]
    compiler_version: str | None
    label: str = ""
    graphs: dict[str, GraphEntry] = field(default_factory=dict)
    builds: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Manifest | None":
        """Fields that a later release has added are ignored."""
        if (payload := read_entry(path)) is None:
            return None
        known = {each.name for each in fields(cls)}
        return cls(**{key: value for key, value in json.loads(payload).items() if key in known})

    @classmethod
    def read_all(cls, store: Store, prefix: str = "") -> list["Manifest"]:
        """The manifests whose keys start with `prefix`, those of the newest compiler first."""
        found = filter(None, map(cls.read, sorted(store.manifests.glob(f"{prefix}*{MANIFEST}"))))
        return sorted(found, key=lambda each: version_numbers(each.compiler_version), reverse=True)

    @property
    def key(self) -> str:
        return (
            self._model_key + key_of(flags=self.flags, compiler_version=self.compiler_version)[:32]
        )

    @property
    def _model_key(self) -> str:
        return key_of(identity=self.identity, target=self.target, lowering=self.lowering)[:32]

    def variants(self, store: Store) -> list["Manifest"]:
        """The stored manifests of this identity and target, whatever their compiler and flags."""
        return self.read_all(store, self._model_key)

    def usable(self, store: Store) -> list["Manifest"]:
        """The variants with these flags and this compiler, or with any if none is installed."""
        return [
            each
            for each in self.variants(store)
            if each.flags == self.flags and self.compiler_version in (None, each.compiler_version)
        ]

    def save(self, store: Store, optional: bool = False) -> None:
        """Merges with what is stored, since another process may have built other graphs."""
        with store.locked(self.key):
            stored = self.read(store.manifest_path(self.key)) or self
            merged = replace(
                self,
                label=self.label or stored.label,
                graphs=stored.graphs | self.graphs,
                builds=stored.builds | self.builds,
            )
            merged.overwrite(store, optional)

    def overwrite(self, store: Store, optional: bool = False) -> None:
        payload = json.dumps(asdict(self)).encode()
        store.write_entry(store.manifest_path(self.key), payload, optional)


def version_numbers(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version or "")))


@dataclass(frozen=True)
class Identity:
    """A manifest's `identity`. Only an equal one allows a warm start.

    `model` also serves to recognise a model that another release compiled. No binary is ever
    chosen by that, only by its HLO.
    """

    model: dict[str, Any]  # Its keys never change.
    layout: Any  # Its defaults may differ between releases.
    source: str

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
        return {each.name: getattr(value, each.name) for each in fields(value)}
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
