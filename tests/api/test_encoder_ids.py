"""Token ids on an encoder, which lack the mask and the token types that come with them."""

import pytest
import torch

import logitpack
from tests.families.checks import assert_close
from tests.support.models import reference_encoder, tiny_encoder

TEXTS = ["the cat sat on the mat", "a dog"]
MASKED, CLASSIFIER = "ForMaskedLM", "ForSequenceClassification"


@pytest.fixture(scope="module")
def bert():
    with logitpack.load(tiny_encoder("bert", MASKED)) as model:
        yield model


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_ids_are_refused(bert, side):
    ids = bert.tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt").input_ids
    with logitpack.load(tiny_encoder("bert", CLASSIFIER)) as classifier:
        for method in (
            classifier.classify,
            bert.embed,
            bert.score_documents,
            lambda rows: bert.score([(row, " sat") for row in rows]),
            lambda rows: bert.score([("the", row) for row in rows]),
        ):
            with pytest.raises(logitpack.InputError, match="padded with token") as caught:
                method(ids)
            assert caught.value.request == 1


def test_one_token_that_both_pads_and_closes_is_no_padding(bert):
    folder, ids = tiny_encoder("bert", MASKED), bert.tokenizer(TEXTS[0]).input_ids
    tokenizer = type(bert.tokenizer).from_pretrained(folder, pad_token=bert.tokenizer.sep_token)
    with logitpack.load(folder, tokenizer=tokenizer) as model:
        assert_close(model.embed([ids]), bert.embed(TEXTS[:1]))
        with pytest.raises(logitpack.InputError, match="padded with token"):
            model.embed([ids + ids[-1:]])


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_a_pairs_ids_are_read_with_their_token_types(bert, side):
    options = {"padding": True, "padding_side": side, "return_tensors": "pt"}
    ids, types, mask = map(
        bert.tokenizer(TEXTS, TEXTS, **options).get,
        ["input_ids", "token_type_ids", "attention_mask"],
    )
    plain = bert.tokenizer(TEXTS, TEXTS)
    reference = reference_encoder(tiny_encoder("bert", MASKED), MASKED)
    found = bert.logits(ids, attention_mask=mask, token_type_ids=types)
    states = bert.hidden_states(plain.input_ids, token_type_ids=plain.token_type_ids)
    for n, text in enumerate(TEXTS):
        expected = reference(
            **bert.tokenizer(text, text, return_tensors="pt"), output_hidden_states=True
        )
        assert_close(found[n][mask[n].bool()], expected.logits[0])
        assert_close(states[n], expected.hidden_states[-1][0])


def test_a_pairs_ids_are_refused_without_sound_token_types(bert):
    pair = bert.tokenizer(*TEXTS)
    for method in (bert.logits, bert.hidden_states, bert.embed, bert.score_documents):
        with pytest.raises(logitpack.InputError, match="those of a pair of texts"):
            method([pair.input_ids])
    types = pair.token_type_ids
    for given, reason in [
        ([types, types], "1 inputs but 2 token_type_ids"),
        ([types[1:]], "one entry for each"),
        ([[2, *types[1:]]], "must be 0 to 1"),
        ([["a", *types[1:]]], "must be 0 to 1"),
    ]:
        with pytest.raises(logitpack.InputError, match=reason):
            bert.logits([pair.input_ids], token_type_ids=given)
    spelt = bert.tokenizer.sep_token.join(TEXTS)  # As one text, it has one type.
    assert len(bert.logits([spelt])[0]) == len(bert.tokenizer(spelt).input_ids)
