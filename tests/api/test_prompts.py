"""Ranks, temperatures, chosen alternatives and cache salts, against transformers."""

import asyncio
import math
import random

import numpy as np
import pytest
import torch

import logitpack
from tests.support.configs import VOCAB
from tests.support.models import reference_logits, tiny_checkpoint
from tests.support.pooled import classifier


def random_ids(seed, count):
    return random.Random(seed).choices(range(3, VOCAB), k=count)


def score_prompts(model, prompts, **options):
    return asyncio.run(model.score_prompts_async(prompts, **options))


def computed(model, call):
    before = model.stats.tokens_computed
    call()
    return model.stats.tokens_computed - before


def assert_right(score, name, temperature=1.0):
    ids = [*score.context_ids, *score.token_ids]
    logits = reference_logits(name, ids[:-1])[len(score.context_ids) - 1 :]
    logprobs = (logits / temperature).log_softmax(1)
    own = logprobs.gather(1, torch.tensor(score.token_ids, dtype=torch.long)[:, None])
    # A low temperature magnifies the logits' rounding.
    close = {"atol": 1e-4 / min(temperature, 1), "rtol": 0}
    np.testing.assert_allclose(score.token_logprobs, own[:, 0], **close)
    if score.top_ids is not None:
        best = logprobs.topk(score.top_ids.shape[1]).values
        np.testing.assert_allclose(score.top_logprobs, best, **close)
    if score.token_entropies is not None:
        entropies = torch.special.entr(logprobs.exp()).sum(1)
        np.testing.assert_allclose(score.token_entropies, entropies, **close)
    if score.token_ranks is not None:
        assert ((logprobs > own + 1e-5).sum(1).numpy() < score.token_ranks).all()
        assert (score.token_ranks <= (logprobs >= own - 1e-5).sum(1).numpy()).all()


@pytest.mark.parametrize("top", [None, 5, 100, VOCAB])
def test_ranks_are_those_in_the_whole_vocabulary(model, checkpoint, top):
    start = random_ids(0, 20)
    greedy = model.generate([start], max_new_tokens=3)[0].token_ids.tolist()
    prompts = [start + greedy, *(start + random_ids(seed, 4) for seed in range(1, 7))]
    scores = score_prompts(model, [*prompts, [5]], top_logprobs=top, ranks=True)
    for score in scores[:-1]:
        assert_right(score, checkpoint)
    assert scores[0].token_ranks[-3:].tolist() == [1, 1, 1]
    assert scores[0].token_ranks.max() > 128
    assert scores[-1].token_ranks.shape == (0,)


def test_a_temperature_divides_the_logits(model, checkpoint):
    """The calls have the same tokens, so each also shows that the cache keeps them apart."""
    ids = random_ids(0, 24)
    for temperature in (1.0, 0.7, 3.0, 0.05, 1.0):
        for options in ({}, {"top_logprobs": 30, "entropy": True}, {"top_logprobs": VOCAB}):
            (score,) = model.score([(ids[:4], ids[4:])], temperature=temperature, **options)
            assert_right(score, checkpoint, temperature)
        (document,) = model.score_documents([ids], temperature=temperature)
        assert_right(document, checkpoint, temperature)


def test_scoring_at_a_temperature_leaves_generation_as_it_was(model):
    ids, options = random_ids(0, 8), {"temperature": 1, "seed": 0, "max_new_tokens": 3}
    (before,) = model.generate([ids], **options)
    model.score([(ids[:1], ids[1:])], temperature=0.3)
    (after,) = model.generate([ids], **options)
    np.testing.assert_allclose(after.token_logprobs, before.token_logprobs, atol=1e-5)


@pytest.mark.parametrize("family", ["gemma2", "gptj"])
def test_a_temperature_comes_after_the_soft_cap_and_the_bias(family):
    name, ids = tiny_checkpoint(family), random_ids(0, 12)
    with logitpack.load(name) as model:
        assert_right(score_prompts(model, [ids], ranks=True, temperature=0.5)[0], name, 0.5)


