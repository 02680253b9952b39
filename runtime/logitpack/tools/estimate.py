"""Estimates the time on Inferentia2 from the work in each graph's HLO. Nothing here is measured."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from logitpack.backends.compiled.backend import CompiledBackend
from logitpack.backends.compiled.graphs import Graphs
from logitpack.backends.compiled.probe import Probe
from logitpack.backends.config import EngineConfig
from logitpack.backends.hardware import GIB
from logitpack.engine.engine import LocalEngine
from logitpack.engine.request import Request
from logitpack.results import Stats
from logitpack_compiler import costs
from logitpack_compiler.graph import Graph, Port, Program
from logitpack_compiler.lowering import lower

# The rates of inf2's and trn1's cores. docs/planning.md gives the source of each rate.


# This is one NeuronCore's peak for matrix products.
FLOPS = {"bfloat16": 95e12, "float16": 95e12, "float32": 23.75e12}
CORES_PER_CHIP = 2
ALL_REDUCE_SECONDS = 26e-6


class Rates(NamedTuple):
    """What one NeuronCore does in a second, at one end of an estimate's range."""

    share_of_flops: float
    vector_elements: float
    memory_bytes: float
    link_bytes: float
    launch_seconds: float
    # A launch with any all-reduce waits this long each time that the number of chips doubles.
    cross_chip_seconds: float
    engines_overlap: bool


# These are AWS's published peaks, and the least cost of a launch that users report.
FAST = Rates(
    share_of_flops=1.0,
    vector_elements=128 * (1.12e9 + 1.4e9),  # The vector and scalar engines have 128 lanes each.
    memory_bytes=272e9,  # The memory is faster, but a core's 16 DMA engines move 17 GB/s each.
    link_bytes=192 * GIB,
    launch_seconds=100e-6,
    cross_chip_seconds=0.0,
    engines_overlap=True,
)
# These are the slowest rates that users report for dense models on trn1, which has the same core.
SLOW = Rates(
    share_of_flops=0.25,  # One chip prefilled 256 tokens of an 8B model in 77 ms.
    vector_elements=46e9,  # One core widened a layer's 218 million int8 weights in 4.78 ms.
    memory_bytes=130e9,
    link_bytes=130e9,  # The same DMA engines carry an all-reduce.
    launch_seconds=200e-6,
    cross_chip_seconds=1.25e-3,  # Launches took 2.5, 3.8 and 5.1 ms on 4, 8 and 16 chips.
    engines_overlap=False,
)


# A device that computes nothing, and counts the graphs that it is asked to run.


class CountingDevice:
    """Every result is all ones, so that an engine can run over it.

    It is its own `Launcher`, since nothing is compiled or checked.
    """

    description = runtime_version = "nothing"
    failure, compilations, may_replace_buckets = None, 0, False

    def __init__(self) -> None:
        self.graphs: dict[str, Graph] = {}
        self.runs: Counter[str] = Counter()
        self.ports: dict[str, Port] = {}

    def prepare(self, graphs: Sequence[Graph]) -> None:
        self.graphs |= {graph.name: graph for graph in graphs}

    def check(self, probe: Probe) -> None:
        pass

    def launch(
        self,
        graphs: Sequence[Graph],
        probe: Probe,
        write_inputs: Callable[[], None],
        after_each: Callable[[int], None],
    ) -> None:
        self.prepare(graphs)
        write_inputs()
        for number, graph in enumerate(graphs):
            self.run(graph.name)
            after_each(number)

    def load(self, programs: Sequence[Program]) -> None:
        pass

    def write(self, name: str, shards: Iterable[Tensor]) -> None:
        pass

    def zero(self, port: Port) -> None:
        pass

    def run(self, graph: str) -> None:
        self.runs[graph] += 1
        self.ports |= {port.name: port for port in self.graphs[graph].outputs}

    def read(self, name: str, rank: int) -> Tensor:
        return torch.ones(self.ports[name].shape, dtype=self.ports[name].dtype)

    def read_shards(self, name: str, rows: int) -> list[Tensor]:
        return [self.read(name, 0)[:rows]] * next(iter(self.graphs.values())).replicas

    def close(self) -> None:
        pass


# Estimates the time on Inferentia2 from the work in each graph's HLO. Nothing here is measured.


@dataclass(frozen=True)
class Seconds:
    """The time that each limit would take alone, and the estimate that they give together."""

    tensor: float
    vector: float
    memory: float
    collectives: float
    launches: float
    total: float


class TimeRange(NamedTuple):
    """The same work at `hardware.FAST` and at `hardware.SLOW`."""

    fast: Seconds
    slow: Seconds

    @property
    def totals(self) -> list[float]:
        return [self.fast.total, self.slow.total]


@dataclass(frozen=True)
class Step:
    launches: Counter[str]  # by graph
    outputs: int
    stats: Stats  # the totals so far


class Estimator:
    """The real engine and back end choose the graphs, and each binary is lowered to be counted."""

    def __init__(self, config: EngineConfig) -> None:
        self.config, self._device, model = config, CountingDevice(), config.model()
        self._backend = CompiledBackend(config, self._device, self._device)
        self._backend.prepare(decode=False, everything=True)  # A long job uses the extra buckets.
        self._graphs = Graphs(model, config.layout)
        self._costs: dict[Hashable, costs.Cost] = {}

    def steps(self, requests: Sequence[Request]) -> Iterator[Step]:
        """The steps that a new engine takes to finish `requests`."""
        engine = LocalEngine(self._backend, self.config.layout, self.config.prefix_cache)
        engine.submit([replace(request, id=(0, n)) for n, request in enumerate(requests)])
        while engine.has_requests:
            self._device.runs = Counter()
            outputs = engine.step()
            yield Step(self._device.runs, len(outputs), engine.stats)

    def cost(self, name: str) -> costs.Cost:
        """The work of one launch of a graph, on one rank."""
        graph = self._device.graphs[name]
        if (key := self._graphs.binary_key(graph)) not in self._costs:
            self._costs[key] = costs.count(lower(graph).code)
        return self._costs[key]

    def seconds(self, launches: Mapping[str, int]) -> TimeRange:
        return TimeRange(self._at(FAST, launches), self._at(SLOW, launches))

    def _at(self, rates: Rates, launches: Mapping[str, int]) -> Seconds:
        layout, sums = self.config.layout, [0.0] * 6
        flops = rates.share_of_flops * FLOPS[str(layout.dtype).removeprefix("torch.")]
        for name, count in launches.items():
            cost = self.cost(name)
            engines = [
                cost.flops / flops,
                cost.vector_elements / rates.vector_elements,
                (cost.bytes_read + cost.bytes_written) / rates.memory_bytes,
            ]
            waits = [_collective_seconds(cost, layout.tp_degree, rates), rates.launch_seconds]
            busy = max(engines) if rates.engines_overlap else sum(engines)
            times = [*engines, *waits, busy + sum(waits)]
            sums = [before + count * time for before, time in zip(sums, times, strict=True)]
        return Seconds(*sums)


def _collective_seconds(cost: costs.Cost, ranks: int, rates: Rates) -> float:
    if not cost.all_reduces:
        return 0.0
    sent = 2 * (ranks - 1) / ranks * cost.bytes_all_reduced  # by each rank of a ring
    chips = math.ceil(ranks / CORES_PER_CHIP)
    return (
        sent / rates.link_bytes
        + cost.all_reduces * ALL_REDUCE_SECONDS
        + math.log2(chips) * rates.cross_chip_seconds
    )


def launches_of(steps: Iterable[Step]) -> Counter[str]:
    return sum((step.launches for step in steps), Counter[str]())
