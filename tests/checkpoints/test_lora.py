"""Adapters give what PEFT gives with them unmerged, whichever way they come."""

import dataclasses
import json

import peft
import pytest
import torch

import logitpack
from logitpack.checkpoints.lora import checked_config
from tests.checkpoints.support import assert_same_model, rewrite, trained
from tests.support.configs import FAMILIES
from tests.support.models import tiny_checkpoint, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
PATTERNS = {
    "rank_pattern": {"v_proj": 2, r"^model\.layers\.1\..*up_proj": 7, "proj": 3},
    "alpha_pattern": {"layers.0.self_attn.v_proj": 20},
}
EMBEDDING = {"target_modules": ["embed_tokens", "q_proj"]}
CASES = {
    "encoder": ("t5", {}),
    "experts": ("qwen3_moe", {}),
    "rslora": ("llama", {"use_rslora": True}),
    "patterns": ("llama", PATTERNS),
    "rslora-patterns": ("llama", PATTERNS | {"use_rslora": True}),
    "one-layer": ("llama", {"target_modules": ["k_proj"], "layers_to_transform": [1]}),
    "embedding-and-head": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied-scaled-embedding": ("gemma2", EMBEDDING),
    "tied-head": ("gpt2", {"target_modules": ["c_attn", "lm_head", "wpe"]}),
    "kept-tied": ("gemma2", EMBEDDING | {"ensure_weight_tying": True}),
    "whole-modules": ("llama", {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
    "whole-tied-head": ("gemma2", EMBEDDING | {"modules_to_save": ["lm_head"]}),
    "whole-tied-embedding": ("gemma2", {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
    "whole-kept-tied": ("gpt2", {"modules_to_save": ["wte"], "ensure_weight_tying": True}),
    "all-biases": ("gpt2", {"bias": "all"}),
    "own-biases": ("qwen2", {"bias": "lora_only"}),
}


def load(family, adapter):
    return logitpack.load(tiny_checkpoint(family, None), backend="torch", adapter=adapter)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_familys_fused_and_transposed_matrices(tmp_path, family):
    reference = trained(family)
    reference.save_pretrained(tmp_path)
    for model in load(family, tmp_path), logitpack.from_transformers(reference, backend="torch"):
        assert_same_model(model, reference)


@pytest.mark.parametrize("case", CASES)
def test_matches_peft_and_leaves_no_trace(tmp_path, case):
    family, settings = CASES[case]
    reference, following = trained(family, **settings), trained(family, seed=2, r=2)
    reference.save_pretrained(tmp_path)
    for model in load(family, tmp_path), logitpack.from_transformers(reference, backend="torch"):
        assert_same_model(model, reference)
        if "bias" not in settings:  # in memory, trained biases have overwritten the base's
            adapter = peft.get_peft_model_state_dict(following)
            model.update_weights(adapter, lora_config=following.peft_config["default"])
            assert_same_model(model, following)


@pytest.mark.parametrize("case", ["all-biases", "whole-modules", "whole-tied-head"])
def test_what_was_trained_whole_goes_with_its_adapter(tmp_path, case):
    family, settings = CASES[case]
    reference, following = trained(family, **settings), trained(family, seed=2)
    reference.save_pretrained(tmp_path, save_embedding_layers=True)
    model = load(family, tmp_path)
    assert_same_model(model, reference)
    adapter = peft.get_peft_model_state_dict(following)
    model.update_weights(adapter, lora_config=following.peft_config["default"])
    assert_same_model(model, following)


def test_pickled_adapter(tmp_path):
    reference = trained("llama")
    reference.save_pretrained(tmp_path, safe_serialization=False)
    assert (tmp_path / "adapter_model.bin").exists()
    assert_same_model(load("llama", tmp_path), reference)


@pytest.fixture
def adapter(tmp_path):
    trained("llama").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora = True.*merge_and_unload"),
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"r": 8}, "gives rank 8"),
        ({"lora_alpha": None}, "a number as lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern must map"),
    ],
)
def test_refused_settings(adapter, settings, message):
    (adapter / CONFIG).write_text(json.dumps(json.loads((adapter / CONFIG).read_text()) | settings))
    with pytest.raises(logitpack.InputError, match=message):
        load("llama", adapter)


def test_every_variant_that_peft_knows_is_refused():
    fields = dataclasses.fields(peft.LoraConfig)
    variants = [field.name for field in fields if field.metadata.get("is_lora_variant")]
    assert "use_dora" in variants
    for name in variants:
        with pytest.raises(logitpack.InputError, match=name):
            checked_config(peft.LoraConfig().to_dict() | {name: True})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda old: {}, "has no lora_A or lora_B"),
        (lambda old: {k: v for k, v in old.items() if "lora_B" not in k}, "needs both"),
        (lambda old: old | {f"{QUERY}.lora_A.weight": torch.ones(4, 9)}, "q_proj.weight has shape"),
        (lambda old: old | {f"{QUERY}.lora_magnitude_vector": torch.ones(48)}, "no place for"),
        (lambda old: {k.replace("layers.1", "layers.2"): v for k, v in old.items()}, "model lacks"),
        (lambda old: {k: v * torch.nan for k, v in old.items()}, "holds a NaN"),
    ],
)
def test_refused_tensors(adapter, change, message):
    rewrite(adapter / WEIGHTS, change)
    with pytest.raises(logitpack.InputError, match=message):
        load("llama", adapter)


def test_t5s_embedding_is_refused(tmp_path):
    is_apart = "encoder.embed_tokens" in dict(tiny_model("t5").named_modules())  # transformers 5
    trained("t5", target_modules=["embed_tokens" if is_apart else "shared"]).save_pretrained(
        tmp_path
    )
    with pytest.raises(logitpack.InputError, match="changes the embedding"):
        load("t5", tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_head_that_is_kept_tied_follows_the_trained_parameters():
    tied = {"tie_word_embeddings": True}
    live = trained(
        "llama", overrides=tied, modules_to_save=["embed_tokens"], ensure_weight_tying=True
    )
    model = logitpack.load(tiny_checkpoint("llama", **tied), backend="torch")
    changed = {name: each for name, each in live.named_parameters() if each.requires_grad}
    model.update_weights(changed, lora_config=live.peft_config["default"])
    assert_same_model(model, live)
