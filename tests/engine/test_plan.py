import numpy as np
import pytest
import torch
from torch.distributions import Categorical

from logitpack.arrays import NO_ROW
from logitpack.backends.interface import ShardSummaries
from logitpack.engine import _planner
from logitpack.engine.head import Distributions
from logitpack.engine.kv_cache import KVCacheManager, empty_prefix
from logitpack.engine.plan import Plan
from logitpack.engine.request import OutputSpec, Request
from logitpack.layers import vocabulary
from logitpack.options import SamplingParams

SCORES = OutputSpec(top_k=1)


def ints(*values):
    return np.array(values, np.int32)


def forest(random):
    """Few distinct tokens, so that sequences share prefixes, repeat and contain each other."""
    alphabet, longest = random.integers(1, 4), random.integers(1, 8)

    def ids():
        return random.integers(1, alphabet + 1, random.integers(1, longest + 1)).astype(np.int32)

    prompts = [ids() for _ in range(3)]
    kinds = [
        lambda prompt: Request(prompt, ids(), SCORES),
        lambda prompt: Request(
            prompt, ints(), OutputSpec(logits=True), random.choice([1, len(prompt)])
        ),
        lambda prompt: Request(prompt, ints(), SCORES, sampling=SamplingParams(max_new_tokens=1)),
    ]
    return [
        kinds[random.integers(3)](prompts[random.integers(3)] if random.random() < 0.6 else ids())
        for _ in range(random.integers(1, 30))
    ]


@pytest.mark.parametrize("seed", range(8))
def test_a_plan_is_the_prefix_tree_in_depth_first_order(seed):
    random = np.random.default_rng(seed)
    for _ in range(100):
        requests = forest(random)
        wholes = [(*each.prompt, *each.continuation) for each in requests]
        fed = [whole[: each.length] for whole, each in zip(wholes, requests, strict=True)]
        plan = Plan(requests)

        nodes = range(len(plan))
        ancestors = [[a for a in range(node + 1) if node < plan.end_ids[a]] for node in nodes]
        prefixes = [tuple(plan.input_ids[each]) for each in ancestors]
        assert prefixes == sorted({ids[: n + 1] for ids in fed for n in range(len(ids))})
        assert list(plan.cache_ids) == [len(each) - 1 for each in prefixes]
        assert list(plan.order) == sorted(range(len(fed)), key=fed.__getitem__)
        assert [prefixes[stop - 1] if stop else () for stop in plan.stops] == sorted(fed)
        users = [sum(ids[: len(prefix)] == prefix for ids in fed) for prefix in prefixes]
        assert list(plan.is_shared(np.arange(len(plan), dtype=np.int32))) == [n > 1 for n in users]

        wanted = [
            (fed[index][: position + 1], index, position - each.first_wanted)
            for index, each in enumerate(requests)
            for position in range(each.first_wanted, each.length)
        ]
        reads = zip(*plan.reads(0, len(plan)), strict=True)
        assert [(prefixes[node], index, read) for node, index, read in reads] == wanted


def test_a_shared_prompt_is_stored_once():
    prompt = np.zeros(1_000_000, np.int32)
    plan = Plan([Request(prompt, ints(token, 0), SCORES) for token in range(3000)])
    assert len(plan) == len(prompt) + 3000
    assert len(plan._tokens) < 3 * len(prompt)


@pytest.mark.parametrize(
    ("tokens", "sequence", "message"),
    [
        (ints(1, 2), ints(0, 2, 2, 3, 0), "outside the tokens"),
        (ints(1, 2), ints(1, 2, 0, 1, 0), "outside the tokens"),
        (ints(1, 2), ints(-1, 1, 0, 1, 0), "outside the tokens"),
        (ints(1, 2), ints(0, 0, 2**31 - 1, 2**31 - 1, 0), "outside the tokens"),
        (ints(1, 2), ints(0, 2, 2, -1, 0), "negative length"),
        (ints(1, 2), ints(0, -1, 0, 1, 0), "negative length"),
        (ints(1, 2), ints(0, 2, 2, 2, 3), "first_wanted outside"),
        (ints(1, 2), ints(0, 2, 2, 2, -1), "first_wanted outside"),
        (ints(1, 2), ints(0, 2), "five numbers"),
        (np.arange(3), ints(), "int32"),
        (ints(1, 2, 3)[None], ints(), "flat"),
        (ints(1, 0, 2, 0, 3)[::2], ints(), "contiguous"),
        (ints(1), [1, 2, 3], "bytes-like"),
    ],
)
def test_the_extension_checks_what_it_is_given(tokens, sequence, message):
    with pytest.raises((TypeError, ValueError), match=message):
        _planner.plan(tokens, sequence)


@pytest.mark.parametrize(
    ("tokens", "depths", "rows", "message"),
    [
        (ints(7), ints(0), ints(4), "outside the cache"),
        (ints(7), ints(0), ints(-1), "outside the cache"),
        (ints(7), ints(-1), ints(0), "no parent"),
        (ints(7, 8), ints(0, 2), ints(0, 1), "no parent"),
        (ints(7, 8), ints(0), ints(0, 1), "each node"),
    ],
)
def test_the_prefix_cache_checks_what_it_is_given(tokens, depths, rows, message):
    with pytest.raises(ValueError, match=message):
        KVCacheManager(4, 4).insert(empty_prefix(0), ints(), tokens, depths, rows)


def test_the_prefix_cache_finds_what_a_set_of_prefixes_would():
    random, cache, held = np.random.default_rng(0), KVCacheManager(64, 64), {}
    for _ in range(300):
        tokens = random.integers(0, 3, random.integers(1, 7)).astype(np.int32)
        prefixes = [tuple(tokens[: n + 1]) for n in range(len(tokens))]
        plan = Plan([Request(tokens, ints(), OutputSpec(logits=True))])
        found = cache.match(empty_prefix(0), ints(), plan, slice(0, len(plan)), len(plan))
        assert found.tolist() == [held.get(each, NO_ROW) for each in prefixes]
        if len(held) > 50:
            gone = {each: row for each, row in held.items() if each[0] == tokens[0]}
            cache.uncache(ints(*gone.values()))
            held = {each: row for each, row in held.items() if each not in gone}
        else:
            rows = cache.allocate(len(tokens))
            cache.insert(empty_prefix(0), ints(), tokens, plan.cache_ids, rows)
            cache.release(rows)
            held |= zip(prefixes, rows.tolist(), strict=True)


def test_joined_shards_give_the_total_and_entropy_of_the_whole():
    logits = torch.randn(5, 4, 30, generator=torch.Generator().manual_seed(0)) * 20
    logits[1, 2], logits[2], logits[3, 1, 7], logits[4, 0, 0] = -np.inf, -np.inf, np.nan, np.inf
    shards = [vocabulary.summarise(each.clone(), 1) for each in logits.unbind(1)]
    found = Distributions.of(ShardSummaries.of(shards, 30, np.zeros(0, np.float32)), 1)
    whole = logits[:2].flatten(1).double()
    np.testing.assert_allclose(found.log_totals[:2], whole.logsumexp(1), atol=1e-5)
    np.testing.assert_allclose(found.entropies[:2], Categorical(logits=whole).entropy(), atol=1e-5)
    assert not np.isfinite(found.log_totals[2:]).any()
