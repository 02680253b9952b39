"""The engine for several copies of a model, each of which steps in a process of its own."""

import itertools
import pickle
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import torch

from logitpack.backends.choice import CacheDir
from logitpack.backends.config import EngineConfig
from logitpack.engine.replicas.messages import CANCEL, Command, Report, Weight
from logitpack.engine.replicas.process import Process
from logitpack.engine.replicas.router import Router
from logitpack.engine.request import Request, RequestId, RequestOutput
from logitpack.errors import Error
from logitpack.layers.quantization import NamedWeights
from logitpack.results import Stats

_POLL_SECONDS = 0.005  # A step waits no longer than this, so that new requests are passed on.
_numbers = itertools.count()


class ReplicatedEngine:
    def __init__(
        self,
        processes: Sequence[Process],
        devices: Sequence[torch.device | None],
        engine_config: EngineConfig,
        cache_dir: CacheDir,
    ) -> None:
        self._processes, self._number = processes, next(_numbers)
        self._replicas = range(len(processes))
        self._router = Router(
            len(processes), engine_config.layout.widest, engine_config.prefix_cache
        )
        self._routes: dict[RequestId, tuple[int, int]] = {}  # the replica and the cost
        self._steps, self._answers = SimpleQueue[Report](), SimpleQueue[Report]()
        self._latest = [Report(self._number)] * len(processes)  # each replica's totals
        self._resets = 0
        self._prepared = set[tuple[bool, bool]]()
        for replica, process in enumerate(processes):
            listener = partial(_sort_report, self._latest, replica, self._steps, self._answers)
            process.admit(self._number, self, listener)
        try:
            self._ask(
                "open", {i: (engine_config, each, cache_dir) for i, each in enumerate(devices)}
            )
        except BaseException:
            self.close()
            raise

    @property
    def description(self) -> str:
        return f"{len(self._latest)} x {self._latest[0].description}"

    @property
    def stats(self) -> Stats:
        return sum((report.stats for report in self._latest if report.stats), Stats())

    @property
    def has_requests(self) -> bool:
        return bool(self._routes)

    @property
    def failure(self) -> Error | None:
        deaths = [process.death for process in self._processes]
        return next(filter(None, deaths + [report.failure for report in self._latest]), None)

    def submit(self, requests: Sequence[Request]) -> None:
        shares = defaultdict(list)
        for index, replica, cost in self._router.route(requests):
            self._routes[requests[index].id] = replica, cost
            shares[replica].append(requests[index])
        for replica, share in shares.items():
            self._tell([replica], "submit", share)

    def abort(self, request_ids: Iterable[RequestId]) -> None:
        shares = defaultdict(list)
        for request_id in filter(self._routes.__contains__, request_ids):
            shares[self._forget(request_id)].append(request_id)
        for replica, share in shares.items():
            self._tell([replica], "abort", share)

    def step(self) -> list[RequestOutput]:
        """Collect the outputs of one step of any replica."""
        if not (report := self._next(self._steps)):
            return []
        outputs = [output for output in report.outputs if output.id in self._routes]
        for output in outputs:
            if output.finished:
                self._forget(output.id)
        return outputs

    def reset(self) -> None:
        self._routes.clear()
        self._router.loads = [0] * len(self._replicas)
        self._router.clear()
        self._resets += 1
        self._tell(range(len(self._processes)), "reset", self._resets)

    def reset_prefix_cache(self) -> None:
        self._router.clear()
        self._tell(self._replicas, "reset_prefix_cache")

    def load(self, weights: NamedWeights) -> None:
        self._router.clear()
        for name, values in weights:
            self._ask("load", dict.fromkeys(self._replicas, (Weight.of(name, values),)))

    def prepare(self, decode: bool, everything: bool = False) -> None:
        if (asked := (decode, everything)) not in self._prepared:
            self._ask("prepare", {0: asked})  # The others then find the compile cache warm.
            self._ask("prepare", dict.fromkeys(self._replicas[1:], asked))
            self._prepared.add(asked)

    def close(self) -> None:
        processes, self._processes = self._processes, []
        self._routes.clear()
        for wait in [process.release(self._number) for process in processes]:
            wait()

    def _forget(self, request_id: RequestId) -> int:
        replica, cost = self._routes.pop(request_id)
        self._router.loads[replica] -= cost
        return replica

    def _tell(
        self, replicas: Iterable[int], method: str, *arguments: Any, ticket: int | None = None
    ) -> None:
        message = pickle.dumps(Command(self._number, method, arguments, ticket), protocol=5)
        for replica in replicas:
            self._processes[replica].send(message)

    def _ask(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> None:
        """Run a method on some replicas, and wait for them. Ctrl-C stops it there too."""
        ticket, waiting = next(_numbers), len(arguments)
        try:
            for _, alike in itertools.groupby(arguments, lambda replica: id(arguments[replica])):
                replicas = list(alike)  # Equal arguments, such as a weight, are pickled once.
                self._tell(replicas, method, *arguments[replicas[0]], ticket=ticket)
            while waiting:
                waiting -= self._next(self._answers, ticket) is not None
        except BaseException:
            for replica in arguments:
                self._processes[replica].send(CANCEL)
            raise

    def _next(self, reports: SimpleQueue[Report], ticket: int | None = None) -> Report | None:
        for process in self._processes:
            if death := process.death:
                raise death
        with suppress(Empty):
            report = reports.get(timeout=_POLL_SECONDS)
            # When several replicas fail at once, the first error ends the calls and resets them
            # all. The other errors must not end later calls.
            is_stale = report.ticket is None and report.resets < self._resets
            if report.ticket == ticket and not is_stale:
                if report.error:
                    raise report.error
                return report
        return None


def _sort_report(
    latest: list[Report],
    replica: int,
    steps: SimpleQueue[Report],
    answers: SimpleQueue[Report],
    report: Report,
) -> None:
    """It runs on a process's reading thread, so that even aborted work is counted in the stats."""
    if report.stats:
        latest[replica] = report._replace(outputs=())
    if report.ticket is not None:
        answers.put(report)
    elif report.outputs or report.error:
        steps.put(report)
