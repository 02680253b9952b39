"""`pretrained=False`."""

import shutil

import pytest
import torch
import transformers

import logitpack
from tests.checkpoints.support import assert_same_model, logits_of, trained
from tests.support.configs import FAMILIES
from tests.support.models import auto_class, tiny_checkpoint


def drawn(folder, seed=None):
    if seed is not None:
        torch.manual_seed(seed)
    return logitpack.load(folder, backend="torch", pretrained=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_weights_are_those_that_transformers_draws(tmp_path, family):
    shutil.copy(tiny_checkpoint(family, None) / "config.json", tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    torch.manual_seed(3)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING  # Then no tower is drawn.
    auto = transformers.AutoModelForCausalLM if is_causal else auto_class(config)
    reference = auto.from_config(config, attn_implementation="eager").eval()
    assert_same_model(drawn(tmp_path, seed=3), reference)


def test_the_fingerprint_tells_draws_apart():
    folder = tiny_checkpoint("llama")
    first, following, again = drawn(folder, seed=0), drawn(folder), drawn(folder, seed=0)
    saved = logitpack.load(folder, backend="torch")
    assert first.fingerprint() == again.fingerprint()
    assert len({each.fingerprint() for each in (first, following, saved)}) == 3


def test_the_weights_stay_the_same_when_they_are_read_again(tmp_path):
    model = drawn(tiny_checkpoint("llama", None), seed=0)
    before, adapted = logits_of(model), trained("llama")
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.zero_()
    adapted.save_pretrained(tmp_path)
    model.update_weights(tmp_path)
    assert torch.equal(logits_of(model), before)


def test_pretrained_must_be_a_flag():
    with pytest.raises(logitpack.InputError, match="pretrained must be True or False"):
        logitpack.load(tiny_checkpoint("llama", None), pretrained="false")
