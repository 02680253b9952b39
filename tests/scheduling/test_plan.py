import numpy as np
import pytest

from logitpack.scheduling import _scheduler
from logitpack.scheduling.plan import Bucket, Plan


def ints(*values):
    return np.array(values, np.int32)


def forest(random):
    """Few distinct tokens, so that sequences share prefixes, repeat and contain each other."""
    alphabet, longest = random.integers(1, 4), random.integers(1, 14)
    lengths = random.integers(0, longest + 1, random.integers(0, 12))
    return [random.integers(1, alphabet + 1, length).astype(np.int32) for length in lengths]


def replay(plan):
    """Follow the masks as a graph does, and give the tokens that each filled slot sees."""
    cache, seen = {}, []
    for pack in plan:
        size = pack.bucket.tokens
        assert pack.start_ids.max() <= pack.bucket.cache_rows
        views = []
        for slot in range(size):
            own = [key for key in range(slot + 1) if slot < pack.end_ids[key]]
            keys = [(row, cache[row]) for row in range(pack.start_ids[slot])]
            keys += [(pack.cache_ids[key], pack.input_ids[key]) for key in own]
            assert [position for position, _ in keys] == list(range(pack.cache_ids[slot] + 1))
            views.append(tuple(token for _, token in keys))
            assert slot < pack.filled or own == [slot]
            assert slot < pack.filled or pack.end_ids[slot] == slot + 1
        for slot in np.flatnonzero(pack.end_ids > size):
            cache[pack.cache_ids[slot]] = pack.input_ids[slot]
        seen.append((pack, views[: pack.filled]))
    return seen


@pytest.mark.parametrize("seed", range(8))
def test_each_slot_sees_exactly_its_own_prefix(seed):
    random = np.random.default_rng(seed)
    for _ in range(150):
        sequences = forest(random)
        firsts = [random.integers(0, len(each) + 1) for each in sequences]
        buckets = [Bucket(*random.integers([1, 0], 9)) for _ in range(random.integers(0, 3))]
        plan = Plan(sequences, firsts, [*buckets, Bucket(random.integers(1, 9), 13)])
        seen = replay(plan)

        prefixes = {tuple(each[: n + 1]) for each in sequences for n in range(len(each))}
        assert [view for _, views in seen for view in views] == sorted(prefixes)
        assert plan.distinct == len(prefixes)
        assert all(pack.filled == pack.bucket.tokens for pack, _ in seen[:-1])
        assert list(plan.order) == sorted(range(len(sequences)), key=lambda i: list(sequences[i]))

        asked = zip(sequences, firsts, strict=True)
        wanted = [tuple(each[: n + 1]) for each, first in asked for n in range(first, len(each))]
        found = [
            (read, views[pack.wanted[row]])
            for pack, views in seen
            for read, row in zip(pack.reads, pack.read_rows, strict=True)
        ]
        assert sorted(found) == list(enumerate(wanted))


def test_three_sequences_in_two_packs():
    first, second = Plan([ints(1, 2, 3), ints(1, 2, 4, 5), ints(6, 7)], [0, 0, 0], [Bucket(4, 4)])
    vectors = [
        [list(each) for each in (pack.input_ids, pack.cache_ids, pack.start_ids, pack.end_ids)]
        for pack in (first, second)
    ]
    assert vectors[0] == [[1, 2, 3, 4], [0, 1, 2, 2], [0, 0, 0, 0], [5, 5, 3, 5]]
    assert vectors[1] == [[5, 6, 7, 1], [3, 0, 1, 0], [3, 0, 0, 0], [1, 3, 3, 4]]


def test_a_pack_runs_in_the_cheapest_bucket_that_holds_it():
    small, shallow, deep = Bucket(2, 4), Bucket(8, 4), Bucket(8, 64)
    sequences = [np.arange(15, dtype=np.int32), ints(1, 1, 1)]
    packs = Plan(sequences, [0, 0], [deep, small, shallow])
    assert [pack.bucket for pack in packs] == [shallow, deep, small]


def test_depth_costs_no_stack():
    deep = np.zeros(1_000_000, np.int32)
    plan = Plan([deep, deep[:-1], deep], [len(deep) - 1] * 3, [Bucket(4096, len(deep))])
    assert plan.distinct == len(deep)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": ints(1, 2)}, "add up"),
        ({"lengths": ints(4, -1)}, "negative length"),
        ({"lengths": ints(2**31 - 1, 1)}, "longer than any"),
        ({"first_wanted": ints(3, 0)}, "first_wanted outside"),
        ({"first_wanted": ints(0, -1)}, "first_wanted outside"),
        ({"first_wanted": ints(0)}, "one entry per sequence"),
        ({"buckets": ints()}, "pairs"),
        ({"buckets": ints(4, 4, 4)}, "pairs"),
        ({"buckets": ints(0, 4)}, "at least one token"),
        ({"buckets": ints(2**31 - 1, 4)}, "fewer than"),
        ({"tokens": np.arange(3)}, "int32"),
        ({"tokens": ints(1, 2, 3)[None]}, "flat"),
        ({"tokens": ints(1, 0, 2, 0, 3)[::2]}, "contiguous"),
        ({"tokens": [1, 2, 3]}, "bytes-like"),
    ],
)
def test_the_extension_checks_what_it_is_given(change, message):
    arguments = {
        "tokens": ints(1, 2, 3),
        "lengths": ints(2, 1),
        "first_wanted": ints(0, 0),
        "buckets": ints(4, 4),
    }
    with pytest.raises((TypeError, ValueError), match=message):
        _scheduler.plan(*(arguments | change).values())
