"""One call sees one set of weights, whatever updates and interrupts come while it runs."""

import asyncio
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial

import numpy as np
import pytest

import logitpack
from tests.engine.test_client import before_each_forward, interrupted
from tests.support.models import reference_logprobs, reference_outputs, tiny_model, tiny_tokenizer
from tests.support.requests import branching_pairs, random_ids

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
SAMPLING = {"temperature": 1.0, "seed": 1, "eos_token_ids": []}
TEXTS = [random_ids(9, seed) for seed in range(6)]
VERSIONS = range(3)


@cache
def source(version):
    return tiny_model("llama", seed=version, num_hidden_layers=1)


def versions_of(results):
    """Those under which transformers gives all these scores or generations."""

    def is_right(version, result):
        expected = reference_logprobs(source(version), result.context_ids, result.token_ids)
        return np.allclose(result.token_logprobs, expected, atol=1e-4, rtol=0)

    return {each for each in VERSIONS if all(is_right(each, result) for result in results)}


def versions_of_chunks(prompt, chunks):
    tokens = np.concatenate([each.token_ids for each in chunks])
    logprobs = np.concatenate([each.token_logprobs for each in chunks])
    whole = logitpack.Score(
        context_ids=prompt, token_ids=tokens, token_logprobs=logprobs, is_greedy=False
    )
    return versions_of([whole])


@cache
def mean_states(version):
    states = (reference_outputs(source(version), ids).hidden_states[-1][0] for ids in TEXTS)
    return np.stack([each.mean(0).numpy() for each in states])


def versions_of_vectors(vectors):
    return {each for each in VERSIONS if np.allclose(vectors, mean_states(each), atol=1e-4)}


@pytest.fixture
def model(monkeypatch):
    """Each text of `embed` is a batch, and each few rows of `compare` are a call."""
    monkeypatch.setattr("logitpack.api.pool._BATCH_NUMBERS", 1)
    monkeypatch.setattr("logitpack.api.logits._MOST_ROWS", 4)
    with logitpack.from_transformers(source(0), tiny_tokenizer(), device="cpu", buckets=[16]) as m:
        yield m


def update(model, version):
    model.update_weights(source(version).state_dict())


def overlapped(model, monkeypatch, call):
    """`call`'s result, when another thread asks for an update during its first forward."""
    with ThreadPoolExecutor(1) as thread:
        updates = []

        def ask_for_update(_):
            if not updates:
                updates.append(thread.submit(update, model, 1))
                while not model._client._priority_lock.locked():
                    threading.Event().wait(0.001)

        before_each_forward(monkeypatch, ask_for_update)
        result = call()
        updates[0].result()
    assert versions_of(model.score([([5], [6, 7])])) == {1}
    return result


def test_an_embedding_of_many_batches_finishes_before_an_update(model, monkeypatch):
    vectors = overlapped(model, monkeypatch, lambda: model.embed(TEXTS, "mean"))
    assert versions_of_vectors(vectors) == {0}


def test_a_comparison_finishes_before_an_update(model, monkeypatch):
    found = overlapped(model, monkeypatch, lambda: logitpack.compare(model, model, TEXTS))
    for each in found:
        expected = reference_logprobs(source(0), each.context_ids, each.token_ids)
        np.testing.assert_allclose(
            [each.base_logprobs, each.other_logprobs], [expected] * 2, atol=1e-4
        )


def test_corrected_surprisal_finishes_before_an_update(model, monkeypatch):
    call = partial(model.surprisal, ["the cat sat on the mat and ran"] * 2, bow_correction=True)
    expected = call()
    for found, alone in zip(overlapped(model, monkeypatch, call), expected, strict=True):
        np.testing.assert_allclose(found.surprisals, alone.surprisals, atol=1e-4)


def test_a_stream_keeps_its_weights_wherever_ctrl_c_interrupts_an_update(model):
    for count in range(1, 100_000, 41):
        update(model, 0)
        stream = model.stream([9], max_new_tokens=5, **SAMPLING)
        chunks = [next(stream)]
        in_time, _ = interrupted(count, lambda: update(model, 1))
        update(model, 2)
        chunks += stream
        assert (len(chunks), versions_of_chunks([9], chunks)) == (5, {0})
        if not in_time:
            break
    assert count > 1000


