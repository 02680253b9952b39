"""`update_weights`."""

import numpy as np
import peft
import pytest
import torch

import logitpack
from tests.checkpoints.support import IDS, assert_same_model, copied, logits_of, rewrite, trained
from tests.families.checks import assert_close
from tests.support.configs import FAMILIES
from tests.support.models import reference_logprobs, tiny_checkpoint, tiny_model

BIAS, FUSED = "transformer.h.0.mlp.c_fc.bias", "transformer.h.1.attn.c_attn.weight"
EMBEDDING, HEAD = "transformer.wte.weight", "lm_head.weight"
LORA = "base_model.model.transformer.h.0.attn.c_attn.lora"


@pytest.fixture(scope="module", params=[("torch", 1), ("xla", 2)], ids=["torch", "xla"])
def loaded(request):
    backend, degree = request.param
    options = {"backend": backend, "tp_degree": degree, "buckets": [16], "max_length": 32}
    with logitpack.load(tiny_checkpoint("gpt2", None), **options) as model:
        model.warm_up(generate=True)
        yield model


@pytest.fixture
def model(loaded, monkeypatch):
    monkeypatch.setenv("LOGITPACK_NO_COMPILE", "1")
    compilations = loaded.stats.compilations
    loaded.update_weights(tiny_model("gpt2").state_dict())
    yield loaded
    assert loaded.stats.compilations == compilations


def adapt(model, reference, with_config=True):
    config = reference.peft_config["default"] if with_config else None
    model.update_weights(peft.get_peft_model_state_dict(reference), lora_config=config)


def test_all_weights_for_scoring_and_decoding(model):
    model.generate([IDS], max_new_tokens=4)
    other = tiny_model("gpt2", seed=1)
    model.update_weights(other.state_dict())
    assert_same_model(model, other)
    (out,) = model.generate([IDS], max_new_tokens=4)
    assert_close(out.token_logprobs, reference_logprobs(other, IDS, out.token_ids))


def test_some_weights_at_a_time_and_tied_ones_by_either_name(model):
    reference = tiny_model("gpt2")
    for seed, name in enumerate([BIAS, FUSED, EMBEDDING, HEAD], 1):
        change = {name: tiny_model("gpt2", seed=seed).state_dict()[name]}
        reference.load_state_dict(change, strict=False)
        model.update_weights(change)
        change[name].zero_()  # which must not reach the model
        assert_same_model(model, reference)


def test_an_adapter_replaces_the_last_and_never_accumulates(model):
    first, second = trained("gpt2"), trained("gpt2", seed=2)
    narrow = trained("gpt2", seed=3, r=2, target_modules=["c_fc"])
    for reference, with_config in (first, True), (first, False), (second, False), (narrow, True):
        adapt(model, reference, with_config)
        assert_same_model(model, reference)


def test_an_adapter_applies_to_the_newest_base(model):
    adapt(model, trained("gpt2"))
    model.update_weights(tiny_model("gpt2", seed=5).state_dict())
    reference = trained("gpt2", overrides={"seed": 5})
    adapt(model, reference)
    assert_same_model(model, reference)


def test_a_peft_models_whole_state_dict(model):
    reference = trained("gpt2", overrides={"seed": 5}, modules_to_save=["ln_f"])
    model.update_weights(reference.state_dict(), lora_config=reference.peft_config["default"])
    assert_same_model(model, reference)


def test_merged_weights_do_not_get_the_adapter_again(model):
    reference = trained("gpt2", modules_to_save=["ln_f"])
    adapt(model, reference)
    merged = trained("gpt2", modules_to_save=["ln_f"]).merge_and_unload().state_dict()
    model.update_weights({FUSED: merged[FUSED]})  # the other weights keep their part of it
    assert_same_model(model, reference)
    model.update_weights(merged)
    assert_same_model(model, reference)


def test_a_bad_dict_changes_nothing(model):
    reference = trained("gpt2")
    adapt(model, reference)
    before, fingerprint = logits_of(model), model.fingerprint()
    good = tiny_model("gpt2", seed=1).state_dict()
    factors = {f"{LORA}_A.a.weight": torch.ones(4, 48), f"{LORA}_B.b.weight": torch.ones(144, 4)}
    for bad, message in [
        ({"transformer.h.9.ln_1.weight": torch.ones(48)}, "no place for transformer.h.9"),
        ({BIAS: torch.ones(3)}, r"has shape \[3\]"),
        ({BIAS: good[BIAS] * torch.inf}, "c_fc.bias holds a NaN or an infinity"),
        ({BIAS: good[BIAS].long()}, "quantised"),
        ({BIAS: good[BIAS].tolist()}, "plain tensor"),
        ({BIAS: good[BIAS].to_sparse()}, "plain tensor"),
        ({HEAD: good[HEAD] + 1}, "is tied to wte.weight but differs"),
        ({f"{LORA}_A.weight": torch.ones(4, 48)}, "needs both"),
        (factors, "several adapters"),
    ]:
        with pytest.raises(logitpack.InputError, match=message):
            model.update_weights(good | bad)
    with pytest.raises(logitpack.InputError, match="has no lora_A"):
        model.update_weights(good, lora_config=reference.peft_config["default"])
    with pytest.raises(logitpack.InputError, match="expected a dict"):
        model.update_weights(reference)
    assert torch.equal(logits_of(model), before)
    assert model.fingerprint() == fingerprint


