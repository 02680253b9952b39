"""What a model would need and cost on an instance, from its config alone.

`logitpack plan --json` prints the report, which has these keys:

- `version`: 1.
- `model`, `instance`, its chip's `target` (`inf2` or `trn1`), and whether the model `fits` it.
- `smallest_instance`: that chip's smallest that fits the model, even with a warning, or null.
- `longest`: the largest `max_length` that fits the instance, within the model's positions, at any
  `tp_degree` unless one was given. It is 0 if none does.
- `tp_degree`: null if the model does not fit. Then `reason` says why, and no other key follows.
- `dp_degree` (the number of replicas), `dtype`, `quantization` and `max_length`: what `load` would
  use, without any settings from `tune`.
- `largest_max_length` and `largest_safe_max_length`: the most that loads at this `tp_degree`, and
  the most that loads with no warning, within the model's positions.
- `core_bytes`: a core's memory, by use. CLIP's has an `image tower`, for all that the tower holds.
- `warning`: the warning about memory that `load` would give, or null.
- `host_bytes`: the host's memory `to_run` and `to_compile`, and what is `available`.
- `binaries`: the names of those built `at_load`, and of `all`. An image tower's names start with
  `image_tower.`.
- `estimate`: the keys below. A range is a list of two numbers, the smaller first.
    - `prefill`: one replica's time for a prompt of `tokens`, which is 1,024 if `max_length` allows.
      It has a `seconds_range`, and the fast end's `seconds` and the `slow_seconds`, each split into
      `tensor`, `vector`, `memory`, `collectives`, `launches` and `total`.
    - `decode`: the same for a step of one sequence and for a full batch, each with its number of
      `sequences` and their tokens of `context`, which are 256 if `max_length` allows.
    - `tokens_per_second_range` and `dollars_per_million_tokens_range`: for all replicas, `scored`
      and `generated`. The scored documents are as long as that prompt, share nothing, and are
      scored at every position. The dollars are null without `--price`.
    - `tokens_per_second` and `dollars_per_million_tokens`: the same, at the fast end alone.
    - `reference`: NxD Inference's `measured_ms` for `prefill`, `decode` (32 sequences) and
      `decode_one`, beside our `range_ms` for that model, whose fast end is `estimated_ms`.
    - `images_per_second_range`: for all replicas, if the model has an image tower.

An encoder's `estimate` differs in these keys:

- `prefill` is for embedding one input of `tokens`, which is 512 if `max_length` allows.
- `decode` is empty.
- The rates and the dollars have the one kind `encoded`: a long job of embedding inputs that have
  `input_tokens` each, which is 128 if `max_length` allows.
- `reference` has only `encoded`: AWS's `measured_tokens_per_second` for RoBERTa-base on an
  inf2.xlarge, beside our `tokens_per_second_range` for it.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from typing import Any

from logitpack import loading
from logitpack.arguments import integer, number, one_of
from logitpack.arrays import dtype_name
from logitpack.backends import sizing
from logitpack.backends.compiled.graphs import Graphs
from logitpack.backends.config import EngineConfig
from logitpack.backends.hardware import CHIPS, GIB, INF2, Chip
from logitpack.backends.interface import BULK_TOKENS
from logitpack.backends.sizing import setting
from logitpack.options import Degree, LoadOptions, SamplingParams
from logitpack.tools.estimate import (
    Estimator,
    TimeRange,
    image_requests,
    launches_of,
    pooled_request,
)
from logitpack_compiler.graph import Graph

_VERSION = 1
_PROMPT_TOKENS = 1024
_DECODE_CONTEXT = 256
_LONG_INPUT, _USUAL_INPUT = 512, 128  # for an encoder
_COMPILER_BYTES = 13 * 10**9  # Users have seen this much for several layers of an 8B model.
# The GitHub project alpharomercoma/torchneuronx measured these times for Llama-3.1-8B in bfloat16
# on an inf2.xlarge. A test computes our estimates again.
_REFERENCE = {
    "prefill": {"measured_ms": 399, "estimated_ms": 89, "range_ms": [89, 599]},
    "decode": {"measured_ms": 71, "estimated_ms": 34, "range_ms": [34, 124]},
    "decode_one": {"measured_ms": 63, "estimated_ms": 31, "range_ms": [31, 67]},
}
# AWS's table of inf2's throughput has 2,920 inputs of 128 tokens a second for RoBERTa-base on an
# inf2.xlarge: data parallel, in batches of 8, with matrix products in bfloat16, on Neuron 2.25.
_ENCODER_REFERENCE = {
    "encoded": {"measured_tokens_per_second": 374_000, "tokens_per_second_range": [53_000, 460_000]}
}

_Report = dict[str, Any]


def make_plan(name: str, instance: str | None, price: float | None, **options: Any) -> _Report:
    """`options` are `load`'s.

    Without an `instance`, the plan is for the smallest that has the cores of the default degree.
    """
    if price is not None:
        number("--price", price, "of dollars an hour above 0", lambda value: value > 0)
    given = LoadOptions(**options, backend="neuron")
    chip = _chip_of(instance, given.tp_degree)
    replicas = 1 if given.dp_degree == "auto" else integer("dp_degree", given.dp_degree, 1)
    # The xla back end reads and checks the same options, but has no limit on memory.
    read = loading.plan(name, backend="xla", **options)
    fitter = sizing.Fitter(read.architecture, given, chip, read.layout.ties_head)
    any_degree = given.tp_degree == "auto"
    if not any_degree and read.layout.tp_degree not in chip.degrees:
        raise fitter.refusal(read.layout.tp_degree)

    def smallest_instance(config: EngineConfig | None) -> str | None:
        cores = config.layout.tp_degree * replicas if config else math.inf
        return next((key for key, each in chip.instances.items() if each.cores >= cores), None)

    most_cores = chip.instances[instance].cores if instance else chip.most_cores
    config = fitter.fit(any_degree, most_cores // replicas)
    instance = instance or smallest_instance(config) or list(chip.instances)[-1]
    cores = chip.instances[instance].cores
    needed = config.layout.tp_degree * replicas if config else math.inf
    limit = max(read.architecture.max_positions, read.layout.max_length)
    degrees = chip.degrees if any_degree else [read.layout.tp_degree]
    lengths = {each: fitter.longest(each, limit) for each in degrees if each * replicas <= cores}
    report = {
        "version": _VERSION,
        "model": name,
        "instance": instance,
        "fits": needed <= cores,
        "target": chip.target,
        "smallest_instance": smallest_instance(fitter.fit(any_degree, cores=1)),
        "longest": max(lengths.values(), default=0),
    }
    if config is None or needed > cores:
        other = fitter.fit(any_degree=True, cores=cores) if config else None
        if other and (degree := other.layout.tp_degree) <= cores:
            reason = (
                f"these degrees need {needed} NeuronCores, and it has {cores}. It fits with "
                f"{setting('tp_degree', degree)} and {setting('dp_degree', cores // degree)}"
            )
        else:
            degree = cores if any_degree else min(read.layout.tp_degree, cores)
            reason = str(fitter.refusal(degree, cores))
        return report | {"tp_degree": None, "reason": reason}

    layout = config.layout
    if given.dp_degree == "auto":
        replicas = cores // layout.tp_degree
    largest, warning = lengths[layout.tp_degree], sizing.memory_warning(config)
    if read.image_tower:
        config = loading.with_image_tower(config, read.image_tower.architecture)
    estimate = _estimate_encoder if layout.bidirectional else _estimate
    return report | {
        "dtype": dtype_name(layout.dtype),
        "quantization": layout.quantization,
        "tp_degree": layout.tp_degree,
        "dp_degree": replicas,
        "max_length": layout.max_length,
        "largest_max_length": largest,
        "largest_safe_max_length": fitter.longest(layout.tp_degree, largest, safely=True),
        "core_bytes": _core_bytes(config),
        "warning": warning,
        "host_bytes": {
            "to_run": _host_bytes(config, replicas),
            "to_compile": _COMPILER_BYTES,
            "available": chip.instances[instance].host_bytes,
        },
        "binaries": _binaries(config),
        "estimate": estimate(config, replicas, price),
    }


def _core_bytes(config: EngineConfig) -> dict[str, int]:
    """A core's memory by use, with that of an image tower, which shares the cores."""
    uses = config.memory_per_core()
    if config.image_tower:
        uses["image tower"] = sum(config.image_tower.memory_per_core().values())
    return uses