@pytest.mark.parametrize("temperature", [0, -1, math.nan, math.inf, 1e-9, True, "1", None])
def test_a_bad_temperature_is_refused(torch_model, temperature):
    with pytest.raises(logitpack.InputError, match="temperature must be a number from"):
        torch_model.score([([1], [2])], temperature=temperature)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.5, "seed": 1},
        {"temperature": 1, "top_k": 4, "seed": 2},
        {"repetition_penalty": 0.1},
    ],
)
def test_the_next_token_is_generate_s_and_needs_no_other_forward(model, checkpoint, options):
    prompts = [random_ids(0, 1), random_ids(1, 5), random_ids(1, 5), random_ids(2, 6)]
    expected = model.generate(prompts, max_new_tokens=1, **options)
    model.reset_prefix_cache()
    forwards = model.stats.forwards
    for _ in range(2):  # The second time, the prompts are cached.
        scores = score_prompts(model, prompts, top_logprobs=2, ranks=True, next_token=options)
        for ids, score, sample in zip(prompts, scores, expected, strict=True):
            assert score.token_ids.tolist() == [*ids[1:], *sample.token_ids]
            assert_right(score, checkpoint)
    assert model.stats.forwards - forwards <= 2


def test_a_next_token_that_cannot_be_sampled_fails_by_its_index(torch_model):
    banned = {"logit_bias": dict.fromkeys(range(3, VOCAB), -math.inf), "min_new_tokens": 1}
    with pytest.raises(logitpack.Error, match=r"request 0: .* leave no token"):
        score_prompts(torch_model, [[5, 6]], next_token=banned | {"eos_token_ids": [0, 1, 2]})


def test_the_cache_answers_a_call_that_wants_no_more_than_an_earlier_one(model, checkpoint):
    ids = random_ids(0, 20)

    def cost(**options):
        def call():
            assert_right(score_prompts(model, [ids], **options)[0], checkpoint)

        return computed(model, call)

    assert cost() == 19
    assert cost(ranks=True) > 0
    assert cost(ranks=True, top_logprobs=100) == 19
    assert cost(ranks=True, top_logprobs=100) == cost(ranks=True, top_logprobs=3) == cost() == 0


def test_chosen_ids_replace_the_alternatives(model, checkpoint):
    ids, chosen = random_ids(0, 6), [VOCAB - 1, 0, 17]
    with model.stream_batch([ids], max_new_tokens=3, logprob_token_ids=chosen) as stream:
        (sample,) = stream.results()
    logits = reference_logits(checkpoint, [*ids, *sample.token_ids[:-1]])[-3:]
    assert sample.top_ids.tolist() == [chosen] * 3
    np.testing.assert_allclose(sample.top_logprobs, logits.log_softmax(1)[:, chosen], atol=1e-4)


TEXT = "the cat sat on the mat and the dog ran in the rain"
CALLS = {
    "score": lambda model: model.score([(TEXT, " then")]),
    "documents": lambda model: model.score_documents([TEXT]),
    "choose": lambda model: model.choose([TEXT], ["cat", "dog"]),
    "generate": lambda model: model.generate([TEXT], max_new_tokens=2),
    "embed": lambda model: model.embed([TEXT]),
    "logits": lambda model: model.logits([TEXT], positions="last"),
    "classify": lambda model: model.classify([TEXT]),
    "t5": lambda model: model.generate([TEXT], max_new_tokens=2),
}


@pytest.mark.parametrize("name", CALLS)
def test_only_calls_with_the_same_salt_share_a_prefix(checkpoint, name):
    others = {"classify": lambda: classifier()[1], "t5": lambda: tiny_checkpoint("t5")}
    with logitpack.load(others.get(name, lambda: checkpoint)()) as model:
        users = [model, *map(model.with_cache_salt, ["a", "b", "a"]), model]
        costs = [computed(model, lambda user=user: CALLS[name](user)) for user in users]
    assert costs[0] == costs[1] == costs[2] > costs[3] == costs[4]


def test_calls_with_different_salts_share_nothing_within_a_pack(torch_model):
    async def together(salts):
        users = map(torch_model.with_cache_salt, salts)
        await asyncio.gather(*(user.score_prompts_async([random_ids(0, 5)]) for user in users))

    assert computed(torch_model, lambda: asyncio.run(together("abc"))) == 3 * 4
