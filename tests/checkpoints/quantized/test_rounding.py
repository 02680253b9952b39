"""`quantization=` scores the model whose matrices were rounded as the manual says."""

import json
import pickle
import re

import numpy as np
import pytest
import torch

import logitpack
from logitpack.backends.compiled.binaries import all_graphs
from logitpack.checkpoints.rounding import quantize
from logitpack.engine.replicas.process import Weight
from logitpack.families import describe
from logitpack.integrations import transformers_neuronx
from logitpack.layers.basic import Linear
from logitpack.layers.quantization import Tied
from logitpack.layers.sharding import Sharding
from logitpack.layers.transformer import Transformer
from logitpack.loading import plan
from tests.checkpoints.support import IDS, assert_same_model, logits_of, trained
from tests.standins.instance import on_standins
from tests.support.configs import tiny_settings
from tests.support.models import tiny_checkpoint, tiny_model

SHALLOW = {"num_hidden_layers": 1}
ON_XLA = {"backend": "xla", "tp_degree": 2, "buckets": [8], "max_length": 8}
QWEN3_14B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 40,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
}


def rounded(model, quantization):
    """For a model of under 12 layers."""
    config = model.config.get_text_config()
    heads, fifth_bit = config.num_attention_heads, int(config.hidden_size % 256 > 0)
    shares_keys = config.to_dict().get("num_key_value_heads", heads) < heads
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()

    def with_bits(extra, matrix):
        return quantize(matrix, quantization, (4, 5, 6, 8)[fifth_bit + extra]).dequantize()

    def by_name(name, matrix):
        if name.endswith(("c_attn", "query_key_value")):
            parts = matrix.unflatten(0, (1 if "c_attn" in name else heads, 3, -1)).unbind(1)
            return torch.stack(list(map(with_bits, (0, 0, 2), parts)), 1).flatten(0, 2)
        if name.endswith(("down_proj", "mlp.c_proj", "4h_to_h")):
            layer = int(re.search(r"\.(\d+)\.", name)[1])
            return with_bits(2 if layer in (0, config.num_hidden_layers - 1) else 0, matrix)
        if name.endswith(("v_proj", "in_proj_a", "in_proj_b")):
            return with_bits(2, matrix)
        return with_bits(int(name.endswith("k_proj") and shares_keys), matrix)

    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.data = by_name(name, weight.data)
    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if module is head:
            weight.data = quantize(weight.data, quantization, 6, last_norm(model)).dequantize()
        elif module is embedding or name.endswith("embed_tokens_per_layer"):
            if quantization == "int4" and weight is not head.weight:
                weight.data = with_bits(0, weight.data)
        elif name.endswith(("router.proj", "expert_gate", "moe.gate")) or "per_layer" in name:
            continue
        elif isinstance(module, torch.nn.Linear):
            weight.data = by_name(name, weight.data)
        elif type(module).__name__ == "Conv1D":
            weight.data = by_name(name, weight.data.T).T
    return model


def last_norm(model):
    """The factors by which it multiplies."""
    pattern = r"(.*model\.norm|.*\.ln_f|.*\.final_layer_norm)"
    (norm,) = (each for name, each in model.named_modules() if re.fullmatch(pattern, name))
    return norm.weight.data + 1 if "qwen3_5" in model.config.model_type else norm.weight.data


def test_int8_has_one_scale_for_each_row():
    matrix = quantize(torch.tensor([[254.0, -2.9, 1.1], [0, 0, 0], [-1.27, 0.5, 0]]), "int8")
    assert matrix.integers().tolist() == [[127, -1, 1], [0, 0, 0], [-127, 50, 0]]
    torch.testing.assert_close(matrix.scales, torch.tensor([[2.0], [0], [0.01]]))
    assert quantize(matrix, "int8") is matrix


@pytest.mark.parametrize("shape", [(5, 70), (3, 4, 64), (2100, 512)])
@pytest.mark.parametrize(("quantization", "error"), [("int8", 0.009), ("int4", 0.08)])
def test_rounding_errors_are_small(shape, quantization, error):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    small = quantize(matrix, quantization)
    assert int(small.codes.max()) < 2**small.bits
    assert (small.dequantize() - matrix).std() < error
    assert torch.equal(small.mT.dequantize(), small.dequantize().mT)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "gpt_neox", "gemma4", "gemma4_text", "qwen3_5_moe"]
)
def test_scores_the_rounded_model(family, quantization):
    model = logitpack.load(tiny_checkpoint(family), quantization=quantization)
    assert model.info["quantization"] == quantization
    assert model.fingerprint() != logitpack.load(tiny_checkpoint(family)).fingerprint()
    assert_same_model(model, rounded(tiny_model(family), quantization))


