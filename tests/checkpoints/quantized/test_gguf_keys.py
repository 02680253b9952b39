"""Each key and optional tensor of a GGUF file does what it does in llama.cpp, or is refused.

A case gives the metadata, and the settings with which transformers computes the same.
"""

import math
from functools import partial

import gguf
import numpy as np
import pytest
import torch
import transformers

import logitpack
from logitpack import loading
from tests.checkpoints.quantized.test_gguf import FAMILIES, SCALED, YARN
from tests.checkpoints.support import assert_same_model
from tests.support.configs import LIMIT
from tests.support.gguf_files import Type, fuse_qkv, write_gguf

pytestmark = pytest.mark.filterwarnings("error:.*ignores")
GAIN = 1 + 0.1 * math.log(8)
YARN_8 = YARN | {"{}.rope.scaling.factor": 8.0}
HALF = {"{}.rope.scaling.attn_factor": 0.5}
LINEAR = {"rope_type": "linear", "factor": 4.0}
HALVED = SCALED | {"factor": 1.0, "attention_factor": 0.5}
BETAS = {"{}.rope.scaling.yarn_beta_fast": 1.0, "{}.rope.scaling.yarn_beta_slow": 0.01}
# llama.cpp reads each of these for some architecture, but not for Llama.
FOREIGN = {
    "{}.attention.clamp_kqv": 0.1,
    "{}.attention.max_alibi_bias": 8.0,
    "{}.attention.scale": 0.9,
    "{}.attention.sliding_window": 2,
    "{}.attn_logit_softcapping": 1.0,
    "{}.embedding_scale": 2.0,
    "{}.expert_weights_scale": 2.0,
    "{}.final_logit_softcapping": 1.0,
    "{}.logit_scale": 2.0,
    "{}.residual_scale": 2.0,
    "{}.rope.scaling.finetuned": False,
}


def by_pair(divisor, magnitude):
    factors = {"short_factor": [divisor] * 8, "long_factor": [divisor] * 8, "factor": 1.0}
    own = {"rope_type": "longrope", "original_max_position_embeddings": LIMIT}
    return own | factors | {"attention_factor": magnitude}


def by_type(full, sliding, thetas):
    own = {"rope_type": "default"} | full, {"rope_type": "default"} | sliding
    kinds = zip(("full_attention", "sliding_attention"), own, thetas, strict=True)
    return {"rope_parameters": {kind: each | {"rope_theta": theta} for kind, each, theta in kinds}}


