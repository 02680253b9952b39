"""When `logitpack eval` hands a run to `hf`, its numbers stay those that logitpack would give."""

import pytest
import torch

from logitpack.integrations.lm_eval.arguments import for_hf
from tests.api.test_clip import clip
from tests.integrations.lm_eval_support import WHOLE_TASKS, evaluate, logged
from tests.support.models import generating_checkpoint, tiny_model, tiny_tokenizer
from tests.support.pooled import classifier, headless, saved

pytestmark = WHOLE_TASKS
BEAMS = ("--tasks", "pets_choice,pets_generation", "--gen_kwargs", "num_beams=2")


@pytest.mark.parametrize(
    "checkpoint",
    [
        lambda: saved(tiny_model("llama").bfloat16(), tiny_tokenizer()),
        lambda: saved(tiny_model("gemma2", attn_logit_softcapping=0.5), tiny_tokenizer()),
        lambda: generating_checkpoint("t5"),
    ],
    ids=["stored in bfloat16", "capped attention", "a head of its own"],
)
def test_hf_gives_the_scores_of_logitpack(checkpoint, tmp_path):
    model = ("--model_args", f"pretrained={checkpoint()},device=cpu,batch_size=1")
    ours = logged(tmp_path / "ours", *model, "--model", "logitpack", "--tasks", "pets_choice")
    theirs = logged(tmp_path / "theirs", *model, *BEAMS)[: len(ours)]
    expected = [float(score) for [[score, _]] in ours]
    assert [float(score) for [[score, _]] in theirs] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("given", "dtype"),
    [("", "float32"), (",dtype=auto", "float32"), (",torch_dtype=bfloat16", "bfloat16")],
)
def test_the_results_record_the_dtype(given, dtype, tmp_path):
    folder = saved(tiny_model("llama").half(), tiny_tokenizer())
    model = ("--model_args", f"pretrained={folder}{given}", "--device", "cpu")
    outcome, results = evaluate(tmp_path, *model, *BEAMS, "--limit", 1)
    assert f"hf back end instead, in {dtype}" in outcome.notes
    recorded = results["config"]["model_args"]
    assert (recorded["dtype"], recorded["softmax_dtype"]) == (dtype, "float32")
    assert recorded["logits_cache"] is False


def test_on_a_gpu_the_dtype_is_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("logitpack.backends.devices.neuron.visible_cores", list)
    assert for_hf({"device": "cuda:0"})["dtype"] == "bfloat16"
    assert for_hf({"device": "cpu"})["dtype"] == "float32"


@pytest.mark.parametrize(
    ("checkpoint", "reason"),
    [
        (lambda: classifier("gpt2")[1], "is a classifier"),
        (headless, "lacks lm_head.weight"),
        (lambda: clip()[1], "hf cannot load the model either"),
        (saved, "hf cannot load the model either"),
    ],
)
def test_hf_is_not_left_to_make_up_a_language_model(checkpoint, reason, tmp_path):
    model = ("--model_args", f"pretrained={checkpoint()}", "--device", "cpu")
    outcome, results = evaluate(tmp_path, *model, "--tasks", "pets_rolling")
    assert reason in outcome.error
    assert results is None
    assert evaluate(tmp_path, *model, "--tasks", "pets_rolling", "--model", "logitpack")[0].error
