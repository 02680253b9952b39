"""The fields that vLLM adds to OpenAI's protocol, against transformers."""

import random
from contextlib import closing

import numpy as np
import pytest
import torch

import logitpack
from logitpack.serving import Settings
from logitpack.serving.replies import TokenText
from tests.serving.support import ENDLESS, next_event, serve_thread
from tests.support.configs import VOCAB
from tests.support.models import reference_logits, tiny_checkpoint, tiny_model
from tests.support.tokenizers import each_kind, make, random_text

CHAT = "/v1/chat/completions"
TEXT = "the cat sat on the 猫 mat"
MESSAGES = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "the dog"}]
IDS = {"max_tokens": 1, "return_token_ids": True}


def reply(server, path, **body):
    status, found = server.ask(path, body)
    assert status == 200, found
    return found


def events(server, path, **body):
    with closing(server.send(path, body | {"stream": True})) as connection:
        response = connection.getresponse()
        return list(iter(lambda: next_event(response), None))


def assert_prompt_logprobs(entries, folder, ids, count, temperature=1.0):
    expected = (reference_logits(folder, ids) / temperature).log_softmax(1)
    assert entries[0] is None
    for entry, token, row in zip(entries[1:], ids[1:], expected[:-1], strict=True):
        order = row.argsort(descending=True).tolist()
        assert list(map(int, entry)) == list(dict.fromkeys([token, *order[:count]]))
        for key, each in entry.items():
            assert each["rank"] == order.index(int(key)) + 1
            assert each["logprob"] == pytest.approx(row[int(key)].item(), abs=1e-4)