CASES = {
    "attn_factor multiplies YaRN's gain": (
        "llama",
        YARN_8 | HALF,
        {"rope_scaling": SCALED | {"attention_factor": GAIN / 2}},
    ),
    "attn_factor needs no scaling": ("qwen3", HALF, {"rope_scaling": HALVED}),
    "attn_factor joins linear scaling": (
        "llama",
        HALF | {"{}.rope.scaling.factor": 4.0},
        {"rope_scaling": by_pair(4.0, 0.5)},
    ),
    "attn_factor reaches Gemma 3's windows": (
        "gemma3_text",
        HALF | {"{}.rope.scaling.factor": 4.0},
        by_type(by_pair(4.0, 0.5), HALVED, (1e6, 1e4)),
    ),
    "OLMo 3's windows take only the base": (
        "olmo3",
        YARN_8 | HALF | {"{}.rope.freq_base": 100.0, "{}.rope.freq_base_swa": 7.0},
        by_type(SCALED | {"attention_factor": GAIN / 2}, {}, (100.0, 100.0)),
    ),
    "YaRN's other keys are ignored": (
        "llama",
        YARN_8
        | BETAS
        | {"{}.rope.scaling.yarn_attn_factor": 3.0, "{}.rope.scaling.yarn_ext_factor": 0.5}
        | {"{}.rope.scaling.yarn_log_multiplier": 2.0, "{}.rope.scaling.yarn_truncate": False},
        {"rope_scaling": SCALED},
    ),
    "mistral3 reads the bounds and the multiplier": (
        "mistral",
        YARN_8 | BETAS | {"{}.rope.scaling.yarn_log_multiplier": 1.0},
        {
            "sliding_window": None,
            "rope_scaling": SCALED | {"beta_fast": 1.0, "beta_slow": 0.01, "attention_factor": 1.0},
        },
    ),
    "YaRN's factor is 1 by default": ("llama", YARN, {}),
    "a linear factor is 1 by default": ("llama", {"{}.rope.scaling.type": "linear"}, {}),
    "none drops the factor": ("llama", YARN_8 | {"{}.rope.scaling.type": "none"}, {}),
    "the old key of the factor": ("llama", {"{}.rope.scale_linear": 4.0}, {"rope_scaling": LINEAR}),
    "the new key of the factor wins": (
        "llama",
        {"{}.rope.scale_linear": 2.0, "{}.rope.scaling.factor": 4.0},
        {"rope_scaling": LINEAR},
    ),
    "other architectures' keys are ignored": ("llama", FOREIGN, {}),
    "Gemma 3 has no cap on attention": ("gemma3_text", {"{}.attn_logit_softcapping": 1.0}, {}),
    "a period of 0 gives every layer a window": (
        "gemma2",
        {"{}.attention.sliding_window_pattern": 0},
        {"layer_types": ["sliding_attention"] * 2},
    ),
    "SmolLM3's pattern is fixed": ("smollm3", {"{}.attention.rope_pattern": [0, 1, 0, 1]}, {}),
    "experts share the width by default": (
        "qwen3_moe",
        {"{}.expert_feed_forward_length": None},
        {"moe_intermediate_size": 48},
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def write(path, family, keys=(), **options):
    has_experts = "{}.expert_count" in FAMILIES.get(family, [{}])[0] and family != "gpt_oss"
    if transformers.__version__ < "5" and (has_experts or options.get("rope_parameters")):
        pytest.skip("the reference needs transformers 5")
    usual_keys, usual_settings = FAMILIES.get(family, ({}, {}))
    return write_gguf(path, family, keys=usual_keys | dict(keys), **usual_settings | options)


@pytest.mark.parametrize("case", CASES)
def test_keys(case, path):
    family, keys, settings = CASES[case]
    reference = write(path, family, keys, **settings)
    assert_same_model(logitpack.load(path), reference)


def test_a_linear_factor_joins_a_tensor_of_factors(path):
    extra = {"rope_freqs.weight": np.full(8, 2, np.float32)}
    keys = {"{}.rope.scaling.factor": 2.0}
    reference = write(path, "llama", keys, extra=extra, rope_scaling=LINEAR)
    assert_same_model(logitpack.load(path), reference)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "{}.attention.causal", False),
        ("llama", "{}.rope.scaling.type", "dynamic"),
        ("llama", "{}.rope.scaling.attn_factor", "high"),
        ("llama", "prism.hadamard.version", 1),
        ("llama", "tokenizer.ggml.metaspace.prepend_scheme", "first"),
        ("gemma2", "{}.rope.freq_base_swa", 50.0),
        ("gemma2", "{}.rope.dimension_count", 8),
        ("gemma3_text", "{}.rope.dimension_count_swa", 8),
        ("gpt_oss", "{}.rope.freq_base_swa", 50.0),
        ("gpt_oss", "{}.rope.scaling.type", "none"),
        ("gpt_oss", "{}.expert_group_count", 2),
        ("gpt_oss", "{}.expert_used_count", [2, 1]),
        ("granite", "{}.rope.scaling.finetuned", False),
    ],
)
def test_a_key_that_is_not_applied_is_refused_by_name(family, key, value, path):
    write(path, family, {key: value})
    with pytest.raises(logitpack.InputError, match=key.removeprefix("tokenizer.ggml.").strip("{}")):
        logitpack.load(path)


@pytest.mark.parametrize(
    "key",
    [
        "block_count",
        "context_length",
        "vocab_size",
        "embedding_length",
        "feed_forward_length",
        "attention.head_count",
        "attention.key_length",
        "expert_count",
        "nextn_predict_layers",
    ],
)
def test_a_billion_of_anything_is_refused(key, path):
    write(path, "llama", {f"{{}}.{key}": 10**9})
    for call in (logitpack.load, loading.plan):
        with pytest.raises(logitpack.InputError, match=f"{key} as 1000000000, .* limit"):
            call(path)


