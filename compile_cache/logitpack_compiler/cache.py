"""Turns graphs into programs, compiling only what the cache lacks.

A graph is first looked up by name in the model's manifest, which needs no export: that is a warm
start. Failing that, it is lowered and looked up by its HLO, which also finds what another release
compiled. Only then is the compiler run.
"""

import logging
import os
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import cache

from logitpack_compiler.compiler import Compiler, Job
from logitpack_compiler.errors import CompileError, CompilerFailed
from logitpack_compiler.graph import Graph, Port, Program
from logitpack_compiler.neuronx_cc import Report, report_of
from logitpack_compiler.store import (
    Binding,
    GraphEntry,
    Identity,
    Manifest,
    Store,
    difference,
    key_of,
)

_SECONDS_BETWEEN_NOTES = 60
_log = logging.getLogger("logitpack.compiler")

_Programs = dict[str, Program]  # The keys are the graphs' names.
_Jobs = dict[str, list[Job]]  # The jobs that share a binary are listed under its key.


class CompileCache:
    """Gives the programs of one model's graphs, and compiles each binary at most once.

    `identity` must change whenever a graph of the same name and ports would compute something
    else, because a warm start trusts it.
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
        self._manifest = Manifest(
            identity, compiler.target, compiler.lowering, compiler.flags, compiler.version, label
        )
        self.history = BuildHistory(self.store, self._manifest)
        self._count_lock = threading.Lock()
        self._failures: dict[str, CompilerFailed] = {}  # No key in here is compiled again.
        self._has_warned = False

    def programs(self, graphs: Sequence[Graph]) -> list[Program]:
        """One for each graph. Raises `CompilerFailed` if another build of a graph might work."""
        found = {
            graph.name: Program(graph.name, b"", graph.arguments, graph.outputs, graph=graph)
            for graph in graphs
            if self._compiler.leaves_on_host(graph)
        }
        self._find_by_name(graphs, found)
        if unbuilt := self._find_by_content(graphs, found):
            self._check_may_compile(unbuilt, found)
            self._compile_all(unbuilt, found)
        return [found[graph.name] for graph in graphs]

    def report(self, program: Program) -> Report | None:
        """What the compiler said of the program's binary, if the cache has its log."""
        return report_of(self.store.get_log(program.key))

    def _find_by_name(self, graphs: Sequence[Graph], found: _Programs) -> None:
        """Adds the graphs that this model's manifests list to `found`."""
        read_binary = cache(self.store.get)
        for manifest in self._manifest.usable(self.store):
            key = manifest.key
            for graph in graphs:
                if graph.name in found or not (entry := manifest.graphs.get(graph.name)):
                    continue
                is_unchanged = entry["signature"] == self._compiler.signature(graph, key)
                if is_unchanged and (code := read_binary(entry["binary"])) is not None:
                    found[graph.name] = _program(graph, entry, code)
                    self._warn_of(manifest.compiler_version)
            self.store.mark_used(self.store.manifest_path(key))

    def _find_by_content(self, graphs: Sequence[Graph], found: _Programs) -> _Jobs:
        """Lowers the graphs that `found` lacks, adds those that are stored, and gives the rest."""
        if not (missing := [graph for graph in graphs if graph.name not in found]):
            return {}
        if not (versions := self._usable_versions()):  # Nothing can be found or built.
            raise self._refusal(missing[0].name)
        by_key: _Jobs = {}
        for job in self._jobs(missing):
            by_key.setdefault(self._key(job, self._compiler.version), []).append(job)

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

    def _jobs(self, graphs: Sequence[Graph]) -> Iterator[Job]:
        exported: dict[Hashable, Job] = {}
        for graph in graphs:
            shapes = tuple((port.shape, port.dtype) for port in (*graph.arguments, *graph.outputs))
            if (key := (graph.kind or graph, graph.flags, shapes)) not in exported:
                exported[key] = self._compiler.job(graph)
            first, program, content = exported[key]
            ports = dict(zip(first.arguments, graph.arguments, strict=True))
            inputs = tuple(ports[port] for port in program.inputs)
            renamed = replace(program, name=graph.name, inputs=inputs, outputs=graph.outputs)
            yield Job(graph, renamed, content)

    def _usable_versions(self) -> list[str | None]:
        """The compiler versions whose binaries may be looked up by content.

        With no compiler installed, these are the versions that other releases and models used
        here, newest first. This model's own manifests have been searched already.
        """
        if not self._compiler.absence:
            return [self._compiler.version]
        ours = self._manifest
        versions = (
            each.compiler_version
            for each in Manifest.read_all(self.store)
            if (each.target, each.flags) == (ours.target, ours.flags)
            and (each.identity, each.lowering) != (ours.identity, ours.lowering)
        )
        return list(dict.fromkeys(versions))

    def _key(self, job: Job, version: str | None) -> str:
        """The key of the job's binary, if that version of the compiler builds it."""
        if job.content is None:
            manifest = replace(self._manifest, compiler_version=version)
            return self._compiler.signature(job.graph, manifest.key)
        return key_of(**job.content, compiler_version=version)

    def _list_in_manifest(
        self, jobs: Sequence[Job], code: bytes, version: str | None, optional: bool = False
    ) -> _Programs:
        """Records that `jobs` share this binary, and returns their programs."""
        key = self._key(jobs[0], version)
        manifest = replace(self._manifest, compiler_version=version, graphs={})
        programs = {}
        for job in jobs:
            entry = _entry(job, key, self._compiler.signature(job.graph, manifest.key))
            manifest.graphs[job.graph.name] = entry
            programs[job.graph.name] = _program(job.graph, entry, code)
        manifest.save(self.store, optional)
        return programs

    def _check_may_compile(self, unbuilt: _Jobs, found: _Programs) -> None:
        note = None
        if self._from_other_releases():
            reused = len({program.code for program in found.values() if program.code})
            note = (
                f"another release compiled this model in {self.store.root}: {reused} of the "
                f"binaries needed now can be reused, and {len(unbuilt)} must be rebuilt"
            )
        if self._compiler.absence or os.environ.get("LOGITPACK_NO_COMPILE", "") not in ("", "0"):
            first_jobs = next(iter(unbuilt.values()))
            raise self._refusal(first_jobs[0].graph.name, note)
        if note:
            _log.warning("%s; nothing is deleted", note)
        self.store.check_writable()
        self._warn_of(self._compiler.version)

    def _compile_all(self, unbuilt: _Jobs, found: _Programs) -> None:
        workers = min(len(unbuilt), self._compiler.jobs_at_once())
        if self._failures.keys().isdisjoint(unbuilt):
            self._run_jobs(unbuilt, found, workers)
            failed = self._failures.keys() & unbuilt
            if workers > 1 and failed and all(self._failures[key].killed for key in failed):
                _log.warning("neuronx-cc ran out of host memory; trying again, one at a time")
                for key in failed:
                    del self._failures[key]
                self._run_jobs(unbuilt, found, workers=1)
        for key, jobs in unbuilt.items():
            if failure := self._failures.get(key):
                graphs = tuple(job.graph.name for job in jobs)
                message = f"cannot compile {graphs[0]}: {failure}"
                raise CompilerFailed(message, graphs, failure.killed, failure.log)

    def _run_jobs(self, unbuilt: _Jobs, found: _Programs, workers: int) -> None:
        if self._compiler.name:
            note = "compiling %d graphs with %s, %d at a time; each can take minutes"
            _log.warning(note, len(unbuilt), self._compiler.name, workers)
        interrupted, has_failed = threading.Event(), threading.Event()

        def work(key: str) -> str:
            jobs = unbuilt[key]
            if not has_failed.is_set():  # Running compiles finish and are kept, but no more begin.
                try:
                    code = self._compile(key, jobs[0], interrupted)
                    found.update(self._list_in_manifest(jobs, code, self._compiler.version))
                except CompileError as error:
                    has_failed.set()
                    if not isinstance(error, CompilerFailed):
                        raise
                    self._failures[key] = error
            return jobs[0].graph.name

        pool = ThreadPoolExecutor(workers, "logitpack-compile")
        try:
            # A lone worker is this thread, since only here can Ctrl-C stop a trace.
            finished: Iterator[str] = map(work, unbuilt)
            if workers > 1:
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

    def _compile(self, key: str, job: Job, interrupted: threading.Event) -> bytes:
        started = last_note = time.monotonic()

        def while_waiting() -> None:
            nonlocal last_note
            if interrupted.is_set():
                raise CancelledError
            if (now := time.monotonic()) - last_note >= _SECONDS_BETWEEN_NOTES:
                last_note = now
                _log.info("still compiling %s after %.0f min", job.graph.name, (now - started) / 60)

        with self.store.locked(key, while_waiting):
            code = self.store.get(key)  # Another process may have made it while we waited.
            if code is None:
                code, log = self._compiler.compile(job, self.store.failures / key, while_waiting)
                self.store.put(key, code)
                self.store.put_log(key, log)
                with self._count_lock:
                    self.compilations += 1
        return code

    def _warn_of(self, version: str | None) -> None:
        """Takes the compiler version of each binary that is about to be used or built."""
        if not self._has_warned and (warning := self._compiler.warning_for(version)):
            self._has_warned = True
            _log.warning("%s", warning)

    def _refusal(self, graph: str, note: str | None = None) -> CompileError:
        """The error for a graph that may not be compiled. It says what the cache holds instead."""
        message = f"the compile cache at {self.store.root} has no usable binary of {graph}"
        listing = [each for each in self._manifest.variants(self.store) if graph in each.graphs]
        builds = dict.fromkeys(
            f"by neuronx-cc {each.compiler_version} with {' '.join(each.flags)}"
            for each in listing + self._from_other_releases()
            if each.flags
        )
        if builds:
            message += f" (it lists a build {', and one '.join(builds)})"
        if note:
            message += f" ({note})"
        if placements := self._other_placements():
            message += f" (it holds this model for {', and for '.join(sorted(placements))})"
        obstacle = self._compiler.absence or "LOGITPACK_NO_COMPILE is set"
        return CompileError(f"{message}, and {obstacle}")

    def _from_other_releases(self) -> list[Manifest]:
        """The stored manifests of this model, target and degree that other source code wrote."""
        return [
            manifest
            for manifest, theirs, ours in self._same_model()
            if manifest.target == self._manifest.target
            and theirs.model["tp_degree"] == ours.model["tp_degree"]
            and (theirs.source, manifest.lowering) != (ours.source, self._manifest.lowering)
        ]

    def _other_placements(self) -> set[str]:
        """Each other target and degree for which this model is stored."""
        return {
            f"{manifest.target} at tp_degree {theirs.model['tp_degree']}"
            for manifest, theirs, ours in self._same_model()
            if manifest.target != self._manifest.target
            or theirs.model["tp_degree"] != ours.model["tp_degree"]
        }

    def _same_model(self) -> Iterator[tuple[Manifest, Identity, Identity]]:
        """Each stored manifest of this model at any degree, with its identity and ours."""
        ours = Identity.parse(self._manifest.identity)
        for manifest in Manifest.read_all(self.store):
            if ours and (theirs := Identity.parse(manifest.identity)):
                at_their_degree = ours.model | {"tp_degree": theirs.model["tp_degree"]}
                if not difference(theirs.model, at_their_degree):
                    yield manifest, theirs, ours


