"""`/v1/decisions`, through OpenAI's client, against transformers."""

import json
import re
import shutil

import numpy as np
import openai
import pytest
import transformers
from openai.types import Decision
from typer.testing import CliRunner

import logitpack
from logitpack.cli.model_commands import app
from logitpack.errors import InputError
from logitpack.serving import Settings
from logitpack.serving.decisions.template import DEFAULT_TEMPLATE, check_template
from tests.manual.pages import blocks
from tests.serving.support import openai_client, serve_thread
from tests.support.models import reference_logprobs, tiny_checkpoint

PREDICATE = {"type": "predicate", "instructions": "A cat?"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def choice(*values, **fields):
    choices = [each if isinstance(each, dict) else {"value": each} for each in values]
    return {"type": "choice", "instructions": "Who?", "choices": choices} | fields


def decide(client, *questions, input="the cat sat", **fields):
    """The client builds its replies without checking them, so they are validated here."""
    create = client.decisions.with_raw_response.create
    reply = create(model="any", input=input, questions=questions, **fields)
    return Decision.model_validate_json(reply.text, strict=True, extra="forbid")


def probabilities(answer):
    return [each.probability for each in answer.probabilities]


class Reference:
    """What transformers gives for the prompt that the manual describes."""

    def __init__(self, folder, form="chat"):
        self.folder, self.form = folder, form
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def ids(self, prompt, label, prefix="Answer:"):
        def encode(text):
            return self.tokenizer.encode(text, add_special_tokens=False)

        if self.form == "chat":
            reply = f" {prefix} {label}" if prefix else f" {label}"
            return encode(f"user: {prompt}\nassistant:"), encode(reply)
        context = self.tokenizer.encode(f"{prompt}\n{prefix}")
        return context, encode(label if self.form == "t5" else f" {label}")

    def logprobs(self, prompt, labels, prefix="Answer:"):
        pairs = [self.ids(prompt, label, prefix) for label in labels]
        return np.array([reference_logprobs(self.folder, *pair).sum() for pair in pairs], float)

    def expected(self, instructions, labels, calibrated, text="the cat sat", ending=""):
        logprobs = self.logprobs(f"{text}\n\nQuestion: {instructions}{ending}", labels)
        if calibrated:
            logprobs -= self.logprobs(f"\n\nQuestion: {ending}", labels)
        return normalised(logprobs)


def normalised(logprobs):
    return pytest.approx(np.exp(logprobs - np.logaddexp.reduce(logprobs)), rel=2e-3, abs=0)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def roomy():
    """(model, client, reference), with more positions, and in this process."""
    folder = tiny_checkpoint("llama", "bos", max_position_embeddings=2048)
    with (
        logitpack.load(folder, backend="torch") as model,
        serve_thread(model) as server,
        openai_client(server) as client,
    ):
        yield model, client, Reference(folder)


def check_each_type(client, reference):
    levels = [{"label": "1", "description": "mat"}, {"label": "2"}, {"label": "3"}]
    predicate, bare, described, score = decide(
        client,
        PREDICATE | {"name": "cat"},
        choice("dog", "cat", "rain"),
        choice({"value": "p1", "description": "the dog ran"}, {"value": "p2", "description": "a"}),
        {"type": "score", "instructions": "How?", "levels": levels},
    ).answers

    assert (predicate.name, bare.name) == ("cat", None)
    expected = reference.expected("A cat?", ["Yes", "No"], True, ending=" Yes or no?")
    assert [predicate.probability, 1 - predicate.probability] == expected

    assert probabilities(bare) == reference.expected("Who?", ["dog", "cat", "rain"], False)
    assert bare.choice == max(bare.probabilities, key=lambda each: each.probability).value
    assert bare.confidence == pytest.approx((max(probabilities(bare)) - 1 / 3) / (1 - 1 / 3))

    labels = ["p1: the dog ran", "p2: a"]
    assert probabilities(described) == reference.expected("Who?", labels, True)
    assert [each.value for each in described.probabilities] == ["p1", "p2"]

    assert probabilities(score) == reference.expected("How?", ["1: mat", "2", "3"], True)
    assert [(each.value, each.label) for each in score.probabilities] == list(enumerate("123"))
    assert score.score == pytest.approx(np.dot(probabilities(score), [0, 1, 2]))


def test_the_real_server_answers_each_type_of_question(client, reference):
    check_each_type(client, reference)


@pytest.mark.parametrize(("family", "form"), [("llama", "text"), ("t5", "t5")])
def test_a_model_without_a_chat_template_continues_the_text(family, form, tmp_path):
    folder = shutil.copytree(tiny_checkpoint(family, "bos"), tmp_path / family)
    (folder / "chat_template.jinja").unlink()
    with (
        logitpack.load(folder, backend="torch") as model,
        serve_thread(model) as server,
        openai_client(server) as client,
    ):
        check_each_type(client, Reference(folder, form))


def test_a_choice_takes_255_values(client, reference):
    values = [f"{number:03}" for number in range(255)]
    (answer,) = decide(client, choice(*values)).answers
    assert [each.value for each in answer.probabilities] == values
    assert probabilities(answer) == reference.expected("Who?", values, False)


def test_a_request_takes_400_questions_with_more_options_than_max_prompts(roomy):
    _, client, reference = roomy
    questions = [choice(*"uvwxyz", instructions=f"{n % 7}?", name=str(n)) for n in range(400)]
    answers = decide(client, *questions).answers
    assert [each.name for each in answers] == [each["name"] for each in questions]
    assert probabilities(answers[-2]) == reference.expected("6?", "uvwxyz", False)


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([True, False], ["true", "false"]),
        ([True, "true"], ["true", '"true"']),
        (["", " ", "a"], ['""', '" "', '"a"']),
        (["a", " a"], ['"a"', '" a"']),
    ],
)
def test_values_keep_their_types_and_stay_apart(client, reference, values, labels):
    (answer,) = decide(client, choice(*values)).answers
    assert json.dumps([each.value for each in answer.probabilities]) == json.dumps(values)
    assert probabilities(answer) == reference.expected("Who?", labels, False)


