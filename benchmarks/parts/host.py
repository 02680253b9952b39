"""All that the host does for a chip, from text to scores, around a device that computes nothing."""

import re
import time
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

_FIRST_LAYERS = re.compile(r"prefill\.\w+(\.layers0-\d+)?")
_BUSY_REPEATS = 3


@dataclass(frozen=True)
class HostWork:
    workload: str
    requests: int
    tokens_asked: int
    forwards: int
    seconds: Seconds
    tokens_per_second: float
    # This share of a call's time goes to a device that takes `pack_seconds` for each pack.
    pack_seconds: float
    device_busy: float | None


class SleepingDevice(CountingDevice):
    """A pack takes it `pack_seconds`, during which it leaves the GIL to the host as a chip does."""

    pack_seconds = 0.0

    def run(self, graph: str) -> None:
        if self.pack_seconds and _FIRST_LAYERS.fullmatch(graph):
            time.sleep(self.pack_seconds)
        super().run(graph)


def idle_model(name: str, device: CountingDevice | None = None, **options: Any) -> logitpack.Model:
    """Laid out as for one Inferentia2 chip. Its scores mean nothing."""

    def start(engine_config: EngineConfig, *_: object) -> Backend:
        own = device or CountingDevice()
        return CompiledBackend(engine_config, own, own)

    options.setdefault("tp_degree", 2)
    with mock.patch.object(choice, "start", start):
        return logitpack.load(name, backend="neuron", dp_degree=1, **options)


def measure(
    model: logitpack.Model,
    workload: Workload,
    repeats: int,
    device: SleepingDevice,
    pack_seconds: float,
) -> HostWork:
    """`device` is the model's. It first takes no time, and then `pack_seconds` unless that is 0."""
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

    def timed_runs(count: int, pack_seconds: float) -> Seconds:
        device.pack_seconds, runs = pack_seconds, []
        for _ in range(count):
            model.reset_prefix_cache()
            runs.append(timed(score)[0])
        device.pack_seconds = 0
        return Seconds.of(runs)

    seconds, busy = timed_runs(repeats, 0), None
    if pack_seconds:
        busy = (
            forwards * pack_seconds / timed_runs(min(repeats, _BUSY_REPEATS), pack_seconds).median
        )
    counts = len(workload.requests), tokens, forwards
    return HostWork(workload.name, *counts, seconds, tokens / seconds.median, pack_seconds, busy)
