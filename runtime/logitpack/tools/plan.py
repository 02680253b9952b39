"""The report of `logitpack plan`. docs/planning.md describes its keys."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from logitpack import loading
from logitpack.arguments import integer, number, one_of
from logitpack.arrays import NO_IDS
from logitpack.backends import sizing
from logitpack.backends.compiled.graphs import Graphs
from logitpack.backends.config import EngineConfig
from logitpack.backends.hardware import CHIPS, GIB, INF2, Chip
from logitpack.backends.sizing import setting
from logitpack.engine.request import OutputSpec, Request
from logitpack.options import Degree, LoadOptions, SamplingParams
from logitpack.tools.estimate import Estimator, TimeRange, launches_of
from logitpack_compiler.graph import Graph

Report = dict[str, Any]

VERSION = 1
PROMPT_TOKENS = 1024
DECODE_CONTEXT = 256
# For Llama-3.1-8B in bfloat16 on an inf2.xlarge: the times that a user measured for AWS's NxD
# Inference, and those that this method gives for our graphs. A test recomputes the estimates.
REFERENCE = {
    # This is a prefill of 1,024 tokens, and these are decode steps of 32 sequences and of one.
    "prefill": {"measured_ms": 399, "estimated_ms": 89, "range_ms": [89, 599]},
    "decode": {"measured_ms": 71, "estimated_ms": 35, "range_ms": [35, 126]},
    "decode_one": {"measured_ms": 63, "estimated_ms": 31, "range_ms": [31, 67]},
}
_COMPILER_BYTES = 13 * 10**9  # Users have seen this much for several layers of an 8B model.


def make_plan(name: str, instance: str | None, price: float | None, **options: Any) -> Report:
    """`options` are `load`'s.

    Without an `instance`, the plan is for the smallest that has the cores of the default degree.
    """
    if price is not None:
        number("--price", price, "of dollars an hour above 0", lambda value: value > 0)
    given = LoadOptions(**options, backend="neuron")
    chip = _chip_of(instance, given.tp_degree)
    copies = None if given.dp_degree == "auto" else integer("dp_degree", given.dp_degree, 1)
    # The xla back end reads and checks the same options, but has no limit on memory.
    read = loading.plan(name, backend="xla", **options)
    fitter = sizing.Fitter(partial(sizing.configure, read.architecture, given, False, chip))
    any_degree = given.tp_degree == "auto"
    if not any_degree and read.layout.tp_degree not in chip.degrees:
        raise fitter.refusal(read.layout.tp_degree)

    def cores_of(config: EngineConfig | None) -> float:
        return config.layout.tp_degree * (copies or 1) if config else math.inf

    def smallest_with(cores: float) -> str | None:
        return next((key for key, each in chip.instances.items() if each.cores >= cores), None)

    most = chip.instances[instance].cores if instance else chip.most_cores
    config = fitter.fit(any_degree, most // (copies or 1))
    cores = cores_of(config)
    instance = instance or smallest_with(cores) or list(chip.instances)[-1]
    held = chip.instances[instance].cores
    report = {"version": VERSION, "model": name, "instance": instance, "fits": cores <= held}
    report["target"] = chip.target
    report["smallest_instance"] = smallest_with(cores_of(fitter.fit(any_degree, cores=1)))
    if config is None or cores > held:
        here = config and fitter.fit(any_degree=True, cores=held)
        if here and here.layout.tp_degree <= held:
            degree = here.layout.tp_degree
            reason = (
                f"these degrees need {cores} NeuronCores, and it has {held}. It fits with "
                f"{setting('tp_degree', degree)} and {setting('dp_degree', held // degree)}"
            )
        else:
            degree = held if any_degree else min(read.layout.tp_degree, held)
            reason = str(fitter.refusal(degree, held))
        return report | {"tp_degree": None, "reason": reason}

    layout = config.layout
    copies = copies or held // layout.tp_degree
    limit = max(config.architecture.max_positions, layout.max_length)
    largest = fitter.longest(layout.tp_degree, limit)
    return report | {
        "dtype": str(layout.dtype).removeprefix("torch."),
        "quantization": layout.quantization,
        "tp_degree": layout.tp_degree,
        "dp_degree": copies,
        "max_length": layout.max_length,
        "largest_max_length": largest,
        "largest_safe_max_length": fitter.longest(layout.tp_degree, largest, safely=True),
        "core_bytes": config.memory_per_core(),
        "warning": sizing.memory_warning(config),
        "host_bytes": {
            "to_run": _host_bytes(config, copies),
            "to_compile": _COMPILER_BYTES,
            "available": chip.instances[instance].host_bytes,
        },
        "binaries": _binaries(config),
        "estimate": _estimate(config, copies, price),
    }


def _chip_of(instance: str | None, tp_degree: Degree) -> Chip:
    """Without an instance it is Inferentia2, unless only another chip runs that degree."""
    if instance is None:
        return next((chip for chip in CHIPS.values() if tp_degree in chip.degrees), INF2)
    chips = {name: chip for chip in CHIPS.values() for name in chip.instances}
    return chips[one_of("--instance", instance, list(chips))]


def _host_bytes(config: EngineConfig, copies: int) -> int:
    """A process takes about 1 GiB, and holds one weight as it is read, converted and split."""
    model = config.model()
    largest = max(math.prod(map(model.sharding.whole_size, w.axes)) for w in model.weights.values())
    processes = copies + (copies > 1)
    return processes * (GIB + 3 * largest * config.layout.dtype.itemsize)


def _binaries(config: EngineConfig) -> dict[str, list[str]]:
    """Each binary is named by the first graph that uses it."""
    graphs = Graphs(config.model(), config.layout)

    def distinct(listed: Sequence[Graph]) -> list[str]:
        names: dict[object, str] = {}
        for graph in listed:
            names.setdefault(graphs.binary_key(graph), graph.name)
        return list(names.values())

    return {
        "at_load": distinct(graphs.first_needed(decode=False)),
        "all": distinct(graphs.all(decode=True)),
    }


def _estimate(config: EngineConfig, copies: int, price: float | None) -> Report:
    estimator, layout = Estimator(config), config.layout
    tokens = min(PROMPT_TOKENS, layout.max_length)

    def request(n: int, length: int, continuation: np.ndarray = NO_IDS) -> Request:
        """Requests with different values of `n` share no tokens."""
        ids = np.full(length, n, np.int32)
        if config.architecture.encoder:
            return Request(ids[:1], continuation, OutputSpec(top_k=1), encoder_ids=ids)
        return Request(ids, continuation, OutputSpec(top_k=1))

    def scored(n: int) -> Request:
        ids = np.full(tokens, n, np.int32)
        return request(n, tokens if config.architecture.encoder else 1, ids)

    prompt = request(0, tokens, np.zeros(1, np.int32))
    prefill = estimator.seconds(launches_of(estimator.steps([prompt])))
    documents = [scored(n) for n in range(max(1, 4 * layout.widest // tokens))]
    scoring = estimator.seconds(launches_of(estimator.steps(documents)))
    rates = {"scored": _rates(copies * len(documents) * tokens, scoring)}

    # There are enough new tokens for the last sequence to start before the first one ends.
    context = max(min(DECODE_CONTEXT, layout.max_length // 2), 1)
    sampling = SamplingParams(max_new_tokens=max(min(32, layout.max_length - context), 1))
    decode = []
    for count in (1, layout.decode_buckets[-1].tokens):
        requests = [replace(request(n, context), sampling=sampling) for n in range(count)]
        step = max(estimator.steps(requests), key=lambda step: step.outputs)
        seconds = estimator.seconds(step.launches)
        decode.append({"sequences": step.outputs, "context": context} | _times(seconds))
    rates["generated"] = _rates(copies * step.outputs, seconds)
    dollars = {
        kind: [(price or 0) / 3600 / rate * 1e6 for rate in reversed(ends)]
        for kind, ends in rates.items()
    }
    return {
        "prefill": {"tokens": tokens} | _times(prefill),
        "decode": decode,
        "tokens_per_second": {kind: max(ends) for kind, ends in rates.items()},
        "tokens_per_second_range": rates,
        "dollars_per_million_tokens": price and {kind: min(ends) for kind, ends in dollars.items()},
        "dollars_per_million_tokens_range": price and dollars,
        "reference": REFERENCE,
    }


def _times(seconds: TimeRange) -> Report:
    return {
        "seconds": asdict(seconds.fast),
        "slow_seconds": asdict(seconds.slow),
        "seconds_range": seconds.totals,
    }


def _rates(tokens: int, seconds: TimeRange) -> list[float]:
    return [tokens / seconds.slow.total, tokens / seconds.fast.total]
