"""What the tests of checkpoints share."""

import shutil

import peft
import torch
from safetensors.torch import load_file, save_file

import logitpack
from tests.families.checks import assert_close
from tests.support.configs import FAMILIES
from tests.support.models import reference_logits, tiny_checkpoint, tiny_model

IDS = [5, 9, 200, 0, 17, 300, 41, 8]
DECODER_IDS = [7, 30, 31, 0]


def logits_of(model):
    fed = [DECODER_IDS] if model.is_encoder_decoder else None
    return model.logits([IDS], decoder_input_ids=fed)[0]


def assert_same_model(model, reference):
    fed = DECODER_IDS if model.is_encoder_decoder else None
    assert_close(logits_of(model), reference_logits(reference, IDS, fed))


def copied(family, folder, **overrides):
    return shutil.copytree(tiny_checkpoint(family, **overrides), folder, dirs_exist_ok=True)


def rewrite(path, change):
    """Pass the tensors of a safetensors file through `change`."""
    tensors = change(load_file(path))
    save_file({name: each.clone() for name, each in tensors.items()}, path)


def trained(family, seed=1, overrides=None, **settings):
    """The tiny model under a PEFT adapter, with all that the adapter trains moved at random."""
    # With experts, "all-linear" makes PEFT adapt their fused parameters, which is refused.
    targets = ["q_proj", "o_proj"] if "num_experts_per_tok" in FAMILIES[family] else "all-linear"
    settings = {"r": 4, "lora_alpha": 6, "target_modules": targets} | settings
    config = peft.LoraConfig(fan_in_fan_out=family == "gpt2", **settings)
    return disturbed(peft.get_peft_model(tiny_model(family, **(overrides or {})), config), seed)


def disturbed(model, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                noise = torch.randn(weight.shape, generator=generator) * 0.1
                weight.copy_(noise if "lora_" in name else weight + noise)
    return model.eval()


def saved_over(base, folder, reference, **settings):
    """Save a PEFT model as an adapter whose config names `base`."""
    reference.peft_config["default"].base_model_name_or_path = str(base)
    reference.save_pretrained(folder, **{"save_embedding_layers": False} | settings)
    return folder


def load(name, **options):
    return logitpack.load(name, **{"backend": "torch"} | options)
