"""Compares each of an encoder's buckets and heads with the CPU, and times them.

An engine chooses its buckets by the work that waits, and goes on without an extra one that fails.
Here it is held to one bucket at a time.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from logitpack.api import Frontend
from logitpack.arrays import NO_IDS, Ids
from logitpack.backends.compiled.graphs import TOP_KS
from logitpack.backends.config import EngineConfig
from logitpack.backends.interface import Bucket
from logitpack.engine.call import Call
from logitpack.engine.encoder import EncoderEngine
from logitpack.engine.request import LAST_STATE, OutputSpec, Request, TokenOutputs
from logitpack.model import Model, frontend_of
from logitpack.tools.estimate import Estimator, image_requests, launches_of, pooled_request
from logitpack.tools.selftest.reference import Reference, Values
from logitpack.tools.selftest.report import RUNS, Outcome, Timing, attempt, timing

_LOGITS = OutputSpec(logits=True)
_SHORT_INPUT = 16  # A head gives one row for each input, and a mean error needs many rows.


def check(model: Model, config: EngineConfig, reference: Reference) -> Iterator[Outcome]:
    checker, layout = _Checker(model, config, reference), config.layout
    sound: dict[int, Bucket] = {}  # Buckets of one size share their heads.
    for bucket in layout.buckets + layout.extra_buckets:
        label, inputs = f"{bucket.tokens}:{bucket.segment}", _mixed_inputs(bucket, config)
        requests = [_every_state(ids, config.architecture.token_types) for ids in inputs]
        outcome = attempt(f"bucket {label}", partial(checker.states, bucket, requests))
        yield outcome
        if outcome.verdict != "FAILED":
            sound.setdefault(bucket.tokens, bucket)
            firsts = [pooled_request(ids, mean=False) for ids in _one_pack(bucket, config)]
            yield attempt(f"time of {label}", partial(checker.time, label, bucket, firsts))
    for bucket in sound.values():
        inputs = _one_pack(bucket, config, _SHORT_INPUT)
        heads = {"mean": (checker.states, [pooled_request(ids, mean=True) for ids in inputs])}
        if "score" in model.info["tasks"]:
            for top_k in TOP_KS:
                spec = OutputSpec(top_k=min(top_k, model.vocab_size))
                heads[f"top{top_k}"] = checker.top, [_scored(ids, spec) for ids in inputs]
            heads["logits"] = checker.logits, [_scored(ids, _LOGITS) for ids in inputs]
        for name, (test, requests) in heads.items():
            label = f"{name}.{bucket.tokens}"
            outcome = attempt(label, partial(test, bucket, requests))
            yield outcome
            if outcome.verdict != "FAILED":
                yield attempt(f"time of {label}", partial(checker.time, label, bucket, requests))


def check_image_tower(model: Model, tower: EngineConfig, reference: Reference) -> Iterator[Outcome]:
    checker, (bucket,) = _Checker(model, tower, reference, _image_tower), tower.layout.buckets
    images = image_requests(tower)
    whole = [replace(each, position=None, prompt_outputs=bucket.segment) for each in images]
    outcome = attempt("images", partial(checker.states, bucket, whole))
    yield outcome
    if outcome.verdict != "FAILED":
        yield attempt("time of images", partial(checker.time, "images", bucket, images))


def _mixed_inputs(bucket: Bucket, config: EngineConfig) -> list[Ids]:
    """They have unequal lengths, and fill all but one slot of each segment."""
    lengths, room = [], max(bucket.segment - 1, 1)
    while room:
        lengths.append(min(room - room // 3, config.layout.max_length))
        room -= lengths[-1]
    return _random_ids(lengths * (bucket.tokens // bucket.segment), config)


def _one_pack(bucket: Bucket, config: EngineConfig, longest: int | None = None) -> list[Ids]:
    """Their lengths are equal, so they take one forward however they are packed."""
    length = min(longest or bucket.segment, bucket.segment, config.layout.max_length)
    count = bucket.tokens // bucket.segment * (bucket.segment // length)
    return _random_ids([length] * count, config)


def _random_ids(lengths: list[int], config: EngineConfig) -> list[Ids]:
    random, vocab = np.random.default_rng(0), config.architecture.vocab
    return [random.integers(vocab, size=length, dtype=np.int32) for length in lengths]


def _every_state(ids: Ids, token_types: int) -> Request:
    types = ids % token_types if token_types else None
    return Request(ids, NO_IDS, LAST_STATE, len(ids), token_type_ids=types)


def _scored(ids: Ids, spec: OutputSpec) -> Request:
    return Request(ids, ids[:1], spec, position=len(ids) // 2)


def _image_tower(model: Model) -> Frontend:
    tower = frontend_of(model).image_tower
    assert tower
    return tower


def _outputs(frontend: Frontend, requests: Sequence[Request]) -> TokenOutputs:
    with Call(frontend.client, requests) as call:
        found = {output.request: output.values for output in call}
    return TokenOutputs.concatenate([found[index] for index in range(len(requests))])


def _log_softmax(outputs: TokenOutputs) -> Values:
    return torch.from_numpy(outputs.logits).log_softmax(1).numpy()


class _Checker:
    """`part` finds the encoder in a model, both the device's and the CPU's."""

    def __init__(
        self,
        model: Model,
        config: EngineConfig,
        reference: Reference,
        part: Callable[[Model], Frontend] = frontend_of,
    ) -> None:
        self._frontend, self._reference, self._part = part(model), reference, part
        self._estimator = Estimator(config) if config.capabilities.compiles else None

    def states(self, bucket: Bucket, requests: list[Request]) -> str:
        return self._reference.compare(
            self._run(bucket, requests).hidden_states,
            lambda cpu: _outputs(self._part(cpu), requests).hidden_states,
            relative=True,
        )

    def logits(self, bucket: Bucket, requests: list[Request]) -> str:
        found = _log_softmax(self._run(bucket, requests))
        return self._reference.compare(found, partial(self._logprobs, requests))

    def top(self, bucket: Bucket, requests: list[Request]) -> str:
        """Each value must be the CPU's for the id beside it, and also the CPU's for its rank."""
        found = self._run(bucket, requests)
        ids, top_k = np.column_stack([found.token_ids, found.top_ids]), found.top_ids.shape[1]

        def by_id_and_rank(cpu: Model) -> Values:
            whole = self._logprobs(requests, cpu)
            return np.hstack([np.take_along_axis(whole, ids, 1), -np.sort(-whole)[:, :top_k]])

        values = np.column_stack([found.logprobs, found.top_logprobs, found.top_logprobs])
        return self._reference.compare(values, by_id_and_rank)

    def time(self, label: str, bucket: Bucket, requests: list[Request]) -> Timing:
        seconds = []
        for _ in range(RUNS):
            started = time.perf_counter()
            self._run(bucket, requests)
            seconds.append(time.perf_counter() - started)
        if not (estimator := self._estimator):
            return timing(label, seconds)
        planned = estimator.seconds(launches_of(estimator.steps(requests, bucket)))
        return timing(label, seconds, planned)

    def _run(self, bucket: Bucket, requests: list[Request]) -> TokenOutputs:
        engine = self._frontend.client.engine
        assert isinstance(engine, EncoderEngine)
        engine.only_bucket = bucket
        return _outputs(self._frontend, requests)

    def _logprobs(self, requests: list[Request], cpu: Model) -> Values:
        asked = [replace(each, spec=_LOGITS) for each in requests]
        return _log_softmax(_outputs(self._part(cpu), asked))
