"""The estimate's range, against times that others measured with their own graphs."""

import pytest

from logitpack.loading import plan
from logitpack.options import SamplingParams
from logitpack.tools.estimate import Estimator, launches_of
from tests.support.models import tiny_checkpoint
from tests.support.shapes import LLAMA_3_70B, config_folder

MISTRAL_7B = {"model_type": "mistral", "vocab_size": 32000, "sliding_window": None}


def estimator_of(folder, **options):
    return Estimator(plan(folder, backend="neuron", **options))


def prefill(estimator, prompts, tokens):
    requests = [estimator.request([n] * tokens, [0]) for n in range(prompts)]
    return launches_of(estimator.steps(requests))


# AWS publishes the times at degree 24. The last is a user's, and is the source of one slow rate.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "options", "measured_ms"),
    [
        (
            {},
            {"tp_degree": 24, "quantization": "int8"},
            {(1, 128): 25, (1, 2048): 101.8, (8, 2048): 823.5},
        ),
        (LLAMA_3_70B, {"tp_degree": 24}, {(1, 1024): 310, (1, 2048): 745}),
        (MISTRAL_7B, {"tp_degree": 24}, {(1, 4096): 558}),
        ({}, {"tp_degree": 2}, {(1, 256): 77}),
    ],
)
def test_published_prefills_lie_in_the_range(changes, options, measured_ms, tmp_path):
    estimator = estimator_of(config_folder(tmp_path, **changes), **options)
    for shape, ms in measured_ms.items():
        fast, slow = estimator.seconds(prefill(estimator, *shape)).totals
        assert fast < ms / 1000 < slow


def test_int8_may_be_faster_or_slower(tmp_path):
    def decode_one_layer(**options):
        estimator = estimator_of(config_folder(tmp_path, num_hidden_layers=1), **options)
        request = estimator.request([0], sampling=SamplingParams(max_new_tokens=2))
        launches = launches_of(estimator.steps([request]))
        return estimator.seconds({name: 1 for name in launches if "decode" in name}).totals

    plain, int8 = decode_one_layer(), decode_one_layer(quantization="int8")
    # A user measured 2.06 ms in bfloat16 and 4.78 ms in int8, on one core.
    assert int8[0] < plain[0] < 2.06e-3 < plain[1] < 4.78e-3 < int8[1]


# A user measured 26 µs for each all-reduce within a chip, and 2.45 ms for a launch on 4 chips.
@pytest.mark.parametrize(("degree", "least", "most"), [(2, 26e-6, 30e-6), (8, 2.4e-3, 2.6e-3)])
def test_a_launch_with_an_all_reduce_waits_longer_across_chips(degree, least, most):
    estimator = estimator_of(
        tiny_checkpoint("llama"), tp_degree=degree, buckets=[16], layers_per_graph=1
    )
    embedding = estimator.seconds({"embed.16": 1})
    assert estimator.cost("embed.16").all_reduces == 1
    assert least < embedding.slow.collectives < most
    assert embedding.fast.collectives == pytest.approx(26e-6, rel=0.01)
    assert estimator.seconds({"commit.16": 1}).slow.collectives == 0
