"""The engine's logic, over a back end that checks every key that every token sees."""

import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from logitpack.backends.interface import Bucket, Layout
from logitpack.engine import request as request_module
from logitpack.engine.engine import LocalEngine
from logitpack.engine.kv_cache import KVCacheManager, empty_prefix
from logitpack.engine.request import OutputSpec, Request, TokenOutputs
from logitpack.engine.sampler import sample
from logitpack.options import SamplingParams
from tests.standins.symbolic_backend import (
    POISON,
    VOCAB,
    AsyncSymbolicBackend,
    SymbolicBackend,
    logits_after,
)

SCORES = OutputSpec(top_k=1)
_numbers = itertools.count(1)


def ints(values):
    return np.array(values, np.int32)


def engine_of(
    buckets=((8, 64),),
    length=64,
    spare=200,
    keep=200,
    static=True,
    sequences=4,
    overlaps=False,
    local=None,
):
    rows = length + max(buckets)[0] + spare
    layout = Layout(
        dtype=torch.float32,
        tp_degree=1,
        max_length=length,
        buckets=tuple(sorted(Bucket(*each) for each in buckets)),
        decode_buckets=(Bucket(sequences, rows),),
        cache_rows=rows,
        layers_per_graph=None,
        local=local,
    )
    backend = (AsyncSymbolicBackend if overlaps else SymbolicBackend)(layout, static)
    return LocalEngine(backend, layout, keep, overlaps), backend


def submit(engine, requests):
    number = next(_numbers)
    for index, request in enumerate(requests):
        request.id = number, index
    engine.submit(requests)
    return requests


def scoring(prompt, continuation):
    return Request(ints(prompt), ints(continuation), SCORES)


def generating(prompt, count):
    return Request(ints(prompt), ints([]), SCORES, sampling=SamplingParams(max_new_tokens=count))


def run(engine):
    outputs = []
    while engine.has_requests:
        outputs += engine.step()
    return outputs


def assert_right(request, outputs):
    source = () if request.encoder_ids is None else request.encoder_ids
    if POISON in (*source, *request.prompt):
        assert "NaN" in outputs[-1].error
        return
    assert outputs[-1].error is None
    assert [each.finished for each in outputs] == [False] * (len(outputs) - 1) + [True]
    found = TokenOutputs.concatenate([each.values for each in outputs])
    tokens, params = request.continuation.tolist(), request.sampling
    while params and len(tokens) < params.max_new_tokens and not any(map(params.is_eos, tokens)):
        logits = logits_after(source, [*request.prompt, *tokens])
        tokens.append(sample(logits, params, request.prompt, tokens))
    if request.last_sampling:
        prompt = ints([*request.prompt, *tokens[:-1]])
        tokens[-1] = sample(logits_after(source, prompt), request.last_sampling, prompt, [])
    whole, first = [*request.prompt, *tokens], len(request.prompt) - request.prompt_outputs
    ends = range(first, len(whole) - bool(tokens))
    logits = np.stack([logits_after(source, whole[: end + 1]) for end in ends])
    if request.spec.logits:
        np.testing.assert_array_equal(found.logits, logits)
    if request.spec.top_k:
        spec = request.spec
        logprobs = torch.from_numpy(logits / spec.temperature).log_softmax(1).numpy()
        assert found.token_ids.tolist() == tokens
        np.testing.assert_allclose(found.logprobs, logprobs[range(len(ends)), tokens], atol=1e-5)
        order = (-logits).argsort(1)
        top = [spec.alternatives] * len(ends) if spec.alternatives else order[:, : spec.top_k]
        np.testing.assert_array_equal(found.top_ids, top)
        listed = np.take_along_axis(logprobs, found.top_ids, 1)
        np.testing.assert_allclose(found.top_logprobs, listed, atol=1e-5)
        assert (found.entropies is not None, found.ranks is not None) == (spec.entropy, spec.ranks)
        if spec.entropy:
            entropies = -(np.exp(logprobs) * logprobs).sum(1)
            np.testing.assert_allclose(found.entropies, entropies, atol=1e-5)
        if spec.ranks:
            assert found.ranks.tolist() == (order.argsort(1)[range(len(ends)), tokens] + 1).tolist()


def assert_no_row_leaks(engine):
    cache = engine.scheduler.cache
    assert cache.available == cache.rows
    assert cache.idle == cache._is_cached.sum() <= cache.capacity
    for pool in (cache.local.rows, cache.local.states) if cache.local else ():
        assert pool.available == pool.size
        assert not pool._holders.any()


