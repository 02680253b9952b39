"""A request that gives NaN, or whose sampling fails, costs the others next to nothing."""

import itertools
from collections import Counter, defaultdict

import numpy as np
import pytest

from logitpack.engine import head
from logitpack.engine.request import Request
from logitpack.errors import InputError
from logitpack.options import SamplingParams
from tests.engine.test_engine import (
    SCORES,
    assert_no_row_leaks,
    assert_right,
    engine_of,
    generating,
    ints,
    random_request,
    run,
    scoring,
    submit,
)
from tests.standins.symbolic_backend import POISON

PACK = 8


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 5, count).tolist()


def encoding(source, request):
    request.encoder_ids = ints(source)
    return request


def roomy_engine(keep=0):
    return engine_of([(PACK, 512)], length=512, spare=2000, keep=keep)


def serve(engine, good, make_bad=None, waits=True):
    """Run `good` as one call, beside a client that sends one bad request after another.

    It sends the next when it hears of the last, or else at every step. The result is the
    stats when `good` had finished, and the bad requests.
    """
    outputs, sent = defaultdict(list), []
    unfinished = {request.id for request in submit(engine, good)}
    for turn in itertools.count():
        assert turn < 5000
        if make_bad and turn and not (waits and sent and not outputs[sent[-1].id]):
            sent += submit(engine, [make_bad()])
        for output in engine.step():
            outputs[output.id].append(output)
            unfinished -= {output.id} if output.finished else set()
        if not unfinished:
            break
    stats = engine.stats
    for output in run(engine):
        outputs[output.id].append(output)
    for request in (*good, *sent):
        assert_right(request, outputs[request.id])
    assert_no_row_leaks(engine)
    return stats, sent


GOOD = {
    "long prefill": lambda: [scoring(tokens(290), tokens(10))],
    "long generation": lambda: [generating(tokens(10), 60)],
    "samples": lambda: [generating(tokens(3), 20) for _ in range(12)],
    "large call": lambda: [scoring(tokens(12, seed), [1]) for seed in range(40)],
}
BAD = {
    "score": lambda: scoring([4, POISON], [1]),
    "shared prefix": lambda: scoring([*tokens(2), POISON], [1]),
    "prompt": lambda: generating([POISON, 1], 3),  # Its prefill has no output.
    "last token": lambda: generating([POISON], 3),  # Only decode feeds it.
}


@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize("good", GOOD)
def test_a_client_that_sends_nan_again_and_again_costs_little(good, bad):
    alone, _ = serve(roomy_engine()[0], GOOD[good]())
    beside, sent = serve(roomy_engine()[0], GOOD[good](), BAD[bad])
    assert 2 <= len(sent) <= alone.forwards / 12 + 2
    # A bad request runs twice, and may spoil one decode step.
    assert beside.forwards <= alone.forwards + 3 * len(sent)
    own = sum(2 * len(request.prompt) + 4 * (bad == "last token") for request in sent)
    assert beside.tokens_computed - own <= alone.tokens_computed + PACK


@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize("good", ["long prefill", "long generation", "large call"])
def test_a_nan_at_every_step_leaves_others_nearly_half_of_the_forwards(good, bad):
    alone, _ = serve(roomy_engine()[0], GOOD[good]())
    beside, _ = serve(roomy_engine()[0], GOOD[good](), BAD[bad], waits=False)
    assert beside.forwards <= 2.5 * alone.forwards


def test_a_large_call_with_an_encoder_loses_one_pack_to_nans():
    def good():
        return [encoding(tokens(9, seed), scoring([0], [1, 2])) for seed in range(200)]

    alone, _ = serve(roomy_engine()[0], good())
    beside, sent = serve(roomy_engine()[0], good(), lambda: encoding([POISON], scoring([0], [1])))
    assert len(sent) > 3
    assert beside.forwards <= 1.15 * alone.forwards + 4
    assert beside.tokens_computed <= 1.05 * alone.tokens_computed


def test_a_call_full_of_nans_spoils_one_pack_of_another():
    engine, backend = roomy_engine()
    submit(engine, [scoring([POISON, *tokens(6, seed)][::-1], [1]) for seed in range(70)])
    serve(engine, [scoring([7] * 160, [1])])
    assert sum(batch.input_ids.tolist().count(7) for batch in backend.batches) <= 160 + PACK


