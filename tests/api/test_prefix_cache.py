"""The prefix cache saves work, and shows in no result."""

import numpy as np
import pytest
import torch

import logitpack
from tests.support.models import generating_checkpoint, tiny_model
from tests.support.requests import assert_match_reference, branching_pairs, random_ids


def computed(model, call):
    before = model.stats.tokens_computed
    call()
    return model.stats.tokens_computed - before


def test_an_agent_on_a_growing_history_computes_each_token_once(model, checkpoint):
    history, distinct, before = random_ids(6), set(), model.stats
    for step in range(20):
        pairs = [(history, random_ids(2, seed=100 + 8 * step + action)) for action in range(8)]
        scores = model.score(pairs)
        fed = [(context + action)[:-1] for context, action in pairs]
        distinct |= {tuple(ids[: n + 1]) for ids in fed for n in range(len(ids))}
        history = history + pairs[step % 8][1]
    assert_match_reference(checkpoint, scores)
    assert model.stats.tokens_computed - before.tokens_computed == len(distinct)
    assert model.stats.tokens_cached - before.tokens_cached > 2 * len(distinct)


def test_an_echoed_prompt_reuses_its_prefix(model, checkpoint):
    ids = random_ids(40)
    model.score([(ids[:1], [*ids[1:30], 7, 7])])
    scores = []
    # Token 29 is computed again, since the cache holds its prediction of 7 and not of token 30.
    assert (
        computed(model, lambda: scores.extend(model.score([(ids[:1], ids[1:])], top_logprobs=1)))
        == 10
    )
    assert computed(model, lambda: scores.extend(model.score([(ids[:9], ids[9:])]))) == 0
    scores += model.score([(ids[:1], ids[1:])], top_logprobs=3, entropy=True)
    assert_match_reference(checkpoint, scores)
    np.testing.assert_array_equal(scores[0].top_ids[:, 0], scores[2].top_ids[:, 0])


def test_a_chats_next_turn_finds_the_generated_tokens(model, checkpoint):
    (first,) = model.generate([random_ids(20)], max_new_tokens=10, eos_token_ids=[])
    prompt, outs = [*first.context_ids, *first.token_ids, 5, 6], []
    assert computed(model, lambda: outs.extend(model.generate([prompt], max_new_tokens=1))) == 3
    assert_match_reference(checkpoint, outs)


def test_it_can_be_emptied_bounded_or_turned_off(checkpoint):
    pair = random_ids(30), [5]
    for size, again in (("auto", 0), (12, 30), (0, 30)):
        model = logitpack.load(checkpoint, device="cpu", prefix_cache=size)
        assert [computed(model, lambda m=model: m.score([pair])) for _ in range(2)] == [30, again]
        model.reset_prefix_cache()
        assert computed(model, lambda m=model: m.score([pair])) == 30
    for bad in (-1, 1.5, True, None, "all", 10**12):
        with pytest.raises(logitpack.InputError, match="prefix_cache"):
            logitpack.load(checkpoint, prefix_cache=bad)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mistral", {"device": "cpu", "prefix_cache": 40}),
        ("mistral", {"backend": "xla", "prefix_cache": 60}),
        ("t5", {"device": "cpu", "prefix_cache": 90}),
    ],
)
def test_random_calls_aborts_evictions_and_updates_equal_a_fresh_model(family, options):
    random, folder = np.random.default_rng(0), generating_checkpoint(family)
    model = logitpack.load(folder, buckets=[16], **options)
    fresh = logitpack.load(folder, device="cpu", prefix_cache=0)
    overrides = {"num_decoder_layers": 2, "tie_word_embeddings": False} if family == "t5" else {}
    streams = []

    def same(call):
        for ours, theirs in zip(call(model), call(fresh), strict=True):
            assert ours.token_ids.tolist() == theirs.token_ids.tolist()
            np.testing.assert_allclose(ours.token_logprobs, theirs.token_logprobs, atol=1e-4)

    for turn in range(80):
        pairs = branching_pairs(8, seed=random.integers(2))[random.integers(8) :][:3]
        prompts, kind = [context for context, _ in pairs], random.integers(8)
        sampling = {"max_new_tokens": 6, "temperature": 1.0, "seed": turn}
        if kind < 3:
            same(lambda m, pairs=pairs: m.score(pairs))
        elif kind == 3:
            same(lambda m, prompts=prompts, s=sampling: m.generate(prompts, n=2, **s))
        elif kind == 4 and family != "t5":
            found, expected = (m.logits(prompts, positions="last") for m in (model, fresh))
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        elif kind == 5:  # A stream is left open while other calls and updates go on.
            stream = model.stream(prompts[0], **sampling)
            streams.append((stream, [next(stream)], fresh.generate(prompts[:1], **sampling)[0]))
        elif kind == 6 and streams:
            stream, chunks, expected = streams.pop(0)
            if random.random() < 0.5:
                stream.close()
            else:
                assert [c.token_ids[0] for c in (*chunks, *stream)] == list(expected.token_ids)
        elif kind == 7 and random.random() < 0.5:
            weights = tiny_model(family, seed=turn, **overrides).state_dict()
            model.update_weights(weights)
            fresh.update_weights(weights)
    for stream, *_ in streams:
        stream.close()
    cache = model._client.engine.scheduler.cache
    assert model.stats.tokens_cached > 0 == fresh.stats.tokens_cached
    assert cache.available == cache.rows
    assert cache.idle <= options["prefix_cache"]
