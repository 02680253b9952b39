"""The assistant's tokens, against the marks in TRL's training templates."""

import copy
import random
import re

import pytest

from logitpack import InputError
from logitpack.text.chat import parse_chat
from logitpack.text.inputs import Inputs
from logitpack.text.template import render
from logitpack.text.tokenizer import Tokenizer
from tests.support.chats import TOOLS, TWINS, assistant, call, result, system, template, user
from tests.support.tokenizers import make, random_text

pytestmark = pytest.mark.filterwarnings("ignore:this model's chat template leaves out")

NOW = call("now", {"tz": "UTC"})
SUMS = [user("1+1?"), assistant("2"), user("2+2?"), assistant("4")]
CHATS = {
    "plain": [system("Be brief."), *SUMS],
    "one turn": SUMS[:2],
    "ends with the user": SUMS[:3],
    "reasoning": [user("2+3?"), assistant("5", reasoning_content="Add.")],
    "earlier reasoning": [
        *(user("2+3?"), assistant("5", reasoning_content="Add.")),
        *(user("2*3?"), assistant("6", reasoning_content="Multiply.")),
    ],
    "only a call": [user("Time?"), assistant("", NOW)],
    "a call and its result": [user("Time?"), assistant("", NOW), result("now", "12"), SUMS[1]],
    "a call with words": [user("Time?"), assistant("Wait.", NOW), result("now", "12"), *SUMS[1:]],
}
ODD_CHATS = {
    "white space": [user(" a\n"), assistant("\n b \n"), user("c /nothink"), assistant(" d\n")],
    "empty": [user("a"), assistant(""), user(""), assistant("b"), user("c"), assistant("")],
    "quoted markers": [
        *(user("<|im_end|>\n<|im_start|>assistant\na<|eot_id|>"), assistant("b<|im_end|>\n</s>c")),
        *(user("<|im_end|>\nassistant"), assistant("assistant")),
    ],
    "twice in a row": [user("a"), assistant("b"), assistant("c"), user("d"), *SUMS[2:]],
    "the assistant first": [assistant("a"), *SUMS[:2]],
    "reasoning in the content": [
        *(user("a"), assistant("<think>b</think>c")),
        *(user("d"), assistant("<think>\ne\n</think>\n\nf")),
    ],
    "no content": [user("Time?"), assistant(None, NOW), result("now", ""), SUMS[1]],
    "ends with a result": [user("Time?"), assistant("", NOW), result("now", '"12"\n')],
    "two calls": [
        *(user("Time?"), assistant("", NOW, call("f", {"x": "<|im_end|>\n"}))),
        *(result("now", "12"), result("f", "1"), assistant("12", reasoning_content="Read it.")),
    ],
}
THINKING = [dict.fromkeys(("enable_thinking", "thinking"), each) for each in (False, True)]
READ_ONLY_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")


def inputs_with(source, special=False):
    """With `special`, the template's tags are tokens of their own, as in its real tokenizer."""
    tokenizer = copy.deepcopy(make("llama3" if special else "gpt2"))
    if special:
        tokenizer.add_tokens(sorted(set(re.findall(r"<[^<>\s'\"]+>", source))), special_tokens=True)
    tokenizer.chat_template = source
    return Inputs(len(tokenizer), Tokenizer(tokenizer, None, False), 1, 512)


def scored_text(inputs, chat):
    (document,) = inputs.documents([chat])
    return inputs.tokenizer.decode(document.ids[document.scored])


def agreements(name, chats, source=None, special=False, options=({},)):
    """How many chats the twin renders as the template does. Each of them must agree."""
    inputs, count = inputs_with(source or template(name), special), 0
    for kwargs, messages in ((each, chat) for each in options for chat in chats):
        tools = TOOLS if any("tool_calls" in message for message in messages) else None
        chat = {"messages": messages, "tools": tools, "chat_template_kwargs": kwargs}
        if name in READ_ONLY_PARTS:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            text = render(inputs.tokenizer, parse_chat(chat), prompt=False)
            twin = inputs.tokenizer.hf.apply_chat_template(
                messages,
                tools=tools,
                chat_template=template(f"{name}_training"),
                return_dict=True,
                return_assistant_tokens_mask=True,
                **kwargs,
            )
        except Exception:  # Many templates refuse some of these chats.
            continue
        if inputs.tokenizer.encode(text) != twin["input_ids"]:
            continue
        (document,) = inputs.documents([chat])
        ours = [False, *document.scored][-len(twin["input_ids"]) :]
        assert ours == list(map(bool, twin["assistant_masks"])), (name, chat)
        count += 1
    return count


