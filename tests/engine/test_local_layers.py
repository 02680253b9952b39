"""Windows and recurrent states, over a back end that checks every row and state that is read."""

from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest

from logitpack.backends.caches import Spare, local_layout
from logitpack.backends.interface import LocalLayout
from logitpack.engine import local_prefill
from logitpack.engine import request as request_module
from logitpack.engine.budget import SPARED_STATES
from logitpack.engine.decode import _common_prefix
from logitpack.families import describe
from tests.engine.test_engine import (
    assert_right,
    engine_of,
    generating,
    random_request,
    run,
    run_random_requests,
    scoring,
    submit,
)
from tests.support.configs import tiny_settings


def random_layout(random, is_recurrent, pack):
    """Its pools are often the smallest that can work."""
    reach, margin, interval, states = map(int, random.integers([0, 0, 1, 1], [6, 3, 4, 4]))
    longest = reach + (margin + 2 * interval + int(random.integers(6))) * is_recurrent
    local = LocalLayout(
        rows=0,
        states=is_recurrent * (2 * states + SPARED_STATES + 2 + int(random.choice([0, 3, 30]))),
        reach=reach,
        longest_tail=longest,
        pack_keys=longest + int(random.choice([0, 10])),
        pack_states=states,
        margin=margin,
        interval=interval,
        period=int(random.integers(4, 30)),
    )
    spare = int(random.choice([0, 0, 8, 100]))
    return replace(local, rows=local.working_rows(pack) + local.held_tail + spare)


@pytest.mark.parametrize("seed", [*range(22), 99, 251])
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_random_arrivals_aborts_evictions_preemptions_and_nans(is_recurrent, seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(request_module, "_PROMISED_TOKENS", random.choice([1, 256]))
    monkeypatch.setattr(local_prefill, "_FALLBACKS_BEFORE_END", (3, 9))
    length = int(random.integers(2, 36))
    buckets = [tuple(random.integers([1, 0], 12).tolist()) for _ in range(random.integers(0, 3))]
    buckets.append((int(random.integers(1, 12)), length - 1))
    engine, _ = engine_of(
        buckets,
        length,
        spare=random.choice([0, 5, 60, 300]),
        keep=random.choice([0, 20, 1000, 1000]),
        static=seed % 4 > 0,
        sequences=int(random.integers(1, 9)),
        overlaps=seed % 2 == 1,
        local=random_layout(random, is_recurrent, max(buckets)[0]),
    )
    trunks = random.integers(2, size=(2, length))

    def make_request(poison):
        """Most requests follow one of two long sequences for a while."""
        request = random_request(random, length, False, poison / 4)
        shared = random.integers(len(request.prompt) + 1)
        request.prompt[:shared] = trunks[random.integers(2), :shared]
        return request

    run_random_requests(engine, random, make_request)


class Workload:
    """An engine with the usual sizes and little to spare, over a back end that checks nothing."""

    def __init__(self, family, static):
        settings = {"sliding_window": 512} if family == "gemma3_text" else {}
        architecture = describe(tiny_settings(family, **settings)).architecture
        local = local_layout(architecture, 20_000, 512, Spare(0, 2048, 16), static)
        self.engine, backend = engine_of(
            [(512, 20_000)], 20_000, 60_000, 80_000, static, local=local
        )
        backend.forward = backend.batches.append
        backend.fold = backend.count_nonfinite = lambda _: iter(())
        backend.logits = lambda slots: np.zeros((len(slots), 5), np.float32)
        self._random, self._fed = np.random.default_rng(0), []

    def ids(self, count):
        return self._random.integers(5, size=count).tolist()

    def run(self, requests):
        self._fed += [[*each.prompt, *each.continuation][:-1] for each in requests]
        submit(self.engine, requests)
        return run(self.engine)

    @property
    def computed_over_distinct(self):
        fed = sorted(self._fed)
        shared = sum(_common_prefix(*map(np.array, pair)) for pair in pairwise(fed))
        return self.engine.stats.tokens_computed / (sum(map(len, fed)) - shared)


@pytest.fixture(params=product(["gemma3_text", "qwen3_5_text"], [False, True]), ids=str)
def work(request):
    return Workload(*request.param)


def test_agents_that_take_turns_compute_each_token_once(work):
    histories = [work.ids(length) for length in (9000, 200, 5000)]
    for _ in range(12):
        for history in histories:
            actions = [work.ids(4) for _ in range(8)]
            work.run([scoring(history, action) for action in actions])
            history += actions[3] + work.ids(40)
    assert work.computed_over_distinct < 1.01


def test_a_shared_prefix_outlasts_long_documents_in_one_call(work):
    prefix = work.ids(1500)
    work.run([scoring(prefix + work.ids(6000), [0]) for _ in range(5)])
    assert work.computed_over_distinct < 1.01


def test_a_prefix_that_separate_calls_share_is_computed_twice_at_most(work):
    prefix = work.ids(3000)
    for _ in range(5):
        work.run([scoring(prefix + work.ids(5000), [0])])
    assert work.engine.stats.tokens_computed <= 2 * 3000 + 5 * 5000


def test_a_new_question_about_a_long_document_goes_on_near_its_end(work):
    document = work.ids(15_000)
    for _ in range(4):
        work.run([scoring(document + work.ids(200), work.ids(3))])
    assert work.computed_over_distinct < 1.05


@pytest.mark.parametrize("question", [20, 300, 1000])
def test_a_second_question_computes_little_of_a_short_document_again(work, question):
    document = work.ids(3000)
    for _ in range(2):
        work.run([scoring(document + work.ids(question), [0])])
    assert work.engine.stats.tokens_computed <= 3000 + 2 * question + max(2 * question, 128)


def test_a_chat_may_part_a_few_tokens_before_its_last_prompt_ends(work):
    chat = work.ids(2000)
    for _ in range(3):
        work.run([generating([*chat, 1, 1, 1, 1], 900)])
        chat += [2, *work.ids(100)]
    assert work.engine.stats.tokens_computed <= 2000 + 3 * (900 + 105)


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_lost_tail_is_computed_again_from_the_last_whole_one(is_recurrent):
    local = LocalLayout(
        rows=200, states=20 * is_recurrent, reach=3, longest_tail=3 + 9 * is_recurrent, pack_keys=12
    )
    local = replace(local, margin=0, interval=2, period=20)
    engine, _ = engine_of(local=local)
    submit(engine, [scoring([1] * 60, [0])])
    run(engine)
    cache = engine.scheduler.cache
    for pool in (cache.local.rows, cache.local.states):
        pool.forget(np.arange(20, 50, dtype=np.int32))
    [request] = submit(engine, [scoring([*[1] * 45, 2], [0])])
    assert_right(request, run(engine))
    assert engine.stats.tokens_computed == 60 + 26
