"""Real Inspect, which .ci/clients installs, through its providers for vLLM."""

import math
import subprocess
import sys

import pytest
import transformers

from tests.manual.pages import example
from tests.serving.support import serve_command
from tests.support.models import reference_logprobs

pytest.importorskip("inspect_ai")

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser
from inspect_ai.scorer import choice, perplexity, target_perplexity
from inspect_ai.solver import generate, multiple_choice

pytestmark = pytest.mark.hub
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The ferry leaves at seven, and tickets are sold on board.",
    "The ferry leaves at noon on Sundays.",
    "Der Zug fährt über die Brücke. 猫が寝る 😀",
]
QUESTIONS = [
    ("Which of these is a fruit?", ["hammer", "apple", "river"], "B"),
    ("What colour is a clear sky by day?", ["blue", "green", "black"], "A"),
    ("How many legs does a dog have?", ["two", "six", "four"], "C"),
    ("Which animal can fly?", ["eagle", "cow", "trout"], "A"),
    ("What do bees make?", ["wool", "honey", "milk"], "B"),
    ("Which is the coldest?", ["ice", "steam", "fire"], "A"),
]
TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import perplexity

@task
def greeting():
    return Task([Sample("Hello, world.")], scorer=perplexity())
"""


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


@pytest.fixture(scope="module")
def server():
    with serve_command(NAME, "--max-length", 256, "--dp-degree", 1) as (client, _):
        yield client


@pytest.fixture(scope="module")
def run(server, tmp_path_factory):
    """Evaluates a task, by default on our server, and returns its log."""

    def run(task, provider="vllm", **options):
        if provider != "hf":
            options["model_base_url"] = f"{server.url}/v1"
        folder = str(tmp_path_factory.mktemp("logs"))
        (log,) = eval(task, f"{provider}/{NAME}", log_dir=folder, display="none", **options)
        assert log.status == "success", log.error
        return log

    return run


def logprobs(ids):
    return reference_logprobs(NAME, ids[:1], ids[1:])


def sums(log):
    return [next(iter(each.scores.values())).metadata["sum_log_probs"] for each in log.samples]


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize("provider", ["vllm", "vllm-completions"])
def test_perplexity_is_that_of_transformers(run, tokenizer, provider, count):
    task = Task([Sample(text) for text in TEXTS], solver=generate(), scorer=perplexity())
    log = run(task, provider, prompt_logprobs=count, max_tokens=1)
    if provider == "vllm":
        chats = [[{"role": "user", "content": text}] for text in TEXTS]
        encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True)
    else:
        encoded = tokenizer(TEXTS)
    expected = list(map(logprobs, encoded.input_ids))
    assert sums(log) == pytest.approx([each.sum() for each in expected], abs=1e-3)
    overall = math.exp(-sum(each.sum() for each in expected) / sum(map(len, expected)))
    found = log.results.scores[0].metrics["perplexity_per_token"].value
    print(f"{provider}: perplexity {found:.5f}, and {overall:.5f} in transformers")
    assert found == pytest.approx(overall, rel=1e-4)


def test_a_target_is_found_at_the_end_of_the_assistant_s_turn(run, tokenizer):
    question, lead, targets = "Name an animal.", "One animal is the", [" porcupine", " 猫"]
    samples = [
        Sample(
            [ChatMessageUser(content=question), ChatMessageAssistant(content=lead + target)],
            metadata={"target_text": target},
        )
        for target in targets
    ]
    task = Task(samples, solver=generate(), scorer=target_perplexity())
    log = run(task, prompt_logprobs=1, max_tokens=1)

    def ids(reply):
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        return tokenizer.apply_chat_template(chat, continue_final_message=True).input_ids

    expected = [logprobs(ids(lead + each))[len(ids(lead)) - 1 :].sum() for each in targets]
    assert sums(log) == pytest.approx(expected, abs=1e-3)


def test_multiple_choice_is_that_of_the_hf_provider(run):
    # Without examples, so small a model never answers in the form that Inspect scores.
    examples = [
        ChatMessageUser(content="What is wet?\n\nA) sand\nB) water\nC) dust"),
        ChatMessageAssistant(content="ANSWER: B"),
        ChatMessageUser(content="What shines at night?\n\nA) the moon\nB) mud\nC) coal"),
        ChatMessageAssistant(content="ANSWER: A"),
    ]

    def task():
        samples = [
            Sample([*examples, ChatMessageUser(content=text)], choices=options, target=key)
            for text, options, key in QUESTIONS
        ]
        return Task(samples, solver=multiple_choice(), scorer=choice())

    ours = run(task(), max_tokens=12, temperature=0)
    arguments = {"do_sample": False, "device": "cpu", "dtype": "float32", "batch_size": 1}
    theirs = run(task(), "hf", max_tokens=12, model_args=arguments)
    answers = [
        [(each.output.completion, each.scores["choice"].value) for each in log.samples]
        for log in (ours, theirs)
    ]
    print(answers)
    assert answers[0] == answers[1]
    assert {score for _, score in answers[0]} == {"C", "I"}


def test_the_manual_s_command_works(server, tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    command = example("docs/clients.md", "inspect eval").replace(
        "http://127.0.0.1:8000", server.url
    )
    command = command.replace("inspect eval", f"{sys.executable} -m inspect_ai eval")
    subprocess.run(["bash", "-ec", command], cwd=tmp_path, check=True)
    (path,) = (tmp_path / "logs").iterdir()
    assert sums(read_eval_log(path))[0] < 0


def test_a_prompt_that_is_too_long_fails_only_its_own_sample(run):
    log = run(Task([Sample("Hello."), Sample(TEXTS[0] * 40)]), max_tokens=1)
    assert [each.output.stop_reason for each in log.samples] == ["max_tokens", "model_length"]
