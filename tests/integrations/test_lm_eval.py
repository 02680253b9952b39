"""Whole tasks, run by the real harness."""

import json
import re
import sys
from importlib.metadata import entry_points

import pytest
import transformers
from lm_eval.api.registry import get_model

import logitpack
from logitpack.integrations.lm_eval import LogitpackLM
from tests.integrations.lm_eval_support import (
    FOLDER,
    TASKS,
    WHOLE_TASKS,
    answers,
    assert_same,
    edited_llama,
    evaluate,
    interrupted_after_one_answer,
)
from tests.jobs.support import run
from tests.support.configs import VOCAB
from tests.support.models import generating_checkpoint, tiny_checkpoint, tiny_tokenizer

AS_REFERENCE = ",dtype=float32,logits_cache=False"

pytestmark = WHOLE_TASKS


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

    with interrupted_after_one_answer(), pytest.raises(KeyboardInterrupt):
        answers(cut, **options)
    assert_same(answers(resumed, **options), expected)
    assert 0 < resumed.model.stats.tokens_requested < whole.model.stats.tokens_requested
    assert_same(answers(again, **options), expected)
    assert again.model.stats.forwards == 0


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


def test_the_command_shows_the_harness_help_or_says_what_to_install(monkeypatch):
    assert "--model_args" in run("eval", "run", "--help").out
    monkeypatch.setitem(sys.modules, "lm_eval.__main__", None)
    assert "logitpack[eval]" in run("eval", "ls", "tasks").error


def test_the_entry_point_and_the_registry_name_the_defining_module():
    [point] = entry_points(group="lm_eval.models", name=logitpack.__name__)
    assert point.value == f"{LogitpackLM.__module__}:{LogitpackLM.__name__}"
    assert get_model("logitpack") is point.load() is LogitpackLM
    assert get_model("dummy").__name__ == "DummyLM"
