"""Small facts that a compile cache keeps beside its binaries."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from logitpack_compiler.store import RECORD, Manifest, Store, key_of, read_entry

VERSION = 1  # of a record's payload. A record of any other version counts as absent.
# It rises when the limits of the check against the CPU change. The records of an earlier check
# stay, for the release that wrote them, but do not count.
CHECK_VERSION = 2


def read(store: Store, kind: str, key: str) -> dict[str, Any] | None:
    path = _path(store, kind, key)
    if (payload := read_entry(path)) is None:
        return None
    record: dict[str, Any] = json.loads(payload)
    store.mark_used(path)
    return record if record.get("version") == VERSION else None


def write(
    store: Store, kind: str, key: str, fields: dict[str, Any], optional: bool = False
) -> None:
    payload = json.dumps({"version": VERSION, "kind": kind, **fields}).encode()
    store.write_entry(_path(store, kind, key), payload, optional)


def _path(store: Store, kind: str, key: str) -> Path:
    return store.records / f"{key_of(kind=kind, key=key, version=VERSION)}{RECORD}"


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
        self._stores, self._runtime, self._afresh = (store, Store()), runtime, afresh
        self._known: dict[str, Verdict] = {}

    def read(self, binary: str) -> Verdict:
        """A fault outweighs any pass. Other processes may have added to the verdict."""
        verdicts = [self._known.get(binary, Verdict())]
        for store in self._stores:
            record = read(store, "check", self._key(binary))
            if record and (record["fault"] or not self._afresh):
                verdicts.append(Verdict._make(record[name] for name in Verdict._fields))
        return max(verdicts, key=lambda each: (bool(each.fault), each.probed, each.replays))

    def write(self, binary: str, verdict: Verdict, lasting: bool = True) -> None:
        """Unless it is `lasting`, the verdict holds only in this process."""
        self._known[binary] = verdict
        if lasting:
            about = {"binary_sha256": binary, "runtime": self._runtime, "check": CHECK_VERSION}
            fields = about | verdict._asdict()
            write(self._writable(), "check", self._key(binary), fields, optional=True)

    def path(self, binary: str) -> Path:
        return _path(self._writable(), "check", self._key(binary))

    def _writable(self) -> Store:
        own, default = self._stores
        return default if own.write_error() else own

    def _key(self, binary: str) -> str:
        return key_of(binary=binary, runtime=self._runtime, check=CHECK_VERSION)


class BuildHistory:
    """The build that worked for each graph whose usual build did not, kept in the manifest.

    A new compiler or new flags get a new manifest, so they try the usual build again.
    """

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self._manifest = store, manifest

    def read(self) -> dict[str, str]:
        """With no compiler installed, this is the history of whichever built the cache."""
        wanted, builds = self._manifest, dict[str, str]()
        for manifest in wanted.variants(self.store):
            same_compiler = wanted.compiler_version in (None, manifest.compiler_version)
            if same_compiler and manifest.flags == wanted.flags:
                builds |= manifest.builds
        return builds

    def add(self, builds: dict[str, str]) -> None:
        # With no compiler installed, a neuron manifest has flags but no version to file this under.
        if builds and (self._manifest.compiler_version or not self._manifest.flags):
            replace(self._manifest, builds=builds).save(self.store, optional=True)
