from itertools import chain, islice

import numpy as np
import pytest

import logitpack
from tests.support.models import (
    BOS,
    reference_distributions,
    reference_logprobs,
    reference_model,
    tiny_checkpoint,
    tiny_tokenizer,
)
from tests.support.tokenizers import decode, encode, make

SENTENCES = ["The horse raced past the barn fell.", "Zoë's naïve  cat, unsurprisingly, sat"]


def by_hand(name, start, regions):
    """transformers' surprisals, added up over each region's ids."""
    logprobs = iter(reference_logprobs(name, [start], list(chain(*regions))))
    return [-sum(islice(logprobs, len(ids))) for ids in regions]


def minicons_tokens(name, tokenizer, sentence, bow_correction):
    scorer = pytest.importorskip("minicons.scorer").IncrementalLMScorer(
        reference_model(name), "cpu", tokenizer=tokenizer
    )
    (tokens,) = scorer.token_score(
        [sentence], surprisal=True, bos_token=True, bow_correction=bow_correction, decode=False
    )
    return tokens[1:]


def minicons_words(name, tokenizer, sentence, bow_correction):
    """minicons' surprisals of tokens, added up at each token that starts with a space."""
    words, has_text = [0.0], False
    for token, value in minicons_tokens(name, tokenizer, sentence, bow_correction):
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
def test_regions_add_up_their_words_and_may_be_empty(torch_model, bow_correction):
    regions = ["", "the cat", " sat ", "", " ", "on the mat.", ""]
    by_region, by_word, *blanks = torch_model.surprisal(
        [regions, "the cat sat on the mat.", "", " ", [], ["", ""]], bow_correction=bow_correction
    )
    assert by_region.texts == regions
    for field in ("surprisals", "num_tokens"):
        words = getattr(by_word, field)
        expected = [0, words[:2].sum(), words[2], 0, 0, words[3:].sum(), 0]
        np.testing.assert_allclose(getattr(by_region, field), expected, atol=1e-4)
    assert [each.surprisals.tolist() for each in blanks] == [[], [], [], [0, 0]]


@pytest.mark.parametrize("bow_correction", [False, True])
def test_white_space_at_the_ends_of_a_text_changes_nothing(torch_model, checkpoint, bow_correction):
    text = "the cat sat"
    expected = minicons_words(checkpoint, tiny_tokenizer(), text, bow_correction)
    texts = [f" {text}", f"{text} ", f"{text}\n", f"\r\n\t{text}\u00a0\r\n"]
    for found in torch_model.surprisal(texts, bow_correction=bow_correction):
        np.testing.assert_allclose(found.surprisals, expected, atol=1e-3)


@pytest.mark.parametrize("bow_correction", [False, True])
def test_a_comma_follows_its_word_in_whichever_region_it_is(
    torch_model, checkpoint, bow_correction
):
    tokens = minicons_tokens(checkpoint, tiny_tokenizer(), "the cat, the dog.", bow_correction)
    assert [token for token, _ in tokens] == ["the", "Ġcat", ",", "Ġthe", "Ġdog", "."]
    cases = [
        (["the cat,", "the dog."], [3, 3]),
        (["the cat", ",", "the dog", "."], [2, 1, 2, 1]),
        (["the cat", ", the", "dog."], [2, 2, 2]),
        (["the cat ", "", " , ", "", "the dog.", ""], [2, 0, 1, 0, 3, 0]),
    ]
    for regions, counts in cases:
        (found,) = torch_model.surprisal([regions], bow_correction=bow_correction)
        parts = np.split([value for _, value in tokens], np.cumsum(counts)[:-1])
        assert found.num_tokens.tolist() == counts
        np.testing.assert_allclose(found.surprisals, [each.sum() for each in parts], atol=1e-3)


@pytest.mark.parametrize(
    "pieces",
    [
        ["the", " (", "cat", ")", " sat", "?!", " .5", "%", " ...then"],
        ["the", ' "', "cat", "'s", " dog", '"', ".", ' "is', "n't", '"', " ok"],
        ["猫", "が", "寝る", "。", "ok"],
        ["the", " 猫", " sat", " 고양이", " 가"],
    ],
)
def test_regions_are_joined_as_they_would_be_written(torch_model, checkpoint, pieces):
    (found,) = torch_model.surprisal([[piece.strip() for piece in pieces]])
    ids = [tiny_tokenizer().encode(piece) for piece in pieces]
    np.testing.assert_allclose(found.surprisals, by_hand(checkpoint, BOS, ids), atol=1e-3)


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2", "mistral", "python"])
def test_no_token_is_charged_to_another_region_or_lost(kind):
    """In all but the last of these tokenizers, some token would span two of the regions."""
    name, tokenizer = tiny_checkpoint("llama", None, vocab_size=400), make(kind)
    marks = [[" cat", first, second, " the"] for first in ".!," for second in ".!,"]
    sentences = [["the", *each, " 猫", "が", "が", "寝", "る"] for each in marks]
    with logitpack.load(name, tokenizer=tokenizer, device="cpu") as model:
        results = model.surprisal([[each.strip() for each in pieces] for pieces in sentences])
    line_break = len(encode(kind, "\n"))
    for (first, *others), found in zip(sentences, results, strict=True):
        ids = [encode(kind, first), *(encode(kind, f"\n{each}")[line_break:] for each in others)]
        assert decode(kind, chain(*ids)) == first + "".join(others)
        assert found.num_tokens.tolist() == list(map(len, ids))
        expected = by_hand(name, tokenizer.bos_token_id, ids)
        np.testing.assert_allclose(found.surprisals, expected, atol=1e-3)


@pytest.mark.parametrize("bow_correction", [False, True])
@pytest.mark.parametrize("tokenizer", ["plain", "bos"])
def test_each_token_of_a_long_text_has_half_a_window_of_context(tokenizer, bow_correction):
    name, length = tiny_checkpoint("llama", tokenizer), 16
    text = " ".join(["the dog ran in the rain and the cat sat on the mat"] * 4)
    ids = tiny_tokenizer().encode(text)
    with logitpack.load(name, device="cpu", max_length=length) as model:
        (found,) = model.surprisal([text], bow_correction=bow_correction)
    assert found.num_tokens.tolist() == [1] * len(ids)

    # Windows end at every half window. The correction also needs what follows the last token.
    stream, count, predictions = [BOS, *ids], len(ids) + bow_correction, []
    for index in range(count):
        stop = min((index // (length // 2) + 1) * (length // 2), count)
        context = stream[max(stop - length, 0) : index + 1]
        assert len(context) >= min(index + 1, length // 2)
        if tokenizer == "bos":
            context[0] = BOS
        predictions.append(reference_distributions(name, context, [0])[0])
    expected = np.array([-predictions[index][token] for index, token in enumerate(ids)])
    if bow_correction:
        spaced = [i for token, i in tiny_tokenizer().get_vocab().items() if token[0] == "Ġ"]
        expected -= np.diff([0, *(each[spaced].logsumexp(0) for each in predictions[1:])])
    np.testing.assert_allclose(found.surprisals, expected, atol=1e-3)


@pytest.mark.parametrize("bad", [[5, 6], None, ["the", None]])
def test_only_text_has_words(torch_model, bad):
    with pytest.raises(logitpack.InputError, match="request 1: it must be a text"):
        torch_model.surprisal(["the", bad])
