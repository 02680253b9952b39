"""Qwen3.5 and Gemma 4, whose layers llama.cpp's converter rearranges the most."""

import gguf
import pytest
import torch

import logitpack
from tests.checkpoints.support import assert_same_model
from tests.support.configs import INSTALLED, VOCAB
from tests.support.gguf_files import Type, finish
from tests.support.models import tiny_model

pytestmark = [
    pytest.mark.filterwarnings("error:.*ignores"),
    pytest.mark.skipif("gemma4_text" not in INSTALLED, reason="transformers is too old"),
]
MERGED = [("attn_qkv_gate", "attn_qkv", "attn_gate"), ("ssm_beta_alpha", "ssm_beta", "ssm_alpha")]
QKV = ["attn_q", "attn_k", "attn_v"]
COMMON = {"context_length": 96, "embedding_length": 48, "attention.head_count": 6}
COMMON |= {"attention.head_count_kv": 3, "attention.layer_norm_rms_epsilon": 1e-6}


def named(model, architecture):
    """The model's tensors under the gguf package's names. They share its memory."""
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    state = {name.replace("dt_bias", "dt_proj.bias"): t for name, t in model.state_dict().items()}
    state = {name.replace("layer_scalar", "layer_scalar.weight"): t for name, t in state.items()}
    return {names.get_name(name, (".weight", ".bias")): each for name, each in state.items()}


def merge(tensors, layer, name, parts):
    rows = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
    tensors[f"blk.{layer}.{name}.weight"] = torch.cat(rows)


def write(path, architecture, keys, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (COMMON | keys).items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        kind = Type.Q4_1 if "ssm_out" in name else Type.F32
        writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), kind), raw_dtype=kind)
    finish(writer)
    return path


@pytest.mark.parametrize("merged", [False, True])
def test_qwen3_5(merged, tmp_path):
    model = tiny_model("qwen3_5_text", linear_value_head_dim=32)
    output = model.model.layers[0].linear_attn.out_proj.weight.data
    output.copy_(torch.tensor(gguf.dequantize(gguf.quantize(output.numpy(), Type.Q4_1), Type.Q4_1)))
    tensors = named(model, gguf.MODEL_ARCH.QWEN35)

    def in_turn(rows, before=0):
        """Three key heads have two value heads each."""
        values = rows[before:].unflatten(0, (3, 2, -1)).transpose(0, 1).flatten(0, 2)
        return torch.cat([rows[:before], values])

    for name, tensor in tensors.items():
        module = name.removeprefix("blk.0.").split(".")[0]
        if name.endswith("norm.weight"):
            tensors[name] = tensor + (module != "ssm_norm")
        elif module in ("attn_qkv", "ssm_conv1d"):
            tensors[name] = in_turn(tensor.squeeze(), before=2 * 3 * 8)
        elif module == "ssm_out":
            tensors[name] = in_turn(tensor.T).T
        elif module == "attn_gate" or module.startswith("ssm_"):
            tensors[name] = in_turn(-tensor.exp() if module == "ssm_a" else tensor)
    if merged:
        for name, *parts in MERGED:
            merge(tensors, 0, name, parts)
        merge(tensors, 1, "attn_qkv", QKV)
    keys = {"block_count": 3, "nextn_predict_layers": 1, "feed_forward_length": 70}
    keys |= {"attention.key_length": 16, "rope.dimension_count": 4, "full_attention_interval": 2}
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": 8, "ssm.group_count": 3}
    keys |= {"ssm.time_step_rank": 6, "ssm.inner_size": 6 * 32}
    keys |= {"rope.dimension_sections": [1, 1, 0, 0]}
    tensors["blk.2.nextn.enorm.weight"] = torch.ones(48)
    assert_same_model(logitpack.load(write(tmp_path / "a.gguf", "qwen35", keys, tensors)), model)
    keys |= {"rope.dimension_sections": [1, 0, 0, 1]}
    with pytest.raises(logitpack.InputError, match="dimension_sections"):
        logitpack.load(write(tmp_path / "b.gguf", "qwen35", keys, tensors))


def gemma4(**overrides):
    """The model, its metadata and its tensors."""
    model = tiny_model("gemma4_text", vocab_size_per_layer_input=VOCAB, **overrides)
    tensors = named(model, gguf.MODEL_ARCH.GEMMA4)
    tensors.pop(None, None)  # The tied head has no name.
    tensors.pop("output.weight", None)
    tensors["rope_freqs.weight"] = torch.tensor([1.0] * 2 + [1e30] * 6)
    keys = {"block_count": 4, "feed_forward_length": [70, 70, 140, 140]}
    keys |= {"attention.key_length": 16, "attention.key_length_swa": 8}
    keys |= {"attention.sliding_window": 5, "attention.sliding_window_pattern": [True, False] * 2}
    keys |= {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 6}
    return model, keys, tensors


@pytest.mark.parametrize("merged", [False, True])
def test_gemma4(merged, tmp_path):
    model, keys, tensors = gemma4()
    keys |= {"final_logit_softcapping": 4.0, "rope.freq_base": 1e6}
    for layer in (0, 1) if merged else ():
        merge(tensors, layer, "attn_qkv", QKV)
    assert_same_model(logitpack.load(write(tmp_path / "a.gguf", "gemma4", keys, tensors)), model)


def test_gemma4_has_llama_cpps_defaults_and_scaling(tmp_path):
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0}
    kinds = {"full_attention": full, "sliding_attention": {"rope_type": "default"}}
    rotary = {kind: each | {"rope_theta": 1e4} for kind, each in kinds.items()}
    model, keys, tensors = gemma4(rope_parameters=rotary, final_logit_softcapping=30.0)
    for kind in kinds:
        setattr(model.model.rotary_emb, f"{kind}_attention_scaling", 0.75)
    tensors.pop("blk.2.layer_output_scale.weight").fill_(1)
    keys |= {"rope.scaling.factor": 2.0, "rope.scaling.attn_factor": 0.75}
    assert_same_model(logitpack.load(write(tmp_path / "a.gguf", "gemma4", keys, tensors)), model)


def test_gemma4_with_experts_and_fused_projections(tmp_path):
    """Its router's scales are weights, and its layers without values cannot be fused."""
    experts = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
    experts |= {"moe_intermediate_size": 12, "attention_k_eq_v": True}
    model, keys, tensors = gemma4(num_global_key_value_heads=1, **experts)
    for index, layer in enumerate(model.model.layers):
        own = {
            "ffn_gate_inp.scale": layer.router.scale,
            "ffn_down_exps.scale": layer.router.per_expert_scale,
            "ffn_gate_up_exps.weight": layer.experts.gate_up_proj,
            "ffn_down_exps.weight": layer.experts.down_proj,
        }
        tensors |= {f"blk.{index}.{name}": each.data for name, each in own.items()}
    tensors = {name: each for name, each in tensors.items() if not name.endswith("_exps")}
    merge(tensors, 0, "attn_qkv", QKV)
    keys |= {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 12}
    keys |= {"attention.head_count_kv": [3, 1, 3, 1]}
    keys |= {"final_logit_softcapping": 4.0, "rope.freq_base": 1e6}
    assert_same_model(logitpack.load(write(tmp_path / "a.gguf", "gemma4", keys, tensors)), model)
