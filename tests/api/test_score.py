import dataclasses

import numpy as np
import pytest

from logitpack.api.score import strided_windows
from tests.support.configs import LIMIT, VOCAB
from tests.support.models import BOS, reference_distributions, reference_logprobs
from tests.support.requests import assert_match_reference, branching_pairs, random_ids


def test_scores_match_transformers_and_each_prefix_is_computed_once(model, checkpoint):
    pairs, before = branching_pairs(), model.stats
    scores = model.score(pairs)
    assert [(list(each.context_ids), list(each.token_ids)) for each in scores] == pairs
    assert_match_reference(checkpoint, scores)

    fed = [(context + continuation)[:-1] for context, continuation in pairs]
    distinct = len({tuple(ids[: n + 1]) for ids in fed for n in range(len(ids))})
    after = model.stats
    assert after.tokens_requested - before.tokens_requested == sum(map(len, fed))
    assert after.tokens_computed - before.tokens_computed == distinct
    assert after.forwards - before.forwards == -(-distinct // 16)
    assert after.tokens_padded - before.tokens_padded == (model.backend == "xla") * (-distinct % 16)


def test_company_and_order_change_nothing(model):
    pair = ("The capital of France is", " Paris")
    (alone,) = model.score([pair])
    for copies in (4, 5, 33):
        pairs = [pair] * copies + branching_pairs(seed=copies)
        order = np.random.default_rng(copies).permutation(len(pairs))
        scores = model.score([pairs[index] for index in order])
        for place in np.flatnonzero(order < copies):
            np.testing.assert_allclose(
                scores[place].token_logprobs, alone.token_logprobs, atol=1e-5
            )


def test_all_next_tokens_add_up_to_one_and_one_is_greedy(model):
    scores = model.score([([5, 6, 7], [token]) for token in range(VOCAB)])
    assert np.exp([each.logprob for each in scores]).sum() == pytest.approx(1, abs=1e-5)
    assert [each for each in scores if each.is_greedy] == [max(scores, key=lambda s: s.logprob)]


@pytest.mark.parametrize("count", [1, 5, 21, VOCAB])
def test_top_logprobs_and_entropy(model, checkpoint, count):
    for score in model.score(branching_pairs(3), top_logprobs=count, entropy=True):
        expected = reference_distributions(checkpoint, score.context_ids, score.token_ids)
        np.testing.assert_allclose(score.top_logprobs, expected.topk(count).values, atol=1e-4)
        at_our_ids = np.take_along_axis(expected.numpy(), score.top_ids, 1)
        np.testing.assert_allclose(score.top_logprobs, at_our_ids, atol=1e-4)
        assert all(len(set(row)) == count for row in score.top_ids)
        np.testing.assert_allclose(
            score.token_entropies, -(expected.exp() * expected).sum(1), atol=1e-4
        )
        is_target = score.top_ids == score.token_ids[:, None]
        assert np.array_equal(score.top_logprobs[is_target], score.token_logprobs[is_target.any(1)])


def test_results_are_frozen_and_carry_only_what_was_asked(torch_model):
    (score,) = torch_model.score([("", "hello")])
    assert list(score.context_ids) == [BOS]
    assert score.top_ids is score.top_logprobs is score.token_entropies is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        score.is_greedy = True


def test_pairs_at_and_over_the_limit(model, checkpoint):
    ids = random_ids(LIMIT + 20)
    pairs = [
        (ids[:1], ids[1:LIMIT]),
        (ids[:1], ids[1 : LIMIT + 1]),
        (ids[:-5], ids[-5:]),
        (ids[:2], ids[2 : LIMIT + 2]),
    ]
    with pytest.warns(UserWarning, match="2 of 4 requests") as caught:
        scores = model.score(pairs)
    assert [each.filename for each in caught] == [__file__]
    assert [each.truncated for each in scores] == [False, False, True, True]
    assert list(scores[2].context_ids) == ids[-LIMIT - 1 : -5]
    assert_match_reference(checkpoint, scores)


def test_on_result_hears_of_each_before_the_call_ends(model):
    heard = []
    scores = model.score(
        branching_pairs(), on_result=lambda *both: heard.append((*both, model.stats.forwards))
    )
    assert sorted((index, id(score)) for index, score, _ in heard) == list(
        enumerate(map(id, scores))
    )
    assert heard[0][2] < model.stats.forwards


def lm_eval_windows(tokens, length):
    utils = pytest.importorskip("lm_eval.utils")
    rolling = utils.get_rolling_token_windows(tokens, BOS, length, 1)
    return list(map(utils.make_disjoint_window, rolling))


def our_windows(tokens, length, start_each=False):
    found = strided_windows(np.array([BOS]), np.array(tokens), length, length, start_each)
    return [(list(context), list(targets)) for context, targets in found]


def test_windows_are_lm_evals():
    for length in range(1, 6):
        for count in range(14):
            tokens = list(range(10, 10 + count))
            assert our_windows(tokens, length) == lm_eval_windows(tokens, length)


def test_windows_can_each_start_with_bos():
    expected = [([BOS], [0, 1, 2, 3]), ([BOS], [4, 5, 6, 7]), ([BOS, 6, 7], [8, 9])]
    assert our_windows(range(10), 4, start_each=True) == expected


def test_documents_of_any_length(model, checkpoint):
    documents = [random_ids(length, length) for length in (2 * LIMIT + 7, 0, LIMIT, 1)]
    heard = {}
    scores = model.score_documents(documents, top_logprobs=2, on_result=heard.__setitem__)
    assert heard == dict(enumerate(scores))
    for tokens, score in zip(documents, scores, strict=True):
        parts = [reference_logprobs(checkpoint, *each) for each in lm_eval_windows(tokens, LIMIT)]
        np.testing.assert_allclose(score.token_logprobs, np.concatenate([[], *parts]), atol=1e-4)
        assert list(score.token_ids) == tokens
        assert score.top_ids.shape == (len(tokens), 2)
