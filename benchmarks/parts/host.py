"""All that the host does for a chip, from text to scores, around a device that takes no time."""

from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import logitpack
from benchmarks.timing import Seconds, timed
from benchmarks.workloads.workload import Workload
from logitpack.backends import choice
from logitpack.backends.compiled.backend import CompiledBackend
from logitpack.backends.config import EngineConfig
from logitpack.backends.interface import Backend
from logitpack.errors import InputError
from logitpack.tools.estimate import CountingDevice


@dataclass(frozen=True)
class HostWork:
    workload: str
    requests: int
    tokens_asked: int
    forwards: int
    seconds: Seconds
    tokens_per_second: float


def idle_model(name: str, **options: Any) -> logitpack.Model:
    """Laid out as for one Inferentia2 chip. Its scores mean nothing."""

    def start(engine_config: EngineConfig, *_: object) -> Backend:
        device = CountingDevice()
        return CompiledBackend(engine_config, device, device)

    options.setdefault("tp_degree", 2)
    with mock.patch.object(choice, "start", start):
        return logitpack.load(name, backend="neuron", dp_degree=1, **options)


def measure(model: logitpack.Model, workload: Workload, repeats: int) -> HostWork:
    if workload.kind == "loglikelihood":
        score = partial(model.score, workload.requests)
    elif workload.kind == "loglikelihood_rolling":
        score = partial(model.score_documents, [text for (text,) in workload.requests])
    else:
        raise InputError(
            f"{workload.name} generates, which needs a real model; give one that scores"
        )
    model.reset_prefix_cache()
    before = model.stats
    score()  # to count, and to warm up
    tokens = model.stats.tokens_requested - before.tokens_requested
    forwards = model.stats.forwards - before.forwards
    runs = []
    for _ in range(repeats):
        model.reset_prefix_cache()
        runs.append(timed(score)[0])
    seconds = Seconds.of(runs)
    requests = len(workload.requests)
    return HostWork(workload.name, requests, tokens, forwards, seconds, tokens / seconds.median)