@pytest.mark.parametrize("kind", [Type.F32, Type.Q4_1])
@pytest.mark.parametrize("kinds", [("weight",), ("weight", "bias")])
def test_fused_weights_go_with_either_form_of_bias(kind, kinds, path):
    reference = write(path, "llama", kind=kind, edit=partial(fuse_qkv, kinds=kinds))
    assert_same_model(logitpack.load(path), reference)


@pytest.mark.parametrize("widens_values", [False, True])
def test_phi3_may_have_separate_projections(widens_values, path):
    def separate(tensors):
        for name in [name for name in tensors if "attn_qkv" in name]:
            rows, kind = tensors.pop(name)
            for part, own in zip("qkv", np.split(rows, [64, 96]), strict=True):
                is_wide = widens_values and part == "v"
                stored = (gguf.dequantize(own, kind), Type.F32) if is_wide else (own, kind)
                tensors[name.replace("qkv", part)] = stored

    reference = write(path, "phi3", edit=separate)
    assert_same_model(logitpack.load(path), reference)


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("blk.0.attn_qkv.weight", 96, "must have 128 rows"),
        ("blk.0.attn_k.weight", 32, "has both"),
        ("blk.0.ffn_up.scale", 1, r"must have the shape \[1\]"),
        ("blk.0.ffn_gate_shexp.scale", 1, "no place"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(name, rows, message, path):
    write(path, "llama", edit=fuse_qkv, extra={name: np.ones((rows, 64), np.float32)})
    with pytest.raises(logitpack.InputError, match=message):
        logitpack.load(path)


@pytest.mark.parametrize(
    ("family", "absent"),
    [("llama", "attn_output.bias"), ("llama", "blk.0.attn_k.bias"), ("qwen2", ".bias")],
)
def test_any_bias_may_be_absent(family, absent, path):
    def drop(tensors):
        for name in [name for name in tensors if name.endswith(absent)]:
            del tensors[name]

    reference = write(path, family, edit=drop)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, weight in reference.named_parameters():
        if names.get_name(name, (".weight", ".bias")).endswith(absent):
            weight.data.zero_()
    assert_same_model(logitpack.load(path), reference)


@pytest.mark.parametrize(
    ("family", "name", "module", "size"),
    [
        ("qwen2", "output", "lm_head", 301),
        ("qwen3", "blk.1.attn_v", "model.layers.1.self_attn.v_proj", 32),
        ("phi3", "blk.0.attn_qkv", "model.layers.0.self_attn.qkv_proj", 128),
        ("mixtral", "blk.0.attn_output", "model.layers.0.self_attn.o_proj", 64),
        ("granite", "blk.1.ffn_up", "model.layers.1.mlp.up_proj", 96),
    ],
)
def test_a_bias_is_added_though_the_family_has_none(family, name, module, size, path):
    bias = torch.linspace(-1, 1, size)
    reference = write(path, family, extra={f"{name}.bias": bias.numpy()})
    reference.get_submodule(module).bias = torch.nn.Parameter(bias)
    assert_same_model(logitpack.load(path), reference)


@pytest.mark.parametrize("kind", [Type.F32, Type.Q4_1])
def test_a_matrix_or_each_expert_may_have_a_scale(kind, path):
    scales = {
        "attn_qkv.scale": [0.5],
        "attn_qkv.input_scale": [9],
        "ffn_down_exps.scale": [1, 2, 3, 4],
    }
    extra = {f"blk.0.{name}": np.float32(each) for name, each in scales.items()}
    reference = write(path, "mixtral", kind=kind, edit=fuse_qkv, extra=extra)
    layer = reference.model.layers[0]
    for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
        projection.weight.data *= 0.5
    layer.mlp.experts.down_proj.data *= torch.arange(1, 5)[:, None, None]
    assert_same_model(logitpack.load(path), reference)


def test_a_rerankers_rows_do_not_change_its_logits(path):
    extra = {"cls.output.weight": np.ones((2, 64), np.float32)}
    keys = {"{}.pooling_type": 4, "{}.classifier.output_labels": ["yes", "no"]}
    reference = write(path, "qwen3", keys, extra=extra)
    assert_same_model(logitpack.load(path), reference)
