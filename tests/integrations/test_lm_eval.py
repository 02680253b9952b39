"""Whole tasks, run by the real harness."""

import functools
import json
import sys
from importlib.metadata import entry_points
from pathlib import Path

import lm_eval
import pytest
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

import logitpack
from logitpack.integrations.lm_eval import LogitpackLM
from tests.integrations.lm_eval_support import assert_same
from tests.jobs.support import run
from tests.support.models import generating_checkpoint, tiny_checkpoint

FOLDER = Path(__file__).parent / "tasks"
TASKS = ["pets_choice", "pets_generation", "pets_rolling"]
AS_REFERENCE = ",dtype=float32,logits_cache=False"

pytestmark = pytest.mark.filterwarnings("ignore:.*lost the start")


@pytest.fixture(autouse=True)
def _quick_harness(monkeypatch):
    """Indexing its own tasks, listing packages and asking the hub would take most of the time."""
    only_ours = functools.partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", only_ours)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    monkeypatch.setattr("lm_eval.models.huggingface.HFLM.get_model_info", lambda _: {})


def answers(model, arguments=None, tasks=TASKS, **options):
    manager = TaskManager(include_path=FOLDER)
    results = lm_eval.simple_evaluate(
        model, arguments, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options
    )
    samples = [sample for task in tasks for sample in results["samples"][task]]
    return [answer for sample in samples for repeats in sample["resps"] for answer in repeats]


@pytest.mark.parametrize(
    ("family", "tokenizer", "chat"),
    [
        ("gpt2", "plain", False),
        ("llama", "bos", False),
        ("llama", "bos", True),
        ("t5", "plain", False),
    ],
)
@pytest.mark.usefixtures("hf_keeps_t5s_head")
def test_every_kind_of_task_gives_what_hf_gives(family, tokenizer, chat):
    name = f"pretrained={generating_checkpoint(family, tokenizer)}"
    options = {"apply_chat_template": chat, "device": "cuda:0", "batch_size": "1"}
    assert_same(
        answers("logitpack", name, **options), answers("hf", name + AS_REFERENCE, **options)
    )


def test_compiled_graphs_on_two_ranks_give_what_hf_gives():
    name = f"pretrained={tiny_checkpoint('llama')}"
    ours = answers("logitpack", f"{name},backend=xla,tp_degree=2,buckets=32", device="cpu")
    assert_same(ours, answers("hf", name + AS_REFERENCE, device="cpu"))


@pytest.mark.hub
def test_a_real_model_gives_what_hf_gives():
    name = "pretrained=distilbert/distilgpt2,max_length=64"
    # In float32, hf's log-softmax is 2e-5 too high at each token, which adds up in a document.
    theirs = answers("hf", f"{name},dtype=float64,logits_cache=False", limit=2, device="cpu")
    assert_same(answers("logitpack", name, limit=2, device="cpu"), theirs, tolerance=1e-3)


@pytest.mark.parametrize("task", TASKS)
def test_an_interrupted_run_resumes_from_the_cache(task, tmp_path):
    whole, cut, resumed, again = (LogitpackLM(tiny_checkpoint("llama"), buckets=16) for _ in "1234")
    expected = answers(whole, tasks=[task])
    options = {"tasks": [task], "use_cache": str(tmp_path / "answers")}

    def interrupt_after_one_answer(hook):
        def add_partial(*entry):
            hook.add_partial(*entry)
            hook.dbdict.commit()
            raise KeyboardInterrupt

        cut.cache_hook.add_partial = add_partial

    cut.set_cache_hook = interrupt_after_one_answer
    with pytest.raises(KeyboardInterrupt):
        answers(cut, **options)
    assert_same(answers(resumed, **options), expected)
    assert 0 < resumed.model.stats.tokens_requested < whole.model.stats.tokens_requested
    assert_same(answers(again, **options), expected)
    assert again.model.stats.forwards == 0


def test_a_cache_of_another_model_gets_a_warning(tmp_path, recwarn):
    options = {"tasks": ["pets_rolling"], "use_cache": str(tmp_path / "answers")}
    for _ in range(2):
        answers(LogitpackLM(tiny_checkpoint("llama")), **options)
    assert not [each for each in recwarn if "another model" in str(each.message)]
    with pytest.warns(UserWarning, match="answers_rank0.db holds answers from another model"):
        answers(LogitpackLM(tiny_checkpoint("llama", seed=1)), **options)


def test_the_command_records_how_the_model_ran(tmp_path):
    outcome = run(
        *("eval", "--model", "logitpack", "--tasks", "pets_rolling", "--include_path", FOLDER),
        *("--model_args", f"pretrained={tiny_checkpoint('llama')},max_length=50,buckets=[8,32]"),
        *("--batch_size", "auto:4", "--output_path", tmp_path),
    )
    assert outcome.error is None
    assert "bits_per_byte" in outcome.out
    [path] = tmp_path.rglob("results_*.json")
    results = json.loads(path.read_text())
    record = results["config"]["logitpack"]
    assert (record["backend"], record["dtype"], results["max_length"]) == ("torch", "float32", 50)
    assert [tokens for tokens, _ in record["buckets"]] == [8, 32]


def test_the_command_reports_bad_arguments_in_a_line():
    outcome = run(
        *("eval", "--model", "logitpack", "--tasks", "pets_rolling", "--include_path", FOLDER),
        *("--model_args", "pretrained=x,load_in_4bit=True"),
    )
    assert outcome.error.startswith("logitpack: logitpack does not support load_in_4bit")


def test_the_command_shows_the_harness_help_or_says_what_to_install(monkeypatch):
    assert "--model_args" in run("eval", "run", "--help").out
    monkeypatch.setitem(sys.modules, "lm_eval.__main__", None)
    assert "logitpack[eval]" in run("eval", "ls", "tasks").error


def test_the_entry_point_and_the_registry_name_the_defining_module():
    [point] = entry_points(group="lm_eval.models", name=logitpack.__name__)
    assert point.value == f"{LogitpackLM.__module__}:{LogitpackLM.__name__}"
    assert get_model("logitpack") is point.load() is LogitpackLM
    assert get_model("dummy").__name__ == "DummyLM"