def _chip_of(instance: str | None, tp_degree: Degree) -> Chip:
    """Without an instance it is Inferentia2, unless only another chip runs that degree."""
    if instance is None:
        return next((chip for chip in CHIPS.values() if tp_degree in chip.degrees), INF2)
    chips = {name: chip for chip in CHIPS.values() for name in chip.instances}
    return chips[one_of("--instance", instance, list(chips))]


def _host_bytes(config: EngineConfig, replicas: int) -> int:
    """A process takes about 1 GiB, and holds one weight as it is read, converted and split."""
    model = config.model()
    largest = max(math.prod(map(model.sharding.whole_size, w.axes)) for w in model.weights.values())
    processes = 1 if replicas == 1 else replicas + 1  # Several replicas are child processes.
    return processes * (GIB + 3 * largest * config.layout.dtype.itemsize)


def _binaries(config: EngineConfig) -> dict[str, list[str]]:
    """Each binary is named by the first graph that uses it."""
    graphs = Graphs(config.model(), config.layout)

    def distinct(listed: Sequence[Graph]) -> list[str]:
        names: dict[Hashable, str] = {}
        for graph in listed:
            names.setdefault(graphs.binary_key(graph), graph.name)
        return list(names.values())

    found = {
        "at_load": distinct(graphs.first_needed(decode=False)),
        "all": distinct(graphs.all(decode=True)),
    }
    if config.image_tower:
        for key, names in _binaries(config.image_tower).items():
            found[key] += [f"image_tower.{name}" for name in names]
    return found


