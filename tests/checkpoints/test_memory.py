"""`from_transformers`."""

import peft
import pytest
import torch

import logitpack
from tests.checkpoints.support import assert_same_model, trained
from tests.support.configs import FAMILIES, VARIANTS
from tests.support.models import tiny_model, tiny_tokenizer

MODELS = {family: (family, {}) for family in FAMILIES} | VARIANTS


def copy_of(reference, **options):
    return logitpack.from_transformers(reference, backend="torch", **options)


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"mistral-alternating"}))
def test_a_model_built_from_a_config(name):
    family, overrides = MODELS[name]
    reference = tiny_model(family, **overrides)
    assert_same_model(copy_of(reference), reference)


def test_layer_types_that_mistrals_own_class_ignores_are_ignored():
    reference = tiny_model("mistral", **VARIANTS["mistral-alternating"][1])
    assert_same_model(copy_of(reference), reference)


def test_later_training_changes_nothing():
    reference = tiny_model("gpt2")
    model = copy_of(reference)
    with torch.no_grad():
        for weight in reference.parameters():
            weight.add_(1)
    adapted = trained("gpt2")  # which has the base weights read again
    adapter = peft.get_peft_model_state_dict(adapted)
    model.update_weights(adapter, lora_config=adapted.peft_config["default"])
    assert_same_model(model, adapted)


def test_with_a_tokenizer_and_a_resized_vocabulary():
    reference = tiny_model("llama")
    reference.resize_token_embeddings(320, mean_resizing=False)
    model = copy_of(reference, tokenizer=tiny_tokenizer())
    assert model.logits(["the cat"])[0].shape[1] == 320
    assert_same_model(model, reference)


def test_a_compiled_peft_model():
    reference = trained("llama")
    assert_same_model(copy_of(torch.compile(reference, backend="eager")), reference)


def test_an_adapter_that_is_not_applied_on_top_of_the_weights():
    reference = trained("llama")
    with reference.disable_adapter(), pytest.raises(logitpack.InputError, match="is disabled"):
        copy_of(reference)
    reference.merge_adapter()
    with pytest.raises(logitpack.InputError, match="is merged in"):
        copy_of(reference)
    merged = reference.unload()
    assert_same_model(copy_of(merged), trained("llama"))


def test_refusals():
    several = trained("llama")
    several.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"]))
    prompted = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for reference, message in [
        (several, "several adapters"),
        (peft.get_peft_model(tiny_model("llama"), prompted), "PROMPT_TUNING"),
        (tiny_model("llama").to("meta"), "holds all its data"),
        ("gpt2", "expected a transformers model, not str"),
    ]:
        with pytest.raises(logitpack.InputError, match=message):
            copy_of(reference)
