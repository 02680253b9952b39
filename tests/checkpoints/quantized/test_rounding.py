"""`quantization=` scores the model whose matrices were rounded as the manual says."""

import pickle

import pytest
import torch

import logitpack
from logitpack.engine.replicas.messages import Weight
from logitpack.layers.quantization import Tied, quantize
from tests.checkpoints.support import assert_same_model, trained
from tests.support.models import tiny_checkpoint, tiny_model


def rounded(model, quantization):
    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if name == "lm_head" or isinstance(module, torch.nn.Linear):
            kind = "int8" if name == "lm_head" else quantization
            weight.data = quantize(weight.data, kind).dequantize()
        elif type(module).__name__ == "Conv1D":
            weight.data = quantize(weight.data.T, quantization).dequantize().T
    return model


def test_int8_has_one_scale_for_each_row():
    matrix = quantize(torch.tensor([[254.0, -2.9, 1.1], [0, 0, 0], [-1.27, 0.5, 0]]), "int8")
    assert matrix.integers().tolist() == [[127, -1, 1], [0, 0, 0], [-127, 50, 0]]
    torch.testing.assert_close(matrix.scales, torch.tensor([[2.0], [0], [0.01]]))
    assert quantize(matrix, "int8") is matrix


@pytest.mark.parametrize("shape", [(5, 70), (3, 4, 64), (2100, 512)])
@pytest.mark.parametrize(("quantization", "error"), [("int8", 0.009), ("int4", 0.085)])
def test_rounding_errors_are_small(shape, quantization, error):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    small = quantize(matrix, quantization)
    assert int(small.codes.max()) < 2**small.bits
    assert (small.dequantize() - matrix).std() < error
    assert torch.equal(small.mT.dequantize(), small.dequantize().mT)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox"])
def test_scores_the_rounded_model(family, quantization):
    model = logitpack.load(tiny_checkpoint(family), quantization=quantization)
    assert model.info["quantization"] == quantization
    assert model.fingerprint() != logitpack.load(tiny_checkpoint(family)).fingerprint()
    assert_same_model(model, rounded(tiny_model(family), quantization))


def test_adapters_and_updates_are_merged_and_then_rounded(tmp_path):
    (adapted := trained("llama")).save_pretrained(tmp_path)
    model = logitpack.load(tiny_checkpoint("llama"), adapter=tmp_path, quantization="int8")
    assert_same_model(model, rounded(adapted.merge_and_unload(), "int8"))
    model.update_weights(tiny_model("llama", seed=3).state_dict())
    assert_same_model(model, rounded(tiny_model("llama", seed=3), "int8"))


def test_a_tied_and_rounded_matrix_reaches_a_replica():
    matrix = quantize(torch.randn(6, 40), "int4")
    received = pickle.loads(pickle.dumps(Weight.of("name", Tied(matrix)))).values()
    assert torch.equal(received.embedding.dequantize(), matrix.dequantize())


def test_other_roundings_are_refused():
    with pytest.raises(logitpack.InputError, match=r"quantization.*int8.*int4"):
        logitpack.load(tiny_checkpoint("llama"), quantization="nf4")
