"""The text half of a multimodal checkpoint loads in every way that a text model does."""

import json
import re

import peft
import pytest
import torch
from safetensors.torch import save_file

import logitpack
from logitpack.integrations.transformers import LogitpackModel
from tests.checkpoints.support import rewrite
from tests.families.checks import assert_close
from tests.support.configs import EOS, FAMILIES, VOCAB
from tests.support.models import (
    reference_logits,
    reference_outputs,
    tiny_checkpoint,
    tiny_model,
    tiny_tokenizer,
)

IDS = list(range(11, 30))
WRAPPERS = ["gemma3", "mistral3"]


def assert_matches(model, reference):
    assert_close(model.logits([IDS])[0], reference_logits(reference, IDS))


@pytest.mark.parametrize(
    ("body", "head"),
    [
        ("language_model.model.", "language_model.lm_head."),
        ("model.language_model.", "lm_head."),
        ("language_model.", "lm_head."),
    ],
)
def test_each_prefix_loads_and_a_shard_of_towers_is_never_needed(tmp_path, body, head):
    reference = tiny_model("mistral3")
    reference.config.save_pretrained(tmp_path)
    tensors = {
        re.sub("^lm_head.", head, name.replace("model.language_model.", body)): tensor
        for name, tensor in reference.state_dict().items()
    }
    shards = {
        name: "absent.safetensors" if "vision" in name else "a.safetensors" for name in tensors
    }
    save_file({k: v for k, v in tensors.items() if "vision" not in k}, tmp_path / "a.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_matches(logitpack.load(tmp_path, backend="torch"), reference)


@pytest.mark.parametrize("family", WRAPPERS)
def test_weights_from_memory_and_updates(family):
    first, second = tiny_model(family), tiny_model(family, seed=1)
    for name, module in first.model.named_children():
        if name != "language_model":
            module.to("meta")  # Reading any of its weights would fail.
    model = logitpack.from_transformers(first, backend="torch")
    assert model.info["eos_token_ids"] == [EOS]
    model.update_weights(second.state_dict())
    assert_matches(model, second)
    model.update_weights(tiny_checkpoint(family, None))
    assert_matches(model, tiny_checkpoint(family, None))


@pytest.mark.parametrize("family", WRAPPERS)
def test_an_adapter_that_also_changes_the_tower_and_adds_tokens(tmp_path, family):
    base = tiny_model(family)
    base.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained(tmp_path, save_embedding_layers=True)
    model = logitpack.load(tiny_checkpoint(family, None), backend="torch", adapter=tmp_path)
    assert_matches(model, adapted)
    assert_matches(logitpack.from_transformers(adapted, backend="torch"), adapted)


def test_ministral_3_as_the_text_half():
    text = tiny_model("ministral3").config.to_dict()
    reference = tiny_model("mistral3", text_config=text, tie_word_embeddings=True)
    assert_matches(logitpack.from_transformers(reference, backend="torch"), reference)


def test_gemma_4_ignores_the_keys_of_layers_that_reuse_others(tmp_path):
    reference = tiny_model(
        "gemma4", text_config=FAMILIES["gemma4_text"] | {"enable_moe_block": False}
    )
    reference.save_pretrained(tmp_path)
    names = [f"model.language_model.layers.2.self_attn.{n}.weight" for n in ("k_proj", "k_norm")]
    rewrite(tmp_path / "model.safetensors", lambda old: old | dict.fromkeys(names, torch.ones(1)))
    assert_matches(logitpack.load(tmp_path, backend="torch"), reference)


@pytest.mark.parametrize("family", WRAPPERS)
def test_the_transformers_adapter(family):
    folder, ids = tiny_checkpoint(family, None), torch.tensor([IDS])
    model = LogitpackModel.from_pretrained(folder, backend="torch")
    found, expected = model(ids, output_hidden_states=True), reference_outputs(folder, IDS)
    assert_close(torch.cat(found.hidden_states), torch.cat(expected.hidden_states))
    first = model.generate(ids, max_new_tokens=1, do_sample=False)[0, -1]
    assert first == expected.logits[0, -1].argmax()


def test_an_image_token_is_refused_wherever_it_comes():
    tokenizer = tiny_tokenizer()
    (image,) = tokenizer.encode("#")
    reference = tiny_model("mistral3", image_token_index=image)
    model = logitpack.from_transformers(reference, tokenizer, backend="torch")
    for call in [
        lambda: model.logits(torch.tensor([[5, image]])),
        lambda: model.hidden_states([[image]]),
        lambda: model.score([([5], [image])]),
        lambda: model.score([("a#", "b")]),
        lambda: model.score([("a", "#")]),
        lambda: model.score_documents(["a#b"]),
        lambda: model.generate([[{"role": "user", "content": "#"}]]),
    ]:
        with pytest.raises(logitpack.InputError, match=f"id {image}, which stands for an image"):
            call()
