import numpy as np
import pytest

import logitpack
from tests.support.chats import template, user
from tests.support.configs import LIMIT
from tests.support.models import reference_logprobs, tiny_checkpoint, tiny_tokenizer

encode = tiny_tokenizer().encode


def probabilities(context, continuations, folder=None):
    folder, ids = folder or tiny_checkpoint("llama"), encode(context)
    return np.exp([reference_logprobs(folder, ids, encode(each)).sum() for each in continuations])


def assert_choice(choice, labels, expected):
    assert choice.label == labels[expected.argmax()]
    assert choice.mass == pytest.approx(expected.sum(), rel=1e-3)
    np.testing.assert_allclose(choice.probabilities, expected / expected.sum(), rtol=1e-3)


@pytest.mark.parametrize(
    ("prompt", "labels", "context", "space"),
    [
        ("Score:", ["-1", "0", "+1"], "Score:", " "),
        ("the cat ", ["sat", "0"], "the cat", " "),
        ("Score:\n", ["-1", "0", "+1"], "Score:\n", ""),
        ("Answer: (", ["A", "B"], "Answer: (", ""),
        ("2 + 2 =", ["4", "5"], "2 + 2 =", " "),
        ("**Answer:**", ["yes", "no"], "**Answer:**", " "),
        ("the cat", [" sat", "ran"], "the cat", " "),
        ("the cat", [" sat", " ran"], "the cat", " "),
        ("the cat", [".", "?"], "the cat", ""),
        ("答案是", ["对", "错"], "答案是", ""),
        ("정답은", ["예", "아니요"], "정답은", " "),
        (encode("Score:"), ["-1", "0"], "Score:", " "),
    ],
)
def test_one_spacing_holds_for_the_set(torch_model, prompt, labels, context, space):
    (choice,) = torch_model.choose([prompt], labels)
    assert_choice(choice, labels, probabilities(context, [space + x.strip() for x in labels]))


def test_a_join_replaces_the_space(torch_model):
    glued, led = (torch_model.choose(["the d"], ["og", "ay"], join=j)[0] for j in ("", "\nIs: "))
    assert [*glued.scores[1].context_ids, *glued.scores[1].token_ids] == encode("the d") + encode(
        "ay"
    )
    assert_choice(led, ["og", "ay"], probabilities("the d\nIs:", [" og", " ay"]))


def test_a_label_loses_what_longer_ones_take(model):
    labels = ["A++", "A", "B", "A+", "A-"]
    most, a, b, plus, minus = probabilities("Grade:", [f" {each}" for each in labels])
    (choice,) = model.choose(["Grade:"], labels)
    expected = np.array([most, a - plus - minus, b, plus - most, minus])
    assert_choice(choice, labels, expected)
    assert a / expected[1] > 1.002  # So the tolerance would not hide it.


def test_a_model_that_writes_the_longer_label_is_given_it():
    from logitpack.api.choose import label_logprobs

    ids = [np.array(each) for each in ([7], [7, 8], [9])]
    found = label_logprobs(ids, [np.log(each) for each in ([0.9], [0.9, 0.99], [0.05])])
    np.testing.assert_allclose(np.exp(found), [0.009, 0.891, 0.05])


@pytest.mark.parametrize(
    ("name", "lead"),
    [
        ("qwen3_5_think", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3", "assistant\n<think>\n\n</think>\n\n"),
        ("gptoss", "<|start|>assistant<|channel|>final<|message|>"),
        ("mistral", "[/INST] "),
    ],
)
def test_a_label_stands_where_the_content_of_a_reply_would(name, lead):
    folder, tokenizer = tiny_checkpoint("llama", max_position_embeddings=512), tiny_tokenizer()
    tokenizer.chat_template, chat, labels = template(name), [user("Is it?")], ["yes", "no"]
    turn = tokenizer.apply_chat_template(
        [*chat, {"role": "assistant", "content": "@"}], tokenize=False
    )
    context = turn.partition("@")[0]
    assert context.endswith(lead)
    with logitpack.load(folder, tokenizer=tokenizer) as model:
        (choice,), (text,) = model.choose([chat], labels), model.score([(chat, "yes")])
    assert_choice(choice, labels, probabilities(context, labels, folder))
    assert choice.scores[0].token_ids.tolist() == encode("yes")
    assert choice.scores[0].offsets.tolist() == [[0, 1], [1, 2], [2, 3]]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert text.context_ids.tolist() == encode(prompt)


def test_each_prompt_may_have_its_own_labels_and_is_computed_once(torch_model):
    sets, heard, before = [["a", "b", "c"], ["x", "y"]], {}, torch_model.stats.tokens_computed
    choices = torch_model.choose(["Pick:", "Then:"], sets, on_result=heard.__setitem__)
    assert torch_model.stats.tokens_computed - before == len(encode("Pick: ") + encode("Then: "))
    assert heard == dict(enumerate(choices))
    for choice, prompt, labels in zip(choices, ["Pick:", "Then:"], sets, strict=True):
        assert_choice(choice, labels, probabilities(prompt, [f" {each}" for each in labels]))
    assert torch_model.choose([], ["a"]) == []


def test_a_model_with_an_encoder_gets_no_space():
    folder = tiny_checkpoint("t5")
    (choice,) = logitpack.load(folder).choose(["Is it?"], ["yes", "no"])
    context = tiny_tokenizer("eos").encode("Is it?")
    expected = np.exp([reference_logprobs(folder, context, encode(x)).sum() for x in ("yes", "no")])
    assert_choice(choice, ["yes", "no"], expected)


@pytest.mark.parametrize(
    ("prompts", "labels", "message"),
    [
        ("a", ["x", "y"], "prompts must be a list"),
        (["a"], "xy", "labels must be a list"),
        (["a"], [], "not blank"),
        (["a"], ["x", " "], "not blank"),
        (["a"], ["x", " x"], "occurs twice"),
        (["a"], [["x"], ["y"]], "2 entries for 1 prompts"),
        (["a", "b"], [["x"], [1]], "request 1: labels must be texts"),
        (["a", 5], ["x", "y"], "request 1: the prompt must be text"),
        (["a", "x" * LIMIT], ["x", "y"], "request 1: .*never cut"),
        (["a", [user("x" * LIMIT)]], ["x", "y"], "request 1: .*never cut"),
    ],
)
def test_bad_input_is_named(torch_model, prompts, labels, message):
    with pytest.raises(logitpack.InputError, match=message):
        torch_model.choose(prompts, labels)