def _estimate(config: EngineConfig, replicas: int, price: float | None) -> _Report:
    """Sequence `n` repeats the token `n`, so that no two sequences share a prefix."""
    estimator, layout = Estimator(config), config.layout
    tokens = min(_PROMPT_TOKENS, layout.max_length)
    prefill = estimator.seconds(
        launches_of(estimator.steps([estimator.request([0] * tokens, [0])]))
    )

    prompt_tokens = tokens if config.architecture.encoder else 1
    count = max(1, 4 * layout.widest // tokens)
    documents = [estimator.request([n] * prompt_tokens, [n] * tokens) for n in range(count)]
    scoring = estimator.seconds(launches_of(estimator.steps(documents)))

    # There are enough new tokens for the last sequence to start before the first one ends.
    context = max(min(_DECODE_CONTEXT, layout.max_length // 2), 1)
    sampling = SamplingParams(max_new_tokens=max(min(32, layout.max_length - context), 1))
    decode = []
    for batch in (1, layout.decode_buckets[-1].tokens):
        requests = [estimator.request([n] * context, sampling=sampling) for n in range(batch)]
        fullest = max(estimator.steps(requests), key=lambda step: step.outputs)
        decoding = estimator.seconds(fullest.launches)
        decode.append({"sequences": fullest.outputs, "context": context} | _times(decoding))

    rates = {
        "scored": _rates(replicas * count * tokens, scoring),
        "generated": _rates(replicas * fullest.outputs, decoding),
    }
    estimate = {
        "prefill": {"tokens": tokens} | _times(prefill),
        "decode": decode,
        **_throughput(rates, price),
        "reference": _REFERENCE,
    }
    if config.image_tower:
        estimate["images_per_second_range"] = _image_rates(config.image_tower, replicas)
    return estimate


def _estimate_encoder(config: EngineConfig, replicas: int, price: float | None) -> _Report:
    estimator = Estimator(config)

    def seconds(count: int, length: int) -> TimeRange:
        requests = [pooled_request([n] * length, mean=True) for n in range(count)]
        return estimator.seconds(launches_of(estimator.steps(requests)))

    longest, length = (min(each, config.layout.max_length) for each in (_LONG_INPUT, _USUAL_INPUT))
    count = math.ceil(BULK_TOKENS / length)
    rates = {"encoded": _rates(replicas * count * length, seconds(count, length))}
    return {
        "prefill": {"tokens": longest} | _times(seconds(1, longest)),
        "decode": [],
        "input_tokens": length,
        **_throughput(rates, price),
        "reference": _ENCODER_REFERENCE,
    }


def _image_rates(tower: EngineConfig, replicas: int) -> list[float]:
    estimator, images = Estimator(tower), image_requests(tower)
    return _rates(replicas * len(images), estimator.seconds(launches_of(estimator.steps(images))))


def _throughput(rates: dict[str, list[float]], price: float | None) -> _Report:
    dollars = least_dollars = None
    if price:
        dollars = {
            kind: [price / 3600 / rate * 1e6 for rate in reversed(ends)]
            for kind, ends in rates.items()
        }
        least_dollars = {kind: min(ends) for kind, ends in dollars.items()}
    return {
        "tokens_per_second": {kind: max(ends) for kind, ends in rates.items()},
        "tokens_per_second_range": rates,
        "dollars_per_million_tokens": least_dollars,
        "dollars_per_million_tokens_range": dollars,
    }


def _times(seconds: TimeRange) -> _Report:
    return {
        "seconds": asdict(seconds.fast),
        "slow_seconds": asdict(seconds.slow),
        "seconds_range": seconds.totals,
    }


def _rates(tokens: int, seconds: TimeRange) -> list[float]:
    return [tokens / seconds.slow.total, tokens / seconds.fast.total]
