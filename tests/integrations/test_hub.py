"""Each adapter fetches the files that its host would, from a hub on loopback."""

import peft
import pytest
import torch
import transformers

import logitpack
from logitpack.integrations import transformers_neuronx as tnx
from logitpack.integrations.lamorel import Caller
from logitpack.integrations.lm_eval import LogitpackLM
from logitpack.integrations.transformers import AutoModelForCausalLM
from tests.checkpoints.support import assert_same_model
from tests.integrations.lm_eval_support import ask, both, compare
from tests.support.hub import TOKEN, local_hub
from tests.support.models import tiny_checkpoint, tiny_model

NAME = "tests/tiny"
PAIRS = [("the cat sat on", " the mat"), ("", "hello")]


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path / "usual") as server:
        server.push(NAME, tiny_checkpoint("llama"))
        yield server


def through_transformers(**options):
    return AutoModelForCausalLM.from_pretrained(NAME, **options).runtime


def through_transformers_neuronx(**options):
    model = tnx.NeuronAutoModelForCausalLM.from_pretrained(NAME, **options)
    model.to_neuron()
    return model.runtime


def through_lm_eval(**options):
    return LogitpackLM(NAME, **options).model


def through_lm_eval_with_a_tokenizer_setting(**options):
    return through_lm_eval(add_bos_token=False, **options)


def through_lamorel(**options):
    return Caller({"llm_args": {"model_path": NAME, "model_type": "causal"}}, **options).runtime


LIKE_TRANSFORMERS = [
    through_transformers,
    through_transformers_neuronx,
    through_lm_eval,
    through_lm_eval_with_a_tokenizer_setting,
]


@pytest.mark.parametrize("load", [*LIKE_TRANSFORMERS, through_lamorel])
def test_a_token_opens_a_gated_model(load, hub):
    hub.denial = "GatedRepo"
    with pytest.raises(logitpack.InputError, match="gated"):
        load()
    assert_same_model(load(token=TOKEN), tiny_model("llama"))


@pytest.mark.parametrize("load", LIKE_TRANSFORMERS)
@pytest.mark.parametrize("weights_in", ["own", "usual"])
def test_weights_that_transformers_downloaded_are_found(load, weights_in, hub, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(NAME, cache_dir=tmp_path / weights_in)
    transformers.AutoTokenizer.from_pretrained(NAME)  # lm-eval's `hf` gives it no cache_dir.
    hub.requests.clear()
    assert_same_model(load(cache_dir=tmp_path / "own", local_files_only=True), tiny_model("llama"))
    assert not hub.requests


@pytest.mark.parametrize("load", LIKE_TRANSFORMERS)
def test_downloads_go_to_cache_dir(load, hub, tmp_path):
    options = {"cache_dir": tmp_path / "own"}
    with pytest.raises(logitpack.Error):
        load(local_files_only=True, **options)
    assert not hub.requests
    load(**options)
    [weights] = tmp_path.rglob("snapshots/*/model.safetensors")
    assert weights.is_relative_to(tmp_path / "own")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("settings", [{}, {"add_bos_token": True}])
def test_lm_evals_revision_reaches_the_adapter_and_the_tokenizer(settings, hub, tmp_path):
    hub.push(NAME, tiny_checkpoint("llama"), "step2")
    for seed, (branch, tokenizer) in enumerate([("main", "plain"), ("step2", "bos")]):
        torch.manual_seed(seed)
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        peft.get_peft_model(tiny_model("llama"), lora).save_pretrained(tmp_path / branch)
        hub.push("tests/adapter", tmp_path / branch, branch)
        hub.push("tests/tokenizer", tiny_checkpoint("llama", tokenizer), branch)
    names = {"peft": "tests/adapter", "tokenizer": "tests/tokenizer"} | settings
    scores = compare(both(NAME, revision="step2", **names), "loglikelihood", PAIRS)
    assert scores != ask(LogitpackLM(NAME, **names), "loglikelihood", PAIRS)
