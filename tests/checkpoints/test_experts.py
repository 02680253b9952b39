"""Experts may come one by one or fused, in a checkpoint and in an update alike."""

import functools
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import logitpack
from logitpack.checkpoints.checkpoint import Checkpoint
from logitpack.checkpoints.files import LazyTensor
from logitpack.checkpoints.rounding import quantize
from logitpack.families import describe
from logitpack.layers.quantization import select_expert, stack_experts
from tests.checkpoints.support import assert_same_model, copied
from tests.families.published import PUBLISHED
from tests.support.configs import tiny_settings
from tests.support.models import reference_model, tiny_checkpoint, tiny_model

EXPERTS = "model.layers.1.mlp.experts"


def stored(family, **overrides):
    return load_file(tiny_checkpoint(family, None, **overrides) / "model.safetensors")


def fused(tensors):
    """OLMoE's tensors, as transformers 5 holds them in memory."""
    tensors = dict(tensors)
    for layer in range(2):
        experts = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{n}.{name}_proj.weight") for n in range(7)])
            for name in ("gate", "up", "down")
        )
        tensors[f"{experts}.gate_up_proj"] = torch.cat([gate, up], 1)
        tensors[f"{experts}.down_proj"] = down
    return tensors


def saved(folder, tensors):
    copied("olmoe", folder, tokenizer=None)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("first", [dict, fused])
def test_one_expert_is_updated_whatever_the_layout(tmp_path, first):
    model = logitpack.load(saved(tmp_path / "old", first(stored("olmoe"))), backend="torch")
    assert_same_model(model, tiny_model("olmoe"))
    other = stored("olmoe", seed=1)
    update = {name: each for name, each in other.items() if ".experts.3.up_proj" in name}
    model.update_weights(update)
    assert_same_model(model, reference_model(saved(tmp_path / "new", stored("olmoe") | update)))
    model.update_weights(fused(other))
    assert_same_model(model, tiny_model("olmoe", seed=1))


def test_lora_on_single_experts(tmp_path):
    """PEFT writes such adapters with transformers 4, where each expert is a module."""
    tensors, adapter, generator = stored("olmoe"), {}, torch.Generator().manual_seed(0)
    for module in (f"{EXPERTS}.2.gate_proj", f"{EXPERTS}.5.down_proj"):
        outputs, inputs = tensors[f"{module}.weight"].shape
        down, up = (torch.randn(size, generator=generator) for size in [(2, inputs), (outputs, 2)])
        adapter |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        tensors[f"{module}.weight"] = tensors[f"{module}.weight"] + up @ down / 20
    model = logitpack.load(tiny_checkpoint("olmoe", None), backend="torch")
    model.update_weights(adapter, lora_config={"r": 2, "lora_alpha": 0.1})
    assert_same_model(model, reference_model(saved(tmp_path, tensors)))


def test_a_bad_update_is_refused_and_changes_nothing():
    model = logitpack.load(tiny_checkpoint("olmoe", None), backend="torch")
    whole, one = f"{EXPERTS}.down_proj", f"{EXPERTS}.6.down_proj.weight"
    down = fused(stored("olmoe"))[whole]
    for update, message in [
        ({whole: down.mT}, r"down_proj has shape \[7, 40, 48\], but the config gives \[7, 48, 40"),
        ({whole: down, one: down[6]}, "6.down_proj.weight is also in a fused tensor"),
        ({one.replace("6", "7"): down[6]}, "no place for .*experts.7"),
        ({whole: down.index_fill(0, torch.tensor(4), torch.nan)}, "4.down_proj.weight holds a NaN"),
    ]:
        with pytest.raises(logitpack.InputError, match=message):
            model.update_weights(update)
    assert_same_model(model, tiny_model("olmoe"))


def test_a_fused_tensor_is_read_once_for_each_projection_and_then_let_go():
    reads = []

    def read(tensor):
        copy = tensor.clone()
        reads.append(weakref.ref(copy))
        return copy

    tensors = {
        name: LazyTensor(tuple(each.shape), functools.partial(read, each))
        for name, each in stored("gpt_oss").items()
    }
    checkpoint = Checkpoint(describe(tiny_settings("gpt_oss")), None, tensors)
    names = [f"decoder.blocks.0.mixture.experts.{name}.weight" for name in ("gate", "up", "down")]
    for count, _ in enumerate(checkpoint.weights(names), start=1):
        assert [each() for each in reads] == [None] * count


def test_quantised_experts_stay_quantised_unless_their_forms_differ():
    matrices = torch.randn(3, 5, 40, generator=torch.Generator().manual_seed(0))
    whole = quantize(matrices, "int4")
    experts = [select_expert(whole, expert) for expert in range(3)]
    assert torch.equal(stack_experts(experts).dequantize(), whole.dequantize())
    experts[1] = quantize(matrices[1], "int8")
    assert torch.equal(stack_experts(experts), torch.stack([each.dequantize() for each in experts]))


def test_the_tensors_of_the_published_qwen3_30b_a3b():
    block = {
        "input_layernorm": (2048,),
        "post_attention_layernorm": (2048,),
        "self_attn.q_proj": (4096, 2048),
        "self_attn.k_proj": (512, 2048),
        "self_attn.v_proj": (512, 2048),
        "self_attn.o_proj": (2048, 4096),
        "self_attn.q_norm": (128,),
        "self_attn.k_norm": (128,),
        "mlp.gate": (128, 2048),
    }
    expert = {"gate_proj": (768, 2048), "up_proj": (768, 2048), "down_proj": (2048, 768)}
    block |= {f"mlp.experts.{n}.{name}": expert[name] for n in range(128) for name in expert}
    shapes = {f"model.layers.{n}.{name}": block[name] for n in range(48) for name in block}
    shapes |= {"model.norm": (2048,)}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (151936, 2048))
    tensors = {f"{name}.weight": LazyTensor(shape, None) for name, shape in shapes.items()}
    assert len(Checkpoint(describe(PUBLISHED["Qwen3-30B-A3B"]), None, tensors).tensors()) == 18867
