"""Turns graphs into programs, compiling only what the cache lacks.

A graph is looked up by name in the model's manifest. Failing that, it is lowered and looked up by
its HLO, which also finds what another release compiled. Only then is the compiler run.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Literal

from logitpack_compiler.errors import CompileError
from logitpack_compiler.graph import Graph, Port, Program
from logitpack_compiler.lowering import lower
from logitpack_compiler.manifest import Binding, Manifest, Record
from logitpack_compiler.neuronx_cc import NeuronxCc, parallel_jobs
from logitpack_compiler.store import Store, key_of

Target = Literal["inf2", "xla"]

_log = logging.getLogger("logitpack.compiler")
_SECONDS_BETWEEN_NOTES = 60


def compiling_is_forbidden() -> bool:
    return os.environ.get("LOGITPACK_NO_COMPILE", "") not in ("", "0")


class Builder:
    """Builds the graphs of one model. The binary for `xla` is the HLO itself.

    `identity` must change whenever a graph of the same name and ports would compute something
    else: a warm start trusts it, and exports nothing.
    """

    def __init__(
        self,
        target: Target,
        cache_dir: str | os.PathLike[str] | None,
        identity: str,
        label: str = "",
        must_store: bool = False,
    ) -> None:
        self.store = Store(cache_dir, strict=must_store)
        self.compilations = 0
        self._compiler = compiler = NeuronxCc() if target == "inf2" else None
        flags, version = (compiler.flags, compiler.version) if compiler else ([], None)
        self._wanted = Manifest(identity, target, _lowering_digest(), flags, version, label)
        # With no compiler installed, this becomes the version that built what was found.
        self.compiler_version = version
        self._counting = threading.Lock()

    def build(self, graphs: Sequence[Graph]) -> list[Program]:
        programs = self._from_manifests(graphs)
        missing = [graph for graph in graphs if graph.name not in programs]
        versions = self._usable_versions() if missing else []
        if missing and not versions:  # Nothing could be found, so spare the time of lowering.
            raise self._refusal(missing[0].name)

        by_hlo: dict[bytes, list[tuple[Graph, Program]]] = {}
        for graph in missing:
            lowered = lower(graph)
            by_hlo.setdefault(lowered.code, []).append((graph, lowered))

        def finish(hlo: bytes, code: bytes, version: str | None, reused: bool = False) -> None:
            key = self._binary_key(hlo, version)
            records = {each.name: _record(graph, each, key) for graph, each in by_hlo[hlo]}
            manifest = replace(self._wanted, graphs=records, compiler_version=version)
            manifest.save(self.store, optional=reused)
            programs.update({each.name: replace(each, code=code) for _, each in by_hlo[hlo]})
            self.compiler_version = version

        unbuilt = []
        for hlo, [(_, lowered), *_] in by_hlo.items():
            for version in versions:
                if (code := self.store.get(self._binary_key(hlo, version))) is not None:
                    finish(hlo, code, version, reused=True)
                    break
            else:
                unbuilt.append(lowered)
        if unbuilt:
            reused = len({program.code for program in programs.values()})
            note = self._wanted.upgrade_note(self.store, reused, len(unbuilt))
            if self._lacks_compiler or compiling_is_forbidden():
                raise self._refusal(unbuilt[0].name, note)
            if note:
                _log.warning("%s; nothing is deleted", note)
            self._compile_all(unbuilt, partial(finish, version=self._wanted.compiler_version))
        return [programs[graph.name] for graph in graphs]

    @property
    def _lacks_compiler(self) -> bool:
        return self._compiler is not None and self._compiler.version is None

    def _usable_versions(self) -> list[str | None]:
        """The compiler versions whose binaries may be looked up by HLO.

        With no compiler installed, these are the versions that other releases and models used
        here, newest first. This model's own manifests have been searched already.
        """
        wanted = self._wanted
        if not self._lacks_compiler:
            return [wanted.compiler_version]
        versions = (
            each.compiler_version
            for each in sorted(Manifest.read_all(self.store), key=_version_numbers, reverse=True)
            if (each.target, each.flags) == (wanted.target, wanted.flags)
            and (each.identity, each.lowering) != (wanted.identity, wanted.lowering)
        )
        return list(dict.fromkeys(versions))

    def _from_manifests(self, graphs: Sequence[Graph]) -> dict[str, Program]:
        wanted, programs, fetch = self._wanted, dict[str, Program](), cache(self.store.get)
        for manifest in sorted(wanted.variants(self.store), key=_version_numbers, reverse=True):
            version = manifest.compiler_version
            if manifest.flags != wanted.flags or wanted.compiler_version not in (None, version):
                continue
            for graph in graphs:
                record = None if graph.name in programs else manifest.graphs.get(graph.name)
                if record is None or record["signature"] != _signature(graph):
                    continue
                if (code := fetch(record["binary"])) is not None:
                    programs[graph.name] = _program(graph, record, code)
                    self.compiler_version = version
            self.store.mark_used(manifest.path(self.store))
        return programs

    def _compile_all(self, unbuilt: list[Program], finish: Callable[[bytes, bytes], None]) -> None:
        """`finish` is called with the HLO and the binary of each, as soon as it is compiled."""
        self.store.check_writable()
        jobs = min(len(unbuilt), parallel_jobs()) if self._compiler else 1
        if self._compiler:
            note = "compiling %d graphs with neuronx-cc, %d at a time; each can take minutes"
            _log.warning(note, len(unbuilt), jobs)
        interrupted, failures = threading.Event(), list[CompileError]()

        def work(lowered: Program) -> None:
            if failures:  # Those already running finish and are kept, but no more begin.
                return
            try:
                finish(lowered.code, self._compile(lowered, _Waiting(lowered.name, interrupted)))
            except CompileError as error:
                failures.append(CompileError(f"cannot compile {lowered.name}: {error}"))

        pool = ThreadPoolExecutor(jobs, "logitpack-compile")
        try:
            futures = {pool.submit(work, lowered): lowered.name for lowered in unbuilt}
            for done, future in enumerate(as_completed(futures), start=1):
                future.result()
                if self._compiler and not failures:
                    _log.info("compiled %s (%d of %d)", futures[future], done, len(futures))
        finally:
            interrupted.set()
            pool.shutdown(cancel_futures=True)
        if failures:
            raise failures[0]

    def _compile(self, lowered: Program, waiting: "_Waiting") -> bytes:
        key = self._binary_key(lowered.code, self._wanted.compiler_version)
        with self.store.locked(key, waiting):
            code = self.store.get(key)  # another process may have made it while we waited
            if code is None:
                code = lowered.code
                if self._compiler:
                    code = self._compiler.compile(code, self.store.failures / key, waiting)
                self.store.put(key, code)
                with self._counting:
                    self.compilations += 1
        return code

    def _binary_key(self, hlo: bytes, version: str | None) -> str:
        """Every release must compute the same key, or it would not find the others' binaries."""
        wanted = self._wanted
        return key_of(hlo=hlo, target=wanted.target, flags=wanted.flags, compiler_version=version)

    def _refusal(self, graph: str, note: str | None = None) -> CompileError:
        obstacle = "LOGITPACK_NO_COMPILE is set"
        if self._compiler and self._lacks_compiler:
            obstacle = self._compiler.absence
        builds = [each for each in self._wanted.variants(self.store) if graph in each.graphs]
        others = dict.fromkeys(
            f"by neuronx-cc {each.compiler_version} with {' '.join(each.flags)}"
            for each in [*builds, *self._wanted.from_other_releases(self.store)]
            if each.flags
        )
        hint = f" (it lists a build {', and one '.join(others)})" if others else ""
        hint += f" ({note})" if note else ""
        place = f"the compile cache at {self.store.root}"
        return CompileError(f"{place} has no usable binary of {graph}{hint}, and {obstacle}")