@pytest.mark.parametrize("count", [0, 1, 20])
@pytest.mark.parametrize(
    "options",
    [{"max_tokens": 1}, {"max_tokens": 0}, {"max_tokens": 3, "n": 2}, {"max_tokens": 1, "n": 2}],
)
def test_prompt_logprobs_are_in_each_choice(server, model, folder, count, options):
    prompts = [model.tokenizer(TEXT).input_ids, [7], [9, 8]]
    options = options | {"prompt": [TEXT, *prompts[1:]], "temperature": 0.5, "seed": 0}
    choices, plain = server.choices(prompt_logprobs=count, **options), server.choices(**options)
    for choice, other in zip(choices, plain, strict=True):
        ids = prompts[choice["index"] // options.get("n", 1)]
        assert_prompt_logprobs(choice.pop("prompt_logprobs"), folder, ids, count)
        assert choice == other


@pytest.mark.parametrize("max_tokens", [1, 3])
def test_a_chat_has_its_prompt_logprobs_and_ids_at_the_top(server, model, folder, max_tokens):
    options = {"messages": MESSAGES[:1], "max_tokens": max_tokens, "seed": 1, "logprobs": True}
    options |= {"top_logprobs": 2, "return_token_ids": True}
    found, plain = reply(server, CHAT, prompt_logprobs=5, **options), reply(server, CHAT, **options)
    ids = model.tokenizer.apply_chat_template(MESSAGES[:1], add_generation_prompt=True).input_ids
    assert found["prompt_token_ids"] == ids
    assert_prompt_logprobs(found["prompt_logprobs"], folder, ids, 5)
    (choice,), (other,) = found["choices"], plain["choices"]
    assert (choice["token_ids"], choice["message"]) == (other["token_ids"], other["message"])
    assert len(choice["token_ids"]) == max_tokens
    assert [len(each["top_logprobs"]) for each in choice["logprobs"]["content"]] == [2] * max_tokens


def test_the_operator_may_allow_the_whole_vocabulary(model):
    with serve_thread(model, logprobs=VOCAB) as server:
        (choice,) = server.choices(prompt=[5, 6], prompt_logprobs=-1, max_tokens=1)
    entries = choice["prompt_logprobs"][1].values()
    assert sorted(each["rank"] for each in entries) == list(range(1, VOCAB + 1))


@pytest.mark.parametrize("echo", [False, True])
def test_a_flag_tempers_prompt_logprobs_and_nothing_else(server, model, folder, echo):
    ids = model.tokenizer(TEXT).input_ids
    options = {"prompt": ids, "prompt_logprobs": 2, "max_tokens": 1, "seed": 0, "echo": echo}
    with serve_thread(model, Settings(tempers_prompt_logprobs=True)) as teacher:
        for temperature, logprobs in [(2.0, None), (2.0, 1), (0, None)]:
            body = options | {"temperature": temperature, "logprobs": logprobs}
            (choice,), (plain,) = teacher.choices(**body), server.choices(**body)
            assert_prompt_logprobs(choice["prompt_logprobs"], folder, ids, 2, temperature or 1)
            assert choice["text"] == plain["text"]
            if logprobs:
                own = plain["logprobs"]["token_logprobs"]
                assert choice["logprobs"]["token_logprobs"] == pytest.approx(own, abs=1e-4)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_shared_start_is_computed_once_over_many_requests(model, temperature):
    choose = random.Random(0).choices
    start, before = choose(range(VOCAB), k=40), model.stats
    with serve_thread(model) as server:
        for first in range(10):
            prompt = [*start, first, *choose(range(VOCAB), k=4)]
            options = {"temperature": temperature, "cache_salt": f"at {temperature}"}
            server.choices(prompt=prompt, prompt_logprobs=5, max_tokens=1, **options)
    # Each request may compute the last shared token again, to find its own token's rank there.
    assert model.stats.tokens_computed - before.tokens_computed <= 40 + 10 * 5 + 9
    assert model.stats.forwards - before.forwards == 10


@each_kind
def test_decoded_tokens_join_to_the_text(kind):
    rng, tokenizer = random.Random(0), make(kind)
    network = tiny_model("llama", vocab_size=len(tokenizer))
    with logitpack.from_transformers(network, tokenizer) as model:
        text = TokenText(model)
    anchor = text.tokenizer.anchor
    for _ in range(100):
        ids = text.tokenizer.encode("the" + random_text(rng, 8, special=False))
        rows = np.array([[token, rng.randrange(len(tokenizer)), token] for token in ids], np.int32)
        decoded = list(text.decoded(anchor[-1], rows))
        assert "".join(row[0] for row in decoded) == text.tokenizer.decode_after(anchor, ids)
        assert all(row[0] == row[2] for row in decoded)


def test_the_token_that_completes_a_character_carries_it(server):
    (choice,) = server.choices(prompt="the猫 cat", prompt_logprobs=0, max_tokens=1)
    own = [next(iter(entry.values()))["decoded_token"] for entry in choice["prompt_logprobs"][1:]]
    assert own == ["the", "", "", "猫", " cat"]


@pytest.mark.parametrize("path", ["/v1/completions", CHAT])
def test_a_stream_has_the_ids_of_the_whole_reply(server, path):
    given = {"messages": MESSAGES[:1]} if path == CHAT else {"prompt": TEXT}
    body = given | IDS | {"max_tokens": 3, "seed": 0, "prompt_logprobs": 0}
    whole, streamed = reply(server, path, **body), events(server, path, **body)
    ids = [token for event in streamed for token in event["choices"][0].get("token_ids", [])]
    assert ids == whole["choices"][0]["token_ids"]
    first, other = (each if path == CHAT else each["choices"][0] for each in (streamed[0], whole))
    assert first["prompt_token_ids"] == other["prompt_token_ids"]
    assert len(first["prompt_logprobs"]) == len(first["prompt_token_ids"])
    status, refusal = server.ask(path, body | {"stream": True, "prompt_logprobs": 1})
    assert (status, refusal["error"]["param"]) == (400, "prompt_logprobs")


def test_chosen_ids_replace_the_alternatives_of_new_tokens(server, folder):
    chosen = [250, 4, 99]
    options = IDS | {"logprob_token_ids": chosen, "return_tokens_as_token_ids": True}
    (choice,) = server.choices(prompt=[5, 6], logprobs=1, echo=True, **options)
    (token,), logprobs = choice["token_ids"], choice["logprobs"]
    assert logprobs["tokens"] == ["token_id:5", "token_id:6", f"token_id:{token}"]
    first, second = reference_logits(folder, [5, 6]).log_softmax(1)
    listed = [(first, [first.argmax().item(), 6]), (second, [*chosen, token])]
    for found, (row, ids) in zip(logprobs["top_logprobs"][1:], listed, strict=True):
        assert found == pytest.approx({f"token_id:{i}": row[i].item() for i in ids}, abs=1e-4)

    found = reply(server, CHAT, messages=MESSAGES[:1], logprobs=True, **options)
    (entry,) = found["choices"][0]["logprobs"]["content"]
    row = reference_logits(folder, found["prompt_token_ids"])[-1].log_softmax(0)
    ids = dict.fromkeys([*found["choices"][0]["token_ids"], *chosen])
    listed = {each["token"]: each["logprob"] for each in entry["top_logprobs"]}
    assert listed == pytest.approx({f"token_id:{i}": row[i].item() for i in ids}, abs=1e-4)


@pytest.mark.parametrize("special", [None, False, True])
@pytest.mark.parametrize("side", [None, "left", "right"])
def test_a_text_is_cut_as_its_tokenizer_cuts_it(server, model, monkeypatch, special, side):
    monkeypatch.setattr(model.tokenizer, "truncation_side", side or "left")
    ids = list(range(3, VOCAB)) * 3
    for count in (2, 7, 40, -1):
        length = model.max_length - 2 if count == -1 else count
        options = {"truncate_prompt_tokens": count, "truncation_side": side, "max_tokens": 2}
        texts = [TEXT, f"dogs {TEXT * 3000} bark"]
        choices = server.choices(prompt=[*texts, ids], add_special_tokens=special, **IDS | options)
        cut = model.tokenizer(
            texts, add_special_tokens=special is not False, truncation=True, max_length=length
        )
        expected = [*cut.input_ids, ids[:length] if side == "right" else ids[-length:]]
        assert [choice["prompt_token_ids"] for choice in choices] == expected


def test_an_echo_has_only_what_was_kept(server):
    options = {"echo": True, "logprobs": 0, "max_tokens": 0, "add_special_tokens": False}
    prompts = ["the cat sat on the mat", "the dog"]
    cut, whole = server.choices(prompt=prompts, truncate_prompt_tokens=2, **options)
    assert (cut["text"], cut["logprobs"]["text_offset"]) == (" the mat", [0, 4])
    assert (whole["text"], whole["logprobs"]["tokens"]) == ("the dog", ["the", " dog"])


@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
    ],
)
def test_a_chat_ends_as_in_transformers(server, model, options):
    text = model.tokenizer.apply_chat_template(MESSAGES, tokenize=False, **options)
    for special in (False, True):
        ids = model.tokenizer(text, add_special_tokens=special).input_ids
        body = IDS | options | {"messages": MESSAGES, "add_special_tokens": special or None}
        assert reply(server, CHAT, **body)["prompt_token_ids"] == ids
        nested = {"chat_template_kwargs": options, "add_special_tokens": special}
        found = reply(server, "/tokenize", messages=MESSAGES, return_token_strs=True, **nested)
        assert found["tokens"] == ids
        assert found["token_strs"] == model.tokenizer.convert_ids_to_tokens(ids)
        cut = reply(server, CHAT, truncate_prompt_tokens=6, **body)["prompt_token_ids"]
        assert cut == ([ids[0], *ids[-5:]] if special else ids[-6:])


