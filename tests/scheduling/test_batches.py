import numpy as np
import pytest

from logitpack.scheduling.batches import Request, batches
from logitpack.scheduling.plan import Bucket
from logitpack.scheduling.pool import Pool, Step


@pytest.mark.parametrize("seed", range(20))
def test_each_source_is_encoded_once_and_seen_only_by_its_own_requests(seed):
    random = np.random.default_rng(seed)

    def ids(longest):
        return random.integers(0, 2, random.integers(1, longest + 1)).astype(np.int32)

    requests = [Request(ids(5), 0, source=ids(4)) for _ in range(30)]
    encoded, answered = [], []
    for batch in batches(requests, [Bucket(4, 5)], encoder_tokens=9):
        tokens, segments = batch.sources.vectors[0], batch.sources.segments
        assert len(tokens) <= 9
        encoded += [tuple(tokens[segments == each]) for each in np.unique(segments)]
        for pack in batch.packs():
            first, end = pack.memory_spans
            for read, slot in zip(pack.reads, pack.wanted[pack.read_rows], strict=True):
                place = batch.plan.first_reads.searchsorted(read, "right") - 1
                request = requests[batch.indices[place]]
                assert list(tokens[(first <= slot) & (slot < end)]) == list(request.source)
                assert pack.input_ids[slot] == request.ids[read - batch.plan.first_reads[place]]
                answered.append(batch.indices[place])
    assert sorted(encoded) == sorted({tuple(each.source) for each in requests})
    assert list(np.bincount(answered)) == [len(each.ids) for each in requests]


def test_a_shared_row_is_free_when_its_last_holder_lets_go():
    pool = Pool(4)
    rows = pool.share(pool.take(3))
    pool.release(rows)
    assert pool.free == 1
    pool.release(rows[1:])
    assert list(pool.take(2)) == [1, 2]


def test_a_step_tells_who_sees_each_row():
    paths = [np.array(rows, np.int32) for rows in ([0, 1, 5], [0, 2], [4])]
    step = Step.of([7, 8, 9], paths, None)
    assert step.vectors.tolist() == [[7, 8, 9], [2, 1, 0], [5, 2, 4]]
    assert step.spans.T.tolist() == [
        [0, 2, 0],
        [0, 1, 1],
        [1, 2, 1],
        [0, 0, 0],
        [2, 3, 0],
        [0, 1, 2],
    ]
