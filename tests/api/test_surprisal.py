import numpy as np
import pytest

import logitpack
from tests.support.models import reference_model, tiny_tokenizer

SENTENCES = ["The horse raced past the barn fell.", "Zoë's naïve  cat, unsurprisingly, sat"]


def minicons_words(name, tokenizer, sentence, bow_correction):
    """minicons' surprisals of tokens, added up at each token that starts with a space."""
    scorer = pytest.importorskip("minicons.scorer").IncrementalLMScorer(
        reference_model(name), "cpu", tokenizer=tokenizer
    )
    (tokens,) = scorer.token_score(
        [sentence], surprisal=True, bos_token=True, bow_correction=bow_correction, decode=False
    )
    words, has_text = [0.0], False
    for token, value in tokens[1:]:
        if token.startswith("Ġ") and has_text:
            words.append(0.0)
        words[-1], has_text = words[-1] + value, token != "Ġ"
    return words


@pytest.mark.parametrize("bow_correction", [False, True])
def test_words_match_minicons(model, checkpoint, bow_correction):
    sentences = ["the cat sat on the mat", "naïve  dogs, then rain"]
    results = model.surprisal(sentences, bow_correction=bow_correction)
    for sentence, found in zip(sentences, results, strict=True):
        assert found.texts == sentence.split()
        assert found.num_tokens.sum() == len(model.tokenizer(sentence)["input_ids"])
        expected = minicons_words(checkpoint, tiny_tokenizer(), sentence, bow_correction)
        np.testing.assert_allclose(found.surprisals, expected, atol=1e-3)


@pytest.mark.hub
def test_real_weights_match_minicons():
    name = "distilbert/distilgpt2"
    with logitpack.load(name, device="cpu") as model:
        for corrected in (False, True):
            results = model.surprisal(SENTENCES, bow_correction=corrected)
            for sentence, found in zip(SENTENCES, results, strict=True):
                expected = minicons_words(name, model.tokenizer, sentence, corrected)
                np.testing.assert_allclose(found.surprisals, expected, atol=1e-3)


@pytest.mark.parametrize("bow_correction", [False, True])
def test_regions_add_up_their_words_and_may_be_empty(eager, bow_correction):
    regions = ["", "the cat", " sat ", "", " ", "on the mat.", ""]
    by_region, by_word, *blanks = eager.surprisal(
        [regions, "the cat sat on the mat.", "", " ", [], ["", ""]], bow_correction=bow_correction
    )
    assert by_region.texts == regions
    for field in ("surprisals", "num_tokens"):
        words = getattr(by_word, field)
        expected = [0, words[:2].sum(), words[2], 0, 0, words[3:].sum(), 0]
        np.testing.assert_allclose(getattr(by_region, field), expected, atol=1e-4)
    assert [each.surprisals.tolist() for each in blanks] == [[], [], [], [0, 0]]


def test_a_text_of_any_length_loses_no_token(eager):
    text = " the dog ran in the rain\n" * 30
    (found,), (score,) = eager.surprisal([text]), eager.score_documents([text])
    assert found.num_tokens.sum() == len(score.token_ids) > eager.max_length
    assert found.surprisals.sum() == pytest.approx(-score.logprob, abs=1e-3)


@pytest.mark.parametrize("bad", [[5, 6], None, ["the", None]])
def test_only_text_has_words(eager, bad):
    with pytest.raises(logitpack.InputError, match="request 1: it must be a text"):
        eager.surprisal(["the", bad])