def test_documents_go_to_the_template(model, monkeypatch):
    template = "{% for each in documents %}{{ each.text }}{% endfor %}{{ messages[0].content }}"
    monkeypatch.setattr(model.tokenizer, "chat_template", template)
    with serve_thread(model) as server:
        found = reply(server, CHAT, messages=MESSAGES[:1], documents=[{"text": "dogs "}], **IDS)
    assert model.tokenizer.decode(found["prompt_token_ids"]) == f"dogs {TEXT}"


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, None),
        (CHAT, {"logprobs": True, "top_logprobs": 101}, "top_logprobs"),
        (CHAT, {"logprobs": True, "logprob_token_ids": [VOCAB]}, "logprob_token_ids"),
        (CHAT, {"logprobs": True, "logprob_token_ids": list(range(257))}, "logprob_token_ids"),
        *((CHAT, {name: "low"}, name) for name in ("reasoning_effort", "verbosity", "audio")),
        *((CHAT, {name: {}}, name) for name in ("web_search_options", "moderation")),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"echo": True}, "echo"),
        ("/tokenize", {"prompt": "a"}, "prompt"),
        ("/v1/embeddings", {"input": "a"}, "input"),
        ("/v1/embeddings", {"messages": [[]]}, "messages"),
    ],
)
def test_what_cannot_be_answered_is_refused(server, path, body, param):
    status, found = server.ask(path, {"messages": MESSAGES} | body)
    assert (status, found["error"]["param"]) == (400, param or "continue_final_message")


def test_documents_that_the_template_leaves_out_are_refused(server):
    status, found = server.ask(CHAT, {"messages": MESSAGES, "documents": [{"text": "dogs"}]})
    assert status == 400
    assert "leaves out 'documents'" in found["error"]["message"]


@pytest.mark.parametrize(("copies", "count"), [(30, 1), (3000, 1), (1, 500)])
def test_a_long_chat_is_cut_or_refused_in_the_words_that_inspect_knows(server, copies, count):
    messages = [{"role": "user", "content": TEXT * copies}] * count
    status, found = server.ask(CHAT, {"messages": messages})
    assert status == 400
    assert "maximum context length" in found["error"]["message"]
    found = reply(server, CHAT, messages=messages, truncate_prompt_tokens=9, **IDS)
    assert len(found["prompt_token_ids"]) == 9