@pytest.mark.parametrize("seed", range(6))
def test_random_calls_streams_updates_and_interrupts(model, seed, monkeypatch):
    """The main thread is interrupted at random, while a thread and an event loop make calls too."""
    monkeypatch.setattr("logitpack.engine.client._MOST_UNREAD", [2, 1000][seed % 2])
    rng, done, pairs = random.Random(seed), threading.Event(), branching_pairs(3, seed)
    generate = partial(model.generate, [[9], [7, 8]], max_new_tokens=4, n=2, **SAMPLING)
    calls = [
        (partial(model.score, pairs), versions_of),
        (partial(model.embed, TEXTS, "mean"), versions_of_vectors),
        (generate, versions_of),
    ]

    def blocking():
        found = []
        while not done.is_set():
            found += [(call(), judge) for call, judge in calls]
            done.wait(0.02)
        return found

    async def asynchronous():
        found = []
        while not done.is_set():
            stream = model.stream_batch([[9], [7, 8]], max_new_tokens=4, **SAMPLING)
            work = model.score_async(pairs), model.embed_async(TEXTS, "mean")
            results = await asyncio.gather(*work, stream.results_async())
            found += zip(results, (versions_of, versions_of_vectors, versions_of), strict=True)
            await asyncio.sleep(0.02)
        return found

    def perhaps_interrupted(call):
        results = []
        interrupted(rng.choice([10**9, rng.randrange(1, 1500)]), lambda: results.append(call()))
        return results

    def current():
        (version,) = versions_of(model.score([([5], [6, 7])]))
        return version

    streams, version = [], 0
    with ThreadPoolExecutor(2) as threads:
        others = threads.submit(blocking), threads.submit(asyncio.run, asynchronous())
        try:
            for _ in range(60):
                action = rng.randrange(4)
                if action == 0:
                    call, judge = rng.choice(calls)
                    assert all(judge(each) == {version} for each in perhaps_interrupted(call))
                elif action == 1:
                    new, old = rng.choice(VERSIONS), version
                    finished = perhaps_interrupted(partial(update, model, new))
                    version = current()
                    assert version in ({new} if finished else {old, new})
                elif action == 2:
                    stream = model.stream([9], max_new_tokens=12, **SAMPLING)
                    streams.append((stream, [next(stream)], version))
                elif streams:
                    stream, chunks, started = streams.pop(rng.randrange(len(streams)))
                    chunks += stream
                    assert (len(chunks), versions_of_chunks([9], chunks)) == (12, {started})
        finally:
            done.set()
        results = [each for other in others for each in other.result(timeout=120)]
    for result, judge in rng.sample(results, min(len(results), 40)):
        assert len(judge(result)) == 1
    for stream, chunks, started in streams:
        assert versions_of_chunks([9], [*chunks, *stream]) == {started}
    update(model, 0)
    assert model.status.unfinished == 0
    assert not model._client.engine.has_requests


def test_a_replica_never_runs_a_call_on_half_of_an_update(monkeypatch):
    def interrupted_halfway(weights):
        monkeypatch.undo()
        load(itertools.islice(weights, 4))
        waiting.append(thread.submit(model.score, [([5], [6, 7])]))
        while not model.status.unfinished:
            threading.Event().wait(0.001)
        # The next update takes the engine before the waiting call can.
        monkeypatch.setattr(type(model._client), "_is_busy", True)
        raise KeyboardInterrupt

    options = {"device": "cpu", "dp_degree": 2, "buckets": [16]}
    with (
        logitpack.from_transformers(source(0), **options) as model,
        ThreadPoolExecutor(1) as thread,
    ):
        load, waiting = model._client.engine.load, []
        monkeypatch.setattr(model._client.engine, "load", interrupted_halfway)
        with pytest.raises(KeyboardInterrupt):
            update(model, 1)
        update(model, 2)
        monkeypatch.undo()
        assert versions_of(waiting[0].result()) == {1}


def test_an_update_that_waits_goes_before_new_comparisons(model):
    with ThreadPoolExecutor(2) as threads:
        with model._client.holding_weights():
            updating = threads.submit(update, model, 1)
            while not model._client._updaters:
                threading.Event().wait(0.001)
            later = threads.submit(logitpack.compare, model, model, TEXTS[:1])
            assert not wait([updating, later], timeout=0.3).done
        (found,) = later.result()
    expected = reference_logprobs(source(1), found.context_ids, found.token_ids)
    np.testing.assert_allclose(found.base_logprobs, expected, atol=1e-4)
