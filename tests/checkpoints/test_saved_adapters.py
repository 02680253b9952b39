"""A folder or a repository that holds an adapter is what transformers makes of it."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import logitpack
from logitpack.integrations.transformers import LogitpackModel
from logitpack.loading import plan
from tests.checkpoints.support import IDS, assert_same_model, copied, load, saved_over, trained
from tests.families.checks import assert_close
from tests.jobs.support import run
from tests.support.configs import VOCAB
from tests.support.hub import local_hub
from tests.support.models import reference_logits, tiny_checkpoint, tiny_model, tiny_tokenizer
from tests.support.pooled import TEXTS, add_modules

pytestmark = pytest.mark.filterwarnings("error:::logitpack", "ignore::UserWarning:peft")

from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
# Version 4 always loads the base model that the adapter names.
needs_transformers_5 = pytest.mark.skipif(transformers.__version__ < "5", reason="version 4")


@pytest.fixture
def base():
    return tiny_checkpoint("llama")


@pytest.fixture
def alone(base, tmp_path):
    return saved_over(base, tmp_path / "alone", trained("llama"))


@pytest.fixture
def both(base, tmp_path):
    """Its model is not the one that its adapter names."""
    return saved_over(base, copied("llama", tmp_path / "both", seed=5), trained("llama"))


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path / "cache") as server:
        yield server


@needs_transformers_5
def test_an_adapter_beside_the_weights_is_applied(both):
    model, reference = load(both), from_pretrained(both)
    assert_same_model(model, reference)
    assert model.info["name"] == model.info["adapter"] == str(both)
    logits = LogitpackModel.from_pretrained(both, backend="torch")(torch.tensor([IDS])).logits
    assert_close(logits[0], reference_logits(reference, IDS))


def test_the_same_folder_given_twice_is_applied_once(both):
    model = load(both, adapter=both)
    assert_same_model(model, trained("llama", overrides={"seed": 5}))
    assert model.fingerprint() == load(both).fingerprint()
    assert model.fingerprint() != load(tiny_checkpoint("llama", seed=5)).fingerprint()


def test_a_given_adapter_replaces_the_folders(both, base, tmp_path):
    other = saved_over(base, tmp_path / "other", trained("llama", seed=2))
    model = load(both, adapter=other)
    assert_same_model(model, trained("llama", seed=2, overrides={"seed": 5}))
    assert model.info["adapter"] == str(other)


@pytest.mark.parametrize("with_config", [False, True])
def test_an_adapter_alone_loads_its_base(alone, base, with_config):
    reference = peft.AutoPeftModelForCausalLM.from_pretrained(alone)
    if with_config:
        shutil.copy(base / "config.json", alone)
    model, spelled_out = load(alone), load(base, adapter=alone)
    assert_same_model(model, reference)
    assert (model.info, model.fingerprint()) == (spelled_out.info, spelled_out.fingerprint())


@pytest.mark.parametrize(
    ("named", "message"),
    [(None, "names no base model"), ("/absent/base", "an adapter for /absent/base, which cannot")],
)
def test_an_adapter_whose_base_is_unknown(alone, named, message):
    path = alone / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": named}))
    with pytest.raises(logitpack.InputError, match=f"{message}.*with this as adapter="):
        load(alone)


def test_random_weights_take_no_adapter_from_their_folder(both):
    torch.manual_seed(0)
    model = load(both, pretrained=False)
    config = transformers.AutoConfig.from_pretrained(both)
    torch.manual_seed(0)
    assert_same_model(model, transformers.AutoModelForCausalLM.from_config(config).eval())
    assert model.info["adapter"] is None


def test_merged_weights_beside_an_adapter_on_the_hub_do_not_get_it_again(hub, base, tmp_path):
    trained("llama").merge_and_unload().save_pretrained(tmp_path / "merged")
    hub.push("tests/base", base)
    hub.push("tests/tuned", saved_over("tests/base", tmp_path / "merged", trained("llama")))
    model, updated = load("tests/tuned"), load(tiny_checkpoint("llama", seed=5))
    updated.update_weights("tests/tuned")
    for each in model, updated:
        assert_same_model(each, from_pretrained("tests/tuned"))
        assert each.info["adapter"] == "tests/tuned"
    assert model.info["name"] == "tests/base"
    assert model.fingerprint() == updated.fingerprint()


def test_the_adapter_and_its_base_each_have_their_own_revision(hub, base, tmp_path):
    hub.push("tests/base", base)
    commit = hub.push("tests/base", tiny_checkpoint("llama", seed=5), "next")
    reference = trained("llama", overrides={"seed": 5}, revision="next")
    hub.push("tests/tuned", saved_over("tests/base", tmp_path / "tuned", reference), "step9")
    model = load("tests/tuned", revision="step9")
    assert_same_model(model, reference)
    assert model.info["revision"] == commit


def test_a_repository_that_is_its_adapters_base(hub, tmp_path):
    hub.push(
        "tests/own", saved_over("tests/own", copied("llama", tmp_path / "own"), trained("llama"))
    )
    assert_same_model(load("tests/own"), from_pretrained("tests/own"))


def test_plan_and_updates_take_the_vocabulary_of_the_folders_adapter(base, tmp_path):
    folders = copied("llama", tmp_path / "first"), copied("llama", tmp_path / "second")
    for seed, folder in enumerate(folders):
        reference = trained("llama", seed, {"vocab_size": VOCAB + 3})
        saved_over(base, folder, reference, save_embedding_layers=True)
    assert plan(folders[0], backend="torch").architecture.vocab == VOCAB + 3
    model, fresh = map(load, folders)
    model.update_weights(folders[1])
    assert torch.equal(model.logits([IDS])[0], fresh.logits([IDS])[0])
    assert model.fingerprint() == fresh.fingerprint()


def test_updates_apply_the_folders_adapter_and_say_so(base, both, alone):
    model = load(base)
    for folder, reference, adapter in [
        (alone, trained("llama"), str(alone)),
        (both, trained("llama", overrides={"seed": 5}), str(both)),
        (base, tiny_model("llama"), None),
    ]:
        model.update_weights(folder)
        assert_same_model(model, reference)
        assert model.info["adapter"] == adapter
        assert model.fingerprint() == load(folder).fingerprint()


def test_a_replaced_adapter_leaves_no_mark(base, alone, tmp_path):
    first = trained("llama", seed=2, overrides={"seed": 5})  # Its embeddings are not the base's.
    model = load(base, adapter=saved_over(base, tmp_path, first, save_embedding_layers=True))
    assert_same_model(model, peft.PeftModel.from_pretrained(tiny_model("llama"), tmp_path))
    model.update_weights(alone)
    assert_same_model(model, trained("llama"))
    assert model.fingerprint() == load(alone).fingerprint()


def test_compare_reads_the_vocabulary_of_the_folders_adapter(base, tmp_path):
    resized = {"vocab_size": VOCAB + 3}
    reference, rows = trained("llama", overrides=resized), tmp_path / "rows.jsonl"
    saved_over(base, tmp_path, reference, save_embedding_layers=True)
    rows.write_text(json.dumps({"text": "the cat"}))
    assert run("compare", tiny_checkpoint("llama", **resized), tmp_path, rows).error is None


def test_an_adapter_that_sentence_transformers_saved_pools_as_it_says(hub, base, alone):
    tiny_tokenizer().save_pretrained(add_modules(alone))
    hub.push("tests/tuned", alone)
    reference, tokenizer = trained("llama").base_model.model.model, tiny_tokenizer()
    with torch.no_grad():
        states = reference(torch.tensor([tokenizer(TEXTS[0])["input_ids"]])).last_hidden_state
    for model in load(alone), load(base, adapter=alone), load("tests/tuned"):
        assert_close(model.embed(TEXTS[:1]), states.mean(1))
