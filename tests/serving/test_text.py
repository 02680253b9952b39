import random
from functools import partial

import pytest
import tokenizers
import transformers

import logitpack
from logitpack.serving.replies import TokenText
from logitpack.text.detokenizer import detokenize
from tests.serving.support import openai_client, serve_thread
from tests.support.configs import VOCAB
from tests.support.models import tiny_checkpoint, tiny_model
from tests.support.tokenizers import composing, each_kind, encode, make, random_text


def sentencepiece_like():
    """It starts every text with a space, which decoding drops."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    core.decoder = tokenizers.decoders.Metaspace()
    core.train_from_iterator(["a the cat sat"], tokenizers.trainers.BpeTrainer(show_progress=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def offsets(text, prompt, ids):
    return text.echo_with_offsets(prompt, ids)[1]


def test_offsets_are_the_tokenizer_s_own(model):
    text, choose = TokenText(model), random.Random(0).choices
    for _ in range(200):
        given = "".join(choose(["the", " cat", " ", "é", "猫", "🙂", "\n", "</s>"], k=12))
        encoded = model.tokenizer(given, return_offsets_mapping=True)
        starts = [start for start, _ in encoded.offset_mapping]
        assert offsets(text, given, encoded.input_ids) == starts
        assert offsets(text, encoded.input_ids[1:], encoded.input_ids[1:]) == starts[1:]


def test_tokens_keep_their_spaces_whatever_the_tokenizer_drops():
    with logitpack.from_transformers(tiny_model("llama"), sentencepiece_like()) as model:
        text = TokenText(model)
        ids = model.encode(["the cat sat"])[0].tolist()
        assert list(map(text.name, ids)) == [" the", " cat", " sat"]
        assert offsets(text, "the cat sat", ids) == [0, 3, 7]


@each_kind
def test_an_echo_of_ids_is_what_the_detokenizer_gives(kind):
    rng, source = random.Random(0), tiny_model("llama", vocab_size=len(make(kind)) + 2)
    with logitpack.from_transformers(source, make(kind)) as model:
        text = TokenText(model)
    for _ in range(300):
        ids = encode(kind, random_text(rng, 4)) + rng.choices(range(model.vocab_size), k=1)
        expected = detokenize(text.tokenizer, ids)
        assert text.echo_with_offsets(ids, ids) == expected
        assert text.echo(ids) == expected[0]


def test_parts_of_characters_have_distinct_names(model):
    assert len(set(map(TokenText(model).name, range(VOCAB)))) == VOCAB


@pytest.mark.parametrize("prompt", ["", "the cat", "<s>the cat", [7, 8], []])
def test_prompts_are_encoded_as_the_model_would(model, prompt):
    (out,) = model.generate([prompt], max_new_tokens=1)
    assert model.encode([prompt])[0].tolist() == out.context_ids.tolist()


@pytest.fixture(scope="module", params=["llama2", "mistral"])
def fallback(request):
    """(kind, model, client) for a tokenizer that spells rare characters byte by byte."""
    source = tiny_model("llama", vocab_size=400)
    with (
        logitpack.from_transformers(source, make(request.param)) as model,
        serve_thread(model) as client,
    ):
        yield request.param, model, client


def dictate(monkeypatch, kind, answer):
    """Make every sampled generation give these tokens, and then the EOS."""
    ids = [*encode(kind, "\n" + answer)[len(encode(kind, "\n")) :], make(kind).eos_token_id]
    monkeypatch.setattr("logitpack.engine.head.sample", lambda *given: ids[len(given[-1])])


@pytest.mark.parametrize(
    ("prompt", "answer", "stop", "text"),
    [
        ("say 😀😀\n", "😀 ok", None, "😀 ok"),
        ("say", "ok 鬱鬱鬱鬱\nmore", "\n", "ok 鬱鬱鬱鬱"),
    ],
)
def test_bytes_become_whole_characters(fallback, monkeypatch, prompt, answer, stop, text):
    kind, model, client = fallback
    dictate(monkeypatch, kind, answer)
    (out,) = model.generate([prompt], max_new_tokens=30, stop=stop, temperature=1)
    assert (out.text, out.finish_reason) == (text, "stop")
    chunks = model.stream(prompt, max_new_tokens=30, stop=stop, temperature=1)
    assert "".join(chunk.text for chunk in chunks) == text
    options = {"model": "", "max_tokens": 30, "stop": stop}
    with openai_client(client) as remote:
        (choice,) = client.choices(prompt=prompt, **options)
        assert (choice["text"], choice["finish_reason"]) == (text, "stop")
        chat = [{"role": "user", "content": prompt}]
        events = remote.chat.completions.create(
            messages=chat, stream=True, logprobs=True, **options
        )
        choices = [event.choices[0] for event in events]
    assert "".join(each.delta.content for each in choices) == text
    spelled = b"".join(bytes(each.logprobs.content[0].bytes) for each in choices[1:])
    assert spelled.decode().startswith(text)


def test_served_text_leaves_out_special_tokens_but_can_stop_at_them(fallback, monkeypatch):
    kind, _, client = fallback
    ok, unknown, end = encode(kind, "ok"), *make(kind).convert_tokens_to_ids(["<unk>", "<|end|>"])
    ids = [*ok, unknown, *ok, end, *ok, make(kind).eos_token_id]
    monkeypatch.setattr("logitpack.engine.head.sample", lambda *given: ids[len(given[-1])])
    for path in ("/v1/completions", "/completions"):
        for options, text in [
            ({}, " ok ok ok"),
            ({"stop": "<|end|>"}, " ok ok"),
            ({"stop": "<|end|> ok"}, " ok ok"),
            ({"stop": "k<|end|>"}, " ok o"),
            ({"stop": "<|en"}, " ok ok"),
            ({"stop": "k o"}, " o"),
            ({"stop_token_ids": [unknown]}, " ok"),
            ({"skip_special_tokens": False}, " ok<unk> ok<|end|> ok"),
        ]:
            assert client.choices(path, prompt="the", **options)[0]["text"] == text


@pytest.mark.parametrize(("stop", "text"), [("<|end|> the", " ok cat"), (" cat<|end|>", " ok")])
def test_a_stop_string_spans_a_special_token_on_every_route(fallback, monkeypatch, stop, text):
    kind, model, client = fallback
    names = ["▁ok", "▁cat", "<|end|>", "▁the", "▁sat", "</s>"]
    ids = make(kind).convert_tokens_to_ids(names)
    monkeypatch.setattr("logitpack.engine.head.sample", lambda *given: ids[len(given[-1])])
    assert model.generate(["the"], stop=stop, temperature=1)[0].text == text
    assert "".join(chunk.text for chunk in model.stream("the", stop=stop, temperature=1)) == text
    assert client.choices("/completions", prompt="the", stop=stop)[0]["text"] == text
    with openai_client(client) as remote:
        complete = partial(remote.completions.create, model="", prompt="the", stop=stop)
        (choice,) = complete().choices
        assert (choice.text, choice.finish_reason) == (text, "stop")
        assert "".join(event.choices[0].text for event in complete(stream=True)) == text
        messages = [{"role": "user", "content": "the"}]
        chat = partial(remote.chat.completions.create, model="", messages=messages, stop=stop)
        assert chat().choices[0].message.content == text
        assert "".join(event.choices[0].delta.content for event in chat(stream=True)) == text


@pytest.mark.parametrize("logprobs", [None, 0])
@pytest.mark.parametrize(
    ("following", "max_tokens", "text", "offsets"),
    [
        (["<0x8C>", "<0xAB>", "▁sat"], 3, "the 猫 sat", [0, 3, 4, 4, 4, 5]),
        (["<0x8C>"], 1, "the \ufffd", [0, 3, 4, 4]),
        (["▁sat"], 1, "the \ufffd sat", [0, 3, 4, 5]),
        (["</s>"], 2, "the \ufffd", [0, 3, 4, 5]),
        ([], 0, "the \ufffd", [0, 3, 4]),
    ],
)
def test_an_echo_that_ends_inside_a_character_has_it_once(
    fallback, monkeypatch, logprobs, following, max_tokens, text, offsets
):
    kind, _, client = fallback
    prompt, ids = map(make(kind).convert_tokens_to_ids, (["▁the", "▁", "<0xE7>"], following))
    monkeypatch.setattr("logitpack.engine.head.sample", lambda *given: ids[len(given[-1])])
    options = {"prompt": prompt, "echo": True, "max_tokens": max_tokens, "logprobs": logprobs}
    with openai_client(client) as remote:
        whole = remote.completions.create(model="", **options).choices
        events = remote.completions.create(model="", stream=True, **options)
        for choices in (whole, [event.choices[0] for event in events]):
            assert "".join(each.text for each in choices) == text
            if logprobs is not None:
                assert [at for each in choices for at in each.logprobs.text_offset] == offsets


def test_an_encoder_s_echo_keeps_its_incomplete_character():
    with logitpack.load(tiny_checkpoint("t5")) as model, serve_thread(model) as client:
        prompt = model.tokenizer.encode("the 猫", add_special_tokens=False)[:-1]
        (new,) = client.choices(prompt=prompt, max_tokens=2, temperature=0)
        (both,) = client.choices(prompt=prompt, max_tokens=2, temperature=0, echo=True)
        assert both["text"] == "the \ufffd" + new["text"]


def test_offsets_count_the_accents_that_a_normaliser_merges():
    prompt, source = "the e\u0301 cate\u0301", tiny_model("llama", vocab_size=400)
    with (
        logitpack.from_transformers(source, composing()) as model,
        serve_thread(model) as client,
        openai_client(client) as remote,
    ):
        reply = remote.completions.create(
            model="", prompt=prompt, echo=True, logprobs=0, max_tokens=0
        )
        (score,) = model.score([("the", prompt.removeprefix("the"))])
    found = reply.choices[0].logprobs
    assert (found.tokens, found.text_offset) == (["the", " é", " caté"], [0, 3, 6])
    assert score.offsets.tolist() == [[0, 3], [3, 9]]


def test_text_after_ids_is_scored_as_after_text(fallback):
    _, model, client = fallback
    context = model.tokenizer.encode("the 猫が寝")
    after_ids, after_text = model.score([(context, "る"), ("the 猫が寝", "る")])
    assert after_ids.token_ids.tolist() == after_text.token_ids.tolist()
    (choice,) = client.choices(prompt="the 猫が寝る", echo=True, logprobs=0, max_tokens=0)
    served = choice["logprobs"]["token_logprobs"][len(context) :]
    assert served == pytest.approx(after_ids.token_logprobs, abs=1e-4)


def test_each_byte_token_starts_at_its_character(fallback, monkeypatch):
    kind, model, client = fallback
    (choice,) = client.choices(prompt="the 猫 sat", echo=True, logprobs=0, max_tokens=0)
    assert choice["logprobs"]["text_offset"] == [0, 0, 3, 4, 4, 4, 5]
    assert model.score_documents(["the 猫 sat"])[0].offsets[:, 0].tolist() == [0, 3, 4, 4, 4, 5]
    dictate(monkeypatch, kind, " 猫 sat")
    (choice,) = client.choices(prompt="the", echo=True, logprobs=0)
    assert choice["logprobs"]["text_offset"] == [0, 0, 3, 4, 4, 4, 5, 9]


def test_no_two_tokens_share_a_key_in_top_logprobs(fallback):
    _, model, client = fallback
    ids = list(range(5, 100))
    (choice,) = client.choices(prompt=ids, echo=True, logprobs=20, max_tokens=0)
    (score,) = model.score([(ids[:1], ids[1:])], top_logprobs=20)
    sizes = [len({token, *top}) for token, top in zip(ids[1:], score.top_ids, strict=True)]
    assert list(map(len, choice["logprobs"]["top_logprobs"][1:])) == sizes
