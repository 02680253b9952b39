"""Decides which binaries run for each graph: it compiles them, checks them, and falls back.

A binary is compared with the CPU on a probe of made-up inputs, and then on its first real packs,
before their results are returned. The packs of `selftest` and `tune` can fail it but do not count
for it, and nor does a pack on which the CPU too gives NaN or infinity. A binary that has disagreed
once is never used again, unless its record is deleted. Records are keyed by the binary's bytes and
the runtime, so they outlast changes to this source.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

from logitpack.backends.compiled.builds import Build, builds
from logitpack.backends.compiled.check import compare
from logitpack.backends.compiled.graphs import Graphs
from logitpack.backends.compiled.probe import Probe
from logitpack.backends.compiled.snapshot import Snapshot
from logitpack.backends.config import EngineConfig
from logitpack.backends.devices import Device
from logitpack.errors import Error, InputError
from logitpack_compiler.cache import CompileCache
from logitpack_compiler.errors import CompileError, CompilerFailed
from logitpack_compiler.graph import Graph, Program
from logitpack_compiler.records import CheckRecords, Verdict
from logitpack_compiler.store import key_of

CHECK_BINARIES = "LOGITPACK_CHECK_BINARIES"
REPLAYS = 2  # After its probe, a binary's first real packs are compared with the CPU too.
_log = logging.getLogger("logitpack.compiler")


def all_graphs(config: EngineConfig, generate: bool = False) -> list[Graph]:
    return Graphs(config.model(), config.layout).all(generate)


class BuildError(Error):
    """A graph has no usable build: each cannot be compiled, or has disagreed with the CPU."""


class _WrongBinary(Exception):
    """Ends a run, after the builds that gave the wrong result have been given up."""


@dataclass(eq=False)
class _Choice:
    """The build of one graph that is in use, or that will be tried next."""

    graph: Graph
    build: Build
    safer: Iterator[Build]
    programs: list[Program] = field(default_factory=list)  # It is empty until they are compiled.
    digest: str | None = None  # of the programs' code. It is None if they all run on the host.
    failures: list[tuple[str, str]] = field(default_factory=list)  # each build given up, and why
    error: str | None = None  # This is set once no build is left.


@dataclass(frozen=True)
class BinaryInfo:
    """One binary, as `selftest`'s report lists it."""

    graph: str
    build: str
    sha256: str
    bytes: int
    figures: dict[str, float | None] | None  # the compiler's, if the cache has its log

    @classmethod
    def of(cls, program: Program, build: str, cache: CompileCache) -> "BinaryInfo":
        digest, report = hashlib.sha256(program.code).hexdigest(), cache.report(program)
        figures = report._asdict() if report else None
        return cls(program.name, build, digest, len(program.code), figures)


