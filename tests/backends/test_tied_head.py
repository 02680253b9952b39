"""A head that is tied to the embedding is held once, until the weights part the two."""

import json
import os
from unittest import mock

import peft
import pytest
import torch

import logitpack
from logitpack.backends import sizing
from logitpack.backends.compiled.graphs import Graphs
from logitpack.backends.hardware import INF2
from logitpack.loading import plan
from logitpack_compiler.hlo import HloModule
from logitpack_compiler.lowering import lower
from tests.checkpoints.support import IDS, assert_same_model, copied, trained
from tests.standins.instance import bytes_in_use, on_standins
from tests.support.models import tiny_checkpoint, tiny_model
from tests.support.requests import assert_match_reference
from tests.support.shapes import GEMMA_3_12B

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TIED = {"num_hidden_layers": 1, "tie_word_embeddings": True}
ON_CORES = {"backend": "neuron", "dp_degree": 1, "max_length": 64}
SMALL = {"dtype": "float32", "max_length": 16, "buckets": [8], "dp_degree": 1}


def parting(module):
    return trained("llama", overrides=TIED, target_modules=[module])


def adapt(model, reference):
    factors = peft.get_peft_model_state_dict(reference, save_embedding_layers=False)
    model.update_weights(factors, lora_config=reference.peft_config["default"])


def check_parting_and_tying_again(model):
    base = tiny_model("llama", **TIED)
    assert_same_model(model, base)
    compilations = model.stats.compilations
    for module in "lm_head", "embed_tokens":
        adapt(model, reference := parting(module))
        assert_same_model(model, reference)
        assert_match_reference(reference, model.score([(IDS[:2], IDS[2:])]))
        with model.disable_adapter():
            assert_same_model(model, base)
        assert_same_model(model, reference)
    model.remove_adapter()
    assert_same_model(model, base)
    assert model.stats.compilations == compilations


def test_plain_pytorch_shares_the_memory(monkeypatch):
    monkeypatch.setattr("logitpack.backends.torch.operations.find_kernels", lambda: None)
    with logitpack.load(tiny_checkpoint("llama", **TIED), device="cpu") as model:
        layers = model._client.engine._backend._model
        for _ in range(2):
            assert layers.head.weight.data_ptr() == layers.embedding.tokens.weight.data_ptr()
            check_parting_and_tying_again(model)


def test_an_adapter_parts_the_two_without_compiling():
    checkpoint = tiny_checkpoint("llama", **TIED)
    with logitpack.load(checkpoint, backend="xla", tp_degree=2, **SMALL) as model:
        check_parting_and_tying_again(model)


@pytest.mark.parametrize("backend", ["neuron", "torch-neuronx"])
@on_standins()
def test_on_a_core(backend):
    os.environ["LOGITPACK_CHECK_BINARIES"] = "0"  # The results are compared with transformers.
    with logitpack.load(tiny_checkpoint("llama", **TIED), backend=backend, **SMALL) as model:
        assert_same_model(model, base := tiny_model("llama", **TIED))
        before = bytes_in_use(0) if backend == "neuron" else None
        check_parting_and_tying_again(model)
        if before:
            assert bytes_in_use(0) - before == base.lm_head.weight.nbytes


def test_a_stored_head_that_differs_uses_the_same_binaries_and_outlasts_growth(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(sizing, "DEFAULT_MAX_LENGTH", 4)
    folder = copied("llama", tmp_path, **TIED | {"tie_word_embeddings": False})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | TIED))
    logitpack.load(tiny_checkpoint("llama", **TIED), backend="xla", buckets=[8]).close()
    with logitpack.load(folder, backend="xla", buckets=[8]) as model:
        assert model.stats.compilations == 0
        assert_same_model(model, tiny_model("llama", **TIED | {"tie_word_embeddings": False}))


def tight_core(checkpoint, options):
    """With this patch, one core holds the tied model and its least caches, and no more."""
    os.environ["LOGITPACK_CHECK_BINARIES"] = "0"
    with mock.patch.object(sizing.Spare, "within", return_value=sizing.Spare()):
        reserve = INF2.core_bytes - sum(plan(checkpoint, **options).memory_per_core().values())
    return mock.patch.multiple(sizing, _LEAST_RESERVE=reserve, _SAFE_RESERVE=reserve)


@on_standins()
def test_with_no_room_an_update_is_refused(tmp_path):
    checkpoint, options = tiny_checkpoint("llama", **TIED), SMALL | ON_CORES
    parting("lm_head").save_pretrained(tmp_path, save_embedding_layers=False)
    with tight_core(checkpoint, options), logitpack.load(checkpoint, **options) as model:
        with pytest.raises(logitpack.InputError, match="no room for a second table"):
            model.update_weights(tmp_path)
        assert_same_model(model, checkpoint)


@on_standins()
def test_loading_an_adapter_makes_room(tmp_path):
    checkpoint, options = tiny_checkpoint("llama", **TIED), SMALL | ON_CORES
    (reference := parting("lm_head")).save_pretrained(tmp_path, save_embedding_layers=False)
    with tight_core(checkpoint, options):
        model = logitpack.load(checkpoint, adapter=tmp_path, **options)
    with model:
        assert model.info["tp_degree"] == 2
        assert_same_model(model, reference)
        adapt(model, following := parting("embed_tokens"))
        assert_same_model(model, following)


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"backend": "torch"}, 1),
        ({"backend": "torch", "quantization": "int8"}, 1),
        ({"backend": "neuron", "tp_degree": 4}, 65664 / 262208),  # Shards are whole tiles.
        ({"backend": "neuron", "tp_degree": 4, "quantization": "int8"}, 0),
    ],
)
def test_the_table_is_counted_once(tmp_path, options, share):
    def weights(tied):
        config = GEMMA_3_12B | {"num_hidden_layers": 1, "tie_word_embeddings": tied}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return plan(tmp_path, dtype="bfloat16", **options).memory_per_core()["weights"]

    assert weights(False) - weights(True) == round(262208 * share) * 3840 * 2


def test_the_product_reads_the_table_as_it_is_stored():
    options = SMALL | {"backend": "xla", "tp_degree": 2, "dtype": "bfloat16"}
    config = plan(tiny_checkpoint("llama", **TIED), **options)
    [graph] = Graphs(config.model(), config.layout).logits(8)
    program = lower(graph)
    entry = HloModule.FromString(program.code).computations[-1]
    [dot] = (each for each in entry.instructions if each.opcode == "dot")
    [table] = (each for each in entry.instructions if each.id == dot.operand_ids[1])
    assert table.opcode == "parameter"
    port = program.inputs[table.parameter_number]
    assert (port.name, port.dtype) == ("embedding.tokens.weight", torch.bfloat16)
    assert list(dot.dot_dimension_numbers.rhs_contracting_dimensions) == [1]
