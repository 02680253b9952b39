import pytest
import transformers

import logitpack
from logitpack.text.inputs import Inputs
from logitpack.text.tokenizer import Tokenizer
from tests.support.configs import VOCAB
from tests.support.models import BOS, EOS, tiny_checkpoint, tiny_tokenizer
from tests.support.tokenizers import each_kind, make, wrapped


def inputs(adds, add_bos=None, for_encoder=False):
    return Inputs(VOCAB, Tokenizer(tiny_tokenizer(adds), add_bos, for_encoder), BOS, 64)


@pytest.mark.parametrize(
    ("adds", "add_bos", "count"),
    [("bos", None, 1), (None, None, 0), ("bos", False, 0), (None, True, 1), ("eos", None, 0)],
)
def test_bos_follows_the_tokenizer_unless_told(adds, add_bos, count):
    (pair,) = inputs(adds, add_bos).pairs([("hello", " world")])
    plain = tiny_tokenizer()
    assert list(pair.context) == [BOS] * count + plain("hello").input_ids
    assert list(pair.continuation) == plain(" world").input_ids


@pytest.mark.parametrize("adds", ["bos", None])
def test_there_is_never_a_second_bos(adds):
    given, cat = inputs(adds), tiny_tokenizer()("cat").input_ids
    for pair in given.pairs([("<s>", "cat"), ("", "cat"), ("", "<s>cat"), ([], cat)]):
        assert (list(pair.context), list(pair.continuation)) == ([BOS], cat)
    assert list(given.prompts(["<s>cat"])[0]) == [BOS, *cat]
    assert [list(each.ids) for each in given.documents(["cat", "<s>cat"])] == [cat, cat]


def test_ids_are_used_as_given():
    given = inputs("bos")
    (pair,) = given.pairs([([5], [BOS])])
    assert (list(pair.context), list(pair.continuation), pair.offsets) == ([5], [BOS], None)
    assert list(given.documents([[BOS, 5]])[0].ids) == [BOS, 5]


def test_only_an_encoders_input_ends_with_eos():
    for text in ("hello", "hello</s>"):
        (pair,) = inputs("eos", for_encoder=True).pairs([(text, " world")])
        assert list(pair.context) == [*tiny_tokenizer()("hello").input_ids, EOS]
        assert EOS not in pair.continuation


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
    ours, texts = Tokenizer(tokenizer, None, False), ["a", "The CAT", "", f"é{given.eos_token} sat"]
    tokenizer.backend_tokenizer.enable_truncation(2)  # as a user's own call leaves it
    tokenizer.backend_tokenizer.enable_padding(length=30)
    expected = tokenizer(texts, add_special_tokens=False)["input_ids"]
    assert [ids.tolist() for ids in ours.encode_each(texts)] == expected


@each_kind
def test_distinct_tokens_have_distinct_names(kind):
    tokenizer, count = wrapped(kind), len(make(kind)) + 3  # Models pad their vocabularies.
    assert len(set(map(tokenizer.token_name, range(count)))) == count


def test_a_byte_token_is_named_by_its_text_unless_another_token_is():
    tokenizer = wrapped("llama2")
    ids = tokenizer.hf.convert_tokens_to_ids(["<0x0A>", "a", "▁the", "<0x61>", "<0xE7>"])
    names = ["\n", "a", " the", f"token_id:{ids[3]}", f"token_id:{ids[4]}"]
    assert list(map(tokenizer.token_name, ids)) == names
    assert list(map(tokenizer.token_bytes, ids)) == [b"\n", b"a", b" the", b"a", b"\xe7"]
