import random

import pytest
import tokenizers
import transformers

import logitpack
from logitpack.serving.text import Text
from tests.support.configs import VOCAB
from tests.support.models import tiny_model
from tests.support.tokenizers import make


def sentencepiece_like():
    """It starts every text with a space, which decoding drops."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    core.decoder = tokenizers.decoders.Metaspace()
    core.train_from_iterator(["a the cat sat"], tokenizers.trainers.BpeTrainer(show_progress=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def test_offsets_are_the_tokenizer_s_own(model):
    text, choose = Text(model), random.Random(0).choices
    for _ in range(200):
        given = "".join(choose(["the", " cat", " ", "é", "猫", "🙂", "\n", "</s>"], k=12))
        encoded = model.tokenizer(given, return_offsets_mapping=True)
        starts = [start for start, _ in encoded.offset_mapping]
        assert text.prompt_offsets(given, encoded.input_ids) == starts
        assert text.prompt_offsets(encoded.input_ids[1:], encoded.input_ids[1:]) == starts[1:]


def test_tokens_keep_their_spaces_whatever_the_tokenizer_drops():
    with logitpack.from_transformers(tiny_model("llama"), sentencepiece_like()) as model:
        text = Text(model)
        ids = text.encode(["the cat sat"])[0].tolist()
        assert list(map(text.name, ids)) == [" the", " cat", " sat"]
        assert text.prompt_offsets("the cat sat", ids) == [0, 3, 7]


def test_parts_of_characters_have_distinct_names(model):
    assert len(set(map(Text(model).name, range(VOCAB)))) == VOCAB


@pytest.mark.parametrize("prompt", ["", "the cat", "<s>the cat", [7, 8], []])
def test_prompts_are_encoded_as_the_model_would(model, prompt):
    (out,) = model.generate([prompt], max_new_tokens=1)
    assert Text(model).encode([prompt])[0].tolist() == out.context_ids.tolist()


@pytest.mark.parametrize("kind", ["llama2", "mistral"])
def test_each_byte_token_starts_at_its_character(kind):
    with logitpack.from_transformers(tiny_model("llama", vocab_size=400), make(kind)) as model:
        text = Text(model)
        ids = text.encode(["the 猫 sat"])[0].tolist()
        assert text.prompt_offsets("the 猫 sat", ids) == [0, 0, 3, 4, 4, 4, 5]
