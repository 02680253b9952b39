import copy
import json
import pickle
from datetime import datetime

import pytest

from logitpack import InputError
from logitpack.text.chat import parse_chat
from logitpack.text.inputs import Inputs
from logitpack.text.pairs import preferences
from logitpack.text.tokenizer import Tokenizer
from tests.support.chats import TOOLS, assistant, call, result, system, template, user
from tests.support.tokenizers import CHAT_TEMPLATE, decode, each_kind, inputs_for, make

ROLES = ("user", "assistant") * 2
CHAT = [
    {"role": role, "content": content}
    for role, content in zip(ROLES, ["the cat", "cat sat", "then", "ok the"], strict=True)
]
OPENING = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"


def with_template(source, kind="llama3"):
    tokenizer = copy.deepcopy(make(kind))
    tokenizer.chat_template = source
    return Inputs(len(tokenizer), Tokenizer(tokenizer, None, False), 1, 2048)


def template_ids(tokenizer, chat, **options):
    return tokenizer.apply_chat_template(chat, return_dict=True, **options)["input_ids"]


@each_kind
def test_a_prompt_has_the_ids_that_transformers_gives_it(kind):
    given, expected = (
        inputs_for(kind),
        template_ids(make(kind), CHAT[:3], add_generation_prompt=True),
    )
    (pair,) = given.pairs([(CHAT[:3], "cat sat")])
    for ids in (
        *given.prompts([CHAT[:3]]),
        *given.prompts([CHAT[:3]], truncate=False, allow_empty=True),
        pair.context,
    ):
        assert ids.tolist() == expected
    assert decode(kind, [*expected, *pair.continuation]) == decode(kind, expected) + "cat sat"


@each_kind
def test_a_turn_and_a_document_have_the_ids_of_the_whole_chat(kind):
    given, expected = inputs_for(kind), template_ids(make(kind), CHAT)
    first, last = given.pairs([(CHAT[:1], CHAT[1:2]), (CHAT[:3], CHAT[3:])])
    assert [*last.context, *last.continuation] == expected
    assert "".join(decode(kind, last.continuation).split()) == "okthe<|end|>"
    (document,) = given.documents([CHAT])
    assert [*document.context, *document.ids] == expected
    assert document.ids[document.scored].tolist() == [*first.continuation, *last.continuation]
    offsets = pickle.loads(pickle.dumps(document.offsets))().tolist()
    assert offsets == first.offsets().tolist() + last.offsets().tolist()
    assert (offsets[0][0], offsets[-1]) == (0, [6, 6])


def test_a_template_that_writes_a_bos_gets_no_second():
    given = with_template("{{ bos_token }}" + CHAT_TEMPLATE)
    (pair,), (document,) = given.pairs([(CHAT[:1], CHAT[1:2])]), given.documents([CHAT])
    for ids in (*given.prompts([CHAT[:1]]), pair.context, [*document.context, *document.ids]):
        assert [index for index, token in enumerate(ids) if token == 1] == [0]


@pytest.mark.parametrize(
    ("source", "turns"),
    [
        pytest.param(
            "{% for m in messages %}{% if m.role == 'user' %}[Q] {{ m.content }} [A]"
            "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
            [" cat sat</s>", " ok the</s>"],
            id="no header",
        ),
        pytest.param(
            "{% for m in messages %}<|start|>{{ m.role }}\n"
            "{% if loop.last and m.role == 'assistant' %}(thought){% endif %}"
            "{{ m.content }}<|end|>\n{% endfor %}" + OPENING,
            ["cat sat<|end|>\n", "(thought)ok the<|end|>\n"],
            id="reasoning in the last turn only",
        ),
        pytest.param(
            CHAT_TEMPLATE + "{% if add_generation_prompt %}(think){% endif %}",
            ["cat sat<|end|>\n", "ok the<|end|>\n"],
            id="a prompt that no turn starts with",
        ),
        pytest.param(
            CHAT_TEMPLATE + "{% if not add_generation_prompt %}</s>{% endif %}",
            ["cat sat<|end|>\n", "ok the<|end|>\n</s>"],
            id="an EOS after the last turn",
        ),
        pytest.param(
            "{% for m in messages %}{% if m.role == 'user' %}<user>{{ m.content }}<bot>"
            "{% else %}{{ m.content }}\n{% endif %}{% endfor %}",
            ["cat sat\n", "ok the\n"],
            id="no marker",
        ),
    ],
)
def test_turns_are_found_whatever_the_template_does_around_them(source, turns):
    given = with_template(source)
    (document,), (pair,) = given.documents([CHAT]), given.pairs([(CHAT[:3], CHAT[3:])])
    assert decode("llama3", document.ids[document.scored]) == "".join(turns)
    assert decode("llama3", pair.continuation) == turns[1]


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (([{"content": "a"}], "a"), "message 0 must be like"),
        (([CHAT[0], "a"], "a"), "message 1 must be like"),
        (([{"role": "user", "content": 5}], "a"), '"content" of message 0 must be text'),
        (([{"role": "user", "content": "\ud800"}], "a"), "surrogate"),
        ((CHAT[0], "a"), "the context is a dict"),
        (CHAT[:2], r"expected a list of \(context, continuation\) pairs"),
        (("a", CHAT[1:2]), "needs a chat as its context"),
        ((CHAT[:1], CHAT[1:]), "as a document"),
        ((CHAT[:1], ""), "no tokens"),
    ],
)
def test_malformed_chats_are_named(pair, message):
    with pytest.raises(InputError, match=f"request 1: .*{message}"):
        inputs_for("gpt2").pairs([("a", "a"), pair])


