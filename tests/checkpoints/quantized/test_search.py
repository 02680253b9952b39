"""What `quantization="int4"` does to one matrix, and how many bits it gives to which."""

import hashlib
from dataclasses import replace
from math import prod

import gguf
import numpy as np
import pytest
import torch

from logitpack.checkpoints.origin import Origin
from logitpack.checkpoints.rounding import bits_in_int4, quantize
from logitpack.families import describe
from logitpack.layers.transformer import Transformer
from tests.support.configs import tiny_settings

pytestmark = pytest.mark.usefixtures("seeded")
searched = pytest.mark.parametrize("bits", [4, 5, 6])


@pytest.fixture
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def rounded(matrix, bits, magnitudes=None):
    return quantize(matrix, "int4", bits, magnitudes).dequantize()


@pytest.mark.parametrize(("bits", "kind", "share"), [(4, "Q4_0", 0.77), (5, "Q5_0", 0.93)])
@pytest.mark.parametrize("tails", [1, 1.5])
def test_the_squared_error_is_below_that_of_ggufs_type_of_the_same_size(bits, kind, share, tails):
    matrix = torch.randn(64, 256)
    matrix, kind = matrix.sign() * matrix.abs() ** tails, gguf.GGMLQuantizationType[kind]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.numpy(), kind), kind))
    assert (rounded(matrix, bits) - matrix).square().sum() < share * (
        theirs - matrix
    ).square().sum()


@searched
@pytest.mark.parametrize("columns", [1, 31, 32, 70])
def test_each_entry_takes_the_nearest_level(bits, columns):
    matrix = torch.randn(40, columns)
    small = quantize(matrix, "int4", bits)
    assert int(small.codes.max()) < 2**bits
    scales = small.scales.repeat_interleave(32, 1)[:, :columns, None]
    nearest = (small.levels * scales - matrix[..., None]).abs().amin(-1)
    slack = matrix.abs().amax(1, keepdim=True) / 500  # The search has bins, and scales are rounded.
    assert ((small.dequantize() - matrix).abs() <= nearest + slack).all()


@searched
def test_no_other_scale_is_much_better(bits):
    matrix = torch.randn(200, 32)
    small = quantize(matrix, "int4", bits)
    levels = small.levels
    factors = torch.linspace(0.7, 1.5, 100)[:, None, None]
    scales = small.scales * torch.cat([factors, -factors])
    codes = torch.bucketize(matrix / scales, (levels[1:] + levels[:-1]) / 2)
    least = (levels[codes] * scales - matrix).square().sum(-1).amin(0)
    assert (small.dequantize() - matrix).square().sum() < 1.1 * least.sum()


@searched
def test_a_column_with_large_inputs_is_rounded_more_closely(bits):
    matrix, magnitudes = torch.randn(300, 40), torch.ones(40)
    magnitudes[[3, 35]], magnitudes[7] = -50, 0
    plain, weighted = (rounded(matrix, bits, each) - matrix for each in (None, magnitudes))
    assert weighted[:, [3, 35]].std() < plain[:, [3, 35]].std() / 2
    assert weighted.std() < 1.5 * plain.std()


@searched
def test_a_row_is_rounded_alike_in_any_company_and_layout(bits):
    experts = torch.randn(3, 5, 70)
    whole = rounded(experts, bits)
    assert torch.equal(whole[1, 2:3], rounded(experts[1, 2:3], bits))
    assert torch.equal(whole, rounded(experts.mT.contiguous().mT, bits))
    assert torch.equal(whole, -rounded(-experts, bits))


@searched
@pytest.mark.parametrize(("size", "in_float16"), [(1e-30, 0), (1e-6, 0), (0.02, 1), (1e30, 0)])
def test_scales_are_float16_where_that_loses_nothing(bits, size, in_float16):
    matrix = torch.randn(30, 64)
    matrix[4] = 0
    small = quantize(matrix * size, "int4", bits)
    assert torch.equal(small.scales.half().float(), small.scales) == in_float16
    assert not small.dequantize()[4].any()
    assert (small.dequantize() / size - matrix).std() < 1.4 / 2**bits


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_weight_that_is_not_finite_spoils_only_its_group(value):
    matrix = torch.randn(2, 64)
    matrix[1, 40] = value
    is_finite = rounded(matrix, 4).isfinite().view(4, 32)
    assert is_finite.sum(1).tolist() == [32, 32, 32, 0]


def test_a_matrix_is_rounded_again_only_to_fewer_bits():
    four, eight = (quantize(torch.randn(4, 64), "int4", bits) for bits in (4, 8))
    assert all(quantize(four, "int4", bits) is four for bits in (4, 5, 6, 8))
    assert quantize(eight, "int4", 8) is eight
    assert torch.equal(rounded(eight, 6), rounded(eight.dequantize(), 6))


def test_the_fingerprint_follows_the_rounding():
    """If the weights' digest changes, int4 needs a new name in origin.py.

    It is the same on every machine. Of the earlier releases' fingerprints, only int8's still holds.
    """
    draws = torch.from_numpy(np.random.RandomState(0).randint(-999, 999, (4, 301, 200)))
    matrix = draws.sum(0).float() / 2**16
    weights = [rounded(matrix[1:], bits, each) for bits in (4, 5, 6) for each in (None, matrix[0])]
    assert hashlib.sha256(torch.stack(weights).numpy()).hexdigest()[:16] == "8d84d6f43909ec97"
    int8, int4 = (Origin({}, quantization=each).fingerprint(None) for each in ("int8", "int4"))
    assert int8.startswith("51c4da257d70a292")
    assert not int4.startswith("fa0e522ab8738ef9")


def bits_by_name(architecture):
    model = Transformer(architecture, 1, torch.float32, 8)
    return {
        name: (bits_in_int4(name, architecture), prod(model.get_parameter(name).shape))
        for name, weight in model.weights.items()
        if weight.is_rounded or weight.is_token_table
    }


def test_llama_3_8b_takes_no_more_than_in_q4_k_m():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    weights = bits_by_name(describe({"model_type": "llama", **sizes}).architecture)
    # Q4_K_M has Q4_K, but Q6_K in the head and in half of the layers' value and down matrices.
    in_q6_k = 4096 * (128256 + 16 * (1024 + 14336))
    theirs = 4.5 * sum(count for _, count in weights.values()) + (6.5625 - 4.5) * in_q6_k
    assert 0.97 < sum((bits + 16 / 32) * count for bits, count in weights.values()) / theirs < 1


def test_an_encoder_has_first_and_last_layers_of_its_own():
    settings = tiny_settings("t5", num_layers=12, num_decoder_layers=3)
    architecture = replace(describe(settings).architecture, width=256)
    weights = bits_by_name(architecture)
    downs = [bits for name, (bits, _) in weights.items() if ".down." in name]
    assert downs == [6, 6, *[4] * 8, 6, 6, 6, 4, 6]