class BuildHistory:
    """The build that worked for each graph whose usual build did not, kept in the manifest.

    A new compiler or new flags get a new manifest, so they try the usual build again.
    """

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store = store
        self._manifest = manifest

    def read(self) -> dict[str, str]:
        """With no compiler installed, this is the history of whichever built the cache."""
        builds: dict[str, str] = {}
        for manifest in reversed(self._manifest.usable(self._store)):  # The newest compiler wins.
            builds |= manifest.builds
        return builds

    def add(self, builds: dict[str, str]) -> None:
        # With no compiler installed, a neuron manifest has flags but no version to file this under.
        if builds and (self._manifest.compiler_version or not self._manifest.flags):
            replace(self._manifest, builds=builds).save(self._store, optional=True)


def _entry(job: Job, binary: str, signature: str) -> GraphEntry:
    weights = set(job.graph.weights.values())

    def binding(port: Port) -> Binding:
        dtype = str(port.dtype).removeprefix("torch.")
        return Binding(
            name=port.name, shape=list(port.shape), dtype=dtype, is_weight=port in weights
        )

    return GraphEntry(
        binary=binary,
        signature=signature,
        inputs=[binding(port) for port in job.program.inputs],
        outputs=[binding(port) for port in job.program.outputs],
        replicas=job.graph.replicas,
        has_collectives=job.program.has_collectives,
    )


def _program(graph: Graph, entry: GraphEntry, code: bytes) -> Program:
    ports = {port.name: port for port in graph.arguments}
    inputs = tuple(ports[binding["name"]] for binding in entry["inputs"])
    if not entry["outputs"]:  # Earlier releases listed no bindings for a trace.
        inputs = graph.arguments
    return Program(
        graph.name, code, inputs, graph.outputs, entry["has_collectives"], graph, entry["binary"]
    )
