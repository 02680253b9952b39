"""Qwen3.5's checkpoints as they are published, and the settings that are refused."""

import json

import pytest
import torch

import logitpack
from logitpack import loading
from logitpack.checkpoints.checkpoint import Checkpoint
from logitpack.checkpoints.files import LazyTensor
from logitpack.families import describe
from tests.families.published import PUBLISHED
from tests.support.configs import tiny_settings
from tests.support.models import tiny_checkpoint
from tests.support.requests import assert_match_reference, branching_pairs


def published_shapes(text):
    """The tensors of the 9B and 35B-A3B checkpoints, with one each of the parts that we skip."""
    width, kv_width = text["hidden_size"], text["num_key_value_heads"] * 256

    def network(name, inner):
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return {f"{name}.{part}_proj.weight": shape for part, shape in shapes.items()}

    common = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    if "num_experts" in text:
        common |= network("mlp.shared_expert", 512) | {
            "mlp.gate.weight": (256, width),
            "mlp.shared_expert_gate.weight": (1, width),
            "mlp.experts.gate_up_proj": (256, 1024, width),
            "mlp.experts.down_proj": (256, width, 512),
        }
    else:
        common |= network("mlp", text["intermediate_size"])
    mixers = {
        "linear_attention": {
            "linear_attn.A_log": (32,),
            "linear_attn.dt_bias": (32,),
            "linear_attn.conv1d.weight": (8192, 1, 4),
            "linear_attn.in_proj_a.weight": (32, width),
            "linear_attn.in_proj_b.weight": (32, width),
            "linear_attn.in_proj_qkv.weight": (8192, width),
            "linear_attn.in_proj_z.weight": (4096, width),
            "linear_attn.norm.weight": (128,),
            "linear_attn.out_proj.weight": (width, 4096),
        },
        "full_attention": {
            "self_attn.q_proj.weight": (8192, width),
            "self_attn.k_proj.weight": (kv_width, width),
            "self_attn.v_proj.weight": (kv_width, width),
            "self_attn.o_proj.weight": (width, 4096),
            "self_attn.q_norm.weight": (256,),
            "self_attn.k_norm.weight": (256,),
        },
    }
    return {
        "lm_head.weight": (248320, width),
        "model.language_model.embed_tokens.weight": (248320, width),
        "model.language_model.norm.weight": (width,),
        "model.visual.merger.norm.weight": (1152,),
        "mtp.fc.weight": (width, 2 * width),
        "mtp.layers.0.input_layernorm.weight": (width,),
    } | {
        f"model.language_model.layers.{index}.{name}": shape
        for index, kind in enumerate(text["layer_types"])
        for name, shape in (common | mixers[kind]).items()
    }


@pytest.mark.parametrize(("name", "degree"), [("Qwen3.5-9B", 2), ("Qwen3.5-35B-A3B", 8)])
def test_a_published_checkpoint_fits_and_each_text_tensor_has_a_place(name, degree, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    assert loading.plan(tmp_path, backend="neuron").layout.tp_degree == degree
    family, shapes = describe(PUBLISHED[name]), published_shapes(PUBLISHED[name]["text_config"])
    tensors = {
        key: LazyTensor.of(torch.empty(shape, device="meta")) for key, shape in shapes.items()
    }
    Checkpoint(family, None, tensors)  # It refuses a missing, surplus or misshapen weight.
    assert family.media_ids == {248056, 248057}


def test_each_distinct_token_is_computed_once_and_then_cached():
    checkpoint, pairs = tiny_checkpoint("qwen3_5_text"), branching_pairs(8)
    fed = [(context + continuation)[:-1] for context, continuation in pairs]
    distinct = {tuple(ids[:end]) for ids in fed for end in range(1, len(ids) + 1)}
    with logitpack.load(checkpoint, backend="torch", buckets=[16]) as model:
        for _ in range(2):
            assert_match_reference(checkpoint, model.score(pairs))
            assert model.stats.tokens_computed == len(distinct)


@pytest.mark.parametrize(
    "setting",
    [
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"hidden_act": "gelu"},
        {"linear_num_key_heads": 4},
        {"layer_types": ["linear_attention", "sliding_attention"]},
        {"layer_types": ["linear_attention"]},
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(setting):
    with pytest.raises(logitpack.InputError, match=next(iter(setting))):
        describe(tiny_settings("qwen3_5_text", **setting))
