import pickle
import random

import numpy as np
import pytest

from logitpack import InputError
from logitpack.text.inputs import Inputs
from logitpack.text.tokenizer import Tokenizer
from tests.support.tokenizers import (
    decode,
    each_kind,
    encode,
    inputs_for,
    make,
    random_text,
    wrapped,
)


def by_the_manual(kind, context, continuation):
    """The manual's rule, with the whole pair tokenised as one text."""
    text, context = context + continuation, context.rstrip()
    rest, own, whole = text[len(context) :], encode(kind, context), encode(kind, text)
    if whole[: len(own)] == own:
        return own, whole[len(own) :]
    for ids in (encode(kind, rest), encode(kind, f"\n{rest}")[len(encode(kind, "\n")) :]):
        if decode(kind, own + ids) == decode(kind, whole):
            return own, ids
    cut = next((i for i, (a, b) in enumerate(zip(own, whole, strict=False)) if a != b), len(whole))
    return whole[:cut], whole[cut:]


def counting(kind, max_length):
    """Inputs, and a list of the lengths of the texts that they tokenise."""
    lengths = []

    class Counting(Tokenizer):
        def _encode_batch(self, texts):
            lengths.extend(map(len, texts))
            return super()._encode_batch(texts)

    return Inputs(len(make(kind)), Counting(make(kind), None, False), 1, max_length), lengths


@each_kind
def test_pairs_get_the_ids_of_their_whole_text(kind):
    rng, given = random.Random(0), inputs_for(kind)
    for _ in range(30 if kind == "python" else 150):
        text = "a" + random_text(rng, rng.choice([5, 60, 200]))
        cut = max(len(text) - rng.randint(1, 9), 1)
        pairs = [(text[:cut], rest + "a") for rest in (text[cut:], random_text(rng, 3), "")]
        for each, pair in zip(pairs, given.pairs(pairs), strict=True):
            context, continuation = by_the_manual(kind, *each)
            assert pair.context.tolist() == (wrapped(kind).opening + context or [1])
            assert pair.continuation.tolist() == continuation


