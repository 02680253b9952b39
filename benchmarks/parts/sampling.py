"""The host's part of a decode step, around a device that answers at once with fixed logits."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from benchmarks.parts.estimate import engine_config_of
from benchmarks.timing import Seconds, timed
from logitpack.arrays import NO_IDS
from logitpack.backends.compiled import stages
from logitpack.backends.compiled.backend import CompiledBackend
from logitpack.backends.compiled.graphs import TARGETS, TOP_KS
from logitpack.engine.engine import LocalEngine
from logitpack.engine.request import OutputSpec, Request
from logitpack.layers.transformer import Transformer
from logitpack.options import SamplingParams
from logitpack.tools.estimate import CountingDevice

SEQUENCES, CONTEXT = 32, 256
SETTINGS = {"greedy": (0.0, 0, 1.0), "top_k=50": (1.0, 50, 1.0), "top_p=0.9": (1.0, 0, 0.9)}


@dataclass(frozen=True)
class HostStep:
    setting: str
    seconds: Seconds
    bytes_to_host: float  # from all ranks, as a mean over the steps


class PeakedDevice(CountingDevice):
    """Its probabilities fall with the square of a token's rank, and the real head reduced them."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.bytes_read, vocab = 0, model.architecture.vocab
        ranks = torch.randperm(vocab, generator=torch.Generator().manual_seed(0))
        shards = (-2 * ranks.float().log1p()).view(model.sharding.ranks, 1, -1)
        self._results = {("logits", shards.shape[2]): list(shards)}
        for top_k in TOP_KS:
            reduce, summaries = stages.Reduce(model, top_k, entropy=True), []
            for rank, logits in enumerate(shards):
                first_id = torch.tensor([rank * logits.shape[1]])
                reduce.first_id = torch.nn.Parameter(first_id, requires_grad=False)
                table = {"logits": logits, "targets": torch.zeros(1, TARGETS, dtype=torch.int32)}
                reduce.compute(table)
                summaries.append(table["summary"])
            self._results["summary", summaries[0].shape[1]] = summaries

    def read_shards(self, name: str, rows: int) -> list[Tensor]:
        if name.startswith("fresh."):  # Prefill checks the rows that it wrote.
            return super().read_shards(name, rows)
        shards = [row.repeat(rows, 1) for row in self._results[name, self.ports[name].shape[1]]]
        self.bytes_read += sum(shard.nbytes for shard in shards)
        return shards


def measure(setting: str, repeats: int) -> HostStep:
    """A step is all that the engine does: scheduling, the batch, and choosing the tokens."""
    config = engine_config_of(None)
    model, (temperature, top_k, top_p) = config.model(), SETTINGS[setting]
    device = PeakedDevice(model)
    engine = LocalEngine(CompiledBackend(config, device, device), config.layout, 0)
    requests = []
    for n in range(SEQUENCES):
        sampling = SamplingParams(
            max_new_tokens=SEQUENCES + repeats,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            substream=(n, 0),
        )
        prompt = np.full(CONTEXT, n, np.int32)
        requests.append(Request(prompt, NO_IDS, OutputSpec(top_k=1), sampling=sampling, id=(0, n)))
    engine.submit(requests)
    runs, sizes = list[float](), list[int]()
    while engine.has_requests and len(runs) < repeats:
        device.bytes_read = 0
        seconds, outputs = timed(engine.step)
        if len(outputs) == SEQUENCES:
            runs.append(seconds)
            sizes.append(device.bytes_read)
    return HostStep(setting, Seconds.of(runs), float(np.mean(sizes)))
