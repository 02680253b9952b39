"""What the inf2 graphs would execute, counted in their HLO. Nothing here is a measured time."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import arithmetic
from benchmarks.workloads import generated
from benchmarks.workloads.passages import Passage
from benchmarks.workloads.window import Window
from logitpack.arrays import Ids
from logitpack.backends.config import EngineConfig
from logitpack.backends.hardware import INF2, Hardware
from logitpack.engine.replicas import Router
from logitpack.engine.request import Request
from logitpack.errors import InputError
from logitpack.loading import load, plan
from logitpack.results import Stats
from logitpack.tools.estimate import Estimator, Seconds, launches_of, pooled_request

PADDED_LENGTH = 512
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
    if architecture.encoder or architecture.bidirectional:
        raise InputError("these workloads are for decoders; for an encoder, run `padding`")
    if (longest := max(len(request.ids) for request in requests)) > layout.max_length:
        raise InputError(f"{name} needs a max_length of {longest}, not {layout.max_length}")
    necessary = arithmetic.necessary_flops(architecture, arithmetic.Tree.of(requests))
    asked = sum(len(request.ids) for request in requests)
    return _count(estimator, name, [[each.request() for each in requests]], asked, necessary)


def passage_estimates(
    name: str, passages: Sequence[Passage], reranks: bool
) -> tuple[Estimate, Estimate]:
    """`packed_and_padded`, at the degrees that `load` chooses on an inf2.xlarge."""
    cores = INF2.instances["inf2.xlarge"].cores
    config = plan(name, backend="neuron", hardware=Hardware(INF2, cores))
    if not config.layout.bidirectional:
        raise InputError(f"{name} is not an encoder; for a decoder, run `estimate`")
    length = min(PADDED_LENGTH, config.max_length)
    with load(name, backend="torch", device="cpu") as model:
        if reranks:
            sequences, mean = model.encode(passages, "classify", truncate_to=length), False
        else:
            sequences = model.encode([each.text for each in passages], "embed", truncate_to=length)
            mean = model.embedding_settings()["mode"] != "cls"
    return packed_and_padded(Estimator(config), sequences, mean, cores // config.layout.tp_degree)


def packed_and_padded(
    estimator: Estimator, sequences: Sequence[Ids], mean: bool, replicas: int
) -> tuple[Estimate, Estimate]:
    """One call to an encoder's `replicas`, and the same with each input padded to 512 tokens.

    `mean` pools all tokens' states, and otherwise only the first token's is read.
    """
    architecture, layout = estimator.config.architecture, estimator.config.layout
    if layout.max_length < PADDED_LENGTH:
        raise InputError(f"padding needs a max_length of {PADDED_LENGTH}, not {layout.max_length}")
    distinct = list({ids.tobytes(): ids for ids in sequences}.values())
    necessary = arithmetic.encoder_flops(architecture, list(map(len, distinct)))
    asked = sum(map(len, sequences))

    def count(name: str, inputs: Sequence[Ids]) -> Estimate:
        requests = [pooled_request(ids, mean) for ids in inputs]
        parts = defaultdict[int, list[Request]](list)
        for index, replica, _ in Router(replicas, layout.widest, 0, True).route(requests):
            parts[replica].append(requests[index])
        return _count(estimator, name, list(parts.values()), asked, necessary)

    padded = [np.pad(ids, (0, PADDED_LENGTH - len(ids))) for ids in sequences]
    return count("packed", sequences), count(f"padded to {PADDED_LENGTH}", padded)


def _count(
    estimator: Estimator, name: str, parts: Sequence[list[Request]], asked: int, necessary: int
) -> Estimate:
    """Each of `parts` goes to a replica, and the time is that of the slowest."""
    steps = [list(estimator.steps(part)) for part in parts]
    runs = launches_of(step for own in steps for step in own)
    stats = sum((own[-1].stats for own in steps), Stats())
    ranks = estimator.config.layout.tp_degree
    flops = ranks * sum(n * estimator.cost(graph).flops for graph, n in runs.items())
    times = (estimator.seconds(launches_of(own)) for own in steps)
    seconds = max(times, key=lambda each: each.totals)
    return Estimate(
        workload=name,
        tokens_asked=asked,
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
