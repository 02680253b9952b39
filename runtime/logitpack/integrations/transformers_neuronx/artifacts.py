"""The folder that `save` writes, in format 1: a compile cache of one model, and a record of it.

| Path | Holds |
|---|---|
| `v1/` | An ordinary compile cache: the manifests, binaries, their logs and any tuned settings |
| `logitpack.json` | The record. On the `torch` back end it is all that is written. |

| Field of the record | Holds |
|---|---|
| `format` | 1 |
| `backend`, `dtype`, `tp_degree`, `max_length`, `layers_per_graph` | The model's settings |
| `buckets` | A list of `[tokens, cache rows]` |
| `quantization` | `int8`, `int4` or null. Where it is missing, it is null. |
| `target` | The chip for `neuron`, and else the back end. Where it is missing, the chip is inf2. |
| `identity` | A digest of the `identity` of the manifest that describes the saved model |

`load` compares that manifest's architecture with the model's, field by field. It skips a field that
only one of them has, unless the model has a whole new part, such as experts. The comparison only
decides whether to refuse the folder. Binaries are always chosen by their HLO, so a folder that is
accepted wrongly costs a compile, but cannot give a wrong result.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from logitpack.arrays import dtype_name
from logitpack.backends import tuning
from logitpack.backends.choice import cache_target, compiler_for
from logitpack.backends.compiled.binaries import Binaries, all_graphs
from logitpack.backends.config import EngineConfig
from logitpack.backends.devices.neuron import visible_cores
from logitpack.errors import Error, InputError
from logitpack.integrations.transformers_arguments import lacking
from logitpack.options import Name
from logitpack_compiler import upkeep
from logitpack_compiler.cache import CompileCache
from logitpack_compiler.errors import CompileError
from logitpack_compiler.store import Identity, Manifest, Store, difference, key_of

_FORMAT = 1
_RECORD = "logitpack.json"
# A later release may have other defaults for these, so where they are not given the folder decides.
_DEFAULTED = ("tp_degree", "buckets", "layers_per_graph")
_REMEDY = "call to_neuron without load, then save"


def build(engine_config: EngineConfig, cache_dir: Name | None, must_store: bool = False) -> None:
    """Put all the model's graphs in a cache. It takes no device and no weights."""
    if not engine_config.capabilities.compiles:
        return
    if engine_config.capabilities.binary == "trace":
        raise lacking(f"save or cpu_compile on {engine_config.backend}", "pass cache_dir= instead")
    with _as_our_errors():
        compiler = compiler_for(engine_config.backend, engine_config.chip)
        cache = CompileCache(compiler, cache_dir, engine_config.identity, must_store=must_store)
        Binaries(engine_config, cache).prepare(all_graphs(engine_config, generate=True))


def save(engine_config: EngineConfig, cache_dir: Name | None, directory: Name) -> None:
    folder = Path(directory).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        build(engine_config, cache_dir)
        source = Store(cache_dir)
        wanted = (engine_config.identity, _target(engine_config))
        own = [each for each in Manifest.read_all(source) if (each.identity, each.target) == wanted]
        with _as_our_errors():
            _copy(own, source, Store(folder, strict=True))
            if engine_config.tuning != tuning.Tuning():
                tuning.store(engine_config.tuning, engine_config.tuning_key, folder)
        build(engine_config, folder, must_store=True)  # The cache may have failed to keep some.
        (folder / _RECORD).write_text(json.dumps(_record(engine_config), indent=2) + "\n")
    except OSError as error:
        raise InputError(f"cannot save to {folder} ({error.strerror}); name a folder") from error