def test_a_value_gets_no_credit_for_a_longer_one_that_it_begins(client, reference):
    (answer,) = decide(client, choice("A", "A+")).answers
    short, long = np.exp(reference.logprobs("the cat sat\n\nQuestion: Who?", ["A", "A+"]))
    assert probabilities(answer) == normalised(np.log([short - long, long]))


def test_calibration_leaves_no_preference_where_nothing_is_known(client):
    levels = [{"label": label} for label in ("the", "the cat", "the dog", "a")]
    question = {"type": "score", "instructions": "", "levels": levels}
    (answer,) = decide(client, question, input="").answers
    assert probabilities(answer) == pytest.approx([0.25] * 4, abs=1e-6)


@pytest.mark.parametrize(("prefix", "start"), [("So: ", "So: "), ("So (", "So ("), ("So", "So ")])
def test_a_label_follows_the_prefix_as_a_writer_would_put_it(roomy, prefix, start):
    model, _, reference = roomy
    template = "{{ input }}{{ instructions }}{% set answer_prefix = '" + prefix + "' %}"
    settings = Settings(decision_template=template)
    with serve_thread(model, settings) as server, openai_client(server) as client:
        (answer,) = decide(client, choice("cat", "dog")).answers
    logprobs = reference.logprobs("the cat satWho?", [f"{start}cat", f"{start}dog"], prefix="")
    assert probabilities(answer) == normalised(logprobs)


def test_the_manual_shows_the_default_template_and_a_sound_one():
    default, listing = (
        each.code for each in blocks("docs/decisions.md") if each.language == "text"
    )
    assert default.strip() == DEFAULT_TEMPLATE.strip()
    check_template(listing)


def test_a_description_may_be_too_long_for_its_probability_to_be_a_float(roomy):
    _, client, reference = roomy
    long = "xq" * 100
    (answer,) = decide(client, choice({"value": "a", "description": long}, "b")).answers
    assert reference.logprobs("", [long])[0] < -750
    assert probabilities(answer) == reference.expected("Who?", [f"a: {long}", "b"], True)


def test_all_that_the_client_can_send_as_text_reaches_the_model(roomy):
    _, client, reference = roomy
    marked = {"type": "input_text", "text": "b", "prompt_cache_breakpoint": {"mode": "explicit"}}
    data = {"type": "input_json", "data": {"é": [None, 1]}}
    reply = [{"type": "output_text", "text": "c"}, {"type": "refusal", "refusal": "d"}]
    items = [
        {"role": "system", "content": "a"},
        {"role": "developer", "content": [marked], "type": "message"},
        {"role": "user", "content": [data]},
        {"role": "assistant", "content": reply, "phase": "commentary"},
        {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [marked], "status": None},
        {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "e", "id": "x"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "h", "status": "incomplete"},
    ]
    (answer,) = decide(
        client,
        choice("dog", "cat", instructions=[{"type": "input_text", "text": "Who?"}, data]),
        input=items,
        prompt_cache_key="key",
        prompt_cache_options={"mode": "implicit", "ttl": "30m"},
        safety_identifier=None,
    ).answers
    text = (
        'system: a\ndeveloper: b\nuser: {"é": [null, 1]}\nassistant (commentary): c\nd\n'
        "tool call 1: n.f({})\ntool output 1: b\ntool call 2: g(e)\ntool output 2 (incomplete): h"
    )
    instructions = 'Who?\n{"é": [null, 1]}'
    assert probabilities(answer) == reference.expected(instructions, ["dog", "cat"], False, text)


