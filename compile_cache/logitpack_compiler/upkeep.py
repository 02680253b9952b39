"""Lists, verifies and prunes a store. Files that are not named as a store's are left alone."""

import contextlib
import os
import re
import shutil
import time
from pathlib import Path

from logitpack_compiler.store import (
    BINARY,
    LOG,
    MANIFEST,
    PARTIAL,
    RECORD,
    Manifest,
    Store,
    read_entry,
)

_ABANDONED_AFTER_SECONDS = 3600  # A younger partial file may still have its writer.


def binaries(store: Store) -> list[Path]:
    return _ours(store.binaries, BINARY)


def logs(store: Store) -> list[Path]:
    return _ours(store.logs, LOG)


def manifests(store: Store) -> dict[Path, Manifest]:
    """The manifests that can be read, by path."""
    paths = _ours(store.manifests, MANIFEST)
    return {path: manifest for path in paths if (manifest := Manifest.read(path))}


def binaries_of(manifest: Manifest, store: Store) -> set[Path]:
    return {store.binary_path(entry["binary"]) for entry in manifest.graphs.values()}


def faults(store: Store) -> dict[Path, str]:
    """Each file that is damaged, and each manifest that lists a binary which is not sound."""
    readable = manifests(store)
    sound = {path for path in binaries(store) if read_entry(path) is not None}
    entries = {*binaries(store), *_ours(store.manifests, MANIFEST)}
    found = dict.fromkeys(sorted(entries - {*sound, *readable}), "damaged or unreadable")
    for path, manifest in readable.items():
        if lost := _graphs_without(sound, manifest, store):
            found[path] = f"no sound binary for {', '.join(lost)}"
    return found


def prune(store: Store, unused_for_seconds: float | None = None) -> tuple[int, int]:
    """Removes damaged and long-unused entries. Returns their number and their size in bytes."""
    sizes = [_remove(path) for path in _ours(store.failures, "")]
    for folder in (store.binaries, store.logs, store.manifests, store.records):
        partials = _ours(folder, rf"\.[0-9a-f]{{32}}{PARTIAL}")
        sizes += [_remove(path) for path in partials if _age(path) >= _ABANDONED_AFTER_SECONDS]
    for path in binaries(store) + _ours(store.manifests, MANIFEST) + _ours(store.records, RECORD):
        is_stale = unused_for_seconds is not None and _age(path) >= unused_for_seconds
        if is_stale or _is_damaged(path):
            sizes.append(_remove(path))
    for path in logs(store):  # A log lasts as long as its binary, however seldom it is read.
        if not store.binary_path(path.stem).exists() or _is_damaged(path):
            sizes.append(_remove(path))
    for path in manifests(store):
        with store.locked(path.stem):
            manifest = Manifest.read(path)
            if manifest and (lost := _graphs_without(set(binaries(store)), manifest, store)):
                for name in lost:
                    del manifest.graphs[name]
                if manifest.graphs:
                    manifest.overwrite(store)
                else:
                    sizes.append(_remove(path))
    return len(sizes), sum(sizes)


def size_of(path: Path) -> int:
    """In bytes. It is 0 for a file that another process has just removed."""
    with contextlib.suppress(FileNotFoundError):
        return sum(map(size_of, path.iterdir())) if path.is_dir() else path.stat().st_size
    return 0


def _ours(folder: Path, suffix: str) -> list[Path]:
    paths = folder.iterdir() if folder.is_dir() else ()
    return sorted(path for path in paths if re.fullmatch(f"[0-9a-f]{{64}}{suffix}", path.name))


def _graphs_without(present: set[Path], manifest: Manifest, store: Store) -> list[str]:
    paths = {name: store.binary_path(each["binary"]) for name, each in manifest.graphs.items()}
    return [name for name, path in paths.items() if path not in present]


def _is_damaged(path: Path) -> bool:
    """Another user's private entry is unreadable, not damaged."""
    return os.access(path, os.R_OK) and read_entry(path) is None


def _age(path: Path) -> float:
    with contextlib.suppress(FileNotFoundError):
        return max(0, time.time() - path.stat().st_mtime)
    return 0


def _remove(path: Path) -> int:
    size = size_of(path)
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
    return size
