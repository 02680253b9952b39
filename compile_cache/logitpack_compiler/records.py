"""Small facts that a compile cache keeps beside its binaries."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from logitpack_compiler.manifest import Manifest
from logitpack_compiler.store import RECORD, Store, key_of, read_entry

VERSION = 1  # of a record's payload. A record of any other version counts as absent.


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


class PassedChecks:
    """The binaries that have agreed with the CPU under one version of the device's runtime.

    If the cache is read-only, passes are recorded in the user's default cache instead.
    """

    def __init__(self, store: Store, runtime: str, afresh: bool = False) -> None:
        """With `afresh`, the passes that were recorded earlier do not count."""
        self._stores, self._runtime = (store, Store()), runtime
        self._searched = () if afresh else self._stores
        self._known: set[str] = set()

    def __contains__(self, binary: str) -> bool:
        """`binary` is the SHA-256 of the binary's bytes."""
        if binary not in self._known and any(
            read(store, "check", self._key(binary)) for store in self._searched
        ):
            self._known.add(binary)
        return binary in self._known

    def add(self, binary: str, lasting: bool = True) -> None:
        """Unless it is `lasting`, the pass holds only in this process."""
        self._known.add(binary)
        if lasting:
            own, default = self._stores
            fields = {"binary_sha256": binary, "runtime": self._runtime}
            store = default if own.write_error() else own
            write(store, "check", self._key(binary), fields, optional=True)

    def _key(self, binary: str) -> str:
        return key_of(binary=binary, runtime=self._runtime)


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
