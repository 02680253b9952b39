import random
from itertools import accumulate
from unicodedata import normalize

import pytest

from logitpack.text.offsets import token_spans
from logitpack.text.tokenizer import Tokenizer
from tests.support.tokenizers import composing, wrapped

# NFC makes one character of each: accents, a voiced kana and a Hangul syllable among them.
CLUSTERS = [*"cat 猫é\n", "e\u0301", "a\u0302\u0323", "か\u3099", "\u1112\u1161\u11ab"]


def test_composed_text_has_the_offsets_of_its_normal_form_in_the_given_characters():
    rng, tokenizer = random.Random(0), Tokenizer(composing(), None, False)
    for _ in range(300):
        clusters = rng.choices(CLUSTERS, k=rng.randint(0, 8))
        text, places = "".join(clusters), [0, *accumulate(map(len, clusters))]
        normal = composing()(normalize("NFC", text), return_offsets_mapping=True)
        expected = [[places[start], places[end]] for start, end in normal.offset_mapping]
        assert token_spans(tokenizer, text).tolist() == expected


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("the e\u0301 cat", ["the", " ", "e\u0301", " cat"]),
        ("catｶﾞ   cat", ["cat", "ｶﾞ", " cat"]),
    ],
)
def test_a_token_gains_merged_characters_but_no_dropped_spaces(text, pieces):
    assert [text[start:end] for start, end in token_spans(wrapped("t5"), text)] == pieces