@each_kind
@pytest.mark.parametrize("unit", ["the cat sat. ", "猫が寝る。"])
def test_a_context_is_tokenised_once_and_held_once(kind, unit):
    given, lengths = counting(kind, 8192)
    context = (unit if kind not in ("t5", "python") else f"{unit} ") * (2000 // len(unit))
    pairs = given.pairs([("".join(context), f" {n}") for n in range(200)])
    assert len({id(pair.context) for pair in pairs}) == 1
    assert sum(lengths) < len(context) + 200 * 80


def test_equal_chats_and_the_same_ids_share_a_context():
    ids, reply = [7, 8], [{"role": "assistant", "content": "ok"}]
    chats = [[{"role": "user", "content": "the cat"}] for _ in range(3)]
    pairs = [(ids, "a"), (ids, [9]), *zip(chats, ["a", [9], reply], strict=True)]
    a, b, c, d, e = (pair.context for pair in inputs_for("llama3").pairs(pairs))
    assert a is b
    assert c is d is e


@each_kind
def test_text_after_ids_is_tokenised_as_after_their_text(kind):
    rng, given = random.Random(1), inputs_for(kind)
    cases = [("the 猫が寝", "る"), ("cat", "s"), ("cat", " sat on")]
    cases += [
        (random_text(rng, 12, False) + "寝", random_text(rng, 3, False) + "a") for _ in range(100)
    ]
    for text, rest in cases:
        # An unknown token does not say what it stood for, so Unigram's last word has none.
        context = f"{text} が" if kind == "t5" else text
        ids, whole = encode(kind, context), encode(kind, context + rest)
        (pair,) = given.pairs([(ids, rest)])
        assert pair.context.tolist() == ids
        if whole[: len(ids)] == ids:
            assert pair.continuation.tolist() == whole[len(ids) :]
        if kind != "t5":  # Its decoded text is not the text given.
            assert decode(kind, [*ids, *pair.continuation]) == decode(kind, whole)


@each_kind
@pytest.mark.parametrize(
    ("context", "rest"), [("the ca", "t sat"), ("the</s>", "cat"), ("a ", "cat")]
)
def test_text_after_ids_gains_no_space(kind, context, rest):
    ids = encode(kind, context)
    (pair,) = inputs_for(kind).pairs([(ids, rest)])
    assert decode(kind, [*ids, *pair.continuation]) == decode(kind, ids) + rest


@each_kind
def test_offsets_slice_the_continuation_as_given(kind):
    long = "the cat sat " * 20
    for context in ("the", "the ", long, "", encode(kind, "the"), "the ca"):
        rest = "t cat. the" if context == "the ca" else " cat. the"
        (pair,) = inputs_for(kind).pairs([(context, rest)])
        offsets = pair.offsets()
        assert (offsets.dtype, offsets.shape) == (np.int32, (len(pair.continuation), 2))
        for token, (start, stop) in zip(pair.continuation.tolist(), offsets, strict=True):
            assert rest[start:stop].strip() == decode(kind, [token]).strip()
        assert offsets[-1, 1] == len(rest)


@each_kind
def test_pickled_offsets_hold_neither_tokenizer_nor_context(kind):
    (pair,) = inputs_for(kind).pairs([("the cat " * 500, "sat")])
    pickled = pickle.dumps(pair.offsets)
    assert len(pickled) < 400
    np.testing.assert_array_equal(pickle.loads(pickled)(), pair.offsets())


def test_a_python_tokenizer_gives_each_byte_its_character():
    (document,) = inputs_for("python").documents(["a猫 cat"])
    assert document.offsets().tolist() == [[0, 1], [1, 2], [1, 2], [1, 2], [2, 6]]


@each_kind
def test_documents_in_chunks_get_the_ids_and_offsets_of_the_whole(kind, monkeypatch):
    monkeypatch.setattr("logitpack.text.offsets._CHUNK_CHARS", 300)
    rng = random.Random(2)
    for _ in range(4 if kind == "python" else 20):
        text = "".join(random_text(rng, 150) for _ in range(5))
        (document,) = inputs_for(kind).documents([text])
        assert document.ids.tolist() == encode(kind, text)
        if kind != "python":
            whole = make(kind)(text, add_special_tokens=False, return_offsets_mapping=True)
            spans = np.array(whole["offset_mapping"])
            if kind == "t5":  # The library's offsets leave out an accent that it has merged.
                spans[:, 1] += [text.startswith("\u0301", end) for end in spans[:, 1]]
            np.testing.assert_array_equal(document.offsets(), spans)


def test_a_long_document_is_never_tokenised_whole():
    given, lengths = counting("llama2", 16)
    text = "the cat sat. " * 25_000
    given.documents([text])
    assert max(lengths) < len(text) / 2


@each_kind
def test_a_long_context_keeps_the_last_tokens_of_the_whole(kind):
    rng, given = random.Random(3), inputs_for(kind, 16)
    for _ in range(2 if kind == "python" else 10):
        text = "".join(random_text(rng, 600) for _ in range(6)) + "."
        assert given.prompts([text])[0].tolist() == encode(kind, text)[-17:]
        (pair,), (context, continuation) = (
            given.pairs([(text, "s")]),
            by_the_manual(kind, text, "s"),
        )
        assert (pair.context.tolist(), pair.continuation.tolist()) == (context[-17:], continuation)


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2", "t5"])
@pytest.mark.parametrize("unit", ["the cat ", "a"])
def test_huge_text_is_cut_or_refused_from_a_small_part(kind, unit):
    (given, lengths), text = counting(kind, 16), unit * (5_000_000 // len(unit))
    assert len(given.prompts([text])[0]) == 17
    for refused in (
        lambda: given.prompts(["a", text], truncate=False, allow_empty=True),
        lambda: given.prompts(["a", text], truncate=False),
        lambda: given.pairs([("a", "a"), ("a", text)]),
    ):
        with pytest.raises(InputError, match=r"request 1: .* but max_length is 16"):
            refused()
    assert sum(lengths) < len(text) / 10


def test_long_text_with_few_tokens_is_not_refused():
    text = "the" + " " * 50_000 + "cat"
    assert inputs_for("t5", 16).prompts([text], truncate=False, allow_empty=True)[
        0
    ].tolist() == encode("t5", "the cat")
