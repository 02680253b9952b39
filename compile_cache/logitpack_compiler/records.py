"""Small facts that a compile cache keeps beside its binaries, in `v1/records/KEY.record`.

A record's payload is JSON with `version` 1 and a `kind`. One of another version is ignored. `KEY`
is the SHA-256 of the kind, the version and the record's subject.

- A `check` record says what the check against the CPU found of a binary. Its subject is its first
  three fields: the `binary_sha256`, the `runtime`'s version with the chip, and the version of the
  `check`, which the first check's records lack. It also has the fields of `Verdict`: `probed`,
  `replays` and `fault`.
- A `tuning` record holds what `logitpack tune` found best: `pack_size`, `layers_per_graph`,
  `prefill_flags` and `decode_flags`. Its subject is the back end, the chip, the architecture's
  values, and the `dtype`, `quantization`, `tp_degree` and `max_length`.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from logitpack_compiler.store import RECORD, Store, key_of, read_entry

_VERSION = 1
# Raise this when the check against the CPU becomes stricter. The records of an earlier check then
# stay, for the release that wrote them, but do not count.
_CHECK_VERSION = 2


def read(store: Store, kind: str, key: str) -> dict[str, Any] | None:
    path = _path(store, kind, key)
    if (payload := read_entry(path)) is None:
        return None
    record: dict[str, Any] = json.loads(payload)
    store.mark_used(path)
    return record if record.get("version") == _VERSION else None


def write(
    store: Store, kind: str, key: str, fields: dict[str, Any], optional: bool = False
) -> None:
    payload = json.dumps({"version": _VERSION, "kind": kind, **fields}).encode()
    store.write_entry(_path(store, kind, key), payload, optional)


def _path(store: Store, kind: str, key: str) -> Path:
    return store.records / f"{key_of(kind=kind, key=key, version=_VERSION)}{RECORD}"


class Verdict(NamedTuple):
    """What the check against the CPU has found of a binary so far."""

    probed: bool = False  # It has passed on made-up inputs.
    replays: int = 0  # It has passed on this many real packs.
    fault: str | None = None


class CheckRecords:
    """The verdicts on binaries, by their SHA-256, under one version of the device's runtime.

    If the cache is read-only, they are recorded in the user's default cache instead.
    """

    def __init__(self, store: Store, runtime: str, afresh: bool = False) -> None:
        """With `afresh`, the passes that were recorded earlier do not count."""
        self._store, self._default_store = store, Store()
        self._runtime = runtime
        self._afresh = afresh
        self._known: dict[str, Verdict] = {}

    def read(self, binary: str) -> Verdict:
        """A fault outweighs any pass. Other processes may have added to the verdict."""
        verdicts = [self._known.get(binary, Verdict())]
        for store in (self._store, self._default_store):
            record = read(store, "check", self._key(binary))
            if record and (record["fault"] or not self._afresh):
                verdicts.append(Verdict(record["probed"], record["replays"], record["fault"]))
        return max(verdicts, key=lambda each: (bool(each.fault), each.probed, each.replays))

    def write(self, binary: str, verdict: Verdict, lasting: bool = True) -> None:
        """Unless it is `lasting`, the verdict holds only in this process."""
        self._known[binary] = verdict
        if lasting:
            about = {"binary_sha256": binary, "runtime": self._runtime, "check": _CHECK_VERSION}
            fields = about | verdict._asdict()
            write(self._writable(), "check", self._key(binary), fields, optional=True)

    def path(self, binary: str) -> Path:
        return _path(self._writable(), "check", self._key(binary))

    def _writable(self) -> Store:
        return self._default_store if self._store.write_error() else self._store

    def _key(self, binary: str) -> str:
        return key_of(binary=binary, runtime=self._runtime, check=_CHECK_VERSION)
