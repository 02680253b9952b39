"""Times candidate settings on the device at hand, and stores the fastest for later loads."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from logitpack.backends import tuning
from logitpack.backends.buckets import ENCODER_PACK
from logitpack.backends.config import EngineConfig
from logitpack.backends.hardware import AN_INSTANCE
from logitpack.backends.interface import BULK_TOKENS
from logitpack.backends.key_blocks import all_attention_shapes, may_use_single_softmax
from logitpack.backends.tuning import Tuning
from logitpack.errors import Error, InputError
from logitpack.loading import load, plan
from logitpack.model import Model
from logitpack_compiler.errors import CompileError
from logitpack_compiler.neuronx_cc import is_set_by_user
from logitpack_compiler.store import Store

_Workload = Literal["scoring", "decoding", "long scoring", "encoding"]

_LEAST_GAIN = 1.03  # A smaller gain may be noise, and is not worth other binaries.
_REPEATS = 3
_SCORED_TOKENS, _SEQUENCE_LENGTH, _NEW_TOKENS = 4096, 1024, 16
# An encoder's job is long enough for the extra buckets, whose size is the one that is tuned.
_ENCODED_TOKENS, _LONGEST_INPUT = 2 * BULK_TOKENS, 384
# It overlaps the sums across cores with other work.
_OVERLAP = "--tensorizer-options=--enable-ccop-compute-overlap --cc-pipeline-tiling-factor={}"


class Trial(NamedTuple):
    setting: str
    workload: _Workload
    verdict: str
    tokens_per_second: float | None = None


class _Candidate(NamedTuple):
    setting: str
    workload: _Workload
    change: Tuning

    def added_to(self, best: Tuning) -> Tuning:
        return Tuning(
            pack_size=self.change.pack_size or best.pack_size,
            layers_per_graph=self.change.layers_per_graph or best.layers_per_graph,
            prefill_flags=best.prefill_flags + self.change.prefill_flags,
            decode_flags=best.decode_flags + self.change.decode_flags,
            single_softmax=self.change.single_softmax or best.single_softmax,
        )


def tune(name: str, options: dict[str, Any], seconds: float, generate: bool) -> Iterator[Trial]:
    """Changes one setting at a time, and keeps the change if it is faster.

    The best settings so far are stored after every trial, so an interrupted run loses nothing.
    """
    deadline = time.monotonic() + seconds
    cache_dir = options.get("cache_dir")
    best = Tuning()
    with tuning.trying(best):
        config = plan(name, **options)
    if not config.capabilities.compiles:
        raise InputError(
            f"the {config.backend} back end compiles nothing, so it has nothing to tune; "
            f"run this on {AN_INSTANCE}, or pass --backend xla"
        )
    if generate and config.layout.bidirectional:
        raise InputError("this model is an encoder, so it cannot generate; leave out --generate")
    try:
        Store(cache_dir, strict=True).check_writable()
    except CompileError as error:
        raise Error(str(error)) from error
    options = options | {"tp_degree": config.layout.tp_degree, "dp_degree": 1}

    def candidates() -> Iterator[_Candidate]:
        yield from _candidates(config, options, generate)
        # The size of the scores depends on the packs that have been chosen by now.
        with tuning.trying(best):
            tuned = plan(name, **options)
        if may_use_single_softmax(all_attention_shapes(tuned.model(), tuned.layout)):
            yield _Candidate("defaults", "long scoring", Tuning())
            yield _Candidate("a single softmax", "long scoring", Tuning(single_softmax=True))

    speeds: dict[_Workload, float] = {}
    longest = 0.0
    for candidate in candidates():
        setting, workload, _ = candidate
        started = time.monotonic()
        if speeds and started + longest > deadline:
            yield Trial(setting, workload, "skipped: no time left")
            continue
        changed = candidate.added_to(best)
        is_baseline = workload not in speeds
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
        verdict = "no faster"
        if is_baseline or speed > _LEAST_GAIN * speeds[workload]:
            verdict = "baseline" if is_baseline else "kept"
            best = changed
            speeds[workload] = speed
        if not is_baseline:
            tuning.store(best, config.tuning_key, cache_dir)
        yield Trial(setting, workload, verdict, speed)


def _candidates(
    config: EngineConfig, options: dict[str, Any], generate: bool
) -> Iterator[_Candidate]:
    """The likeliest gains come first. A setting that the user gave is left alone."""
    is_encoder = config.layout.bidirectional
    workload: _Workload = "encoding" if is_encoder else "scoring"
    pack = ENCODER_PACK if is_encoder else config.layout.widest
    yield _Candidate("defaults", workload, Tuning())
    if options.get("buckets") is None:
        for size in (2 * pack, pack // 2):
            yield _Candidate(f"packs of {size} tokens", workload, Tuning(pack_size=size))
    if options.get("layers_per_graph") is None:
        for count in (8, 2):
            if count < len(config.architecture.layers):
                change = Tuning(layers_per_graph=count)
                yield _Candidate(f"{count} layers to a graph", workload, change)
    for flag in _flags(config, tiles=2):
        yield _Candidate(flag, workload, Tuning(prefill_flags=(flag,)))
    if generate and (flags := _flags(config, tiles=1)):
        yield _Candidate("defaults", "decoding", Tuning())
        for flag in flags:
            yield _Candidate(flag, "decoding", Tuning(decode_flags=(flag,)))


def _flags(config: EngineConfig, tiles: int) -> list[str]:
    """The flags of neuronx-cc that are worth a trial."""
    if not config.capabilities.on_neuron_cores:
        return []
    flags = ["--optlevel=2"]
    if config.layout.tp_degree > 1:
        flags.append(_OVERLAP.format(tiles))
    return [flag for flag in flags if not is_set_by_user(flag)]


def _measure(name: str, options: dict[str, Any], workload: _Workload) -> float:
    """Tokens a second. The first run compiles and checks the binaries, so it is not timed."""
    run: Callable[[Model], int] = {"decoding": _decode, "encoding": _encode}.get(workload, _score)
    if workload == "long scoring":
        # One sequence passes through every bucket, and is too short to make the model grow.
        length = plan(name, **options).layout.max_length
        run = partial(_score_sequences, count=1, length=length)
    with load(name, **options) as model:
        run(model)
        return max(_timed(run, model) for _ in range(_REPEATS))


def _timed(run: Callable[[Model], int], model: Model) -> float:
    model.reset_prefix_cache()
    started = time.perf_counter()
    return run(model) / (time.perf_counter() - started)


def _score(model: Model) -> int:
    length = max(2, min(_SEQUENCE_LENGTH, model.max_length))
    return _score_sequences(model, _SCORED_TOKENS // length, length)


def _score_sequences(model: Model, count: int, length: int) -> int:
    sequences = _random_ids(model, count, length)
    if "score" in model.info["tasks"]:
        model.score([(ids[:1], ids[1:]) for ids in sequences])
    else:
        model.hidden_states(sequences, positions="last")
    return count * length


def _encode(model: Model) -> int:
    """There are inputs of every length up to the longest, so that they take several buckets."""
    longest = min(_LONGEST_INPUT, model.max_length)
    count = 2 * _ENCODED_TOKENS // longest
    sequences = _random_ids(model, count, longest)
    inputs = [ids[: 1 + n * longest // count] for n, ids in enumerate(sequences)]
    model.hidden_states(inputs, positions="last")
    return sum(map(len, inputs))


def _decode(model: Model) -> int:
    """A few sequences and then many, since they run in different buckets."""
    count = max(1, min(_NEW_TOKENS, model.max_length - 1))
    for sequences in (4, 32):
        model.generate(_random_ids(model, sequences, 1), max_new_tokens=count, eos_token_ids=[])
    return (4 + 32) * count


def _random_ids(model: Model, sequences: int, length: int) -> list[list[int]]:
    ids = np.random.default_rng(0).integers(model.vocab_size, size=(sequences, length))
    return [row.tolist() for row in ids]
