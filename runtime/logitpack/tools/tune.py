"""Times candidate settings on the device at hand, and stores the fastest for later loads."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from logitpack.backends import tuning
from logitpack.backends.config import EngineConfig
from logitpack.backends.hardware import AN_INSTANCE
from logitpack.backends.tuning import Tuning
from logitpack.errors import Error, InputError
from logitpack.loading import load, plan
from logitpack.model import Model
from logitpack_compiler.errors import CompileError
from logitpack_compiler.neuronx_cc import is_set_by_user
from logitpack_compiler.store import Store

Workload = Literal["scoring", "decoding"]

_LEAST_GAIN = 1.03  # A smaller gain may be noise, and is not worth other binaries.
_REPEATS = 3
_SCORED_TOKENS, _SEQUENCE_LENGTH, _NEW_TOKENS = 4096, 1024, 16
_OVERLAP = "--tensorizer-options=--enable-ccop-compute-overlap --cc-pipeline-tiling-factor={}"


@dataclass(frozen=True)
class Trial:
    setting: str
    workload: Workload
    verdict: str
    tokens_per_second: float | None = None


@dataclass(frozen=True)
class _Candidate:
    setting: str
    workload: Workload
    change: Callable[[Tuning], Tuning]


def tune(name: str, options: dict[str, Any], seconds: float, generate: bool) -> Iterator[Trial]:
    """Changes one setting at a time, and keeps the change if it is faster.

    The best settings so far are stored after every trial, so an interrupted run loses nothing.
    """
    deadline, cache_dir = time.monotonic() + seconds, options.get("cache_dir")
    with tuning.trying(best := Tuning()):
        config = plan(name, **options)
    if not config.capabilities.compiles:
        raise InputError(
            f"the {config.backend} back end compiles nothing, so it has nothing to tune; "
            f"run this on {AN_INSTANCE}, or pass --backend xla"
        )
    try:
        Store(cache_dir, strict=True).check_writable()
    except CompileError as error:
        raise Error(str(error)) from error
    options = options | {"tp_degree": config.layout.tp_degree, "dp_degree": 1}

    speeds: dict[Workload, float] = {}
    longest = 0.0
    for candidate in _candidates(config, options, generate):
        setting, workload, started = candidate.setting, candidate.workload, time.monotonic()
        if speeds and started + longest > deadline:
            yield Trial(setting, workload, "skipped: no time left")
            continue
        changed, is_baseline = candidate.change(best), workload not in speeds
        try:
            with tuning.trying(replace(changed, on_trial=not is_baseline)):
                speed = _measure(name, options, workload)
        except Error as error:
            if is_baseline:
                raise
            yield Trial(setting, workload, f"discarded: {error}")
            continue
        finally:
            longest = max(longest, time.monotonic() - started)
        if is_baseline:
            speeds[workload], verdict = speed, "baseline"
        elif speed > _LEAST_GAIN * speeds[workload]:
            best, speeds[workload], verdict = changed, speed, "kept"
        else:
            verdict = "no faster"
        if not is_baseline:
            tuning.store(best, config.tuning_key, cache_dir)
        yield Trial(setting, workload, verdict, speed)


def _candidates(
    config: EngineConfig, options: dict[str, Any], generate: bool
) -> Iterator[_Candidate]:
    """The likeliest gains come first. A setting that the user gave is left alone."""

    def setting(label: str, **changes: Any) -> _Candidate:
        return _Candidate(label, "scoring", lambda best: replace(best, **changes))

    def flags(workload: Workload, field: str, tiles: int) -> Iterator[_Candidate]:
        wanted = ["--optlevel=2", *[_OVERLAP.format(tiles)] * (config.layout.tp_degree > 1)]
        for flag in wanted if config.capabilities.on_neuron_cores else []:

            def change(best: Tuning, flag: str = flag) -> Tuning:
                added: dict[str, Any] = {field: (*getattr(best, field), flag)}
                return replace(best, **added)

            if not is_set_by_user(flag):
                yield _Candidate(flag, workload, change)

    yield setting("defaults")
    if options.get("buckets") is None:
        for size in (2 * config.layout.widest, config.layout.widest // 2):
            yield setting(f"packs of {size} tokens", pack_size=size)
    if options.get("layers_per_graph") is None:
        depth = len(config.architecture.layers)
        for layers in (8, 2):
            if layers < depth:
                yield setting(f"{layers} layers to a graph", layers_per_graph=layers)
    yield from flags("scoring", "prefill_flags", tiles=2)
    if generate and (for_decoding := list(flags("decoding", "decode_flags", tiles=1))):
        yield _Candidate("defaults", "decoding", lambda best: best)
        yield from for_decoding


def _measure(name: str, options: dict[str, Any], workload: Workload) -> float:
    """Tokens a second. The first run compiles and checks the binaries, so it is not timed."""
    with load(name, **options) as model:
        run = _score if workload == "scoring" else _decode
        run(model)
        return max(_timed(run, model) for _ in range(_REPEATS))


def _timed(run: Callable[[Model], int], model: Model) -> float:
    model.reset_prefix_cache()
    started = time.perf_counter()
    return run(model) / (time.perf_counter() - started)


def _score(model: Model) -> int:
    length = max(2, min(_SEQUENCE_LENGTH, model.max_length))
    sequences = _random_ids(model, _SCORED_TOKENS // length, length)
    model.score([(ids[:1], ids[1:]) for ids in sequences])
    return len(sequences) * length


def _decode(model: Model) -> int:
    """A few sequences and then many, since they run in different buckets."""
    count = max(1, min(_NEW_TOKENS, model.max_length - 1))
    for sequences in (4, 32):
        model.generate(_random_ids(model, sequences, 1), max_new_tokens=count, eos_token_ids=[])
    return (4 + 32) * count


def _random_ids(model: Model, sequences: int, length: int) -> list[list[int]]:
    ids = np.random.default_rng(0).integers(model.vocab_size, size=(sequences, length))
    return [list(map(int, row)) for row in ids]
