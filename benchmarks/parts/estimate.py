"""What the inf2 graphs would execute, counted in their HLO. Nothing here is a measured time."""

import json
import tempfile
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks import floor
from benchmarks.parts.idle import IdleDevice
from benchmarks.workloads import generated
from benchmarks.workloads.window import Window
from logitpack.backends.compiled.backend import CompiledBackend
from logitpack.backends.config import EngineConfig
from logitpack.engine.engine import LocalEngine
from logitpack.errors import InputError
from logitpack.loading import plan
from logitpack_compiler import costs
from logitpack_compiler.lowering import lower

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}


@dataclass(frozen=True)
class Estimate:
    workload: str
    tokens_asked: int
    tokens_distinct: int
    tokens_padded: int
    forwards: int
    runs: dict[str, int]  # by graph
    necessary_flops: int
    executed_flops: int  # on all ranks
    bytes_moved: int  # on all ranks
    useful_share: float
    roofline_seconds: float


def engine_config_of(model: str | None, **options: Any) -> EngineConfig:
    """Without a model, Llama-3-8B's shapes on two cores."""
    if model is not None:
        return plan(model, backend="neuron", **options)
    options.setdefault("tp_degree", 2)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_3_8B))
        return plan(folder, backend="neuron", **options)


def requests_of(shape: str, distinct: int) -> list[Window]:
    """A few more than it takes to reach `distinct` distinct tokens."""
    source = generated.as_ids(shape)
    requests = list(islice(source, 4))
    while (found := len(floor.Tree.of(requests).positions)) < distinct:
        requests += islice(source, max(4, len(requests) * (distinct - found) // found))
    return requests


class Estimator:
    """The real engine and back end choose the graphs, and each is lowered once to be counted."""

    def __init__(self, engine_config: EngineConfig) -> None:
        if engine_config.architecture.encoder:
            raise InputError("the estimate is for models without an encoder")
        self._engine_config = engine_config
        self._costs: dict[str, costs.Cost] = {}

    def __call__(self, name: str, requests: list[Window]) -> Estimate:
        layout, device = self._engine_config.layout, IdleDevice()
        if (longest := max(len(request.ids) for request in requests)) > layout.max_length:
            raise InputError(f"{name} needs a max_length of {longest}, not {layout.max_length}")
        backend = CompiledBackend(self._engine_config.model(), layout, device)
        engine = LocalEngine(backend, layout, self._engine_config.prefix_cache)
        engine.submit([replace(each.request(), id=(0, i)) for i, each in enumerate(requests)])
        while engine.has_requests:
            engine.step()
        stats = engine.stats

        peak = floor.INF2_FLOPS[str(layout.dtype).removeprefix("torch.")]
        flops, moved, seconds = 0, 0, 0.0
        for graph, runs in device.runs.items():
            if graph not in self._costs:
                self._costs[graph] = costs.count(lower(device.graphs[graph]).code)
            cost = self._costs[graph]
            traffic = cost.bytes_read + cost.bytes_written
            flops += runs * cost.flops * layout.tp_degree
            moved += runs * traffic * layout.tp_degree
            seconds += runs * max(cost.flops / peak, traffic / floor.INF2_BYTES_PER_SECOND)
        necessary = floor.necessary_flops(self._engine_config.architecture, floor.Tree.of(requests))
        return Estimate(
            workload=name,
            tokens_asked=sum(len(request.ids) for request in requests),
            tokens_distinct=stats.tokens_computed,
            tokens_padded=stats.tokens_padded,
            forwards=stats.forwards,
            runs=dict(device.runs),
            necessary_flops=necessary,
            executed_flops=flops,
            bytes_moved=moved,
            useful_share=necessary / flops,
            roofline_seconds=seconds,
        )