@pytest.mark.parametrize("options", [{}, ON_XLA], ids=["torch", "xla"])
def test_int4_has_4_bits_where_the_width_is_a_multiple_of_256(options):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, **SHALLOW}
    model = logitpack.load(tiny_checkpoint("llama", **sizes), quantization="int4", **options)
    assert_same_model(model, rounded(tiny_model("llama", **sizes), "int4"))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_update_of_the_last_norm_alone_rounds_the_head_again(family):
    model = logitpack.load(tiny_checkpoint(family), quantization="int4")
    reference = tiny_model(family)
    norm = last_norm(reference).mul_(torch.linspace(0.1, 2, reference.config.hidden_size))
    tensors = reference.state_dict().items()
    model.update_weights({name: norm for name, each in tensors if each.is_set_to(norm)})
    assert_same_model(model, rounded(reference, "int4"))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_tied_embedding_is_rounded_alike_while_an_adapter_parts_it_from_the_head(tmp_path):
    adapted = trained("gpt2", target_modules=["lm_head"])
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    plain, parted = (
        logitpack.load(tiny_checkpoint("gpt2"), quantization="int4", adapter=adapter)
        for adapter in (None, tmp_path)
    )
    np.testing.assert_allclose(parted.embed([IDS]), plain.embed([IDS]), atol=1e-6)


@pytest.mark.parametrize("family", ["t5", "opt-350m"])
def test_int4_takes_a_model_with_an_encoder_or_with_no_last_norm(family):
    exact, small = (
        logits_of(logitpack.load(tiny_checkpoint(family), quantization=each))
        for each in (None, "int4")
    )
    assert 0 < (small - exact).std() < 0.3 * exact.std()


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_compiled_graphs_keep_int8(family):
    folder, options = tiny_checkpoint(family, **SHALLOW), {"quantization": "int8", **ON_XLA}
    reference = rounded(tiny_model(family, **SHALLOW), "int8")
    assert_same_model(logitpack.load(folder, **options), reference)
    ports = [
        port for graph in all_graphs(plan(folder, **options)) for port in graph.weights.values()
    ]
    for module in "head", "attention.output", "down":
        assert {p.dtype for p in ports if p.name.endswith(f"{module}.weight")} == {torch.int8}


def test_layers_with_sizes_of_their_own_are_split_and_rounded_like_the_rest():
    """Gemma 4's layers differ in their heads. Its experts' shards of 120 are padded to 128."""
    settings = tiny_settings("gemma4", text_config={"moe_intermediate_size": 240})
    architecture = describe(settings).architecture
    model = Transformer(architecture, 2, torch.float32, 8, "int8", True, keeps_int8=True)
    for name, weight in model.weights.items():
        assert weight.is_rounded == (weight.dtype == torch.int8), name
        whole = torch.empty([model.sharding.whole_size(axis) for axis in weight.axes])
        assert next(model.sharding.shards(weight, whole)).shape == model.get_parameter(name).shape


def test_unscaled_sums_do_not_overflow_float16():
    sharding = Sharding(
        plan(tiny_checkpoint("gpt2")).architecture, 1, torch.float16, "int8", keeps_int8=True
    )
    weights = {"weight": torch.full((48, 48), 127).char(), "int8.scale": torch.full((48,), 2**-10)}
    x = torch.full((1, 48), 64.0)
    assert torch.func.functional_call(Linear(sharding, 48, "query"), weights, x).unique() == 381


@pytest.mark.slow
@on_standins()
def test_quantization_config_keeps_int8_on_neuron():
    folder, quant = (
        tiny_checkpoint("llama", **SHALLOW),
        transformers_neuronx.QuantizationConfig(dequant_dtype="f32"),
    )
    model = transformers_neuronx.LlamaForSampling.from_pretrained(
        folder,
        neuron_config=transformers_neuronx.NeuronConfig(quant=quant),
        tp_degree=2,
        n_positions=8,
        buckets=[8],
    )
    model.to_neuron()
    assert model.runtime.backend == "neuron"
    assert_same_model(model.runtime, rounded(tiny_model("llama", **SHALLOW), "int8"))


def test_a_14b_model_fits_one_chip_in_int8(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_14B))
    with pytest.raises(logitpack.InputError, match=r"quantization=.?int8"):
        plan(tmp_path, backend="neuron", tp_degree=2, max_length=32768)
    planned = plan(tmp_path, backend="neuron", tp_degree=2, max_length=32768, quantization="int8")
    assert planned.memory_per_core()["weights"] < 7.5 * 2**30


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_adapters_and_updates_are_merged_and_then_rounded(tmp_path, quantization):
    (adapted := trained("llama")).save_pretrained(tmp_path)
    model = logitpack.load(tiny_checkpoint("llama"), adapter=tmp_path, quantization=quantization)
    assert_same_model(model, rounded(adapted.merge_and_unload(), quantization))
    model.update_weights(tiny_model("llama", seed=3).state_dict())
    assert_same_model(model, rounded(tiny_model("llama", seed=3), quantization))


def test_a_tied_and_rounded_matrix_reaches_a_replica():
    matrix = quantize(torch.randn(6, 40), "int4")
    received = pickle.loads(pickle.dumps(Weight.of("name", Tied(matrix)))).values()
    assert torch.equal(received.embedding.dequantize(), matrix.dequantize())


def test_other_roundings_are_refused():
    with pytest.raises(logitpack.InputError, match=r"quantization.*int8.*int4"):
        logitpack.load(tiny_checkpoint("llama"), quantization="nf4")
