"""Estimates the time on Inferentia2 from the work in each graph's HLO. Nothing here is measured.

The real scheduler chooses the graphs for a workload, and the work of each is counted in its HLO.
Every time is a range. At the fast end, a core's tensor engine, vector engines and memory all work
at once at AWS's published peaks, so only the longest counts. At the slow end they take turns, each
at the slowest rate reported for a dense model. Those rates come from whole graphs, so their sum
errs towards slow. Collectives and launches are added at both ends. Spills to device memory,
transposes, transfers and the host's work are not counted.

Behemoth (c000507/Behemoth-qtip) and Kiln (foxl-ai/kiln), whose figures are used below, are GitHub
projects. They measured on trn1, which has the same core as inf2 but other links between chips.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitpack.arrays import NO_IDS, Ids, dtype_name
from logitpack.backends.compiled.backend import CompiledBackend
from logitpack.backends.compiled.graphs import Graphs
from logitpack.backends.compiled.probe import Probe
from logitpack.backends.config import EngineConfig
from logitpack.backends.hardware import GIB
from logitpack.backends.interface import Bucket
from logitpack.engine.encoder import EncoderEngine
from logitpack.engine.engine import LocalEngine
from logitpack.engine.request import LAST_STATE, MEAN_STATE, OutputSpec, Request
from logitpack.options import SamplingParams
from logitpack.results import Stats
from logitpack_compiler import costs
from logitpack_compiler.graph import Graph, Port, Program
from logitpack_compiler.lowering import lower

# This is one NeuronCore's peak for matrix products.
FLOPS = {"bfloat16": 95e12, "float16": 95e12, "float32": 23.75e12}
_CORES_PER_CHIP = 2
_ALL_REDUCE_SECONDS = 26e-6  # Kiln measured this within one chip.


class _Rates(NamedTuple):
    """What one NeuronCore does in a second, at one end of the range."""

    share_of_flops: float
    vector_elements: float
    memory_bytes: float
    link_bytes: float
    launch_seconds: float  # Behemoth and Kiln report from 0.1 to 0.2 ms.
    # A launch with any all-reduce waits this long each time that the number of chips doubles.
    cross_chip_seconds: float
    engines_overlap: bool


_FAST = _Rates(
    share_of_flops=1.0,
    vector_elements=128 * (1.12e9 + 1.4e9),  # The vector and scalar engines have 128 lanes each.
    memory_bytes=272e9,  # The memory is faster, but a core's 16 DMA engines move 17 GB/s each.
    link_bytes=192 * GIB,
    launch_seconds=100e-6,
    cross_chip_seconds=0.0,
    engines_overlap=True,
)
_SLOW = _Rates(
    share_of_flops=0.25,  # Behemoth prefilled 256 tokens of an 8B model in 77 ms, on two cores.
    vector_elements=46e9,  # Behemoth widened a layer's 218 million int8 weights in 4.78 ms.
    memory_bytes=130e9,  # Users report from 130 to 260 GB/s.
    link_bytes=130e9,  # The same DMA engines carry an all-reduce.
    launch_seconds=200e-6,
    cross_chip_seconds=1.25e-3,  # Kiln's launches took 2.5, 3.8 and 5.1 ms on 4, 8 and 16 chips.
    engines_overlap=False,
)


@dataclass(frozen=True)
class Seconds:
    """The time that each part would take alone, and the estimate that they give together."""

    tensor: float = 0
    vector: float = 0
    memory: float = 0
    collectives: float = 0
    launches: float = 0
    total: float = 0


class TimeRange(NamedTuple):
    fast: Seconds
    slow: Seconds

    @property
    def totals(self) -> list[float]:
        return [self.fast.total, self.slow.total]


class Step(NamedTuple):
    """One step of the engine."""

    launches: Counter[str]  # The keys are the graphs' names.
    outputs: int
    stats: Stats  # These are the totals so far.


def launches_of(steps: Iterable[Step]) -> Counter[str]:
    return sum((step.launches for step in steps), Counter[str]())


def pooled_request(ids: Sequence[int] | Ids, mean: bool) -> Request:
    """An encoder's request for the mean of its last states, or else for the first token's."""
    prompt = np.array(ids, np.int32)
    if mean:
        return Request(prompt, NO_IDS, MEAN_STATE, len(prompt))
    return Request(prompt, NO_IDS, LAST_STATE, position=0)


def image_requests(tower: EngineConfig) -> list[Request]:
    """They fill an image tower's pack, with random states in place of each image's patches."""
    (bucket,) = tower.layout.buckets

    def request(seed: int) -> Request:
        shape = bucket.segment, tower.architecture.width
        states = np.random.default_rng(seed).standard_normal(shape, np.float32)
        return replace(pooled_request(range(bucket.segment), mean=False), input_embeds=states)

    return list(map(request, range(bucket.tokens // bucket.segment)))


class Estimator:
    """Runs the real engine and back end over a `CountingDevice`."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._device = CountingDevice()
        self._backend = CompiledBackend(config, self._device, self._device)
        self._backend.prepare(decode=False, everything=True)  # A long job uses the extra buckets.
        self._graphs = Graphs(config.model(), config.layout)
        self._costs: dict[Hashable, costs.Cost] = {}

    def request(
        self,
        prompt: Sequence[int],
        continuation: Sequence[int] = (),
        sampling: SamplingParams | None = None,
    ) -> Request:
        """The request that `score` makes of these ids, or with `sampling`, that of `generate`."""
        ids = np.array(prompt, np.int32)
        request = Request(
            ids, np.array(continuation, np.int32), OutputSpec(top_k=1), sampling=sampling
        )
        if self.config.architecture.encoder:
            return replace(request, prompt=ids[:1], encoder_ids=ids)
        return request

    def steps(self, requests: Sequence[Request], bucket: Bucket | None = None) -> Iterator[Step]:
        """A new engine's steps to finish `requests`. An encoder may be held to one `bucket`."""
        engine = self._engine(bucket)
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
        return TimeRange(self._seconds_at(_FAST, launches), self._seconds_at(_SLOW, launches))

    def _engine(self, bucket: Bucket | None) -> LocalEngine | EncoderEngine:
        config = self.config
        if not config.layout.bidirectional:
            return LocalEngine(self._backend, config.layout, config.prefix_cache)
        # If no pack starts early, a step's launches are those of its own pack.
        engine = EncoderEngine(self._backend, config, may_overlap=False)
        engine.only_bucket = bucket
        return engine

    def _seconds_at(self, rates: _Rates, launches: Mapping[str, int]) -> Seconds:
        sums = asdict(Seconds())
        for name, count in launches.items():
            for part, seconds in asdict(self._one_launch(self.cost(name), rates)).items():
                sums[part] += count * seconds
        return Seconds(**sums)

    def _one_launch(self, cost: costs.Cost, rates: _Rates) -> Seconds:
        layout = self.config.layout
        peak = FLOPS[dtype_name(layout.dtype)]
        tensor = cost.flops / (rates.share_of_flops * peak)
        vector = cost.vector_elements / rates.vector_elements
        memory = (cost.bytes_read + cost.bytes_written) / rates.memory_bytes
        busy = max(tensor, vector, memory) if rates.engines_overlap else tensor + vector + memory
        collectives = 0.0
        if cost.all_reduces:
            ranks = layout.tp_degree
            sent_in_a_ring = 2 * (ranks - 1) / ranks * cost.bytes_all_reduced
            collectives = (
                sent_in_a_ring / rates.link_bytes
                + cost.all_reduces * _ALL_REDUCE_SECONDS
                + math.log2(math.ceil(ranks / _CORES_PER_CHIP)) * rates.cross_chip_seconds
            )
        waiting = collectives + rates.launch_seconds
        return Seconds(tensor, vector, memory, collectives, rates.launch_seconds, busy + waiting)


class CountingDevice:
    """A device that computes nothing, and counts the graphs that it is asked to run.

    Every result is all ones, so that an engine can run over it. It is its own `Launcher`, since
    nothing is compiled or checked.
    """

    description = runtime_version = "nothing"
    failure = None
    compilations = 0
    may_replace_buckets = False

    def __init__(self) -> None:
        self.graphs: dict[str, Graph] = {}
        self.runs: Counter[str] = Counter()
        self.ports: dict[str, Port] = {}
        self._ones: dict[Port, Tensor] = {}

    def prepare(self, graphs: Sequence[Graph]) -> None:
        self.graphs |= {graph.name: graph for graph in graphs}

    def check(self, probe: Probe) -> None:
        pass

    def is_trusted(self, graphs: Sequence[Graph]) -> bool:
        return True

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
        if (port := self.ports[name]) not in self._ones:  # Filling one wakes PyTorch's threads.
            self._ones[port] = torch.ones(port.shape, dtype=port.dtype)
        return self._ones[port]

    def read_shards(self, name: str, rows: int) -> list[Tensor]:
        return [self.read(name, 0)[:rows]] * next(iter(self.graphs.values())).replicas

    def close(self) -> None:
        pass
