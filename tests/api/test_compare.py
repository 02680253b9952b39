import numpy as np
import pytest
import torch

import logitpack
from logitpack.api.score import strided_windows
from tests.support.configs import LIMIT
from tests.support.models import (
    BOS,
    generating_checkpoint,
    reference_distributions,
    tiny_checkpoint,
    tiny_model,
    tiny_tokenizer,
)
from tests.support.requests import branching_pairs, random_ids


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    monkeypatch.setattr("logitpack.api.logits._MOST_ROWS", 20)


def assert_compares(found, folders, parts):
    base, other = (
        torch.cat([reference_distributions(folder, *part) for part in parts]) for folder in folders
    )
    tokens = [token for _, own in parts for token in own]
    expected = torch.nn.functional.kl_div(other, base, reduction="none", log_target=True).sum(1)
    assert found.token_ids.tolist() == tokens
    np.testing.assert_allclose(found.token_kl, expected, atol=1e-4)
    np.testing.assert_allclose(found.base_logprobs, base[range(len(tokens)), tokens], atol=1e-4)
    np.testing.assert_allclose(found.other_logprobs, other[range(len(tokens)), tokens], atol=1e-4)
    np.testing.assert_array_equal(found.same_top, base.argmax(1) == other.argmax(1))


def test_documents_and_pairs_match_transformers(model, checkpoint):
    folders = checkpoint, tiny_checkpoint("gpt2")
    other = logitpack.load(folders[1], device="cpu", max_length=LIMIT - 9)
    pairs, document = branching_pairs(3), random_ids(2 * LIMIT)
    first, long, *rest, two, empty = logitpack.compare(
        model, other, [pairs[0], document, *pairs[1:], [5, 6], ""]
    )
    for found, pair in zip([first, *rest, two], [*pairs, ([BOS], [5, 6])], strict=True):
        assert_compares(found, folders, [pair])
    parts = strided_windows(np.array([BOS]), np.array(document), LIMIT - 9, LIMIT - 9)
    assert_compares(long, folders, list(parts))
    assert len(empty.token_kl) == len(empty.same_top) == 0


def test_models_with_an_encoder():
    folders = generating_checkpoint("t5"), tiny_checkpoint("t5")
    pair = random_ids(9), random_ids(30, 1)
    (found,) = logitpack.compare(*(logitpack.load(each, device="cpu") for each in folders), [pair])
    assert_compares(found, folders, [pair])


def test_each_token_is_computed_once_even_without_a_prefix_cache(checkpoint):
    base, other = (logitpack.load(checkpoint, device="cpu", prefix_cache=0) for _ in range(2))
    (found,) = logitpack.compare(base, other, [random_ids(LIMIT)])
    assert base.stats.tokens_computed == other.stats.tokens_computed == LIMIT
    assert base._client.engine.scheduler.cache.idle == 0
    assert found.same_top.all()
    assert not found.token_kl.any()


def test_a_chat_is_compared_on_the_assistants_turns(torch_model):
    chat = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "the dog"}]
    (found,), (score,) = (
        logitpack.compare(torch_model, torch_model, [chat]),
        torch_model.score_documents([chat]),
    )
    np.testing.assert_allclose(found.base_logprobs, score.token_logprobs, atol=1e-4)
    np.testing.assert_array_equal(found.offsets, score.offsets)


def test_a_banned_token_gives_no_nan():
    source = tiny_model("gptj")
    free = logitpack.from_transformers(source, device="cpu")
    source.lm_head.bias.data[9] = -torch.inf
    banning = logitpack.from_transformers(source, device="cpu")
    assert 0 < logitpack.compare(banning, free, [([5], [6])])[0].token_kl[0] < 1
    assert logitpack.compare(free, banning, [([5], [6])])[0].token_kl[0] == np.inf


def test_different_vocabularies_and_bad_inputs_are_refused(torch_model, checkpoint):
    wider = logitpack.load(tiny_checkpoint("llama", vocab_size=400), device="cpu")
    with pytest.raises(logitpack.InputError, match=r"vocabularies differ.* 400"):
        logitpack.compare(torch_model, wider, ["the"])
    tokenizer = tiny_tokenizer().train_new_from_iterator(["zebra zoo"] * 9, 270)
    other = logitpack.load(checkpoint, tokenizer=tokenizer, device="cpu")
    with pytest.raises(logitpack.InputError, match="vocabularies differ: id"):
        logitpack.compare(torch_model, other, ["the"])
    with pytest.raises(logitpack.InputError, match="request 2: the continuation has no tokens"):
        logitpack.compare(torch_model, torch_model, ["the", ("a", " b"), ("a", "")])
