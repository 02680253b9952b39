import numpy as np
import pytest

from logitpack.engine.replicas import Router
from logitpack.engine.request import OutputSpec, Request


def requests_of(sequences, source=None):
    nothing, spec = np.empty(0, np.int32), OutputSpec(logits=True)
    return [
        Request(np.array(ids, np.int32), nothing, spec, encoder_ids=source) for ids in sequences
    ]


def shares(router, requests):
    parts = {}
    for index, replica, _ in router.route(requests):
        parts.setdefault(replica, []).append(index)
    router.loads = [0] * len(router.loads)
    return parts


def prefixes(sequences):
    return {tuple(ids[:length]) for ids in sequences for length in range(1, len(ids) + 1)}


@pytest.mark.parametrize("seed", range(20))
def test_replicas_get_even_runs_of_the_sorted_sequences(seed):
    random = np.random.default_rng(seed)
    sequences = [random.integers(3, size=random.integers(1, 30)).tolist() for _ in range(200)]
    replicas = int(random.integers(2, 9))
    parts = list(shares(Router(replicas, 16, 1000), requests_of(sequences)).values())

    assert len(parts) == replicas
    assert [i for part in parts for i in part] == sorted(range(200), key=sequences.__getitem__)
    for part in parts:
        work = len(prefixes([sequences[i] for i in part]))
        assert abs(work - len(prefixes(sequences)) / replicas) <= 2 * 30


def test_work_for_one_pack_is_not_split():
    assert shares(Router(24, 512, 1000), requests_of([[7] * 205, [5] * 205])) == {0: [1, 0]}


def test_candidates_stay_with_their_encoder_input():
    sources = [np.array([9] * 50 + [last], np.int32) for last in range(4)]
    requests = [each for source in sources for each in requests_of([[0, 1], [0, 2]], source)]
    assert sorted(shares(Router(4, 16, 1000), requests).values()) == [
        [0, 1],
        [2, 3],
        [4, 5],
        [6, 7],
    ]


def test_a_request_goes_to_the_replica_that_holds_its_prefix():
    router, system = Router(3, 16, 1000), [1] * 100
    histories = [system + [turn] * 300 for turn in (2, 3, 4)]
    first = shares(router, requests_of(histories))
    assert len(first) == 3
    for replica, (index,) in first.items():
        actions = [[*histories[index], 5, 5, action] for action in range(8)]
        assert shares(router, requests_of(actions)) == {replica: list(range(8))}


def test_a_cached_prefix_does_not_draw_a_large_call_to_one_replica():
    router, examples = Router(4, 16, 1000), [1] * 100
    shares(router, requests_of([examples]))
    questions = [examples + [first] * 50 for first in range(2, 402)]
    assert all(90 < len(part) < 110 for part in shares(router, requests_of(questions)).values())
