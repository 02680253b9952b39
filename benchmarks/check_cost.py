"""What checking a model's binaries costs the host: python -m benchmarks.check_cost [MODEL].

The real probes run around a device that makes up its tensors, so no weights are needed. Arithmetic
is counted in the HLO. Memory is the process's peak while each binary is really compared once.
"""

import argparse
import resource
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks.parts.estimate import engine_config_of
from logitpack.backends.compiled import binaries, check
from logitpack.backends.compiled.check import Read
from logitpack.backends.compiled.graphs import INVERSE_TEMPERATURE, Graphs
from logitpack.backends.compiled.probe import Forward, Probe, Probes
from logitpack.backends.config import EngineConfig
from logitpack.tools.estimate import CountingDevice
from logitpack_compiler import costs
from logitpack_compiler.cache import CompileCache
from logitpack_compiler.compiler import PlainHlo
from logitpack_compiler.graph import Graph, Program

_USUAL_RUNS = 2  # A comparison runs the CPU once without rounding, and once with it.


class Cost(NamedTuple):
    name: str
    comparisons: int  # on the probe and on the first real packs
    flops: int
    peak_bytes: int  # of the process, up to the end of this probe


class MadeUpDevice(CountingDevice):
    """It keeps what the host writes. Any other tensor is made up each time that it is read."""

    def __init__(self) -> None:
        super().__init__()
        self._written: dict[str, Tensor] = {}

    def load(self, programs: Sequence[Program]) -> None:
        for graph in filter(None, (program.graph for program in programs)):
            self.graphs[graph.name] = graph

    def write(self, name: str, shards: Iterable[Tensor]) -> None:
        if name in ("batch", "cached", "local", "fold", "reads", "inverse_temperature"):
            self._written[name] = next(iter(shards))

    def run(self, graph: str) -> None:
        self.ports |= {port.name: port for port in self.graphs[graph].arguments}
        super().run(graph)

    def read(self, name: str, rank: int) -> Tensor:
        if name in self._written:
            return self._written[name]
        port = self.ports[name]
        row = (0.02 * torch.randn(port.shape[-1])).to(port.dtype)
        return row.expand(port.shape).contiguous()


def measure(config: EngineConfig) -> Iterator[Cost]:
    """A row for each forward and each head. A binary counts in the first row that uses it."""
    device, counts = MadeUpDevice(), Counter[Graph]()

    def compare(graph: Graph, before: Read, after: Read, dtype: torch.dtype) -> object:
        if not any(graphs.binary_key(graph) == graphs.binary_key(each) for each in counts):
            check.compare(graph, before, after, dtype)
        counts[graph] += 1
        return check.Comparison(fault=None)

    graphs = Graphs(config.model(), config.layout)
    device.ports |= {
        port.name: port for port in (*graphs.cache(), *graphs.states(), INVERSE_TEMPERATURE)
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict("os.environ", {binaries.CHECK_BINARIES: "again"}),
        mock.patch.object(binaries, "compare", compare),
        mock.patch.object(check, "_NOISY_RUNS", 0),  # Made-up outputs would take them all.
    ):
        owner = binaries.Binaries(config, CompileCache(PlainHlo(), folder, config.identity), device)
        for name, probe in _probes(config, graphs, device):
            counts.clear()
            device.ports |= {p.name: p for graph in probe.graphs for p in graph.weights.values()}
            for _ in range(binaries.REPLAYS):
                owner.launch(probe.graphs, probe, lambda: None, lambda _: None)
            flops = sum(
                count * _USUAL_RUNS * graph.replicas * costs.count(program.code).flops
                for graph, count in counts.items()
                for program in owner.prepare([graph])
            )
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            yield Cost(name, counts.total(), flops, peak)


def _probes(
    config: EngineConfig, graphs: Graphs, device: MadeUpDevice
) -> Iterator[tuple[str, Probe]]:
    layout, sizes = config.layout, set[int]()
    probes = Probes(config.architecture, layout, graphs, device)
    forwards = [
        Forward(phase, bucket, graphs.forward(phase, bucket, layout.layers_per_graph))
        for phase, bucket in graphs.shapes(decode=True)
    ]
    first = next(forward for forward in forwards if forward.phase == "prefill")
    for forward in forwards:
        phase, (tokens, cache_rows) = forward.phase, forward.bucket
        prefill = first if phase == "decode" else forward
        yield f"{phase} {tokens}:{cache_rows}", probes.of_forward(forward, prefill)
        if phase != "encoder" and tokens not in sizes:
            sizes.add(tokens)
            for head in graphs.heads(tokens):
                yield head[0].name.removesuffix(".launch0"), probes.of_head(head, forward, True)
    if graphs.fold():
        yield "fold", probes.of_fold()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="by default, Llama-3-8B's shape on two cores")
    parser.add_argument("--max-length", type=int)
    options = parser.parse_args()
    print(f"{'':24}{'Comparisons':>12}{'TFLOP':>8}{'Peak GiB so far':>17}")
    for cost in measure(engine_config_of(options.model, max_length=options.max_length)):
        figures = f"{cost.comparisons:12}{cost.flops / 1e12:8.1f}{cost.peak_bytes / 2**30:17.1f}"
        print(f"{cost.name:24}{figures}", flush=True)


if __name__ == "__main__":
    main()
