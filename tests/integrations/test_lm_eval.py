"""Whole tasks, run by the real harness."""

import functools
import json
import re
import sys
from importlib.metadata import entry_points
from pathlib import Path

import lm_eval
import pytest
import transformers
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

import logitpack
from logitpack.integrations.lm_eval import LogitpackLM
from tests.integrations import manual
from tests.integrations.lm_eval_support import assert_same, edited_llama
from tests.jobs.support import run
from tests.serving.support import serve_thread
from tests.support.configs import VOCAB
from tests.support.models import generating_checkpoint, tiny_checkpoint, tiny_tokenizer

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
        *("--model_args", "pretrained=x,parallelize=True"),
    )
    assert outcome.error.startswith("logitpack: logitpack does not support parallelize")


def evaluate(folder, *arguments):
    """The command's outcome, and its results if it saved any."""
    outcome = run("eval", *arguments, "--include_path", FOLDER, "--output_path", folder)
    saved = [json.loads(path.read_text()) for path in folder.rglob("results_*.json")]
    return outcome, saved[0] if saved else None


@pytest.mark.parametrize(
    ("arguments", "generation", "back_end", "reason"),
    [
        ("", "num_beams=1", "logitpack", None),
        (",softmax_dtype=float64", "num_beams=1", "hf", "softmax_dtype=float64"),
        ("", "num_beams=2", "hf", "num_beams=2"),
    ],
)
def test_without_a_back_end_logitpack_runs_or_says_why_not(
    arguments, generation, back_end, reason, tmp_path
):
    outcome, results = evaluate(
        *(tmp_path, "--tasks", "pets_generation", "--gen_kwargs", generation, "--device", "cpu"),
        *("--model_args", f"pretrained={tiny_checkpoint('llama')}{arguments}"),
    )
    assert results["config"]["model"] == back_end
    assert ("hf back end instead" in outcome.notes) == bool(reason)
    assert not reason or re.search(f"logitpack: .*{reason}", outcome.notes)


def test_a_family_that_logitpack_lacks_runs_on_hf(tmp_path):
    sizes = {"d_model": 16, "num_layers": 1, "attention_heads": 2, "ffn_dim": 16}
    model = transformers.XGLMForCausalLM(transformers.XGLMConfig(vocab_size=VOCAB, **sizes))
    for part in (model, tiny_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    outcome, results = evaluate(
        *(tmp_path, "run", "--tasks", "pets_rolling", "--device", "cpu"),
        *("--model_args", f"pretrained={tmp_path / 'model'}"),
    )
    assert results["config"]["model"] == "hf"
    assert re.search("logitpack: .*xglm", outcome.notes)


def test_hf_is_not_tried_with_arguments_that_only_logitpack_has(tmp_path):
    arguments = f"pretrained={tiny_checkpoint('llama')},tp_degree=0"
    outcome, _ = evaluate(tmp_path, "--tasks", "pets_rolling", "--model_args", arguments)
    assert "tp_degree must be" in outcome.error
    assert "instead" not in outcome.notes


def test_a_config_file_may_name_the_back_end(tmp_path):
    (tmp_path / "run.yaml").write_text("model: dummy\ntasks: [pets_rolling]\n")
    assert evaluate(tmp_path, "--config", tmp_path / "run.yaml")[1]["config"]["model"] == "dummy"


def test_the_advice_for_refused_generation_options_works(tmp_path):
    lists = {"suppress_tokens": [5], "bad_words_ids": [[6]], "begin_suppress_tokens": [7]}
    folder = edited_llama(tmp_path, "generation_config.json", num_beams=2, **lists)
    lm, options = LogitpackLM(folder), {"tasks": ["pets_generation"]}
    with pytest.raises(logitpack.InputError) as refusal:
        answers(lm, **options)
    advice = str(refusal.value).split("--gen_kwargs ")[1]
    expected = answers(LogitpackLM(tiny_checkpoint("llama")), **options)
    for index, given in enumerate([advice, advice.replace("None", "[]")]):
        assert answers(lm, gen_kwargs=given, **options) == expected
        outcome, _ = evaluate(
            *(tmp_path / str(index), "--model", "logitpack", "--tasks", "pets_generation"),
            *("--model_args", f"pretrained={folder}", "--gen_kwargs", given),
        )
        assert outcome.error is None


@pytest.mark.parametrize("example", manual.examples("sh", "pretrained="))
def test_the_manuals_commands_run(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ours = {manual.MODEL: tiny_checkpoint("llama"), "arc_easy": TASKS[0], "gsm8k": TASKS[1]}
    program, command, *arguments = manual.words(example, ours)
    assert (program, command) == ("logitpack", "eval")
    _, results = evaluate(tmp_path, *arguments)
    assert results["config"]["model"] == "logitpack"
    assert list(results["results"]) == [arguments[arguments.index("--tasks") + 1]]


def test_the_manuals_python_runs(monkeypatch):
    ours = functools.partialmethod(TaskManager.__init__, include_path=FOLDER)
    monkeypatch.setattr(TaskManager, "__init__", ours)
    [example], names = manual.examples("python", "lm_eval"), {}
    exec(
        manual.replaced(example, {manual.MODEL: tiny_checkpoint("llama"), "arc_easy": TASKS[0]}),
        names,
    )
    assert len(names["results"]["samples"][TASKS[0]]) == 4


def test_samples_over_http_differ_only_with_the_manuals_advice(tmp_path):
    def distinct_samples(folder, command):
        evaluate(folder, *manual.words(command, ours)[2:], "--log_samples", "--limit", 2)
        [path] = folder.rglob("samples_*.jsonl")
        return [len(set(json.loads(line)["resps"][0])) for line in path.read_bytes().splitlines()]

    [example], folder = manual.examples("sh", "local-completions"), tiny_checkpoint("llama")
    with logitpack.load(folder) as model, serve_thread(model) as client:
        ours = {
            manual.MODEL: folder,
            "gsm8k_cot_self_consistency": "pets_samples",
            "http://127.0.0.1:8000": client.url,
        }
        plain = example.replace("--gen_kwargs seed=None", "")
        assert distinct_samples(tmp_path / "plain", plain) == [1, 1]
        assert distinct_samples(tmp_path / "advised", example) == [3, 3]


def test_the_command_shows_the_harness_help_or_says_what_to_install(monkeypatch):
    assert "--model_args" in run("eval", "run", "--help").out
    monkeypatch.setitem(sys.modules, "lm_eval.__main__", None)
    assert "logitpack[eval]" in run("eval", "ls", "tasks").error


def test_the_entry_point_and_the_registry_name_the_defining_module():
    [point] = entry_points(group="lm_eval.models", name=logitpack.__name__)
    assert point.value == f"{LogitpackLM.__module__}:{LogitpackLM.__name__}"
    assert get_model("logitpack") is point.load() is LogitpackLM
    assert get_model("dummy").__name__ == "DummyLM"
