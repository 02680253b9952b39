"""Encoders as they are really saved, and the other ways in which their weights arrive."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import logitpack
from tests.families.checks import assert_close
from tests.support.configs import ENCODERS
from tests.support.models import reference_encoder, tiny_encoder

IDS = [0, 17, 250, 99, 31, 8, 2]
CLASSIFIER = "ForSequenceClassification"


def edited(folder, target, tensors=dict, **settings):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    save_file(tensors(load_file(folder / "model.safetensors")), target / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | settings))
    return target


@torch.no_grad()
def outputs(source):
    return source(input_ids=torch.tensor([IDS]))[0][0]


def test_the_names_in_the_first_bert_checkpoints(tmp_path):
    def as_first_published(tensors):
        renamed = {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
            for name, tensor in tensors.items()
        }
        return renamed | {"bert.embeddings.position_ids": torch.arange(96)[None]}

    folder = tiny_encoder("bert", "ForPreTraining")
    model = logitpack.load(edited(folder, tmp_path, as_first_published, architectures=None))
    assert_close(model.logits([IDS])[0], outputs(reference_encoder(folder, "ForMaskedLM")))


@pytest.mark.parametrize("name", ENCODERS)
def test_a_config_may_name_a_masked_head_that_was_not_saved(name, tmp_path):
    folder = tiny_encoder(name)
    model = logitpack.load(edited(folder, tmp_path, architectures=["AnyForMaskedLM"]))
    assert model.info["tasks"] == ["embed"]
    assert_close(model.hidden_states([IDS])[0], outputs(reference_encoder(folder)))
    with pytest.raises(logitpack.InputError, match="no language-model head"):
        model.logits([IDS])


@pytest.mark.parametrize("head", ["ForTokenClassification", "ForQuestionAnswering"])
@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_another_tasks_head_is_left_out(name, head):
    folder = tiny_encoder(name, head)
    model = logitpack.load(folder)
    assert model.info["tasks"] == ["embed"]
    assert_close(model.hidden_states([IDS])[0], outputs(reference_encoder(folder)))


@pytest.mark.parametrize("name", ENCODERS)
def test_from_memory_and_with_new_weights(name):
    first, second = (tiny_encoder(name, "ForMaskedLM", seed=seed) for seed in (0, 1))
    one, other = (reference_encoder(each, "ForMaskedLM") for each in (first, second))
    model = logitpack.from_transformers(one)
    assert_close(model.logits([IDS])[0], outputs(one))
    model.update_weights(other.state_dict())
    assert_close(model.logits([IDS])[0], outputs(other))
    model.update_weights(first)
    assert_close(model.logits([IDS])[0], outputs(one))


@pytest.mark.parametrize("head", ["Model", "ForMaskedLM"])
def test_random_weights(head):
    folder = tiny_encoder("roberta", head)
    torch.manual_seed(3)
    model = logitpack.load(folder, pretrained=False)
    torch.manual_seed(3)
    auto = getattr(transformers, "AutoModel" + head.removeprefix("Model"))
    source = auto.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    assert_close(model.hidden_states([IDS])[0], outputs(source.base_model))


@pytest.mark.parametrize(
    ("name", "base_head"),
    [
        ("bert", "ForPreTraining"),
        ("roberta", "ForMaskedLM"),
        ("distilbert", "ForMaskedLM"),
        ("modernbert", "ForMaskedLM"),
    ],
)
def test_an_adapter_makes_a_classifier(name, base_head, tmp_path):
    base, torch_seed = tiny_encoder(name, base_head), torch.manual_seed(0)
    source = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    targets = {"distilbert": ["q_lin"], "modernbert": ["Wqkv"]}.get(name, ["query", "value"])
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=targets)
    source = peft.get_peft_model(source, lora).eval()
    with torch.no_grad():
        for weight in (each for each in source.parameters() if each.requires_grad):
            weight.normal_(std=0.2, generator=torch_seed)
    source.save_pretrained(tmp_path)
    for model in (logitpack.load(base, adapter=tmp_path), logitpack.from_transformers(source)):
        assert_close(model.classify([IDS])[0], outputs(source))
        with pytest.raises(logitpack.InputError, match="head is the adapter's"):
            model.remove_adapter()


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_rounded_weights_are_the_same_on_every_back_end(quantization):
    folder = tiny_encoder("modernbert", "ForMaskedLM", num_hidden_layers=2)
    eager, compiled = (
        logitpack.load(folder, quantization=quantization, buckets=[96], **options).logits([IDS])[0]
        for options in (
            {"backend": "torch", "dtype": "float32"},
            {"backend": "xla", "tp_degree": 2},
        )
    )
    assert_close(eager, compiled, 1e-3)
    exact = outputs(reference_encoder(folder, "ForMaskedLM"))
    assert 0.9 < np.corrcoef(eager.flatten(), exact.flatten())[0, 1] < 1 - 1e-7


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("bert", {"is_decoder": True}),
        ("bert", {"position_embedding_type": "relative_key"}),
        ("roberta", {"position_embedding_type": "relative_key"}),
        ("modernbert", {"is_causal": True}),
        ("bert", {"auto_map": {"AutoModel": "theirs.JinaBertModel"}}),
        ("roberta", {"pad_token_id": None}),
        ("roberta", {"max_position_embeddings": 2}),
        ("mpnet", {"relative_attention_num_buckets": 16}),
        ("modernbert", {"classifier_pooling": "max"}),
    ],
)
def test_a_setting_that_is_not_computed_is_refused(name, setting, tmp_path):
    with pytest.raises(logitpack.InputError, match=next(iter(setting))):
        logitpack.load(edited(tiny_encoder(name), tmp_path, **setting))


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_a_config_may_say_that_an_encoder_is_not_causal(name, tmp_path):
    with logitpack.load(edited(tiny_encoder(name), tmp_path, is_causal=False)) as model:
        assert model.is_encoder