def test_the_limit_on_a_reply_counts_what_the_reply_holds(model, monkeypatch):
    for module in ("replies", "completions"):
        monkeypatch.setattr(f"logitpack.serving.{module}.MAX_REPLY_NUMBERS", 400)
    chat = {"messages": MESSAGES[:1], "n": 20, **ENDLESS}
    with serve_thread(model) as server:
        found = reply(server, CHAT, **chat)
        assert found["usage"]["completion_tokens"] == 400
        left = 400 - 3 * 2 * found["usage"]["prompt_tokens"]
        found = reply(server, CHAT, prompt_logprobs=1, **chat)
        assert found["usage"]["completion_tokens"] == left - left % 20
        assert server.choices(prompt=[5] * 30, n=4, logprobs=20, **IDS)
        body = {"prompt": [5] * 30, "n": 4, "prompt_logprobs": 1, "max_tokens": 0}
        status, found = server.ask("/v1/completions", body)
        assert (status, found["error"]["param"]) == (413, "prompt_logprobs")


def test_fields_that_change_no_answer_are_taken(client):
    options = {"model": "", "messages": MESSAGES, "max_tokens": 3, "seed": 0}
    found = client.chat.completions.create(
        **options,
        metadata={"run": "1"},
        store=True,
        service_tier="flex",
        safety_identifier="a",
        prompt_cache_key="a",
        prompt_cache_options={"mode": "implicit"},
        prompt_cache_retention="24h",
        prediction={"type": "content", "content": "a"},
        parallel_tool_calls=False,
        functions=[],
        function_call="none",
        modalities=["text"],
    )
    assert found.choices == client.chat.completions.create(**options).choices


@pytest.mark.parametrize(
    ("path", "given"),
    [
        ("/v1/completions", {"prompt": TEXT, "max_tokens": 1}),
        (CHAT, {"messages": MESSAGES, "max_tokens": 1}),
        ("/v1/embeddings", {"messages": MESSAGES}),
        ("/v1/decisions", {"input": "a", "questions": [{"type": "predicate", "instructions": ""}]}),
    ],
)
def test_requests_share_a_prefix_only_under_one_salt(model, path, given):
    model.reset_prefix_cache()
    hits = []
    with serve_thread(model) as server:
        for salt in ("a", "b", None, "a"):
            before = model.stats.tokens_cached
            reply(server, path, cache_salt=salt, **given)
            hits.append(model.stats.tokens_cached > before)
    assert hits == [False, False, False, True]


def vectors(server, **body):
    found = reply(server, "/v1/embeddings", **body)
    return np.array([each["embedding"] for each in found["data"]]), found["usage"]["prompt_tokens"]


def test_messages_are_embedded_with_no_reply_opened(server, model):
    chats = [MESSAGES[:1], MESSAGES]
    ids = [model.tokenizer.apply_chat_template(chat).input_ids for chat in chats]
    opened = model.tokenizer.apply_chat_template(chats[0], add_generation_prompt=True).input_ids
    for body, expected in [
        ({"messages": chats}, ids),
        ({"messages": MESSAGES}, ids[1:]),
        ({"messages": chats[0], "add_generation_prompt": True}, [opened]),
        ({"messages": chats, "truncate_prompt_tokens": 9}, [each[:9] for each in ids]),
        (
            {"input": ids, "truncate_prompt_tokens": 3, "truncation_side": "left"},
            [each[-3:] for each in ids],
        ),
        (
            {"input": TEXT * 99, "truncate_prompt_tokens": -1},
            [model.tokenizer(TEXT * 99).input_ids[: model.max_length]],
        ),
    ]:
        found, count = vectors(server, **body)
        np.testing.assert_allclose(found, model.embed(expected, normalize=True), atol=1e-5)
        assert count == sum(map(len, expected))


def test_the_model_may_be_served_under_another_name(model):
    with serve_thread(model, Settings(model_name="org/name")) as server:
        assert server.ask("/v1/models", method="GET")[1]["data"][0]["id"] == "org/name"
        assert reply(server, "/v1/completions", prompt="a", max_tokens=1)["model"] == "org/name"


def test_a_banned_token_is_sent_as_a_number_and_ranked_last():
    network = tiny_model("gptj")
    with torch.no_grad():
        network.lm_head.bias[7] = -torch.inf
    with logitpack.from_transformers(network) as model, serve_thread(model) as server:
        (choice,) = server.choices(prompt=[5, 7], prompt_logprobs=0, max_tokens=1)
    entry = {"logprob": -9999, "rank": VOCAB, "decoded_token": ""}
    assert choice["prompt_logprobs"] == [None, {"7": entry}]


def test_t5_cannot_score_its_prompt():
    with logitpack.load(tiny_checkpoint("t5")) as model, serve_thread(model) as server:
        status, found = server.ask("/v1/completions", {"prompt": "a", "prompt_logprobs": 1})
    assert status == 400
    assert "prompt_logprobs needs a model without an encoder" in found["error"]["message"]