def test_questions_share_their_input_and_usage_counts_it_once(roomy):
    model, client, reference = roomy
    text = "the dog ran in the rain " * 20
    model.reset_prefix_cache()
    before = model.stats.tokens_computed
    questions = [choice("x", "y", instructions=f"{letter}?") for letter in "ABCDEFGHIJ"]
    usage = decide(client, *questions, input=text).usage

    prompts = [f"{text}\n\nQuestion: {each['instructions']}" for each in questions]
    pairs = [reference.ids(prompt, label) for prompt in prompts for label in "xy"]

    def distinct(sequences):
        return len({tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))})

    fed = distinct([context + label[:-1] for context, label in pairs])
    assert model.stats.tokens_computed - before == fed
    read = distinct([context + label for context, label in pairs])
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (read, 0, read)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input.0.*text only"),
        ({"questions": [PREDICATE | {"instructions": [IMAGE]}]}, "questions.0.*text only"),
        ({"input": [{"type": "reasoning"}]}, "input.0: .*one of message, function_call"),
        ({"questions": [{"type": "box"}]}, "one of predicate, choice, score"),
        ({"questions": [PREDICATE | {"choices": []}]}, "choices: this server has no such option"),
        ({"input": 5}, "text, or a list of messages"),
        ({"questions": [choice(choices=["a", "b"])]}, 'an object such as {"value"'),
        ({"questions": []}, "at least 1"),
        ({"questions": [PREDICATE] * 401}, "at most 400"),
        ({"questions": [choice("a")]}, "at least 2"),
        ({"questions": [choice(*map(str, range(256)))]}, "at most 255"),
        ({"questions": [choice("a", 1)]}, "choices.1.value: .*a string or a boolean"),
        ({"questions": [choice("a", "b", "b")]}, "'b' is repeated"),
        (
            {"questions": [{"type": "score", "instructions": "", "levels": [{"label": "a"}] * 2}]},
            "the level 'a' is repeated",
        ),
        ({"input": "the cat " * 10**5}, "the input has more tokens.*--max-length"),
        (
            {"questions": [PREDICATE, choice("a", "b", instructions="cat " * 10**5, name="n")]},
            r"question 1 \('n'\): it does not fit in max_length",
        ),
        ({"questions": [PREDICATE, choice("a", "cat " * 10**5)]}, "question 1: an option has more"),
    ],
)
def test_a_bad_request_is_refused_before_any_forward(roomy, fields, message):
    model, client, _ = roomy
    before = model.stats.forwards
    with pytest.raises(openai.BadRequestError) as refused:
        client.decisions.create(**{"model": "", "input": "a", "questions": [PREDICATE]} | fields)
    assert re.search(message, refused.value.body["message"])
    assert model.stats.forwards == before


def test_the_limits_bound_options_and_repeats_of_the_input(roomy):
    def refusal(*questions, input="a", **limits):
        with serve_thread(roomy[0], **limits) as server:
            status, reply = server.ask("/v1/decisions", {"input": input, "questions": questions})
            assert (status, server.metric("queued_prompts")) == (413, 0)
        return reply["error"]["message"]

    assert "--max-queue 6" in refusal(*[PREDICATE] * 3, queue=5)
    assert "--max-prompts 3" in refusal(PREDICATE, choice(*"abc"), prompts=2)
    words = " hello world" * 240
    assert "--max-body-mib 2" in refusal(*[PREDICATE] * 400, input=words, body_mib=1)


def test_an_operator_replaces_the_prompt_and_the_labels(roomy):
    model, _, reference = roomy
    template = (
        "{{ input }} {{ instructions }}\n"
        "{% for each in options %}\n{{ each.value }}={{ each.description }}\n{% endfor %}\n"
        "{% set labels = options | map(attribute='value') %}\n"
        "Pick.\n"
    )
    check_template(template)
    settings = Settings(decision_template=template)
    with serve_thread(model, settings) as server, openai_client(server) as client:
        (answer,) = decide(client, choice({"value": "p1", "description": "dog"}, "p2")).answers
    logprobs = reference.logprobs("the cat sat Who?\np1=dog\np2=\nPick.", ["p1", "p2"], prefix="")
    assert probabilities(answer) == normalised(logprobs)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("\n{% if %}", "failed in line 2"),
        ("{{ instruction }}", "'instruction' is undefined.*input, instructions, type, options"),
        ("{{ input.__class__ }}", "unsafe"),
        ("", "leaves out instructions"),
        ("{{ instructions }}{% set labels = ['a', 'b'] %}", "leaves out each option's description"),
        ("{{ instructions }}{% set labels = ['a'] %}", "one text for each option"),
        ("{{ instructions }}{% set labels = options | map(attribute='description') %}", "one text"),
        (
            "{{ instructions }}{{ options | map(attribute='description') | join }}"
            "{% set labels = 'AB' %}",
            "leaves out each option's value",
        ),
        ("{{ instructions }}{% set calibrated = true %}", "sets 'calibrated', which is not one"),
    ],
)
def test_a_bad_template_is_refused(ending, message):
    with pytest.raises(InputError, match=message):
        check_template("{{ input }}" + ending)


def test_the_template_is_checked_before_the_model_loads(tmp_path):
    path = tmp_path / "prompt.jinja"
    arguments = ["serve", str(tmp_path / "no-model"), "--decision-template", str(path)]
    assert "cannot read" in str(CliRunner().invoke(app, arguments).exception)
    path.write_text("{{ instructions }}")
    assert "leaves out input" in str(CliRunner().invoke(app, arguments).exception)
