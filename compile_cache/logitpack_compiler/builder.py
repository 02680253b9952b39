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
from typing import Literal, NamedTuple

from logitpack_compiler.errors import CompileError, CompilerFailed
from logitpack_compiler.graph import Graph, Port, Program
from logitpack_compiler.lowering import lower
from logitpack_compiler.manifest import Binding, Manifest, Record
from logitpack_compiler.neuronx_cc import NeuronxCc, parallel_jobs
from logitpack_compiler.records import BuildHistory
from logitpack_compiler.store import Store, key_of

Target = Literal["inf2", "xla"]

_log = logging.getLogger("logitpack.compiler")
_SECONDS_BETWEEN_NOTES = 60


def compiling_is_forbidden() -> bool:
    return os.environ.get("LOGITPACK_NO_COMPILE", "") not in ("", "0")


class _Job(NamedTuple):
    """What the compiler is given. Graphs with equal jobs share a binary."""

    hlo: bytes
    flags: tuple[str, ...]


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
        self.history = BuildHistory(self.store, self._wanted)
        self._counting = threading.Lock()
        self._failures: dict[_Job, CompilerFailed] = {}  # so that no crash is waited for twice
        self._warning = compiler.warning if compiler else None

    def build(self, graphs: Sequence[Graph]) -> list[Program]:
        programs = self._from_manifests(graphs)
        missing = [graph for graph in graphs if graph.name not in programs]
        versions = self._usable_versions() if missing else []
        if missing and not versions:  # No binary can be found or built, so do not lower the graphs.
            raise self._refusal(missing[0].name)

        by_job: dict[_Job, list[tuple[Graph, Program]]] = {}
        for graph in missing:
            lowered = lower(graph)
            flags = self._compiler.flags_with(graph.flags) if self._compiler else []
            by_job.setdefault(_Job(lowered.code, tuple(flags)), []).append((graph, lowered))

        def finish(job: _Job, code: bytes, version: str | None, reused: bool = False) -> None:
            key = self._binary_key(job, version)
            records = {each.name: _record(graph, each, key) for graph, each in by_job[job]}
            manifest = replace(self._wanted, graphs=records, compiler_version=version)
            manifest.save(self.store, optional=reused)
            programs.update({each.name: replace(each, code=code) for _, each in by_job[job]})
            self.compiler_version = version

        unbuilt: dict[_Job, tuple[str, ...]] = {}
        for job, sharers in by_job.items():
            for version in versions:
                if (code := self.store.get(self._binary_key(job, version))) is not None:
                    finish(job, code, version, reused=True)
                    break
            else:
                unbuilt[job] = tuple(graph.name for graph, _ in sharers)
        if unbuilt:
            reused = len({program.code for program in programs.values()})
            note = self._wanted.upgrade_note(self.store, reused, len(unbuilt))
            if self._lacks_compiler or compiling_is_forbidden():
                raise self._refusal(next(iter(unbuilt.values()))[0], note)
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

    def _compile_all(
        self, unbuilt: dict[_Job, tuple[str, ...]], finish: Callable[[_Job, bytes], None]
    ) -> None:
        """`unbuilt` names the graphs of each job. `finish` gets each binary once it exists."""
        self.store.check_writable()
        if self._warning:
            _log.warning("%s", self._warning)
            self._warning = None
        at_once = min(len(unbuilt), parallel_jobs()) if self._compiler else 1
        if self._failures.keys().isdisjoint(unbuilt):
            self._run_jobs(unbuilt, finish, at_once)
            failed = [job for job in unbuilt if job in self._failures]
            if at_once > 1 and failed and all(self._failures[job].killed for job in failed):
                _log.warning("neuronx-cc ran out of host memory; trying again, one at a time")
                for job in failed:
                    del self._failures[job]
                self._run_jobs(unbuilt, finish, 1)
        for job, graphs in unbuilt.items():
            if failure := self._failures.get(job):
                raise CompilerFailed(f"cannot compile {graphs[0]}: {failure}", graphs)

    def _run_jobs(
        self,
        unbuilt: dict[_Job, tuple[str, ...]],
        finish: Callable[[_Job, bytes], None],
        at_once: int,
    ) -> None:
        if self._compiler:
            note = "compiling %d graphs with neuronx-cc, %d at a time; each can take minutes"
            _log.warning(note, len(unbuilt), at_once)
        interrupted, has_failed = threading.Event(), threading.Event()

        def work(job: _Job) -> None:
            if has_failed.is_set():  # Running compiles finish and are kept, but no more begin.
                return
            try:
                finish(job, self._compile(job, _Waiting(unbuilt[job][0], interrupted)))
            except CompileError as error:
                has_failed.set()
                if not isinstance(error, CompilerFailed):
                    raise
                self._failures[job] = error

        pool = ThreadPoolExecutor(at_once, "logitpack-compile")
        try:
            futures = {pool.submit(work, job): graphs[0] for job, graphs in unbuilt.items()}
            for done, future in enumerate(as_completed(futures), start=1):
                future.result()
                if self._compiler and not has_failed.is_set():
                    _log.info("compiled %s (%d of %d)", futures[future], done, len(futures))
        finally:
            interrupted.set()
            pool.shutdown(cancel_futures=True)

    def _compile(self, job: _Job, waiting: "_Waiting") -> bytes:
        key = self._binary_key(job, self._wanted.compiler_version)
        with self.store.locked(key, waiting):
            code = self.store.get(key)  # Another process may have made it while we waited.
            if code is None:
                code, evidence = job.hlo, self.store.failures / key
                if self._compiler:
                    code = self._compiler.compile(code, list(job.flags), evidence, waiting)
                self.store.put(key, code)
                with self._counting:
                    self.compilations += 1
        return code

    def _binary_key(self, job: _Job, version: str | None) -> str:
        """Every release must compute the same key, or it would not find the others' binaries."""
        target = self._wanted.target
        return key_of(hlo=job.hlo, target=target, flags=job.flags, compiler_version=version)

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
