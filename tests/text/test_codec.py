import numpy as np
import pytest
import tokenizers
import transformers

import logitpack
from logitpack.text.codec import Codec
from logitpack.text.inputs import Inputs
from tests.support.configs import VOCAB
from tests.support.models import BOS, EOS, tiny_checkpoint, tiny_tokenizer


def inputs(adds, add_bos=None, for_encoder=False):
    return Inputs(VOCAB, Codec(tiny_tokenizer(adds), add_bos, for_encoder), BOS)


def spaced_tokenizer():
    """Like SentencePiece's, it starts every text with a space."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    trainer = tokenizers.trainers.BpeTrainer(show_progress=False, initial_alphabet=["\n"])
    core.train_from_iterator(["the cat sat on the mat then hello dogs"], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize(
    ("adds", "add_bos", "count"),
    [("bos", None, 1), (None, None, 0), ("bos", False, 0), (None, True, 1), ("eos", None, 0)],
)
def test_bos_follows_the_tokenizer_unless_told(adds, add_bos, count):
    ((context, continuation),) = inputs(adds, add_bos).pairs([("hello", " world")])
    plain = tiny_tokenizer()
    assert list(context) == [BOS] * count + plain("hello").input_ids
    assert list(continuation) == plain(" world").input_ids


@pytest.mark.parametrize("adds", ["bos", None])
def test_there_is_never_a_second_bos(adds):
    given, cat = inputs(adds), tiny_tokenizer()("cat").input_ids
    for context, continuation in given.pairs(
        [("<s>", "cat"), ("", "cat"), ("", "<s>cat"), ([], cat)]
    ):
        assert (list(context), list(continuation)) == ([BOS], cat)
    assert list(given.contexts(["<s>cat"])[0]) == [BOS, *cat]
    assert [list(each) for each in given.documents(["cat", "<s>cat"])] == [cat, cat]


def test_ids_are_used_as_given():
    given = inputs("bos")
    assert [list(each) for each in given.pairs([([5], [BOS])])[0]] == [[5], [BOS]]
    assert list(given.documents([[BOS, 5]])[0]) == [BOS, 5]


def test_only_an_encoders_input_ends_with_eos():
    for text in ("hello", "hello</s>"):
        ((context, continuation),) = inputs("eos", for_encoder=True).pairs([(text, " world")])
        assert list(context) == [*tiny_tokenizer()("hello").input_ids, EOS]
        assert EOS not in continuation


@pytest.mark.parametrize("make", [tiny_tokenizer, spaced_tokenizer])
def test_any_cut_of_a_text_scores_all_that_follows_the_context(make):
    codec, random = Codec(make(), None, False), np.random.default_rng(0)
    for _ in range(20):
        text = " ".join(random.choice(["the", "then", "cat", "hello", "dogs"], 4))
        pairs = [(text[:cut], text[cut:]) for cut in range(1, len(text))]
        for (before, _), (context, continuation) in zip(pairs, codec.pairs(pairs), strict=True):
            assert codec.decode(context) == before.rstrip()
            assert codec.decode(context + continuation) == text


@pytest.mark.parametrize("make", [tiny_tokenizer, spaced_tokenizer])
@pytest.mark.parametrize("rest", ["s", " sat", " sat on"])
def test_text_after_a_context_of_ids_gains_no_space(make, rest):
    codec = Codec(make(), None, False)
    ((context, continuation),) = Inputs(VOCAB, codec, None).pairs([(*codec.plain(["cat"]), rest)])
    assert codec.decode([*context, *continuation]) == f"cat{rest}"


def test_generated_text_keeps_its_leading_space():
    codec = Codec(spaced_tokenizer(), None, False)
    (ids,) = codec.plain(["the cat"])
    assert codec.decode_after(ids[:1], ids[1:]) == " cat"


def test_add_bos_needs_a_bos():
    with pytest.raises(logitpack.InputError, match="no BOS"):
        logitpack.load(tiny_checkpoint("t5"), add_bos=True)


class Lowering(transformers.PreTrainedTokenizerFast):
    def __call__(self, texts, **options):
        lowered = texts.lower() if isinstance(texts, str) else [text.lower() for text in texts]
        return super().__call__(lowered, **options)


@pytest.mark.parametrize("kind", [transformers.PreTrainedTokenizerFast, Lowering])
@pytest.mark.parametrize("split", [False, True])
def test_every_text_of_a_batch_is_encoded_as_the_tokenizer_would(kind, split):
    given = tiny_tokenizer("bos")
    tokenizer = kind(tokenizer_object=given.backend_tokenizer, split_special_tokens=split)
    codec, texts = Codec(tokenizer, None, False), ["a", "The CAT", "", f"é{given.eos_token} sat"]
    tokenizer.backend_tokenizer.enable_truncation(2)  # as a user's own call leaves it
    tokenizer.backend_tokenizer.enable_padding(length=30)
    assert codec.plain(texts) == tokenizer(texts, add_special_tokens=False)["input_ids"]
