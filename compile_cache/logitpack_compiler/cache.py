"""Turns graphs into programs, compiling only what the cache lacks.

A graph is looked up by name in the model's manifest. Failing that, it is lowered and looked up by
its content, which also finds what another release compiled. Only then is the compiler run.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import cache

from logitpack_compiler.compiler import Compiler, Job
from logitpack_compiler.errors import CompileError, CompilerFailed
from logitpack_compiler.graph import Graph, Port, Program
from logitpack_compiler.neuronx_cc import Report, report_of
from logitpack_compiler.records import BuildHistory
from logitpack_compiler.store import Binding, Manifest, Record, Store, key_of

_log = logging.getLogger("logitpack.compiler")
_SECONDS_BETWEEN_NOTES = 60


class CompileCache:
    """Gives the programs of one model's graphs, and compiles each binary at most once.

    `identity` must change whenever a graph of the same name and ports would compute something
    else: a warm start trusts it, and exports nothing.
    """

    def __init__(
        self,
        compiler: Compiler,
        cache_dir: str | os.PathLike[str] | None,
        identity: str,
        label: str = "",
        must_store: bool = False,
    ) -> None:
        self.store = Store(cache_dir, strict=must_store)
        self.compilations = 0
        self._compiler = compiler
        self._wanted = Manifest(
            identity, compiler.target, compiler.lowering, compiler.flags, compiler.version, label
        )
        self.history = BuildHistory(self.store, self._wanted)
        self._counting = threading.Lock()
        self._failures: dict[str, CompilerFailed] = {}  # by key, so that no crash is repeated
        self._has_warned = False

    def programs(self, graphs: Sequence[Graph]) -> list[Program]:
        """One for each graph. Raises `CompilerFailed` if another build of a graph might work."""
        found = {
            graph.name: Program(graph.name, b"", graph.arguments, graph.outputs, False, graph)
            for graph in graphs
            if self._compiler.leaves_on_host(graph)
        }
        found |= self._from_manifests([graph for graph in graphs if graph.name not in found])
        if missing := [graph for graph in graphs if graph.name not in found]:
            unbuilt = self._find_by_content(missing, found)
            if unbuilt:
                self._check_may_compile(unbuilt, found)
                self._compile_all(unbuilt, found)
        return [found[graph.name] for graph in graphs]

    def report(self, program: Program) -> Report | None:
        """What the compiler said of the program's binary, if the cache has its log."""
        return report_of(self.store.get_log(program.key))

    def _warn_of(self, version: str | None) -> None:
        """Called with the compiler version of every binary that is about to be used or built."""
        if not self._has_warned and (warning := self._compiler.warning_for(version)):
            self._has_warned = True
            _log.warning("%s", warning)

    def _from_manifests(self, graphs: Sequence[Graph]) -> dict[str, Program]:
        wanted, programs, fetch = self._wanted, dict[str, Program](), cache(self.store.get)
        for manifest in sorted(wanted.variants(self.store), key=_version_numbers, reverse=True):
            version = manifest.compiler_version
            if manifest.flags != wanted.flags or wanted.compiler_version not in (None, version):
                continue
            path = manifest.path(self.store)
            for graph in graphs:
                record = None if graph.name in programs else manifest.graphs.get(graph.name)
                if not record or record["signature"] != self._compiler.signature(graph, path.stem):
                    continue
                if (code := fetch(record["binary"])) is not None:
                    programs[graph.name] = _program(graph, record, code)
                    self._warn_of(version)
            self.store.mark_used(path)
        return programs

    def _find_by_content(
        self, graphs: Sequence[Graph], found: dict[str, Program]
    ) -> dict[str, list[Job]]:
        """Adds what is stored to `found`, and returns the other jobs by their binaries' keys."""
        versions = self._usable_versions()
        if not versions:  # No binary can be found or built, so do not lower the graphs.
            raise self._refusal(graphs[0].name)
        by_key: dict[str, list[Job]] = {}
        for job in map(self._compiler.job, graphs):
            by_key.setdefault(self._key(job, self._wanted.compiler_version), []).append(job)

        unbuilt = {}
        for key, jobs in by_key.items():
            for version in versions:
                if (code := self.store.get(self._key(jobs[0], version))) is not None:
                    found |= self._list_in_manifest(jobs, code, version, optional=True)
                    self._warn_of(version)
                    break
            else:
                unbuilt[key] = jobs
        return unbuilt

    def _usable_versions(self) -> list[str | None]:
        """The compiler versions whose binaries may be looked up by content.

        With no compiler installed, these are the versions that other releases and models used
        here, newest first. This model's own manifests have been searched already.
        """
        wanted = self._wanted
        if not self._compiler.absence:
            return [wanted.compiler_version]
        versions = (
            each.compiler_version
            for each in sorted(Manifest.read_all(self.store), key=_version_numbers, reverse=True)
            if (each.target, each.flags) == (wanted.target, wanted.flags)
            and (each.identity, each.lowering) != (wanted.identity, wanted.lowering)
        )
        return list(dict.fromkeys(versions))

    def _key(self, job: Job, version: str | None) -> str:
        if job.content is None:
            return self._signature(job.graph, version)
        return key_of(**job.content, compiler_version=version)

    def _signature(self, graph: Graph, version: str | None) -> str:
        manifest = replace(self._wanted, compiler_version=version)
        return self._compiler.signature(graph, manifest.path(self.store).stem)

    def _list_in_manifest(
        self, jobs: Sequence[Job], code: bytes, version: str | None, optional: bool = False
    ) -> dict[str, Program]:
        """Records that `jobs` share this binary, and returns their programs."""
        key = self._key(jobs[0], version)
        records = {
            job.graph.name: _record(job, key, self._signature(job.graph, version)) for job in jobs
        }
        replace(self._wanted, graphs=records, compiler_version=version).save(self.store, optional)
        return {job.graph.name: _program(job.graph, records[job.graph.name], code) for job in jobs}

    def _check_may_compile(self, unbuilt: dict[str, list[Job]], found: dict[str, Program]) -> None:
        reused = len({program.code for program in found.values() if program.code})
        note = self._wanted.upgrade_note(self.store, reused, len(unbuilt))
        if self._compiler.absence or os.environ.get("LOGITPACK_NO_COMPILE", "") not in ("", "0"):
            raise self._refusal(next(iter(unbuilt.values()))[0].graph.name, note)
        if note:
            _log.warning("%s; nothing is deleted", note)
        self.store.check_writable()
        self._warn_of(self._compiler.version)

    def _compile_all(self, unbuilt: dict[str, list[Job]], found: dict[str, Program]) -> None:
        at_once = min(len(unbuilt), self._compiler.jobs_at_once())
        if self._failures.keys().isdisjoint(unbuilt):
            self._run_jobs(unbuilt, found, at_once)
            failed = [key for key in unbuilt if key in self._failures]
            if at_once > 1 and failed and all(self._failures[key].killed for key in failed):
                _log.warning("neuronx-cc ran out of host memory; trying again, one at a time")
                for key in failed:
                    del self._failures[key]
                self._run_jobs(unbuilt, found, 1)
        for key, jobs in unbuilt.items():
            if failure := self._failures.get(key):
                graphs = tuple(job.graph.name for job in jobs)
                message = f"cannot compile {graphs[0]}: {failure}"
                raise CompilerFailed(message, graphs, failure.killed, failure.log)

    def _run_jobs(
        self, unbuilt: dict[str, list[Job]], found: dict[str, Program], at_once: int
    ) -> None:
        if self._compiler.name:
            note = "compiling %d graphs with %s, %d at a time; each can take minutes"
            _log.warning(note, len(unbuilt), self._compiler.name, at_once)
        interrupted, has_failed = threading.Event(), threading.Event()

        def work(key: str) -> str:
            jobs = unbuilt[key]
            if not has_failed.is_set():  # Running compiles finish and are kept, but no more begin.
                try:
                    code = self._compile(key, jobs[0], _Waiting(jobs[0].graph.name, interrupted))
                    found.update(self._list_in_manifest(jobs, code, self._compiler.version))
                except CompileError as error:
                    has_failed.set()
                    if not isinstance(error, CompilerFailed):
                        raise
                    self._failures[key] = error
            return jobs[0].graph.name

        pool = ThreadPoolExecutor(at_once, "logitpack-compile")
        try:
            # A lone job runs in this thread, since only here can Ctrl-C stop a trace.
            finished: Iterator[str] = map(work, unbuilt)
            if at_once > 1:
                futures = [pool.submit(work, key) for key in unbuilt]
                finished = (future.result() for future in as_completed(futures))
            for done, graph in enumerate(finished, start=1):
                if self._compiler.name and not has_failed.is_set():
                    report = self.report(found[graph])
                    figures = f": {report}" if report else ""
                    _log.info("compiled %s (%d of %d)%s", graph, done, len(unbuilt), figures)
        finally:
            interrupted.set()
            pool.shutdown(cancel_futures=True)

    def _compile(self, key: str, job: Job, waiting: "_Waiting") -> bytes:
        with self.store.locked(key, waiting):
            code = self.store.get(key)  # Another process may have made it while we waited.
            if code is None:
                code, log = self._compiler.compile(job, self.store.failures / key, waiting)
                self.store.put(key, code)
                self.store.put_log(key, log)
                with self._counting:
                    self.compilations += 1
        return code

    def _refusal(self, graph: str, note: str | None = None) -> CompileError:
        obstacle = self._compiler.absence or "LOGITPACK_NO_COMPILE is set"
        builds = [each for each in self._wanted.variants(self.store) if graph in each.graphs]
        others = dict.fromkeys(
            f"by neuronx-cc {each.compiler_version} with {' '.join(each.flags)}"
            for each in [*builds, *self._wanted.from_other_releases(self.store)]
            if each.flags
        )
        hint = f" (it lists a build {', and one '.join(others)})" if others else ""
        hint += f" ({note})" if note else ""
        if places := self._wanted.placed_otherwise(self.store):
            hint += f" (it holds this model for {', and for '.join(places)})"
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


def _record(job: Job, binary: str, signature: str) -> Record:
    def binding(port: Port) -> Binding:
        dtype, is_weight = str(port.dtype).removeprefix("torch."), port in weights
        return Binding(name=port.name, shape=list(port.shape), dtype=dtype, is_weight=is_weight)

    graph, program = job.graph, job.program
    weights = set(graph.weights.values())
    return Record(
        binary=binary,
        signature=signature,
        inputs=[binding(port) for port in program.inputs],
        outputs=[binding(port) for port in program.outputs],
        replicas=graph.replicas,
        has_collectives=program.has_collectives,
    )


def _program(graph: Graph, record: Record, code: bytes) -> Program:
    ports = {port.name: port for port in graph.arguments}
    inputs = tuple(ports[binding["name"]] for binding in record["inputs"])
    if not record["outputs"]:  # Earlier releases listed no bindings for a trace.
        inputs = graph.arguments
    has_collectives, key = record["has_collectives"], record["binary"]
    return Program(graph.name, code, inputs, graph.outputs, has_collectives, graph, key)


def _version_numbers(manifest: Manifest) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", manifest.compiler_version or "")]
