"""From graphs to programs, through the manifest, the store and only then the compiler."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import cache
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
        programs = self._recall(graphs)
        missing = [graph for graph in graphs if graph.name not in programs]
        if missing and self._compiler and self._compiler.version is None:
            raise self._refusal(missing[0].name, self._compiler.absence)

        sharers: dict[str, list[tuple[Graph, Program]]] = {}  # by the key of their binary
        for graph in missing:
            lowered = lower(graph)
            sharers.setdefault(self._binary_key(lowered.code), []).append((graph, lowered))

        def finish(key: str, code: bytes) -> None:
            records = {each.name: _record(graph, each, key) for graph, each in sharers[key]}
            replace(self._wanted, graphs=records).save(self.store)
            programs.update({each.name: replace(each, code=code) for _, each in sharers[key]})

        unbuilt = {}
        for key, [(_, lowered), *_] in sharers.items():
            if (code := self.store.get(key)) is None:
                unbuilt[key] = lowered
            else:
                finish(key, code)
        if unbuilt:
            self._compile_all(unbuilt, finish)
        return [programs[graph.name] for graph in graphs]

    def _recall(self, graphs: Sequence[Graph]) -> dict[str, Program]:
        wanted, programs, fetch = self._wanted, dict[str, Program](), cache(self.store.get)
        for manifest in sorted(wanted.relatives(self.store), key=_version_numbers, reverse=True):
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
        self, unbuilt: dict[str, Program], finish: Callable[[str, bytes], None]
    ) -> None:
        if compiling_is_forbidden():
            raise self._refusal(next(iter(unbuilt.values())).name, "LOGITPACK_NO_COMPILE is set")
        self.store.check_writable()
        jobs = min(len(unbuilt), parallel_jobs()) if self._compiler else 1
        if self._compiler:
            note = "compiling %d graphs with neuronx-cc, %d at a time; each can take minutes"
            _log.warning(note, len(unbuilt), jobs)
        interrupted, failures = threading.Event(), list[CompileError]()

        def work(key: str, lowered: Program) -> None:
            if failures:  # those already running finish and are kept, but no more begin
                return
            try:
                finish(key, self._compile(key, lowered, _Waiting(lowered.name, interrupted)))
            except CompileError as error:
                failures.append(CompileError(f"cannot compile {lowered.name}: {error}"))

        pool = ThreadPoolExecutor(jobs, "logitpack-compile")
        try:
            futures = {pool.submit(work, *job): job[1].name for job in unbuilt.items()}
            for done, future in enumerate(as_completed(futures), start=1):
                future.result()
                if self._compiler and not failures:
                    _log.info("compiled %s (%d of %d)", futures[future], done, len(futures))
        finally:
            interrupted.set()
            pool.shutdown(cancel_futures=True)
        if failures:
            raise failures[0]

    def _compile(self, key: str, lowered: Program, waiting: "_Waiting") -> bytes:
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

    def _binary_key(self, hlo: bytes) -> str:
        wanted = self._wanted
        tools = {"flags": wanted.flags, "compiler_version": wanted.compiler_version}
        return key_of(hlo=hlo, target=wanted.target, **tools)

    def _refusal(self, graph: str, obstacle: str) -> CompileError:
        others = [
            f"by neuronx-cc {each.compiler_version} with {' '.join(each.flags)}"
            for each in self._wanted.relatives(self.store)
            if graph in each.graphs and each.flags
        ]
        hint = f" (it lists a build {', and one '.join(others)})" if others else ""
        place = f"the compile cache at {self.store.root}"
        return CompileError(f"{place} has no usable binary of {graph}{hint}, and {obstacle}")


class _Waiting:
    """Called now and then during a long wait, to show life and to notice Ctrl-C."""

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