class Binaries:
    """No result leaves a binary before it has agreed with the CPU on a probe.

    Without a `device` it only compiles, with the same fallbacks.
    """

    def __init__(
        self, config: EngineConfig, cache: CompileCache, device: Device | None = None
    ) -> None:
        self.cache, self._device, self._config = cache, device, config
        is_tuned = config.tuning.layers_per_graph is not None
        self._fixed_layers = config.layout.layers_per_graph is not None and not is_tuned
        self._choices: dict[str, _Choice] = {}
        # The graphs that have passed their probes, and those that need no more replays either.
        self._probed: set[str] = set()
        self._trusted: set[str] = set()
        # The digests of binaries whose probes the CPU could not judge. They are never trusted.
        self._unjudged: set[str] = set()
        setting = os.environ.get(CHECK_BINARIES, "")
        if setting not in ("", "0", "1", "again"):
            raise InputError(f"{CHECK_BINARIES} must be 0, 1 or again, not {setting!r}")
        # By default only NeuronCores are checked, since XLA's compiler for CPUs is not in doubt.
        is_asked = setting != "0" if setting else config.capabilities.on_neuron_cores
        self._checks = is_asked or config.tuning.on_trial
        runtime = device.runtime_version if device else ""
        self._records = CheckRecords(cache.store, runtime, afresh=setting == "again")
        # `selftest` and `tune` must hear of a bucket that fails, and their packs are not a user's.
        self._is_trial = setting == "again" or config.tuning.on_trial
        self.may_replace_buckets = not self._is_trial

    @property
    def compilations(self) -> int:
        return self.cache.compilations

    def prepare(self, graphs: Sequence[Graph]) -> list[Program]:
        """Compile what is missing, in parallel, and load it. Returns the programs of `graphs`."""
        if new := [graph for graph in graphs if graph.name not in self._choices]:
            remembered = self.cache.history.read()
            for graph in new:
                self._choices[graph.name] = self._first_choice(graph, remembered)
        choices = [self._choices[graph.name] for graph in graphs]
        while pending := [choice for choice in choices if not choice.programs]:
            if reason := next((choice.error for choice in pending if choice.error), None):
                raise BuildError(reason)
            self._compile(pending)
        return [program for choice in choices for program in choice.programs]

    def check(self, probe: Probe) -> None:
        """Prepare the probe's graphs, and replace any binary that fails it."""
        names = [graph.name for graph in probe.graphs]
        while not self._probed.issuperset(names):
            self.prepare(probe.graphs)
            with suppress(_WrongBinary):
                self._probe(probe)
                self._probed.update(names)

    def is_trusted(self, graphs: Sequence[Graph]) -> bool:
        """Whether launching `graphs` would neither compile nor compare anything."""
        return self._trusted.issuperset(graph.name for graph in graphs)

    def launch(
        self,
        graphs: Sequence[Graph],
        probe: Probe,
        write_inputs: Callable[[], None],
        after_each: Callable[[int], None],
    ) -> None:
        """Launch `graphs`, which are among the probe's, and call `after_each` with their numbers.

        If a binary proves wrong on these inputs, all of this happens again with a safer build.
        """
        while True:
            self.check(probe)
            write_inputs()
            with suppress(_WrongBinary):
                self._replay(graphs, after_each)
                break

    def _history_key(self, graph: Graph) -> str:
        """What failed without tuned flags says nothing of a build with them."""
        return " ".join([graph.name, *self._config.tuning.flags_for(graph)])

    def _first_choice(self, graph: Graph, remembered: dict[str, str]) -> _Choice:
        """The build that worked last time, if there is one and the options still allow it."""
        tuning, name = self._config.tuning, remembered.get(self._history_key(graph))
        flags = tuning.flags_for(graph)
        if name and not (flags and tuning.on_trial):
            ladder = builds(graph, flags, self._fixed_layers)
            if build := next((each for each in ladder if each.name == name), None):
                return _Choice(graph, build, ladder)
        ladder = builds(graph, flags, self._fixed_layers)
        return _Choice(graph, next(ladder), ladder)

    def _compile(self, choices: Sequence[_Choice]) -> None:
        """If the compiler fails, the choices at fault move on to their next builds."""
        try:
            programs = self.cache.programs([part for c in choices for part in c.build.graphs])
        except CompilerFailed as failure:
            _log.debug("%s", failure, extra={"compile_log": failure.log})
            failed = (c for c in choices if any(g.name in failure.graphs for g in c.build.graphs))
            self._give_up(list(failed), str(failure))
            return
        except CompileError as error:
            raise BuildError(str(error)) from error
        by_name = {program.name: program for program in programs}
        if _log.isEnabledFor(logging.DEBUG):  # This comes first, since a binary may fail to load.
            built = [(by_name[g.name], c.build.name) for c in choices for g in c.build.graphs]
            found = [BinaryInfo.of(each, build, self.cache) for each, build in built if each.code]
            _log.debug("using %s", found, extra={"binaries": found})
        if self._device:
            self._device.load(programs)
        for choice in choices:
            parts = [by_name[part.name] for part in choice.build.graphs]
            choice.digest, choice.programs = _digest(parts), parts
        changed = {self._history_key(c.graph): c.build.name for c in choices if c.failures}
        self.cache.history.add(changed)

    def _give_up(self, choices: Sequence[_Choice], reason: str) -> None:
        for choice in choices:
            choice.failures.append((choice.build.name, reason))
            choice.programs, choice.digest = [], None
            self._probed.discard(choice.graph.name)
            self._trusted.discard(choice.graph.name)
            if self._config.tuning.on_trial:
                choice.error = reason
            elif build := next(choice.safer, None):
                choice.build = build
            else:
                choice.error = self._no_build_left(choice)
                # The fault may be temporary, so the next start begins with the usual build.
                self.cache.history.add({self._history_key(choice.graph): ""})
        if choices and not choices[0].error:
            _log.warning("%s; trying again with %s", reason, choices[0].build.name)

    def _no_build_left(self, choice: _Choice) -> str:
        (_, message), *later = choice.failures
        if later:
            message += f". These builds failed too: {'; '.join(name for name, _ in later)}"
        fixed = ", leave out layers_per_graph" if self._fixed_layers else ""
        return (
            f"{message}. Try other buckets{fixed} or another version of neuronx-cc, "
            "and report this with the file that `logitpack selftest` writes"
        )

    def _probe(self, probe: Probe) -> None:
        def unprobed() -> dict[Graph, str]:
            return self._due(probe.graphs, lambda verdict: not verdict.probed)

        if not (due := unprobed()):
            return
        # Replicas share a cache, so one of them checks while the others wait for its record.
        with self.cache.store.locked(f"check-{min(due.values())}"):
            if not (due := unprobed()):
                return
            _log.info("checking %s against the CPU", ", ".join(graph.name for graph in due))
            unjudged = set[Graph]()
            with closing(probe.inputs(lambda graphs: self._run(self.prepare(graphs)))) as inputs:
                for _ in inputs:
                    for graph in probe.graphs:
                        if not self._run_and_compare(graph, due.get(graph), is_real=False):
                            unjudged.add(graph)
            if unjudged:
                _log.warning(
                    "the CPU too gives NaN or infinity on the made-up inputs of %s, so every pack "
                    "will be compared with the CPU, which is slow; look for NaN in the weights, "
                    "or use bfloat16 in place of float16",
                    min(graph.name for graph in unjudged),
                )
            self._unjudged.update(due[graph] for graph in unjudged)
            for digest in set(due.values()):
                is_judged = digest not in self._unjudged
                self._records.write(digest, Verdict(probed=True), lasting=is_judged)

    def _replay(self, graphs: Sequence[Graph], after_each: Callable[[int], None]) -> None:
        def unreplayed() -> dict[Graph, str]:
            return self._due(graphs, lambda verdict: verdict.replays < REPLAYS)

        def run_all(due: dict[Graph, str]) -> None:
            passed = set(due.values()) - self._unjudged
            for number, graph in enumerate(graphs):
                if not self._run_and_compare(graph, due.get(graph), is_real=True):
                    passed.discard(due[graph])
                after_each(number)
            for digest in passed:
                verdict = Verdict(probed=True, replays=self._records.read(digest).replays + 1)
                self._records.write(digest, verdict, lasting=not self._is_trial)

        if due := unreplayed():
            _log.info("replaying a pack of %s on the CPU", ", ".join(each.name for each in due))
            with self.cache.store.locked(f"check-{min(due.values())}"):
                run_all(unreplayed())
        else:
            run_all({})

    def _due(self, graphs: Sequence[Graph], is_due: Callable[[Verdict], bool]) -> dict[Graph, str]:
        """The graphs to compare, with their digests.

        Of those that share a binary, as equal ranges of layers do, these are the first and last.
        """
        sharers: dict[str, list[Graph]] = {}
        for graph in graphs:
            if graph.name in self._trusted:
                continue
            digest = self._choices[graph.name].digest if self._checks else None
            if digest is None:
                self._trusted.add(graph.name)
                continue
            verdict = self._records.read(digest)
            if verdict.fault:
                self._reject(graph, verdict.fault)
            if is_due(verdict):
                sharers.setdefault(digest, []).append(graph)
            elif verdict.replays >= REPLAYS:
                self._trusted.add(graph.name)
        return {each[n]: digest for digest, each in sharers.items() for n in (0, -1)}

    def _run_and_compare(self, graph: Graph, digest: str | None, is_real: bool) -> bool:
        """With a `digest`, the graph's build is given up if the CPU disagrees.

        It returns False if some rows could not be judged.
        """
        programs = self._choices[graph.name].programs
        if digest is None:
            self._run(programs)
            return True
        device = self._device
        assert device
        overwritten = [port for port in graph.inputs if port in graph.outputs]
        before = Snapshot(device, overwritten, graph.replicas)
        self._run(programs)
        fault, is_complete = compare(graph, before.read, device.read, self._config.layout.dtype)
        if fault is not None:
            if is_real:
                before.restore()  # A wrong commit may have damaged other requests' rows.
                fault += ", on a real pack"
            # The record must outlast this process, since another checkpoint may not show the fault.
            fault += f"; this is remembered in {self._records.path(digest)}"
            self._records.write(digest, Verdict(fault=fault))
            self._reject(graph, fault)
        return is_complete

    def _reject(self, graph: Graph, fault: str) -> None:
        digest = self._choices[graph.name].digest
        sharers = [choice for choice in self._choices.values() if choice.digest == digest]
        self._give_up(sharers, f"the binary of {graph.name} disagrees with the CPU ({fault})")
        raise _WrongBinary

    def _run(self, programs: Sequence[Program]) -> None:
        assert self._device
        assert programs
        for program in programs:
            self._device.run(program.name)


def _digest(programs: Sequence[Program]) -> str | None:
    digests = [hashlib.sha256(program.code).hexdigest() for program in programs if program.code]
    if len(digests) > 1:
        return key_of(binaries=digests)
    return digests[0] if digests else None
