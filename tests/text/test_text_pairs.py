"""Pairs of texts, against the tokenizer's own encoding of them."""

from dataclasses import replace
from itertools import product

import pytest
import tokenizers
import transformers

from logitpack import InputError
from logitpack.text.inputs import Inputs
from logitpack.text.text_pairs import encode_text_pairs
from logitpack.text.tokenizer import Tokenizer
from tests.support.configs import CLS, SEP, VOCAB
from tests.support.models import encoder_tokenizer, tiny_tokenizer

AWKWARD = ["", " the cat ", "[SEP]", "[CLS] a dog [SEP]", "a [PAD] dog"]
LETTERS = "zqxjvzzqqxxjjvv"  # Each is a token.


def with_robertas_template():
    hf = encoder_tokenizer()
    processor = tokenizers.processors.RobertaProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    hf.backend_tokenizer.post_processor = processor
    return hf


def inputs_of(hf, add_bos=None):
    return Inputs(VOCAB, Tokenizer(hf, add_bos, for_encoder=True), CLS, max_length=64)


def assert_same(inputs, pairs, length=None, side="right", **options):
    hf = inputs.tokenizer.hf
    found = encode_text_pairs(inputs, pairs, length, side)
    hf.truncation_side = side
    expected = hf(pairs, truncation=length is not None, max_length=length, **options)
    assert [each.ids.tolist() for each in found] == expected["input_ids"]
    types = [(0 * ids if each is None else each).tolist() for ids, each in found]
    zeros = [[0] * len(ids) for ids in expected["input_ids"]]
    assert types == expected.get("token_type_ids", zeros)


@pytest.mark.parametrize(
    "make", [lambda: encoder_tokenizer(token_types=True), with_robertas_template, tiny_tokenizer]
)
def test_pairs_are_joined_and_cut_as_by_the_tokenizer(make):
    inputs, texts = inputs_of(make()), [*AWKWARD, *(LETTERS[:size] for size in range(1, 15))]
    pairs = list(product(texts, texts))
    for length, side in [(None, "right"), *product([5, 10, 11], ["left", "right"])]:
        assert_same(inputs, pairs, length, side)
        bare = replace(inputs, add_special_tokens=False)
        assert_same(bare, pairs, length, side, add_special_tokens=False)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_longer_of_two_long_texts_keeps_the_odd_token(side):
    # The text with fewer characters has more tokens.
    texts = [LETTERS * 320, "the cat sat on the mat " * 300, "a dog"]
    assert_same(inputs_of(encoder_tokenizer(True)), list(product(texts, texts)), 300, side)


def test_a_python_tokenizer_lets_the_first_text_keep_the_odd_token():
    hf, texts = transformers.CanineTokenizer(), [LETTERS[:size] for size in range(1, 12)]
    inputs = replace(inputs_of(hf), vocab=len(hf))
    for length, side in product([10, 11], ["left", "right"]):
        assert_same(inputs, list(product(texts, texts)), length, side)


def test_a_huge_text_is_not_tokenised_whole(monkeypatch):
    inputs, huge, sizes = inputs_of(encoder_tokenizer(True)), "the cat sat " * 10**6, []
    encode = inputs.tokenizer._encode_batch

    def counted(texts):
        sizes.extend(map(len, texts))
        return encode(texts)

    monkeypatch.setattr(inputs.tokenizer, "_encode_batch", counted)
    with pytest.raises(InputError, match="request 1: it has 12,000,000 characters"):
        encode_text_pairs(inputs, [("a", "b"), ("a", huge)], None, "right")
    for side in ("left", "right"):
        found = encode_text_pairs(inputs, [("a", huge), (huge + "z", huge)], 12, side)
        assert [each.token_type_ids.sum() for each in found] == [9, 5]
    assert sum(sizes) < len(huge) / 10


def test_add_bos_applies_to_a_pair():
    hf = encoder_tokenizer(True)
    ((ids, types),) = encode_text_pairs(inputs_of(hf, False), [("a", "dog")], None, "right")
    expected = hf("a", "dog")
    assert ids.tolist() == expected["input_ids"][1:]
    assert types.tolist() == expected["token_type_ids"][1:]


def test_a_length_that_leaves_no_room_for_text_is_refused():
    with pytest.raises(InputError, match="truncate_to is 3, but a pair has 3 special tokens"):
        encode_text_pairs(inputs_of(encoder_tokenizer()), [("a", "b")], 3, "right")
