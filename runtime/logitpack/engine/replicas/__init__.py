"""Data parallelism: copies of a model, each of which steps in a process of its own."""

import itertools
import pickle
import threading
import weakref
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch

from logitpack.backends import choice
from logitpack.backends.config import EngineConfig
from logitpack.backends.devices import neuron, neuron_host
from logitpack.backends.tuning import CacheDir
from logitpack.engine.engine import Engine, engine_for
from logitpack.engine.plan import Plan
from logitpack.engine.replicas.process import CANCEL, Command, Process, Report, Weight
from logitpack.engine.request import Request, RequestId, RequestOutput
from logitpack.errors import Error
from logitpack.layers.quantization import NamedWeights
from logitpack.options import Degree
from logitpack.results import Stats

_BLOCK = 8  # Prefixes are remembered in whole blocks of this many tokens.
_SLOTS_PER_NEW_TOKEN = 16  # A decode step of 32 sequences costs about as much as a pack of 512.
_POLL_SECONDS = 0.005  # A step waits no longer than this, so that new requests are passed on.
_numbers = itertools.count()


class Router:
    """Chooses a replica for each request: the one that holds its prefix, while loads stay even.

    It remembers hashes of the prefixes that it sent. A wrong guess costs only time.
    """

    def __init__(
        self, replicas: int, pack: int, prefix_cache: int, is_encoder: bool = False
    ) -> None:
        self._shared_part = _whole_input if is_encoder else _with_encoder_input
        self.loads = [0] * replicas  # Each replica's unfinished requests cost this many tokens.
        self._pack, self._capacity = pack, replicas * prefix_cache // _BLOCK
        self._holders = OrderedDict[int, int]()  # The least recently used comes first.

    def clear(self) -> None:
        self._holders.clear()

    def route(self, requests: Sequence[Request]) -> list[tuple[int, int, int]]:
        """Each request's index, replica and cost. The cost has been added to `loads`.

        Replicas take runs of the sorted requests, so that few prefixes are computed twice. Work
        for one pack is not split.
        """
        sequences = list(map(self._shared_part, requests))
        plan = Plan(sequences)
        order, shared = plan.order.tolist(), plan.shared.tolist()
        chains, hits, costs = [], [], []
        # The hashes of the current sequence's first 0, 1, 2, ... blocks. A call has one salt.
        chain = [requests[0].salt % 2**32 if requests else 0]
        for index, common, length in zip(order, shared, plan.lengths.tolist(), strict=True):
            del chain[common // _BLOCK + 1 :]
            known = len(chain)
            if self._capacity and length // _BLOCK >= known:
                ids = np.append(sequences[index].prompt, sequences[index].continuation)
                new_blocks = ids[(known - 1) * _BLOCK : length - length % _BLOCK]
                for block in new_blocks.reshape(-1, _BLOCK):
                    chain.append(zlib.crc32(block.data, chain[-1]))
            found = [depth for depth in range(known, len(chain)) if chain[depth] in self._holders]
            hit = max(found, default=known - 1)
            chains.append(chain[known:])
            hits.append((hit * _BLOCK, self._holders.get(chain[hit])))
            decoding = requests[index].decode_rows() * _SLOTS_PER_NEW_TOKEN
            costs.append(length - max(common, hit * _BLOCK) + max(decoding, 0))

        loads, routes, replica = self.loads, [], None
        even = max((sum(loads) + sum(costs)) / len(loads), self._pack)
        for index, common, (hit, holder), cost, hashes in zip(
            order, shared, hits, costs, chains, strict=True
        ):
            # A replica may go over its share by as many tokens as moving would compute again.
            if hit > common and holder is not None and loads[holder] <= even + hit:
                replica = holder
            elif replica is None or loads[replica] + cost / 2 > even + common:
                replica = loads.index(min(loads))
            loads[replica] += cost
            routes.append((index, replica, cost))
            for each in reversed(hashes):
                self._holders[each] = replica
                self._holders.move_to_end(each)
            while len(self._holders) > self._capacity:
                self._holders.popitem(last=False)
        return routes


def _digest(array: np.ndarray) -> np.ndarray:
    """One id that stands for the whole array."""
    return np.array([zlib.crc32(array.tobytes()) >> 1], np.int32)


def _whole_input(request: Request) -> Request:
    """An encoder shares whole inputs only, so a digest takes the place of the first id."""
    given = request.prompt if request.input_embeds is None else request.input_embeds
    return replace(request, prompt=np.concatenate([_digest(given), request.prompt[1:]]))


def _with_encoder_input(request: Request) -> Request:
    if request.encoder_ids is None:
        return request
    # Requests with different inputs to the encoder must differ from the first id.
    digest = _digest(request.encoder_ids)
    return replace(request, prompt=np.concatenate([digest, request.encoder_ids, request.prompt]))


class ReplicatedEngine:
    """The `Engine` of several copies. It passes requests to them, and gathers their outputs."""

    def __init__(
        self,
        processes: Sequence[Process],
        devices: Sequence[torch.device | None],
        engine_config: EngineConfig,
        cache_dir: CacheDir,
    ) -> None:
        self._processes, self._number = processes, next(_numbers)
        self._replicas = range(len(processes))
        layout, prefix_cache = engine_config.layout, engine_config.prefix_cache
        self._router = Router(len(processes), layout.widest, prefix_cache, layout.bidirectional)
        self._routes: dict[RequestId, tuple[int, int]] = {}  # Each has a replica and a cost.
        self._steps, self._answers = SimpleQueue[Report](), SimpleQueue[Report]()
        self._latest = [Report(self._number)] * len(processes)  # These hold each replica's totals.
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
        for request_id in request_ids:
            if request_id in self._routes:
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
                if self._next(self._answers, ticket) is not None:
                    waiting -= 1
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


@dataclass(frozen=True)
class _Holders:
    """Processes that hold NeuronCores. Later models join them, as those cores are taken."""

    backend: str
    tp_degree: int
    processes: list[weakref.ref[Process]]

    def running(self) -> list[Process]:
        found = (reference() for reference in self.processes)
        return [process for process in found if process and process.is_running]


_starting = threading.Lock()
_holders = _Holders("", 0, [])


def held_degree() -> int | None:
    """The `tp_degree` of the NeuronCores that this process or its replicas hold."""
    return _holders.tp_degree if _holders.running() else neuron.held_degree()


def start(
    engine_config: EngineConfig,
    device: torch.device | None,
    asked: Degree,
    cache_dir: CacheDir,
) -> tuple[Engine, int]:
    """The engine, and its number of copies."""
    on_neuron = engine_config.capabilities.on_neuron_cores
    with _starting:
        joined = _holders.running() if on_neuron else []
        count = _automatic_count(engine_config, joined) if asked == "auto" else int(asked)
        if count == 1 and not joined:
            backend = choice.start(engine_config, device, cache_dir)
            return engine_for(backend, engine_config), 1
        devices = _devices(device, count)
        if on_neuron:
            processes = _on_neuron_cores(engine_config, count, joined)
        else:
            processes = [Process(_threads(count)) for _ in range(count)]
        return ReplicatedEngine(processes, devices, engine_config, cache_dir), count


def _automatic_count(engine_config: EngineConfig, joined: list[Process]) -> int:
    can = engine_config.capabilities
    if not (can.on_neuron_cores and can.tensor_parallel) or neuron.held_degree():
        return 1
    return len(joined) or max(neuron.visible_cores() // engine_config.layout.tp_degree, 1)


def _threads(count: int) -> dict[str, str]:
    """Each replica's part of the host's threads."""
    part = str(max(torch.get_num_threads() // count, 1))
    return {"OMP_NUM_THREADS": part, "MKL_NUM_THREADS": part}  # PyTorch obeys MKL's if set.


def _devices(first: torch.device | None, count: int) -> list[torch.device | None]:
    if first is None or first.type != "cuda":
        return [first] * count
    indices = range(first.index or 0, torch.cuda.device_count())
    if len(indices) < count:
        raise Error(
            f"dp_degree={count} needs as many GPUs, and PyTorch sees {len(indices)} from {first} "
            "on; lower it"
        )
    return [torch.device("cuda", index) for index in indices[:count]]


def _on_neuron_cores(
    engine_config: EngineConfig, count: int, joined: list[Process]
) -> list[Process]:
    global _holders
    backend, degree = engine_config.backend, engine_config.layout.tp_degree
    if neuron.held_degree():
        raise Error(
            "this process holds NeuronCores for an earlier model, so dp_degree must be 1; "
            "load this model first, or in another process"
        )
    if not joined:
        environments = neuron_host.replica_environments(count, degree)
        processes = [Process(_threads(count) | each) for each in environments]
        _holders = _Holders(backend, degree, list(map(weakref.ref, processes)))
        return processes
    if (backend, degree) != (_holders.backend, _holders.tp_degree) or count > len(joined):
        raise Error(
            f"an open model holds NeuronCores with backend={_holders.backend!r}, "
            f"tp_degree={_holders.tp_degree} and dp_degree={len(joined)}; share them by using "
            "those settings, or close it first"
        )
    return joined[:count]