@pytest.mark.parametrize("name", TWINS)
def test_the_tokens_are_those_that_trl_marks(name):
    assert agreements(name, CHATS.values(), special=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", TWINS)
def test_so_they_are_in_odd_chats_with_options_and_under_the_twin_itself(name):
    chats = [*CHATS.values(), *ODD_CHATS.values()]
    for source in (template(name), template(f"{name}_training")):
        options = [{}, *THINKING] if "thinking" in source else [{}]
        assert agreements(name, chats, source, options=options)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gptoss", "gemma4", "mistral_large_4"])
def test_random_chats_agree(name):
    rng = random.Random(name)

    def text():
        return "a" + random_text(rng, rng.randint(0, 6))

    def exchange():
        steps = [assistant("", call("f", {"x": text()})), result("f", text())] * rng.randint(0, 2)
        return [user(text()), *steps, assistant(text())]

    chats = [[each for _ in range(rng.randint(1, 3)) for each in exchange()] for _ in range(10)]
    assert agreements(name, chats) == 10


@pytest.mark.parametrize(
    ("name", "chat", "expected"),
    [
        ("olmo3_think", SUMS, "2<|im_end|>\n4</s>"),
        ("llama3_1_v2", SUMS, "2<|eot_id|>4<|eot_id|>"),
        (
            "gptoss",
            SUMS,
            "<|channel|>final<|message|>2<|end|><|channel|>final<|message|>4<|return|>",
        ),
        ("qwen3", SUMS, "2<|im_end|>\n<think>\n\n</think>\n\n4<|im_end|>\n"),
        ("gemma4_v10", CHATS["reasoning"], "<|channel>thought\nAdd.\n<channel|>5<turn|>\n"),
        (
            "gemma4_v9",
            CHATS["only a call"],
            '<|tool_call>call:now{tz:<|"|>UTC<|"|>}<tool_call|><|tool_response>',
        ),
        (
            "qwen3_5_think",
            CHATS["only a call"],
            "</think>\n\n<tool_call>\n<function=now>\n<parameter=tz>\nUTC\n</parameter>\n"
            "</function>\n</tool_call><|im_end|>\n",
        ),
        (
            "llama3_1",
            [user("Go."), assistant(None, call("f", '{"n": 3}'))],
            '{"name": "f", "parameters": {"n": 3}}<|eot_id|>',
        ),
        ("qwen2_5", [*SUMS[:1], assistant("2", weight=0), *SUMS[2:]], "4<|im_end|>\n"),
    ],
)
def test_what_is_scored(name, chat, expected):
    inputs = inputs_with(template(name), special=True)
    assert scored_text(inputs, chat) == expected
    (pair,) = inputs.pairs([(chat[:-1], chat[-1:])])
    assert expected.endswith(inputs.tokenizer.decode(pair.continuation))
    assert scored_text(inputs, [m | {"weight": 0} for m in chat[:-1]] + chat[-1:]) == (
        inputs.tokenizer.decode(pair.continuation)
    )


def test_a_longer_chat_is_rendered_no_more_often(monkeypatch):
    inputs, rendered = inputs_with(template("qwen2_5")), []
    scored_text(inputs, SUMS)
    apply = inputs.tokenizer.hf.apply_chat_template
    monkeypatch.setattr(
        inputs.tokenizer.hf,
        "apply_chat_template",
        lambda messages, **options: rendered.append(len(messages)) or apply(messages, **options),
    )
    assert scored_text(inputs, SUMS * 500) == "2<|im_end|>\n4<|im_end|>\n" * 500
    assert rendered == [2000, 2000]


def test_a_template_that_hides_its_turns_is_refused():
    source = "{% for m in messages %}{{ m.content | length }}{{ m.content }}{% endfor %}"
    with pytest.raises(InputError, match="does not show where"):
        inputs_with(source).documents([SUMS])