def plain(family):
    return logitpack.load(tiny_checkpoint(family, None), backend="torch")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_familys_state_dict_and_folder(family):
    model, other = plain(family), tiny_model(family, seed=1)
    model.update_weights(other.state_dict())
    assert_same_model(model, other)
    model.update_weights(folder := tiny_checkpoint(family, None))
    assert_same_model(model, folder)


def test_arrays_that_are_read_one_at_a_time(tmp_path):
    model, other = plain("llama"), tiny_model("llama", seed=1)
    np.savez(tmp_path / "arrays.npz", **other.state_dict())
    with np.load(tmp_path / "arrays.npz") as arrays:
        model.update_weights(arrays)
    assert_same_model(model, other)


def test_a_first_adapter_needs_its_config():
    with pytest.raises(logitpack.InputError, match="pass lora_config="):
        adapt(plain("gpt2"), trained("gpt2"), with_config=False)


def test_an_adapter_is_not_merged_into_files_that_have_changed(tmp_path):
    model = logitpack.load(copied("gpt2", tmp_path, tokenizer=None), backend="torch")
    other = tiny_model("gpt2", seed=1)
    other.save_pretrained(tmp_path)
    with pytest.raises(logitpack.Error, match="has changed since the model was loaded"):
        adapt(model, trained("gpt2"))
    assert_same_model(model, tiny_model("gpt2"))
    model.update_weights(other.state_dict())  # which needs no file
    assert_same_model(model, other)


def test_a_folder_that_training_overwrites(model, tmp_path):
    adapt(model, trained("gpt2"))
    for seed in 1, 2:
        tiny_model("gpt2", seed=seed).save_pretrained(tmp_path)
        model.update_weights(str(tmp_path))
        assert_same_model(model, tiny_model("gpt2", seed=seed))
        assert model.fingerprint() == logitpack.load(tmp_path, backend="torch").fingerprint()


def test_an_adapters_folder_that_training_overwrites(model, tmp_path):
    seen = {model.fingerprint()}
    for seed in 1, 2:
        reference = trained("gpt2", seed=seed, r=seed)
        reference.save_pretrained(tmp_path, save_embedding_layers=seed == 1)
        model.update_weights(tmp_path)
        assert_same_model(model, reference)
        seen.add(model.fingerprint())
    assert len(seen) == 3


def test_a_tied_checkpoint_replaces_an_untied_head_too():
    model = plain("llama")
    model.update_weights(tiny_checkpoint("llama", None, tie_word_embeddings=True, seed=1))
    assert_same_model(model, tiny_model("llama", tie_word_embeddings=True, seed=1))


def test_a_bad_folder_changes_nothing(tmp_path):
    model, partial = plain("llama"), copied("llama", tmp_path / "partial", tokenizer=None, seed=1)
    fingerprint = model.fingerprint()
    rewrite(partial / "model.safetensors", lambda old: dict(list(old.items())[1:]))
    for arguments, message in [
        ({"state_dict": partial}, "the checkpoint lacks"),
        ({"state_dict": tiny_checkpoint("llama", None, rms_norm_eps=0.1)}, "another model"),
        ({"state_dict": tiny_checkpoint("llama", None, vocab_size=99)}, "has shape"),
        ({"state_dict": tmp_path}, "has no model.safetensors"),
        ({"state_dict": tmp_path / "absent"}, "does not exist"),
        ({"state_dict": partial, "lora_config": {}}, "leave out lora_config"),
        ({"state_dict": {}, "revision": "main"}, "goes with a hub id"),
    ]:
        with pytest.raises(logitpack.InputError, match=message):
            model.update_weights(**arguments)
    assert_same_model(model, tiny_model("llama"))
    assert model.fingerprint() == fingerprint


def test_an_update_may_ban_tokens_with_the_head_s_bias():
    source = tiny_model("gptj")
    with logitpack.from_transformers(source, device="cpu") as model:
        source.lm_head.bias.data[100:] = -torch.inf
        model.update_weights(source.state_dict())
        (score,) = model.score([([5], [6, 200])])
    np.testing.assert_allclose(
        score.token_logprobs, reference_logprobs(source, [5], [6, 200]), atol=1e-4
    )
