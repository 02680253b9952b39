"""Compares each of a decoder's buckets and heads with the CPU, and times the buckets.

Each is checked by itself, because a compiler can get one graph wrong and the rest right.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from logitpack.arrays import NO_IDS
from logitpack.backends.compiled.graphs import TOP_KS
from logitpack.backends.config import EngineConfig
from logitpack.backends.interface import Batch, Bucket, Layout
from logitpack.engine.call import Call
from logitpack.engine.request import LAST_STATE, OutputSpec, Request
from logitpack.engine.scheduler import Scheduler
from logitpack.model import Model, frontend_of
from logitpack.options import SamplingParams
from logitpack.tools.estimate import Estimator
from logitpack.tools.selftest.reference import Reference, Values
from logitpack.tools.selftest.report import RUNS, Outcome, Skip, Timing, attempt, timing

SMALL_LAYOUT = {"max_length": 512, "buckets": [(128, 256), 256]}
_NEW_TOKENS = 4
_PROMPTS = 4  # Each check of a head uses this many.


def save_small_model(folder: Path) -> None:
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=1024,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.06,  # It is large enough that a wrong mask or position shows.
    )
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def check(model: Model, config: EngineConfig, reference: Reference) -> Iterator[Outcome]:
    layout, timer = config.layout, Timer(model, config)
    ids = np.random.default_rng(0).integers(model.vocab_size, size=layout.max_length).tolist()
    for bucket in layout.buckets:
        label = f"{bucket.tokens}:{bucket.cache_rows}"
        if not (span := positions_in(bucket, layout)):
            reason = "a lone sequence always runs in other buckets"
            yield Outcome(f"bucket {label}", "skipped", reason)
            continue
        # The scored tokens follow a prompt of one token, or an encoder's input of their length.
        source = ids[::-1][: span.stop] if model.is_encoder_decoder else ids[-1:]
        test = partial(_check_span, model, source, ids, span, reference)
        outcome = attempt(f"bucket {label}", test)
        yield outcome
        if outcome.verdict != "FAILED":
            yield attempt(f"time of {label}", partial(timer.prefill, label, source, ids, span))
    if not _scores(model):
        return
    for sequences in sorted({step.tokens for step in layout.decode_buckets}):
        label = f"decoding {sequences}"
        outcome = attempt(label, partial(_check_generation, model, sequences, reference))
        yield outcome
        if outcome.verdict != "FAILED":
            yield attempt(f"time of {label}", partial(timer.decode, label, sequences))
    for top_k in TOP_KS[1:]:
        yield attempt(f"top_logprobs {top_k}", partial(_check_top, model, top_k, reference))
    sampled = {"temperature": 1.0, "top_k": 50, "seed": 0}
    yield attempt("sampling", partial(_check_generation, model, _PROMPTS, reference, **sampled))
    yield attempt("whole logits", partial(_check_logits, model, reference))


def _scores(model: Model) -> bool:
    """A classifier and CLIP do not, so their hidden states are checked instead."""
    return "score" in model.info["tasks"]


def positions_in(bucket: Bucket, layout: Layout) -> range | None:
    """The last positions of a sequence, chosen so that they fill `bucket` and read the KV cache."""
    start = 0
    for pack in _packs(layout.max_length, layout):  # The longest sequence fills most buckets.
        if start and pack.bucket == bucket and len(pack.input_ids) == bucket.tokens:
            return range(start, start + bucket.tokens)
        start += len(pack.input_ids)
    found = None
    step = layout.buckets[0].tokens
    for length in [*range(step, layout.max_length, step), layout.max_length]:
        *earlier, last = _packs(length, layout)
        if last.bucket == bucket:
            found = range(length - len(last.input_ids), length)
            if earlier and len(found) == bucket.tokens:
                break
    return found


def _packs(length: int, layout: Layout) -> Iterator[Batch]:
    scheduler = Scheduler(layout, prefix_cache=0, static_shapes=True)
    scheduler.add([Request(np.zeros(length, np.int32), NO_IDS, OutputSpec(logits=True))])
    while length:
        step = scheduler.schedule()
        scheduler.finish(step)
        length -= len(step.batches[0].input_ids)
        yield step.batches[0]


class Timer:
    """Measures a bucket, and gives the range that `logitpack plan` would for the same work."""

    def __init__(self, model: Model, config: EngineConfig) -> None:
        self._model = model
        self._config = config

    @cached_property
    def _estimator(self) -> Estimator | None:
        if not self._config.capabilities.compiles:
            return None
        layout = replace(self._config.layout, extra_buckets=())  # Only long jobs use those.
        return Estimator(replace(self._config, layout=layout))

    def prefill(self, label: str, source: list[int], ids: list[int], span: range) -> Timing:
        """The time of the pack that scores `ids[span.start : span.stop]` after `source`."""
        # The shorter sequence is answered when the pack before it ends.
        sequences = [ids[:end] for end in (span.start, span.stop) if end]
        model, states = self._model, list(map(_last_state, sequences))

        def last_pack() -> float:
            model.reset_prefix_cache()
            times = [time.perf_counter()]
            if _scores(model):
                pairs = [(source, each) for each in sequences]
                model.score(pairs, on_result=lambda *_: times.append(time.perf_counter()))
            else:
                with Call(frontend_of(model).client, states) as call:
                    times += [time.perf_counter() for _ in call]
            return times[-1] - times[-2]

        seconds = [last_pack() for _ in range(RUNS)]
        if not (estimator := self._estimator):
            return timing(label, seconds)
        request = estimator.request(source, sequences[-1]) if _scores(model) else states[-1]
        *_, last = estimator.steps([request])
        return timing(label, seconds, estimator.seconds(last.launches))

    def decode(self, label: str, sequences: int) -> Timing:
        """The time of a step in which `sequences` each get a token."""
        # Prefill gives the first token, and may take turns with the first steps.
        count = 4 + RUNS
        if count >= self._config.layout.max_length:
            raise Skip(f"it needs a max_length above {count}")
        prompts = [[n % self._model.vocab_size] for n in range(sequences)]
        with self._model.stream_batch(prompts, max_new_tokens=count, eos_token_ids=[]) as chunks:
            times = [time.perf_counter() for chunk in chunks if chunk.index == 0]
        seconds = np.diff(times).tolist()
        if not (estimator := self._estimator):
            return timing(label, seconds)
        sampling = SamplingParams(max_new_tokens=count)
        steps = list(estimator.steps([estimator.request(p, sampling=sampling) for p in prompts]))
        fullest = max(reversed(steps), key=lambda step: step.outputs)
        return timing(label, seconds, estimator.seconds(fullest.launches))


def _last_state(ids: list[int]) -> Request:
    return Request(np.array(ids, np.int32), NO_IDS, LAST_STATE)


def _check_span(
    model: Model, source: list[int], ids: list[int], span: range, reference: Reference
) -> str:
    def score(each: Model) -> Values:
        return each.score([(source, ids[: span.stop])])[0].token_logprobs[span.start :]

    def states(each: Model) -> Values:
        return each.hidden_states([ids[: span.stop]])[0][span.start :].numpy()

    model.reset_prefix_cache()  # A hit would move the span to another bucket.
    if not _scores(model):
        return reference.compare(states(model), states, relative=True)
    return reference.compare(score(model), score)


def _check_generation(model: Model, sequences: int, reference: Reference, **sampling: Any) -> str:
    prompts = _prompts(model, sequences)
    outs = model.generate(prompts, max_new_tokens=len(prompts[0]), eos_token_ids=[], **sampling)
    pairs = [(out.context_ids.tolist(), out.token_ids.tolist()) for out in outs]
    return reference.compare(
        np.concatenate([out.token_logprobs for out in outs]),
        lambda cpu: np.concatenate([score.token_logprobs for score in cpu.score(pairs)]),
    )


def _check_top(model: Model, top_k: int, reference: Reference) -> str:
    """Each value must be the CPU's for the id beside it, and also the CPU's for its rank."""
    prompts = _prompts(model, _PROMPTS)
    top_k = min(top_k, model.vocab_size)
    scores = model.score([(prompt, [0]) for prompt in prompts], top_logprobs=top_k)
    ids = np.concatenate([np.asarray(score.top_ids) for score in scores])
    logprobs = np.concatenate([np.asarray(score.top_logprobs) for score in scores])

    def by_id_and_rank(cpu: Model) -> Values:
        outs = cpu.generate(prompts, max_new_tokens=1, return_logits=True)
        logits = np.concatenate([np.asarray(out.logits) for out in outs])
        whole = torch.from_numpy(logits).log_softmax(1).numpy()
        return np.stack([np.take_along_axis(whole, ids, 1), -np.sort(-whole)[:, :top_k]])

    return reference.compare(logprobs, by_id_and_rank)


def _check_logits(model: Model, reference: Reference) -> str:
    prompts = torch.tensor(_prompts(model, _PROMPTS))
    decoder_ids = prompts if model.is_encoder_decoder else None

    def logprobs(each: Model) -> Values:
        return each.logits(prompts, decoder_input_ids=decoder_ids).log_softmax(-1).numpy()

    return reference.compare(logprobs(model), logprobs)


def _prompts(model: Model, count: int) -> list[list[int]]:
    length = max(1, min(_NEW_TOKENS, model.max_length // 2))
    ids = np.random.default_rng(0).integers(model.vocab_size, size=(count, length))
    return [row.tolist() for row in ids]
