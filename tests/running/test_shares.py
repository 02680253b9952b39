import numpy as np
import pytest

from logitpack.running.replicas.shares import shares
from logitpack.scheduling.batches import Request


def requests_of(sequences, source=None):
    return [Request(np.array(ids, np.int32), 0, source=source) for ids in sequences]


def prefixes(sequences):
    return {tuple(ids[:length]) for ids in sequences for length in range(1, len(ids) + 1)}


@pytest.mark.parametrize("seed", range(20))
def test_shares_are_even_runs_of_the_sorted_sequences(seed):
    random = np.random.default_rng(seed)
    sequences = [random.integers(3, size=random.integers(1, 30)).tolist() for _ in range(200)]
    replicas = int(random.integers(2, 9))
    parts = shares(requests_of(sequences), replicas, pack=16)

    assert len(parts) == replicas
    assert [i for part in parts for i in part] == sorted(range(200), key=sequences.__getitem__)
    for part in parts:
        work = len(prefixes([sequences[i] for i in part]))
        assert abs(work - len(prefixes(sequences)) / replicas) <= 2 * 30


def test_work_for_one_pack_is_not_split():
    assert shares(requests_of([[7] * 205, [5] * 205]), 24, pack=512) == [[1, 0]]
    assert shares([], 24, pack=512) == []


def test_candidates_stay_with_their_encoder_input():
    sources = [np.array([9] * 50 + [last], np.int32) for last in range(4)]
    requests = [each for source in sources for each in requests_of([[0, 1], [0, 2]], source)]
    assert sorted(shares(requests, 4, pack=16)) == [[0, 1], [2, 3], [4, 5], [6, 7]]
