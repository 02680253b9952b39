"""The real clients of /v1/chat/completions, against the real command."""

import openai
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalChatCompletion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.serving.support import ENDLESS, serve_thread
from tests.support.chats import TOOLS
from tests.support.configs import LIMIT, VOCAB
from tests.support.models import reference_distributions, reference_model

CHAT = [{"role": "system", "content": "bark"}, {"role": "user", "content": "the cat"}]


def greedy(model, folder, chat, count):
    """transformers' prompt, new ids and text."""
    ids = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    new = reference_model(folder).generate(torch.tensor([ids]), max_new_tokens=count)[0, len(ids) :]
    return ids, new.tolist(), model.tokenizer.decode(new, skip_special_tokens=True)


def test_a_reply_and_its_logprobs_are_those_of_transformers(client, model, folder):
    ids, new, text = greedy(model, folder, CHAT, 8)
    reply = client.chat.completions.create(
        model="any", messages=CHAT, max_completion_tokens=8, top_p=0, logprobs=True, top_logprobs=3
    )
    ChatCompletion.model_validate(reply.to_dict(), strict=True)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (text, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), 8)
    rows = reference_distributions(folder, ids, new)
    for entry, row in zip(choice.logprobs.content, rows, strict=True):
        found = [each.logprob for each in entry.top_logprobs]
        assert found == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, found[0])


def test_a_stream_adds_up_to_the_reply(client):
    asked = {"model": "any", "messages": CHAT, "max_tokens": 9, "n": 2, "seed": 4, "logprobs": True}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        gathered = stream.current_completion_snapshot
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    assert len(chunks) == 2 + whole.usage.completion_tokens + 1
    assert gathered.usage == whole.usage
    for one, other in zip(gathered.choices, whole.choices, strict=True):
        assert (one.message.role, one.message.content) == ("assistant", other.message.content)
        assert one.finish_reason == other.finish_reason
        assert [e.bytes for e in one.logprobs.content] == [e.bytes for e in other.logprobs.content]


def test_messages_may_come_in_any_of_openai_s_forms(client):
    def reply(messages):
        asked = {"model": "any", "messages": messages, "max_tokens": 4, "temperature": 0}
        return client.chat.completions.create(**asked).choices[0].message

    first = reply(CHAT)
    parts = [{"type": "text", "text": "the cat"}]
    assert reply([CHAT[0] | {"role": "developer"}, CHAT[1] | {"content": parts}]) == first
    plain = {"role": "assistant", "content": first.content}
    assert reply([*CHAT, first.model_dump(), CHAT[1]]) == reply([*CHAT, plain, CHAT[1]])


def test_tools_and_options_reach_the_template(client, model, monkeypatch):
    source = "{{ tools[0].function.name }}{{ mood }}" + model.tokenizer.chat_template
    monkeypatch.setattr(model.tokenizer, "chat_template", source)
    options = {"tools": TOOLS, "mood": "calm", "add_generation_prompt": True}
    ids = model.tokenizer.apply_chat_template(CHAT, return_dict=False, **options)
    body = {"messages": CHAT, "max_tokens": 1, "tools": TOOLS, "tool_choice": "none"}
    body["chat_template_kwargs"] = {"mood": "calm"}
    with serve_thread(model) as server:
        _, reply = server.ask("/v1/chat/completions", body)
    assert reply["usage"]["prompt_tokens"] == len(ids)


def test_the_limit_on_fields_leaves_the_keys_within_a_field_alone(model, monkeypatch):
    source = "{{ tools[0].function.name }}" + model.tokenizer.chat_template
    monkeypatch.setattr(model.tokenizer, "chat_template", source)
    many = {f"key{n}": {"type": "string"} for n in range(2000)}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": many}}}
    body = {"messages": CHAT, "max_tokens": 1, "tools": [tool], "tool_choice": "none"}
    body["chat_template_kwargs"] = many
    # Leading zeros give this small vocabulary as many keys as a real one can have.
    body["logit_bias"] = {"0" * (n // VOCAB) + str(n % VOCAB): 1 for n in range(2000)}
    with serve_thread(model) as server:
        assert server.ask("/v1/chat/completions", body)[0] == 200
        status, reply = server.ask("/v1/chat/completions", body | many)
    assert (status, "2006 fields" in reply["error"]["message"]) == (400, True)


def test_without_max_tokens_a_reply_may_fill_the_context(client):
    reply = client.chat.completions.create(model="any", messages=CHAT, **ENDLESS)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (LIMIT, "length")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "a"}]}, "message 0"),
        ({"messages": [{"role": "user", "content": 5}]}, "of message 0 must be text"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "list of parts like",
        ),
        ({"messages": [{"role": "user", "content": "a " * LIMIT}]}, "max_length"),
        ({"max_tokens": LIMIT - 2}, "max_length"),
        ({"top_logprobs": 2}, "set logprobs"),
        ({"tools": [{"type": "function"}]}, "does not parse calls"),
        ({"messages": [{"role": "usr", "content": "a"}]}, "unknown role"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "a"}}}, "cannot set"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_what_cannot_be_answered_is_refused(client, options, said):
    with pytest.raises(openai.BadRequestError, match=said):
        client.chat.completions.create(**{"model": "any", "messages": CHAT} | options)


@pytest.mark.parametrize("concurrent", [1, 2])
def test_lm_eval_gets_the_text_of_transformers(server, model, folder, concurrent):
    url = f"{server.url}/v1/chat/completions"
    lm = LocalChatCompletion(base_url=url, model="any", max_retries=1, num_concurrent=concurrent)
    chats, options = [CHAT, CHAT[1:]], {"until": ["e"], "max_gen_toks": 8, "do_sample": False}
    asked = [
        Instance("generate_until", {}, (lm.apply_chat_template(chat), options), 0) for chat in chats
    ]
    expected = [greedy(model, folder, chat, 8)[2].split("e")[0] for chat in chats]
    assert lm.generate_until(asked) == expected
