"""What the inf2 graphs would execute, counted in their HLO. Nothing here is a measured time."""

import json
import tempfile
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks import arithmetic
from benchmarks.workloads import generated
from benchmarks.workloads.window import Window
from logitpack.backends.config import EngineConfig
from logitpack.errors import InputError
from logitpack.loading import plan
from logitpack.tools.estimate import Estimator, Seconds, launches_of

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
    useful_share: float
    seconds: Seconds  # at the fast end of the range
    slow_seconds: Seconds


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
    while (found := len(arithmetic.Tree.of(requests).positions)) < distinct:
        requests += islice(source, max(4, len(requests) * (distinct - found) // found))
    return requests


def estimate_of(estimator: Estimator, name: str, requests: list[Window]) -> Estimate:
    architecture, layout = estimator.config.architecture, estimator.config.layout
    if architecture.encoder:
        raise InputError("these workloads are for models without an encoder")
    if (longest := max(len(request.ids) for request in requests)) > layout.max_length:
        raise InputError(f"{name} needs a max_length of {longest}, not {layout.max_length}")
    steps = list(estimator.steps([each.request() for each in requests]))
    runs, stats = launches_of(steps), steps[-1].stats
    flops = layout.tp_degree * sum(n * estimator.cost(graph).flops for graph, n in runs.items())
    necessary = arithmetic.necessary_flops(architecture, arithmetic.Tree.of(requests))
    seconds = estimator.seconds(runs)
    return Estimate(
        workload=name,
        tokens_asked=sum(len(request.ids) for request in requests),
        tokens_distinct=stats.tokens_computed,
        tokens_padded=stats.tokens_padded,
        forwards=stats.forwards,
        runs=dict(runs),
        necessary_flops=necessary,
        executed_flops=flops,
        useful_share=necessary / flops,
        seconds=seconds.fast,
        slow_seconds=seconds.slow,
    )
