"""Each bucket and head against the CPU. A compiler can get one graph wrong and the rest right."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from logitpack.arrays import NO_IDS
from logitpack.backends.compiled.binaries import CHECK_BINARIES
from logitpack.backends.compiled.graphs import TOP_KS
from logitpack.backends.config import EngineConfig
from logitpack.backends.devices.neuron_host import variables
from logitpack.backends.interface import Batch, Bucket, Layout
from logitpack.engine.request import OutputSpec, Request
from logitpack.engine.scheduler import Scheduler
from logitpack.errors import Error
from logitpack.loading import load
from logitpack.model import Model
from logitpack.options import SamplingParams
from logitpack.tools.estimate import Estimator, Step
from logitpack.tools.selftest.report import Outcome, Skip, Timing, attempt, failed
from logitpack_compiler.neuronx_cc import free_memory

# The CPU's answers, and how near to them a device must come.


# In nats. In float32, CPUs differ from each other by 3e-3 on checkpoints with large logits.
_FLOAT32_WORST = 1e-2
# In 16 bits, the mean error may be this, or a multiple of the CPU's own error in that type.
_HALF_MEAN = 0.05
_TIMES_THE_CPU = 2

Logprobs = NDArray[np.floating]


class Reference:
    """The same checkpoint on the torch back end, loaded when first needed."""

    def __init__(self, name: str, options: dict[str, Any], engine_config: EngineConfig) -> None:
        self._name, self._layout = name, engine_config.layout
        weight_options = ("revision", "adapter", "gguf_file", "quantization")
        self._options = {key: options[key] for key in weight_options if key in options}
        weights = sum(weight.numel() for weight in engine_config.model().parameters())
        self._entries = weights * self._layout.tp_degree
        self._binaries_are_checked = engine_config.capabilities.compiles
        self._models: dict[torch.dtype, Model] = {}

    def compare(self, logprobs: Logprobs, ask: Callable[[Model], Logprobs]) -> str:
        """`logprobs` are the device's, and `ask` gets what they should be from the CPU's model."""
        needed = self._entries * torch.float32.itemsize
        if not self._models and 0 < free_memory() < 1.2 * needed:
            if self._binaries_are_checked:
                return "its binaries agree with the CPU, compared a layer at a time"
            raise Skip(f"it ran, but a comparison needs {needed / 2**30:.0f} GiB on the host")
        expected = ask(self._model(torch.float32))
        differences = np.abs(logprobs - expected)
        mean, worst = differences.mean(), differences.max()
        found = (
            f"{logprobs.size:,} values, off the CPU by {mean:.1e} (mean) and {worst:.1e} (worst)"
        )
        if self._layout.dtype == torch.float32:
            measure, difference, limit = "worst", worst, _FLOAT32_WORST
        else:
            measure, difference, limit = "mean", mean, _HALF_MEAN
            if mean > limit:
                rounded = ask(self._model(self._layout.dtype))
                limit = max(limit, _TIMES_THE_CPU * float(np.abs(rounded - expected).mean()))
        if not difference <= limit:
            raise Error(f"{found}; the {measure} may be {limit:.1e}")
        return found

    def close(self) -> None:
        for model in self._models.values():
            model.close()

    def _model(self, dtype: torch.dtype) -> Model:
        if dtype not in self._models:
            if self._models and 0 < free_memory() < 1.2 * self._entries * dtype.itemsize:
                raise Skip(f"it ran, but the host cannot also hold the model in {dtype}")
            self._models[dtype] = load(
                self._name,
                backend="torch",
                device="cpu",
                dtype=dtype,
                max_length=self._layout.max_length,
                **self._options,
            )
        return self._models[dtype]


# Each bucket's measured time, beside the range that `logitpack plan` gives for the same work.


# A binary's first launches are also compared with the CPU, so they are slow and are not timed.
WARM_RUNS, TIMED_RUNS = 3, 3


class Timer:
    def __init__(self, model: Model, config: EngineConfig) -> None:
        self._model = model
        # Only long jobs use the extra buckets.
        self._config = replace(config, layout=replace(config.layout, extra_buckets=()))
        self._estimator: Estimator | None = None

    def prefill(self, label: str, source: list[int], ids: list[int], span: range) -> Timing:
        """The time of the pack that scores `ids[span.start : span.stop]` after `source`."""
        # The shorter pair is answered when the pack before it ends.
        pairs = [(source, ids[:end]) for end in (span.start, span.stop) if end]

        def last_pack() -> float:
            self._model.reset_prefix_cache()
            times = [time.perf_counter()]
            self._model.score(pairs, on_result=lambda *_: times.append(time.perf_counter()))
            return times[-1] - times[-2]

        seconds = [last_pack() for _ in range(WARM_RUNS + TIMED_RUNS)]
        steps = self._planned_steps([self._request(source, ids[: span.stop])])
        return self._timing(label, seconds, steps[-1] if steps else None)

    def decode(self, label: str, sequences: int) -> Timing:
        """The time of a step in which `sequences` each get a token."""
        # Prefill gives the first token, and may take turns with the first steps.
        count = 4 + WARM_RUNS + TIMED_RUNS
        if count >= self._config.layout.max_length:
            raise Skip(f"it needs a max_length above {count}")
        prompts = [[n % self._model.vocab_size] for n in range(sequences)]
        with self._model.stream_batch(prompts, max_new_tokens=count, eos_token_ids=[]) as chunks:
            times = [time.perf_counter() for chunk in chunks if chunk.index == 0]
        sampling = SamplingParams(max_new_tokens=count)
        steps = self._planned_steps([replace(self._request(p), sampling=sampling) for p in prompts])
        fullest = max(reversed(steps), key=lambda step: step.outputs, default=None)
        return self._timing(label, np.diff(times).tolist(), fullest)

    def _request(self, source: list[int], continuation: list[int] | None = None) -> Request:
        ids, spec = np.array(source, np.int32), OutputSpec(top_k=1)
        scored = np.array(continuation, np.int32) if continuation else NO_IDS
        if self._model.is_encoder_decoder:
            return Request(ids[:1], scored, spec, encoder_ids=ids)
        return Request(ids, scored, spec)

    def _planned_steps(self, requests: list[Request]) -> list[Step]:
        """A back end that compiles no graphs has none."""
        if not self._config.capabilities.compiles:
            return []
        self._estimator = self._estimator or Estimator(self._config)
        return list(self._estimator.steps(requests))

    def _timing(self, label: str, seconds: list[float], planned: Step | None) -> Timing:
        measured = [round(1000 * each, 3) for each in seconds[-TIMED_RUNS:]]
        ends = None
        if planned and self._estimator:
            totals = self._estimator.seconds(planned.launches).totals
            ends = [round(1000 * total, 3) for total in totals]
        return Timing(label, statistics.median(measured), measured, ends)


# Each bucket and head against the CPU. A compiler can get one graph wrong and the rest right.


SMALL_LAYOUT = {"max_length": 512, "buckets": [(128, 256), 256]}
_NEW_TOKENS = 4
_PROMPTS = 4  # for each check of a head


def save_small_model(folder: Path) -> None:
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=1024,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.06,  # large enough that a wrong mask or position shows
    )
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def check(name: str, options: dict[str, Any], engine_config: EngineConfig) -> Iterator[Outcome]:
    options = {**options, "dp_degree": 1}
    try:
        with variables({CHECK_BINARIES: "again"}):
            model = load(name, **options)
    except Exception as error:
        yield failed("load", error)
        return
    with model, closing(Reference(name, options, engine_config)) as reference:
        yield Outcome("load", "ok", str(model.info["device"]))
        layout, timer = engine_config.layout, Timer(model, engine_config)
        ids = np.random.default_rng(0).integers(model.vocab_size, size=layout.max_length).tolist()
        for bucket in layout.buckets:
            label = f"{bucket.tokens}:{bucket.cache_rows}"
            if not (span := positions_in(bucket, layout)):
                reason = "a lone sequence always runs in other buckets"
                yield Outcome(f"bucket {label}", "skipped", reason)
                continue
            source = ids[::-1][: span.stop if model.is_encoder_decoder else 1]
            test = partial(_check_span, model, source, ids, span, reference)
            yield (outcome := attempt(f"bucket {label}", test))
            if outcome.verdict != "FAILED":
                yield attempt(f"time of {label}", partial(timer.prefill, label, source, ids, span))
        for step in layout.decode_buckets:
            label = f"decoding {step.tokens}"
            test = partial(_check_generation, model, step.tokens, reference)
            yield (outcome := attempt(label, test))
            if outcome.verdict != "FAILED":
                yield attempt(f"time of {label}", partial(timer.decode, label, step.tokens))
        for top_k in TOP_KS[1:]:
            yield attempt(f"top_logprobs {top_k}", partial(_check_top, model, top_k, reference))
        sampled = {"temperature": 1.0, "top_k": 50, "seed": 0}
        yield attempt("sampling", partial(_check_generation, model, _PROMPTS, reference, **sampled))
        yield attempt("whole logits", partial(_check_logits, model, reference))


def positions_in(bucket: Bucket, layout: Layout) -> range | None:
    """The last positions of a sequence, chosen so that they fill `bucket` and read the KV cache."""
    found, step = None, layout.buckets[0].tokens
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


def _check_span(
    model: Model, source: list[int], ids: list[int], span: range, reference: Reference
) -> str:
    def score(each: Model) -> Logprobs:
        return each.score([(source, ids[: span.stop])])[0].token_logprobs[span.start :]

    model.reset_prefix_cache()  # A hit would move the span to another bucket.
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
    prompts, top_k = _prompts(model, _PROMPTS), min(top_k, model.vocab_size)
    scores = model.score([(prompt, [0]) for prompt in prompts], top_logprobs=top_k)
    ids = np.concatenate([np.asarray(score.top_ids) for score in scores])
    logprobs = np.concatenate([np.asarray(score.top_logprobs) for score in scores])

    def by_id_and_rank(cpu: Model) -> Logprobs:
        outs = cpu.generate(prompts, max_new_tokens=1, return_logits=True)
        logits = np.concatenate([np.asarray(out.logits) for out in outs])
        whole = torch.from_numpy(logits).log_softmax(1).numpy()
        return np.stack([np.take_along_axis(whole, ids, 1), -np.sort(-whole)[:, :top_k]])

    return reference.compare(logprobs, by_id_and_rank)


def _check_logits(model: Model, reference: Reference) -> str:
    prompts = torch.tensor(_prompts(model, _PROMPTS))
    decoder_ids = prompts if model.is_encoder_decoder else None

    def logprobs(each: Model) -> Logprobs:
        return each.logits(prompts, decoder_input_ids=decoder_ids).log_softmax(-1).numpy()

    return reference.compare(logprobs(model), logprobs)


def _prompts(model: Model, count: int) -> list[list[int]]:
    length = max(1, min(_NEW_TOKENS, model.max_length // 2))
    ids = np.random.default_rng(0).integers(model.vocab_size, size=(count, length))
    return [row.tolist() for row in ids]