def test_short_requests_are_answered_soon_under_a_nan_at_every_step():
    engine, _ = engine_of([(32, 64)], spare=2000, keep=0)
    submit(engine, [scoring(tokens(60, seed), [1]) for seed in range(100)])
    born = {}
    for turn in range(100):
        submit(engine, [BAD["score"]()])
        if turn % 3 == 0:
            born[submit(engine, [scoring(tokens(2, turn), [1])])[0].id] = turn
        for output in engine.step():
            assert output.id not in born or output.error is None
            born.pop(output.id, None)
        assert turn - min(born.values(), default=turn) <= 8


def test_the_prefix_cache_outlives_a_nan_that_shares_its_prefix():
    engine, _ = roomy_engine(keep=500)
    serve(engine, [scoring(tokens(100), [1])])
    serve(engine, [scoring([*tokens(100), POISON], [1]), scoring([*tokens(100), 2], [1])])
    assert engine.stats.tokens_computed == 100 + 2 + 1 + 1


def test_a_request_keeps_its_progress_when_a_nan_leaves_its_group():
    engine, _ = roomy_engine()
    stem = tokens(20)
    good = scoring(stem[:1], [*stem[1:], *[1] * 10])  # Some of its outputs come before the NaN.
    stats, _ = serve(engine, [scoring([*stem, 0, POISON], [1]), good])
    assert stats.tokens_computed <= 29 + PACK + 22


def test_an_aborted_request_that_gives_nan_harms_nobody():
    engine, _ = roomy_engine()
    good, bad = submit(engine, [scoring([1] * 30, [1]), scoring([2, POISON], [1])])
    engine.step()
    engine.abort([bad.id])  # It is too small a part of its group to be taken out at once.
    assert_right(good, run(engine))
    assert engine.stats.tokens_computed == 30 + PACK


@pytest.mark.parametrize("seed", range(20))
def test_under_random_nans_no_innocent_token_is_computed_often(seed):
    random, has_encoder = np.random.default_rng(seed), seed % 4 == 0
    engine, backend = engine_of([(PACK, 64)], spare=3000, keep=random.choice([0, 500]))
    # Each good request has a token of its own, so that the forwards show what it cost.
    marks, requests, outputs = itertools.count(100), [], defaultdict(list)
    for turn in itertools.count():
        for _ in range(random.integers(3) if turn < 60 else 0):
            request = random_request(random, 30, has_encoder, poison=0)
            request.prompt[:] = next(marks)
            if random.random() < 0.4:
                request.prompt[:] = POISON
            requests += submit(engine, [request])
        for output in engine.step() if engine.has_requests else ():
            outputs[output.id].append(output)
        if turn >= 60 and not engine.has_requests:
            break
    counts = Counter(token for batch in backend.batches for token in batch.input_ids.tolist())
    for request in requests:
        assert_right(request, outputs[request.id])
        if (mark := request.prompt[0]) != POISON:
            assert counts[mark] <= len(request.prompt) + 2 * PACK + 1
    assert_no_row_leaks(engine)


@pytest.mark.parametrize(
    ("function", "error", "reason"),
    [
        ("sample", InputError("no token is left"), "no token is left"),
        ("sample_candidates", KeyError(7), "choosing its next token failed with KeyError(7)"),
    ],
)
def test_an_exception_in_sampling_fails_only_its_request(function, error, reason, monkeypatch):
    real = getattr(head, function)

    def fail(logits, params, prompt, generated):
        if params.seed == 13 and len(generated) == 2:
            raise error
        return real(logits, params, prompt, generated)

    engine, backend = engine_of()
    if function == "sample":
        backend.sampling_candidates = 0
    monkeypatch.setattr(head, function, fail)
    options = [SamplingParams(max_new_tokens=5, temperature=1.0, seed=n) for n in (12, 13, 14)]
    first, failing, last = submit(
        engine, [Request(ints([1, 2]), ints([]), SCORES, sampling=each) for each in options]
    )
    outputs = defaultdict(list)
    for output in run(engine):
        outputs[output.id].append(output)
    assert [output.finished for output in outputs[failing.id]] == [False, False, True]
    assert outputs[failing.id][-1].error == reason
    for request in (first, last):
        assert_right(request, outputs[request.id])
    assert engine.stats.forwards == 1 + 5
    assert_no_row_leaks(engine)