def random_request(random, length, has_encoder, poison):
    def ids(least, most):
        return random.integers(0, 2, random.integers(least, most + 1)).astype(np.int32)

    prompt, source = ids(1, length - 1), ids(1, length // 2) if has_encoder else None
    if random.random() < poison:
        spoilt = source if has_encoder and random.random() < 0.5 else prompt
        spoilt[random.integers(len(spoilt))] = POISON
    room, kind = length - len(prompt), int(random.integers(5))
    spec = SCORES if random.random() < 0.7 else OutputSpec(random.integers(1, 4), kind % 2 == 0)
    if kind < 2:
        spec = spec._replace(ranks=random.random() < 0.3, temperature=random.choice([1, 1, 1, 0.5]))
        request = Request(prompt, ids(1, room + 1), spec, encoder_ids=source)
        if random.random() < 0.2:
            request.last_sampling = SamplingParams(temperature=2.0, seed=int(random.integers(99)))
        return request
    if kind == 2:
        logits = OutputSpec(logits=True)
        return Request(
            prompt, ids(0, 0), logits, int(random.integers(len(prompt))) + 1, encoder_ids=source
        )
    params = SamplingParams(
        max_new_tokens=int(random.integers(1, room + 1)),
        eos_token_ids=frozenset([VOCAB - 1] * (kind == 3)),
        temperature=random.choice([0.0, 2.0]),
        seed=int(random.integers(99)),
    )
    spec = spec._replace(
        logits=random.random() < 0.2, alternatives=(3, 0) * (random.random() < 0.2)
    )
    return Request(prompt, ids(0, 0), spec, sampling=params, encoder_ids=source)


@pytest.mark.parametrize("seed", range(60))
def test_random_arrivals_aborts_evictions_preemptions_and_nans(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr("logitpack.engine.decode._STEPS_AHEAD", 3 if seed % 5 else 256)
    monkeypatch.setattr(request_module, "_PROMISED_TOKENS", random.choice([1, 256]))
    length, has_encoder = int(random.integers(2, 14)), seed % 3 == 0
    buckets = [tuple(random.integers([1, 0], 9).tolist()) for _ in range(random.integers(0, 3))]
    engine, backend = engine_of(
        [*buckets, (int(random.integers(1, 9)), length - 1)],
        length,
        spare=random.choice([0, 5, 60]) + length * has_encoder,
        keep=random.choice([0, 4, 20, 1000]),
        static=seed % 4 > 0,
        sequences=int(random.integers(1, 9)),
        overlaps=seed % 2 == 1,
    )
    backend.shows_source = seed % 7 > 0
    run_random_requests(engine, random, partial(random_request, random, length, has_encoder))


def run_random_requests(engine, random, make_request):
    requests, outputs, poison = {}, {}, random.choice([0, 0, 0.05, 0.4])
    for turn in itertools.count():
        assert turn < 20_000
        if turn < 80 and random.random() < 0.25:
            count = random.choice([1, 3, 12])
            new = [make_request(poison) for _ in range(count)]
            for request in new:
                request.salt = int(random.random() < 0.1)
            requests |= {request.id: request for request in submit(engine, new)}
        if requests and random.random() < 0.1:
            aborted = [key for key in requests if random.random() < 0.2]
            engine.abort(aborted)
            requests = {key: each for key, each in requests.items() if key not in aborted}
        if random.random() < 0.02:
            engine.reset_prefix_cache()
        for output in engine.step() if engine.has_requests else ():
            outputs.setdefault(output.id, []).append(output)
            assert output.id in requests
            if output.finished:
                assert_right(requests.pop(output.id), outputs.pop(output.id))
        if not engine.has_requests:
            assert not requests
            assert_no_row_leaks(engine)
            if turn > 80:
                break


def test_the_example_in_the_design_page():
    engine, backend = engine_of([(4, 8)], length=8, keep=0)
    sequences = [[1, 2, 3], [1, 2, 4, 5], [6, 7]]
    submit(engine, [Request(ints(each), ints([]), OutputSpec(logits=True)) for each in sequences])
    run(engine)
    first, second = backend.batches
    assert (first.input_ids.tolist(), second.input_ids.tolist()) == ([1, 2, 3, 4], [5, 6, 7])
    assert np.stack(first.own[1:]).tolist() == [[0, 1, 2, 3], [4, 4, 3, 4], [0, 1, 2, 2]]
    assert np.stack(second.own[1:]).tolist() == [[0, 1, 2], [1, 3, 3], [3, 0, 1]]
    assert np.stack(second.cached[1:]).tolist() == [[0, 0, 0], [1, 1, 1], [0, 1, 2]]
    assert second.cached.rows.tolist() == first.own.rows[[0, 1, 3]].tolist()


def test_a_pack_runs_in_the_smallest_bucket_that_holds_it():
    engine, backend = engine_of([(2, 4), (8, 4), (8, 64)])
    submit(engine, [scoring(range(15), [0]), scoring([1, 1, 1], [0])])
    run(engine)
    assert [batch.bucket for batch in backend.batches] == [(8, 4), (8, 64), (2, 4)]


def test_requests_with_different_cached_prefixes_share_a_forward():
    engine, backend = engine_of()
    histories = [[first] * 15 for first in range(4)]
    submit(engine, [scoring(each, [0]) for each in histories])
    run(engine)
    before = len(backend.batches)
    for history in histories:
        submit(engine, [scoring([*history, 4, 4], [0])])
    run(engine)
    assert [len(batch.input_ids) for batch in backend.batches[before:]] == [8]
    assert engine.stats.tokens_cached == 60


@pytest.mark.parametrize(
    "long",
    [
        lambda: [generating([1], 60)],
        lambda: [generating([seed % 5, seed // 5] * 10, 40) for seed in range(100)],
        lambda: [scoring([seed % 5, seed // 5] * 30, [0]) for seed in range(100)],
    ],
)
def test_a_short_score_waits_at_most_two_forwards(long):
    for delay in range(1, 30):
        engine, backend = engine_of()
        submit(engine, long())
        for _ in range(delay):
            engine.step()
        (short,), before = submit(engine, [scoring([4, 4], [3])]), len(backend.batches)
        while short.id not in [output.id for output in engine.step()]:
            pass
        assert len(backend.batches) - before <= 2


def test_a_large_call_keeps_only_what_it_shared():
    engine, _ = engine_of(keep=50)
    submit(engine, [scoring([*[1] * 10, first, *[2] * 10], [0]) for first in range(10)])
    run(engine)
    assert engine.scheduler.cache.idle == 10


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    engine, _ = engine_of(keep=25)
    computed = []
    for first in (0, 1, 0, 2, 0, 1):
        before = engine.stats.tokens_computed
        submit(engine, [scoring([first] * 10, [0])])
        run(engine)
        computed.append(engine.stats.tokens_computed - before)
    assert computed == [10, 10, 0, 10, 0, 5]


def test_a_full_cache_is_sorted_once_for_many_evictions(monkeypatch):
    cache, sorts = KVCacheManager(1000, 1000), []
    idle_rows = cache._idle_rows
    monkeypatch.setattr(cache, "_idle_rows", lambda: sorts.append(1) or idle_rows())
    for first in range(300):
        rows = cache.allocate(10)
        assert rows.tolist() == [(10 * first + n) % 1000 for n in range(10)]
        cache.insert(empty_prefix(0), ints([]), ints([first] * 10), ints(range(10)), rows)
        cache.release(rows)
    assert len(sorts) == 2


def test_encoder_inputs_with_one_checksum_share_no_rows(monkeypatch):
    monkeypatch.setattr("logitpack.engine.kv_cache.zlib", SimpleNamespace(crc32=lambda _: 7))
    engine, _ = engine_of()
    for source in [[1, 2, 3], [1, 2, 4], [1, 2], [1, 2, 3], [1, 2, 3], [1, 2, 4]]:
        request = Request(ints([0]), ints([1, 2]), SCORES, encoder_ids=ints(source))
        submit(engine, [request])
        assert_right(request, run(engine))
    assert engine.stats.tokens_cached == 3 + 2


def test_aborted_requests_are_not_computed():
    engine, _ = engine_of()
    requests = submit(engine, [scoring([first] * 60, [0]) for first in range(5)])
    engine.step()
    engine.abort([request.id for request in requests[:4]])
    assert [output.id for output in run(engine)] == [requests[4].id]
    assert engine.stats.tokens_computed == 8 + 60


def test_each_encoder_input_is_encoded_once_even_across_calls():
    engine, backend = engine_of()
    for _ in range(2):
        requests = [scoring([0], [token, 1]) for token in range(3) for _ in range(4)]
        for index, request in enumerate(requests):
            request.encoder_ids = ints([1] * (1 + index % 4))
        submit(engine, requests)
        run(engine)
    assert sum(len(each.input_ids) for each in backend.batches if each.phase == "encoder") == 10
