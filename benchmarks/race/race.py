"""Runs logitpack and its peers in turns, so that a change in the machine's speed affects all."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.contenders import ours
from benchmarks.contenders.contender import Absent, Setup
from benchmarks.contenders.ours import Ours
from benchmarks.contenders.peers import PEERS
from benchmarks.contenders.remote import Remote
from benchmarks.race import figures
from benchmarks.race.agreement import TOLERANCES, Agreement
from benchmarks.race.entry import Entry
from benchmarks.race.figures import Heat
from benchmarks.workloads.census import middle
from benchmarks.workloads.workload import Workload

_log = logging.getLogger("benchmarks")


@dataclass(frozen=True, kw_only=True)
class Rules:
    peers: Sequence[str] = tuple(PEERS)
    repeats: int = 3
    peer_seconds: float | None = None  # after which a peer repeats a workload no more
    batch_sizes: tuple[int, ...] | None = None
    loop_sample: int = 64  # sequences
    threads: int | None = None
    tolerance: float | None = None
    price: float | None = None  # of the machine, for an hour


def race(
    model: str, options: dict[str, Any], workloads: Sequence[Workload], rules: Rules
) -> dict[str, Any]:
    """`options` are those of `logitpack.load`. The result is fit for JSON."""
    with ExitStack() as cleanup:
        return _Race(model, options, workloads, rules, cleanup).run()


class _Race:
    def __init__(
        self,
        model: str,
        options: dict[str, Any],
        workloads: Sequence[Workload],
        rules: Rules,
        cleanup: ExitStack,
    ) -> None:
        self._rules, self._cleanup = rules, cleanup
        self._remotes: dict[str, Remote] = {}
        self._absent: dict[str, str] = {}
        generate = any(workload.kind == "generate_until" for workload in workloads)
        self._ours = self._add(ours.NAME, partial(Ours, model, options, generate))
        self._compilations = self._ours.call(Ours.stats).compilations
        if self._compilations:  # a second load, from the cache, tells loading from compiling
            self._ours.stop()
        self._info = info = self._ours.call(Ours.info)
        self._heats = []
        for workload in workloads:
            census = self._ours.call(Ours.census, workload)
            self._heats.append(Heat(Entry(self._ours, workload, census, census.groups)))
        self._setup = Setup(
            model=model,
            device=info["torch_device"],
            longest=max(heat.ours.census.longest for heat in self._heats),
            batch_sizes=rules.batch_sizes,
            **{key: info[key] for key in ("backend", "dtype", "tp_degree", "max_length")},
        )
        tolerance = TOLERANCES[info["dtype"]] if rules.tolerance is None else rules.tolerance
        self._agreement = Agreement(tolerance, exact=info["dtype"] == "float32")

    def run(self) -> dict[str, Any]:
        for heat in self._heats:
            heat.ours.tune([1])
        for name in self._rules.peers:
            self._enter(name)
        turns = [(heat, entry) for heat in self._heats for entry in (heat.ours, *heat.peers)]
        # NeuronCores serve one process at a time, so a peer on them takes all its turns together.
        turns.sort(key=lambda turn: turn[1].remote.name if _is_neuron_peer(turn[1].remote) else "")
        for number in range(self._rules.repeats):
            for heat, entry in turns:
                if entry is heat.ours:
                    _log.info("round %d: %s", number + 1, entry.workload.name)
                    self._run_ours(heat)
                elif self._goes_on(entry):
                    self._attempt(entry, partial(self._run_peer, heat, entry))
        return {
            "model": self._info,
            "tolerance": self._agreement.tolerance,
            "price_per_hour": self._rules.price,
            "loads": [self._load_figures(remote) for remote in self._remotes.values()],
            "absent": self._absent,
            "workloads": [figures.of(heat, self._rules.price) for heat in self._heats],
        }

    def _add(self, name: str, build: Callable[[], Any]) -> Remote:
        _log.info("loading %s", name)
        remote = self._remotes[name] = Remote(name, build, self._rules.threads)
        self._cleanup.callback(remote.stop)
        return remote

    def _enter(self, name: str) -> None:
        peer: Any = PEERS[name]
        heats = [heat for heat in self._heats if heat.ours.workload.kind in peer.kinds]
        if not heats:
            self._absent[name] = "it only scores"
            return
        remote = self._add(name, partial(peer, self._setup))
        try:
            self._make_room(remote)
            remote.start()
        except Exception as error:  # a peer's libraries raise what they like
            self._absent[name] = str(error) if isinstance(error, Absent) else _in_a_line(error)
            del self._remotes[name]
            return
        sizes = sorted(self._rules.batch_sizes or peer.batch_sizes, reverse=peer.sampled)
        for heat in heats:
            workload, census = heat.ours.workload, heat.ours.census
            count = self._rules.loop_sample if peer.sampled else len(census.groups)
            entry = Entry(remote, workload, census, middle(census.groups, count))
            heat.peers.append(entry)
            _log.info("tuning %s on %s", name, workload.name)
            self._attempt(entry, partial(entry.tune, sizes))

    def _run_ours(self, heat: Heat) -> None:
        self._make_room(self._ours)
        if heat.ours.census.flops and (rate := self._ours.call(Ours.rate)):
            heat.rates.append(rate)
        before = self._ours.call(Ours.stats)
        heat.ours.run()
        heat.stats = before, self._ours.call(Ours.stats)

    def _run_peer(self, heat: Heat, entry: Entry) -> None:
        self._make_room(entry.remote)
        entry.run()
        entry.check(heat.ours, self._agreement)

    def _goes_on(self, entry: Entry) -> bool:
        budget = self._rules.peer_seconds
        spent = budget is not None and entry.seconds and sum(entry.seconds) >= budget
        return not (spent or entry.failure or entry.disagreement)

    def _attempt(self, entry: Entry, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            entry.failure = _in_a_line(error)

    def _make_room(self, wanted: Remote) -> None:
        holders = [self._ours, *filter(_is_neuron_peer, self._remotes.values())]
        if "neuron" in self._setup.backend and wanted in holders:
            for remote in holders:
                if remote is not wanted:
                    remote.stop()

    def _load_figures(self, remote: Remote) -> dict[str, Any]:
        first, last = remote.load_seconds[0], remote.load_seconds[-1]
        compiled = self._compilations if remote is self._ours else _is_neuron_peer(remote)
        return {
            "contender": remote.name,
            "load_seconds": last if compiled else first,
            "compile_seconds": max(first - last, 0.0) if compiled else None,
        }


def _is_neuron_peer(remote: Remote) -> bool:
    return remote.name in PEERS and PEERS[remote.name].needs_neuron


def _in_a_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