def options_for(
    directory: Name, options: dict[str, Any], plan: Callable[[dict[str, Any]], EngineConfig]
) -> dict[str, Any]:
    """The options to add so that a model uses the folder, whichever release saved it.

    Refuses a folder that was saved for another model, or with other settings than `options`.
    """
    saved, engine_config = _read_record(directory), plan(options)
    if not engine_config.capabilities.compiles:
        return {}

    def require(key: str, stored: Any, wanted: Any) -> None:
        if stored != wanted:
            cause = f"with {key} {saved.get(key)}, not {wanted}"
            raise InputError(f"{directory} was saved {cause}; match that, or {_REMEDY}")

    # Older records name no target, since the neuron back end had only one.
    saved.setdefault("target", "inf2" if saved.get("backend") == "neuron" else saved.get("backend"))
    for key in ("backend", "target", "dtype", "max_length", "quantization"):
        require(key, saved.get(key), _record(engine_config)[key])
    _check_model(engine_config, directory, saved.get("identity"))
    # The saved settings are planned again, as this release may round or complete them differently.
    settings = {key: saved.get(key) for key in _DEFAULTED}
    adopted = {key: settings[key] for key in settings if options.get(key) in (None, "auto")}
    engine_config = plan(options | adopted)
    stored, wanted = _record(plan(options | settings)), _record(engine_config)
    for key in _DEFAULTED:
        require(key, stored[key], wanted[key])
    degree = engine_config.layout.tp_degree
    if engine_config.capabilities.on_neuron_cores and 0 < (cores := visible_cores()) < degree:
        raise InputError(
            f"{directory} was saved with tp_degree {degree}, and this process can see {cores} "
            "NeuronCores; use a larger instance, or save it again with a smaller tp_degree"
        )
    return adopted | {"cache_dir": _cache_for(engine_config, directory, options.get("cache_dir"))}


def _read_record(directory: Name) -> dict[str, Any]:
    path = Path(directory).expanduser() / _RECORD
    try:
        saved: dict[str, Any] = json.loads(path.read_bytes())
        version = saved["format"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{directory} has no usable {_RECORD}, so logitpack did not save it, and binaries of "
            f"transformers-neuronx cannot be used; {_REMEDY}"
        ) from None
    if version != _FORMAT:
        raise InputError(
            f"{path} has format {version!r}, and this release reads {_FORMAT}; {_REMEDY}"
        )
    return saved


def _check_model(engine_config: EngineConfig, directory: Name, digest: Any) -> None:
    """The model is described in the folder's manifests, and the record's digest says in which.

    If that manifest is lost, any other will do. With none left the binaries are still safe to
    use, because they are found by their HLO.
    """
    store, current = Store(Path(directory)), engine_config.identity
    if digest == key_of(identity=current):
        return
    if not upkeep.binaries(store):
        raise InputError(
            f"{directory} was saved for another model or release of logitpack, and its compiled "
            f"graphs are missing; copy the whole folder, or {_REMEDY}"
        )
    texts = [manifest.identity for manifest in Manifest.read_all(store)]
    texts = [text for text in texts if key_of(identity=text) == digest] or texts
    ours, *stored = (
        each.model["architecture"] for each in map(Identity.parse, [current, *texts]) if each
    )
    differences = [difference(theirs, ours) for theirs in stored]
    if differences and all(differences):
        raise InputError(
            f"{directory} was saved for another model, with {differences[0]}; "
            f"load that model, or {_REMEDY}"
        )


def _cache_for(engine_config: EngineConfig, directory: Name, cache_dir: Name | None) -> Name | None:
    """The folder itself, unless graphs may have to be rebuilt and it could not keep them.

    In that case its contents are copied to the ordinary cache, so that they are rebuilt only once.
    """
    folder, cache = Store(Path(directory)), Store(cache_dir)
    manifests = list(Manifest.read_all(folder))
    is_current = engine_config.identity in {manifest.identity for manifest in manifests}
    if is_current or folder.write_error() is None or cache.write_error() is not None:
        return folder.root
    _copy(manifests, folder, cache)
    return cache_dir


def _target(engine_config: EngineConfig) -> str:
    if engine_config.capabilities.binary != "neff":
        return engine_config.backend
    with _as_our_errors():
        return cache_target(engine_config.chip)


def _record(engine_config: EngineConfig) -> dict[str, Any]:
    layout = engine_config.layout
    return {
        "format": _FORMAT,
        "backend": engine_config.backend,
        "target": _target(engine_config),
        "dtype": dtype_name(layout.dtype),
        "quantization": layout.quantization,
        "tp_degree": layout.tp_degree,
        "max_length": layout.max_length,
        "buckets": [list(bucket) for bucket in layout.buckets],
        "layers_per_graph": layout.layers_per_graph,
        "identity": key_of(identity=engine_config.identity),
    }


def _copy(manifests: list[Manifest], source: Store, destination: Store) -> None:
    for manifest in manifests:
        for key in {record["binary"] for record in manifest.graphs.values()}:
            if destination.get(key) is None and (code := source.get(key)) is not None:
                destination.put(key, code)
                destination.put_log(key, source.get_log(key))
        manifest.save(destination)


@contextmanager
def _as_our_errors() -> Iterator[None]:
    try:
        yield
    except CompileError as error:
        raise Error(str(error)) from error
