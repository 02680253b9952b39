"""The unmodified product over the stand-ins, against transformers."""

import os

import pytest
import transformers

import logitpack
from logitpack.backends.devices import neuron
from tests.backends.neuron import parity
from tests.standins.instance import bytes_in_use, bytes_written, call, on_standins
from tests.support.configs import VOCAB
from tests.support.models import reference_model, tiny_checkpoint

SMALL = {"dtype": "float32", "max_length": 48, "buckets": [16]}
PAIRS = parity.branching_pairs(VOCAB, 48)
PROMPTS = [context for context, _ in PAIRS[:4]]
SMOLLM = "HuggingFaceTB/SmolLM2-135M"


@on_standins(cores=4)
def test_scores_logits_and_generation_at_degree_4():
    folder = tiny_checkpoint("llama")
    with logitpack.load(folder, tp_degree=4, **SMALL) as model:
        assert model.backend == "neuron"
        parity.check_scores(model, folder, PAIRS)
        parity.check_logits(model, folder, PROMPTS[-1])
        parity.check_greedy_generation(model, folder, PROMPTS)
    assert [bytes_in_use(core) for core in range(4)] == [0] * 4


@on_standins(cores=8)
def test_scores_at_degree_8_with_a_graph_for_each_layer():
    folder = tiny_checkpoint("gpt2")
    model = logitpack.load(folder, backend="neuron", tp_degree=8, layers_per_graph=1, **SMALL)
    parity.check_scores(model, folder, PAIRS)
    assert model._client.engine._backend._launches  # The later packs ran in the background.


@pytest.mark.slow
@pytest.mark.skipif("qwen3_5_text" not in transformers.CONFIG_MAPPING, reason="it needs Qwen3.5")
@on_standins(cores=4)
def test_a_hybrid_at_degree_4():
    folder = tiny_checkpoint("qwen3_5_text")
    model = logitpack.load(folder, backend="neuron", tp_degree=4, **SMALL)
    parity.check_scores(model, folder, PAIRS)
    parity.check_greedy_generation(model, folder, PROMPTS)


@on_standins()
def test_an_encoder_decoder_model():
    folder = tiny_checkpoint("t5", num_layers=1, num_decoder_layers=1)
    model = logitpack.load(folder, backend="neuron", tp_degree=2, **SMALL)
    parity.check_scores(model, folder, PAIRS)
    parity.check_greedy_generation(model, folder, PROMPTS)


@on_standins()
def test_two_models_share_the_cores_and_take_new_weights_until_a_rank_fails():
    one, other = tiny_checkpoint("llama"), tiny_checkpoint("llama", seed=1)
    first = logitpack.load(one, backend="neuron", tp_degree=2, **SMALL)
    parity.check_scores(first, one, PAIRS)
    second = logitpack.load(other, backend="neuron", **SMALL)
    parity.check_scores(second, other, PAIRS)
    assert second.stats.compilations == 0
    with pytest.raises(logitpack.Error, match="another process"):
        logitpack.load(one, backend="neuron", tp_degree=1, **SMALL)

    before = bytes_written()
    parity.check_scores(first, one, PAIRS)
    assert bytes_written() - before < bytes_in_use(0) / 10  # weights and caches stay on the cores

    first.update_weights(reference_model(other).state_dict())
    second.close()
    parity.check_scores(first, other, PAIRS)

    neuron.GRACE_SECONDS = 0.2
    os.environ["STANDIN_FAULT"] = "nrt_execute:1:1203"
    with pytest.raises(logitpack.Error, match=r"NeuronCore 1.*DMA engine failed"):
        first.score(PAIRS)
    first.close()


def score_smollm(tp_degree):
    options = {"dtype": "float32", "max_length": 128, "buckets": [64]}
    with logitpack.load(SMOLLM, backend="neuron", tp_degree=tp_degree, **options) as model:
        return parity.check_scores(model, SMOLLM, parity.TEXT_PAIRS, 1e-3)


@pytest.mark.slow
@pytest.mark.hub
def test_a_real_checkpoint_at_degree_2():
    assert call(score_smollm, 2) < 1e-3
