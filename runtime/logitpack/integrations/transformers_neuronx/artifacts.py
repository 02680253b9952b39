"""The folder that `save` writes: a compile cache of one model, and a record of what it is for."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from logitpack.backends.blueprint import Blueprint
from logitpack.errors import Error, InputError
from logitpack.integrations._adapting import lacking
from logitpack.loading import Name
from logitpack_compiler.builder import Builder, Target
from logitpack_compiler.errors import CompileError
from logitpack_compiler.manifest import Manifest
from logitpack_compiler.store import MANIFEST, Store, key_of

FORMAT = 1
RECORD = "logitpack.json"
_TARGETS: dict[str, Target] = {"neuron": "inf2", "xla": "xla"}


def build(blueprint: Blueprint, cache_dir: Name | None, must_store: bool = False) -> None:
    """Put all the model's graphs in a cache. It takes no device and no weights."""
    if blueprint.backend == "torch":
        return
    if blueprint.backend not in _TARGETS:
        raise lacking(f"save or cpu_compile on {blueprint.backend}", "pass cache_dir= instead")
    with _as_our_errors():
        target, identity = _TARGETS[blueprint.backend], blueprint.identity
        Builder(target, cache_dir, identity, must_store=must_store).build(blueprint.graphs(True))


def save(blueprint: Blueprint, cache_dir: Name | None, directory: Name) -> None:
    folder = Path(directory).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        build(blueprint, cache_dir)
        _copy(blueprint, Store(cache_dir), Store(folder, strict=True))
        build(blueprint, folder, must_store=True)  # in case the cache could not keep some
        (folder / RECORD).write_text(json.dumps(_record(blueprint), indent=2) + "\n")
    except OSError as error:
        raise InputError(f"cannot save to {folder} ({error.strerror}); name a folder") from error


def check(blueprint: Blueprint, directory: Name) -> None:
    """Refuse a folder that would not spare this model its compiling."""
    path, remedy = Path(directory).expanduser() / RECORD, "call to_neuron without load, then save"
    try:
        saved = json.loads(path.read_bytes())
        version = saved["format"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{directory} has no usable {RECORD}, so logitpack did not save it, and binaries of "
            f"transformers-neuronx cannot be used; {remedy}"
        ) from None
    if version != FORMAT:
        raise InputError(
            f"{path} has format {version!r}, and this release reads {FORMAT}; {remedy}"
        )
    if blueprint.backend == "torch":  # which compiles nothing
        return
    for key, wanted in _record(blueprint).items():
        if saved.get(key) != wanted:
            cause = f"with {key} {saved.get(key)}, not {wanted}"
            cause = "for another model or release of logitpack" if key == "identity" else cause
            raise InputError(f"{directory} was saved {cause}; match that, or {remedy}")


def _record(blueprint: Blueprint) -> dict[str, Any]:
    layout = blueprint.layout
    return {
        "format": FORMAT,
        "backend": blueprint.backend,
        "dtype": str(layout.dtype).removeprefix("torch."),
        "tp_degree": layout.tp_degree,
        "max_length": layout.max_length,
        "buckets": [list(bucket) for bucket in layout.buckets],
        "layers_per_graph": layout.layers_per_graph,
        "identity": key_of(identity=blueprint.identity),
    }


def _copy(blueprint: Blueprint, source: Store, destination: Store) -> None:
    wanted = blueprint.identity, _TARGETS.get(blueprint.backend)
    with _as_our_errors():
        for manifest in map(Manifest.read, source.manifests.glob(f"*{MANIFEST}")):
            if manifest and (manifest.identity, manifest.target) == wanted:
                for key in {record["binary"] for record in manifest.graphs.values()}:
                    if (code := source.get(key)) is not None:
                        destination.put(key, code)
                manifest.save(destination)


@contextmanager
def _as_our_errors() -> Iterator[None]:
    try:
        yield
    except CompileError as error:
        raise Error(str(error)) from error