class _Waiting:
    """Called now and then during a long wait, to report progress and to notice Ctrl-C."""

    def __init__(self, graph: str, interrupted: threading.Event) -> None:
        self._graph, self._interrupted = graph, interrupted
        self._started = self._last_note = time.monotonic()

    def __call__(self) -> None:
        if self._interrupted.is_set():
            raise CancelledError
        if (now := time.monotonic()) - self._last_note >= _SECONDS_BETWEEN_NOTES:
            self._last_note = now
            _log.info("still compiling %s after %.0f min", self._graph, (now - self._started) / 60)


def _record(graph: Graph, program: Program, binary: str) -> Record:
    def binding(port: Port) -> Binding:
        dtype, is_weight = str(port.dtype).removeprefix("torch."), port in weights
        return Binding(name=port.name, shape=list(port.shape), dtype=dtype, is_weight=is_weight)

    weights = set(graph.weights.values())
    return Record(
        binary=binary,
        signature=_signature(graph),
        inputs=[binding(port) for port in program.inputs],
        outputs=[binding(port) for port in program.outputs],
        replicas=graph.replicas,
        has_collectives=program.has_collectives,
    )


def _program(graph: Graph, record: Record, code: bytes) -> Program:
    ports = {port.name: port for port in (*graph.inputs, *graph.weights.values())}
    inputs = tuple(ports[binding["name"]] for binding in record["inputs"])
    return Program(graph.name, code, inputs, graph.outputs, record["has_collectives"])


def _signature(graph: Graph) -> str:
    return key_of(
        inputs=[repr(port) for port in graph.inputs],
        outputs=[repr(port) for port in graph.outputs],
        weights={name: repr(port) for name, port in graph.weights.items()},
        replicas=graph.replicas,
    )


def _version_numbers(manifest: Manifest) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", manifest.compiler_version or "")]


@cache
def _lowering_digest() -> str:
    package = Path(__file__).parent
    sources = [path for part in ("hlo", "lowering") for path in (package / part).glob("*.py")]
    return key_of(**{path.relative_to(package).as_posix(): path.read_bytes() for path in sources})
