"""Each method gives the weights that its own package says a checkpoint stands for."""

import functools
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import logitpack
from logitpack.checkpoints.files import LazyTensor
from logitpack.checkpoints.quantized import decoded
from tests.checkpoints.support import assert_same_model, copied, rewrite
from tests.support.models import tiny_model

WRITTEN = Path(__file__).with_name("written")
NAMES = sorted(path.stem for path in WRITTEN.glob("*.safetensors"))
UP = "model.layers.0.mlp.up_proj"
ON_XLA = {"backend": "xla", "tp_degree": 2, "buckets": [8], "max_length": 8}


def written(name):
    """A module's tensors, their quantization_config, and the matrix that they stand for."""
    path = WRITTEN / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        settings = json.loads(file.metadata()["config"])
    tensors = load_file(path)
    return tensors, settings, tensors.pop("expected")


def configure(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def checkpoint(folder, name, family="llama", modules=(UP,), edit=None, sizes=None, **overrides):
    """Save a model with that matrix in each of `modules`, and return the matrix's plain twin."""
    tensors, settings, expected = written(name)
    tensors = tensors | (edit or {})
    rows, columns = expected.shape
    sizes = sizes or {"hidden_size": columns, "intermediate_size": rows}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    copied(family, folder, **sizes)
    reference = tiny_model(family, **sizes)

    def spliced(state):
        for module in modules:
            del state[f"{module}.weight"]
            state |= {f"{module}.{k}": each for k, each in tensors.items() if each is not None}
        return state

    rewrite(folder / "model.safetensors", spliced)
    configure(folder, settings | overrides)
    return reference, expected


def llama(folder, name, **changes):
    reference, expected = checkpoint(folder, name, **changes)
    reference.get_submodule(UP).weight.data = expected
    return reference


def decode(tensors, settings):
    stored = {f"module.{key}": LazyTensor.of(each) for key, each in tensors.items()}
    (matrix,) = decoded(stored, {"quantization_config": settings}).values()
    return matrix.read()


@pytest.mark.parametrize("name", NAMES)
def test_a_matrix_is_what_its_package_says_and_stays_small(name):
    tensors, settings, expected = written(name)
    matrix = decode(tensors, settings)
    torch.testing.assert_close(matrix.dequantize(), expected, rtol=1e-6, atol=2e-7)
    assert matrix.bits == (8 if "8" in name else 3 if "3" in name else 4)
    assert int(matrix.codes.max()) < 2**matrix.bits


@pytest.mark.parametrize("name", NAMES)
def test_scores_on_torch(name, tmp_path):
    reference = llama(tmp_path, name)
    assert_same_model(logitpack.load(tmp_path), reference)


def test_scores_on_xla_at_degree_two(tmp_path):
    """One model takes each checkpoint in turn, which saves compiling."""
    model = None
    for name in (name for name in NAMES if "across-rows" not in name):  # That one is narrower.
        reference = llama(tmp_path / name, name)
        if model is None:
            model = logitpack.load(tmp_path / name, **ON_XLA)
        else:
            model.update_weights(tmp_path / name)
        assert_same_model(model, reference)


def test_gpt2_stores_its_other_matrices_the_other_way_round(tmp_path):
    module, sizes = "transformer.h.0.mlp.c_fc", {"n_embd": 64, "n_inner": 32}
    reference, expected = checkpoint(tmp_path, "gptq-4", "gpt2", [module], sizes=sizes)
    reference.get_submodule(module).weight.data = expected.T
    assert_same_model(logitpack.load(tmp_path), reference)


@pytest.mark.skipif(transformers.__version__ < "5", reason="the reference needs fused experts")
@pytest.mark.parametrize("name", ["awq", "gptq-4-reordered", "fp8-blocks"])
def test_experts(name, tmp_path):
    modules = [f"model.layers.0.block_sparse_moe.experts.{index}.w1" for index in range(4)]
    reference, expected = checkpoint(tmp_path, name, "mixtral", modules)
    reference.model.layers[0].mlp.experts.gate_up_proj.data[:, :32] = expected
    assert_same_model(logitpack.load(tmp_path), reference)


@pytest.mark.parametrize("options", [{}, ON_XLA], ids=["torch", "xla"])
def test_mxfp4_experts(options, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    reference, generator = tiny_model("gpt_oss", **sizes), torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randint, dtype=torch.uint8, generator=generator)

    def packed(state):
        for name in [name for name in state if name.endswith("_proj")]:
            experts, inputs, outputs = state.pop(name).shape
            blocks = state[f"{name}_blocks"] = draw(256, (experts, outputs, inputs // 32, 16))
            scales = state[f"{name}_scales"] = draw(121, 124, blocks.shape[:3])
            wide = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            reference.get_parameter(name).data = wide
        return state

    rewrite(copied("gpt_oss", tmp_path, **sizes) / "model.safetensors", packed)
    configure(tmp_path, {"quant_method": "mxfp4"})
    assert_same_model(logitpack.load(tmp_path, **options), reference)


def test_gptqs_newer_format_stores_the_zeros_themselves():
    tensors, settings, expected = written("gptq-4")
    newer = tensors | {"qzeros": tensors["qzeros"] + 0x11111111}
    matrix = decode(newer, settings | {"checkpoint_format": "gptq_v2"})
    torch.testing.assert_close(matrix.dequantize(), expected)


def test_a_gptq_zero_of_0_borrows_from_its_neighbour():
    """GPTQModel turns its newer format into the older one by subtracting from whole words."""
    tensors, settings, _ = written("gptq-4")
    zeros = torch.full_like(tensors["qzeros"], 0x70900580)
    newer = decode(tensors | {"qzeros": zeros}, settings | {"checkpoint_format": "gptq_v2"})
    older = decode(tensors | {"qzeros": zeros - 0x11111111}, settings)
    assert torch.equal(older.dequantize(), newer.dequantize())


def test_symmetric_gptq_must_have_its_zeros_in_the_middle():
    tensors, settings, _ = written("gptq-4")
    tensors["qzeros"] = torch.full_like(tensors["qzeros"], 0x77777777)
    assert decode(tensors, settings | {"sym": True}).offsets is None
    with pytest.raises(logitpack.InputError, match="sym and checkpoint_format"):
        decode(tensors, settings | {"sym": True, "checkpoint_format": "gptq_v2"})


def test_gptqmodels_ambiguous_3_bit_zeros_are_refused():
    tensors, settings, _ = written("gptq-3")
    with pytest.raises(logitpack.InputError, match=r"3-bit.*gptq_v2"):
        decode(tensors, settings | {"meta": {"quantizer": ["gptqmodel:1.7.0"]}})


def in_memory(name):
    """A model whose state dict has that matrix's parts, and the matrix's plain twin."""
    tensors, settings, expected = written(name)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
    model, reference = (tiny_model("llama", num_key_value_heads=2, **sizes) for _ in range(2))
    reference.get_submodule(UP).weight.data = expected
    del model.get_submodule(UP).weight
    state = model.state_dict() | {f"{UP}.{key}": each for key, each in tensors.items()}
    model.state_dict, model.config.quantization_config = lambda: state, settings
    return model, reference


@pytest.mark.parametrize("name", ["bitsandbytes-nf4", "fp8-blocks", "compressed-tensors-int4"])
def test_a_quantised_model_in_memory(name):
    model, reference = in_memory(name)
    assert_same_model(logitpack.from_transformers(model), reference)


@pytest.mark.parametrize("name", ["awq", "gptq-4"])
def test_a_model_in_memory_is_refused_if_its_kernels_rearrange_weights(name):
    with pytest.raises(logitpack.InputError, match=r"rearrange.*logitpack\.load"):
        logitpack.from_transformers(in_memory(name)[0])


def test_a_gptq_module_may_have_settings_of_its_own():
    tensors, settings, expected = written("gptq-3")
    own = {"bits": 4, "group_size": 128, "dynamic": {"+:module": {"bits": 3, "group_size": 32}}}
    torch.testing.assert_close(decode(tensors, settings | own).dequantize(), expected)


def test_early_gptq_biases_of_zeros_are_dropped(tmp_path):
    reference = llama(tmp_path, "gptq-4", edit={"bias": torch.zeros(32)})
    assert_same_model(logitpack.load(tmp_path), reference)


def test_compressed_tensors_chooses_a_group_by_pattern_before_class():
    tensors, settings, expected = written("compressed-tensors-int4")
    ours = settings["config_groups"]["group_0"] | {"targets": ["re:mod.*"]}
    other = written("compressed-tensors-w8a8")[1]["config_groups"]["group_0"]
    matrix = decode(tensors, settings | {"config_groups": {"a": other, "b": ours}})
    torch.testing.assert_close(matrix.dequantize(), expected)


def test_compressed_tensors_with_reordered_groups():
    tensors, settings, expected = written("compressed-tensors-int4")
    groups, scales = (torch.arange(64) % 4).int(), tensors["weight_scale"]
    integers = (expected / scales.repeat_interleave(16, 1)).round()
    matrix = decode(tensors | {"weight_g_idx": groups}, settings)
    torch.testing.assert_close(matrix.dequantize(), integers * scales[:, groups])


def test_lora_adds_to_the_weights_that_a_checkpoint_stands_for(tmp_path):
    reference = llama(tmp_path / "base", "bitsandbytes-nf4")
    model = logitpack.load(tmp_path / "base")
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(reference, lora)).save_pretrained(tmp_path / "adapter")
    assert_same_model(logitpack.load(tmp_path / "base", adapter=tmp_path / "adapter"), adapted)
    model.update_weights(tmp_path / "adapter")
    assert_same_model(model, adapted)


def test_an_update_gives_plain_weights_and_never_parts_of_quantised_ones(tmp_path):
    reference = llama(tmp_path, "gptq-4")
    model = logitpack.load(tmp_path)
    with pytest.raises(logitpack.InputError, match=r"no place for .*up_proj\.scales"):
        model.update_weights({f"{UP}.scales": written("gptq-4")[0]["scales"]})
    weight = reference.get_submodule(UP).weight.data.mul_(0.37)
    model.update_weights({f"{UP}.weight": weight})
    assert_same_model(model, reference)


SHORT = torch.ones(3)
TRANSFORM = {"config_groups": {"u": {"apply": [{"targets": ["Linear"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "hqq"}, "quant_method = 'hqq'.*awq, bitsandbytes"),
        ("awq", {"version": "gemv"}, "version = 'gemv'"),
        ("awq", {"group_size": 32}, r"qzeros has shape \[4, 4\], not \[2, 4\]"),
        ("awq", {"quant_method": "gptq"}, "inconsistent"),
        ("awq", {"edit": {"scales": None}}, r"lacks .*up_proj\.scales"),
        ("awq", {"edit": {"weight": torch.ones(32, 64)}}, "both quantised and plain"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq-4", {"bits": 8}, "inconsistent"),
        ("gptq-4", {"edit": {"bias": torch.ones(32)}}, r"no place for .*up_proj\.bias"),
        ("gptq-4", {"edit": {"g_idx": torch.zeros(64).int()}}, "g_idx does not deal"),
        ("gptq-4", {"edit": {"qzeros": torch.ones(4, 4)}}, "qzeros is torch.float32"),
        ("gptq-4-reordered", {"edit": {"g_idx": None}}, "lacks .*g_idx"),
        ("fp8-blocks", {"weight_block_size": [32, 32]}, "weight_scale_inv has shape"),
        ("fp8-blocks", {"edit": {"weight_scale_inv": None}}, "float8_e4m3fn, but has no scales"),
        ("fp8-blocks", {"edit": {"weight": torch.ones(32, 64)}}, "weight is torch.float32"),
        ("bitsandbytes-int8", {"edit": {"SCB": SHORT}}, "SCB has shape"),
        ("bitsandbytes-nf4", {"edit": {"weight": SHORT.byte()}}, "does not hold 32 x 64"),
        (
            "bitsandbytes-nf4",
            {"edit": {"weight.quant_state.bitsandbytes__nf4": SHORT.byte()}},
            "does not describe a matrix",
        ),
        ("compressed-tensors-int4", {"format": "marlin-24"}, "'marlin-24'"),
        ("compressed-tensors-int4", {"transform_config": TRANSFORM}, "transform activations"),
        ("compressed-tensors-int4", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse"),
        ("compressed-tensors-int4", {"config_groups": {}}, "target of none"),
        ("compressed-tensors-int3-zeros", {"edit": {"weight_zero_point": None}}, "lacks .*zero"),
    ],
)
def test_refusals(name, changes, message, tmp_path):
    llama(tmp_path, name, **changes)
    with pytest.raises(logitpack.InputError, match=message):
        logitpack.load(tmp_path)


def test_a_method_that_we_lack_is_refused_before_any_weight_is_fetched(tmp_path):
    configure(copied("llama", tmp_path), {"quant_method": "aqlm"})
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(logitpack.InputError, match="aqlm"):
        logitpack.load(tmp_path)
