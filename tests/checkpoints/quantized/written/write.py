"""Has each format's own package quantise one matrix, and say what the result stands for.

The packages are large, and some need old versions of transformers, so the tests read the files
that this wrote. To run it, install these with `pip install --no-deps`: auto-gptq 0.7.1,
autoawq 0.2.9, bitsandbytes 0.51.0, compressed-tensors 0.21.0 and loguru.
"""

import importlib.util
import json
import sys
import types
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

ROWS, COLUMNS = 32, 64


def linear(columns=COLUMNS):
    torch.manual_seed(0)
    module = torch.nn.Linear(columns, ROWS, bias=False).requires_grad_(False)
    module.weight.copy_(torch.randn(ROWS, columns) * (0.05 + 0.2 * torch.rand(ROWS, 1)))
    return module


def save(name, config, tensors, expected):
    assert (expected.float() - linear(expected.shape[1]).weight).std() < 0.1, name
    tensors = {key: each.detach().contiguous().clone() for key, each in tensors.items()}
    tensors["expected"] = expected.detach().float().contiguous()
    path = Path(__file__).with_name(f"{name}.safetensors")
    save_file(tensors, path, {"config": json.dumps(config)})


def inner_module(name):
    """Imports it without its packages' own `__init__`, which need an old transformers."""
    top, *inner = name.split(".")
    if top not in sys.modules:
        root = Path(importlib.util.find_spec(top).origin).parent
        for depth in range(len(inner)):
            package = sys.modules[".".join([top, *inner[:depth]])] = types.ModuleType(top)
            package.__path__ = [str(root.joinpath(*inner[:depth]))]
    return importlib.import_module(name)


def ranges(weight, groups, bits):
    """A scale and a zero for each row and group, with room for rounding the zero."""
    members = torch.stack([weight[:, groups == group] for group in groups.unique()], 1)
    least, greatest = members.amin(2), members.amax(2)
    scales = ((greatest - least) / (2**bits - 2)).half().float() * 1.0078125
    return scales, (-least / scales).ceil().clamp(1, 2**bits - 1)


def gptq(name, bits, size, reordered=False):
    module = inner_module("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    packed, source = module.QuantLinear(bits, size, COLUMNS, ROWS, False), linear()
    groups = packed.g_idx[torch.randperm(COLUMNS)] if reordered else packed.g_idx
    packed.pack(source, *ranges(source.weight, groups, bits), groups)
    config = transformers.GPTQConfig(bits, group_size=size, desc_act=reordered, sym=False).to_dict()
    save(name, config, packed.state_dict(), packed(torch.eye(COLUMNS)).T)


def awq():
    module, source = inner_module("awq.modules.linear.gemm"), linear()
    scales, zeros = ranges(source.weight, torch.arange(COLUMNS) // 16, 4)
    packed = module.WQLinear_GEMM.from_linear(source, 4, 16, False, scales.T, zeros.T)
    wide = module.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 16)
    config = {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemm"}
    save("awq", config, packed.state_dict(), wide.T)


def bitsandbytes():
    sys.modules["kernels"] = None  # With this package, it would download a kernel.
    import bitsandbytes as bnb

    for name, kind, nested, columns in [
        ("bitsandbytes-nf4", "nf4", False, COLUMNS),
        ("bitsandbytes-nf4-nested", "nf4", True, COLUMNS),
        ("bitsandbytes-fp4-across-rows", "fp4", False, 48),
    ]:
        module = bnb.nn.Linear4bit(columns, ROWS, False, None, nested, kind)
        module.load_state_dict(linear(columns).state_dict())
        weight = module.to("cpu").weight
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
        )
        wide = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
        save(name, config.to_dict(), module.state_dict(), wide)
    module = bnb.nn.Linear8bitLt(COLUMNS, ROWS, False, has_fp16_weights=False)
    module.load_state_dict(linear().state_dict())
    weight = module.to("cpu").weight
    wide = bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    config = transformers.BitsAndBytesConfig(load_in_8bit=True).to_dict()
    save("bitsandbytes-int8", config, module.state_dict(), wide)


def fp8(name, block):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    owner = types.SimpleNamespace(quantization_config=config)
    stored = Fp8Quantize(owner)._quantize_one("module.weight", linear().weight)
    tensors = {key.removeprefix("module."): each for key, each in stored.items()}
    wide = Fp8Dequantize(owner)._dequantize_one(tensors["weight"], tensors["weight_scale_inv"])
    save(name, config.to_dict(), tensors, wide)


def compressed_tensors(name, preset=None, **settings):
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = ct.preset_name_to_scheme(preset or "W8A16", ["Linear"])
    scheme.weights = ct.QuantizationArgs(**settings) if settings else scheme.weights
    model = torch.nn.Sequential(module := linear())
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": scheme}))
    weight, shape = module.weight, module.weight_scale.shape
    height, width = scheme.weights.block_structure or (ROWS // shape[0], COLUMNS // shape[-1])
    peaks = [
        torch.max_pool2d(sign * weight[None], (height, width), ceil_mode=True) for sign in (-1, 1)
    ]
    divisor = None
    if hasattr(module, "weight_global_scale"):
        divisor = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(-peaks[0][0], peaks[1][0], scheme.weights, divisor)
    module.weight_scale.data = scales.view(shape)
    module.weight_zero_point.data = zeros.view(shape)
    expected = ct.fake_quantize(
        weight, module.weight_scale, module.weight_zero_point, scheme.weights, global_scale=divisor
    )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    config = compressor.quantization_config.model_dump(mode="json")
    save(f"compressed-tensors-{name}", config, module.state_dict(), expected)


if __name__ == "__main__":
    gptq("gptq-4", 4, 16)
    gptq("gptq-3", 3, 32)
    gptq("gptq-8-by-row", 8, -1)
    gptq("gptq-4-reordered", 4, 16, reordered=True)
    awq()
    bitsandbytes()
    fp8("fp8-blocks", [16, 16])
    fp8("fp8-whole", None)
    compressed_tensors("int4", num_bits=4, strategy="group", group_size=16)
    compressed_tensors("int3-zeros", num_bits=3, strategy="group", group_size=32, symmetric=False)
    compressed_tensors("int8-packed", num_bits=8, strategy="channel", symmetric=False)
    compressed_tensors("w8a8", "W8A8")
    compressed_tensors("fp8-static", "FP8")
    compressed_tensors(
        "fp8-edge-blocks", "FP8_BLOCK", type="float", strategy="block", block_structure=[24, 48]
    )
    compressed_tensors("nvfp4", "NVFP4A16")
    compressed_tensors("mxfp4", "MXFP4A16")