def test_a_chat_needs_a_template_that_takes_it_and_a_turn_to_score():
    with pytest.raises(InputError, match="no chat template"):
        with_template(None).prompts([CHAT])
    with pytest.raises(InputError, match=r"refused these messages \(roles must alternate"):
        with_template("{{ raise_exception('roles must alternate') }}").prompts([CHAT])
    with pytest.raises(InputError, match="no tokenizer"):
        Inputs(10, None, 1, 8).prompts([CHAT])
    with pytest.raises(InputError, match='no "assistant" message'):
        inputs_for("gpt2").documents([CHAT[:1]])


def test_a_template_may_print_the_time(monkeypatch):
    class Clock(datetime):
        @classmethod
        def now(cls):
            return cls(2026, 1, next(days, 3))

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Clock)
    given, days = with_template("{{ strftime_now('%d') }}" + CHAT_TEMPLATE), iter(())
    (steady,), days = given.documents([CHAT]), iter([1])
    assert given.documents([CHAT])[0].scored.tolist() == steady.scored.tolist()
    days = iter([1])
    pair, _ = given.pairs(preferences(*map(parse_chat, (CHAT[:1], CHAT[1:2], CHAT[3:]))))
    assert decode("llama3", pair.continuation) == "cat sat<|end|>\n"


def test_tools_options_and_a_system_prompt_reach_the_template():
    given = with_template(template("qwen3"))
    chat = {"messages": CHAT[:1], "system": "Be brief.", "tools": json.dumps(TOOLS)}
    chat["chat_template_kwargs"] = {"enable_thinking": False}
    messages, options = [system("Be brief."), *CHAT[:1]], {"tools": TOOLS, "enable_thinking": False}
    prompt = template_ids(given.tokenizer.hf, messages, add_generation_prompt=True, **options)
    text, turn = given.pairs([(chat, "ok"), (chat, {"messages": CHAT[1:2]})])
    for ids in (*given.prompts([chat]), text.context, turn.context):
        assert ids.tolist() == prompt
    whole = chat | {"messages": CHAT[:2]}
    (document,), (ids,) = given.documents([whole]), given.finished_texts([whole], add_eos=True)
    expected = template_ids(given.tokenizer.hf, [*messages, CHAT[1]], **options)
    assert [*document.context, *document.ids] == ids.tolist() == expected


def test_openai_s_forms_give_the_ids_of_the_plain_ones():
    given = with_template(template("qwen2_5"))
    plain = [system("a"), user("b\nc"), assistant("", call("f", {"n": 3})), result("f", "d")]
    parts = [{"type": "text", "text": each} for each in "bc"]
    theirs = [plain[0] | {"role": "developer"}, user(parts) | {"tool_calls": None}]
    theirs += [assistant(None, call("f", '{"n": 3}')), plain[3]]
    one, other = given.prompts([plain, theirs])
    assert one.tolist() == other.tolist()


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ([user("a"), {"role": "asistant", "content": "b"}], "unknown role 'asistant'"),
        ([user("a"), {"role": "model", "content": "b"}], "unknown role 'model'"),
        ([user("a"), assistant("b", weight=0.5)], "cannot have the weight 0.5"),
        ([user("a") | {"weight": 1}, assistant("b")], "cannot have the weight 1"),
        ([user("a"), assistant("b", weight=0)], "nothing to score"),
        ([user("a"), assistant("b", train=False)], "'train', which would be ignored"),
        ([user("a"), assistant("", call("f", "{n: 3}"))], "arguments of 'f' .* valid JSON"),
        ([user("a"), assistant("", call("f", "[3]"))], "must be an object"),
        ([user("a"), assistant("", {"type": "function"})], "each tool call of message 1"),
        ({"messages": CHAT, "tool": TOOLS}, "no key 'tool'"),
        ({"messages": []}, "one or more messages"),
        ({"messages": CHAT, "tools": [5]}, "list of JSON schemas"),
        ({"messages": [system("a"), *CHAT], "system": "b"}, "differs from the chat's own"),
        ({"messages": CHAT, "chat_template_kwargs": [1]}, "must be an object"),
        ({"messages": CHAT, "chat_template_kwargs": {"chat_template": "a"}}, "cannot set"),
    ],
)
def test_what_would_be_ignored_or_misread_is_refused(chat, message):
    with pytest.raises(InputError, match=f"request 1: .*{message}"):
        inputs_for("gpt2").documents(["a", chat])


@pytest.mark.parametrize(
    ("name", "chat", "message"),
    [
        ("smollm2", {"messages": CHAT[:1], "tools": TOOLS}, "leaves out 'tools'"),
        ("smollm2", [CHAT[0], assistant("", call("f", {})), CHAT[2]], "leaves out 'tool_calls'"),
        ("phi4", [*CHAT[:2], result("f", "a")], "leaves out messages with the role 'tool'"),
        ("gptoss", [*CHAT[:2], system("a"), CHAT[2]], "leaves out message 2"),
    ],
)
def test_a_prompt_of_which_the_template_drops_a_part_is_refused(name, chat, message):
    with pytest.raises(InputError, match=message):
        with_template(template(name)).prompts([chat])
